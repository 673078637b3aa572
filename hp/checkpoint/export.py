"""hp.save with format="safetensors". Tensors are gathered one at a time, and rank 0 writes them."""

import contextlib
import copy
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from hp.checkpoint import dcp, paths, safetensors
from hp.checkpoint.files import commit, remove, sync_file
from hp.checkpoint.job import Job
from hp.checkpoint.shards import Node, memory
from hp.compat import hugging_face
from hp.errors import ShardingError

Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Conversion:
    """Tensors that are gathered together, and what makes the stored ones of them."""

    sources: Tensors
    convert: Callable[[Tensors], Tensors] = dict


@dataclasses.dataclass(frozen=True)
class Weights:
    """One safetensors file, or several behind an index. `parts` has, for each, tensors like those that it stores."""

    name: str  # of the file, in the export's folder
    conversions: list[Conversion]
    parts: list[Tensors]
    ties: dict[str, str] = dataclasses.field(default_factory=dict)  # further names for stored tensors
    facts: dict[str, Any] | None = None  # for an index, if the keys are those that a library publishes, not a module's


@dataclasses.dataclass(frozen=True)
class Contents:
    weights: list[Weights]
    write_configs: Callable[[Path], None]  # all the other files, into an empty folder


def export(job: Job, tree: Any, nodes: dict[str, Node], holders: dict[str, list[int]], path: Path, stem: str) -> None:
    is_file = path.suffix == ".safetensors"
    folder, name = (path.parent, path.name) if is_file else (path, safetensors.WEIGHTS)
    drafts = folder / f".{name}.{stem}.tmp"

    def find_ties() -> dict[str, str]:
        if not is_file and (path / dcp.METADATA).exists():
            raise ShardingError(f"{path} holds a checkpoint that hp.load would prefer. Export to another folder.")
        if not isinstance(nodes["()"].item, Mapping) or any(len(ranks) < job.size for ranks in holders.values()):
            raise ShardingError("format='safetensors' takes a module or a dict of tensors, the same on every rank.")
        return _ties(list(nodes.values())[1:])

    everyones = job.together(find_ties)
    ties = {key: other for key, other in everyones[0].items() if all(t.get(key) == other for t in everyones)}
    tensors = {nodes[key].keys[0]: nodes[key].item for key in list(holders)[1:]}  # in an order that all ranks share
    if hugging_face.is_model(tree) and not is_file:
        contents = _published(job, tree, tensors, ties, folder)
    else:
        kept = {key: x for key, x in tensors.items() if key not in ties}
        weights = Weights(name, [Conversion({key: x}) for key, x in kept.items()], [kept], ties)
        contents = Contents([weights], lambda to: None if is_file else _write_configs(tree, to))

    def write() -> None:
        gathered = [_gathered(weights) for weights in contents.weights]
        try:
            if job.rank == 0:
                (drafts / "configs").mkdir(parents=True)
                contents.write_configs(drafts / "configs")
                for number, weights in enumerate(contents.weights):
                    _write(weights, gathered[number], drafts / str(number))
        finally:
            for rest in gathered:
                for _ in rest:  # each is a collective, so rank 0 goes through them even when it has failed
                    pass

    def publish() -> None:
        for draft in [file for file in (drafts / "configs").rglob("*") if file.is_file()]:
            (final := folder / draft.relative_to(drafts / "configs")).parent.mkdir(exist_ok=True)
            commit(draft, final)
        for number, weights in enumerate(contents.weights):
            _publish(weights, drafts / str(number), folder / weights.name, stem)
        for old in folder.iterdir():
            if old.name.startswith(f".{name}.hp-") and old.name.endswith(".tmp"):
                shutil.rmtree(old, ignore_errors=True)
                remove(old)  # what hp 0.1 left was a file

    job.together(write, undo=lambda: None if job.rank else shutil.rmtree(drafts, ignore_errors=True))
    job.together(lambda: None if job.rank else publish())


def _ties(nodes: list[Node]) -> dict[str, str]:
    """For each tensor that has come before: its first name."""
    first: dict[Any, str] = {}
    ties = {}
    for node in nodes:
        name = node.keys[0]
        if node.kind != "tensor" or not isinstance(name, str) or node.item.dtype not in safetensors.CODES:
            raise ShardingError(
                f"safetensors can't hold {paths.label(node.keys)}. Give a flat dict from text to tensors of "
                f"{', '.join(safetensors.DTYPES)}, or use format='dcp'."
            )
        ties[name] = first.setdefault((node.value.layout, *map(memory, node.value.shards)), name)
    return {name: other for name, other in ties.items() if name != other}


