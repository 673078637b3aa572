"""Reductions that can't stay pending. Across a split dim they reduce a small summary, never the tensor."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Coords, Dim, Layout
from hp.ops.factors import Factors, Here, Run, Steps, dims
from hp.ops.locate import locate, positions
from hp.ops.rules.reduce import reduced_dims, reduction
from hp.ops.rules.slabs import mapped, slabs, summary, sums
from hp.ops.schema import results, schema_of
from hp.ops.table import decompose, rule

Tensor = torch.Tensor
_COMBINE: dict[str, Any] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


def crosses(x: Layout, over: Iterable[int]) -> bool:
    """Whether work along these dims spans ranks."""
    return x.numel > 0 and any(x.dims[d].axes for d in over)


def settled(run: Run, x: Tensor) -> Tensor:
    return run.move(x, run.layout(x).reduced)


def dense_call(here: Here, *shards: Any, **changes: Any) -> Any:
    """For kernels that take contiguity for granted: a shard cut from a whole tensor may be a strided view."""
    return here.call(*(shard if shard is None else shard.contiguous() for shard in shards), **changes)


def check_floating(op: Op, x: Layout) -> None:
    if not x.dtype.is_floating_point:  # the meta kernels let this through
        raise NotImplementedError(f'"{schema_of(op).name}" not implemented for {x.dtype}')


def whole_index(dim: Dim, coords: Coords, local: Tensor) -> Tensor:
    """The indices in the whole dim of some in a rank's shard, which isn't empty."""
    index, step = torch.zeros_like(local), 1
    for factor in reversed(dim):
        start, stop = factor.span(coords)
        index = index + (local % (stop - start) + start) * step
        local, step = local // (stop - start), step * factor.size
    return index


def _sum_of_exps(run: Run, x: Tensor, shift: Tensor, over: list[int]) -> Tensor:
    return settled(run, sums(run, lambda x, shift: [(x - shift).exp_()], 1, over, x, shift))[0]


@rule("_softmax _log_softmax _safe_softmax")
def softmax(x: Layout, dim: int, *, op: Op, out: Any, half_to_float: bool = False) -> Factors | Steps:
    name, names, over = schema_of(op).name, dims(x), reduced_dims(x, dim)
    if not crosses(x, over):
        return Factors([names], [names], whole=names[dim])
    check_floating(op, x.replace(dtype=out.dtype))

    def formula(x: Tensor, largest: Tensor, total: Tensor) -> Tensor:
        shifted = x - largest
        return shifted.sub_(total.log()) if name == "_log_softmax" else shifted.exp_().div_(total)

    def steps(run: Run, x: Tensor) -> Tensor:
        x = settled(run, x).to(out.dtype)
        largest = settled(run, x.amax(dim, keepdim=True))
        if name != "_log_softmax" and x.dtype.itemsize >= 4:  # the result can hold the exps, so they are taken once
            result = (x - largest).exp_()
            result.div_(result.sum(dim, keepdim=True))
        else:
            result = mapped(run, formula, x, largest, _sum_of_exps(run, x, largest, over))
        return result.masked_fill_(largest == -math.inf, 0) if name == "_safe_softmax" else result

    return Steps(steps)


@rule("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(grad: Layout, output: Layout, dim: int, *, op: Op) -> Factors | Steps:
    names, over, is_log = dims(output), reduced_dims(output, dim), "log" in schema_of(op).name
    if not any(crosses(x, over) for x in (grad, output)):
        return Factors([names, names], [names], whole=names[dim])

    def formula(grad: Tensor, y: Tensor, total: Tensor) -> Tensor:
        return torch.addcmul(grad, y.exp(), total, value=-1) if is_log else y * (grad - total)

    def steps(run: Run, grad: Tensor, y: Tensor) -> Tensor:
        if run.layout(y).split_axes:
            grad = run.move(grad, run.layout(y).reduced.replace(dtype=grad.dtype))
        if is_log:
            total = sums(run, lambda grad: [grad], 1, over, grad)
        else:
            total = sums(run, lambda grad, y: [grad * y], 1, over, grad, y)
        return mapped(run, formula, grad, y, settled(run, total)[0])

    return Steps(steps)


@rule("logsumexp")
def logsumexp(x: Layout, dim: Any, keepdim: bool, *, out: Any) -> Factors | Steps:
    over = reduced_dims(x, dim)
    if not crosses(x, over):
        return reduction(x, over, keepdim, whole=dims(x)[over])

    def steps(run: Run, x: Tensor) -> Tensor:
        x = settled(run, x).to(out.dtype)
        shift = x.real.amax(over, keepdim=True).nan_to_num(0, 0, 0)
        total = _sum_of_exps(run, x, shift, over).log() + shift
        return total if keepdim else total.squeeze(over)

    return Steps(steps)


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
    if x.dtype.is_complex or (x.dtype == torch.bool and name.startswith("arg")):
        raise RuntimeError(f"{name}(): does not support {x.dtype} input")
    flat = Dim.flatten(x.dims[d] for d in over)

    def first(here: Here, shard: Tensor, best: Tensor) -> Tensor:
        if not shard.numel():
            return shard.new_full(here.shape, x.numel, dtype=torch.int64)
        # A shard keeps the order of the whole, so its first extreme is the rank's first.
        row, along = (shard, over[0]) if len(over) == 1 else (shard.reshape(-1), 0)
        own, local = (torch.max if name.endswith("max") else torch.min)(row, along, keepdim=True)
        index = whole_index(flat, here.coords, local.view(here.shape))
        return index.where((own == best) | own.isnan(), x.numel)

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

    def kernel(here: Here, index: Tensor, terms: Tensor | None) -> Tensor:
        counts = index.new_zeros(here.shape, dtype=dtype)
        each = counts.new_ones(()).expand(index.shape) if terms is None else terms
        for bins, amounts in zip(slabs(index, 0), slabs(each, 0)):
            counts.index_add_(0, bins.long(), amounts.to(dtype))
        return counts

    def steps(run: Run, index: Tensor, terms: Tensor | None) -> Tensor:
        low, high = run.read(torch.stack(index.aminmax()))
        if low < 0:
            raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
        counts = Layout.of(x.mesh, [Dim.whole(max(high + 1, minlength))], dtype, dict.fromkeys(along.axes, "sum"))
        operands = (t if t is None else run.move(t, along.replace(dtype=t.dtype)) for t in (index, terms))
        return run.local(kernel, counts, *operands)

    return Steps(steps)


decompose("renorm.default")
