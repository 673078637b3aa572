"""peft's adapters: which of a model's tensors belong to one, and under which keys peft stores them."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hp.compat import hugging_face

PREFIX = "base_model.model."  # of a PeftModel's keys, and so of those in every adapter's file
_WRAPPED = ("base_layer", "original_module")  # where peft's wrappers keep the layer that they replace


def names_of(model: Any) -> list[str]:
    """Those of the adapters that `save_pretrained` writes in place of the model."""
    if hugging_face.is_peft(model):
        return list(model.peft_config)
    return model.active_adapters() if getattr(model, "_hf_peft_config_loaded", False) else []


def base_of(model: Any) -> Any:
    return model.get_base_model() if hugging_face.is_peft(model) else model


def base_keys(model: nn.Module) -> dict[str, str]:
    """For each key that the base model had before it got adapters: the key of that tensor in `model`."""
    base, keys = base_of(model), {}
    prefix = next(f"{name}." if name else "" for name, inner in model.named_modules() if inner is base)
    wrappers = {name: inner for name, inner in base.named_modules() if _is_wrapper(inner)}
    for key in base.state_dict(keep_vars=True):
        steps = key.split(".")
        inside = [k for k in range(len(steps)) if ".".join(steps[:k]) in wrappers]
        if all(steps[k] in _WRAPPED for k in inside):
            keys[".".join(step for k, step in enumerate(steps) if k not in inside)] = prefix + key
    return keys


def _is_wrapper(module: nn.Module) -> bool:
    return any(name in _WRAPPED for name, _ in module.named_children())


def stored_tensors(model: Any, adapter: str, embeddings: bool | str = "auto") -> dict[str, torch.Tensor]:
    """By their keys in the adapter's file. Most are the model's own tensors. `embeddings`: whether those count."""
    from peft import get_peft_model_state_dict

    state = model.state_dict(keep_vars=True)
    stored = get_peft_model_state_dict(model, state, adapter, save_embedding_layers=embeddings)
    return stored if hugging_face.is_peft(model) else {PREFIX + key: x for key, x in stored.items()}


def write_config(model: Any, adapter: str, folder: Path) -> None:
    config, base = copy.copy(model.peft_config[adapter]), base_of(model)
    if not hugging_face.is_peft(model):
        return config.save_pretrained(folder)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)
