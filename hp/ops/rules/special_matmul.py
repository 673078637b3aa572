"""The grouped matrix product of a mixture of experts, and products of float8 matrices with scales.

A grouped product is split by token, by feature or by expert. Where an operand is 2-d, `offs` cuts one of its dims into
groups. A rank counts those cuts in its own part of that dim.

A scale is for a matrix, or for each row and column. Scales for blocks come in tiles and orders of the kernel's own, so
those products are left to the fallback.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat import patches
from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Plan
from hp.ops.meta import STAND_INS, STATIC_MENDS
from hp.ops.rules.helpers.forms import resized
from hp.ops.rules.helpers.grouped import aligned, grouped_product
from hp.ops.schema import Kwargs, results
from hp.ops.solver import solve
from hp.ops.table import family, rule

aten = torch.ops.aten
Tensor = torch.Tensor
# By the operands' numbers of dims. `j` is the dim that is cut.
_FORMS = {
    (2, 3): "j k, g k n -> j n",
    (3, 2): "g m k, k j -> m j",
    (2, 2): "m j, j n -> g m n",
    (3, 3): "g m k, g k n -> g m n",
}
_BY_TENSOR, _BY_ROW = [0], [1]  # torch.nn.functional.ScalingType
# The names of a grouped product's scales, by the matrices' numbers of dims.
_SCALES: dict[tuple[int, int], list[list[Any]]] = {
    (2, 3): [["j"], ["g", "n"]],
    (3, 2): [["g", "m"], ["j"]],
    (2, 2): [[("g", "m")], [("g", "n")]],
    (3, 3): [["g", "m"], ["g", "n"]],
}


def _grouped_shape(a: Any, b: Any, offs: Any) -> list[int]:
    """The shape of a grouped product of tensors or layouts."""
    groups = [(offs if a.ndim == 2 else a).shape[0]] if a.ndim == b.ndim else []
    return [*groups, a.shape[-2], b.shape[-1]]


def _result(bound: Kwargs) -> Tensor:
    """torch's meta kernel takes only bfloat16."""
    a, b, offs = (bound[name] and bound[name].layout for name in ("self", "mat2", "offs"))
    return torch.empty(_grouped_shape(a, b, offs), dtype=bound["out_dtype"] or a.dtype, device=bound["self"].device)


STAND_INS[torch.ops.aten._grouped_mm.default] = _result


def _rotated(shard: Tensor, d: int, places: Tensor) -> Tensor:
    """Dim `d` comes out major, as `_product` wants it."""
    return shard.movedim(d, 0).index_select(0, places).movedim(0, d)


def _leaving_the_experts(form: Factors, operands: list[Any], like: Layout | None) -> tuple[list[Any], Any]:
    """Where an axis splits both the experts and the tokens, the experts keep it, and the tokens travel."""
    stacks = [x for x, names in zip(operands, form.ins) if x and names and names[0] == "g" and x.ndim == 3]
    stacks += [like] if like and like.ndim == 3 and not stacks else []
    axes: Sequence[str] = stacks[0].dims[0].axes if stacks and any("j" in (names or ()) for names in form.ins) else ()
    rest = [x if not x or not names or "g" in names else x.without(axes) for x, names in zip(operands, form.ins)]
    if like and like.ndim == 3:  # a weight's gradient: the operands say how each matrix is split
        return rest, like.without([axis for axis in like.axes if axis not in axes])
    return rest, like and like.without(axes)


def _grouped(form: Factors, operands: list[Any], outs: list[Tensor], like: Layout | None, at: int = 2) -> Plan:
    """`form.kernel` is the product of a rank's own groups. Operand number `at` is `offs`, which has no names."""
    operands, like = _leaving_the_experts(form, operands, like)
    plan = solve(Factors(form.ins, form.outs, whole=form.whole, sizes=form.sizes, like=like), operands, outs)
    layouts = zip([*form.ins, *form.outs], [*plan.in_layouts, *plan.out_layouts])
    split = {name: dim for names, x in layouts if names for name, dim in zip(names, x.dims)}
    if len(split["g"]) > 1:  # interleaved experts: a rank's groups must follow one another
        return _grouped(form, [x and x.without(split["g"].axes) for x in plan.in_layouts], outs, None, at)

    def product(here: Here, shards: Sequence[Any], offs: Tensor | None) -> list[Tensor]:
        local = *shards[:at], offs, *shards[at + 1 :]
        return results(form.kernel(here, *local) if form.kernel else here.call(*local))

    def kernel(here: Here, *shards: Any) -> Any:
        if not any(math.prod(x.local_shape(here.coords)) for x in here.outs):
            return [shards[0].new_empty(x.local_shape(here.coords), dtype=x.dtype) for x in here.outs]
        offs: Any = shards[at]
        if offs is None:
            return product(here, shards, None)
        offs = sum((offs - start).clamp(0, stop - start) for start, stop in split["j"].runs(here.coords) or [(0, 0)])
        if not split["g"].axes:
            return product(here, shards, offs)
        # The first group must start at 0, so the cut dim is rotated until this rank's first group does.
        low, high = split["g"][0].span(here.coords)
        first, places = offs[low - 1] if low else 0, torch.arange(split["j"].length(here.coords), device=offs.device)
        turned, mine = (places + first) % len(places), (places >= first) & (places < offs[high - 1])
        rotated = [_rotated(x, n.index("j"), turned) if "j" in (n or ()) else x for x, n in zip(shards, form.ins)]

        def back(result: Tensor, d: int) -> Tensor:
            return result.index_select(d, (places - first) % len(places)).where(mine if d else mine[:, None], 0)

        made = product(here, rotated, offs[low:high] - first)
        return [back(x, names.index("j")) if "j" in names else x for x, names in zip(made, form.outs)]

    return Plan(plan.in_layouts, plan.out_layouts, kernel, skip_empty=True)


