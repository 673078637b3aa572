"""Whose state an object is: the user's, a package's, or torch's and Python's own."""

import collections
import enum
import sys
from typing import Any

from hp.transforms.jit.python_state.bytecode import is_users_module


class Reach(enum.IntEnum):
    """How an object was reached, which says what a change to it means."""

    ADDED_TO = 1  # only to append to it: the result can't depend on it
    LIBRARY = 2  # by torch's or Python's globals: a change during the trace is their bookkeeping
    PACKAGE = 3  # by another installed package's globals. It may fill a cache, but to replace a value is a write
    USER = 4


def reach_of(module: str) -> Reach:
    """That of a module's globals and classes."""
    if is_users_module(module):
        return Reach.USER
    return Reach.LIBRARY if module.partition(".")[0] in ("hp", "torch", *sys.stdlib_module_names) else Reach.PACKAGE


def narrowed(reach: Reach, named: Reach, value: Any) -> Reach:
    """That of a value, which code has `named` in an object of that `reach`. A tensor too has an `add`."""
    is_sink = type(value) in (list, set, collections.deque) or hasattr(type(value), "__next__")
    return min(reach, named) if is_sink else reach
