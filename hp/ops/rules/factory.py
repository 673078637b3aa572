"""Ops that take a tensor only for its shape or its dtype, and never read it."""

from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Plan, dims
from hp.ops.meta import MENDS, Operand, dense_strides
from hp.ops.table import rule


@rule("empty_like zeros_like ones_like full_like zero fill.Scalar", any_number=True)
def shaped_like(x: Layout) -> Factors:
    return Factors([dims(x)], [dims(x)], unread=[0], skip_empty=False)


def _mend_empty(out: torch.Tensor, bound: dict[str, Any]) -> torch.Tensor:
    """A tensor without elements counts as dense, so the real kernels keep its strides, whatever they are."""
    if out.numel() or bound["memory_format"] not in (None, torch.preserve_format):
        return out
    return out.as_strided(out.shape, bound["self"].stride)


for _name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint"):
    MENDS[getattr(torch.ops.aten, f"{_name}_like").default] = _mend_empty


@rule("new_empty new_zeros new_ones new_full new_empty_strided", any_number=True)
def new(x: Layout, *, op: Op, out: torch.Tensor, like: Layout | None) -> Plan:
    """Split like the forward operand in backward, or like `x` if it has that shape; otherwise whole."""
    model = like or (x if x.shape == out.shape else Layout.replicated(x.mesh, out.shape, out.dtype))
    layout = model.reduced.replace(dtype=out.dtype)
    order = Operand(layout, out.stride()).order

    def kernel(here: Here, x: torch.Tensor) -> torch.Tensor:
        strided = op is torch.ops.aten.new_empty_strided.default
        return here.call(x, size=here.shape, **{"stride": dense_strides(here.shape, order)} if strided else {})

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
