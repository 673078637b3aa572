"""The grouped matrix product of a mixture of experts, split by token, by feature or by expert.

Where an operand is 2-d, `offs` cuts one of its dims into groups. A rank counts those cuts in its own part of that dim.
"""

from typing import Any

import torch

from hp.layout import Layout
from hp.ops.factors import Factors, Here, Plan
from hp.ops.meta import STAND_INS
from hp.ops.solver import solve
from hp.ops.table import rule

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


@rule("_grouped_mm")
def grouped_mm(a: Layout, b: Layout, offs: Layout | None, *, out: torch.Tensor, like: Layout | None) -> Plan:
    form = Factors(_FORMS[a.ndim, b.ndim])
    (made,), cut = form.outs, offs is not None
    plan = solve(Factors([*form.ins, None, None], form.outs, like=like), [a, b, offs, None], [out])
    split = dict(
        zip([*form.ins[0], *form.ins[1], *made], [d for x in (*plan.in_layouts[:2], *plan.out_layouts) for d in x.dims])
    )
    if len(split["g"]) > 1:  # interleaved experts: a rank's groups must follow one another
        whole = [x and x.without(split["g"].axes) for x in plan.in_layouts]
        return grouped_mm(*whole[:3], out=out, like=None)

    def kernel(here: Here, a: torch.Tensor, b: torch.Tensor, offs: Any, _: None) -> torch.Tensor:
        if 0 in here.shape:
            return a.new_empty(here.shape, dtype=out.dtype)
        product = lambda a, b, offs: here.call(*(_aligned(x, x.stride(-1) != 1) for x in (a, b)), offs)
        if not cut:
            return product(a, b, None)
        offs = sum((offs - start).clamp(0, stop - start) for start, stop in split["j"].runs(here.coords) or [(0, 0)])
        if not split["g"].axes:
            return product(a, b, offs)
        # The first group must start at 0, so the cut dim is rotated until this rank's first group does.
        low, high = split["g"][0].span(here.coords)
        first, places = offs[low - 1] if low else 0, torch.arange(split["j"].length(here.coords), device=a.device)
        turned = (places + first) % len(places)
        a, b = (x.index_select(n.index("j"), turned) if "j" in n else x for x, n in zip((a, b), form.ins))
        result = product(a, b, offs[low:high] - first)
        if "j" not in made:
            return result
        d, mine = made.index("j"), (places >= first) & (places < offs[high - 1])
        return result.index_select(d, (places - first) % len(places)).where(mine if d else mine[:, None], 0)

    return Plan(plan.in_layouts, plan.out_layouts, kernel, skip_empty=True)
