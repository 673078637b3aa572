import pytest
import torch
import torch.nn.functional as F

import hp
from examples.per_rank import PROGRAMS
from hp import P, ShardingError
from tests.helpers import assert_equal, kinds, line, put, square, traffic

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
blocks = lambda x: x.unflatten(0, (4, -1))
joined = lambda x: x.flatten(0, 1)

# By name: a body on rows of an [8, 4] tensor, its out_spec, and the global computation.
BODIES = {
    "psum": (lambda x, a: hp.psum(x, a), False, lambda x: blocks(x).sum(0)),
    "pmean": (lambda x, a: hp.pmean(x.sin(), a), False, lambda x: blocks(x).sin().mean(0)),
    "pmax": (lambda x, a: hp.pmax(x, a) * hp.pmin(x, a), False, lambda x: blocks(x).amax(0) * blocks(x).amin(0)),
    "psum used again": (lambda x, a: x * hp.psum(x, a), True, lambda x: joined(blocks(x) * blocks(x).sum(0))),
    "all_gather": (lambda x, a: hp.all_gather(x, a, axis=1), False, lambda x: blocks(x).movedim(0, 1)),
    "all_gather tiled": (lambda x, a: x @ hp.all_gather(x, a, tiled=True).T, True, lambda x: x @ x.T),
    "psum_scatter": (lambda x, a: hp.psum_scatter(x, a, 1), True, lambda x: blocks(x).sum(0).T.flatten()),
    "psum_scatter tiled": (lambda x, a: hp.psum_scatter(x.T, a, tiled=True), True, lambda x: blocks(x).sum(0).T),
    "all_to_all": (lambda x, a: hp.all_to_all(x, a, 1, 0), True, lambda x: joined(blocks(x).permute(2, 0, 1))),
    "all_to_all tiled": (lambda x, a: hp.all_to_all(x, a, 1, 0, tiled=True), True, lambda x: x.T.reshape(32, 1)),
    "ppermute": (lambda x, a: hp.ppermute(x, a, [(0, 1), (1, 2), (2, 3)]), True, lambda x: F.pad(x[:6], (0, 0, 2, 0))),
    "axis_index": (
        lambda x, a: x[:, hp.axis_index(a)] * hp.psum(1, a),
        True,
        lambda x: 4 * blocks(x).diagonal(0, 0, 2).T.flatten(),
    ),
}
TRANSFORMS = {
    "call": lambda f: f,
    "grad": lambda f: torch.func.grad(lambda x: f(x).sin().sum()),
    "hessian": lambda f: lambda x: torch.func.jvp(torch.func.grad(lambda x: f(x).sin().sum()), (x,), (x.cos(),)),
    "vmap": lambda f: lambda x: torch.func.vmap(f, in_dims=1)(torch.stack([x, -2 * x], 1)),
}


@pytest.mark.parametrize("name", BODIES)
def test_collectives_equal_the_global_computation_under_every_transform(backend, name):
    body, split, plain = BODIES[name]
    x = torch.randn(8, 4)
    for mesh, axes in [(line(), "x"), (square(), ("y", "x"))]:
        mapped = hp.shard_map(mesh, P(axes), P(axes) if split else P())(lambda x, axes=axes: body(x, axes))
        for transform in TRANSFORMS.values():
            assert_equal(transform(mapped)(x), transform(plain)(x), **CLOSE)
        staged = hp.jit(hp.shard(mesh, P(), None, strict=True, allow=("all_reduce",))(TRANSFORMS["grad"](mapped)))
        assert_equal(staged(x), TRANSFORMS["grad"](plain)(x), **CLOSE)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_examples_match_plain_torch_and_its_gradient(backend, name):
    program, plain, shapes = PROGRAMS[name]
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outcome = lambda fn: (out := fn(*args), torch.autograd.grad(out.sin().sum(), args))
    for stage in (lambda fn: fn, hp.jit):
        assert_equal(outcome(stage(program(line(), "x"))), outcome(plain), **CLOSE)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0]


def product(w, x):
    return Product.apply(w, x)


def test_a_stored_apply_gives_the_right_gradient_or_is_refused():
    w, x, stored = torch.randn(3, requires_grad=True), torch.randn(4, 3, requires_grad=True), Product.apply
    squares = hp.shard_map(line(), P("x"), P("x"))(lambda x: stored(x, x))(x)
    assert_equal(torch.autograd.grad(squares.sum(), x), (2 * x,))
    mixed = hp.shard_map(line(), (P(), P("x")), P("x"))(lambda w, x: stored(w, x[0]))
    if hp.compat.patches._APPLIES_IN_CPP:
        with pytest.raises(hp.ShardingError, match=r"stored `Product.apply`"):
            mixed(w, x)
    else:
        assert_equal(torch.autograd.grad(mixed(w, x).sum(), w), (x.sum(0),), **CLOSE)


def accumulate(w, x):
    total = w * 1
    total[:2] += x[:2] * w[:2]
    return total


