"""Simulated ranks on one device, against plain torch on that device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp
from hp import P
from tests.gpu import llama
from tests.gpu.device import DEVICE
from tests.gpu.oracle import STAGES, assert_close, assert_matches, randn, simulated

GRID, ROWS = P("x", "y"), P(("x", "y"))
# A function, and the shape and spec of each input. Sizes don't divide, and some shards are empty.
OPS = {
    "linear": (F.linear, ((5, 7), GRID), ((3, 7), P(None, "y")), ((3,), P())),
    "bmm": (torch.bmm, ((3, 4, 5), ROWS), ((3, 5, 2), P(None, "y"))),
    "softmax": (lambda x: x.log_softmax(1) + x.softmax(0), ((5, 7), GRID)),
    "layer_norm": (lambda x, w: F.layer_norm(x, (7,), w), ((3, 7), ROWS), ((7,), P())),
    "rms_norm": (lambda x, w: F.rms_norm(x, (7,), w), ((5, 7), GRID), ((7,), P("y"))),
    "group_norm": (lambda x: F.group_norm(x, 2), ((3, 4, 5), ROWS)),
    "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, w, True), ((5, 3, 4, 4), GRID), ((3,), P())),
    "convolution": (lambda x, w: F.max_pool2d(F.conv2d(x, w), 2), ((3, 3, 6, 6), P("x")), ((5, 3, 3, 3), P("y"))),
    "embedding": (lambda w, x: F.embedding(x.argmax(1), w) * x[:, :1], ((7, 4), P("y")), ((5, 7), P("x"))),
    "cross_entropy": (lambda x: F.cross_entropy(x, x.argmin(1)), ((5, 7), GRID)),
    "sort": (lambda x: (x.sort(0)[0], x.topk(2, 1)[0], x.cumsum(0)), ((5, 7), GRID)),
    "statistics": (lambda x: (x.var(), x.amax(0), x.norm(dim=1)), ((5, 7), GRID)),
    "moves": (lambda x: torch.cat([x.roll(2, 0), x.flip(1)]).reshape(7, 10)[1:], ((5, 7), GRID)),
    "host scalars": (lambda x: torch.where(x > 0, x * torch.tensor(2.0), torch.tensor(-1.0)), ((5, 7), GRID)),
    "host indices": (lambda x: x[torch.tensor([4, 0, 1])] + x[[1, 2, 2]], ((5, 7), GRID)),
    "to the host": (lambda x: x.cpu().sum(0).to(DEVICE), ((5, 7), GRID)),
}


@pytest.mark.parametrize("stage", ["eager", "jit"])
@pytest.mark.parametrize("name", OPS)
def test_an_op(name, stage):
    fn, *inputs = OPS[name]
    tensors = [randn(*shape, dtype=torch.float64, requires_grad=True) for shape, _ in inputs]
    assert_matches(fn, tensors, simulated(2, 2), [spec for _, spec in inputs], stage, 1e-8)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.parametrize("stage", ["eager", "jit"])
def test_llama_trains(stage, dtype):
    llama.assert_trains(simulated(2, 2), stage, dtype=dtype)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}], ids=str)
def test_adamw_with_a_gradient_scaler(options):
    def train(model, place):
        optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.01, **options), torch.amp.GradScaler(DEVICE)
        for step, x in enumerate(data):
            optimizer.zero_grad()
            scaler.scale(model(place(x)).square().mean() * (torch.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), torch.tensor(scaler.get_scale())

    mesh, plain, data = simulated(3), nn.Linear(7, 5).to(DEVICE), randn(3, 8, 7)
    model = hp.distribute_module(copy.deepcopy(plain), mesh, hp.fsdp(plain, "x"))
    assert_close(train(model, lambda x: hp.distribute(x, mesh, P("x"))), train(plain, lambda x: x))


@pytest.mark.parametrize("stage", ["eager", "jit"])
def test_dropout_draws_what_plain_torch_draws(stage):
    fn = lambda x: (F.dropout(x, 0.3), torch.randn_like(x), torch.rand(3, device=DEVICE))
    assert_matches(fn, [randn(37, 50, requires_grad=True)], simulated(2, 2), [GRID], stage)


@pytest.mark.parametrize("stage", ["eager", "jit"])
def test_sharded_dropout_draws_the_same_on_any_mesh(stage):
    def masks(spec, *shape):
        x = hp.distribute(torch.ones(64, 50, device=DEVICE), simulated(*shape, rng="sharded"), spec)
        drop = STAGES[stage](lambda x: F.dropout(x, 0.25))
        torch.manual_seed(2)
        return hp.gather(torch.stack([drop(x) for _ in range(3)]))

    got = masks(GRID, 2, 2)
    assert torch.equal(got, masks(P(None, "x"), 3)) and not torch.equal(got[1], got[2])
    assert abs((got == 0).float().mean().item() - 0.25) < 0.03


def test_a_checkpoint_loads_on_another_mesh_and_on_the_host(tmp_path):
    def stepped(mesh):
        model = llama.shard(llama.Llama().to(DEVICE), mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        model(hp.distribute(llama.batches(1)[0], mesh, P("x"))).backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    contents = lambda run: hp.gather([run["model"].state_dict(), run["optimizer"].state_dict()["state"]])
    first, second, on_host = stepped(simulated(2, 2)), stepped(simulated(3)), llama.Llama()
    hp.save(first, tmp_path / "run")
    hp.load(tmp_path / "run", second)
    hp.load(tmp_path / "run", {"model": on_host})
    torch.testing.assert_close(contents(second), contents(first), rtol=0, atol=0)
    torch.testing.assert_close(on_host.to(DEVICE).state_dict(), contents(first)[0], rtol=0, atol=0)


@pytest.mark.parametrize("on_meta", [False, True])
def test_explain_names_the_collectives_of_a_training_step(on_meta):
    def stepper(mesh, device):
        with torch.device(device):
            model = llama.shard(llama.Llama(), mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        return lambda ids: (model(ids).backward(), optimizer.step())

    mesh = simulated(2, 2)
    ids, step = hp.distribute(llama.batches(1)[0], mesh, P("x")), stepper(mesh, DEVICE)
    report = hp.explain(stepper(mesh, "meta" if on_meta else DEVICE), ids)
    with hp.record() as log:
        step(ids)
    facts = lambda found: [(c.kind, c.axes, c.nbytes, c.where) for c in found.collectives]
    assert facts(report) == facts(log) and not report.fallbacks
    assert all("test_simulated.py" in c.where or "llama.py" in c.where for c in log.collectives)


def test_a_second_backward_sends_in_an_order_that_unrelated_ops_do_not_change():
    """Autograd orders its nodes by a count that each thread keeps, and a GPU's backward has a thread of its own."""
    mesh = simulated(2, 2)
    put = lambda spec, *shape: hp.distribute(randn(*shape), mesh, spec).requires_grad_()
    x, layers = put(P("x"), 4, 6, 8), [(put(P("y", "x"), 16, 8), put(P("x", "y"), 8, 16)) for _ in range(3)]

    def sent(unrelated_ops):
        for _ in range(unrelated_ops):
            torch.ones(1, requires_grad=True) * 2
        h = x
        with hp.record() as log:
            for up, down in layers:
                h = h + F.linear(F.gelu(F.linear(F.layer_norm(h, (8,)), up)), down)
            (slope,) = torch.autograd.grad(h.square().mean(), x, create_graph=True)
            torch.autograd.grad(slope.square().mean(), [weight for layer in layers for weight in layer])
        return [(c.kind, c.axes, c.nbytes, c.op) for c in log.collectives]

    first, *others = map(sent, (0, 1, 7, 1000))
    assert first and all(other == first for other in others)


def test_a_pipeline():
    llama.assert_pipelines(hp.Mesh((2, 2), ("x", "y"), device=DEVICE), "zero_bubble")
