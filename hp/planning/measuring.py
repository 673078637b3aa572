"""`Hardware.measure`: timing small programs, and solving the model of time for its figures."""

import dataclasses
import functools
import math
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from hp.layout import Layout, Mesh, P
from hp.runtime.context import state
from hp.runtime.place import check_mesh, from_local, gather, reshard
from hp.runtime.rng.generators import undrawn
from hp.timing.hardware import Hardware, Traits
from hp.transforms.explain import Explanation, explain
from hp.transforms.jit.jitted import jit

_SENT = [1 << 8, 1 << 13, 1 << 16, 1 << 18, 1 << 20, 1 << 22]  # the elements of each timed collective
# By whether the device is a CPU: a width, a length and a number of elements that keep it busy.
_LARGE = {True: (320, 128, 1 << 18), False: (2048, 2048, 1 << 24)}
_LONG_ENOUGH = 2e-3  # seconds of a kernel, for its start not to count


def _seconds(call: Callable[[], Any], device: torch.device, repeats: int = 7) -> float:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def _product_rate(dtype: torch.dtype, device: torch.device) -> float:
    """In the three forms that a layer's forward and backward take."""
    size, seconds = 64, 0.0
    while seconds < 3 * _LONG_ENOUGH:
        size *= 2
        a, b = torch.randn(2, size, size, dtype=dtype, device=device)
        seconds = _seconds(lambda a=a, b=b: (a @ b.T, a @ b, a.T @ b), device)  # type: ignore[misc]
    return 6 * size**3 / seconds


def _attention_rate(dtype: torch.dtype, device: torch.device) -> float:
    length = _LARGE[device.type == "cpu"][1]
    x = torch.randn(2, 8, length, 64, dtype=dtype, device=device, requires_grad=True)
    call = lambda: torch.autograd.grad(F.scaled_dot_product_attention(x, x, x), x, x)
    return 14 * x.numel() * length / _seconds(call, device)


def _bandwidth(device: torch.device) -> float:
    """Of kernels that make their results in new memory, on more than a cache holds."""
    tensors = torch.ones(16, _LARGE[device.type == "cpu"][2], device=device)
    return (
        5
        * tensors.nbytes
        / _seconds(lambda: [F.silu(x * y) for x, y in zip(tensors, reversed(tensors.unbind()))], device)
    )


def _loss(layers: list[list[torch.Tensor]], x: torch.Tensor) -> torch.Tensor:
    """A small transformer, for the usual mix of kernels."""
    for scale, queries, out, up, down in layers:
        heads = F.linear(F.rms_norm(x, scale.shape, scale), queries).unflatten(2, (-1, 16)).transpose(1, 2)
        x = x + F.linear(F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2), out)
        x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, scale.shape, scale), up)), down)
    return x.square().mean()


