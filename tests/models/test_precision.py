"""`param_dtype` and `reduce_dtype`, against plain torch on each rank's rows."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hp
from hp import P
from tests.helpers import assert_equal, kinds, line, traffic

BF16, F32 = torch.bfloat16, torch.float32
WAYS = {
    "eager": lambda model: lambda x: model(x).sum().backward(),
    "jit": lambda model: (lambda jitted: lambda x: jitted(x).sum().backward())(hp.jit(model)),
    "step": lambda model: hp.jit(lambda x: model(x).sum().backward()),
}


def network():
    return nn.Sequential(nn.Linear(8, 12, bias=False), nn.Tanh(), nn.Linear(12, 4, bias=False))


def summed_in_float32(plain, x):
    """Each rank's gradients in bfloat16, added up without rounding."""
    low = copy.deepcopy(plain).to(BF16)
    terms = [torch.autograd.grad(low(rows.to(BF16)).sum(), list(low.parameters())) for rows in x.chunk(4)]
    return [sum(term.float() for term in of_one) for of_one in zip(*terms)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("splits", [True, False], ids=["fsdp", "data"])
@pytest.mark.parametrize("cast_by", ["param_dtype", "autocast"])
def test_gradients_are_summed_in_reduce_dtype(backend, cast_by, splits, way):
    plain, x = network(), torch.randn(8, 8)
    options = {"reduce_dtype": F32, "param_dtype": BF16 if cast_by == "param_dtype" else None}
    model = hp.distribute_module(copy.deepcopy(plain), line(), hp.fsdp(plain, "x") if splits else {}, **options)
    with torch.autocast("cpu", enabled=cast_by == "autocast"):
        WAYS[way](model)(hp.distribute(x, line(), P("x")))
    assert_equal([p.grad for p in model.parameters()], summed_in_float32(plain, x), rtol=1e-6, atol=1e-6)
    assert all(type(model[0].weight) is type(p) and p.dtype == F32 for p in model.parameters())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(
    "param_dtype, reduce_dtype, shares", [(BF16, None, (0.5, 0.5)), (BF16, F32, (0.5, 1)), (None, BF16, (1, 0.5))]
)
def test_what_travels_has_those_dtypes(param_dtype, reduce_dtype, shares, accumulates, way):
    def sent(**options):
        model = hp.distribute_module(network(), line(), {"weight": P("x")}, **options)
        run, x = WAYS[way](model), hp.distribute(torch.randn(8, 8), line(), P("x"))
        run(x), model.zero_grad()
        with hp.record() as log:
            with hp.no_sync():
                accumulates and run(x)
            run(x)
        return [sum(c.nbytes for c in log.collectives if c.kind == kind) for kind in ("all_gather", "reduce_scatter")]

    assert sent(param_dtype=param_dtype, reduce_dtype=reduce_dtype) == [n * s for n, s in zip(sent(), shares)]


class Borrowing(nn.Module):
    """It uses a child's weight itself, and computes that again in backward."""

    def __init__(self):
        super().__init__()
        self.child, self.attention = nn.Linear(8, 8), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        assert all(p.dtype == BF16 for p in self.parameters())
        x = checkpoint(lambda x: (x @ self.child.weight).tanh(), x, use_reentrant=False)
        return self.attention(x, x, self.child(x))[0]


@pytest.mark.parametrize("way", WAYS)
def test_every_use_of_a_parameter_sees_its_cast(way):
    plain, x = Borrowing(), torch.randn(4, 3, 8)
    model = hp.distribute_module(copy.deepcopy(plain), line(), hp.fsdp(plain, "x"), param_dtype=BF16)
    WAYS[way](model)(hp.distribute(x, line(), P("x")))
    plain.to(BF16)(x.to(BF16)).sum().backward()
    assert_equal(
        [p.grad for p in model.parameters()], [p.grad.float() for p in plain.parameters()], rtol=0.05, atol=0.1
    )
    assert model.child(x.to(BF16)).dtype == BF16 and model.child.weight.dtype == F32


def test_torch_func_and_copies_keep_the_precision():
    plain, x = network(), torch.randn(8, 8)
    model = copy.deepcopy(
        hp.distribute_module(copy.deepcopy(plain), line(), hp.fsdp(plain, "x"), param_dtype=BF16, reduce_dtype=F32)
    )
    loss = lambda params: torch.func.functional_call(model, params, hp.distribute(x, line(), P("x"))).sum()
    got = torch.func.grad(loss)(dict(model.named_parameters()))
    assert_equal(list(got.values()), summed_in_float32(plain, x), rtol=1e-6, atol=1e-6)


def test_after_an_interrupt_the_parameters_are_the_real_ones():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = hp.distribute_module(network(), line(), {}, param_dtype=BF16)
    weight = model[0].weight
    model[2].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(2, 8))
    assert model[0].weight is weight and next(model.parameters()) is weight


