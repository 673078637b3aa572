"""Finding leaves in a checkpoint, and reading them into layouts."""

import difflib
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from hp.checkpoint.paths import Keys, dotted, label
from hp.checkpoint.stored import Span, StoredTensor, Unpickled, Unreadable
from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Layout, boxes
from hp.ops.operand import Operand
from hp.runtime import aliasing
from hp.runtime.tensor import layout_or_none, wrap
from hp.runtime.value import blank


def children(node: Any) -> Mapping[Any, Any]:
    return dict(enumerate(node)) if isinstance(node, list | tuple) else node if isinstance(node, Mapping) else {}


def _nodes(node: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    yield keys, node
    for key, child in children(node).items():
        yield from _nodes(child, (*keys, key))


class Reader:
    """`tree` has leaves of the classes in `stored`. published: a model's weights, in which extra keys are usual.

    adapters: the trees of peft's files beside those weights, by the name of their subfolder.
    """

    def __init__(self, path: Path, tree: Any, published: bool = False) -> None:
        self.path, self.published, self.adapters = path, published, dict[str, Any]()
        self.by_path = dict(_nodes(tree, ()))
        # Other formats keep only names, in which {"a": {0: x}} and {"a.0": x} are the same.
        self.by_name = {dotted(keys): node for keys, node in self.by_path.items()}

    def stamp(self) -> int:
        """The same for copies of a checkpoint. It tells two of hp's saves apart, and others' only by their sizes."""
        nodes = [*self.by_path.values(), *(node for tree in self.adapters.values() for node in tree.values())]
        sources = [chunk.source for node in nodes if isinstance(node, StoredTensor) for chunk in node.chunks]
        return zlib.crc32(repr([(source.length, source.checksum) for source in sources]).encode())

    def get(self, keys: Keys) -> Any:
        return self.by_path[keys] if keys in self.by_path else self.by_name.get(dotted(keys))

    def find(self, keys: Keys) -> Any:
        if (node := self.get(keys)) is None:
            near = difflib.get_close_matches(dotted(keys), self.by_name, cutoff=0.5) or list(self.by_name)[1:4]
            raise ShardingError(
                f"{label(keys)} is not in the checkpoint {self.path}, which has keys such as {near}. "
                "Give `like` the structure that was saved, or a part of it."
            )
        return node

    def subtree(self, node: Any, guide: Any, keys: Keys) -> Any:
        """All that was saved at `node`. A tensor follows the one at its place in `guide`, if there is one."""
        if isinstance(node, StoredTensor):
            return self.tensor(node, guide if isinstance(guide, torch.Tensor) else None, keys)
        if isinstance(node, Span | Unpickled | Unreadable):
            return node.load()
        guides = children(guide)
        spelled = {str(key): key for key in guides}  # torch's own checkpoints turn every key to text
        items = {}
        for key, child in children(node).items():
            key = key if key in guides else spelled.get(key, key)
            items[key] = self.subtree(child, guides.get(key), (*keys, key))
        return node and type(node)(items if isinstance(node, Mapping) else items.values())

    def tensor(self, node: Any, like: torch.Tensor | Layout | None, keys: Keys) -> torch.Tensor:
        name = label(keys)
        if isinstance(node, Unreadable):
            raise ShardingError(node.message)
        if not isinstance(node, StoredTensor):
            raise ShardingError(f"{name} is not a tensor in the checkpoint {self.path}. Give None to read it as it is.")
        shape, dtype = (node.shape, node.dtype) if like is None else (tuple(like.shape), like.dtype)
        if shape != node.shape or not (dtype == node.dtype or torch.can_cast(node.dtype, dtype)):
            raise ShardingError(
                f"{name} is {node.dtype} of shape {node.shape} in the checkpoint {self.path}, which can't fill "
                f"{dtype} of shape {shape}. Give it the shape and the kind of dtype that were saved."
            )
        layout = like if isinstance(like, Layout) else layout_or_none(like)
        if layout is None:
            device = like.device if isinstance(like, torch.Tensor) and not like.is_meta else "cpu"
            whole = torch.empty(shape, dtype=dtype, device=device)
            node.fill([whole], [tuple(((0, size),) for size in shape)])
            return whole
        mesh, split = layout.mesh, layout.reduced
        if mesh.backend == "abstract":
            raise ShardingError(f"{name} is on {mesh}, which holds no values. Use a simulated or distributed mesh.")
        with private.below_autograd():
            like = torch.empty(0, device=mesh.device)
            value = blank(Operand(split, None, like.device), like)
            if not split.is_elsewhere:
                node.fill(value.shards, [boxes.box(split, coords) for coords in mesh.slots(split.axes)])
            return wrap(aliasing.copy(value, layout.fetched) if layout.pending else value)
