"""Gather weights about a layer at a time, and start each bucket when the one before it comes into use."""

import collections
import dataclasses
from collections.abc import Hashable

from hp.graph.graph import Graph, Node
from hp.graph.passes.schedule import Schedule, hop_of
from hp.graph.passes.weights import gathers_of_weights, layer_size
from hp.runtime import buckets


@dataclasses.dataclass
class _Bucket:
    start: int  # the position of the node in front of which it goes
    members: list[Node]
    size: int


def prefetch_weights(graph: Graph) -> Graph:
    alike = collections.defaultdict[Hashable, list[Node]](list)
    for node in gathers_of_weights(graph):
        alike[buckets.key_of(hop_of(node))].append(node)
    if not alike:
        return graph
    schedule = Schedule(graph)
    ready, starting = _ready(schedule), collections.defaultdict[int, list[Node]](list)
    for gathers in alike.values():
        for bucket in _buckets(gathers, schedule.position, ready):
            schedule.bucket_of.update(dict.fromkeys(bucket.members, bucket.members))
            starting[bucket.start].append(bucket.members[0])
    for position, node in enumerate(graph.nodes):
        for first in [*starting[position], node]:
            schedule.add(first)
    return schedule.finish()


def _ready(schedule: Schedule) -> dict[Node, int]:
    """For each node, the position of the last one that it needs, apart from those that can come along."""
    ready: dict[Node, int] = {}
    for node, needs in schedule.needs.items():
        ready[node] = max(
            (ready[need] if need in schedule.cheap else schedule.position[need] for need in needs), default=-1
        )
    return ready


def _buckets(gathers: list[Node], position: dict[Node, int], ready: dict[Node, int]) -> list[_Bucket]:
    found, capacity = list[_Bucket](), layer_size(gathers)
    for node in gathers:
        last, size = found[-1] if found else None, buckets.size_of(hop_of(node))
        if last and last.size + size <= capacity and ready[node] < last.start:
            last.members.append(node)
            last.size += size
            continue
        ahead = position[last.members[0]] if last else position[node]
        found.append(_Bucket(ahead if ready[node] < ahead else position[node], [node], size))
    return found
