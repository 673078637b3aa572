"""Work: what a rank has to do, in order, in terms that hold for any hardware."""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from hp.compat.private import Op
from hp.graph.lowering.overlap import wait
from hp.graph.program import Exchange, Kernel, Storage, Var, free
from hp.layout import Coords, Home
from hp.layout.moves import Hop
from hp.ops.schema import schema_of
from hp.runtime.backends.distributed import buffer_bytes
from hp.timing.arithmetic import bytes_of, calls_of, flops_of, is_attention, name_of

_VIEW = 0.4  # of the time that the host takes to start a kernel
_UNFUSED = ("sort", "topk", "cum", "linalg", "_fft", "embedding_dense_backward", "_foreach", "_fused_")


class Kind(enum.Enum):
    DISPATCH = "Python's work for a sharded op outside jit"
    MEMORY = "a kernel that only moves bytes"
    PRODUCT = "a product of matrices, or a convolution"
    ATTENTION = "fused attention"
    COLLECTIVE = "the start of one"
    WAIT = "for the collective whose result it reads"


@dataclasses.dataclass(frozen=True, slots=True)
class Work:
    kind: Kind
    line: str
    home: Home | None = None
    flops: float = 0
    nbytes: float = 0  # to and from the rank's own memory
    itemsize: int = 4  # of a product's operands
    is_launched: bool = True  # by Python, and not by a CUDA graph
    calls: float = 1  # how many ordinary ones it costs the host. A GPU has one kernel for a list or for all experts
    is_only_on_cpus: bool = False  # it scales dropout's mask, which a GPU does as it draws
    loops_on_cpus: bool = False  # it is for one tensor of a list that a GPU would take in one call
    hops: tuple[Hop, ...] = ()
    reads: tuple[Storage, ...] = ()
    makes: tuple[Storage, ...] = ()  # of a collective


class Turn(NamedTuple):
    """An entry of a pipeline's schedule."""

    rank: int  # the index along the axis
    task: Hashable
    after: int | None  # the position of the turn that must have ended first


class Tasks(NamedTuple):
    """The middle of a pipelined step."""

    turns: list[Turn]
    works: Mapping[Hashable, list[Work]]  # by task
    sends: Mapping[Hashable, list[Hop]]


def dispatch(operands: int) -> None:
    """A kernel's target, for the model of time only."""


class _Places:
    """Which ranks run a kernel. Memory that is made inside an op is where the op's operands are."""

    def __init__(self) -> None:
        self.known: dict[Storage, Storage] = {}

    def of(self, kernel: Kernel) -> tuple[Home | None, Coords]:
        made = [*kernel.writes, *(var.storage for var in kernel.outs)]
        near = [self.known.get(storage, storage) for storage in (*made, *(var.storage for var in kernel.reads))]
        home = next((storage.home for storage in near if storage.home), None)
        ranks = {axis: index for storage in reversed(near) for axis, index in storage.ranks.items()}
        if (home or ranks) and not isinstance(kernel.target, Exchange) and kernel.target is not wait:
            self.known.update(dict.fromkeys(made, Storage(0, ranks=ranks, home=home)))
        return home, ranks


def on_rank(kernels: Iterable[Kernel], rank: Coords) -> list[tuple[Kernel, Home | None]]:
    """Those that take time on that rank, or on its like on another stage."""
    places, found = _Places(), []
    for kernel in kernels:
        if kernel.target is not None and kernel.target is not free:
            home, ranks = places.of(kernel)
            is_shared = isinstance(kernel.target, Exchange) or kernel.target is wait
            if is_shared or all(rank.get(axis, index) == index for axis, index in ranks.items()):
                found.append((kernel, home))
    return found


