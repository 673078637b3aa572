"""Optimizers under `explain`: a step runs its eager code, and leaves the optimizer and its scheduler as they were."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hp import trees
from hp.compat import patches
from hp.graph.graph import Node
from hp.graph.program import Kernel, Var
from hp.runtime.adapters.optimizers import split_state
from hp.runtime.context import state
from hp.transforms.guessing import Guessing


class DrySteps:
    def __init__(self, policy: Guessing, is_steady: bool) -> None:
        self.tracer, self.on_device = policy.tracer, policy.meta.on_device
        self.stepping = False  # the optimizer's own code is running
        self.before: dict[Optimizer, tuple[Any, list[dict[str, Any]]]] = {}  # the state and the groups of each
        self.schedulers: dict[Any, dict[str, Any]] = {}  # the attributes that each had
        self.is_steady = is_steady
        self.made: dict[Var, None] = {}  # in a steady step, the state that an earlier one would have made
        self.looping: set[Node] = set()  # the nodes of steps for which torch would use its `_foreach_` ops on a GPU
        self._first_node = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with (
                register_optimizer_step_pre_hook(self._start),
                register_optimizer_step_post_hook(self._end),
                patches.compiling(self._is_compiling),
                patches.around_attributes([LRScheduler], object.__getattribute__, lambda *args: self._set(*args)),
            ):
                yield
        finally:
            for optimizer, (entries, groups) in self.before.items():
                optimizer.state = entries
                for group, before in zip(optimizer.param_groups, groups):
                    group.update(before)
            for scheduler, attributes in self.schedulers.items():
                vars(scheduler).update(attributes)

    def steady(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        """Without those that make the state."""
        return [kernel for kernel in kernels if not self.made or self.made.keys().isdisjoint(kernel.outs)]

    def _set(self, scheduler: Any, name: str, value: Any) -> None:
        if state.tracer is self.tracer:
            self.schedulers.setdefault(scheduler, dict(vars(scheduler)))
        object.__setattr__(scheduler, name, value)

    def _is_compiling(self) -> bool:
        """A model must hear that it is traced. An optimizer that heard so would run other code."""
        return state.tracer is not None and not (state.tracer is self.tracer and self.stepping)

    def _start(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if state.tracer is not self.tracer:  # another thread's step
            return None
        if optimizer not in self.before:
            self.before[optimizer] = optimizer.state, [dict(group) for group in optimizer.param_groups]
            on_device = self.on_device
            known = {} if self.is_steady else optimizer.state
            copies = {on_device(p): trees.map_tensors(on_device, entries) for p, entries in known.items()}
            optimizer.state = collections.defaultdict(dict, copies)
            for group in optimizer.param_groups:
                group["params"] = list(map(on_device, group["params"]))
        split_state(optimizer)
        self.stepping, self._first_node = True, len(self.tracer.nodes)
        return (optimizer, *map(self._outside, args[1:])), {name: self._outside(item) for name, item in kwargs.items()}

    def _end(self, optimizer: Optimizer, *_: Any) -> None:
        if state.tracer is self.tracer:
            self.stepping = False
            if optimizer.defaults.get("foreach", False) is None and not optimizer.defaults.get("fused"):
                self.looping.update(self.tracer.nodes[self._first_node :])
            for x in trees.tensors(list(optimizer.state.values())) if self.is_steady else ():
                self.made.update(dict.fromkeys(self.tracer.symbol(x).shards))

    def _outside(self, closure: Any) -> Any:
        """A step's closure runs the model."""

        def call() -> Any:
            self.stepping = False
            try:
                return closure()
            finally:
                self.stepping = True

        return call if callable(closure) else closure
