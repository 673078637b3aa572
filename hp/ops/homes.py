"""Planning a call whose operands have homes. Rules see none: the plan is made without them, and then given them."""

import dataclasses
from collections.abc import Sequence

import torch

from hp.compat.private import Op
from hp.layout import Home, Layout
from hp.ops import meta, planner
from hp.ops.factors import Plan
from hp.ops.operand import Operand
from hp.ops.planner import Decision
from hp.ops.schema import Kwargs, Schema, results, schema_of


def decide(op: Op, bound: Kwargs, forward: Sequence[Layout], home: Home | None) -> Decision:
    """As `planner.decide`, for a call that runs in `home`. All that it only reads is there already."""
    forward, schema = [layout.at(None) for layout in forward], schema_of(op)
    slots, written = schema.operands(bound), schema.writes(bound)
    if not any(isinstance(slot, Operand) and slot.layout.home for slot in slots):
        return planner.decide(op, bound, forward)
    homes = [
        home if i in written else slot.layout.home if isinstance(slot, Operand) else None
        for i, slot in enumerate(slots)
    ]
    bare = [Operand(x.layout.at(None), x.stride, x.device) if isinstance(x, Operand) else x for x in slots]
    bound = schema.with_operands(bound, bare)
    how, outs = planner.decide(op, bound, forward)
    if how is None:
        how, outs = _on_whole_shards(schema, bound)
    if isinstance(how, Plan):
        ins = tuple(layout and layout.at(own) for layout, own in zip(how.in_layouts, homes))
        how = dataclasses.replace(how, in_layouts=ins, out_layouts=tuple(x and x.at(home) for x in how.out_layouts))
    return Decision(how, outs)


def _on_whole_shards(schema: Schema, bound: Kwargs) -> Decision:
    """The op as it is, if the ranks outside its home can tell its results and its draws. Otherwise all must run it."""
    layouts = tuple(x.layout if isinstance(x, Operand) else None for x in schema.operands(bound))
    if any(layout and layout.split_axes for layout in layouts):
        return Decision(None)
    if schema.draws(bound) or (schema.outs and schema.functional):
        return planner.decide(schema.op, bound, insists=True)
    outs = NotImplemented if schema.outs else meta.shapes(schema, bound)
    if outs is NotImplemented:
        return Decision(None)
    made = results(outs) if schema.returned else []
    if not all(x is None or (isinstance(x, torch.Tensor) and x.layout == torch.strided) for x in made):
        return Decision(None)
    mesh = next(layout.mesh for layout in layouts if layout)
    whole = tuple(None if x is None else Layout.replicated(mesh, x.shape, x.dtype) for x in made)
    return Decision(Plan(tuple(layout and layout.whole for layout in layouts), whole), outs)
