"""Specs: how a user says which axes split which dims. They know neither mesh nor shape."""

import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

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


class P(Frozen):
    """A spec: for each dim, the axes that split it. `partial` names the axes over which a reduction is pending.

    >>> hp.P("dp", None) == hp.P("dp")
    True
    >>> hp.P(("dp", "sp"), partial={"tp": "max"})
    P(('dp', 'sp'), partial={'tp': 'max'})
    """

    dims: tuple[Any, ...]
    _pending: tuple[tuple[str, str], ...]

    def __new__(cls, *dims: Any, partial: Axes | Mapping[str, str] = ()) -> "P":
        entries = [_entry(entry) for entry in dims]
        while entries and entries[-1] is None:
            entries.pop()
        names = _axes(partial if isinstance(partial, str) or not isinstance(partial, Iterable) else tuple(partial))
        pending = [(axis, partial[axis] if isinstance(partial, Mapping) else "sum") for axis in names]
        for axis, kind in pending:
            if kind not in KINDS:
                raise ShardingError(f"the reduction pending over {axis!r} must be one of {KINDS}, not {kind!r}.")
        return cls._intern(dims=tuple(entries), _pending=tuple(sorted(pending)))

    @property
    def partial(self) -> dict[str, str]:
        return dict(self._pending)

    @property
    def axes(self) -> tuple[str, ...]:
        """Every axis named, repeats included."""
        return tuple(axis for entry in self.dims for axis in axes_of(entry)) + tuple(axis for axis, _ in self._pending)

    def __len__(self) -> int:
        return len(self.dims)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dims)

    def __getitem__(self, dim: Any) -> Any:
        return None if isinstance(dim, int) and dim >= len(self.dims) else self.dims[dim]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(P, partial=self.partial), self.dims

    def __repr__(self) -> str:
        pending = tuple(self.partial) if set(self.partial.values()) == {"sum"} else self.partial
        return f"P({', '.join([*map(repr, self.dims)] + [f'partial={pending!r}'] * bool(pending))})"
