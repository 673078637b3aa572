"""Optimizers, schedulers and gradient scalers in a trace. They keep numbers that change at every step.

So the watch doesn't look inside them, and their methods that update something are deferred to each replay. That is
right for any optimizer, whatever its state, and for a step that an overflow skips. What else the function reads of one
is noted here, attribute by attribute, so that a new learning rate means a new trace only if the function reads it.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hp import trees
from hp.compat import private
from hp.runtime.context import state
from hp.transforms.jit.python_state import slots
from hp.transforms.jit.python_state.observer import drops_result
from hp.transforms.jit.python_state.watch import Watch
from hp.transforms.jit.step.grads import Grads

METHODS = {Optimizer: ("step",), LRScheduler: ("step",), GradScaler: ("unscale_", "step", "update")}
_PLAIN_DATA = (bool, int, float, str, type(None))


class Deferred:
    """`cut(call, parameters)` ends a stretch with a call, which may write to those parameters and their gradients."""

    def __init__(self, watch: Watch, grads: Grads, cut: Callable[..., None]) -> None:
        self.watch, self.grads, self.cut = watch, grads, cut
        self.give_up: Callable[[str], NoReturn] = watch.give_up
        self.slots: dict[Any, slots.Slot] = {}  # what the function has read before any deferred call
        self.calls: list[Call] = []
        self.lists: list[tuple[list[Any], list[Any]]] = []  # each copy that the function was given, and its contents

    def handed_out(self, items: Iterable[Any]) -> list[Any]:
        self.lists.append((copy := list(items), list(copy)))
        return copy

    def check_unseen(self) -> None:
        """At the end of the trace. The function must not hold what a deferred call changes, nor change a copy."""
        if any(list(map(id, copy)) != list(map(id, items)) for copy, items in self.lists):
            self.give_up("changes an optimizer's groups or parameters")
        for call in self.calls:
            changed = []
            for item in call.objects:
                if isinstance(item, Optimizer) and isinstance(entries := _vars(item).get("state"), dict):
                    changed += [entries, *entries.values()]
                elif isinstance(item, LRScheduler) and "optimizer" in _vars(item):
                    changed += _real_groups(_vars(item)["optimizer"])
            if any(map(self.watch.knows, changed)):
                self.give_up(f"holds state or a group of an optimizer, which {call} changes")

    def get(self, owner: Any, name: str) -> Any:
        """What `owner.name` is to the traced function."""
        if not self.watch.knows(owner) or (name.startswith("__") and name != "__dict__"):
            return object.__getattribute__(owner, name)
        if any(isinstance(owner, kind) and name in names for kind, names in METHODS.items()):
            return functools.partial(self._defer, owner, name)
        if name == "param_groups":
            return self.handed_out(_Group(self, group) for group in self._groups(owner))
        if name in _vars(owner) or name == "__dict__":
            return self.read((id(owner), name), owner, name, lambda: [object.__getattribute__(owner, name)])[0]
        self._note((id(owner), name), name, lambda: [_vars(owner).get(name), type(owner)])
        self.watch.add(type(owner), name)
        found = object.__getattribute__(owner, name)
        function = getattr(found, "__func__", None)
        if function is Optimizer.zero_grad:
            return functools.partial(self._zero_grad, owner)
        return functools.partial(_scale, owner) if function is GradScaler.scale else found

    def set(self, owner: Any, name: str) -> None:
        if self.watch.knows(owner):
            self.give_up(f"changes {name!r} of a {type(owner).__name__}")

    def read(self, key: Any, owner: Any, name: str, read: Callable[[], list[Any]]) -> list[Any]:
        """Something that a deferred call may change. A scaler changes its tensors only in place."""
        if self.calls and not isinstance(owner, GradScaler):
            self.give_up(f"reads {name!r} after a step, which may have changed it")
        found = self._note(key, name, read)
        self.watch.add(found, name)
        return found

    def _note(self, key: Any, name: str, read: Callable[[], list[Any]]) -> list[Any]:
        if key not in self.slots:
            self.slots[key] = slots.Slot(read)
            self.slots[key].name = name
        return self.slots[key].before

    def _groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        self.parameters(optimizer)
        return _real_groups(optimizer)

    def parameters(self, optimizer: Optimizer) -> list[torch.Tensor]:
        def read() -> list[Any]:
            return [item for group in _real_groups(optimizer) for item in (*group["params"], None)]

        return [x for x in self._note(id(optimizer), "the optimizer's parameters", read) if x is not None]

    def _zero_grad(self, optimizer: Optimizer, set_to_none: bool = True) -> None:
        for parameter in self.parameters(optimizer):
            owner = self.grads.use(parameter, reads=not set_to_none)
            if set_to_none:
                owner.grad = None
            elif owner.grad is not None:
                owner.grad.zero_()

    def _defer(self, owner: Any, name: str, *args: Any, **kwargs: Any) -> None:
        optimizers = [item for item in (owner, *args, *kwargs.values()) if isinstance(item, Optimizer)]
        others = [item for item in (*args, *kwargs.values()) if not isinstance(item, (Optimizer, *_PLAIN_DATA))]
        if others or not all(map(self.watch.knows, optimizers)):
            self.give_up(f"passes a closure, a tensor or a new object to {type(owner).__name__}.{name}")
        parameters = [self.grads.use(x) for optimizer in optimizers for x in self.parameters(optimizer)]
        call = Call(owner, name, args, kwargs, is_used=not drops_result(sys._getframe(1)))
        self.cut(call, parameters if name == "step" else [])
        self.calls.append(call)


@dataclasses.dataclass(frozen=True)
class Call:
    owner: Any
    name: str
    args: Any
    kwargs: Any
    is_used: bool  # the function may look at what it returns

    def __call__(self) -> Any:
        return getattr(self.owner, self.name)(*self.args, **self.kwargs)

    @property
    def objects(self) -> list[Any]:
        return [item for item in (self.owner, *self.args, *self.kwargs.values()) if isinstance(item, tuple(METHODS))]

    @property
    def keeps_to_itself(self) -> bool:
        """Whether only torch's own code runs, which changes no Python state but that of its objects."""
        is_torchs = all(type(item).__module__.startswith("torch.") for item in self.objects)
        return is_torchs and not any(isinstance(x, LRScheduler) or private.has_step_hooks(x) for x in self.objects)

    def __str__(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}()"


