"""Passes: functions from a graph to a graph with the same results, writes and draws. All ranks decide alike."""

from hp.graph.graph import Graph
from hp.graph.passes.dead_work import drop_dead_work
from hp.graph.passes.packing import pack_reductions
from hp.graph.passes.prefetch import prefetch_weights
from hp.graph.passes.reuse import reuse_moves

PASSES = [drop_dead_work, reuse_moves, prefetch_weights, pack_reductions]


def optimise(graph: Graph) -> Graph:
    for run in PASSES:
        graph = run(graph)
    return graph
