"""What a rule may return: Factors for the solver, a finished Plan, or Steps."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

from hp.compat.private import Op
from hp.errors import ShardingError
from hp.layout import Layout
from hp.layout.spec import KINDS
from hp.ops.lanes import Lane
from hp.ops.schema import Args, Kwargs, Schema

Kernel = Callable[..., Any]
ANY = KINDS


class Here:
    """A kernel's first argument: the rank that it runs for. The others are that rank's shards, one an operand.

    ins: the operands' layouts, after their moves. outs: the results' layouts. shape: the first result's local shape.
    """

    __slots__ = ("coords", "ins", "outs", "shape", "_call")

    def __init__(self, lane: Lane, schema: Schema, args: Args, kwargs: Kwargs) -> None:
        self.coords, _, self.ins, self.outs, shapes, _ = lane
        self.shape: tuple[int, ...] = shapes[0] if shapes else ()
        self._call = schema, args, kwargs

    def call(self, /, *operands: Any, **changes: Any) -> Any:
        """The op itself on these operands, with some static arguments changed by name."""
        schema, args, kwargs = self._call
        return schema.call(schema.bind(args, kwargs), operands, changes)


class Run(Protocol):
    """The first argument of Steps. The others are the operands as sharded tensors, on which torch's ops work."""

    op: Op
    bound: dict[str, Any]  # the arguments by name

    def layout(self, x: torch.Tensor) -> Layout: ...

    def move(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        """`x` in another layout, perhaps sharing its memory: don't write to it."""

    def local(self, kernel: Kernel, outs: Layout | Sequence[Layout], *operands: Any) -> Any:
        """Run `kernel(here, *shards)` on every rank, empty shards too, and call its results shards of `outs`."""

    def read(self, x: torch.Tensor) -> Any:
        """`x.tolist()`, for sizes that depend on data."""

    def call(self, /, *operands: Any, **changes: Any) -> Any:
        """The op again, on these operands, with some static arguments changed by name."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """Move the operands to `in_layouts`, run the kernel on each rank, and its results are shards of `out_layouts`.

    A kernel never communicates. Without one, the op itself runs on the shards.
    skip_empty: a rank with an empty part of a split dim runs nothing; its results are empty, or neutral if pending.
    draws: the op draws random numbers, and how many doesn't depend on the operands' values.
    by_gathering: the op is a view that no rule covers, and is taken of a whole copy. That counts as a fallback.
    """

    in_layouts: tuple[Any, ...]
    out_layouts: tuple[Any, ...]
    kernel: Kernel | None = None
    skip_empty: bool = False
    draws: bool = False
    by_gathering: bool = False


@dataclasses.dataclass(frozen=True)
class Steps:
    """A decomposition, `fn(run, *operands)`: for an op that is made of others, or needs traffic half-way."""

    fn: Callable[..., Any]


class Names(tuple[Any, ...]):
    """Names for a tensor's dims. Indexing checks its range as torch does, and takes a list of dims too."""

    def __getitem__(self, dim: Any) -> Any:
        if isinstance(dim, slice):
            return tuple(self)[dim]
        if isinstance(dim, list | tuple):
            return [self[d] for d in dim]
        place = wrap_dim(dim, len(self))
        return tuple.__getitem__(self, place) if self else None


def wrap_dim(dim: int, ndim: int) -> int:
    """A dim counted from the front. A 0-d tensor takes 0 and -1, as in torch."""
    n = max(ndim, 1)
    if not -n <= dim < n:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-n}, {n - 1}], but got {dim})")
    return dim % n


def key_dims(key: Sequence[Any], ndim: int) -> list[int]:
    """For each part of an index key, the first dim that it indexes."""

    def width(part: Any) -> int:
        part = torch.tensor(part) if isinstance(part, list) else part
        if isinstance(part, torch.Tensor) and part.dtype == torch.bool:
            return part.ndim
        return 0 if part is None or part is ... or isinstance(part, bool) else 1

    rest = max(ndim - sum(map(width, key)), 0)
    return list(itertools.accumulate((rest if part is ... else width(part) for part in key), initial=0))[:-1]


