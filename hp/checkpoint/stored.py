"""What a checkpoint holds, whatever its format: leaves that are read on demand, a checked span of bytes at a time."""

import copy
import dataclasses
import io
import math
import os
import pickle
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hp.checkpoint.files import Snapshot, damaged, reading
from hp.errors import ShardingError
from hp.layout import boxes
from hp.runtime.shards import put, take

VERSION = 1
CHUNK_BYTES = 1 << 20  # the unit of reading and checking


def check_version(file: Path, version: int) -> None:
    if version > VERSION:
        raise ShardingError(f"{file} has format version {version}, and this hp reads up to {VERSION}. Upgrade hp.")


@dataclasses.dataclass(frozen=True)
class Span:
    """Some bytes of a file. As a leaf, they hold plain data."""

    snapshot: Snapshot
    file: Path
    offset: int
    length: int
    checksum: int | None = None
    file_size: int | None = None
    replicas: tuple["Span", ...] = ()  # what other ranks saved under the same key, which must be the same

    def read(self) -> bytearray:
        with self.snapshot.open(self.file) as stream:
            size, least = os.fstat(stream.fileno()).st_size, self.file_size or self.offset + self.length
            if size < least or (self.file_size and size > least):
                raise damaged(self.file, f"is cut short or altered: it has {size:,} bytes instead of {least:,}")
            stream.seek(self.offset)
            stream.readinto(data := bytearray(self.length))  # type: ignore[attr-defined]
        if self.checksum is not None and zlib.crc32(data) != self.checksum:
            raise damaged(self.file, f"is altered: the {self.length:,} bytes at {self.offset:,} fail their checksum")
        for replica in self.replicas:
            if replica.read() != data:
                raise ShardingError(
                    f"{self.file} and {replica.file.name} hold different values under one key. "
                    "Leave that key out of `like`, and read a rank's own value from its file __<rank>.metadata."
                )
        return data

    def load(self) -> Any:
        stream = io.BytesIO(self.read())
        with reading(self.file):
            if self.checksum is None:  # torch.save keeps checksums unless told not to, but torch.load ignores them
                with zipfile.ZipFile(stream) as archive:
                    if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                        raise damaged(self.file, f"is altered: the record at {self.offset:,} fails its checksum")
                stream.seek(0)
            try:
                return torch.load(stream, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                raise damaged(self.file, "holds more than tensors and plain data, and hp runs no code") from error


@dataclasses.dataclass(frozen=True, eq=False)
class Unpickled:
    """What `torch.load` has read or mapped already. The length and the checksum are those of its whole file."""

    item: Any
    length: int
    checksum: int | None

    def load(self) -> Any:
        return copy.deepcopy(self.item)  # so that nothing stays mapped to the file


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """A leaf that is an error only if it is asked for."""

    message: str

    def load(self) -> Any:
        raise ShardingError(self.message)


class Chunk(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]
    source: Span | Unpickled
    raw: bool = False  # the span is its elements, rather than what torch.save writes


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    index: Path  # the file that describes it
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]
    has_own_key: bool = False  # in a safetensors file: hp exported it as it was given, with no library's conversion

    def fill(self, shards: Sequence[torch.Tensor], wanted: Sequence[boxes.Box]) -> None:
        """Give each shard its box, reading only the chunks that meet one."""
        filled, finder = 0, boxes.Finder(wanted)
        for chunk in self.chunks:
            box = tuple(((start, start + size),) for start, size in zip(chunk.start, chunk.shape))
            if met := finder.meeting(box):
                data = self._read(chunk)
                for i in met:
                    piece = boxes.piece(box, wanted[i])
                    put(shards[i], piece.target, take(data, piece.source).to(shards[i].device, shards[i].dtype))
                    filled += math.prod(piece.shape)
        if filled != sum(shard.numel() for shard in shards):
            raise damaged(self.index, f"lists chunks that don't make up a tensor of shape {self.shape}")

    def _read(self, chunk: Chunk) -> torch.Tensor:
        if isinstance(chunk.source, Unpickled):
            return chunk.source.item
        if chunk.raw:
            return torch.frombuffer(chunk.source.read(), dtype=self.dtype).view(chunk.shape)
        data = chunk.source.load()
        if not isinstance(data, torch.Tensor) or (data.shape, data.dtype) != (chunk.shape, self.dtype):
            raise damaged(chunk.source.file, f"doesn't hold what {self.index} says")
        return data.detach()
