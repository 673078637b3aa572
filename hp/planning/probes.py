"""A probe: running one op of a sketch with one dim of one operand split, to see what its rule makes of that."""

from typing import Any, NamedTuple

import torch

from hp.graph.graph import Node, Symbol
from hp.graph.program import mapped
from hp.layout import Dim, Layout, Mesh
from hp.ops.schema import results, schema_of
from hp.runtime.context import state
from hp.runtime.tensor import layout_or_none
from hp.transforms.guessing import Guessing
from hp.transforms.jit.outputs import refreshed


class Cut(NamedTuple):
    """How a tensor is split over one axis."""

    position: int
    dim: Dim


class Outcome(NamedTuple):
    results: dict[int, Cut]  # by position, those that come out split
    partners: dict[int, Cut]  # the other operands that it splits to match
    moved: int  # about the bytes that change ranks
    summed: int  # the bytes of the results that are left pending
    is_awkward: bool  # it is a view that cuts across the split, as when a fused weight's results are taken apart


def _cut_of(layout: Layout | None) -> Cut | None:
    return next((Cut(d, dim) for d, dim in enumerate(layout.dims) if dim.axes), None) if layout else None


class Prober:
    """For an axis of one size. Layers repeat each other, so outcomes are remembered."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.policy = mesh, Guessing(2)
        self.known: dict[Any, Outcome] = {}
        self.forms: dict[Node, Any] = {}

    def outcome(self, node: Node, operand: int, cut: Cut) -> Outcome:
        """Under `policy.tracing()`."""
        if node not in self.forms:
            self.forms[node] = node.op, repr(mapped(lambda s: s.shards, (node.args, dict(node.kwargs)), Symbol))
        if (key := (self.forms[node], operand, cut)) not in self.known:
            try:
                with torch.no_grad(), state.set(inside=True):
                    self.known[key] = self._run(node, operand, cut)
            except Exception:  # it can't run so, and no trial will try it
                self.known[key] = Outcome({}, {}, 0, 0, False)
        return self.known[key]

    def _run(self, node: Node, operand: int, cut: Cut) -> Outcome:
        tracer, tensors = self.policy.tracer, list[torch.Tensor]()

        def blank(symbol: Symbol) -> torch.Tensor:
            layout = Layout.replicated(self.mesh, symbol.shards[0].shape, symbol.shards[0].dtype)
            tensors.append(tracer.stand_ins.blank(layout.with_dim(*cut) if len(tensors) == operand else layout))
            return tensors[-1]

        tracer.nodes.clear()
        tracer.log.collectives.clear()
        args, kwargs = mapped(blank, (tuple(node.args), dict(node.kwargs)), Symbol)
        refreshed(made := [x for x in results(node.op(*args, **kwargs)) if isinstance(x, torch.Tensor)])
        layouts = list(map(layout_or_none, made))
        read = {old: new for traced in tracer.nodes for old, new in traced.moved.items()}
        others = {k: read[s].layout for k, x in enumerate(tensors) if k != operand and (s := tracer.symbol(x)) in read}
        cuts, partners = (
            {k: found for k, layout in table.items() if (found := _cut_of(layout))}
            for table in (dict(enumerate(layouts)), others)
        )
        moved = min(sum(c.nbytes for c in tracer.log.collectives) * self.mesh.size, tensors[operand].nbytes)
        is_lopsided = any(x and x.owners for x in layouts) or (
            cut.dim.even and not all(c.dim.even for c in cuts.values())
        )
        summed = sum(layout.shard_bytes for layout in layouts if layout and layout.pending)
        return Outcome(cuts, partners, moved, summed, schema_of(node.op).is_view and bool(moved or is_lopsided))
