"""Dispatch: look the call up by op, layouts and static arguments, and run what was decided for it."""

import cmath
import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from hp.compat import patches, private
from hp.compat.private import Op
from hp.layout import Mesh
from hp.ops import planner
from hp.ops.factors import Plan, Steps
from hp.ops.meta import Operand
from hp.ops.schema import Args, Kwargs, Schema, pack, results, schema_of
from hp.runtime import gradients, manual
from hp.runtime import value as values
from hp.runtime.adapters import c10d
from hp.runtime.agreement import agree
from hp.runtime.context import on_behalf_of, state
from hp.runtime.gradients import Forward
from hp.runtime.runners import indirect, meshes
from hp.runtime.runners.planned import Planned, Viewing, view_again
from hp.runtime.tensor import ShardedTensor, wrap
from hp.runtime.value import Plain, Value

MOST_CALLS = 1 << 15
_grad_enabled, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype


class _OpFacts:
    """What dispatch needs to know of an op on every call."""

    def __init__(self, op: Op) -> None:
        self.dispatched = op  # held, since the facts are found by its id
        op = private.canonical(op)
        self.schema = schema = schema_of(op)
        rule = planner.rule_for(op)
        numeric = [name for name, kind in schema.types.items() if any(k in kind for k in ("number", "float", "Tensor"))]
        self.loose = frozenset(numeric if rule and rule.any_number else ())
        self.integers = {i for i, kind in enumerate(schema.types.values()) if kind in ("int", "List[int]", "bool")}
        self.is_view, self.adds = schema.is_view, op is torch.ops.aten.add.Tensor
        self.writes_lists = schema.writes_lists
        self.accumulates = op in gradients.ACCUMULATES
        self.wants_like = bool(rule and rule.wants("like"))
        self.asks_node = self.accumulates or self.wants_like


