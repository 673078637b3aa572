"""What `from_pretrained` would make of a checkpoint, by transformers' own tables of renamed and fused keys."""

import contextlib
import copy
import dataclasses
import difflib
import functools
import json
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.loading_report import LoadStateDictInfo

from hp.checkpoint.reader import Reader, children
from hp.checkpoint.stored import StoredTensor, Unreadable
from hp.compat import hugging_face, private
from hp.errors import ShardingError
from hp.hf import adapters
from hp.hf.saving import converted_together, without_data
from hp.hf.unread import Unread, fill_from
from hp.layout.boxes import Box

Stored = dict[str, Any]  # a checkpoint's leaves, by key


@dataclasses.dataclass(frozen=True)
class _Made(StoredTensor):
    """A tensor that is not stored as such. `make()` gives it, read or not."""

    make: Any = None

    def fill(self, shards: Sequence[torch.Tensor], wanted: Sequence[Box]) -> None:
        fill_from(self.make(), shards, wanted)


def translated(reader: Reader, model: Any) -> tuple[Reader, Collection[str], Callable[[], None]]:
    """A reader of the same weights under the model's own keys, those of its keys that this load leaves alone, and what
    to call once the weights are in."""
    return *_translated(reader, model), _decoding_settings(reader.path, adapters.base_of(model))


def _decoding_settings(path: Path, model: Any) -> Callable[[], None]:
    """The folder's, such as its stop tokens, unless the model has been given some of its own."""
    own, file = getattr(model, "generation_config", None), path / GENERATION_CONFIG_NAME
    if own is None or not file.is_file() or own != type(own).from_model_config(model.config):
        return lambda: None
    try:
        return functools.partial(setattr, model, "generation_config", type(own).from_pretrained(path))
    except (OSError, ValueError) as error:
        raise ShardingError(f"{file} can't be read ({error}). Mend it, or remove it.") from error


def _translated(reader: Reader, model: Any) -> tuple[Reader, Collection[str]]:
    stored, state = dict(children(reader.get(()))), model.state_dict(keep_vars=True)
    is_own = not reader.published or all(getattr(node, "has_own_key", False) for node in stored.values())
    is_own |= hugging_face.is_peft(model) and any(key.startswith("base_model.") for key in stored)
    if is_own and not _lacking(state, stored):
        found = stored
    elif stored and hugging_face.is_pretrained(adapters.base_of(model)):
        found = _of_the_base_model(model, stored, reader.path, is_own)
    elif stored:
        return reader, ()
    else:
        found = {}
    found |= _of_the_adapters(model, reader.adapters, reader.path)
    if not found:
        raise ShardingError(
            f"{reader.path} has only an adapter, and this {type(model).__name__} has none. Load the base model's "
            "folder, and then call peft.PeftModel.from_pretrained."
        )
    if reader.adapters and not adapters.names_of(model):
        warnings.warn(
            f"{reader.path} also has an adapter, and this {type(model).__name__} has none, so it gets only the base "
            "weights. To add the adapter, call peft.PeftModel.from_pretrained.",
            stacklevel=2,
        )
    return Reader(reader.path, found, reader.published), set(_lacking(state, found))


def _lacking(state: Mapping[str, Any], found: Collection[str]) -> list[str]:
    """A tied tensor may be there under any of its keys."""
    filled = {id(x) for key, x in state.items() if key in found}
    return [key for key, x in state.items() if id(x) not in filled]


