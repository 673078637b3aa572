"""Every rank in this process."""

from collections.abc import Callable
from typing import Any

import torch

from hp.layout.moves import Hop
from hp.runtime.backends.base import Backend, arrivals, assemble
from hp.runtime.shards import Shards, local_hop, take


class Simulated(Backend):
    def start(self, hop: Hop, shards: Shards, spare: bool = False) -> Callable[[], Shards]:
        if hop.kind == "reduce_scatter":
            return self._reduce_then_cut(hop, shards)
        new = []
        for shape, came in arrivals(hop):
            pieces = [take(shards[self.mesh.slot(peer, hop.source.axes)], piece.source) for peer, piece in came]
            new.append(assemble(hop, shape, came, pieces, shards[0]))
        return lambda: tuple(new)

    def _reduce_then_cut(self, hop: Hop, shards: Shards) -> Callable[[], Shards]:
        """The same sums as a piece for each pair of ranks would give, in a step a rank."""
        reduced = hop.source.replace(pending=hop.target.pending)
        totals = self.start(Hop("all_reduce", hop.axes, hop.source, reduced), shards)()
        parts = local_hop(Hop("slice", (), reduced, hop.target), totals)
        new = tuple(part.clone(memory_format=torch.contiguous_format) for part in parts)
        return lambda: new

    def compare_notes(self, note: Any) -> list[Any]:
        return [note]
