"""Dispatch: every op on a sharded tensor starts here. It is looked up by op, layouts and static arguments."""

import cmath
import collections
import dataclasses
from typing import Any

import torch

from hp.compat import private
from hp.compat.private import Op
from hp.layout import Mesh
from hp.ops import planner
from hp.ops.schema import Args, Schema, results, schema_of
from hp.runtime import accumulation, gradients
from hp.runtime.adapters import c10d
from hp.runtime.first_call import first_run
from hp.runtime.runners.call import Call, Run
from hp.runtime.tensor import ShardedTensor
from hp.runtime.value import Plain, Value

MOST_CALLS = 1 << 13  # of about 6 KB each. A transformer makes a hundred for each sequence length
_default_dtype = torch.get_default_dtype


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _Facts:
    """What dispatch needs to know of an op on every call."""

    dispatched: Op  # held, since the facts are found by its id
    schema: Schema
    loose: frozenset[str]  # the arguments of which a plan knows only the type, and whether they are zero or finite
    integers: frozenset[int]  # the positions of those that are integers, lists of them, or flags
    sums_gradients: bool  # autograd adds or stores gradients by it
    wants_like: bool  # in backward, its rule asks for the layout of the forward op's operand


def _facts_of(dispatched: Op) -> _Facts:
    schema = schema_of(op := private.canonical(dispatched))
    rule = planner.rule_for(op)
    loose = frozenset(schema.numeric if rule and rule.any_number else ())
    integers = frozenset(i for i, kind in enumerate(schema.types.values()) if kind in ("int", "List[int]", "bool"))
    return _Facts(dispatched, schema, loose, integers, op in accumulation.SUMMING, bool(rule and rule.wants("like")))


_facts: dict[int, _Facts] = {}
_calls: collections.OrderedDict[tuple[Any, ...], Run] = collections.OrderedDict()


def forget_calls() -> None:
    """For when a rule changes."""
    _facts.clear()
    _calls.clear()


def dispatch(cls: type, op: Op, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    facts = _facts.get(id(op)) or _facts.setdefault(id(op), _facts_of(op))
    schema, kwargs = facts.schema, kwargs or {}

    # The key has all that a plan may depend on. The usual arguments are described here, which spares a call for each.
    key: list[Any] = [facts, schema.is_view or _default_dtype()]  # integers divide into the default dtype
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
            _describe(item, schema.names[position] in facts.loose, key, operands, (args, kwargs))
        position += 1
    for name in kwargs:
        key.append(name)
        _describe(kwargs[name], name in facts.loose, key, operands, (args, kwargs))

    # In backward, an op may depend on the node of autograd's that runs it.
    forward: Any = ()
    if facts.sums_gradients and (node := private.current_node()) is not None:
        if (done := accumulation.summed(node, op, args, kwargs)) is not NotImplemented:
            return done
    if facts.wants_like and (node := private.current_node()) is not None:
        key.append(forward := gradients.forward_of(node).split)

    if (run := _calls.get(frozen := tuple(key))) is not None:
        return run(args, kwargs, operands)
    if op.namespace in c10d.NAMESPACES:  # never remembered, since its key holds a process group
        return c10d.run(schema, args, kwargs)
    result, _calls[frozen] = first_run(Call.of(schema, args, kwargs, operands), forward, args, kwargs, operands)
    if len(_calls) > MOST_CALLS:
        _calls.popitem(last=False)
    return result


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
        key += value.operand, type(value) is Plain
    elif loose and kind in (int, float, complex):
        key.append((kind, item == 0, cmath.isfinite(item)))
    else:
        key.append((kind, None if kind is torch.Generator else item))


def _mesh_of(args: Args, kwargs: Any) -> Mesh:
    return next(x._value.layout.mesh for x in results([args, *kwargs.values()]) if isinstance(x, ShardedTensor))
