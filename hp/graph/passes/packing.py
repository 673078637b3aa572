"""Start each all_reduce as early as it can, and pack small ones into one collective, a *bucket*."""

import dataclasses
from typing import Any

import torch

from hp.compat.private import Op
from hp.graph.graph import Graph, Kind, Move, Node
from hp.graph.program import Exchange, Kernel
from hp.ops.schema import schema_of

aten = torch.ops.aten
SMALL, BUCKET = 4 << 20, 16 << 20  # bytes: the most for one member, and for all
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.neg.default, aten._to_copy.default)
Needs = dict[Node, list[Node]]


def pack_reductions(graph: Graph) -> Graph:
    needs = graph.dependencies()
    ready = _ready(graph, needs)
    # Each node's place in the new order. A bucket comes just after its last member is ready.
    places: dict[Node, float] = {}
    packed: dict[Node, Node] = {}
    for members in _buckets(graph, ready, _due(graph, needs)):
        packed.update(dict.fromkeys(members, bucket := _packed(members)))
        places[bucket] = max(ready[node] for node in members) + 0.5
        needs[bucket] = [need for node in members for need in needs[node]]
    for position, node in enumerate(graph.nodes):
        if node not in packed:
            behind = [places[packed.get(need, need)] for need in needs[node] if _can_wait(node)]
            places[node] = max([position, *behind])
    order: dict[Node, None] = {}

    def add(node: Node) -> None:
        if node not in order:
            for need in needs[node]:  # the views and scalings that lead to a bucket come forward with it
                add(packed.get(need, need))
            order[node] = None

    for node in sorted(places, key=places.__getitem__):
        add(node)
    return Graph(graph.inputs, list(order), graph.outputs)


def _is_all_reduce(node: Node) -> bool:
    return node.collective is not None and node.collective.kind == "all_reduce"


def _can_wait(node: Node) -> bool:
    """What only hands a reduction's result on can wait for its first reader."""
    return node.kind in (Kind.MOVE, Kind.REQUEST) and not (node.pinned or node.writes or _is_all_reduce(node))


def _is_cheap(node: Node) -> bool:
    if node.kind is not Kind.OP or not isinstance(node.op, Op) or node.pinned or node.writes:
        return False
    return schema_of(node.op).is_view or (node.op in _SCALINGS and len(node.reads) == 1)


def _ready(graph: Graph, needs: Needs) -> dict[Node, int]:
    """For each node, the position after which it can be done, or for an all_reduce, be started."""
    ready: dict[Node, int] = {}
    for position, node in enumerate(graph.nodes):
        may_shift = any(_can_wait(need) or _is_all_reduce(need) for need in needs[node])
        if (_is_cheap(node) or _is_all_reduce(node)) and not may_shift:
            ready[node] = max((ready[need] for need in needs[node]), default=-1)
        else:
            ready[node] = position - _is_all_reduce(node)
    return ready


def _due(graph: Graph, needs: Needs) -> dict[Node, int]:
    """For each node, the position before which it must be done."""
    due = dict.fromkeys(graph.nodes, len(graph.nodes))
    for position, node in reversed(list(enumerate(graph.nodes))):
        for need in needs[node]:
            due[need] = min(due[need], due[node] if _can_wait(node) else position)
    return due


def _bytes(nodes: list[Node]) -> int:
    return sum(node.op.hops[0].target.shard_bytes for node in nodes)


def _buckets(graph: Graph, ready: dict[Node, int], due: dict[Node, int]) -> list[list[Node]]:
    buckets: list[list[Node]] = []
    latest: dict[Any, list[Node]] = {}
    for node in filter(_is_all_reduce, graph.nodes):
        hop, is_small = node.op.hops[0], _bytes([node]) <= SMALL
        members = latest.get(key := (hop.source.mesh, hop.axes, hop.reduction, hop.source.dtype), [])
        in_time = all(ready[node] < due[member] for member in members)
        if is_small and members and in_time and _bytes([*members, node]) <= BUCKET:
            members.append(node)
            continue
        buckets.append([node])
        if is_small:
            latest[key] = buckets[-1]
    return buckets


def _packed(members: list[Node]) -> Node:
    if len(members) == 1:
        return members[0].replace()
    befores, exchanges, afters = zip(*(node.around_exchange() for node in members))
    first, nbytes = exchanges[0].target.entry, sum(node.op.collective.nbytes for node in members)
    entry = dataclasses.replace(first, nbytes=nbytes, why=f"{len(members)} packed together, as: {first.why}")
    target = Exchange(tuple(hop for kernel in exchanges for hop in kernel.target.hops), entry)
    sent, arrived = [group for k in exchanges for group in k.args[0]], [group for k in exchanges for group in k.out]
    return members[0].replace(
        op=Move(tuple(hop for node in members for hop in node.op.hops), entry),
        args=[source for node in members for source in node.args],
        reads=[source for node in members for source in node.reads],
        results=[result for node in members for result in node.results],
        pinned=any(node.pinned for node in members),
        kernels=[*sum(befores, []), Kernel(target, (sent,), {}, arrived, members[0].phase), *sum(afters, [])],
    )
