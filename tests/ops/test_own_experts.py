"""A user's own layer of experts, on `grouped_mm`."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import hp
from hp import P
from tests.helpers import assert_equal, line

K, CLOSE = 2, dict(rtol=2e-4, atol=2e-4)
HIDDEN = {
    "swiglu": lambda product: F.silu(product("gate")) * product("up"),
    "fused": lambda product: (lambda gate, up: gate.sigmoid() * gate * (up + 1))(*product("both").chunk(2, -1)),
    "strided": lambda product: (lambda h: h[:, ::2].clamp(max=1).exp() * h[:, 1::2])(product("both")),
    "activations": lambda product: F.logsigmoid(F.softplus(F.leaky_relu(product("up")))),
    "cast": lambda product: F.gelu(product("up").double()).float(),
}


def weights(width, experts=6):
    shapes = {"gate": (8, width), "up": (8, width), "both": (8, 2 * width), "down": (width, 8)}
    return {"router": torch.randn(8, experts)} | {
        name: torch.randn(experts, *shape) / 3 for name, shape in shapes.items()
    }


def layer(hidden, w, x):
    shares, choices = (x @ w["router"]).softmax(-1).topk(K)
    order = choices.flatten().argsort(stable=True)
    ends = F.one_hot(choices.flatten(), w["router"].shape[1]).sum(0).cumsum(0).int()
    rows = x[order // K]
    h = hidden(lambda name: F.grouped_mm(rows, w[name], offs=ends)) * shares.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, order // K, F.grouped_mm(h, w["down"], offs=ends))


def step(fn, w, x):
    w, x = {name: p.detach().requires_grad_() for name, p in w.items()}, x.detach().requires_grad_()
    (out := fn(w, x)).sin().sum().backward()
    return out, x.grad, {name: p.grad for name, p in w.items()}


def traffic_over(axis, fn, width, mesh, experts, tokens, stage=lambda fn: fn):
    w, x = weights(width), torch.randn(11, 8)
    placed = hp.distribute((w, x), mesh, ({name: P() if name == "router" else experts(name) for name in w}, tokens))
    with hp.record() as log:
        got = step(stage(fn), *placed)
    assert_equal(got, step(fn, w, x), **CLOSE)
    assert not log.fallbacks
    return sum(c.nbytes for c in log.collectives if axis in c.axes)


@pytest.mark.parametrize("stage", [lambda fn: fn, hp.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("hidden", HIDDEN)
def test_traffic_does_not_grow_with_the_experts_width(hidden, stage):
    fn = lambda w, x: layer(HIDDEN[hidden], w, x)
    assert len({traffic_over("x", fn, width, line(), lambda _: P("x"), P("x"), stage) for width in (16, 64)}) == 1


def test_on_real_ranks_and_under_a_checkpoint(backend):
    fn = lambda w, x: checkpoint(layer, HIDDEN["swiglu"], w, x, use_reentrant=False)
    assert len({traffic_over("x", fn, width, line(), lambda _: P("x"), P("x")) for width in (16, 64)}) == 1


def test_weights_that_lie_transposed_keep_their_gradients():
    fn = lambda w, x: layer(HIDDEN["swiglu"], {name: p.mT.contiguous().mT for name, p in w.items()}, x)
    assert len({traffic_over("x", fn, width, line(), lambda _: P("x"), P("x")) for width in (16, 64)}) == 1


def test_rows_past_the_last_offset_keep_what_a_later_op_gives_them():
    def fn(w, x):
        product = F.grouped_mm(x, w["up"], offs=torch.tensor([1, 1, 2, 4, 5, 7], dtype=torch.int32))
        return product.where(torch.arange(11)[:, None] < 7, x).cos() + 1

    w, x = {"up": weights(8)["up"]}, torch.randn(11, 8)
    assert_equal(fn(hp.distribute(w, line(), P("x")), x), fn(w, x), **CLOSE)


def test_a_write_to_the_offsets_is_seen_in_inference_mode():
    def fn(x, w):
        ends = torch.tensor([2, 3, 4, 8], dtype=torch.int32)
        hidden, ends[0], ends[1], ends[2] = F.grouped_mm(x, w, offs=ends).tanh(), 6, 6, 7
        return F.grouped_mm(hidden, w, offs=ends)

    x, w = torch.randn(8, 4), torch.randn(4, 4, 4)
    with torch.inference_mode():
        assert_equal(fn(x, hp.distribute(w, line(), P("x"))), fn(x, w), **CLOSE)


def test_beside_fsdp_and_tensor_parallelism():
    mesh, fn = hp.Mesh((2, 2, 2), ("dp", "ep", "tp")), lambda w, x: layer(HIDDEN["swiglu"], w, x)
    experts = lambda name: P("ep", "tp", "dp") if name == "down" else P("ep", "dp", "tp")
    assert len({traffic_over("ep", fn, width, mesh, experts, P(("dp", "ep"))) for width in (16, 64)}) == 1


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a.exp() * b.exp(),
        lambda a, b: a.flip(0).cos() * a.cos(),
        lambda a, b: a[1:].cos() * a[:-1].cos(),
        lambda a, b: a.mT.cos() * a.cos(),
        lambda a, b: torch.cat([a, a]).cos(),
        lambda a, b: torch.cat([a, b], 1).cos(),
        lambda a, b: a.view(-1).cos(),
        lambda a, b: a.mul_(2).add_(1).cos(),
        lambda a, b: (a[:, :1] > 0) * a.cos()[:, None],
    ],
)
def test_rows_that_are_routed_differently_are_summed_first(combine):
    def fn(x, w):
        first, second = (torch.tensor(ends, dtype=torch.int32) for ends in ([1, 1, 6, 8], [3, 5, 6, 8]))
        return combine(F.grouped_mm(x, w, offs=first), F.grouped_mm(x, w, offs=second))

    x, w = torch.randn(8, 4), torch.randn(4, 4, 8)
    assert_equal(fn(*hp.distribute((x, w), line(), P("x"))), fn(x, w), **CLOSE)


def test_offsets_that_are_written_to_are_another_route():
    def fn(x, w, ends):
        h = F.grouped_mm(x, w, offs=ends).cos()
        ends[:2] += 1
        return F.grouped_mm(h, w, offs=ends)

    x, w, ends = torch.randn(8, 4), torch.randn(4, 4, 4), torch.tensor([1, 2, 6, 8], dtype=torch.int32)
    for place in (torch.clone, lambda ends: hp.distribute(ends, line(), P())):
        assert_equal(fn(*hp.distribute((x, w), line(), P("x")), place(ends)), fn(x, w, ends.clone()), **CLOSE)
