"""Ops on the last few dims. The dims before those are batch dims, which broadcast and stay split."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat import patches
from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Kernel, Plan, Run, Steps, dims
from hp.ops.rules.shift import fitted, in_one_piece
from hp.ops.schema import results, schema_of
from hp.ops.solver import solve
from hp.ops.table import family, rule

aten = torch.ops.aten

_RESIZES = {
    1: "upsample_linear1d upsample_nearest1d _upsample_nearest_exact1d",
    2: """upsample_bilinear2d upsample_bicubic2d upsample_nearest2d _upsample_nearest_exact2d _upsample_bilinear2d_aa
        _upsample_bicubic2d_aa _upsample_lanczos2d_aa _adaptive_avg_pool2d adaptive_max_pool2d""",
    3: "upsample_trilinear3d upsample_nearest3d _upsample_nearest_exact3d _adaptive_avg_pool3d adaptive_max_pool3d",
}
# The last dims of each operand and result, as in einsum: `_` must be whole. The last entry serves for any further ones.
_SIGNATURES = {
    "_ _ -> _ _": """cholesky cholesky_inverse cholesky_solve _cholesky_solve_helper linalg_matrix_exp linalg_qr
        linalg_lu triangular_solve max_unpool2d fractional_max_pool2d_backward""",
    "_ _ _ -> _ _ _": "max_unpool3d fractional_max_pool3d_backward pixel_shuffle pixel_unshuffle",
    "_ _ -> _": "_linalg_eigvals",
    "_ _ -> _ _,": "linalg_cholesky_ex linalg_inv_ex",
    "_ _ -> _ _, _,": "linalg_lu_factor_ex linalg_ldl_factor_ex",
    "_ _ -> _, _ _": "linalg_eig _linalg_eigh",
    "_ _ -> _ _, _, _ _": "_linalg_svd",
    "_ _ -> , _ _, _": "_linalg_det",
    "_ _ -> , , _ _, _": "_linalg_slogdet",
    "_ _, -> _ _": "linalg_pinv.atol_rtol_tensor",
    "_ _, _ -> _ _": "linalg_householder_product lu_unpack fractional_max_pool2d",
    "_ _ _, _ -> _ _ _": "fractional_max_pool3d",
    "_ _, _, _ _ -> _ _": "ormqr",
    "_ _, _, _ k -> _ k": "linalg_ldl_solve",
    "_ _ _ -> _ _": "im2col",
    "_ _ -> _ _ _": "col2im",
    "p _, r _ -> p r": "_cdist_forward _euclidean_dist",
    "p r, p _, r _, p r -> p _": "_cdist_backward",
    "c _ _, h w _ -> c h w": "grid_sampler_2d _grid_sampler_2d_cpu_fallback cudnn_grid_sampler",
    "c _ _ _, d h w _ -> c d h w": "grid_sampler_3d",
    "c h w, c _ _, h w _ -> c _ _, h w _": "grid_sampler_2d_backward _grid_sampler_2d_cpu_fallback_backward",
    "c _ _, h w _, c h w -> c _ _, h w _": "cudnn_grid_sampler_backward",
    "c d h w, c _ _ _, d h w _ -> c _ _ _, d h w _": "grid_sampler_3d_backward",
    "_ n _, _ _ o, o -> _ n o": "conv_tbc",
}
_CORES = {name: signature for signature, names in _SIGNATURES.items() for name in names.split()}
_CORES |= {
    name + suffix: f"{'_ ' * count}-> {'_ ' * count}"
    for count, names in _RESIZES.items()
    for name in names.split()
    for suffix in ("", "_backward")
}
patches.give_meta_kernel(aten.cudnn_grid_sampler.default, lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True))
patches.give_meta_kernel(
    aten.cudnn_grid_sampler_backward.default, lambda x, grid, _: (x.new_empty(x.shape), grid.new_empty(grid.shape))
)


def batched(signature: str, operands: Sequence[Any], out: Any, **options: Any) -> Factors:
    """Factors from the names of the last dims."""

    def named(cores: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        padded = [*cores, *[cores[-1]] * len(tensors)]
        return [
            # A result that wasn't asked for is an empty vector.
            None if t is None or t.ndim < len(core) or t.shape == (0,) else [*range(len(core) - t.ndim, 0), *core]
            for t, core in zip(tensors, padded)
        ]

    cores = Factors(signature)
    return Factors(named(cores.ins, operands), named(cores.outs, results(out)), **options)


def _repeating(factors: Factors, operands: Sequence[Any], out: Any, kernel: Kernel | None = None) -> Plan:
    """A result that lacks a name is the same along it, not a sum over it, so every rank must compute it."""
    plan = solve(factors, operands, results(out))
    outs = tuple(layout.reduced for layout in plan.out_layouts)
    return Plan(plan.in_layouts, outs, kernel)


def _sized(name: str) -> Kernel:
    """The op, with the argument that gives its result's shape made local."""
    return lambda here, *shards: here.call(*shards, **{name: here.shape})


