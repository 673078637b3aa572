"""What one op costs, and one move."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import hp
from benchmarks.harness import race
from hp import P


def ops(rounds: int) -> None:
    ranks = dist.get_world_size()
    mesh, theirs = hp.Mesh((ranks,), ("x",)), init_device_mesh("cpu", (ranks,))
    torch.manual_seed(0)
    x, w = torch.randn(8 * ranks, 8), torch.randn(8, 8)
    local = x.chunk(ranks)[dist.get_rank()]
    operands = {
        "plain": (local, w),
        "DTensor": (distribute_tensor(x, theirs, [Shard(0)]), distribute_tensor(w, theirs, [Replicate()])),
        "hp": hp.distribute((x, w), mesh, (P("x"), P())),
    }
    cases: dict[str, Callable[..., Any]] = {
        "add": lambda x, w: x + x,
        "times a number": lambda x, w: x * 2.5,
        "view": lambda x, w: x.view(-1, 2, 4),
        "matmul": lambda x, w: x @ w,
    }
    for name, fn in cases.items():
        calls = {who: lambda fn=fn, args=args: fn(*args) for who, args in operands.items()}
        race(f"one op: {name}", calls, rounds, lambda who, fn=fn: fn(local if who == "plain" else x, w), repeat=200)


def moves(rounds: int) -> None:
    ranks = dist.get_world_size()
    mesh, theirs = hp.Mesh((ranks,), ("x",)), init_device_mesh("cpu", (ranks,))
    x = torch.arange(512.0 * 512).view(512, 512)
    for name, (source, target), (before, after) in [
        ("all_gather", (P("x"), P()), (Shard(0), Replicate())),
        ("all_to_all", (P("x"), P(None, "x")), (Shard(0), Shard(1))),
        ("all_reduce", (P(partial="x"), P()), (Partial(), Replicate())),
        ("reduce_scatter", (P(partial="x"), P("x")), (Partial(), Shard(0))),
    ]:
        (shard,), layout = hp.local_shards(hp.distribute(x, mesh, source)), hp.Layout(mesh, x.shape, source)
        calls = {  # made anew each time, since hp would remember a reduction
            "DTensor": lambda s=shard, a=before, b=after: DTensor.from_local(s, theirs, [a]).redistribute(
                placements=[b]
            ),
            "hp": lambda s=shard, a=layout, b=target: hp.reshard(hp.from_local([s], a), b),
        }
        race(f"one move of 1 MB: {name}", calls, rounds, x)
