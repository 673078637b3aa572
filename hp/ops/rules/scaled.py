"""Products of float8 matrices, with a scale for each matrix or for each row and column.

Scales for blocks come in tiles and orders of the kernel's own, so those products are left to the fallback.
"""

import functools
from typing import Any

import torch

from hp.compat import patches
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Plan
from hp.ops.meta import STATIC_MENDS
from hp.ops.rules.grouped import FORMS, aligned, grouped
from hp.ops.schema import Kwargs
from hp.ops.table import rule

aten = torch.ops.aten
Tensor = torch.Tensor
_BY_TENSOR, _BY_ROW = [0], [1]  # torch.nn.functional.ScalingType
# The names of a grouped product's scales, by the matrices' numbers of dims.
_SCALES: dict[tuple[int, int], list[list[Any]]] = {
    (2, 3): [["j"], ["g", "n"]],
    (3, 2): [["g", "m"], ["j"]],
    (2, 2): [[("g", "m")], [("g", "n")]],
    (3, 3): [["g", "m"], ["g", "n"]],
}


def _padded(shard: Tensor, count: int) -> Tensor:
    """With zeros, until its last `count` sizes are positive multiples of 16."""
    shape = (*shard.shape[:-count], *(max(size + -size % 16, 16) for size in shard.shape[-count:]))
    if shape == shard.shape:
        return shard
    new = shard.new_zeros(shape)
    new[tuple(map(slice, shard.shape))] = shard
    return new


def _dense(shard: Tensor) -> Tensor:
    return aligned(shard.reshape(-1)).view(shard.shape)


def _product(by_column: list[int], here: Here, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    """CUDA takes row-major times column-major, and of the sizes only that of the rows is free.

    `by_column` has the positions, in `rest`, of the operands with an entry for each column of the result.
    """
    if 0 in here.shape:
        return a.new_empty(here.shape, dtype=here.outs[0].dtype)
    columns, others = b.shape[-1], list(rest)
    for k in by_column:
        others[k] = _padded(rest[k].reshape(-1, columns), 1).reshape(*rest[k].shape[:-1], -1)
    matrices = aligned(_padded(a, 1)), aligned(_padded(b.mT, 2)).mT
    return here.call(*matrices, *(t if t is None else _dense(t) for t in others))[..., :columns].contiguous()


def _recipes(bound: Kwargs) -> list[Any] | None:
    """Those of a `_v2` op, or None if it contracts other dims than a product does."""
    usual = list(bound["contraction_dim"]) in ([], [-1, -2], [bound["self"].ndim - 1, bound["mat2"].ndim - 2])
    return [list(bound["recipe_a"]), list(bound["recipe_b"])] if usual else None


@rule("_scaled_mm _scaled_mm_v2")
def scaled_mm(a: Layout, b: Layout, *, bias: Any, bound: Kwargs, operands: list[Any], out: Tensor) -> Factors | None:
    scales = operands[2:4]
    by_tensor = all(scale.numel == 1 for scale in scales)
    by_row = not by_tensor and [scale.shape for scale in scales] == [(a.shape[0], 1), (1, b.shape[1])]
    if not (by_tensor or by_row) or not a.numel or not b.numel or any(s.dtype != torch.float32 for s in scales):
        return None
    if "recipe_a" in bound and _recipes(bound) != [_BY_ROW if by_row else _BY_TENSOR] * 2:
        return None
    if bias and (bias.numel, bias.shape[-1:]) != (b.shape[1], b.shape[1:]):
        return None
    ins: list[Any] = ["m k", "k n", *(["m _", "_ n"] if by_row else [None, None])]
    ins += [bias and "_ " * (bias.ndim - 1) + "n", *[None] * len(operands[5:])]
    by_column = [k for k, names in enumerate(ins[2:]) if names and "n" in names]
    whole = "k" if out.itemsize == 1 else ""  # or each term of the sum would be rounded to float8
    return Factors(ins, ["m n"], whole=whole, added=[4], kernel=functools.partial(_product, by_column))


@rule("_scaled_grouped_mm _scaled_grouped_mm_v2")
def scaled_grouped_mm(a: Layout, b: Layout, *, bound: Kwargs, operands: list[Any], out: Tensor) -> Plan | None:
    """A rank's groups may have any size, which CUDA takes only where they are rows of the result."""
    if operands[2].dtype != torch.float32 or ("recipe_a" in bound and _recipes(bound) != [_BY_ROW] * 2):
        return None
    form = Factors(FORMS[a.ndim, b.ndim])
    ins = [*form.ins, *_SCALES[a.ndim, b.ndim], *[None] * len(operands[4:])]
    factors = Factors(ins, form.outs, whole="j" if b.ndim == 2 else "", kernel=functools.partial(_product, [1]))
    return grouped(factors, operands, [out], None, at=4)


def _grouped_shapes(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    """`rest` has a scale, a recipe and a swizzle for each matrix, and then `offs`."""
    groups = [len(rest[6] if a.ndim == 2 else a)] if a.ndim == b.ndim else []
    rows, columns = a.shape[-2], b.shape[-1]
    return a.new_empty(*groups, rows, columns + -columns % 8, dtype=torch.bfloat16)[..., :columns]


patches.give_meta_kernel(aten._scaled_grouped_mm_v2.default, _grouped_shapes)
# Without an `out_dtype`, its meta kernel gives float8.
STATIC_MENDS[aten._scaled_grouped_mm.default] = lambda out, bound: out.to(torch.bfloat16)
