"""Normalizations. Where the dims that they average over are split, the averages are reduced."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp.compat import patches
from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Run, Steps, dims, wrap_dim
from hp.ops.meta import STATIC_MENDS
from hp.ops.rules.helpers.forms import check_floating, crosses, dense_call, settled
from hp.ops.rules.helpers.slabs import beside, mapped, sums, widened
from hp.ops.schema import Kwargs, schema_of
from hp.ops.table import decompose, rule

aten = torch.ops.aten
Tensor = torch.Tensor
# `means(formula, count, x, *others)`: as `slabs.sums`, but the means, reduced in one collective and fit to broadcast.
Means = Callable[..., Sequence[Tensor]]


def _means_over(run: Run, over: list[int]) -> Means:
    def means(formula: Any, count: int, x: Tensor, *others: Any) -> Sequence[Tensor]:
        totals = settled(run, sums(run, formula, count, over, x, *others))
        return (totals / math.prod(x.shape[d] for d in over)).unbind()

    return means


def _moments(x: Tensor, means: Means) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    (mean,) = means(lambda x: [x], 1, x)
    return mean, means(lambda x, mean: [(x - mean).square()], 1, x, mean)[0]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalized(x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Any = None, bias: Any = None) -> Tensor:
    return _affine((x if mean is None else x - mean) * rstd, weight, bias)


def _grad_terms(x: Tensor, grad: Tensor, mean: Tensor | None, rstd: Tensor, weight: Any = None) -> list[Tensor]:
    """Their means give the input's gradient. Without the weight, their sums are those of the weight and the bias."""
    grad = _affine(grad, weight)
    return [grad * _normalized(x, mean, rstd), grad]


def _input_grad(x: Tensor, grad: Tensor, mean: Any, rstd: Tensor, weight: Any, slope: Any, shift: Any = None) -> Tensor:
    grad = _affine(grad, weight) - _normalized(x, mean, rstd) * slope
    return (grad if shift is None else grad - shift) * rstd


def _grads(run: Run, mask: Sequence[bool], means: Means, over: list[int], operands: list[Any]) -> Any:
    """For the input, and for the parameters, which are summed `over` some dims. The operands are `_grad_terms`'s."""
    x, grad, mean, rstd, weight = operands = beside(run, *operands)
    count = 1 if mean is None else 2  # an RMS norm has neither a mean nor a bias
    terms = lambda *wide: _grad_terms(*wide)[:count]
    summed = sums(run, terms, count, over, x, grad, mean, rstd) if any(mask[1:]) else x
    return _masked(
        mask,
        lambda: mapped(run, _input_grad, *operands, *means(terms, count, *operands)),
        *(lambda k=k: summed[k].view([n for d, n in enumerate(x.shape) if d not in over]) for k in range(count)),
    )


def _masked(mask: Sequence[bool], *makers: Callable[[], Tensor]) -> tuple[Tensor | None, ...]:
    return tuple(make() if wanted else None for wanted, make in zip(mask, makers))


def _others(x: Any) -> list[int]:
    """The dims apart from the channels'."""
    return [0, *range(2, x.ndim)]


def _update(running: Sequence[Any], momentum: float, mean: Tensor, var: Tensor, count: Any) -> None:
    """Move the running mean and variance, where there are any, towards those of `count` values."""
    for old, new in zip(running, (mean, var * count / (count - 1))):
        if old is not None:
            old.copy_(widened(old) * (1 - momentum) + new.view(old.shape) * momentum)


def _by_channel(x: Tensor, *vectors: Any) -> list[Any]:
    return [v if v is None else v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors]


def _check_parameters(op: Op, x: Layout, *parameters: Layout | None) -> None:
    check_floating(op, x)
    dtypes = {p.dtype for p in parameters if p}
    if not (dtypes <= {x.dtype} or (x.dtype.itemsize == 2 and dtypes == {torch.float32})):
        raise RuntimeError(f"expected parameters of the input's dtype, {x.dtype}, but found {dtypes}")


@rule("native_layer_norm _fused_rms_norm.default")
def layer_norm(x: Layout, normalized_shape: Sequence[int], *, op: Op, operands: list[Any]) -> Factors | Steps:
    lead, names, rms = x.ndim - len(normalized_shape), dims(x), op is not aten.native_layer_norm.default
    over, rows = list(range(lead, x.ndim)), [*names[:lead], *[None] * len(normalized_shape)]
    if not crosses(x, over):
        return Factors([rows, *[None] * len(operands[1:])], [rows] * (2 if rms else 3))
    if not rms:
        _check_parameters(op, *operands)

    def steps(run: Run, *tensors: Tensor) -> Any:
        x, *parameters = beside(run, *tensors)
        means, eps = _means_over(run, over), run.bound["eps"]
        mean, var = (None, means(lambda x: [x * x], 1, x)[0]) if rms else _moments(x, means)
        rstd = (var + (torch.finfo(var.dtype).eps if eps is None else eps)).rsqrt()
        result = mapped(run, _normalized, x, mean, rstd, *parameters)
        return (result, rstd) if rms else (result, mean, rstd)

    return Steps(steps)