def dims(x: Any, prefix: str = "d") -> Names:
    """A name for each dim of `x`, counted from the last, so that tensors which broadcast share names.

    >>> hp.dims(hp.Layout(hp.Mesh((2,), ("x",)), (4, 6), hp.P()))
    ('d-2', 'd-1')
    """
    return Names(f"{prefix}{d}" for d in range(-getattr(x, "ndim", 0), 0))


@dataclasses.dataclass(frozen=True, init=False)
class Factors:
    """How an op's dims relate: a name for each dim of each operand and result, as in einsum.

    >>> hp.Factors("m k, k n -> m n") == hp.Factors([["m", "k"], ["k", "n"]], [["m", "n"]])
    True

    Dims of one name are split alike, apart from those of size 1, which broadcast. A name that a result lacks is
    reduced: if it is split, that result is pending. A dim named None is whole. A tuple of names is a flattened dim.

    whole: names that must not be split.
    reduce: the kind of reduction over names that a result lacks.
    passes: the kinds of pending reduction that the op commutes with, when all the operands in `through` have one.
    through: those operands' positions; all by default.
    added: operands that are added to the reduced result, and so must count once: a bias.
    unread: operands whose values are not read, so that nothing pending in them is reduced.
    sizes: the sizes of names that occur only inside tuples, where the others don't settle them.
    like: a layout whose split the first result takes before any operand has a say.
    kernel, skip_empty, draws: as for a Plan.
    """

    ins: tuple[Any, ...]
    outs: tuple[Any, ...]
    whole: frozenset[Hashable]
    reduce: str
    passes: tuple[str, ...]
    through: Sequence[int] | None
    added: Collection[int]
    unread: Collection[int]
    sizes: Mapping[Hashable, int]
    like: Layout | None
    kernel: Kernel | None
    skip_empty: bool
    draws: bool

    def __init__(
        self,
        ins: str | Iterable[Any],
        outs: Iterable[Any] = (),
        *,
        whole: Any = (),
        reduce: str = "sum",
        passes: str | Iterable[str] = (),
        through: Sequence[int] | None = None,
        added: Collection[int] = (),
        unread: Collection[int] = (),
        sizes: Mapping[Hashable, int] | None = None,
        like: Layout | None = None,
        kernel: Kernel | None = None,
        skip_empty: bool = True,
        draws: bool = False,
    ) -> None:
        if isinstance(ins, str):
            left, _, right = ins.partition("->")
            known = ins.replace("->", " ").replace(",", " ").split()
            if isinstance(whole, str) and (unknown := [name for name in whole.split() if name not in known]):
                raise ShardingError(f"`whole` has {unknown}, but no dim in {ins!r} has that name.")
            ins, outs = left.split(","), right.split(",")
        passes = (passes,) if isinstance(passes, str) else tuple(passes)
        if unknown := [kind for kind in (reduce, *passes) if kind not in KINDS]:
            raise ShardingError(f"{unknown[0]!r} is no kind of reduction. The kinds are {', '.join(KINDS)}.")
        vars(self).update(
            ins=tuple(map(_names, ins)),
            outs=tuple(map(_names, outs)),
            whole=frozenset(
                whole.split() if isinstance(whole, str) else whole if isinstance(whole, Iterable) else [whole]
            ),
            reduce=reduce,
            passes=passes,
            through=through,
            added=added,
            unread=unread,
            sizes=sizes or {},
            like=like,
            kernel=kernel,
            skip_empty=skip_empty,
            draws=draws,
        )


def _names(entry: Any) -> tuple[Any, ...] | None:
    if isinstance(entry, str):
        return tuple(None if name == "_" else name for name in entry.split())
    return None if entry is None else tuple(entry)
