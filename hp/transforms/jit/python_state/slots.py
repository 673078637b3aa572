"""Slots: pieces of Python state that can be read again, compared with what they were, and put back."""

import collections
import copy
import functools
import gc
import itertools
import operator
import pickle
import random
import threading
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

ABSENT, UNNAMED = object(), "an object"
_table_of = object.__getattribute__
Reader = Callable[[], Iterable[Any]]
_BY_VALUE = (bool, int, str, bytes, range, types.MethodType, types.BuiltinMethodType)


def same(a: Any, b: Any) -> bool:
    """Whether no code could tell the two apart, other than by `is`."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, float | complex):
        return repr(a) == repr(b)  # 0.0 is not -0.0, and a NaN is itself
    return (isinstance(a, _BY_VALUE) or type(a) is torch.device) and a == b


def _is_a_value(item: Any) -> bool:
    return item is not None and item is not ABSENT


class Probes(NamedTuple):
    """Quick ways to tell that a slot is unchanged. All must find what they found before."""

    readers: Sequence[Reader] = ()
    sized: Sequence[Collection[Any]] = ()  # whose lengths are taken
    entries: Sequence[tuple[dict[Any, Any], Any]] = ()  # a dict and a key, which may be absent
    owners: Sequence[Any] = ()  # objects that may be given another class, or another table of attributes


class Slot:
    """`read` gives what it holds now, and `put_back` makes it hold what it held."""

    name = ""  # the variable or attribute through which the code reached it
    reach = 0  # see `Reach`

    def __init__(self, read: Reader, put_back: Callable[[], Any] = lambda: None) -> None:
        self.read, self.put_back, self.before = read, put_back, list(read())

    def change(self) -> str | None:
        """The name of what has changed."""
        now = list(self.read())
        unchanged = len(now) == len(self.before) and all(map(same, now, self.before))
        return None if unchanged else self.name or UNNAMED

    def held(self) -> Iterable[Any]:
        return self.read()

    def has_replaced_a_value(self) -> bool:
        """As against only adding values, or putting one where there was None."""
        now = collections.Counter(map(id, self.read()))
        return bool(collections.Counter(id(item) for item in self.before if _is_a_value(item)) - now)

    def quick(self) -> Probes:
        return Probes(readers=[self.read])


class Items(Slot):
    """All of a list, set, deque or dict."""

    def __init__(self, container: Any) -> None:
        kind: Any = next(
            k for k in (collections.OrderedDict, dict, list, set, collections.deque) if isinstance(container, k)
        )
        # The built-in type's own methods: a subclass's may do anything.
        views = [kind.keys, kind.values] if isinstance(container, dict) else [kind.__iter__]
        self.container, self.kind = container, kind
        self.readers: list[Reader] = [functools.partial(view, container) for view in views]
        super().__init__(lambda: [item for read in self.readers for item in list(read())], self._refill)

    def _refill(self) -> None:
        self.kind.clear(self.container)
        if isinstance(self.container, dict):
            half = len(self.before) // 2
            for key, value in zip(self.before[:half], self.before[half:]):
                self.kind.__setitem__(self.container, key, value)
        else:
            (self.kind.update if self.kind is set else self.kind.extend)(self.container, self.before)

    def quick(self) -> Probes:
        is_empty = type(self.container) is self.kind and not self.before
        return Probes(sized=[self.container]) if is_empty else Probes(readers=self.readers)


class Named(Slot):
    """Of an object's attributes, or a module's globals, those whose names pass `matters`."""

    def __init__(self, owner: Any, table: Any, matters: Callable[[Any], bool]) -> None:
        self.owner, self.table, self.matters, self.was = owner, table, matters, dict(table)
        self.kind, self.is_object = type(owner), not isinstance(owner, type | types.ModuleType | threading.local)

    def _changed(self) -> list[Any]:
        now = dict(self.table)
        differ = (key for key in self.was | now if not same(self.was.get(key, ABSENT), now.get(key, ABSENT)))
        return list(filter(self.matters, differ))

    def change(self) -> str | None:
        if type(self.owner) is not self.kind or (
            self.is_object and _table_of(self.owner, "__dict__") is not self.table
        ):
            return self.name or UNNAMED
        return next(map(str, self._changed()), None)

    def held(self) -> Iterable[Any]:
        return [self.table.get(key) for key in self._changed()]

    def has_replaced_a_value(self) -> bool:
        return any(_is_a_value(self.was.get(key)) for key in self._changed())

    def put_back(self) -> None:  # type: ignore[override]
        if type(self.owner) is not self.kind:
            object.__setattr__(self.owner, "__class__", self.kind)
        is_class = isinstance(self.owner, type)  # its table is read-only
        for key in self._changed():
            if key in self.was and is_class:
                type.__setattr__(self.owner, key, self.was[key])
            elif key in self.was:
                self.table[key] = self.was[key]
            elif is_class:
                type.__delattr__(self.owner, key)
            else:
                del self.table[key]

    def quick(self) -> Probes:
        table = gc.get_referents(self.table)[0] if isinstance(self.owner, type) else self.table  # behind the proxy
        keys = list(filter(self.matters, table))
        self.was = {key: self.was[key] for key in filter(self.matters, self.was)}  # let go of the rest
        keys += list(table)[-1:]  # a key that is added is the last, even if another was deleted
        return Probes(
            sized=[table], owners=[self.owner] * self.is_object, entries=[(table, key) for key in dict.fromkeys(keys)]
        )


class Entry(Slot):
    """One global, which may be absent."""

    def __init__(self, table: dict[str, Any], key: str) -> None:
        self.table, self.key, was = table, key, table.get(key, ABSENT)
        put_back = lambda: table.pop(key, None) if was is ABSENT else table.__setitem__(key, was)
        super().__init__(lambda: [table.get(key, ABSENT)], put_back)

    def quick(self) -> Probes:
        return Probes(entries=[(self.table, self.key)])


def field(owner: Any, name: str) -> Slot:
    """An attribute that is in no table: one of `__slots__`, a function's defaults, or a cell's contents."""

    def read() -> list[Any]:
        try:
            return [object.__getattribute__(owner, name)]
        except (AttributeError, ValueError):  # not assigned yet
            return []

    was = read()
    return Slot(read, lambda: object.__setattr__(owner, name, *was) if was else object.__delattr__(owner, name))


def memory(array: Any) -> Slot:
    """The elements of a NumPy array, a bytearray or an `array.array`."""
    was = copy.copy(array)
    as_bytes = array.tobytes if hasattr(array, "tobytes") else functools.partial(bytes, array)
    everything = ... if hasattr(array, "shape") else slice(None)
    return Slot(lambda: [getattr(array, "shape", None), as_bytes()], lambda: array.__setitem__(everything, was))


class Draws(Slot):
    """One of Python's or NumPy's random generators. Only a function that has drawn from it depends on it."""

    def __init__(self, generator: Any) -> None:
        self.is_pythons, was = isinstance(generator, random.Random), generator.__getstate__()
        super().__init__(lambda: [pickle.dumps(generator.__getstate__())], lambda: generator.__setstate__(was))


class Cache(Slot):
    """What a function under `functools.lru_cache` remembers."""

    def __init__(self, function: Any) -> None:
        def read() -> list[Any]:
            held = [item for item in gc.get_referents(function) if item is not function.__dict__]
            return sorted(held + [value for item in held if type(item) is dict for value in item.values()], key=id)

        super().__init__(read, function.cache_clear)


class Guard:
    """Tells whether any of some slots has changed. That is asked at every call, so the usual answer is found in C."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self._prepare()

    def _prepare(self) -> None:
        probes = [slot.quick() for slot in self.slots]
        self.readers = [read for probe in probes for read in probe.readers]
        self.sized = [container for probe in probes for container in probe.sized]
        self.tables = [table for probe in probes for table, _ in probe.entries]
        self.keys = [key for probe in probes for _, key in probe.entries]
        self.owners = [owner for probe in probes for owner in probe.owners]
        self.lengths, self.seen = list(map(len, self.sized)), self._read()

    def _read(self) -> list[Any]:
        entries = map(dict.get, self.tables, self.keys, itertools.repeat(ABSENT))
        tables = map(_table_of, self.owners, itertools.repeat("__dict__"))
        return [
            *entries,
            *tables,
            *map(type, self.owners),
            *itertools.chain.from_iterable(map(operator.call, self.readers)),
        ]

    def change(self) -> str | None:
        now, seen = self._read(), self.seen
        if len(now) == len(seen) and list(map(len, self.sized)) == self.lengths:
            others = itertools.compress(itertools.count(), map(operator.is_not, now, seen))
            if all(same(now[i], seen[i]) for i in others):
                return None
        found = next(filter(None, (slot.change() for slot in self.slots)), None)
        if found is None:
            self._prepare()
        return found and repr(found)
