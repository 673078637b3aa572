"""The `_foreach_` ops, the optimizers built on them, and the tuples of backward hooks."""

import contextlib
import functools
import math

import pytest
import torch
from torch import nn

import hp
from hp.compat import private
from hp.ops.schema import schema_of
from hp.runtime import dispatch
from hp.testing import assert_matches
from tests.helpers import assert_equal, kinds, put, square, traffic

SHAPES = [(6, 4), (5, 3), (1, 4), (4, 6), (3, 2)]
SPECS = [("x", "y"), (None, "x"), (("x", "y"),), (hp.Ragged("y", (0, 4)),), ()]


def tensors(shapes=SHAPES):
    return [torch.rand(shape) * 0.8 + 0.1 for shape in shapes]


def spread(xs, specs=SPECS):
    return [put(x, *spec, mesh=square()) for x, spec in zip(xs, specs)]


def every_op():
    names = sorted(name[6:].partition(".") for name in private.all_ops() if name.startswith("aten::_foreach_"))
    ops = [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names]
    return [op for op in ops if not schema_of(op).outs and schema_of(op).name != "_foreach_mm"]


def test_every_op_matches_and_keeps_each_layout_with_no_traffic():
    for op in every_op():
        schema = schema_of(op)
        made = {
            "List[Tensor]": tensors,
            "number": lambda: 1.5,
            "List[number]": lambda: [0.5, 2, 3.0, 1.5, 4],
            "Tensor": functools.partial(torch.rand, (5,) if "scalars" in schema.names else ()),
        }
        plain = [made[schema.types[name]]() for name in schema.names if name not in schema.defaults]
        args = [spread(x) if isinstance(x, list) and torch.is_tensor(x[0]) else x for x in plain]
        first = next(x for x in args if isinstance(x, list))
        layouts = hp.layout_of(first)
        (got, log), want = traffic(op, *args), op(*plain)
        assert_equal(got or first, want or plain[0], msg=str(op))
        if schema.name not in ("_foreach_norm", "_foreach_max", "_foreach_powsum"):
            assert (hp.layout_of(got or first), kinds(log)) == (layouts, []), op


def in_place(a, b, c, d, s):
    torch._foreach_add_([a, b], [c, d], alpha=2)
    torch._foreach_mul_([a, b], [0.5, 3])
    torch._foreach_addcmul_([a, b], [c, d], [c, d], 0.5)
    torch._foreach_mul_([a, b], s)
    torch._foreach_div_([a, s, b], [s, s, s])
    torch._foreach_sub_([c, a], [a, c])
    torch._foreach_copy_([d], [b])
    torch._foreach_zero_([b])


CASES = {
    "functional": lambda a, b, c, d, s: (
        torch._foreach_add([a, b, s], [c, d, a], alpha=2),
        torch._foreach_div([a, b], [2, 0.5]),
        torch._foreach_mul([a, b], s),
        torch._foreach_lerp([a, b], [c, d], 0.25),
        torch._foreach_neg([a, b]),
        torch._foreach_add([a, b], 1),
    ),
    "in place": lambda *xs: in_place(*(x.detach() for x in xs)),
    "plain partners": lambda a, b, c, d, s: torch._foreach_mul([a, torch.ones(5)], [torch.full((6, 4), 2.0), b]),
    "rows": lambda a, b, c, d, s: torch._foreach_add_([a.detach()[1], b.detach()[2:]], [c.detach()[3], d.detach()[:3]]),
    "norms": lambda *xs: [
        torch._foreach_norm([x.detach() for x in xs], ord) for ord in (2, 1, 0, 3.5, -1, math.inf, -math.inf)
    ],
    "gradients of norms": lambda *xs: torch._foreach_norm(xs, 2),
    "other reductions": lambda a, b, c, d, s: (
        torch._foreach_max([a.detach(), (b * 9).long(), -d.detach().double()]),
        torch._foreach_powsum([a.detach(), b.detach()], 3),
        torch._foreach_norm([a.detach().half() * 300, b.detach()[:0], d.detach() * 1j]),
        torch._foreach_norm([a.detach(), b.detach()], dtype=torch.double),
    ),
}
if hasattr(torch, "_foreach_mm"):
    CASES["mm"] = lambda a, b, c, d, s: torch._foreach_mm([a.detach()], [c.detach().T])


