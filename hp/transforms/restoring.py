"""Putting Python's state back after a run without data, so that no cache or attribute is left holding a stand-in."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from hp.graph.stand_ins import StandIns
from hp.runtime.tensor import unwrap
from hp.transforms.jit.python_state import slots
from hp.transforms.jit.python_state.observer import Observer
from hp.transforms.jit.python_state.reach import Reach
from hp.transforms.jit.python_state.watch import Watch


class _Unwatchable(Exception):
    """Some state is too large or too odd to watch. A stand-in that is left in it raises when it is used."""


def _skip(cause: str) -> NoReturn:
    raise _Unwatchable(cause)


class Restoring:
    def __init__(self, stand_ins: StandIns, undoes_all: bool) -> None:
        """undoes_all: also the writes that store no stand-in, and those that only collect some for a look."""
        self.stand_ins, self.undoes_all, self.watch = stand_ins, undoes_all, Watch(_skip)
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
        self.undone = list(filter(self._is_undone, self.watch.changed()))
        for slot in self.undone:
            slot.put_back()

    def _is_undone(self, slot: slots.Slot) -> bool:
        leaks = any(self.stand_ins.owns(unwrap(x)[0]) for x in self.watch.new_tensors(list(slot.held())))
        if self.undoes_all:
            is_written = slot.reach == Reach.ADDED_TO or self.watch.is_write(slot)
            return leaks or (is_written and not self.watch.is_anothers(slot, self.observer.called))
        return leaks and (isinstance(slot, slots.Named | slots.Cache) or slot.has_replaced_a_value())
