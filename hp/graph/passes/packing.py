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
_AHEAD, _BUCKET, _BEHIND = 0.25, 0.5, 0.75
Needs = dict[Node, list[Node]]


def pack_reductions(graph: Graph) -> Graph:
    needs = graph.dependencies()
    ready, packed = _ready(graph, needs), dict[Node, Node]()
    # Nodes are sorted by place. A bucket comes half a place after its last member is ready.
    places: dict[Node, float] = dict(_positions(graph))
    for members in _buckets(graph, ready, _due(graph, needs)):
        packed[members[0]] = _packed(members)
        places.update(dict.fromkeys(members, max(ready[node] for node in members) + _BUCKET))
    for node in filter(_can_wait, graph.nodes):
        places[node] = max([places[node], *(places[need] // 1 + _BEHIND for need in needs[node] if places[need] % 1)])
    for node in reversed(graph.nodes):  # the views and scalings that lead to a bucket come forward with it
        for need in needs[node]:
            if places[need] > places[node]:
                places[need] = places[node] // 1 + _AHEAD
    order = sorted((node for node in graph.nodes if node in packed or not _is_all_reduce(node)), key=places.__getitem__)
    return Graph(graph.inputs, [packed.get(node, node) for node in order], graph.outputs)


def _positions(graph: Graph) -> list[tuple[Node, int]]:
    """Even numbers. Just before a node is then never just after another, even on a rank with no plain op between."""
    return [(node, 2 * index) for index, node in enumerate(graph.nodes)]


def _is_all_reduce(node: Node) -> bool:
    return node.collective is not None and node.collective.kind == "all_reduce"


def _is_fixed(node: Node) -> bool:
    return bool(node.pinned or node.writes) or any(symbol.is_exposed for symbol in node.reads)


def _can_wait(node: Node) -> bool:
    """What only hands a reduction's result on can wait for its first reader."""
    return node.kind in (Kind.MOVE, Kind.REQUEST) and not _is_fixed(node) and not _is_all_reduce(node)


def _is_cheap(node: Node) -> bool:
    if node.kind is not Kind.OP or not isinstance(node.op, Op) or _is_fixed(node):
        return False
    return schema_of(node.op).is_view or (node.op in _SCALINGS and len(node.reads) == 1)


def _ready(graph: Graph, needs: Needs) -> dict[Node, int]:
    """For each node, the position after which it can be done, or for an all_reduce, be started."""
    ready: dict[Node, int] = {}
    for node, position in _positions(graph):
        may_shift = any(_can_wait(need) or _is_all_reduce(need) for need in needs[node])
        if (_is_cheap(node) or _is_all_reduce(node)) and not may_shift and not _is_fixed(node):
            ready[node] = max((ready[need] for need in needs[node]), default=-1)
        else:
            ready[node] = position - _is_all_reduce(node)
    return ready


def _due(graph: Graph, needs: Needs) -> dict[Node, int]:
    """For each node, the position before which it must be done."""
    due = dict.fromkeys(graph.nodes, 2 * len(graph.nodes))
    for node, position in reversed(_positions(graph)):
        if _is_fixed(node):
            due[node] = position
        for need in needs[node]:
            due[need] = min(due[need], due[node] if _can_wait(node) else position - _is_all_reduce(node))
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
        return members[0]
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
