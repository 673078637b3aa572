"""From one call, with layouts for tensors, to what must be done: a Plan, Steps, or a run on whole tensors."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.compat.private import Op
from hp.errors import ShardingError
from hp.layout import Layout
from hp.ops import meta, table
from hp.ops.factors import Factors, Plan, Run, Steps
from hp.ops.operand import Operand
from hp.ops.schema import INDEX_PUTS, Kwargs, Schema, results, schema_of
from hp.ops.solver import solve


class Decision(NamedTuple):
    how: Plan | Steps | None  # None: run the op itself on whole operands
    outs: Any = NotImplemented  # the results without data, where they are known


def rule_for(op: Op) -> table.Rule | None:
    """The op's own rule, or that of the functional op that it is a form of."""
    functional = schema_of(op).functional or op
    return table.RULES.get(op) or table.RULES.get(functional) or table.lookup(op) or table.lookup(functional)


def decide(op: Op, bound: Kwargs, forward: Sequence[Layout] = (), insists: bool = False) -> Decision:
    """`bound` has an Operand for each tensor. `forward` has the layouts of the forward op's operands, in backward.

    insists: ask the rule even if nothing is split.
    """
    schema, rule = schema_of(op), rule_for(op)
    if private.is_composite(op) and op not in table.RULES:
        return Decision(table.by_function(functools.partial(private.run_composite, op)))
    layouts = _layouts(schema, bound)
    if schema.is_view:
        return _decide_view(schema, rule, bound, forward)
    if not forward and not insists and not _needs_a_plan(schema, [layout for layout in layouts if layout]):
        return Decision(None)
    if rule is None and op.namespace != "aten":
        return Decision(None)  # the fallback needs no fake kernel, and a user's op may have none
    if schema.outs and schema.functional:
        meta.check_casts(schema, bound)
        return Decision(Steps(_by_functional), meta.shapes(schema, bound))
    outs = meta.shapes(schema, bound)
    how = _ask(rule, schema, bound, outs, forward)
    if how is None and any(layout and layout.split_axes for layout in layouts):
        how = _decomposition(schema)
    return Decision(how, outs)


def check(op: Op, bound: Kwargs) -> None:
    """Raise if the op's own rule refuses the call."""
    schema, rule = schema_of(op), table.RULES.get(op)
    if rule and not schema.is_view and (outs := meta.shapes(schema, bound)) is not NotImplemented:
        _ask(rule, schema, bound, outs, ())


def _layouts(schema: Schema, bound: Kwargs) -> list[Any]:
    return [item.layout if isinstance(item, Operand) else None for item in schema.operands(bound)]


def _needs_a_plan(schema: Schema, layouts: list[Layout]) -> bool:
    """On replicated operands, most ops can just run."""
    tags = schema.op.tags
    own_draws = torch.Tag.nondeterministic_seeded in tags and layouts[0].mesh.rng == "sharded"
    reads_data = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
    # Only index_put's rule refuses bad input without data, and before any write.
    return any(layout.axes for layout in layouts) or own_draws or reads_data or schema.name in INDEX_PUTS


def _decide_view(schema: Schema, rule: table.Rule | None, bound: Kwargs, forward: Sequence[Layout]) -> Decision:
    outs, layouts = meta.shapes(schema, bound), _layouts(schema, bound)
    how = _ask(rule, schema, bound, outs, forward)
    if how is None:  # a view of a whole copy, which aliasing keeps in step
        made = tuple(Layout.replicated(layouts[0].mesh, out.shape, out.dtype) for out in results(outs))
        is_split = any(layout and layout.split_axes for layout in layouts)
        how = Plan(tuple(layout and layout.whole for layout in layouts), made, by_gathering=is_split)
    if isinstance(how, Plan) and layouts[0] and layouts[0].owners:
        how = _keeping_owners(how, layouts[0])
    return Decision(how, outs)


