"""A tracer that makes a move once for neighbouring ops."""

from typing import Any

from hp.graph.tracer import Tracer
from hp.layout.moves import Hop
from hp.runtime.record import Collective
from hp.runtime.shards import Shards
from hp.runtime.value import Value

_NEAR = 32  # steps within which a move is used again, rather than made again


class ReusingTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self._recent: dict[Any, tuple[int, Any, Shards]] = {}

    def collective(self, hop: Hop, shards: Shards, entry: Collective, origin: Value | None) -> Shards:
        """Never reuses across forward and backward: that would keep weights whole."""
        if origin is None or hop.kind not in ("all_gather", "all_to_all") or hop.source.dtype.is_complex:
            return super().collective(hop, shards, entry, origin)
        if (root := origin.root or origin) in self.shared_roots:
            return super().collective(hop, shards, entry, origin)
        key = self.places_of(root)[0], root.writes, origin.operand, origin.offset, hop, self.current_phase()
        step, place, moved = self._recent.get(key, (-_NEAR, None, ()))
        if len(self.steps) - step < _NEAR:
            self.steps[-1].reads.append(place)
        else:
            place, moved = object(), super().collective(hop, shards, entry, origin)
            self.steps[-1].writes.append(place)
            self._recent[key] = len(self.steps), place, moved
        return tuple(shard.clone() for shard in moved)  # a later pass drops the copies that nobody writes to
