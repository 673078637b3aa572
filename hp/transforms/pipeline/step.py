"""A step: the programs for each kind of microbatch, and the schedule that runs them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.graph import executors, lowering, passes
from hp.graph.graph import Graph, Kind, Node, Symbol
from hp.graph.passes.reuse import reuse_moves
from hp.graph.program import Kernel, Program, Storage, Var
from hp.layout import Home, Layout, Mesh
from hp.ops.operand import Operand, dense_strides
from hp.runtime.record import Collective
from hp.transforms.pipeline import draws, hoisting, schedules
from hp.transforms.pipeline.microbatch import IN_BACKWARD, IN_FORWARD, NO_STAGES, Microbatch, Term, Unpipelinable
from hp.transforms.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, Entry, Span
from hp.transforms.pipeline.tasks import SHARED_WRITE, Cutter, Output, Parcel, Work, buffers_of, by_task

aten = torch.ops.aten


class Total(NamedTuple):
    """Where one stage adds up its terms of a leaf's gradient, over the microbatches."""

    leaf: int  # its id
    operand: Operand


@dataclasses.dataclass(eq=False)
class Task:
    program: Program
    names: list[Var]  # by which later tasks know its outputs
    collectives: list[Collective]
    sends: list[Parcel] = dataclasses.field(default_factory=list)
    done_with: list[Var] = dataclasses.field(default_factory=list)  # the inputs that no later task reads
    compile: bool = False

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return executors.build_without_graphs(self.program, self.compile)


