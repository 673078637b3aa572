"""Make a gather once for neighbouring ops, such as q, k and v, or a checkpointed layer and its backward."""

import collections
from typing import Any

import torch

from hp.graph.graph import Buffer, Graph, Kind, Node, Symbol
from hp.graph.passes.weights import gathers_of_weights
from hp.graph.program import Kernel, Var
from hp.runtime import buckets

_NEAR = 32  # ops. Beyond that only a weight is kept, until a layer's worth of others has been gathered
_CLONE = torch.ops.aten.clone.default


def reuse_moves(graph: Graph) -> Graph:
    weights, writes = set(gathers_of_weights(graph)), collections.Counter[Buffer]()
    recent: dict[Any, tuple[int, int]] = {}  # by what was moved: the move's position, and `gathered` before it
    nodes, gathered = list[Node](), 0  # the sizes of the weights so far
    for node in graph.nodes:
        writes.update(node.writes)
        if _is_gather(node) and not node.reads[0].is_exposed:
            versions = tuple((buffer, writes[buffer]) for buffer in node.reads[0].buffers)
            position, before = recent.get(key := (versions, elements_of(node), node.phase), (None, 0))
            in_its_layer = node in weights and gathered - before <= node.layer_size
            if position is not None and (in_its_layer or node.number - nodes[position].number < _NEAR):
                first = nodes[position] = _keeping_a_copy(nodes[position])
                node = _copied(node, first)
            else:
                recent[key] = len(nodes), gathered
                gathered += buckets.size_of(node.op.hops[0]) if node in weights else 0
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs)


def _is_gather(node: Node) -> bool:
    """A reduction needs no pass, since its tensor remembers it."""
    return node.collective is not None and node.collective.kind in ("all_gather", "all_to_all")


def elements_of(move: Node) -> Any:
    """Equal for two moves that send the same elements of one memory alike. Dims travel in their order in memory."""
    symbol: Any = move.reads[0]
    layout, order = symbol.layout, symbol.operand.order
    if layout.is_manual or layout.dtype.is_complex or symbol.shards[0].signed or symbol.buffers[0].inputs > 1:
        return symbol, move.op.hops  # its offset and strides don't tell
    return tuple(symbol.operand.stride[d] for d in order), symbol.offset, move.op.hops[0].permuted(order)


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
