import collections
import copy
import functools
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import hp
from hp import P, ShardingError
from hp.testing import assert_matches
from hp.transforms.jit import jitted
from tests.helpers import assert_equal, eagerly, kinds, line, put, square, traffic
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
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hp.jit has traced")  # it does for each layout
        assert_matches(choose, *map(torch.randn, shapes), examples=5, grad=False)
        warnings.filterwarnings("ignore", "hp.jit runs.*(returns a view|writes differentiably)")
        assert_matches(choose, *map(torch.randn, shapes), examples=5, grad=True)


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


def test_a_compiled_write_through_windows_keeps_the_elements_between_them():
    def fn(x):
        y = x * 2
        y.unfold(1, 2, 2).cumsum_(1)
        return y

    x = torch.arange(1.0, 29).view(4, 7)
    assert_equal(hp.jit(fn, compile=True)(put(x, "x")), fn(x))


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
        (lambda x: setattr(x, "data", x.data * 2), "copy_"),
    ],
)
def test_what_a_replay_cannot_do_is_refused_with_the_line(fn, message):
    with pytest.raises(ShardingError, match=rf"test_jit.py:\d+.*{message}"):
        hp.jit(fn)(put(torch.randn(8, requires_grad=True), "x"))


def test_retracing_warns_by_name_and_the_cache_is_bounded():
    fn, x = hp.jit(lambda x, rate: x * rate), put(torch.ones(4), "x")
    with pytest.warns(UserWarning, match="'rate'"):
        for step in range(jitted.MOST_TRACES + 5):
            fn(x, step / 10)
    assert sum(map(len, fn._traces.values())) == jitted.MOST_TRACES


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


def test_gradients_never_share_memory():
    a, b, cotangent = (put(torch.ones(4, requires_grad=grad), "x") for grad in (True, True, False))
    fn = hp.jit(lambda a, b: (a + b) * 2)
    for _ in range(3):
        fn(a, b).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [6.0] * 4
    a.grad, fn = None, hp.jit(lambda a: a + 1)
    for _ in range(3):
        fn(a).backward(cotangent)
    assert (a.grad.tolist(), cotangent.tolist()) == ([3.0] * 4, [1.0] * 4)


def test_a_write_to_one_result_reaches_the_gradient_of_its_alias():
    x = put(torch.ones(4, 2, requires_grad=True), "x")
    with eagerly("a view of another result"):
        whole, column = hp.jit(lambda x: (y := x * 2, y[:, 0]))(x)
    whole.mul_(3)
    column.sum().backward()
    assert x.grad.tolist() == [[6.0, 0.0]] * 4


def test_create_graph_counts_each_path_and_hook_once():
    def run(stage, w):
        w.register_hook(lambda grad: 2 * grad)
        with torch.autocast("cpu"):
            out = stage(lambda a, b: (a @ b).float() * w)(w, w.sin())
        (grad,) = torch.autograd.grad(out.sum(), w, create_graph=True)
        return grad, torch.autograd.grad(grad.sum(), w)

    plain = torch.randn(4, 4, requires_grad=True)
    with eagerly("create_graph=True"):
        assert_equal(run(hp.jit, put(plain)), run(lambda fn: fn, plain))


@pytest.mark.parametrize("change", [lambda x, scales: x.detach().add_(1), lambda x, scales: scales.append(2)])
def test_create_graph_refuses_what_has_changed_since_the_call(change):
    x, scales = put(torch.ones(4, requires_grad=True), "x"), [1]
    out = hp.jit(lambda x: (x * scales[-1]).exp().sum())(x)
    change(x, scales)
    with pytest.raises(ShardingError, match="has changed since the call"):
        torch.autograd.grad(out, x, create_graph=True)


def test_a_reentrant_checkpoint_gives_its_gradients():
    w, x = (put(torch.full((4,), n, requires_grad=True), "x") for n in (2.0, 3.0))
    with eagerly("use_reentrant=True"):
        hp.jit(lambda x: checkpoint(lambda y: y * w, x, use_reentrant=True))(x).sum().backward()
    assert (w.grad.tolist(), x.grad.tolist()) == ([3.0] * 4, [2.0] * 4)


def test_a_sparse_gradient_is_refused():
    with pytest.raises(ShardingError, match="sparse=False"):
        hp.jit(torch.nn.Embedding(4, 2, sparse=True))(torch.tensor([1]))


