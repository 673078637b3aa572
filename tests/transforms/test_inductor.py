"""`compile=True` gives torch's answer where Inductor by itself would give another, or none."""

import contextlib
import copy
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import hp
from hp import P
from hp.compat import private
from hp.graph.executors import inductor
from hp.runtime import adjacent
from hp.transforms.jit import jitted
from tests.helpers import assert_equal, put, square

compiled = hp.jit(compile=True)


def write_over_what_is_read(a, b, c, d, e, f):
    order = torch.tensor([1, 2, 0])
    a[:, 1:] = a[:, :-1].clone()
    b[:, order] = b.clone()
    c.index_add_(1, order, c.clone())
    d[:, 1] = d[:, :, 0].clone()
    e[:, 1:, 1:] = e.split(2, 1)[0][..., :2].clone()
    doubled = f * 2
    return doubled.index_add(1, order, doubled.mT)


@pytest.mark.filterwarnings("error:hp.jit")
@pytest.mark.parametrize("spec", [P(), P("x")])
def test_a_write_reads_the_old_values_of_its_destination(spec):
    plain, mesh = list(torch.randn(6, 4, 3, 3).unbind()), hp.Mesh((2,), ("x",))
    sharded = [put(x.clone(), *spec, mesh=mesh) for x in plain]
    assert_equal(compiled(write_over_what_is_read)(*sharded), write_over_what_is_read(*plain))
    assert_equal(sharded, plain)


def equal_results(x):
    filled = F.embedding(torch.tensor([1, 3, 2]), x).fill_(-1.5)
    filled.masked_fill_(filled > 0.1, 3.0)
    copy = filled.tril().copy_(filled)
    return filled, copy, copy[0], x.sin().copy_(x), x.cos(), x.cos() * 1


def views_of_a_written_base(x):
    base = torch.ones(6) @ torch.arange(30.0).cos().view(6, 5)
    windows, copy = base.unfold(0, 1, 3), torch.stack([base, base]).unbind(0)[1]
    return windows, base.lerp_(copy, copy).unfold(0, 3, 2)


@pytest.mark.filterwarnings("error:hp.jit")
@pytest.mark.parametrize("fn, spec", [(equal_results, P("x")), (views_of_a_written_base, P())])
def test_results_share_memory_just_where_torchs_do(fn, spec):
    staged = compiled(fn)
    for _ in range(3):
        plain = torch.randn(4, 3)
        sharded = put(plain.clone(), *spec, mesh=hp.Mesh((2,), ("x",)))
        got, want = staged(sharded), fn(plain)
        for k, result in [*enumerate(got), *enumerate(want)]:
            result[0].add_(k + 1)
        assert_equal((got, sharded), (want, plain))


def draws(x, y):
    y.index_copy_(1, torch.tensor([0]), F.dropout(x, 0.3).flatten()[:4].reshape(4, 1).clone())
    torch.rand(3)  # unused, but it moves the generator
    return F.dropout(x, 0.5).flatten(), torch.randn_like(x).flatten(), *torch.native_dropout(x, 0.5, True)


@pytest.mark.filterwarnings("error:hp.jit")
@pytest.mark.parametrize("spec", [P(), P(None, "x")])
def test_draws_on_a_transposed_tensor_are_torchs(spec):
    staged, mesh = compiled(draws), hp.Mesh((2,), ("x",))
    for seed in range(3):
        x, y = torch.randn(4, 4), torch.randn(4, 4)
        sharded = put(x, *spec, mesh=mesh).T, put(y.clone(), mesh=mesh)
        got, want = ((torch.manual_seed(seed), fn(*args))[1] for fn, args in [(staged, sharded), (draws, (x.T, y))])
        assert_equal((got, sharded[1]), (want, y))


@pytest.mark.filterwarnings("error:hp.jit")
def test_a_loss_on_a_rank_with_no_classes():
    fn, x = lambda x: F.cross_entropy(x, torch.tensor([2, 1, 1, 6, 6, 3])), torch.randn(6, 7)
    assert_equal(compiled(fn)(put(x, None, hp.Ragged("x", (3, 0, 4, 0)))), fn(x))


@pytest.mark.filterwarnings("ignore:hp.jit replays")
@pytest.mark.parametrize("read", [lambda y: y.view(-1), lambda y: y.as_strided((4,), (2,))], ids=["view", "as_strided"])
def test_a_written_tensor_keeps_its_strides(read):
    fn, x = lambda x: read((x @ x).lerp_(x.T, -x.T)) * 2, torch.randn(3, 3)
    assert_equal(compiled(fn)(put(x)), fn(x))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("error:hp.jit")
