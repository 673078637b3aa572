"""transformers' static caches of keys and values, split as the keys and values are."""

from typing import Any

import torch
from transformers.cache_utils import StaticLayer

from hp.runtime.context import state
from hp.runtime.place import distribute
from hp.runtime.tensor import ShardedTensor, layout_or_none


def split(layer: Any, keys: torch.Tensor, values: torch.Tensor) -> None:
    """Before the layer takes these. transformers fills it by `torch.zeros`, which would be whole on every rank."""
    if not isinstance(layer, StaticLayer) or state.manual or type(layer.keys) is ShardedTensor:
        return
    if type(keys) is not ShardedTensor or type(values) is not ShardedTensor:
        return
    if not layer.is_initialized and type(layer).lazy_initialization is StaticLayer.lazy_initialization:
        layer.lazy_initialization(
            *(torch.empty(0, *x.shape[1:], dtype=x.dtype, device=x.device) for x in (keys, values))
        )
        layer.batch_size = len(keys)
        layer.keys, layer.values = _zeros(keys, layer.max_cache_len), _zeros(values, layer.max_cache_len)
    elif layer.is_initialized and not state.tracer and layer.keys.shape[:2] == keys.shape[:2]:
        layer.keys, layer.values = _placed(layer.keys, keys), _placed(layer.values, values)


def _zeros(states: torch.Tensor, length: int) -> torch.Tensor:
    """Like `states`, which are [batch, heads, positions, width], but with `length` positions that are not split."""
    one = states.detach().sum(2, keepdim=True, dtype=states.dtype)
    return torch.zeros_like(one.expand(-1, -1, length, -1), memory_format=torch.contiguous_format)


def _placed(held: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    layout: Any = layout_or_none(_zeros(states, 1))
    return distribute(held, layout.mesh, layout.spec)
