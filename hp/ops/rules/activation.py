"""Activations along a dim: softmax and its logsumexp, and glu. Where the dim is split, the tensor stays put."""

import math
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Run, Steps, dims
from hp.ops.rules.helpers.forms import along, check_floating, crosses, reduced_dims, reduction, settled
from hp.ops.rules.helpers.slabs import mapped, sums, widened
from hp.ops.schema import schema_of
from hp.ops.table import rule

Tensor = torch.Tensor


def _sum_of_exps(run: Run, x: Tensor, shift: Tensor, over: list[int]) -> Tensor:
    return settled(run, sums(run, lambda x, shift: [(x - shift).exp_()], 1, over, x, shift))[0]


@rule("_softmax _log_softmax _safe_softmax")
def softmax(x: Layout, dim: int, *, op: Op, out: Any, half_to_float: bool = False) -> Factors | Steps:
    name, over = schema_of(op).name, reduced_dims(x, dim)
    if not crosses(x, over):
        return along(x, dim)
    check_floating(op, x.replace(dtype=out.dtype))

    def formula(x: Tensor, largest: Tensor, total: Tensor) -> Tensor:
        shifted = x - largest
        return shifted.sub_(total.log()) if name == "_log_softmax" else shifted.exp_().div_(total)

    def steps(run: Run, x: Tensor) -> Tensor:
        x = settled(run, x).to(out.dtype)
        largest = settled(run, x.amax(dim, keepdim=True))
        if name != "_log_softmax" and x.dtype.itemsize >= 4:  # the result can hold the exps, so they are taken once
            result = (x - largest).exp_()
            result.div_(result.sum(dim, keepdim=True))
        else:
            result = mapped(run, formula, x, largest, _sum_of_exps(run, x, largest, over))
        return result.masked_fill_(largest == -math.inf, 0) if name == "_safe_softmax" else result

    return Steps(steps)


@rule("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(grad: Layout, output: Layout, dim: int, *, op: Op) -> Factors | Steps:
    over, is_log = reduced_dims(output, dim), schema_of(op).name == "_log_softmax_backward_data"
    if not any(crosses(x, over) for x in (grad, output)):
        return along(output, dim, ins=2)

    def formula(grad: Tensor, y: Tensor, total: Tensor) -> Tensor:
        return torch.addcmul(grad, y.exp(), total, value=-1) if is_log else y * (grad - total)

    def steps(run: Run, grad: Tensor, y: Tensor) -> Tensor:
        if run.layout(y).split_axes:
            grad = run.move(grad, run.layout(y).reduced.replace(dtype=grad.dtype))
        if is_log:
            total = sums(run, lambda grad: [grad], 1, over, grad)
        else:
            total = sums(run, lambda grad, y: [grad * y], 1, over, grad, y)
        return mapped(run, formula, grad, y, settled(run, total)[0])

    return Steps(steps)


@rule("logsumexp")
def logsumexp(x: Layout, dim: Any, keepdim: bool, *, out: Any) -> Factors | Steps:
    over = reduced_dims(x, dim)
    if not crosses(x, over):
        return reduction(x, over, keepdim, whole=dims(x)[over])

    def steps(run: Run, x: Tensor) -> Tensor:
        x = settled(run, x).to(out.dtype)
        shift = x.real.amax(over, keepdim=True).nan_to_num(0, 0, 0)
        total = _sum_of_exps(run, x, shift, over).log() + shift
        return total if keepdim else total.squeeze(over)

    return Steps(steps)


@rule("glu glu_backward")
def glu(*, bound: dict[str, Any], operands: list[Any], dim: int) -> Factors | Steps:
    """With the two halves interleaved, a split dim takes no traffic."""
    if not crosses(bound["self"], [dim]):
        return along(bound["self"], dim, ins=len(operands))

    def steps(run: Run, *tensors: Tensor) -> Tensor:
        value, gate = widened(tensors[-1]).chunk(2, dim)
        gate = gate.sigmoid()
        if len(tensors) == 1:
            return value * gate
        return torch.cat([gated := gate * tensors[0], gated * value * (1 - gate)], dim)

    return Steps(steps)
