import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import hp
from hp import P, ShardingError
from hp.testing import assert_matches
from hp.transforms import jit
from tests.helpers import assert_equal, kinds, line, put, square, traffic
from tests.ops.test_core_rules import CASES

NEED_DATA = ("scalars", "out= resized")


def counted(fn):
    calls = []

    def run(*args, **kwargs):
        calls.append(1)
        return fn(*args, **kwargs)

    return hp.jit(run), calls


@pytest.mark.parametrize("name", [name for name in CASES if name not in NEED_DATA])
def test_a_replay_equals_plain_torch(name):
    fn, *shapes = CASES[name]
    staged = hp.jit(fn)
    choose = lambda *xs: staged(*xs) if isinstance(xs[0], hp.ShardedTensor) else fn(*xs)
    with warnings.catch_warnings(action="ignore"):  # it retraces for each layout
        for grad in (True, False):
            assert_matches(choose, *map(torch.randn, shapes), examples=5, grad=grad)


def test_it_traces_once_for_each_kind_of_call():
    fn, calls = counted(lambda x, n: x * n)
    x = put(torch.arange(8), "x")
    for args, total in [
        ((x, 2), 1),
        ((x + 1, 2), 1),
        ((x, 2.0), 2),
        ((x, True), 3),
        ((x, 1), 4),
        ((x.float(), 2), 5),
        ((hp.reshard(x, P()), 2), 6),
        ((x, 2), 6),
    ]:
        assert_equal(fn(*args), hp.gather(args[0]) * args[1])
        assert len(calls) == total


def test_grad_mode_autocast_and_training_flags_trace_again():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
    staged, plain = hp.jit(lambda x: model(x)), torch.randn(8, 4)

    def check():
        outs = [(torch.manual_seed(1), fn(x))[1] for fn, x in [(staged, put(plain, "x")), (model, plain)]]
        assert outs[0].requires_grad == outs[1].requires_grad
        assert_equal(*outs)

    check()
    model.eval()
    check()
    with torch.no_grad():
        check()
    with torch.autocast("cpu"):
        check()
    model[0].weight = torch.nn.Parameter(torch.eye(4))
    check()


def test_captured_tensors_and_numbers_are_read_anew(backend):
    w, scale, table = put(torch.ones(8), "x"), 1.0, {"b": torch.zeros(8)}
    fn, calls = counted(lambda x: x * w * scale + table["b"])
    x = put(torch.ones(8), "x")
    fn(x)
    w.data.mul_(2)
    table["b"] += 1
    assert fn(x).tolist() == [3.0] * 8 and len(calls) == 1
    w, scale, table["b"] = w + 1, 2.0, torch.zeros(8)
    assert fn(x).tolist() == [6.0] * 8


@pytest.mark.parametrize("compile", [False, True])
def test_a_jitted_module_trains_in_an_ordinary_loop(compile):
    def train(stage, place):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.SiLU(), torch.nn.Dropout(0.2)
        )
        forward, optimizer = stage(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            forward(place(torch.randn(7, 4))).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    assert_equal(train(hp.jit(compile=compile), lambda x: put(x, "x")), train(lambda m: m, lambda x: x))


def test_an_unused_output_gives_no_gradient():
    fn, calls = counted(lambda a, b: (a.sin().sum(), b.sqrt()))
    a, b = (put(torch.zeros(8, requires_grad=True), "x") for _ in range(2))
    fn(a, b)[0].backward()
    assert a.grad.tolist() == [1.0] * 8 and b.grad is None and len(calls) == 1


def test_a_custom_backward_and_a_hook_each_run_once():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -3 * grad)

    w = put(torch.ones(4, requires_grad=True), "x")
    w.register_hook(lambda grad: 2 * grad)
    hp.jit(lambda: Reverse.apply(w).sum())().backward()
    assert w.grad.tolist() == [-6.0] * 4


def test_a_write_after_the_forward_is_caught_as_in_torch():
    w = put(torch.ones(4, requires_grad=True), "x")
    out = hp.jit(lambda w: w.sin().sum())(w)
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()


@pytest.mark.parametrize("compile", [False, True])
def test_arguments_that_alias_each_other(compile):
    def fn(a, b):
        before = b * 1
        a.add_(1)
        return before + 10 * (b * 1)

    staged, plain, x = hp.jit(fn, compile=compile), torch.arange(8.0), put(torch.arange(8.0), "x")
    for other in (torch.clone, lambda t: t, lambda t: t.view(8)):
        assert_equal((staged(x, other(x)), x), (fn(plain, other(plain)), plain))


def test_results_never_alias_by_accident():
    x = put(torch.zeros(8), "x")
    a, b, c = hp.jit(lambda x: (x + 1, x + 1, x.clone()))(x)
    a.add_(1), c.add_(5)
    assert (b.tolist(), x.tolist()) == ([1.0] * 8, [0.0] * 8)


