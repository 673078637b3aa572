"""`jit(model).generate`: transformers' own loop, with a static cache and a jitted call for each token."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    EncoderDecoderCache,
    LinearAttentionLayer,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)
from transformers.generation.configuration_utils import GenerationMode

from hp.compat import hugging_face
from hp.errors import user_line
from hp.hf import adapters
from hp.transforms.jit.eagerly import Obstacle

_KNOWN_LAYERS = (StaticLayer, StaticSlidingWindowLayer, LinearAttentionLayer, DummyLayer)


def generating(model: Any, call: Callable[..., Any], tell: Callable[[Obstacle], None]) -> Callable[..., Any]:
    """`call(module, **inputs)` replays a call that has a cache, and `tell` warns of what runs eagerly."""
    base = adapters.base_of(model)

    @functools.wraps(model.generate)
    def generate(*args: Any, **kwargs: Any) -> Any:
        run = _Run(model, types.MethodType(call, base), tell)  # equal to the last one, so its traces hold
        vars(base).update(run.hooks)
        try:
            out = model.generate(*args, **kwargs)
        finally:
            for name in [*run.hooks, "__call__"]:
                vars(base).pop(name, None)
        for key, item in list(out.items()) if isinstance(out, dict) and run.own_cache is not None else ():
            if item is run.own_cache:
                out[key] = _growing(item, base.config.get_text_config(decoder=True))
        return out

    return generate


class _Run:
    """One call of `generate`. Its `hooks` stand in for the model's methods of those names while it lasts."""

    def __init__(self, model: Any, forward: Callable[..., Any], tell: Callable[[Obstacle], None]) -> None:
        self.model, self.base, self.forward, self.tell = model, adapters.base_of(model), forward, tell
        self.own_cache: Any = None  # a static one where transformers would have made one that grows
        self.hooks = {
            "_prepare_cache_for_generation": self.prepare_cache,
            "_valid_auto_compile_criteria": lambda *_: False,
        }

    def prepare_cache(self, config: Any, model_kwargs: Any, mode: Any, batch_size: int, length: int) -> None:
        cause = self.obstacle(config, model_kwargs, mode)
        is_ours = not cause and not config.cache_implementation and not _cache_in(model_kwargs)
        if is_ours:
            config, length = copy.copy(config), _rounded(length, self.base.config.get_text_config(decoder=True))
            config.cache_implementation = "static"
        type(self.base)._prepare_cache_for_generation(self.base, config, model_kwargs, mode, batch_size, length)
        self.own_cache = next(iter(_cache_in(model_kwargs)), None) if is_ours else None
        if cause or not _cache_in(model_kwargs):
            self.tell(Obstacle(user_line(), cause or "generates with a model that makes its own cache"))
        else:  # the loop calls this by name for each token, and the model itself for the prompt
            vars(self.base)["__call__"] = self.forward

    def obstacle(self, config: Any, model_kwargs: Any, mode: Any) -> str | None:
        model, base = self.model, self.base
        if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) or config.is_assistant:
            return f"generates by {mode.value}"
        if config.use_cache is False:
            return "generates with use_cache=False"
        if config.cache_implementation or _cache_in(model_kwargs):
            return None
        if config.output_attentions:
            return "asks for attentions, which a static cache would pad"
        if hugging_face.is_peft(model) and model.active_peft_config.is_prompt_learning:
            return "generates with a learnt prompt"
        if not base._can_compile_fullgraph or not base._supports_default_dynamic_cache():
            return f"generates with a {type(base).__name__}, which doesn't say that it can use a static cache"
        layers = StaticCache(base.config.get_text_config(decoder=True), 1).layers
        if config.return_dict_in_generate and any(type(layer) not in _KNOWN_LAYERS for layer in layers):
            return "asks for a kind of cache that can't be made from a static one"
        return None


def _cache_in(model_kwargs: dict[str, Any]) -> list[Any]:
    return list(filter(hugging_face.is_cache, model_kwargs.values()))


def _rounded(length: int, config: Any) -> int:
    """Up, so that prompts of about one length share a program. Not past the model's tables of positions, though."""
    step = min(1024, max(64, 1 << (length - 1).bit_length()))
    most = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    rounded = -(-length // step) * step
    return min(rounded, most) if most and most >= length else rounded


def _growing(cache: Any, config: Any) -> Any:
    """The cache that plain `generate` would have returned, with which the caller may go on."""
    if isinstance(cache, EncoderDecoderCache):
        return EncoderDecoderCache(
            _growing(cache.self_attention_cache, config), _growing(cache.cross_attention_cache, config)
        )
    new = DynamicCache(config=config)
    for number, layer in enumerate(cache.layers):
        if not isinstance(layer, StaticLayer):
            new.layers[number] = layer
        elif layer.is_initialized:
            seen = int(layer.get_seq_length())
            new.layers[number].update(layer.keys[:, :, :seen], layer.values[:, :, :seen])
            if layer.is_sliding:
                new.layers[number].cumulative_length = seen
    return new
