"""Which symbol of the graph stands for a traced tensor."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from hp.graph.graph import Buffer, Symbol
from hp.graph.program import Storage
from hp.graph.stand_ins import StandIns
from hp.runtime.tensor import ShardedTensor
from hp.runtime.value import Memory, Plain, PlainMemory, Value


class Symbols:
    """An item is a value, or a tensor of either kind. No symbol keeps its tensor's memory alive."""

    def __init__(self, stand_ins: StandIns) -> None:
        self.stand_ins = stand_ins
        self._of_value: weakref.WeakKeyDictionary[Value, Symbol] = weakref.WeakKeyDictionary()
        self._buffers: weakref.WeakKeyDictionary[Memory | Storage, tuple[Buffer, ...]] = weakref.WeakKeyDictionary()

    def resolved(self, item: Any) -> Value | torch.Tensor:
        """A sharded value, or the stand-in for a plain tensor."""
        if isinstance(item, Value) and not isinstance(item, Plain):
            return item
        x: Any = self.stand_ins.adopt(item.shards[0] if isinstance(item, Plain) else item)
        return self.resolved(x._value) if type(x) is ShardedTensor else x

    def find(self, item: Any) -> Symbol | None:
        item = self.resolved(item)
        return self._of_value.get(item) if isinstance(item, Value) else vars(item).get("_symbol")

    def buffers(self, home: Memory | Storage, shared: Sequence[Buffer] = ()) -> tuple[Buffer, ...]:
        if isinstance(home, PlainMemory):
            home = self.stand_ins.var(home.shards[0]).storage
        return self._buffers.get(home) or self._buffers.setdefault(home, (Buffer(), *shared))

    def under(self, item: Any) -> list[Buffer]:
        """The buffers that its shards' memory is known by already."""
        item = self.resolved(item)
        shards = map(self.stand_ins.var, item.shards if isinstance(item, Value) else [item])
        return [buffer for var in shards for buffer in self._buffers.get(var.storage, ())]

    def new(self, item: Any, shared: Sequence[Buffer] = ()) -> Symbol:
        """`shared` has buffers that its memory may lie in, though it is no view."""
        item = self.resolved(item)
        if not isinstance(item, Value):
            var = self.stand_ins.var(item)
            return _name(item, Symbol(None, var.offset, self.buffers(var.storage, shared), (var,)))
        own, layout = self.buffers(item.memory, shared), item.layout
        buffers = tuple(buffer for memory in item.memory.chain() for buffer in self.buffers(memory))
        symbol = Symbol(item.operand, item.offset, buffers, tuple(map(self.stand_ins.var, item.shards)))
        for coords, shard, var in zip(layout.mesh.slots(layout.axes), item.shards, symbol.shards):
            # The user may get hold of a shard, as by `hp.local_shards`, and run plain ops on it.
            _name(self.stand_ins.adopt(shard), self.find(shard) or symbol)
            if var.storage not in self._buffers:
                self._buffers[var.storage], var.storage.home = own, layout.home
            if not var.storage.ranks and var.fills_storage:
                var.storage.ranks = {axis: coords[axis] for axis in layout.axes}
        self._of_value[item] = symbol
        return symbol


def _name(fake: torch.Tensor, symbol: Symbol) -> Symbol:
    vars(fake)["_symbol"] = symbol
    return symbol