def _of_the_base_model(model: Any, stored: Stored, path: Path, is_own: bool) -> Stored:
    """is_own: the keys are probably some module's own. Some conversions keep the key, and must not be applied then."""
    base, own_keys, own = adapters.base_of(model), adapters.base_keys(model), model.state_dict(keep_vars=True)
    state = {key: own[own_key] for key, own_key in own_keys.items()}
    found, unused = _converted(base, state, stored, path, []) if is_own else ({}, [])
    if _lacking(state, found):
        found, unused = _converted(base, state, stored, path, get_model_conversion_mapping(base))
    report = LoadStateDictInfo(set(_lacking(state, found)), set(unused), set(), [], {}, set())
    base._adjust_missing_and_unexpected_keys(report)
    unsaved = base._keys_to_ignore_on_save or ()
    for key, x in state.items():
        node = found.get(key)
        if key in report.missing_keys and key not in unsaved:
            raise _misfit(base, state, key, stored, path, "has nothing for it")
        if isinstance(node, _Made) and node.shape != x.shape:
            raise _misfit(base, state, key, stored, path, f"gives the shape {node.shape} for it")
        if isinstance(node, StoredTensor) and _is_quantised(node, x, unused):
            raise ShardingError(
                f"{key!r} is quantised in {path}, as {node.dtype}, and hp.load can't undo that. Load the model with "
                "from_pretrained and dequantise it, or give a folder that has the full weights."
            )
    found |= _initialised(base, {key: state[key] for key in _lacking(state, found) if state[key].is_meta}, path)
    if homeless := sorted(key for key in report.unexpected_keys if _would_be_inside(base, key)):
        warnings.warn(
            f"{type(base).__name__} has no place for {homeless[:5]} of {path}. Check that its config is the folder's.",
            stacklevel=2,
        )
    return {own_keys[key]: node for key, node in found.items() if key in own_keys}


def _converted(
    model: Any, state: Mapping[str, Any], stored: Stored, path: Path, transforms: list[Any]
) -> tuple[Stored, list[str]]:
    """The leaves by the model's keys, and the keys for which it has no place."""
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    found, unused, groups = dict[str, Any](), [], dict[str, list[tuple[str, str]]]()
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:  # the checkpoint may have the model's own key
            as_it_is = rename_source_key(key, [], [], model.base_model_prefix, state)
            name, pattern = as_it_is if as_it_is[0] in state else (name, pattern)
        if name not in state:
            unused.append(name)
        elif pattern is None:
            found.setdefault(name, stored[key])
        else:
            groups.setdefault(name, []).append((pattern, key))
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name, sources in groups.items():
        group = _Group(model, by_pattern[sources[0][0]], name, [(p, key, stored[key]) for p, key in sources])
        try:
            found |= group.results(path)
        except ShardingError:
            raise
        except Exception as error:
            raise _misfit(model, state, name, stored, path, f"has parts of it that don't fit ({error})") from error
    return found, unused


@dataclasses.dataclass(frozen=True)
class _Group:
    """Stored tensors that one converter turns into the model's tensor `name`, and perhaps into its siblings."""

    model: Any
    converter: WeightConverter
    name: str
    sources: list[tuple[str, str, Any]]  # each with the converter's pattern that it matches, and its key

    def run(self, as_tensor: Any) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, key, node in self.sources:
            converter.add_tensor(self.name, key, pattern, node.load() if type(node) is Unreadable else as_tensor(node))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}

    def results(self, path: Path) -> Stored:
        def unread(node: StoredTensor) -> Unread:
            return Unread(node.shape, node.dtype, node.fill)

        return {
            name: _Made(path, tuple(form.shape), form.dtype, (), make=lambda name=name: self.run(unread)[name])
            for name, form in self.run(without_data).items()
        }


def _misfit(model: Any, state: Mapping[str, Any], key: str, stored: Stored, path: Path, fault: str) -> ShardingError:
    """It names the keys that `save_pretrained` would have written for `key`, since those are what the user can see."""
    siblings = next(group for group in converted_together(model, state) if key in group)
    expected = revert_weight_conversion(model, {name: without_data(state[name]) for name in siblings})
    absent = [name for name in expected if name not in stored]
    odd = [name for name, x in expected.items() if getattr(stored.get(name), "shape", x.shape) != x.shape]
    message = f"{type(model).__name__} has {key!r} of shape {tuple(state[key].shape)}, but {path} {fault}."
    if absent:
        near = difflib.get_close_matches(absent[0], stored, cutoff=0.5) or list(stored)[:3]
        message += f" It lacks {', '.join(map(repr, absent[:3]))}, and has keys such as {near}."
    elif odd:
        message += f" There {odd[0]!r} has the shape {stored[odd[0]].shape}, not {tuple(expected[odd[0]].shape)}."
    return ShardingError(
        f"{message} Build the model from the folder's own config. For a new head, fill the model by init= in "
        "hp.distribute_module, and load only model.base_model."
    )


