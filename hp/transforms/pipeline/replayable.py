"""A step that has been traced as jit traces, and stands for every call with such microbatches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError
from hp.graph.program import Var
from hp.graph.tracer import collector_paused
from hp.layout import Mesh
from hp.runtime import aliasing, loans
from hp.runtime.agreement import agree, replicas
from hp.runtime.context import state
from hp.runtime.tensor import ShardedTensor, wrap
from hp.transforms.jit.arguments import Description, shards_of, signature
from hp.transforms.jit.eagerly import Obstacle, Unreplayable
from hp.transforms.jit.jitted import Jitted
from hp.transforms.jit.plain_sources import PlainSources, plain_sources
from hp.transforms.jit.policy import JitPolicy
from hp.transforms.jit.python_state.slots import Guard
from hp.transforms.jit.replay import reads_offsets
from hp.transforms.jit.step.replayable_step import hooks_slot
from hp.transforms.jit.trace import ASKS_IDENTITY, Trace, first_line, trace
from hp.transforms.pipeline import ending, microbatch
from hp.transforms.pipeline.microbatch import NO_STAGES, Microbatch, Shared, Unpipelinable
from hp.transforms.pipeline.running import Running
from hp.transforms.pipeline.step import Split, Step


class _Policy(JitPolicy):
    name = "hp.pipeline"

    def needs_data(self, what: str) -> ShardingError:
        self.cannot_replay(what)


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """One kind of microbatch. Its inputs are its distinct tensors, and then those that it captured."""

    split: Split
    captured: list[torch.Tensor]
    input_vars: list[list[Var]]
    written: list[torch.Tensor]
    guard: Guard
    write: Obstacle | None  # to Python's state: it then stands for that one microbatch only
    undo: Callable[[], None]
    plain: PlainSources | None
    fallbacks: list[str]
    modules: list[torch.nn.Module]
    compared: set[int]  # the ids of tensors with which it may compare an argument by `is`
    uses_offsets: bool

    def facts(self, given: list[torch.Tensor]) -> list[Any]:
        return signature(given + self.captured, self.uses_offsets)


@collector_paused()
def traced_microbatch(fn: Callable[..., Any], micro: Any, given: Description) -> Traced:
    """Raises `Unreplayable`, and has then put Python's state back."""
    policy = _Policy(first_line(fn))
    stand_ins = policy.tracer.stand_ins
    try:
        with microbatch.tracing_one():
            traced, out = _forward(policy, fn, micro, given)
            microbatch.check_result(out)
            graph = _with_backward(traced, out)
        return _finished(traced, graph)
    except BaseException as error:
        policy.undo()
        if isinstance(error, Unpipelinable):
            raise Unreplayable(Obstacle(error.line, error.cause)) from None
        raise
    finally:
        policy.grads.put_back()
        private.set_versions([x for x, _ in stand_ins.captured.values()], list(stand_ins.versions.values()))
        stand_ins.forget_arguments()


def _unless_it_fails(run: Callable[[], Any]) -> Any:
    """If the error is the function's own, the loop raises it too."""
    try:
        return run()
    except Exception as error:
        raise Unreplayable(Obstacle.of(error)) from None


def _forward(policy: _Policy, fn: Callable[..., Any], micro: Any, given: Description) -> tuple[Trace, Any]:
    traced = _unless_it_fails(functools.partial(trace, policy, fn, ((micro,), {}), given))
    if not any(symbol.home for node in policy.tracer.nodes for symbol in node.reads):
        policy.give_up(NO_STAGES)
    if policy.is_step:
        policy.give_up("uses .grad, .backward() or an optimizer")
    if torch.is_grad_enabled() and any(x.requires_grad for x in given.tensors):
        policy.give_up("is given a microbatch that requires grad")
    return traced, traced.rebuild(traced.made)


def _with_backward(traced: Trace, out: torch.Tensor) -> Microbatch:
    policy, tracer = traced.policy, traced.policy.tracer

    def backward(leaves: list[torch.Tensor]) -> None:
        if any(map(private.has_hooks_after_accumulation, leaves)):
            policy.give_up("has a parameter with a hook that expects each microbatch's gradient in .grad")
        policy.grads.taken = set(map(id, leaves))
        with torch.autograd.set_multithreading_enabled(False):  # the observer sees this thread only
            _unless_it_fails(functools.partial(policy.observed, out.backward))

    def shared(symbol: Any) -> Shared | None:
        for key, (x, stand_in) in tracer.captured.items() if not names else ():
            names[tracer.symbol(stand_in)] = Shared(
                id(loans.real_value(x).memory if isinstance(x, ShardedTensor) else x), key
            )
        return names.get(symbol)

    names: dict[Any, Shared] = {}
    with private.no_cast_cache(), tracer.active():
        return microbatch.finished(tracer, 0, out, backward, shared)


