"""One dim of a layout: a product of factors, each whole or cut along some axes.

A rank holds its indices of a dim in ascending order, so a shard is always a plain sub-tensor.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from hp.layout.mesh import Mesh

Coords = dict[str, int]
Span = tuple[int, int]
Runs = tuple[Span, ...]


def _spans(sizes: Iterable[int]) -> Runs:
    return tuple(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def _chunks(sizes: Iterable[int], counts: Iterable[int]) -> list[int]:
    """Cut each size as `torch.chunk` does, axis after axis."""
    pieces = list(sizes)
    for count in counts:
        pieces = [max(0, min(step, n - i * step)) for n in pieces for step in [-(-n // count)] for i in range(count)]
    return pieces


@functools.lru_cache(maxsize=4096)
def _default_spans(size: int, counts: tuple[int, ...]) -> Runs:
    return _spans(_chunks([size], counts))


class Factor(NamedTuple):
    size: int
    axes: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()  # the mesh's size along each axis
    cuts: Runs | None = None  # each rank's span, where they are not the default ones

    @property
    def spans(self) -> Runs:
        return self.cuts or _default_spans(self.size, self.counts)

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in self.spans]

    @property
    def even(self) -> bool:
        return self.cuts is None and self.size % math.prod(self.counts) == 0

    def span(self, coords: Coords) -> Span:
        place = 0
        for axis, count in zip(self.axes, self.counts):
            place = place * count + coords[axis]
        if self.even:
            step = self.size // math.prod(self.counts)
            return place * step, (place + 1) * step
        return self.spans[place]

    def with_spans(self, spans: Runs) -> "Factor":
        return self._replace(cuts=None if spans == _default_spans(self.size, self.counts) else spans)

    def with_sizes(self, sizes: Sequence[int]) -> "Factor":
        return self._replace(size=sum(sizes)).with_spans(_spans(sizes))

    def part(self, axes: slice) -> "Factor":
        return Factor(self.size, self.axes[axes], self.counts[axes])

    def without(self, axes: Collection[str]) -> "Factor":
        kept = [i for i, axis in enumerate(self.axes) if axis not in axes]
        if len(kept) == len(self.axes):
            return self
        rest = Factor(self.size, tuple(self.axes[i] for i in kept), tuple(self.counts[i] for i in kept))
        if self.cuts and kept == list(range(len(kept))):  # only minor axes go, so the major cuts can stay
            return rest.with_sizes([sum(group) for group in _groups(self.sizes, math.prod(rest.counts))])
        return rest

    def __str__(self) -> str:
        size = "?" if self.size is None else str(self.size)
        if not self.axes:
            return size
        sizes = [str(n) for n in self.sizes] if self.cuts else []
        cuts = f"({','.join(sizes if len(sizes) <= 16 else [*sizes[:3], '...', *sizes[-3:]])})" if sizes else ""
        return f"{size}@{self.axes[0] if len(self.axes) == 1 else '(' + ','.join(self.axes) + ')'}{cuts}"


def _groups(sizes: list[int], count: int) -> list[list[int]]:
    step = len(sizes) // count
    return [sizes[i : i + step] for i in range(0, len(sizes), step)]


@functools.lru_cache(maxsize=4096)
def _merged(major: Factor, minor: Factor) -> Factor | None:
    """The two as one factor, if every rank's indices are then contiguous."""
    both = Factor(major.size * minor.size, major.axes + minor.axes, major.counts + minor.counts)
    if both.size == 0 or (major.even and not minor.axes):
        return both
    if max(major.sizes) <= 1 or max(minor.sizes) == minor.size:
        return both.with_sizes([m * n for m in major.sizes for n in minor.sizes])
    return None