class Split:
    """One kind of microbatch, cut up."""

    def __init__(self, micro: Microbatch, line: str) -> None:
        self.micro, self.line = micro, line
        layouts: list[Any] = [s.layout for n in micro.graph.nodes for s in (*n.reads, *n.results) if s.home]
        if not layouts:
            raise Unpipelinable(line, NO_STAGES)
        self.mesh: Mesh = layouts[0].mesh
        self.axis: str = layouts[0].home.axis
        if any((layout.mesh, layout.home.axis) != (self.mesh, self.axis) for layout in layouts):
            raise Unpipelinable(line, "has stages along several axes or meshes")
        if any(self.axis in s.layout.axes for n in micro.graph.nodes for s in n.reads if s.layout):
            raise Unpipelinable(line, f"splits a tensor over {self.axis!r}, along which the stages lie")
        self.ranks = self.mesh.count([self.axis])
        self.early, nodes = draws.taken_out(list(micro.graph.nodes), self.mesh)
        outside = {buffer for symbol in micro.graph.inputs for buffer in symbol.buffers}
        if written := next((node for node in self.early if not outside.isdisjoint(node.writes)), None):
            raise Unpipelinable(written.line, "draws random numbers into a tensor from outside")
        hoisted, nodes = hoisting.taken_out(nodes, micro.shared)
        self.totals: dict[Total, list[Var]] = {}
        self.result = self._operand(micro.result)
        outputs = [self._output("result", micro.result, IN_FORWARD, []), *map(self._accumulating, micro.terms)]
        self.works = Cutter(nodes, micro.graph.inputs, self.axis, self.ranks).cut(outputs)
        by_symbol = {node.results[0]: found for node, found in hoisted.items()}
        live = dict.fromkeys(work.node.results[0] for work in self.works if work.node.op == "hoisted")
        self.hoisted = [by_symbol[symbol] for symbol in live]
        self.stages = self.ranks * (1 + max(work.turn for work in self.works) // self.ranks)
        self._tasks: dict[Any, tuple[Task, dict[tuple[int, str], Task]]] = {}

    def uses_of_state(self) -> Iterator[tuple[Hashable, int | None]]:
        """For each use of memory from outside: that memory, and the forward turn, if it is in one."""
        memories = self.micro.memories
        apart = [*self.early, *(node for found in self.hoisted for node in found.nodes)]
        in_tasks = [(work.node, work.turn if work.node.phase == IN_FORWARD else None) for work in self.works]
        for node, turn in [*in_tasks, *((node, None) for node in apart)]:
            yield from ((memories[buffer], turn) for buffer in buffers_of(node) if buffer in memories)

    def _operand(self, symbol: Symbol) -> Operand:
        """On one index, which is the last of those that could compute it."""
        var = symbol.shards[0]
        operand = symbol.operand or Operand(Layout.replicated(self.mesh, var.shape, var.dtype), var.stride, var.device)
        index = symbol.home.indices[-1] if symbol.home else self.ranks - 1
        return Operand(operand.layout.at(Home(self.axis, (index,))), operand.stride, operand.device)

    def _output(self, name: str, symbol: Symbol, phase: int, kernels: list[Kernel]) -> Output:
        node = Node(Kind.OP, name, reads=[symbol], phase=phase, line=self.line, kernels=kernels)
        return Output(node, index_of(self._operand(symbol)))

    def _accumulating(self, term: Term) -> Output:
        """The total lies in memory as the leaf does, and has its gradient's dtype."""
        leaf, operand = term.leaf, self._operand(term.symbol)
        with private.no_torch_function_at_all():
            layout = operand.layout.replace(dtype=getattr(leaf, "grad_dtype", None) or leaf.dtype)
            total = Total(id(leaf), Operand(layout, leaf.stride(), operand.device).moved(layout))
        if total not in self.totals:
            self.totals[total] = [_total_for(var, total.operand) for var in term.symbol.shards]
        pairs = zip(self.totals[total], term.symbol.shards)
        kernels = [Kernel(aten.add_.Tensor, (a, b), {}, None, IN_BACKWARD, (a.storage,)) for a, b in pairs]
        return self._output("accumulate", term.symbol, IN_BACKWARD, kernels)

    def tasks(self, stages: int, splits_backward: bool, compile: bool) -> tuple[Task, dict[tuple[int, str], Task]]:
        """The draws, and the task for each stage and kind."""
        if (key := (stages, splits_backward, compile)) not in self._tasks:
            self._tasks[key] = self._lowered(by_task(self.works, stages, splits_backward), compile)
        return self._tasks[key]

    def _lowered(self, cut: dict[tuple[int, str], list[Work]], compile: bool) -> tuple[Task, dict[Any, Task]]:
        """The last task goes first, to tell what it needs."""
        needed = [dict[Var, None]() for _ in range(self.ranks)]
        needed[index_of(self.result)] = dict.fromkeys(self.micro.result.shards)
        tasks = {}
        for key, works in reversed(cut.items()):
            later, sends = needed[key[0] % self.ranks], [work.sends for work in works if work.sends]
            task = tasks[key] = _task([w.node for w in works], [v for p in sends for v in p.sent], later, compile)
            task.sends, task.done_with = sends, [var for var in task.program.inputs if var not in later]
            for var in task.names:
                later.pop(var, None)
            later.update(dict.fromkeys(task.program.inputs))
        early = _task(self.early, [], {var: None for own in needed for var in own}, compile=False)
        known = {var for symbol in self.micro.graph.inputs for var in symbol.shards} | {*early.names}
        known.update(*self.totals.values(), *(found.arrived for found in self.hoisted))
        for index, own in enumerate(needed):
            coming = {v for t in tasks.values() for p in t.sends if p.receiver == index for v in p.arrived}
            if not own.keys() <= known | coming:
                raise Unpipelinable(self.line, "has an op that works on several stages at once")
        return early, tasks


def index_of(operand: Operand) -> int:
    assert operand.layout.home
    return operand.layout.home.indices[0]


def _total_for(term: Var, operand: Operand) -> Var:
    dtype = operand.layout.dtype
    storage = Storage(torch.Size(term.shape).numel() * dtype.itemsize, external=True)
    return Var(term.shape, dense_strides(term.shape, operand.order), dtype, term.device, storage)


def _task(nodes: Sequence[Node], sent: list[Var], needed: dict[Var, None], compile: bool) -> Task:
    graph = reuse_moves(Graph((), nodes, ()))
    kernels = [kernel for node in graph.nodes for kernel in node.kernels]
    names = [*sent, *(var for kernel in kernels for var in kernel.outs if var in needed)]
    program = Program([], kernels, names)
    program.inputs = program.unmade()
    program = lowering.simplified(program)
    program.inputs = program.unmade()
    return Task(program, names, graph.collectives, compile=compile)


def _check_state(kinds: Sequence[Split]) -> None:
    """What one kind of microbatch writes, the others may use only in that same task, where they keep their order."""
    writers: dict[Hashable, Work] = {}
    for split in kinds:
        memories = split.micro.memories
        writers |= {memories[buffer]: work for work in split.works for buffer in work.node.writes if buffer in memories}
    for memory, turn in (use for split in kinds for use in split.uses_of_state()):
        if memory in writers and turn != writers[memory].turn:
            raise Unpipelinable(writers[memory].node.line, SHARED_WRITE)


class Step:
    """`splits` has an entry a microbatch. Without a schedule, they run forward only."""

    def __init__(self, splits: Sequence[Split], schedule: str | None, compile: bool) -> None:
        self.splits, self.schedule, first = splits, schedule, splits[0]
        self.mesh, self.axis, self.ranks = first.mesh, first.axis, first.ranks
        self.kinds = list(dict.fromkeys(splits))
        if any((split.mesh, split.axis) != (self.mesh, self.axis) for split in self.kinds):
            raise Unpipelinable(first.line, "has stages along several axes or meshes")
        if len(self.kinds) > 1:
            _check_state(self.kinds)
        self.stages = max(split.stages for split in self.kinds)
        make = schedules.SCHEDULES[schedule] if schedule else schedules.forward_only
        self.splits_backward = make is schedules.zero_bubble
        self.tasks = {split: split.tasks(self.stages, self.splits_backward, compile) for split in self.kinds}
        self.busy = {
            (split, *key)
            for split in self.kinds
            for key, works in by_task(split.works, self.stages, self.splits_backward).items()
            if works
        }
        entries = make(self.stages, self.ranks, len(splits))
        self.spans: list[Span] = schedules.timeline(entries, self.stages, self.ranks, self._cost)
        self.leaves = {id(term.leaf): term.leaf for split in self.kinds for term in split.micro.terms}
        self.totals = list(dict.fromkeys(total for split in self.kinds for total in split.totals))
        self.once, self.hoisted = self._once()

    def _cost(self, entry: Entry) -> float:
        """As if a backward took twice a forward's time, half of it for the weights."""
        stage = self.splits[entry.microbatch], entry.stage
        if (*stage, entry.kind) not in self.busy:
            return 0
        return 1 if entry.kind == FORWARD or {(*stage, BACKWARD), (*stage, WEIGHTS)} <= self.busy else 2

    def task(self, entry: Entry) -> Task:
        return self.tasks[self.splits[entry.microbatch]][1][entry.stage, entry.kind]

    def _once(self) -> tuple[Task, dict[Hashable, list[Var]]]:
        """What all ranks run first, and by name, its outputs."""
        firsts = {found.name: found for split in self.kinds[::-1] for found in split.hoisted[::-1]}
        firsts = dict(reversed(firsts.items()))
        nodes = list(dict.fromkeys(node for found in firsts.values() for node in found.nodes))
        graph = passes.optimise(Graph.of(nodes, [found.nodes[-1].results[0] for found in firsts.values()]))
        outputs = [var for found in firsts.values() for var in found.arrived]
        task = Task(lowering.simplified(lowering.lower(graph, outputs)), outputs, graph.collectives)
        return task, {name: found.arrived for name, found in firsts.items()}

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        """Those of all ranks, up to the reduction of the gradients."""
        found = list(self.once.collectives)
        for entry, _, _ in self.spans:
            if (entry.stage, entry.kind) == (0, FORWARD):
                found += self.tasks[self.splits[entry.microbatch]][0].collectives
            task = self.task(entry)
            found += [*task.collectives, *(parcel.entry for parcel in task.sends)]
        return found

    @functools.cached_property
    def axes_in_use(self) -> list[tuple[str, ...]]:
        return sorted({(self.axis,), *(collective.axes for collective in self.collectives)})
