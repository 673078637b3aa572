"""What kind of thing a Python object is, found without running its code."""

import functools
import io
import random
import sys
import threading
import types
from typing import Any

import torch

from hp.transforms.jit.python_state.bytecode import module_of

WRITTEN_IN_C = 1 << 8  # among a class's `__flags__`


def is_tensor(item: Any) -> bool:
    return issubclass(type(item), torch.Tensor)


def hides_its_state(item: Any) -> bool:
    modules = {module_of(kind).partition(".")[0] for kind in type(item).__mro__}
    in_c = isinstance(item, torch.jit.ScriptModule) or _is_numpy(item, "SeedSequence")
    return in_c or not modules.isdisjoint(["_ctypes", "multiprocessing"])


def _is_numpy(item: Any, *names: str) -> bool:
    """hp doesn't need NumPy, so it knows its classes by name."""
    return any(kind.__name__ in names and module_of(kind).startswith("numpy") for kind in type(item).__mro__)


def is_array(item: Any) -> bool:
    return _is_numpy(item, "ndarray")


def is_generator(item: Any) -> bool:
    is_pythons = isinstance(item, random.Random) and not isinstance(item, random.SystemRandom)
    return is_pythons or _is_numpy(item, "RandomState", "BitGenerator")


def is_for_output(item: Any) -> bool:
    return (
        item is sys.stdout or item is sys.stderr or isinstance(item, io.IOBase) and (item.closed or not item.readable())
    )


def attributes_of(item: Any) -> Any:
    """An object's attributes, read without running any of its code."""
    if isinstance(item, type | threading.local):
        return vars(item)
    return object.__getattribute__(item, "__dict__") if type(item).__dictoffset__ else {}


@functools.lru_cache(maxsize=1024)
def slot_names(kind: type) -> list[str]:
    """The names in the `__slots__` of a class and its bases."""
    tables = [vars(base) for base in kind.__mro__ if not base.__flags__ & WRITTEN_IN_C and "__slots__" in vars(base)]
    return [name for table in tables for name, item in table.items() if isinstance(item, types.MemberDescriptorType)]
