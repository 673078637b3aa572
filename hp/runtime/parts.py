"""Data that each process loads for itself, joined into sharded tensors."""

import numbers
import zlib
from typing import Any, NamedTuple

import torch

from hp import trees
from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.layout import Factored, Interleaved, Layout, Mesh, P, Ragged
from hp.layout.layout import check_spec
from hp.layout.spec import axes_of
from hp.runtime.agreement import agree
from hp.runtime.backends import backend_of
from hp.runtime.context import state
from hp.runtime.place import check_mesh, distribute, from_local, layout_for
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import ShardedTensor

_NAME = "hp.from_parts"


def from_parts(tree: Any, mesh: Mesh, specs: Any) -> Any:
    """Each process's own part of the data, joined in order along the first dim that the spec splits.

    >>> mesh = hp.Mesh((2,), ("dp",))
    >>> index, count = mesh.part("dp")
    >>> hp.layout_of(hp.from_parts(torch.ones(7, 3).tensor_split(count)[index], mesh, hp.P("dp")))
    f32[7@dp, 3]

    Parts may differ in length along that dim, and may be empty. Any other difference between ranks is an error on
    all of them, and so are different values on ranks for which `mesh.part` gives one index.
    On a simulated mesh the one part is the whole, and this is `distribute`. Differentiable.
    """
    check_mesh(mesh)
    if mesh.backend != "distributed" or isinstance(tree, torch.nn.Module):
        return distribute(tree, mesh, specs)
    if state.tracer:
        raise ShardingError(
            f"{_NAME} asks the other ranks for their lengths, which a traced function can't do ({user_line()}). "
            "Call it first, and pass its result in."
        )
    reports = _exchange(mesh, tree, specs)
    _check_alike(reports)
    paths = (path for path, _ in trees.named_leaves(tree, "tree"))
    done: dict[Any, torch.Tensor] = {}

    def one(x: Any, spec: Any) -> Any:
        path = next(paths)
        notes = [report[path] for report in reports]
        _check_copies(mesh, notes, _joined_axes(x, spec))
        if not isinstance(x, torch.Tensor) or spec is None:
            return x
        key = spec, *(note.first_path for note in notes)  # a tie holds if every rank has it
        if key not in done:
            done[key] = _placed(x, mesh, _as_spec(spec), [note.length for note in notes])
        return done[key]

    return trees.map_with_specs(one, tree, specs, "tree")


class _Note(NamedTuple):
    """What a rank tells the others of one container or leaf of its tree."""

    kind: str  # must be the same on every rank
    contents: str = ""  # must be the same on ranks that share a part
    length: int = 0  # along the joined dim
    first_path: str = ""  # where this tensor first occurs in the tree


def _as_spec(spec: Any) -> Any:
    return spec.spec if isinstance(spec, Layout) else spec


def _joined_dim(x: Any, spec: Any) -> int | None:
    """None if `x` is not a part, but a whole value."""
    spec = _as_spec(spec)
    if not isinstance(x, torch.Tensor) or isinstance(x, ShardedTensor) or not isinstance(spec, P):
        return None
    return next((dim for dim in range(x.ndim) if axes_of(spec[dim])), None)


def _joined_axes(x: Any, spec: Any) -> tuple[str, ...]:
    dim = _joined_dim(x, spec)
    return () if dim is None else axes_of(_as_spec(spec)[dim])


def _note_of_tensor(x: torch.Tensor, mesh: Mesh, spec: Any, first_path: str) -> _Note:
    details = f"{', requiring grad' if x.requires_grad else ''}, with the spec {_as_spec(spec)}"
    if isinstance(x, ShardedTensor):
        return _Note(f"the sharded tensor {x._value.layout}{details}", first_path=first_path)
    dim = _joined_dim(x, spec)
    shape = ", ".join("*" if d == dim else str(size) for d, size in enumerate(x.shape))
    is_shared = mesh.count(_joined_axes(x, spec)) < mesh.size
    checksum = agree.checksum(x) if is_shared and not x.is_meta else 0
    return _Note(
        f"{x.dtype} of shape [{shape}]{details}",
        f"shape {tuple(x.shape)} and values of checksum {checksum:08x}",
        0 if dim is None else x.shape[dim],
        first_path,
    )


def _note_of_other(node: Any) -> _Note:
    kind = f"a {type(node).__name__}"
    if (items := trees.children(node)) is not None:
        return _Note(f"{kind} with the keys {list(items)}")
    if isinstance(node, numbers.Number | str | bytes | torch.Size | torch.dtype):
        return _Note(kind, repr(node))
    if hasattr(node, "__array_interface__"):  # a NumPy array, or an image
        return _Note(kind, f"values of checksum {zlib.crc32(node.tobytes()):08x}")
    return _Note(kind)


