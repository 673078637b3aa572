"""Reductions that can stay pending: each rank reduces its own part."""

import math
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Steps, dims, wrap_dim
from hp.ops.schema import schema_of
from hp.ops.table import rule

_KINDS = {"sum": "sum", "nansum": "sum", "count_nonzero": "sum", "prod": "prod"}
_KINDS |= {"amax": "max", "max": "max", "any": "max", "amin": "min", "min": "min", "all": "min"}
_KINDS |= {"_is_any_true": "max", "_is_all_true": "min"}


def reduced_dims(x: Layout, dim: Any) -> list[int]:
    """The dims that a `dim` argument means: all of them, if it is absent or empty."""
    if dim is None or dim == [] or not x.ndim:
        return list(range(x.ndim))
    return [wrap_dim(d, x.ndim) for d in (dim if isinstance(dim, list | tuple) else [dim])]


def reduction(x: Layout, over: list[int], keepdim: bool, results: int = 1, **options: Any) -> Factors:
    kept = [None if d in over else name for d, name in enumerate(dims(x)) if keepdim or d not in over]
    return Factors([dims(x)], [kept] * results, **options)


@rule("sum nansum count_nonzero prod amax amin max.default min.default any all _is_any_true _is_all_true")
def reduce(x: Layout, dim: Any = None, keepdim: bool = False, *, op: Op, out: Any) -> Factors:
    name = schema_of(op).name
    over = [] if dim == [] and name in ("any", "all") else reduced_dims(x, dim)
    commutes = name not in ("nansum", "count_nonzero", "any", "all")
    return reduction(x, over, keepdim, reduce=_KINDS[name], passes=_KINDS[name] if commutes else ())


@rule("mean")
def mean(x: Layout, dim: Any = None, keepdim: bool = False) -> Factors:
    over = reduced_dims(x, dim)
    count = math.prod(x.shape[d] for d in over)

    def kernel(here: Here, shard: torch.Tensor) -> torch.Tensor:
        mine = math.prod(shard.shape[d] for d in over)
        return here.call(shard) if mine == count else here.call(shard) * (mine / count)

    # The mean of nothing is NaN, which every rank must compute.
    return reduction(x, over, keepdim, passes="sum", kernel=kernel, skip_empty=count > 0)


@rule("_local_scalar_dense")
def item(x: Layout) -> Steps:
    return Steps(lambda run, x: run.read(x.reshape(())))


@rule("equal")
def equal(a: Layout, b: Layout) -> Steps:
    return Steps(lambda run, x, y: a.shape == b.shape and run.read((x == y).all()))


@rule("allclose")
def allclose(a: Layout, b: Layout, rtol: float, atol: float, equal_nan: bool) -> Steps:
    return Steps(lambda run, x, y: run.read(torch.isclose(x, y, rtol, atol, equal_nan).all()))


@rule("is_same_size")
def is_same_size(a: Layout, b: Layout) -> Steps:
    return Steps(lambda *_: a.shape == b.shape)


@rule("_has_same_storage_numel")
def has_same_storage_numel(a: Layout, b: Layout) -> Steps:
    """Forward-mode autograd asks this before it uses a tangent as it is. For a view's tangent it insists on yes."""
    return Steps(lambda *_: a.shape == b.shape)
