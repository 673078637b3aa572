"""Recognising the objects of transformers and peft without importing either, and the ways into `hp/hf/` for them."""

import re
import sys
from collections.abc import Callable
from typing import Any

OLDEST = (5, 27)  # of transformers. A model of an older one is treated as any other module

# `hp/wiring.py` sets these. Each calls its namesake in `hp/hf/`.
adapt: Callable[..., Any]
refuse_stock_trainer: Callable[..., Any]
translated: Callable[..., Any]
published: Callable[..., Any]
generating: Callable[..., Any]
cached_calls: Callable[..., Any]


def is_recent(transformers: Any) -> bool:
    return tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) >= OLDEST


def _is_instance(item: Any, module: str, name: str) -> bool:
    return isinstance(item, getattr(sys.modules.get(module), name, ())) and is_recent(sys.modules["transformers"])


def is_pretrained(item: Any) -> bool:
    return _is_instance(item, "transformers.modeling_utils", "PreTrainedModel")


def is_peft(item: Any) -> bool:
    return _is_instance(item, "peft.peft_model", "PeftModel")


def is_model(item: Any) -> bool:
    return is_pretrained(item) or is_peft(item)


def is_experts(module: Any) -> bool:
    """transformers' modules of experts have no base class. One decorator gives them all these attributes."""
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))


def is_cache(item: Any) -> bool:
    return _is_instance(item, "transformers.cache_utils", "Cache")


def has_trainer() -> bool:
    return "transformers.trainer" in sys.modules and is_recent(sys.modules["transformers"])


def adapt_if_in_use() -> None:
    """Called where tensors are put on a mesh. By then the user has a model, or has at least imported its class."""
    if "transformers.modeling_utils" in sys.modules and is_recent(sys.modules["transformers"]):
        adapt()  # noqa: F821
