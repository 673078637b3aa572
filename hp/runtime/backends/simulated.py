"""Every rank in this process."""

from collections.abc import Sequence
from typing import Any

import torch

from hp.layout.moves import Hop
from hp.runtime.backends.base import Backend, Wait, arrivals, assemble
from hp.runtime.shards import Shards, local_hop, take


class Simulated(Backend):
    def start(
        self, hops: Sequence[Hop], shards: Sequence[Shards], spare: bool = False, label: str = "", borrows: bool = True
    ) -> Wait:
        new = list(map(self._run, hops, shards))
        return lambda: new

    def _run(self, hop: Hop, shards: Shards) -> Shards:
        if hop.is_send:  # replicas are stored once
            return tuple(shard.clone(memory_format=torch.contiguous_format) for shard in shards)
        if hop.kind == "reduce_scatter":  # the same sums as a piece for each pair of ranks would give, in a step a rank
            reduced = hop.source.replace(pending=hop.target.pending)
            totals = self._run(Hop("all_reduce", hop.axes, hop.source, reduced), shards)
            parts = local_hop(Hop("slice", (), reduced, hop.target), totals)
            return tuple(part.clone(memory_format=torch.contiguous_format) for part in parts)
        new = []
        for shape, came in arrivals(hop):
            pieces = [take(shards[self.mesh.slot(peer, hop.source.axes)], piece.source) for peer, piece in came]
            new.append(assemble(hop, shape, came, pieces, shards[0]))
        return tuple(new)

    def compare_notes(self, note: Any) -> list[Any]:
        return [note]
