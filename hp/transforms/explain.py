"""explain: what a function would do on a mesh, without running it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hp import trees
from hp.compat import patches, private
from hp.errors import ShardingError
from hp.graph import memory
from hp.graph.graph import Kind
from hp.graph.stand_ins import StandIns
from hp.layout import Coords, Layout, Mesh
from hp.runtime.record import Collective
from hp.runtime.tensor import layout_or_none, unwrap
from hp.timing.clock import Timing, timing
from hp.timing.hardware import Hardware, check_hardware
from hp.timing.work import Tasks, Work, most_flops
from hp.transforms.explaining import Explaining, Timeline

_MOST_RANKS = 64  # whose memory is added up, on a simulated mesh
_MOST_TIMED = 8  # likewise, among which the busiest is looked for


@dataclasses.dataclass
class Op:
    """One op or move of the user's."""

    name: str
    where: str  # for a backward op, the line of its forward op
    backward: bool
    in_layouts: tuple[Layout, ...]
    out_layouts: tuple[Layout, ...]
    collectives: list[Collective]


@dataclasses.dataclass
class Workload:
    """For the model of time. Each part gives a rank's work for some of the call."""

    parts: list[Callable[[Coords], Sequence[Work | Tasks]]]
    ranks: Sequence[Coords]
    indices: int  # along the stages' axis

    @functools.cached_property
    def works(self) -> list[Work | Tasks]:
        """Those of the rank with the most FLOPs."""
        return max(([work for part in self.parts for work in part(rank)] for rank in self.ranks), key=most_flops)

    def __reduce__(self) -> Any:
        return Workload, ([], ({},), self.indices), {"works": self.works}


@dataclasses.dataclass(repr=False)
class Explanation:
    collectives: list[Collective]
    fallbacks: list[str]
    ops: list[Op]
    peak_bytes: int  # on the busiest rank, inputs included
    guessed: bool  # Python read numbers from tensors, and got made-up ones
    timelines: Sequence[Timeline] = ()  # these defaults also serve a report that hp 0.1 pickled
    _workload: Workload | None = dataclasses.field(default=None, compare=False)

    def _timed(self) -> Workload:
        if self._workload is None:
            raise ShardingError("this report was saved by an hp that counted no FLOPs. Call hp.explain again.")
        return self._workload

    @property
    def flops(self) -> int:
        """Those of the busiest rank, in products of matrices, convolutions and attention."""
        return most_flops(self._timed().works)

    def timing(self, hardware: Hardware) -> Timing:
        """The predicted time, by source line, and split into compute, exposed traffic and pipeline bubble. Print it."""
        check_hardware(hardware)
        return timing(self._timed().works, self._timed().indices, hardware)

    def seconds(self, hardware: Hardware) -> float:
        """The predicted time of the whole call."""
        return self.timing(hardware).seconds

    def __repr__(self) -> str:
        from hp.display import report

        return report.text(self)

    def _repr_html_(self) -> str:
        from hp.display import report

        return report.html(self)


def _layouts(symbols: Any) -> tuple[Layout, ...]:
    return tuple(symbol.layout.fetched for symbol in symbols if symbol.layout)


def _explanation(policy: Explaining) -> Explanation:
    nodes, program, parts = policy.as_run()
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
    collectives, peak = [n.collective for n in nodes if n.collective], memory.peak_bytes(program, _ranks(layouts))
    own: Any = layouts[0].mesh.local_coords if layouts else [{}]
    indices = max((layout.mesh.count([layout.home.axis]) for layout in layouts if layout.home), default=1)
    workload = Workload(parts, own if len(own) <= _MOST_TIMED else [own[0], own[-1]], indices)
    return Explanation(collectives, policy.tracer.log.fallbacks, ops, peak, policy.guessed, policy.timelines, workload)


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

    Print the result, or show it in a notebook. It also has `.flops`, `.seconds(hardware)` and `.timing(hardware)`.
    """
    return explained_by(Explaining(), fn, args, kwargs)


def explained_by(policy: Explaining, fn: Callable[..., Any], args: Any, kwargs: Any) -> Explanation:
    stand_ins = policy.tracer.stand_ins
    given = [leaf if isinstance(leaf, Layout) else layout_or_none(leaf) for leaf in trees.leaves((args, kwargs))]
    if isinstance(mesh := next((layout.mesh for layout in given if layout), getattr(fn, "mesh", None)), Mesh):
        policy.meta.device = mesh.device
    new = {id(x): stand_ins.of(unwrap(x)[0]).requires_grad_(x.requires_grad) for x in trees.tensors((args, kwargs))}
    args, kwargs = policy.with_blanks(trees.map_tensors(lambda x: new[id(x)], (args, kwargs)))
    for x in trees.tensors((args, kwargs)):
        policy.tracer.symbol(x)  # which notes the ranks that hold each shard, even if no op uses it
    try:
        with (
            _restoring_gradients(stand_ins),
            patches.no_recompute_check(),
            private.no_cast_cache(),
            policy.tracing(),
            policy.optimizers.watching(),
        ):
            policy.python.run(fn, args, kwargs)
            policy.end_stretch()
        return _explanation(policy)
    finally:
        policy.python.put_back()
        stand_ins.retire()
