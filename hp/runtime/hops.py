"""Running one hop of a move: locally, on a back end, or in a trace."""

import torch

from hp.compat import private
from hp.layout import Layout
from hp.layout.moves import Hop
from hp.ops.meta import Operand
from hp.runtime.agreement import agree
from hp.runtime.backends import backend_of
from hp.runtime.context import state
from hp.runtime.record import Collective, note
from hp.runtime.shards import Shards, local_hop
from hp.runtime.value import Value, blank


def run_hop(hop: Hop, value: Value, source: Layout, target: Layout, order: tuple[int, ...]) -> Value:
    """A hop of the move from `source` to `target`. Dims keep their `order` in memory; a local hop may not copy."""
    entry = None if hop.local else note(hop, source, target)

    def run() -> Value:
        shards = local_hop(hop, value.shards) if hop.local else _collective(hop, value.shards, order, entry)
        return Value(value.operand.moved(hop.target), shards)

    return state.tracer.move(hop, entry, value, run) if state.tracer else run()


def _collective(hop: Hop, shards: Shards, order: tuple[int, ...], entry: Collective | None) -> Shards:
    if shards[0].is_conj() or shards[0].is_neg():
        shards = tuple(torch.empty_like(shard).copy_(shard) for shard in shards)
    if order != tuple(sorted(order)):
        turned = _collective(hop.permuted(order), tuple(shard.permute(order) for shard in shards), (), entry)
        return tuple(shard.permute([order.index(d) for d in range(len(order))]) for shard in turned)
    if state.tracer and entry:
        return state.tracer.exchange(hop, shards, entry)
    if shards[0].is_meta or isinstance(shards[0], private.FakeTensor):
        return blank(Operand(hop.target), shards[0]).shards
    mesh = hop.source.mesh
    check = agree.before_collective(mesh, hop.axes)
    agree.on_collective([hop], state.op)
    shards = backend_of(mesh).start([hop], [shards])()[0]
    if check:
        check()
    return shards
