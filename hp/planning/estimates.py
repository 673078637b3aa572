"""An estimate: a candidate's time and memory from the sketch alone. It is rough, and errs on the side of hope."""

import collections
import functools
import math
from typing import NamedTuple

from hp.layout import Mesh
from hp.planning.candidates import OF_BATCH, Candidate, Role, Space
from hp.planning.depth import representative
from hp.planning.sketch import is_product, nbytes
from hp.planning.ways import Way
from hp.timing.costs import transfer
from hp.timing.hardware import Hardware


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float


class Estimator:
    def __init__(self, space: Space, hardware: Hardware) -> None:
        self.space, self.ways, self.sketch, self.hardware = space, space.ways, space.ways.sketch, hardware
        sketch, self.traits = self.sketch, hardware._traits
        self.weights = collections.Counter[object]()  # the bytes that each of the sketch's stands for
        for source, x in {id(x): (source, x) for source, x in reversed(list(space.sources.items()))}.values():
            like = representative(source, sketch.stacks) if isinstance(source, str) else source
            self.weights[like] += x.nbytes if like in sketch.weights else 0
        shallow = sum(nbytes(symbol) for symbol, source in sketch.sources.items() if source in sketch.weights)
        self.activations = max(sketch.peak_bytes - shallow * (1 + sketch.state_bytes), 0)
        products = (node for node in sketch.forward if is_product(node))
        routed = (n for n in products if any(sketch.source_of(symbol) in sketch.experts for symbol in n.operands))
        self.routed = [(min(nbytes(n.operands[0]), nbytes(n.results[0])), sketch.repeats[n]) for n in routed]
        self.work, self.weights_by_split = functools.cache(self._work), functools.cache(self._weights_by_split)
        self.traffic = functools.cache(self._traffic)

    def _work(self, tensor: Way | None) -> dict[tuple[bool, ...], float]:
        """Seconds, by whether the batch, the sequence and the tensor way divide them."""
        found = collections.defaultdict[tuple[bool, ...], float](float)
        for node, seconds in self.sketch.seconds.items():
            found[tuple(bool(way and node in way.nodes) for way in (self.ways.batch, self.ways.sequence, tensor))] += (
                seconds
            )
        return found

    def _weights_by_split(self, tensor: Way | None) -> dict[tuple[bool, bool], int]:
        """Bytes, by whether the tensor way splits them, and whether they are experts."""
        found = collections.Counter[tuple[bool, bool]]()
        for source, size in self.weights.items():
            found[bool(tensor and source in tensor.seeds), source in self.sketch.experts] += size
        return found

    def _traffic(self, way: Way) -> list[tuple[str, int, float]]:
        """A way's collectives: their kind, about the bytes of the whole tensor, and how many there are."""
        sketch, found = self.sketch, collections.defaultdict[tuple[str, int], float](float)
        backward = [(node, nbytes(symbol)) for symbol, node in way.whole_inputs.items()] if sketch.is_training else []
        for node, size in [*way.sums.items(), *backward] if way is not self.ways.sequence else ():
            found["all_reduce", size] += sketch.repeats[node]
        for node, size in way.moves.items():
            found["all_gather", size] += sketch.repeats[node] * (1 + sketch.is_training)
        return [(*key, count) for key, count in found.items()]

    def _sending(self, mesh: Mesh, kind: str, axes: tuple[str, ...], size: float) -> float:
        share = (1 - 1 / mesh.count(axes)) * (2 if kind == "all_reduce" else 1)
        return transfer(kind, mesh, axes, size * share, self.hardware).seconds if axes and size else 0

    def __call__(self, candidate: Candidate) -> Cost:
        ways, sketch, traits, mesh = self.ways, self.sketch, self.traits, self.space.mesh_of(candidate)
        tensor, stages, send = (
            self.space.tensor_way(candidate),
            candidate.count(Role.STAGES),
            functools.partial(self._sending, mesh),
        )
        rows, positions = (
            length / math.ceil(length / candidate.count(*roles))
            for length, roles in ((ways.length(ways.batch), OF_BATCH), (ways.length(ways.sequence), [Role.SEQUENCE]))
        )
        ranks, experts = candidate.count(Role.TENSOR), candidate.count(Role.BATCH_AND_EXPERTS)
        compute = sum(
            seconds / rows**a / positions**b / ranks ** (c or candidate.scatters)
            for (a, b, c), seconds in self.work(tensor).items()
        ) / (1 if ways.batch else experts)

        compute += sketch.causal_seconds / rows / positions / ranks * (1 - 1 / positions) / candidate.groups
        waiting = 0.0
        for way, role, parts in ((tensor, Role.TENSOR, rows * positions), (ways.sequence, Role.SEQUENCE, rows)):
            for kind, size, count in self.traffic(way) if way and candidate.names(role) else ():
                waiting += count * send(kind, candidate.names(role), size / parts) / 2  # some is overlapped
        for size, count in self.routed:
            waiting += count * send("all_to_all", candidate.names(Role.BATCH_AND_EXPERTS), size / rows / positions)

        held = background = 0.0
        for (is_split, is_expert), size in self.weights_by_split(tensor).items():
            own = () if not is_expert else candidate.names(Role.BATCH_AND_EXPERTS)
            spread = tuple(axis for axis in candidate.names(*candidate.fsdp_roles) if axis not in own)
            copies = tuple(axis for axis in candidate.names(*OF_BATCH, Role.SEQUENCE) if axis not in own + spread)
            gathered = size / ranks**is_split / experts**is_expert
            held += gathered / mesh.count(spread)
            layers = max(sketch.repeats.values(), default=1) * 2
            background += layers * send("all_gather", spread, gathered / layers) * (3 if sketch.is_training else 1)
            background += (
                layers * send("all_reduce", copies, gathered / mesh.count(spread) / layers) * sketch.is_training
            )

        launches = sketch.kernels * traits.launch / 2
        compute = compute + launches if traits.is_host else max(compute, launches)
        seconds = max(compute + waiting + traits.contention * background, background) + held * sketch.update_seconds
        peak = held * (1 + sketch.state_bytes) + self.activations / rows / positions / ranks
        return Cost(seconds / stages, peak / stages)
