"""The Python state that a traced function can see, so that a change to it means a new trace."""

import dis
import functools
import itertools
import operator
import sysconfig
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hp import _torch
from hp.layout.frozen import Frozen

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_DEEPEST, _LONGEST = 5, 10_000
_ATOMS = (bool, int, float, complex, str, bytes, type(None))
_OPAQUE = (*_ATOMS, torch.Tensor, Frozen, type, types.ModuleType, _torch.Op, _torch.Packet)


class Slot:
    """A variable, or a container: something whose contents can be read again."""

    def __init__(self, name: str, read: Callable[[], Iterable[Any]], restore: Callable[[], Any]) -> None:
        self.name, self.read, self.restore, self.seen = name, read, restore, list(read())

    def changed(self) -> bool:
        now = list(self.read())
        return len(now) != len(self.seen) or not all(
            a is b or (type(a) is type(b) in _ATOMS and a == b) for a, b in zip(now, self.seen)
        )


def _contents(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # not assigned yet
        return []


def _names(code: types.CodeType) -> set[str]:
    """The globals that it uses. `co_names` has attributes too, and `out.loss` says nothing of a global `loss`."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    return own.union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


class Watch:
    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self._visited: dict[int, Any] = {}

    def add(self, item: Any, name: str, depth: int = 0) -> None:
        """Watch what `item` holds: a function's free variables, an object's attributes, a container's items."""
        if isinstance(item, _OPAQUE) or depth > _DEEPEST or id(item) in self._visited:
            return
        self._visited[id(item)] = item
        inner: Iterable[Any] = ()
        if isinstance(item, torch.nn.Module):
            for table in (vars(item), *_torch.module_tables(item)):
                self._container(table, f"an attribute of the {type(item).__name__} in {name}")
            for child in item.children():
                self.add(child, name, depth)
            inner = [type(item).forward, *(value for key, value in vars(item).items() if not key.startswith("_"))]
        elif isinstance(item, dict | list):
            inner = self._container(item, name) if len(item) <= _LONGEST else ()
        elif isinstance(item, tuple):
            inner = item[:_LONGEST]
        elif isinstance(item, functools.partial):
            inner = item.func, item.args, item.keywords
        elif isinstance(item, types.MethodType):
            inner = item.__self__, item.__func__
        elif hasattr(item, "__wrapped__") and _is_library(item):
            self.add(item.__wrapped__, name, depth)
        elif isinstance(item, types.FunctionType):
            self._function(item, depth)
        elif hasattr(item, "__dict__") and not type(item).__module__.startswith(("logging", "_pytest", "hp.")):
            inner = self._container(vars(item), f"an attribute of {name}")
        for value in inner:
            self.add(value, name, depth + 1)

    def _container(self, table: Any, name: str) -> list[Any]:
        before = table.copy()
        restore = lambda: (table.clear(), table.update(before) if isinstance(table, dict) else table.extend(before))
        self.slots.append(Slot(name, table.values if isinstance(table, dict) else table.__iter__, restore))
        return self.slots[-1].seen

    def _function(self, fn: Any, depth: int) -> None:
        found = []
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
            restore = functools.partial(setattr, cell, "cell_contents", *_contents(cell) or [None])
            found.append(Slot(f"the variable {name!r}", functools.partial(_contents, cell), restore))
        for name in sorted(_names(fn.__code__) & fn.__globals__.keys()) if not _is_library(fn) else ():
            restore = functools.partial(fn.__globals__.__setitem__, name, fn.__globals__[name])
            found.append(Slot(f"the variable {name!r}", functools.partial(map, fn.__globals__.get, [name]), restore))
        self.slots += found
        for slot in found:
            for value in slot.seen:
                self.add(value, slot.name, depth + (not callable(value)))

    def settle(self) -> list[Slot]:
        """After the trace: stop watching what the function itself changed, such as a counter, and return that."""
        changed = [slot for slot in self.slots if slot.changed()]
        self.slots = [slot for slot in self.slots if slot not in changed or "attribute of the" in slot.name]
        for slot in changed:
            slot.seen = list(slot.read())
        self._readers = [slot.read for slot in self.slots]
        self._seen = [value for slot in self.slots for value in slot.seen]
        self._visited.clear()
        return changed

    def change(self) -> str | None:
        """The name of something that has changed since `settle`."""
        now = list(itertools.chain.from_iterable(map(operator.call, self._readers)))
        if len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return None
        return next((slot.name for slot in self.slots if slot.changed()), None)


def _is_library(fn: Any) -> bool:
    code = getattr(fn, "__code__", None)
    return (
        code is None or code.co_filename.startswith(_LIBRARIES) or fn.__globals__.get("__name__", "").startswith("hp.")
    )
