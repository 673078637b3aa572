"""`hp.ops.<name>`: each op as a pure function of layouts. It is `infer` of the op, so it agrees with eager."""

import collections
import dataclasses
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hp import trees
from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Layout
from hp.ops.factors import Plan, key_dims
from hp.ops.schema import Schema, is_dispatched, overloads, results, schema_of
from hp.runtime.adapters.one_hot import one_hot
from hp.runtime.context import state
from hp.runtime.tensor import OVERRIDES, ShardedTensor
from hp.transforms.infer import infer
from hp.transforms.jit.outputs import refreshed

# Names that torch's Python functions use for an ATen argument.
_SPELLINGS = {
    "input": ["self"],
    "axis": ["dim"],
    "other": ["scalar", "scalars"],
    "shape": ["size"],
    "sizes": ["size", "split_sizes"],
    "split_sizes": ["split_size"],
    "split_size_or_sections": ["split_size", "split_sizes"],
    "indices_or_sections": ["sections", "indices", "tensor_indices_or_sections"],
    "tensor_indices_or_sections": ["indices"],
    "elements": ["element"],
    "test_elements": ["test_element"],
}


def _check_lists(x: torch.Tensor, key: Any) -> None:
    """torch makes a tensor of a list of indices, and so checks its range only where there is data."""
    parts = key if isinstance(key, tuple) else (key,)
    for part, d in zip(parts, key_dims(parts, x.ndim)):
        for index in trees.leaves(part) if isinstance(part, list) and d < x.ndim else []:
            if type(index) is int and not -x.shape[d] <= index < x.shape[d]:
                raise IndexError(f"index {index} is out of bounds for dimension {d} with size {x.shape[d]}")


def _getitem(x: torch.Tensor, *, key: Any) -> torch.Tensor:
    _check_lists(x, key)
    return x[key]


def _setitem(x: torch.Tensor, *tensors: torch.Tensor, key: Any, value: Any = None) -> torch.Tensor:
    tensors = tuple(t for t in tensors if t is not None)
    if len(tensors) + (value is not None) != 1:
        raise ShardingError(
            "setitem takes its value either as a second layout or, for a number, as the static argument 'value'."
        )
    _check_lists(x, key)
    x[key] = tensors[0] if tensors else value
    return x


def _one_hot(indices: torch.Tensor, *values: Any, **static: Any) -> torch.Tensor:
    free = [name for name in ("on_value", "off_value") if name not in static]
    if any(x is not None for x in values[len(free) :]):
        raise TypeError("one_hot takes the layouts of the indices, and at most one on_value and one off_value.")
    return one_hot(indices, **{name: x for name, x in zip(free, values) if x is not None}, **static)


# Ops that are made of others, or that ATen doesn't have.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "getitem": _getitem,
    "setitem": _setitem,
    "one_hot": _one_hot,
    "nonzero": lambda x, *, as_tuple=False: x.nonzero(as_tuple=as_tuple),
    "tuple_elementwise": lambda *xs: xs,
}


def _fits(kind: str, value: Any) -> bool:
    """Whether a static value suits a schema's type, as torch's Python functions judge it."""
    if kind.startswith("Optional["):
        return value is None or _fits(kind[9:-1], value)
    if kind.startswith("List["):
        return isinstance(value, list | tuple) and all(_fits(kind[5:-1], item) for item in value)
    if kind == "int":  # also the enums
        enums = torch.dtype | torch.layout | torch.memory_format
        return isinstance(value, enums) or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    wanted: Any = {
        "Tensor": Layout | torch.Tensor | numbers.Number,
        "number": numbers.Number,
        "float": numbers.Real,
        "bool": bool,
        "str": str,
    }
    return isinstance(value, wanted.get(kind, object))


