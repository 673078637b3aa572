"""Matrix products. A split contraction leaves a pending sum, to which a bias is added once."""

from typing import Any

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors
from hp.ops.schema import schema_of
from hp.ops.table import rule

_PRODUCTS = {
    "mm": "m k, k n -> m n",
    "_int_mm": "m k, k n -> m n",
    "bmm": "b m k, b k n -> b m n",
    "mv": "m k, k -> m",
    "dot": "k, k ->",
    "vdot": "k, k ->",
}
_WITH_BIAS = {
    "addmm": "m k, k n -> m n",
    "baddbmm": "b m k, b k n -> b m n",
    "addbmm": "b m k, b k n -> m n",
    "addmv": "m k, k -> m",
    "addr": "m, n -> m n",
}


def _check_dtypes(a: Layout, b: Layout) -> None:
    if a.dtype != b.dtype:  # the meta kernels let this through
        raise RuntimeError(f"expected both matrices to have the same dtype, but got {a.dtype} and {b.dtype}")


@rule(*_PRODUCTS)
def product(a: Layout, b: Layout, *, op: Op) -> Factors:
    _check_dtypes(a, b)
    return Factors(_PRODUCTS[schema_of(op).name])


@rule(*_WITH_BIAS, any_number=True)
def product_with_bias(bias: Layout, a: Layout, b: Layout, *, op: Op, out: Any) -> Factors:
    name = schema_of(op).name
    if name != "addr":
        _check_dtypes(a, b)
    plain = Factors(_WITH_BIAS[name])
    # With an empty matrix, torch's addmv doesn't broadcast the bias.
    kernel = (lambda here, c, *rest: here.call(c.expand(here.shape), *rest)) if name == "addmv" and a.numel else None
    # An empty contraction still owes the bias, so its rank must run.
    ins = [plain.outs[0][out.ndim - bias.ndim :], *plain.ins]
    return Factors(ins, plain.outs, added=[0], kernel=kernel, skip_empty=False)


@rule("_trilinear")
def trilinear(*, operands: list[Layout], bound: dict[str, Any]) -> Factors:
    count = operands[0].ndim + len(bound["expand1"])
    ins_and_out = [
        [d for d in range(count) if d not in [k % count for k in bound[name]]]
        for name in ("expand1", "expand2", "expand3", "sumdim")
    ]
    return Factors(ins_and_out[:3], ins_and_out[3:])
