"""A layer of experts, on CUDA's grouped kernel and in a CUDA graph."""

import pytest
import torch
import torch.nn.functional as F

import hp
from hp import P
from hp.models.experts import through_experts
from tests.gpu.counting import assert_graphs, graph_calls
from tests.gpu.device import DEVICE
from tests.gpu.oracle import STAGES, assert_close, assert_matches, randn, simulated


def layer(x, choices, shares, up, down):
    if hp.layout_of(x):
        run = lambda rows: [rows.swiglu(up.mT, down.mT)]
        return through_experts(x, choices, shares, up, run)
    gate, linear = torch.einsum("th,tkhf->tkf", x, up[choices]).chunk(2, -1)
    return torch.einsum("tkf,tkfh->th", F.silu(gate) * linear * shares[..., None], down[choices])


def operands(dtype):
    """Five experts on four ranks, so that one rank has none."""
    x, shares, up, down = (randn(*shape, dtype=dtype) / 3 for shape in [(12, 8), (12, 2), (5, 8, 32), (5, 16, 8)])
    return [x.requires_grad_(), randn(12, 5).topk(2).indices, *(y.requires_grad_() for y in (shares, up, down))]


@pytest.mark.parametrize("dtype, stage", [(torch.float32, "eager"), (torch.bfloat16, "eager"), (torch.bfloat16, "jit")])
def test_tokens_are_sent(dtype, stage):
    log = assert_matches(layer, operands(dtype), simulated(4), [P("x")] * 5, stage)
    assert {c.kind for c in log.collectives if "routing" in c.op} == {"all_to_all"}


@pytest.mark.skipif(DEVICE == "cpu", reason="only CUDA has graphs")
def test_a_graph_gathers_the_tokens():
    staged = STAGES["compiled"](layer)
    with torch.no_grad(), graph_calls() as calls, hp.record() as log:
        for _ in range(4):
            plain = operands(torch.bfloat16)
            assert_close(staged(*hp.distribute(plain, simulated(4), P("x"))), layer(*plain))
    assert "all_to_all" not in {c.kind for c in log.collectives}
    assert_graphs(calls, 1, 2)
