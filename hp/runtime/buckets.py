"""Buckets: several hops of one kind that travel as one collective. Eager code and jit's passes fill them alike."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

from hp.layout.moves import Hop
from hp.runtime.record import Collective


@functools.lru_cache(maxsize=1024)
def key_of(hop: Hop) -> Hashable:
    """Equal for hops that can share a bucket. A gather moves bytes, so its members' dtypes may differ."""
    if hop.kind == "all_gather":
        return hop.kind, hop.source.mesh, hop.source.home, hop.axes
    return hop.kind, hop.source.mesh, hop.source.home, hop.axes, hop.reduction, hop.source.dtype


def size_of(hop: Hop) -> int:
    """The elements of a rank's shard, on the side where the tensor is split further."""
    return (hop.source if hop.kind == "all_gather" else hop.target).shard_numel


def capacity(hop: Hop, layer_size: int) -> int:
    """The sum of sizes that a bucket of gradients may hold. `layer_size` is that of one layer's weights.

    Under HSDP an all_reduce follows each reduce_scatter. Both then go two layers at a time, to stay at one a layer.
    """
    return 2 * layer_size if hop.kind == "all_reduce" or hop.target.pending else layer_size


def entry_of(members: Sequence[Collective]) -> Collective:
    """What `record` lists for a bucket."""
    first = members[0]
    if len(members) == 1:
        return first
    nbytes = sum(entry.nbytes for entry in members)
    return dataclasses.replace(first, nbytes=nbytes, why=f"{len(members)} packed together, as: {first.why}")