def _ask(
    rule: table.Rule | None, schema: Schema, bound: Kwargs, outs: Any, forward: Sequence[Layout]
) -> Plan | Steps | None:
    """What the rule says, with Factors solved."""
    if rule is None:
        return None
    layouts = _layouts(schema, bound)
    derived = schema.functional is not None and schema.op not in table.RULES and rule is rule_for(schema.functional)
    seen = [layout.fetched if layout else item for layout, item in zip(layouts, schema.operands(bound))]
    visible, shapes = schema.with_operands(bound, seen), [getattr(out, "shape", None) for out in results(outs)]
    # The gradient of a transposed stack of matrices is built transposed.
    forward = [*forward, *(x.replace(dims=[x.dims[d] for d in (0, 2, 1)]) for x in forward if x.ndim == 3)]
    like = next((layout for layout in forward if schema.returned and layout.shape in shapes), None)
    op = schema.functional if derived else schema.op
    try:
        how = rule(visible, {"op": op, "out": outs, "like": like, "operands": seen, "bound": visible})
        how = _solved(how, schema, bound, outs) if isinstance(how, Factors) else how
        if not isinstance(how, Plan | Steps | None):
            raise ShardingError(f"its rule returned {how!r}. Return hp.Factors(...).")
    except ShardingError as error:
        raise ShardingError(f"{schema.op} on {', '.join(str(l) for l in layouts if l)}: {error}") from None
    if derived and how and (isinstance(how, Steps) or how.kernel or how.in_layouts[0] is not how.out_layouts[0]):
        return Steps(_by_functional)
    return how


def _solved(factors: Factors, schema: Schema, bound: Kwargs, outs: Any) -> Plan | None:
    is_aten, layouts, writes = schema.op.namespace == "aten", _layouts(schema, bound), schema.writes(bound)
    if outs is NotImplemented and is_aten:
        return None  # torch has no meta kernel for it
    if outs is NotImplemented:
        raise ShardingError("its results' shapes are unknown. Give the op a fake kernel, with `register_fake`.")
    target = writes[0] if writes and schema.written else None
    plan = solve(factors, layouts, results(outs) if schema.returned else [], target, updated=() if is_aten else writes)
    return _on_owner(plan, layouts, target) if target is not None and layouts[target].owners else plan


def _on_owner(plan: Plan, layouts: list[Any], target: int) -> Plan:
    """The owner writes. An operand that it owns too need not be fetched."""
    owners = layouts[target].owners
    if plan.in_layouts[target] is not layouts[target].fetched:
        return plan
    ins = (
        old if old and old.owners == owners and old.fetched is new else new
        for old, new in zip(layouts, plan.in_layouts)
    )
    outs = (out and out.replace(owners=owners) for out in plan.out_layouts)
    return dataclasses.replace(plan, in_layouts=tuple(ins), out_layouts=tuple(outs))


def _keeping_owners(plan: Plan, source: Layout) -> Plan:
    if plan.in_layouts[0] is not source.fetched:
        return plan
    outs = tuple(out.replace(owners=out.owners + source.owners) for out in plan.out_layouts)
    return dataclasses.replace(plan, in_layouts=(source, *plan.in_layouts[1:]), out_layouts=outs)


@functools.cache
def _core_decompositions() -> Any:
    return private.decompositions(core=True).materialize()


def _decomposition(schema: Schema) -> Steps | None:
    if torch.Tag.nondeterministic_seeded in schema.op.tags:  # a decomposition would draw other numbers
        return None
    if schema.functional:
        return Steps(_by_functional) if schema.functional in _core_decompositions() else None
    fn = _core_decompositions().get(schema.op)
    return fn and table.by_function(fn)


def _by_functional(run: Run, *_: Any) -> Any:
    """An in-place or `out=` op as its functional form and a copy."""
    schema = schema_of(run.op)
    functional, bound = schema.as_functional(run.bound)
    targets = results([run.bound[name] for name in schema.written])
    if schema.outs and bound.get("dtype", False) is None and "dim" in bound and "ord" not in bound and "p" not in bound:
        bound["dtype"] = targets[0].dtype  # reductions and scans, but not norms, compute in the dtype of `out`
    for target, value in zip(targets, results(functional.call(bound))):
        if schema.outs and target.shape != value.shape:
            target.resize_as_(value)
        target.copy_(value)
