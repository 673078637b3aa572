"""Pack reductions into buckets, and start each as soon as its terms are there."""

import collections
import dataclasses
from collections.abc import Hashable

import torch

from hp.graph.graph import Graph, Kind, Node
from hp.graph.passes.schedule import Schedule, hop_of, is_a, is_cheap, is_fixed
from hp.graph.passes.weights import layer_size
from hp.runtime import buckets

aten = torch.ops.aten
SMALL, BUCKET = 4 << 20, 16 << 20  # bytes of all_reduces, apart from HSDP's: the most for one member, and for all
_ACCUMULATING = (aten.add.Tensor, aten.add_.Tensor, aten.copy_.default, aten.detach.default)


def pack_reductions(graph: Graph) -> Graph:
    if not any(map(_is_reduction, graph.nodes)):
        return graph
    # At first an all_reduce comes forward to its reduce_scatter. As a bucket it must not, or it would wait for that.
    return _started_early(_Packer(_started_early(graph, up_to="reduce_scatter")).run())


def _is_reduction(node: Node) -> bool:
    return (is_a("all_reduce", node) or is_a("reduce_scatter", node)) and not is_fixed(node)


def _started_early(graph: Graph, up_to: str = "") -> Graph:
    """A reduction comes forward with the cheap ops that lead to it, unless it follows a collective not of this kind."""
    schedule, after = Schedule(graph), collections.defaultdict[int, list[Node]](list)
    ready: dict[Node, int] = {}  # the position after which it can be done
    following: set[Node] = set()  # collectives, and the cheap ops on their results
    for position, node in enumerate(graph.nodes):
        needs, ready[node] = schedule.needs[node], position
        if (node.collective and node.collective.kind != up_to) or (
            node in schedule.cheap and not following.isdisjoint(needs)
        ):
            following.add(node)
        if (node in schedule.cheap or _is_reduction(node)) and following.isdisjoint(needs):
            ready[node] = max((ready[need] for need in needs), default=-1)
        if _is_reduction(node):
            after[ready[node]].append(node)
    for position in range(-1, len(graph.nodes)):
        for node in [*graph.nodes[position : position + 1], *after[position]]:
            schedule.add(node)
    return schedule.finish()


def _can_wait(node: Node) -> bool:
    """What only hands a reduction's result on, or adds it to a gradient, can wait for its first reader."""
    hands_on = node.kind in (Kind.MOVE, Kind.REQUEST) or node.resumes or node.op in _ACCUMULATING
    return is_cheap(node) or (hands_on and not is_fixed(node))


@dataclasses.dataclass
class _Bucket:
    members: list[Node]
    size: int


class _Packer:
    """Holds each reduction back until its bucket is full, or until some node can't do without it."""

    def __init__(self, graph: Graph) -> None:
        self.schedule = Schedule(graph)
        self.layer_size = layer_size([node for node in graph.nodes if is_a("reduce_scatter", node)])
        self.open: dict[Hashable, _Bucket] = {}
        self.waiting: list[Node] = []  # for a bucket's results

    def run(self) -> Graph:
        schedule, scattered = self.schedule, set[Node]()  # reduce_scatters, and what hands their results on
        for node in schedule.graph.nodes:
            needs = schedule.needs[node]
            if is_a("reduce_scatter", node) or (not scattered.isdisjoint(needs) and _can_wait(node)):
                scattered.add(node)
            if _is_reduction(node) and node in scattered:
                self._join(node, buckets.capacity(hop_of(node), self.layer_size))
            elif _is_reduction(node) and hop_of(node).target.shard_bytes <= SMALL:  # a large one is not worth a copy
                self._join(node, BUCKET // hop_of(node).source.dtype.itemsize)
            elif not schedule.done.issuperset(needs) and _can_wait(node):
                self.waiting.append(node)
            else:
                schedule.add(node)
        return schedule.finish()

    def _join(self, node: Node, capacity: int) -> None:
        schedule, hop = self.schedule, hop_of(node)
        bucket, size = self.open.get(key := (buckets.key_of(hop), capacity)), buckets.size_of(hop)
        if bucket and bucket.members[0] not in schedule.done:
            if bucket.size + size <= capacity and bucket.members[0] not in schedule.missing([node]):
                bucket.members.append(node)
                bucket.size += size
                schedule.bucket_of[node] = bucket.members
                return
            self._close(bucket)
        self.open[key] = _Bucket([node], size)
        schedule.bucket_of[node] = self.open[key].members

    def _close(self, bucket: _Bucket) -> None:
        """What waits only for earlier buckets goes next: those have had their time, and their results take memory."""
        schedule, due = self.schedule, dict[Node, None]()
        for node in self.waiting:
            if all(need in schedule.done or need in due for need in schedule.needs[node]):
                due[node] = None
        for node in (bucket.members[0], *due):
            schedule.add(node)
        self.waiting = [node for node in self.waiting if node not in schedule.done]