def test_adding_transposed_rows(two_threads):
    fn = lambda x: torch.ops.aten.unfold_backward(x, [5, 8], 0, 3, 3)
    x = torch.randn(1, 8, 3).double()
    assert_equal(compiled(fn)(put(x)), fn(x))


@pytest.mark.filterwarnings("error:hp.jit")
def test_adding_rows_into_a_shard_of_one_row(two_threads):
    fn = lambda x: x.index_add(0, torch.tensor([1, 1, 1]), torch.arange(3.0).double().cos())
    x = torch.randn(4).double()
    assert_equal(compiled(fn)(put(x, "x")), fn(x))


def test_a_rank_whose_compiler_fails_replays_and_keeps_in_step(backend):
    mesh, fn = square(), lambda x, w: (x @ w).relu()
    x, w = torch.randn(6, 8), torch.randn(8, 4)
    staged = compiled(hp.shard(mesh, (P("x", "y"), P("y")), P("x"))(fn))
    failure = RuntimeError("no compiler")
    with contextlib.ExitStack() as stack:
        if mesh.is_main:
            stack.enter_context(mock.patch.object(private, "inductor", side_effect=failure))
            stack.enter_context(pytest.warns(UserWarning, match="Inductor failed: no compiler"))
        assert_equal([staged(x, w) for _ in range(3)], [fn(x, w)] * 3)


def test_an_error_of_hp_while_it_prepares_the_graph_is_not_blamed_on_inductor():
    failure = hp.ShardingError("a rank never came to make the group")
    staged, x = compiled(lambda x: x.relu() + 1), put(torch.randn(6, 8), "x")
    with (
        mock.patch.object(inductor, "_graph", side_effect=failure),
        pytest.raises(hp.ShardingError, match="never came"),
    ):
        for _ in range(3):
            staged(x)


class Projections(torch.nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.q, self.k, self.v, self.out = (torch.nn.Linear(8, width, bias=bias) for width in (8, 4, 4, 8))

    def forward(self, x):
        v, q, k = self.v(x), self.q(x), self.k(x)
        return self.out(q.view(-1, 8).sin() * torch.cat([k, v], -1))


@pytest.mark.filterwarnings("error:hp.jit")
@pytest.mark.parametrize("bias", [False, True])
def test_matmuls_that_share_an_input_run_as_one_on_the_weights_themselves(bias):
    plain, x = Projections(bias), torch.randn(5, 8)
    model = hp.distribute_module(copy.deepcopy(plain), hp.Mesh((2,), ("x",)), {r"^[qkv]\.": P("x")})
    staged, cat = compiled(model), mock.Mock(wraps=torch.cat)
    products = lambda text: len(re.findall(r"= aten\.(add)?mm\.", text.partition("def backward")[0]))
    assert products(str(staged.program(x))) == products(str(hp.jit(model).program(x))) - 2 * 2  # on each of two ranks
    for step in range(3):
        with mock.patch.object(adjacent, "torch", mock.Mock(cat=cat)):
            staged(x).square().sum().backward()
        plain(x).square().sum().backward()
        assert_equal([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
        assert cat.called == (step == 2)
        for module in (model, plain):
            module.q.weight.data.mul_(0.5)
            if step == 1:  # it no longer lies beside the others
                module.k.weight.data = module.k.weight.data + 1


@pytest.mark.parametrize("kind", ["all_reduce", "all_gather"])
def test_a_compiled_collective_overlaps_with_other_work(gloo, kind):
    def fn(x, w, other):
        moved = hp.reshard(x @ w if kind == "all_reduce" else w, P())
        return (other @ other).sum() * moved

    plain = torch.randn(4, 8), torch.randn(8, 4), torch.randn(3, 3)
    sharded, staged = (put(plain[0], None, "x"), put(plain[1], "x"), put(plain[2])), compiled(fn)
    assert_equal(staged(*sharded), fn(*plain))
    with torch.profiler.profile(record_shapes=True) as profile:
        staged(*sharded)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    is_its_own = lambda name: name.startswith("_c10d_functional::") or name == "hp::as_it_is"
    order = [
        e.name
        for e in events
        if (is_its_own(e.name) and not (e.cpu_parent and is_its_own(e.cpu_parent.name)))
        or (e.name == "aten::mm" and e.input_shapes[0] == [3, 3])
    ]
    assert len(order) == 3 and order[1] == "aten::mm"


def test_a_function_is_compiled_only_so_often(monkeypatch):
    built = mock.Mock(return_value=None)
    monkeypatch.setattr(inductor, "build", built)
    monkeypatch.setattr(jitted, "MOST_TRACES", 2)
    staged = compiled(lambda x: x + 1)
    with pytest.warns(UserWarning, match="without compiling"):
        for size in range(1, 6):
            assert_equal(staged(put(torch.zeros(size), "x")), torch.ones(size))
    assert built.call_count == 2
