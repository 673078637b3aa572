"""Schedules: the order in which stages work on microbatches, as one list for all ranks.

Stage `s` is on index `s % ranks`. Each schedule gives every entry a time that is later than those of the entries which
it needs, and sorts by it. Ranks start their work and their sends in the order of that list, so none can deadlock.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS = "forward", "backward", "weights"


class Entry(NamedTuple):
    stage: int
    microbatch: int
    kind: str  # with WEIGHTS in the list, BACKWARD gives only the gradients that other stages wait for


class Span(NamedTuple):
    entry: Entry
    start: float
    end: float


def forward_only(stages: int, ranks: int, count: int) -> list[Entry]:
    entries = [Entry(stage, micro, FORWARD) for micro in range(count) for stage in range(stages)]
    return sorted(entries, key=lambda entry: _turn(entry.microbatch, stages, ranks) + entry.stage)


def _turn(micro: int, stages: int, ranks: int) -> int:
    """Microbatches go in groups of `ranks`, and a rank takes a group through all its stages before the next."""
    return micro // ranks * stages + micro % ranks


def gpipe(stages: int, ranks: int, count: int) -> list[Entry]:
    """All forwards, and then all backwards."""
    forwards = forward_only(stages, ranks, count)
    return forwards + [Entry(stages - 1 - stage, micro, BACKWARD) for stage, micro, _ in forwards]


def _alternating_times(stages: int, ranks: int, count: int) -> dict[Entry, float]:
    """On a rank, forwards have the even times and backwards the odd ones, or the other way round."""
    times: dict[Entry, float] = {}
    for micro in range(count):
        for stage in range(stages):
            index, turn = stage % ranks, _turn(micro, stages, ranks)
            way = 2 * (stage - index) + index  # from the first stage to this one
            times[Entry(stage, micro, FORWARD)] = 2 * turn + way
            times[Entry(stage, micro, BACKWARD)] = 2 * turn + 2 * (2 * stages - ranks) - 1 - way
    return times


def one_forward_one_backward(stages: int, ranks: int, count: int) -> list[Entry]:
    """A backward comes as soon as it can, so a rank holds activations for at most `stages` forwards."""
    times = _alternating_times(stages, ranks, count)
    return sorted(times, key=times.__getitem__)


def zero_bubble(stages: int, ranks: int, count: int) -> list[Entry]:
    """As 1F1B, but early stages fill the wait for their first backward with more forwards, and late ones fill the wait
    after their last with weights' gradients that they have put off. This follows ZB-H2 (Qi and others, 2023).

    With one stage a rank, only the last are put off. The others are quicker while their operands are in the cache.
    """
    times = _alternating_times(stages, ranks, count)
    backwards, end = [entry for entry in times if entry.kind == BACKWARD], max(times.values()) + 2 * ranks
    for entry in backwards:
        if stages > ranks:
            delay: float = 2 * (entry.stage % ranks)
        else:
            times[entry] += 2 * (stages - 1 - entry.stage)
            delay = end if entry.microbatch + entry.stage + 1 >= count else 0
        times[entry._replace(kind=WEIGHTS)] = times[entry] + delay + 0.5
    return sorted(times, key=times.__getitem__)


SCHEDULES = {"gpipe": gpipe, "1f1b": one_forward_one_backward, "zero_bubble": zero_bubble}


def needed_by(entry: Entry, stages: int) -> Entry | None:
    """The entry that must have ended before this one starts."""
    stage, micro, kind = entry
    if kind == FORWARD:
        return Entry(stage - 1, micro, FORWARD) if stage else None
    if kind == WEIGHTS:
        return Entry(stage, micro, BACKWARD)
    return Entry(stage + 1, micro, BACKWARD) if stage + 1 < stages else Entry(stage, micro, FORWARD)


def timeline(entries: Sequence[Entry], stages: int, ranks: int, cost: Callable[[Entry], float]) -> list[Span]:
    """When each entry would run, in order of start. Each rank keeps the order of its own."""
    free, spans = [0.0] * ranks, dict[Entry, Span]()
    for entry in entries:
        before = needed_by(entry, stages)
        start = max(free[entry.stage % ranks], spans[before].end if before else 0)
        spans[entry] = Span(entry, start, start + cost(entry))
        free[entry.stage % ranks] = spans[entry].end
    return sorted(spans.values(), key=lambda span: span.start)
