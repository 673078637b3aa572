"""The `.metadata` file of torch.distributed.checkpoint.

hp's is torch's pickle, then a manifest in JSON, then a footer. torch stops reading where the pickle ends, and hp reads
only the manifest, so one rename commits both, and hp's own checkpoints don't depend on torch's classes.
"""

import ast
import dataclasses
import functools
import io
import json
import math
import pickle
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import torch

from hp.checkpoint import paths, safetensors
from hp.checkpoint.files import Snapshot, damaged, inside, reading
from hp.checkpoint.stored import VERSION, Chunk, Span, StoredTensor, Unreadable, check_version
from hp.compat import private
from hp.errors import ShardingError

METADATA = ".metadata"
RANKS_METADATA = re.compile(r"__\d+\.metadata")  # with `use_collectives=False`, each of torch's ranks writes one
OURS = re.compile(r"hp-[0-9a-f]{32}-\d+\.(distcp|tmp)")
MAGIC = b"hp-ckpt\n"
FOOTER = struct.Struct("<QI")  # the manifest's length and the version; then a CRC-32 of all before it, and MAGIC
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def encode(manifest: dict[str, Any]) -> bytes:
    text = json.dumps(manifest, separators=(",", ":")).encode()
    body = pickle.dumps(_for_torch(manifest)) + text + FOOTER.pack(len(text), VERSION)
    return body + zlib.crc32(body).to_bytes(4, "little") + MAGIC


def _for_torch(manifest: dict[str, Any]) -> Any:
    from torch.distributed.checkpoint import metadata as md

    leaves: dict[str, Any] = {}
    routes, storage, kinds = {}, {}, {}
    for node in manifest["nodes"]:
        keys = ast.literal_eval(node["path"])
        kinds[keys] = node["kind"]
        if node["kind"] in paths.CONTAINERS:
            continue
        name = paths.dotted(keys)
        while name in leaves:  # {"a.b": x, "a": {"b": y}}, which torch itself refuses
            name += "'"
        route = [key if i and kinds[keys[:i]] in ("list", "tuple") else str(key) for i, key in enumerate(keys)]
        routes[name], chunks = tuple(route or [name]), []
        for i, (start, shape, file, offset, length, _) in enumerate(node["chunks"]):
            index = md.MetadataIndex(name) if node["kind"] == "data" else md.MetadataIndex(name, start, i)
            storage[index] = private.storage_info(file, offset, length)
            chunks.append(md.ChunkStorageMetadata(torch.Size(start), torch.Size(shape)))
        if node["kind"] == "data":
            leaves[name] = md.BytesStorageMetadata()
        else:
            properties = md.TensorProperties(DTYPES[node["dtype"]])
            leaves[name] = md.TensorStorageMetadata(properties, torch.Size(node["shape"]), chunks)
    return md.Metadata(leaves, routes, storage, md.StorageMeta(), "1.0.0")


def read(snapshot: Snapshot, files: list[Path]) -> Any:
    """The tree that these metadata files describe together, with nothing read of its leaves."""
    versions: dict[paths.Keys, list[Any]] = {}
    for file in files:
        with reading(file):
            data = snapshot.read(file)
            for keys, node in (_ours if data.endswith(MAGIC) else _torchs)(snapshot, file, data).items():
                versions.setdefault(keys, []).append(node)
    with reading(files[0]):
        return paths.nest({keys: _merged(keys, nodes) for keys, nodes in versions.items()})


def _merged(keys: paths.Keys, nodes: list[Any]) -> Any:
    """One node from what several ranks saved at `keys`: parts of a tensor, or replicas."""
    first = nodes[0]
    if all(node == first for node in nodes):
        return first
    if all(isinstance(node, Span) for node in nodes):
        return dataclasses.replace(first, replicas=tuple(nodes[1:]))
    if not all(isinstance(x, StoredTensor) and (x.shape, x.dtype) == (first.shape, first.dtype) for x in nodes):
        return Unreadable(
            f"{paths.label(keys)} has different types or shapes on the ranks that saved it. "
            "Leave it out of `like`, and read a rank's own value from its file __<rank>.metadata."
        )
    places: dict[Any, list[Chunk]] = {}
    for node in nodes:
        for chunk in node.chunks:
            places.setdefault((chunk.start, chunk.shape), []).append(chunk)
    chunks = [same[0]._replace(source=_merged(keys, [chunk.source for chunk in same])) for same in places.values()]
    return dataclasses.replace(first, chunks=tuple(chunks))


