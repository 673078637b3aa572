"""Reductions that can't stay pending. Across a split dim they reduce a small summary, never the tensor."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from hp._torch import Op
from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Run, Steps, dims
from hp.ops.locate import locate, positions
from hp.ops.rules.reduce import reduced_dims, reduction
from hp.ops.schema import results, schema_of
from hp.ops.table import decompose, rule

Tensor = torch.Tensor


def crosses(x: Layout, over: Iterable[int]) -> bool:
    """Whether work along these dims spans ranks."""
    return x.numel > 0 and any(x.dims[d].axes for d in over)


def widened(x: Tensor) -> Tensor:
    """In the precision that torch's kernels accumulate in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def settled(run: Run, x: Tensor) -> Tensor:
    return run.move(x, run.layout(x).reduced)


def dense_call(here: Here, *shards: Any, **changes: Any) -> Any:
    """For kernels that take contiguity for granted: a shard cut from a whole tensor may be a strided view."""
    return here.call(*(shard if shard is None else shard.contiguous() for shard in shards), **changes)


def check_floating(op: Op, x: Layout) -> None:
    if not x.dtype.is_floating_point:  # the meta kernels let this through
        raise NotImplementedError(f'"{schema_of(op).name}" not implemented for {x.dtype}')


def summary(x: Layout, over: list[int], kind: str, dtype: torch.dtype) -> Layout:
    """The layout of each rank's own reduction of its shard, with the dims kept."""
    kept = [Dim.whole(1) if d in over else dim for d, dim in enumerate(x.dims)]
    return Layout.of(x.mesh, kept, dtype, {axis: kind for d in over for axis in x.dims[d].axes})


@rule("_softmax _log_softmax _safe_softmax")
def softmax(x: Layout, dim: int, *, op: Op, out: Any, half_to_float: bool = False) -> Factors | Steps:
    name, names = schema_of(op).name, dims(x)
    if not crosses(x, reduced_dims(x, dim)):
        return Factors([names], [names], whole=names[dim])
    check_floating(op, x.replace(dtype=out.dtype))

    def steps(run: Run, x: Tensor) -> Tensor:
        x = widened(settled(run, x).to(out.dtype))
        largest = x.amax(dim, keepdim=True)
        shifted = x - largest
        if name == "_log_softmax":
            return shifted.sub_(shifted.exp().sum(dim, keepdim=True).log())
        weights = shifted.exp_().div_(shifted.sum(dim, keepdim=True))
        return weights.masked_fill_(largest == -math.inf, 0) if name == "_safe_softmax" else weights

    return Steps(steps)


