"""jit of a whole training step leaves parameters, gradients and optimizers as plain torch does."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adafactor, AdamW

import hp
from hp import P
from tests.helpers import assert_equal, eagerly, kinds


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(6, 7), nn.Linear(7, 3), nn.Linear(2, 2)

    def forward(self, x):
        return self.second(self.first(x).tanh()).square().mean()


def everything(model, optimizer):
    return [(p.detach(), p.grad, dict(optimizer.state.get(p, {}))) for p in model.parameters()]


class Twins:
    """A plain run and a jitted, sharded one of what `make(model, optimizer)` gives, compared after every call."""

    def __init__(self, make, optimizer=None, compile=False, plan=None, mesh=None):
        self.mesh, plain = mesh or hp.Mesh((4,), ("x",)), Net()
        sharded = copy.deepcopy(plain)
        hp.distribute_module(sharded, self.mesh, hp.fsdp(sharded, "x") if plan is None else plan)
        optimizer = optimizer or functools.partial(AdamW, lr=0.01)
        self.sides = [(model, optimizer(model.parameters())) for model in (sharded, plain)]
        step, self.plain = (make(*side) for side in self.sides)
        traces = self.traces = []

        def counted(*args):
            traces.append(None)
            return step(*args)

        self.step = hp.jit(counted, compile=compile)

    def __call__(self, *args, scale=1.0):
        x = torch.randn(5, 6) * scale
        got, want = self.step(hp.distribute(x, self.mesh, P("x")), *args), self.plain(x, *args)
        assert_equal((got, everything(*self.sides[0])), (want, everything(*self.sides[1])), rtol=1e-4, atol=1e-5)
        return got

    def run(self, count=4):
        for _ in range(count):
            self()
        return len(self.traces)

    def on_both(self, change):
        return [change(*side) for side in self.sides]


def usual(model, optimizer):
    def step(x):
        loss = model(x)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return step


FORMS = {
    "sgd": functools.partial(SGD, lr=0.1),
    "momentum": functools.partial(SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True, weight_decay=0.1),
    "fused sgd": functools.partial(SGD, lr=0.1, momentum=0.9, fused=True),
    "adamw": functools.partial(AdamW, lr=0.01, amsgrad=True),
    "foreach adamw": functools.partial(AdamW, lr=0.01, foreach=True),
    "fused adamw": functools.partial(AdamW, lr=0.01, fused=True),
    "tensor rate": lambda params: AdamW(params, lr=torch.tensor(0.01)),
    "adafactor": Adafactor,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_step_is_traced_once_whatever_its_optimizer_and_scheduler_do(form):
    twins = Twins(usual, FORMS[form])
    schedulers = twins.on_both(
        lambda _, optimizer: torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, 10, cycle_momentum=form not in ("sgd", "adafactor")
        )
    )
    for _ in range(4):
        twins()
        for scheduler in schedulers:
            scheduler.step()
    assert len(twins.traces) == 1


@pytest.mark.parametrize("plan", [None, {}], ids=["fsdp", "data"])
def test_a_step_is_right_on_any_back_end(backend, plan):
    assert Twins(usual, plan=plan).run() == 1


@pytest.mark.filterwarnings("error:hp.jit")
def test_a_compiled_step_is_right():
    assert Twins(usual, compile=True, mesh=hp.Mesh((2,), ("x",))).run() == 1


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("who", ["model", "optimizer"])
def test_gradients_that_are_cleared_first_are_there_afterwards(who, set_to_none):
    def make(model, optimizer):
        def step(x):
            (model if who == "model" else optimizer).zero_grad(set_to_none)
            model(x).backward()
            optimizer.step()
            return model.first.weight.grad

        return step

    twins = Twins(make)
    assert twins.run() <= 2
    before, model = twins(), twins.sides[0][0]
    assert twins() is model.first.weight.grad
    assert (model.first.weight.grad is before) != set_to_none


def accumulating(model, optimizer):
    def step(x, is_last):
        if not is_last:
            with hp.no_sync():
                return model(x).backward()
        return usual(model, optimizer)(x)

    return step


def test_gradients_accumulate_across_calls_and_are_reduced_once(backend):
    twins = Twins(accumulating)
    for _ in range(2):
        twins(False), twins(False), twins(True)
    assert len(twins.traces) == 3
    x = hp.distribute(torch.randn(5, 6), twins.mesh, P("x"))
    with hp.record() as whole:
        twins.step(x, False), twins.step(x, False), twins.step(x, True)
    with hp.record() as alone:
        twins.step(x, True)
    scattered = lambda log: sum(c.nbytes for c in log.collectives if c.kind == "reduce_scatter")
    assert scattered(whole) == scattered(alone) > 0


def test_gradients_accumulate_inside_a_call():
    def make(model, optimizer):
        step = accumulating(model, optimizer)
        return lambda x: [step(x * 2, False), model(x + 1).backward(), step(x, True)]

    assert Twins(make).run() == 1


@pytest.mark.parametrize("form", ["adamw", "fused adamw"])
def test_an_overflow_skips_the_step_and_lowers_the_scale(backend, form):
    scalers = []

    def make(model, optimizer):
        scalers.append(scaler := torch.amp.GradScaler("cpu", growth_interval=2))

        def step(x, factor):
            scaler.scale(model(x) * factor).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return step

    twins = Twins(make, FORMS[form])
    for factor in (torch.inf, 1.0, 1.0, torch.inf, 1.0):
        twins(torch.tensor(factor))
        assert scalers[0].get_scale() == scalers[1].get_scale()
    assert len(twins.traces) <= 2 and scalers[0].get_scale() == 2.0**15


def test_work_after_the_update_sees_it():
    def make(model, optimizer):
        average = model.first.weight.detach().clone()

        def step(x):
            row = model.first.weight.detach().view(-1)[5:20:2]
            before = row * 1
            usual(model, optimizer)(x)
            average.lerp_(model.first.weight.detach(), 0.5)
            return before, row * 1, average * 1, usual(model, optimizer)(x)

        return step

    assert Twins(make).run() == 1


def test_an_update_may_be_written_by_hand():
    def make(model, _):
        def step(x):
            model(x).backward()
            for p in model.parameters():
                if p.grad is not None:
                    p.data -= 0.1 * p.grad
                    p.grad = None

        return step

    assert Twins(make).run() == 1


def test_a_scheduler_may_be_stepped_inside():
    def make(model, optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return lambda x: [usual(model, optimizer)(x), scheduler.step()]

    assert Twins(make).run() == 1


CHANGES = {
    "frozen": lambda model, _: model.first.weight.requires_grad_(False),
    "a hook": lambda model, _: model.first.weight.register_hook(lambda grad: -grad),
    "fewer parameters": lambda _, optimizer: optimizer.param_groups[0]["params"].pop(0),
    "no state": lambda _, optimizer: optimizer.state.clear(),
    "reloaded": lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "a gradient": lambda model, _: setattr(model.unused.bias, "grad", torch.ones_like(model.unused.bias)),
    "new data": lambda model, _: setattr(model.first.bias, "data", model.first.bias.data * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_seen(change):
    twins = Twins(usual)
    twins.run(2)
    twins.on_both(CHANGES[change])
    twins.run(2)


def test_a_rate_that_the_step_reads_is_never_stale():
    def make(model, optimizer):
        return lambda x: usual(model, optimizer)(x * optimizer.param_groups[0]["lr"] * 100)

    twins = Twins(make)
    for rate in (0.01, 0.02, 0.02):
        twins.on_both(lambda _, optimizer, rate=rate: optimizer.param_groups[0].update(lr=rate))
        twins()
    assert len(twins.traces) == 2


def with_a_closure(model, optimizer):
    return lambda x: optimizer.step(lambda: model(x).backward())


def setting_the_rate(model, optimizer):
    def step(x):
        optimizer.param_groups[0]["lr"] = 0.03
        return usual(model, optimizer)(x)

    return step


def reading_state(model, optimizer):
    return lambda x: [usual(model, optimizer)(x), optimizer.state[model.first.bias]["exp_avg"] * 1]


def with_a_graph_left(model, optimizer):
    return lambda x: [usual(model, optimizer)(x), model(x)]


def holding_state(model, optimizer):
    entries = optimizer.state[model.first.bias]
    return lambda x: [usual(model, optimizer)(x), entries.get("exp_avg")]


def with_a_passing_rate(model, optimizer):
    group = optimizer.param_groups[0]

    def step(x):
        group["lr"] *= 2
        usual(model, optimizer)(x)
        group["lr"] /= 2

    return step


def keeping_a_gradient(model, _):
    def step(x):
        (hidden := model.first(x)).retain_grad()
        hidden.sin().sum().backward()
        return hidden

    return step


def through_an_outer_graph(model, _):
    doubled = model.first.bias * torch.tensor(2.0)
    return lambda x: doubled.backward(torch.ones(7), retain_graph=True)


@pytest.mark.parametrize(
    "make, cause",
    [
        (holding_state, "holds state"),
        (with_a_passing_rate, "around an optimizer's step"),
        (keeping_a_gradient, "keeps its gradient"),
        (through_an_outer_graph, "no leaf"),
        (with_a_closure, "closure"),
        (setting_the_rate, "'lr'"),
        (reading_state, "'state' after a step"),
        (with_a_graph_left, "could still take a gradient"),
    ],
)
def test_what_no_replay_could_repeat_runs_eagerly(make, cause):
    with eagerly(cause):
        Twins(make).run(3)


def test_parameters_and_inputs_may_be_arguments():
    def step(w, x, optimizer):
        (x @ w).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    mesh, plain = hp.Mesh((2,), ("x",)), torch.randn(4, 3, requires_grad=True)
    w, jitted = hp.distribute(plain.detach(), mesh, P("x")).requires_grad_(), hp.jit(step)
    ours, theirs, other = SGD([w], 0.1), SGD([plain], 0.1), w.detach().clone().requires_grad_()
    for _ in range(3):
        x = torch.randn(6, 4, requires_grad=True)
        jitted(w, sharded := hp.distribute(x.detach(), mesh, P("x")).requires_grad_(), ours), step(plain, x, theirs)
        assert_equal((w, w.grad, sharded.grad), (plain, None, x.grad))
    jitted(other, sharded.detach().requires_grad_(), ours)
    assert other.grad is not None
    assert_equal(w, plain)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, weight, rounded: rounded.clone())
    backward = staticmethod(lambda ctx, grad: (grad, None))


@pytest.mark.parametrize("backward_is_inside", [True, False])
def test_a_parameter_that_no_op_reads_gets_its_gradient(backward_is_inside):
    mesh, plain, x = hp.Mesh((2,), ("x",)), torch.randn(4), torch.randn(4)
    weight, rounded = hp.distribute((plain, plain.round()), mesh, P("x"))
    weight.requires_grad_()
    loss = lambda x: (StraightThrough.apply(weight, rounded) * x).sum()
    hp.jit(lambda x: loss(x).backward())(x) if backward_is_inside else hp.jit(loss)(x).backward()
    assert_equal(weight.grad, x)


def test_a_result_may_come_back_as_an_argument_that_is_detached():
    def make(model, optimizer):
        def step(x, state):
            (state := model.first(x).sum(0) + state.detach()).square().sum().backward()
            return state

        return step

    twins = Twins(make)
    x, states = torch.randn(5, 6), [torch.zeros(7)] * 2
    for _ in range(3):
        states = [twins.step(x, states[0]), twins.plain(x, states[1])]
    assert_equal((states[0], everything(*twins.sides[0])), (states[1], everything(*twins.sides[1])))


def test_an_optimizer_that_clears_the_gradients_which_are_read_later_is_an_error():
    def make(model, optimizer):
        optimizer.register_step_post_hook(lambda *_: model.zero_grad())
        return lambda x: [model(x).backward(), optimizer.step(), model.first.bias.grad]

    with pytest.raises(hp.ShardingError, match="has replaced a tensor's .data or .grad"):
        Twins(make)()


def test_a_loss_has_no_graph_left():
    loss, _ = Twins(usual)()
    with pytest.raises(hp.ShardingError, match="has run its own backward"):
        loss.backward()


def test_a_step_that_is_refused_changes_nothing():
    def make(model, optimizer):
        return lambda x: usual(model, optimizer)(x)[0].item()

    twins = Twins(make)
    with pytest.raises(hp.ShardingError, match="reads a tensor's value"):
        twins()
    assert_equal(everything(*twins.sides[0]), everything(*twins.sides[1]))


def test_an_optimizer_that_changes_what_the_rest_reads_is_an_error():
    def make(model, optimizer):
        model.updates = 0
        optimizer.register_step_post_hook(lambda *_: setattr(model, "updates", model.updates + 1))
        return lambda x: usual(model, optimizer)(x)[1] * model.updates

    with pytest.raises(hp.ShardingError, match="AdamW.step.. has changed 'updates'"):
        Twins(make)()


def test_looking_at_a_step_runs_nothing_and_explain_has_its_collectives():
    twins = Twins(usual)
    x = hp.distribute(torch.randn(5, 6), twins.mesh, P("x"))
    assert "AdamW.step()" in str(twins.step.program(x))
    report = hp.explain(twins.step, x)
    assert_equal(everything(*twins.sides[0]), everything(*twins.sides[1]))
    with hp.record() as log:
        twins.step(x)
    assert kinds(report) == kinds(log)
