"""A pipelined step, one stage a rank, beside torch.distributed.pipelining's 1F1B."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

import hp
from benchmarks.harness import Call, race

SIZES = {"small": (8, 64, 16), "medium": (4, 256, 128)}  # layers, width, and the length of a sequence
MICROBATCHES, ROWS = 8, 2


def encoder(layers: int, width: int) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layers))
    )


def stepping(model: Any, run: Call) -> Call:
    """Gives the gradient of a weight on this rank's stage."""
    weight = model[len(model) * dist.get_rank() // dist.get_world_size()].linear1.weight

    def step() -> Any:
        model.zero_grad()
        run()
        dist.barrier()
        return hp.local_shards(weight.grad)[0] if hp.layout_of(weight) else weight.grad

    return step


def by_torch(model: Any, x: torch.Tensor, y: torch.Tensor) -> Call:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    own = model[len(model) * rank // ranks : len(model) * (rank + 1) // ranks]
    stage = pipelining.PipelineStage(own, rank, ranks, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, loss_fn=F.mse_loss, scale_grads=False)
    return stepping(model, lambda: schedule.step(*[x] * (rank == 0), target=y))


def pipelined(model: Any, microbatches: list[Any], schedule: str) -> Call:
    mesh = hp.Mesh((dist.get_world_size(),), ("pp",))
    hp.distribute_module(model, mesh, hp.stages(model, mesh, "pp"))
    run = hp.pipeline(lambda pair: F.mse_loss(model(pair[0]), pair[1]), schedule=schedule)
    return lambda: (model.zero_grad(), run(microbatches))


def run(size: str, rounds: int) -> None:
    layers, width, length = SIZES[size]
    x, y = torch.randn(2, MICROBATCHES * ROWS, length, width, generator=torch.Generator().manual_seed(1))
    pairs, plain = list(zip(x.split(ROWS), y.split(ROWS))), encoder(layers, width)
    calls = {"torch 1f1b": by_torch(encoder(layers, width), x, y)}
    for name in ("1f1b", "zero_bubble"):
        calls[f"hp {name}"] = stepping(model := encoder(layers, width), pipelined(model, pairs, name))
    want = stepping(plain, lambda: [F.mse_loss(plain(a), b).backward() for a, b in pairs])()
    race(f"Pipeline, {size}, {dist.get_world_size()} stages", calls, rounds, want)