@pytest.mark.parametrize("name", CASES)
def test_sharded_equals_unsharded(name):
    assert_matches(CASES[name], *tensors([(6, 4), (5,), (6, 4), (5,), ()]), examples=15, fallback=False)


@pytest.mark.parametrize("name", ["functional", "in place", "rows", "other reductions"])
def test_the_back_ends_agree(gloo, name):
    assert_matches(CASES[name], *tensors([(6, 4), (5,), (6, 4), (5,), ()]), examples=6, fallback=False)


def test_each_output_has_the_layout_of_its_own_input():
    xs, others = spread(tensors()), spread(tensors(), [("y",), (), (None, "x"), ("x", "y"), ("x",)])
    assert hp.layout_of(list(torch._foreach_mul(xs, others))) == hp.layout_of(xs)


def test_a_pending_sum_is_scaled_with_no_traffic():
    xs = [put(torch.ones(3), partial="x"), put(torch.ones(5), "x")]
    out, log = traffic(torch._foreach_div, xs, 4)
    assert (hp.layout_of(list(out)), kinds(log)) == (hp.layout_of(xs), [])


def test_lists_of_different_lengths_are_refused_before_any_write():
    xs = spread(before := tensors())
    for call in (lambda: torch._foreach_add_(xs, xs[:2]), lambda: torch._foreach_mul_(xs, [2.0])):
        with pytest.raises(RuntimeError):
            call()
    assert_equal(xs, before)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch._foreach_norm([x, x[:0]], math.inf),
        lambda x: torch._foreach_norm([x, x[:0]], -1),
        lambda x: torch._foreach_max([x, x[:0]]),
        lambda x: torch._foreach_norm([x], dtype=torch.half),
        lambda x: torch._foreach_add_([x[:1]], [x]),
        lambda x: torch._foreach_mul([x], x),
    ],
)
def test_what_torch_refuses_is_refused(call):
    for x in (torch.rand(8, 3), put(torch.rand(8, 3), "x")):
        with pytest.raises(RuntimeError):
            call(x)


