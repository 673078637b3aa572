"""What a trace knows of a call: all but the values of its tensors. A call that differs in any of it is traced anew."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

from hp import trees
from hp.compat import private
from hp.runtime.adapters.mods import MaskMod
from hp.runtime.context import state
from hp.runtime.tensor import ShardedTensor
from hp.transforms.jit.python_state.bytecode import is_users_module, module_of

_SIMPLE = frozenset([int, bool, str, type(None), torch.Size, torch.dtype])
USUAL_TENSORS = (ShardedTensor, torch.Tensor, torch.nn.Parameter)
# The attributes that hp and torch keep on a tensor or its stand-in.
_NOT_THE_USERS = frozenset(
    "_value _loan _stage _reduction _cast_of _is_param variable is_argument fake_mode fake_device constant".split()
)
_NOT_THE_USERS |= frozenset(["real_tensor", "pytype", "dispatch_keys"])


def shards_of(tensors: Sequence[Any]) -> list[torch.Tensor]:
    return [shard for x in tensors for shard in (x._value.shards if isinstance(x, ShardedTensor) else (x,))]


class _Itself:
    """Equal only for one object, even one that can't be hashed."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)


def _items(node: Any) -> Mapping[Any, Any] | None:
    """As `trees.children`. An object with an `==` of the user's counts too, since equal ones may differ."""
    items, kind = trees.children(node), type(node)
    if isinstance(node, BlockMask) and isinstance(node.mask_mod, MaskMod):  # its tensors are among its attributes
        return {}
    if items is None and kind.__eq__ is not object.__eq__ and hasattr(node, "__dict__") and kind.__hash__ is not None:
        return {} if is_users_module(module_of(kind)) and not isinstance(node, int | float | str) else None
    return items


def attributes(node: Any) -> dict[str, Any]:
    """What a tensor or a container holds besides its items. A library's private attributes are its own affair."""
    table = getattr(node, "__dict__", None)
    if not table:
        return {}
    if isinstance(node, torch.Tensor):
        hidden = ("_",) if isinstance(node, private.FakeTensor) else ()
        return {
            name: item for name, item in table.items() if name not in _NOT_THE_USERS and not name.startswith(hidden)
        }
    fields = node.__dataclass_fields__ if dataclasses.is_dataclass(node) and not isinstance(node, Mapping) else ()
    users = is_users_module(module_of(type(node)))
    return {name: item for name, item in table.items() if name not in fields and (users or name[0] != "_")}


def is_parameter(x: torch.Tensor) -> bool:
    return type(x) is torch.nn.Parameter or "_is_param" in vars(x)


class Description:
    """Of a tree of arguments: `key` has all but the tensors, and `tensors` each distinct one of those."""

    def __init__(self, tree: Any) -> None:
        self.key: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.others: list[Any] = []  # the leaves that are not tensors
        self.containers: list[Any] = []
        self._places: dict[int, int] = {}  # by id: where in `key` a tensor or an object with attributes came first
        self._add(tree, False)

    def _add(self, node: Any, is_attribute: bool) -> None:
        kind, key = type(node), self.key
        if kind in _SIMPLE:
            return key.append((kind, node))
        if kind is tuple or kind is list or kind is dict:
            key.append((kind, *node) if kind is dict else len(node) if kind is tuple else ~len(node))
            self.containers.append(node)
            for item in node.values() if kind is dict else node:
                self._add(item, is_attribute)
            return
        if id(node) in self._places:
            return key.append((_Itself, self._places[id(node)]))
        if isinstance(node, torch.Tensor):
            self._places[id(node)] = len(key)
            self.tensors.append(node)
            key.append(is_parameter(node) if kind in USUAL_TENSORS else kind)
            if len(vars(node)) <= (kind is ShardedTensor):
                return
        elif (items := _items(node)) is None:
            self.others.append(node)
            leaf = repr(node) if isinstance(node, float | complex) else node
            return key.append((kind, _Itself(node) if is_attribute and kind.__hash__ is None else leaf))
        else:
            self._places[id(node)] = len(key)
            key.append((kind, getattr(node, "default_factory", None), *items))
            self.containers.append(node)
            for item in items.values():
                self._add(item, is_attribute or not items)
        if extra := attributes(node):
            key.append(vars)
            self._add(extra, True)

    def beyond_the_key(self) -> list[Any]:
        """What the function can reach through its arguments, and what may change while `key` stays the same."""
        keys = [key for node in self.containers if isinstance(node, Mapping) for key in node]
        factories = [getattr(node, "default_factory", None) for node in self.containers]
        return [*self.others, *keys, *factories, *dict.fromkeys(map(type, self.containers))]

    def same_as(self, other: "Description") -> bool:
        return list(map(id, self.tensors)) == list(map(id, other.tensors)) and self.key == other.key


def named_leaves(args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    return trees.named_leaves(args, "args") + trees.named_leaves(kwargs, "kwargs")


def replaced(tree: Any, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of `tree` around other tensors, down to the attributes of its containers and tensors."""
    done: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if id(node) in done:
            return done[id(node)]
        if isinstance(node, torch.Tensor):
            new = stand_in(node)
        elif (items := _items(node)) is None:
            return node
        elif trees.children(node) is None:
            new = copy.copy(node)
        else:
            new = trees.rebuild(node, {key: visit(item) for key, item in items.items()})
        done[id(node)] = new
        if new is not node:
            for name, item in attributes(node).items():
                vars(new)[name] = visit(item)
        return new

    return visit(tree)


def signature(tensors: Sequence[Any], offsets: bool) -> list[Any]:
    """All that a trace knows of its input tensors, including which of them share memory."""
    facts: list[Any] = []
    homes: dict[Any, int] = {}
    with private.no_torch_function():
        for x in tensors:
            if isinstance(x, ShardedTensor):
                value = x._value
                first = value.shards[0]
                memory: Any = (
                    homes.setdefault(value.memory, len(homes)),
                    homes.setdefault(private.storage_id(first), len(homes)),
                )
                facts.append((value.operand, first.stride(), x.requires_grad, x.is_leaf, x.is_conj(), memory))
            else:
                memory = homes.setdefault(private.storage_id(x), len(homes)), x.is_neg()
                facts.append((x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_leaf, x.is_conj(), memory))
        return facts + [x.storage_offset() for x in [*tensors, *shards_of(tensors)]] if offsets else facts


def autocasts() -> tuple[Any, Any]:
    """The dtypes that autocast casts to, on the CPU and on CUDA, or False."""
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


def modes() -> tuple[Any, ...]:
    """What else decides which ops a function runs."""
    cuda = torch.backends.cuda
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        autocasts(),
        torch.get_default_dtype(),
        private.has_function_mode() and tuple(getattr(mode, "device", mode) for mode in private.function_modes()),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()),
        (state.allowed, state.sync, state.inside, state.mesh),
    )


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    with private.no_torch_function():
        return list(map(private.version, tensors))
