"""transformers' attention masks, built so that a rank has only the part for its own rows and queries.

transformers calls a *mask function* on `arange`s of the batch's rows, the queries and the keys. Those are plain, so the
mask would be whole on every rank.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hp.graph.tracer import Tracer
from hp.layout import Dim, Layout
from hp.runtime.context import state
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import layout_or_none

aten = torch.ops.aten
_REQUEST = Request("building an attention mask", asked=False)
_ARANGES = (aten.arange.default, aten.arange.start)
_KEEP_THE_STEPS = (aten.unsqueeze.default, aten.expand.default, aten.view.default, aten.add.Tensor)


class _Queries(int):
    """Their number. On its way from one of transformers' functions to the next, it carries how the batch is split."""

    layout: Layout  # of [rows, queries]


def _placed(x: torch.Tensor, like: Layout, dims: dict[int, Dim], request: Request = _REQUEST) -> torch.Tensor:
    """With these dims, and whole in the others."""
    every = [dims.get(d, Dim.whole(size)) for d, size in enumerate(x.shape)]
    return move(x, Layout.of(like.mesh, every, x.dtype), request)


def preparing(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In place of `_preprocess_mask_arguments`."""
    given = inspect.signature(prepare).bind(*args, **kwargs).arguments
    embeds, padding, cache, positions = (given[k] for k in ("inputs_embeds", "attention_mask", "cache", "position_ids"))
    layout = layout_or_none(embeds)
    if not layout and (of_padding := layout_or_none(padding)) and padding.ndim == 2 and len(padding) == len(embeds):
        layout = Layout.of(of_padding.mesh, [of_padding.dims[0], Dim.whole(embeds.shape[1])], torch.bool)
    if not layout or layout.is_manual:
        return prepare(**given)
    if isinstance(state.tracer, Tracer) and positions is not None and padding is None and cache is None:
        if _counts_up(state.tracer, positions):  # so no documents are packed, which transformers can't tell in a trace
            positions = None
        elif positions.ndim == 2 and not layout_or_none(positions):
            positions = _placed(positions.expand(len(embeds), -1), layout, {0: layout.dims[0]})
    *first, length, keys, query_offset, key_offset = prepare(**given | {"position_ids": positions})
    if length is not None and (layout.dims[0].axes or layout.dims[1].axes):
        length = _Queries(length)
        length.layout = Layout.of(layout.mesh, layout.dims[:2], torch.bool)
    return *first, length, keys, query_offset, key_offset


def _counts_up(tracer: Tracer, positions: torch.Tensor) -> bool:
    """Whether each row was made of an `arange` by ops that keep its steps."""
    if not (symbol := None if layout_or_none(positions) else tracer.symbols.find(positions)):
        return False
    for node in reversed(tracer.nodes):
        if not set(node.writes).isdisjoint(symbol.buffers):
            return False
        if symbol in node.results:
            if symbol.shards[0].shape[-1:] != positions.shape[-1:]:
                return False
            if node.op not in _KEEP_THE_STEPS or len(node.operands) != 1 or node.args[0] is not node.operands[0]:
                return node.op in _ARANGES or (node.op is aten.arange.start_step and tuple(node.args[2:]) in ((), (1,)))
            (symbol,) = node.operands
    return False


def building(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In place of `sdpa_mask`."""
    length = kwargs.get("q_length")
    if not isinstance(length, _Queries) or "mask_function" not in kwargs:
        return build(*args, **kwargs)
    layout, kwargs = length.layout, kwargs | {"q_length": int(length)}
    if kwargs.get("use_vmap"):
        mask = build(*args, **kwargs)
    else:
        with _RowByRow(layout) as mode:
            mask = build(*args, **kwargs | {"mask_function": functools.partial(mode.call, kwargs["mask_function"])})
    if mask is None or (len(mask), mask.shape[2]) != layout.shape:
        return mask
    # What it is made of has been compared between the ranks, and a checksum of it would make it whole.
    return _placed(mask, layout, dict(zip((0, 2), layout.dims)), Request(_REQUEST.name, asked=False, agreed=True))


class _RowByRow(TorchFunctionMode):
    """`x[rows, j]` takes from each row of `x` itself. As an index like any other, `rows` would bring all of them."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.rows: Any = object()  # until the mask function is called. The padding is looked up after that

    def call(self, function: Callable[..., Any], rows: Any, heads: Any, queries: Any, keys: Any) -> Any:
        self.rows, along = rows, self.layout.dims[1]
        return function(rows, heads, _placed(queries, self.layout, {2: along}) if along.axes else queries, keys)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key = args[1] if func is torch.Tensor.__getitem__ else ()
        first, *rest = (key if isinstance(key, tuple) else [key]) or [None]
        if first is not self.rows or args[0].shape[:1] != first.shape[:1] or args[0].ndim != 1 + len(rest):
            return func(*args, **kwargs or {})
        if len(rest) > 1 or not all(getattr(index, "ndim", 0) == 4 for index in rest):
            return func(*args, **kwargs or {})
        x = _placed(args[0], self.layout, {0: self.layout.dims[0]})
        if not rest:
            return x[:, None, None, None]
        (index,) = rest
        return x[:, index[0]] if len(index) == 1 else x.gather(1, index.flatten(1)).view(index.shape)
