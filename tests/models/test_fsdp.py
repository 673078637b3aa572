"""A module's weights are gathered, and their gradients reduced, about a layer at a time, with jit and without."""

import collections
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hp
from hp import P
from tests.helpers import assert_equal, kinds

LAYERS, WIDTH = 6, 12


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(width) / 10)
        self.up, self.down = nn.Linear(width, 2 * width + 2), nn.Linear(2 * width + 2, width)

    def forward(self, x):
        return x + self.down(self.up(x * (1 + self.scale)).tanh())


class Model(nn.Module):
    def __init__(self, layers=LAYERS, width=WIDTH, recomputes=False):
        super().__init__()
        self.embed, self.recomputes = nn.Embedding(21, width), recomputes
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 21, bias=False)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(self.norm(x)).float().square().mean()


TENSOR = {r"up\.": P("y"), r"down\.weight": P(None, "y")}
PLANS = {  # each with the batch's spec
    "fsdp": lambda model: (hp.fsdp(model, ("x", "y")), P(("x", "y"))),
    "hsdp": lambda model: (hp.fsdp(model, "y"), P(("x", "y"))),
    "fsdp and tensor": lambda model: (hp.fsdp(model, "x", TENSOR), P("x")),
}
WAYS = {
    "eager": lambda model: lambda ids: model(ids).backward(),
    "jit": lambda model: (lambda jitted: lambda ids: jitted(ids).backward())(hp.jit(model)),
    "step": lambda model: hp.jit(lambda ids: model(ids).backward()),
}


def twins(plan="fsdp", backend="auto", precision=None, **options):
    mesh, plain, ids = hp.Mesh((2, 2), ("x", "y"), backend=backend), Model(**options), torch.randint(21, (6, 3))
    specs, rows = PLANS[plan](plain)
    return (
        hp.distribute_module(copy.deepcopy(plain), mesh, specs, **precision or {}),
        hp.distribute(ids, mesh, rows),
        plain,
        ids,
    )


def grads(model):
    return [p.grad for p in model.parameters()]


def logged(run, *args):
    with hp.record() as log:
        run(*args)
    return log


def nbytes(log, kind):
    return sum(c.nbytes for c in log.collectives if c.kind == kind)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("plan", PLANS)
def test_a_layer_takes_three_collectives(backend, plan, way):
    model, batch, plain, ids = twins(plan)
    run = WAYS[way](model)
    for _ in range(2):  # the second adds to the gradients of the first
        log = logged(run, batch)
        plain(ids).backward()
        assert_equal(grads(model), grads(plain))
        assert len([c for c in log.collectives if plan != "fsdp and tensor" or "x" in c.axes]) <= 3 * LAYERS + 10
    assert all(hp.layout_of(p.grad) is hp.layout_of(p) for p in model.parameters())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("habit", ["autocast", "checkpoints", "mixed precision"])
