"""Three programs written for one rank with hp.shard_map, each beside the plain computation that it equals.

python examples/per_rank.py
torchrun --nproc-per-node 4 examples/per_rank.py
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import hp
from hp import P


def ring(axis: str) -> list[tuple[int, int]]:
    count = hp.axis_size(axis)
    return [(rank, (rank + 1) % count) for rank in range(count)]


def ring_attention(mesh: hp.Mesh, axis: str) -> Callable[..., Tensor]:
    """Causal attention with the sequence split. Keys and values go round, and the softmax is kept as it runs."""
    sequence = P(None, None, axis)

    @hp.shard_map(mesh, sequence, sequence)
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        count, me, length = hp.axis_size(axis), hp.axis_index(axis), q.shape[2]
        offsets = torch.arange(length, device=q.device)
        largest, total, out = q.new_full((), -torch.inf), 0.0, torch.zeros_like(q)
        for turn in range(count):  # a rank's own block comes first, so every row has a finite score from the start
            visible = (me * length + offsets)[:, None] >= (me - turn) % count * length + offsets
            scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)
            before, largest = largest, torch.maximum(largest, scores.detach().amax(-1, keepdim=True))
            weights, fade = (scores - largest).exp(), (before - largest).exp()
            total, out = total * fade + weights.sum(-1, keepdim=True), out * fade + weights @ v
            if turn < count - 1:
                k, v = hp.ppermute((k, v), axis, ring(axis))
        return out / total

    return attend


def overlapped_matmul(mesh: hp.Mesh, axis: str) -> Callable[..., Tensor]:
    """`x @ w` with the rows of x and the columns of w split. Under hp.jit, each block travels during a matmul."""

    @hp.shard_map(mesh, (P(axis), P(None, axis)), P(None, axis))
    def matmul(x: Tensor, w: Tensor) -> Tensor:
        count, me = hp.axis_size(axis), hp.axis_index(axis)
        out = torch.zeros(count, x.shape[0], w.shape[1], device=x.device)
        for turn in range(count):
            following = hp.ppermute(x, axis, ring(axis)) if turn < count - 1 else x
            out[(me - turn) % count] = x @ w
            x = following
        return out.flatten(0, 1)

    return matmul


def routed_experts(mesh: hp.Mesh, axis: str) -> Callable[..., Tensor]:
    """One expert a rank. Each token goes to its best expert and back; there is room for all, so none is dropped."""

    @hp.shard_map(mesh, (P(axis), P(), P(axis)), P(axis))
    def route(tokens: Tensor, router: Tensor, expert: Tensor) -> Tensor:
        gate, choice = (tokens @ router).softmax(-1).max(-1)
        chosen = F.one_hot(choice, hp.axis_size(axis)).T[..., None]
        arrived = hp.all_to_all(chosen * tokens, axis, 0, 0)
        returned = hp.all_to_all((arrived @ expert[0]).tanh(), axis, 0, 0)
        return gate[:, None] * (chosen * returned).sum(0)

    return route


def plain_experts(tokens: Tensor, router: Tensor, experts: Tensor) -> Tensor:
    gate, choice = (tokens @ router).softmax(-1).max(-1)
    return gate[:, None] * torch.einsum("ti,tio->to", tokens, experts[choice]).tanh()


# By name: the program, what it equals, and its arguments' shapes for four ranks.
PROGRAMS: dict[str, tuple[Callable[..., Callable[..., Tensor]], Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "ring attention": (
        ring_attention,
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True),
        [(2, 2, 16, 8)] * 3,
    ),
    "overlapped matmul": (overlapped_matmul, torch.matmul, [(8, 6), (6, 12)]),
    "routed experts": (routed_experts, plain_experts, [(16, 6), (6, 4), (4, 6, 6)]),
}

if __name__ == "__main__":
    mesh = hp.Mesh((4,), ("x",))
    torch.manual_seed(0)
    for name, (program, plain, shapes) in PROGRAMS.items():
        args = [torch.randn(shape) for shape in shapes]
        with hp.record() as log:
            out = hp.jit(program(mesh, "x"))(*args)
        error = (hp.gather(out) - plain(*args)).abs().max()
        if mesh.is_main:
            print(f"{name}: {len(log.collectives)} x {log.collectives[0].kind}, largest error {error:.1e}")
