"""Loading modules, optimizers and other objects with a `state_dict` in place."""

import collections
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from hp import trees
from hp.checkpoint.paths import Keys, has_state, label
from hp.checkpoint.reader import Reader, children
from hp.checkpoint.stored import StoredTensor
from hp.compat import hugging_face
from hp.errors import ShardingError
from hp.layout import Layout
from hp.layout.dim import Dim
from hp.runtime.agreement import agree
from hp.runtime.tensor import ShardedTensor, layout_or_none

COUNTERS = ("step", "mu_product", "eta", "mu")  # torch.optim keeps these plain, even for a 0-d parameter


class Updates:
    """The new state of each object, held until every rank has read all of its own."""

    def __init__(self) -> None:
        self.modules: list[tuple[Any, Any]] = []
        self.optimizers: list[tuple[Any, Any]] = []
        self.others: list[tuple[Any, Any]] = []
        self.before: list[tuple[Any, Any]] = []
        self.last: list[Callable[[], None]] = []  # what to call when all else is in
        self.used: list[tuple[Keys, torch.Tensor]] = []  # tensors that must have values afterwards
        self.fills: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # meta tensors and their values
        # Where a Hugging Face model ties a tensor that is also stored by itself: the model, and what is stored there.
        self.also_stored: dict[str, tuple[Any, torch.Tensor]] = {}
        self.differing: list[str] = []  # those of them that differ from the tied tensor in this rank's shards

    def read(self, reader: Reader, target: Any, keys: Keys) -> None:
        if isinstance(target, torch.nn.Module):
            kept: Collection[str] = ()
            if hugging_face.is_model(target) and not keys:
                reader, kept, finish = hugging_face.translated(reader, target)
                self.last.append(finish)
            self.modules.append((target, self._module(reader, target, keys, kept)))
            named = itertools.chain(target.named_parameters(), target.named_buffers())
            self.used += [((*keys, name), x) for name, x in named if name not in kept]
        elif isinstance(target, torch.optim.Optimizer):
            self.optimizers.append((target, _optimizer(reader, target, keys)))
            self.used += [((*keys, "params", i), x) for i, x in enumerate(trees.tensors(target.param_groups))]
        else:
            now = target.state_dict() if has_state(target) else None
            for key, item in now.items() if isinstance(now, Mapping) else ():
                if trees.leaves(item) and not str(key).startswith("_"):  # torch's releases add private ones
                    reader.find((*keys, key))
            self.others.append((target, reader.subtree(reader.find(keys), now, keys)))
            self.used += [(keys, x) for x in trees.tensors(now)]

    def _module(self, reader: Reader, module: torch.nn.Module, keys: Keys, kept: Collection[str]) -> Any:
        """Its new state, in which the names of `kept` have what they have now."""
        state = module.state_dict(keep_vars=True)
        tied = collections.defaultdict(list)
        for name, item in state.items():
            if name not in kept:
                tied[id(item) if isinstance(item, torch.Tensor) else name].append(name)
        unread = set(children(reader.get(keys)))
        for names in tied.values():
            old, here = state[names[0]], (*keys, names[0])
            if not isinstance(old, torch.Tensor):
                state[names[0]] = reader.subtree(reader.find(here), old, here)
                unread.discard(names[0])
                continue
            found = {}
            for name in names:
                spelling = next((s for s in _spellings(module, name) if reader.get((*keys, s)) is not None), None)
                if spelling is not None:
                    found[spelling] = reader.get((*keys, spelling))
            unread -= found.keys()
            (first, node), *others = (found or {names[0]: reader.find(here)}).items()
            new = reader.tensor(node, old, (*keys, first))
            for name, other in [(name, other) for name, other in others if other != node]:
                second = reader.tensor(other, old, (*keys, name))
                differs = _checksums(second) != _checksums(new)
                if hugging_face.is_model(module) and not keys and reader.published and name in state:
                    self.also_stored[name] = module, second
                    if differs:
                        self.differing.append(name)
                elif differs:
                    raise ShardingError(
                        f"{label((*keys, first))} and {name!r} are tied in the module, but differ in the checkpoint "
                        f"{reader.path}. Untie them."
                    )
            if old.is_meta:
                self.fills[id(old)] = old, new
            state.update(dict.fromkeys(names, old if old.is_meta else new))
        if unread and not reader.published:
            warnings.warn(f"{label(keys)} has no place for {sorted(unread)} of {reader.path}.", stacklevel=2)
        return state

    def check(self) -> None:
        for keys, x in self.used:
            if x.is_meta and id(x) not in self.fills:
                raise ShardingError(
                    f"{label(keys)} is on the meta device, and this load wouldn't fill it. Only a module's parameters "
                    "and persistent buffers are filled: put the module in `like`, and give the rest values first."
                )

    def apply_fallible(self) -> None:
        """Objects that hp knows nothing of may refuse their state, so they go first, and can be undone."""
        for target, state in self.others:
            if has_state(target):
                self.before.append((target, trees.tree_map(lambda leaf: leaf, target.state_dict())))
            target.load_state_dict(state)

    def undo(self) -> None:
        for target, state in reversed(self.before):
            target.load_state_dict(state)

    def apply(self, differing: Collection[str]) -> None:
        """`differing` has those of all ranks."""
        for old, new in self.fills.values():
            if isinstance(old, ShardedTensor):
                old.data = new
            else:  # `.data` can't take a plain tensor off the meta device
                new = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
                vars(new).update(vars(old))
                torch.utils.swap_tensors(old, new)
        for target, state in self.modules + self.optimizers:  # an optimizer moves its state to its parameters' device
            target.load_state_dict(state)
        for name in differing:
            _untie(name, *self.also_stored[name])
        for finish in self.last:
            finish()


