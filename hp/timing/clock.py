"""Going through a rank's work with a clock for its kernels, one for Python, and one for each kind of link.

A collective runs from its start until its links have carried it. A kernel waits only for those whose results it reads,
so traffic is hidden just where the program overlaps it. With stages, each index of their axis has clocks of its own.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from hp.graph.program import Storage
from hp.layout.moves import Hop
from hp.timing.costs import Transfer, kernel_seconds, transfer
from hp.timing.hardware import Hardware
from hp.timing.work import Kind, Tasks, Work, most_flops


class LineTime(NamedTuple):
    compute: float
    traffic: float


@dataclasses.dataclass(frozen=True, repr=False)
class Timing:
    """A call's predicted seconds, as the rank that works most spends them."""

    seconds: float
    compute: float  # in kernels, or waiting for Python to start them
    traffic: float  # waiting for collectives, or held up by them
    bubble: float  # waiting for other stages
    utilisation: float  # the busiest rank's FLOPs, over what the hardware's `flops` would allow in that time
    lines: dict[str, LineTime]  # by the user's line

    def __repr__(self) -> str:
        from hp.display import times

        return times.text(self)

    def _repr_html_(self) -> str:
        from hp.display import times

        return times.html(self)


def _transfer(hops: Sequence[Hop], hardware: Hardware) -> Transfer:
    return transfer(hops[0].kind, hops[0].source.mesh, hops[0].axes, sum(hop.nbytes for hop in hops), hardware)


class _Clocks:
    """Those of one rank."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.traits = hardware, hardware._traits
        self.now = self.python = self.link = self.network = 0.0  # when each is free again
        self.arrivals: dict[Storage, tuple[float, str | None]] = {}  # with its line, or None if another stage sends it
        self.compute, self.traffic = (
            collections.defaultdict[str, float](float),
            collections.defaultdict[str, float](float),
        )

    @property
    def busy(self) -> float:
        return sum(self.compute.values()) + sum(self.traffic.values())

    def wait_until(self, time: float, line: str | None) -> None:
        if time > self.now and line is not None:
            self.traffic[line] += time - self.now
        self.now = max(self.now, time)

    def run(self, work: Work, seconds: float) -> None:
        for storage in work.reads if self.arrivals else ():
            if storage in self.arrivals:
                self.wait_until(*self.arrivals.pop(storage))
        launches = work.is_launched * (work.calls if self.traits.is_host else min(work.calls, 1))
        python = self.traits.dispatch * work.calls if work.kind is Kind.DISPATCH else self.traits.launch * launches
        if work.loops_on_cpus and not self.traits.is_host:
            python /= 8
        self.python = (self.now if self.traits.is_host else self.python) + python
        end = max(self.now, self.python) + seconds
        self.compute[work.line] += end - self.now
        self.now = end

    def start(self, work: Work, takes: Transfer) -> float:
        """When it ends."""
        start = max(self.now, self.network if takes.network else self.link)
        if takes.link:
            self.link = max(self.link, start) + takes.link
        if takes.network:
            self.network = start + takes.network
        self.wait_until(self.now + self.traits.contention * takes.seconds, work.line)
        return start + takes.seconds

    def finish(self) -> None:
        for time, line in self.arrivals.values():
            self.wait_until(time, line)
        self.arrivals.clear()


def _run_alone(works: Sequence[Work], hardware: Hardware) -> _Clocks:
    """A task of a pipeline."""
    clocks = _Clocks(hardware)
    for work in works:
        _run(work, {0: clocks}, [clocks], hardware)
    clocks.finish()
    return clocks


def _run(work: Work, every: dict[int, _Clocks], own: list[_Clocks], hardware: Hardware) -> None:
    seconds = kernel_seconds(work, hardware)
    for clocks in own:
        clocks.run(work, seconds)
    if work.kind is not Kind.COLLECTIVE:
        return
    takes, hop = _transfer(work.hops, hardware), work.hops[0]
    for clocks in own:
        clocks.arrivals.update(dict.fromkeys(work.makes, (end := clocks.start(work, takes), work.line)))
    for _, receiver in hop.pairs if hop.is_send else ():
        every[receiver].arrivals.update(dict.fromkeys(work.makes, (end, None)))


def _run_tasks(tasks: Tasks, every: dict[int, _Clocks], hardware: Hardware) -> None:
    alone = {task: _run_alone(works, hardware) for task, works in tasks.works.items()}
    sending = {task: sum(_transfer([hop], hardware).seconds for hop in hops) for task, hops in tasks.sends.items()}
    ends: list[float] = []
    for clocks in every.values():
        clocks.finish()
    for index, task, after in tasks.turns:
        clocks = every[index]
        if after is not None:
            before = tasks.turns[after]
            clocks.wait_until(ends[after] + (sending[before.task] if before.rank != index else 0), None)
        clocks.python = clocks.now
        clocks.now += alone[task].now
        ends.append(clocks.now)
    for (index, task), count in collections.Counter(turn[:2] for turn in tasks.turns).items():
        for total, own in ((every[index].compute, alone[task].compute), (every[index].traffic, alone[task].traffic)):
            for line, seconds in own.items():
                total[line] += count * seconds


def timing(works: Sequence[Work | Tasks], indices: int, hardware: Hardware) -> Timing:
    """`indices` counts those of the stages' axis."""
    every = {index: _Clocks(hardware) for index in range(indices)}
    for work in works:
        if isinstance(work, Tasks):
            _run_tasks(work, every, hardware)
        else:
            _run(work, every, [every[index] for index in (work.home.indices if work.home else every)], hardware)
    for clocks in every.values():
        clocks.finish()
    seconds, busiest = max(clocks.now for clocks in every.values()), max(every.values(), key=lambda c: c.busy)
    lines = {line: LineTime(busiest.compute[line], busiest.traffic[line]) for line in [*busiest.compute]}
    compute, traffic = (sum(times) for times in zip(LineTime(0, 0), *lines.values()))
    bubble = max(seconds - compute - traffic, 0) if indices > 1 else 0
    return Timing(seconds, compute, traffic, bubble, most_flops(works) / hardware.flops / (seconds or 1), lines)
