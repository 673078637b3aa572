"""Hugging Face's Llama, unmodified: tensor-parallel beside DTensor, and sharded training beside FSDP2 and DDP."""

import gc
import resource
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hp
from benchmarks.harness import Call, Memory, race, say


def llama(width: int, layers: int) -> Any:
    torch.manual_seed(0)
    sizes: Any = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=1024, num_attention_heads=4, use_cache=False, **sizes)
    )


def tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(1024, (rows, length), generator=torch.Generator().manual_seed(1))


def tensor_parallel(rounds: int) -> None:
    ranks, ids = dist.get_world_size(), tokens(2, 64)
    mesh, theirs = hp.Mesh((ranks,), ("tp",)), init_device_mesh("cpu", (ranks,))

    def step(model: Any) -> Call:
        def call() -> torch.Tensor:
            model.zero_grad()
            (loss := model(input_ids=ids, labels=ids).loss).backward()
            return loss

        return call

    def dtensor() -> Any:
        columns = {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        rows = {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
        return parallelize_module(llama(256, 4), theirs, columns | rows)

    def ours() -> Any:
        model = llama(256, 4)
        return hp.distribute_module(model, mesh, {k: v for k, v in hp.tp_plan(model, "tp").items() if "layers" in k})

    models = {
        "DTensor": dtensor(),
        "DTensor compiled": torch.compile(dtensor()),
        "hp eager": ours(),
        "hp jit": hp.jit(ours()),
        "hp compiled": hp.jit(ours(), compile=True),
    }
    race(
        f"Llama, tensor-parallel, {ranks} ranks",
        {name: step(m) for name, m in models.items()},
        rounds,
        step(llama(256, 4))(),
    )


def trainer(model: Any, ids: torch.Tensor, average: bool = False) -> Call:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> torch.Tensor:
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if average:
            dist.all_reduce(loss := loss.detach() / dist.get_world_size())
        return loss.detach()

    return step


def sharded(model: Any, ids: torch.Tensor, stage: Callable[..., Any] = lambda model: model) -> Call:
    mesh = hp.Mesh((dist.get_world_size(),), ("dp",))
    hp.distribute_module(model, mesh, hp.fsdp(model, "dp"))
    return trainer(stage(model), hp.distribute(ids, mesh, hp.P("dp")))


def data_parallel(rounds: int) -> None:
    ranks = dist.get_world_size()
    ids, build = tokens(ranks, 8), lambda: llama(384, 6)  # a short batch, so that activations hardly count
    mine = ids.chunk(ranks)[dist.get_rank()]

    def fsdp2() -> Any:
        model = build()
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (ranks,)))
        return model

    peaks = {}
    for name, make in {"one device": lambda: trainer(build(), ids), "hp": lambda: sharded(build(), ids)}.items():
        with Memory() as memory:
            step = make()
            gc.collect()
            memory.peak = memory.now
            step(), step()
        peaks[name] = memory.peak
    calls = {
        "FSDP2": trainer(fsdp2(), mine, average=True),
        "DDP": trainer(torch.nn.parallel.DistributedDataParallel(build()), mine, average=True),
        "hp eager": sharded(build(), ids),
        "hp jit": sharded(build(), ids, hp.jit),
    }
    race(f"Llama with AdamW, data-parallel, {ranks} ranks", calls, rounds, trainer(build(), ids)())
    say(f"  a rank's peak memory / one device's: {peaks['hp'] / peaks['one device']:.3f} ({peaks['hp'] / 1e6:.0f} MB)")


def long_run(steps: int) -> None:
    step, marks = sharded(llama(32, 1), tokens(dist.get_world_size(), 8)), {}
    for index in range(1, steps + 1):
        step()
        if index in (steps // 10, steps):
            marks[index] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    say(
        "\nPeak resident memory of a rank: "
        + ", ".join(f"{size:.0f} MB after {index} steps" for index, size in marks.items())
    )
