"""Make a gather once for neighbouring ops, such as the projections to q, k and v."""

import collections
from typing import Any

import torch

from hp.graph.graph import Buffer, Graph, Kind, Node, Symbol
from hp.graph.program import Kernel, Var

_NEAR = 32  # ops. What is kept for longer, such as a weight from forward to backward, costs too much memory
_CLONE = torch.ops.aten.clone.default


def reuse_moves(graph: Graph) -> Graph:
    # Inputs that share memory may lie differently in it on another call.
    sharers = collections.Counter(symbol.buffers[0] for symbol in graph.inputs)
    writes = collections.Counter[Buffer]()
    recent: dict[Any, int] = {}  # by what was moved: the move's position
    nodes: list[Node] = []
    for node in graph.nodes:
        writes.update(node.writes)
        if _is_reusable(node) and sharers[(source := node.reads[0]).buffers[0]] < 2:
            versions = tuple((buffer, writes[buffer]) for buffer in source.buffers)
            key = versions, source.operand, source.offset, node.op.hops, node.phase
            if key in recent and node.number - nodes[recent[key]].number < _NEAR:
                first = nodes[recent[key]] = _keeping_a_copy(nodes[recent[key]])
                node = _copied(node, first)
            else:
                recent[key] = len(nodes)
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs)


def _is_reusable(node: Node) -> bool:
    """A reduction is remembered by its tensor already. A complex tensor may be a lazy conjugate of another."""
    entry = node.collective
    return bool(entry and entry.kind in ("all_gather", "all_to_all") and not node.op.hops[0].source.dtype.is_complex)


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
