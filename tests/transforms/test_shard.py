import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import hp
from hp import P, ShardingError
from tests.helpers import assert_equal, kinds, line, put, square, traffic


def mlp(params, x):
    return F.linear(F.gelu(F.linear(x, params["up"])), params["down"])


def loss(params, x):
    return mlp(params, x).square().mean()


def weights(width=8):
    return {"up": torch.randn(16, width), "down": torch.randn(width, 16)}


MEGATRON = {"up": P("x"), "down": P(None, "x")}
STAGES = {"eager": lambda fn: fn, "jit": hp.jit}


def test_a_column_then_row_mlp_takes_one_all_reduce(backend):
    params, x = weights(), torch.randn(2, 5, 8)
    out, log = traffic(hp.shard(line(), (MEGATRON, P()), P())(mlp), params, x)
    assert_equal(out, mlp(params, x))
    assert kinds(log) == ["all_reduce"]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("width", [8, 16])
def test_weights_and_batch_on_one_axis_is_zero_3(backend, stage, width):
    params, x = weights(width), torch.randn(16, width)
    step = STAGES[stage](hp.shard(line(), P("x"), P("x"))(torch.func.grad(loss)))
    grads, log = traffic(step, params, x)
    assert_equal(grads, torch.func.grad(loss)(params, x), rtol=1e-4, atol=1e-4)
    middle = ["reduce_scatter", "all_gather"] if stage == "eager" else ["all_gather", "reduce_scatter"]  # prefetched
    assert kinds(log) == ["all_gather"] * 2 + middle + ["reduce_scatter"]


def test_a_pending_sum_is_reduced_once_however_it_is_read():
    a, b = put(torch.randn(4, 8), None, "x"), put(torch.randn(8, 4), "x")

    def fn(a, b):
        y = a @ b
        return y.t().relu(), y.sin(), (2 * y).cos(), y[1].exp(), y.add_(1).tanh(), y.abs()

    out, log = traffic(hp.shard(line(), None, None)(fn), a, b)
    assert_equal(out, fn(hp.gather(a), hp.gather(b)))
    assert kinds(log) == ["all_reduce"]


def test_a_pending_sum_meets_a_split_operand_by_reduce_scatter():
    _, log = traffic(torch.add, put(torch.ones(8), partial="x"), put(torch.ones(8), "x"))
    assert kinds(log) == ["reduce_scatter"]


def test_results_fall_as_they_are_but_a_scalar_is_reduced():
    rows, total = hp.shard(line(), P("x"), None)(lambda x: (x.sum(0), x.sum()))(torch.ones(8, 2))
    assert hp.layout_of(rows).spec == P(partial="x") and hp.layout_of(total).spec == P()


@pytest.mark.parametrize("spec", [None, MEGATRON])
def test_a_gradient_comes_in_its_inputs_layout_or_plain(spec):
    params, x = weights(), torch.randn(8, 8)
    want = torch.func.grad(loss)(params, x)
    mixed = {"up": params["up"].requires_grad_(), "down": put(params["down"].requires_grad_(), "x")}
    sharded = hp.shard(line(), (spec, P("x")), P())(loss)
    sharded(mixed, x).backward()
    by_autograd = dict(zip(mixed, torch.autograd.grad(sharded(mixed, x), list(mixed.values()))))
    for grads in ({k: p.grad for k, p in mixed.items()}, by_autograd, torch.func.grad(sharded)(mixed, x)):
        assert type(grads["up"]) is torch.Tensor and hp.layout_of(grads["down"]).spec == P("x")
        assert_equal(grads, want, rtol=1e-4, atol=1e-4)


def test_a_captured_plain_parameter_gets_a_plain_gradient():
    layer, x = torch.nn.Linear(3, 2), torch.randn(8, 3)
    for _ in range(2):
        layer(put(x, "x")).sum().backward()
    assert type(layer.weight.grad) is torch.Tensor
    torch.testing.assert_close(layer.weight.grad, 2 * x.sum(0).expand(2, 3))


class Largest(TorchDispatchMode):
    """The most elements in any plain tensor that owns its memory."""

    most = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if hp.ShardedTensor in types:
            return NotImplemented
        out = op(*args, **kwargs or {})
        self.most = max([self.most] + [t.untyped_storage().nbytes() // t.itemsize for t in hp.trees.tensors(out)])
        return out


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.mean(),
        lambda x: x.sum(1).sin().sum(),
        lambda x: x[3:9].sin().sum(),
        lambda x: x[5].sin().sum(),
        lambda x: x[:, 2].sum(),
        lambda x: F.embedding(torch.tensor([1, 60]), x).sin().sum(),
        lambda x: x[torch.tensor([1, 60])].sin().sum(),
    ],
)
@pytest.mark.parametrize("functional", [False, True])
def test_backward_builds_no_whole_tensor(fn, functional):
    plain = torch.randn(64, 8)
    x = put(plain.clone().requires_grad_(not functional), "x")
    with Largest() as watch:
        grad = hp.shard(line(), None, None)(torch.func.grad(fn))(x) if functional else torch.autograd.grad(fn(x), x)[0]
    assert watch.most < plain.numel() // 2
    assert_equal(grad, torch.func.grad(fn)(plain))


def test_strict_names_the_op_the_layout_the_line_and_the_remedy():
    fn = lambda x: x.cummax(1).values
    x = torch.randn(8, 16)
    with pytest.raises(ShardingError) as error:
        hp.shard(square(), P("x", "y"), None, strict=True)(fn)(x)
    for part in [
        "cummax needs dim 1 whole",
        "f32[8@x, 16@y]",
        "test_shard.py:",
        "all_gather over 'y' (128 B",
        "hp.reshard(x, P('x'))",
    ]:
        assert part in str(error.value)
    hp.shard(square(), P("x", "y"), None, strict=True, allow=("all_gather",))(fn)(x)
    asked = hp.shard(square(), P("x", "y"), P(), strict=True)(lambda x: (fn(hp.reshard(x, P("x"))), x.sum().item()))
    assert_equal(asked(x), (fn(x), x.sum().item()))
    assert_equal(fn(put(x, None, "x")), fn(x))  # the error has left nothing strict behind


def test_shard_refuses_what_does_not_fit():
    with pytest.raises(ShardingError, match=r"in_specs\[1\].*'z'"):
        hp.shard(line(), (P(), P("z")), None)
    with pytest.raises(ShardingError, match="2 entries.*1 positional"):
        hp.shard(line(), (P(), P()), None)(torch.sin)(torch.ones(2))
    with pytest.raises(ShardingError, match=r"result\[1\].*0 dims"):
        hp.shard(line(), P(), P("x"))(lambda x: (x, x.sum()))(torch.ones(2))
    with pytest.raises(ShardingError, match="allgather"):
        hp.shard(line(), None, None, strict=True, allow=("allgather",))


@pytest.mark.parametrize("by_closure", [False, True])
def test_a_moved_argument_that_would_miss_the_gradient_of_a_write_to_its_alias_is_refused(by_closure):
    x = put(torch.ones(4, 4, requires_grad=True), "x") * 1

    def fn(read, written):
        (x if by_closure else written).mul_(2)
        return read * 1

    sharded = hp.shard(line(), (P(None, "x"), P()), None)(fn)
    with torch.no_grad():
        assert_equal(sharded(x, x), torch.full((4, 4), 2.0))
    with pytest.raises(hp.ShardingError, match="gradient would miss that write"):
        sharded(x, x)
