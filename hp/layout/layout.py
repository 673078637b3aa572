"""Layout: a tensor's shape and dtype, and which rank holds which part."""

import functools
import math
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import optree
import torch

from hp.errors import ShardingError
from hp.layout.dim import Coords, Dim, Factor
from hp.layout.frozen import Frozen
from hp.layout.mesh import Mesh
from hp.layout.spec import Factored, Home, Interleaved, P, Ragged, axes_of

VARYING = "varying"  # in place of a pending kind: inside shard_map, each rank has a value of its own
_SHORT = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


class Layout(Frozen):
    """A tensor's shape and dtype, and which rank holds which part.

    >>> mesh = hp.Mesh((2, 4), ("dp", "tp"))
    >>> layout = hp.Layout(mesh, (8, 16), hp.P("dp", "tp"))
    >>> layout, layout.spec
    (f32[8@dp, 16@tp], P('dp', 'tp'))

    Layouts are equal when their canonical forms are. A size that depends on data is None.
    """

    mesh: Mesh
    dims: tuple[Dim, ...]
    dtype: torch.dtype
    # Reductions not yet done, as (axis, kind) in mesh order, which is also the order that they are done in.
    pending: tuple[tuple[str, str], ...]
    # (axis, index): only the rank at that index has the data, as for `x[3]` on a split dim. Users see it as
    # replicated, since it is fetched when read.
    owners: tuple[tuple[str, int], ...]
    # The ranks that have it. Along that axis they are replicas, so rules need not know of it.
    home: Home | None

    def __new__(cls, mesh: Mesh, shape: Iterable[int | None], spec: P, dtype: torch.dtype = torch.float32) -> "Layout":
        if not isinstance(mesh, Mesh) or not isinstance(dtype, torch.dtype):
            raise ShardingError(
                f"a Layout takes (hp.Mesh, shape, hp.P, torch.dtype), not {(mesh, shape, spec, dtype)}."
            )
        sizes: list[Any] = list(shape)
        if not all(n is None or (isinstance(n, numbers.Integral) and int(n) >= 0) for n in sizes):
            raise ShardingError(f"a shape must be integers that are not negative, not {tuple(sizes)}.")
        check_spec(mesh, spec)
        return _resolved(mesh, tuple(n if n is None else int(n) for n in sizes), spec, dtype)

    @staticmethod
    def of(
        mesh: Mesh,
        dims: Iterable[Dim],
        dtype: torch.dtype,
        pending: Any = (),
        owners: Any = (),
        home: Home | None = None,
    ) -> "Layout":
        """From its parts. `pending` and `owners` are mappings from axes, or their items."""

        def by_axis(marks: Any) -> tuple[Any, ...]:
            return tuple(sorted(dict(marks).items(), key=lambda mark: mesh.axis_names.index(mark[0]))) if marks else ()

        if home and len(home.indices) == mesh.count([home.axis]):
            home = None
        return Layout._intern(
            mesh=mesh, dims=tuple(dims), dtype=dtype, pending=by_axis(pending), owners=by_axis(owners), home=home
        )

    @staticmethod
    def replicated(mesh: Mesh, shape: Iterable[int], dtype: torch.dtype) -> "Layout":
        return _resolved(mesh, tuple(shape), _WHOLE, dtype)

    def replace(self, **parts: Any) -> "Layout":
        """A copy with other `dims`, `dtype`, `pending`, `owners` or `home`."""
        own: dict[str, Any] = {
            "mesh": self.mesh,
            "dims": self.dims,
            "dtype": self.dtype,
            "pending": self.pending,
            "owners": self.owners,
            "home": self.home,
        }
        return Layout.of(**(own | parts))

    def at(self, home: Home | None) -> "Layout":
        return self if home == self.home else self.replace(home=home)

    def lives_at(self, coords: Coords) -> bool:
        return not self.home or coords[self.home.axis] in self.home.indices

    @functools.cached_property
    def is_elsewhere(self) -> bool:
        """Whether it lives in other processes only."""
        return self.mesh.backend == "distributed" and not self.lives_at(self.mesh.local_coords[0])

    def clear_of(self, axis: str) -> "Layout":
        """The same on all ranks along the axis, as it must be to get a home there."""
        return self.reduced.without([axis]) if axis in self.axes else self

    def with_dim(self, index: int, dim: Dim) -> "Layout":
        dims = list(self.dims)
        dims[index] = dim
        return self.replace(dims=dims)

    def without(self, axes: Collection[str]) -> "Layout":
        """No longer split over `axes`."""
        return self.replace(dims=[dim.without(axes) for dim in self.dims])

    def permuted(self, order: Sequence[int]) -> "Layout":
        return self.replace(dims=[self.dims[d] for d in order])

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.dims)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def spec(self) -> P:
        """The simplest spec that gives this layout."""
        return P(*map(_entry, self.dims), partial=dict(self.automatic.pending), on=self.home and self.home.on)

    @functools.cached_property
    def split_axes(self) -> tuple[str, ...]:
        return self.mesh.ordered(axis for dim in self.dims for axis in dim.axes)

    @functools.cached_property
    def axes(self) -> tuple[str, ...]:
        """The axes along which shards differ, in mesh order."""
        return self.mesh.ordered([*self.split_axes, *dict(self.pending), *dict(self.owners)])

    @functools.cached_property
    def manual_axes(self) -> tuple[str, ...]:
        """Inside shard_map: those along which each rank has a value of its own. They are marked among `pending`."""
        return tuple(axis for axis, kind in self.pending if kind == VARYING)

    @functools.cached_property
    def is_manual(self) -> bool:
        return bool(self.manual_axes)

    @property
    def automatic(self) -> "Layout":
        """Without those marks: how the value of one index along the manual axes lies on the other axes."""
        return self.replace(pending=[mark for mark in self.pending if mark[1] != VARYING]) if self.is_manual else self

    def manual_over(self, axes: Collection[str]) -> "Layout":
        return self.replace(pending=dict(self.pending) | dict.fromkeys(axes, VARYING)) if axes else self

    @property
    def fetched(self) -> "Layout":
        """As users see it: what one rank owns, all have."""
        return self.replace(owners=()) if self.owners else self

    @property
    def reduced(self) -> "Layout":
        """With nothing left to fetch or to reduce."""
        return self._reduced if self.pending or self.owners else self

    @functools.cached_property
    def _reduced(self) -> "Layout":
        return self.replace(pending=(), owners=()).manual_over(self.manual_axes)

    @property
    def whole(self) -> "Layout":
        return Layout.replicated(self.mesh, self.shape, self.dtype)

    def local_shape(self, coords: Coords) -> tuple[int, ...]:
        return tuple(dim.length(coords) for dim in self.dims)

    @functools.cached_property
    def shard_numel(self) -> int:
        """The elements of the largest shard."""
        return math.prod(dim.longest for dim in self.dims)

    @property
    def shard_bytes(self) -> int:
        return self.shard_numel * self.dtype.itemsize

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout.of, (self.mesh, self.dims, self.dtype, self.pending, self.owners, self.home)

    def _repr_html_(self) -> str:
        from hp.display import show

        return show.html(self)

    def __repr__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        name = next((short + name.removeprefix(long) for long, short in _SHORT if name.startswith(long)), name)
        marks = [f"{kind}@{axis}" for axis, kind in self.pending]
        if self.home:
            marks.append(f"on {self.home}")
        return f"{name}[{', '.join(map(str, self.dims))}]" + (f"{{{', '.join(marks)}}}" if marks else "")


