"""Advanced indexing, masks and scatters."""

import pytest
import torch
import torch.nn.functional as F

import hp
from hp.testing import assert_matches
from tests.helpers import assert_equal, kinds, put, square, traffic

randn, aten = torch.randn, torch.ops.aten


def ints(high, *shape, low=0):
    return torch.randint(low, high, shape)


def mask(*shape):
    """Half of it is set."""
    return torch.randperm(torch.Size(shape).numel()).view(shape) % 2 == 0


def assign(key):
    def run(x, value, *indices):
        x[key(*indices)] = value
        return x

    return run


def experts(x, gate, weights):
    scores, chosen = (x @ gate).softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for expert, routed in enumerate(F.one_hot(chosen, 3).permute(2, 1, 0)):
        slot, token = torch.where(routed)
        out.index_add_(0, token, x[token] @ weights[expert] * scores[token, slot, None])
    return out


ALL = slice(None)
CASES = {
    "rows": lambda: (lambda x, i: (x[i], x[:, i], x[[0, -1]]), randn(6, 4), ints(4, 2, 4, low=-4)),
    "adjacent": lambda: (lambda x, i, j: x[:, i, j], randn(2, 4, 6, 2), ints(4, 4, 1), ints(6, 3, low=-6).int()),
    "apart": lambda: (lambda x, i, j: x[:, i, :, j], randn(2, 4, 3, 4), ints(4, 4), ints(4, 1)),
    "no indices": lambda: (lambda x, i: (x[i], x[:, i]), randn(4, 3), ints(3, 0, 2)),
    "mask": lambda: (lambda x, m: (x[m], x[:, m[0]], x[m[:, 0]], x[m & ~m]), randn(4, 6, 2), mask(4, 6)),
    "mask and indices": lambda: (lambda x, m, i: x[m, :, i], randn(6, 2, 4), mask(6), ints(4, 3)),
    "set rows": lambda: (assign(lambda i: i), randn(6, 4), randn(2, 2, 4), torch.tensor([[5, -6], [2, 3]])),
    "set broadcast": lambda: (assign(lambda i: (ALL, i)), randn(4, 6), randn(4, 1), torch.tensor([1, -2])),
    "set apart": lambda: (assign(lambda i, j: (i, ALL, j)), randn(4, 2, 6), randn(2), ints(4, 2, 1), torch.randperm(4)),
    "set a number": lambda: (lambda x, i: assign(lambda: i)(x, 7), randn(6, 2), ints(6, 4)),
    "set in a row": lambda: (lambda x, v, i: assign(lambda: i)(x[2], v), randn(4, 6), randn(4), torch.randperm(4)),
    "last write wins": lambda: (assign(lambda i: i), ints(9, 6), ints(99, 12), ints(6, 12)),
    "accumulate": lambda: (lambda x, i, v: x.index_put([i], v, True), randn(4, 2), ints(4, 6, 2), randn(6, 1, 2)),
    "accumulate_": lambda: (lambda x, i, v: x.index_put_([i], v, True), randn(4, 2), ints(4, 6), randn(6, 2)),
    "fill a mask": lambda: (assign(lambda m: m), randn(4, 6), randn(()), mask(4, 6)),
    "a row at a mask": lambda: (assign(lambda m: (ALL, m)), randn(2, 4, 3, 2), randn(2, 1, 2), mask(4, 3)),
    "set at a mask": lambda: (assign(lambda m: m), randn(4, 3, 2), randn(6, 2), mask(4, 3)),
    "add at a mask": lambda: (
        lambda x, m, v: x.index_put([m], v, True).index_put_([m], v[0], True),
        randn(8),
        mask(8),
        randn(4),
    ),
    "set at mask and indices": lambda: (assign(lambda m, i: (m, i)), randn(6, 4), randn(3), mask(6), ints(4, 3)),
    "unsafe": lambda: (
        lambda x, m, i: aten._unsafe_masked_index(x, m, [i], 2.0) + aten._unsafe_index(x, [i.clamp(0, 5)]),
        randn(6),
        mask(4),
        ints(6, 4),
    ),
    "nonzero": lambda: (lambda x: (x.nonzero(), torch.where(x[0]), x[0, 0].nonzero(), x[:0].nonzero()), ints(2, 4, 6)),
    "nonzero_static": lambda: (lambda m: [torch.nonzero_static(m, size=n) for n in (0, 4, 9)], mask(4, 3)),
    "masked_select": lambda: (torch.masked_select, randn(4, 1, 3), mask(2, 3)),
    "masked_scatter": lambda: (torch.masked_scatter, randn(4, 6), mask(4, 1), randn(4, 4)),
    "masked_scatter_": lambda: (lambda x, m, s: x.masked_scatter_(m, s), randn(4, 3), mask(4, 3), randn(6)),
    "repeat_interleave": lambda: (lambda x, n: x.repeat_interleave(n, 0), randn(6, 2), ints(3, 6)),
    "scatter": lambda: (lambda x, i, s: x.scatter(1, i, s), randn(4, 6), randn(4, 6).argsort()[:, :4], randn(4, 4)),
    "scatter_ a number": lambda: (lambda x, i: x.scatter_(0, i, 2).scatter(1, i, 3), randn(4, 6), ints(4, 3, 1)),
    "scatter_add": lambda: (lambda x, i, s: x.scatter_add(0, i, s), randn(4, 2), ints(4, 6, 2), randn(6, 2)),
    "scatter_add_": lambda: (lambda x, i, s: x.scatter_add_(0, i, s), randn(4, 2), ints(4, 6, 2), randn(6, 2)),
    "scatter a corner": lambda: (lambda x, i, s: x.scatter_add(0, i, s), ints(9, 4, 4), ints(4, 3, 1), ints(9, 4, 2)),
    "scatter_reduce": lambda: (
        lambda x, i, s: [
            x.scatter_reduce(0, i, s, how, include_self=own)
            for how, own in [("sum", False), ("mean", True), ("amax", False), ("prod", True)]
        ],
        randn(4, 2),
        ints(4, 6, 2),
        randn(6, 2),
    ),
    "index_add": lambda: (lambda x, i, s: x.index_add(1, i, s, alpha=2), randn(2, 4, 2), ints(4, 6), randn(2, 6, 2)),
    "index_add_": lambda: (lambda x, i, s: x.index_add_(0, i, s), randn(6, 2), ints(6, 4), randn(4, 2)),
    "index_copy_": lambda: (lambda x, i, s: x.index_copy_(0, i, s), randn(6, 2), torch.randperm(4), randn(4, 2)),
    "index_fill": lambda: (
        lambda x, i, v: x.index_fill(0, i, v).index_fill_(1, i, 2),
        randn(6, 4),
        torch.tensor([0, 3]),
        randn(()),
    ),
    "index_reduce": lambda: (lambda x, i, s: x.index_reduce(0, i, s, "mean"), randn(4, 2), ints(4, 6), randn(6, 2)),
    "put": lambda: (lambda x, i, s: x.put_(i, s, True), randn(4, 3), ints(12, 2, 2, low=-12), randn(4)),
    "experts": lambda: (experts, randn(8, 4), randn(4, 3), randn(3, 4, 4)),
}


@pytest.mark.parametrize("name", CASES)
def test_sharded_equals_unsharded(name):
    assert_matches(*CASES[name](), examples=20, fallback=False)
