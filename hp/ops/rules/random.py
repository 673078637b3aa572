"""Random ops that draw once an element, whatever the data. The runtime makes the draws ignore the layout."""

from typing import Any

from hp.layout import Layout
from hp.ops.factors import Factors, dims
from hp.ops.rules.pointwise import elementwise
from hp.ops.table import rule

_FILLS = "uniform normal_functional log_normal exponential cauchy geometric random"


@rule(
    "bernoulli.default bernoulli.Tensor bernoulli_.Tensor normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor"
)
@rule("native_dropout")
def drawn_from(*, operands: list[Any], out: Any) -> Factors:
    return elementwise(operands, out, draws=True)


@rule(_FILLS, "uniform_ normal_ log_normal_ exponential_ cauchy_ geometric_ random_ bernoulli_.float bernoulli.p")
@rule("rand_like randn_like randint_like")
def drawn_like(x: Layout, *, operands: list[Any]) -> Factors:
    return Factors([dims(x), *[None] * (len(operands) - 1)], [dims(x)], draws=True)
