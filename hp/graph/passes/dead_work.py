"""Drop the ops and moves whose results nobody reads."""

from typing import Any

import torch

from hp.graph.graph import Graph, Node, Symbol
from hp.graph.program import Kernel, Var, mapped


def drop_dead_work(graph: Graph) -> Graph:
    live, nodes = _live(graph), []
    gone: set[Any] = set()  # what the dropped nodes would have made or written
    for node in graph.nodes:
        if node not in live:
            gone.update(node.results, node.kept, node.writes, *([*k.outs, *k.writes] for k in node.kernels))
            continue
        for symbol in set(node.operands) - set(node.reads):
            if not gone.isdisjoint([symbol, *symbol.buffers]):
                node = _with_a_blank(node, symbol)
        _check([var for kernel in node.kernels for var in kernel.reads], gone)
        nodes.append(node)
    _check([var for symbol in (*graph.inputs, *graph.outputs) for var in symbol.shards], gone)
    return Graph(graph.inputs, nodes, graph.outputs)


def _live(graph: Graph) -> set[Node]:
    """The caller sees the outputs, and any write to an input. Some rank may see one to an exposed buffer."""
    needed = {*graph.outputs, *(buffer for symbol in (*graph.inputs, *graph.outputs) for buffer in symbol.buffers)}
    live = set()
    for node in reversed(graph.nodes):
        is_seen = node.pinned or any(buffer.is_exposed for buffer in node.writes)
        if is_seen or not needed.isdisjoint([*node.results, *node.kept, *node.writes]):
            live.add(node)
            needed.update(node.reads, *(symbol.buffers for symbol in node.reads))
    return live


def _with_a_blank(node: Node, symbol: Symbol) -> Node:
    """For an op such as `ones_like(loss)`, which takes only the shape of an operand that is no longer computed."""
    blanks = {var: var.apart() for var in symbol.shards}
    kernels = [
        Kernel(torch.ops.aten.empty_strided.default, (v.shape, v.stride), {"dtype": v.dtype, "device": v.device}, v)
        for v in blanks.values()
    ]
    kernels += [kernel.reading(blanks) for kernel in node.kernels]
    args = mapped(lambda item: item.layout or item.shards[0] if item is symbol else item, node.args, Symbol)
    return node.replace(args=args, kernels=kernels)


def _check(used: list[Var], gone: set[Any]) -> None:
    """If the graph lacked an edge, dropping a node would change a result. This rank's kernels would show that."""
    if any(var in gone or var.storage in gone for var in used):
        raise AssertionError("the graph misses a use of a tensor that its kernels have")
