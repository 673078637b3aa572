"""explain: what a function would do on a mesh, without running it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hp import trees
from hp.compat import patches, private
from hp.errors import user_line
from hp.graph import executors
from hp.graph.program import Exchange, Node, Program, Step, Storage
from hp.graph.reuse import ReusingTracer
from hp.graph.tracer import Tracer
from hp.layout import Layout, Mesh
from hp.layout.moves import Hop
from hp.runtime.backends.distributed import buffer_bytes
from hp.runtime.context import state
from hp.runtime.record import Collective
from hp.runtime.tensor import ShardedTensor, layout_or_none, unwrap, wrap
from hp.transforms.dry_steps import DrySteps
from hp.transforms.infer import Guesser
from hp.transforms.jit.arguments import shards_of
from hp.transforms.jit.traced_call import no_cast_cache

_MOST_RANKS = 64  # whose memory is added up, on a simulated mesh
Event = tuple[Storage, int]  # an allocation (+1) or a release (-1)


@dataclasses.dataclass
class Op:
    """One op or move of the user's."""

    name: str
    where: str  # for a backward op, the line of its forward op
    backward: bool
    in_layouts: tuple[Layout, ...]
    out_layouts: tuple[Layout, ...]
    collectives: list[Collective]


@dataclasses.dataclass(repr=False)
class Explanation:
    collectives: list[Collective]
    fallbacks: list[str]
    ops: list[Op]
    peak_bytes: int  # on the busiest rank, inputs included
    guessed: bool  # Python read numbers from tensors, and got made-up ones

    def __repr__(self) -> str:
        from hp.display import report

        return report.text(self)

    def _repr_html_(self) -> str:
        from hp.display import report

        return report.html(self)


class Explainer(Guesser, ReusingTracer):
    name = "hp.explain"

    def __init__(self) -> None:
        super().__init__(2)
        self.ops: dict[int, Op] = {}  # by step
        self.meshes: dict[Mesh, None] = {}
        self.lines: dict[int, str] = {}  # by autograd node
        self.given: list[Any] = []  # the places of the arguments
        self.heard, self.jitted = 0, False
        self.optimizers = DrySteps(self)

    def guess(self, x: torch.Tensor) -> torch.Tensor:
        before, number = self.guessed, super().guess(x)
        if self.optimizers.stepping and not isinstance(x, ShardedTensor):  # a count of steps, on which no size depends
            self.guessed = before
        return number

    def describe(self, step: Step, operands: Sequence[torch.Tensor], made: Sequence[torch.Tensor]) -> None:
        ins, outs = (
            tuple(x._value.layout.fetched for x in xs if isinstance(x, ShardedTensor)) for xs in (operands, made)
        )
        node, line = private.current_node(), user_line()
        if node is None:
            self.lines.setdefault(private.next_sequence_nr() - 1, line)
        if ins or outs:
            self.meshes[(ins + outs)[0].mesh] = None
            where = line if node is None else self.lines.get(private.sequence_nr(node), line)
            self.ops[len(self.steps) - 1] = Op(
                step.name, where, node is not None, ins, outs, self.log.collectives[self.heard :]
            )
            self.heard = len(self.log.collectives)

    def collective(self, hop: Hop, *args: Any) -> Any:
        shards = (ReusingTracer if self.jitted else Tracer).collective(self, hop, *args)
        self.memory += [] if self.jitted else [(buffer := Storage(buffer_bytes(hop)), 1), (buffer, -1)]
        return shards

    def inline(self, run: Callable[[], Any]) -> Any:
        """A jitted function's collectives and memory are those of its program."""
        if self.jitted or private.in_functorch():
            return run()
        self.jitted, first_step = True, len(self.steps)
        start, heard, events = len(self.nodes), len(self.log.collectives), len(self.memory)
        try:
            out = run()
        finally:
            self.jitted = False
        program = self._program(trees.tensors(out), first_step, self.nodes[start:], self.memory[events:])
        self.log.collectives[heard:] = program.collectives
        self.heard = len(self.log.collectives)
        by_entry = {id(entry): op for step, op in self.ops.items() if step >= first_step for entry in op.collectives}
        for op in by_entry.values():
            op.collectives = []
        for node in program.nodes:
            if isinstance(node.target, Exchange) and (
                owner := by_entry.get(id(node.target.first or node.target.entry))
            ):
                owner.collectives.append(node.target.entry)
        return out

    def _program(self, made: list[torch.Tensor], first_step: int, nodes: list[Node], events: list[Event]) -> Program:
        """The program of `nodes`. Its use of memory takes the place of `events`, the last ones."""
        born = {storage for storage, change in events if change > 0 and not storage.external}
        inputs = list(dict.fromkeys(var for node in nodes for var in node.reads if var.storage not in born))
        outputs = {var.storage: var for var in map(self.var, shards_of(made))}
        if any(x.requires_grad for x in made):  # what is still held is saved for backward
            held = born - {storage for storage, change in events if change < 0}
            outputs = {var.storage: var for node in nodes for var in node.outs if var.storage in held} | outputs
        wanted = self.places([*made, *(x for x, _ in self.captured.values())]) + self.given
        wanted += [place for step in self.steps[:first_step] for place in step.writes]
        program = executors.for_replay(
            executors.optimise(Program(inputs, nodes, list(outputs.values())), self.steps, wanted)
        )
        copies: dict[Storage, Storage] = {}
        replayed = [(copies.setdefault(s, dataclasses.replace(s)), change) for s, change in _lifetimes(program)]
        handed = [(copies[s], -1) for s in {var.storage for var in program.outputs} & copies.keys()]
        kept = [event for event in events if event[0] not in born] + [(s, 1) for s in born & outputs.keys()]
        self.memory[len(self.memory) - len(events) :] = replayed + handed + kept
        for storage in born - outputs.keys():
            storage.nbytes = 0  # a release that is still to come has been counted
        return program


