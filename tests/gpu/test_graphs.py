"""`compile=True`, which replays CUDA graphs from a program's third call on."""

import functools

import pytest
import torch
import torch.nn.functional as F

import hp
from hp import P
from tests.gpu import llama
from tests.gpu.counting import assert_graphs, graph_calls
from tests.gpu.device import DEVICE
from tests.gpu.oracle import assert_close, randn, simulated

compiled = hp.jit(compile=True)
pytestmark = pytest.mark.filterwarnings("error:hp.jit")


def put(x, **options):
    return hp.distribute(x.detach().clone(), simulated(2, **options), P("x")).requires_grad_(x.requires_grad)


def test_training_captures_the_forward_and_the_backward():
    with graph_calls() as calls:
        llama.assert_trains(simulated(2 if DEVICE == "cuda" else 1, 2), "compiled", steps=14)
    assert calls["replay"] == (24 if DEVICE == "cuda" else 0) and calls["capture_begin"] <= 3


def test_results_outlive_later_replays_and_inputs_may_move():
    fn = lambda w, x: ((w * x).sum(0), w[:, 1:])
    staged, weights, data = compiled(fn), randn(2, 6, 5), randn(8, 6, 5)
    placed = list(map(put, weights))
    with graph_calls() as calls:
        got = [staged(placed[step == 5], put(x)) for step, x in enumerate(data)]
    assert_close(got, [fn(weights[int(step == 5)], x) for step, x in enumerate(data)])
    assert_close(placed, list(weights))
    assert_graphs(calls, 1, 6)


def test_writes_reach_whichever_tensor_was_passed():
    def run(fn, a, b):
        for first, second in [(a, b)] * 4 + [(b, a), (a, b), (b, a)]:
            fn(first, second)
        return a, b

    fn, a, b = lambda total, x: total.mul_(0.5).add_(x), randn(6), randn(6)
    with graph_calls() as calls:
        assert_close(run(compiled(fn), put(a), put(b)), run(fn, a, b))
    assert_graphs(calls, 1, 5)


def test_several_forwards_before_their_backwards():
    def grads(fn, w, data):
        steps = [torch.autograd.grad(fn(w, x), w) for x in data[:4]]
        return steps + [torch.autograd.grad(loss, w) for loss in [fn(w, x) for x in data[4:]]]

    fn, w, data = lambda w, x: (x @ w.T).tanh().square().sum(), randn(4, 5, requires_grad=True), randn(7, 6, 5)
    with graph_calls() as calls:
        assert_close(grads(compiled(fn), put(w), list(map(put, data))), grads(fn, w, data))
    assert_graphs(calls, 2, 10)


@pytest.mark.parametrize("rng", ["torch", "sharded"])
def test_a_graph_draws_anew_at_each_replay(rng):
    drop, x = compiled(lambda x: F.dropout(x, 0.5)), put(torch.ones(40, 50, device=DEVICE), rng=rng)
    with graph_calls() as calls:
        masks = torch.stack([hp.gather(drop(x)).flatten() for _ in range(6)])
    assert len(masks.unique(dim=0)) == 6 and abs(masks.mean().item() - 1) < 0.05
    assert_graphs(calls, 1, 4)


def test_a_sharded_draw_is_the_same_when_compiled():
    xs = [put(torch.ones(shape, device=DEVICE), rng="sharded") for shape in [(40, 50), (3,), (9, 1), (7, 5, 3)]]
    draw = lambda xs: [torch.rand_like(x) for x in xs]
    eager, staged = [(torch.manual_seed(3), hp.gather(fn(xs)))[1] for fn in (draw, compiled(draw))]
    assert all(map(torch.equal, eager, staged))


def test_a_host_scalar_is_read_at_each_replay():
    fn = lambda x, rate: x * (rate * 2) + torch.tensor(3.0)
    staged, x = compiled(fn), randn(6)
    with graph_calls() as calls:
        for rate in torch.arange(6.0):
            assert_close(staged(put(x), rate), fn(x, rate))
    assert_graphs(calls, 1, 4)


WAITING = {
    "linalg.inv": lambda x: torch.linalg.inv(x + 9 * torch.eye(4, device=DEVICE)),
    "a mask": lambda x: x * (ramp := torch.arange(4.0, device=DEVICE)).index_put_((ramp > 1,), ramp[:2] + 7),
    "the host": lambda x: x.cpu().cumsum(1).to(DEVICE),
}


@pytest.mark.parametrize("name", WAITING)
def test_a_program_that_waits_for_the_gpu_runs_without_a_graph(name):
    staged = compiled(WAITING[name])
    with graph_calls() as calls:
        for x in randn(4, 2, 4, 4):
            assert_close(staged(put(x)), WAITING[name](x))
    assert_graphs(calls, 0, 0)
    assert ("without a CUDA graph" in str(staged.program(put(x)))) == (DEVICE == "cuda")


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU's programs are captured")
def test_a_failed_capture_leaves_everything_usable(monkeypatch):
    monkeypatch.setattr("hp.graph.executors.cuda_graph._WAITING", ())
    staged, check = compiled(fn := WAITING["linalg.inv"]), functools.partial(torch.rand, 3, device=DEVICE)
    with pytest.warns(UserWarning, match="can't capture a CUDA graph"):
        for x in randn(5, 2, 4, 4):
            assert_close(staged(put(x)), fn(x))
    assert not torch.equal(check(), check())
    with graph_calls() as calls:
        staged = compiled(lambda x: x + 1)
        assert_close([staged(put(x)) for _ in range(4)], [x + 1] * 4)
    assert_graphs(calls, 1, 2)


def test_a_singular_matrix_is_still_refused():
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(torch.linalg.inv)(put(torch.zeros(2, 3, 3, device=DEVICE)))
