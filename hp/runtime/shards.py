"""Cutting shards into pieces, and putting pieces together. All local."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from hp.layout import boxes
from hp.layout.boxes import Box
from hp.layout.moves import Hop

Shards = tuple[torch.Tensor, ...]

_COMBINE: dict[str, Any] = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


def take(shard: torch.Tensor, box: Box) -> torch.Tensor:
    """Part of a shard: a view, if the part is one block."""
    for d, runs in enumerate(box):
        if runs != ((0, shard.shape[d]),):
            parts = [shard.narrow(d, start, stop - start) for start, stop in runs or [(0, 0)]]
            shard = parts[0] if len(parts) == 1 else torch.cat(parts, d)
    return shard


def put(shard: torch.Tensor, box: Box, piece: torch.Tensor, d: int = 0) -> None:
    if d == len(box):
        shard.copy_(piece)
    elif box[d] == ((0, shard.shape[d]),):
        put(shard, box, piece, d + 1)
    elif box[d]:
        for (start, stop), part in zip(box[d], piece.split([stop - start for start, stop in box[d]], d)):
            put(shard.narrow(d, start, stop - start), box, part, d + 1)


def neutral(kind: str, dtype: torch.dtype) -> Any:
    """The value that changes no reduction of this kind."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype == torch.bool:
        return kind == "min"
    if dtype.is_floating_point and dtype.itemsize > 1:
        return -math.inf if kind == "max" else math.inf
    limits: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min if kind == "max" else limits.max


def combine(kind: str, terms: Sequence[torch.Tensor]) -> torch.Tensor:
    dtype = terms[0].dtype
    if dtype.is_floating_point and (dtype.itemsize == 1 or dtype.itemsize == 2 and len(terms) > 2):
        return combine(kind, [term.float() for term in terms]).to(dtype)
    if dtype in (
        torch.uint16,
        torch.uint32,
        torch.uint64,
    ):  # they have no arithmetic; the flipped top bit keeps their order
        flip = -(1 << 63) if kind in ("max", "min") else 0
        return (combine(kind, [term.long() ^ flip for term in terms]) ^ flip).to(dtype)
    total = _COMBINE[kind](terms[0], terms[1])
    for term in terms[2:]:
        _COMBINE[kind](total, term, out=total)
    return total


@functools.lru_cache(maxsize=1024)
def _parts(hop: Hop) -> list[tuple[int, Any, tuple[int, ...]]]:
    """For each shard that a local hop makes: the shard that it comes from, their common piece, and its shape."""
    source, target, mesh = hop.source, hop.target, hop.source.mesh
    counted_once = [axis for axis in hop.axes if axis not in source.split_axes]
    parts = []
    for coords in mesh.slots(target.axes):
        repeat = hop.kind == "pend" and hop.reduction in ("sum", "prod") and any(coords[axis] for axis in counted_once)
        piece = None if repeat else boxes.piece(boxes.box(source, coords), boxes.box(target, coords))
        parts.append((mesh.slot(coords, source.axes), piece, target.local_shape(coords)))
    return parts


def local_hop(hop: Hop, shards: Shards) -> Shards:
    """Run a hop that sends nothing. The result may alias `shards`."""
    new = []
    for slot, piece, shape in _parts(hop):
        shard = shards[slot]
        if piece and piece.shape == shape:
            new.append(take(shard, piece.source))
        else:
            new.append(
                shard.new_full(shape, neutral(hop.reduction, shard.dtype))
                if hop.kind == "pend"
                else shard.new_empty(shape)
            )
            if piece:
                put(new[-1], piece.target, take(shard, piece.source))
    return tuple(new)