def test_a_fused_step_takes_gradients_in_any_layout():
    def step(p, grad, mean, square, lr):
        options = {"beta1": 0.9, "beta2": 0.9, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": False, "maximize": False}
        scaling = {"grad_scale": torch.tensor(2.0), "found_inf": torch.tensor(0.0)}
        torch._fused_adamw_([p], [grad], [mean], [square], [], [torch.tensor(2.0)], lr=lr, **options, **scaling)

    assert_matches(step, *tensors([(6, 4)] * 4 + [()]), examples=25, grad=False, fallback=False)


def parameters():
    plain = [nn.Parameter(x) for x in tensors()]
    return plain, [nn.Parameter(x) for x in spread(plain)]


def give_gradients(plain, sharded):
    grads = [torch.randn(shape) for shape in SHAPES]
    for p, grad in zip(plain + sharded, grads + spread(grads)):
        p.grad = grad


WAYS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
ELEMENTWISE = {
    f"{make.func.__name__} {way}": functools.partial(make, **options)
    for make in (
        functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
        functools.partial(torch.optim.AdamW, amsgrad=True),
        functools.partial(torch.optim.Adam, weight_decay=0.1),
        functools.partial(torch.optim.Adagrad, lr_decay=0.1),
    )
    for way, options in WAYS.items()
}
OPTIMIZERS = ELEMENTWISE | {
    "Adafactor loop": torch.optim.Adafactor,
    "Adafactor foreach": functools.partial(torch.optim.Adafactor, foreach=True),
    "Muon": torch.optim.Muon,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_match_with_state_sharded_like_the_parameters(backend, name):
    plain, sharded = parameters()
    layouts = hp.layout_of(sharded)
    theirs, ours = OPTIMIZERS[name](plain, lr=0.05), OPTIMIZERS[name](sharded, lr=0.05)
    for _ in range(3):
        give_gradients(plain, sharded)
        theirs.step()
        _, log = traffic(ours.step)
        assert name not in ELEMENTWISE or kinds(log) == []
    # Muon orthogonalises in bfloat16, where the order of a sum shows.
    assert_equal(sharded, plain, **{"atol": 4e-3, "rtol": 0} if name == "Muon" else {})
    assert hp.layout_of(sharded) == layouts
    for p, q in zip(sharded, plain):
        assert_equal(ours.state[p], theirs.state[q])
        assert {hp.layout_of(x) for x in ours.state[p].values() if x.shape == p.shape} <= {hp.layout_of(p)}


@pytest.mark.parametrize("name", ["SGD foreach", "SGD fused", "AdamW loop", "AdamW foreach", "AdamW fused"])
def test_a_learning_rate_schedule_makes_no_new_plans(name):
    plain, sharded = parameters()
    give_gradients(plain, sharded)
    optimizer = OPTIMIZERS[name](sharded, lr=0.1)
    schedule, counts = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for _ in range(6):
        optimizer.step()
        schedule.step()
        counts.append(len(dispatch._calls))
    assert len(set(counts[1:])) == 1


@pytest.mark.parametrize("order", [2.0, 1.0, math.inf])
def test_clipping_sends_one_small_collective(backend, order):
    plain, sharded = parameters()
    clip = functools.partial(nn.utils.clip_grad_norm_, sharded, 0.5, order)
    for run in (clip, hp.shard(square(), (), None)(clip)):
        give_gradients(plain, sharded)
        total, log = traffic(run)
        assert_equal(total, nn.utils.clip_grad_norm_(plain, 0.5, order))
        assert_equal([p.grad for p in sharded], [p.grad for p in plain])
        assert [(c.kind, c.nbytes) for c in log.collectives] == [("all_reduce", 60)]


def test_a_nan_on_one_rank_reaches_the_inf_norm(backend):
    for place in range(4):
        x = torch.ones(4).index_fill(0, torch.tensor(place), torch.nan)
        assert math.isnan(torch._foreach_norm([put(x, "x")], math.inf)[0].item())


@pytest.mark.parametrize("bad", [1.0, math.inf])
def test_every_rank_learns_of_a_gradient_that_overflowed(backend, bad):
    xs = tensors()
    xs[0][-1, -1] = bad
    sharded, found = spread(xs), torch.zeros(1)
    _, log = traffic(torch._amp_foreach_non_finite_check_and_unscale_, sharded, found, torch.tensor(0.5))
    assert_equal(sharded, [x / 2 for x in xs])
    assert (found.item(), kinds(log)) == (math.isinf(bad), ["all_reduce"])


class Pair(nn.Module):
    def forward(self, a, skipped, b, frozen):
        return a * 2, None, b.sin() * frozen


def test_backward_hooks_see_each_gradient_in_its_own_layout(backend):
    def gradients(a, b, frozen, context):
        module, seen = Pair(), []
        module.register_full_backward_pre_hook(lambda _, outs: tuple(g if g is None else g * 3 for g in outs))
        module.register_full_backward_hook(lambda _, ins, outs: seen.extend([ins, outs]))
        with context as log:
            first, _, second = module(a.requires_grad_(), None, b.requires_grad_(), frozen)
            torch.autograd.backward([first, second], [first.detach(), second.detach()])
        return [*seen, (a.grad, b.grad)], log

    plain = tensors([(6, 4), (5, 3), (5, 3)])
    a, b, frozen = spread(plain, [("x",), (None, "y"), ()])
    (got, log), (want, _) = gradients(a, b, frozen, hp.record()), gradients(*plain, contextlib.nullcontext())
    assert_equal(got, want)
    first, second = hp.layout_of((a, b))
    layouts = [[g if g is None else hp.layout_of(g) for g in grads] for grads in got[:2]]
    assert (layouts, kinds(log)) == ([[first, None, second, None], [first, None, second]], [])
