"""Kernels that Inductor must run as they are, by torch's own kernel and on the traced strides.

So must hp's own collectives, each as a start and a wait. A draw fills its tensor in the order of memory, which Inductor
would choose anew. And Inductor's form of a kernel may index an empty shard, as `nll_loss` does without classes.
"""

import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hp.graph.executors.codegen import starter
from hp.graph.lowering.overlap import wait
from hp.graph.program import Exchange, Kernel, Var, mapped
from hp.ops import own
from hp.ops.schema import results, schema_of

_kernels: dict[int, tuple[Kernel, Callable[..., Any]]] = {}
_numbers = itertools.count()


def is_opaque(kernel: Kernel) -> bool:
    schema = schema_of(kernel.target)
    bound = schema.bind(kernel.args, kernel.kwargs)
    if kernel.writes:  # only the first argument, as in `bernoulli_`
        return schema.draws(bound) and schema.name.endswith("_") and len(schema.written) == 1
    if kernel.is_view or "dropout_p" in bound or not all(isinstance(out, Var) for out in results(kernel.out)):
        return False  # Inductor keeps attention's strides itself, and knows its odd results
    if schema.name == "cat" or schema.name.startswith("new_"):  # they never index an empty operand
        return False
    empty = lambda var: 0 in var.shape
    return schema.draws(bound) or (any(map(empty, kernel.reads)) and not all(map(empty, kernel.outs)))


def made(kernel: Kernel) -> list[Var]:
    """What the op returns before its token. For a write, that is the new value of the destination."""
    if isinstance(kernel.target, Exchange):
        return []
    return [kernel.args[0]] if kernel.writes else kernel.outs


def operands(kernel: Kernel) -> list[Var]:
    return [] if kernel.target is wait else kernel.reads


class _Flying(threading.local):
    def __init__(self) -> None:
        self.waits: dict[Var, Callable[[], Any]] = {}  # by the handle that a collective's start gives


_flying = _Flying()


def register(kernel: Kernel) -> tuple[int, str]:
    """The op's last two arguments. The second tells Inductor's cache what it returns: numbers differ by process."""
    run = kernel.target
    if isinstance(kernel.target, Exchange):
        # Inductor reuses an operand's memory as soon as the op has returned.
        start = starter(kernel.target, borrows=False)
        run = lambda shards: _flying.waits.update({kernel.out: start(shards)}) or []
    elif kernel.target is wait:
        run, kernel = lambda handle=kernel.args[0]: _flying.waits.pop(handle)(), kernel.replace(args=())
    _kernels[number := next(_numbers)] = kernel, run
    return number, str([(var.shape, var.stride, var.dtype, var.device) for var in made(kernel)])


def forget(numbers: Iterable[int]) -> None:
    for number in numbers:
        del _kernels[number]


def _as_traced(x: torch.Tensor, var: Var) -> torch.Tensor:
    return x if x.stride() == var.stride or 0 in var.form[1] else var.blank().copy_(x)


def _run(operands: list[torch.Tensor], token: torch.Tensor, number: int, forms: str) -> list[torch.Tensor]:
    kernel, run = _kernels[number]
    given = {var: _as_traced(x, var) for var, x in zip(kernel.reads, operands)}
    if kernel.writes:
        given[kernel.args[0]] = kernel.args[0].blank().copy_(operands[0])
    args, kwargs = mapped(given.__getitem__, (kernel.args, kernel.kwargs))
    return [*map(_as_traced, results(run(*args, **kwargs)), made(kernel)), token.new_empty(1)]


def _fake(operands: list[torch.Tensor], token: torch.Tensor, number: int, forms: str) -> Any:
    return [*map(Var.blank, made(_kernels[number][0])), token.new_empty(1)]


# Each call takes a token from the one before, so that no rank's compiler drops or reorders one.
own.define(
    "as_it_is(Tensor[] operands, Tensor token, int number, str forms) -> Tensor[]",
    _run,
    _fake,
    [torch.Tag.nondeterministic_seeded, torch.Tag.needs_exact_strides],
)