def _ours(snapshot: Snapshot, file: Path, data: bytes) -> dict[paths.Keys, Any]:
    end = len(data) - len(MAGIC) - 4
    if zlib.crc32(data[:end]).to_bytes(4, "little") != data[end : end + 4]:
        raise damaged(file, "is altered: it fails its checksum")
    end -= FOOTER.size
    length, version = FOOTER.unpack_from(data, end)
    check_version(file, version)
    manifest = json.loads(data[end - length : end])
    files = {name: inside(file.parent, name) for name in manifest["files"]}
    for part in files.values():
        snapshot.hold(part)
    nodes = {}
    for node in manifest["nodes"]:
        chunks = tuple(
            Chunk(tuple(start), tuple(shape), Span(snapshot, files[name], at, length, crc, manifest["files"][name]))
            for start, shape, name, at, length, crc in node.get("chunks", ())
        )
        item = chunks[0].source if node["kind"] == "data" else node["kind"]
        if node["kind"] == "tensor":
            item = StoredTensor(file, tuple(node["shape"]), DTYPES[node["dtype"]], chunks)
        nodes[ast.literal_eval(node["path"])] = item
    return nodes


class _Inert:
    """Stands in for a class that a pickle names. It keeps its state, and does nothing."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if full in DTYPES or full == "torch.Size":
            return DTYPES.get(full, tuple)
        if full.startswith(("torch.distributed.checkpoint.", "pathlib.", "torch.serialization._get_layout")):
            return type(name, (_Inert,), {})
        raise pickle.UnpicklingError(f"it asks for {full}, and hp runs no code from a checkpoint")


def _torchs(snapshot: Snapshot, file: Path, data: bytes) -> dict[paths.Keys, Any]:
    metadata = _Unpickler(io.BytesIO(data)).load().state
    spans = {}
    for index, info in metadata["storage_data"].items():
        name = info.state["relative_path"]
        if OURS.fullmatch(name):
            raise damaged(file, "is cut short or altered: hp wrote it, but its footer is gone")
        if used := info.state.get("transform_descriptors"):
            raise ShardingError(f"{file} uses the extensions {used}, which hp can't read. Save it without them.")
        span = Span(snapshot, inside(file.parent, name), info.state["offset"], info.state["length"])
        snapshot.hold(span.file)
        spans[index.state["fqn"], index.state.get("offset")] = span
    read_safetensors = functools.cache(functools.partial(safetensors.read, snapshot))

    def chunks_at(name: str, start: tuple[int, ...], shape: tuple[int, ...], dtype: torch.dtype) -> list[Chunk]:
        span = spans[name, start]
        if span.length != math.prod(shape) * dtype.itemsize:  # a record of torch.save has more than the elements
            return [Chunk(start, shape, span)]
        # In the safetensors format a file's tensors are stored together, and each is listed at the start of them all.
        part = read_safetensors(span.file, span.offset)[name]
        if not isinstance(part, StoredTensor) or (part.shape, part.dtype) != (shape, dtype):
            raise damaged(span.file, f"doesn't hold what {file} says")
        return [slab._replace(start=tuple(a + b for a, b in zip(start, slab.start))) for slab in part.chunks]

    nodes: dict[paths.Keys, Any] = {(): "dict"}
    for name, leaf in metadata["state_dict_metadata"].items():
        keys = tuple((metadata.get("planner_data") or {}).get(name, [name]))
        for i, key in enumerate(keys):
            nodes.setdefault(keys[:i], "list" if isinstance(key, int) else "dict")
        if type(leaf).__name__ == "BytesStorageMetadata":
            nodes[keys] = spans[name, None]
        else:
            places = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in leaf.state["chunks"]]
            dtype = leaf.state["properties"].state[0]
            chunks = [c for start, shape in places if 0 not in shape for c in chunks_at(name, start, shape, dtype)]
            nodes[keys] = StoredTensor(file, leaf.state["size"], dtype, tuple(chunks))
    return nodes