def _step(mesh: Mesh, width: int, length: int, transform: Callable[..., Any]) -> tuple[float, Explanation]:
    """Its seconds, and what the model of time sees of it."""
    wide = -(-width // (heads := 16 * mesh.shape[1])) * heads
    shapes = [(width,), (wide, width), (width, wide), (4 * wide, width), (width, 4 * wide), (2, length, width)]
    specs = [P(), P("own"), P(None, "own"), P("own"), P(None, "own"), P()]
    make = lambda k: _filled(Layout(mesh, shapes[k], specs[k])).requires_grad_()
    layers, x = [[make(k) for k in range(5)] for _ in range(3)], make(5)
    step = transform(lambda: torch.autograd.grad(_loss(layers, x), [w for layer in layers for w in layer]))
    step()
    return _seconds(step, mesh.device, 15), explain(step)


def _filled(layout: Layout) -> torch.Tensor:
    mesh = layout.mesh
    shard = torch.randn(layout.local_shape(mesh.local_coords[0]), generator=torch.Generator().manual_seed(0)) / 16
    return from_local([shard.to(mesh.device, copy=True) for _ in mesh.local_coords], layout)


def _collective(mesh: Mesh, source: P, elements: int) -> tuple[int, float]:
    """The bytes that a rank receives, and the seconds."""
    x, move = _filled(Layout(mesh, (elements,), source)), jit(lambda x: reshard(x, P()))
    move(x)
    return sum(c.nbytes for c in explain(move, x).collectives), _seconds(lambda: move(x), mesh.device, 9)


def _agreed(mesh: Mesh, figures: dict[str, float]) -> dict[str, float]:
    """Each one's median over the ranks."""
    own = torch.tensor([list(figures.values())], dtype=torch.float64, device=mesh.device)
    layout = Layout(mesh, (mesh.size, len(figures)), P(mesh.axis_names), torch.float64)
    return dict(zip(figures, gather(from_local([own] * len(mesh.local_coords), layout)).median(0).values.tolist()))


def _of_one_rank(device: torch.device, neighbours: int) -> dict[str, float]:
    on_host = device.type == "cpu"
    if on_host:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / neighbours
    else:
        memory = torch.get_device_module(device).get_device_properties(device).total_memory
    return {
        "memory": memory,
        "bandwidth": _bandwidth(device),
        "attention": _attention_rate(torch.float32 if on_host else torch.bfloat16, device),
        **{str(t.itemsize): _product_rate(t, device) for t in (torch.bfloat16, torch.float32, torch.float64)},
    }


def _hardware(mesh: Mesh, neighbours: int) -> Hardware:
    """`mesh` has the axes "hosts" and "own"."""
    on_host, (hosts, own) = mesh.device.type == "cpu", mesh.shape
    timed = {(k, n): _collective(mesh, spec, n) for k, spec in enumerate([P(partial="own"), P("own")]) for n in _SENT}
    across = _collective(mesh, P("hosts"), _SENT[-1])
    figures = _of_one_rank(mesh.device, neighbours) | {str(key): seconds for key, (_, seconds) in timed.items()}
    found = _agreed(mesh, figures | {"across": across[1]})
    least = lambda k, n: min(found[str((k, more))] for more in _SENT if more >= n)  # a longer time was a stall
    sums, gathers = (tuple((timed[k, n][0], least(k, n)) for n in _SENT if own > 1) for k in range(2))
    flops, bandwidth = max(found[size] for size in "248"), found["bandwidth"]
    link = gathers[-1][0] / gathers[-1][1] if gathers else bandwidth
    itemsize = 4 if on_host else 2
    slower = max(1 / found["attention"] - 1 / found[str(itemsize)], 1e-3 / flops)  # attention's seconds for a FLOP
    traits = Traits(
        product_intensity=math.inf,
        attention_intensity=itemsize / 2 / slower / bandwidth,
        rates=tuple(found[size] / flops for size in "2248"),
        memory_efficiency=1,
        link_efficiency=1,
        network_efficiency=1,
        timed_sums=sums,
        timed_gathers=gathers,
    )
    if on_host:  # the cores that compute also carry the traffic
        traits = dataclasses.replace(traits, is_host=True, kernel=0, contention=1, collective=2e-4, network_step=1e-4)
    return Hardware(
        flops=flops,
        memory=found["memory"],
        memory_bandwidth=bandwidth,
        ranks_per_host=neighbours,
        link_bandwidth=link,
        network_bandwidth=across[0] / found["across"] if hosts > 1 else link,
        _traits=traits,
    )


def _solved(change: Callable[[float], Hardware], usual: float, seconds: float, report: Explanation) -> Hardware:
    """With that one figure such that the step takes those seconds. Times are about linear in it."""
    low, high = (report.seconds(change(factor * usual)) for factor in (1, 2))
    return change(usual * max(1 + (seconds - low) / (high - low), 0.1) if high > low else usual)


def _with(hardware: Hardware, name: str, value: float) -> Hardware:
    return dataclasses.replace(hardware, _traits=dataclasses.replace(hardware._traits, **{name: value}))  # type: ignore[arg-type]


def _slowed(hardware: Hardware, factor: float) -> Hardware:
    return dataclasses.replace(
        hardware, flops=hardware.flops / factor, memory_bandwidth=hardware.memory_bandwidth / factor
    )


def _tuned(hardware: Hardware, mesh: Mesh) -> Hardware:
    """Kernels are slower in a program than alone, and Python takes its time. A large step and a small one tell both."""
    sizes = _LARGE[hardware._traits.is_host][:2]
    alone = Mesh((1, 1), mesh.axis_names, device=mesh.device, backend="simulated")
    together = mesh if mesh.backend == "distributed" else alone  # real ranks must keep step, which takes time too
    steps = {
        "large": _step(alone, *sizes, jit),
        "small": _step(together, 64, 16, jit),
        "eager": _step(together, 64, 16, lambda f: f),
    }
    seconds = _agreed(mesh, {name: seconds for name, (seconds, _) in steps.items()})
    timed = {name: (seconds[name], report) for name, (_, report) in steps.items()}
    hardware = _solved(functools.partial(_slowed, hardware), 1, *timed["large"])
    hardware = _solved(functools.partial(_with, hardware, "launch"), 1e-5, *timed["small"])
    return _solved(functools.partial(_with, hardware, "dispatch"), 1e-4, *timed["eager"])


def measure(mesh: Mesh) -> Hardware:
    """Without real ranks, the links are those of two simulated ones."""
    check_mesh(mesh)
    grid = functools.partial(Mesh, axis_names=("hosts", "own"), device=mesh.device)
    if mesh.backend == "distributed":
        neighbours = math.gcd(int(os.environ.get("LOCAL_WORLD_SIZE", mesh.size)), mesh.size)
        mesh = grid((mesh.size // neighbours, neighbours), backend="distributed")
    else:
        neighbours, mesh = mesh.size, grid((1, 2), backend="simulated")
    with undrawn(), torch.inference_mode(False), torch.enable_grad(), state.set(logs=(), allowed=None):
        return _tuned(_hardware(mesh, neighbours), mesh)
