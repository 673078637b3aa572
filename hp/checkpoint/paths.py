"""A tree as a table from paths to nodes, and back."""

import ast
import collections
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hp import trees
from hp.errors import ShardingError
from hp.layout import Layout

Keys = tuple[Any, ...]
CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, collections.OrderedDict, collections.Counter)}


def label(keys: Keys) -> str:
    return "tree" + "".join(f"[{key!r}]" for key in keys)


def dotted(keys: Keys) -> str:
    """What torch.distributed.checkpoint calls a leaf."""
    return ".".join(map(str, keys))


def has_state(node: Any) -> bool:
    return callable(getattr(node, "state_dict", None))


def is_data(node: Any) -> bool:
    """Whether the node is stored in one piece. As in torch's format, a list of numbers is, and a dict is not."""
    if type(node) in (list, tuple):
        return all(map(is_data, node))
    return not isinstance(node, torch.Tensor | Layout) and not has_state(node) and trees.children(node) is None


def walk(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, str, Any]]:
    """Each node's path, kind and value, parents first. The kind is "tensor", "data" or one of `CONTAINERS`."""
    if has_state(node):
        node = node.state_dict()
    items = None if is_data(node) else trees.children(node)
    if items is None:
        yield keys, "tensor" if isinstance(node, torch.Tensor) else "data", node
        return
    yield keys, next((c.__name__ for c in type(node).__mro__ if c in CONTAINERS.values()), "dict"), node
    for key, item in items.items():
        try:
            ast.literal_eval(repr(key))
        except (ValueError, SyntaxError):
            raise ShardingError(f"{label(keys)} has the key {key!r}. Use text, numbers or tuples of them.") from None
        yield from walk(item, (*keys, key))


def nest(nodes: Mapping[Keys, Any]) -> Any:
    """The tree whose containers and leaves are `nodes`. A container is given as its name in `CONTAINERS`."""
    below = collections.defaultdict(list)
    for keys in filter(None, nodes):
        below[keys[:-1]].append(keys)

    def build(keys: Keys) -> Any:
        if not isinstance(nodes[keys], str):
            return nodes[keys]
        kind, items = CONTAINERS[nodes[keys]], {child[-1]: build(child) for child in below[keys]}
        return kind(items.get(i) for i in range(max(items, default=-1) + 1)) if kind in (list, tuple) else kind(items)

    return build(())