@rule("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(grad: Layout, output: Layout, dim: int, *, op: Op) -> Factors | Steps:
    names = dims(output)
    if not any(crosses(x, reduced_dims(x, dim)) for x in (grad, output)):
        return Factors([names, names], [names], whole=names[dim])

    def steps(run: Run, grad: Tensor, y: Tensor) -> Tensor:
        if run.layout(y).split_axes:
            grad = run.move(grad, run.layout(y).reduced.replace(dtype=grad.dtype))
        grad, y = widened(grad), widened(y)
        if "log" in schema_of(op).name:
            return torch.addcmul(grad, y.exp(), grad.sum(dim, keepdim=True), value=-1)
        return y * (grad - (grad * y).sum(dim, keepdim=True))

    return Steps(steps)


@rule("logsumexp")
def logsumexp(x: Layout, dim: Any, keepdim: bool, *, out: Any) -> Factors | Steps:
    over = reduced_dims(x, dim)
    if not crosses(x, over):
        return reduction(x, over, keepdim, whole=dims(x)[over])

    def steps(run: Run, x: Tensor) -> Tensor:
        x = widened(settled(run, x).to(out.dtype))
        shift = x.real.amax(over, keepdim=True).nan_to_num(0, 0, 0)
        total = (x - shift).exp_().sum(over, keepdim=True).log() + shift
        return total if keepdim else total.squeeze(over)

    return Steps(steps)


@rule("var std var_mean std_mean")
def variance(x: Layout, dim: Any, correction: Any, keepdim: bool, *, op: Op, out: Any) -> Factors | Steps:
    name, over = schema_of(op).name, reduced_dims(x, dim)
    if not crosses(x, over):
        return reduction(x, over, keepdim, len(results(out)), whole=dims(x)[over])
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise RuntimeError(f"{name} only supports floating point and complex dtypes")
    freedom = max(math.prod(x.shape[d] for d in over) - (1 if correction is None else correction), 0)

    def steps(run: Run, x: Tensor) -> Any:
        x = widened(settled(run, x))
        mean = settled(run, x.mean(over, keepdim=True))
        # The squares are taken about the mean, and what rounding left of the mean is taken out too.
        centered = x - mean
        sums = [(centered * centered.conj()).sum(over, keepdim), centered.sum(over, keepdim)]
        squares, rest = settled(run, torch.stack(sums))
        spread = (squares.real - rest.abs().square() / (x.numel() // mean.numel())).clamp_min(0) / freedom
        spread = spread.sqrt() if name.startswith("std") else spread
        return (spread, mean if keepdim else mean.squeeze(over)) if name.endswith("mean") else spread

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
        norm = torch.linalg.vector_norm(shard.to(wide), p, over, keepdim=True)
        return norm**power if power else norm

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
    if x.dtype.is_complex or (x.dtype == torch.bool and name.startswith("arg")):
        raise RuntimeError(f"{name}(): does not support {x.dtype} input")

    def first(here: Here, shard: Tensor, best: Tensor) -> Tensor:
        if not shard.numel():
            return shard.new_full(here.shape, x.numel, dtype=torch.int64)
        index: Any = 0
        for d in over:
            along = positions(x.dims[d], here.coords, shard.device)
            index = index * x.shape[d] + along.view(-1, *[1] * (x.ndim - 1 - d))
        return index.where((shard == best) | shard.isnan(), x.numel).amin(over, keepdim=True)

    def steps(run: Run, shards: Tensor) -> Any:
        shards = settled(run, shards)
        best = settled(run, (torch.amax if name.endswith("max") else torch.amin)(shards, over, keepdim=True))
        index = run.local(first, summary(x, over, "min", torch.int64), shards, best)
        best, index = (t if keepdim else t.squeeze(over) for t in (best, index))
        return index if name.startswith("arg") else (best, index)

    return Steps(steps)


@rule("aminmax _aminmax")
def aminmax(x: Layout, dim: int | None = None, keepdim: bool = False) -> Steps:
    over = reduced_dims(x, dim)
    return Steps(lambda run, x: (x.amin(over, keepdim), x.amax(over, keepdim)))


@rule("trace")
def trace(x: Layout) -> Factors:
    def kernel(here: Here, shard: Tensor) -> Tensor:
        rows, columns = here.ins[0].dims
        column, mine = locate(columns, here.coords, positions(rows, here.coords, shard.device))
        return shard.gather(1, (column * mine)[:, None])[:, 0].masked_fill(~mine, 0).sum()

    if x.dtype == torch.bool and x.mesh.device.type == "cpu":
        raise NotImplementedError('"trace" not implemented for torch.bool')
    return Factors("i j ->", passes="sum", kernel=kernel if x.numel else None)


@rule("histc")
def histc(x: Layout, bins: int, min: Any, max: Any) -> Steps:
    counts = Layout.of(x.mesh, [Dim.whole(bins)], x.dtype, dict.fromkeys(x.split_axes, "sum"))

    def steps(run: Run, x: Tensor) -> Tensor:
        x = settled(run, x)
        low, high = run.read(torch.stack(x.aminmax())) if min == max and x.numel() else (min, max)
        return run.local(lambda here, shard: here.call(shard, min=low, max=high), counts, x)

    return Steps(steps)


@rule("bincount")
def bincount(x: Layout, weights: Layout | None, minlength: int) -> Steps | None:
    integral = not (x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.bool)
    if not (x.ndim == 1 and x.numel and integral and minlength >= 0 and (weights or x).shape == x.shape):
        return None  # torch refuses it, or there is nothing to count
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    along = (x if x.split_axes else weights or x).reduced

    def kernel(here: Here, index: Tensor, terms: Tensor) -> Tensor:
        return terms.new_zeros(here.shape, dtype=dtype).index_add_(0, index.long(), terms.to(dtype))

    def steps(run: Run, index: Tensor, terms: Tensor | None) -> Tensor:
        low, high = run.read(torch.stack(index.aminmax()))
        if low < 0:
            raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
        counts = Layout.of(x.mesh, [Dim.whole(max(high + 1, minlength))], dtype, dict.fromkeys(along.axes, "sum"))
        operands = index, torch.ones_like(index) if terms is None else terms
        return run.local(kernel, counts, *(run.move(t, along.replace(dtype=t.dtype)) for t in operands))

    return Steps(steps)


decompose("renorm.default")
