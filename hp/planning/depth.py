"""Making a deep model shallow for a while, so that a trial of it is quick.

A *stack* is a run of sibling layers that are alike. All but its first few are replaced by modules that do nothing.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from hp import trees
from hp.compat import private

DEPTHS = 2, 4  # costs are extended from these. Layers may alternate, and some buckets hold two


class Stack(NamedTuple):
    parent: str
    keys: list[str]  # of its layers, in the parent

    @property
    def names(self) -> list[str]:
        return [f"{self.parent}.{key}".removeprefix(".") for key in self.keys]


def _form(layer: nn.Module) -> Any:
    return type(layer), [(name, x.shape, x.dtype, x.requires_grad) for name, x in layer.named_parameters()]


def stacks_in(module: nn.Module, name: str = "") -> Iterator[Stack]:
    """Those that are deep enough to gain by it."""
    for (_, weights), run in itertools.groupby(private.children(module), lambda item: _form(item[1])):
        layers = dict(run)
        is_tied = len({id(x) for layer in layers.values() for x in layer.parameters()}) < len(layers) * len(weights)
        if weights and len(layers) > sum(DEPTHS) and not is_tied:
            yield Stack(name, list(layers))
            continue
        for key, layer in layers.items():
            yield from stacks_in(layer, f"{name}.{key}".removeprefix("."))


class _LastResult:
    """The form of what the last real layer gave: the shape of its first tensor, and what follows that in a tuple."""

    shape: torch.Size
    rest: tuple[Any, ...] | None

    def note(self, module: nn.Module, args: Any, out: Any) -> None:
        first, self.rest = (out[0], out[1:]) if type(out) is tuple else (out, None)
        self.shape = first.shape


class _Skipped(nn.Module):
    def __init__(self, layer: nn.Module, last: _LastResult) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _last=last)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = next(x for x in trees.tensors((args, kwargs)) if x.shape == self._last.shape)
        return x if self._last.rest is None else (x, *self._last.rest)


def skip_layers(module: nn.Module, stacks: list[Stack], depth: int) -> None:
    """The caller puts the module back as it was."""
    for stack in stacks:
        parent, last = module.get_submodule(stack.parent), _LastResult()
        parent.get_submodule(stack.keys[depth - 1]).register_forward_hook(last.note)
        for key in stack.keys[depth:]:
            setattr(parent, key, _Skipped(parent.get_submodule(key), last))


def representative(name: str, stacks: list[Stack]) -> str:
    """For a name in a layer that is skipped, the same in one that never is. Those take turns."""
    for stack in stacks:
        prefix = f"{stack.parent}.".removeprefix(".")
        key, dot, rest = name.removeprefix(prefix).partition(".")
        if name.startswith(prefix) and key in stack.keys[DEPTHS[0] :]:
            return prefix + stack.keys[stack.keys.index(key) % DEPTHS[0]] + dot + rest
    return name
