"""Nodes that Inductor must run as they are, by torch's own kernel and on the traced strides.

A draw fills its tensor in the order of memory, which Inductor would choose anew. And Inductor's form of a kernel may
index an empty shard, as that of `nll_loss` does on a rank with no classes.
"""

import itertools
from typing import Any

import torch

from hp.graph.program import Node, Var, mapped
from hp.ops.schema import results, schema_of

# Each call takes a token from the one before, so that none is dropped or reordered.
_library = torch.library.Library("hp", "FRAGMENT")
_library.define(
    "as_it_is(Tensor[] operands, Tensor token, int number, str forms) -> Tensor[]",
    tags=(torch.Tag.nondeterministic_seeded,),
)
_nodes: dict[int, Node] = {}
_numbers = itertools.count()


def is_opaque(node: Node) -> bool:
    schema = schema_of(node.target)
    bound = schema.bind(node.args, node.kwargs)
    if node.writes:  # only the first argument, as in `bernoulli_`
        return schema.draws(bound) and schema.name.endswith("_") and len(schema.written) == 1
    if node.is_view or "dropout_p" in bound or not all(isinstance(out, Var) for out in results(node.out)):
        return False  # Inductor keeps attention's strides itself, and knows its odd results
    if schema.name == "cat" or schema.name.startswith("new_"):  # they never index an empty operand
        return False
    empty = lambda var: 0 in var.shape
    return schema.draws(bound) or (any(map(empty, node.reads)) and not all(map(empty, node.outs)))


def made(node: Node) -> list[Var]:
    """What the op returns before its token. For a write, that is the new value of the destination."""
    return [node.args[0]] if node.writes else node.outs


def forms(outs: list[Var]) -> str:
    """An argument that tells Inductor's cache what an op returns. A number means something else in each process."""
    return str([(var.shape, var.stride, var.dtype, var.device) for var in outs])


def number_of(node: Node) -> int:
    _nodes[number := next(_numbers)] = node
    return number


def _as_traced(x: torch.Tensor, var: Var) -> torch.Tensor:
    return x if x.stride() == var.stride or 0 in var.form[1] else var.blank().copy_(x)


def _run(operands: list[torch.Tensor], token: torch.Tensor, number: int, forms: str) -> list[torch.Tensor]:
    node = _nodes[number]
    given = {var: _as_traced(x, var) for var, x in zip(node.reads, operands)}
    if node.writes:
        given[node.args[0]] = node.args[0].blank().copy_(operands[0])
    args, kwargs = mapped(given.__getitem__, (node.args, node.kwargs))
    return [*map(_as_traced, results(node.target(*args, **kwargs)), made(node)), token.new_empty(1)]


_library.impl("as_it_is", _run, "CompositeExplicitAutograd")


@torch.library.register_fake("hp::as_it_is", lib=_library)
def _(operands: list[torch.Tensor], token: torch.Tensor, number: int, forms: str) -> Any:
    return [*map(Var.blank, made(_nodes[number])), token.new_empty(1)]
