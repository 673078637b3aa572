"""hp.save. New files get new names, and one rename makes them the checkpoint."""

import json
import os
import re
import uuid
import zlib
from pathlib import Path
from typing import Any

import torch

from hp.checkpoint import dcp, paths
from hp.checkpoint.export import export
from hp.checkpoint.files import commit, remove, sync_file
from hp.checkpoint.job import Job
from hp.checkpoint.shards import Node, memory, serialized
from hp.errors import ShardingError
from hp.transforms.jit.jitted import without_jit


def save(tree: Any, path: str | os.PathLike[str], *, format: str = "dcp") -> None:
    """Write tensors, plain data and objects with a `state_dict` to the folder `path`, each shard once.

    >>> import tempfile
    >>> x = hp.distribute(torch.arange(5), hp.Mesh((2,), ("x",)), hp.P("x"))
    >>> with tempfile.TemporaryDirectory() as path:
    ...     hp.save({"x": x, "step": 3}, path)
    ...     hp.load(path)
    {'x': tensor([0, 1, 2, 3, 4]), 'step': 3}

    Every process of a job must call it, and a key may exist in some of them only. Until it is complete, the checkpoint
    that was at `path` stays whole. torch.distributed.checkpoint reads the result.

    format: "safetensors" exports a module or a flat dict of tensors, to `path` if it ends in ".safetensors", and else
        to a folder. For a model of transformers or peft, the folder is what its `save_pretrained` writes.
    """
    tree = without_jit(tree)
    job, path = Job(tree, everyone=True), os.path.expanduser(path)
    nodes: dict[str, Node] = {}

    def survey() -> Any:
        if format not in ("dcp", "safetensors"):
            raise ShardingError(f"format must be 'dcp' or 'safetensors', not {format!r}.")
        if re.match(r"\w{2,}://", str(path)):
            raise ShardingError(f"{path} is a URL, and hp saves only to a file system. Give a folder's path.")
        nodes.update((repr(keys), Node(keys, kind, item)) for keys, kind, item in paths.walk(tree))
        facts = {key: [paths.label(n.keys), n.describe(), n.spread] for key, n in nodes.items() if job.size > 1}
        return uuid.uuid4().hex, facts | {"": ["the path", f"{os.path.abspath(path)} ({format})", False]}

    with torch.no_grad():
        notes = job.together(survey)
        holders = _holders([facts for _, facts in notes]) if job.size > 1 else dict.fromkeys(nodes, [0])
        write = _write if format == "dcp" else export
        write(job, tree, nodes, holders, Path(path), f"hp-{notes[0][0]}")


def _holders(facts: list[dict[str, Any]]) -> dict[str, list[int]]:
    """The ranks that have each node, which must agree on it."""
    holders: dict[str, list[int]] = {}
    for rank, theirs in enumerate(facts):
        for key, (name, fact, spread) in theirs.items():
            holders.setdefault(key, []).append(rank)
            if fact != (first := facts[holders[key][0]][key][1]):
                raise ShardingError(
                    f"{name} differs between ranks: rank {holders[key][0]} has {first}, and rank {rank} has {fact}. "
                    "Make it the same, or give each rank's own value a key of its own."
                )
            if spread and len(holders[key]) == 1 and (lacking := [r for r, f in enumerate(facts) if key not in f]):
                raise ShardingError(f"{name} is {fact}, but ranks {lacking} don't save it. Save it on every rank.")
    del holders[""]
    return holders


def _write(job: Job, _: Any, nodes: dict[str, Node], holders: dict[str, list[int]], folder: Path, stem: str) -> None:
    for key in holders:  # an order that all ranks share
        if key in nodes:
            nodes[key].settle()
    data, index = (folder / f"{stem}-{job.rank}.{suffix}" for suffix in ("distcp", "tmp"))

    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        entries = _write_chunks(data, nodes, holders, job.rank)
        index.write_text(json.dumps(entries))

    job.together(write, undo=lambda: remove(data, index))
    job.together(lambda: None if job.rank else _publish(folder, stem, job.size))


def _write_chunks(file: Path, nodes: dict[str, Node], holders: dict[str, list[int]], rank: int) -> list[Any]:
    entries = []
    written: dict[Any, Any] = {}  # by memory, so that tied weights are stored once
    with file.open("xb") as stream:
        for key, node in nodes.items():
            entry: dict[str, Any] = {"path": key, "kind": node.kind, "chunks": []}
            if node.kind == "tensor":
                entry |= {"shape": node.item.shape, "dtype": str(node.item.dtype)}
            for start, item in node.share(holders[key], rank):
                identity, shape = (memory(item), item.shape) if node.kind == "tensor" else (key, ())
                if identity not in written:
                    if node.kind == "tensor":  # torch.save would write all the memory behind a view
                        item = torch.empty(shape, dtype=item.dtype, device="cpu").copy_(item)
                    record = serialized(item)
                    written[identity] = file.name, stream.tell(), len(record), zlib.crc32(record)
                    stream.write(record)
                entry["chunks"].append([start, shape, *written[identity]])
            entries.append(entry)
        sync_file(stream)
    return entries


def _publish(folder: Path, stem: str, ranks: int) -> None:
    """Join the ranks' lists of chunks, commit them, and remove what earlier saves left."""
    nodes: dict[str, Any] = {}
    files = {}
    for rank in range(ranks):
        if not (index := folder / f"{stem}-{rank}.tmp").exists():
            raise ShardingError(f"rank {rank} wrote {index}, but rank 0 can't see it. Save to a shared file system.")
        for entry in json.loads(index.read_text()):
            nodes.setdefault(entry["path"], entry | {"chunks": []})["chunks"] += entry["chunks"]
        if size := (data := index.with_suffix(".distcp")).stat().st_size:
            files[data.name] = size
    with (temporary := folder / f"{stem}-0.tmp").open("wb") as stream:
        stream.write(dcp.encode({"files": files, "nodes": list(nodes.values())}))
        sync_file(stream)
    commit(temporary, folder / dcp.METADATA)
    remove(*(file for file in folder.iterdir() if dcp.OURS.fullmatch(file.name) and file.name not in files))
