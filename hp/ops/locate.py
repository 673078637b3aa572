"""From indices of a whole dim to those of one rank's shard. For kernels: every shape here is static."""

import torch

from hp.layout import Coords, Dim


def locate(dim: Dim, coords: Coords, index: torch.Tensor, spare: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Each index's place in this rank's shard, and whether the rank holds it.

    An index that another rank holds becomes `spare`. One that is out of range stays so, for the kernel to refuse.
    """
    valid = (index >= 0) & (index < dim.size)
    local, mine, inner = None, valid, dim.size
    for k, factor in enumerate(dim):
        (start, stop), inner = factor.span(coords), inner // max(factor.size, 1)
        digit = index // inner if inner > 1 else index
        digit = (digit % factor.size if k else digit) - start
        local = digit if local is None else local * (stop - start) + digit
        mine = mine & (digit >= 0) & (digit < stop - start)
    assert local is not None
    return torch.where(mine, local, index.masked_fill(valid, spare)), mine


def positions(dim: Dim, coords: Coords, device: torch.device) -> torch.Tensor:
    """The indices that a rank holds."""
    index = torch.arange(*dim[0].span(coords), device=device)
    for factor in dim[1:]:
        index = (index[:, None] * factor.size + torch.arange(*factor.span(coords), device=device)).flatten()
    return index


def from_front(index: torch.Tensor, size: int) -> torch.Tensor:
    """Indices that may count from the end, counted from the front. Raises torch's IndexError, before any write."""
    zeros = index.new_zeros(()).expand(size)[index]  # added below, so that a traced program keeps the check
    return torch.where(index < 0, index + size, index) + zeros


def with_spare(shard: torch.Tensor, d: int) -> torch.Tensor:
    """A copy with one more index along `d`, at which what belongs to other ranks can be read or written."""
    return torch.cat([shard, shard.new_zeros(*shard.shape[:d], 1, *shard.shape[d + 1 :])], d)


def only(mine: torch.Tensor, x: torch.Tensor, trailing: int = 0) -> torch.Tensor:
    """A rank's term of a sum: `x` where it is `mine`, which lacks the `trailing` last dims of `x`."""
    nothing = x.new_full((), -0.0)  # adding 0.0 would turn a -0.0 into 0.0
    return torch.where(mine.to(x.device)[(..., *[None] * trailing)], x, nothing)