def _is_quantised(node: StoredTensor, x: torch.Tensor, unused: list[str]) -> bool:
    """Such weights mean nothing without their scales, which a plain model has no place for."""
    return bool(unused) and node.dtype.itemsize == 1 and x.dtype.itemsize > 1 and isinstance(x, nn.Parameter)


def _would_be_inside(model: nn.Module, key: str) -> bool:
    """Whether a key is that of a further layer or bias, unlike that of another task's head."""
    prefix = f"{model.base_model_prefix}."
    steps, inner = key.removeprefix(prefix).split("."), model.base_model
    with contextlib.suppress(AttributeError):
        while len(steps) > 1:
            inner = inner.get_submodule(steps[0])  # type: ignore[union-attr]
            del steps[0]
    return isinstance(inner, nn.ModuleList) or (len(steps) == 1 and getattr(inner, steps[0], ...) is None)


def _initialised(model: Any, tensors: dict[str, torch.Tensor], path: Path) -> Stored:
    """For those that a model says it needn't find, such as a table of sines. A copy of it makes them, and no others."""
    if not tensors:
        return {}
    wanted, copies = set(map(id, tensors.values())), {}
    for x in private.own_tensors(model):
        new = torch.zeros(x.shape, dtype=x.dtype, device="cpu") if id(x) in wanted else without_data(x)
        copies[id(x)] = nn.Parameter(new, requires_grad=False) if isinstance(x, nn.Parameter) else new
    twin = copy.deepcopy(model, dict(copies))
    for inner in twin.modules():
        inner._is_hf_initialized = False
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # all ranks must make the same
        twin.initialize_weights()
    made = {key: copies[id(x)] for key, x in tensors.items()}
    return {key: _Made(path, tuple(x.shape), x.dtype, (), make=lambda x=x: x) for key, x in made.items()}


def _of_the_adapters(model: Any, files: Mapping[str, Stored], path: Path) -> Stored:
    """`files` has the leaves of each adapter's file, by the name of its subfolder."""
    found, names = {}, adapters.names_of(model)
    keys_by_id = {id(x): key for key, x in model.state_dict(keep_vars=True).items()}
    for home, stored in files.items() if names else ():
        if not home and "default" not in names and len(names) > 1:
            raise ShardingError(f"{path} could be for any of the adapters {names}. Put it in a subfolder of that name.")
        adapter = home or ("default" if "default" in names else names[0])
        _check_scale(model.peft_config[adapter], (path if path.is_dir() else path.parent) / home / ADAPTER_CONFIG_NAME)
        needed = adapters.stored_tensors(model, adapter, embeddings=False)
        possible = adapters.stored_tensors(model, adapter, embeddings=True)
        for key in [*needed, *stored]:
            if key not in stored or key not in possible:
                raise ShardingError(
                    f"{key!r} is in only one of {path / home} and the model's adapter {adapter!r}. "
                    "Give the adapter the config that is in the folder, by peft.PeftConfig.from_pretrained."
                )
            if key == "prompt_embeddings":  # peft stores what the prompt's encoder gives, and loads it as its input
                found[f"prompt_encoder.{adapter}.embedding.weight"] = stored[key]
            elif id(possible[key]) in keys_by_id:
                found[keys_by_id[id(possible[key])]] = stored[key]
            else:
                raise ShardingError(f"peft computes {key!r} of {path} when it saves. Load it with model.load_adapter.")
    return found


def _check_scale(config: Any, file: Path) -> None:
    """An adapter's config says what its tensors are multiplied by, which their shapes don't show."""
    for key, stored in json.loads(file.read_bytes()).items() if file.is_file() else ():
        if re.search("alpha|scal|rslora", key) and (own := getattr(config, key, stored)) != stored and (own or stored):
            raise ShardingError(
                f"{file} has {key}={stored!r}, and the model's adapter has {own!r}. Give the adapter the config that "
                "is in the folder, by peft.PeftConfig.from_pretrained."
            )
