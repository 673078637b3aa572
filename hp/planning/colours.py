"""Colours: the dims of a sketch that must be split together, such as those that count an attention's heads.

A *seed* is one dim of a weight or of data, split over an axis. Probes follow it through the graph. Two seeds
have one colour if they come to split some tensor alike, or if an op splits the one's tensor to match the other's.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hp.graph.graph import Node, Symbol
from hp.layout import Dim, Mesh
from hp.planning.probes import Cut, Outcome, Prober
from hp.planning.sketch import Sketch
from hp.planning.trials import Source
from hp.runtime.record import unwarned

_GROUPS = 2, 3, 4, 6  # how many parts a fused weight may have
Split = tuple[Symbol, Cut]


class Seed(NamedTuple):
    source: Source
    dim: int
    groups: int  # as for `Interleaved`
    is_free: bool  # no op has to move what it splits


@dataclasses.dataclass(frozen=True, eq=False)
class Colour:
    seeds: list[Seed]  # one a source
    cuts: dict[Symbol, Cut]  # all that it splits
    outcomes: list[tuple[Node, Outcome]]  # for each operand that it splits


class _Painter:
    def __init__(self, sketch: Sketch, prober: Prober) -> None:
        self.sketch, self.prober = sketch, prober
        self.readers = collections.defaultdict[Symbol, list[tuple[Node, int]]](list)
        for node in sketch.forward:
            for position, symbol in enumerate(node.operands):
                self.readers[symbol].append((node, position))
        self.steps: dict[Split, list[tuple[Node, Outcome]]] = {}
        self.leaders: dict[Split, Split] = {}  # of a union-find

    def leader(self, split: Split) -> Split:
        while (above := self.leaders.get(split, split)) != split:
            self.leaders[split] = split = self.leaders.get(above, above)
        return split

    def join(self, a: Split, b: Split) -> None:
        self.leaders[self.leader(a)] = self.leader(b)

    def reach(self, start: Split) -> dict[Split, None]:
        """All that comes to be split by it."""
        found, rest = {start: None}, [start]
        for split in rest:
            if split not in self.steps:
                self._probe(split)
            for node, outcome in self.steps[split]:
                for position, cut in outcome.results.items():
                    if (after := (node.results[position], cut)) not in found:
                        found[after] = None
                        rest.append(after)
        return found

    def _probe(self, split: Split) -> None:
        symbol, cut = split
        self.steps[split] = [(node, self.prober.outcome(node, k, cut)) for node, k in self.readers[symbol]]
        for node, outcome in self.steps[split]:
            for symbols, cuts in ((node.results, outcome.results), (node.operands, outcome.partners)):
                for position, other in cuts.items():
                    self.join((symbols[position], other), split)

    def outcomes(self, splits: dict[Split, None]) -> list[tuple[Node, Outcome]]:
        return [step for split in splits for step in self.steps[split]]

    def seeds(self) -> dict[Seed, dict[Split, None]]:
        """Each with its reach."""
        sketch, found = self.sketch, {}
        for symbol, source in sketch.sources.items():
            is_buffer = isinstance(source, str) and source not in sketch.weights
            if is_buffer and source not in sketch.data:
                continue
            for d, size in enumerate(symbol.shards[0].shape):
                if size >= self.prober.mesh.size and (d or source not in sketch.experts):
                    groups, reach = self._best_groups(symbol, d, _GROUPS if source in sketch.weights else ())
                    is_free = not any(outcome.moved for _, outcome in self.outcomes(reach))
                    if is_free or not is_buffer:
                        found[Seed(source, d, groups, is_free)] = reach
        return found

    def _best_groups(self, symbol: Symbol, d: int, options: Sequence[int]) -> tuple[int, dict[Split, None]]:
        """The fewest for which no view cuts across the split, or else one."""
        mesh, size, tried = self.prober.mesh, symbol.shards[0].shape[d], []
        for groups in (1, *(n for n in options if size % n == 0 and size // n >= mesh.size)):
            dim = Dim.flatten([Dim.whole(groups), Dim.chunked(mesh, size // groups, mesh.axis_names)])
            tried.append((groups, reach := self.reach((symbol, Cut(d, dim)))))
            if not any(outcome.is_awkward for _, outcome in self.outcomes(reach)):
                return tried[-1]
        return tried[0]

    def colour(self, seeds: dict[Seed, dict[Split, None]]) -> Colour:
        """Of a source's seeds, the one that moves least."""
        best: dict[Source, Seed] = {}
        for seed in sorted(seeds, key=lambda seed: sum(step.moved for _, step in self.outcomes(seeds[seed]))):
            best.setdefault(seed.source, seed)
        splits = {split: None for seed in best.values() for split in seeds[seed]}
        return Colour(list(best.values()), dict(reversed(splits)), self.outcomes(splits))  # type: ignore[arg-type]


def colours_of(sketch: Sketch, ranks: int, device: torch.device) -> list[Colour]:
    """For an axis of that many ranks. Whether heads divide among them, for one, depends on it."""
    prober = Prober(Mesh((ranks,), ("x",), device=device, backend="abstract"))
    painter, alike = _Painter(sketch, prober), collections.defaultdict[Split, dict[Seed, dict[Split, None]]](dict)
    prober.policy.meta.device = prober.mesh.device
    with unwarned(), prober.policy.tracing():
        seeds = painter.seeds()
    for seed, reach in seeds.items():
        alike[painter.leader(next(iter(reach)))][seed] = reach
    return list(map(painter.colour, alike.values()))
