"""Fused attention. The kernels that need a GPU run here as stand-ins that keep their contracts."""

import math

import pytest
import torch
import torch.nn.functional as F

import hp
from hp.testing import assert_matches
from tests.helpers import assert_equal, kinds, put, square, traffic

aten = torch.ops.aten
CASES = {
    "plain": ({}, (3, 4, 6, 2), (3, 4, 5, 2)),
    "causal": ({"is_causal": True, "scale": 0.3}, (2, 3, 6, 2), (2, 3, 8, 2)),
    "grouped": ({"is_causal": True, "enable_gqa": True}, (2, 8, 4, 2), (2, 2, 4, 2)),
    "one key head": ({"enable_gqa": True}, (1, 6, 3, 2), (1, 1, 4, 2)),
    "mask": ({}, (2, 4, 6, 2), (2, 4, 5, 2), (2, 1, 6, 5)),
    "matrix mask": ({"enable_gqa": True}, (2, 4, 6, 2), (2, 2, 5, 2), (6, 5)),
}


def check(name, examples):
    options, q, k, *mask = CASES[name]

    def attend(q, k, v, *mask):
        return F.scaled_dot_product_attention(q, k, v, *(m.detach() for m in mask), **options)

    assert_matches(attend, *map(torch.randn, (q, k, k, *mask)), examples=examples, fallback=False)


@pytest.mark.parametrize("name", CASES)
def test_sharded_equals_unsharded(name):
    check(name, examples=25)


def test_the_back_ends_agree(gloo):
    check("grouped", examples=6)


@pytest.mark.parametrize(
    ("queries", "keys", "key_heads"),
    [(("x", "y"), ("x", "y"), 4), ((None, "x"), (None, "x"), 2), ((None, None, "x"), (), 2)],
)
def test_attention_takes_no_traffic(queries, keys, key_heads):
    q = put(torch.randn(2, 4, 6, 2, requires_grad=True), *queries, mesh=square())
    k = put(torch.randn(2, key_heads, 6, 2), *keys, mesh=square())
    attend = lambda: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
    (grad,), log = traffic(lambda: torch.autograd.grad(out := attend(), q, torch.ones_like(out)))
    assert (kinds(log), hp.layout_of(grad)) == ([], hp.layout_of(q))


def reference(q, k, v, bias, causal, shift, p, seed):
    """Attention, and its log-sum-exp. The dropout mask depends on the seed alone."""
    assert q.numel()
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + (0 if bias is None else bias)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).tril(shift) == 0, -math.inf)
    keep = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) >= p
    return scores.softmax(-1) * keep @ v, scores.logsumexp(-1)


def pull_back(grad, q, k, v, bias, *rest):
    """The gradients of `reference`, by hand: autograd is off inside a kernel."""
    eye = torch.eye(k.shape[2]).expand(*k.shape[:2], -1, -1)
    kept, weights = reference(q, k, eye, bias, *rest)[0], reference(q, k, eye, bias, *rest[:2], 0, 0)[0]
    scores = kept * (grad @ v.mT)
    scores = scores - weights * scores.sum(-1, keepdim=True)
    return scores @ k / math.sqrt(q.shape[-1]), scores.mT @ q / math.sqrt(q.shape[-1]), kept.mT @ grad, scores


def efficient(q, k, v, bias, compute_lse, p=0.0, causal=False, *, scale=None):
    assert bias is None or (bias.shape[:3] == q.shape[:3] and bias.stride(2) % 8 == 0)
    out, lse = reference(q, k, v, bias, causal, 0, p, seed := torch.initial_seed())
    return out, F.pad(lse, (0, -q.shape[2] % 32)), torch.tensor(seed), torch.tensor(0)


def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, p, mask, causal=False, *, scale=None):
    assert lse.shape[2] % 32 == 0
    torch.testing.assert_close(lse[..., : q.shape[2]], reference(q, k, v, bias, causal, 0, p, seed)[1])
    *grads, scores = pull_back(grad, q, k, v, bias, causal, 0, p, seed)
    return *grads, scores if mask[3] else None


def flash(q, k, v, p=0.0, causal=False, debug=False, *, scale=None):
    made = reference(q, k, v, None, causal, k.shape[2] - q.shape[2], p, seed := torch.initial_seed())
    state = torch.tensor([seed, 0], dtype=torch.uint64)
    return *made, None, None, q.shape[2], k.shape[2], state, state.new_zeros(()), q.new_empty(0)


def flash_backward(grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, p, causal, state, unused, *, scale=None):
    assert (max_q, max_k) == (q.shape[2], k.shape[2])
    return pull_back(grad, q, k, v, None, causal, max_k - max_q, p, state[0].item())[:3]


@pytest.fixture
def stand_ins():
    library = torch.library.Library("aten", "IMPL")
    for name, forward, backward in ("efficient", efficient, efficient_backward), ("flash", flash, flash_backward):
        library.impl(f"_scaled_dot_product_{name}_attention", forward, "CPU")
        library.impl(f"_scaled_dot_product_{name}_attention_backward", backward, "CPU")
    yield
    library._destroy()


KERNELS = {
    "efficient": lambda q, k, v, p: aten._scaled_dot_product_efficient_attention(q, k, v, None, True, p, True)[0],
    "flash": lambda q, k, v, p: aten._scaled_dot_product_flash_attention(q, k, v, p, True)[0],
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_cuda_kernels_give_the_unsharded_answer(stand_ins, name):
    inputs = map(torch.randn, [(2, 3, 6, 8), (2, 3, 8, 8), (2, 3, 8, 8)])
    assert_matches(lambda *qkv: KERNELS[name](*qkv, 0.0), *inputs, examples=25, fallback=False)


def test_a_bias_gets_its_gradient(stand_ins):
    attend = lambda q, k, bias: aten._scaled_dot_product_efficient_attention(q, k, k, bias, True)[0]
    assert_matches(attend, *map(torch.randn, [(2, 3, 6, 8), (2, 3, 8, 8), (2, 3, 6, 8)]), examples=15, fallback=False)


@pytest.mark.parametrize("name", KERNELS)
def test_each_shard_drops_its_own_weights_and_backward_drops_the_same(stand_ins, name):
    q, v = put(torch.zeros(3, 1, 8, 8), "x"), put(torch.eye(8).repeat(3, 1, 1, 1).requires_grad_(), "x")
    out = KERNELS[name](q, q, v, 0.5)
    out.backward(torch.eye(8).expand_as(out))
    kept = hp.gather(out.detach())
    assert len({tuple(sample.flatten().tolist()) for sample in kept}) == 3
    assert_equal(v.grad, kept.mT)
    assert not torch.equal(hp.gather(KERNELS[name](q, q, v, 0.5)), kept)


def test_dropout_moves_the_generator_alike_whatever_the_shards_sizes(stand_ins):
    def next_draw(batch):
        torch.manual_seed(0)
        KERNELS["efficient"](*[put(torch.zeros(batch, 1, 8, 8), "x")] * 3, 0.5)
        return torch.rand(())

    assert next_draw(1) == next_draw(9)


def test_jit_replays_the_seeding(stand_ins):
    attend, x = lambda x: KERNELS["efficient"](x, x, x, 0.5), put(torch.randn(3, 1, 8, 8), "x")
    runs = []
    for fn in (attend, hp.jit(attend)):
        torch.manual_seed(0)
        runs.append([hp.gather(fn(x)) for _ in range(2)])
    torch.testing.assert_close(*runs)
