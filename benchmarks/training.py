"""Hugging Face's Llama, unmodified: tensor-parallel beside DTensor, and sharded training beside FSDP2 and DDP."""

import collections
import functools
import random
import resource
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hp
from benchmarks.harness import Call, peak_of, race, say, seconds

SIZES = {"deep": (12, 128, 32), "wide": (4, 512, 128)}  # layers, width, sequence; two rows a rank


def llama(width: int, layers: int) -> Any:
    torch.manual_seed(0)
    sizes: Any = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=1024, num_attention_heads=4, use_cache=False, **sizes)
    )


def tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(1024, (rows, length), generator=torch.Generator().manual_seed(1))


def with_dtensor(model: Any) -> Any:
    columns = {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    rows = {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    return parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), columns | rows)


def with_hp(model: Any) -> Any:
    """The same split: the embedding and the head stay whole."""
    plan = {pattern: spec for pattern, spec in hp.tp_plan(model, "tp").items() if "layers" in pattern}
    return hp.distribute_module(model, hp.Mesh((dist.get_world_size(),), ("tp",)), plan)


def decoding(rounds: int, length: int = 32) -> None:
    def generating(model: Any) -> Call:
        options = {"min_new_tokens": length, "max_new_tokens": length, "use_cache": True, "pad_token_id": 0}
        return lambda: model.eval().generate(tokens(1, 8), **options)

    build = functools.partial(llama, 768, 6)
    models = {"DTensor": with_dtensor(build()), "one device": build(), "hp eager": with_hp(build())}
    calls = {name: generating(model) for name, model in (models | {"hp jit": hp.jit(with_hp(build()))}).items()}
    race(f"Llama, {length} generated tokens, {dist.get_world_size()} ranks", calls, rounds, calls["one device"]())


def tensor_parallel(rounds: int) -> None:
    ranks, ids = dist.get_world_size(), tokens(2, 64)

    def step(model: Any) -> Call:
        def call() -> torch.Tensor:
            model.zero_grad()
            (loss := model(input_ids=ids, labels=ids).loss).backward()
            return loss

        return call

    def dtensor() -> Any:
        return with_dtensor(llama(256, 4))

    def ours() -> Any:
        return with_hp(llama(256, 4))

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


def stepper(model: Any, forward: Any = None) -> Callable[[torch.Tensor], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, foreach=True)

    def step(ids: torch.Tensor) -> torch.Tensor:
        (loss := (forward or model)(input_ids=ids, labels=ids).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def fully_sharded(model: Any) -> tuple[Any, hp.Mesh]:
    mesh = hp.Mesh((dist.get_world_size(),), ("dp",))
    return hp.distribute_module(model, mesh, hp.fsdp(model, "dp")), mesh


def trainers(size: str) -> dict[str, Callable[[], Call]]:
    """By name, a function that builds a model and gives its step."""
    layers, width, length = SIZES[size]
    ranks, ids = dist.get_world_size(), tokens(2 * dist.get_world_size(), length)

    def on_own_rows(model: Any) -> Call:
        step, rows = stepper(model), ids.chunk(ranks)[dist.get_rank()]

        def call() -> torch.Tensor:
            dist.all_reduce(loss := step(rows) / ranks)
            return loss

        return call

    def fsdp2() -> Call:
        model, mesh = llama(width, layers), init_device_mesh("cpu", (ranks,))
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        return on_own_rows(model)

    def ours(make: Callable[[Any], Any]) -> Call:
        model, mesh = fully_sharded(llama(width, layers))
        return functools.partial(make(model), hp.distribute(ids, mesh, hp.P("dp")))

    return {
        "FSDP2": fsdp2,
        "DDP": lambda: on_own_rows(torch.nn.parallel.DistributedDataParallel(llama(width, layers))),
        "hp eager": lambda: ours(stepper),
        "hp jit, the module": lambda: ours(lambda model: stepper(model, hp.jit(model))),
        "hp jit, the step": lambda: ours(lambda model: hp.jit(stepper(model))),
        "one device": lambda: functools.partial(stepper(llama(width, layers)), ids),
    }


def data_parallel(size: str, rounds: int) -> None:
    builders = trainers(size)
    want = builders.pop("one device")()()
    title = f"Llama with AdamW, {size}, data-parallel on {dist.get_world_size()} ranks"
    race(title, {name: build() for name, build in builders.items()}, rounds, want)


def peak_memory(size: str) -> None:
    peaks = {name: peak_of(build) for name, build in trainers(size).items()}
    say(f"\nA rank's peak memory in a step, {size}, on {dist.get_world_size()} ranks")
    for name, (least, most) in peaks.items():
        ratio = "" if name == "FSDP2" else f", at most {most / peaks['FSDP2'][0]:.2f}x"
        say(f"  {name:20} {least / 1e6:8.1f} to {most / 1e6:6.1f} MB{ratio}")


def new_shapes() -> None:
    """What it costs to meet a sequence length for the first time, eagerly and under jit."""
    layers, width, length = SIZES["deep"]
    model, mesh = fully_sharded(llama(width, layers))
    step, jitted, times = stepper(model), hp.jit(model), collections.defaultdict(list)
    for longer in range(length, length + 7):
        ids = hp.distribute(tokens(2 * mesh.size, longer), mesh, hp.P("dp"))
        for name in ("new", "repeated"):
            times[name].append(seconds(step, ids))
    for longer in range(length, length + 4):
        ids = hp.distribute(tokens(2 * mesh.size, longer), mesh, hp.P("dp"))
        times["trace"].append(seconds(lambda ids: jitted(input_ids=ids, labels=ids).loss.backward(), ids))
    new, repeated, trace = (statistics.median(times[name][1:]) for name in times)
    say(f"\nAn eager step at a new length / at a repeated one: {new / repeated:.2f} ({repeated * 1e3:.0f} ms)")
    say(f"Tracing forward and backward, for each layer: {trace / layers:.3f} s")


def long_run(steps: int) -> None:
    """Each step has a sequence length and a number of rows that no earlier one had."""
    (model, mesh), marks = fully_sharded(llama(32, 1)), {}
    step, shapes = stepper(model), [(rows, length) for rows in range(2, 36) for length in range(2, 66)]
    for index, shape in enumerate(random.Random(0).sample(shapes, steps), 1):
        step(hp.distribute(tokens(*shape), mesh, hp.P("dp")))
        if index in (steps // 3, 2 * steps // 3, steps):
            marks[index] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    say(
        "\nPeak resident memory of a rank: "
        + ", ".join(f"{size:.0f} MB after {index} steps" for index, size in marks.items())
    )
