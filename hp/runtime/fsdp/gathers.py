"""Gathering a layer's weights in one collective, while the layer before it computes.

A *visit* begins when an op has to gather a weight, and lasts until one needs a weight of another layer. Each visit
gathers what it turned out to need last time, and starts on the visit that followed then.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.layout import Layout
from hp.layout.moves import Hop, route
from hp.runtime import hops
from hp.runtime.context import Outermost, is_eager, state, this_thread
from hp.runtime.record import permit
from hp.runtime.value import Value

_MOST_VISITS = 64  # to one layer in one pass, that are told apart


class Layer(NamedTuple):
    """Its *members* are its parameters, each given by a module's table of them and its name there."""

    members: list[tuple[dict[str, Any], str]]
    is_repeated: bool  # as a transformer's block is, unlike what comes before and after the blocks


class Habit(NamedTuple):
    axes: tuple[str, ...]
    dtypes: dict[int, torch.dtype]  # by member: what it is gathered as
    following: int | None  # the layer that is visited next


@dataclasses.dataclass(eq=False)
class Model:
    layers: list[Layer]
    layer_size: int  # the elements of a rank's shards of the largest repeated layer
    habits: dict[Any, Habit] = dataclasses.field(default_factory=dict)

    def habits_here(self) -> dict[Any, Habit]:
        """A trace learns in a copy, since it may be one rank's alone."""
        if not state.tracer:
            return self.habits
        return _traced_habits.setdefault(state.tracer, {}).setdefault(self, dict(self.habits))

    def value(self, layer: int, member: int) -> Value | None:
        """A module may have been given other tensors, or none, since it was distributed."""
        table, name = self.layers[layer].members[member]
        x: Any = dict.get(table, name)
        if state.tracer and hasattr(x, "_value"):
            state.tracer.captures(x)
        return getattr(x, "_value", None)

    def mark(self, layers: range) -> None:
        me = weakref.ref(self)
        for layer in layers:
            for member in range(len(self.layers[layer].members)):
                value = self.value(layer, member)
                if value and not (value.weight and value.weight.model is me and value.weight.parameter() is value):
                    value.weight = Weight(me, layer, member, weakref.ref(value), value.layout.dtype)


_traced_habits: weakref.WeakKeyDictionary[Any, dict[Model, dict[Any, Habit]]] = weakref.WeakKeyDictionary()


class Weight(NamedTuple):
    """Marks the value of a parameter, or one that views and pointwise ops have made of it."""

    model: Callable[[], Model | None]
    layer: int
    member: int
    parameter: Callable[[], Value | None]
    dtype: torch.dtype  # the parameter's, or a narrower one to which it was cast first
    recipe: tuple[Any, ...] = ()  # the ops from there on, to repeat on the gathered parameter: (value, axes) -> value
    writes: tuple[int, int] | None = None  # to the parameter and to the value, when it was made

    def holds_for(self, value: Value) -> bool:
        parameter = self.parameter()
        return bool(parameter and self.writes in (None, (parameter.memory.writes, value.memory.writes)))


@functools.lru_cache(maxsize=1024)
def _gather(source: Layout, target: Layout) -> Hop | None:
    """The move between the two, if it only makes the tensor whole along some axes."""
    settling, rest = route(source, target)
    is_gather = not settling and len(rest) == 1 and rest[0].kind == "all_gather" and not source.is_manual
    return rest[0] if is_gather and source.without(rest[0].axes) is target else None


@functools.lru_cache(maxsize=1024)
def _gather_over(axes: tuple[str, ...], layout: Layout, dtype: torch.dtype) -> Hop | None:
    source = layout.replace(dtype=dtype)
    hop = _gather(source, source.without(axes))
    return hop if hop and hop.axes == axes else None


class _Visit:
    def __init__(self, model: Model, layer: int, key: Any, habit: Habit, mesh: Any) -> None:
        self.model, self.layer, self.key, self.habit = model, layer, key, habit
        self.used: dict[int, torch.dtype] = {}
        self.sent: dict[int, tuple[Value, int]] = {}  # by member: its value, and the writes to it so far
        moves = []
        for member, dtype in habit.dtypes.items():
            value = model.value(layer, member)
            if value and not value.memory.link and value.layout.mesh is mesh:
                if hop := _gather_over(habit.axes, value.layout, dtype):
                    self.sent[member] = value, value.memory.writes
                    moves.append(hops.Move(hop, hops.cast(value, dtype), value.operand.order))
        entries = [permit(hop, hop.source, hop.target) for hop, _, _ in moves]
        if entries and entries[0]:  # the op that is running may need another weight, or none of this layer
            why = f"a layer's weight is gathered: {moves[0].hop.source} -> {moves[0].hop.target}"
            entries[0] = dataclasses.replace(entries[0], why=why)
        self._wait = hops.start(moves, entries) if moves else list

    @functools.cached_property
    def arrived(self) -> dict[int, Value]:
        return dict(zip(self.sent, vars(self).pop("_wait")()))

    def gathered(self, weight: Weight, parameter: Value) -> Value | None:
        own, member = parameter.layout.dtype, weight.member
        self.used[member] = weight.dtype if self.used.get(member, weight.dtype) == weight.dtype else own
        found = self.arrived.get(member)
        if not found or self.sent[member] != (parameter, parameter.memory.writes):
            return None
        if found.layout.dtype not in (weight.dtype, own):
            return None
        found = hops.cast(found, weight.dtype)
        for op in weight.recipe:
            found = op(found, self.habit.axes)
            if found.memory.link:  # a view that could not be local
                return None
        return found


