"""The grouped matrix product of a mixture of experts."""

import importlib

import pytest
import torch

import hp
from hp.testing import assert_matches
from tests.helpers import assert_equal, kinds, put, traffic

OFFSETS = torch.tensor([4, 4, 8, 12], dtype=torch.int32)


@pytest.mark.parametrize("shapes", [((12, 8), (4, 8, 4)), ((4, 4, 8), (8, 12)), ((4, 12), (12, 8))])
def test_sharded_equals_unsharded(shapes):
    assert_matches(torch._grouped_mm, *map(torch.randn, shapes), OFFSETS, examples=40, fallback=False)


def test_a_batch_of_matrices_needs_no_offsets():
    assert_matches(torch._grouped_mm, torch.randn(3, 4, 8), torch.randn(3, 8, 4), examples=15, fallback=False)


@pytest.mark.parametrize(
    "tokens, experts, layout",
    [(("x",), (), "f32[12@x, 16]"), ((), ("x",), "f32[12, 16]{sum@x}"), ((), (None, None, "x"), "f32[12, 16@x]")],
)
def test_nothing_is_gathered(tokens, experts, layout):
    a, b = (
        put(torch.randn(12, 8, requires_grad=True), *tokens),
        put(torch.randn(4, 8, 16, requires_grad=True), *experts),
    )
    out, forward = traffic(torch._grouped_mm, a, b, OFFSETS)
    grads, backward = traffic(torch.autograd.grad, out, (a, b), torch.ones_like(out))
    assert (repr(hp.layout_of(out)), kinds(forward), kinds(backward)) == (layout, [], [])
    assert hp.layout_of(grads[1]).dims == hp.layout_of(b).dims


def test_float32_experts_of_a_real_size():
    a, b = torch.randn(12, 1024), torch.randn(4, 1024, 1028)
    assert_equal(
        torch._grouped_mm(put(a), put(b, "x"), OFFSETS), torch._grouped_mm(a, b, OFFSETS), rtol=1e-4, atol=1e-3
    )


def test_the_product_that_transformers_traces_in_its_place():
    importlib.import_module("transformers.integrations.moe")
    op = torch.ops.transformers.grouped_mm_fallback
    assert_matches(op, torch.randn(12, 8), torch.randn(4, 8, 4), OFFSETS, examples=40, fallback=False)
