"""From the graph to one rank's program. Nothing here adds, drops or reorders a collective, so ranks may differ."""

from collections.abc import Sequence

from hp.graph.graph import Graph
from hp.graph.lowering import fuse, overlap, simplify
from hp.graph.program import Program, Var


def lower(graph: Graph, outputs: Sequence[Var] | None = None) -> Program:
    """This rank's kernels. Its outputs are the shards of the graph's, unless others are given."""
    inputs = list(dict.fromkeys(var for symbol in graph.inputs for var in symbol.shards))
    if outputs is None:
        outputs = [var for symbol in graph.outputs for var in symbol.shards]
    return simplify.prune(Program(inputs, [kernel for node in graph.nodes for kernel in node.kernels], list(outputs)))


def simplified(program: Program) -> Program:
    return simplify.prune(simplify.fold(program))


def for_replay(program: Program) -> Program:
    """What Inductor would do its own way: fuse kernels, reuse memory, and overlap."""
    return overlap.await_late(fuse.reuse_memory(simplify.prune(fuse.fuse(program))))
