"""Predicted times beside measured ones, for the other benchmarks' programs on real ranks."""

import collections
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import hp
from benchmarks import blocks, experts, pipelines, training
from benchmarks.harness import Call, say, seconds


def with_stages(size: str, schedule: str) -> Call:
    layers, width, length = pipelines.SIZES[size]
    pairs = list(torch.ones(pipelines.MICROBATCHES, 2, pipelines.ROWS, length, width))
    return pipelines.pipelined(pipelines.encoder(layers, width), pairs, schedule)


def programs() -> dict[str, Callable[[], Call]]:
    found: dict[str, Any] = {}
    for name, stage in {"eager": blocks.same, "jit": hp.jit}.items():
        for size in ("small", "medium"):
            found[f"Blocks, {size}, {name}"] = functools.partial(blocks.with_hp, size, "cpu", stage)
            found[f"Experts, {size}, {name}"] = functools.partial(experts.with_hp, size, stage)
        for size in training.SIZES:
            found[f"FSDP, {size}, {name}"] = training.trainers(size)[
                "hp eager" if name == "eager" else "hp jit, the step"
            ]
    return found | {f"Pipeline, {size}": functools.partial(with_stages, size, "1f1b") for size in pipelines.SIZES}


def run(rounds: int) -> None:
    """A machine's speed drifts, so each round measures it and then times every program. Times are medians."""
    mesh, calls = (
        hp.Mesh((dist.get_world_size(),), ("x",)),
        {name: build() for name, build in sorted(programs().items())},
    )
    reports = {name: (call(), call(), hp.explain(call))[2] for name, call in calls.items()}
    times = collections.defaultdict(list)
    for _ in range(rounds):
        hardware = hp.Hardware.measure(mesh)
        for name, call in calls.items():
            times[name].append((statistics.median(seconds(call) for _ in range(3)), reports[name].seconds(hardware)))
    say(f"\n{f'On {mesh.size} ranks':30}  measured  predicted   error")
    errors = []
    for name, pairs in times.items():
        measured, predicted = map(statistics.median, zip(*pairs))
        errors.append(predicted / measured - 1)
        say(f"  {name:28} {measured * 1e3:6.1f} ms {predicted * 1e3:7.1f} ms {errors[-1]:+7.0%}")
    say(f"  mean error {statistics.mean(map(abs, errors)):.0%}, worst {max(map(abs, errors)):.0%}")
