"""Gradients between the results of one replayed call.

A result *feeds* another that is computed from it, as logits feed a loss. To autograd the call is one node, so the
gradient from the loss reaches the inputs without ever passing the logits. Whoever asks for it there gets an error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp import trees
from hp.errors import ShardingError, user_line
from hp.runtime.agreement import agree
from hp.runtime.tensor import layout_or_none

Edge = tuple[Any, int]  # a node of autograd's graph, and which of its results


def _edges_behind(starts: Sequence[Edge], ends: dict[Edge, int]) -> list[int]:
    """For each start, the `ends` that its gradient goes on to pass. Each end is a bit, and so a set is a number."""
    behind: dict[Any, int] = {None: 0}
    stack = [node for node, _ in starts]
    while stack:
        edges = stack[-1].next_functions if stack[-1] not in behind else ()
        if missing := [node for node, _ in edges if node not in behind]:
            stack += missing
            continue
        bits = behind.get(node := stack.pop(), 0)
        for edge in edges:
            bits |= behind[edge[0]] | ends.get(edge, 0)
        behind[node] = bits
    return [behind[node] for node, _ in starts]


def feeds(made: Sequence[torch.Tensor], live: Sequence[bool]) -> dict[int, list[int]]:
    """By position among a trace's results: the others that each one feeds."""
    edges = {k: (x.grad_fn, x.output_nr) for k, x in enumerate(made) if live[k]}
    if len(edges) < 2:
        return {}
    behind = dict(zip(edges, _edges_behind(list(edges.values()), {edge: 1 << k for k, edge in edges.items()})))
    return {k: fed for k in edges if (fed := [j for j in edges if behind[j] >> k & 1])}


def _fed_by(x: Any) -> list[int]:
    return getattr(getattr(x, "grad_fn", None), "feeds", {}).get(getattr(x, "output_nr", None), [])


def _refusal(line: str) -> ShardingError:
    return ShardingError(
        f"{line} asks for the gradient of a result of hp.jit, but part of that gradient comes through another result "
        "of the same call, and a replay keeps that inside. Compute the second result outside the jitted function, or "
        "call the function without jit."
    )


def check_unobserved(node: Any, grads: Sequence[Any]) -> None:
    for k, line in node.observed.items():
        if any(grads[j] is not None for j in node.feeds[k]):
            raise _refusal(line)


def _observing(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Any, *args: Any, **kwargs: Any) -> Any:
        if _fed_by(x) and not (args and hasattr(args[0], "keeps_layout")):
            x.grad_fn.observed[x.output_nr] = user_line()
        return method(x, *args, **kwargs)

    return run


def differentiating(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if args else kwargs.get("inputs")  # torch hands on those of `grad` by position
        if fed := {(x.grad_fn, j): 1 for x in trees.tensors(inputs) for j in _fed_by(x)}:
            ends = outputs if isinstance(outputs, list | tuple) else [outputs]
            starts = [(x.grad_fn, x.output_nr) if isinstance(x, torch.Tensor) else (x.node, x.output_nr) for x in ends]
            if any(_edges_behind(starts, fed)) or not fed.keys().isdisjoint(starts):
                raise _refusal(user_line())
        grads = function(outputs, *args, **kwargs)
        if layout := next(filter(None, map(layout_or_none, trees.tensors([outputs, inputs]))), None):
            agree.on_gradient(layout.mesh)
        return grads

    return run


OVERRIDES = {method: _observing(method) for method in (torch.Tensor.register_hook, torch.Tensor.retain_grad)}
