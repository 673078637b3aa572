"""The grouped matrix product of a mixture of experts, split by token, by feature or by expert.

Where an operand is 2-d, `offs` cuts one of its dims into groups. A rank counts those cuts in its own part of that dim.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hp._torch import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Plan
from hp.ops.meta import STAND_INS
from hp.ops.schema import results
from hp.ops.solver import solve
from hp.ops.table import family, rule

# By the operands' numbers of dims. `j` is the dim that is cut.
_FORMS = {
    (2, 3): "j k, g k n -> j n",
    (3, 2): "g m k, k j -> m j",
    (2, 2): "m j, j n -> g m n",
    (3, 3): "g m k, g k n -> g m n",
}


def _result(bound: dict[str, Any]) -> torch.Tensor:
    """torch's meta kernel takes only bfloat16."""
    a, b, offs = (bound[name] for name in ("self", "mat2", "offs"))
    form = Factors(_FORMS[a.layout.ndim, b.layout.ndim])
    sizes = dict(
        zip([*form.ins[0], *form.ins[1], "g"], [*a.layout.shape, *b.layout.shape, *(offs.layout.shape if offs else ())])
    )
    return torch.empty(
        [sizes[name] for name in form.outs[0]], dtype=bound["out_dtype"] or a.layout.dtype, device=a.device
    )


STAND_INS[torch.ops.aten._grouped_mm.default] = _result


def _aligned(shard: torch.Tensor, by_column: bool) -> torch.Tensor:
    """The kernel wants its rows, or columns, a multiple of 16 bytes apart, which an uneven shard's are not."""
    if by_column:
        return _aligned(shard.mT, False).mT
    size, step = shard.shape[-1], 16 // shard.element_size()
    if shard.stride(-1) == 1 and all(n >= size and n % step == 0 for n in shard.stride()[:-1]):
        return shard
    return shard.new_empty(*shard.shape[:-1], size + -size % step)[..., :size].copy_(shard)


def _grouped(form: Factors, operands: list[Any], outs: list[torch.Tensor], like: Layout | None) -> Plan:
    """`offs` is the third operand. In `form`, it and any absent operand have no names."""
    plan = solve(Factors(form.ins, form.outs, like=like), operands, outs)
    layouts = zip([*form.ins, *form.outs], [*plan.in_layouts, *plan.out_layouts])
    split = {name: dim for names, x in layouts if names for name, dim in zip(names, x.dims)}
    if len(split["g"]) > 1:  # interleaved experts: a rank's groups must follow one another
        return _grouped(form, [x and x.without(split["g"].axes) for x in plan.in_layouts], outs, None)

    def product(here: Here, shards: Sequence[Any], offs: torch.Tensor | None) -> list[torch.Tensor]:
        aligned = [_aligned(x, x.stride(-1) != 1) if names else x for x, names in zip(shards, form.ins)]
        return results(here.call(*aligned[:2], offs, *aligned[3:]))

    def kernel(here: Here, *shards: Any) -> Any:
        if not any(math.prod(x.local_shape(here.coords)) for x in here.outs):
            return [shards[0].new_empty(x.local_shape(here.coords), dtype=x.dtype) for x in here.outs]
        offs: Any = shards[2]
        if offs is None:
            return product(here, shards, None)
        offs = sum((offs - start).clamp(0, stop - start) for start, stop in split["j"].runs(here.coords) or [(0, 0)])
        if not split["g"].axes:
            return product(here, shards, offs)
        # The first group must start at 0, so the cut dim is rotated until this rank's first group does.
        low, high = split["g"][0].span(here.coords)
        first, places = offs[low - 1] if low else 0, torch.arange(split["j"].length(here.coords), device=offs.device)
        turned, mine = (places + first) % len(places), (places >= first) & (places < offs[high - 1])
        rotated = [x.index_select(n.index("j"), turned) if "j" in (n or ()) else x for x, n in zip(shards, form.ins)]

        def back(result: torch.Tensor, d: int) -> torch.Tensor:
            return result.index_select(d, (places - first) % len(places)).where(mine if d else mine[:, None], 0)

        made = product(here, rotated, offs[low:high] - first)
        return [back(x, names.index("j")) if "j" in names else x for x, names in zip(made, form.outs)]

    return Plan(plan.in_layouts, plan.out_layouts, kernel, skip_empty=True)


@rule("_grouped_mm")
def grouped_mm(a: Layout, b: Layout, offs: Layout | None, *, out: torch.Tensor, like: Layout | None) -> Plan:
    form = Factors(_FORMS[a.ndim, b.ndim])
    return _grouped(Factors([*form.ins, None, None], form.outs), [a, b, offs, None], [out], like)


# What transformers calls in its place while it is being traced.
_TRACED = {
    "transformers::grouped_mm_fallback": Factors(["j k", "g k n", None], ["j n"]),
    "transformers::grouped_mm_fallback_backward": Factors(["j k", "g k n", None, "j n"], ["j k", "g k n"]),
}


@family(lambda op: op.name() in _TRACED)
def traced_grouped_mm(*, op: Op, operands: list[Any], out: Any) -> Plan:
    return _grouped(_TRACED[op.name()], operands, results(out), None)
