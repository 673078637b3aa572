"""Cutting a microbatch's graph into tasks: what one stage does forward, backward, and for its weights' gradients.

Dispatch has given each tensor a home, and has put a send wherever one changes homes. An index runs just the nodes that
its own results need, so one that could run anywhere, as for a mask, runs on each index that reads it.

Forward and backward each visit the indices in turn, and each visit is a *turn*. What follows from a send goes in the
first turn that it can, and the rest in the last. Any graph fits, if need be by going round the indices again.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat.private import Op
from hp.graph.graph import Buffer, Graph, Kind, Node, Symbol
from hp.graph.program import Kernel, Var
from hp.layout import Home
from hp.layout.moves import Hop
from hp.layout.spec import common_home
from hp.ops.operand import dense_strides
from hp.ops.schema import schema_of
from hp.runtime.record import Collective
from hp.transforms.pipeline.microbatch import IN_BACKWARD, IN_FORWARD, Unpipelinable
from hp.transforms.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS

aten = torch.ops.aten
SHARED_WRITE = "writes to a tensor from outside that backward, or another stage, uses too"


class Parcel(NamedTuple):
    """One tensor's way from an index to another."""

    receiver: int
    sent: Sequence[Var]
    arrived: Sequence[Var]
    entry: Collective
    hop: Hop


@dataclasses.dataclass(eq=False)
class Work:
    """A node, as one index runs it."""

    node: Node
    index: int
    sends: Parcel | None = None
    sender: "Work | None" = None  # if it receives
    needs: list["Work"] = dataclasses.field(default_factory=list)  # on its own index
    turn: int = 0


@dataclasses.dataclass(frozen=True)
class Output:
    """A node without results, which `index` must run when the symbol that it reads is complete."""

    node: Node
    index: int


def _lives_at(home: Home | None, index: int) -> bool:
    return not home or index in home.indices


def _on_its_own(node: Node) -> Node:
    """A tensor without elements changes homes with no send, so the new one must not be made from the old."""
    if node.kind is not Kind.MOVE or node.op.hops[0].source.numel:
        return node
    kernels = [Kernel(var.blank, (), {}, var) for symbol in node.results for var in symbol.shards]
    return node.replace(kind=Kind.OP, op="empty", args=(), reads=[], kernels=kernels)


