"""The backward programs of a traced call: one for each set of results that get a gradient."""

import functools
import itertools
import threading
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.graph import lowering, passes
from hp.graph.program import Var
from hp.graph.tracer import collector_paused
from hp.runtime.context import state
from hp.runtime.reshard import move
from hp.runtime.tensor import layout_or_none
from hp.transforms.jit import arguments
from hp.transforms.jit.eagerly import Unreplayable
from hp.transforms.jit.outputs import Outputs
from hp.transforms.jit.plain_sources import inputs_of, plain_sources
from hp.transforms.jit.policy import REQUEST
from hp.transforms.jit.python_state.slots import Guard
from hp.transforms.jit.replay import Replay
from hp.transforms.jit.trace import Trace

Mask = tuple[bool, ...]  # for each result, whether it gets a gradient


class Backward(NamedTuple):
    mask: Mask
    replay: Replay  # it takes what the forward saved, and then the results' gradients
    where: list[int | None]  # for each input, which of its results is that input's gradient


class Backwards:
    """The first is from all the results, outside autocast. It settles what the forward saves."""

    def __init__(self, traced: Trace, compile: bool) -> None:
        self.traced, self.compile, self.lock = traced, compile, threading.RLock()
        policy, captured = traced.policy, traced.captured()
        self.sources = [x for x in (*traced.arguments, *captured) if x.requires_grad]
        self.versions = arguments.versions(captured)
        self.saved: list[Var] = []
        self.syncs = state.sync
        calls = policy.observer.foreign_calls
        try:
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                self.first: Any = self._trace(mask := tuple(traced.live), self.syncs, is_first=True)
                self.known: dict[Any, Backward | None] = {(mask, self.syncs, arguments.autocasts()): self.first}
        except RuntimeError as error:
            if not private.is_from_reentrant_checkpoint(error):
                raise
            policy.give_up("uses a checkpoint with use_reentrant=True, whose backward calls .backward()")
        self.versions += list(policy.tracer.stand_ins.versions.values())[len(captured) :]
        self.runs_python = policy.observer.foreign_calls > calls  # such as a hook, or the user's autograd.Function
        if (write := policy.write()) and (self.runs_python or not traced.write):  # it may be this one's, and not due
            policy.cannot_replay(write.cause, write.line)

    def get(self, mask: Mask, syncs: bool, guard: Guard) -> Backward:
        """syncs: whether it reduces the gradients."""
        with self.lock:
            change = self.runs_python and guard.change()
            known = {} if change else self.known
            try:
                # Another than the first may need what was not saved.
                for tried in ((mask, syncs), (tuple(self.traced.live), syncs), (tuple(self.traced.live), self.syncs)):
                    if (key := (*tried, arguments.autocasts())) not in known:
                        known[key] = self._trace(*tried)
                    if found := known[key]:
                        return found
                cause = "it needs a tensor that the forward didn't keep"
            except Unreplayable as error:
                cause = f"{error.obstacle.line} {error.obstacle.cause}"
        raise ShardingError(
            f"hp.jit can't replay this backward ({user_line()}): {change or 'autocast'} has changed since the forward, "
            f"and now {cause}. Call backward outside autocast and before that change, or call the function without jit."
        )

    @collector_paused()
    def _trace(self, mask: Mask, syncs: bool, is_first: bool = False) -> Backward | None:
        traced, tracer = self.traced, self.traced.policy.tracer
        start, fallbacks = len(tracer.nodes), len(tracer.log.fallbacks)
        outs = [x for x, wanted in zip(traced.made, mask) if wanted]
        with (
            private.as_they_were(traced.captured()[: len(self.versions)], self.versions),
            torch.autograd.set_multithreading_enabled(False),  # the observer sees this thread only
            torch.enable_grad(),
            private.no_cast_cache(),
            tracer.active(),
            state.set(inside=True, sync=syncs),
        ):
            given = [tracer.stand_ins.blank(layout.reduced if (layout := layout_or_none(x)) else x) for x in outs]
            grads = self._gradients(outs, given)
            outputs = Outputs(tracer, list(grads.values()), [])
            graph = passes.optimise(tracer.graph(list(grads.values()), start, [*traced.stand_ins(), *given]))
            cotangents = [var for x in given for var in tracer.symbol(x).shards]
        program = lowering.lower(graph, outputs.vars)
        needs = list(itertools.filterfalse(set(cotangents).__contains__, inputs_of(program, graph)))
        if is_first:
            self.saved = needs
        if not set(needs) <= set(self.saved):
            return None
        program.inputs, order = self.saved + cotangents, {key: k for k, key in enumerate(grads)}
        plain = plain_sources(tracer, range(start, len(tracer.nodes)), program.inputs)
        replay = Replay(graph, program, outputs, tracer.log.fallbacks[fallbacks:], plain, self.compile)
        return Backward(mask, replay, [order.get(id(x)) for x in (*traced.arguments, *traced.captured())])

    def _gradients(self, outs: list[torch.Tensor], given: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """By the id of its input. Autograd keeps each as `.grad` and adds to it in place, so they share no memory."""
        policy, options = self.traced.policy, {"retain_graph": True, "allow_unused": True}
        found = policy.observed(functools.partial(torch.autograd.grad, outs, self.sources, given, **options))  # type: ignore[arg-type]
        grads = {id(x): _like(grad, x) for x, grad in zip(self.sources, found) if grad is not None}
        taken = {buffer for x in given for buffer in policy.tracer.symbol(x).buffers}
        for key, grad in grads.items():
            buffers = policy.tracer.symbol(grad).buffers
            grads[key] = grad if taken.isdisjoint(buffers) else grad.clone()
            taken.update(buffers)
        return grads


def _like(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    layout = layout_or_none(x)
    return grad if layout and not state.sync else move(grad, layout and layout.reduced, REQUEST)
