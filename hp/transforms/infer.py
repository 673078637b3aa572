"""infer: the layouts that a function gives, without data."""

from collections.abc import Callable
from typing import Any

import torch

from hp import trees
from hp.layout import Dim, Layout
from hp.runtime.tensor import layout_or_none
from hp.transforms.guessing import Guessing


def _run(fn: Callable[..., Any], args: Any, number: int) -> tuple[Any, bool]:
    policy = Guessing(number)
    inputs = policy.with_blanks(args)
    meshes = [layout.mesh for layout in map(layout_or_none, trees.leaves(inputs)) if layout]
    if meshes:
        policy.meta.device = meshes[0].device

    def layout(x: torch.Tensor) -> Layout | None:
        found = layout_or_none(x)
        return found.fetched if found else Layout.replicated(meshes[0], x.shape, x.dtype) if meshes else None

    try:
        with policy.tracing():
            return trees.map_tensors(layout, fn(*inputs)), policy.guessed
    finally:
        policy.tracer.stand_ins.retire()


def _common(a: Any, b: Any) -> Any:
    if not isinstance(a, Layout):
        return a if a == b else None
    unknown = lambda x, y: Dim([x.contiguous()[0]._replace(size=x.size if x.size == y.size else None)])
    return a.replace(dims=[x if x == y else unknown(x, y) for x, y in zip(a.dims, b.dims)])


def infer(fn: Callable[..., Any], *layouts: Any) -> Any:
    """The layouts of `fn`'s results, for arguments of these layouts. Needs no data and no process group.

    >>> mesh = hp.Mesh((512, 8), ("dp", "tp"), backend="abstract")
    >>> x, w = hp.Layout(mesh, (4096, 64), hp.P("dp")), hp.Layout(mesh, (64, 256), hp.P(None, "tp"))
    >>> hp.infer(lambda x, w: (x @ w).relu(), x, w)
    f32[4096@dp, 256@tp]

    The arguments are trees, in which anything but a Layout passes as it is. A size that depends on data is None.
    """
    first, guessed = _run(fn, layouts, 2)
    if not guessed:
        return first
    second, _ = _run(fn, layouts, 3)
    return trees.unflatten(
        first, [_common(a, b) for a, b in zip(trees.leaves(first), trees.leaves(second), strict=True)]
    )
