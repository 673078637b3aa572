"""Ways: what one axis can split at once. Each is a set of colours of which no two split the same tensor.

The *batch* and the *sequence* are the two best ways that split data and no matrix.
The *tensor* way splits matrices.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator

import torch

from hp.graph.graph import Node, Symbol
from hp.planning.colours import Colour, Seed, colours_of
from hp.planning.probes import Cut
from hp.planning.sketch import Sketch, is_product, nbytes
from hp.planning.trials import Source

_NOTICEABLE = 0.01  # of the step's time


@dataclasses.dataclass(eq=False)
class Way:
    sketch: Sketch
    colours: list[Colour]

    @functools.cached_property
    def seeds(self) -> dict[Source, Seed]:
        return {seed.source: seed for colour in self.colours for seed in colour.seeds}

    @functools.cached_property
    def cuts(self) -> dict[Symbol, Cut]:
        return {symbol: cut for colour in self.colours for symbol, cut in colour.cuts.items()}

    @functools.cached_property
    def nodes(self) -> dict[Node, None]:
        """Those whose work it divides."""
        return {node: None for c in self.colours for node, step in c.outcomes if step.results or step.summed}

    @functools.cached_property
    def sums(self) -> dict[Node, int]:
        """The bytes that ops leave pending."""
        return {node: step.summed for c in self.colours for node, step in c.outcomes if step.summed}

    @functools.cached_property
    def moves(self) -> dict[Node, int]:
        return {node: step.moved for c in self.colours for node, step in c.outcomes if step.moved}

    @functools.cached_property
    def whole_inputs(self) -> dict[Symbol, Node]:
        """The activations that its split products take whole, each with one of those. Their gradients are sums."""
        operands = ((symbol, node) for node in self.nodes if is_product(node) for symbol in node.operands)
        whole = (
            (s, n) for s, n in operands if s not in self.cuts and self.sketch.source_of(s) not in self.sketch.weights
        )
        return {[*self.sketch.origins(symbol)][-1]: node for symbol, node in whole}

    @functools.cached_property
    def seconds(self) -> float:
        return sum(self.sketch.seconds[node] for node in self.nodes)

    @property
    def merit(self) -> tuple[float, float]:
        """The work that it divides, for each byte that it sends."""
        sent = [*self.sums.items(), *self.moves.items(), *((n, nbytes(s)) for s, n in self.whole_inputs.items())]
        traffic = sum(size * self.sketch.repeats[node] for node, size in sent)
        return float(f"{self.seconds / (traffic + 1):.1e}"), self.seconds

    def kind_of(self, colour: Colour) -> Hashable:
        """Equal for those of layers that repeat each other."""
        shapes = {source: symbol.shards[0].shape for symbol, source in self.sketch.sources.items()}
        return tuple(
            sorted((shapes[seed.source], seed.dim) for seed in colour.seeds if seed.source in self.sketch.matrices)
        )

    @functools.cached_property
    def kinds(self) -> list[Hashable]:
        """In the order of the graph, which is the same for any size of axis."""
        ordered = sorted(self.colours, key=lambda colour: min(self.sketch.forward[node] for node, _ in colour.outcomes))
        return list(dict.fromkeys(map(self.kind_of, ordered)))

    def without(self, kinds: Iterable[Hashable]) -> "Way":
        return Way(self.sketch, [colour for colour in self.colours if self.kind_of(colour) not in kinds])


def _greedy(sketch: Sketch, colours: list[Colour]) -> Way:
    chosen, taken = [], set[Symbol]()
    for colour in sorted(colours, key=lambda colour: Way(sketch, [colour]).merit, reverse=True):
        if taken.isdisjoint(colour.cuts):
            chosen.append(colour)
            taken.update(colour.cuts)
    return Way(sketch, chosen)


def _matrices(sketch: Sketch, colour: Colour) -> set[Source]:
    return {seed.source for seed in colour.seeds if seed.source in sketch.matrices}


def _widened(way: Way, colours: list[Colour]) -> Way:
    """A colour takes the place of its only rival, if it splits that one's matrices and more."""
    chosen = list(way.colours)
    for colour in colours:
        rivals = [other for other in chosen if not other.cuts.keys().isdisjoint(colour.cuts)]
        if len(rivals) == 1 and _matrices(way.sketch, rivals[0]) < _matrices(way.sketch, colour):
            chosen[chosen.index(rivals[0])] = colour
    return Way(way.sketch, chosen)


class Ways:
    def __init__(self, sketch: Sketch, device: torch.device) -> None:
        self.sketch = sketch
        self.colours = functools.cache(lambda ranks: colours_of(sketch, ranks, device))
        self.tensor, self.boundaries = functools.cache(self._tensor), functools.cache(self._boundaries)
        self.shapes = {source: symbol.shards[0].shape for symbol, source in sketch.sources.items()}
        found = list(self._of_data())
        has_one_row = len(found) == 1 and all(self.dims(found[0]).values())
        self.batch, self.sequence, *_ = [None] * has_one_row + [*found, None, None]

    def _of_data(self) -> Iterator[Way]:
        sketch, least = self.sketch, _NOTICEABLE * sum(self.sketch.seconds.values())
        rest = [c for c in self.colours(2) if any(seed.source in sketch.data for seed in c.seeds)]
        rest = [c for c in rest if not _matrices(sketch, c) and Way(sketch, [c]).seconds > least / len(sketch.data)]
        for _ in range(2):
            if rest:
                yield (way := _greedy(sketch, rest))
                rest = [colour for colour in rest if colour not in way.colours]

    def dims(self, way: Way) -> dict[Source, int]:
        """The dim of each tensor that a way of data splits. An argument that only masks or labels goes by its shape."""
        found: dict[Source, int] = {
            source: seed.dim for source, seed in way.seeds.items() if source in self.sketch.data
        }
        starts = {self.shapes[source][: d + 1] for source, d in found.items()}
        arguments = [source for source in self.sketch.data if isinstance(source, int)]
        alike: dict[Source, int] = {
            s: len(start) - 1 for s in arguments for start in sorted(starts) if self.shapes[s][: len(start)] == start
        }
        return alike | found

    def length(self, way: Way | None) -> int:
        """Over how many ranks a way of data can be split."""
        return max(self.shapes[source][d] for source, d in self.dims(way).items()) if way else 1

    def _tensor(self, ranks: int, dropped: frozenset[Hashable]) -> Way:
        if dropped:
            return self.tensor(ranks, frozenset()).without(dropped)
        colours = [colour for colour in self.colours(ranks) if _matrices(self.sketch, colour)]
        return _widened(_greedy(self.sketch, colours), colours)

    def _boundaries(self, way: Way) -> tuple[dict[str, Symbol], dict[str, Symbol]]:
        """For Megatron's sequence parallelism: the submodules' results that are scattered, and that are gathered."""
        sketch = self.sketch
        calls = [(call, call.result) for call in sketch.calls if call.result and len(call.result.shards[0].shape) > 2]
        scattered, gathered = {}, {}
        for node in way.sums:
            width = node.results[0].shards[0].shape[-1:]
            around = ((c, r) for c, r in calls if sketch.forward[node] in c.nodes and r.shards[0].shape[-1:] == width)
            if (found := next(around, None)) and (is_product(node) or found[0].nodes[-1] == sketch.forward[node]):
                scattered[found[0].name] = found[1]
        for symbol in way.whole_inputs:
            made = ((call, result) for call, result in calls if symbol in sketch.origins(result))
            if (found := next(made, None)) and found[0].name not in scattered:
                gathered[found[0].name] = found[1]
        return (scattered, gathered) if gathered else ({}, {})
