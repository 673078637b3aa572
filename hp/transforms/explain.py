"""explain: what a function would do on a mesh, without running it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from hp import trees
from hp.compat import patches, private
from hp.graph import lowering, memory, passes
from hp.graph.graph import Graph, Kind, Move, Node
from hp.graph.program import Kernel, Program, free
from hp.graph.stand_ins import StandIns
from hp.layout import Coords, Layout, Mesh
from hp.runtime.record import Collective
from hp.runtime.tensor import ShardedTensor, layout_or_none, unwrap
from hp.transforms.dry_steps import DrySteps
from hp.transforms.guessing import Guessing
from hp.transforms.jit.outputs import refreshed
from hp.transforms.pipeline.schedules import Span

_MOST_RANKS = 64  # whose memory is added up, on a simulated mesh


@dataclasses.dataclass
class Op:
    """One op or move of the user's."""

    name: str
    where: str  # for a backward op, the line of its forward op
    backward: bool
    in_layouts: tuple[Layout, ...]
    out_layouts: tuple[Layout, ...]
    collectives: list[Collective]


class Timeline(NamedTuple):
    """A pipeline's schedule."""

    schedule: str
    axis: str
    ranks: int
    stages: int
    spans: list[Span]  # in units of one stage's forward


@dataclasses.dataclass(repr=False)
class Explanation:
    collectives: list[Collective]
    fallbacks: list[str]
    ops: list[Op]
    peak_bytes: int  # on the busiest rank, inputs included
    guessed: bool  # Python read numbers from tensors, and got made-up ones
    timelines: list[Timeline] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        from hp.display import report

        return report.text(self)

    def _repr_html_(self) -> str:
        from hp.display import report

        return report.html(self)


class Explaining(Guessing):
    name = "hp.explain"

    def __init__(self) -> None:
        super().__init__(2)
        self.optimizers, self.tracer.stand_ins.notes_frees = DrySteps(self), True
        self.jitted: dict[int, Graph] = {}  # each stretch that jit would replay, by the position of its first node
        self.is_in_jit = self._has_stored_gradients = False
        self._start: int | None = None  # of the stretch under way
        self._replayed_nodes: list[range] = []  # the numbers of autograd's nodes that jitted calls have made
        self.timelines: list[Timeline] = []
        self._is_aside = False
        self._aside: set[Node] = set()  # traced for a pipeline, which tells what runs in their place

    @property
    def shows_eager_run(self) -> bool:  # type: ignore[override]
        return self._start is None and not self._is_aside

    def guess(self, x: torch.Tensor) -> torch.Tensor:
        before, number = self.guessed, super().guess(x)
        if self.optimizers.stepping and not isinstance(x, ShardedTensor):  # a count of steps, on which no size depends
            self.guessed = before
        return number

    def call_jitted(self, run: Callable[[], Any]) -> Any:
        if self.is_in_jit or self._is_aside or self.tracer.open or private.in_functorch():
            return run()
        self.end_stretch()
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
            return contextlib.nullcontext()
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
        return contextlib.nullcontext()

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

    def insert(self, collectives: list[Collective], kernels: list[Kernel]) -> None:
        """These run next."""
        self.end_stretch()
        moves = {id(entry): Node(Kind.MOVE, Move((), entry), number=-1) for entry in collectives}
        self.tracer.nodes += [moves[id(entry)] for entry in collectives]
        self.tracer.nodes.append(Node(Kind.REQUEST, "hp.pipeline", sharded=False, kernels=kernels))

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

    def as_run(self) -> tuple[list[Node], Program]:
        """The nodes and kernels that would run: as traced, but for jitted calls, which go through jit's own passes."""
        traced, position = self.tracer.nodes, 0
        nodes, kernels = list[Node](), list[Kernel]()
        for start, graph in [*self.jitted.items(), (len(traced), Graph((), (), ()))]:
            optimised, position, eager = passes.optimise(graph), start + len(graph.nodes), traced[position:start]
            nodes += [*(node for node in eager if node not in self._aside), *optimised.nodes]
            kernels += [k for node in eager for k in node.kernels if node not in self._aside or k.target is free]
            kernels += _replayed(optimised, _frees(graph))
        return nodes, Program(self.tracer.stand_ins.external, kernels, [])


