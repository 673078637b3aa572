"""Reading at indices: embeddings, gather and their kin."""

import pytest
import torch
import torch.nn.functional as F

import hp
from hp.testing import assert_matches
from tests.helpers import assert_equal, kinds, put, square, traffic

randn = torch.randn


def ints(high, *shape, low=0):
    return torch.randint(low, high, shape)


def bags(indices, weight, offsets):
    return [F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")]


CASES = {
    "embedding": lambda: (F.embedding, ints(12, 4, 3), randn(12, 4)),
    "padding_idx": lambda: (lambda i, w: F.embedding(i, w, padding_idx=2), ints(4, 6, 2), randn(6, 3)),
    "by frequency": lambda: (lambda i, w: F.embedding(i, w, 1, scale_grad_by_freq=True), ints(4, 8), randn(4, 3)),
    "one token": lambda: (F.embedding, ints(3), randn(3, 2)),
    "no tokens": lambda: (F.embedding, ints(3, 0, 2), randn(3, 2)),
    "max_norm": lambda: (lambda i, w: F.embedding(i, w.detach(), max_norm=1.0), ints(6, 4), randn(6, 4)),
    "index_select": lambda: (lambda x, i: (x.index_select(0, i), x.index_select(1, i[1])), randn(6, 4), ints(4, 8)),
    "gather": lambda: (lambda x, i: (x.gather(0, i), x.gather(-1, i)), randn(4, 6), ints(4, 4, 6)),
    "gather a corner": lambda: (lambda x, i: (x.gather(1, i), x.gather(0, i[:0])), randn(4, 6, 2), ints(6, 3, 2, 1)),
    "scalars": lambda: (
        lambda x, i: (x.gather(0, i[0]), x[0].gather(0, i * 0), x[1].take(i * 0)),
        randn(4),
        ints(4, 3),
    ),
    "take": lambda: (torch.take, randn(4, 3), ints(12, 2, 4, low=-12)),
    "searchsorted": lambda: (torch.searchsorted, ints(9, 4, 6).sort().values, ints(9, 4, 3)),
    "one sequence": lambda: (
        lambda s, v: (torch.searchsorted(s, v, right=True), torch.searchsorted(s, 3), torch.bucketize(v, s)),
        ints(9, 6).sort().values,
        ints(9, 4, 3),
    ),
    "bags": lambda: (bags, ints(6, 8), randn(6, 4), torch.tensor([0, 3, 3, 7])),
    "weighted bags": lambda: (
        lambda i, w, s: F.embedding_bag(i, w, mode="sum", per_sample_weights=s, padding_idx=1),
        ints(4, 4, 2),
        randn(4, 2),
        randn(4, 2),
    ),
    "sorter": lambda: (lambda s, v: torch.searchsorted(s, v, sorter=s.argsort()), randn(2, 6), randn(2, 4)),
}


@pytest.mark.parametrize("name", CASES)
def test_sharded_equals_unsharded(name):
    assert_matches(*CASES[name](), examples=15, fallback=False)


def test_a_split_vocabulary_sends_nothing_forward_or_backward():
    tokens, table = ints(10, 4, 3), randn(10, 6, requires_grad=True)
    weight = put(table, "y", mesh=square())
    out, log = traffic(F.embedding, put(tokens, "x", mesh=square()), weight)
    assert (str(hp.layout_of(out)), kinds(log)) == ("f32[4@x, 3, 6]{sum@y}", [])
    (grad,), log = traffic(torch.autograd.grad, out, weight, put(torch.ones(4, 3, 6), "x", mesh=square()))
    assert (str(hp.layout_of(grad)), kinds(log)) == ("f32[10@y, 6]{sum@x}", [])
    assert_equal(grad, torch.autograd.grad(F.embedding(tokens, table).sum(), table)[0])


@pytest.mark.parametrize("token", [-1, 3, 99])
def test_a_token_out_of_range_raises_on_every_rank(backend, token):
    with pytest.raises(IndexError, match="out of range"):
        F.embedding(torch.tensor([0, token]), put(randn(3, 2), "x"))


def test_a_traced_lookup_still_refuses_a_token_out_of_range():
    table = randn(10, 2)
    lookup, weight = hp.jit(F.embedding), put(table, "x")
    assert_equal(lookup(put(torch.tensor([9, 0])), weight), table[[9, 0]])
    with pytest.raises(IndexError):
        lookup(put(torch.tensor([10, 0])), weight)


@pytest.mark.parametrize(
    "fn, spec, result",
    [
        (lambda x: x.gather(1, ints(12, 8, 1)), ("x",), "f32[8@x, 1]"),
        (lambda x: x.gather(1, ints(12, 8, 1)), (None, "x"), "f32[8, 1]{sum@x}"),
        (lambda x: x.index_select(0, ints(8, 3)), ("x",), "f32[3, 12]{sum@x}"),
        (lambda x: x.topk(2).values, ("x",), "f32[8@x, 2]"),
        (lambda x: x.max(1).values, ("x",), "f32[8@x]"),
        (lambda x: x[:, [1, 2]], ("x",), "f32[8@x, 2]"),
        (lambda x: x[[1, 7]], ("x",), "f32[2, 12]{sum@x}"),
        (lambda x: x[torch.arange(8) > 2], ("x",), "f32[5@x(0,1,2,2), 12]"),
        (lambda x: F.embedding_bag(ints(8, 4, 3), x), ("x",), "f32[4, 12]{sum@x}"),
        (lambda x: F.embedding_bag(ints(8, 4, 3), x, mode="max"), (None, "x"), "f32[4, 12@x]"),
    ],
)
def test_picking_sends_nothing_and_the_gradient_is_split_like_the_value(fn, spec, result):
    x = put(randn(8, 12, requires_grad=True), *spec)
    out, log = traffic(fn, x)
    assert (str(hp.layout_of(out)), kinds(log)) == (result, [])
    (grad,), log = traffic(torch.autograd.grad, out, x, put(torch.ones(out.shape), *hp.layout_of(out).spec))
    assert (hp.layout_of(grad), kinds(log)) == (hp.layout_of(x), [])


def test_split_indices_into_a_whole_table_leave_its_gradient_pending():
    table = put(randn(8, 3, requires_grad=True))
    out = table[put(ints(8, 12), "x")]
    (grad,), log = traffic(torch.autograd.grad, out, table, torch.ones_like(out))
    assert (str(hp.layout_of(grad)), kinds(log)) == ("f32[8, 3]{sum@x}", [])


def test_picking_one_element_a_row_moves_the_indices_and_not_the_rows():
    logits, labels = randn(8, 100), ints(100, 8)
    out, log = traffic(lambda x, i: x[torch.arange(8), i], put(logits, "x"), put(labels, "x"))
    assert str(hp.layout_of(out)) == "f32[8@x]"
    assert [(c.kind, c.nbytes) for c in log.collectives] == [("all_gather", 48), ("reduce_scatter", 24)]
    assert_equal(out, logits[torch.arange(8), labels])
