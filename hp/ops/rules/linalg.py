"""Linear algebra and pairwise distances. The dims before the matrices' are batch dims, and stay split."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Kernel, Plan, Steps, dims
from hp.ops.rules.helpers.forms import batched, blank, fitted, in_one_piece, without_meta
from hp.ops.schema import results, schema_of
from hp.ops.solver import solve
from hp.ops.table import rule

_SIGNATURES = {
    "_ _ -> _ _": """cholesky cholesky_inverse cholesky_solve _cholesky_solve_helper linalg_matrix_exp linalg_qr
        linalg_lu triangular_solve""",
    "_ _ -> _": "_linalg_eigvals",
    "_ _ -> _ _,": "linalg_cholesky_ex linalg_inv_ex",
    "_ _ -> _ _, _,": "linalg_lu_factor_ex linalg_ldl_factor_ex",
    "_ _ -> _, _ _": "linalg_eig _linalg_eigh",
    "_ _ -> _ _, _, _ _": "_linalg_svd",
    "_ _ -> , _ _, _": "_linalg_det",
    "_ _ -> , , _ _, _": "_linalg_slogdet",
    "_ _, -> _ _": "linalg_pinv.atol_rtol_tensor",
    "_ _, _ -> _ _": "linalg_householder_product lu_unpack",
    "_ _, _, _ _ -> _ _": "ormqr",
    "_ _, _, _ k -> _ k": "linalg_ldl_solve",
    "p _, r _ -> p r": "_cdist_forward _euclidean_dist",
    "p r, p _, r _, p r -> p _": "_cdist_backward",
}
_CORES = {name: signature for signature, names in _SIGNATURES.items() for name in names.split()}


def _repeating(factors: Factors, operands: Sequence[Any], out: Any, kernel: Kernel | None = None) -> Plan:
    """A result that lacks a name is the same along it, not a sum over it, so every rank must compute it."""
    plan = solve(factors, operands, results(out))
    outs = tuple(layout.reduced for layout in plan.out_layouts)
    return Plan(plan.in_layouts, outs, kernel)


@rule(*_CORES)
def on_matrices(*, op: Op, operands: list[Any], out: Any) -> Factors | Plan:
    factors = batched(_CORES.get(schema_of(op).name) or _CORES[str(op).removeprefix("aten.")], operands, out)
    if all(t is None or t.shape != (0,) for t in results(out)):
        return factors
    return dataclasses.replace(_repeating(factors, operands, out), skip_empty=True)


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


@rule("geqrf")
def geqrf(a: Layout) -> Steps | None:
    outs = [blank(a.shape, a.dtype), blank((*a.shape[:-2], min(a.shape[-2:], default=0)), a.dtype)]
    return without_meta(batched("_ _ -> _ _, _", [a], outs), [a], outs) if a.ndim > 1 else None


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
        blank((*batch, n, *columns), a.dtype),
        blank((*batch, *(columns or [1])) if driver == "gels" and m > n else (0,), real),
        blank(batch if driver != "gels" else (0,), torch.int64),
        blank((*batch, min(m, n)) if driver in ("gelsd", "gelss") else (0,), real),
    ]
    sides = "_" if vector else "_ _"
    return without_meta(batched(f"_ _, {sides} -> {sides}, _, , _", [a, b], outs), [a, b], outs)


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
