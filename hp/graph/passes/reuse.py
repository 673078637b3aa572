"""Make a gather once for neighbouring ops, such as the projections to q, k and v."""

import collections
from typing import Any

import torch

from hp.graph.graph import Buffer, Graph, Kind, Node, Symbol
from hp.graph.program import Kernel, Var

_NEAR = 32  # ops. What is kept for longer, such as a weight from forward to backward, costs too much memory
_CLONE = torch.ops.aten.clone.default


def reuse_moves(graph: Graph) -> Graph:
    writes = collections.Counter[Buffer]()
    recent: dict[Any, int] = {}  # by what was moved: the move's position
    nodes: list[Node] = []
    for node in graph.nodes:
        writes.update(node.writes)
        if _is_gather(node) and not node.reads[0].is_exposed:
            versions = tuple((buffer, writes[buffer]) for buffer in node.reads[0].buffers)
            key = versions, _elements(node.reads[0]), node.op.hops, node.phase
            if key in recent and node.number - nodes[recent[key]].number < _NEAR:
                first = nodes[recent[key]] = _keeping_a_copy(nodes[recent[key]])
                node = _copied(node, first)
            else:
                recent[key] = len(nodes)
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs)


def _is_gather(node: Node) -> bool:
    """A reduction needs no pass, since its tensor remembers it."""
    return node.collective is not None and node.collective.kind in ("all_gather", "all_to_all")


def _elements(symbol: Symbol) -> Any:
    """Equal for two views that show the same elements of one memory."""
    layout: Any = symbol.layout
    if layout.is_manual or layout.dtype.is_complex or symbol.shards[0].signed or symbol.buffers[0].inputs > 1:
        return symbol  # its offset and strides don't tell
    return symbol.operand, symbol.offset


def _clones(sources: Any, targets: list[Var], node: Node) -> list[Kernel]:
    return [Kernel(_CLONE, (source,), {}, target, node.phase) for source, target in zip(sources, targets)]


def _keeping_a_copy(move: Node) -> Node:
    """Whoever gets its result may write to it. Lowering drops the copies where nobody does."""
    if move.kept:
        return move
    before, exchange, after = move.around_exchange()
    copies = [var.apart() for var in exchange.outs]
    kernels = [*before, exchange, *_clones(exchange.outs, copies, move), *after]
    return move.replace(kept=[Symbol(move.results[0].operand, 0, (Buffer(),), tuple(copies))], kernels=kernels)


def _copied(move: Node, first: Node) -> Node:
    _, exchange, after = move.around_exchange()
    kernels = _clones(first.kept[0].shards, exchange.outs, move) + after
    return move.replace(kind=Kind.OP, op=_CLONE, args=first.kept, reads=first.kept, kernels=kernels)