def _untie(name: str, model: Any, values: torch.Tensor) -> None:
    """As `from_pretrained` does. FLAN-T5 is such a model."""
    owner, _, attribute = name.rpartition(".")
    old = model.get_parameter(name)
    new = torch.nn.Parameter(values, old.requires_grad)
    vars(new).update({key: item for key, item in vars(old).items() if key not in vars(new)})
    setattr(model.get_submodule(owner), attribute, new)
    for prefix, inner in model.named_modules():
        vars(inner).get("all_tied_weights_keys", {}).pop(name.removeprefix(f"{prefix}."), None)
    warnings.warn(
        f"{name} is tied in the model, but has values of its own in the checkpoint, so it is now a parameter of its "
        "own. Make any optimizer after this load.",
        stacklevel=2,
    )


def _spellings(module: torch.nn.Module, name: str) -> list[str]:
    """For Hugging Face models that `hp/hf/` doesn't translate: with or without the head's prefix, and old norms."""
    if not (prefix := getattr(module, "base_model_prefix", "")):
        return [name]
    old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return [form for n in (name, old) for form in (n, n.removeprefix(f"{prefix}."), f"{prefix}.{n}")]


def _checksums(x: torch.Tensor) -> list[int]:
    return [agree.checksum(shard) for shard in (x._value.shards if isinstance(x, ShardedTensor) else [x])]


def _optimizer(reader: Reader, optimizer: torch.optim.Optimizer, keys: Keys) -> Any:
    """The saved state says which tensors there are, and the parameters say how they are split."""
    groups = reader.subtree(reader.find((*keys, "param_groups")), None, (*keys, "param_groups"))
    saved, own = ([len(group["params"]) for group in side] for side in (groups, optimizer.param_groups))
    if saved != own:
        raise ShardingError(
            f"{label(keys)} has groups of {own} parameters, but the checkpoint {reader.path} has groups of {saved}. "
            "Build the optimizer as it was built then."
        )
    for key, default in optimizer.defaults.items():
        if not isinstance(default, bool | None):  # torch's releases add flags, and supply them to older state
            reader.find((*keys, "param_groups", 0, key))
    stored = children(reader.find(keys))
    result = {key: reader.subtree(node, None, (*keys, key)) for key, node in stored.items() if key != "state"}
    result["state"] = {}
    for old, new in zip(groups, optimizer.param_groups):
        for index, param in zip(old["params"], new["params"]):
            for name, node in children(reader.get((*keys, "state", index))).items():
                here = (*keys, "state", index, name)
                if isinstance(node, StoredTensor) and (node.shape or (not param.ndim and name not in COUNTERS)):
                    item = reader.tensor(node, _state_like(optimizer, param, node), here)
                else:
                    item = reader.subtree(node, None, here)
                result["state"].setdefault(index, {})[name] = item
    return result


def _state_like(optimizer: Any, param: torch.Tensor, node: StoredTensor) -> torch.Tensor | Layout | None:
    layout = layout_or_none(param)
    if len(node.shape) == param.ndim and all(n in (1, size) for n, size in zip(node.shape, param.shape)):
        if layout is None:
            return None
        dims = [dim if dim.size == n else Dim.whole(n) for dim, n in zip(layout.dims, node.shape)]  # Adafactor's
        return layout.reduced.replace(dims=dims, dtype=node.dtype)
    if type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, torch.optim.LBFGS):
        return param  # it is another parameter's state, which reading it will say
    return layout and Layout.replicated(layout.mesh, node.shape, node.dtype)