@functools.lru_cache(maxsize=4096)
def _parted(factor: Factor, inner: int) -> tuple[Factor, Factor] | None:
    """Undo `_merged`. Default cuts are preferred, and then the major factor takes the most axes."""
    outer, found = factor.size // inner, []
    if factor.even and outer % math.prod(factor.counts) == 0:
        return factor._replace(size=outer), Factor(inner)
    for k in range(len(factor.axes), -1, -1):
        major, minor = factor.part(slice(k)), factor.part(slice(k, None))
        groups = _groups(factor.sizes, math.prod(major.counts))
        rows = [sum(group) // inner for group in groups]
        if sum(rows) == outer:
            count, group = next(pair for pair in zip(rows, groups) if pair[0])
            pair = major.with_sizes(rows), minor.with_sizes([n // count for n in group])
            if _merged(*pair) == factor:
                found.append(pair)
    return min(found, key=lambda pair: any(f.cuts for f in pair), default=None)


class Dim(tuple[Factor, ...]):
    """A dim's factors, major first, in canonical form: no two neighbours can be merged."""

    @staticmethod
    def of(factors: Iterable[Factor]) -> "Dim":
        stack: list[Factor] = []
        for factor in factors:
            while stack and (both := _merged(stack[-1], factor)) is not None:
                stack.pop()
                factor = both
            stack.append(factor)
        return Dim(stack or [Factor(1)])

    @staticmethod
    def whole(size: int) -> "Dim":
        return Dim([Factor(size)])

    @staticmethod
    def chunked(mesh: Mesh, size: int, axes: Sequence[str]) -> "Dim":
        return Dim([Factor(size, tuple(axes), mesh.counts(axes))])

    @staticmethod
    def ragged(mesh: Mesh, sizes: Sequence[int], axes: Sequence[str]) -> "Dim":
        return Dim([Factor(0, tuple(axes), mesh.counts(axes)).with_sizes(sizes)])

    @staticmethod
    def windows(mesh: Mesh, size: int, spans: Iterable[Span], axes: Sequence[str]) -> "Dim":
        """Any span for each rank, overlapping or out of order: a halo. Only a plan's operand may have it."""
        return Dim([Factor(size, tuple(axes), mesh.counts(axes)).with_spans(tuple(spans))])

    @staticmethod
    def flatten(dims: Iterable["Dim"]) -> "Dim":
        return Dim.of(factor for dim in dims for factor in dim)

    @property
    def size(self) -> int:
        return self[0].size if len(self) == 1 else math.prod(factor.size for factor in self)

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for factor in self for axis in factor.axes)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(count for factor in self for count in factor.counts)

    @property
    def even(self) -> bool:
        return all(factor.even for factor in self)

    @property
    def longest(self) -> int:
        """The most indices that any rank holds."""
        return math.prod(f.size // math.prod(f.counts) if f.even else max(f.sizes) for f in self)

    def length(self, coords: Coords) -> int:
        return math.prod(stop - start for start, stop in (factor.span(coords) for factor in self))

    def runs(self, coords: Coords) -> Runs:
        """The indices that a rank holds, as ascending spans, none of them empty."""
        starts = [0]
        for factor in self[:-1]:
            starts = [start * factor.size + i for start in starts for i in range(*factor.span(coords))]
        (low, high), size = self[-1].span(coords), self[-1].size
        return tuple((start * size + low, start * size + high) for start in starts if high > low)

    def before(self, coords: Coords, index: int) -> int:
        """How many of a rank's indices are below `index`: its local index, if the rank holds it."""
        return sum(max(0, min(stop, index) - start) for start, stop in self.runs(coords))

    def owner(self, index: int) -> Coords:
        coords = {}
        for factor in reversed(self):
            index, digit = divmod(index, factor.size)
            place = bisect.bisect_right(factor.spans, digit, key=lambda span: span[1])
            for axis, count in zip(reversed(factor.axes), reversed(factor.counts)):
                place, coords[axis] = divmod(place, count)
        return coords

    def without(self, axes: Collection[str]) -> "Dim":
        return Dim.of(factor.without(axes) for factor in self)

    def subdivided(self, mesh: Mesh, axes: Sequence[str]) -> "Dim":
        """Each rank's part cut again, over further axes."""
        last, counts = self[-1], mesh.counts(axes)
        finer = Factor(last.size, last.axes + tuple(axes), last.counts + counts)
        return Dim.of([*self[:-1], finer.with_sizes(_chunks(last.sizes, counts)) if last.cuts else finer])

    def contiguous(self, size: int | None = None) -> "Dim":
        """A dim of `size` over the same axes, with the default cuts."""
        return Dim([Factor(self.size if size is None else size, self.axes, self.counts)])

    def unflatten(self, sizes: Sequence[int]) -> "list[Dim] | None":
        """The dim as several, if every rank's indices form a block of them."""
        if 0 in sizes:
            first = list(sizes).index(0)
            return [self.contiguous(0) if i == first else Dim.whole(size) for i, size in enumerate(sizes)]
        rest, dims = list(self), []
        for size in sizes[:-1]:
            taken: list[Factor] = []
            while size > 1 or not taken:
                factor = rest.pop(0) if rest else Factor(1)
                if size % factor.size:
                    pair = _parted(factor, factor.size // size) if factor.size % size == 0 else None
                    if pair is None:
                        return None
                    factor = pair[0]
                    rest.insert(0, pair[1])
                elif size == factor.size and not rest and (pair := _parted(factor, 1)):
                    factor, rest = pair[0], [pair[1]]
                taken.append(factor)
                size //= factor.size
            dims.append(Dim.of(taken))
        return [*dims, Dim.of(rest)]

    def sliced(self, indices: range) -> "Dim | None":
        """The dim of `x[indices]` with every element left where it is, if factors can say that."""
        if not indices:
            return self.contiguous(0)
        major, inner = self[0], self.size // self[0].size
        if len(self) == 1:
            if len(indices) == self.size:
                return self
            below = functools.partial(bisect.bisect_left, indices)
            return Dim([major.with_sizes([below(stop) - below(start) for start, stop in major.spans])])
        first, last = indices[0] // inner, indices[-1] // inner
        rows, step = range(first, last + 1), indices.step
        if step % inner == 0:  # one column
            rows, step = rows[:: step // inner], inner
        start = indices[0] - first * inner
        row = range(start, indices[-1] - last * inner + 1, step)
        if first != last and (inner % step or len(row) != inner // step):
            return None
        outer, minor = Dim([major]).sliced(rows), Dim(self[1:]).sliced(row)
        return None if outer is None or minor is None else Dim.of([*outer, *minor])

    def __str__(self) -> str:
        return "*".join(map(str, self))