def test_seeding_and_checkpointing_inside_are_replayed():
    def fn(x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(3)
            fixed = torch.rand_like(x)
        return checkpoint(lambda y: F.dropout(y.sin(), 0.5) * fixed, x, use_reentrant=False).sum()

    def run(fn, x):
        torch.manual_seed(0)
        return [(loss := fn(x), *torch.autograd.grad(loss, x), torch.rand(1)) for _ in range(2)]

    plain = torch.randn(16, requires_grad=True)
    assert_equal(run(hp.jit(fn), put(plain, "x")), run(fn, plain))


@pytest.mark.parametrize(
    "fn, message",
    [
        (lambda x: x if x.sum() > 0 else -x, "torch.where"),
        (lambda x: x[x > 0], "fixed size"),
        (lambda x: hp.gather(x).nonzero(), "fixed size"),
        (lambda x: hp.gather(x).tolist(), "without data"),
        (lambda x: x.sum().backward(), "torch.func.grad"),
        (lambda x: torch.optim.SGD([x], 0.1).step(), "optimizer's step"),
    ],
)
def test_what_a_replay_cannot_do_is_refused_with_the_line(fn, message):
    with pytest.raises(ShardingError, match=rf"test_jit.py:\d+.*{message}"):
        hp.jit(fn)(put(torch.randn(8, requires_grad=True), "x"))


def test_storing_a_tensor_outside_is_refused_and_undone():
    history = []
    with pytest.raises(ShardingError, match="'history'"):
        hp.jit(lambda x: history.append(x + 1))(put(torch.ones(4), "x"))
    assert history == []


def test_retracing_warns_by_name_and_the_cache_is_bounded():
    fn, x = hp.jit(lambda x, rate: x * rate), put(torch.ones(4), "x")
    with pytest.warns(UserWarning, match="'rate'"):
        for step in range(jit.MOST_TRACES + 5):
            fn(x, step / 10)
    assert sum(map(len, fn._traces.values())) == jit.MOST_TRACES


@pytest.mark.parametrize("how", ["out_specs", "update", "backward"])
def test_twenty_gradients_travel_together(backend, how):
    weights, x = [torch.randn(4, 4) / 2 for _ in range(20)], torch.randn(3, 4)

    def loss(weights, x):
        for w in weights:
            x = (x @ w).tanh()
        return x.sum()

    def by_backward(fn, weights, x):
        weights = [w.clone().requires_grad_() for w in weights]
        return list(torch.autograd.grad(fn(weights, x), weights))

    update = lambda ws, x: [w - 0.1 * g for w, g in zip(ws, torch.func.grad(loss)(ws, x))]
    fn = {"out_specs": torch.func.grad(loss), "update": update, "backward": loss}[how]
    run = by_backward if how == "backward" else lambda fn, *args: fn(*args)
    got, log = traffic(run, hp.jit(hp.shard(line(), (P(), P("x")), P())(fn)), weights, x)
    assert_equal(got, run(fn, weights, x), rtol=1e-4, atol=1e-4)
    assert kinds(log) == ["all_reduce"] * (1 + (how == "backward"))


def test_dead_and_repeated_moves_are_dropped_on_every_rank_alike(backend):
    def fn(x, a, b):
        x.cummax(0)
        return a @ x, b @ x

    args = put(torch.randn(3, 2), "x"), put(torch.randn(2, 3), "x"), put(torch.randn(1, 3), "x")  # some ranks idle
    got, log = traffic(hp.jit(fn), *args)
    assert_equal(got, fn(*hp.gather(args)))
    assert kinds(log) == ["all_gather"]


def test_the_program_prints_and_inductor_runs_its_collectives(backend):
    fn = lambda x, w: (x @ w).relu().sum(0)
    x, w = torch.randn(6, 8), torch.randn(8, 4)
    staged = hp.jit(hp.shard(square(), (P("x", "y"), P("y")), P())(fn), compile=True)
    got, log = traffic(staged, x, w)
    assert_equal(got, fn(x, w))
    assert kinds(log) == ["all_reduce"] * 2 and "aten.mm" in str(staged.program(x, w))


def test_an_attribute_named_like_a_changing_global_is_no_reason_to_trace():
    scope = {}
    exec("fn = lambda x: x.sin()", scope)
    fn, calls = counted(scope["fn"])
    for scope["sin"] in range(3):
        fn(put(torch.ones(4), "x"))
    assert len(calls) == 1


@pytest.mark.parametrize("spec", [P(), P(None, "x")])
def test_a_kernel_that_looks_at_grad_mode_is_replayed(spec):
    lstm, x = torch.nn.LSTM(3, 4), torch.randn(5, 6, 3)
    gradient = lambda fn, x: torch.autograd.grad(fn(x)[0].sum(), lstm.weight_hh_l0)
    assert_equal(gradient(hp.jit(lstm), put(x, *spec)), gradient(lstm, x))
