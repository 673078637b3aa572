"""Passes from a traced program to a callable."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from hp.transforms.passes import codegen, collectives, fuse, inductor, simplify
from hp.transforms.program import Program, Step


def optimise(program: Program, steps: Sequence[Step], wanted: Collection[Any]) -> Program:
    """The same results, writes and draws, with less work. Every rank keeps the same collectives in the same order."""
    program = collectives.bucket(simplify.prune(program, simplify.live_steps(steps, wanted)), steps)
    return simplify.prune(simplify.fold(program), None)


def for_replay(program: Program) -> Program:
    """What Inductor would do its own way: fuse kernels, reuse memory, and overlap."""
    return collectives.await_late(fuse.reuse_memory(simplify.prune(fuse.fuse(program), None)))


def build(program: Program, compile: bool) -> Callable[..., Any]:
    """A function from the input tensors to the output tensors, to be called below autograd."""
    if compile and inductor.accepts(program):
        return inductor.build(program)
    return codegen.build(for_replay(program))
