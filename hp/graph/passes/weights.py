"""Which gathers are of weights, and how much a layer holds. A *weight* is an input, or is made of one by cheap ops."""

import statistics
from collections.abc import Sequence

from hp.graph.graph import Graph, Node
from hp.graph.passes.schedule import hop_of, is_a, is_cheap, is_fixed
from hp.runtime import buckets

_MOST_IN_A_LAYER = 64


def gathers_of_weights(graph: Graph) -> list[Node]:
    weights, found = set(graph.inputs), []
    for node in graph.nodes:
        if node.reads and weights.issuperset(node.reads):
            if is_a("all_gather", node) and not is_fixed(node):
                found.append(node)
            elif is_cheap(node):
                weights.update(node.results)
    return found


def layer_size(moves: Sequence[Node]) -> int:
    """As the model has told the tracer. A function of tensors tells nothing, but its layers repeat its moves."""
    if told := max((node.layer_size for node in moves), default=0):
        return told
    hops = list(map(hop_of, moves))
    sizes = list(map(buckets.size_of, hops))
    repeats = lambda period: sum(size for size, a, b in zip(sizes, hops, hops[period:]) if a == b)
    period = max(range(1, min(len(hops) // 2, _MOST_IN_A_LAYER) + 1), key=repeats, default=1)
    return statistics.median_high([sum(sizes[i : i + period]) for i in range(len(sizes) - period + 1)] or [0])