def _lifetimes(program: Program) -> Iterator[Event]:
    """A replay frees each value at its last use."""
    last = {var.storage: node for node in program.nodes for var in node.outs + node.reads}
    held = {var.storage for var in program.inputs}
    buffers: dict[Any, Storage] = {}
    lasting = held | {var.storage for var in program.outputs}
    for node in program.nodes:
        for storage in {var.storage for var in node.outs} - held:
            held.add(storage)
            yield storage, 1
        if isinstance(node.target, Exchange):
            buffers[node.out] = Storage(sum(map(buffer_bytes, node.target.hops)))
            yield buffers[node.out], 1
        elif node.reads and node.reads[0] in buffers:  # the wait for it
            yield buffers.pop(node.reads[0]), -1
        for storage in {var.storage for var in node.outs + node.reads} - lasting:
            if last[storage] is node:
                yield storage, -1


def _peak(memory: list[Event], meshes: Sequence[Mesh]) -> int:
    peaks = []
    for rank in meshes[0].local_coords[:_MOST_RANKS] if meshes else [{}]:
        mine = [(storage, change) for storage, change in memory if storage.ranks.items() <= rank.items()]
        now = peak = sum(storage.nbytes for storage, _ in mine if storage.external)
        for storage, change in mine:
            now += 0 if storage.external else change * storage.nbytes
            peak = max(peak, now)
        peaks.append(peak)
    return max(peaks)


@contextlib.contextmanager
def _restoring_gradients(tracer: Explainer) -> Iterator[None]:
    try:
        yield
    finally:
        for x, grad in tracer.grads:
            x.grad = None if grad is None or tracer.owns(grad) else grad


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """What `fn` would do on these tensors or layouts: ops, collectives and peak memory, by source line. Runs nothing.

    >>> mesh = hp.Mesh((4096,), ("x",), backend="abstract")
    >>> x = hp.Layout(mesh, (4096, 1024), hp.P("x"))
    >>> report = hp.explain(lambda x: x.sum(0).relu(), x)
    >>> [(c.kind, c.nbytes) for c in report.collectives], report.fallbacks, report.peak_bytes
    ([('all_reduce', 8190)], [], 16384)

    Print the result, or show it in a notebook.
    """
    tracer = Explainer()

    def stand_in(x: torch.Tensor) -> torch.Tensor:
        inner = unwrap(x)[0]
        new = wrap(tracer.twin(inner._value)) if isinstance(inner, ShardedTensor) else tracer.fake(inner)
        return new.requires_grad_(x.requires_grad)

    given = [leaf if isinstance(leaf, Layout) else layout_or_none(leaf) for leaf in trees.leaves((args, kwargs))]
    mesh = next((layout.mesh for layout in given if layout), getattr(fn, "mesh", None))
    tracer.device = mesh.device if isinstance(mesh, Mesh) else tracer.device
    twins = {id(x): stand_in(x) for x in trees.tensors((args, kwargs))}
    inputs = tracer.stand_ins(trees.map_tensors(lambda x: twins[id(x)], (args, kwargs)))
    tracer.given = tracer.places(trees.tensors(inputs))
    with (
        _restoring_gradients(tracer),
        patches.no_recompute_check(),
        no_cast_cache(),
        tracer.active(),
        tracer.optimizers.watching(),
        state.set(allowed=None),
    ):
        out = fn(*inputs[0], **inputs[1])
    peak = _peak(list(tracer.memory), list(tracer.meshes))
    del out
    return Explanation(tracer.log.collectives, tracer.log.fallbacks, list(tracer.ops.values()), peak, tracer.guessed)
