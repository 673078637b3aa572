"""Every collective as one exchange of pieces between the ranks along some axes."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hp.layout import Coords, Mesh, boxes
from hp.layout.boxes import Piece
from hp.layout.moves import Hop
from hp.runtime.shards import Shards, combine, put

Wait = Callable[[], list[Shards]]  # waits for a collective, and gives new contiguous shards for each hop


class Transfer(NamedTuple):
    peer: Coords
    piece: Piece


class _Group:
    """The ranks that take part in one collective, with their boxes on one side of it."""

    def __init__(self, hop: Hop, member: Coords, sending: bool) -> None:
        self.hop, self.sending = hop, sending
        self.peers = [member | coords for coords in hop.source.mesh.coords(hop.axes)]
        self.finder = boxes.Finder([boxes.box(hop.target if sending else hop.source, peer) for peer in self.peers])
        self.partners = {a: b for a, b in hop.pairs} if sending else {b: a for a, b in hop.pairs}

    def transfers(self, rank: Coords) -> list[Transfer]:
        hop = self.hop
        own = boxes.box(hop.source if self.sending else hop.target, rank)
        if hop.kind == "permute":
            partner = self.partners.get(hop.source.mesh.index(rank, hop.axes))
            places = [partner] if partner is not None and all(own) else []
        else:
            places = self.finder.meeting(own)
        found = []
        for place in places:
            peer, theirs = self.peers[place], self.finder.boxes[place]
            if hop.kind != "broadcast" or _is_owner(hop, rank if self.sending else peer):
                found.append(Transfer(peer, boxes.piece(own, theirs) if self.sending else boxes.piece(theirs, own)))
        return found


def _is_owner(hop: Hop, rank: Coords) -> bool:
    owners = dict(hop.source.owners)
    return all(rank[axis] == owners.get(axis, 0) for axis in hop.axes)


def transfers(hop: Hop, rank: Coords, sending: bool) -> list[Transfer]:
    """What a rank sends to each of its peers, or receives from them; itself included, in mesh order."""
    return _Group(hop, rank, sending).transfers(rank)


@functools.lru_cache(maxsize=512)
def arrivals(hop: Hop) -> list[tuple[tuple[int, ...], list[Transfer]]]:
    """For each shard that this process ends with: its shape, and where its pieces come from."""
    groups: dict[tuple[int, ...], _Group] = {}
    found = []
    for rank in hop.target.mesh.slots(hop.target.axes):
        others = tuple(index for axis, index in rank.items() if axis not in hop.axes)
        if others not in groups:
            groups[others] = _Group(hop, rank, sending=False)
        found.append((hop.target.local_shape(rank), groups[others].transfers(rank)))
    return found


@functools.lru_cache(maxsize=512)
def _joined_along(hop: Hop) -> int | None:
    """For a gather whose pieces come in order along one dim, that dim."""
    changed = [d for d, (old, new) in enumerate(zip(hop.source.dims, hop.target.dims)) if old != new]
    if hop.kind != "all_gather" or len(changed) != 1:
        return None
    (dim,) = changed
    for shape, came in arrivals(hop):
        edges = [0, *(edge for _, piece in came for run in piece.target[dim] for edge in run), shape[dim]]
        if edges[::2] != edges[1::2]:
            return None
    return dim


def assemble(
    hop: Hop, shape: tuple[int, ...], came: list[Transfer], pieces: list[torch.Tensor], like: torch.Tensor
) -> torch.Tensor:
    if pieces and hop.kind in ("all_reduce", "reduce_scatter"):
        return combine(hop.reduction, pieces).contiguous()
    if len(pieces) > 1 and (dim := _joined_along(hop)) is not None:
        return torch.cat(pieces, dim).contiguous()
    shard = like.new_empty(shape) if pieces else like.new_zeros(shape)
    for transfer, piece in zip(came, pieces):
        put(shard, transfer.piece.target, piece)
    return shard


class Backend(abc.ABC):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    @abc.abstractmethod
    def start(
        self, hops: Sequence[Hop], shards: Sequence[Shards], spare: bool = False, label: str = "", borrows: bool = True
    ) -> Wait:
        """Begin one collective. Several hops are a bucket.

        spare: nobody needs `shards` afterwards, so they may be written and returned.
        label: on whose behalf it runs, for errors.
        borrows: it may go on reading `shards` until it has ended. A bucket of reductions never does.
        """

    @abc.abstractmethod
    def compare_notes(self, note: Any) -> list[Any]:
        """Every process's `note`, by global rank: plain data, for checks that ranks agree."""