@rule(*_CORES)
def on_last_dims(*, op: Op, operands: list[Any], out: Any, bound: dict[str, Any]) -> Factors | Plan | Steps:
    name = schema_of(op).name
    signature = _CORES.get(name) or _CORES[str(op).removeprefix("aten.")]
    kernel = _sized("input_size") if "input_size" in bound else None
    if name == "fractional_max_pool3d_backward":  # torch has no meta kernel for it
        return _without_meta(signature, operands, [(operands[1].shape, operands[1].dtype)])
    factors = batched(signature, operands, out, kernel=kernel)
    if all(t is None or t.shape != (0,) for t in results(out)):
        return factors
    return dataclasses.replace(_repeating(factors, operands, out, kernel), skip_empty=True)


@rule(*(name for name in _CORES if "nearest" in name))
def nearest(x: Layout, *, op: Op, out: torch.Tensor, bound: dict[str, Any]) -> Factors | Plan | Steps:
    """Enlarging by a power of two repeats each element where it is. Other ratios would round by position."""
    backward, count = "input_size" in bound, len(bound["output_size"])
    small, large = (out, x) if backward else (x, out)
    ratios = [big / max(size, 1) for size, big in zip(small.shape, large.shape)]
    scales = [bound[name] for name in bound if name.startswith("scales")]
    if any(r not in (1, 2, 4, 8, 16) or s not in (None, r) for r, s in zip(ratios[-count:], scales)):
        return on_last_dims(op=op, operands=[x], out=out, bound=bound)
    names = dims(small)
    repeated = [*names[:-count], *((name, d) for d, name in enumerate(names[-count:], -count))]
    sizes: dict[Any, int] = {d: int(ratios[d]) for d in range(-count, 0)}

    def kernel(here: Here, shard: torch.Tensor) -> torch.Tensor:
        if backward:
            return here.call(shard, output_size=shard.shape[-count:], input_size=here.shape)
        return here.call(shard, output_size=here.shape[-count:])

    sides = ([repeated], [names]) if backward else ([names], [repeated])
    return Factors(*sides, whole=sizes, sizes=sizes, kernel=kernel)


@rule("linalg_solve_triangular linalg_lu_solve")
def solve_factored(*, operands: list[Any], out: Any, left: bool = True) -> Factors:
    sides = "_ k" if left else "k _"
    return batched(f"_ _, {'_, ' * (len(operands) - 2)}{sides} -> {sides}", operands, out)


def _is_vector(a: Layout, b: Layout) -> bool:
    return b.ndim == 1 or b.shape == a.shape[:-1]


@rule("_linalg_solve_ex")
def solve_square(a: Layout, b: Layout, left: bool, *, out: Any) -> Plan:
    vector = _is_vector(a, b)
    sides = "_" if vector else "_ k" if left else "k _"
    # torch tells vectors from matrices by their shapes, which a shard of matrices could match by chance.
    kernel = lambda here, a, b: here.call(a, b if vector else b[(None,) * (a.ndim - b.ndim)])
    return _repeating(batched(f"_ _, {sides} -> {sides}, _ _, _,", [a, b], out), [a, b], out, kernel)


def _without_meta(signature: str, operands: list[Layout], outs: list[Any]) -> Steps:
    """For an op whose results' shapes torch can't tell without data. `outs` has each one's shape and dtype."""
    blank = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in outs]
    plan = _repeating(batched(signature, operands, blank), operands, blank)

    def shards(here: Here, *ins: torch.Tensor) -> Any:
        if all(t.numel() for t in ins):
            return here.call(*ins)
        return [ins[0].new_zeros(out.local_shape(here.coords), dtype=out.dtype) for out in here.outs]

    def steps(run: Run, *ins: torch.Tensor) -> Any:
        made = run.local(shards, plan.out_layouts, *map(run.move, ins, plan.in_layouts))
        return tuple(made) if len(made) > 1 else made[0]

    return Steps(steps)


@rule("geqrf")
def geqrf(a: Layout) -> Steps | None:
    outs = [(a.shape, a.dtype), ((*a.shape[:-2], min(a.shape[-2:], default=0)), a.dtype)]
    return _without_meta("_ _ -> _ _, _", [a], outs) if a.ndim > 1 else None


