"""Shards in the forms that CUDA's grouped and scaled products take."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def aligned(shard: Tensor, by_column: bool = False) -> Tensor:
    """With each row, or column, dense and starting at a multiple of 16 bytes, as CUDA's kernels want them."""
    if by_column:
        return aligned(shard.mT).mT
    size, step, strides = shard.shape[-1], 16 // shard.element_size(), shard.stride()[:-1]
    if shard.stride(-1) == 1 and shard.storage_offset() % step == 0:
        if all(n >= size and n % step == 0 for n in strides):
            return shard
    return shard.new_empty(*shard.shape[:-1], size + -size % step)[..., :size].copy_(shard)


def grouped_product(op: Callable[..., Tensor], a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    """A rank's groups may have any size, and CUDA takes those only if the cut dim is major, in the result too."""
    if (a.ndim, b.ndim) == (3, 2):
        return grouped_product(op, b.mT, a.mT, *rest).mT.contiguous()
    a_by_column = b.ndim == 2 or (a.ndim == 3 and a.stride(-1) != 1)
    return op(aligned(a, a_by_column), aligned(b, b.ndim == 3 and b.stride(-1) != 1), *rest)
