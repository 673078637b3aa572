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
from hp.ops.meta import Operand
from hp.ops.schema import Kwargs, Schema, results, schema_of
from hp.ops.solver import solve


class Decision(NamedTuple):
    how: Plan | Steps | None  # None: run the op itself on whole operands
    outs: Any = NotImplemented  # the results without data, where they are known


def rule_for(op: Op) -> table.Rule | None:
    """The op's own rule, or that of the functional op that it is a form of."""
    functional = schema_of(op).functional or op
    return table.RULES.get(op) or table.RULES.get(functional) or table.lookup(op) or table.lookup(functional)


def decide(op: Op, bound: Kwargs, forward: Sequence[Layout] = ()) -> Decision:
    """`bound` has an Operand for each tensor. `forward` has the layouts of the forward op's operands, in backward."""
    schema = schema_of(op)
    layouts = [item.layout if isinstance(item, Operand) else None for item in schema.operands(bound)]
    if private.is_composite(op) and op not in table.RULES:
        return Decision(table.by_function(functools.partial(private.run_composite, op)))
    rule = rule_for(op)
    own_draws = torch.Tag.nondeterministic_seeded in op.tags and any(l and l.mesh.rng == "sharded" for l in layouts)
    reads = torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags
    reads = reads or "index_put" in schema.name  # only its rule refuses bad input without data, and before any write
    if not (schema.is_view or forward or own_draws or reads or any(layout and layout.axes for layout in layouts)):
        return Decision(None)
    if rule is None and op.namespace != "aten" and not schema.is_view:
        return Decision(None)  # the fallback needs no fake kernel, and a user's op may have none
    if schema.outs and schema.functional:
        meta.check_casts(schema, bound)
        return Decision(Steps(_by_functional), meta.shapes(schema, bound))
    outs = meta.shapes(schema, bound)
    try:
        how = _apply(rule, schema, bound, layouts, outs, forward) if rule else None
    except ShardingError as error:
        raise ShardingError(f"{op} on {', '.join(str(l) for l in layouts if l)}: {error}") from None
    if how is None and schema.is_view:  # a view of a whole copy, which aliasing keeps in step
        ins, made = tuple(l and l.whole for l in layouts), tuple(_whole(layouts[0], out) for out in results(outs))
        how = Plan(ins, made, by_gathering=any(layout and layout.split_axes for layout in layouts))
    if how is None and any(layout and layout.split_axes for layout in layouts):
        how = _decomposition(schema)
    if schema.is_view and isinstance(how, Plan) and layouts[0] and layouts[0].owners:
        how = _keeping_owners(how, layouts[0])
    return Decision(how, outs)


def check(op: Op, bound: Kwargs) -> None:
    """Raise if the op's own rule refuses the call."""
    schema, rule = schema_of(op), table.RULES.get(op)
    if rule and not schema.is_view and (outs := meta.shapes(schema, bound)) is not NotImplemented:
        _apply(
            rule,
            schema,
            bound,
            [x.layout if isinstance(x, Operand) else None for x in schema.operands(bound)],
            outs,
            (),
        )


def _whole(source: Any, out: torch.Tensor) -> Layout:
    return Layout.replicated(source.mesh, out.shape, out.dtype)


def _apply(
    rule: table.Rule, schema: Schema, bound: Kwargs, layouts: list[Any], outs: Any, forward: Sequence[Layout]
) -> Plan | Steps | None:
    derived = schema.functional is not None and schema.op not in table.RULES and rule is rule_for(schema.functional)
    seen = [layout.fetched if layout else item for layout, item in zip(layouts, schema.operands(bound))]
    visible = schema.with_operands(bound, seen)
    writes, flat = schema.writes(bound), results(outs) if schema.returned else []
    like = next((l for l in forward for out in flat if isinstance(out, torch.Tensor) and out.shape == l.shape), None)
    op = schema.functional if derived and schema.functional else schema.op
    how = rule(visible, {"op": op, "out": outs, "like": like, "operands": seen, "bound": visible})
    if isinstance(how, Factors):
        if outs is NotImplemented and op.namespace == "aten":
            return None  # torch has no meta kernel for it
        if outs is NotImplemented:
            raise ShardingError("its results' shapes are unknown. Give the op a fake kernel, with `register_fake`.")
        target = writes[0] if writes and schema.written else None
        how = solve(how, layouts, flat, target, updated=writes if op.namespace != "aten" else ())
        if target is not None and layouts[target].owners:
            how = _on_owner(how, layouts, target)
    if derived and how is not None:
        assert isinstance(how, Plan | Steps)
        if isinstance(how, Steps) or how.kernel or how.in_layouts[0] is not how.out_layouts[0]:
            return Steps(_by_functional)
    if not isinstance(how, Plan | Steps | None):
        raise ShardingError(f"its rule returned {how!r}. Return hp.Factors(...).")
    return how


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
    assert schema.functional
    functional = schema_of(schema.functional)
    bound = dict(zip(functional.names, (value for name, value in run.bound.items() if name not in schema.outs)))
    targets = results([run.bound[name] for name in schema.written])
    if schema.outs and bound.get("dtype", False) is None and "dim" in bound and "norm" not in schema.name:
        bound["dtype"] = targets[0].dtype  # reductions and scans compute in the dtype of `out`
    args, kwargs = functional.unbind(bound)
    for target, value in zip(targets, results(functional.op(*args, **kwargs))):
        if schema.outs and target.shape != value.shape:
            target.resize_as_(value)
        target.copy_(value)
