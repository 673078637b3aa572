"""Ops that take a tensor only for its shape or its dtype, or to fill it, and never read it."""

from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Plan, Steps, dims
from hp.ops.meta import MENDS
from hp.ops.operand import Operand, dense_strides
from hp.ops.rules.helpers.locate import positions
from hp.ops.schema import Kwargs
from hp.ops.table import rule

aten = torch.ops.aten


@rule("empty_like zeros_like ones_like full_like zero fill.Scalar", any_number=True)
def shaped_like(x: Layout) -> Factors:
    return Factors([dims(x)], [dims(x)], unread=[0], skip_empty=False)


def _mend_empty(out: torch.Tensor, bound: Kwargs) -> torch.Tensor:
    """A tensor without elements counts as dense, so the real kernels keep its strides, whatever they are."""
    if out.numel() or bound["memory_format"] not in (None, torch.preserve_format):
        return out
    return out.as_strided(out.shape, bound["self"].stride)


for _name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint"):
    MENDS[getattr(aten, f"{_name}_like").default] = _mend_empty


@rule("new_empty new_zeros new_ones new_full new_empty_strided", any_number=True)
def new(x: Layout, *, bound: Kwargs, out: torch.Tensor, like: Layout | None) -> Plan:
    """Split like the forward operand in backward, or like `x` if it has that shape; otherwise whole."""
    model = like or (x if x.shape == out.shape else Layout.replicated(x.mesh, out.shape, out.dtype))
    layout = model.reduced.replace(dtype=out.dtype)
    order = Operand(layout, out.stride()).order

    def kernel(here: Here, x: torch.Tensor) -> torch.Tensor:
        if "stride" in bound:
            return here.call(x, size=here.shape, stride=dense_strides(here.shape, order))
        return here.call(x, size=here.shape)

    return Plan((x,), (layout,), kernel)


@rule("_new_zeros_with_same_feature_meta")
def tangent_zeros(x: Layout, other: Layout, self_num_batch_dims: int, *, out: Any) -> Plan:
    """What forward-mode autograd allocates for a tangent: the batch dims of `x`, then the dims of `other`."""
    batch = [dim.without(other.split_axes) for dim in x.dims[:self_num_batch_dims]]
    layout = Layout.of(x.mesh, [*batch, *other.dims], out.dtype)
    order = Operand(layout, out.stride()).order
    zeros = lambda here, x, _: x.new_empty_strided(
        here.shape, dense_strides(here.shape, order), dtype=out.dtype
    ).zero_()
    return Plan((x, other), (layout,), zeros)


@rule("eye.out eye.m_out")
def eye(n: int, *, operands: list[Layout], out: torch.Tensor) -> Plan | None:
    x = operands[0].reduced

    def kernel(here: Here, shard: torch.Tensor) -> torch.Tensor:
        rows, columns = (positions(dim, here.coords, shard.device) for dim in x.dims)
        return shard.copy_(rows[:, None] == columns)

    return Plan((x,), (x,), kernel) if x.shape == out.shape else None


@rule("zeros.out ones.out full.out")
def filled(*, op: Op, operands: list[Layout], out: torch.Tensor, bound: Kwargs) -> Steps | None:
    value = bound.get("fill_value", int(op is aten.ones.out))
    return Steps(lambda run, x: x.fill_(value)) if operands[0].shape == out.shape else None


@rule("is_same_size _has_same_storage_numel")
def is_same_size(a: Layout, b: Layout) -> Steps:
    """Forward-mode autograd asks the second before it uses a tangent as it is, and for a view's it insists on yes."""
    return Steps(lambda *_: a.shape == b.shape)
