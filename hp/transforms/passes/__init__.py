"""Passes from a traced program to a callable."""

from collections.abc import Callable, Collection
from typing import Any

from hp.transforms.passes import codegen, collectives, fuse, inductor, simplify
from hp.transforms.program import Program


def optimise(program: Program, live_steps: Collection[int]) -> Program:
    """The same results, writes and draws, with less work. Every rank keeps the same collectives in the same order."""
    program = collectives.bucket(simplify.prune(program, live_steps))
    return simplify.prune(simplify.fold(program), None)


def build(program: Program, compile: bool) -> Callable[..., Any]:
    """A function from the input tensors to the output tensors, to be called below autograd."""
    if compile and inductor.accepts(program):
        return inductor.build(program)
    program = simplify.prune(fuse.fuse(program), None)
    return codegen.build(collectives.await_late(fuse.reuse_memory(program)))