def _frees(graph: Graph) -> list[Kernel]:
    return [kernel for node in graph.nodes for kernel in node.kernels if kernel.target is free]


def _replayed(graph: Graph, frees: list[Kernel]) -> list[Kernel]:
    """A replay's results may lie in other memory than was traced, so it ends by trading the one for the other."""
    traced = lowering.lower(graph)
    program = memory.with_frees(lowering.for_replay(lowering.simplified(traced)), [k.args[0] for k in frees])
    own = {var.storage for var in program.outputs} - {var.storage for var in program.inputs}
    trade = [*(Kernel(free, (storage,)) for storage in own), Kernel(None, (), out=traced.outputs)]
    return [*program.kernels, *trade, *frees]


def _layouts(symbols: Any) -> tuple[Layout, ...]:
    return tuple(symbol.layout.fetched for symbol in symbols if symbol.layout)


def _explanation(policy: Explaining) -> Explanation:
    nodes, program = policy.as_run()
    by_op: dict[int, list[Collective]] = {}
    for node in nodes:
        if node.collective:
            by_op.setdefault(node.number, []).append(node.collective)
    ops = [
        Op(str(n.op), n.line, bool(n.phase % 2), _layouts(n.operands), _layouts(n.results), by_op.get(n.number, []))
        for n in policy.tracer.nodes
        if n.sharded and (n.kind is Kind.OP or (n.kind is Kind.REQUEST and n.results))
    ]
    layouts = [layout for op in ops for layout in op.in_layouts + op.out_layouts]
    collectives, peak = (
        [node.collective for node in nodes if node.collective],
        memory.peak_bytes(program, _ranks(layouts)),
    )
    return Explanation(collectives, policy.tracer.log.fallbacks, ops, peak, policy.guessed, policy.timelines)


def _ranks(layouts: list[Layout]) -> list[Coords]:
    """Those whose memory is added up: the ones that this process drives, and their like on every other stage."""
    ranks = list(layouts[0].mesh.local_coords[:_MOST_RANKS]) if layouts else [{}]
    for mesh, axis in {(layout.mesh, layout.home.axis) for layout in layouts if layout.home}:
        ranks = [rank | coords for rank in ranks for coords in mesh.coords([axis])]
    return list({tuple(rank.items()): rank for rank in ranks}.values())


@contextlib.contextmanager
def _restoring_gradients(stand_ins: StandIns) -> Iterator[None]:
    try:
        yield
    finally:
        for x, grad in stand_ins.grads:
            x.grad = None if grad is None or stand_ins.owns(grad) else grad


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """What `fn` would do on these tensors or layouts: ops, collectives and peak memory, by source line. Runs nothing.

    >>> mesh = hp.Mesh((4096,), ("x",), backend="abstract")
    >>> x = hp.Layout(mesh, (4096, 1024), hp.P("x"))
    >>> report = hp.explain(lambda x: x.sum(0).relu(), x)
    >>> [(c.kind, c.nbytes) for c in report.collectives], report.fallbacks, report.peak_bytes
    ([('all_reduce', 8190)], [], 16384)

    Print the result, or show it in a notebook.
    """
    policy = Explaining()
    stand_ins = policy.tracer.stand_ins
    given = [leaf if isinstance(leaf, Layout) else layout_or_none(leaf) for leaf in trees.leaves((args, kwargs))]
    if isinstance(mesh := next((layout.mesh for layout in given if layout), getattr(fn, "mesh", None)), Mesh):
        policy.meta.device = mesh.device
    new = {id(x): stand_ins.of(unwrap(x)[0]).requires_grad_(x.requires_grad) for x in trees.tensors((args, kwargs))}
    args, kwargs = policy.with_blanks(trees.map_tensors(lambda x: new[id(x)], (args, kwargs)))
    for x in trees.tensors((args, kwargs)):
        policy.tracer.symbol(x)  # which notes the ranks that hold each shard, even if no op uses it
    with (
        _restoring_gradients(stand_ins),
        patches.no_recompute_check(),
        private.no_cast_cache(),
        policy.tracing(),
        policy.optimizers.watching(),
    ):
        fn(*args, **kwargs)
        policy.end_stretch()
    return _explanation(policy)
