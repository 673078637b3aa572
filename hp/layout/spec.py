"""Specs: how a user says which axes split which dims. They know neither mesh nor shape."""

import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from hp.errors import ShardingError
from hp.layout.frozen import Frozen

KINDS = ("sum", "max", "min", "prod")
Axes = str | Iterable[str]


def _axes(axes: Any) -> tuple[str, ...]:
    names = (axes,) if isinstance(axes, str) else axes
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ShardingError(f"{axes!r} is not an axis name or a tuple of them. Write 'x' or ('x', 'y').")
    return tuple(names)


def _spelled(axes: tuple[str, ...]) -> Any:
    return axes[0] if len(axes) == 1 else axes or None


def _count(value: Any, least: int, what: str) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ShardingError(f"{what} must be an integer of at least {least}, not {value!r}.")
    return int(value)


class Ragged(Frozen):
    """A dim cut into the given sizes, an entry a rank along `axes`, major first.

    >>> hp.Layout(hp.Mesh((4,), ("x",)), (8,), hp.P(hp.Ragged("x", sizes=(5, 0, 2, 1))))
    f32[8@x(5,0,2,1)]
    """

    axes: tuple[str, ...]
    sizes: tuple[int, ...]

    def __new__(cls, axes: Axes, sizes: Iterable[int]) -> "Ragged":
        return cls._intern(axes=_axes(axes), sizes=tuple(_count(n, 0, "each of Ragged's sizes") for n in sizes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.axes, self.sizes)

    def __repr__(self) -> str:
        return f"Ragged({_spelled(self.axes)!r}, sizes={self.sizes})"


class Interleaved(Frozen):
    """A dim made of equal groups, each split over `axes`: a fused QKV weight.

    >>> hp.Layout(hp.Mesh((2,), ("tp",)), (24,), hp.P(hp.Interleaved("tp", groups=3)))
    f32[3*8@tp]
    """

    axes: tuple[str, ...]
    groups: int

    def __new__(cls, axes: Axes, groups: int) -> "Interleaved":
        return cls._intern(axes=_axes(axes), groups=_count(groups, 1, "Interleaved's groups"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Interleaved, (self.axes, self.groups)

    def __repr__(self) -> str:
        return f"Interleaved({_spelled(self.axes)!r}, groups={self.groups})"


class Factored(Frozen):
    """A flattened dim: each factor's size and entry, major first.

    >>> hp.Layout(hp.Mesh((2, 2), ("dp", "sp")), (24,), hp.P(hp.Factored((4, "dp"), (6, "sp"))))
    f32[4@dp*6@sp]
    """

    factors: tuple[tuple[int, Any], ...]

    def __new__(cls, *factors: tuple[int, Any]) -> "Factored":
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in factors):
            raise ShardingError(
                f"Factored takes (size, entry) pairs, as in Factored((4, 'dp'), (6, None)), not {factors}."
            )
        return cls._intern(factors=tuple((_count(size, 0, "a factor's size"), _entry(e)) for size, e in factors))

    def __reduce__(self) -> tuple[Any, ...]:
        return Factored, self.factors

    def __repr__(self) -> str:
        return f"Factored({', '.join(map(repr, self.factors))})"


def _entry(entry: Any) -> Any:
    return entry if entry is None or isinstance(entry, Ragged | Interleaved | Factored) else _spelled(_axes(entry))


def axes_of(entry: Any) -> tuple[str, ...]:
    if isinstance(entry, Factored):
        return tuple(axis for _, inner in entry.factors for axis in axes_of(inner))
    return entry.axes if isinstance(entry, Ragged | Interleaved) else _axes(() if entry is None else entry)


class Home(NamedTuple):
    """The ranks on which a tensor lives: those with one of these indices along the axis. None stands for all ranks."""

    axis: str
    indices: tuple[int, ...]

    @property
    def on(self) -> dict[str, Any]:
        """As a spec has it."""
        return {self.axis: self.indices[0] if len(self.indices) == 1 else self.indices}

    def nearest_before(self, index: int, count: int) -> int:
        """Of its indices, the one from which `index` gets what lives here. The axis is a ring of `count`."""
        return min(self.indices, key=lambda own: (index - own) % count)

    def __str__(self) -> str:
        return f"{self.axis}={','.join(map(str, self.indices))}"


def covers(outer: Home | None, inner: Home | None) -> bool:
    if outer is None or inner is None:
        return outer is None
    return outer.axis == inner.axis and set(inner.indices) <= set(outer.indices)


def common_home(homes: Iterable[Home | None]) -> Home | None:
    """The ranks that are in all of them. It has no indices if there are none."""
    found = set(filter(None, homes))
    if len(found) <= 1:
        return next(iter(found), None)
    axes, shared = {home.axis for home in found}, set.intersection(*(set(home.indices) for home in found))
    return Home(min(axes), tuple(sorted(shared)) if len(axes) == 1 else ())


def _home(on: Any) -> Home | None:
    if on is None or on == {}:
        return None
    if not isinstance(on, Mapping) or len(on) != 1:
        raise ShardingError(f"`on` takes one axis with an index or a tuple of them, as in on={{'pp': 2}}, not {on!r}.")
    ((axis, given),) = on.items()
    indices = given if isinstance(given, list | tuple | range | set) and given else [given]
    return Home(_axes([axis])[0], tuple(sorted({_count(index, 0, "an index in `on`") for index in indices})))


class P(Frozen):
    """A spec: for each dim, the axes that split it. `partial` names the axes over which a reduction is pending.

    With `on={"pp": 2}`, the tensor lives only on the ranks with that index, or with those of a tuple.

    >>> hp.P("dp", None) == hp.P("dp")
    True
    >>> hp.P(("dp", "sp"), partial={"tp": "max"})
    P(('dp', 'sp'), partial={'tp': 'max'})
    """

    dims: tuple[Any, ...]
    _pending: tuple[tuple[str, str], ...]
    home: Home | None

    def __new__(cls, *dims: Any, partial: Axes | Mapping[str, str] = (), on: Mapping[str, Any] | None = None) -> "P":
        entries = [_entry(entry) for entry in dims]
        while entries and entries[-1] is None:
            entries.pop()
        names = _axes(partial if isinstance(partial, str) or not isinstance(partial, Iterable) else tuple(partial))
        pending = [(axis, partial[axis] if isinstance(partial, Mapping) else "sum") for axis in names]
        for axis, kind in pending:
            if kind not in KINDS:
                raise ShardingError(f"the reduction pending over {axis!r} must be one of {KINDS}, not {kind!r}.")
        return cls._intern(dims=tuple(entries), _pending=tuple(sorted(pending)), home=_home(on))

    @property
    def partial(self) -> dict[str, str]:
        return dict(self._pending)

    @property
    def on(self) -> dict[str, Any]:
        return self.home.on if self.home else {}

    @property
    def axes(self) -> tuple[str, ...]:
        """Every axis named, repeats included."""
        return (*(axis for entry in self.dims for axis in axes_of(entry)), *self.partial, *self.on)

    def __len__(self) -> int:
        return len(self.dims)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dims)

    def __getitem__(self, dim: Any) -> Any:
        return None if isinstance(dim, int) and dim >= len(self.dims) else self.dims[dim]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(P, partial=self.partial, on=self.on), self.dims

    def __repr__(self) -> str:
        pending = tuple(self.partial) if set(self.partial.values()) == {"sum"} else self.partial
        options = (f"{name}={value!r}" for name, value in (("partial", pending), ("on", self.on)) if value)
        return f"P({', '.join([*map(repr, self.dims), *options])})"