def _notes(mesh: Mesh, tree: Any, specs: Any) -> dict[str, _Note]:
    leaf_specs = []

    def collect(x: Any, spec: Any) -> Any:
        if isinstance(x, torch.Tensor):
            if spec is not None:
                check_spec(mesh, _as_spec(spec))
            leaf_specs.append(spec)
        return x

    trees.map_with_specs(collect, tree, specs, "tree")
    supply, first_paths, notes = iter(leaf_specs), dict[int, str](), {}
    for path, node in trees.named_nodes(tree, "tree"):
        if isinstance(node, torch.Tensor):
            notes[path] = _note_of_tensor(node, mesh, next(supply), first_paths.setdefault(id(node), path))
        else:
            notes[path] = _note_of_other(node)
    return notes


def _exchange(mesh: Mesh, tree: Any, specs: Any) -> list[dict[str, _Note]]:
    """Every rank's notes, by global rank. A rank whose specs don't fit its tree says so, and all raise."""
    with private.no_modes(), private.below_autograd():
        try:
            mine: Any = _notes(mesh, tree, specs)
        except ShardingError as error:
            mine = str(error)
        messages = backend_of(mesh).compare_notes({_NAME: mine})
    if len(messages) < mesh.size:  # torch's fake process group, which has no other process
        messages *= mesh.size
    for rank, message in enumerate(messages):
        if _NAME not in message:
            raise ShardingError(
                f"ranks have taken different paths: this one is at {_NAME} ({user_line()}), and rank {rank} is not. "
                "Give every rank the same number of batches, with empty parts if need be."
            )
        if isinstance(message[_NAME], str):
            raise ShardingError(f"on rank {rank}, {message[_NAME]}")
    return [{path: _Note(*note) for path, note in message[_NAME].items()} for message in messages]


def _check_alike(reports: list[dict[str, _Note]]) -> None:
    absent = _Note("nothing there")
    for rank, report in enumerate(reports):
        for path in sorted(reports[0] | report, key=len, reverse=True):  # a leaf says more than its container
            first, theirs = reports[0].get(path, absent).kind, report.get(path, absent).kind
            if first != theirs:
                raise ShardingError(
                    f"{path} differs between ranks ({user_line()}): rank 0 has {first}, and rank {rank} has {theirs}. "
                    "Parts may differ only in length along the first split dim. Pad the other dims to one size, "
                    "and give every rank the same tree and dtypes, even for an empty part."
                )


def _check_copies(mesh: Mesh, notes: list[_Note], axes: tuple[str, ...]) -> None:
    """Ranks that differ only on axes other than `axes` hold copies of one part."""
    holders: dict[int, int] = {}
    for rank, coords in zip(mesh.ranks, mesh.coords(mesh.axis_names)):
        first = holders.setdefault(mesh.index(coords, axes), rank)
        if notes[rank].contents == notes[first].contents:
            continue
        if axes:
            remedy = (
                f"They share a part: load it by mesh.part({axes}), not by the global rank, and seed any shuffling or "
                "augmentation alike on both. A part is whole in its other dims; hp.from_local joins blocks."
            )
        else:
            remedy = "Only a tensor with a split dim is joined. Make it one, or take it out of the tree."
        raise ShardingError(
            f"rank {first} has {notes[first].contents}, and rank {rank} has {notes[rank].contents} ({user_line()}), "
            f"but they must have the same. {remedy}"
        )


def _placed(x: torch.Tensor, mesh: Mesh, spec: P, lengths: list[int]) -> torch.Tensor:
    """`lengths` has each part's, by global rank."""
    dim, axes = _joined_dim(x, spec), _joined_axes(x, spec)
    if dim is not None:
        by_part = {mesh.index(at, axes): lengths[rank] for rank, at in zip(mesh.ranks, mesh.coords(mesh.axis_names))}
        cuts = Ragged(axes, [by_part[index] for index in range(len(by_part))])
        shape = (*x.shape[:dim], sum(cuts.sizes), *x.shape[dim + 1 :])
        own = x.to(x.device if x.is_meta else mesh.device, copy=True, memory_format=torch.contiguous_format)
        x = from_local([own], Layout(mesh, shape, P(*[None] * dim, cuts), x.dtype))
        if not isinstance(spec[dim], Ragged | Interleaved | Factored):  # it names no cuts, so the rows stay put
            spec = P(*spec.dims[:dim], cuts, *spec.dims[dim + 1 :], partial=spec.partial, on=spec.on)
    return move(x, layout_for(x, mesh, spec), Request(_NAME))
