"""What a process has to save, and which part of it that process writes."""

import dataclasses
import io
import numbers
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from hp.checkpoint import paths
from hp.checkpoint.stored import CHUNK_BYTES
from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Layout, Mesh, boxes
from hp.runtime import aliasing
from hp.runtime.agreement import agree
from hp.runtime.context import on_behalf_of
from hp.runtime.tensor import ShardedTensor
from hp.runtime.value import Plain

MOST_CUTS = 6  # a block becomes 64 chunks at most, which keeps the index of a large checkpoint small


def serialized(item: Any) -> bytes:
    torch.save(item, stream := io.BytesIO())
    return stream.getvalue()


def memory(x: torch.Tensor) -> Any:
    """Equal for two names of one plain tensor."""
    return private.storage_id(x), x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()


def _builtin(item: Any) -> Any:
    """numpy's numbers, which learning rates often are, as Python's."""
    if type(item) in (list, tuple):
        return type(item)(map(_builtin, item))
    return item.item() if isinstance(item, numbers.Number) and hasattr(item, "item") else item


def _tiles(start: tuple[int, ...], x: torch.Tensor, cuts: int) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """Halve the longest dim again and again, so that a reader who splits any dim can skip most of the tiles."""
    if x.nbytes <= CHUNK_BYTES or not cuts:
        yield start, x
        return
    d = x.shape.index(max(x.shape))
    first, second = x.chunk(2, d)
    yield from _tiles(start, first, cuts - 1)
    yield from _tiles((*start[:d], start[d] + first.shape[d], *start[d + 1 :]), second, cuts - 1)


@dataclasses.dataclass
class Node:
    """A container, tensor or piece of plain data in this process's tree."""

    keys: paths.Keys
    kind: str
    item: Any

    def __post_init__(self) -> None:
        item, name = self.item, paths.label(self.keys)
        if self.kind == "data":
            try:
                self.item = _builtin(item)
                torch.load(io.BytesIO(serialized(self.item)), weights_only=True)
            except (pickle.PickleError, TypeError, AttributeError):
                raise ShardingError(
                    f"{name} is a {type(item).__name__} that can't be loaded without running code. "
                    "Save tensors, numbers, text, None, containers of them, or an object with a state_dict."
                ) from None
        elif self.kind == "tensor":
            mesh = item._value.layout.mesh if isinstance(item, ShardedTensor) else None
            if item.is_meta or (mesh and mesh.backend == "abstract"):
                raise ShardingError(f"{name} is on the meta device or an abstract mesh, so it has no values. Fill it.")
            subclass = type(item).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            if not mesh and (subclass or item.layout != torch.strided or item.is_quantized or item.is_nested):
                raise ShardingError(
                    f"{name} is a {type(item).__name__} that is neither sharded nor dense. "
                    "Convert it with hp.from_dtensor, to_dense() or dequantize()."
                )
            plain = Mesh((1,), ("one",), backend="simulated")
            self.value = item._value if mesh else Plain(item.detach(), plain)

    @property
    def spread(self) -> bool:
        """Whether it takes every process to save it."""
        if self.kind != "tensor" or self.value.layout.mesh.backend != "distributed":
            return False
        return bool(self.value.layout.axes or self.value.layout.home) or self.value.memory.is_stale()

    def describe(self) -> str:
        """What must be the same in every process that has this node."""
        if self.kind == "data":
            text = repr(sorted(map(repr, self.item)) if isinstance(self.item, set) else self.item)
            return text if len(text) < 60 else f"{text[:40]}... of checksum {zlib.crc32(text.encode()):08x}"
        if self.kind != "tensor":
            return f"a {self.kind}"
        layout = self.value.layout
        if layout.mesh.backend == "distributed":
            return f"{layout} on {layout.mesh}"
        checksum = zlib.crc32(repr(list(map(agree.checksum, self.read(layout)))).encode())
        return f"{layout} with values of checksum {checksum:08x}"

    def read(self, layout: Layout) -> tuple[torch.Tensor, ...]:
        with private.below_autograd(), on_behalf_of("hp.save", asked=True):
            return aliasing.read(self.value, layout)

    def settle(self) -> None:
        """Reduce and fetch what is pending. It is the only part of a save that moves tensors between ranks."""
        if self.kind == "tensor":
            self.shards = self.read(self.value.layout.reduced)

    def share(self, holders: list[int], rank: int) -> Iterator[tuple[tuple[int, ...], Any]]:
        """The chunks that `rank` writes, with their starts. Processes that hold the same chunks take turns."""
        if self.kind == "data" and rank == holders[0]:
            yield (), self.item
        if self.kind != "tensor":
            return
        layout = self.value.layout.reduced
        mesh = layout.mesh
        turn = zlib.crc32(repr(layout.shape).encode())  # not by name, so that tied weights go to one writer
        for coords, shard in zip(mesh.slots(layout.axes), self.shards):
            if self.spread:
                replicas = mesh.coords([axis for axis in mesh.axis_names if axis not in layout.axes])
                holders = [mesh.rank_at(coords | other) for other in replicas if layout.lives_at(other)]
            for block in boxes.blocks(layout, coords) if shard.numel() and not layout.is_elsewhere else ():
                for start, tile in _tiles(tuple(part.start for part in block.index), shard[block.local], MOST_CUTS):
                    turn += 1
                    if holders[turn % len(holders)] == rank and tile.numel():
                        yield start, tile
