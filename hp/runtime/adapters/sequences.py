"""Recurrent layers and packed sequences.

torch reads a packed sequence's lengths through a data pointer, and pads it by writing to a plain tensor. So lengths
and batch sizes are made plain, and torch packs or pads a tensor of positions, by which the data is then indexed.

cuDNN's recurrent layers find their weights by address, in one flat buffer, and have no fake kernel for backward. So on
a GPU the layers run as torch runs them without cuDNN, a fused cell for each time step.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from hp import trees
from hp.compat import patches, private
from hp.layout import Layout
from hp.runtime.context import state
from hp.runtime.place import gather
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import layout_or_none

_REQUEST = Request("a recurrent layer")


def _plain(lengths: torch.Tensor) -> torch.Tensor:
    if state.tracer:
        state.tracer.policy.cannot_replay("uses a packed sequence, whose sizes depend on its lengths")
    return gather(lengths).cpu()


def _pack(input: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = _plain(lengths)
    if input.ndim < 2 or not input.numel():
        return private.pack_padded(gather(input), lengths, batch_first)  # torch's own error
    rows, columns = input.shape[:2]
    positions = torch.arange(rows * columns, device="cpu").view(rows, columns)
    picked, batch_sizes = private.pack_padded(positions, lengths, batch_first)
    return input[picked // columns, picked % columns], batch_sizes


def _pad(
    data: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    batch_sizes = _plain(batch_sizes)
    positions = torch.arange(len(data), device="cpu")
    picked, lengths = private.pad_packed(positions, batch_sizes, False, len(data), total_length)
    padding = torch.full((1, *data.shape[1:]), padding_value, dtype=data.dtype, device=data.device)
    padded = torch.cat([data, padding])[picked]
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _following(data: torch.Tensor, hidden: Any, weights: Any, batch_first: bool) -> tuple[Any, Any]:
    """The first state split as the batch is, and weights gathered once over the batch's axes, not at each time step."""
    layout = layout_or_none(data)
    if not layout or layout.ndim != 3 or not (batch := layout.dims[0 if batch_first else 1]).axes:
        return hidden, weights

    def split(h: torch.Tensor) -> torch.Tensor:
        now = layout_or_none(h)
        if (now and now.axes) or h.ndim != 3 or h.shape[1] != batch.size:
            return h
        return move(h, Layout.replicated(layout.mesh, h.shape, h.dtype).with_dim(1, batch), _REQUEST)

    def gathered(w: torch.Tensor) -> torch.Tensor:
        now = layout_or_none(w)
        forbidden = state.allowed is not None and "all_gather" not in state.allowed  # dispatch will say so
        return w if not now or forbidden else move(w, now.fetched.without(batch.axes), _REQUEST)

    return trees.map_tensors(split, hidden), trees.map_tensors(gathered, weights)


def _recurrent(layer: Callable[..., Any]) -> Callable[..., Any]:
    def run(data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor) and args[0].dtype == torch.int64:  # a packed sequence
            args = (_plain(args[0]), *args[1:])
        elif len(args) == 8:
            hidden, weights, *options, batch_first = args
            args = (*_following(data, hidden, weights, batch_first), *options, batch_first)
        with patches.no_cudnn() if data.is_cuda else contextlib.nullcontext():
            return layer(data, *args, **kwargs)

    return run


def _flatten(weights: list[torch.Tensor], *_: Any) -> None:
    """`flatten_parameters` leaves sharded weights where they are."""


OVERRIDES: dict[Any, Any] = {
    private.pack_padded: _pack,
    private.pad_packed: _pad,
    private.flatten_rnn_weights: _flatten,
}
OVERRIDES |= {layer: _recurrent(layer) for layer in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)}
