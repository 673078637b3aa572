"""Resizing, sampling and rearranging images. The batch and channel dims stay split."""

from collections.abc import Sequence
from typing import Any

import torch

from hp.compat import patches
from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Steps, dims
from hp.ops.rules.helpers.forms import along, batched, blank, sized, without_meta
from hp.ops.schema import Kwargs, schema_of
from hp.ops.table import rule

aten = torch.ops.aten
_SIGNATURES = {
    "_ -> _": "upsample_linear1d upsample_linear1d_backward",
    "_ _ -> _ _": """upsample_bilinear2d upsample_bilinear2d_backward upsample_bicubic2d upsample_bicubic2d_backward
        _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward
        _upsample_lanczos2d_aa _upsample_lanczos2d_aa_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
        adaptive_max_pool2d adaptive_max_pool2d_backward max_unpool2d fractional_max_pool2d_backward""",
    "_ _ _ -> _ _ _": """upsample_trilinear3d upsample_trilinear3d_backward _adaptive_avg_pool3d max_unpool3d
        _adaptive_avg_pool3d_backward adaptive_max_pool3d adaptive_max_pool3d_backward pixel_shuffle pixel_unshuffle""",
    "_ _, _ -> _ _": "fractional_max_pool2d",
    "_ _ _, _ -> _ _ _": "fractional_max_pool3d",
    "_ _ _ -> _ _": "im2col",
    "_ _ -> _ _ _": "col2im",
    "c _ _, h w _ -> c h w": "grid_sampler_2d _grid_sampler_2d_cpu_fallback cudnn_grid_sampler",
    "c _ _ _, d h w _ -> c d h w": "grid_sampler_3d",
    "c h w, c _ _, h w _ -> c _ _, h w _": "grid_sampler_2d_backward _grid_sampler_2d_cpu_fallback_backward",
    "c _ _, h w _, c h w -> c _ _, h w _": "cudnn_grid_sampler_backward",
    "c d h w, c _ _ _, d h w _ -> c _ _ _, d h w _": "grid_sampler_3d_backward",
}
_CORES = {name: signature for signature, names in _SIGNATURES.items() for name in names.split()}
_NEAREST = [f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)]
patches.give_meta_kernel(aten.cudnn_grid_sampler.default, lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True))
patches.give_meta_kernel(
    aten.cudnn_grid_sampler_backward.default, lambda x, grid, _: (x.new_empty(x.shape), grid.new_empty(grid.shape))
)


@rule(*_CORES)
def resample(*, op: Op, operands: list[Any], out: Any, bound: Kwargs) -> Factors:
    return batched(
        _CORES[schema_of(op).name], operands, out, kernel=sized("input_size") if "input_size" in bound else None
    )


@rule("fractional_max_pool3d_backward")
def fractional_pool_backward(grad: Layout, x: Layout, *, operands: list[Layout]) -> Steps:
    out = blank(x.shape, x.dtype)
    return without_meta(batched("_ _ _ -> _ _ _", operands, out), operands, [out])


@rule(*_NEAREST, *(f"{name}_backward" for name in _NEAREST))
def nearest(x: Layout, *, out: torch.Tensor, bound: Kwargs) -> Factors:
    """Enlarging by a power of two repeats each element where it is. Other ratios would round by position."""
    backward, count = "input_size" in bound, len(bound["output_size"])
    small, large = (out, x) if backward else (x, out)
    ratios = [big / max(size, 1) for size, big in zip(small.shape, large.shape)]
    scales = [bound[name] for name in bound if name.startswith("scales")]
    if any(r not in (1, 2, 4, 8, 16) or s not in (None, r) for r, s in zip(ratios[-count:], scales)):
        return batched(f"{'_ ' * count}-> {'_ ' * count}", [x], out, kernel=sized("input_size") if backward else None)
    names = dims(small)
    repeated = [*names[:-count], *((name, d) for d, name in enumerate(names[-count:], -count))]
    sizes: dict[Any, int] = {d: int(ratios[d]) for d in range(-count, 0)}

    def kernel(here: Here, shard: torch.Tensor) -> torch.Tensor:
        if backward:
            return here.call(shard, output_size=shard.shape[-count:], input_size=here.shape)
        return here.call(shard, output_size=here.shape[-count:])

    sides = ([repeated], [names]) if backward else ([names], [repeated])
    return Factors(*sides, whole=sizes, sizes=sizes, kernel=kernel)


@rule("channel_shuffle native_channel_shuffle")
def channel_shuffle(x: Layout) -> Factors:
    return along(x, 1)


@rule("affine_grid_generator")
def affine_grid(theta: Layout, size: Sequence[int], *, out: torch.Tensor) -> Factors:
    kernel = lambda here, theta: here.call(theta, size=[len(theta), *size[1:]])
    return Factors([["n", None, None]], [["n", *[None] * (out.ndim - 1)]], kernel=kernel)
