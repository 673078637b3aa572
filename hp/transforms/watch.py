"""The Python state that a traced function can see, so that a change to it means a new trace."""

import collections
import dis
import functools
import itertools
import operator
import sys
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
_OPAQUE = (*_ATOMS, torch.Tensor, Frozen, _torch.Op, _torch.Packet)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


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


def _names(code: types.CodeType, kinds: tuple[str, ...] = ("_GLOBAL",)) -> set[str]:
    """The globals that it uses. `co_names` has attributes too, and `out.loss` says nothing of a global `loss`."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname.endswith(kinds)}
    return own.union(*(_names(inner, kinds) for inner in code.co_consts if isinstance(inner, types.CodeType)))


class Watch:
    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self._visited: dict[Any, Any] = {}
        self._namespaces: list[Any] = []  # the user's classes and Python modules
        self._attributes = {"forward", "backward", "__call__"}  # the names that the watched code may look up in them

    def add(self, item: Any, name: str, depth: int = 0) -> None:
        """Watch what `item` holds: a function's free variables, an object's attributes, a container's items."""
        if isinstance(item, _OPAQUE) or depth > _DEEPEST or id(item) in self._visited:
            return
        self._visited[id(item)] = item
        inner: Iterable[Any] = ()
        for kind in filter(_is_users, type(item).__mro__):
            self.add(kind, name, depth)
            for key, member in vars(kind).items():
                if isinstance(member, types.MemberDescriptorType):  # one of `__slots__`
                    self._attribute(item, key, depth)
        if isinstance(item, type | types.ModuleType):
            self._namespaces += filter(_is_users, item.__mro__ if isinstance(item, type) else [item])
            self._look_up(depth)
        elif isinstance(item, torch.nn.Module):
            for table in (vars(item), *_torch.module_tables(item)):
                self._container(table, f"an attribute of the {type(item).__name__} in {name}")
            for child in item.children():
                self.add(child, name, depth)
            inner = [type(item).forward, *(value for key, value in vars(item).items() if key not in _OF_EVERY_MODULE)]
        elif isinstance(item, dict | list | set | collections.deque):
            if isinstance(item, dict) and len(item) <= _LONGEST:
                self.slots.append(Slot(name, item.keys, lambda: None))
            inner = self._container(item, name) if len(item) <= _LONGEST else ()
        elif isinstance(item, tuple):
            inner = item[:_LONGEST]
        elif hasattr(type(item), "__array_interface__") and hasattr(item, "tobytes"):
            self.slots += [Slot(name, lambda: [item.tobytes()], lambda: None)] if item.size <= _LONGEST else []
        elif isinstance(item, property):
            inner = [item.fget]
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
        restore = lambda: (table.clear(), (getattr(table, "extend", None) or table.update)(before))
        self.slots.append(Slot(name, table.values if isinstance(table, dict) else table.__iter__, restore))
        return self.slots[-1].seen

    def _attribute(self, owner: Any, key: str, depth: int) -> None:
        # `getattr` on a class would make a new bound method each time.
        find = vars(owner).get if isinstance(owner, type) else lambda key: getattr(owner, key, None)
        name, value = f"the attribute {key!r}", find(key)
        self.slots.append(Slot(name, functools.partial(map, find, [key]), lambda: setattr(owner, key, value)))
        value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        self.add(value, name, depth + (not callable(value)))

    def _look_up(self, depth: int) -> None:
        for owner in self._namespaces:
            for key in sorted(self._attributes & vars(owner).keys()):
                if (id(owner), key) not in self._visited:
                    self._visited[id(owner), key] = owner
                    self._attribute(owner, key, depth)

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
        if not _is_library(fn):
            self.add((*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()), "a default argument", depth)
            self._attributes |= _names(fn.__code__, ("_ATTR", "_METHOD")) - {"__init__"}
            self._look_up(depth)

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


def _is_users(owner: Any) -> bool:
    """Whether a class or a Python module is neither installed, nor Python's, nor hp's."""
    name = str(owner.__module__ if isinstance(owner, type) else owner.__name__)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] not in ("hp", "torch", *sys.stdlib_module_names) and not file.startswith(_LIBRARIES)


def _is_library(fn: Any) -> bool:
    code = getattr(fn, "__code__", None)
    return (
        code is None or code.co_filename.startswith(_LIBRARIES) or fn.__globals__.get("__name__", "").startswith("hp.")
    )
