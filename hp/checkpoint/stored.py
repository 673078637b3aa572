"""What a checkpoint holds, whatever its format: leaves that are read on demand, a checked span of bytes at a time."""

import contextlib
import dataclasses
import io
import math
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hp.errors import ShardingError
from hp.layout import boxes
from hp.runtime.pieces import put, take

VERSION = 1
CHUNK_BYTES = 1 << 20  # the unit of reading and checking


def damaged(file: Path, why: str) -> ShardingError:
    return ShardingError(f"{file} {why}. Restore it from a copy, or load another checkpoint.")


def check_version(file: Path, version: int) -> None:
    if version > VERSION:
        raise ShardingError(f"{file} has format version {version}, and this hp reads up to {VERSION}. Upgrade hp.")


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Whatever goes wrong is the fault of this file."""
    try:
        yield
    except ShardingError:
        raise
    except FileNotFoundError:
        raise damaged(file, "is missing") from None
    except OSError as error:
        raise damaged(file, f"can't be read ({error})") from None
    except Exception as error:
        raise damaged(file, f"is cut short or altered ({type(error).__name__}: {error})") from error


def inside(folder: Path, name: str) -> Path:
    """A file that an index names."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"it names {name!r}, which is outside its folder")
    return folder / name


def sync(folder: Path) -> None:
    """Make a folder's new names outlast a power cut."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@dataclasses.dataclass(frozen=True)
class Span:
    """Some bytes of a file. As a leaf, they hold plain data."""

    file: Path
    offset: int
    length: int
    checksum: int | None = None
    file_size: int | None = None

    def read(self) -> bytearray:
        with reading(self.file), self.file.open("rb") as stream:
            size, least = os.fstat(stream.fileno()).st_size, self.file_size or self.offset + self.length
            if size < least or (self.file_size and size > least):
                raise damaged(self.file, f"is cut short or altered: it has {size:,} bytes instead of {least:,}")
            stream.seek(self.offset)
            stream.readinto(data := bytearray(self.length))
        if self.checksum is not None and zlib.crc32(data) != self.checksum:
            raise damaged(self.file, f"is altered: the {self.length:,} bytes at {self.offset:,} fail their checksum")
        return data

    def unpickle(self) -> Any:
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


class Chunk(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]
    span: Span


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    index: Path  # the file that describes it
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]
    raw: bool = False  # a chunk is its elements, rather than what torch.save writes

    def fill(self, shards: Sequence[torch.Tensor], wanted: Sequence[boxes.Box]) -> None:
        """Give each shard its box, reading only the chunks that meet one."""
        filled = 0
        for chunk in self.chunks:
            box = tuple(((start, start + size),) for start, size in zip(chunk.start, chunk.shape))
            data = None
            for shard, target in zip(shards, wanted):
                if count := math.prod((piece := boxes.piece(box, target)).shape):
                    data = self._read(chunk) if data is None else data
                    put(shard, piece.target, take(data, piece.source).to(shard.device, shard.dtype))
                    filled += count
        if filled != sum(shard.numel() for shard in shards):
            raise damaged(self.index, f"lists chunks that don't make up a tensor of shape {self.shape}")

    def _read(self, chunk: Chunk) -> torch.Tensor:
        if self.raw:
            return torch.frombuffer(chunk.span.read(), dtype=self.dtype).view(chunk.shape)
        data = chunk.span.unpickle()
        if not isinstance(data, torch.Tensor) or (data.shape, data.dtype) != (chunk.shape, self.dtype):
            raise damaged(chunk.span.file, f"doesn't hold what {self.index} says")
        return data.detach()
