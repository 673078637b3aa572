"""The grouped matrix product of a mixture of experts, split by token, by feature or by expert.

Where an operand is 2-d, `offs` cuts one of its dims into groups. A rank counts those cuts in its own part of that dim.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Plan
from hp.ops.meta import STAND_INS
from hp.ops.schema import results
from hp.ops.solver import solve
from hp.ops.table import family, rule

# By the operands' numbers of dims. `j` is the dim that is cut.
FORMS = {
    (2, 3): "j k, g k n -> j n",
    (3, 2): "g m k, k j -> m j",
    (2, 2): "m j, j n -> g m n",
    (3, 3): "g m k, g k n -> g m n",
}


def _result(bound: dict[str, Any]) -> torch.Tensor:
    """torch's meta kernel takes only bfloat16."""
    a, b, offs = (bound[name] for name in ("self", "mat2", "offs"))
    form = Factors(FORMS[a.layout.ndim, b.layout.ndim])
    sizes = dict(
        zip([*form.ins[0], *form.ins[1], "g"], [*a.layout.shape, *b.layout.shape, *(offs.layout.shape if offs else ())])
    )
    return torch.empty(
        [sizes[name] for name in form.outs[0]], dtype=bound["out_dtype"] or a.layout.dtype, device=a.device
    )


STAND_INS[torch.ops.aten._grouped_mm.default] = _result


def aligned(shard: torch.Tensor, by_column: bool = False) -> torch.Tensor:
    """With each row, or column, dense and starting at a multiple of 16 bytes, as CUDA's kernels want them."""
    if by_column:
        return aligned(shard.mT).mT
    size, step, strides = shard.shape[-1], 16 // shard.element_size(), shard.stride()[:-1]
    if shard.stride(-1) == 1 and shard.storage_offset() % step == 0:
        if all(n >= size and n % step == 0 for n in strides):
            return shard
    return shard.new_empty(*shard.shape[:-1], size + -size % step)[..., :size].copy_(shard)


def _rotated(shard: torch.Tensor, d: int, places: torch.Tensor) -> torch.Tensor:
    """Dim `d` comes out major, as `_product` wants it."""
    return shard.movedim(d, 0).index_select(0, places).movedim(0, d)


def grouped(form: Factors, operands: list[Any], outs: list[torch.Tensor], like: Layout | None, at: int = 2) -> Plan:
    """`form.kernel` is the product of a rank's own groups. Operand number `at` is `offs`, which has no names."""
    plan = solve(Factors(form.ins, form.outs, whole=form.whole, sizes=form.sizes, like=like), operands, outs)
    layouts = zip([*form.ins, *form.outs], [*plan.in_layouts, *plan.out_layouts])
    split = {name: dim for names, x in layouts if names for name, dim in zip(names, x.dims)}
    if len(split["g"]) > 1:  # interleaved experts: a rank's groups must follow one another
        return grouped(form, [x and x.without(split["g"].axes) for x in plan.in_layouts], outs, None, at)

    def product(here: Here, shards: Sequence[Any], offs: torch.Tensor | None) -> list[torch.Tensor]:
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

        def back(result: torch.Tensor, d: int) -> torch.Tensor:
            return result.index_select(d, (places - first) % len(places)).where(mine if d else mine[:, None], 0)

        made = product(here, rotated, offs[low:high] - first)
        return [back(x, names.index("j")) if "j" in names else x for x, names in zip(made, form.outs)]

    return Plan(plan.in_layouts, plan.out_layouts, kernel, skip_empty=True)


def _product(here: Here, a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
    """A rank's groups may have any size, and CUDA takes those only if the cut dim is major, in the result too."""
    if (a.ndim, b.ndim) == (3, 2):
        return _product(here, b.mT, a.mT, *rest).mT.contiguous()
    a_by_column = b.ndim == 2 or (a.ndim == 3 and a.stride(-1) != 1)
    return here.call(aligned(a, a_by_column), aligned(b, b.ndim == 3 and b.stride(-1) != 1), *rest)


@rule("_grouped_mm")
def grouped_mm(a: Layout, b: Layout, offs: Layout | None, *, out: torch.Tensor, like: Layout | None) -> Plan:
    form = Factors(FORMS[a.ndim, b.ndim])
    return grouped(Factors([*form.ins, None, None], form.outs, kernel=_product), [a, b, offs, None], [out], like)


# What transformers calls in its place while it is being traced.
_TRACED = {
    "transformers::grouped_mm_fallback": Factors(["j k", "g k n", None], ["j n"]),
    "transformers::grouped_mm_fallback_backward": Factors(["j k", "g k n", None, "j n"], ["j k", "g k n"]),
}


@family(lambda op: op.name() in _TRACED)
def traced_grouped_mm(*, op: Op, operands: list[Any], out: Any) -> Plan:
    return grouped(_TRACED[op.name()], operands, results(out), None)
