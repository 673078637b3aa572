"""A process a rank, on torch.distributed: gloo on CPUs, NCCL on GPUs."""

import functools
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.layout import Coords, Layout, Mesh, boxes
from hp.layout.moves import Hop
from hp.runtime.backends import job, mailbox, parcels
from hp.runtime.backends.base import Backend, Wait, arrivals, transfers
from hp.runtime.backends.parcels import as_bytes
from hp.runtime.context import MAIN, state, this_thread
from hp.runtime.shards import Shards, combine, put, take

# What gloo and NCCL both sum. Everything else travels as bytes and is reduced here; gloo's MAX loses NaN.
SUMMABLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64)
# Up to this many bytes a rank, one round in which each rank sends everything beats a ring's several.
SMALL = 1 << 16
SHARED = 4 << 20  # bytes of shared memory for one round of a group's exchanges
_POLL = 0.005  # seconds


def is_small(nbytes: int, device: torch.device, ranks: int) -> bool:
    return device.type == "cpu" and nbytes * ranks <= SMALL


def is_plain_sum(hop: Hop) -> bool:
    filled = all(dim.even and dim.size for dim in hop.source.dims)  # so that every rank has the same work
    return hop.kind == "all_reduce" and hop.reduction == "sum" and hop.source.dtype in SUMMABLE and filled


