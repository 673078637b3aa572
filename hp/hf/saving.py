"""What `save_pretrained` would write. transformers' own code works it out, on tensors without data."""

import contextlib
import functools
import inspect
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, apply_converters, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_NAME

from hp.checkpoint.export import Contents, Conversion, Tensors, Weights
from hp.compat import hugging_face
from hp.hf import adapters

LARGEST_FILE = inspect.signature(PreTrainedModel.save_pretrained).parameters["max_shard_size"].default


def without_data(x: Any) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def published(model: Any, tensors: Tensors, ties: dict[str, str], folder: Path) -> Contents:
    """`tensors` is the model's state, and `ties` has the first key of each one that comes twice in it."""
    if names := adapters.names_of(model):
        return _adapters(model, names, folder)
    forms = {key: without_data(x) for key, x in tensors.items() if key not in ties}
    forms = {key: forms[ties.get(key, key)] for key in tensors if key not in (model._keys_to_ignore_on_save or ())}
    everything = dict(forms)
    with contextlib.suppress(RuntimeError):  # at ties that the model doesn't declare, which are then stored twice
        remove_tied_weights_from_state_dict(forms, model)
    stored = revert_weight_conversion(model, forms)
    names_by_id: dict[int, list[str]] = {}
    for name, form in stored.items():
        names_by_id.setdefault(id(form), []).append(name)
    renamed = {id(form): key for key, form in forms.items() if id(form) in names_by_id}
    conversions = [Conversion({name: tensors[key]}) for i, key in renamed.items() for name in names_by_id[i]]
    for keys in converted_together(model, [key for key, form in forms.items() if id(form) not in renamed]):
        convert = functools.partial(revert_weight_conversion, model)
        conversions.append(Conversion({key: tensors[key] for key in keys}, convert))
    left_out = {key: id(form) for key, form in everything.items() if key not in forms}
    further_names = {key: renamed[i] for key, i in left_out.items() if names_by_id.get(i) == [renamed.get(i)]}
    stored = {name: without_data(form) for name, form in stored.items()}  # a view would count as its whole base
    split = split_torch_state_dict_into_shards(stored, max_shard_size=LARGEST_FILE)
    parts = [{name: stored[name] for name in names} for names in split.filename_to_tensors.values()] or [{}]
    facts = {"total_parameters": model.num_parameters(), **split.metadata}
    weights = Weights(SAFE_WEIGHTS_NAME, conversions, parts, further_names, facts)
    return Contents([weights], functools.partial(_write_configs, model))


def converted_together(model: Any, keys: Iterable[str]) -> list[list[str]]:
    """The model's keys in groups, such that no stored tensor is made from those of two groups."""
    transforms = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model, add_legacy=False)
    converters = [each.reverse_transform() for each in reversed(transforms) if isinstance(each, WeightConverter)]
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(apply_converters(key, converters)[0], []).append(key)
    return list(groups.values())


def _write_configs(model: Any, folder: Path) -> None:
    model.save_pretrained(folder, state_dict={})
    (folder / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)


def _adapters(model: Any, names: list[str], folder: Path) -> Contents:
    """peft gives each adapter but the default one a folder of its own."""
    is_alone = not hugging_face.is_peft(model) and len(names) == 1
    homes = {name: Path("" if name == "default" or is_alone else name) for name in names}
    weights = []
    for name, home in homes.items():
        stored = adapters.stored_tensors(model, name)
        conversions = [Conversion({key: stored[key]}) for key in sorted(stored)]
        weights.append(Weights(str(home / ADAPTER_SAFE_WEIGHTS_NAME), conversions, [stored], facts={}))

    def write_configs(to: Path) -> None:
        for name, home in homes.items():
            adapters.write_config(model, name, to / home)
        if hugging_face.is_peft(model):
            with contextlib.suppress(FileNotFoundError):  # peft adds to a model card that is there
                shutil.copy(folder / "README.md", to)
            model.create_or_update_model_card(to)
        elif model.can_generate():
            model.generation_config.save_pretrained(to)

    return Contents(weights, write_configs)
