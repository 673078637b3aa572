"""Which files a path means, and which format they are in."""

import json
import os
import re
from pathlib import Path
from typing import Any

from hp.checkpoint import dcp, safetensors, torch_save
from hp.checkpoint.files import Damaged, Snapshot, damaged, inside, reading
from hp.checkpoint.reader import Reader
from hp.errors import ShardingError

_PUBLISHED = (safetensors.WEIGHTS, "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_READABLE = "a checkpoint's folder, a safetensors file, a file that torch.save wrote, or an index.json of such files"


def open_checkpoint(snapshot: Snapshot, path: Path) -> tuple[Reader, str | None]:
    """A reader of what is at `path`, and a warning if a folder has other weights that may be newer."""
    if not path.exists():
        raise ShardingError(f"{path} is missing. Give the path of {_READABLE}.")
    if not path.is_dir():
        return _read(snapshot, path, [path]), None
    chosen, *others = _candidates(path)
    reader = _read(snapshot, path, chosen)
    newer = [file for files in others for file in files if _written(file) >= max(map(_written, chosen))]
    if not newer:
        return reader, None
    return reader, (
        f"hp.load reads {chosen[0]}, though {newer[0].name} in the same folder is as new or newer. "
        "To choose, give the path of either file in place of the folder's."
    )


def open_with_adapters(snapshot: Snapshot, path: Path, names: list[str]) -> tuple[Reader, str | None]:
    """The same for a model of transformers or peft, whose adapters have these names. There may be only adapters."""
    if path.name == safetensors.ADAPTER:
        files = {"": path}
    else:
        files = {home: file for home in ["", *names] if (file := path / home / safetensors.ADAPTER).exists()}
    has_more = any((path / name).exists() for name in (dcp.METADATA, *_PUBLISHED))
    reader, warning = open_checkpoint(snapshot, path) if has_more or not files else (Reader(path, {}, True), None)
    reader.adapters = {home: _read_file(snapshot, file) for home, file in files.items()}
    return reader, warning


def _written(file: Path) -> int:
    try:
        return file.stat().st_mtime_ns
    except OSError:  # a save has just removed it
        return 0


def _candidates(folder: Path) -> list[list[Path]]:
    """Each set of files in the folder that could be read by itself, in order of preference."""
    names = sorted(file.name for file in folder.iterdir())
    by_rank = [name for name in names if dcp.RANKS_METADATA.fullmatch(name)]
    # Beside a model's own files, other safetensors are its parts, or something else such as an adapter.
    has_model = any((folder / name).exists() for name in _PUBLISHED[:2])
    loose = [] if has_model else [name for name in names if name.endswith(".safetensors")]
    published = [[name] for name in _PUBLISHED]
    groups = [[dcp.METADATA], by_rank, *published[:2], loose, *published[2:]]
    if found := [[folder / name for name in group] for group in groups if group and os.path.lexists(folder / group[0])]:
        return found
    remedy = "Give the folder of a save that finished"
    if saved := [name for name in names if re.search(r"\.(pt|pth|bin|ckpt|index\.json)$", name)]:
        remedy += f", or the path of one file, such as {folder / saved[0]}"
    raise ShardingError(f"{folder / dcp.METADATA} is missing, and the folder has no safetensors files. {remedy}.")


def _read(snapshot: Snapshot, path: Path, files: list[Path]) -> Reader:
    if files[0].name.endswith(dcp.METADATA):
        return Reader(path, dcp.read(snapshot, files))
    if len(files) > 1:
        return Reader(path, _joined(snapshot, files), published=True)
    file = files[0]
    head = snapshot.read(file, 64)
    if not safetensors.starts(head) and head.lstrip().startswith(b"{") and file.suffix != ".safetensors":
        return Reader(path, _indexed(snapshot, file), published=True)
    return Reader(path, _read_file(snapshot, file), published=not torch_save.starts(head) or file.name in _PUBLISHED)


def _read_file(snapshot: Snapshot, file: Path) -> Any:
    head = snapshot.read(file, 64)
    if file.suffix == ".distcp":
        raise ShardingError(f"{file} is only a part of a checkpoint. Give the path of its folder.")
    if head.startswith(b"version https://git-lfs"):
        raise ShardingError(f"{file} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.")
    if torch_save.starts(head) and not safetensors.starts(head):
        return torch_save.read(snapshot, file)
    if safetensors.starts(head) or file.suffix == ".safetensors":
        return safetensors.read(snapshot, file)
    if len(head) < 16:
        raise damaged(file, f"is cut short: it has {len(head)} bytes")
    raise Damaged(f"{file} is in no format that hp reads. Give the path of {_READABLE}.")


def _indexed(snapshot: Snapshot, index: Path) -> dict[str, Any]:
    """The tensors that a Hugging Face index lists."""
    with reading(index):
        homes = json.loads(snapshot.read(index)).get("weight_map")
        if homes is None:
            raise ShardingError(f"{index} has no 'weight_map', so it lists no weights. Give the path of {_READABLE}.")
        files = {name: _read_file(snapshot, inside(index.parent, name)) for name in dict.fromkeys(homes.values())}
        return {name: files[home][name] for name, home in homes.items()}


def _joined(snapshot: Snapshot, files: list[Path]) -> dict[str, Any]:
    tensors, homes = {}, dict[str, Path]()
    for file in files:
        for name, tensor in _read_file(snapshot, file).items():
            if homes.setdefault(name, file) != file:
                raise ShardingError(f"{name!r} is in both {homes[name]} and {file}. Give the path of one.")
            tensors[name] = tensor
    return tensors