def test_a_write_to_a_cast_is_an_error():
    model = hp.distribute_module(network(), line(), {}, param_dtype=BF16)
    model[0].register_forward_pre_hook(lambda layer, args: (args[0] + layer.weight.data.clamp_(0, 1)[0],))
    with pytest.raises(hp.ShardingError, match="writes to its parameter 'weight'"):
        model(torch.ones(2, 8))


@pytest.mark.parametrize("dtype", ["bf16", torch.int8])
def test_a_bad_dtype_is_refused_before_anything_changes(dtype):
    with pytest.raises(hp.ShardingError, match="param_dtype=.* is no dtype"):
        hp.distribute_module(model := network(), line(), {}, param_dtype=dtype)
    assert type(model[0].weight) is nn.Parameter


def test_a_norm_does_not_widen_the_all_reduce_before_it():
    x, w = hp.distribute((torch.ones(4, 8, dtype=BF16), torch.ones(8, 16, dtype=BF16)), line(), (P(None, "x"), P("x")))
    _, log = traffic(lambda: (y := x @ w).float().pow(2).mean(-1, keepdim=True) + y)
    assert kinds(log) == ["all_reduce"] and log.collectives[0].nbytes == 2 * 3 * (4 * 16 * 2) // 4


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_outside_the_module_sees_the_parameter_itself_both_times(reentrant):
    plain, x = network(), torch.randn(8, 12, requires_grad=True)
    model = hp.distribute_module(copy.deepcopy(plain), line(), {}, param_dtype=BF16)
    model(torch.ones(2, 8))
    for module in (model, plain):
        loss = lambda x, head=module[2]: (x.to(head.weight.dtype) @ head.weight.T).float().square().sum()
        checkpoint(loss, x, use_reentrant=reentrant).backward()
    assert_equal(model[2].weight.grad, plain[2].weight.grad)


def test_a_forward_may_clip_its_own_gradients_but_not_keep_a_cast():
    class Learner(nn.Linear):
        def forward(self, x, keeps=False):
            self.kept = vars(self).get("kept", [self.weight]) if keeps else [self.weight]
            (x @ self.kept[0].T).sum().backward()
            return nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    model = hp.distribute_module(Learner(4, 1, bias=False), line(), {}, param_dtype=BF16)
    assert_equal((model(torch.ones(2, 4)), model.weight.grad), (torch.tensor(4.0), torch.full((1, 4), 0.5)))
    model.weight.data.add_(1)
    with pytest.raises(hp.ShardingError, match="an earlier forward has kept"):
        model(torch.ones(2, 4), keeps=True)


def test_a_batch_norm_and_a_later_hook_work():
    plain, x = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)), torch.randn(8, 8)
    model = hp.distribute_module(copy.deepcopy(plain), line(), hp.fsdp(plain, "x"), param_dtype=BF16)
    for module in (model, plain):
        module.register_forward_hook(lambda module, _, out: out @ module[0].weight)
    assert_equal(model(hp.distribute(x, line(), P("x"))).float(), plain(x), rtol=0.05, atol=0.05)


@pytest.mark.filterwarnings("ignore")
def test_torch_compile_is_refused():
    model = hp.distribute_module(network(), line(), {}, param_dtype=BF16)
    with pytest.raises(hp.ShardingError, match="Use hp.jit"):
        torch.compile(model, backend="eager")(torch.ones(2, 8))


def test_a_norm_of_a_narrower_input_can_be_traced():
    norm, x = nn.LayerNorm(13), torch.randn(9, 13).to(BF16)
    assert_equal(hp.jit(norm)(hp.distribute(x, line(), P("x"))), norm(x))


def test_a_parameter_that_replaces_another_is_gathered_with_its_layer():
    def gathers_after_swapping(**options):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2)))
        hp.distribute_module(model, line(), hp.fsdp(model, "x"), **options)
        model[0][1].weight = nn.Parameter(hp.distribute(torch.randn(8, 8), line(), P("x")))
        return kinds(traffic(model, hp.distribute(torch.randn(8, 8), line(), P("x")))[1])

    assert gathers_after_swapping(param_dtype=BF16) == gathers_after_swapping() == ["all_gather"] * 2