@torch.library.custom_op("hp::grouped_mm", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _in_any_dtype(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    """torch's kernel, with a fake one that isn't only for bfloat16, so that it can be traced."""
    return aten._grouped_mm(a, b, offs).contiguous()


_in_any_dtype.register_fake(lambda a, b, offs: a.new_empty(_grouped_shape(a, b, offs)))


def _product(here: Here, a: Tensor, b: Tensor, offs: Tensor | None, bias: Tensor | None) -> Tensor:
    if a.dtype == torch.bfloat16 or bias is not None or here.outs[0].dtype != a.dtype:
        return grouped_product(here.call, a, b, offs, bias)
    return grouped_product(torch.ops.hp.grouped_mm.default, a, b, offs)


@rule("_grouped_mm")
def grouped_mm(a: Layout, b: Layout, offs: Layout | None, *, out: Tensor, like: Layout | None) -> Plan:
    form = Factors(_FORMS[a.ndim, b.ndim])
    return _grouped(Factors([*form.ins, None, None], form.outs, kernel=_product), [a, b, offs, None], [out], like)


# What transformers calls in its place while it is being traced.
_TRACED = {
    "transformers::grouped_mm_fallback": Factors(["j k", "g k n", None], ["j n"]),
    "transformers::grouped_mm_fallback_backward": Factors(["j k", "g k n", None, "j n"], ["j k", "g k n"]),
}


def is_grouped_product(op: Op) -> bool:
    """Of two matrices or stacks, with the offsets as the third operand."""
    return op is aten._grouped_mm.default or op.name() in _TRACED


@family(lambda op: op.name() in _TRACED)
def traced_grouped_mm(*, op: Op, operands: list[Any], out: Any) -> Plan:
    return _grouped(_TRACED[op.name()], operands, results(out), None)


def _padded(shard: Tensor, count: int) -> Tensor:
    """With zeros, until its last `count` sizes are positive multiples of 16."""
    return resized(shard, [*shard.shape[:-count], *(max(size + -size % 16, 16) for size in shard.shape[-count:])])


def _dense(shard: Tensor) -> Tensor:
    return aligned(shard.reshape(-1)).view(shard.shape)


def _scaled_product(by_column: list[int], here: Here, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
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
    return Factors(ins, ["m n"], whole=whole, added=[4], kernel=functools.partial(_scaled_product, by_column))


@rule("_scaled_grouped_mm _scaled_grouped_mm_v2")
def scaled_grouped_mm(a: Layout, b: Layout, *, bound: Kwargs, operands: list[Any], out: Tensor) -> Plan | None:
    """A rank's groups may have any size, which CUDA takes only where they are rows of the result."""
    if operands[2].dtype != torch.float32 or ("recipe_a" in bound and _recipes(bound) != [_BY_ROW] * 2):
        return None
    form = Factors(_FORMS[a.ndim, b.ndim])
    ins = [*form.ins, *_SCALES[a.ndim, b.ndim], *[None] * len(operands[4:])]
    factors = Factors(ins, form.outs, whole="j" if b.ndim == 2 else "", kernel=functools.partial(_scaled_product, [1]))
    return _grouped(factors, operands, [out], None, at=4)


def _scaled_result(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    """`rest` has a scale, a recipe and a swizzle for each matrix, and then `offs`."""
    *lead, columns = _grouped_shape(a, b, rest[6] if len(rest) > 6 else None)
    return a.new_empty(*lead, columns + -columns % 8, dtype=torch.bfloat16)[..., :columns]


patches.give_meta_kernel(aten._scaled_grouped_mm_v2.default, _scaled_result)
# Without an `out_dtype`, its meta kernel gives float8.
STATIC_MENDS[aten._scaled_grouped_mm.default] = lambda out, bound: out.to(torch.bfloat16)
