"""A pipeline beside the rest of a training loop."""

import copy

import pytest
import torch
from torch import nn

import hp
from hp import P, ShardingError
from tests.helpers import assert_equal
from tests.pipeline.staged import (
    Tied,
    assert_as_the_loop,
    assert_same_state,
    four,
    plain_loop,
    rows,
    squares,
    stack,
    staged,
    with_batch_norm,
    with_fsdp,
)
from tests.runtime.test_failures import error_of_rank_0

OPTIMIZERS = {
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01),
    "foreach": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, foreach=True),
    "fused": lambda weights: torch.optim.Adam(weights, 0.01, fused=True),
    "adafactor": lambda weights: torch.optim.Adafactor(weights),
}


def stepping(model, run, kind="adamw"):
    optimizer = OPTIMIZERS[kind](model.parameters())

    def step(micros):
        optimizer.zero_grad()
        losses, norm = run(micros), nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return losses.sum(), norm

    return step, optimizer


@pytest.mark.parametrize("kind, jit", [("adamw", True), *((kind, False) for kind in OPTIMIZERS)])
def test_optimizers_clipping_and_a_jitted_step(backend, kind, jit):
    model, place = with_fsdp(plain := Tied().double())
    step, optimizer = stepping(model, hp.pipeline(lambda x: squares(model, x)), kind)
    step = hp.jit(step) if jit else step
    plain_step, _ = stepping(plain, lambda micros: plain_loop(plain, squares, micros), kind)
    for _ in range(3):
        with hp.record() as log:
            got = step(place(micros := rows()))
        assert_equal(got, plain_step(micros))
    assert_same_state(model, plain)
    assert sum(c.kind == "all_gather" and c.nbytes > 100 for c in log.collectives) < 2 * len(micros)
    for weight, state in optimizer.state.items():
        assert all(hp.layout_of(x).spec.on == hp.layout_of(weight).spec.on for x in state.values() if x.ndim)


def test_a_compiled_step():
    model = staged(plain := stack(2).double(), hp.Mesh((2,), ("pp",)))
    step = hp.jit(stepping(model, hp.pipeline(lambda x: squares(model, x)))[0], compile=True)
    plain_step, _ = stepping(plain, lambda micros: plain_loop(plain, squares, micros))
    for _ in range(2):
        assert_equal(step(micros := rows([4, 4, 4])), plain_step(micros))
    assert_same_state(model, plain)


@pytest.mark.parametrize("format", [None, "safetensors"])
def test_a_checkpoint_loads_onto_other_stages_or_none(backend, format, tmp_path):
    model, place = with_fsdp(plain := Tied().double())
    step, optimizer = stepping(model, hp.pipeline(lambda x: squares(model, x)))
    step(place(rows()))
    state = lambda model, optimizer: model if format else {"model": model, "optimizer": optimizer}
    hp.save(state(model, optimizer), tmp_path / "run", **{"format": format} if format else {})
    for other in (staged(plain, four()), copy.deepcopy(plain)):
        hp.load(tmp_path / "run", state(other, theirs := OPTIMIZERS["adamw"](other.parameters())))
        assert_equal(other.state_dict(), hp.gather(model.state_dict()))
        assert format or not assert_equal(theirs.state_dict()["state"], hp.gather(optimizer.state_dict()["state"]))


