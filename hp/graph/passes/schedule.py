"""What the passes that reorder and pack collectives share."""

import functools
from collections.abc import Iterable

import torch

from hp.compat.private import Op
from hp.graph.graph import Graph, Kind, Node, packed
from hp.layout.moves import Hop
from hp.ops.schema import schema_of


def is_a(kind: str, node: Node) -> bool:
    return node.collective is not None and node.collective.kind == kind


def hop_of(node: Node) -> Hop:
    return node.op.hops[0]


def is_fixed(node: Node) -> bool:
    """Whether it must stay where it is, among the plain ops that each rank may have of its own."""
    is_exposed = any(symbol.is_exposed for symbol in node.reads) or any(buffer.is_exposed for buffer in node.writes)
    return node.pinned or is_exposed or not node.sharded


def is_cheap(node: Node) -> bool:
    """A local move, or a view, cast or the like of one tensor. It may run earlier or later to suit a collective."""
    if node.writes or node.collective or not node.reads or is_fixed(node):
        return False
    if node.kind is not Kind.OP or not isinstance(node.op, Op):
        return node.kind in (Kind.MOVE, Kind.REQUEST)
    return len(set(node.reads)) == 1 and _is_cheap_op(node.op)


@functools.lru_cache(maxsize=4096)
def _is_cheap_op(op: Op) -> bool:
    return torch.Tag.pointwise in op.tags or op is torch.ops.aten._to_copy.default or schema_of(op).is_view


class Schedule:
    """Builds a new order of a graph's nodes. Adding one first adds all that it depends on."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.needs = graph, graph.dependencies()
        self.cheap = set(filter(is_cheap, graph.nodes))
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.bucket_of: dict[Node, list[Node]] = {}  # a member is added with all the others, as one node
        self.done: set[Node] = set()
        self._nodes: list[Node] = []

    def missing(self, nodes: Iterable[Node]) -> set[Node]:
        """All that would be added with these nodes."""
        found, rest = set[Node](), list(nodes)
        while rest:
            if (node := rest.pop()) not in self.done and node not in found:
                members = self.bucket_of.get(node, [node])
                found.update(members)
                rest += (need for member in members for need in self.needs[member])
        return found

    def add(self, node: Node) -> None:
        if node not in self.done and node not in self.bucket_of and self.done.issuperset(self.needs[node]):
            self.done.add(node)
            self._nodes.append(node)
        stack = [] if node in self.done else [node]
        while stack:
            members = self.bucket_of.get(stack[-1], stack[-1:])
            if members[0] in self.done:
                stack.pop()
            elif before := {need for member in members for need in self.needs[member]} - self.done - set(members):
                stack += sorted(before, key=self.position.__getitem__, reverse=True)
            else:
                self.done.update(members)
                self._nodes.append(packed(members))

    def finish(self) -> Graph:
        for node in self.graph.nodes:
            self.add(node)
        return Graph(self.graph.inputs, self._nodes, self.graph.outputs)
