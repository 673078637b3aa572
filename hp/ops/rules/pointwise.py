"""Ops that work element by element, with broadcasting."""

import cmath
import dataclasses
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import ANY, Factors, Plan, Steps, dims
from hp.ops.rules.helpers.forms import elementwise
from hp.ops.schema import schema_of
from hp.ops.solver import solve
from hp.ops.table import family, rule

aten = torch.ops.aten

# torch's `pointwise` tag is missing on these (the last line: in 2.11), and wrong on those.
_UNTAGGED = """
    complex polar floor_divide rsub masked_fill hardswish hardswish_backward hardsigmoid_backward hardtanh_backward
    elu_backward leaky_relu_backward softplus_backward softshrink_backward hardshrink_backward gelu_backward
    mish_backward silu_backward _prelu_kernel _prelu_kernel_backward __lshift__ __rshift__
    native_dropout_backward rrelu_with_noise_backward _add_relu _standard_gamma_grad _dirichlet_grad _conj_physical
    celu elu hardsigmoid hardtanh leaky_relu selu
"""
_MISTAGGED = ("equal", "rrelu", "rrelu_with_noise")


def _finite(number: Any) -> bool:
    return isinstance(number, int | float | complex) and cmath.isfinite(number)


def _tagged(op: Op) -> bool:
    schema = schema_of(op)
    random = torch.Tag.nondeterministic_seeded in op.tags
    return torch.Tag.pointwise in op.tags and schema.name not in _MISTAGGED and not schema.functional and not random


def is_pointwise(op: Op) -> bool:
    return _tagged(op) or (op.namespace == "aten" and schema_of(op).name in _UNTAGGED.split())


@family(_tagged, any_number=True)
@rule(_UNTAGGED, any_number=True)
# torch runs these on the meta device, to size the result of arithmetic with a tangent that is zero.
@rule("prims::add prims::sub prims::mul prims::div")
def pointwise(*, operands: list[Any], out: Any) -> Factors:
    return elementwise(operands, out)


@rule("add.Tensor sub.Tensor rsub.Tensor neg", any_number=True)
def add(*, operands: list[Any], out: Any, alpha: Any = 1) -> Factors:
    return elementwise(operands, out, passes="sum" if _finite(alpha) else (), through=range(len(operands)))


@rule("mul.Tensor mul.Scalar div.Tensor div.Scalar", any_number=True)
def scale(x: Any, by: Any, *, op: Op, operands: list[Any], out: Any) -> Factors:
    linear = _finite(by) and (by != 0 or op.overloadpacket is aten.mul)
    return elementwise(operands, out, passes="sum" if linear else (), through=[0])


@rule("clone _to_copy")
def clone(x: Layout, *, operands: list[Any], out: Any) -> Factors:
    """A norm widens a half-precision activation. If that were still pending, its all_reduce would be twice as large."""
    widens_a_half = x.dtype.itemsize == 2 and out.dtype.itemsize > 2 and x.ndim
    return elementwise(operands, out, passes=() if widens_a_half else ANY)


@rule("copy_ copy")
def copy(x: Layout, src: Any, *, operands: list[Any], out: Any) -> Factors:
    return elementwise(operands, out, passes=ANY, through=[0, 1], unread=[0] if not x.pending else [])


@rule("fill_ zero_", any_number=True)
def fill(x: Layout, *, operands: list[Any], out: Any) -> Factors | Steps:
    if not x.pending:
        return elementwise(operands, out)

    def through_a_copy(run: Any, x: torch.Tensor, *value: Any) -> torch.Tensor:
        return x.copy_(run.call(x.new_empty(()), *value))

    return Steps(through_a_copy)


@rule("log_sigmoid_forward")
def log_sigmoid(x: Layout, *, out: Any) -> Plan:
    """Only the CPU fills the buffer; elsewhere it is empty."""
    plan = solve(elementwise([x], out[0]), [x], out[:1])
    buffer = plan.out_layouts[0] if out[1].shape == x.shape else Layout.replicated(x.mesh, out[1].shape, x.dtype)
    return dataclasses.replace(plan, out_layouts=(*plan.out_layouts, buffer))


@rule("log_sigmoid_backward")
def log_sigmoid_backward(grad: Layout, x: Layout, buffer: Layout) -> Factors:
    return Factors([dims(grad), dims(x), dims(x) if buffer.shape == x.shape else None], [dims(x)])