class Cutter:
    def __init__(self, nodes: Sequence[Node], inputs: Collection[Symbol], axis: str, ranks: int) -> None:
        """`inputs` has the symbols from outside the microbatch."""
        self.nodes, self.axis, self.ranks = nodes, axis, ranks
        self.outside = {buffer for symbol in inputs for buffer in symbol.buffers}
        self.home_of: dict[Buffer, Home | None] = {}
        for symbol in (*inputs, *(s for node in nodes for s in (*node.reads, *node.results, *node.kept))):
            self.home_of.setdefault(symbol.buffers[0], symbol.home)

    def cut(self, outputs: Sequence[Output]) -> list[Work]:
        """All that must run, in the graph's order, with its turns."""
        works, roots = self._all_works(outputs)
        by_index = collections.defaultdict[int, list[Work]](list)
        for work in works:
            by_index[work.index].append(work)
        for own in by_index.values():
            of_node = {work.node: work for work in own}
            for node, needs in Graph((), list(of_node), ()).dependencies().items():
                of_node[node].needs = [of_node[need] for need in needs]
        live = _with_needs(roots)
        works = [work for work in works if work in live]
        self._give_turns(works)
        self._check_state(works)
        return works

    def _all_works(self, outputs: Sequence[Output]) -> tuple[list[Work], list[Work]]:
        """Every node on every index of its home, and those of them that have an effect."""
        last = {item: node for node in self.nodes for item in (*node.results, *node.kept, *node.writes)}
        position = {node: k for k, node in enumerate(self.nodes)}
        following = collections.defaultdict[Node | None, list[Output]](list)
        for output in outputs:
            (symbol,) = output.node.reads
            makers = (last[item] for item in (symbol, *symbol.buffers) if item in last)
            following[max(makers, key=position.__getitem__, default=None)].append(output)
        works, roots = list[Work](), list[Work]()
        for node in (None, *self.nodes):
            if node and node.collective and node.op.hops[0].is_send:
                works += self._sending(node)
            elif node:
                home, loose = self._home(node), _on_its_own(node).replace(pinned=False)
                works += (new := [Work(loose, index) for index in (home.indices if home else range(self.ranks))])
                if not self.outside.isdisjoint(node.writes) or (
                    node.pinned and node.kind is Kind.OP and not node.results
                ):
                    roots.append(new[-1])
            roots += (ends := [Work(output.node, output.index) for output in following[node]])
            works += ends
        return works, roots

    def _home(self, node: Node) -> Home | None:
        if any(symbol.is_exposed for symbol in node.reads):
            raise Unpipelinable(node.line, "uses a tensor's shards as plain tensors")
        homes = {self.home_of.get(buffer) for buffer in node.writes}
        if node.kind is not Kind.PART:
            homes.update(symbol.home for symbol in node.results)
        if len(homes) > 1:
            raise Unpipelinable(node.line, "writes to a tensor that is kept in step with one on another stage")
        if homes or node.kind is Kind.PART:
            return next(iter(homes), None)
        shared = common_home(node.moved.get(symbol, symbol).home for symbol in node.reads)
        return shared if shared and shared.indices else None

    def _sending(self, node: Node) -> Iterator[Work]:
        """A send is a copy on each sender and a receipt on each receiver. An index in both homes keeps its own."""
        (hop,), (before, exchange, after) = node.op.hops, node.around_exchange()
        (sources,), node = exchange.args[0], node.replace(kind=Kind.OP, pinned=False)

        def copying(copies: Sequence[Var]) -> list[Kernel]:
            options = {"memory_format": torch.contiguous_format}
            return [*before, *(Kernel(aten.clone.default, (a,), options, b) for a, b in zip(sources, copies))]

        for index in hop.source.home.indices:
            if _lives_at(hop.target.home, index):
                yield Work(node.replace(op="kept", kernels=copying(exchange.outs) + after), index)
        for sender, receiver in hop.pairs:
            sent = [var.apart(stride=dense_strides(var.shape), signed=False) for var in sources]
            entry = dataclasses.replace(node.op.collective, kind="permute", home=Home(self.axis, (receiver,)))
            sending = node.replace(op="send", results=[], kept=[], kernels=copying(sent))
            yield (work := Work(sending, sender, sends=Parcel(receiver, sent, exchange.outs, entry, hop)))
            yield Work(node.replace(op="receive", args=(), reads=[], kernels=after), receiver, sender=work)

    def _give_turns(self, works: Sequence[Work]) -> None:
        follows_a_send: set[Work] = set()
        users = collections.defaultdict[Work, list[Work]](list)
        for work in works:
            phase = work.node.phase
            needs = [need for need in work.needs if need.node.phase == phase]
            earliest = max((need.turn for need in [*needs, *filter(None, [work.sender])]), default=0)
            first = work.index if phase == IN_FORWARD else self.ranks - 1 - work.index
            work.turn = earliest + (first - earliest) % self.ranks
            if work.sender or not follows_a_send.isdisjoint(needs):
                follows_a_send.add(work)
            for need in needs:
                users[need].append(work)
        for work in reversed(works):
            if work not in follows_a_send and users[work] and not work.sends:
                work.turn = min(user.turn for user in users[work])

    def _check_state(self, works: Sequence[Work]) -> None:
        """Microbatches keep their order only within one task. So all that uses a changing tensor must be in one."""
        writers = {buffer: work for work in works for buffer in work.node.writes if buffer in self.outside}
        for buffer, work in writers.items():
            if not (home := self.home_of.get(buffer)) or len(home.indices) > 1:
                raise Unpipelinable(work.node.line, "writes to a tensor from outside that is not on just one stage")
        for work in works if writers else ():
            node = work.node
            for writer in filter(None, map(writers.get, buffers_of(node))):
                if writer.index == work.index and (writer.node.phase, node.phase, work.turn) != (0, 0, writer.turn):
                    raise Unpipelinable(writer.node.line, SHARED_WRITE)


def buffers_of(node: Node) -> list[Buffer]:
    """Those that it reads or writes."""
    return [
        buffer for symbol in (() if _ignores_statistics(node) else node.reads) for buffer in symbol.buffers
    ] + node.writes


def _ignores_statistics(node: Node) -> bool:
    """In training, batch norm's backward is given the running statistics, and doesn't look at them."""
    if node.op is aten.native_batch_norm_backward.default:
        return bool(node.args[7])
    return node.op in (aten.cudnn_batch_norm_backward.default, aten.miopen_batch_norm_backward.default)


def _with_needs(roots: Sequence[Work]) -> set[Work]:
    found, rest = set[Work](), list(roots)
    while rest:
        if (work := rest.pop()) not in found:
            found.add(work)
            rest += [*work.needs, *filter(None, [work.sender])]
    return found


def by_task(works: Sequence[Work], stages: int, splits_backward: bool) -> dict[tuple[int, str], list[Work]]:
    """By stage and kind, in the order in which one microbatch goes through them."""
    tasks: dict[tuple[int, str], list[Work]] = {(stage, FORWARD): [] for stage in range(stages)}
    tasks |= {(stage, kind): [] for stage in reversed(range(stages)) for kind in (BACKWARD, WEIGHTS)}
    backward = [work for work in works if work.node.phase == IN_BACKWARD]
    awaited: Any = [need for work in backward for need in work.needs if need.turn != work.turn]
    urgent = _with_needs([*awaited, *(work for work in backward if work.sends)])
    waiting: set[Work] = set()
    for work in works:
        if work.node.phase == IN_FORWARD:
            tasks[work.turn, FORWARD].append(work)
            continue
        if splits_backward and work not in urgent and (_is_costly(work.node) or not waiting.isdisjoint(work.needs)):
            waiting.add(work)
        tasks[stages - 1 - work.turn, WEIGHTS if work in waiting else BACKWARD].append(work)
    return tasks


def _is_costly(node: Node) -> bool:
    """What is cheap, such as a bias's gradient, is best done while its operands are still in the cache."""
    name = schema_of(node.op).name if isinstance(node.op, Op) else ""
    return name.endswith(("mm", "convolution_backward")) or "expert" in name
