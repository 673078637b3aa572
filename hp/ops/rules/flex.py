"""flex_attention, split by batch, by head or by query position. A rank sees all the keys of its heads.

`roles` has a letter for each dim of each tensor that a mod looks into: b, h or m where the index is just that argument
of the mod's, and otherwise `_`. So slopes[h] is split as the heads are, and only what a rank may need is gathered.
"""

from typing import Any

import torch

from hp.layout import Dim, Layout
from hp.ops import flex
from hp.ops.factors import Factors, Here, Plan, Run, Steps
from hp.ops.rules.helpers.forms import blank, pending_over
from hp.ops.rules.helpers.locate import positions
from hp.ops.schema import Kwargs
from hp.ops.solver import solve
from hp.ops.table import rule


def _names(roles: list[str]) -> list[str]:
    return [" ".join(letters) for letters in roles]


def _places(here: Here, dims: Any, device: torch.device) -> list[Any]:
    return [positions(dim, here.coords, device) if dim.axes else None for dim in dims]


class _Split:
    """How one attention is split. Forward and backward both work it out from the same operands."""

    def __init__(self, bound: Kwargs) -> None:
        q, k, v, blocks = bound["query"], bound["key"], bound["value"], bound["blocks"]
        self.group = q.shape[1] // k.shape[1]
        shared = "b h _ _" if self.group == 1 else "b _ _ _"
        # Each rank regroups the rows of a block mask for its own queries, so it needs them all. They are small.
        lists = [t and ["b", "h", None, None][: 3 + i % 2][-t.ndim :] for i, t in enumerate(blocks)]
        factors = Factors(["b h m _", shared, shared, *lists, *_names(bound["roles"])], ["b h m _"], like=q)
        q, k, v, *others = solve(factors, [q, k, v, *blocks, *bound["captured"]], [blank(q.shape, q.dtype)]).in_layouts
        # Where a group of query heads spans ranks, each rank has all the key heads and picks from them.
        parts = q.dims[1].unflatten([k.shape[1], self.group])
        self.picks = self.group > 1 and (parts is None or bool(parts[1].axes))
        if self.group > 1 and not self.picks:
            k, v = k.with_dim(1, parts[0]), v.with_dim(1, parts[0])
        self.q, self.ins = q, (q, k, v, *others)

    def like_queries(self, t: Any) -> Layout:
        return Layout.of(self.q.mesh, [*self.q.dims[:3], *map(Dim.whole, t.shape[3:])], t.dtype)

    def key_heads(self, here: Here, device: torch.device) -> torch.Tensor:
        return positions(self.q.dims[1], here.coords, device) // self.group

    def call(self, here: Here, q: Any, k: Any, v: Any, *others: Any, **changes: Any) -> Any:
        if self.picks:
            k, v = (t.index_select(1, self.key_heads(here, q.device)) for t in (k, v))
        return here.call(q, k, v, *others, places=_places(here, self.q.dims[:3], q.device), **changes)


@rule(flex.attention)
def attention(*, bound: Kwargs, out: Any) -> Plan:
    split = _Split(bound)
    return Plan(split.ins, tuple(map(split.like_queries, out)), split.call, skip_empty=True)


@rule(flex.attention_backward)
def attention_backward(*, bound: Kwargs) -> Steps:
    split, wanted = _Split(bound), bound["wanted"]
    ins = *split.ins, *(t and split.like_queries(t) for t in (bound["grad_out"], bound["grad_lse"]))
    inputs = *split.ins[:3], *split.ins[3 + len(bound["blocks"]) :]
    outs = [pending_over(inputs[i], split.q.axes) for i in wanted]

    def kernel(here: Here, q: torch.Tensor, *shards: Any) -> Any:
        zeros = lambda layout: q.new_zeros(layout.local_shape(here.coords), dtype=layout.dtype)
        if not q.numel():
            return list(map(zeros, outs))
        return [
            zeros(layout).index_add_(1, split.key_heads(here, q.device), grad) if split.picks and i in (1, 2) else grad
            for i, layout, grad in zip(wanted, outs, split.call(here, q, *shards))
        ]

    def scattered(run: Run, grad: torch.Tensor, given: Layout) -> torch.Tensor:
        """The gradient of gathered keys or values goes back to their split at once, or it would stay whole."""
        terms = run.layout(grad).pending
        stay = [mark for mark in terms if mark[0] not in given.split_axes]
        return run.move(grad, given.replace(pending=stay)) if len(stay) < len(terms) else grad

    def steps(run: Run, *operands: Any) -> Any:
        grads = run.local(kernel, outs, *(t if t is None else run.move(t, layout) for t, layout in zip(operands, ins)))
        return [scattered(run, grad, run.layout(operands[i])) if i < 3 else grad for i, grad in zip(wanted, grads)]

    return Steps(steps)


@rule(flex.block_mask)
def block_mask(*, roles: list[str], shape: list[int], out: Any) -> Factors:
    def kernel(here: Here, *shards: Any) -> Any:
        places = _places(here, here.outs[0].dims[:2], shards[0].device)
        return here.call(*shards, places=[*places, None], shape=[*here.shape[:2], *shape[2:]])

    return Factors(_names(roles), [["b", "h", None, None][: t.ndim] for t in out], whole="m", kernel=kernel)
