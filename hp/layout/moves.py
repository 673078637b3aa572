"""Moves: the hops that take a tensor from one layout to another, sending no more than the target lacks."""

import functools
from typing import NamedTuple

from hp.layout import boxes
from hp.layout.dim import Dim
from hp.layout.layout import Layout
from hp.layout.spec import covers


class Hop(NamedTuple):
    """One collective, or one local step: "slice" keeps a part, and "pend" makes a reduction pending."""

    kind: str
    axes: tuple[str, ...]
    source: Layout
    target: Layout
    pairs: tuple[tuple[int, int], ...] = ()  # for "permute": (sender, receiver) along the axes
    # Below one, an all_to_all leaves out the rows of zeros at the end of each piece. This share is expected to remain.
    filled: float = 1.0

    @property
    def local(self) -> bool:
        return self.kind in ("slice", "pend")

    @property
    def is_send(self) -> bool:
        """Whether it takes the tensor to another home."""
        return self.source.home != self.target.home and not self.local

    @property
    def meeting_axes(self) -> tuple[str, ...]:
        """Those along which every rank takes part."""
        return () if self.is_send else self.axes

    @property
    def reduction(self) -> str:
        """The kind that this hop reduces, or leaves pending."""
        return dict((self.target if self.kind == "pend" else self.source).pending)[self.axes[0]]

    def permuted(self, order: tuple[int, ...]) -> "Hop":
        return self._replace(source=self.source.permuted(order), target=self.target.permuted(order))

    @property
    def nbytes(self) -> int:
        """What the busiest rank receives, on a ring."""
        return _nbytes(self)


