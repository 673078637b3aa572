"""Stand-ins for CUDA's three fused attention kernels. Each returns what the real one does, and refuses what it does."""

import collections
import math

import torch
import torch.nn.functional as F

from tests.fake_cuda import graphs

calls = collections.Counter()  # by kernel
_library = torch.library.Library("aten", "IMPL")


def _by_query_head(q, *keys):
    return (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in keys)


def _scores(q, k, bias, diagonal, scale):
    """`diagonal` is where a causal mask starts, or None."""
    assert q.numel() and k.numel() and q.stride(-1) == k.stride(-1) == 1
    scores = q.float() @ next(_by_query_head(q, k)).mT * (scale or q.shape[-1] ** -0.5)
    if diagonal is not None:
        scores = scores.masked_fill(scores.new_ones(scores.shape[2:]).tril(diagonal) == 0, -math.inf)
    return scores if bias is None else scores + bias


def _new_seed(q, p):
    """The generator's seed, and its offset: how far it has come since it was seeded."""
    if not p:
        return q.new_zeros(2, dtype=torch.int64)
    generator = torch.cuda.default_generators[q.device.index]
    offset = generator.get_state()[16:24].view(torch.int64).item()
    torch.rand((), device=q.device)
    return torch.tensor([generator.initial_seed(), offset]).to(q.device)


def _kept(weights, p, seed):
    """The dropout mask, scaled. It depends on the seed and the offset alone."""
    if not p:
        return 1
    generator = torch.Generator().manual_seed(hash(tuple(map(int, seed))))
    return torch.rand(weights.shape, generator=generator).ge(p).to(weights.device) / (1 - p)


def _forward(q, k, v, bias, diagonal, scale, p, seed):
    scores = _scores(q, k, bias, diagonal, scale)
    weights = scores.softmax(-1).nan_to_num()
    return (weights * _kept(weights, p, seed) @ next(_by_query_head(q, v))).to(q.dtype), scores.logsumexp(-1)


def _backward(grad, q, k, v, out, lse, bias, diagonal, scale, p, seed):
    """From the saved output and log-sum-exp, as the real ones work. The last result is the bias's gradient."""
    weights = (_scores(q, k, bias, diagonal, scale) - lse[..., None]).exp().nan_to_num()
    grad, kept, (keys, values) = grad.float(), _kept(weights, p, seed), _by_query_head(q, k, v)
    scores = weights * (grad @ values.mT * kept - (grad * out).sum(-1, keepdim=True))
    scaled = scores * (scale or q.shape[-1] ** -0.5)
    by_key_head = lambda t: t.unflatten(1, (k.shape[1], -1)).sum(2)
    grads = scaled @ keys, by_key_head(scaled.mT @ q.float()), by_key_head((weights * kept).mT @ grad), scores
    return [t.to(q.dtype) for t in grads]


def _like(model, values):
    return torch.empty_like(model).copy_(values)


def _positions_first(values):
    return values.transpose(1, 2).contiguous().transpose(1, 2)


def flash(q, k, v, p=0.0, causal=False, debug=False, *, scale=None):
    calls["flash"] += 1
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] % 8 == 0
    seed, (queries, keys) = _new_seed(q, p), (q.shape[2], k.shape[2])
    out, lse = _forward(q, k, v, None, keys - queries if causal else None, scale, p, seed)
    state = seed.view(torch.uint64)
    return _like(q, out), lse, None, None, queries, keys, state, state.new_empty(()), q.new_empty(0)


def flash_backward(grad, q, k, v, out, lse, cum_q, cum_k, queries, keys, p, causal, state, unused, *, scale=None):
    assert (queries, keys) == (q.shape[2], k.shape[2]) and lse.is_contiguous() and state.is_cuda
    seed = state.view(torch.int64)
    grads = _backward(grad, q, k, v, out, lse, None, keys - queries if causal else None, scale, p, seed)
    return tuple(map(_like, (q, k, v), grads))


def _check_efficient(q, k, bias):
    assert q.shape[1] == k.shape[1]
    if bias is not None:
        assert bias.shape == (*q.shape[:3], k.shape[2]) and bias.dtype == q.dtype and bias.stride(-1) == 1
        assert not any(step * q.itemsize % 16 for step in bias.stride()[:-1]) and not bias.data_ptr() % 16


def efficient(q, k, v, bias, wants_lse, p=0.0, causal=False, *, scale=None):
    calls["efficient"] += 1
    _check_efficient(q, k, bias)
    out, lse = _forward(q, k, v, bias, 0 if causal else None, scale, p, seed := _new_seed(q, p))
    lse = F.pad(lse, (0, -q.shape[2] % 32), value=math.inf) if wants_lse else lse.new_empty(*q.shape[:2], 0)
    seed = seed if graphs.is_capturing() else seed.cpu()
    return _positions_first(out), lse, *map(torch.clone, seed)


def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, p, wanted, causal=False, *, scale=None):
    _check_efficient(q, k, bias)
    assert lse.shape[2] % 32 == 0 and lse.is_contiguous()
    assert not p or seed.is_cuda == offset.is_cuda == graphs.is_capturing(), "the real kernel would crash"
    lse = lse[..., : q.shape[2]]
    *grads, scores = _backward(grad, q, k, v, out, lse, bias, 0 if causal else None, scale, p, (seed, offset))
    padded = F.pad(scores, (0, -k.shape[2] % 16))[..., : k.shape[2]]
    return *map(_positions_first, grads), padded if wanted[3] and bias is not None else None


def cudnn(q, k, v, bias, wants_lse, p=0.0, causal=False, debug=False, *, scale=None):
    calls["cudnn"] += 1
    assert q.dtype in (torch.float16, torch.bfloat16) and k.shape[2] > 1
    out, lse = _forward(q, k, v, bias, 0 if causal else None, scale, p, seed := _new_seed(q, p))
    lse = lse[..., None] if wants_lse else None
    return _like(q, out), lse, None, None, q.shape[2], k.shape[2], *map(torch.clone, seed), None


def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, cum_q, cum_k, queries, keys, p, causal, *, scale=None):
    assert (queries, keys) == (q.shape[2], k.shape[2]) and lse.is_contiguous() and seed.is_cuda
    grads = _backward(grad, q, k, v, out, lse[..., 0], bias, 0 if causal else None, scale, p, (seed, offset))
    return tuple(map(_like, (q, k, v), grads))


def install():
    for kernel in (flash, flash_backward, efficient, efficient_backward, cudnn, cudnn_backward):
        name, _, backward = kernel.__name__.partition("_")
        op = f"_scaled_dot_product_{name}_attention" + (backward and "_backward")
        _library.impl(op, graphs.as_one_kernel(kernel), "CUDA", allow_override=True)