class _Call:
    """What was decided for one op on one set of layouts and static arguments."""

    def __init__(self, facts: _OpFacts, args: Args, kwargs: Kwargs, operands: list[Value], forward: Any) -> None:
        schema, supply = facts.schema, iter(operands)
        self.schema = schema
        self.op, self.layouts = schema.op, [value.layout for value in operands]
        self.mesh = self.layouts[0].mesh
        bound = schema.bind(args, kwargs)
        bound = schema.with_operands(
            bound, [next(supply).operand if isinstance(x, torch.Tensor) else x for x in schema.operands(bound)]
        )
        if any(value.operand.device.type not in ("cpu", "meta") for value in operands):
            patches.run_backward_in_calling_thread()
        in_shard_map = any(layout.is_manual for layout in self.layouts)
        how: Plan | Steps | None = None
        self.run: Callable[[Args, Kwargs, list[Value]], Any]
        if any(layout.mesh is not self.mesh for layout in self.layouts):
            self.run = meshes.across(schema, args, kwargs)
        elif schema.reshapes_self and not private.is_composite(self.op):
            self.run = indirect.Reshaping(schema)
        elif in_shard_map and not private.is_composite(self.op):
            self.run = manual.PerRank(schema, bound, self.layouts)
        elif self.op is torch.ops.aten.as_strided.default:
            self.run = indirect.as_strided
        else:
            with private.no_modes():  # a rule may try things on tensors of its own
                how, outs = planner.decide(self.op, bound, forward)
            if isinstance(how, Plan):
                self.run = (Viewing if schema.is_view else Planned)(schema, bound, how, outs)
            elif isinstance(how, Steps):
                self.run = indirect.Stepwise(schema, how, outs, self.layouts)
            else:
                self.run = indirect.OnWhole(schema, bound, self.layouts)
        targets = getattr(self.run, "targets", self.layouts)
        self.forward = Forward(
            tuple(layout.reduced for layout in self.layouts if layout.split_axes),
            tuple(
                v.operand for v, target in zip(operands, targets) if set(v.layout.split_axes) - set(target.split_axes)
            ),
        )
        made = how.out_layouts if isinstance(how, Plan) else ()
        # A gradient needs no hint where it has its operand's shape, or is a rearrangement of what has.
        kept = all(out and all(out.numel == layout.numel for layout in self.forward.split) for out in made)
        alike = bool(made) and kept and (schema.is_view or torch.Tag.pointwise in self.op.tags)
        self.hints = bool(self.forward.gathered or (self.forward.split and not alike))
        self.unsettled = isinstance(how, Steps) or any(out and (out.pending or out.owners) for out in made)
        self.unsettled &= not in_shard_map
        # The operands whose pending reductions, or owners, pass through to the results.
        self.passed = [
            k
            for k, (old, new) in enumerate(zip(self.layouts, targets))
            if made and old is new and old is not old.reduced
        ]
        self.draws = schema.draws(bound)
        self.plain = _plain_reads(schema, bound, operands) if self.mesh.backend == "distributed" else []
        self.subject = f"a plain operand of {self.op}"
        self.careful = (
            any(layout.dtype.is_complex for layout in self.layouts)
            or self.op.namespace != "aten"
            or self.draws
            or "fft" in schema.name
        )

    def go(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        """The first run checks the plan. It then puts the quickest way in its own place."""
        result = (self.run_carefully if self.careful else self.run)(args, kwargs, operands)
        quickest = self.run.shortcut(args, kwargs) if isinstance(self.run, Planned | indirect.OnWhole) else self.run
        vars(self)["go"] = self.run_carefully if self.careful else quickest
        return result

    def run_carefully(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        if self.draws:
            generator = self.schema.bind(args, kwargs).get("generator")
            agree.note_draw(self.mesh, self.op, generator, any(layout.split_axes for layout in self.layouts))
        with private.lazy_signs():
            return self.run(args, kwargs, operands)


def _plain_reads(schema: Schema, bound: Kwargs, operands: list[Value]) -> list[int]:
    """The plain operands that ranks must agree on. One that only receives a result may hold anything before."""
    slots = [i for i, x in enumerate(schema.operands(bound)) if isinstance(x, Operand)]
    is_shared_out = torch.Tag.pointwise in schema.op.tags and any(value.layout.axes for value in operands)
    written = set(schema.writes(bound)) - ({0} if is_shared_out and schema.name != "copy_" else set())
    return [k for k, value in enumerate(operands) if type(value) is Plain and slots[k] not in written]


_facts: dict[int, _OpFacts] = {}
_calls: collections.OrderedDict[tuple[Any, ...], _Call] = collections.OrderedDict()


def forget_calls() -> None:
    """For when a rule changes."""
    _facts.clear()
    _calls.clear()


def _mesh_of(args: Args, kwargs: Any) -> Mesh:
    return next(x._value.layout.mesh for x in results([args, *(kwargs or {}).values()]) if isinstance(x, ShardedTensor))


def _describe(item: Any, loose: bool, key: list[Any], operands: list[Value], everything: Any) -> None:
    """Add an argument to the key, and its tensors to `operands`."""
    kind = type(item)
    if kind is int and not loose or item is None:
        key.append(item)
    elif kind is list or kind is tuple:
        key.append(list)
        for element in item:
            if type(element) is ShardedTensor:
                operands.append(element._value)
                key.append(element._value.operand)
            else:
                _describe(element, loose, key, operands, everything)
        key.append(tuple)
    elif isinstance(item, torch.Tensor):
        mesh = operands[0].layout.mesh if operands else _mesh_of(*everything)  # once: a list may hold hundreds
        value = item._value if isinstance(item, ShardedTensor) else Plain(item, mesh)
        operands.append(value)
        key += value.operand, type(value)
    elif loose and kind in (int, float, complex):
        key.append((kind, item == 0, cmath.isfinite(item)))
    else:
        key.append((kind, None if kind is torch.Generator else item))


def dispatch(cls: type, op: Op, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    facts = _facts.get(id(op)) or _facts.setdefault(id(op), _OpFacts(op))
    key: list[Any] = [facts, facts.is_view or _default_dtype()]  # integers divide into the default dtype
    operands: list[Value] = []
    position = 0
    for item in args:
        kind = type(item)
        if kind is ShardedTensor:
            value = item._value
            operands.append(value)
            key.append(value.operand)
        elif position in facts.integers:
            key.append(tuple(item) if kind is list else item)
        else:
            _describe(item, facts.schema.names[position] in facts.loose, key, operands, (args, kwargs))
        position += 1
    if kwargs:
        for name, item in kwargs.items():
            key.append(name)
            _describe(item, name in facts.loose, key, operands, (args, kwargs))
    else:
        kwargs = {}

    forward: Any = ()
    if facts.asks_node and (node := private.current_node()) is not None:
        if type(node) is private.AccumulateGrad:
            if (
                facts.accumulates
                and not state.op
                and (done := gradients.accumulate(node.variable, op, args)) is not NotImplemented
            ):
                return done
        elif facts.adds and not state.op:
            if (done := gradients.add_terms(args, kwargs)) is not NotImplemented:
                return done
        elif facts.wants_like:
            key.append(forward := gradients.forward_of(node).split)

    call = _calls.get(frozen := tuple(key))
    if call is None:
        if "c10d" in op.namespace:  # never remembered, since its key holds a process group
            return c10d.run(facts.schema, args, kwargs)
        call = _calls[frozen] = _Call(facts, args, kwargs, operands, forward)
        if len(_calls) > MOST_CALLS:
            _calls.popitem(last=False)
    if call.hints and _grad_enabled():
        gradients.note_forward(call.forward)
    if call.plain and not state.op:
        agree.note_plain(call.mesh, call.subject, [operands[k].shards[0] for k in call.plain])
    if facts.writes_lists and not state.op:
        count_versions(facts.schema, args, kwargs)
    if facts.writes_lists and indirect.has_copies(args, operands):
        return indirect.item_by_item(facts.schema, args, kwargs, call.layouts)
    return _run_unsettled(call, args, kwargs, operands) if call.unsettled else call.go(args, kwargs, operands)


def count_versions(schema: Schema, args: Args, kwargs: Kwargs) -> None:
    """torch leaves it to the kernel of a `_foreach_` op to tell autograd of its writes, and that sees only shards."""
    bound = schema.bind(args, kwargs)
    torch.autograd.graph.increment_version(results([bound[name] for name in schema.written]))


def _run_unsettled(call: _Call, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
    """Run an op whose results may be pending."""
    schema = call.schema
    known = [values.known(operands[k]) for k in call.passed] if not schema.is_view else []
    result = call.go(args, kwargs, operands)
    if call.passed and schema.is_view:
        _link_views(call, args, kwargs, operands[0], result)
    elif known and all(done and done.layout is call.layouts[k].reduced for k, done in zip(call.passed, known)):
        # It runs the op again, which must neither draw again nor read, through a mirror, what it has just written.
        if not call.draws and not (schema.written and any((value.root or value).link for value in operands)):
            _carry_known(call, args, kwargs, dict(zip(call.passed, known)), result)
    if schema.written:
        return result
    # A write to a view must reach its base. But a matmul's backward ends by transposing the finished gradient.
    node = private.current_node() if not schema.is_view or schema.name in ("t", "transpose") else None
    if node is not None and state.sync and not state.op and (gathered := gradients.forward_of(node).gathered):
        with on_behalf_of(call.op, call.layouts):
            result = pack(result, (gradients.scatter_early(x, gathered) for x in results(result)))
    if not state.inside and any(map(_is_pending_scalar, results(result))):
        with on_behalf_of(call.op, call.layouts):
            result = pack(result, (_settled(x) if _is_pending_scalar(x) else x for x in results(result)))
    return result


def _is_pending_scalar(x: Any) -> bool:
    return isinstance(x, ShardedTensor) and not x._value.layout.dims and bool(x._value.layout.pending)


def _settled(x: ShardedTensor) -> ShardedTensor:
    """Outside a transform a 0-d tensor is reduced at once, so that one rank alone may read it."""
    value, layout = x._value, x._value.layout.reduced
    if value.root is None:
        return wrap(Value(value.operand.moved(layout), values.read(value, layout)))
    values.refresh(view := values.mirror(value, layout))
    return wrap(view)


def _link_views(call: _Call, args: Args, kwargs: Kwargs, parent: Value, result: Any) -> None:
    """Let views of a pending tensor share its one reduction."""
    for k, view in enumerate(results(result)):
        if view._value.root is (parent.root or parent):
            view._value.origin = parent, functools.partial(view_again, call.op, args[1:], kwargs, k)


def _carry_known(call: _Call, args: Args, kwargs: Kwargs, known: dict[int, Any], result: Any) -> None:
    """The operands have been reduced already, so the result can be, without traffic. It stays pending all the same."""
    if not isinstance(result, ShardedTensor) or getattr(call.run, "moves", True):
        return
    schema = call.schema
    bound = schema.bind(args, kwargs)
    slots = schema.operands(bound)
    for k, i in enumerate(i for i, x in enumerate(slots) if isinstance(x, torch.Tensor)):
        if k in known:
            slots[i] = wrap(values.copy(known[k], known[k].layout) if schema.written else known[k])
    new_args, new_kwargs = schema.unbind(schema.with_operands(bound, slots))
    with on_behalf_of(call.op, call.layouts, inside=True):
        values.remember(result._value, dispatch(ShardedTensor, call.op, (), new_args, new_kwargs)._value)
