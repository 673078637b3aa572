"""Reductions. Across a split dim each rank reduces its own part, and only that summary travels, or stays pending."""

import math
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Run, Steps, dims
from hp.ops.rules.helpers.forms import crosses, reduced_dims, reduction, settled
from hp.ops.rules.helpers.locate import locate, positions, whole_index
from hp.ops.rules.helpers.slabs import slabs, summary, sums
from hp.ops.schema import results, schema_of
from hp.ops.table import rule

Tensor = torch.Tensor
_KINDS = {"sum": "sum", "nansum": "sum", "count_nonzero": "sum", "prod": "prod"}
_KINDS |= {"amax": "max", "max": "max", "any": "max", "amin": "min", "min": "min", "all": "min"}
_KINDS |= {"_is_any_true": "max", "_is_all_true": "min"}
_COMBINE: dict[str, Any] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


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

    def kernel(here: Here, shard: Tensor) -> Tensor:
        mine = math.prod(shard.shape[d] for d in over)
        return here.call(shard) if mine == count else here.call(shard) * (mine / count)

    # The mean of nothing is NaN, which every rank must compute.
    return reduction(x, over, keepdim, passes="sum", kernel=kernel, skip_empty=count > 0)


@rule("trace")
def trace(x: Layout) -> Factors:
    def kernel(here: Here, shard: Tensor) -> Tensor:
        rows, columns = here.ins[0].dims
        column, mine = locate(columns, here.coords, positions(rows, here.coords, shard.device))
        return shard.gather(1, (column * mine)[:, None])[:, 0].masked_fill(~mine, 0).sum()

    if x.dtype == torch.bool and x.mesh.device.type == "cpu":
        raise NotImplementedError('"trace" not implemented for torch.bool')
    return Factors("i j ->", passes="sum", kernel=kernel if x.numel else None)


@rule("var std var_mean std_mean")
def variance(x: Layout, dim: Any, correction: Any, keepdim: bool, *, op: Op, out: Any) -> Factors | Steps:
    name, over = schema_of(op).name, reduced_dims(x, dim)
    if not crosses(x, over):
        return reduction(x, over, keepdim, len(results(out)), whole=dims(x)[over])
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise RuntimeError(f"{name} only supports floating point and complex dtypes")
    count = math.prod(x.shape[d] for d in over)
    freedom = max(count - (1 if correction is None else correction), 0)

    def deviations(x: Tensor, mean: Tensor) -> list[Tensor]:
        centered = x - mean
        return [centered * centered.conj(), centered]

    def steps(run: Run, x: Tensor) -> Any:
        mean = settled(run, sums(run, lambda x: [x], 1, over, x))[0] / count
        # The squares are taken about the mean, and what rounding left of the mean is taken out too.
        squares, rest = settled(run, sums(run, deviations, 2, over, x, mean))
        spread = (squares.real - rest.abs().square() / count).clamp_min(0) / freedom
        spread = spread if keepdim else spread.squeeze(over)
        spread = spread.sqrt() if name in ("std", "std_mean") else spread
        return (spread, mean if keepdim else mean.squeeze(over)) if name in ("var_mean", "std_mean") else spread

    return Steps(steps)


@rule("linalg_vector_norm linalg__powsum norm")
def vector_norm(x: Layout, p: Any, dim: Any = None, keepdim: bool = False, *, op: Op, out: Any) -> Factors | Steps:
    over, p = reduced_dims(x, dim), 2 if p is None else p
    if schema_of(op).name == "linalg__powsum":
        return reduction(x, over, keepdim)
    if not crosses(x, over):
        return reduction(x, over, keepdim, whole=dims(x)[over])
    if math.prod(x.shape[d] for d in over) == 1 and p:
        p = math.inf  # a power could overflow, and torch takes none here
    kind = "sum" if math.isfinite(p) else "max" if p > 0 else "min"
    power = p if kind == "sum" and p not in (0, 1) else None
    wide = torch.promote_types(torch.promote_types(x.dtype, out.dtype), torch.float32)

    def kernel(here: Here, shard: Tensor) -> Tensor:
        if not shard.numel():
            return shard.new_full(here.shape, math.inf if kind == "min" else 0, dtype=wide.to_real())
        d = max(over, key=lambda d: shard.shape[d])
        parts = [shard] if shard.dtype == wide else slabs(shard, d)
        norms = torch.cat([torch.linalg.vector_norm(part.to(wide), p, over, keepdim=True) for part in parts], d)
        return _COMBINE[kind](norms**power if power else norms, d, keepdim=True)

    def steps(run: Run, shards: Tensor) -> Tensor:
        total = run.local(kernel, summary(x, over, kind, wide.to_real()), settled(run, shards))
        total = total if keepdim else total.squeeze(over)
        return total ** (1 / power) if power else total

    return Steps(steps)


@rule("dist")
def dist(a: Layout, b: Layout, p: Any) -> Steps:
    return Steps(lambda run, a, b: torch.linalg.vector_norm(a - b, p))


@rule("argmax argmin max.dim min.dim")
def extreme(x: Layout, dim: int | None, keepdim: bool, *, op: Op, out: Any) -> Factors | Steps:
    """As in torch, the first of equal values wins, and NaN beats any number."""
    name, over = schema_of(op).name, reduced_dims(x, dim)
    if not crosses(x, over):
        return reduction(x, over, keepdim, len(results(out)), whole=dims(x)[over])
    largest, only_index = name in ("max", "argmax"), name in ("argmax", "argmin")
    if x.dtype.is_complex or (x.dtype == torch.bool and only_index):
        raise RuntimeError(f"{name}(): does not support {x.dtype} input")
    flat = Dim.flatten(x.dims[d] for d in over)

    def first(here: Here, shard: Tensor, best: Tensor) -> Tensor:
        if not shard.numel():
            return shard.new_full(here.shape, x.numel, dtype=torch.int64)
        # A shard keeps the order of the whole, so its first extreme is the rank's first.
        row, along = (shard, over[0]) if len(over) == 1 else (shard.reshape(-1), 0)
        own, local = (torch.max if largest else torch.min)(row, along, keepdim=True)
        index = whole_index(flat, here.coords, local.view(here.shape))
        return index.where((own == best) | own.isnan(), x.numel)

    def steps(run: Run, shards: Tensor) -> Any:
        shards = settled(run, shards)
        best = settled(run, (torch.amax if largest else torch.amin)(shards, over, keepdim=True))
        index = run.local(first, summary(x, over, "min", torch.int64), shards, best)
        best, index = (t if keepdim else t.squeeze(over) for t in (best, index))
        return index if only_index else (best, index)

    return Steps(steps)


@rule("aminmax _aminmax")
def aminmax(x: Layout, dim: int | None = None, keepdim: bool = False) -> Steps:
    over = reduced_dims(x, dim)
    return Steps(lambda run, x: (x.amin(over, keepdim), x.amax(over, keepdim)))


@rule("_local_scalar_dense")
def item(x: Layout) -> Steps:
    return Steps(lambda run, x: run.read(x.reshape(())))


@rule("equal")
def equal(a: Layout, b: Layout) -> Steps:
    return Steps(lambda run, x, y: a.shape == b.shape and run.read((x == y).all()))


@rule("allclose")
def allclose(a: Layout, b: Layout, rtol: float, atol: float, equal_nan: bool) -> Steps:
    return Steps(lambda run, x, y: run.read(torch.isclose(x, y, rtol, atol, equal_nan).all()))
