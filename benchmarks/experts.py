"""A step of Mixtral's block of experts, unmodified, beside the same step written by hand with all_to_all."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import hp
from benchmarks.harness import Call, race

SIZES = {"small": (128, 128), "medium": (512, 512)}  # the width, and a rank's tokens. An expert is 3.5 times as wide
EXPERTS, TOP = 8, 2


def block(width: int) -> Any:
    torch.manual_seed(0)
    sizes: Any = {"hidden_size": width, "intermediate_size": width * 7 // 2, "experts_implementation": "eager"}
    made = MixtralSparseMoeBlock(
        transformers.MixtralConfig(num_local_experts=EXPERTS, num_experts_per_tok=TOP, **sizes)
    )
    for weight in made.parameters():
        torch.nn.init.normal_(weight, std=width**-0.5)
    return made


class Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, going: list[int], coming: list[int]) -> torch.Tensor:
        ctx.counts = coming, going
        dist.all_to_all_single(arrived := rows.new_empty(sum(coming), rows.shape[1]), rows.contiguous(), coming, going)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return Trade.apply(grad, *ctx.counts), None, None


def by_hand(whole: Any, x: torch.Tensor) -> Call:
    """As Megatron's dispatcher: sort by expert, trade the counts and then the rows, sort again, and run grouped_mm."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    x, router = x[rank].clone().requires_grad_(), whole.gate.weight
    up, down = (w.detach().chunk(ranks)[rank].clone().requires_grad_() for w in whole.experts.parameters())

    def step() -> Any:
        x.grad = router.grad = up.grad = down.grad = None
        shares, choices = F.linear(x, router).softmax(-1).topk(TOP)
        order, counts = choices.flatten().argsort(stable=True), choices.flatten().bincount(minlength=EXPERTS)
        dist.all_to_all_single(theirs := torch.empty_like(counts), counts)
        going, coming = (each.view(ranks, -1).sum(1).tolist() for each in (counts, theirs))
        again = torch.arange(len(up)).repeat(ranks).repeat_interleave(theirs).argsort(stable=True)
        ends = theirs.view(ranks, -1).sum(0).cumsum(0).int()
        rows = Trade.apply(x.index_select(0, order // TOP), going, coming).index_select(0, again)
        gate, linear = F.grouped_mm(rows, up.mT, offs=ends).chunk(2, -1)
        rows = F.grouped_mm(F.silu(gate) * linear, down.mT, offs=ends).index_select(0, again.argsort())
        rows = Trade.apply(rows, coming, going) * (shares / shares.sum(1, keepdim=True)).flatten()[order, None]
        torch.zeros_like(x).index_add(0, order // TOP, rows).square().sum().backward()
        dist.all_reduce(router.grad)
        return router.grad

    return step


def stepping(module: Any, x: torch.Tensor, stage: Any = lambda step: step) -> Call:
    x = x.detach().requires_grad_()
    run = stage(lambda: module(x).square().sum().backward())

    def step() -> Any:
        x.grad = None
        module.zero_grad()
        run()
        return module.gate.weight.grad

    return step


def tokens(size: str) -> torch.Tensor:
    width, count = SIZES[size]
    return torch.randn(dist.get_world_size(), count, width, generator=torch.Generator().manual_seed(1))


def with_hp(size: str, stage: Any = lambda step: step) -> Call:
    mesh, x = hp.Mesh((dist.get_world_size(),), ("ep",)), tokens(size)
    split = hp.distribute_module(block(x.shape[2]), mesh, {r"experts\.": hp.P("ep")})
    return stepping(split, hp.distribute(x, mesh, hp.P("ep")), stage)


def run(size: str, rounds: int) -> None:
    width, x = SIZES[size][0], tokens(size)
    calls = {"hand": by_hand(block(width), x), "hp eager": with_hp(size), "hp jit": with_hp(size, hp.jit)}
    race(f"Experts, {size}, {len(x)} ranks", calls, rounds, stepping(block(width), x)(), atol=1e-2)