@rule("native_layer_norm_backward _fused_rms_norm_backward")
def layer_norm_backward(
    grad: Layout, x: Layout, normalized_shape: Sequence[int], *, output_mask: Sequence[bool], bias: Any = None
) -> Factors | Steps:
    lead, names, rms = x.ndim - len(normalized_shape), dims(x), len(output_mask) == 2
    over, rows = list(range(lead, x.ndim)), [*names[:lead], *[None] * len(normalized_shape)]
    if bias and bias.axes:  # it is there only for its shape, so it isn't gathered
        blank = lambda here, shard: shard.new_empty(here.shape)
        return Steps(lambda run, *tensors: run.call(bias=run.local(blank, bias.whole, tensors[-1])))
    if not crosses(x, over):
        parameters = [None] * (1 if rms else 2)
        return Factors([rows] * (3 if rms else 4) + parameters, [rows, *parameters], like=x, kernel=dense_call)

    def steps(run: Run, grad: Tensor, x: Tensor, *_: Any) -> Any:
        operands = [x, grad, *map(run.bound.get, ("mean", "rstd", "weight"))]
        return _grads(run, output_mask, _means_over(run, over), list(range(lead)), operands)

    return Steps(steps)


def _by_group(x: Layout, group: int, ins: str, outs: str) -> Factors | None:
    """For a group norm that keeps each group on one rank. A letter a tensor: activations, statistics, parameters."""
    parts = x.dims[1].unflatten([group, x.shape[1] // group])
    if x.numel and (parts is None or parts[1].axes or crosses(x, range(2, x.ndim))):
        return None
    names = {"a": ["n", ("g", "c"), *[None] * (x.ndim - 2)], "s": ["n", "g"], "p": [("g", "c")]}

    def kernel(here: Here, *shards: Any) -> Any:
        count, channels = shards[0].shape[:2]
        return dense_call(
            here, *shards, N=count, C=channels, group=group * channels // x.shape[1] if x.shape[1] else group
        )

    sizes: Any = {"g": group, "c": x.shape[1] // group}
    return Factors([names[k] for k in ins], [names[k] for k in outs], whole="c", sizes=sizes, like=x, kernel=kernel)


def _group_means(run: Run, group: int) -> Means:
    """By way of each channel's mean, so that the activations stay where they are."""

    def means(formula: Any, count: int, x: Tensor, *others: Any) -> Sequence[Tensor]:
        each = sums(run, formula, count, range(2, x.ndim), x, *others).view(count, *x.shape[:2])
        layout = run.layout(each).reduced
        each = run.move(each, layout.without(layout.dims[2].axes))
        return [_per_channel(mean, x) for mean in each.unflatten(2, (group, -1)).mean(3) / math.prod(x.shape[2:])]

    return means


def _per_channel(statistic: Tensor, x: Tensor) -> Tensor:
    spread = statistic[:, :, None].expand(-1, -1, x.shape[1] // statistic.shape[1])
    return spread.reshape(*x.shape[:2], *[1] * (x.ndim - 2))


@rule("native_group_norm")
def group_norm(x: Layout, weight: Any, bias: Any, group: int, eps: float, *, op: Op) -> Factors | Steps:
    _check_parameters(op, x, weight, bias)

    def steps(run: Run, x: Tensor, *parameters: Tensor) -> Any:
        x, weight, bias = beside(run, x, *_by_channel(x, *parameters))
        mean, var = _moments(x, _group_means(run, group))
        rstd = (var + eps).rsqrt()
        result = mapped(run, _normalized, x, mean, rstd, weight, bias)
        return result, *(t.flatten(1)[:, :: x.shape[1] // group] for t in (mean, rstd))

    return _by_group(x, group, "app", "ass") or Steps(steps)


@rule("native_group_norm_backward")
def group_norm_backward(grad: Layout, x: Layout, *, group: int, output_mask: Sequence[bool]) -> Factors | Steps:
    def steps(run: Run, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any) -> Any:
        operands = [x, grad, _per_channel(mean, x), _per_channel(rstd, x), *_by_channel(x, weight)]
        return _grads(run, output_mask, _group_means(run, group), _others(x), operands)

    return _by_group(x, group, "aassp", "app") or Steps(steps)


def _first(bound: Kwargs, names: str, default: Any = None) -> Any:
    """The batch norms have many names for one argument."""
    return next((bound[name] for name in names.split() if name in bound), default)


@rule("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm")
@rule("_native_batch_norm_legit_functional _batch_norm_with_update _batch_norm_with_update_functional")
@rule("_batch_norm_no_update miopen_batch_norm")
def batch_norm(x: Layout, *, op: Op, bound: Kwargs, operands: list[Any], out: Any) -> Steps | None:
    """The statistics are those of the whole batch, however it is split."""
    name, over = schema_of(op).name, _others(x)
    training = bound.get("training", name in ("_batch_norm_with_update", "_batch_norm_with_update_functional"))
    functional = name in ("_native_batch_norm_legit_functional", "_batch_norm_with_update_functional")
    momentum, eps = _first(bound, "momentum exponential_average_factor"), _first(bound, "eps epsilon")
    if not x.numel or not (training or all(operands[3:] or [None])):
        return None
    _check_parameters(op, *operands)
    if any(vector and vector.numel != x.shape[1] for vector in operands[1:]):
        raise RuntimeError(f"batch_norm's weight, bias and running statistics should contain {x.shape[1]} elements")
    count = x.numel // x.shape[1]

    def steps(run: Run, x: Tensor, weight: Any, bias: Any, *running: Any) -> Any:
        running = tuple(r.clone() for r in running) if functional else running
        x, weight, bias = beside(run, x, *_by_channel(x, weight, bias))
        if training:
            mean, var = _moments(x, _means_over(run, over))
            _update(running, momentum, mean, var, count)
        else:
            mean, var = map(widened, beside(run, x, *_by_channel(x, *running))[1:])
        rstd = (var + eps).rsqrt()
        result = mapped(run, _normalized, x, mean, _affine(rstd, weight), None, bias)
        saved = [t.flatten().to(like.dtype, copy=True) for t, like in zip((mean, rstd), out[1:]) if like.numel()]
        blanks = out[1 + len(saved) : len(out) - 2 * functional]  # what only the device's own backward would read
        return result, *saved, *(x.new_zeros(t.shape, dtype=t.dtype) for t in blanks), *(running if functional else ())

    return Steps(steps)


@rule("native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward")
def batch_norm_backward(*, bound: Kwargs) -> Steps | None:
    training, over = _first(bound, "train update", True), _others(bound["input"])

    def steps(run: Run, *_: Any) -> Any:
        given = run.bound
        names = ("save_mean", "save_invstd save_var") if training else ("running_mean", "running_var")
        vectors = _by_channel(given["input"], *(_first(given, name) for name in (*names, "weight")))
        x, grad, mean, rstd, weight = beside(run, given["input"], _first(given, "grad_out grad_output"), *vectors)
        rstd = rstd if training else (widened(rstd) + _first(given, "eps epsilon")).rsqrt()
        totals, mask = sums(run, _grad_terms, 2, over, x, grad, mean, rstd), given.get("output_mask", [True] * 3)
        if training and mask[0]:  # the parameters' gradients are the very sums that the input's needs
            totals = settled(run, totals)

        def input_grad() -> Tensor:
            if not training:
                return mapped(run, torch.mul, grad, _affine(widened(rstd), weight))
            slope, shift = _affine(totals / (x.numel() // x.shape[1]), weight)
            return mapped(run, _input_grad, x, grad, mean, rstd, weight, slope, shift)

        return _masked(mask, input_grad, totals[0].flatten, totals[1].flatten)

    return Steps(steps) if bound["input"].numel else None


@rule("_weight_norm_interface")
def weight_norm(v: Layout, g: Layout, dim: int, *, out: Any) -> Steps:
    over = [d for d in range(v.ndim) if d != wrap_dim(dim, v.ndim)]

    def steps(run: Run, v: Tensor, g: Tensor) -> Any:
        v, g = map(widened, beside(run, v, g.reshape([1 if d in over else n for d, n in enumerate(v.shape)])))
        norms = torch.linalg.vector_norm(v, dim=over, keepdim=True) if over else v.abs()
        return v * (g / norms), norms.view(out[1].shape)

    return Steps(steps)


@rule("_weight_norm_interface_backward")
def weight_norm_backward(grad: Layout, v: Layout, g: Layout, dim: int) -> Steps:
    over = [d for d in range(v.ndim) if d != wrap_dim(dim, v.ndim)]
    shape = [1 if d in over else n for d, n in enumerate(v.shape)]

    def steps(run: Run, grad: Tensor, v: Tensor, *vectors: Tensor) -> Any:
        v, grad, gain, norms = map(widened, beside(run, v, grad, *(t.reshape(shape) for t in vectors)))
        along = ((grad * v).sum(over) if over else grad * v).view(shape) / norms
        return (grad - v * (along / norms)) * (gain / norms), along.view(g.shape)

    return Steps(steps)


decompose("renorm.default")


def _mend_statistics(out: Any, bound: Kwargs) -> Any:
    """On the CPU the saved statistics have the parameters' dtype, and a batch norm saves none in eval mode."""
    if out[0].device.type != "cpu":
        return out
    names = ("weight", "bias", "running_mean", "input")
    dtype = next(bound[name].dtype for name in names if bound.get(name) is not None)
    saved = (t.new_empty(t.shape if bound.get("training", True) else 0, dtype=dtype) for t in out[1:3])
    return out[0], *saved, *out[3:]


for _name in "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit".split():
    STATIC_MENDS[getattr(aten, _name).default] = _mend_statistics
# Some versions' meta kernel gives the input's gradient the parameters' dtype.
STATIC_MENDS[aten.native_group_norm_backward.default] = lambda out, bound: (
    out[0] if out[0] is None else out[0].to(bound["input"].dtype),
    *out[1:],
)


# The parts from which torch builds SyncBatchNorm. Each sees the whole batch, however it is split.


@rule("batch_norm_stats batch_norm_update_stats")
def statistics(x: Layout, *, op: Op) -> Steps | None:
    def steps(run: Run, x: Tensor, *running: Any) -> tuple[Tensor, Tensor]:
        mean, var = (t.flatten() for t in _moments(x, _means_over(run, _others(x))))
        if op is aten.batch_norm_stats.default:
            spread = var + run.bound["eps"]
            return mean, spread.rsqrt().where(spread != 0, 0)
        _update(running, run.bound["momentum"], mean, var, x.numel() // x.shape[1])
        return mean, var

    return Steps(steps) if x.numel else None


@rule("batch_norm_gather_stats batch_norm_gather_stats_with_counts")
def pooled_statistics(*, eps: float) -> Steps:
    """From those of several batches, a row for each. The input only gives the dtype."""

    def steps(run: Run, x: Tensor, means: Tensor, invstds: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        counts = run.bound["counts"] if "counts" in run.bound else means.new_full((len(means),), run.bound["count"])
        counts = counts.to(means.dtype)[:, None]
        total = counts.sum()
        mean = (means * counts).sum(0) / total
        var = ((invstds.pow(-2) - eps + (means - mean).square()) * counts).sum(0) / total
        _update(rest[:2], run.bound["momentum"], mean, var, total)
        return mean, (var + eps).rsqrt()

    return Steps(steps)


@rule("batch_norm_elemt")
def normalize() -> Steps:
    def steps(run: Run, x: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor) -> Tensor:
        return mapped(run, _normalized, x, *_by_channel(x, mean, invstd, weight, bias))

    return Steps(steps)


@rule("batch_norm_backward_reduce")
def gradient_sums(*, input_g: bool, weight_g: bool, bias_g: bool) -> Steps:
    def steps(run: Run, grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Any) -> Any:
        terms = lambda x, grad, mean: [grad, grad * (x - mean)]
        total, along = sums(run, terms, 2, _others(x), x, grad, *_by_channel(x, mean)).flatten(1)
        for_input = (total, along) if input_g else (None, None)
        return *for_input, along * invstd if weight_g else None, total if bias_g else None

    return Steps(steps)


@rule("batch_norm_backward_elemt")
def input_gradient() -> Steps:
    def formula(x: Tensor, grad: Tensor, mean: Tensor, slope: Tensor, shift: Tensor, gain: Tensor) -> Tensor:
        return (grad - (x - mean) * slope - shift) * gain

    def steps(run: Run, grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Any, *rest: Tensor) -> Tensor:
        total, along, count = rest[0], rest[1], rest[2].sum()
        gain = invstd if weight is None else invstd * weight
        return mapped(
            run, formula, x, grad, *_by_channel(x, mean, along * invstd.square() / count, total / count, gain)
        )

    return Steps(steps)


def _two_statistics(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32)) for _ in range(2))


def _sums_shapes(grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Any, *wanted: bool) -> Any:
    models = zip((mean, mean, weight, weight), (wanted[0], *wanted))
    return tuple(model.new_empty(x.shape[1]) if is_wanted else None for model, is_wanted in models)


for _name in "stats update_stats gather_stats gather_stats_with_counts".split():
    patches.give_meta_kernel(getattr(aten, f"batch_norm_{_name}").default, _two_statistics)
patches.give_meta_kernel(aten.batch_norm_elemt.default, lambda x, *_: torch.empty_like(x))
patches.give_meta_kernel(aten.batch_norm_backward_reduce.default, _sums_shapes)
patches.give_meta_kernel(aten.batch_norm_backward_elemt.default, lambda grad, x, *_: torch.empty_like(x))