def _copies(flat: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """As views, their offsets would not be those that were traced, and one would keep them all alive."""
    parts = torch.ops.aten.split_with_sizes_copy.default(flat, list(map(math.prod, shapes)))
    return [part.view(shape) for part, shape in zip(parts, shapes)]


def _rows_before_zeros(rows: torch.Tensor) -> torch.Tensor:
    numbers = torch.arange(1, len(rows) + 1, device=rows.device)
    return (numbers * rows.any(1).bool()).amax()


def _apart(storages: set[int], x: torch.Tensor) -> torch.Tensor:
    return x.clone() if private.storage_id(x) in storages else x


_Held = Callable[[torch.Tensor], torch.Tensor]  # for a tensor that is needed after the start: itself, or a copy
_Started = tuple[Any, Callable[[], list[torch.Tensor]]]  # the library's work, and what then gives each hop's shard
_backends: dict[Mesh, "Distributed"] = {}
_in_flight: dict[int, tuple[Any, Any]] = {}  # on NCCL: each collective's group and work, until it is waited for
_mailboxes: dict[Any, mailbox.Mailbox | None] = {}  # by group, and size of slot
job.ON_END += [_backends.clear, _in_flight.clear, _mailboxes.clear]


def _take_turns(group: Any) -> None:
    """NCCL can deadlock if collectives of two groups run at once. Waiting only orders the streams."""
    for key, (other, work) in list(_in_flight.items()):
        if other is not group and not torch.cuda.is_current_stream_capturing():
            del _in_flight[key]
            work.wait()


def backend(mesh: Mesh) -> "Distributed":
    found = _backends.get(mesh)
    if found is None or found.world is not dist.GroupMember.WORLD:
        mesh._select_gpu()  # it may have been made in another thread
        job.start(mesh.device)
        found = _backends[mesh] = Distributed(mesh)
    return found


def has_peers() -> bool:
    """Whether hp takes part in a job that has other processes."""
    return any(found.world is job.world() and found.has_peers for found in list(_backends.values()))


def uses_nccl(mesh: Mesh) -> bool:
    """Whether other processes take part in this thread's collectives on the mesh, through NCCL."""
    return mesh.backend == "distributed" and (found := backend(mesh)).has_peers and found.library(mesh.device) == "nccl"


class _Driver:
    """NCCL needs one order of collectives, so it serves one role of thread: the main one, or until then the first."""

    role: str | None = None

    @classmethod
    def is_this_thread(cls) -> bool:
        if cls.role is None or this_thread.role == MAIN:
            cls.role = this_thread.role
        return cls.role == this_thread.role


@functools.lru_cache(maxsize=512)
def _is_tiled(hop: Hop) -> bool:
    """Whether the hop joins, or sums and cuts, equal blocks of rows in the order of the ranks."""
    if hop.kind != "all_gather" and (hop.kind != "reduce_scatter" or hop.reduction != "sum"):
        return False
    coarse, fine = (hop.target, hop.source) if hop.kind == "all_gather" else (hop.source, hop.target)
    mesh = fine.mesh
    in_order = (
        isinstance(mesh.ranks, range) and fine.dims[1:] == coarse.dims[1:] and all(dim.longest for dim in fine.dims)
    )
    rows, parts = coarse.dims[0], fine.dims[0]
    return in_order and len(rows) == 1 and parts.even and parts == rows.subdivided(mesh, mesh.ordered(hop.axes))


@functools.lru_cache(maxsize=512)
def _is_even_gather(hop: Hop) -> bool:
    if hop.kind != "all_gather":
        return False
    changed = [(a, b) for a, b in zip(hop.source.dims, hop.target.dims) if a != b]
    joined = all(a.even and b == a.without(hop.axes) and not boxes.crossed(b, a) for a, b in changed)
    return joined and all(dim.even for dim in hop.source.dims)


@functools.lru_cache(maxsize=512)
def _is_even_sum(hop: Hop) -> bool:
    """Whether each rank of a reduce_scatter sends as much to every peer, and the library can add it up."""
    if hop.kind != "reduce_scatter" or hop.reduction != "sum" or hop.source.dtype not in SUMMABLE:
        return False
    return all(dim.even and dim.size for dim in hop.source.dims + hop.target.dims)


def buffer_bytes(hops: Sequence[Hop]) -> int:
    """About how much a rank needs during a collective, besides its source and target shards."""
    hop, sources, targets = hops[0], sum(h.source.shard_bytes for h in hops), sum(h.target.shard_bytes for h in hops)
    if hop.is_send:
        return 0
    if hop.kind == "all_reduce":
        return targets if len(hops) > 1 else 0
    if hop.source.mesh.device.type != "cpu":
        if len(hops) == 1 and _is_tiled(hop):
            return 0
        if all(map(_is_even_gather, hops)) or all(map(_is_even_sum, hops)):
            return sources + targets
    own_pieces = targets if len(hops) > 1 and hop.kind == "reduce_scatter" else 0
    return 2 * sum(h._replace(filled=1.0).nbytes for h in hops) + own_pieces


class Distributed(Backend):
    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        self.world = dist.group.WORLD
        self.coords = mesh.local_coords[0]
        self.groups: dict[tuple[frozenset[str], str], Any] = {}
        self._peers: dict[tuple[str, ...], tuple[int, ...]] = {}
        self.timeout, self.libraries = job.timeout(), job.libraries()
        self.is_fake = "fake" in self.libraries.values()  # no other process exists
        self.has_peers = mesh.size > 1 and not self.is_fake
        self.polls = not self.is_fake and hasattr(os, "sched_yield")
        _Driver.is_this_thread()

    def members(self, axes: Sequence[str], around: Coords) -> list[int]:
        """The global ranks along `axes`, ascending, which is how a process group numbers them."""
        return sorted(self.mesh.rank_at(around | coords) for coords in self.mesh.coords(axes))

    def peers(self, axes: tuple[str, ...]) -> tuple[int, ...]:
        """The members of this rank's group."""
        return self._peers.get(axes) or self._peers.setdefault(axes, tuple(self.members(axes, self.coords)))

    def is_private(self, device: torch.device) -> bool:
        """Whether this thread's tensors on `device` travel in gloo groups of hp's own, not in the job's."""
        if device.type == "cpu":
            return "cpu" not in self.libraries or (self.has_peers and this_thread.role != MAIN)
        return self.has_peers and not _Driver.is_this_thread()

    def library(self, device: torch.device) -> str:
        return "gloo" if self.is_private(device) else self.libraries.get(device.type, "nccl")

    def group(self, axes: Sequence[str], device: torch.device) -> Any:
        """Made at first use, when every rank has come to the collective.

        Never the default group: whoever started that chose its timeout, and may be using it meanwhile.
        """
        mesh, role = self.mesh, this_thread.role
        try:
            if self.is_private(device):
                return job.private_group(self.world, role, tuple(self.members(axes, self.coords)), self.timeout)
            if (key := (frozenset(axes), device.type)) not in self.groups:
                others = mesh.coords([axis for axis in mesh.axis_names if axis not in axes])
                rows = tuple(sorted(tuple(self.members(axes, coords)) for coords in others))
                self.groups[key] = job.group(self.world, rows, self.library(device), self.timeout)
            return self.groups[key]
        except RuntimeError as error:
            whose = "its first collective" if role == MAIN else f"the first collective of its thread {role!r}"
            raise self.gave_up(f"{whose} over {tuple(axes)}", "", error) from None

    def wait(self, work: Any, what: Any, on_host: bool = True, label: str = "", polls: bool = True) -> None:
        if on_host and polls and self.polls:  # being woken takes longer than a small collective does
            until = time.perf_counter() + _POLL
            while not work.is_completed() and time.perf_counter() < until:
                os.sched_yield()
        try:
            work.wait(self.timeout) if on_host else work.wait()  # on a GPU, NCCL's watchdog keeps the time
        except RuntimeError as error:
            raise self.gave_up(
                f"the {what.kind} over {what.axes}" if isinstance(what, Hop) else what, label, error
            ) from None

    def gave_up(self, what: str, label: str, error: Exception) -> ShardingError:
        label = label or f"{state.op or 'hp'} ({user_line()})"
        return ShardingError(
            f"rank {self.mesh.rank_at(self.coords)} gave up on {what} for {label}: another rank has died, or didn't "
            f"reach it within HP_TIMEOUT={self.timeout.total_seconds():g} s. Look for that rank's error, and run with "
            f"HP_CHECK=1 to find ranks that take different paths. torch said: {error}"
        )

    def start(
        self, hops: Sequence[Hop], shards: Sequence[Shards], spare: bool = False, label: str = "", borrows: bool = True
    ) -> Wait:
        hops, hop, mine = tuple(hops), hops[0], [shard for (shard,) in shards]
        if hop.is_send:
            return self._change_homes(hop, mine[0], label)
        if any(member.source.is_elsewhere for member in hops):
            self.group(hop.axes, self.mesh.device)  # which all ranks must make together
            own = [k for k, member in enumerate(hops) if not member.source.is_elsewhere]
            finish_own = self.start([hops[k] for k in own], [shards[k] for k in own], spare, label) if own else list
            ghosts = [(self._blank(member.target),) for member in hops]
            return lambda: list((dict(enumerate(ghosts)) | dict(zip(own, finish_own()))).values())
        # gloo's own gather and reduce_scatter copy so much that an exchange takes under half their time.
        is_native = self.library(mine[0].device) != "gloo" and mine[0].is_cuda
        borrows &= len(hops) == 1 or hop.kind == "all_gather"
        held = (lambda x: x) if borrows else functools.partial(_apart, set(map(private.storage_id, mine)))
        if is_native:
            _take_turns(self.group(hop.axes, mine[0].device))
        if hop.kind == "all_reduce":
            work, finish = self._all_reduce_each(hop, mine, spare)
        elif hop.filled < 1 and len(hops) == 1 and not (mine[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            work, finish = self._trimmed(hop, mine[0])
        elif is_native and len(hops) == 1 and hop.source.dtype in SUMMABLE and _is_tiled(hop):
            work, finish = self._tiled(hop, held(mine[0]))
        elif is_native and all(map(_is_even_gather, hops)):
            work, finish = self._gather(hops, mine, held)
        elif is_native and all(map(_is_even_sum, hops)):
            work, finish = self._scatter(hops, mine, held)
        else:
            work, finish = self._exchange(hops, mine, held)
        on_host, works = not mine[0].is_cuda, [work]
        if is_native:
            _in_flight[id(works)] = self.group(hop.axes, mine[0].device), work

        def wait() -> list[Shards]:
            _in_flight.pop(id(works), None)
            self.wait(works.pop(), hop, on_host, label)  # with it goes the buffer that was sent
            return [(shard,) for shard in finish()]

        return wait

    def _blank(self, layout: Layout) -> torch.Tensor:
        device = "meta" if layout.is_elsewhere else self.mesh.device
        return torch.empty(layout.local_shape(self.coords), dtype=layout.dtype, device=device)

    def _change_homes(self, hop: Hop, shard: torch.Tensor, label: str) -> Wait:
        (axis,), new, ends = hop.axes, self._blank(hop.target), []
        self.group(hop.axes, self.mesh.device)
        if not shard.is_meta and not new.is_meta:
            new.copy_(shard)
        for sender, receiver in hop.pairs:
            if sender == self.coords[axis]:
                ends.append(self.send(shard.clone(memory_format=torch.contiguous_format), axis, receiver, label))
            elif receiver == self.coords[axis]:
                ends.append(self.receive(new, axis, sender, label))

        def wait() -> list[Shards]:
            for end in ends:
                end()
            return [(new,)]

        return wait

    def send(self, shard: torch.Tensor, axis: str, index: int, label: str) -> Callable[[], None]:
        """Start sending a contiguous tensor to the rank with that index. The result waits for it."""
        return self._pass(shard, axis, index, label, sends=True)

    def receive(self, shard: torch.Tensor, axis: str, index: int, label: str) -> Callable[[], None]:
        """The other end. Two ranks must start their sends and receives in one order."""
        return self._pass(shard, axis, index, label, sends=False)

    def _pass(self, shard: torch.Tensor, axis: str, index: int, label: str, sends: bool) -> Callable[[], None]:
        if not shard.numel():
            return lambda: None
        group, what = self.group((axis,), shard.device), f"a send {'to' if sends else 'from'} {axis}={index}"
        peer = self.peers((axis,)).index(self.mesh.rank_at(self.coords | {axis: index}))
        wire = shard.cpu() if self.library(shard.device) == "gloo" else shard  # gloo sends from the host only
        try:
            work = (group.send if sends else group.recv)([as_bytes(wire)], peer, 0)
        except RuntimeError as error:
            raise self.gave_up(what, label, error) from None

        def wait() -> None:
            self.wait(work, what, wire.is_cpu, label, polls=False)  # gloo tells only a caller who waits that it is done
            if wire is not shard and not sends:
                shard.copy_(wire)

        return wait

    def _all_reduce_each(self, hop: Hop, shards: list[torch.Tensor], spare: bool) -> _Started:
        if len(shards) == 1:
            work, total = self._all_reduce(hop, shards[0], spare)
            return work, lambda: [total()]
        work, total = self._all_reduce(hop, torch.cat([shard.reshape(-1) for shard in shards]), spare=True)
        shapes = [shard.shape for shard in shards]
        return work, lambda: _copies(total(), shapes)

    def _all_reduce(self, hop: Hop, shard: torch.Tensor, spare: bool) -> tuple[Any, Callable[[], torch.Tensor]]:
        group, kind = self.group(hop.axes, shard.device), hop.reduction
        count, native = group.size(), shard.dtype in SUMMABLE
        if is_small(shard.nbytes, shard.device, count):
            if shared := self._mailbox(group, hop, SMALL // count):
                started = shared.all_reduce(shard, kind)
                return started, lambda: started.total
            copies = torch.stack([shard] * count).contiguous()
            terms = torch.empty_like(copies)
            work = (
                group.alltoall_base(terms, copies, [], [])
                if native
                else group.alltoall_base(as_bytes(terms), as_bytes(copies), [], [])
            )
            return work, lambda: combine(kind, terms.unbind())
        if native and kind == "sum":
            total = shard.contiguous() if spare else shard.clone(memory_format=torch.contiguous_format)
            return group.allreduce([total]), lambda: total
        return self._reduce_in_parts(hop, shard)

    def _mailbox(self, group: Any, hop: Hop, slot: int) -> mailbox.Mailbox | None:
        """Ready for a new round."""
        if (group, slot) not in _mailboxes and self.has_peers and group.size() > 1 and this_thread.role == MAIN:
            try:
                with private.no_modes():
                    _mailboxes[group, slot] = mailbox.open_for(group, slot, self.timeout.total_seconds())
            except RuntimeError as error:
                raise self.gave_up(f"the {hop.kind} over {hop.axes}", "", error) from None
        if (shared := _mailboxes.get((group, slot))) and shared.last:
            self.wait(shared.last, hop)
        return shared

    def _all_to_all(
        self, hops: Sequence[Hop], buffer: torch.Tensor, sent: torch.Tensor, coming: list[int], going: list[int]
    ) -> Any:
        """Of bytes. No two ranks trade more than the smaller side of the hops."""
        group = self.group(hops[0].axes, sent.device)
        size, count = sum(min(hop.source.shard_bytes, hop.target.shard_bytes) for hop in hops), group.size()
        fits = sent.is_cpu and size * count * (count - 1) <= SHARED
        if fits and (shared := self._mailbox(group, hops[0], SHARED // count)):
            return shared.exchange(sent.split(going), buffer.split(coming), size)
        return group.alltoall_base(buffer, sent, coming, going)

    def _tiled(self, hop: Hop, shard: torch.Tensor) -> _Started:
        """The library's own all_gather or reduce_scatter, which needs no buffer."""
        new, group = shard.new_empty(arrivals(hop)[0][0]), self.group(hop.axes, shard.device)
        start = private.all_gather if hop.kind == "all_gather" else private.reduce_scatter
        return start(new.view(-1), shard.contiguous().view(-1), group=group, async_op=True), lambda: [new]

    def _gather(self, hops: tuple[Hop, ...], shards: list[torch.Tensor], held: _Held) -> _Started:
        """Every rank sends its whole shards to all, so one copy of them will do."""
        listed, sent = (
            parcels.manifest(hops, self.peers(hops[0].axes), to_self=True),
            held(parcels.joined(shards, shards[0])),
        )
        buffer, own = sent.new_empty(sum(listed.bytes_coming)), parcels.own_pieces(listed, shards)
        work = private.all_gather(buffer, sent, group=self.group(hops[0].axes, sent.device), async_op=True)
        return work, lambda: parcels.unpack(listed, buffer, own)

    def _scatter(self, hops: tuple[Hop, ...], shards: list[torch.Tensor], held: _Held) -> _Started:
        listed = parcels.manifest(hops, self.peers(hops[0].axes), to_self=True)
        terms, shapes = held(parcels.pack(listed, shards)).view(shards[0].dtype), [arrivals(hop)[0][0] for hop in hops]
        total = terms.new_empty(sum(map(math.prod, shapes)))
        work = private.reduce_scatter(total, terms, group=self.group(hops[0].axes, terms.device), async_op=True)
        return work, lambda: _copies(total, shapes)

    def _exchange(self, hops: tuple[Hop, ...], shards: list[torch.Tensor], held: _Held) -> _Started:
        """One uneven all-to-all of bytes, which serves for any hops."""
        listed = parcels.manifest(hops, self.peers(hops[0].axes))
        sent, own = held(parcels.pack(listed, shards)), list(map(held, parcels.own_pieces(listed, shards)))
        buffer = sent.new_empty(sum(listed.bytes_coming))
        work = self._all_to_all(hops, buffer, sent, listed.bytes_coming, listed.bytes_going)
        return work, lambda: parcels.unpack(listed, buffer, own)

    def _trimmed(self, hop: Hop, shard: torch.Tensor) -> _Started:
        """An all_to_all in two rounds: how many rows of each piece come before its last zeros, and then those rows."""
        shape, came = arrivals(hop)[0]
        coming = {self.mesh.rank_at(peer): piece for peer, piece in came}
        going = {
            self.mesh.rank_at(peer): take(shard, piece.source).reshape(-1, piece.shape[-1])
            for peer, piece in transfers(hop, self.coords, sending=True)
        }
        lengths = {rank: _rows_before_zeros(rows) for rank, rows in going.items()}
        work, theirs = self._swap(hop.axes, shard.new_empty(0, dtype=torch.int64), lengths, dict.fromkeys(coming, ()))
        self.wait(work, hop, not shard.is_cuda)
        counts = iter(torch.stack([*lengths.values(), *theirs.values()]).tolist() if going or coming else ())
        sent = {rank: rows[: next(counts)] for rank, rows in going.items()}
        work, arrived = self._swap(hop.axes, shard, sent, {r: (next(counts), coming[r].shape[-1]) for r in theirs})

        def finish() -> list[torch.Tensor]:
            new = shard.new_empty(shape)
            for rank, rows in arrived.items():
                missing = math.prod(coming[rank].shape[:-1]) - len(rows)
                put(new, coming[rank].target, F.pad(rows, (0, 0, 0, missing)).view(coming[rank].shape))
            return [new]

        return work, finish

    def _reduce_in_parts(self, hop: Hop, shard: torch.Tensor) -> tuple[Any, Callable[[], torch.Tensor]]:
        """Each rank reduces one part, and then they trade parts."""
        ranks, me = self.members(hop.axes, self.coords), dist.get_rank()
        parts = dict(zip(ranks, shard.reshape(-1).tensor_split(len(ranks))))
        work, terms = self._swap(hop.axes, shard, parts, dict.fromkeys(ranks, parts[me].shape))
        self.wait(work, hop, not shard.is_cuda)
        mine = combine(hop.reduction, list(terms.values()))
        work, totals = self._swap(
            hop.axes, shard, dict.fromkeys(ranks, mine), {r: part.shape for r, part in parts.items()}
        )
        return work, lambda: torch.cat(list(totals.values())).view(shard.shape)

    def _swap(
        self, axes: Sequence[str], like: torch.Tensor, going: dict[int, Any], coming: dict[int, Any]
    ) -> tuple[Any, dict[int, Any]]:
        """One uneven all-to-all of bytes. `going` has tensors and `coming` shapes, by global rank."""
        ranks, width = self.members(axes, self.coords), like.dtype.itemsize
        sent = [as_bytes(going[rank]) for rank in ranks if rank in going] or [like.new_empty(0, dtype=torch.uint8)]
        sizes = [math.prod(coming.get(rank, [0])) for rank in ranks]
        buffer = like.new_empty(sum(sizes))
        work = self.group(axes, like.device).alltoall_base(
            as_bytes(buffer),
            sent[0] if len(sent) == 1 else torch.cat(sent),
            [size * width for size in sizes],
            [going[rank].nbytes if rank in going else 0 for rank in ranks],
        )
        return work, {rank: part.view(coming[rank]) for rank, part in zip(ranks, buffer.split(sizes)) if rank in coming}

    def compare_notes(self, note: Any) -> list[Any]:
        if self.is_fake:
            return [note]
        # A job that was started without gloo may be on a network where that can't connect.
        on_host = "cpu" in self.libraries or self.is_private(self.mesh.device)
        device = torch.device("cpu") if on_host else self.mesh.device
        text = torch.tensor(list(json.dumps(note).encode()), dtype=torch.uint8, device=device)
        axes, ranks, what = self.mesh.axis_names, range(self.mesh.size), "a check that ranks agree"
        length = torch.tensor(len(text), device=device)
        work, lengths = self._swap(axes, length, dict.fromkeys(ranks, length), dict.fromkeys(ranks, ()))
        self.wait(work, what, text.is_cpu)
        work, texts = self._swap(axes, text, dict.fromkeys(ranks, text), {r: (int(n),) for r, n in lengths.items()})
        self.wait(work, what, text.is_cpu)
        return [json.loads(bytes(texts[rank].tolist())) for rank in ranks]
