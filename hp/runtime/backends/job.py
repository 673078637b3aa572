"""The job: torch.distributed's processes, their groups, and how they start and end.

A *library* is what carries the collectives for one kind of device, such as gloo or NCCL.
"""

import atexit
import datetime
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.runtime.backends.board import Board

ON_END: list[Callable[[], None]] = []  # called when hp ends the job, to let go of its groups
_TO_LEAVE_TOGETHER = 10.0  # seconds that a rank waits at its exit for the others
_starting = threading.Lock()
_numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # a process may run several jobs in turn
_next_number = itertools.count()


def timeout() -> datetime.timedelta:
    text = os.environ.get("HP_TIMEOUT") or "600"
    try:
        if (seconds := float(text)) > 0:
            return datetime.timedelta(seconds=seconds)
    except (ValueError, OverflowError):
        pass
    raise ShardingError(f"HP_TIMEOUT is {text!r}. Set it to the seconds that a collective may wait, such as 600.")


def patience(seconds: float) -> float:
    """How long to wait on the board. Meanwhile the others may be in a collective, which must not run out of time."""
    return min(seconds, timeout().total_seconds() / 4)


def world() -> Any:
    return dist.GroupMember.WORLD


def libraries() -> dict[str, str]:
    """By kind of device. `get_backend()` won't do: it repeats whatever was passed to `init_process_group`."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))  # type: ignore[misc]


def _libraries_for(device: torch.device) -> str:
    if device.type != "cuda" and not (dist.is_nccl_available() and torch.cuda.device_count()):
        return "gloo"
    if device.type != "cuda" and private.NCCL_CONNECTS_AT_ONCE:
        return "cpu:gloo"  # there may be fewer GPUs than ranks. A later mesh on them makes NCCL groups of its own
    return "cpu:gloo,cuda:nccl"


def start(device: torch.device) -> None:
    """Unless someone has. A later mesh may be on another device than this first one, so each kind gets a library."""
    with _starting:
        if dist.is_initialized():
            return
        alone: Any = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        gpu = device if device.type == "cuda" and private.NCCL_CONNECTS_AT_ONCE else None
        try:
            dist.init_process_group(_libraries_for(device), timeout=timeout(), device_id=gpu, **alone)
        except dist.DistError as error:
            raise ShardingError(
                f"the job's processes didn't all reach their first collective ({user_line()}) within "
                f"HP_TIMEOUT. Look for another rank's error. torch said: {error}"
            ) from None
        atexit.register(end)


def store(name: str) -> Any:
    """A part of the job's key-value store. That may outlive a job, as when torchrun restarts one."""
    with _starting:
        if world() not in _numbers:
            _numbers[world()] = next(_next_number)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"hp/{restarts}/{_numbers[world()]}/{name}", private.default_store())


@functools.cache
def group(world: Any, rows: tuple[tuple[int, ...], ...], library: str, timeout: datetime.timedelta) -> Any:
    """This rank's row. Every rank must ask together. Meshes that have the same rows share it."""
    return dist.new_subgroups_by_enumeration(list(map(list, rows)), timeout=timeout, backend=library)[0]


@functools.cache
def private_group(world: Any, role: str, members: tuple[int, ...], timeout: datetime.timedelta) -> Any:
    """A gloo group for one role of thread, of which torch.distributed knows nothing.

    `new_group` numbers groups in the order in which they are made, and threads have no fixed order. In a job that is
    bound to its GPUs, it also makes those outside a gloo group wait in NCCL for the members, who never come.
    """
    place = members.index(dist.get_rank())
    return dist.ProcessGroupGloo(store(f"{role}/group/{members}"), place, len(members), timeout)


def end() -> None:
    """NCCL's orderly end waits for every rank, for ever if one is in a collective. So a rank that is alone aborts."""
    if not dist.is_initialized():
        return
    uses_nccl = libraries().get("cuda", "nccl") == "nccl" and torch.cuda.is_initialized()
    is_orderly = not uses_nccl or _all_are_leaving()
    for forget in (*ON_END, group.cache_clear, private_group.cache_clear):
        forget()
    if is_orderly:
        dist.destroy_process_group()
    else:
        private.abort_job()


def _all_are_leaving() -> bool:
    if hasattr(sys, "last_value"):  # an exception is ending this process
        return False
    torch.cuda.synchronize()  # the others may need its last collectives
    board = Board(store("end"))
    return board.is_complete(board.meet("leaving", True, patience(_TO_LEAVE_TOGETHER)))
