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
from hp.timing.work import Kind
from hp.transforms.explain import explain
from hp.transforms.jit.jitted import jit

_SENT = [1 << 8, 1 << 13, 1 << 16, 1 << 18, 1 << 20, 1 << 22]  # the elements of each timed collective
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
    length = 128 if device.type == "cpu" else 2048
    x = torch.randn(2, 8, length, 64, dtype=dtype, device=device, requires_grad=True)
    call = lambda: torch.autograd.grad(F.scaled_dot_product_attention(x, x, x), x, x)
    return 14 * x.numel() * length / _seconds(call, device)


def _without_products(x: torch.Tensor, scale: torch.Tensor) -> Any:
    """The kinds of kernel that a layer has besides its products, forward and backward."""
    y = x
    for _ in range(4):
        normed = y * (y.pow(2).mean(-1, keepdim=True) + 1).rsqrt() * scale
        y = y + F.silu(normed) * normed.view(len(x), 2, -1).flip(1).view(x.shape)
    return torch.autograd.grad(y.sum(), (x, scale))


def _layer(device: torch.device, rows: int, width: int, transform: Callable[..., Any]) -> tuple[float, list[Any]]:
    """Its seconds and its work, on one rank."""
    mesh, step = Mesh((1,), ("x",), device=device, backend="simulated"), transform(_without_products)
    plain = torch.ones(rows, width, device=device), torch.ones(width, device=device)
    args = [from_local([x], Layout(mesh, x.shape, spec)).requires_grad_() for x, spec in zip(plain, (P("x"), P()))]
    step(*args)
    return _seconds(lambda: step(*args), device, 15), explain(step, *args)._workload.works


def _collective(mesh: Mesh, source: P, elements: int) -> tuple[int, float]:
    """The bytes that a rank receives, and the seconds."""
    layout = Layout(mesh, (elements,), source)
    x = from_local([torch.ones(layout.local_shape(at), device=mesh.device) for at in mesh.local_coords], layout)
    move = jit(lambda x: reshard(x, P()))
    move(x)
    return sum(c.nbytes for c in explain(move, x).collectives), _seconds(lambda: move(x), mesh.device, 9)


def _agreed(mesh: Mesh, figures: dict[str, float]) -> dict[str, float]:
    """Each one's median over the ranks."""
    own = torch.tensor([list(figures.values())], dtype=torch.float64, device=mesh.device)
    layout = Layout(mesh, (mesh.size, len(figures)), P(mesh.axis_names), torch.float64)
    return dict(zip(figures, gather(from_local([own] * len(mesh.local_coords), layout)).median(0).values.tolist()))


def _of_one_rank(device: torch.device, neighbours: int) -> dict[str, float]:
    on_host = device.type == "cpu"
    (replayed, kernels), (eager, works) = (_layer(device, 4, 8, transform) for transform in (jit, lambda fn: fn))
    launch, ops = replayed / len(kernels), sum(work.kind is Kind.DISPATCH for work in works)
    seconds, large = _layer(device, *((512, 512) if on_host else (8192, 4096)), jit)
    if on_host:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / neighbours
    else:
        memory = torch.get_device_module(device).get_device_properties(device).total_memory
    return {
        "launch": launch,
        "dispatch": max(eager - launch * (len(works) - ops), 0) / ops,
        "memory": memory,
        "bandwidth": sum(work.nbytes for work in large) / max(seconds - replayed * on_host, seconds / 2),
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
    sums, gathers = (tuple((timed[k, n][0], found[str((k, n))]) for n in _SENT if own > 1) for k in range(2))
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
        launch=found["launch"],
        dispatch=found["dispatch"],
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
        return _hardware(mesh, neighbours)
