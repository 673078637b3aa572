"""What a sharded tensor answers to code that asks for its raw memory, which it doesn't have."""

import dataclasses
import functools
from typing import Any, NoReturn

import torch

from hp.errors import ShardingError, user_line
from hp.runtime.value import Value


def refuse(what: str, *_: Any, **__: Any) -> NoReturn:
    raise ShardingError(
        f"{what} needs a tensor's own memory ({user_line()}), and a sharded tensor's is in its shards. "
        "Write it to a file with hp.save, take a plain copy with hp.gather, or get the shards with hp.local_shards."
    )


@dataclasses.dataclass(frozen=True, order=True)
class Address:
    """What `data_ptr()` returns. Libraries compare and hash addresses to find ties, and test their alignment.

    It serves for that. It is not a number, so no code can read memory through it.
    """

    memory: int  # the id of what owns it
    offset: int  # in bytes

    @staticmethod
    def of(value: Value) -> "Address":
        return Address(id(value.memory.original()), value.offset * value.layout.dtype.itemsize)

    def __add__(self, count: int) -> "Address":
        return Address(self.memory, self.offset + count)

    __radd__ = __add__

    def __sub__(self, other: "int | Address") -> "int | Address":
        if not isinstance(other, Address):
            return self + -other
        return self.offset - other.offset if self.memory == other.memory else int(self)

    def __mod__(self, alignment: int) -> int:
        return self.offset % alignment

    def __index__(self) -> int:
        refuse("using data_ptr() as a number")

    @property
    def _as_parameter_(self) -> int:
        """What ctypes asks for."""
        return int(self)


class _NoData(torch.UntypedStorage):
    """It has a size, a device and an identity, and no bytes."""

    def __repr__(self) -> str:
        return f"<the storage of a sharded tensor, {self.nbytes()} bytes>"


for _name in (
    "data_ptr __getitem__ __setitem__ __iter__ __reduce__ __copy__ __deepcopy__ "
    "clone copy_ fill_ resize_ tolist to byteswap pin_memory share_memory_"
).split():
    setattr(_NoData, _name, functools.partialmethod(lambda _, *args, **kwargs: refuse(*args), f"storage.{_name}()"))


def without_data(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The empty storage that torch gives a sharded tensor, made to say why it can't be read."""
    storage.__class__ = _NoData
    return storage
