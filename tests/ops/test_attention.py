"""Fused attention. The kernels that need a GPU run here as stand-ins that keep their contracts."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import hp
from hp.testing import assert_matches
from hp.testing.laws import assert_matches_on
from tests.helpers import assert_equal, kinds, line, put, square, traffic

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


def scores_of(q, k, bias, causal, shift):
    assert q.numel() and k.numel()
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + (0 if bias is None else bias)
    return scores.masked_fill(torch.ones(scores.shape[2:]).tril(shift) == 0, -math.inf) if causal else scores


def kept(scores, p, seed):
    """The dropout mask, which depends on the seed alone."""
    return torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) >= p


def reference(q, k, v, bias, causal, shift, p, seed):
    """Attention, and its log-sum-exp."""
    scores = scores_of(q, k, bias, causal, shift)
    return scores.softmax(-1) * kept(scores, p, seed) @ v, scores.logsumexp(-1)


def pull_back(grad, q, k, v, out, lse, bias, causal, shift, p, seed):
    """The gradients of `reference`, from its saved results, as the real kernels work them out."""
    weights = (scores_of(q, k, bias, causal, shift) - lse[..., None]).exp()
    keep = kept(weights, p, seed)
    scores = weights * (grad @ v.mT * keep - (grad * out).sum(-1, keepdim=True))
    scaled = scores / math.sqrt(q.shape[-1])
    return scaled @ k, scaled.mT @ q, (weights * keep).mT @ grad, scores


def efficient(q, k, v, bias, compute_lse, p=0.0, causal=False, *, scale=None):
    assert bias is None or (bias.shape[:3] == q.shape[:3] and bias.stride(2) % 8 == bias.storage_offset() % 8 == 0)
    out, lse = reference(q, k, v, bias, causal, 0, p, seed := torch.initial_seed())
    lse = F.pad(lse, (0, -q.shape[2] % 32)) if compute_lse else lse[..., :0]
    return out, lse, torch.tensor(seed), torch.tensor(0)


def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, p, mask, causal=False, *, scale=None):
    assert lse.shape[2] % 32 == 0
    *grads, scores = pull_back(grad, q, k, v, out, lse[..., : q.shape[2]], bias, causal, 0, p, seed)
    return *grads, scores if mask[3] else None


def flash(q, k, v, p=0.0, causal=False, debug=False, *, scale=None):
    made = reference(q, k, v, None, causal, k.shape[2] - q.shape[2], p, seed := torch.initial_seed())
    state = torch.tensor([seed, 0], dtype=torch.uint64)
    return *made, None, None, q.shape[2], k.shape[2], state, state.new_zeros(()), q.new_empty(0)


def flash_backward(grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, p, causal, state, unused, *, scale=None):
    assert (max_q, max_k) == (q.shape[2], k.shape[2])
    return pull_back(grad, q, k, v, out, lse, None, causal, max_k - max_q, p, state[0].item())[:3]


def cudnn(q, k, v, bias, compute_lse, p=0.0, causal=False, debug=False, *, scale=None):
    assert k.shape[2] > 1
    out, lse = reference(q, k, v, bias, causal, 0, p, seed := torch.initial_seed())
    lse = lse[..., None] if compute_lse else None
    return out, lse, None, None, q.shape[2], k.shape[2], torch.tensor(seed), torch.tensor(0), None


def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, cum_q, cum_k, max_q, max_k, p, causal, *, scale=None):
    assert (max_q, max_k) == (q.shape[2], k.shape[2])
    return pull_back(grad, q, k, v, out, lse[..., 0], bias, causal, 0, p, seed)[:3]


@pytest.fixture
def stand_ins():
    library = torch.library.Library("aten", "IMPL")
    for forward, backward in (efficient, efficient_backward), (flash, flash_backward), (cudnn, cudnn_backward):
        library.impl(f"_scaled_dot_product_{forward.__name__}_attention", forward, "CPU")
        library.impl(f"_scaled_dot_product_{forward.__name__}_attention_backward", backward, "CPU")
    yield
    library._destroy()


KERNELS = {
    "efficient": lambda q, k, v, p: aten._scaled_dot_product_efficient_attention(q, k, v, None, True, p, True)[0],
    "flash": lambda q, k, v, p: aten._scaled_dot_product_flash_attention(q, k, v, p, True)[0],
    "cudnn": lambda q, k, v, p: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, p, True)[0],
}


@pytest.mark.parametrize("name", ["efficient", "flash"])
def test_the_cuda_kernels_give_the_unsharded_answer(stand_ins, name):
    inputs = map(torch.randn, [(2, 3, 6, 8), (2, 3, 8, 8), (2, 3, 8, 8)])
    assert_matches(lambda *qkv: KERNELS[name](*qkv, 0.0), *inputs, examples=25, fallback=False)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("keys", [7, 18, 21])
@pytest.mark.parametrize("split", [hp.Interleaved("x", groups=2), hp.Ragged("x", (1, 9, 0, 8))], ids=str)
def test_the_cuda_kernels_are_causal_by_position(stand_ins, name, keys, split):
    inputs = [torch.randn(1, 2, length, 8, requires_grad=True) for length in (18, keys, keys)]
    layouts = [hp.Layout(line(), x.shape, hp.P(None, None, s)) for x, s in zip(inputs, (split, "x", None))]
    assert_matches_on(lambda *qkv: KERNELS[name](*qkv, 0.0), inputs, layouts, fallback=False)


def test_an_interleaved_log_sum_exp_is_padded_as_the_whole_one_is(stand_ins):
    attend, x = (
        lambda x: aten._scaled_dot_product_efficient_attention(x, x, x, None, True, 0, True)[1],
        torch.randn(1, 2, 24, 8),
    )
    assert_equal(attend(put(x, None, None, hp.Interleaved("x", groups=2))), attend(x))


@pytest.mark.parametrize("shape", [(1, 2, 24, 24), (1, 1, 1, 24)], ids=["full", "expanded"])
def test_a_causal_bias_gets_its_gradient(stand_ins, shape):
    def attend(q, bias):
        return aten._scaled_dot_product_efficient_attention(q, q, q, bias.expand(1, 2, 24, 24), True, 0, True)[0]

    inputs = [torch.randn(size, requires_grad=True) for size in ((1, 2, 24, 8), shape)]
    specs = hp.P(None, None, hp.Interleaved("x", groups=2)), hp.P()
    assert_matches_on(attend, inputs, [hp.Layout(line(), x.shape, spec) for x, spec in zip(inputs, specs)])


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


@pytest.mark.parametrize("keys", [6, 9])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_torchs_causal_biases_are_heard(bias, keys):
    mask = bias(6, keys)
    fn = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    qkv = [torch.randn(2, 2, length, 8) for length in (6, keys, keys)]
    for run in (fn, hp.jit(fn)):
        assert_equal(run(*hp.distribute(qkv, square(), hp.P("x", None, "y"))), fn(*qkv))


def test_key_heads_gradients_can_be_viewed_in_a_trace_when_a_group_spans_ranks():
    def loss(q, kv):
        q, kv = (x.unflatten(2, (-1, 4)).transpose(1, 2) for x in (q, kv))
        return torch.nn.functional.scaled_dot_product_attention(q, kv, kv, enable_gqa=True).square().sum()

    q, kv, mesh = torch.randn(2, 5, 16), torch.randn(2, 5, 8), hp.Mesh((4,), ("x",))
    gradients = torch.func.grad(loss, (0, 1))
    got = hp.jit(hp.shard(mesh, hp.P(None, None, "x"), None)(gradients))(q, kv)
    torch.testing.assert_close(hp.gather(got), gradients(q, kv))
