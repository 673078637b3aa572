"""Reducing gradients about a layer at a time, while backward goes on.

A gradient whose reduction is put off is *awaited*. It has its final layout and its memory, which is filled when its
bucket arrives. To the rest of hp it is a stale mirror, so whoever reads it sooner has it filled then.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import torch

from hp.compat import private
from hp.layout import Layout
from hp.layout.moves import route
from hp.ops.operand import Operand
from hp.runtime import aliasing, buckets, hops
from hp.runtime.agreement import agree
from hp.runtime.context import is_eager, requested
from hp.runtime.record import Collective, permit
from hp.runtime.value import Link, Value, blank


@dataclasses.dataclass(eq=False)
class _Bucket:
    members: list[hops.Move] = dataclasses.field(default_factory=list)
    entries: list[Collective | None] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    size: int = 0
    wait: Callable[[], list[Value]] | None = None  # once it has started


@dataclasses.dataclass(eq=False)
class _Sum:
    """Local work on awaited gradients: a cast, or a sum."""

    result: Value
    terms: Sequence[Value]
    adds: bool  # to what `result` holds


class _Queue(threading.local):
    def __init__(self) -> None:
        self.open: dict[Hashable, _Bucket] = {}
        self.flying: list[_Bucket] = []
        self.sums: dict[_Sum, None] = {}
        self.backward: int | None = None  # the pass that has put something off


_queue = _Queue()


def is_awaited(value: Value) -> bool:
    return bool(value.memory.link and value.memory.link.arrive)


@functools.lru_cache(maxsize=1024)
def _kinds(source: Layout, target: Layout) -> set[str]:
    """Those of the move's collectives, if it only reduces, and leaves the tensor split."""
    settling, rest = route(source, target)
    kinds = {hop.kind for hop in settling}
    only_reduces = not rest and kinds <= {"reduce_scatter", "all_reduce"} and not source.is_manual
    return kinds if only_reduces and target.split_axes else set()


def can_put_off(value: Value, target: Layout) -> bool:
    """An all_reduce alone is put off only under HSDP. Otherwise one rank alone may read its result in a hook."""
    kinds = _kinds(value.layout, target)
    is_due = "reduce_scatter" in kinds or (kinds and is_awaited(value))
    return bool(is_due) and not torch.is_grad_enabled() and is_eager()


def reduced(value: Value, target: Layout, layer_size: int) -> Value:
    """An awaited value. Nothing may write to `value` afterwards."""
    if _queue.backward != private.current_backward():
        _queue.backward = private.current_backward()
        private.after_backward(_finish_all)
    for hop in route(value.layout, target)[0]:
        entry, key, size = permit(hop, hop.source, hop.target), buckets.key_of(hop), buckets.size_of(hop)
        if key in _queue.open and _queue.open[key].size + size > buckets.capacity(hop, layer_size):
            _start(_queue.open[key])
        bucket = _queue.open.setdefault(key, _Bucket())
        bucket.members.append(hops.Move(hop, value, value.operand.order))
        bucket.entries.append(entry)
        bucket.size += size
        value = _awaited(value.operand.moved(hop.target), value, functools.partial(_finish_for_a_read, bucket))
        bucket.results.append(value)
    return value


def summed(operand: Operand, terms: Sequence[Value]) -> Value:
    """The sum of values in one layout, as `operand`, which may have another dtype. One term may be awaited, or more."""
    result = blank(operand, terms[0].shards[0])
    _enqueue(_Sum(result, terms, adds=False))
    return result


def add_to(total: Value, term: Value) -> None:
    _enqueue(_Sum(total, [term], adds=True))


def _enqueue(work: _Sum) -> None:
    work.result.memory.link = Link(work.terms[0], asked=True, arrive=functools.partial(_add_up, work))
    _queue.sums[work] = None


def _awaited(operand: Operand, source: Value, arrive: Callable[[], None]) -> Value:
    new = blank(operand, source.shards[0])
    new.memory.link = Link(source, asked=True, arrive=arrive)
    return new


def _arrived(value: Value) -> None:
    value.memory.link = None
    value.memory.writes += 1


def _start(bucket: _Bucket) -> None:
    """The one before it has had its time, and its memory is wanted."""
    del _queue.open[buckets.key_of(bucket.members[0].hop)]
    for member in bucket.members:
        aliasing.refresh(member.value)
    while _queue.flying:
        _finish(_queue.flying[0])
    bucket.wait = hops.start(bucket.members, bucket.entries)
    _queue.flying.append(bucket)
    bucket.members = []
    for result in bucket.results:  # let go of the whole gradients
        if link := result.memory.link:
            link.base = Value(result.operand, ())


def _finish_for_a_read(bucket: _Bucket) -> None:
    if private.is_in_a_backward_hook():
        agree.all_are_here(bucket.results[0].layout.mesh, "reads a gradient that has yet to be reduced")
    _finish(bucket)


def _finish(bucket: _Bucket) -> None:
    if not bucket.wait:
        _start(bucket)
    assert bucket.wait
    _queue.flying.remove(bucket)
    for result, arrived in zip(bucket.results, bucket.wait()):
        _arrived(aliasing.fill(result, arrived.shards))
    for work in list(_queue.sums):
        if work in _queue.sums and not any(map(is_awaited, work.terms)):
            _add_up(work)


def _add_up(work: _Sum) -> None:
    del _queue.sums[work]
    for k, term in enumerate(work.terms):
        for mine, theirs in zip(work.result.shards, aliasing.read(term, term.layout)):
            mine.add_(theirs) if k or work.adds else mine.copy_(theirs)
    _arrived(work.result)


def _finish_all() -> None:
    def finish() -> None:
        while _queue.open:
            _start(next(iter(_queue.open.values())))
        while _queue.flying:
            _finish(_queue.flying[0])

    _queue.backward = None
    requested("accumulating a gradient", None, finish)