@pytest.mark.parametrize("combine", [torch.mul, product, accumulate])
def test_the_gradient_of_a_replicated_input_is_summed_once(backend, combine):
    w, x = torch.randn(3, requires_grad=True), torch.randn(4, 3)
    want = torch.autograd.grad(sum(combine(w, row).sin().sum() for row in x) + w.exp().sum(), w)
    loss = lambda w, x: hp.psum(combine(w, x[0]).sin().sum(), "x") + w.exp().sum()
    passed = hp.shard_map(line(), (P(), P("x")), P())(loss)(w, x)
    captured = hp.shard_map(line(), P("x"), P())(lambda x: loss(w, x))(x)
    for out in (passed, captured):
        got, log = traffic(torch.autograd.grad, out, w)
        assert_equal(got, want, **CLOSE)
        assert set(kinds(log)) == {"all_reduce"}


def test_grad_inside_the_body_has_no_factor_of_the_axis_size(backend):
    w, x = torch.randn(3), torch.randn(8, 3)
    local = lambda w, x: hp.pmean((x @ w).sin().mean(), "x")
    got, log = traffic(hp.shard_map(line(), (P(), P("x")), P())(torch.func.grad(local)), w, x)
    assert_equal(got, torch.func.grad(lambda w: (x @ w).sin().mean())(w))
    assert [c.op for c in log.collectives] == ["hp.psum"] * 2


def test_writes_reach_arguments_and_rows_chosen_by_rank(backend):
    def body(x):
        rows = torch.zeros(4, 2)
        rows[hp.axis_index("x")].copy_(x.add_(1))
        return hp.psum(rows, "x")

    x = put(torch.arange(8.0), "x")
    assert_equal((hp.shard_map(line(), P("x"), P())(body)(x).flatten(), x), (torch.arange(1.0, 9),) * 2)


def test_shards_draw_apart_and_replicas_alike(backend):
    torch.manual_seed(1)
    got = hp.shard_map(square(), P("x"), P("x"))(F.dropout)(torch.ones(64))
    torch.manual_seed(1)
    assert_equal(got, F.dropout(torch.ones(64)))


@pytest.mark.parametrize(
    "body, message",
    [
        (lambda x: x, "claims.*replicated along 'x'"),
        (lambda x: hp.psum(x, "y"), "claims.*replicated along 'x'"),
        (lambda x: torch.zeros(2).add_(x), "claims.*replicated"),
        (lambda x: x.sum().item(), "varies along 'x'"),
        (lambda x: x if hp.axis_index("y") else -x, "varies along 'y'"),
        (lambda x: x.tolist(), "varies"),
        (lambda x: x[x > 0], "varies"),
        (lambda x: hp.psum(x, "z"), "'z'.*'x', 'y'"),
        (lambda x: hp.ppermute(x, "x", [(0, 1), (1, 1)]), "repeats a receiver"),
        (lambda x: hp.psum_scatter(x, ("x", "y"), tiled=True), "equal size"),
        (lambda x: hp.gather(x), "no global one"),
    ],
)
def test_bad_bodies_are_refused(body, message):
    with pytest.raises(ShardingError, match=message):
        hp.shard_map(square(), P("x"), P())(body)(torch.ones(4))


def test_bad_calls_are_refused_and_check_false_trusts_the_claim():
    with pytest.raises(ShardingError, match="only inside hp.shard_map"):
        hp.psum(torch.ones(2), "x")
    with pytest.raises(ShardingError, match=r"args\[0\].*equal size"):
        hp.shard_map(line(), P("x"), P("x"))(torch.sin)(torch.ones(7))
    trusted = hp.shard_map(line(), P("x"), P(), check=False)(lambda x: x * hp.psum(x, "x").item())
    assert trusted(torch.ones(4)).tolist() == [4.0]


def test_a_list_op_writes_to_a_replicated_value():
    @hp.shard_map(line(), (P("x"), P()), P("x"))
    def body(x, w):
        total = w * 2
        torch._foreach_add_([total], [x])
        return total

    x, w = torch.arange(4.0, requires_grad=True), torch.ones(1, requires_grad=True)
    (out := body(x, w)).sum().backward()
    assert (out.tolist(), x.grad.tolist(), w.grad.tolist()) == ([2.0, 3.0, 4.0, 5.0], [1.0] * 4, [8.0])


def test_a_tensor_passed_twice_is_one_tensor():
    x = torch.arange(4.0)
    out = hp.shard_map(line(), P("x"), P("x"))(lambda a, b: a.add_(1) + b.add_(1))(x, x)
    assert (out.tolist(), x.tolist()) == ([4.0, 6.0, 8.0, 10.0], [2.0, 3.0, 4.0, 5.0])


@pytest.mark.parametrize("stage", [hp.jit, lambda fn: fn])
def test_a_ranks_own_row_follows_later_writes(stage):
    @hp.shard_map(line(), P(), P("x"))
    def body(w):
        table = w * 1
        row = table[hp.axis_index("x")]
        table.add_(10)
        row.mul_(2)
        table.add_(100)
        return row

    w = torch.arange(4.0, requires_grad=True)
    (out := stage(body)(w[:, None])).sum().backward()
    assert (out.tolist(), w.grad.tolist()) == ([120.0, 122.0, 124.0, 126.0], [2.0] * 4)
