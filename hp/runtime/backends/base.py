"""Every collective as one exchange of pieces between the ranks along some axes."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hp.layout import Coords, Mesh, boxes
from hp.layout.boxes import Piece
from hp.layout.moves import Hop
from hp.runtime.pieces import Shards, combine, put


class Transfer(NamedTuple):
    peer: Coords
    piece: Piece


def _piece(hop: Hop, sender: Coords, receiver: Coords) -> Piece | None:
    mesh = hop.source.mesh
    if hop.kind == "broadcast" and any(sender[axis] != dict(hop.source.owners).get(axis, 0) for axis in hop.axes):
        return None
    if hop.kind == "permute" and (mesh.index(sender, hop.axes), mesh.index(receiver, hop.axes)) not in hop.pairs:
        return None
    piece = boxes.piece(boxes.box(hop.source, sender), boxes.box(hop.target, receiver))
    return None if 0 in piece.shape else piece


def transfers(hop: Hop, rank: Coords, sending: bool) -> list[Transfer]:
    """What a rank sends to each of its peers, or receives from them; itself included, in mesh order."""
    peers = [rank | coords for coords in hop.source.mesh.coords(hop.axes)]
    pieces = [_piece(hop, rank, peer) if sending else _piece(hop, peer, rank) for peer in peers]
    return [Transfer(peer, piece) for peer, piece in zip(peers, pieces) if piece]


@functools.lru_cache(maxsize=512)
def arrivals(hop: Hop) -> list[tuple[tuple[int, ...], list[Transfer]]]:
    """For each shard that this process ends with: its shape, and where its pieces come from."""
    slots = hop.target.mesh.slots(hop.target.axes)
    return [(hop.target.local_shape(rank), transfers(hop, rank, sending=False)) for rank in slots]


def assemble(
    hop: Hop, shape: tuple[int, ...], came: list[Transfer], pieces: list[torch.Tensor], like: torch.Tensor
) -> torch.Tensor:
    if pieces and hop.kind in ("all_reduce", "reduce_scatter"):
        return combine(hop.reduction, pieces).contiguous()
    shard = like.new_empty(shape) if pieces else like.new_zeros(shape)
    for transfer, piece in zip(came, pieces):
        put(shard, transfer.piece.target, piece)
    return shard


class Backend(abc.ABC):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    @abc.abstractmethod
    def start(self, hop: Hop, shards: Shards, spare: bool = False) -> Callable[[], Shards]:
        """Begin a collective; the result waits for it, and gives new contiguous shards.

        spare: nobody needs `shards` afterwards, so they may be written and returned.
        """

    def start_all(
        self, hops: Sequence[Hop], shards: Sequence[Shards], spare: bool, label: str
    ) -> Callable[[], list[Shards]]:
        """Begin one collective, or all_reduces that may travel as one. `label` says on whose behalf, for errors."""
        waits = [self.start(hop, mine, spare) for hop, mine in zip(hops, shards)]
        return lambda: [wait() for wait in waits]

    @abc.abstractmethod
    def compare_notes(self, note: Any) -> list[Any]:
        """Every process's `note`, by global rank: plain data, for checks that ranks agree."""
