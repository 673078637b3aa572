"""A write happens once, reaches every alias, and is seen by autograd and by whatever hp remembers."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import hp
from hp import P
from hp.errors import FallbackWarning
from hp.runtime import record
from tests.helpers import assert_equal, kinds, line, put, square

STAGES = {"eager": lambda fn: fn, "jit": hp.jit}
PENDING_WRITES = {
    "mul_": lambda y: y.mul_(0.5),
    "neg_": lambda y: y.neg_(),
    "add_": lambda y: y.add_(y),
    "through a view": lambda y: y.t().div_(4),
    "foreach": lambda y: torch._foreach_mul_([y], 0.5),
}


@pytest.mark.parametrize("name", PENDING_WRITES)
@pytest.mark.parametrize("shape", [(4, 1), (1, 4), (2, 2)])
def test_a_write_to_a_pending_sum_that_has_been_read_happens_once(backend, shape, name):
    mesh, x, w = hp.Mesh(shape, ("dp", "tp")), torch.randn(5, 4), torch.randn(4, 3)
    want, got = x @ w, put(x, "dp", "tp", mesh=mesh) @ put(w, "tp", mesh=mesh)
    assert hp.layout_of(got).pending
    for _ in range(2):
        assert_equal(got.relu(), want.relu())
        PENDING_WRITES[name](want), PENDING_WRITES[name](got)
        assert_equal(got, want)


@pytest.mark.parametrize("shape", [(4, 1), (2, 2)])
def test_a_mirror_of_a_pending_sum_forgets_its_total_when_the_base_is_written(backend, shape):
    def fn(x):
        windows = x.unfold(0, 3, 3)
        windows.clamp_(max=4)
        x.mul_(2)
        return (windows * 3).relu()

    x = torch.arange(12.0)
    sharded = put(
        x, hp.Ragged("x", sizes=(5, 3, 2, 2) if shape[0] == 4 else (5, 7)), partial="y", mesh=hp.Mesh(shape, ("x", "y"))
    )
    assert_equal(fn(sharded), fn(x))


LIST_WRITES = {
    "mul_": lambda xs: torch._foreach_mul_(xs, 3.0),
    "add_": lambda xs: torch._foreach_add_(xs, [torch.ones(x.shape) for x in xs]),
    "zero_": torch._foreach_zero_,
}


@pytest.mark.parametrize("name", LIST_WRITES)
@pytest.mark.parametrize("spec", [P(), P("x"), P(partial="x")])
def test_backward_refuses_a_saved_tensor_that_a_list_op_wrote(backend, spec, name):
    for place in (lambda x, spec: x, lambda x, spec: hp.distribute(x, line(), spec)):
        w, other = place(torch.randn(4, 4), spec).requires_grad_(), place(torch.randn(4, 4), P(None, "x"))
        loss, before = w.sin().sum(), (other._version, w._version)
        with torch.no_grad():
            LIST_WRITES[name]([other, w])
        assert (other._version, w._version) == (before[0] + 1, before[1] + 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "x")])
def test_the_gradient_of_a_view_follows_a_list_op_on_its_base(backend, spec):
    x = hp.distribute(torch.ones(4, 4), line(), spec).requires_grad_()
    y = x * 1
    row = y[0]
    torch._foreach_mul_([y], 3.0)
    row.sum().backward()
    assert_equal(x.grad, torch.tensor([3.0, 0, 0, 0])[:, None].expand(4, 4))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t()], ids=["itself", "transposed"])
def test_a_tensor_handed_back_and_forth_frees_old_copies_and_stays_an_alias(view):
    by_rows, by_columns = (hp.shard(line(), spec, None)(view) for spec in (P("x"), P(None, "x")))
    first = put(torch.zeros(4, 4), "x")
    state, copies = first, []
    for _ in range(60):
        state = (by_rows if hp.layout_of(state).spec != P("x") else by_columns)(state)
        copies.append(weakref.ref(state._value.memory))
    gc.collect()
    assert sum(copy() is not None for copy in copies) <= 4
    first[0, 1] = 2
    state[2] += 1
    want = torch.zeros(4, 4)
    want[0, 1], want[2] = 2, 1
    assert_equal((first, state), (want, want))


def test_a_result_that_shard_returns_twice_is_one_tensor(backend):
    loss, log = hp.shard(line(), P("x"), None)(lambda x: (total := x.sum(), {"loss": total}))(torch.ones(4))
    loss /= 2
    assert log["loss"] is loss and loss.item() == 2


def test_an_element_of_a_pending_argument_that_shard_returns_stays_a_view(backend):
    x = put(torch.ones(4, 3), "x").sum(0)
    first = hp.shard(line(), None, None)(lambda x: x[0])(x)
    assert first.item() == 4
    x.zero_()
    assert first.item() == 0


@pytest.mark.filterwarnings("ignore::hp.errors.FallbackWarning")
def test_a_write_through_part_of_an_expanded_tensor_reaches_the_base(backend):
    plain = torch.arange(16.0).view(4, 4)
    x = put(plain, None, "x")
    for base in (plain, x):
        base.unsqueeze(1).expand(4, 3, 4)[0].diagonal(-1).fill_(-2)
    assert_equal(x, plain)


def test_as_strided_on_a_split_tensor_is_a_fallback(monkeypatch):
    monkeypatch.setattr(record, "_warned", set())
    plain = torch.arange(16.0).view(4, 4)
    split, whole = put(plain, "x"), put(plain)
    with hp.record() as log, pytest.warns(FallbackWarning, match="as_strided"):
        views = [x.as_strided((3, 2), (5, 1), 1) * 1 for x in (split, whole)]
    assert (log.fallbacks, kinds(log)) == (["aten.as_strided.default"], ["all_gather"])
    assert_equal(views, [plain.as_strided((3, 2), (5, 1), 1)] * 2)


@pytest.mark.filterwarnings("ignore::hp.errors.FallbackWarning")
def test_strict_refuses_a_view_without_a_rule_only_if_it_is_read():
    strict, x = hp.shard(line(), None, None, strict=True), put(torch.arange(8.0), "x")
    assert strict(lambda x: x.as_strided((2,), (3,)).shape)(x) == (2,)
    with pytest.raises(hp.ShardingError, match="forbids the all_gather"):
        strict(lambda x: x.as_strided((2,), (3,)) * 1)(x)


def test_a_draw_does_not_depend_on_how_the_shards_lie_in_memory(backend):
    mesh, term = square(), torch.randn(5, 3).t()
    x = hp.from_local([term] * len(mesh.local_coords), hp.Layout(mesh, (3, 5), P(partial="x")))
    for _ in range(2):  # an op's second call takes a shortcut
        torch.manual_seed(1)
        want = F.dropout(2 * term.contiguous())
        torch.manual_seed(1)
        assert_equal(F.dropout(x), want)


def test_a_draw_into_a_row_that_has_been_fetched_is_made_once(backend):
    def fn(x):
        torch.manual_seed(1)
        row = x[1]
        before = row * 1
        row.uniform_()
        return before, row * 1, x, torch.rand(())

    assert_equal(fn(put(torch.zeros(4, 3), "x")), fn(torch.zeros(4, 3)))


def test_a_row_may_be_added_to_its_own_mirror(backend):
    row = put(torch.ones(4, 3), "x")[1]
    mirror = hp.shard(line(), P(), None)(lambda x: x)(row)
    assert_equal(row.relu(), torch.ones(3))
    row.add_(mirror)
    assert_equal((row.relu(), mirror), (torch.full((3,), 2.0),) * 2)


@pytest.mark.parametrize("stage", STAGES)
def test_an_expanded_row_that_shard_returns_is_still_expanded(backend, stage):
    fn, plain = lambda x: x[2].expand(2, 3), torch.arange(12.0).view(4, 3)
    x, sharded = put(plain, "x"), STAGES[stage](hp.shard(line(), None, None)(fn))
    for _ in range(3):
        want, got = fn(plain), sharded(x)
        assert got.stride() == want.stride()
        want[1].mul_(2), got[1].mul_(2)
        assert_equal((got, x), (want, plain))
        plain.add_(1), x.add_(1)
        assert_equal(got, want)
        with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
            got.add_(1)


ALIASED_LISTS = {
    "a row twice": lambda x: torch._foreach_mul_([x[1], x[1]], [2.0, 3.0]),
    "a row and its base": lambda x: torch._foreach_add_([x[1], x], 1),
    "a mirror and its base": lambda x: torch._foreach_add_([x, x.view(-1).unfold(0, 2, 5)], 1),
    "a mirror twice": lambda x: torch._foreach_add_([x.view(-1).unfold(0, 2, 5), x.view(-1).unfold(0, 2, 5)], 1),
    "a row that an earlier item wrote": lambda x: torch._foreach_add_([x[0], x[1]], [x[3], x[0]]),
}


@pytest.mark.filterwarnings("ignore::hp.errors.FallbackWarning")
@pytest.mark.parametrize("name", ALIASED_LISTS)
@pytest.mark.parametrize("stage", STAGES)
def test_a_list_op_writes_aliases_in_order(backend, stage, name):
    plain = torch.arange(12.0).view(4, 3)
    x, fn = put(plain, "x"), STAGES[stage](ALIASED_LISTS[name])
    for _ in range(3):
        ALIASED_LISTS[name](plain), fn(x)
        assert_equal(x, plain)


def test_a_list_op_with_a_tensor_of_scalars_writes_aliases_in_order():
    plain = torch.arange(12.0).view(4, 3)
    sharded = put(plain, "x")
    for x in (plain, sharded):
        torch._foreach_addcmul_([x[0], x[0]], [x[1], x[2]], [x[2], x[3]], torch.tensor([1.0, 2.0]))
    assert_equal(sharded, plain)
