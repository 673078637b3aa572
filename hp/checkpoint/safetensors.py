"""safetensors files: the length of a JSON header, the header, and each tensor's elements in row-major order."""

import ctypes
import itertools
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from hp.checkpoint.files import Snapshot, damaged, reading, sync_file
from hp.checkpoint.stored import CHUNK_BYTES, VERSION, Chunk, Span, StoredTensor, Unreadable, check_version

WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"
DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def _slabs(shape: tuple[int, ...], width: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...], int]]:
    """The start, shape and bytes of boxes that follow one another in the file."""
    if 0 in shape:
        return
    steps = [max(1, CHUNK_BYTES // (math.prod(shape[d + 1 :]) * width)) for d in range(len(shape))]
    for start in itertools.product(*(range(0, size, step) for size, step in zip(shape, steps))):
        sizes = tuple(min(step, size - at) for at, size, step in zip(start, shape, steps))
        yield start, sizes, math.prod(sizes) * width


def starts(head: bytes) -> bool:
    """Whether a file begins as these do: with a length below 4 GiB, and then a JSON object."""
    return head[4:9] == b"\0\0\0\0{"


def _fingerprint(entries: dict[str, Any], ties: dict[str, str]) -> int:
    return zlib.crc32(json.dumps([entries, ties], sort_keys=True).encode())


def read(snapshot: Snapshot, file: Path, offset: int = 0) -> dict[str, StoredTensor | Unreadable]:
    """The tensors that a file holds from `offset` to its end, by name."""
    with reading(file):
        length = int.from_bytes(Span(snapshot, file, offset, 8).read(), "little")
        entries, base = json.loads(Span(snapshot, file, offset + 8, length).read()), offset + 8 + length
        ours = json.loads((entries.pop("__metadata__", None) or {}).get("hp", "{}"))
        check_version(file, ours.get("version", 0))
        if ours and ours["header"] != _fingerprint(entries, ours["ties"]):
            raise damaged(file, "is altered: its header fails its checksum")
        size = base + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        Span(snapshot, file, 0, 0, file_size=size).read()
        tensors: dict[str, StoredTensor | Unreadable] = {}
        for name, entry in entries.items():
            if entry["dtype"] not in DTYPES:
                tensors[name] = Unreadable(
                    f"{file} stores {name!r} as {entry['dtype']}, and hp reads only {', '.join(DTYPES)}. "
                    "To read the other tensors, give a `like` that leaves it out."
                )
                continue
            shape, dtype, (at, end) = tuple(entry["shape"]), DTYPES[entry["dtype"]], entry["data_offsets"]
            if at < 0 or math.prod(shape) * dtype.itemsize != end - at:
                raise damaged(file, f"is altered: the bytes of {name!r} don't fit its shape")
            chunks = []
            for i, (start, sizes, length) in enumerate(_slabs(shape, dtype.itemsize)):
                checksum = int(ours["checksums"][name][i], 16) if ours else None
                chunks.append(Chunk(start, sizes, Span(snapshot, file, base + at, length, checksum, size), raw=True))
                at += length
            tensors[name] = StoredTensor(file, shape, dtype, tuple(chunks), bool(ours) and "published" not in ours)
        return tensors | {name: tensors[first] for name, first in ours.get("ties", {}).items()}


class Writer:
    """Takes whole tensors like those of `tensors`, one at a time and in any order. `ties` maps further names to those.

    published: the names and forms are those that a library publishes, rather than a module's own.
    """

    def __init__(
        self, stream: BinaryIO, tensors: dict[str, torch.Tensor], ties: dict[str, str], published: bool
    ) -> None:
        self.stream, self.ties, self.published = stream, ties, published
        self.entries: dict[str, Any] = {}
        self.checksums: dict[str, list[str]] = {}  # of one width, so that the header's length is known from the start
        end = 0
        for name, x in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):  # so that each is aligned
            start, end = end, end + x.numel() * x.dtype.itemsize
            self.entries[name] = {"dtype": CODES[x.dtype], "shape": list(x.shape), "data_offsets": [start, end]}
            self.checksums[name] = ["0" * 8 for _ in _slabs(x.shape, x.dtype.itemsize)]
        self._write_header()
        self.base = stream.tell()

    def _write_header(self) -> None:
        header = _fingerprint(self.entries, self.ties)
        ours = {"version": VERSION, "header": header, "ties": self.ties, "checksums": self.checksums}
        if self.published:
            ours["published"] = True
        text = json.dumps({"__metadata__": {"format": "pt", "hp": json.dumps(ours)}} | self.entries).encode()
        text += b" " * (-len(text) % 8)
        self.stream.seek(0)
        self.stream.write(len(text).to_bytes(8, "little") + text)

    def add(self, name: str, whole: torch.Tensor) -> None:
        flat = whole.to("cpu").resolve_conj().resolve_neg().contiguous()
        address = flat.data_ptr()
        self.stream.seek(self.base + self.entries[name]["data_offsets"][0])
        for i, (_, _, length) in enumerate(_slabs(flat.shape, flat.dtype.itemsize)):
            data = (ctypes.c_char * length).from_address(address)
            self.checksums[name][i] = f"{zlib.crc32(data):08x}"
            self.stream.write(data)
            address += length

    def finish(self) -> None:
        self._write_header()
        sync_file(self.stream)