@functools.lru_cache(maxsize=1024)
def _nbytes(hop: Hop) -> int:
    ranks, size = hop.source.mesh.count(hop.axes), hop.target.shard_bytes
    if hop.kind == "all_reduce":
        return -(-2 * (ranks - 1) * size // ranks)
    if hop.kind == "reduce_scatter":
        return (ranks - 1) * size
    if hop.kind in ("broadcast", "permute"):
        return size
    return round(boxes.most_lacking(hop.source, hop.target) * hop.filled) * hop.source.dtype.itemsize


@functools.lru_cache(maxsize=2048)
def route(source: Layout, target: Layout) -> tuple[tuple[Hop, ...], tuple[Hop, ...]]:
    """The hops that fetch and reduce, whose result is worth remembering; and the hops after them."""
    mesh, hops = source.mesh, list[Hop]()
    if source.numel == 0:
        return (), (Hop("slice", (), source, target),)

    if source.is_manual or target.is_manual:
        return _within_manual_axes(source, target)
    if source.home or target.home:
        return _between_homes(source, target)

    def hop(kind: str, axes: tuple[str, ...], to: Layout) -> Layout:
        start = hops[-1].target if hops else source
        if kind not in ("slice", "pend"):
            axes = tuple(axis for axis in axes if mesh.count([axis]) > 1)
        if to is not start:
            hops.append(Hop(kind if axes else "slice", axes, start, to))
        return to

    now = source
    if missing := tuple(axis for axis, index in source.owners if (axis, index) not in target.owners):
        now = hop("broadcast", missing, now.replace(owners=set(source.owners) & set(target.owners)))
    # Reductions of different kinds don't commute, so none of them can stay while another is done or added.
    mixed = source.pending != target.pending and len({kind for _, kind in source.pending + target.pending}) > 1
    due = [mark for mark in source.pending if mixed or mark not in target.pending]
    if len({kind for _, kind in due}) > 1:
        for axis, _ in due[:-1]:
            now = hop("all_reduce", (axis,), now.replace(pending=now.pending[1:]))
        due = due[-1:]
    if due:
        scattered = tuple(axis for axis, _ in due if axis in target.split_axes)
        rest = [mark for mark in now.pending if mark[0] not in scattered]
        now = hop("reduce_scatter", scattered, now.replace(dims=_narrowed(now, target, scattered), pending=rest))
        summed = tuple(axis for axis, _ in due if axis not in scattered)
        now = hop("all_reduce", summed, now.replace(pending=[mark for mark in rest if mark not in due]))
    settled = len(hops)

    new = [mark for mark in target.pending if mark not in now.pending]
    if len({kind for _, kind in new}) == 1 and (padded := _padded(now, dict(new))):
        now, new = hop("pend", tuple(axis for axis, _ in new), padded), []
    axes = mesh.ordered(axis for a, b in zip(now.dims, target.dims) for axis in boxes.crossed(a, b))
    if axes and not all(dim.even for dim in target.dims) and not boxes.most_lacking(now, target):
        axes = ()  # the ranks that lack part of one dim get nothing of another
    now = hop("all_to_all" if set(axes) & set(target.split_axes) else "all_gather", axes, now.replace(dims=target.dims))
    for axis, kind in reversed(new):
        now = hop("pend", (axis,), now.replace(pending=(*now.pending, (axis, kind))))
    hop("slice", (), target)
    return tuple(hops[:settled]), tuple(hops[settled:])


def send_for(source: Layout, target: Layout) -> Hop:
    """The send that a move needs, where some of the target's ranks are not the source's.

    It comes when the tensor is smallest: after reductions, and before gathers. Each new index gets it from the nearest
    one before it.
    """
    assert source.home
    (axis, senders), count = source.home, source.mesh.count([source.home.axis])
    scatters = set(dict(source.pending)) & set(target.split_axes) and axis not in target.axes
    ready = target.reduced.at(source.home) if scatters else source.reduced
    home = target.home if target.home and target.home.axis == axis else None
    lacking = [index for index in (home.indices if home else range(count)) if index not in senders]
    pairs = tuple((source.home.nearest_before(index, count), index) for index in lacking)
    return Hop("permute" if home else "broadcast", (axis,), ready, ready.at(home), pairs)


def _between_homes(source: Layout, target: Layout) -> tuple[tuple[Hop, ...], tuple[Hop, ...]]:
    if not covers(source.home, target.home):
        send = send_for(source, target)
        before, after = sum(route(source, send.source), ()), sum(route(send.target, target), ())
        return (*before, send), after

    def at_home(hop: Hop) -> Hop:
        return hop._replace(source=hop.source.at(source.home), target=hop.target.at(source.home))

    settling, rest = (tuple(map(at_home, hops)) for hops in route(source.at(None), target.at(None)))
    end = target.at(source.home)
    return settling, rest if end is target else (*rest, Hop("slice", (), end, target))


def _within_manual_axes(source: Layout, target: Layout) -> tuple[tuple[Hop, ...], tuple[Hop, ...]]:
    """Each index along the source's manual axes moves its own value. Along the target's others, all get a copy."""

    def marked(hop: Hop) -> Hop:
        return hop._replace(
            source=hop.source.manual_over(source.manual_axes), target=hop.target.manual_over(source.manual_axes)
        )

    settling, rest = (tuple(map(marked, hops)) for hops in route(source.automatic, target.automatic))
    end = target.automatic.manual_over(source.manual_axes)
    return settling, rest if end is target else (*rest, Hop("slice", (), end, target))


def _narrowed(source: Layout, target: Layout, scattered: tuple[str, ...]) -> list[Dim]:
    """Dims inside the source's, split over `scattered`, and as near to the target's as that allows."""
    dims = []
    for have, want in zip(source.dims, target.dims):
        near = want.without(set(source.split_axes) - set(have.axes))
        inside = set(have.axes) <= set(near.axes) and not boxes.crossed(have, near)
        windows = any(f.cuts and f.with_sizes(f.sizes) != f for f in near)
        more = [axis for axis in want.axes if axis in scattered]
        dims.append(near if inside and not windows else have.subdivided(source.mesh, more))
    return dims


def _padded(source: Layout, new: dict[str, str]) -> Layout | None:
    """Split becomes pending for free: a rank's own part, padded, is its term."""
    grown = source.without(new)
    if grown is source or any(boxes.crossed(a, b) for a, b in zip(grown.dims, source.dims)):
        return None
    return grown.replace(pending=dict(source.pending) | new)
