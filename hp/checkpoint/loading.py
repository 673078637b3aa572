"""hp.load. Everything is read and checked before the first object is changed."""

import os
from pathlib import Path
from typing import Any

import torch

from hp import trees
from hp.checkpoint import dcp, objects, safetensors
from hp.checkpoint.job import Job
from hp.checkpoint.paths import Keys, has_state, is_data, label
from hp.checkpoint.reader import Reader
from hp.errors import ShardingError
from hp.layout import Layout, P


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read a checkpoint into the layouts of `like`, on any mesh. Each rank reads only the chunks that its shards meet.

    >>> import tempfile
    >>> layout = hp.Layout(hp.Mesh((2,), ("x",)), (3,), hp.P("x"))
    >>> with tempfile.TemporaryDirectory() as path:
    ...     hp.save({"x": torch.arange(3.0), "step": 7}, path)
    ...     state = hp.load(path, {"x": layout, "step": None})
    >>> hp.local_shards(state["x"]), state["step"]
    ((tensor([0., 1.]), tensor([2.])), 7)

    path: what hp.save or torch.distributed.checkpoint wrote, a safetensors file, or a Hugging Face folder of them.
    like: the part of the tree to read. A layout or a tensor gives a new tensor like it. A module, an optimizer or any
        object with `load_state_dict` is loaded in place. None and other plain data give what was saved, with plain
        tensors. If it has anything on a distributed mesh, every process must call `load`.
    """
    job = Job(like, everyone=False)
    updates, loaded = objects.Updates(), []

    def read() -> int:
        loaded.append(_read(reader := _open(Path(path)), like, (), updates))
        updates.check()
        return reader.stamp() if job.size > 1 else 0

    if len(set(stamps := job.together(read))) > 1:
        odd = next(rank for rank, stamp in enumerate(stamps) if stamp != stamps[0])
        raise ShardingError(f"ranks 0 and {odd} see different checkpoints, here {path}. Give every rank the same one.")
    job.together(updates.apply_fallible, undo=updates.undo)
    job.together(updates.apply)
    return loaded[0]


def _open(path: Path) -> Reader:
    if not path.exists():
        raise ShardingError(f"{path} is missing. Give the path of a checkpoint's folder, or of a safetensors file.")
    if path.is_dir() and (path / dcp.METADATA).exists():
        return Reader(path, dcp.read(path))
    if not (weights := safetensors.read(path)) and path.is_dir() and not any(path.glob("*.safetensors")):
        raise ShardingError(
            f"{path / dcp.METADATA} is missing, and the folder has no safetensors files. "
            "Give the folder of a save that finished."
        )
    return Reader(path, weights, published=True)


def _read(reader: Reader, like: Any, keys: Keys, updates: objects.Updates) -> Any:
    if isinstance(like, torch.Tensor | Layout):
        new = reader.tensor(reader.find(keys), like, keys)
        return new.requires_grad_() if isinstance(like, torch.Tensor) and like.requires_grad else new
    if isinstance(like, P):
        raise ShardingError(f"{label(keys)} is {like}, which has no mesh. Give hp.Layout(mesh, shape, spec).")
    if hasattr(like, "load_state_dict"):
        updates.read(reader, like, keys)
        return like
    like = like.state_dict() if has_state(like) else like
    items = trees.children(like)
    if not items or (is_data(like) and not any(isinstance(leaf, P) for leaf in trees.leaves(like))):
        return reader.subtree(reader.find(keys), None, keys)
    return trees.rebuild(like, {key: _read(reader, item, (*keys, key), updates) for key, item in items.items()})
