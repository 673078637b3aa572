"""Mesh: ranks arranged along named axes."""

import functools
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from hp.compat import patches, private
from hp.errors import ShardingError
from hp.layout.frozen import Frozen
from hp.layout.spec import P, axes_of

MAX_SIMULATED = 1024


def process() -> tuple[int, int] | None:
    """This process's global rank and the number of processes, if it is one of a job."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None


def as_reported(device: torch.device) -> torch.device:
    """What a real tensor that is made on `device` reports. A tensor without data would keep the 0 of "cpu:0"."""
    return torch.device("cpu") if device.type == "cpu" else device


class Mesh(Frozen):
    """Ranks arranged along named axes.

    >>> mesh = hp.Mesh((2, 4), ("dp", "tp"))
    >>> mesh.backend, mesh.size, mesh.local_coords[5]
    ('simulated', 8, {'dp': 1, 'tp': 1})

    backend: "simulated" holds every rank in this process; "distributed" is a process a rank; "abstract" has
        layouts only; "auto" is distributed under torchrun or a started process group, else simulated.
    device: where the shards are kept. Making a distributed mesh on "cuda" selects the GPU numbered LOCAL_RANK.
    ranks: the global rank at each position, in mesh order.
    rng: "torch" draws what plain torch draws, which costs each rank the whole draw; "sharded" draws only a
        rank's own elements, the same for any mesh and layout.
    """

    shape: tuple[int, ...]
    axis_names: tuple[str, ...]
    backend: str
    ranks: Sequence[int]
    rng: str
    _device: torch.device
    _rank: int

    def __new__(
        cls,
        shape: Iterable[int],
        axis_names: Iterable[str],
        *,
        device: str | torch.device = "cpu",
        backend: str = "auto",
        ranks: Iterable[int] | None = None,
        rng: str = "torch",
    ) -> "Mesh":
        sizes: tuple[Any, ...] = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        if not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) and int(n) > 0 for n in sizes):
            raise ShardingError(f"a mesh's shape must be positive integers, not {shape!r}.")
        if len(names) != len(sizes) or len(set(names)) != len(names) or not all(isinstance(n, str) for n in names):
            raise ShardingError(
                f"a mesh of shape {sizes} needs {len(sizes)} different strings as axis names, not {names}."
            )
        if rng not in ("torch", "sharded"):
            raise ShardingError(f"rng must be 'torch' or 'sharded', not {rng!r}.")
        sizes, job = tuple(map(int, sizes)), process()
        mesh = cls._intern(
            shape=sizes,
            axis_names=names,
            backend=_backend(backend, sizes, job),
            ranks=_ranks(ranks, math.prod(sizes)),
            rng=rng,
            _device=torch.device(device),
            _rank=job[0] if job else 0,
        )
        mesh._select_gpu()
        if mesh._device.type not in ("cpu", "meta"):
            patches.run_backward_in_calling_thread()
        return mesh

    def _select_gpu(self) -> None:
        """Make this rank's GPU the thread's current one, so that `.cuda()` doesn't put every rank on the first."""
        if self._device.type == "cuda" and self.backend == "distributed":
            # A DataLoader's worker inherits the rank, but a forked process may not touch CUDA.
            if torch.cuda.device_count() and not private.is_forked_from_cuda() and not get_worker_info():
                torch.cuda.set_device(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(Mesh, device=self._device, backend=self.backend, ranks=self.ranks, rng=self.rng)
        return make, (self.shape, self.axis_names)

    def __repr__(self) -> str:
        options = [f"backend={self.backend!r}"]
        options += [f"device={str(self._device)!r}"] * (self._device.type != "cpu")
        options += [f"ranks={self.ranks}"] * isinstance(self.ranks, tuple) + [f"rng={self.rng!r}"] * (
            self.rng != "torch"
        )
        return f"Mesh({self.shape}, {self.axis_names}, {', '.join(options)})"

    def _repr_html_(self) -> str:
        from hp.display import show

        return show.html(self)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @functools.cached_property
    def device(self) -> torch.device:
        """Where this process keeps its shards. Under torchrun, "cuda" is the GPU numbered LOCAL_RANK."""
        if self._device.type != "cuda" or self._device.index is not None:
            return as_reported(self._device)
        local = int(os.environ.get("LOCAL_RANK", self._rank)) if self.backend == "distributed" else 0
        return torch.device("cuda", local % max(torch.cuda.device_count(), 1))

    @property
    def is_main(self) -> bool:
        """True in exactly one process."""
        return self._rank == 0

    @property
    def local_coords(self) -> tuple[dict[str, int], ...]:
        """An `{axis: index}` for each rank that this process drives. An abstract mesh drives its first."""
        if self.backend == "simulated":
            return tuple(self.coords(self.axis_names))
        return (dict(self._own_coords),)

    @functools.cached_property
    def _own_coords(self) -> dict[str, int]:
        position = self.ranks.index(self._rank) if self.backend == "distributed" else 0
        strides = (math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))
        return {axis: position // stride % n for axis, n, stride in zip(self.axis_names, self.shape, strides)}

    def part(self, axes: str | Sequence[str]) -> tuple[int, int]:
        """Which part of the data this process loads when rows are split over `axes`, and how many parts there are.

        These are a DistributedSampler's `rank` and `num_replicas`, and `hp.from_parts` joins the parts. The first
        axis is major, as in a spec. A process that drives the whole mesh loads everything: its part is `(0, 1)`.
        """
        names = axes_of(P(axes)[0])
        if len(set(names)) != len(names) or not set(names) <= set(self.axis_names):
            raise ShardingError(f"part takes some of the mesh's axes {self.axis_names}, each once, not {axes!r}.")
        if self.backend != "distributed":
            return 0, 1
        return self.index(self.local_coords[0], names), self.count(names)

    def counts(self, axes: Iterable[str]) -> tuple[int, ...]:
        return tuple(self.shape[self.axis_names.index(axis)] for axis in axes)

    def count(self, axes: Iterable[str]) -> int:
        """The number of ranks along `axes`."""
        return math.prod(self.counts(axes))

    def ordered(self, axes: Iterable[str]) -> tuple[str, ...]:
        wanted = set(axes)
        return tuple(axis for axis in self.axis_names if axis in wanted)

    def coords(self, axes: Sequence[str]) -> list[dict[str, int]]:
        """Every position along `axes`, the first being major."""
        return [dict(zip(axes, index)) for index in itertools.product(*map(range, self.counts(axes)))]

    def index(self, coords: dict[str, int], axes: Sequence[str]) -> int:
        """The place of `coords` in `self.coords(axes)`."""
        place = 0
        for axis, count in zip(axes, self.counts(axes)):
            place = place * count + coords[axis]
        return place

    def rank_at(self, coords: dict[str, int]) -> int:
        return self.ranks[self.index(coords, self.axis_names)]

    def slots(self, axes: Sequence[str]) -> list[dict[str, int]]:
        """A rank for each shard that this process stores, if they differ along `axes`. Replicas are stored once."""
        if self.backend != "simulated":
            return list(self.local_coords)
        return [dict.fromkeys(self.axis_names, 0) | coords for coords in self.coords(axes)]

    def slot(self, coords: dict[str, int], axes: Sequence[str]) -> int:
        """Which of `self.slots(axes)` a local rank reads."""
        return self.index(coords, axes) if self.backend == "simulated" else 0


def _backend(backend: str, shape: tuple[int, ...], job: tuple[int, int] | None) -> str:
    size = math.prod(shape)
    if backend == "auto":
        backend = "distributed" if job else "simulated"
    if backend not in ("simulated", "distributed", "abstract"):
        raise ShardingError(f"backend must be 'auto', 'simulated', 'distributed' or 'abstract', not {backend!r}.")
    if backend == "simulated" and size > MAX_SIMULATED:
        raise ShardingError(
            f"a simulated mesh holds at most {MAX_SIMULATED:,} ranks, and {shape} has {size:,}. "
            "Use backend='abstract' to work with layouts alone, at any size."
        )
    if backend == "distributed" and size != (processes := job[1] if job else 1):
        raise ShardingError(
            f"a mesh of shape {shape} needs {size} processes, but this job has {processes}. "
            f"Start it with `torchrun --nproc-per-node {size}`, change the shape, or pass backend='simulated'."
        )
    return backend


def _ranks(ranks: Iterable[int] | None, size: int) -> Sequence[int]:
    order = None if ranks is None else torch.as_tensor(ranks).flatten().tolist()
    if order is None or order == list(range(size)):
        return range(size)
    if sorted(order) != list(range(size)):
        raise ShardingError(f"ranks must list each of 0 to {size - 1} once, in any order, not {order}.")
    return tuple(order)