def _bind(schema: Schema, layouts: Sequence[Any], static: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments by name, or None if they don't fit this overload."""
    given = {}
    for name, value in static.items():
        spellings = [n for n in [name, *_SPELLINGS.get(name, [])] if n in schema.names]
        given[spellings[0] if spellings else name] = value
    if not given.keys() <= set(schema.names):
        return None
    open_slots, supply = [name for name in schema.tensors if name not in given], list(layouts)
    lists = [name for name in open_slots if "List" in schema.types[name]]
    for name in open_slots:
        count = (len(layouts) - len(open_slots) + len(lists)) // len(lists) if name in lists else 1
        taken, supply = supply[:count], supply[count:]
        given[name] = taken if name in lists else taken[0] if taken else None
    for argument in schema.arguments:
        name, kind = argument.name, schema.types[argument.name]
        if name not in given and name not in schema.defaults and not kind.startswith("Optional"):
            return None
        if type(given.get(name)) is int and (argument.N or name in ("size", "shape", "normalized_shape")):
            given[name] = [given[name]] * (argument.N or 1)  # `int[2]` takes one number for all
        if name in given and not _fits(kind, given[name]):
            return None
    return None if any(x is not None for x in supply) else schema.bind((), given)


@dataclasses.dataclass(frozen=True)
class PureRule:
    """`rule(layouts, static_args)` gives a tuple of the results' layouts; `rule.plan` also gives the operands'."""

    name: str

    def __call__(
        self, layouts: Sequence[Layout | None], static_args: Mapping[str, Any] | None = None
    ) -> tuple[Any, ...]:
        return self.plan(layouts, static_args).out_layouts

    def plan(self, layouts: Sequence[Layout | None], static_args: Mapping[str, Any] | None = None) -> Plan:
        """For an op that is several steps, `in_layouts` is what the first step to read each operand moves it to."""
        if not isinstance(layouts, list | tuple) or not all(isinstance(x, Layout | None) for x in layouts):
            raise ShardingError(
                f"hp.ops.{self.name} takes a tuple of layouts, with None for an absent tensor, not {layouts!r}."
            )
        static, ins = dict(static_args or {}), list(layouts)
        given = [x for x in trees.leaves((layouts, static)) if isinstance(x, Layout)]
        if not given and self.name != "tuple_elementwise":
            raise ShardingError(f"hp.ops.{self.name} got no tensor; it needs a non-empty tuple of layouts.")
        if self.name in _COMPOSITES:
            call = lambda tensors, static: _COMPOSITES[self.name](*tensors, **static)
        elif schema := next((s for s in self._schemas() if _bind(s, layouts, static) is not None), None):
            call = lambda tensors, static: _call(schema, _bind(schema, tensors, static) or {})
        else:
            call = self._in_python

        def run(tensors: Any, static: Any) -> Any:
            tracer: Any = state.tracer
            operands = [tracer.symbol(x) if isinstance(x, ShardedTensor) else None for x in tensors]
            with state.set(inside=True):
                refreshed(trees.tensors(out := call(tensors, static)))
            moved = collections.ChainMap(*(node.moved for node in tracer.nodes))
            ins[:] = [symbol and moved.get(symbol, symbol).layout.fetched for symbol in operands]
            return out

        outs = infer(run, tuple(layouts), static)
        return Plan(tuple(ins), tuple(results(outs)))

    def _schemas(self) -> list[Schema]:
        packet = getattr(torch.ops.aten, self.name, None)
        ops = overloads(packet) if isinstance(packet, private.Packet) else []
        return sorted((schema_of(op) for op in ops if is_dispatched(op)), key=lambda s: (bool(s.outs), len(s.tensors)))

    def _in_python(self, tensors: Sequence[Any], static: Mapping[str, Any]) -> Any:
        """For the names and arguments that only torch's Python functions have, such as `reduction="sum"`."""
        refusals = []
        for fn in _python_functions(self.name):
            try:
                return fn(*tensors, **static)
            except TypeError as error:
                refusals.append(error)
        forms = "".join(f"\n  {private.schema(s.op)}" for s in self._schemas() if not s.outs)
        why = f"Its forms are:{forms}" if forms else refusals[0]
        raise TypeError(f"hp.ops.{self.name} can't take {len(tensors)} tensors with {dict(static)}. {why}")


def _python_functions(name: str) -> list[Callable[..., Any]]:
    return [fn for home in (F, torch, torch.Tensor) if inspect.isroutine(fn := getattr(home, name, None))]


def _call(schema: Schema, bound: dict[str, Any]) -> Any:
    args, kwargs = schema.unbind(bound)
    out = OVERRIDES.get(getattr(torch, schema.name, None), schema.op)(*args, **kwargs)
    return out if schema.returned else [bound[name] for name in schema.written]


def by_name(name: str) -> PureRule:
    """What `hp.ops.<name>` gives."""
    in_aten = not name.startswith("__") and isinstance(getattr(torch.ops.aten, name, None), private.Packet)
    if not (name in _COMPOSITES or in_aten or (not name.startswith("_") and _python_functions(name))):
        raise AttributeError(
            f"hp.ops has no {name!r}: it has torch's ops, and {', '.join(_COMPOSITES)}. For any other, use hp.infer."
        )
    return PureRule(name)