def _scale(scaler: GradScaler, outputs: Any) -> Any:
    """A scaler makes its tensors at its first call. They must be real ones."""
    for x in trees.tensors(outputs)[:1]:
        with state.set(tracer=None):
            private.start_scaling(scaler, x.device)
    return GradScaler.scale(scaler, outputs)


def _vars(owner: Any) -> dict[str, Any]:
    return object.__getattribute__(owner, "__dict__")


def _real_groups(optimizer: Any) -> list[dict[str, Any]]:
    groups = object.__getattribute__(optimizer, "param_groups")  # a wrapper's property gives another optimizer's
    return [group.real if isinstance(group, _Group) else group for group in groups]


class _Group(Mapping[str, Any]):
    """One of an optimizer's `param_groups`, which notes each key that is read."""

    def __init__(self, deferred: Deferred, real: dict[str, Any]) -> None:
        self.deferred, self.real = deferred, real

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return self.deferred.handed_out(self.real[key])
        real = self.real
        self.deferred.read((id(real), key), real, key, lambda: [real.get(key, slots.ABSENT)])
        return real[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.deferred.give_up(f"changes the optimizer's {key!r}")

    def __iter__(self) -> Iterator[str]:
        real = self.real
        return iter(self.deferred.read(id(real), real, "param_groups", lambda: list(real)))

    def __len__(self) -> int:
        return len(list(self.__iter__()))
