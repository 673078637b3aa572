"""Making a plain tensor a sharded one in place, even while a graph or a view holds it.

Those keep the plain contents, in a *former* tensor that nothing else refers to. A gradient that flowed there would
never reach the parameter, so a backward pass that leads there is an error.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from hp import trees
from hp.compat import private
from hp.errors import ShardingError, user_line

# The former tensors that are still held, by id.
_former: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def aliases_among(named: dict[str, torch.Tensor]) -> dict[str, tuple[str, list[int]]]:
    """Ties that were made through `.data` or a transpose: for each, the first tensor's name and the order of its dims.

    They are different tensors on the same memory, so a step on one moves the other.
    """
    firsts: dict[Any, tuple[str, list[int]]] = {}
    aliases = {}
    for name, x in named.items():
        if x.layout != torch.strided or not x.numel():
            continue
        dims = sorted(range(x.ndim), key=lambda d, x=x: (x.stride(d), x.size(d)))  # type: ignore[misc]
        memory = private.storage_id(x), x.storage_offset(), x.dtype, *((x.stride(d), x.size(d)) for d in dims)
        first, first_dims = firsts.setdefault(memory, (name, dims))
        if first != name:
            aliases[name] = first, [first_dims[dims.index(d)] for d in range(x.ndim)]
    return aliases


def replace_contents(x: torch.Tensor, sharded: torch.Tensor, name: str) -> None:
    """Give the plain tensor `x` the contents of `sharded`. It keeps its identity, attributes and hooks."""
    if isinstance(x, nn.Parameter):
        other: torch.Tensor = nn.Parameter(sharded, x.requires_grad)
    else:
        other = sharded.requires_grad_(x.requires_grad)
    vars(other).update(vars(x))
    private.swap(x, other)
    former = other
    if former.requires_grad and former.is_leaf and private.is_held(former):
        former.grad = None
        former.register_hook(functools.partial(_refuse, name))
        vars(former)["parameter_name"] = name
        _former[id(former)] = former


def _refuse(name: str, *_: Any) -> NoReturn:
    raise ShardingError(
        f"this backward pass ({user_line()}) goes through a result or a view that was made from {name} before "
        "hp.distribute_module sharded it, so the gradient can't reach it. "
        "Compute that again from the sharded module, or call backward() before sharding."
    )


def _check_graph(outputs: Any) -> None:
    roots = outputs if isinstance(outputs, list | tuple) else [outputs]
    todo = [x.grad_fn for x in trees.tensors(outputs)]
    todo += [edge.node for edge in roots if isinstance(edge, torch.autograd.graph.GradientEdge)]
    seen = set()
    while todo:
        node: Any = todo.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if type(node) is private.AccumulateGrad and id(node.variable) in _former:
            _refuse(node.variable.parameter_name)
        todo += [child for child, _ in node.next_functions]


def checking(differentiate: Callable[..., Any]) -> Callable[..., Any]:
    """Asked for the gradients of certain inputs, autograd skips the rest of the graph, and the hook above with it."""

    def checked(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if _former and (args or kwargs.get("inputs") is not None):
            _check_graph(outputs)
        return differentiate(outputs, *args, **kwargs)

    return checked