def _finished(traced: Trace, micro: Microbatch) -> Traced:
    policy, captured, input_vars = traced.policy, traced.captured(), traced.input_vars()
    tracer, watch = policy.tracer, policy.watch
    written = {buffer for node in micro.graph.nodes for buffer in node.writes}
    changed = {name.tensor for symbol, name in micro.shared.items() if not written.isdisjoint(symbol.buffers)}
    return Traced(
        split=Split(micro, policy.line),
        captured=captured,
        input_vars=input_vars,
        written=[x for x in captured if id(x) in changed],
        guard=watch.guard(tracer.captured, [*policy.deferred.slots.values(), hooks_slot(captured)]),
        write=policy.write(),
        undo=policy.undo,
        plain=plain_sources(tracer, range(len(tracer.nodes)), [var for group in input_vars for var in group]),
        fallbacks=tracer.log.fallbacks,
        modules=list(tracer.modules),
        compared=set(watch.tensors if watch.compares_identity else ()),
        uses_offsets=reads_offsets(node.op for node in micro.graph.nodes),
    )


class ReplayablePipeline:
    """What jit needs of a replayable call. `places` has each microbatch's tensors, as positions among all of theirs."""

    def __init__(self, step: Step, traces: Sequence[Traced], places: list[list[int]], summing: Jitted) -> None:
        self.step, self.traces, self.places, self.summing = step, traces, places, summing
        self.kinds = list(dict.fromkeys(traces))
        self.captured = list({id(x): x for kind in self.kinds for x in kind.captured}.values())
        self.guard = Guard([slot for kind in self.kinds for slot in kind.guard.slots])
        self.write = next((kind.write for kind in self.kinds if kind.write), None)
        self.line, self.uses_offsets = step.splits[0].line, any(kind.uses_offsets for kind in self.kinds)
        self.mesh: Mesh | None = step.mesh if step.mesh.backend == "distributed" else None

    def inputs(self, given: list[torch.Tensor]) -> list[torch.Tensor]:
        return given + self.captured

    def facts(self, given: list[torch.Tensor]) -> list[Any]:
        each = (signature([given[i] for i in places], self.uses_offsets) for places in self.places)
        return [*each, signature(self.captured, self.uses_offsets)]

    def obstacle_to(self, inputs: list[torch.Tensor]) -> Obstacle | None:
        given = inputs[: len(inputs) - len(self.captured)]
        if any(not kind.compared.isdisjoint(map(id, given)) for kind in self.kinds):
            return Obstacle(self.line, ASKS_IDENTITY)
        written = {_memory(x) for kind in self.kinds for x in kind.written}
        if written and (not written.isdisjoint(map(_memory, given)) or any(memory.link for memory in written)):
            return Obstacle(self.line, "writes to a tensor that shares its memory with another")
        return None

    def __call__(self, inputs: list[torch.Tensor], eager: Any) -> torch.Tensor:
        step = self.step
        for x in inputs:
            if isinstance(x, ShardedTensor) and x._value.memory.link:
                with private.below_autograd():
                    aliasing.refresh(x._value)
        given = [[inputs[i] for i in places] for places in self.places]
        self._announce(given)
        running = Running(
            step,
            {k.split: _table(k.input_vars[len(k.input_vars) - len(k.captured) :], k.captured) for k in self.kinds},
            [_table(kind.input_vars, own) for kind, own in zip(self.traces, given)],
        )
        results = running.run()
        for x in {id(x): x for kind in self.kinds for x in kind.written}.values():
            torch.autograd.graph.increment_version(x)
            aliasing.wrote(x._value)  # type: ignore[attr-defined]
        totals = {total: wrap(value) for total, value in running.totals.items()}
        del running  # with the gathered weights
        ending.store_gradients(totals, step.leaves, self.summing)
        return ending.stacked(list(map(wrap, results)))

    def _announce(self, given: list[list[torch.Tensor]]) -> None:
        """To `record`, and to the checks that ranks agree."""
        for log in state.logs:
            log.collectives += self.step.collectives
            log.fallbacks += [name for kind in self.traces for name in kind.fallbacks]
        for module in dict.fromkeys(module for kind in self.kinds for module in kind.modules):
            replicas.note_module(module)
        captured = {kind: shards_of(kind.captured) for kind in self.kinds if kind.plain}
        for kind, own in zip(self.traces, given):
            if kind.plain:
                kind.plain.note(shards_of(own) + captured[kind])
        if check := agree.before_collective(self.step.mesh, ()):
            check()


def _memory(x: Any) -> Any:
    return x._value.memory if isinstance(x, ShardedTensor) else None


def _table(groups: Sequence[list[Var]], tensors: Sequence[torch.Tensor]) -> dict[Var, torch.Tensor]:
    return dict(zip((var for group in groups for var in group), shards_of(tensors)))