def test_mixed_precision(backend):
    plain, mesh, micros = stack(), hp.Mesh((2, 2), ("pp", "dp")), [x.bfloat16() for x in rows()]
    model, narrow = copy.deepcopy(plain), copy.deepcopy(plain).bfloat16()
    plan = hp.stages(model, mesh, "pp", hp.fsdp(model, "dp"))
    hp.distribute_module(model, mesh, plan, param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    losses = hp.pipeline(lambda x: squares(model, x))(hp.distribute(micros, mesh, P("dp")))
    assert_equal(losses, plain_loop(narrow, squares, micros), rtol=2e-2, atol=0)
    assert_equal([x.grad for x in model.parameters()], [x.grad.float() for x in narrow.parameters()], rtol=0, atol=0.1)


def test_forward_only(backend):
    model, place = with_fsdp(plain := stack().double())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            micros = rows([3] * 3)
            assert_equal(hp.pipeline(model)(place(micros)), torch.stack(list(map(plain, micros))))
    assert all(x.grad is None for x in model.parameters())


def test_no_sync_puts_the_reduction_off(backend):
    model, place = with_fsdp(plain := Tied().double())
    run, micros = hp.pipeline(lambda x: squares(model, x)), rows()
    with hp.no_sync():
        run(place(micros[:2]))
    run(place(micros[2:])), plain_loop(plain, squares, micros)
    assert_same_state(model, plain)


def test_without_stages_it_is_the_loop_with_one_reduction(backend):
    model, mesh = copy.deepcopy(plain := stack(2).double()), hp.Mesh((4,), ("dp",))
    hp.distribute_module(model, mesh, {})
    assert_as_the_loop(model, plain, rows(), place=lambda x: hp.distribute(x, mesh, P("dp")))
    assert_as_the_loop(copy.deepcopy(plain).requires_grad_(), plain.zero_grad() or plain, rows())
    run, sizes = hp.pipeline(lambda x: squares(model, x)), []
    for count in (1, 5):
        with hp.record() as log:
            run(hp.distribute(rows([4] * count), mesh, P("dp")))
        sizes.append(sum(c.nbytes for c in log.collectives if c.nbytes > 64))
    assert sizes[0] == sizes[1] > 0


def dropping():
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Dropout()) for _ in range(4))).double()


def test_draws_are_the_loops_on_a_mesh_with_sharded_draws(backend):
    mesh = hp.Mesh((2, 2), ("pp", "dp"), rng="sharded")
    model = staged(looped := dropping(), mesh, per_rank=2)
    hp.distribute_module(looped, mesh, {})
    micros, loss = hp.distribute(rows(), mesh, P("dp")), lambda model, x: squares(model, x + torch.rand(6))
    torch.manual_seed(1)
    got = hp.pipeline(lambda x: loss(model, x))(micros), torch.rand(2), [x.grad for x in model.parameters()]
    torch.manual_seed(1)
    want = plain_loop(looped, loss, micros), torch.rand(2), [x.grad for x in looped.parameters()]
    assert_equal(got, hp.gather(want))


def test_bad_input_is_refused_on_every_rank_before_any_gradient_changes(backend):
    model, micros = staged(dropping().eval(), four()), rows([2, 2, 1])
    for fn, message in [
        (model, "must be 0-d"),
        (lambda x: model(x).sum(1).squeeze() if len(x) == 2 else model(x).sum(), "must be 0-d"),
        (lambda x: {"loss": model(x).sum()}, "returned a dict"),
        (lambda x: model.train()(x).sum(), 'rng="sharded"'),
    ]:
        with pytest.raises(ShardingError, match=message):
            hp.pipeline(fn)(micros[::-1])
    with pytest.raises(ShardingError, match="'zigzag' is not a schedule"):
        hp.pipeline(model, schedule="zigzag")
    with pytest.raises(ShardingError, match="a list of microbatches"):
        hp.pipeline(model)({"x": micros[0]})
    assert all(x.grad is None for x in model.parameters())


def test_what_cannot_overlap_runs_as_the_loop_and_says_so(backend):
    model, seen = staged(plain := stack().double(), four()), []

    def loss(model, x):
        seen.append((out := squares(model, x)).item())
        return out

    with pytest.warns(UserWarning, match="hp.pipeline runs .* as a plain loop, since .*test_training.py"):
        assert_as_the_loop(model, plain, rows([2, 2]), loss)
    assert seen[:2] == pytest.approx(seen[2:4]) and len(seen) == 8