_WHOLE = P()


def check_spec(mesh: Mesh, spec: Any) -> None:
    """Refuse a spec that can fit no tensor on this mesh."""
    if not isinstance(spec, P):
        raise ShardingError(f"{spec!r} is not a spec. Write hp.P(...), with an entry a dim.")
    axes = spec.axes
    for axis in axes:
        if axis not in mesh.axis_names:
            real = ", ".join(map(repr, mesh.axis_names))
            raise ShardingError(f"{spec} names the axis {axis!r}, but the mesh has only {real}. Use one of those.")
        if axes.count(axis) > 1:
            raise ShardingError(f"{spec} uses the axis {axis!r} twice. Give it to one dim, `partial` or `on`.")
    if spec.home and spec.home.indices[-1] >= (count := mesh.count([spec.home.axis])):
        raise ShardingError(f"{spec} names a rank that the axis lacks. Give indices from 0 to {count - 1}.")


@functools.lru_cache(maxsize=2048)
def _resolved(mesh: Mesh, shape: tuple[Any, ...], spec: P, dtype: torch.dtype) -> Layout:
    if len(spec) > len(shape):
        raise ShardingError(
            f"{spec} has {len(spec)} entries, but a tensor of shape {shape} has {len(shape)} dims. "
            "Give at most one entry a dim."
        )
    dims = [_dim(mesh, size, spec[d]) for d, size in enumerate(shape)]
    return Layout.of(mesh, dims, dtype, spec.partial, home=spec.home)


def _dim(mesh: Mesh, size: Any, entry: Any) -> Dim:
    if size is None or not isinstance(entry, Ragged | Interleaved | Factored):
        return Dim.chunked(mesh, size, axes_of(entry))
    if isinstance(entry, Ragged):
        if len(entry.sizes) != mesh.count(entry.axes):
            raise ShardingError(
                f"{entry} has {len(entry.sizes)} sizes. Give one for each of {mesh.count(entry.axes)} ranks."
            )
        if sum(entry.sizes) != size:
            raise ShardingError(
                f"the sizes of {entry} add up to {sum(entry.sizes)}. Make them add up to the dim's {size}."
            )
        return Dim.ragged(mesh, entry.sizes, entry.axes)
    if isinstance(entry, Interleaved):
        if size % entry.groups:
            raise ShardingError(f"{entry} can't cut a dim of {size} into equal groups. Give a count that divides it.")
        return Dim.flatten([Dim.whole(entry.groups), Dim.chunked(mesh, size // entry.groups, entry.axes)])
    if (product := math.prod(n for n, _ in entry.factors)) != size:
        raise ShardingError(f"the sizes of {entry} multiply to {product}. Make them multiply to the dim's {size}.")
    return Dim.flatten(_dim(mesh, n, inner) for n, inner in entry.factors)


def _entry(dim: Dim) -> Any:
    def simple(factor: Factor) -> Any:
        return Ragged(factor.axes, factor.sizes) if factor.cuts else factor.axes

    if len(dim) == 1:
        return simple(dim[0])
    if len(dim) == 2 and not dim[0].axes and not dim[1].cuts:
        return Interleaved(dim[1].axes, dim[0].size)
    return Factored(*((factor.size, simple(factor)) for factor in dim))


def _from_parts(static: Any, parts: Any) -> Layout:
    shape, spec = parts
    return Layout(static[0], shape, spec, static[1])


optree.register_pytree_node(
    Layout,  # type: ignore[arg-type]
    lambda layout: ((layout.shape, layout.spec), (layout.mesh, layout.dtype), ("shape", "spec")),  # type: ignore[attr-defined]
    _from_parts,  # type: ignore[arg-type]
    namespace="hp",
)