def _published(job: Job, model: Any, tensors: Tensors, ties: dict[str, str], folder: Path) -> Contents:
    found: list[Contents] = []

    def keys() -> list[list[str]]:
        found.append(hugging_face.published(model, tensors, ties, folder))
        return [list(conversion.sources) for weights in found[0].weights for conversion in weights.conversions]

    first, *others = job.together(keys)
    if any(theirs != first for theirs in others):
        raise ShardingError(f"ranks would export different keys of this {type(model).__name__}. Build it alike on all.")
    return found[0]


def _write_configs(tree: Any, folder: Path) -> None:
    """For a model that has a config like those of transformers, and that `hp/hf/` doesn't know."""
    if hasattr(getattr(tree, "config", None), "to_json_file"):
        config = copy.copy(tree.config)
        config.dtype = getattr(tree, "dtype", None)  # from_pretrained casts the weights to it
        config.to_json_file(folder / "config.json")
        if getattr(tree, "generation_config", None) is not None:
            tree.generation_config.to_json_file(folder / "generation_config.json")


def _gathered(weights: Weights) -> Iterator[tuple[Conversion, Tensors]]:
    for conversion in weights.conversions:
        nodes = {key: Node((key,), "tensor", x) for key, x in conversion.sources.items()}
        wholes = {key: node.read(node.value.layout.whole)[0] for key, node in nodes.items()}
        yield conversion, wholes
        wholes.clear()  # before the next ones arrive


def _write(weights: Weights, gathered: Iterator[tuple[Conversion, Tensors]], drafts: Path) -> None:
    """Into files of `drafts` that are named by their numbers."""
    drafts.mkdir()
    with contextlib.ExitStack() as stack:
        writers = []
        for number, part in enumerate(weights.parts):
            stream = stack.enter_context((drafts / str(number)).open("xb"))
            ties = {name: first for name, first in weights.ties.items() if first in part}
            writers.append(safetensors.Writer(stream, part, ties, published=weights.facts is not None))
        homes = {name: writer for writer, part in zip(writers, weights.parts) for name in part}
        for conversion, wholes in gathered:
            stored = conversion.convert(wholes)
            for name in list(stored):
                homes.pop(name).add(name, stored.pop(name))
        if homes:
            raise ShardingError(f"converting the weights didn't give {list(homes)}. Save with format='dcp'.")
        for writer in writers:
            writer.finish()


def _publish(weights: Weights, drafts: Path, file: Path, stem: str) -> None:
    """At every moment the folder has the old weights whole, or the new. Readers prefer one file to an index."""
    file.parent.mkdir(exist_ok=True)
    index, count = file.with_name(f"{file.name}.index.json"), len(weights.parts)

    def write_index(files: list[Path]) -> None:
        homes = {name: home.name for home, part in zip(files, weights.parts) for name in part}
        with (drafts / "index").open("wb") as stream:
            stream.write(
                json.dumps({"metadata": weights.facts, "weight_map": homes}, indent=2, sort_keys=True).encode()
            )
            sync_file(stream)
        commit(drafts / "index", index)

    if count == 1:
        commit(drafts / "0", file)
        files = [file]
    else:
        usual = [file.with_stem(f"{file.stem}-{number:05}-of-{count:05}") for number in range(1, count + 1)]
        is_taken = any(part.exists() for part in usual)
        files = [part.with_stem(f"{part.stem}-{stem}") for part in usual] if is_taken else usual
        for number, part in enumerate(files):
            commit(drafts / str(number), part)
        write_index(files)
        with contextlib.suppress(OSError):  # where there are no hard links, the parts keep the names that they have
            for part, final in zip(files, usual) if is_taken else ():
                os.link(part, drafts / "link")
                commit(drafts / "link", final)
            write_index(usual)
            files = usual
        files.append(index)
    if weights.facts is not None:
        earlier = re.compile(rf"{file.stem}(-\d{{5}}-of-\d{{5}}(-hp-\w+)?)?\.safetensors(\.index\.json)?")
        remove(*(old for old in file.parent.iterdir() if earlier.fullmatch(old.name) and old not in files))
