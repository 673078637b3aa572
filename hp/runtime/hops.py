"""Running hops, alone or as a bucket: locally, on a back end, or in a trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.layout import Layout
from hp.layout.moves import Hop
from hp.runtime import buckets
from hp.runtime.agreement import agree
from hp.runtime.backends import backend_of
from hp.runtime.context import state
from hp.runtime.record import Collective, note, permit
from hp.runtime.shards import Shards, local_hop
from hp.runtime.value import Value, blank, is_ghost


class Move(NamedTuple):
    hop: Hop
    value: Value
    order: tuple[int, ...]  # of its dims in memory, which the result keeps


def run_hop(hop: Hop, value: Value, source: Layout, target: Layout, order: tuple[int, ...]) -> Value:
    """A hop of the move from `source` to `target`. A local one may not copy."""
    if hop.kind == "all_to_all" and state.filled < 1:
        hop = hop._replace(filled=state.filled)
    if not hop.local:
        return start([Move(hop, value, order)], [permit(hop, source, target)])()[0]

    def run() -> Value:
        if is_ghost(hop.source) or is_ghost(hop.target):
            return blank(value.operand.moved(hop.target), value.shards[0])
        return Value(value.operand.moved(hop.target), local_hop(hop, value.shards))

    return state.tracer.move(hop, None, value, run) if state.tracer else run()


def start(moves: Sequence[Move], entries: Sequence[Any]) -> Callable[[], list[Value]]:
    """Begin one collective for all the hops, with the entries that `permit` gave. The result waits for it."""
    if all(entries):
        note(buckets.entry_of(entries))
    if tracer := state.tracer:
        traced = [tracer.move(m.hop, e, m.value, functools.partial(_traced, m, e)) for m, e in zip(moves, entries)]
        tracer.pack(len(moves))
        return lambda: traced
    hops, shards = zip(*map(_in_memory_order, moves))
    ends = [(value.operand.moved(hop.target), order) for hop, value, order in moves]
    if ends[0][0].device.type == "meta" or isinstance(shards[0][0], private.FakeTensor):
        return lambda: [blank(operand, shards[0][0]) for operand, _ in ends]
    check = agree.before_collective(mesh := hops[0].source.mesh, hops[0].meeting_axes)
    agree.on_collective(hops, state.op)
    wait = backend_of(mesh).start(hops, shards)

    def finish() -> list[Value]:
        arrived = wait()
        if check:
            check()
        return [Value(operand, _in_own_order(new, order)) for (operand, order), new in zip(ends, arrived)]

    return finish


def _traced(move: Move, entry: Collective) -> Value:
    assert state.tracer
    arrived = state.tracer.exchange(*_in_memory_order(move), entry, move.value.operand.device)
    return Value(move.value.operand.moved(move.hop.target), _in_own_order(arrived, move.order))


_permuted = functools.lru_cache(maxsize=1024)(Hop.permuted)


def _in_memory_order(move: Move) -> tuple[Hop, Shards]:
    hop, shards, order = move.hop, move.value.shards, move.order
    if shards[0].is_conj() or shards[0].is_neg():
        shards = tuple(torch.empty_like(shard).copy_(shard) for shard in shards)
    if order == tuple(sorted(order)):
        return hop, shards
    return _permuted(hop, order), tuple([shard.permute(order) for shard in shards])


def _in_own_order(shards: Shards, order: tuple[int, ...]) -> Shards:
    if order == tuple(sorted(order)):
        return shards
    back = [order.index(d) for d in range(len(order))]
    return tuple([shard.permute(back) for shard in shards])


def cast(value: Value, dtype: torch.dtype) -> Value:
    """Shard by shard, so that a pending sum stays pending. It may be `value` itself."""
    if value.layout.dtype == dtype:
        return value
    operand = value.operand.moved(value.layout.replace(dtype=dtype))
    return Value(operand, tuple(shard.to(dtype) for shard in value.shards))