def test_a_buffer_that_one_kind_of_microbatch_writes_is_read_in_order_by_another():
    def loss(model, x):
        return squares(model, x) if len(x) == 4 else (model[3][0](x) * model[0][1].running_mean).sum()

    model = staged(plain := with_batch_norm().double(), four())
    with pytest.warns(UserWarning, match="plain loop.*writes to a tensor from outside"):
        assert_as_the_loop(model, plain, rows([4, 3, 4, 3]), loss)
    assert_as_the_loop(model, plain, rows([4, 5, 4, 5]))


def test_odd_microbatches_and_losses(backend):
    model, data = staged(plain := stack(8).double(), four()), rows()
    assert_as_the_loop(model, plain, rows([2, 0, 2]), lambda model, x: model(x).sum())
    assert_as_the_loop(model, plain, [0, 1], lambda model, k: squares(model, data[k]))
    assert_as_the_loop(
        model, plain, data, lambda model, x: squares(model, x) + sum(w.norm() for w in model.parameters())
    )


def test_gradients_of_another_dtype():
    model, micros = staged(plain := stack().bfloat16(), four()), [x.bfloat16() for x in rows()]
    for weight in (*model.parameters(), *plain.parameters()):
        weight.grad_dtype = torch.float32
    for _ in range(2):
        hp.pipeline(lambda x: squares(model, x))(micros), plain_loop(plain, squares, micros)
    assert_equal([x.grad for x in model.parameters()], [x.grad for x in plain.parameters()], rtol=0.02, atol=0.05)


def test_a_lazy_conjugate_crosses_stages(backend):
    plain = nn.Sequential(*(nn.Linear(6, 6, dtype=torch.cdouble) for _ in range(4)))
    loss = lambda model, x: model[2:](model[:2](x.cdouble()).conj()).abs().mean()
    assert_as_the_loop(model := staged(plain, four()), plain, micros := rows(), loss)
    loss(model, micros[0]).backward(), loss(plain, micros[0]).backward()
    assert_same_state(model, plain)


def test_plain_labels_that_only_the_last_stage_reads_are_compared_alike_on_all(gloo):
    model, x, y = staged(plain := stack().double(), four()), rows()[0], torch.arange(4)
    loss = lambda model, x, y: nn.functional.cross_entropy(model(x), y)
    hp.jit(lambda x, y: loss(model, x, y).backward())(x, y), hp.jit(loss)(model, x, y).backward()
    (2 * loss(plain, x, y)).backward()
    assert_same_state(model, plain)


def test_changes_between_steps_are_seen():
    model, scale = staged(plain := stack().double(), four()), [1.0]
    loss = lambda model, x: squares(model, x) * scale[0]
    run = hp.pipeline(lambda x: loss(model, x))
    for change in (
        lambda _: None,
        lambda _: scale.__setitem__(0, 3.0),
        lambda model: model[1].requires_grad_(False),
        lambda model: model[2].up.weight.register_hook(lambda grad: grad.clamp(0)),
    ):
        change(model), change(plain)
        assert_equal(run(micros := rows()), plain_loop(plain, loss, micros))
        assert_same_state(model, plain)


@pytest.mark.parametrize("fault", ["os._exit(0)", "time.sleep(600)", "labels[1][0] = 9"])
def test_a_stage_that_dies_stalls_or_raises_ends_the_job(tmp_path, fault):
    program = f"""
import os, time, torch, hp
torch.manual_seed(0)
hp.distribute(torch.ones(2), hp.Mesh((2,), ("x",)), hp.P("x"))
os.environ["HP_TIMEOUT"] = "4"
model, mesh = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), hp.Mesh((2,), ("pp",))
hp.distribute_module(model, mesh, hp.stages(model, mesh, "pp"))
run = hp.pipeline(lambda y: torch.nn.functional.cross_entropy(model(torch.ones(2, 4)), y))
run(labels := [hp.distribute(torch.tensor([0, 1]), mesh, hp.P()) for _ in range(3)])
if not mesh.is_main:
    {fault}
run(labels)
"""
    assert "ShardingError: rank 0 gave up on" in error_of_rank_0(tmp_path, program)
