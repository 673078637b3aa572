"""Finding a module's layers, whose weights are gathered together, and telling the runtime when they are called."""

import collections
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

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # they are never called


def _size(x: torch.Tensor | None) -> int:
    """The elements of a rank's shard, for a tensor that is split."""
    layout = layout_or_none(x)
    return layout.shard_numel if layout and layout.split_axes else 0


class _Finder:
    """A *repeated layer* is a submodule with at most half of the model, in a list or beside others of its class.

    What lies between repeated layers, such as the last norm and the head, is joined into layers of about their size.
    """

    def __init__(self, model: nn.Module) -> None:
        self.total = sum(map(_size, model.parameters()))
        self.layers: list[Layer] = []
        self.sizes: list[int] = []
        self.called: dict[nn.Module, range] = {}  # the modules that need hooks, and the layers in each
        self._seen: set[int] = set()
        self._search(model)

    def _search(self, module: nn.Module) -> None:
        first = len(self.layers)
        self._add([module], is_repeated=False)
        classes = collections.Counter(map(type, module.children()))
        for child in module.children():
            is_one_of_many = classes[type(child)] > 1 or isinstance(module, (*_CONTAINERS, nn.Sequential))
            is_small = 2 * sum(map(_size, child.parameters())) <= self.total
            is_compound = any(next(inner.parameters(), None) is not None for inner in child.children())
            if is_one_of_many and is_small and is_compound and not isinstance(child, _CONTAINERS):
                before = len(self.layers)
                self._add(list(child.modules()), is_repeated=True)
                self.called[child] = range(before, len(self.layers))
            else:
                self._search(child)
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
            if is_between and sizes[-1] + size <= 1.25 * max(layer_size, sizes[-1], size):
                layers[-1].members.extend(layer.members)
                sizes[-1] += size
            else:
                layers.append(layer)
                sizes.append(size)
            numbers.append(len(layers) - 1)
        if not repeated:  # as in a stack of Linears
            layers = [layer._replace(is_repeated=True) for layer in layers]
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
        if not isinstance(inner, _CONTAINERS):
            hooks = _Hooks(model, layers, param_dtype)
            inner.register_forward_pre_hook(hooks.enter, prepend=True)
            inner.register_forward_hook(hooks.leave, always_call=True)
    return model.layer_size