@rule("linalg_lstsq")
def least_squares(a: Layout, b: Layout, *, driver: str | None = None) -> Steps | None:
    """Whether the SVD drivers return residuals depends on the rank of every matrix in the batch."""
    driver, vector = (driver or ("gelsy" if a.mesh.device.type == "cpu" else "gels")).lower(), _is_vector(a, b)
    columns = () if vector else b.shape[-1:]
    if a.ndim < 3 or a.shape[:-1] + columns != b.shape or not a.numel or not b.numel or a.dtype != b.dtype:
        return None
    batch, (m, n), real = a.shape[:-2], a.shape[-2:], a.dtype.to_real()
    if driver in ("gelsd", "gelss") and m > n:
        return None
    outs = [
        ((*batch, n, *columns), a.dtype),
        ((*batch, *(columns or [1])) if driver == "gels" and m > n else (0,), real),
        (batch if driver != "gels" else (0,), torch.int64),
        ((*batch, min(m, n)) if driver in ("gelsd", "gelss") else (0,), real),
    ]
    sides = "_" if vector else "_ _"

    return _without_meta(f"_ _, {sides} -> {sides}, _, , _", [a, b], outs)


@rule("_linalg_check_errors")
def check_errors(info: Layout) -> Plan:
    """The rank that holds a failure raises. Padding with successes keeps the batch index in its message right."""
    source = info.reduced.replace(dims=map(in_one_piece, info.dims))

    def kernel(here: Here, shard: torch.Tensor) -> None:
        held = {d: dim[0].span(here.coords) for d, dim in enumerate(source.dims)}
        here.call(fitted(shard, held, {d: (0, size) for d, size in enumerate(source.shape)}))

    return Plan((source,), (), kernel)


@rule("linalg_cross")
def cross(a: Layout, b: Layout, *, dim: int = -1, out: torch.Tensor) -> Factors:
    return Factors([dims(a), dims(b)], [dims(out)], whole=dims(out)[dim])


@rule("_fft_c2c _fft_r2c _fft_c2r")
def fft(x: Layout, dim: Sequence[int], normalization: int, *, op: Op, out: torch.Tensor) -> Factors | Steps:
    """Over several dims, one is transformed at a time while another holds its split, so that none is gathered."""
    if len(dim) < 2 or not any(x.dims[d].axes for d in dim):
        return Factors([dims(x)], [dims(x)], whole=dims(x)[dim])
    forward, backward = op is aten._fft_r2c.default, op is aten._fft_c2r.default
    order = sorted(dim, key=lambda d: ((d == dim[-1]) * (backward - forward), bool(x.dims[d].axes)))
    result = [old if old.size == size else old.contiguous(size) for old, size in zip(x.dims, out.shape)]

    def steps(run: Run, x: torch.Tensor) -> torch.Tensor:
        for d in order:
            layout = run.layout(x).reduced
            if axes := layout.dims[d].axes:
                other = max((k for k in dim if k != d), key=lambda k: layout.shape[k])
                x = run.move(x, layout.without(axes).with_dim(other, layout.dims[other].subdivided(layout.mesh, axes)))
            complex_only = (forward or backward) and d != dim[-1]
            x = aten._fft_c2c(x, [d], normalization, forward) if complex_only else run.call(x, dim=[d])
        return run.move(x, run.layout(x).replace(dims=result))

    return Steps(steps)


@rule("channel_shuffle native_channel_shuffle")
def channel_shuffle(x: Layout) -> Factors:
    return Factors([dims(x)], [dims(x)], whole=dims(x)[1])


@rule("affine_grid_generator")
def affine_grid(theta: Layout, size: Sequence[int], *, out: torch.Tensor) -> Factors:
    kernel = lambda here, theta: here.call(theta, size=[len(theta), *size[1:]])
    return Factors([["n", None, None]], [["n", *[None] * (out.ndim - 1)]], kernel=kernel)


@rule("_trilinear")
def trilinear(*, operands: list[Layout], bound: dict[str, Any]) -> Factors:
    count = operands[0].ndim + len(bound["expand1"])
    ins_and_out = [
        [d for d in range(count) if d not in [k % count for k in bound[name]]]
        for name in ("expand1", "expand2", "expand3", "sumdim")
    ]
    return Factors(ins_and_out[:3], ins_and_out[3:])


@family(lambda op: torch.Tag.view_copy in op.tags and not schema_of(op).written)
@rule("narrow_copy _reshape_copy")
def view_copy(*, op: Op, out: Any) -> Steps:
    """The view itself, which the runtime copies, as it does any result of Steps that aliases an operand."""
    name, overload = str(op).split(".")[1:]
    view = getattr(getattr(aten, name.removesuffix("_copy"), None), overload, None)

    def steps(run: Run, x: torch.Tensor) -> Any:
        if name in ("view_copy", "_reshape_copy") and overload == "default":  # these take any strides
            return x.reshape(out.shape)
        args, kwargs = schema_of(op).unbind(run.bound)
        return view(*args, **kwargs)  # type: ignore[misc]

    return Steps(steps)