def test_python_state_is_watched_wherever_it_is_kept():
    class Slotted:
        __slots__ = ("n",)

    class Model(torch.nn.Module):
        n = 0

        def helper(self, default={"n": 0}):  # noqa: B006
            return default["n"] + variable + len(flags) + slotted.n + settings.n + self._private["n"] + self.n

        def forward(self, x):
            traces.append(1)
            return x + self.helper() + torch.from_numpy(array)

    model, slotted, settings, flags, traces = Model(), Slotted(), types.ModuleType("settings"), set(), []
    variable = slotted.n = settings.n = 0
    model._private, array = {"n": 0}, torch.zeros(4).numpy()
    fn, x = hp.jit(model), put(torch.zeros(4), "x")
    changes = [
        lambda: None,
        lambda: flags.add("on"),
        lambda: array.fill(1),
        lambda: model._private.update(n=1),
        lambda: Model.helper.__defaults__[0].update(n=1),
        *(functools.partial(setattr, owner, "n", 1) for owner in (Model, slotted, settings)),
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hp.jit has traced")
        for total, change in enumerate(changes):
            change()
            assert fn(x).tolist() == fn(x).tolist() == [total] * 4 and len(traces) == total + 1
        variable = 10
        assert fn(x).tolist() == [17.0] * 4


def test_a_jitted_module_takes_attributes_and_can_be_copied():
    fn, x = hp.jit(torch.nn.LeakyReLU(2.0)), put(-torch.ones(4), "x")
    fn(x)
    other = copy.deepcopy(fn)
    other.negative_slope = 3.0
    assert (fn(x).tolist(), other(x).tolist()) == ([-2.0] * 4, [-3.0] * 4)


def test_keys_and_queues_are_watched():
    table, queue, x = {"a": 0}, collections.deque(), put(torch.zeros(4), "x")
    fn = hp.jit(lambda x: x + ("b" in table) + len(queue))
    fn(x)
    table["b"] = table.pop("a")
    assert fn(x).tolist() == [1.0] * 4
    queue.append(0)
    assert fn(x).tolist() == [2.0] * 4


def test_a_reduction_starts_after_a_write_through_a_mirror():
    def fn(a, b):
        (y := a @ b).diagonal().zero_()
        return hp.gather(y * 2)

    a, b = torch.randn(2, 4, 4)
    assert_equal(hp.jit(fn)(put(a, "y", "x", mesh=square()), put(b, "x", mesh=square())), fn(a, b))


def test_views_of_one_tensor_may_move_between_calls():
    fn, x = hp.jit(lambda a, b: (a.cummax(0)[0], b.cummax(0)[0])), put(plain := torch.randn(4, 3), "x")
    first = hp.jit(lambda a: a[:, 0])
    for i in range(3):
        assert_equal(fn(x[:, 0], x[:, i]), fn(plain[:, 0], plain[:, i]))
        assert_equal(fn(x[:, 0], first(x[:, i : i + 1])), fn(plain[:, 0], plain[:, i]))
        assert first(x[:, i : i + 1]).storage_offset() == x[:, i].storage_offset()


@pytest.mark.parametrize("spec, compile", [((), False), (("x",), False), ((), True)])
def test_batch_norm_runs_twice_before_one_backward(spec, compile):
    def grads(stage, place):
        torch.manual_seed(0)
        fn = stage(norm := torch.nn.BatchNorm1d(4))
        sum(fn(place(x)).sin().sum() for x in torch.randn(2, 8, 4)).backward()
        return norm.weight.grad, norm.running_var

    assert_equal(grads(hp.jit(compile=compile), lambda x: put(x, *spec)), grads(lambda fn: fn, lambda x: x))


def test_a_jitted_write_is_caught_by_an_earlier_graph():
    w, x = put(torch.ones(4, requires_grad=True), "x"), put(torch.ones(4), "x")
    for write in (hp.jit(lambda: x.add_(1)), functools.partial(hp.jit(lambda x: x.add_(1)), x)):
        write()
        out = (w * x).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.backward()


def test_reusing_memory_rounds_a_wider_scalar_as_torch_does():
    fn, x, scale = lambda x, scale: scale * (x + 1), torch.randn(64).bfloat16(), torch.tensor(3.3129)
    assert_equal(hp.jit(fn)(put(x, "x"), scale), fn(x, scale), rtol=0, atol=0)


def test_a_returned_function_and_a_new_requires_grad_work():
    x = put(torch.zeros(4), "x")
    with eagerly("returns a function"):
        assert hp.jit(lambda x: torch.func.vjp(torch.sin, x))(x)[1](x + 2)[0].tolist() == [2.0] * 4
    with eagerly("changes requires_grad"):
        hp.jit(lambda x: x.requires_grad_().sin().sum())(x).backward()
    assert x.grad.tolist() == [1.0] * 4


def test_a_jitted_module_stays_jitted_through_its_own_methods():
    staged = hp.jit(torch.nn.Dropout())
    assert staged.eval() is staged and not staged.training


def test_any_of_two_results_may_get_a_gradient_where_one_feeds_the_other():
    def fn(x):
        picked = x.gather(0, torch.tensor([[0, 1], [0, 1]]))
        return picked, torch.where(x > 0.1, picked, 0).amax(1).split(1)[-1]

    plain = torch.randn(2, 2, requires_grad=True)
    sharded, staged = put(plain, hp.Ragged("x", (2, 0)), "y", mesh=square()), hp.jit(fn)
    for chosen in ([1], [0], [0, 1]):
        pairs = (staged(sharded), sharded), (fn(plain), plain)
        assert_equal(*(torch.autograd.grad(sum(outs[k].sum() for k in chosen), x) for outs, x in pairs))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_torchs_check_of_values_is_replayed_and_can_be_explained(backend, is_sharded):
    def root(x):
        torch._check_tensor_all(x >= 0)
        return x.sqrt()

    mesh, jitted = hp.Mesh((4,), ("x",)), hp.jit(root)
    place = lambda x: hp.distribute(x, mesh, P("x")) if is_sharded else x
    assert_equal(jitted(place(torch.arange(6.0))), torch.arange(6.0).sqrt())
    with pytest.raises(RuntimeError, match="check of a tensor's values has failed"):
        jitted(place(4 - torch.arange(6.0)))
    assert not hp.explain(root, place(torch.ones(6))).guessed
