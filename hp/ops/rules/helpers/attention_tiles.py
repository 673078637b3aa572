"""Causal attention for some of the queries, with no mask. A *tile* is the part of the scores that one kernel call does.

The kernels' own causal mask starts at the first query, so a run of later queries takes two tiles:

    keys     0 1 2 3 4 5
    query 3  a a a b . .      a: the earlier keys, all of which are seen
    query 4  a a a b b .      b: the run's own square, which is causal
    query 5  a a a b b b

Each gives a softmax over its own keys, and their log-sum-exps say how much of the whole softmax each has.
"""

import math
from typing import NamedTuple

import torch

from hp.layout.dim import Runs
from hp.ops.rules.helpers import attention_kernels as kernels

Tensor = torch.Tensor
_DROWNS = -(2.0**26)  # in float32, a score of the usual size is lost when it is added to a bias below this


class Tile(NamedTuple):
    rows: range  # of the rank's shard of the queries
    keys: range
    causal: bool = False  # by the kernel's own flag
    mask_from: int | None = None  # causal by a mask, where the flag can't say it: the position of the first row

    def of_rows(self, x: Tensor) -> Tensor:
        return _part(x, 2, self.rows)

    def of_keys(self, x: Tensor) -> Tensor:
        return _part(x, 2, self.keys)

    def of_bias(self, bias: Tensor) -> Tensor:
        for d, span in (-2, self.rows), (-1, self.keys):
            if bias.shape[d] > 1:
                bias = _part(bias, d, span)
        return bias


def _part(x: Tensor, d: int, span: range) -> Tensor:
    return x if len(span) == x.shape[d] else x.narrow(d, span.start, len(span))


def causal_tiles(kernel: str, runs: Runs, queries: int, keys: int) -> list[Tile]:
    """The tiles of a rank that has these runs of the queries, in order: one or two for each run."""
    tiles, done = [], 0
    for start, stop in runs:
        rows, end = range(done, done + stop - start), min(stop, keys)
        done = rows.stop
        if kernel == kernels.FLASH:  # its mask ends at the last key, so it is enough to leave the later keys out
            tiles.append(Tile(rows, range(stop + keys - queries), causal=True))
        elif start == 0:  # cuDNN refuses a single key
            tiles.append(Tile(rows, range(min(max(stop, 2), keys)), causal=True))
        elif start >= end - 1:  # even the first row sees all that the last does
            tiles.append(Tile(rows, range(end)))
        elif kernel == kernels.OTHER_DEVICES or (kernel == kernels.CUDNN and start == 1):
            # The first promises no log-sum-exp to merge by, and the second would get a single key.
            tiles.append(Tile(rows, range(end), mask_from=start))
        else:
            tiles += [Tile(rows, range(start)), Tile(rows, range(start, end), causal=True)]
    return tiles


def unexpanded(bias: Tensor) -> Tensor:
    """torch expands a padding mask to every head and query. Work on that would take quadratic memory."""
    for d in range(bias.ndim - 1):
        if bias.shape[d] > 1 and not bias.stride(d):
            bias = bias.narrow(d, 0, 1)
    return bias


class Partial(NamedTuple):
    """Attention over one tile's keys."""

    tile: Tile
    out: Tensor
    lse: Tensor  # [batch, head, row]


def partial(tile: Tile, out: Tensor, lse: Tensor, queries: Tensor, keys: Tensor) -> Partial:
    """From a kernel's results on a tile of these queries and keys. Its log-sum-exp may be padded, or have a fourth dim.

    If none of a row's scores is finite, it may be 0, which would hide a NaN or take weight from the other tile. One bad
    key does that to the first row of a square. Every row sees the tile's first key, so that key's score tells.
    """
    lse, first_key = lse.flatten(2)[..., : len(tile.rows)], keys.narrow(2, tile.keys.start, 1)
    score = (tile.of_rows(queries) @ first_key.repeat_interleave(queries.shape[1] // keys.shape[1], 1).mT)[..., 0]
    return Partial(tile, out, torch.where((lse == 0) & ~score.isfinite(), -score.abs(), lse))


def merged(first: Partial, second: Partial, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp over the keys of both, in the log-sum-exp's precision, at least float32."""
    if bias is None:
        lead, lse = first.lse - second.lse, torch.logaddexp(first.lse, second.lse)
    else:
        lead, lse = _weighed_under(bias, first, second)
    out = first.out * lead.sigmoid()[..., None]
    return out.addcmul_(second.out, (-lead).sigmoid()[..., None]), lse


def _weighed_under(bias: Tensor, first: Partial, second: Partial) -> tuple[Tensor, Tensor]:
    """The log of the ratio of the two tiles' weights, and the log-sum-exp of both.

    Where a bias hides all of a tile's keys from a row, the kernel's log-sum-exp is no guide: for -inf it may be 0, and
    for the least float it has lost the number of keys, over which torch takes the mean. There the bias decides.
    """
    (top_a, count_a), (top_b, count_b) = (_seen(bias, part.tile, part.lse.dtype) for part in (first, second))
    a, b = torch.where(top_a < _DROWNS, top_a, first.lse), torch.where(top_b < _DROWNS, top_b, second.lse)
    hidden = torch.maximum(top_a, top_b) < _DROWNS
    lead = torch.where(hidden & (a == b), (count_a.clamp(min=1) / count_b.clamp(min=1)).log(), a - b)
    return lead, torch.where(hidden, torch.where(a >= b, first.lse, second.lse), torch.logaddexp(a, b))


def _seen(bias: Tensor, tile: Tile, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For each row, the largest bias on the keys that it sees, and how many of those keys are above -inf."""
    bias = tile.of_bias(bias)
    bias = bias.expand(*bias.shape[:-1], len(tile.keys))
    if not tile.causal:
        return bias.amax(-1).to(dtype), (bias > -math.inf).sum(-1).to(dtype)
    rows = torch.arange(len(tile.rows), device=bias.device)
    last = ..., rows.clamp(max=bias.shape[-2] - 1), rows.clamp(max=len(tile.keys) - 1)
    return bias.cummax(-1).values[last].to(dtype), (bias > -math.inf).cumsum(-1, dtype=dtype)[last]
