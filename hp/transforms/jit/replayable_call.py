"""A replayable call: a trace that has been optimised and lowered, and stands for every call of its kind."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp.compat import private
from hp.graph import lowering, passes
from hp.graph.graph import Graph
from hp.graph.tracer import collector_paused
from hp.layout import Mesh
from hp.runtime import aliasing
from hp.runtime.agreement import replicas
from hp.runtime.tensor import ShardedTensor
from hp.runtime.value import Value
from hp.transforms.jit.arguments import Description, shards_of, signature
from hp.transforms.jit.autograd_node import Call, Differentiable
from hp.transforms.jit.backward import Backwards
from hp.transforms.jit.eagerly import Obstacle
from hp.transforms.jit.plain_sources import plain_sources
from hp.transforms.jit.policy import JitPolicy
from hp.transforms.jit.python_state.slots import Guard
from hp.transforms.jit.replay import Replay
from hp.transforms.jit.step.replayable_step import ReplayableStep, finished_step
from hp.transforms.jit.trace import ASKS_IDENTITY, Trace, first_line, trace


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReplayableCall:
    """Its inputs are the distinct tensors among the arguments, and then those that the function captured."""

    line: str
    captured: list[torch.Tensor]
    guard: Guard
    forward: Replay
    gradients: Differentiable | None
    rebuild: Callable[[Sequence[Any]], Any]
    bumped: list[int]  # the inputs whose version it raises
    written: list[int]  # and those that it writes to
    write: Obstacle | None  # to Python's state: it then stands for this one call only
    uses_offsets: bool  # whether it depends on where its inputs start in their storage
    modules: list[torch.nn.Module]  # those that it calls, and that other processes share
    compared: set[int]  # the ids of tensors with which it may compare an argument by `is`

    @property
    def graph(self) -> Graph:
        """The forward's, after the passes."""
        return self.forward.graph

    @property
    def replays(self) -> list[Replay]:
        return [self.forward, self.gradients.backwards.first.replay] if self.gradients else [self.forward]

    @property
    def mesh(self) -> Mesh | None:
        """If other processes take part."""
        return next((replay.widest.source.mesh for replay in self.replays if replay.widest), None)

    def inputs(self, given: list[torch.Tensor]) -> list[torch.Tensor]:
        return given + self.captured

    def facts(self, given: list[torch.Tensor]) -> list[Any]:
        """It stands for a call on these arguments if they are as they were for the trace."""
        return signature(self.inputs(given), self.uses_offsets)

    def obstacle_to(self, inputs: list[torch.Tensor]) -> Obstacle | None:
        """What keeps it from standing for a call on these tensors, which no signature tells."""
        if self.written and _mirrors(inputs):
            return Obstacle(self.line, "writes to its inputs, of which one is a copy that is kept in step with another")
        if self.compared and not self.compared.isdisjoint(map(id, inputs[: len(inputs) - len(self.captured)])):
            return Obstacle(self.line, ASKS_IDENTITY)
        return None

    def __call__(self, inputs: list[torch.Tensor], eager: Callable[[], Any]) -> Any:
        for module in self.modules:
            replicas.note_module(module)
        for value in _mirrors(inputs):
            with private.below_autograd():
                aliasing.refresh(value)
        if not self.gradients:
            return self.rebuild(self.run(inputs)[0])
        made = Call.apply(self, eager, *inputs)
        return self.rebuild([x if i is None else inputs[i] for x, i in zip(made, self.forward.outputs.passed)])

    def run(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        """The results, and what is saved for backward."""
        flat, outputs = self.forward(shards_of(inputs)), self.forward.outputs
        for i in self.bumped:
            torch.autograd.graph.increment_version(inputs[i])
        for i in self.written:
            if isinstance(x := inputs[i], ShardedTensor):
                aliasing.wrote(x._value)
        return outputs.build(inputs, flat), flat[len(outputs.vars) :]

    def __repr__(self) -> str:
        listings = [replay.listing(title) for title, replay in zip(("forward", "backward"), self.replays)]
        return "\n\n".join([str(self.write), *listings] if self.write else listings)


Replayable = ReplayableCall | ReplayableStep


def _mirrors(inputs: Sequence[torch.Tensor]) -> list[Value]:
    return [x._value for x in inputs if isinstance(x, ShardedTensor) and x._value.memory.link]


@collector_paused()
def prepare(
    fn: Any, call: Any, given: Description, compile: bool, on_rerun: Any
) -> tuple[Replayable, Callable[[], None]]:
    """The replayable call, and a function that puts Python's state back. A trace that fails does that itself."""
    policy = JitPolicy(first_line(fn))
    policy.compiles = compile
    stand_ins = policy.tracer.stand_ins
    try:
        traced = trace(policy, fn, call, given)
        return finished_step(traced, compile) if policy.is_step else _finished(traced, compile, on_rerun), policy.undo
    except BaseException:
        policy.undo()
        raise
    finally:
        policy.grads.put_back()
        private.set_versions([x for x, _ in stand_ins.captured.values()], list(stand_ins.versions.values()))
        stand_ins.forget_arguments()


def _finished(traced: Trace, compile: bool, on_rerun: Callable[[Obstacle], None]) -> ReplayableCall:
    tracer, watch = traced.policy.tracer, traced.policy.watch
    results = list(traced.symbols)
    nodes, fallbacks, draws = list(tracer.nodes), list(tracer.log.fallbacks), tracer.has_drawn
    backwards = Backwards(traced, compile) if any(traced.live) else None
    saved, groups = backwards.saved if backwards else [], traced.input_vars()
    if backwards:  # the forward must also make what the backward uses
        made = {symbol for node in nodes for symbol in (*node.results, *node.kept)}
        used = Graph.of(backwards.first.replay.graph.nodes, backwards.first.replay.graph.outputs).inputs
        results = list(dict.fromkeys([*results, *filter(made.__contains__, used)]))
    graph = passes.optimise(Graph.of(nodes, results, list(map(tracer.symbol, traced.stand_ins()))))
    program = lowering.lower(graph, traced.outputs.vars + saved)
    program.inputs = [var for group in groups for var in group]
    plain, storages = plain_sources(tracer, range(len(nodes)), program.inputs), program.written
    forward = Replay(graph, program, traced.outputs, fallbacks, plain, compile)
    forward.may_join &= not (backwards and backwards.first.replay.uses_offsets)
    # A write may skip this rank's shard, yet every rank must count it.
    counted = [isinstance(item, Value) and item.memory.writes for item in traced.stand_ins()]
    written = [i for i, group in enumerate(groups) if counted[i] or any(var.storage in storages for var in group)]
    return ReplayableCall(
        line=traced.policy.line,
        captured=traced.captured(),
        guard=watch.guard(tracer.captured, traced.policy.deferred.slots.values()),
        forward=forward,
        gradients=Differentiable.of(backwards, bool(written or draws or traced.write), on_rerun) if backwards else None,
        rebuild=traced.rebuild,
        bumped=traced.bumped,
        written=written,
        write=traced.write,
        uses_offsets=forward.uses_offsets,
        modules=list(tracer.modules),
        compared=set(watch.tensors if watch.compares_identity else ()),
    )
