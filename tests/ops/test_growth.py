"""Memory stays in proportion to the shard, and a simulation's work to the number of ranks."""

import itertools
import sys

import pytest
import torch
import torch.nn.functional as F

import hp
from hp import P
from hp.ops.rules.helpers import slabs
from hp.testing import assert_matches
from tests.helpers import assert_equal, put

HP = hp.__path__[0]


def with_gradient(fn):
    def both(x):
        y = fn(x := x.detach().requires_grad_())
        return y.detach(), torch.autograd.grad(y, x, x.detach() if y.ndim else None)

    return both


def cross_entropy(x):
    return F.cross_entropy(x, torch.arange(len(x)))


def layer_norm(x):
    return F.layer_norm(x, x.shape[1:], x[0], x[1])


def batch_norm(x):
    return F.batch_norm(x[None], None, None, x[:, 0], x[:, 1], training=True)[0]


# Each function of a matrix, and how many tensors of the matrix's size it has to make.
ACROSS = {
    "argmax": (lambda x: (x.argmax(), x.argmax(1), x.t().argmin(0), x.max(1), x.min(1, True)), 0),
    "topk": (lambda x: (x.topk(2), x.topk(1, largest=False)), 0),
    "median": (lambda x: (x.median(), x.nanmedian()), 0),
    "var": (lambda x: (x.var(1), x.std(), torch.var_mean(x, 1, keepdim=True)), 0),
    "norm": (lambda x: [x.norm(p, dim) for p in (0, 1, 2, 3, -1, torch.inf, -torch.inf) for dim in (1, None)], 0),
    "logsumexp": (lambda x: x.logsumexp(1), 0),
    "cumsum": (lambda x: x.cumsum(1), 1),
    "cumprod": (lambda x: x.cumprod(1), 1),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), 1),
    "softmax": (with_gradient(lambda x: x.softmax(1)), 2),
    "log_softmax": (with_gradient(lambda x: x.t().log_softmax(0).t()), 2),
    "cross entropy": (with_gradient(cross_entropy), 3),
    "layer norm": (layer_norm, 1),
    "layer norm's gradient": (with_gradient(lambda x: F.layer_norm(x, x.shape[1:])), 2),
    "group norm": (with_gradient(lambda x: F.group_norm(x[None], 2).view(x.shape)), 2),
    "batch norm": (with_gradient(lambda x: F.batch_norm(x[None], None, None, training=True).view(x.shape)), 2),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ACROSS)
def test_work_across_a_split_dim_needs_little_besides_its_results(name, dtype):
    fn, made = ACROSS[name]
    x = hp.Layout(hp.Mesh((64,), ("x",), backend="abstract"), (64, 1 << 24), P(None, "x"), dtype)
    assert hp.explain(fn, x).peak_bytes <= (1 + made + 1.1) * x.shard_bytes


@pytest.fixture
def tiny_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(slabs, "MOST_SLABS", 3)


@pytest.mark.parametrize("shape", [(2, 30), (8, 12)])
@pytest.mark.parametrize("name", ACROSS)
def test_slabs_give_the_answer_of_the_whole(name, shape, tiny_slabs):
    assert_matches(ACROSS[name][0], torch.randn(shape, dtype=torch.float64), examples=10, grad=False, fallback=False)


@pytest.mark.parametrize("fn", [layer_norm, batch_norm, lambda x: F.group_norm(x[None], 2, x[:, 0], x[:, 1])])
def test_slabs_give_the_gradients_of_parameters(fn, tiny_slabs):
    assert_matches(fn, torch.randn(4, 12, dtype=torch.float64), examples=10, fallback=False)


@pytest.mark.parametrize("name", ACROSS)
def test_jit_replays_slabs(name, tiny_slabs):
    fn = ACROSS[name][0]
    jitted = hp.jit(fn)
    for x in torch.randn(3, 2, 30, dtype=torch.float64):
        assert_equal(jitted(put(x, None, "x")), fn(x))


@pytest.mark.parametrize("entry", ["x", hp.Interleaved("x", 3), hp.Ragged("x", (0, 100, 1, 139))])
def test_slabs_keep_the_first_of_equals(entry, tiny_slabs):
    x = torch.randint(4, (3, 240)).float()
    x[1, [150, 30, 200]] = torch.nan
    split = put(x, None, entry)
    for fn in (ACROSS["argmax"][0], ACROSS["median"][0], lambda x: x[0].long().bincount(x[2])):
        assert_equal(fn(split), fn(x))
    assert_equal(tuple(split.topk(5)), tuple(t[:, :5] for t in x.sort(descending=True, stable=True)))


def test_a_norm_keeps_channels_last(tiny_slabs):
    x = torch.randn(8, 3, 4, 5).to(memory_format=torch.channels_last)
    fn = lambda x: F.batch_norm(x, None, None, torch.arange(3.0), training=True)
    got = fn(put(x, "x"))
    assert_equal(got, fn(x))
    assert got.stride() == x.stride()


def test_counting_bytes_needs_no_wide_copy_of_them():
    x = put(torch.ones(1 << 24, dtype=torch.uint8), "x", mesh=hp.Mesh((1,), ("x",)))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        counts = x.bincount()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    assert counts.tolist() == [0, len(x)] and max(itertools.accumulate(e.nbytes() for e in events)) <= len(x)


def ring(x):
    mesh = hp.layout_of(x).mesh
    shift = lambda x: hp.ppermute(x, "x", [(i, (i + 1) % mesh.size) for i in range(mesh.size)])
    return hp.shard_map(mesh, P("x"), P("x"))(shift)(x)


NEIGHBOURLY = {
    "roll": lambda x: x.roll(1, 0),
    "flip": lambda x: x.flip(0),
    "pad": lambda x: F.pad(x.t()[None], (1, 1), mode="circular"),
    "cat": lambda x: torch.cat([x, x[:5]]),
    "slices": lambda x: x[2:] - x[:-2],
    "convolution": lambda x: F.conv1d(x.t()[None], torch.ones(1, 4, 3), padding=1),
    "interleave": lambda x: hp.reshard(x, P(hp.Interleaved("x", 2))),
    "reduce_scatter": lambda x: hp.reshard(hp.reshard(x, P(partial=("x",))), P("x")),
    "ppermute": ring,
}


def calls_made(fn, ranks):
    x, calls = put(torch.ones(8 * ranks, 4), "x", mesh=hp.Mesh((ranks,), ("x",))), itertools.count()
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code.co_filename.startswith(HP) and next(calls))
    try:
        fn(x)
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("name", NEIGHBOURLY)
def test_four_times_the_ranks_take_about_four_times_the_work(name):
    fn = NEIGHBOURLY[name]
    assert 0 < calls_made(fn, 4 * 37) < 4.5 * calls_made(fn, 37)
