"""One training step of Llama-style blocks, tensor-parallel: hand-written Megatron code, DTensor and hp."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import hp
from benchmarks.harness import Call, Memory, race, say

# layers, batch, sequence, width, head size, feed-forward width
SIZES = {"small": (4, 2, 16, 64, 16, 128), "medium": (2, 4, 128, 512, 64, 1536), "8b": (8, 1, 4096, 4096, 128, 14336)}
SIZES["8b, 2 layers"] = (2, *SIZES["8b"][1:])
CUT = {"q": 0, "k": 0, "v": 0, "out": 1, "gate": 0, "up": 0, "down": 1}  # the dim of each weight that is split
Weights = dict[str, torch.Tensor]


def same(x: Any) -> Any:
    return x


def loss(
    head: int, weights: Weights, x: torch.Tensor, copy: Callable[..., Any] = same, reduce: Callable[..., Any] = same
) -> Any:
    for layer in range(len(weights) // 9):
        w = {name: weights[f"{layer}.{name}"] for name in (*CUT, "norm1", "norm2")}
        normed = copy(F.rms_norm(x, x.shape[-1:], w["norm1"], 1e-6))
        heads = [F.linear(normed, w[name]).unflatten(-1, (-1, head)).transpose(1, 2) for name in "qkv"]
        x = x + reduce(F.linear(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2), w["out"]))
        normed = copy(F.rms_norm(x, x.shape[-1:], w["norm2"], 1e-6))
        x = x + reduce(F.linear(F.silu(F.linear(normed, w["gate"])) * F.linear(normed, w["up"]), w["down"]))
    return x.float().pow(2).mean()


def megatron(total: Callable[..., Any]) -> dict[str, Any]:
    """Megatron's pair of operators: one sums in backward, the other in forward."""

    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, grad: total(grad.contiguous()))

    class Reduce(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: total(x))
        backward = staticmethod(lambda ctx, grad: grad)

    return {"copy": Copy.apply, "reduce": Reduce.apply}


def all_reduced(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(x := x.clone())
    return x


def inputs(size: str, device: str) -> tuple[Weights, torch.Tensor]:
    layers, batch, length, width, _, hidden = SIZES[size]
    torch.manual_seed(0)
    like: Any = {"device": device, "dtype": torch.float32 if device == "cpu" else torch.bfloat16}
    shapes = dict.fromkeys(CUT, (width, width)) | {
        "gate": (hidden, width),
        "up": (hidden, width),
        "down": (width, hidden),
    }
    full = {
        f"{i}.{name}": torch.randn(shape, **like) * shape[1] ** -0.5
        for i in range(layers)
        for name, shape in shapes.items()
    }
    full |= {f"{i}.norm{n}": torch.ones(width, **like) for i in range(layers) for n in (1, 2)}
    return full, torch.randn(batch, length, width, **like)


def cuts_of(weights: Weights) -> dict[str, int | None]:
    return {name: CUT.get(name.split(".")[1]) for name in weights}


def with_hp(size: str, device: str, stage: Callable[..., Any], backend: str = "distributed") -> Call:
    (full, x), model = inputs(size, device), functools.partial(loss, SIZES[size][4])
    mesh = hp.Mesh((dist.get_world_size(),), ("tp",), device=device, backend=backend)
    specs = {name: hp.P() if cut is None else hp.P(*[None] * cut, "tp") for name, cut in cuts_of(full).items()}
    step = stage(hp.shard(mesh, (specs, hp.P()), (specs, hp.P()))(torch.func.grad_and_value(model)))
    return functools.partial(step, *hp.distribute((full, x), mesh, (specs, hp.P())))


def run(size: str, names: list[str], rounds: int, device: str, checked: bool) -> None:
    torch.backends.cuda.enable_flash_sdp(device != "cpu")  # DTensor has no rule for the CPU's kernel
    (full, x), model = inputs(size, device), functools.partial(loss, SIZES[size][4])
    cuts, ranks, ours = cuts_of(full), dist.get_world_size(), functools.partial(with_hp, size, device)
    mine = lambda name, w: w if cuts[name] is None else w.chunk(ranks, cuts[name])[dist.get_rank()].contiguous()

    def by_autograd(fn: Callable[..., Any], place: Callable[..., Any], x: torch.Tensor) -> Call:
        weights = {name: place(name, w).detach().requires_grad_() for name, w in full.items()}
        return lambda: (torch.autograd.grad(out := fn(weights, x), list(weights.values())), out)

    def dtensor(stage: Callable[..., Any]) -> Call:
        mesh = init_device_mesh(device, (ranks,))
        place = lambda name, w: distribute_tensor(
            w, mesh, [Replicate() if cuts.get(name) is None else Shard(cuts[name])]
        )
        settle = lambda y: y.redistribute(placements=[Replicate()])
        return by_autograd(stage(lambda w, x: model(w, x, settle, settle)), place, place("x", x))

    traceable = megatron(lambda y: functional.all_reduce(y, "sum", dist.group.WORLD))
    builders: dict[str, Callable[[], Call]] = {
        "plain": lambda: by_autograd(model, lambda _, w: w, x),
        "hand": lambda: by_autograd(functools.partial(model, **megatron(all_reduced)), mine, x),
        "hand compiled": lambda: by_autograd(torch.compile(lambda w, x: model(w, x, **traceable)), mine, x),
        "DTensor": lambda: dtensor(same),
        "DTensor compiled": lambda: dtensor(torch.compile),
        "hp eager": lambda: ours(same),
        "hp jit": lambda: ours(hp.jit),
        "hp compiled": lambda: ours(hp.jit(compile=True)),
        "hp simulated": lambda: ours(hp.jit, "simulated"),
    }
    grads, value = builders["plain"]()()
    want = lambda who: ([mine(n, g) if who.startswith("hand") else g for n, g in zip(full, grads)], value)
    if device == "cpu" and torch.__version__ < "2.13":  # its DTensor can't split unfused attention by head
        names = [name for name in names if not name.startswith("DTensor")]
    calls = {name: builders[name]() for name in names}
    real = checked or set(names) <= {"plain", "hp simulated"}
    title = f"blocks, {size}, {ranks} ranks" + ("" if real else ", no traffic (so results are not checked)")
    race(title, calls, rounds, want if real else None, **{} if device == "cpu" else {"rtol": 5e-2, "atol": 5e-2})
    if {"hand", "hp jit"} <= calls.keys():
        peaks = []
        for name in ("hand", "hp jit"):
            with Memory() as memory:
                calls[name]()
            peaks.append(memory.peak + sum(mine(n, w).nbytes for n, w in full.items()))
        say(f"  peak memory, hp jit / hand: {peaks[1] / peaks[0]:.2f}")
