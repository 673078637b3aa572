"""The CPU's LSTM layer and CUDA's fused cells, split by batch. The parameters' gradients are pending sums."""

from typing import Any

import torch

from hp.compat import patches
from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here
from hp.ops.meta import STATIC_MENDS
from hp.ops.schema import schema_of
from hp.ops.table import rule

aten = torch.ops.aten
Tensor = torch.Tensor


@rule("mkldnn_rnn_layer")
def lstm(x: Layout, *, out: Any) -> Factors:
    """The workspace is opaque, so it is dropped here and made again in backward."""
    kernel = lambda here, *shards: (*here.call(*shards)[:3], shards[0].new_empty(out[3].shape, dtype=torch.uint8))
    return Factors(["_ n _", *[None] * 4, "n _", "n _"], ["_ n _", "n _", "n _", None], kernel=kernel)


@rule("mkldnn_rnn_layer_backward")
def lstm_backward(x: Layout, *, bound: dict[str, Any], out: Any) -> Factors:
    options = {name: bound[name] for name in schema_of(aten.mkldnn_rnn_layer.default).names[7:]}

    def kernel(here: Here, *shards: Tensor) -> Any:
        with torch.enable_grad():  # or there is no workspace
            workspace = aten.mkldnn_rnn_layer(*shards[:7], **options)[3]
        return here.call(*shards[:-1], workspace)

    states = ["_ n _", "n _", "n _"]
    made = [states[0], *[None] * 4, *states[1:]]
    return Factors([*made, *states, *states, None], made, kernel=kernel)


# A layer without biases is passed its weights in their place, and torch 2.11 shapes their gradients so.
STATIC_MENDS[aten.mkldnn_rnn_layer_backward.default] = lambda out, bound: (
    *out[:3],
    *(bias.new_empty(len(bias)) for bias in out[3:5]),
    *out[5:],
)


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward")
def cell(*, bound: dict[str, Any], op: Op, out: Any) -> Factors:
    """Biases are whole. Every other tensor has a row for each example."""
    ins = [None if name.endswith("bias") else "n _" for name in schema_of(op).tensors]
    return Factors(ins, ["n _" if t is not None and t.ndim == 2 else None for t in out])


def _check_cell(count: int, gates: Tensor, hidden_gates: Tensor, state: Tensor, *biases: Tensor | None) -> None:
    wanted = (len(state), count * state.shape[-1])
    if state.ndim != 2 or gates.shape != wanted or hidden_gates.shape != wanted:
        shapes = f"{tuple(gates.shape)} and {tuple(hidden_gates.shape)}"
        raise RuntimeError(f"a state of shape {tuple(state.shape)} needs gates of shape {wanted}, but got {shapes}")
    if any(bias is not None and bias.shape != wanted[1:] for bias in biases):
        raise RuntimeError(f"gates of shape {wanted} need biases of shape {wanted[1:]}")


def _lstm_cell_shapes(gates: Tensor, hidden_gates: Tensor, state: Tensor, *biases: Tensor | None) -> Any:
    _check_cell(4, gates, hidden_gates, state, *biases)
    return state.new_empty(state.shape), state.new_empty(state.shape), gates.new_empty(gates.shape)


def _gru_cell_shapes(gates: Tensor, hidden_gates: Tensor, state: Tensor, *biases: Tensor | None) -> Any:
    _check_cell(3, gates, hidden_gates, state, *biases)
    return state.new_empty(state.shape), state.new_empty(len(state), 5 * state.shape[1])


def _gru_cell_backward_shapes(grad: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    gates = [grad.new_empty(len(grad), 3 * grad.shape[1]) for _ in range(2)]
    return *gates, grad.new_empty(grad.shape), *(t.sum(0) if has_bias else None for t in gates)


patches.replace_meta_kernel(aten._thnn_fused_lstm_cell.default, _lstm_cell_shapes)  # torch's fails without biases
patches.give_meta_kernel(aten._thnn_fused_gru_cell.default, _gru_cell_shapes)
patches.give_meta_kernel(aten._thnn_fused_gru_cell_backward.default, _gru_cell_backward_shapes)
