"""A program: the kernels and collectives that this process runs, in order."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hp.layout.moves import Hop
from hp.runtime.record import Collective


@dataclasses.dataclass(eq=False)
class Storage:
    nbytes: int
    external: bool = False  # the caller's memory
    ranks: dict[str, int] = dataclasses.field(default_factory=dict)  # the coordinates of those that hold it


@dataclasses.dataclass(eq=False)
class Var:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    storage: Storage
    offset: int = 0
    signed: bool = False  # a lazy conj() or neg view

    @property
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

    def blank(self) -> torch.Tensor:
        """A tensor like it, in new memory that holds anything."""
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


@dataclasses.dataclass(frozen=True)
class Exchange:
    """A node's target: one collective. Its argument has the shards for each hop; several hops are a bucket."""

    hops: tuple[Hop, ...]
    entry: Collective
    ready: int | None = None  # the step after which it could start, where that is known
    first: Collective | None = None  # in a bucket, the entry of its first member
    spare: bool = False  # it may write to its operands


@dataclasses.dataclass(eq=False)
class Node:
    target: Any  # an ATen op, an Exchange, or a Python function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any  # a Var, None, or lists of them
    step: int = 0  # the user's op that it belongs to. Steps are the same on every rank; their nodes may not be
    phase: int = 0  # counts the changes between forward and backward
    writes: tuple[Storage, ...] = ()
    pinned: bool = False  # it has an effect besides its results and writes
    recycles: bool = False  # it writes only to save memory: no alias waits to see that

    @property
    def reads(self) -> list[Var]:
        return list(variables((self.args, tuple(self.kwargs.values()))))

    @property
    def outs(self) -> list[Var]:
        return list(variables(self.out))

    @property
    def is_view(self) -> bool:
        base = self.args[0] if self.args else None
        return (
            isinstance(base, Var)
            and not self.writes
            and bool(outs := self.outs)
            and all(v.storage is base.storage for v in outs)
        )

    def replace(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass
class Step:
    """One op or move of the user's. It reads and writes places: root values, and the storages of plain tensors."""

    name: str
    reads: list[Any]
    writes: list[Any] = dataclasses.field(default_factory=list)
    pinned: bool = False

    @property
    def is_move(self) -> bool:
        return self.name.startswith("hp.") and not self.name.endswith(".default")


@dataclasses.dataclass
class Program:
    inputs: list[Var]
    nodes: list[Node]
    outputs: list[Var]

    @property
    def collectives(self) -> list[Collective]:
        return [node.target.entry for node in self.nodes if isinstance(node.target, Exchange)]

    @property
    def written(self) -> set[Storage]:
        return {storage for node in self.nodes for storage in node.writes}


def variables(item: Any) -> Iterator[Var]:
    if isinstance(item, Var):
        yield item
    elif isinstance(item, list | tuple):
        for inner in item:
            yield from variables(inner)


def mapped(fn: Callable[[Any], Any], item: Any, kind: type = Var) -> Any:
    """`item` with `fn` applied to each `kind` in it."""
    if isinstance(item, kind):
        return fn(item)
    if isinstance(item, dict):
        return {key: mapped(fn, inner, kind) for key, inner in item.items()}
    if isinstance(item, list | tuple):
        items = [mapped(fn, inner, kind) for inner in item]
        return items if isinstance(item, list) else tuple(items)
    return item
