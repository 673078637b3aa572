"""A step, ready to replay: a program for each stretch, and between them the deferred calls."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.graph import lowering, passes
from hp.graph.graph import Graph, Symbol
from hp.graph.program import Var
from hp.layout import Mesh
from hp.runtime import aliasing
from hp.runtime.agreement import agree, replicas
from hp.runtime.tensor import ShardedTensor, become
from hp.transforms.jit.arguments import shards_of, signature
from hp.transforms.jit.eagerly import Obstacle
from hp.transforms.jit.plain_sources import inputs_of, plain_sources
from hp.transforms.jit.python_state.slots import Guard, Slot
from hp.transforms.jit.replay import Replay
from hp.transforms.jit.step.grads import users_hooks
from hp.transforms.jit.step.stretches import Stretch
from hp.transforms.jit.trace import ASKS_IDENTITY, Trace


class _Spent(torch.autograd.Function):
    """A result such as the loss still requires grad, as it does eagerly, but has no graph left."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        raise ShardingError(
            f"this backward pass ({user_line()}) reaches a result of a jitted step, which has run its own backward and "
            "freed that graph. Detach the result, or move this backward into the step."
        )


with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


@dataclasses.dataclass(frozen=True)
class _Part:
    """A stretch, lowered. Numbers are *places* in a call's table: its inputs, and then what each stretch makes."""

    replay: Replay
    handed_on: list[Var]  # its last outputs, which later programs read
    done_with: list[Var]  # its inputs that none does
    known: list[int]
    written: list[int]
    bumped: list[int]
    cleared: list[int]  # those whose gradient from before the call it discards unread
    changes: list[tuple[int, int | None, bool]]  # an owner, its new gradient, and whether the old one becomes that
    call: Any
    reads_grads_later: bool

    def run(self, table: list[Any], shards: dict[Var, torch.Tensor]) -> None:
        for i in self.cleared:  # now, to free their memory
            table[i].grad = None
        operands, outputs = [shards[var] for var in self.replay.program.inputs], self.replay.outputs
        for var in self.done_with:
            del shards[var]
        flat = self.replay(operands)
        shards.update(zip(self.handed_on, flat[len(outputs.vars) :]))
        torch.autograd.graph.increment_version([table[i] for i in self.bumped])
        for i in self.written:
            aliasing.wrote(table[i]._value)
        table += outputs.build([table[i] for i in self.known], flat)
        if self.replay.plain:
            agree.on_gradient(self.replay.plain.mesh)
        with private.no_torch_function():
            for owner, grad, in_place in self.changes:
                if in_place:
                    become(table[owner].grad, table[grad or 0])
                else:
                    table[owner].grad = None if grad is None else table[grad]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReplayableStep:
    """Its inputs are the distinct tensors among the arguments, those that it captured, and then some of their `.grad`.

    Fields without a remark are as for a `ReplayableCall`.
    """

    line: str
    captured: list[torch.Tensor]
    readers: list[int]  # the inputs whose `.grad` it reads
    input_vars: list[Var]
    held: dict[int, torch.Tensor]  # by id: the tensors that it reaches by itself, should one be passed to it too
    guard: Guard
    rest_guard: Guard  # of the Python state that no deferred call may change
    parts: list[_Part]
    rebuild: Callable[[Sequence[Any]], Any]
    spent: list[bool]  # for each result, whether it requires grad
    write: Obstacle | None
    uses_offsets: bool
    modules: list[torch.nn.Module]
    compared: set[int]

    @property
    def graph(self) -> Graph:
        """Those of all stretches, after the passes."""
        graphs = [part.replay.graph for part in self.parts]
        return Graph.of([node for graph in graphs for node in graph.nodes], graphs[-1].outputs, graphs[0].inputs)

    @property
    def mesh(self) -> Mesh | None:
        return next((part.replay.widest.source.mesh for part in self.parts if part.replay.widest), None)

    def _grads(self, tensors: list[torch.Tensor]) -> list[torch.Tensor | None]:
        with private.no_torch_function():
            return [tensors[i].grad for i in self.readers]

    def inputs(self, given: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = given + self.captured
        return tensors + [grad for grad in self._grads(tensors) if grad is not None]

    def facts(self, given: list[torch.Tensor]) -> list[Any]:
        grads = [None if grad is None else grad.is_sparse for grad in self._grads(given + self.captured)]
        if any(grads):
            return grads
        arguments = [(id(x) if id(x) in self.held else None, bool(users_hooks(x))) for x in given]
        return [grads, arguments, signature(self.inputs(given), self.uses_offsets)]

    def obstacle_to(self, inputs: list[torch.Tensor]) -> Obstacle | None:
        memories = [x._value.memory for x in inputs if isinstance(x, ShardedTensor)]
        mirrored = [base for memory in memories if memory.link for base in memory.chain()[1:]]
        if mirrored and not set(memories).isdisjoint(mirrored):
            return Obstacle(self.line, "has inputs of which one is a copy that is kept in step with another")
        if self.compared and any(id(x) in self.compared and id(x) not in self.held for x in inputs):
            return Obstacle(self.line, ASKS_IDENTITY)
        return None

    def __call__(self, inputs: list[torch.Tensor], eager: Any) -> Any:
        for module in self.modules:
            replicas.note_module(module)
        for x in inputs:
            if isinstance(x, ShardedTensor) and x._value.memory.link:
                with private.below_autograd():
                    aliasing.refresh(x._value)
        table, shards = list(inputs), dict(zip(self.input_vars, shards_of(inputs), strict=True))
        for k, part in enumerate(self.parts):
            first = len(table)
            part.run(table, shards)
            if part.call:
                kernels_follow = any(later.replay.program.kernels for later in self.parts[k + 1 :])
                self._deferred(part.call, table, kernels_follow or part.reads_grads_later)
        with torch.enable_grad():
            made = [_Spent.apply(_ANCHOR, x) if spent else x for x, spent in zip(table[first:], self.spent)]
        return self.rebuild(made)

    def _deferred(self, call: Any, table: list[Any], tensors_follow: bool) -> None:
        """The rest was traced as if the call only wrote to tensors in place, and returned nothing."""
        before = self._memory(table) if tensors_follow and not call.keeps_to_itself else None
        returned = call()
        if returned is not None and call.is_used:
            problem = "has returned something"
        elif not call.keeps_to_itself and (change := self.rest_guard.change()):
            problem = f"has changed {change}"
        elif before and list(map(id, before)) != list(map(id, self._memory(table))):
            problem = "has replaced a tensor's .data or .grad"
        else:
            return
        raise ShardingError(
            f"{call} {problem}, on which the rest of the jitted step at {self.line} may depend. The call itself is "
            "complete, and nothing after it has run. Make it outside the jitted function."
        )

    def _memory(self, table: list[Any]) -> list[Any]:
        with private.no_torch_function():
            shards = [x._value.shards[0] if isinstance(x, ShardedTensor) else x for x in table]
            return [*(shard.untyped_storage() for shard in shards), *(x.grad for x in table if x.is_leaf)]

    def __repr__(self) -> str:
        listings = [str(self.write)] if self.write else []
        for part in self.parts:
            if part.replay.program.kernels:
                listings.append(part.replay.listing("step"))
            if part.call:
                listings.append(f"# Here {part.call} runs, as it does without jit.")
        return "\n\n".join(listings)


def finished_step(traced: Trace, compile: bool) -> ReplayableStep:
    policy, captured = traced.policy, traced.captured()
    owners, tracer = list(policy.grads.owners.values()), policy.tracer
    incoming = [owner for owner in owners if owner.stand_in is not None]
    inputs = [*policy.stretches.arguments, *captured, *(owner.stand_in for owner in incoming)]
    places = {id(x): i for i, x in enumerate(inputs)}
    input_vars = [var for group in traced.input_vars() for var in group]
    input_vars += [var for owner in incoming for var in tracer.symbol(owner.first_value).shards]
    parts = _parts(traced, places, compile)
    uses_offsets = any(part.replay.uses_offsets for part in parts)
    for part in parts:
        part.replay.may_join &= not uses_offsets
    rest_guard = policy.watch.guard(tracer.captured)
    return ReplayableStep(
        line=policy.line,
        captured=captured,
        readers=[places[id(owner.traced)] for owner in owners if owner.is_read],
        input_vars=input_vars,
        held={id(x): x for x in captured} | policy.grads.named,
        guard=Guard([*rest_guard.slots, *policy.deferred.slots.values(), hooks_slot(captured)]),
        rest_guard=rest_guard,
        parts=parts,
        rebuild=traced.rebuild,
        spent=traced.live,
        write=traced.write,
        uses_offsets=uses_offsets,
        modules=list(tracer.modules),
        compared=set(policy.watch.tensors if policy.watch.compares_identity else ()),
    )


def hooks_slot(captured: list[torch.Tensor]) -> Slot:
    """A replay that runs backward has the hooks that the parameters had in the trace."""
    leaves = [x for x in captured if x.requires_grad]

    def read() -> list[Any]:
        with private.no_torch_function():
            return [item for x in leaves for item in (*users_hooks(x), None)]

    slot = Slot(read)
    slot.name = "a parameter's hooks"
    return slot


def _parts(traced: Trace, places: dict[int, int], compile: bool) -> list[_Part]:
    stretches, owners = traced.policy.stretches.closed, traced.policy.grads.owners
    unread, count, parts = {key for key, owner in owners.items() if not owner.is_read}, len(places), []
    for stretch, (replay, handed_on, done_with) in zip(stretches, _replays(traced, compile)):
        of = lambda tensors: [places[id(x)] for x in tensors]
        known, written, bumped = of(stretch.known), of(stretch.written), of(stretch.bumped)
        for place, x in enumerate(stretch.made, count):
            places.setdefault(id(x), place)
        count += len(stretch.made)
        changes = [(places[id(x)], places.get(id(grad)), bool(kept)) for x, grad, kept in stretch.changes]
        cleared = [change.owner for change in stretch.changes if id(change.owner) in unread]
        unread -= set(map(id, cleared))
        reads_later = stretch.reads < stretches[-1].reads
        parts.append(
            _Part(replay, handed_on, done_with, known, written, bumped, of(cleared), changes, stretch.call, reads_later)
        )
    return parts


def _replays(traced: Trace, compile: bool) -> list[tuple[Replay, list[Var], list[Var]]]:
    """Each with what it hands on, and what it is the last to read. The last stretch goes first, to tell its needs."""
    tracer, stretches = traced.policy.tracer, traced.policy.stretches.closed
    found, symbols, needed = [], dict[Symbol, None](), dict[Var, None]()
    previous: list[Stretch | None] = [None, *stretches]
    for before, stretch in reversed(list(zip(previous, stretches))):
        positions = range(before.end if before else 0, stretch.end)
        nodes = tracer.nodes[positions.start : positions.stop]
        made = {symbol for node in nodes for symbol in (*node.results, *node.kept)}
        graph = passes.optimise(Graph.of(nodes, [*stretch.symbols, *filter(made.__contains__, symbols)]))
        own = set(itertools.chain.from_iterable(kernel.outs for node in nodes for kernel in node.kernels))
        handed_on = [var for var in needed if var in own]
        program = lowering.lower(graph, stretch.outputs.vars + handed_on)
        program.inputs = inputs_of(program, graph)
        fallbacks = tracer.log.fallbacks[before.fallbacks if before else 0 : stretch.fallbacks]
        plain = plain_sources(tracer, positions, program.inputs)
        replay = Replay(graph, program, stretch.outputs, fallbacks, plain, compile)
        found.append((replay, handed_on, [var for var in program.inputs if var not in needed]))
        symbols |= dict.fromkeys(Graph.of(graph.nodes, graph.outputs).inputs)
        needed |= dict.fromkeys(program.inputs)
    return found[::-1]
