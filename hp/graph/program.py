"""A program: the kernels and collectives that this process runs, in order."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from hp.layout import Coords, Home
from hp.layout.moves import Hop
from hp.ops.schema import results
from hp.runtime.backends.distributed import buffer_bytes
from hp.runtime.record import Collective

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Storage:
    nbytes: int
    external: bool = False  # the caller's memory
    ranks: dict[str, int] = dataclasses.field(default_factory=dict)  # the coordinates of those that hold it
    place: Any = None  # for a weight that lies beside others: the id of their block, and its first row there
    home: Home | None = None

    def is_on(self, rank: Coords) -> bool:
        return self.ranks.items() <= rank.items() and (not self.home or rank[self.home.axis] in self.home.indices)


@dataclasses.dataclass(eq=False, repr=False)
class Var:
    """A shard, or a plain tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    storage: Storage
    offset: int = 0
    signed: bool = False  # a lazy conj() or neg view

    @functools.cached_property
    def form(self) -> tuple[Any, ...]:
        """Equal for two tensors that read their memory alike."""
        return (
            self.shape,
            tuple(s for s, n in zip(self.stride, self.shape) if n > 1),
            self.dtype,
            self.offset,
            self.signed,
        )

    @property
    def fills_storage(self) -> bool:
        return torch.Size(self.shape).numel() * self.dtype.itemsize == self.storage.nbytes and 0 not in self.form[1]

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"

    def apart(self, **changes: Any) -> "Var":
        """Another variable like it, in memory of its own."""
        storage = dataclasses.replace(self.storage, external=False, place=None)
        return dataclasses.replace(self, storage=storage, offset=0, **changes)

    def blank(self) -> torch.Tensor:
        """A tensor like it, in new memory that holds anything."""
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


@dataclasses.dataclass(frozen=True)
class Exchange:
    """A kernel's target: one collective. Its argument has the shards for each hop; several hops are a bucket."""

    hops: tuple[Hop, ...]
    entry: Collective
    spare: bool = False  # it may write to its operands

    def buffer(self) -> Storage:
        """What it needs while it is in flight."""
        return Storage(buffer_bytes(self.hops))


def free(storage: Storage) -> None:
    """A kernel's target, for the model of memory only."""


@dataclasses.dataclass(eq=False)
class Kernel:
    """One call, on shards."""

    target: Any  # an ATen op, an Exchange, or a Python function
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    out: Any = None  # a Var, None, or lists of them
    phase: int = 0  # counts the changes between forward and backward
    writes: tuple[Storage, ...] = ()
    pinned: bool = False  # it has an effect besides its results and writes
    recycles: bool = False  # it writes only to save memory: no alias waits to see that
    # For the model of time:
    line: str = ""
    share: float = 1  # of its FLOPs that the busiest rank is expected to do

    @functools.cached_property
    def reads(self) -> list[Var]:
        return variables([self.args, *self.kwargs.values()] if self.kwargs else self.args)

    @functools.cached_property
    def outs(self) -> list[Var]:
        return variables(self.out)

    @property
    def is_view(self) -> bool:
        base = self.args[0] if self.args else None
        return (
            isinstance(base, Var)
            and not self.writes
            and bool(outs := self.outs)
            and all(v.storage is base.storage for v in outs)
        )

    def reading(self, others: Mapping[Var, Var]) -> "Kernel":
        """The same, with other variables in the place of some that it reads."""
        if others.keys().isdisjoint(self.reads):
            return self
        args, kwargs = mapped(lambda var: others.get(var, var), (self.args, self.kwargs))
        return self.replace(args=args, kwargs=kwargs)

    def replace(self, **changes: Any) -> "Kernel":
        return changed(self, changes, ("reads", "outs"))


@dataclasses.dataclass
class Program:
    inputs: list[Var]
    kernels: list[Kernel]
    outputs: list[Var]

    @property
    def exchanges(self) -> list[Exchange]:
        return [kernel.target for kernel in self.kernels if isinstance(kernel.target, Exchange)]

    @property
    def written(self) -> set[Storage]:
        return {storage for kernel in self.kernels for storage in kernel.writes}

    def written_inputs(self) -> list[int]:
        written = self.written
        return [i for i, var in enumerate(self.inputs) if var.storage in written]

    def unmade(self) -> list[Var]:
        """The variables that it uses without making them."""
        made = {var for kernel in self.kernels for var in kernel.outs}
        used = [*(var for kernel in self.kernels for var in kernel.reads), *self.outputs]
        return [var for var in dict.fromkeys(used) if var not in made]

    def last_uses(self) -> dict[Kernel, list[Var]]:
        """For each kernel, the variables that no later one uses."""
        last = {var: kernel for kernel in self.kernels for var in kernel.outs + kernel.reads}
        return {k: [var for var in dict.fromkeys(k.reads + k.outs) if last[var] is k] for k in self.kernels}


def variables(item: Any) -> list[Var]:
    return [item] if type(item) is Var else [leaf for leaf in results(item) if type(leaf) is Var]


def mapped(fn: Callable[[Any], Any], item: Any, kind: Any = Var) -> Any:
    """`item` with `fn` applied to each `kind` in it."""
    if isinstance(item, kind):
        return fn(item)
    if isinstance(item, dict):
        return {key: mapped(fn, inner, kind) for key, inner in item.items()}
    if isinstance(item, (list, tuple)):
        items = [inner if type(inner) is int else mapped(fn, inner, kind) for inner in item]
        return items if isinstance(item, list) else tuple(items)
    return item


def changed(value: T, changes: dict[str, Any], stale: tuple[str, ...]) -> T:
    """As `dataclasses.replace`, in which a trace would spend a tenth of its time. `stale` has its cached properties."""
    new = object.__new__(type(value))
    (fields := vars(new)).update(vars(value), **changes)
    for name in stale:
        fields.pop(name, None)
    return new
