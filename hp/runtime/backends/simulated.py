"""Every rank in this process."""

from collections.abc import Callable
from typing import Any

from hp.layout.moves import Hop
from hp.runtime.backends.base import Backend, arrivals, assemble
from hp.runtime.pieces import Shards, take


class Simulated(Backend):
    def start(self, hop: Hop, shards: Shards, spare: bool = False) -> Callable[[], Shards]:
        new = []
        for shape, came in arrivals(hop):
            pieces = [take(shards[self.mesh.slot(peer, hop.source.axes)], piece.source) for peer, piece in came]
            new.append(assemble(hop, shape, came, pieces, shards[0]))
        return lambda: tuple(new)

    def compare_notes(self, note: Any) -> list[Any]:
        return [note]
