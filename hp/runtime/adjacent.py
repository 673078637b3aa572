"""Weights that lie end to end in memory, so that one matmul can read several without a copy.

Each keeps a storage of its own, which is a slice of one *block*. So no code can tell from offsets or from aliasing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Place(NamedTuple):
    block: torch.Tensor  # a matrix
    row: int  # where the weight starts in it


def side_by_side(matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of matrices that have one dtype and one width."""
    block, copies, row = torch.cat(list(matrices)).contiguous(), [], 0
    for x in matrices:
        start = row * block.shape[1] * block.itemsize
        storage: Any = block.untyped_storage()[start : start + x.nbytes]
        storage.place = Place(block, row)
        copies.append(x.new_empty(0).set_(storage, 0, x.shape, (x.shape[1], 1)))
        row += len(x)
    return copies


def place_of(x: torch.Tensor) -> Place | None:
    return getattr(x.untyped_storage(), "place", None)


def joined(matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.cat` of them: a view of their block, unless they have been moved."""
    if first := place_of(matrices[0]):
        whole = first.block[first.row : first.row + sum(map(len, matrices))]
        address = whole.data_ptr()
        for x in matrices:
            if x.data_ptr() != address:
                break
            address += x.nbytes
        else:
            if address == whole.data_ptr() + whole.nbytes:
                return whole
    return torch.cat(list(matrices))
