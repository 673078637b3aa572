"""Tracing a function into a graph, and running a graph, for tests of one pass at a time."""

import torch

import hp
from hp import trees
from hp.compat import private
from hp.graph import lowering
from hp.graph.executors import codegen
from hp.graph.graph import Kind
from hp.graph.lowering import overlap
from hp.transforms.guessing import Guessing
from hp.transforms.jit.arguments import shards_of


def traced(fn, *args):
    """The graph as it is recorded, before any pass. `args` are tensors."""
    policy = Guessing(2)
    inputs = list(map(policy.tracer.stand_ins.of, args))
    with policy.tracing():
        return policy.tracer.graph(trees.tensors(fn(*inputs)), inputs=inputs)


def run(program, *args):
    """The shards that a program returns."""
    with private.below_autograd():
        return codegen.build(overlap.await_late(program))(shards_of(args))


def names(graph):
    """Each node's op, or for a move, its kind of hop."""
    spelled = lambda op: op.overloadpacket.__name__ if isinstance(op, private.Op) else op
    return [node.op.hops[0].kind if node.kind is Kind.MOVE else spelled(node.op) for node in graph.nodes]


def sent(graph):
    """For each collective, its kind and how many tensors it carries."""
    return [(node.collective.kind, len(node.results)) for node in graph.nodes if node.collective]


def assert_keeps_results(change, fn, *args):
    """A pass must leave what `fn` returns, and what it writes to `args`, as an eager run has them."""
    graph = change(traced(fn, *args))
    mine, theirs = ([x.clone() for x in args] for _ in range(2))
    torch.manual_seed(0)
    got = run(lowering.lower(graph), *mine)
    torch.manual_seed(0)
    want = shards_of(trees.tensors(fn(*theirs)))
    torch.testing.assert_close((list(got), hp.gather(mine)), (want, hp.gather(theirs)))
    return graph