def test_usual_habits_take_no_more(way, habit):
    precision = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32} if habit == "mixed precision" else None
    model, batch, plain, ids = twins("hsdp", precision=precision, recomputes=habit == "checkpoints")
    run = WAYS[way](model)
    with torch.autocast("cpu", enabled=habit == "autocast"):
        log = [logged(run, batch) for _ in range(2)][-1]
    (2 * plain(ids)).backward()
    assert_equal(grads(model), grads(plain), **{} if habit == "checkpoints" else {"rtol": 0.1, "atol": 0.01})
    assert len(log.collectives) <= 3 * LAYERS + 10 + (2 * LAYERS if habit == "autocast" else 0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("plan", PLANS)
def test_explain_has_the_collectives_of_a_run(plan, way):
    model, batch, _, _ = twins(plan, layers=3)
    run = WAYS[way](model)
    listed = lambda log: collections.Counter((c.kind, c.axes, c.nbytes) for c in log.collectives)
    for _ in range(2):
        model.zero_grad()
        assert listed(hp.explain(run, batch)) == listed(logged(run, batch))


@pytest.mark.parametrize("way", WAYS)
def test_only_a_few_layers_are_whole_at_once(way):
    def beyond_the_shards(layers):
        mesh = hp.Mesh((64,), ("dp",), backend="abstract")
        with torch.device("meta"):
            model = Model(layers, 512)
        hp.distribute_module(model, mesh, hp.fsdp(model, "dp"))
        peak = hp.explain(WAYS[way](model), hp.Layout(mesh, (64, 1), P("dp"), torch.long)).peak_bytes
        layer = sum(p.numel() * 4 for p in model.blocks[0].parameters())
        return (peak - 2 * layers * layer / 64) / layer

    assert 2 < beyond_the_shards(12) < 7


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("plan", ["fsdp", "hsdp"])
def test_under_no_sync_gradients_are_reduced_once(plan, way):
    model, batch, plain, ids = twins(plan)
    run = WAYS[way](model)
    once = logged(run, batch)
    model.zero_grad()
    with hp.record() as log:
        with hp.no_sync():
            run(batch), run(batch)
        run(batch)
    (3 * plain(ids)).backward()
    assert_equal(grads(model), grads(plain))
    assert nbytes(log, "reduce_scatter") == nbytes(once, "reduce_scatter")
    assert kinds(log).count("reduce_scatter") <= LAYERS + 2


def test_two_calls_and_a_tie_keep_the_packing(backend):
    plain = Model()
    plain.head.weight = plain.embed.weight
    mesh, ids = hp.Mesh((4,), ("x",)), torch.randint(21, (6, 3))
    model, batch = (
        hp.distribute_module(copy.deepcopy(plain), mesh, hp.fsdp(plain, "x")),
        hp.distribute(ids, mesh, P("x")),
    )
    with hp.record() as log:
        got = torch.autograd.grad(model(batch) * model(20 - batch), list(model.parameters()))
    assert_equal(got, torch.autograd.grad(plain(ids) * plain(20 - ids), list(plain.parameters())))
    assert len(log.collectives) <= 2 * (3 * LAYERS + 10)


def test_a_hook_may_read_a_gradient_and_step_at_once(backend):
    def step(p):
        p.data.sub_(p.grad / p.grad.norm())
        p.grad = None

    model, batch, plain, ids = twins("hsdp", layers=3)
    for module, x in ((model, batch), (plain, ids)):
        module.blocks[0].up.bias.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        for p in module.blocks[1].parameters():
            p.register_post_accumulate_grad_hook(step)
        module(x).backward()
    assert_equal((model.state_dict(), grads(model)), (plain.state_dict(), grads(plain)))


def test_a_weight_that_is_written_after_its_gather_is_gathered_again():
    model, batch, plain, ids = twins()
    for module in (model, plain):
        module.blocks[1].up.register_forward_hook(
            lambda *_, m=module: m.blocks[1].down.weight.data.mul_(2).new_empty(0).sum().item() or None
        )
        module.blocks[1].up.register_forward_hook(
            lambda *_, m=module: setattr(m.blocks[2].scale, "data", m.blocks[2].scale.data + 1)
        )
    with torch.no_grad():
        assert_equal(model(batch), plain(ids))


def test_from_the_second_step_nothing_is_gathered_in_vain():
    model, batch, _, _ = twins()
    model.blocks[2].forward = lambda x: x * model.blocks[2].scale
    model.blocks.insert(0, model.blocks.pop(4))
    run = WAYS["eager"](model)
    steady = [logged(run, batch) for _ in range(2)][-1]
    assert nbytes(steady, "all_gather") <= nbytes(logged(WAYS["step"](model), batch), "all_gather")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_step_after_an_error_is_right(backend, where, error):
    def fail(*_):
        raise error

    model, batch, plain, ids = twins()
    block = model.blocks[2]
    with block.register_forward_hook(fail) if where == "forward" else block.scale.register_hook(fail):
        with pytest.raises(error):
            model(batch).backward()
    for module, x in ((model, batch), (plain, ids)):
        module.zero_grad()
        module.blocks[3].scale.data.add_(1)
        module(x).backward()
    assert_equal(grads(model), grads(plain))


def test_a_copy_is_packed_too_and_a_model_is_freed_at_once():
    model, batch, _, _ = twins()
    run = lambda module: kinds(logged(WAYS["eager"](module), batch))
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert run(copies[0]) == run(copies[1]) == run(model)
    shard = weakref.ref(hp.local_shards(model.blocks[0].up.weight)[0].untyped_storage())
    gc.disable()
    try:
        del model
        assert shard() is None
    finally:
        gc.enable()


def test_a_function_of_tensors_is_packed_by_its_repeats():
    mesh = hp.Mesh((4,), ("x",))
    layers = [[torch.randn(shape).double() for shape in ((8,), (8, 16), (16, 8))] for _ in range(8)]

    def loss(layers, x):
        for scale, up, down in layers:
            x = ((x * scale) @ up).tanh() @ down
        return x.sum()

    step, x = hp.jit(hp.shard(mesh, P("x"), P("x"))(torch.func.grad(loss))), torch.randn(4, 8).double()
    with hp.record() as log:
        got = step(layers, x)
    assert_equal(got, torch.func.grad(loss)(layers, x))
    assert len(log.collectives) <= 3 * 8 + 2
