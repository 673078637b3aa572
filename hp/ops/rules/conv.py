"""Convolution and pooling. Along a split spatial dim, a rank fetches only the halo that its windows reach.

A sliding window has a wide side (the input of a convolution, the result of a transposed one) and a narrow side.
Each rank runs the op, with its own stride and padding, on a frame around its part, and keeps what it owns.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat.private import Op
from hp.layout import Coords, Dim, Layout
from hp.layout.dim import Span
from hp.ops.factors import Factors, Here, Plan
from hp.ops.rules.helpers.forms import batched, blank, fitted, in_one_piece, pending_over
from hp.ops.schema import results, schema_of
from hp.ops.solver import solve
from hp.ops.table import rule

Spans = dict[int, Span]


def _hull(*spans: Span) -> Span:
    real = [(start, stop) for start, stop in spans if stop > start] or [(0, 0)]
    return min(start for start, _ in real), max(stop for _, stop in real)


class _Slide(NamedTuple):
    """A window that slides along one split dim."""

    wide: Dim
    narrow: Dim
    extent: int
    stride: int
    padding: int
    ceil: bool

    def reach(self, narrow: Span) -> Span:
        """What these windows cover, padding included."""
        return narrow[0] * self.stride - self.padding, (narrow[1] - 1) * self.stride - self.padding + self.extent

    def reads(self, narrow: Span) -> Span:
        start, stop = self.reach(narrow) if narrow[1] > narrow[0] else (0, 0)
        return _hull((max(start, 0), min(stop, self.wide.size)))

    def touching(self, wide: Span) -> Span:
        """The windows that cover any of this span."""
        start, stop = (wide[0] + self.padding - self.extent) // self.stride, (wide[1] + self.padding - 1) // self.stride
        return _hull((max(start + 1, 0), min(stop + 1, self.narrow.size) if wide[1] > wide[0] else 0))

    def frame(self, wide: Span, narrow: Span) -> tuple[Span, Span]:
        """Both sides of a smaller run of the op, in step with the whole one, that includes these spans."""
        low, high = _hull(wide, self.reach(narrow) if narrow[1] > narrow[0] else wide)
        first = max(0, min(low, self.wide.size - self.extent)) // self.stride
        start = first * self.stride
        stop = min(self.wide.size, max(high, start + self.extent))
        count, left = divmod(stop - start + 2 * self.padding - self.extent, self.stride)
        overhangs = self.ceil and left > 0 and (count + 1) * self.stride < stop - start + self.padding
        return (start, stop), (first, first + count + 1 + overhangs)


def _cut_like(dim: Dim, model: Dim) -> Dim:
    """`dim` in one piece over the axes of `model`."""
    if dim.size == model.size:
        return model
    return in_one_piece(dim) if dim.axes == model.axes else model.contiguous(dim.size)


class _Halo(dict[int, _Slide]):
    """The slides of an op's split spatial dims, which are counted from the last."""

    def __init__(self, wide: Layout, narrow: Layout, taken: Collection[str], sizes: Sequence[int], bound: Any) -> None:
        def option(name: str, default: Sequence[int]) -> int:
            given = bound.get(name) or default
            return given[d if len(given) > 1 else 0]

        spatial, wide, narrow = range(-len(sizes), 0), wide.without(taken), narrow.without(taken)
        lead = wide if any(wide.dims[d].axes for d in spatial) else narrow
        for d in (d for d in spatial if lead.dims[d].axes and wide.shape[d] and narrow.shape[d]):
            a, b = (_cut_like(side.dims[d], in_one_piece(lead.dims[d])) for side in (wide, narrow))
            extent = option("dilation", [1]) * (sizes[d] - 1) + 1
            self[d] = _Slide(
                a, b, extent, option("stride", sizes), option("padding", [0]), bound.get("ceil_mode", False)
            )

    def _split(self, layout: Layout, span: Callable[[_Slide, Span, Span], Span]) -> Layout:
        for d, s in self.items():
            spans = (span(s, *pair) for pair in zip(s.wide[0].spans, s.narrow[0].spans))
            layout = layout.with_dim(d, Dim.windows(layout.mesh, layout.shape[d], spans, s.wide.axes))
        return layout

    def wide(self, layout: Layout, own: bool = True, halo: bool = False) -> Layout:
        """`layout` with each rank's own part of the wide side, what its own windows read, or both."""
        return self._split(layout, lambda s, w, n: _hull(w if own else (0, 0), s.reads(n)) if halo else w)

    def narrow(self, layout: Layout, own: bool = True, halo: bool = False) -> Layout:
        return self._split(layout, lambda s, w, n: _hull(n if own else (0, 0), s.touching(w)) if halo else n)

    def held(self, layout: Layout, coords: Coords) -> Spans:
        return {d: layout.dims[d][0].span(coords) for d in self}

    def frames(self, wide: Spans, narrow: Spans) -> tuple[Spans, Spans]:
        pairs = {d: s.frame(wide[d], narrow[d]) for d, s in self.items()}
        return {d: pair[0] for d, pair in pairs.items()}, {d: pair[1] for d, pair in pairs.items()}

    def output_padding(self, frame: Spans, given: Sequence[int], ndim: int) -> list[int]:
        """What makes a transposed convolution fill the frame."""
        padding = list(given) * (ndim // len(given))
        for d, s in self.items():
            padding[d] = (frame[d][1] - frame[d][0] + 2 * s.padding - s.extent) % s.stride
        return padding


def _refit(shard: torch.Tensor, have: Spans, want: Spans) -> torch.Tensor:
    return shard if have == want else fitted(shard, have, want)


def _channels(x: Layout, w: Layout, transposed: bool, groups: int) -> tuple[list[Any], ...]:
    """Names for the input, the weight and the result. Their spatial dims are left to the halo."""
    rest = [None] * (x.ndim - 2)
    inner, outer = (("g", "i"), ("g", "o")) if groups > 1 else ("i", "o")
    return ["n", inner, *rest], [*([inner, "o"] if transposed else [outer, "i"]), *rest], ["n", outer, *rest]


def _local_groups(x: torch.Tensor, y_channels: int, w: torch.Tensor, transposed: bool) -> int:
    return (y_channels if transposed else x.shape[1]) // w.shape[1]


@rule("convolution")
def convolution(x: Layout, w: Layout, bias: Layout | None, *, out: torch.Tensor, bound: dict[str, Any]) -> Plan:
    transposed, groups = bound["transposed"], bound["groups"]
    if x.dtype != w.dtype or (bias and (bias.dtype != x.dtype or bias.shape != out.shape[1:2])):
        raise RuntimeError(f"the input {x}, weight {w} and bias {bias} of a convolution don't fit together")
    xs, ws, ys = _channels(x, w, transposed, groups)
    plan = solve(Factors([xs, ws, ys[1:2]], [ys], added=[2], sizes={"g": groups}), [x, w, bias], [out])
    source, result = plan.in_layouts[0], plan.out_layouts[0]
    if transposed:
        halo = _Halo(result, x, result.axes, w.shape[2:], bound)
        source, result = halo.narrow(source, own=False, halo=True), halo.wide(result)
    else:
        halo = _Halo(x, result, result.axes, w.shape[2:], bound)
        source, result = halo.wide(source, own=False, halo=True), halo.narrow(result)

    def kernel(here: Here, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not (x.numel() and w.numel() and math.prod(here.shape)):  # an empty contraction still owes the bias
            zeros = x.new_zeros(here.shape)
            return zeros if bias is None else zeros + bias.view(-1, *[1] * (x.ndim - 2))
        have, want = halo.held(source, here.coords), halo.held(result, here.coords)
        changes: dict[str, Any] = {"groups": _local_groups(x, here.shape[1], w, transposed)}
        if transposed:
            made, fed = halo.frames(want, have)
            changes["output_padding"] = halo.output_padding(made, bound["output_padding"], x.ndim - 2)
        else:
            fed, made = halo.frames(have, want)
        return _refit(here.call(_refit(x, have, fed), w, bias, **changes), made, want)

    return Plan((source, *plan.in_layouts[1:]), (result,), kernel)


@rule("convolution_backward")
def convolution_backward(grad: Layout, x: Layout, w: Layout, *, bound: dict[str, Any]) -> Plan:
    """Split as the forward op was: the batch first, whichever gradients are asked for."""
    transposed, groups, mask = bound["transposed"], bound["groups"], bound["output_mask"]
    xs, ws, ys = _channels(x, w, transposed, groups)
    plan = solve(Factors([ys, xs, ws], [ys], sizes={"g": groups}), [grad, x, w], [blank(grad.shape, grad.dtype)])
    (own_grad, own_x, w), taken = plan.in_layouts, plan.out_layouts[0].axes
    if transposed:
        halo = _Halo(grad, x, taken, w.shape[2:], bound)
        own_grad, own_x = halo.wide(own_grad), halo.narrow(own_x)
        ins = halo.wide(own_grad, halo=True), own_x, w
    else:
        halo = _Halo(x, grad, taken, w.shape[2:], bound)
        own_grad, own_x = halo.narrow(own_grad), halo.wide(own_x)
        ins = halo.narrow(own_grad, halo=mask[0]), halo.wide(own_x, halo=mask[1]), w
    axes = {*taken, *own_x.split_axes}
    bias = own_grad.replace(dims=own_grad.dims[1:2])
    outs = pending_over(own_x, axes), pending_over(w, axes), pending_over(bias, own_grad.axes)

    def kernel(here: Here, grad: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> list[Any]:
        held_grad, held_x, my_grad, my_x = (halo.held(side, here.coords) for side in (*ins[:2], own_grad, own_x))
        mine = _refit(grad, held_grad, my_grad)
        of_bias = mine.sum([0, *range(2, grad.ndim)]) if mask[2] else None
        if not (grad.numel() and x.numel() and w.numel()):
            return [*(x.new_zeros(outs[k].local_shape(here.coords)) if mask[k] else None for k in (0, 1)), of_bias]
        changes: dict[str, Any] = {"groups": _local_groups(x, grad.shape[1], w, transposed), "bias_sizes": None}
        if transposed:
            for_grad, for_x = halo.frames(held_grad, held_x)
            changes["output_padding"] = halo.output_padding(for_grad, bound["output_padding"], x.ndim - 2)
        else:
            for_x, for_grad = halo.frames(held_x, held_grad)
        x = _refit(x, held_x, for_x)
        call = lambda grad, *wanted: here.call(grad, x, w, output_mask=[*wanted, False], **changes)
        twice = mask[1] and not transposed and held_grad != my_grad  # the halo's windows are counted by their owners
        of_x, of_w, _ = call(_refit(grad, held_grad, for_grad), mask[0], mask[1] and not twice)
        if twice:
            of_w = call(_refit(mine, my_grad, for_grad), False, True)[1]
        return [_refit(of_x, for_x, my_x) if mask[0] else None, of_w if mask[1] else None, of_bias]

    return Plan(ins, tuple(out if wanted else None for out, wanted in zip(outs, mask)), kernel)


def _rebased(indices: torch.Tensor, old: Sequence[Span], new: Sequence[Span]) -> torch.Tensor:
    """Flat indices into one block of a plane, as indices into another."""
    if old == new:
        return indices
    flat, step = torch.zeros_like(indices), 1
    for (start, stop), (low, high) in zip(reversed(old), reversed(new)):
        flat += (indices % (stop - start) + (start - low)) * step
        indices, step = indices // (stop - start), step * (high - low)
    return flat.clamp(0, step - 1)  # a dilated window of padding only has a stray index, which torch would write at


_POOLS = {"avg_pool2d": 2, "avg_pool3d": 3, "max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3}  # spatial dims


def _pooling(x: Layout, pooled: Layout, op: Op, bound: dict[str, Any]) -> tuple[Layout, Layout, _Halo, list[Span]]:
    """The two sides with the batch and channels of `x`, their halo, and the whole plane."""
    count = _POOLS[schema_of(op).name.removesuffix("_backward")]
    lead = x if x.split_axes else pooled
    wide, narrow = [side.reduced.replace(dims=[*lead.dims[:-count], *side.whole.dims[-count:]]) for side in (x, pooled)]
    sizes = list(bound["kernel_size"]) * (count // len(bound["kernel_size"]))
    return wide, narrow, _Halo(x, pooled, wide.axes, sizes, bound), [(0, size) for size in x.shape[-count:]]


def _within(plane: list[Span], frame: Spans) -> list[Span]:
    return [frame.get(d, plane[d]) for d in range(-len(plane), 0)]


@rule(*_POOLS)
def pool(x: Layout, *, op: Op, out: Any, bound: dict[str, Any]) -> Plan:
    source, result, halo, plane = _pooling(x, Layout.replicated(x.mesh, results(out)[0].shape, x.dtype), op, bound)
    source, result = halo.wide(source, own=False, halo=True), halo.narrow(result)

    def kernel(here: Here, x: torch.Tensor) -> list[torch.Tensor]:
        have, want = halo.held(source, here.coords), halo.held(result, here.coords)
        fed, made = halo.frames(have, want)
        values, *indices = (_refit(t, made, want) for t in results(here.call(_refit(x, have, fed))))
        return [values, *(_rebased(t, _within(plane, fed), plane) for t in indices)]

    outs = tuple(result.replace(dtype=t.dtype) for t in results(out))
    return Plan((source,), outs, kernel if halo else None, skip_empty=True)


@rule(*(f"{name}_backward" for name in _POOLS))
def pool_backward(grad: Layout, x: Layout, *, op: Op, operands: list[Layout], bound: dict[str, Any]) -> Plan:
    result, source, halo, plane = _pooling(x, grad, op, bound)
    result, source = halo.wide(result), halo.narrow(source, own=False, halo=True)

    def kernel(here: Here, grad: torch.Tensor, x: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        have, want = halo.held(source, here.coords), halo.held(result, here.coords)
        made, fed = halo.frames(want, have)
        local = (_refit(_rebased(t, plane, _within(plane, made)), have, fed) for t in indices)
        return _refit(here.call(_refit(grad, have, fed), _refit(x, want, made), *local), made, want)

    ins = (source, result, *(source.replace(dtype=t.dtype) for t in operands[2:]))
    return Plan(ins, (result,), kernel if halo else None, skip_empty=True)


@rule("conv_tbc")
def conv_tbc(*, operands: list[Layout], out: torch.Tensor) -> Factors:
    return batched("_ n _, _ _ o, o -> _ n o", operands, out)
