"""Random ops whose number of draws doesn't depend on the data. The runtime makes the draws ignore the layout.

The others (poisson, gamma, rrelu) can only match torch by seeing all of their input, which is the fallback.
"""

from typing import Any

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, dims
from hp.ops.rules.helpers.forms import elementwise
from hp.ops.schema import schema_of
from hp.ops.table import rule


@rule("bernoulli.default bernoulli.Tensor bernoulli_.Tensor native_dropout")
@rule("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def drawn_from(*, operands: list[Any], out: Any) -> Factors:
    return elementwise(operands, out, draws=True)


@rule("uniform normal_functional log_normal exponential cauchy geometric random bernoulli.p")
@rule("uniform_ normal_ log_normal_ exponential_ cauchy_ geometric_ random_ bernoulli_.float")
@rule("rand_like randn_like randint_like")
def drawn_like(x: Layout, *, op: Op, operands: list[Any]) -> Factors:
    unread = [] if schema_of(op).written else [0]  # written into each term of a pending sum, it would count many times
    return Factors([dims(x), *[None] * (len(operands) - 1)], [dims(x)], unread=unread, draws=True)


@rule("multinomial")
def multinomial(x: Layout) -> Factors:
    rows = [*dims(x)[:-1], None]
    return Factors([rows], [rows], draws=True)


@rule("rrelu_with_noise rrelu_with_noise_")
def rrelu(*, training: bool, operands: list[Any], out: Any) -> Factors | None:
    return None if training else elementwise(operands, out)
