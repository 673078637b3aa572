"""The end of a step: the stages' totals become `.grad`, by one reduction each, and the results are stacked."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hp.compat import private
from hp.layout import Layout
from hp.runtime import hops
from hp.runtime.context import requested, state
from hp.runtime.reshard import move
from hp.runtime.tensor import layout_or_none, wrap
from hp.transforms.jit.jitted import Jitted
from hp.transforms.pipeline.microbatch import REQUEST
from hp.transforms.pipeline.step import Total


def _cast(x: Any, dtype: torch.dtype) -> torch.Tensor:
    """Term by term, if it is pending."""
    return x if x.dtype == dtype else requested(REQUEST.name, x, lambda: wrap(hops.cast(x._value, dtype)))


def summing_gradients(terms: list[list[torch.Tensor]], forms: list[tuple[Layout | None, Any]]) -> list[torch.Tensor]:
    """`forms` has each leaf's layout, and the dtype in which its gradient is reduced."""
    grads = []
    for own, (layout, narrow) in zip(terms, forms):
        dtype, moved = own[0].dtype, []
        for term in own:
            term = _cast(term, narrow) if narrow and term._value.layout.pending else term  # type: ignore[attr-defined]
            moved.append(move(term, layout and layout.replace(dtype=term.dtype), REQUEST).to(dtype))
        grads.append(sum(moved[1:], moved[0]))
    return grads


def store_gradients(totals: Mapping[Total, Any], leaves: Mapping[int, torch.Tensor], summing: Jitted) -> None:
    """`summing` is `summing_gradients`, jitted so that its reductions go in buckets."""
    terms: dict[int, list[Any]] = {}
    for total, x in totals.items():
        terms.setdefault(total.leaf, []).append(x)
    forms, grads = {}, {}
    with torch.no_grad(), state.set(inside=True), private.no_torch_function():
        for key, own in terms.items():
            leaf, first = leaves[key], own[0]._value.layout
            layout = (now := layout_or_none(leaf)) and now.reduced.replace(dtype=first.dtype)
            if layout and not state.sync and all(x._value.layout is first for x in own) and first.home == layout.home:
                layout = first
            if (old := layout_or_none(leaf.grad)) and old is not layout:  # as `no_sync` has left it
                own.append(leaf.grad)
                leaf.grad = None
            if len(own) == 1 and first is layout:
                grads[key] = own[0]
            else:
                forms[key] = layout, vars(leaf).get("_reduction", (0, None))[1]
        if forms:
            grads |= zip(forms, summing([terms[key] for key in forms], list(forms.values())))
        for key, grad in grads.items():
            if (leaf := leaves[key]).grad is None:
                leaf.grad = grad
            else:
                leaf.grad.add_(grad)


def stacked(results: Sequence[torch.Tensor]) -> torch.Tensor:
    """Losses come as a plain tensor, which one rank alone may read."""
    with torch.no_grad(), state.set(inside=True):
        joined = torch.stack(list(results))
        return joined if joined.ndim > 1 else move(joined, None, REQUEST)
