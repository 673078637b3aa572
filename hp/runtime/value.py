"""Values: the shards behind a tensor, and the memory that it shares with its views. `aliasing.py` reads and writes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.layout import Layout, Mesh
from hp.ops.operand import Operand, dense_strides
from hp.runtime.context import state
from hp.runtime.shards import Shards

ViewOp = Callable[["Value"], "Value"]  # makes a view again, of another base


@dataclasses.dataclass
class Link:
    """From a mirror to the value that it is a copy of."""

    base: "Value"
    seen: int = -1  # the base's count of writes when the mirror was last in step with it
    asked: bool = False  # a spec asked for the mirror, so strict=True allows its traffic
    fills: int = 0  # how often a read has had to fill it
    arrive: Callable[[], None] | None = None  # for an awaited gradient: what fills it, and ends the link


class Variation(NamedTuple):
    """Inside shard_map: the axes along which a value is not known to be the same."""

    varies: frozenset[str] = frozenset()  # for autograd, along which each rank's value has a gradient of its own
    differs: frozenset[str] = frozenset()  # those among them along which the values may really differ

    def union(self, other: "Variation") -> "Variation":
        return Variation(self.varies | other.varies, self.differs | other.differs)

    def check_readable(self, mesh: Mesh, what: str) -> None:
        if self.differs:
            raise ShardingError(
                f"{user_line()} reads a value ({what}) that varies along "
                f"{', '.join(map(repr, mesh.ordered(self.differs)))}, so "
                "ranks would take different paths. Use torch.where and fixed sizes, "
                "or reduce it first with hp.psum or hp.pmax."
            )


class Memory:
    """What a tensor and its views share. Its operand, shards and offset are those of the tensor that owns it."""

    writes = 0  # torch's version counter misses writes through `.data` and `_foreach_` ops
    link: Link | None = None  # if it is a mirror
    _variation = Variation()
    mark: Any = None  # if its rows are routed to experts; see `routed.py`
    stage: int | None = None  # the number of the stage that made it, if it has a home; see `stages.py`
    is_weight = False  # it has a home, and is a parameter's or is made of parameters alone

    def __init__(self, operand: Operand, shards: Shards, offset: int = 0) -> None:
        self.operand, self.shards, self.offset = operand, shards, offset

    @property
    def variation(self) -> Variation:
        """A mirror's is that of what it is a copy of."""
        return self._variation.union(self.link.base.memory.variation) if self.link else self._variation

    def vary(self, variation: Variation) -> None:
        for memory in self.chain():
            memory._variation = memory._variation.union(variation)

    def owner(self) -> "Value":
        return Value(self.operand, self.shards, self.offset, self)

    def chain(self) -> list["Memory"]:
        """Itself, the memory that it mirrors, and so on."""
        return [self, *self.link.base.memory.chain()] if self.link else [self]

    def original(self) -> "Memory":
        """The memory that plain torch would have too: a mirror that only a view needed stands for its base."""
        return next(memory for memory in self.chain() if not memory.link or memory.link.asked)

    def is_stale(self) -> bool:
        """Whether it is a mirror that must be filled before it is read."""
        link = self.link
        return link is not None and (link.seen != link.base.memory.writes or link.base.memory.is_stale())


class Value:
    """A tensor's shards, one for each of `mesh.slots(layout.axes)`. `offset` is plain torch's `storage_offset()`.

    In a process outside its home, the shard is a *ghost*: a meta tensor of the right shape.
    """

    _reduced: "tuple[int, Value] | None" = None  # with the memory's count of writes at that time
    origin: "tuple[Value, ViewOp] | None" = None  # for a view: its parent, whose reduction or send serves it too
    weight: Any = None  # if it is made of a module's parameter; see `fsdp/gathers.py`
    sent: "dict[Layout, tuple[int, Value]] | None" = None  # its copies in other homes, each with the count of writes

    def __init__(self, operand: Operand, shards: Shards, offset: int = 0, memory: Memory | None = None) -> None:
        self.operand, self.shards, self.offset = operand, shards, offset
        self.memory = memory or Memory(operand, shards, offset)

    @property
    def layout(self) -> Layout:
        return self.operand.layout

    def remember(self, reduced: "Value") -> None:
        """Keep the value as it is once fetched and reduced, until the next write."""
        self._reduced = self.memory.writes, reduced
        if state.tracer:
            state.tracer.keeps(reduced)

    def known(self) -> "Value | None":
        """What `remember` has kept, if that still holds."""
        if self.memory.is_stale():  # a mirror counts a write to its base only once it is filled again
            return None
        if self._reduced and self._reduced[0] == self.memory.writes:
            if state.tracer:
                state.tracer.uses(self._reduced[1])
            return self._reduced[1]
        if self.origin and (parent := self.origin[0].known()) and parent.layout is self.origin[0].layout.reduced:
            self.remember(view := self.origin[1](parent))
            return view
        return None


class View(Value):
    """A value in the memory of another."""

    path: tuple[ViewOp, ...] | None = None  # in a mirror: the ops that lead here from its owner, where they are known


class PlainMemory(Memory):
    """Writes to a plain tensor go past hp, so torch must count them."""

    @property
    def writes(self) -> int:
        return private.version(self.shards[0]) + getattr(self.shards[0].untyped_storage(), "hp_writes", 0)

    @writes.setter
    def writes(self, _: int) -> None:
        count_write(self.shards[0])


class Plain(Value):
    """A plain tensor as a replicated value."""

    def __init__(self, tensor: torch.Tensor, mesh: Mesh) -> None:
        operand = plain_operand(mesh, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        offset = int(tensor.storage_offset())
        super().__init__(operand, (tensor,), offset, PlainMemory(operand, (tensor,), offset))


def count_write(tensor: torch.Tensor) -> None:
    """For a write to a plain tensor that torch's version counter doesn't see."""
    storage: Any = tensor.untyped_storage()
    storage.hp_writes = getattr(storage, "hp_writes", 0) + 1


@functools.lru_cache(maxsize=1024)
def plain_operand(
    mesh: Mesh, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Operand:
    return Operand(Layout.replicated(mesh, shape, dtype), stride, device)


def is_ghost(layout: Layout) -> bool:
    return layout.is_elsewhere and not (state.tracer and state.tracer.policy.sees_all_stages)


def blank(operand: Operand, like: torch.Tensor) -> Value:
    """A value with nothing in it yet."""
    options: Any = {"dtype": operand.layout.dtype}
    if is_ghost(operand.layout):
        options["device"] = "meta"
    elif like.is_meta:
        options["device"] = operand.device
    return Value(operand, tuple([like.new_empty_strided(*form, **options) for form in shard_forms(operand)]))


@functools.lru_cache(maxsize=1024)
def shard_forms(operand: Operand) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The shape and strides of each dense shard."""
    layout = operand.layout
    shapes = [layout.local_shape(coords) for coords in layout.mesh.slots(layout.axes)]
    return [(shape, dense_strides(shape, operand.order)) for shape in shapes]
