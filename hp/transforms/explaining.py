"""The policy of `explain`: it keeps track of which parts of a trace jit would replay, and of what would then run."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hp import trees
from hp.compat import private
from hp.graph import lowering, memory, passes
from hp.graph.graph import Buffer, Graph, Kind, Move, Node
from hp.graph.program import Kernel, Program, Var, free
from hp.layout import Coords
from hp.runtime.record import Collective
from hp.runtime.tensor import ShardedTensor, unwrap
from hp.timing.shares import share_of
from hp.timing.work import Tasks, Work, dispatch, works_of
from hp.transforms.dry_steps import DrySteps
from hp.transforms.guessing import Guessing
from hp.transforms.jit.outputs import refreshed
from hp.transforms.pipeline.schedules import Span
from hp.transforms.restoring import Restoring


class Timeline(NamedTuple):
    """A pipeline's schedule."""

    schedule: str
    axis: str
    ranks: int
    stages: int
    spans: list[Span]  # in units of one stage's forward


class Explaining(Guessing):
    def __init__(self, is_trial: bool = False) -> None:
        """is_trial: it is one of `auto`'s many, so the step is steady, and every write to Python's state is undone."""
        super().__init__(2)
        self.is_trial, self.name = is_trial, "hp.auto" if is_trial else "hp.explain"
        self.tracer.stand_ins.notes_frees = True
        self.optimizers = DrySteps(self, self.standing_aside if is_trial else None)
        self.python = Restoring(self.tracer.stand_ins, undoes_all=is_trial)
        self.jitted: dict[int, Graph] = {}  # each stretch that jit would replay, by the position of its first node
        self.is_in_jit = self._has_stored_gradients = False
        self._start: int | None = None  # of the stretch under way
        self._replayed_nodes: list[range] = []  # the numbers of autograd's nodes that jitted calls have made
        self.timelines: list[Timeline] = []
        self._is_aside = False
        self._aside: set[Node] = set()  # traced for a pipeline, which tells what runs in their place
        self._inserted: dict[Node, Callable[[Coords], Sequence[Work | Tasks]]] = {}
        self.compiles_now = False  # the last jitted call was with compile=True
        self._compiled: set[int] = set()  # of the stretches
        self._filled: dict[Buffer, float] = {}

    @property
    def shows_eager_run(self) -> bool:  # type: ignore[override]
        return self._start is None and not self._is_aside

    def guess(self, x: torch.Tensor) -> torch.Tensor:
        before, number = self.guessed, super().guess(x)
        # A count of steps, on which no size depends. In a trial, only what jit would refuse matters.
        if self.optimizers.stepping and (self.is_trial or not isinstance(x, ShardedTensor)):
            self.guessed = before
        return number

    def attribute(self, owner: Any, name: str) -> Any:
        self.optimizers.remember(owner)
        if name == private.SCALERS_OVERFLOW_CHECK:  # take it that nothing has overflowed
            return lambda optimizer, _, *args, **kwargs: optimizer.step(*args, **kwargs)
        return super().attribute(owner, name)

    def before_assigning(self, owner: Any, name: str) -> None:
        self.optimizers.remember(owner)

    def expects_rows(self, ends: torch.Tensor, share: float) -> None:
        self._filled[self.tracer.symbol(unwrap(ends)[0]).buffers[0]] = share

    def note_shares(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            for kernel in node.kernels if (share := share_of(node, self._filled)) != 1 else ():
                kernel.share = share

    def call_jitted(self, run: Callable[[], Any], compile: bool) -> Any:
        if self.is_in_jit or self._is_aside or self.tracer.open or private.in_functorch():
            return run()
        self.end_stretch()
        self.compiles_now = compile
        self.is_in_jit, self._start, first = True, len(self.tracer.nodes), private.next_sequence_nr()
        try:
            out = run()
            refreshed(made := list(map(self.tracer.stand_ins.adopt, trees.tensors(out))))
            self.end_stretch(made)
        finally:
            self.is_in_jit, self._has_stored_gradients, self._start = False, False, None
        self._replayed_nodes.append(range(first, private.next_sequence_nr()))
        return out

    def outside_users_code(self) -> contextlib.AbstractContextManager[None]:
        """An op is about to run. A jitted step's optimizer is not replayed, and a jitted call's backward is."""
        if self._is_aside:
            return self.python.observer.paused()
        number = private.sequence_nr(node) if (node := private.current_node()) else -1
        self._has_stored_gradients |= self.is_in_jit and number >= private.FIRST and not private.in_functorch()
        if self.is_in_jit:
            is_replayed = not self.optimizers.stepping
        elif number >= private.FIRST:  # it stores a gradient
            is_replayed = self._start is not None
        else:
            is_replayed = any(number in made for made in self._replayed_nodes)
        if not self.tracer.open and not is_replayed:
            self.end_stretch()
        elif not self.tracer.open and self._start is None:
            self._start = len(self.tracer.nodes)
        return self.python.observer.paused()

    @contextlib.contextmanager
    def standing_aside(self) -> Iterator[None]:
        """What is traced in the block is listed among the ops, but doesn't run as it is."""
        self.end_stretch()
        start, self._is_aside = len(self.tracer.nodes), True
        try:
            yield
        finally:
            self._is_aside = False
            self._aside.update(self.tracer.nodes[start:])

    def insert(self, collectives: list[Collective], kernels: list[Kernel], works: Callable[[Coords], Any]) -> None:
        """These run next. The kernels are for the model of memory."""
        self.end_stretch()
        moves = {id(entry): Node(Kind.MOVE, Move((), entry), number=-1) for entry in collectives}
        self.tracer.nodes += [moves[id(entry)] for entry in collectives]
        self.tracer.nodes.append(Node(Kind.REQUEST, "hp.pipeline", sharded=False, kernels=kernels))
        self._inserted[self.tracer.nodes[-1]] = works

    def end_stretch(self, made: list[torch.Tensor] | None = None) -> None:
        """`made` has the results, if a call ends with it."""
        start, self._start = self._start, None
        if start is None or start == len(self.tracer.nodes):
            return
        graph = self.tracer.graph(made or [], start)
        # What is still held is saved for backward, or is a gradient.
        if made is None or any(x.requires_grad for x in made) or self._has_stored_gradients:
            freed = {kernel.args[0] for kernel in _frees(graph)}
            symbols = (s for node in graph.nodes if node.kind in (Kind.OP, Kind.REQUEST) for s in node.results)
            held = [symbol for symbol in symbols if any(var.storage not in freed for var in symbol.shards)]
            graph = Graph(graph.inputs, graph.nodes, [*graph.outputs, *held])
        self.jitted[start] = graph
        if self.compiles_now:
            self._compiled.add(start)

    def as_run(self) -> tuple[list[Node], Program, list[Any]]:
        """The nodes, kernels and a `Workload`'s parts. Those of jitted calls go through jit's own passes."""
        traced, position = self.tracer.nodes, 0
        nodes, kernels, parts = list[Node](), list[Kernel](), list[Any]()
        self.note_shares(traced)
        for start, graph in [*self.jitted.items(), (len(traced), Graph((), (), ()))]:
            optimised, position, eager = passes.optimise(graph), start + len(graph.nodes), traced[position:start]
            running = [node for node in eager if node not in self._aside]
            nodes += [*running, *optimised.nodes]
            kernels += [k for node in eager for k in node.kernels if node not in self._aside or k.target is free]
            kind_of = lambda node: (self._inserted.get(node), node in self.optimizers.looping)
            for (inserted, loops), run in itertools.groupby(running, kind_of):
                parts.append(inserted or functools.partial(works_of, list(_dispatched(run)), loops_on_cpus=loops))
            program = lowering.for_replay(lowering.simplified(lowered := lowering.lower(optimised)))
            kernels += _replayed(program, lowered.outputs, _frees(graph))
            is_compiled = start in self._compiled
            parts.append(functools.partial(works_of, program.kernels, is_compiled=is_compiled, kept=program.outputs))
        return nodes, Program([*self.tracer.stand_ins.external, *self.optimizers.made], kernels, []), parts


def _dispatched(nodes: Iterable[Node]) -> Iterator[Kernel]:
    for node in nodes:
        if node.sharded and node.number >= 0:
            yield Kernel(dispatch, (len(node.operands),), line=node.line)
        yield from node.kernels


def _frees(graph: Graph) -> list[Kernel]:
    return [kernel for node in graph.nodes for kernel in node.kernels if kernel.target is free]


def _replayed(program: Program, traced: list[Var], frees: list[Kernel]) -> list[Kernel]:
    """A replay's results may lie in other memory than was traced, so it ends by trading the one for the other."""
    program = memory.with_frees(program, [kernel.args[0] for kernel in frees])
    own = {var.storage for var in program.outputs} - {var.storage for var in program.inputs}
    trade = [*(Kernel(free, (storage,)) for storage in own), Kernel(None, (), out=traced)]
    return [*program.kernels, *trade, *frees]
