"""`jit(model).generate`: transformers' own loop, with a static cache and a jitted call for each token."""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator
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
from hp.errors import ShardingError, user_line
from hp.hf import adapters
from hp.layout import P
from hp.runtime.place import gather, reshard
from hp.runtime.tensor import layout_or_none
from hp.transforms.jit import Jitted
from hp.transforms.jit.eagerly import Obstacle

_KNOWN_LAYERS = (StaticLayer, StaticSlidingWindowLayer, LinearAttentionLayer, DummyLayer)
_HOOKED = _PREPARE_CACHE, _COMPILES, _AFTER_A_CALL, _DECODE = (
    "_prepare_cache_for_generation",
    "_valid_auto_compile_criteria",
    "_update_model_kwargs_for_generation",
    "__call__",  # the loop looks this up by name for each token, and calls the model itself for the prompt
)


def generating(model: Any, call: Callable[..., Any], tell: Callable[[Obstacle], None]) -> Callable[..., Any]:
    """`call(module, **inputs)` replays a call that has a cache, and `tell` warns of what runs eagerly."""
    base = adapters.base_of(model)

    @functools.wraps(model.generate)
    def generate(*args: Any, **kwargs: Any) -> Any:
        run = _Run(model, types.MethodType(call, base), tell)  # equal to the last one, so that its traces hold
        try:
            with run.hooked():
                out = model.generate(*args, **kwargs)
        except Exception as error:
            if isinstance(error, ShardingError) or run.own_cache is None or run.has_begun or kwargs.get("streamer"):
                raise
            out = model.generate(*args, **kwargs)  # it raises again, unless the fault was the static cache's
            tell(Obstacle(run.line, f"generates with a model that fails on a static cache ({error!r})"))
            return out
        for key, item in list(out.items()) if isinstance(out, dict) and run.own_cache is not None else ():
            if item is run.own_cache:
                out[key] = _growing(item, base.config.get_text_config(decoder=True))
        return out

    return generate


class _Run:
    """One call of `generate`. While it lasts, some of its methods stand in for the model's."""

    def __init__(self, model: Any, forward: Callable[..., Any], tell: Callable[[Obstacle], None]) -> None:
        self.model, self.base, self.forward, self.tell = model, adapters.base_of(model), forward, tell
        self.own_cache: Any = None  # a static one where transformers would have made one that grows
        self.line, self.samples = user_line(), False
        self.has_begun = False  # whether the prompt has been through the model
        hooks = {name: vars(self.base)[name] for name in _HOOKED if name in vars(self.base)}
        self.users = {name: hook for name, hook in hooks.items() if not _is_of_a_run(hook)}

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        vars(self.base).update({_PREPARE_CACHE: self.prepare_cache, _COMPILES: self.compiles})
        try:
            yield
        finally:
            for name in _HOOKED:
                vars(self.base).pop(name, None)
            vars(self.base).update(self.users)

    def original(self, name: str) -> Callable[..., Any]:
        return self.users.get(name) or types.MethodType(getattr(type(self.base), name), self.base)

    def compiles(self, *_: Any) -> bool:
        """On a GPU, transformers would hand a model with a static cache to torch.compile."""
        return False

    def prepare_cache(self, config: Any, model_kwargs: Any, mode: Any, batch_size: int, length: int) -> None:
        cause = self.obstacle(config, model_kwargs, mode)
        is_ours = not cause and not config.cache_implementation and not _cache_in(model_kwargs)
        if is_ours:
            config, length = copy.copy(config), _rounded(length, self.base.config.get_text_config(decoder=True))
            config.cache_implementation = "static"
        self.original(_PREPARE_CACHE)(config, model_kwargs, mode, batch_size, length)
        self.own_cache = next(iter(_cache_in(model_kwargs)), None) if is_ours else None
        if cause or not _cache_in(model_kwargs):
            self.tell(Obstacle(self.line, cause or "generates with a model that makes its own cache"))
        else:
            self.samples = config.do_sample
            vars(self.base).update({_DECODE: self.forward, _AFTER_A_CALL: self.gather_logits})

    def gather_logits(self, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """One gather of the vocabulary costs less than choosing a token from its pieces, and handling that.

        Logits that are drawn from stay sharded tensors, so that ranks with different seeds are caught.
        """
        self.has_begun = True
        if layout := layout_or_none(outputs.logits):
            rows = layout.spec[0]
            is_plain = rows is None and not self.samples
            outputs.logits = gather(outputs.logits[:, -1:]) if is_plain else reshard(outputs.logits[:, -1:], P(rows))
        return self.original(_AFTER_A_CALL)(outputs, *args, **kwargs)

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


def _is_of_a_run(hook: Any) -> bool:
    """Another thread may be generating with the same model."""
    method = getattr(hook, "__func__", None)
    return isinstance(getattr(hook, "__self__", None), _Run) or isinstance(getattr(method, "__self__", None), Jitted)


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
