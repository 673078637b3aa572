"""Small collectives between the CPU ranks of one host, through shared memory.

gloo hands a collective to a worker thread and then to a socket, which takes far longer than copying a megabyte.
Here each rank writes what it sends to its own slot, raises its count, and reads the others' once their counts are up.
A rank has two slots, which it uses in turn, and starts a round only when it has read the last. So nobody can still be
reading the slot that it overwrites.
"""

import contextlib
import mmap
import os
import platform
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from hp.runtime.shards import combine

if sys.platform == "linux":
    import fcntl

# Python has no memory fence, so this needs a processor that makes stores visible in the order of the program.
IS_POSSIBLE = sys.platform == "linux" and platform.machine() == "x86_64"
FOLDER = Path("/dev/shm")
_LINE = 64  # bytes of a cache line, and of a rank's header: its count, and the size of each slot's collective
_SPIN = 0.005  # seconds before a rank that waits starts to sleep


def _file_size(ranks: int, slot: int) -> int:
    return ranks * (_LINE + 2 * slot)


def open_for(group: Any, most_bytes: int, timeout: float) -> "Mailbox | None":
    """Every rank of the gloo group must call it. None on all, unless all can open one file."""
    rank, slot = group.rank(), -(-most_bytes // _LINE) * _LINE
    name, file, mailbox = torch.tensor(list(uuid.uuid4().bytes), dtype=torch.uint8, device="cpu"), None, None
    path = lambda: FOLDER / f"hp-{bytes(name.tolist()).hex()}"
    try:
        if rank == 0 and IS_POSSIBLE:
            with contextlib.suppress(OSError):
                path().touch(0o600, exist_ok=False)
                path().write_bytes(bytes(_file_size(group.size(), slot)))
        group.broadcast([name]).wait()
        with contextlib.suppress(OSError, ValueError):  # on another host, or the folder is full
            if IS_POSSIBLE:
                mailbox = Mailbox(file := path().open("r+b"), rank, group.size(), slot, timeout)
        group.allreduce([failures := torch.tensor(int(mailbox is None), device="cpu")]).wait()
    finally:
        if rank == 0:
            with contextlib.suppress(OSError):
                path().unlink()
    if failures and file:
        file.close()
    return None if failures else mailbox


class Mailbox:
    def __init__(self, file: BinaryIO, rank: int, ranks: int, slot: int, timeout: float) -> None:
        self.file, self.rank, self.ranks, self.timeout = file, rank, ranks, timeout
        memory = mmap.mmap(file.fileno(), _file_size(ranks, slot))
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)  # until this process ends, however it does
        self.headers = [memoryview(memory)[k * _LINE : (k + 1) * _LINE].cast("q") for k in range(ranks)]
        with torch.inference_mode(False):
            self.slots = torch.frombuffer(memory, dtype=torch.uint8, offset=ranks * _LINE).view(2, ranks, slot)
        self.forms: dict[Any, list[tuple[torch.Tensor, ...]]] = {}  # the slots, as tensors of a shape and a dtype
        self.count = 0
        self.last: Round | None = None  # until it has been read

    def all_reduce(self, shard: torch.Tensor, kind: str) -> "Round":
        """Only after the last round has been waited for."""
        terms = self._as(shard)[(self.count + 1) % 2]
        terms[self.rank].copy_(shard)
        return self._post(shard.nbytes, lambda: combine(kind, terms))

    def exchange(self, going: Sequence[torch.Tensor], coming: Sequence[torch.Tensor], size: int) -> "Round":
        """Likewise. Each list has bytes for every member. `size` is the same on all, and no part is longer."""
        slots, own = self.slots[(self.count + 1) % 2], self.rank
        part = lambda sender, receiver, like: slots[sender].narrow(
            0, (receiver - (receiver > sender)) * size, len(like)
        )
        for rank, sent in enumerate(going):
            (coming[own] if rank == own else part(own, rank, sent)).copy_(sent)
        return self._post(size, lambda: [x.copy_(part(k, own, x)) for k, x in enumerate(coming) if k != own])

    def _post(self, size: int, read: Callable[[], Any]) -> "Round":
        self.count += 1
        header = self.headers[self.rank]
        header[1 + self.count % 2] = size
        header[0] = self.count
        self.last = Round(self, read)
        return self.last

    def _as(self, shard: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
        if (form := (shard.shape, shard.dtype)) not in self.forms:
            if len(self.forms) > 256:
                self.forms.clear()
            typed = self.slots.view(shard.dtype)[:, :, : shard.numel()]
            self.forms[form] = [tuple(slot.view(shard.shape) for slot in turn) for turn in typed]
        return self.forms[form]

    def await_all(self) -> None:
        """Raises a RuntimeError, as gloo does."""
        start, turn = time.monotonic(), 1 + self.count % 2
        for rank, header in enumerate(self.headers):
            while header[0] < self.count:
                if (waited := time.monotonic() - start) < _SPIN:
                    os.sched_yield()
                elif waited > self.timeout:
                    raise RuntimeError(f"timed out waiting for member {rank} of the group")
                elif self._has_ended(rank) and header[0] < self.count:
                    raise RuntimeError(f"member {rank} of the group has ended")
                else:
                    time.sleep(min(waited / 20, 0.01))
            if header[turn] != self.headers[self.rank][turn]:
                raise RuntimeError(f"member {rank} of the group is at a collective of another size")

    def _has_ended(self, rank: int) -> bool:
        try:
            fcntl.lockf(self.file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except OSError:
            return False
        return True


class Round:
    """One collective, with the methods of torch's `Work`."""

    total: torch.Tensor

    def __init__(self, mailbox: Mailbox, read: Callable[[], Any]) -> None:
        self.mailbox, self.read = mailbox, read

    def is_completed(self) -> bool:
        return True  # `wait` does its own polling

    def wait(self, timeout: Any = None) -> None:
        if self.mailbox.last is self:
            self.mailbox.await_all()
            self.total, self.mailbox.last = self.read(), None
