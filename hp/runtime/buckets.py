"""Buckets: several hops of one kind that travel as one collective. Eager code and jit's passes fill them alike."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

from hp.layout.moves import Hop
from hp.runtime.record import Collective

SMALL, MOST = 4 << 20, 16 << 20  # bytes of all_reduces: the most for one member, and for a bucket
_LAYERS_IN_AN_ALL_REDUCE = 8


@functools.lru_cache(maxsize=4096)
def key_of(hop: Hop) -> Hashable:
    """Equal for hops that can share a bucket. A gather moves bytes, so its members' dtypes may differ."""
    if hop.kind == "all_gather":
        return hop.kind, hop.source.mesh, hop.axes
    return hop.kind, hop.source.mesh, hop.axes, hop.reduction, hop.source.dtype


def size_of(hop: Hop) -> int:
    """The elements of a rank's shard, on the side where the tensor is split further."""
    return (hop.source if hop.kind == "all_gather" else hop.target).shard_numel


def capacity(hop: Hop, layer_size: int) -> int:
    """The sum of sizes that a bucket of such hops may hold. `layer_size` is that of one layer's weights."""
    in_all_reduce = MOST // hop.source.dtype.itemsize
    if hop.kind == "all_reduce":
        return max(in_all_reduce, 2 * layer_size)
    # Under HSDP an all_reduce follows. Where few layers fit in one, both go two layers at a time.
    if hop.kind == "reduce_scatter" and hop.target.pending and layer_size * _LAYERS_IN_AN_ALL_REDUCE > in_all_reduce:
        return 2 * layer_size
    return layer_size


def entry_of(members: Sequence[Collective]) -> Collective:
    """What `record` lists for a bucket."""
    first = members[0]
    if len(members) == 1:
        return first
    nbytes = sum(entry.nbytes for entry in members)
    return dataclasses.replace(first, nbytes=nbytes, why=f"{len(members)} packed together, as: {first.why}")
