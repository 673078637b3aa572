"""What to draw for a mesh or a layout: a grid of blocks, each labelled with its ranks, and some notes.

Only the ends of a long row or column are looked at, so a picture's size doesn't grow with the mesh or the tensor.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hp.display.words import counted, printable, size
from hp.layout import Coords, Dim, Factor, Layout, Mesh

_MOST_ROWS, _MOST_COLUMNS = 16, 12
_LONGEST_LABEL = 19  # beyond it, only a block's first and last ranks are named
_MOST_LISTED = 64  # the largest mesh whose empty ranks are named


class Band(NamedTuple):
    """A row or a column."""

    label: str
    size: int
    coords: Coords


class Block(NamedTuple):
    label: str
    shard: int  # blocks of one shard have one colour
    empty: bool = False

    @property
    def caption(self) -> str:
        return f"{self.label}: empty" if self.empty else self.label


class Picture(NamedTuple):
    title: str
    down: str  # what the rows are
    across: str
    rows: list[Band | None]  # None stands for those left out
    columns: list[Band | None]
    blocks: list[list[Block | None]]
    notes: list[str]
    replicated: bool = False
    pending: bool = False


class Strip(NamedTuple):
    """The bands of one dim or axis, made on demand."""

    name: str
    length: int
    band: Callable[[int], Band]


def _digits(place: int, counts: Sequence[int]) -> list[int]:
    return [place // math.prod(counts[i + 1 :]) % count for i, count in enumerate(counts)]


def _coords(place: int, axes: Sequence[str], counts: Sequence[int]) -> Coords:
    return dict(zip(axes, _digits(place, counts)))


def _bands(strips: Sequence[Strip], most: int) -> list[Band | None]:
    """Several strips nest, the first being major."""

    def band(place: int) -> Band:
        parts = [strip.band(i) for strip, i in zip(strips, _digits(place, lengths))]
        coords = {axis: index for part in parts for axis, index in part.coords.items()}
        return Band(", ".join(part.label for part in parts), math.prod(part.size for part in parts), coords)

    lengths = [strip.length for strip in strips]
    count = math.prod(lengths)
    return list(map(band, range(count))) if count <= most else [*map(band, range(4)), None, band(count - 1)]


def _grid(title: str, strips: list[Strip], block: Callable[[Coords, bool], Block], notes: list[str]) -> Picture:
    rows, columns = _bands(strips[:-1], _MOST_ROWS), _bands(strips[-1:], _MOST_COLUMNS)
    blocks = [[r and c and block(r.coords | c.coords, not r.size * c.size) for c in columns] for r in rows]
    if None in rows + columns:
        notes = [
            f"Only the first and last of {math.prod(strip.length for strip in strips):,} blocks are drawn.",
            *notes,
        ]
    down, across = (printable(", ".join(strip.name for strip in side)) for side in (strips[:-1], strips[-1:]))
    return Picture(printable(title), down, across, rows, columns, blocks, list(map(printable, notes)))


def of_mesh(mesh: Mesh) -> Picture:
    def strip(axis: str, count: int) -> Strip:
        return Strip(axis, count, lambda index: Band(str(index), 1, {axis: index}))

    def block(coords: Coords, _: bool) -> Block:
        return Block(str(mesh.rank_at(coords)), mesh.index(coords, mesh.axis_names))

    where = {
        "simulated": "simulated in this process",
        "distributed": f"a process each; this is rank {mesh.rank_at(mesh.local_coords[0])}",
        "abstract": "abstract: layouts only",
    }[mesh.backend]
    sizes = ", ".join(f"{axis}={count}" for axis, count in zip(mesh.axis_names, mesh.shape))
    strips = list(map(strip, mesh.axis_names, mesh.shape))
    return _grid(f"Mesh({sizes})", strips, block, [f"{counted(mesh.size, 'rank')}, {where}."])


def _strip(index: int, dim: Dim) -> Strip:
    """A band for each run of indices that one rank holds."""
    *majors, last = dim
    counts = [*(factor.size for factor in majors), math.prod(last.counts)]

    def band(place: int) -> Band:
        coords = _coords(place % counts[-1], last.axes, last.counts)
        if last.size is None:
            return Band("?", 1, coords)
        for factor, digit in zip(majors, _digits(place, counts)):
            coords |= Dim([factor]).owner(digit)
        start, stop = (place // counts[-1] * last.size + end for end in last.span(coords))
        return Band(f"{start}:{stop}", stop - start, coords)

    return Strip(f"dim {index}" + f" @{','.join(dim.axes)}" * bool(dim.axes), math.prod(counts), band)


def _drawn(layout: Layout) -> list[int]:
    """The split dims, and the last whole ones if that leaves fewer than two."""
    split = [d for d, dim in enumerate(layout.dims) if dim.axes]
    whole = [d for d in reversed(range(layout.ndim)) if d not in split]
    return sorted(split + whole[: max(0, 2 - len(split))])


def _along(mesh: Mesh, axes: Sequence[str], name: Callable[[Coords], str], most: int) -> list[str]:
    count = mesh.count(axes)
    places = range(count) if count <= most else [*range(most // 2), None, count - 1]
    return ["…" if place is None else name(_coords(place, axes, mesh.counts(axes))) for place in places]


def _holders(layout: Layout, coords: Coords) -> str:
    """`0,1` for copies, `0 + 1` for the terms of a sum, `0 | 1` for values that are unrelated."""
    mesh, pending = layout.mesh, dict(layout.pending)
    copies = [axis for axis in mesh.axis_names if axis not in coords and axis not in pending]
    if home := layout.home:  # only its first index is named
        coords, copies = coords | {home.axis: home.indices[0]}, [axis for axis in copies if axis != home.axis]
    most = 2 if mesh.count(copies) > 1 and mesh.count(pending) > 1 else 4

    def term(at: Coords) -> str:
        return ",".join(_along(mesh, copies, lambda copy: str(mesh.rank_at(coords | at | copy)), most))

    terms, kinds = _along(mesh, list(pending), term, most), "/".join(dict.fromkeys(pending.values()))
    joiner = {"": "", "sum": " + ", "prod": " * ", "varying": " | "}.get(kinds)
    label = f"{kinds}({'; '.join(terms)})" if joiner is None else joiner.join(terms)
    return label if len(label) <= _LONGEST_LABEL else f"{terms[0].split(',')[0]} … {terms[-1].split(',')[-1]}"


def _sizes(factor: Factor) -> tuple[int, int]:
    """The fewest indices that a rank holds, and how many ranks hold some."""
    count = math.prod(factor.counts)
    sizes, repeats = ([factor.size // count], count) if factor.even else (factor.sizes, 1)
    return min(sizes), sum(map(bool, sizes)) * repeats


def _size_notes(layout: Layout) -> Iterator[str]:
    mesh, factors = layout.mesh, [factor for dim in layout.dims for factor in dim]
    if None in layout.shape:
        yield "A size marked ? depends on data."
        return
    longest = [dim.longest for dim in layout.dims]
    shortest = [math.prod(_sizes(factor)[0] for factor in dim) for dim in layout.dims]
    if shortest == longest:
        yield f"Each shard has shape {longest}, {size(layout.shard_bytes)}."
    else:
        yield f"Uneven: shapes run from {shortest} to {longest}, at most {size(layout.shard_bytes)}."
    filled = math.prod(_sizes(factor)[1] for factor in factors) * mesh.size // mesh.count(layout.split_axes)
    if filled < mesh.size:
        named = mesh.coords(mesh.axis_names) if mesh.size <= _MOST_LISTED and filled else []
        ranks = ", ".join(map(str, sorted(mesh.rank_at(at) for at in named if 0 in layout.local_shape(at))))
        yield f"Empty on {mesh.size - filled:,} of {counted(mesh.size, 'rank')}{f': {ranks}' * bool(ranks)}."


def _notes(layout: Layout, copies: Sequence[str]) -> Iterator[str]:
    mesh = layout.mesh
    yield from _size_notes(layout)
    if hidden := [str(d) for d in range(layout.ndim) if d not in _drawn(layout)]:
        yield f"Whole, and not drawn: dim {', '.join(hidden)}."
    for d, dim in enumerate(layout.dims):
        if len(dim) > 1:
            groups = counted(math.prod(factor.size for factor in dim[:-1]), "group")
            yield f"Interleaved: dim {d} is {groups} of {dim[-1].size:,}, each split."
    if home := layout.home:
        others = f" The ranks named are those of {home.axis}={home.indices[0]}." * (len(home.indices) > 1)
        yield f"Only on {home}: other ranks hold nothing.{others}"
    if copies:
        yield f"Replicated over {', '.join(copies)}: {mesh.count(copies):,} ranks hold each block."
    if layout.is_manual:
        yield "Inside shard_map: each rank has a value of its own."
    for axis, kind in () if layout.is_manual else layout.pending:
        yield f"Pending {kind} over {axis}: {counted(mesh.count([axis]), 'term')}, not yet reduced."


def of_layout(layout: Layout) -> Picture:
    layout, mesh = layout.fetched, layout.mesh
    copies = [axis for axis, count in zip(mesh.axis_names, mesh.shape) if axis not in layout.spec.axes and count > 1]

    def block(coords: Coords, empty: bool) -> Block:
        return Block(_holders(layout, coords), mesh.index(coords, layout.split_axes), empty or 0 in layout.shape)

    strips = [_strip(d, layout.dims[d]) for d in _drawn(layout)]
    picture = _grid(str(layout), strips, block, list(_notes(layout, copies)))
    return picture._replace(replicated=bool(copies), pending=bool(layout.pending) and not layout.is_manual)
