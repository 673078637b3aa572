"""hp.load. Everything is read and checked before the first object is changed."""

import contextlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hp import trees
from hp.checkpoint import objects
from hp.checkpoint.files import Damaged, Snapshot
from hp.checkpoint.formats import open_checkpoint, open_with_adapters
from hp.checkpoint.job import Job
from hp.checkpoint.paths import Keys, has_state, is_data, label
from hp.checkpoint.reader import Reader
from hp.compat import hugging_face
from hp.errors import ShardingError, user_line
from hp.layout import Layout, P
from hp.transforms.jit.jitted import without_jit

MOST_ATTEMPTS = 100


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read a checkpoint into the layouts of `like`, on any mesh. Each rank reads only the chunks that its shards meet.

    >>> import tempfile
    >>> layout = hp.Layout(hp.Mesh((2,), ("x",)), (3,), hp.P("x"))
    >>> with tempfile.TemporaryDirectory() as path:
    ...     hp.save({"x": torch.arange(3.0), "step": 7}, path)
    ...     state = hp.load(path, {"x": layout, "step": None})
    >>> hp.local_shards(state["x"]), state["step"]
    ((tensor([0., 1.]), tensor([2.])), 7)

    path: what hp.save or torch.distributed.checkpoint wrote, a Hugging Face folder, a safetensors file, a file
        that torch.save wrote, or an index.json. If a save replaces it meanwhile, all ranks get the old or all the new.
    like: the part of the tree to read. A layout or a tensor gives a new tensor like it. A module, an optimizer or any
        object with `load_state_dict` is loaded in place. None and other plain data give what was saved, with plain
        tensors. A model of transformers or peft is filled as its `from_pretrained` would fill it.
        If `like` has anything on a distributed mesh, every process must call `load`.
    """
    job, found = Job(like, everyone=False), Path(os.path.expanduser(path))
    if not os.path.exists(found) and os.path.exists(path):  # hp 0.1 saved to a folder named "~"
        found = Path(path)
    for _ in range(MOST_ATTEMPTS):
        with contextlib.suppress(_Overtaken), contextlib.closing(Snapshot()) as snapshot:
            loaded, updates = _attempt(job, snapshot, found, like)
            break
    else:
        raise ShardingError(
            f"{found} changed during each of {MOST_ATTEMPTS} attempts to read it. Save less often, or to a new path."
        )
    job.together(updates.apply_fallible, undo=updates.undo)
    differing = sorted(set().union(*job.together(lambda: updates.differing)))
    job.together(lambda: updates.apply(differing))
    return loaded


class _Overtaken(Exception):
    """A save changed the files while some rank was reading them. Every rank raises it at the same step."""


def _attempt(job: Job, snapshot: Snapshot, path: Path, like: Any) -> tuple[Any, objects.Updates]:
    """Read one version of the checkpoint, the same on every rank."""

    def together(step: Callable[[], Any]) -> Any:
        results = []

        def finishes() -> bool:
            try:
                results.append(step())
            except Damaged:
                if not snapshot.outdated():
                    raise
            return bool(results)

        if not all(job.together(finishes)):
            raise _Overtaken
        return results[0]

    if hugging_face.is_model(without_jit(like)):
        reader, warning = together(lambda: open_with_adapters(snapshot, path, list(getattr(like, "peft_config", ()))))
    else:
        reader, warning = together(lambda: open_checkpoint(snapshot, path))
    # All have opened it by now, so if nobody's files have been replaced yet, they all opened one version.
    outdated, stamps = zip(*job.together(lambda: (snapshot.outdated(), reader.stamp() if job.size > 1 else 0)))
    if any(outdated):
        raise _Overtaken
    if len(set(stamps)) > 1:
        odd = next(rank for rank, stamp in enumerate(stamps) if stamp != stamps[0])
        raise ShardingError(f"ranks 0 and {odd} see different checkpoints, here {path}. Give every rank the same one.")

    def read() -> tuple[Any, objects.Updates]:
        loaded = _read(reader, like, (), updates := objects.Updates())
        snapshot.check_unwritten()
        updates.check()
        if warning:
            file, _, line = user_line().rpartition(":")
            warnings.warn_explicit(warning, UserWarning, file, int(line))
        return loaded, updates

    return together(read)


def _read(reader: Reader, like: Any, keys: Keys, updates: objects.Updates) -> Any:
    if isinstance(like, torch.Tensor | Layout):
        new = reader.tensor(reader.find(keys), like, keys)
        return new.requires_grad_() if isinstance(like, torch.Tensor) and like.requires_grad else new
    if isinstance(like, P):
        raise ShardingError(f"{label(keys)} is {like}, which has no mesh. Give hp.Layout(mesh, shape, spec).")
    if hasattr(like, "load_state_dict"):
        updates.read(reader, without_jit(like), keys)
        return like
    like = like.state_dict() if has_state(like) else like
    items = trees.children(like)
    if not items or (is_data(like) and not any(isinstance(leaf, P) for leaf in trees.leaves(like))):
        return reader.subtree(reader.find(keys), None, keys)
    return trees.rebuild(like, {key: _read(reader, item, (*keys, key), updates) for key, item in items.items()})
