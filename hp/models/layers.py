"""Finding a module's layers, whose weights are gathered together, and telling the runtime when they are called."""

import dataclasses
import sys
from typing import Any

import torch
from torch import nn

from hp.compat import private
from hp.runtime.context import is_eager, state
from hp.runtime.fsdp import gathers
from hp.runtime.fsdp.gathers import Layer, Model, Pass
from hp.runtime.tensor import layout_or_none

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # they are never called
LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def _size(x: torch.Tensor | None) -> int:
    """The elements of a rank's shard, for a tensor that is split."""
    layout = layout_or_none(x)
    return layout.shard_numel if layout and layout.split_axes else 0


def _is_repeated(child: nn.Module, parent: nn.Module) -> bool:
    if isinstance(child, CONTAINERS) or all(next(inner.parameters(), None) is None for inner in child.children()):
        return False
    is_listed = isinstance(parent, LISTS)
    return is_listed or sum(type(other) is type(child) for other in parent.children()) > 1


def has_repeats(module: nn.Module) -> bool:
    return any(_is_repeated(child, parent) for parent in module.modules() for child in parent.children())


class _Finder:
    """A *repeated layer* is a submodule in a list, or beside others of its class, that has submodules with weights.

    One that has over half of the model is looked into, in case it is only a stack of smaller ones. What lies between
    repeated layers, such as the last norm and the head, is joined into layers of about their size.
    """

    def __init__(self, model: nn.Module) -> None:
        self.total, self.has_repeats = sum(map(_size, model.parameters())), has_repeats(model)
        self.layers: list[Layer] = []
        self.sizes: list[int] = []
        self.called: dict[nn.Module, range] = {}  # the modules that need hooks, and the layers in each
        self._seen: set[int] = set()
        self._search(model, is_listed=False)

    def _search(self, module: nn.Module, is_listed: bool) -> None:
        first = len(self.layers)
        self._add([module], is_repeated=is_listed and not self.has_repeats)  # as in a stack of Linears
        for child in module.children():
            is_large = 2 * sum(map(_size, child.parameters())) > self.total
            if _is_repeated(child, module) and not (is_large and has_repeats(child)):
                before = len(self.layers)
                self._add(list(child.modules()), is_repeated=True)
                self.called[child] = range(before, len(self.layers))
            else:
                self._search(child, isinstance(module, LISTS))
        self.called[module] = range(first, len(self.layers))

    def _add(self, modules: list[nn.Module], is_repeated: bool) -> None:
        members, size = [], 0
        for table in map(private.parameter_table, modules):
            for name, x in table.items():
                if _size(x) and id(x) not in self._seen:
                    self._seen.add(id(x))
                    members.append((table, name))
                    size += _size(x)
        if members:
            self.layers.append(Layer(members, is_repeated))
            self.sizes.append(size)

    def model(self) -> tuple[Model, dict[nn.Module, range]]:
        repeated = [size for layer, size in zip(self.layers, self.sizes) if layer.is_repeated]
        layer_size, layers, sizes, numbers = max(repeated or self.sizes), list[Layer](), list[int](), []
        for layer, size in zip(self.layers, self.sizes):
            is_between = layers and not layer.is_repeated and not layers[-1].is_repeated
            if is_between and sizes[-1] + size <= 1.25 * max(layer_size, sizes[-1], size):  # a norm fits beside any
                layers[-1].members.extend(layer.members)
                sizes[-1] += size
            else:
                layers.append(layer)
                sizes.append(size)
            numbers.append(len(layers) - 1)
        called = {m: range(numbers[r[0]], numbers[r[-1]] + 1) for m, r in self.called.items() if r}
        return Model(layers, layer_size), called


@dataclasses.dataclass(eq=False)
class _Hooks:
    model: Model
    layers: range
    param_dtype: torch.dtype | None

    def enter(self, module: nn.Module, args: Any) -> None:
        if state.tracer:
            state.tracer.layer_size = self.model.layer_size
        if state.manual or not is_eager():
            return
        if not (outer := gathers.forward.current()) or outer.entry is not self.model:
            self.model.mark(self.layers)
        if not outer and private.current_node() is None:
            devices = (device for device in ("cuda", "cpu") if torch.is_autocast_enabled(device))
            narrow = self.param_dtype or next(map(torch.get_autocast_dtype, devices), None)
            gathers.forward.enter(sys._getframe(1), Pass(self.model, narrow, self.layers))

    def leave(self, module: nn.Module, args: Any, out: Any) -> None:
        if ended := gathers.forward.leave(sys._getframe(1)):
            ended.end()


def gather_by_layers(module: nn.Module, param_dtype: torch.dtype | None) -> int:
    """Gives the size of a layer, which is 0 if nothing is split."""
    for inner in module.modules():
        private.remove_hooks(inner, lambda hook: isinstance(getattr(hook, "__self__", None), _Hooks))
    if not (finder := _Finder(module)).layers:
        return 0
    model, called = finder.model()
    for inner, layers in called.items():
        if not isinstance(inner, CONTAINERS):
            hooks = _Hooks(model, layers, param_dtype)
            inner.register_forward_pre_hook(hooks.enter, prepend=True)
            inner.register_forward_hook(hooks.leave, always_call=True)
    return model.layer_size
