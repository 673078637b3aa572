"""The search: always look closer at the candidate that seems best, until the best is one that has had a full trial.

A candidate's cost is known first by an estimate, then by trials of a shallow model, and last by a trial of the whole.
What the closer looks show corrects the estimates of similar candidates. Budgets count traced ops and not time, so the
result is the same on any machine.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable

from hp.planning.candidates import Candidate, Role, Space
from hp.planning.depth import DEPTHS
from hp.planning.estimates import Cost, Estimator
from hp.planning.trials import Subject, Trial
from hp.timing.hardware import Hardware

_MOST_NODES, _MOST_TRIED = 100_000, 60  # for candidates that have only an estimate
_MOST_NODES_IN_FULL = 60_000  # for those that have had shallow trials, once one is known to fit
_STRANGER = 0.95  # a further factor on the time of one that is like none of those tried
_CURIOUS, _FEW_NODES = 0.75, 8_000  # and on any, while trials have cost next to nothing
_WORTH_VARYING = 0.995  # after that, a variant is varied in turn only if it takes less of the time than this


class Look(enum.Enum):
    """How closely a cost is known. Each has the factors by which the true time and memory may well be less."""

    ESTIMATE = 0.97, 0.9
    SHALLOW = 0.995, 0.98
    FULL = 1, 1


@dataclasses.dataclass(eq=False)
class Entry:
    candidate: Candidate
    estimate: Cost
    cost: Cost
    look: Look = Look.ESTIMATE
    trial: Trial | None = None  # the last
    like: "Entry | None" = None  # of which it is a variant
    is_varied: bool = False

    @functools.cached_property
    def kind(self) -> Hashable:
        """Which sorts of parallelism it has. How wrong an estimate is for one kind says nothing of another."""
        c = self.candidate
        groups = [Role.BATCH_AND_EXPERTS], [Role.SEQUENCE], [Role.TENSOR], c.fsdp_roles
        return tuple(bool(c.names(*roles)) for roles in groups)

    @functools.cached_property
    def family(self) -> Hashable:
        """Estimates are wrong alike for candidates that differ only in how they spread the weights."""
        c = self.candidate
        counts = (c.count(role) for role in (Role.NOTHING, Role.BATCH_AND_EXPERTS, Role.SEQUENCE, Role.TENSOR))
        return *counts, c.scatters, c.groups, c.dropped, bool(c.names(*c.fsdp_roles))


class Search:
    def __init__(self, subject: Subject, space: Space, hardware: Hardware, tell: Callable[["Search"], None]) -> None:
        self.subject, self.space, self.hardware, self.tell = subject, space, hardware, tell
        self.stacks = [] if space.stages else space.ways.sketch.stacks
        self.estimator, self.entries = Estimator(space, hardware), dict[Candidate, Entry]()
        self.tried: list[Entry] = []
        self.earlier = 0  # how many of those were tried for another goal
        self.failures: dict[Candidate, Exception] = {}
        self.nodes = dict.fromkeys(Look, 0)  # traced, by the look that the candidates had before
        self.shallow_error = Cost(0, 0)  # by how much the last full trial cost more than its shallow ones said
        for candidate in space.candidates():
            self._add(candidate)

    def _add(self, candidate: Candidate, like: Entry | None = None) -> None:
        if candidate not in self.entries and candidate not in self.failures:
            estimate = self.estimator(candidate)
            self.entries[candidate] = Entry(candidate, estimate, estimate, like=like)

    def _hopes(self) -> dict[Entry, Cost]:
        """For each candidate, the least that it may well cost."""
        errors = {
            entry.family: Cost(*(known - estimated for known, estimated in zip(entry.cost, entry.estimate)))
            for entry in sorted(self.tried, key=lambda entry: -entry.cost.seconds)
        }
        is_curious = self.nodes[Look.ESTIMATE] < _FEW_NODES
        least_errors = {
            entry.kind: Cost(min(errors[entry.family].seconds, 0 if is_curious else math.inf), 0)
            for entry in sorted(self.tried, key=lambda entry: -errors[entry.family].seconds)
        }
        hopes = {}
        for entry in self.entries.values():
            cost, (time, memory) = entry.cost, entry.look.value
            if entry.look is Look.ESTIMATE and entry.like:
                more_work = max(entry.estimate.seconds - entry.like.estimate.seconds, 0)
                leaves_more_whole = entry.candidate.dropped != entry.like.candidate.dropped
                cost = Cost(entry.like.cost.seconds + leaves_more_whole * more_work / 2, entry.like.cost.peak_bytes)
            elif entry.look is not Look.FULL:
                unknown = least_errors.get(entry.kind, Cost(0, 0))
                error = self.shallow_error if entry.look is Look.SHALLOW else errors.get(entry.family, unknown)
                cost = Cost(cost.seconds + error.seconds, cost.peak_bytes + error.peak_bytes)
                time *= _STRANGER if error is unknown else 1
            if entry.trial and not entry.is_varied:  # one of its variants may be faster
                time = Look.ESTIMATE.value[0]
            if not entry.is_varied and is_curious:
                time *= _CURIOUS
            hopes[entry] = Cost(cost.seconds * time, cost.peak_bytes * memory)
        return hopes

    def fastest(self, memory: float) -> Entry | None:
        return self._best(lambda cost: cost, memory)

    def smallest(self) -> Entry | None:
        self.nodes, self.earlier = dict.fromkeys(Look, 0), len(self.tried)
        return self._best(lambda cost: cost[::-1], math.inf)

    def _best(self, key: Callable[[Cost], tuple[float, ...]], memory: float) -> Entry | None:
        while True:
            hopes = {entry: cost for entry, cost in self._hopes().items() if cost.peak_bytes <= memory}
            known = [entry for entry in hopes if entry.look is not Look.ESTIMATE]
            has_an_answer = any(entry.look is Look.FULL for entry in known)
            is_open = {
                Look.ESTIMATE: self._may_try(0.7 if known else 2),
                Look.SHALLOW: not has_an_answer or self.nodes[Look.SHALLOW] < _MOST_NODES_IN_FULL,
                Look.FULL: True,
            }
            may_vary = self._may_try(1)  # the rest of the budget is kept for variants
            entries = [entry for entry in hopes if is_open[entry.look] or (entry.like and not entry.trial and may_vary)]
            if not entries:
                return None
            entry = min(entries, key=lambda entry: key(hopes[entry]))
            if entry.trial and not entry.is_varied:
                entry.is_varied = True
                for variant in self.space.variants(entry.candidate):
                    self._add(variant, entry)
                continue
            if entry.look is Look.FULL:
                return entry
            self._look_closer(entry)
            self.tell(self)

    def _may_try(self, share: float) -> bool:
        return self.nodes[Look.ESTIMATE] < share * _MOST_NODES and len(self.tried) - self.earlier < share * _MOST_TRIED

    def _look_closer(self, entry: Entry) -> None:
        specs, is_shallow = self.space.specs(entry.candidate), self.stacks and entry.look is Look.ESTIMATE
        try:
            trials = [
                self.subject.trial(specs, self.hardware, self.stacks if is_shallow else [], depth)
                for depth in (DEPTHS if is_shallow else [0])
            ]
        except Exception as error:  # the step ran on one rank, so it is these specs that it can't take
            self.failures[entry.candidate] = error
            self.nodes[entry.look] += len(self.space.ways.sketch.forward)
            del self.entries[entry.candidate]
            return
        self.nodes[entry.look] += sum(trial.nodes for trial in trials)
        cost = self._extended(*trials) if is_shallow else Cost(trials[0].timing.seconds, trials[0].peak_bytes)
        if entry.look is Look.SHALLOW:
            self.shallow_error = Cost(
                cost.seconds - entry.cost.seconds, min(cost.peak_bytes - entry.cost.peak_bytes, 0)
            )
        else:
            self.tried.append(entry)
        gain = 1 if self.nodes[Look.ESTIMATE] < _FEW_NODES else _WORTH_VARYING
        entry.is_varied |= bool(entry.like and cost.seconds >= gain * entry.like.cost.seconds)  # go on only downhill
        entry.cost, entry.trial, entry.look = cost, trials[-1], Look.SHALLOW if is_shallow else Look.FULL

    def _extended(self, shallow: Trial, deeper: Trial) -> Cost:
        """Time is linear in depth. A peak also jumps while buckets fill, so its growth is taken from what piles up."""
        module = self.subject.module
        sizes = [sum(x.numel() for x in module.get_submodule(stack.names[0]).parameters()) for stack in self.stacks]
        lacking = sum(size * (len(stack.keys) - DEPTHS[1]) for size, stack in zip(sizes, self.stacks))
        times = lacking / (sum(sizes) * (DEPTHS[1] - DEPTHS[0]))
        growth = min(deeper.peak_bytes - shallow.peak_bytes, sum(deeper.piling_bytes) - sum(shallow.piling_bytes))
        seconds = deeper.timing.seconds + times * (deeper.timing.seconds - shallow.timing.seconds)
        return Cost(seconds, deeper.peak_bytes + times * growth)
