"""Putting Python's state back after a run without data, so that no cache or attribute is left holding a stand-in."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from hp.graph.stand_ins import StandIns
from hp.runtime.tensor import unwrap
from hp.transforms.jit.python_state import slots
from hp.transforms.jit.python_state.observer import Observer
from hp.transforms.jit.python_state.watch import Watch

_LONGEST = 5_000  # items of a container that is looked into. A longer one is a dataset, and no cache


class _Unwatchable(Exception):
    """Some state is too large or too odd to watch. A stand-in that is left in it raises when it is used."""


def _skip(cause: str) -> NoReturn:
    raise _Unwatchable(cause)


class Restoring:
    def __init__(self, stand_ins: StandIns, undoes_all: bool) -> None:
        """undoes_all: even if no cache holds a stand-in, and also where some were only collected for a look."""
        self.stand_ins, self.undoes_all, self.watch = stand_ins, undoes_all, Watch(_skip, _LONGEST)
        self.observer = Observer(self.watch, None, give_up=lambda cause: None)
        self.is_on = True  # watching slows a trace by a third or more
        self.undone: list[slots.Slot] = []

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.is_on:
            return fn(*args, **kwargs)
        with contextlib.suppress(_Unwatchable):
            self.watch.add((fn, args, kwargs), "the function")
        return self.observer.run(functools.partial(fn, *args, **kwargs))

    def put_back(self) -> None:
        """All writes or none, since a cache's tensor and its length, say, must agree."""
        changed = self.watch.changed()
        leaking = list(filter(self._leaks, changed))
        caches = [s for s in leaking if isinstance(s, slots.Named | slots.Cache) or s.has_replaced_a_value()]
        others = (s for s in changed if s not in leaking and self.watch.is_ours(s, self.observer.called))
        if self.undoes_all:
            undone = {*leaking, *others}
        else:
            undone = {*caches, *filter(self.watch.is_write, others)} if caches else set()
        self.undone = [slot for slot in changed if slot in undone]
        for slot in self.undone:
            slot.put_back()

    def _leaks(self, slot: slots.Slot) -> bool:
        return any(self.stand_ins.owns(unwrap(x)[0]) for x in self.watch.new_tensors(list(slot.held())))
