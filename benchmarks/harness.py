"""Timing and memory. Contenders take turns, so that they share the machine's moods, and each must be right."""

import gc
import itertools
import statistics
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import hp
from hp import trees

Call = Callable[[], Any]


def start(fake: int | None) -> None:
    """Join torchrun's job, or be rank 0 of `fake` ranks whose collectives move nothing."""
    torch.set_num_threads(1)
    if fake:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=fake, store=FakeStore())
    else:
        dist.init_process_group("gloo")


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def whole(tree: Any) -> list[torch.Tensor]:
    return [(x.full_tensor() if isinstance(x, DTensor) else hp.gather(x)).detach() for x in trees.tensors(tree)]


def race(title: str, calls: Mapping[str, Call], rounds: int, want: Any = None, repeat: int = 1, **close: Any) -> None:
    """Print each contender's median time, its ratio to the first's, and its first call's time."""
    first, times = {}, {name: list[float]() for name in calls}
    sync = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    for name, call in calls.items():
        began = time.perf_counter()
        got = call()
        first[name] = time.perf_counter() - began
        if want is not None:
            expected = want(name) if callable(want) else want
            torch.testing.assert_close(whole(got), whole(expected), **{"rtol": 1e-3, "atol": 1e-4} | close)
        call(), call(), sync()
    for _ in range(rounds):
        for name, call in calls.items():
            began = time.perf_counter()
            for _ in range(repeat):
                call()
            sync()
            times[name].append((time.perf_counter() - began) / repeat)
    medians = {name: statistics.median(found) for name, found in times.items()}
    say(f"\n{title}")
    for name, median in medians.items():
        say(
            f"  {name:20} {median * 1e3:10.3f} ms {median / next(iter(medians.values())):7.2f}x   first call "
            f"{first[name]:6.2f} s"
        )


def seconds(call: Callable[..., Any], *args: Any) -> float:
    began = time.perf_counter()
    call(*args)
    return time.perf_counter() - began


def peak_of(build: Callable[[], Call]) -> tuple[int, int]:
    """Bounds on the most bytes of tensors held during the fourth call of what `build` gives, with all that it made.

    torch's allocator reports them, so resized storages and collectives' own buffers count. But it reports no frees from
    gloo's threads: the lower bound leaves such buffers out, and the upper one keeps them to the end of the call.
    """
    gc.collect()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call = build()
        call(), call(), call(), gc.collect()
        with torch.profiler.record_function("measured"):
            call()
        del call
        gc.collect()
    events = profile.profiler.kineto_results.events()
    (window,) = (event for event in events if event.name() == "measured")
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    held = list(zip(changes, itertools.accumulate(change for _, change in changes)))
    during = [(size - change, size) for (when, change), size in held if window.start_ns() <= when <= window.end_ns()]
    unseen, unseen_during = held[-1][1], during[-1][1] - during[0][0]  # all is freed in the end, and a call is steady
    least = max(size for _, size in during) - unseen
    return least, least + max(unseen_during, 0)


class Memory(TorchDispatchMode):
    """The bytes that kernels have allocated inside the block and that are still held, and their peak."""

    now = peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind in (hp.ShardedTensor, DTensor) for kind in types):
            return NotImplemented
        old = {id(x.untyped_storage()) for x in trees.tensors((args, kwargs))}
        out = op(*args, **kwargs or {})
        for memory in [x.untyped_storage() for x in trees.tensors(out) if type(x) is torch.Tensor and not x.is_meta]:
            if id(memory) not in old:
                self.change(memory.nbytes())
                weakref.finalize(memory, self.change, -memory.nbytes())
        return out

    def change(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)