class Pass:
    """One call of a module, or one backward pass. `narrow` is the dtype to which matrices are expected to be cast."""

    def __init__(self, entry: Any, narrow: torch.dtype | None = None, layers: range | None = None) -> None:
        self.entry, self.narrow, self.layers = entry, narrow, layers
        self.visits: collections.Counter[Any] = collections.Counter()
        self.current: _Visit | None = None
        self.next: _Visit | None = None

    def visit(self, model: Model, weight: Weight, hop: Hop) -> _Visit:
        layer, mesh = weight.layer, hop.source.mesh
        if self.current and self.current.model is model and self.current.layer == layer:
            return self.current
        self._leave(layer if self.current and self.current.model is model else None)
        visit, self.next = self.next, None
        if not visit or (visit.model, visit.layer, visit.habit.axes) != (model, layer, hop.axes):
            _discard(visit)
            visit = self._start(model, layer, hop.axes, mesh, weight)
        self.current = visit
        self.visits[model, layer] += 1
        visit.arrived  # noqa: B018  # its buffers are freed before the next visit's are made
        following = visit.habit.following
        if following is not None and (self.layers is None or following in self.layers):
            self.next = self._start(model, following, hop.axes, mesh)
        return visit

    def _start(self, model: Model, layer: int, axes: tuple[str, ...], mesh: Any, first: Weight | None = None) -> _Visit:
        count = min(self.visits[model, layer], _MOST_VISITS)
        habit = model.habits_here().get(key := (this_thread.role, self.layers, self.narrow, layer, count))
        if not habit or habit.axes != axes:
            habit = self._guess(model, layer, axes, count, first)
        if first and first.member not in habit.dtypes:
            habit = habit._replace(dtypes=habit.dtypes | {first.member: first.dtype})
        return _Visit(model, layer, key, habit, mesh)

    def _guess(self, model: Model, layer: int, axes: tuple[str, ...], count: int, first: Weight | None) -> Habit:
        """Repeated layers run in the order in which they were registered, and use all their weights.

        Another may join an embedding to a head, so only its vectors are worth gathering on the chance. Nor is a stack
        of matrices that is split between them, since experts stay where they are.
        """
        dtypes, is_repeated = {}, model.layers[layer].is_repeated
        for member in range(len(model.layers[layer].members)):
            value = model.value(layer, member)
            if not value or (value.layout.ndim == 3 and set(axes) & set(value.layout.dims[0].axes)):
                continue
            if is_repeated or (value.layout.ndim == 1 and not count):
                own = value.layout.dtype
                is_cast = value.layout.ndim > 1 and own == torch.float32
                dtypes[member] = self.narrow if self.narrow and is_cast else own
        if first:
            dtypes[first.member] = first.dtype
        neighbour = layer + (-1 if self.layers is None else 1)
        goes_on = 0 <= neighbour < len(model.layers) and model.layers[neighbour].is_repeated
        return Habit(axes, dtypes, neighbour if goes_on and is_repeated else None)

    def _leave(self, following: int | None) -> None:
        visit, self.current = self.current, None
        if visit:
            visit.model.habits_here()[visit.key] = Habit(visit.habit.axes, dict(sorted(visit.used.items())), following)

    def end(self) -> None:
        self._leave(None)
        visit, self.next = self.next, None
        _discard(visit)


def _discard(visit: _Visit | None) -> None:
    """A gather that was started in vain must still be waited for."""
    if visit:
        with private.below_autograd():
            visit.arrived  # noqa: B018


forward: Outermost[Pass] = Outermost()


class _Backward(threading.local):
    current: Pass | None = None


_backward = _Backward()


def _pass_under_way(weight: Weight) -> Pass | None:
    if private.current_node() is None:
        return forward.current()
    if not _backward.current or _backward.current.entry != private.current_backward():
        with contextlib.suppress(Exception):  # an error may have ended that pass
            _end_backward()
        narrow = weight.dtype if weight.dtype.itemsize < 4 else None
        _backward.current = Pass(private.current_backward(), narrow)
        private.after_backward(_end_backward)
    return _backward.current


def _end_backward() -> None:
    ended, _backward.current = _backward.current, None
    if ended:
        ended.end()


def gathered(value: Value, target: Layout) -> Value | None:
    """A weight in the layout `target`, if it comes with its layer."""
    weight, hop = value.weight, _gather(value.layout, target)
    if not hop or not weight.holds_for(value) or not (model := weight.model()) or not is_eager():
        return None
    if not (under_way := _pass_under_way(weight)):
        return None
    visit = under_way.visit(model, weight, hop)
    found = visit.gathered(weight, weight.parameter()) if visit.habit.axes == hop.axes else None
    return found if found and found.layout is target else None