def works_of(
    kernels: Iterable[Kernel],
    rank: Coords,
    is_compiled: bool = False,
    kept: Sequence[Var] = (),
    loops_on_cpus: bool = False,
) -> list[Work]:
    """`kept` has the outputs of a compiled program. loops_on_cpus: see `Work`."""
    works, line, masks = list[Work](), "", set[Storage]()
    own = [pair for pair in on_rank(kernels, rank) if not (is_compiled and pair[0].is_view)]
    readers = collections.Counter(var.storage for var in (*kept, *(var for k, _ in own for var in k.reads)))
    for (fuses, home, _), pairs in itertools.groupby(own, lambda p: (is_compiled and _fuses(p[0]), p[1], p[0].phase)):
        run = [kernel for kernel, _ in pairs]
        if fuses:
            works.append(_fused(run, readers, line := run[0].line or line, home))
            continue
        for kernel in run:
            work = _work(kernel, line := kernel.line or line, home)
            if is_compiled or not masks.isdisjoint(kernel.writes):
                work = dataclasses.replace(work, is_launched=not is_compiled, is_only_on_cpus=not is_compiled)
            if name_of(kernel) == "bernoulli_":
                masks.update(kernel.writes)
            works.append(dataclasses.replace(work, loops_on_cpus=True) if loops_on_cpus else work)
    return works


def _storages(variables: Iterable[Var]) -> tuple[Storage, ...]:
    return tuple([var.storage for var in variables])


def _work(kernel: Kernel, line: str, home: Home | None) -> Work:
    reads = _storages(kernel.reads)
    if kernel.target is dispatch:
        return Work(Kind.DISPATCH, line, calls=1 + kernel.args[0] // 8)
    if kernel.target is wait:
        return Work(Kind.WAIT, line, reads=reads)
    if isinstance(kernel.target, Exchange):
        hops, makes = kernel.target.hops, _storages(kernel.outs)
        copied = 2 * buffer_bytes(hops) if len(hops) > 1 else 0
        return Work(Kind.COLLECTIVE, line, hops[0].source.home, nbytes=copied, hops=hops, reads=reads, makes=makes)
    if kernel.is_view:
        return Work(Kind.MEMORY, line, home, calls=_VIEW)
    nbytes = sum(sum(sizes.values()) for sizes in bytes_of(kernel))
    if not (flops := flops_of(kernel) * kernel.share):
        return Work(Kind.MEMORY, line, home, nbytes=nbytes, calls=calls_of(kernel), reads=reads)
    kind = Kind.ATTENTION if is_attention(name_of(kernel)) else Kind.PRODUCT
    itemsize = min(var.dtype.itemsize for var in kernel.reads[:3] if len(var.shape) > 1 or len(kernel.reads) < 3)
    return Work(kind, line, home, flops, nbytes, itemsize, calls=calls_of(kernel), reads=reads)


def _fuses(kernel: Kernel) -> bool:
    """Whether Inductor would make it part of a kernel of its own."""
    if not isinstance(op := kernel.target, Op) or op.namespace != "aten" or flops_of(kernel):
        return False
    name = schema_of(op).name
    return torch.Tag.pointwise in op.tags or "rms_norm" in name or not name.startswith(_UNFUSED)


def _fused(run: list[Kernel], readers: collections.Counter[Storage], line: str, home: Home | None) -> Work:
    """One kernel for all. It reads each input once, and writes only what something else reads."""
    read, written, inside = dict[Storage, int](), dict[Storage, int](), collections.Counter[Storage]()
    for kernel in run:
        reads, writes = bytes_of(kernel)
        inside.update(_storages(kernel.reads))
        for var, size in reads.items():
            if var.storage not in written:
                read[var.storage] = min(read.get(var.storage, 0) + size, max(size, var.storage.nbytes))
        for var, size in writes.items():
            written[var.storage] = max(written.get(var.storage, 0), size)
    kept = [size for storage, size in written.items() if storage.external or readers[storage] > inside[storage]]
    return Work(Kind.MEMORY, line, home, nbytes=sum(read.values()) + sum(kept), is_launched=False, reads=tuple(read))


def flops_by_index(works: Iterable[Work | Tasks]) -> collections.Counter[int | None]:
    """Along the stages' axis. None has what every index does."""
    totals = collections.Counter[int | None]()
    for work in works:
        if isinstance(work, Tasks):
            each = {task: sum(own.flops for own in works) for task, works in work.works.items()}
            for index, task, _ in work.turns:
                totals[index] += round(each[task])
        elif work.flops:
            totals.update(dict.fromkeys(work.home.indices if work.home else [None], round(work.flops)))
    return totals


def most_flops(works: Iterable[Work | Tasks]) -> int:
    totals = flops_by_index(works)
    return totals.pop(None, 0) + max(totals.values(), default=0)
