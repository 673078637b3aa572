"""Parcels: all that a rank sends to its peers in one collective, laid end to end in one buffer."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hp.compat import private
from hp.layout.boxes import Box
from hp.layout.moves import Hop
from hp.runtime.backends.base import arrivals, assemble, transfers
from hp.runtime.shards import take


class Manifest(NamedTuple):
    """What this rank exchanges for some hops. A *member* is a position among those. Lists go by peer, then member."""

    hops: tuple[Hop, ...]
    going: list[tuple[int, Box]]  # a member, and a part of its shard
    coming: list[torch.Tensor]  # without data
    bytes_going: list[int]  # to each peer
    bytes_coming: list[int]
    sources: list[list[int | Box]]  # for each member's pieces: a position in `coming`, or a part of its own shard


@functools.lru_cache(maxsize=512)
def manifest(hops: tuple[Hop, ...], ranks: tuple[int, ...], to_self: bool = False) -> Manifest:
    """`ranks` are those of the group, in its order. to_self: this rank's own pieces travel too."""
    mesh = hops[0].source.mesh
    me = mesh.local_coords[0]
    sent = [{mesh.rank_at(peer): piece for peer, piece in transfers(hop, me, sending=True)} for hop in hops]
    came = [{mesh.rank_at(peer): piece for peer, piece in arrivals(hop)[0][1]} for hop in hops]
    going, coming, bytes_going, bytes_coming = [], list[torch.Tensor](), [0] * len(ranks), [0] * len(ranks)
    positions: dict[tuple[int, int], int] = {}
    for k, rank in enumerate(ranks):
        for member, hop in enumerate(hops if to_self or rank != mesh.rank_at(me) else ()):
            if piece := sent[member].get(rank):
                going.append((member, piece.source))
                bytes_going[k] += math.prod(piece.shape) * hop.source.dtype.itemsize
            if piece := came[member].get(rank):
                positions[member, rank] = len(coming)
                with private.no_modes():
                    coming.append(torch.empty(piece.shape, dtype=hop.source.dtype, device="meta"))
                bytes_coming[k] += coming[-1].nbytes
    sources = [
        [positions.get((member, rank), piece.source) for rank, piece in pieces.items()]
        for member, pieces in enumerate(came)
    ]
    return Manifest(hops, going, coming, bytes_going, bytes_coming, sources)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def joined(pieces: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """The pieces' bytes. One dense piece is not copied."""
    if len({piece.dtype for piece in pieces}) > 1:
        pieces = list(map(as_bytes, pieces))
    return as_bytes(private.flatten(pieces) if pieces else like.new_empty(0))


def parted(buffer: torch.Tensor, likes: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Undo `joined`, into views where the bytes are aligned."""
    if len({like.dtype for like in likes}) == 1:
        return private.unflatten(buffer.view(likes[0].dtype), likes)
    parts = zip(buffer.split([like.nbytes for like in likes]), likes)
    return [(x.clone() if x.storage_offset() % y.itemsize else x).view(y.dtype).view(y.shape) for x, y in parts]


def pack(listed: Manifest, shards: Sequence[torch.Tensor]) -> torch.Tensor:
    return joined([take(shards[member], box) for member, box in listed.going], shards[0])


def own_pieces(listed: Manifest, shards: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For each member, the piece that doesn't travel, or an empty one. It may be a view of the shard."""
    boxes = [next((source for source in sources if not isinstance(source, int)), None) for sources in listed.sources]
    return [shard.new_empty(0) if box is None else take(shard, box) for shard, box in zip(shards, boxes)]


def unpack(listed: Manifest, buffer: torch.Tensor, own: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each member's new shard, in memory of its own."""
    parts = parted(buffer, listed.coming) if listed.coming else ()
    return [
        assemble(hop, *arrivals(hop)[0], [parts[k] if isinstance(k, int) else mine for k in sources], mine)
        for hop, sources, mine in zip(listed.hops, listed.sources, own)
    ]
