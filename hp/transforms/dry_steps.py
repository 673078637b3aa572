"""Optimizers under `explain`: a step runs its eager code. They, their schedulers and scalers end as they were."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.amp import GradScaler
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hp import trees
from hp.compat import patches
from hp.graph.graph import Node
from hp.graph.program import Var
from hp.runtime.adapters.optimizers import split_state
from hp.runtime.context import state
from hp.transforms.guessing import Guessing
from hp.transforms.updaters import watching_updaters


class DrySteps:
    def __init__(self, policy: Guessing, aside: Callable[[], contextlib.AbstractContextManager[None]] | None) -> None:
        """aside: for a steady step. Each optimizer then first takes a step in that block, which makes its state."""
        self.tracer, self.on_device, self.aside = policy.tracer, policy.meta.on_device, aside
        self.stepping = False  # the optimizer's own code is running
        self.before: dict[int, list[tuple[dict[str, Any], dict[str, Any]]]] = {}  # by owner: tables, each with a copy
        self.new: dict[int, dict[str, Any]] = {}  # the attributes of owners that the function is making
        self.started: set[Optimizer] = set()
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
                watching_updaters(),
            ):
                yield
        finally:
            for table, was in (pair for pairs in self.before.values() for pair in pairs):
                table.clear()
                table.update(was)

    def remember(self, owner: Any) -> None:
        """The function is about to use it."""
        attributes = object.__getattribute__(owner, "__dict__")
        if id(attributes) in self.before or id(attributes) in self.new:
            return
        if not attributes:
            self.new[id(attributes)] = attributes
            return
        tables = [attributes, *attributes.get("param_groups", ())]
        self.before[id(attributes)] = [(table, dict(table)) for table in tables]
        if isinstance(owner, GradScaler):  # it changes its dicts in place
            attributes.update({name: copy.copy(item) for name, item in attributes.items() if isinstance(item, dict)})

    def _is_compiling(self) -> bool:
        """A model must hear that it is traced. An optimizer that heard so would run other code."""
        return state.tracer is not None and not (state.tracer is self.tracer and self.stepping)

    def _start(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if state.tracer is not self.tracer:  # another thread's step
            return None
        if optimizer not in self.started:
            self.started.add(optimizer)
            self._move_to_device(optimizer)
            if self.aside:
                with self.aside():
                    type(optimizer).step(*args, **kwargs)
                for x in trees.tensors(list(optimizer.state.values())):
                    self.made.update(dict.fromkeys(self.tracer.symbol(x).shards))
        split_state(optimizer)
        self.stepping, self._first_node = True, len(self.tracer.nodes)
        return (optimizer, *map(self._outside, args[1:])), {name: self._outside(item) for name, item in kwargs.items()}

    def _move_to_device(self, optimizer: Optimizer) -> None:
        self.new.pop(id(vars(optimizer)), None)
        known = {} if self.aside else optimizer.state
        copies = {self.on_device(p): trees.map_tensors(self.on_device, entries) for p, entries in known.items()}
        optimizer.state = collections.defaultdict(dict, copies)
        for group in optimizer.param_groups:
            group["params"] = list(map(self.on_device, group["params"]))

    def _end(self, optimizer: Optimizer, *_: Any) -> None:
        if state.tracer is self.tracer:
            self.stepping = False
            if optimizer.defaults.get("foreach", False) is None and not optimizer.defaults.get("fused"):
                self.looping.update(self.tracer.nodes[self._first_node :])

    def _outside(self, closure: Any) -> Any:
        """A step's closure runs the model."""

        def call() -> Any:
            self.stepping = False
            try:
                return closure()
            finally:
                self.stepping = True

        return call if callable(closure) else closure
