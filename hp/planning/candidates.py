"""Candidates: a mesh's shape with a role for each axis, and the specs that follow from that."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hp.graph.graph import Symbol
from hp.layout import Interleaved, Mesh, P
from hp.models.plans import also_split
from hp.planning.depth import representative
from hp.planning.trials import Source, Specs
from hp.planning.ways import Way, Ways


class Role(enum.Enum):
    """What an axis splits, from the outermost axis to the innermost. Each has the name that hp gives such an axis."""

    STAGES = "pp"
    NOTHING = "copy"
    BATCH = "dp"
    BATCH_AND_WEIGHTS = "fsdp"
    BATCH_AND_EXPERTS = "ep"
    SEQUENCE = "cp"
    TENSOR = "tp"


OF_BATCH = Role.BATCH, Role.BATCH_AND_WEIGHTS, Role.BATCH_AND_EXPERTS
_SPARE = Role.NOTHING, Role.BATCH_AND_EXPERTS, Role.SEQUENCE  # along these, most weights would be copies


class Axis(NamedTuple):
    name: str
    size: int
    role: Role


@dataclasses.dataclass(frozen=True)
class Candidate:
    axes: tuple[Axis, ...]
    spreads: bool = False  # weights are also split over the spare axes, as by FSDP
    scatters: bool = False  # the tensor axis splits the sequence between blocks
    groups: int = 1  # of an interleaved sequence
    dropped: frozenset[Hashable] = frozenset()  # the kinds of colour that the tensor axis leaves whole

    def names(self, *roles: Role) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes if axis.role in roles and axis.size > 1)

    def count(self, *roles: Role) -> int:
        return math.prod(axis.size for axis in self.axes if axis.role in roles)

    @property
    def fsdp_roles(self) -> tuple[Role, ...]:
        return Role.BATCH_AND_WEIGHTS, *(_SPARE if self.spreads else ())


def _factorings(size: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (size,)
    for first in range(1, size + 1) if parts > 1 else ():
        if size % first == 0:
            yield from ((first, *rest) for rest in _factorings(size // first, parts - 1))


@dataclasses.dataclass(eq=False)
class Space:
    """All the candidates for a step. `pinned` has a spec for some of the module's tensors."""

    ways: Ways
    mesh: Mesh | int
    device: torch.device
    sources: Mapping[Source, torch.Tensor]
    pinned: Mapping[str, P]

    @functools.cached_property
    def stages(self) -> dict[str, int]:
        """The axis of the pinned stages, with the size that they need."""
        homes = [spec.home for spec in self.pinned.values() if spec.home]
        return {home.axis: 1 + max(other.indices[-1] for other in homes if other.axis == home.axis) for home in homes}

    def _arrangements(self) -> Iterator[tuple[Axis, ...]]:
        roles = [
            r for r in Role if r is not Role.STAGES and (r is not Role.BATCH_AND_EXPERTS or self.ways.sketch.experts)
        ]
        if isinstance(self.mesh, Mesh):
            yield from itertools.product(
                *(
                    [
                        Axis(name, size, r)
                        for r in ([Role.STAGES] if name in self.stages else roles if size > 1 else roles[:1])
                    ]
                    for name, size in zip(self.mesh.axis_names, self.mesh.shape)
                )
            )
            return
        staged = [Axis(name, size, Role.STAGES) for name, size in self.stages.items()]
        named = sorted({axis for spec in self.pinned.values() for axis in spec.axes} - self.stages.keys())
        for sizes in _factorings(self.mesh // math.prod(self.stages.values()), len(roles)):
            axes = [Axis(role.value, size, role) for role, size in zip(roles, sizes) if size > 1]
            for places in itertools.permutations(range(len(axes)), len(named)):  # the pinned names go to any axes
                names = dict(zip(places, named))
                used = (*named, *self.stages)
                own = (a._replace(name=names.get(k, a.name + "_" * (a.name in used))) for k, a in enumerate(axes))
                yield (*staged, *own) or (Axis(Role.BATCH.value, 1, Role.NOTHING),)

    def candidates(self) -> Iterator[Candidate]:
        ways = self.ways
        experts = min((ways.shapes[source][0] for source in ways.sketch.experts), default=1)
        widest = max((size for source in ways.sketch.matrices for size in ways.shapes[source]), default=1)
        for axes in self._arrangements():
            plain = Candidate(axes)
            rows = plain.count(*(role for role in OF_BATCH if ways.batch or role is not Role.BATCH_AND_EXPERTS))
            if rows > ways.length(ways.batch) or plain.count(Role.SEQUENCE) > ways.length(ways.sequence):
                continue
            if plain.count(Role.BATCH_AND_EXPERTS) > experts or plain.count(Role.TENSOR) > widest:
                continue
            if (tensor := self.tensor_way(plain)) and not tensor.colours:
                continue
            may_interleave = bool(ways.sketch.causal_seconds) and self._can_interleave(plain, 4)
            may_spread, may_scatter = (
                plain.names(*_SPARE) and ways.sketch.weights,
                tensor and ways.boundaries(tensor)[0],
            )
            options = ((False, True) if may else (False,) for may in (may_spread, may_scatter, may_interleave))
            for spreads, scatters, interleaves in itertools.product(*options):
                yield Candidate(axes, spreads, scatters, 4 if interleaves else 1)

    def _can_interleave(self, candidate: Candidate, groups: int) -> bool:
        ways, ranks = self.ways, candidate.count(Role.SEQUENCE)
        if ranks == 1 or not ways.sequence:
            return False
        return not any(ways.shapes[source][d] % (groups * ranks) for source, d in ways.dims(ways.sequence).items())

    def variants(self, candidate: Candidate) -> Iterator[Candidate]:
        """Those that differ in a detail which no estimate can judge."""
        if candidate.names(Role.TENSOR):
            kinds = self.ways.tensor(candidate.count(Role.TENSOR), frozenset()).kinds
            if len(candidate.dropped) + 1 < len(kinds):
                yield from (dataclasses.replace(candidate, dropped=candidate.dropped | {kind}) for kind in kinds)
        for groups in (candidate.groups // 2, candidate.groups * 2):
            if 1 <= groups <= 16 and self._can_interleave(candidate, groups):
                yield dataclasses.replace(candidate, groups=groups)

    def tensor_way(self, candidate: Candidate) -> Way | None:
        ranks = candidate.count(Role.TENSOR)
        return self.ways.tensor(ranks, candidate.dropped) if ranks > 1 else None

    def mesh_of(self, candidate: Candidate) -> Mesh:
        names, sizes, _ = zip(*candidate.axes)
        options: Any = {"ranks": self.mesh.ranks, "rng": self.mesh.rng} if isinstance(self.mesh, Mesh) else {}
        return Mesh(sizes, names, device=self.device, backend="abstract", **options)

    def specs(self, candidate: Candidate) -> Specs:
        by_id = {id(x): source for source, x in reversed(list(self.sources.items()))}  # a tied one's first name
        found = {source: self._spec(candidate, by_id[id(x)]) for source, x in self.sources.items()}
        return Specs(self.mesh_of(candidate), found, self._outputs(candidate) if candidate.scatters else {})

    def _spec(self, candidate: Candidate, source: Source) -> P:
        ways, sketch, shape = self.ways, self.ways.sketch, self.sources[source].shape
        pinned = self.pinned.get(source) if isinstance(source, str) else None
        if pinned is not None and (len(pinned) or pinned.partial or not pinned.home):
            return pinned
        like = representative(source, sketch.stacks) if isinstance(source, str) else source
        entries: list[Any] = [None] * len(shape)
        if ways.batch and like in (dims := ways.dims(ways.batch)):
            entries[dims[like]] = candidate.names(*OF_BATCH)
        if ways.sequence and like in (dims := ways.dims(ways.sequence)) and not entries[dims[like]]:
            entries[dims[like]] = _entry(candidate.names(Role.SEQUENCE), candidate.groups)
        if (tensor := self.tensor_way(candidate)) and (seed := tensor.seeds.get(like)) and not entries[seed.dim]:
            if seed.is_free or like not in sketch.data:
                entries[seed.dim] = _entry(candidate.names(Role.TENSOR), seed.groups)
        if like in sketch.experts:
            entries[0] = candidate.names(Role.BATCH_AND_EXPERTS)
        spec = P(*(entry or None for entry in entries), on=pinned.on if pinned is not None else None)
        spare = tuple(axis for axis in candidate.names(*candidate.fsdp_roles) if axis not in spec.axes)
        return also_split(spec, shape, spare, like in sketch.experts) if spare and like in sketch.weights else spec

    def _outputs(self, candidate: Candidate) -> dict[str, P]:
        ways, tensor, found = self.ways, self.tensor_way(candidate), dict[str, P]()
        assert tensor
        for results, roles in zip(ways.boundaries(tensor), ([Role.SEQUENCE, Role.TENSOR], [Role.SEQUENCE])):
            found |= {name: self._between(candidate, symbol, roles) for name, symbol in results.items()}
        for stack in ways.sketch.stacks:
            first = stack.names[1]
            inner = {name.removeprefix(first): s for name, s in found.items() if f"{name}.".startswith(f"{first}.")}
            found |= {layer + rest: spec for layer in stack.names[2:] for rest, spec in inner.items()}
        return found

    def _between(self, candidate: Candidate, symbol: Symbol, roles: Sequence[Role]) -> P:
        ways, count = self.ways, len(symbol.shards[0].shape)
        rows, positions = (way and way.cuts.get(symbol) for way in (ways.batch, ways.sequence))
        entries: list[Any] = [None] * count
        along = positions.position if positions else 0 if rows and rows.position == count - 2 else count - 2
        entries[along] = _entry(tuple(name for role in roles for name in candidate.names(role)), candidate.groups)
        if rows:
            entries[rows.position] = candidate.names(*OF_BATCH) or entries[rows.position]
        return P(*entries)


def _entry(axes: tuple[str, ...], groups: int) -> Any:
    return (Interleaved(axes, groups) if groups > 1 else axes) if axes else None
