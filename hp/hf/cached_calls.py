"""A jitted call that is given one of transformers' caches, and replays whichever cache of that form it is given.

To `jit`, a cache is an object of which it must assume anything. So the cache is taken apart, its tensors are passed as
arguments, and the function gets a twin that is put together from their stand-ins.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DummyLayer,
    LinearAttentionCacheLayerMixin,
    StaticSlidingWindowLayer,
)

from hp import trees
from hp.errors import user_line
from hp.hf.adapting import adapt
from hp.runtime.context import state
from hp.transforms.jit.arguments import Description
from hp.transforms.jit.eagerly import Obstacle
from hp.transforms.jit.jitted import Jitted

_PARTS_OF_A_CACHE = (Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin, DummyLayer)


class _Apart(NamedTuple):
    kind: type
    fields: dict[str, Any]


class _TheCache:
    """Stands for the cache among a call's arguments and results."""


class _Window(StaticSlidingWindowLayer):
    """transformers' layer counts its tokens in Python. This one has that count in the tensor `seen`.

    Its parent's count says only whether the window is full, which decides between writing in place and shifting.
    """

    seen: torch.Tensor
    cumulative_length_int: int

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if key_states.shape[-2] != 1:
            state.tracer.policy.inexact("adds several tokens to a sliding window")  # type: ignore[union-attr]
        self.seen.add_(1)
        before = self.cumulative_length_int
        states = super().update(key_states, value_states, *args, **kwargs)
        self.cumulative_length_int = before
        return states

    def get_seq_length(self) -> Any:
        return self.seen.clone()

    def get_mask_sizes(self, query_length: int) -> Any:
        is_full = self.cumulative_length_int == self.max_cache_len
        return self.max_cache_len, self.seen - self.max_cache_len + 1 if is_full else 0


def _apart(item: Any, counts: list[tuple[Any, torch.Tensor]]) -> Any:
    """`counts` gains each sliding window, with the tensor that stands for its count."""
    if type(item) is list:
        return [_apart(inner, counts) for inner in item]
    if not isinstance(item, _PARTS_OF_A_CACHE):
        return item
    fields = {name: _apart(field, counts) for name, field in vars(item).items() if name != "_is_user_defined"}
    if type(item) is not StaticSlidingWindowLayer or not item.is_initialized:
        return _Apart(type(item), fields)
    is_full = item.cumulative_length_int >= item.max_cache_len
    counts.append((item, seen := torch.tensor(item.cumulative_length_int, device=item.device)))
    return _Apart(_Window, fields | {"seen": seen, "cumulative_length_int": item.max_cache_len if is_full else 0})


def _together(item: Any, made: list[Any]) -> Any:
    if type(item) is list:
        return [_together(inner, made) for inner in item]
    if not isinstance(item, _Apart):
        return item
    new: Any = object.__new__(item.kind)
    made.append(new)
    vars(new).update({name: _together(field, made) for name, field in item.fields.items()})
    return new


def _swapped(tree: Any, old: Any, new: Any) -> Any:
    return trees.tree_map(lambda leaf: new if leaf is old else leaf, tree)


def _with_a_twin(fn: Callable[..., Any], parts: _Apart, args: Any, kwargs: Any) -> Any:
    made: list[Any] = []
    twin = _together(parts, made)
    before = Description(_apart(twin, []))
    args, kwargs = _swapped((args, kwargs), _TheCache, twin)
    out = _swapped(fn(*args, **kwargs), twin, _TheCache)
    if not Description(_apart(twin, [])).same_as(before):
        state.tracer.policy.give_up("changes more of its cache than the tensors' values")  # type: ignore[union-attr]
    for part in made:  # a result that has hidden the twin must not pass for the cache
        vars(part).clear()
    return out


class CachedCalls(Jitted):
    """Those calls of a jitted function that have a cache. Where a trace is refused, they run eagerly."""

    _refuses = False

    def __init__(self, fn: Callable[..., Any], compile: bool) -> None:
        adapt()
        super().__init__(fn, compile)
        self._fn = fn
        vars(self)["__wrapped__"] = functools.wraps(fn, updated=())(lambda *call: _with_a_twin(fn, *call))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        eager, cache = functools.partial(self._fn, *args, **kwargs), _the_cache(args, kwargs)
        if isinstance(cache, Obstacle):
            return self._run_eagerly(eager, cache)
        if not cache.get_seq_length():  # a prompt's length is rarely seen again
            return eager()
        counts: list[tuple[Any, torch.Tensor]] = []
        call = _apart(cache, counts), *_swapped((args, kwargs), cache, _TheCache)
        out = self._replay(Description((call, {})), call, {}, eager)
        for layer, seen in counts:  # an eager run has raised the first, and a replay the second
            layer.cumulative_length_int = max(layer.cumulative_length_int, int(seen))
        return _swapped(out, _TheCache, cache)

    def program(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(cache := _the_cache(args, kwargs), Obstacle):
            return cache
        if not cache.get_seq_length():
            return Obstacle(user_line(), "gives it an empty cache")
        return super().program(_apart(cache, []), *_swapped((args, kwargs), cache, _TheCache))


def _the_cache(args: Any, kwargs: Any) -> Any:
    """Or the obstacle to replaying a call with it."""
    caches = {id(leaf): leaf for leaf in trees.leaves((args, kwargs)) if isinstance(leaf, Cache)}
    if len(caches) != 1:
        return Obstacle(user_line(), "gives it several caches, or one in an attribute")
    (cache,) = caches.values()
    if not cache.is_compileable:
        return Obstacle(user_line(), f"gives it a {type(cache).__name__}, which grows, unlike a StaticCache")
    return cache
