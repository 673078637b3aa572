"""Each pass by itself: what it changes, what it must leave, and that the results stay."""

import pytest
import torch

import hp
from hp import P
from hp.graph import passes
from hp.graph.passes import packing
from hp.graph.passes.dead_work import drop_dead_work
from hp.graph.passes.packing import pack_reductions
from hp.graph.passes.reuse import reuse_moves
from hp.ops.factors import Steps
from tests.graph.graphs import assert_keeps_results, names, sent, traced
from tests.helpers import assert_equal, kinds, put, square


def rows(*shape):
    return put(torch.randn(shape or (8, 4)), "x")


def whole(x):
    return hp.reshard(x, P())


# Dead work


def test_an_unread_result_goes_with_its_collective():
    graph = assert_keeps_results(drop_dead_work, lambda x: (x.sum(0).exp(), x + 1)[1], rows())
    assert names(graph) == ["add"]


def test_an_op_that_takes_only_a_shape_keeps_nothing_alive():
    graph = assert_keeps_results(drop_dead_work, lambda x: torch.ones_like(x.softmax(0)), rows())
    assert names(graph) == ["ones_like"]


def test_a_blank_never_takes_the_place_of_a_tensor_that_is_still_read():
    def fn(x):
        y = x * 2
        return torch.zeros_like(y.detach()), y + 1

    assert names(assert_keeps_results(drop_dead_work, fn, rows())) == ["mul", "zeros_like", "add"]


def test_writes_to_inputs_and_draws_stay():
    def fn(x):
        x.t()[1:].add_(x.sum())
        torch.rand_like(x)
        return torch.rand_like(x)

    graph = assert_keeps_results(drop_dead_work, fn, rows())
    assert names(graph).count("rand_like") == 2 and sent(graph) == [("all_reduce", 1)]


def test_a_reduction_stays_without_the_op_that_first_asked_for_it():
    graph = assert_keeps_results(drop_dead_work, lambda x: ((y := x.sum(0)).exp(), y.sin())[1], rows())
    assert names(graph) == ["sum", "all_reduce", "sin"]


def test_a_mirror_that_an_unread_op_filled_is_still_filled():
    def fn(x):
        view = x.view(3, 8)  # there are fewer rows than ranks
        view.exp()
        return view.sin()

    assert len(sent(assert_keeps_results(drop_dead_work, fn, rows(8, 3)))) == 1


def test_a_missing_edge_is_an_error_and_no_wrong_answer():
    graph = traced(lambda x: (y := x + 1, y.zero_(), y + 1)[2], rows())
    graph.nodes[1].writes.clear()
    graph.nodes[1].results.clear()
    with pytest.raises(AssertionError, match="misses a use"):
        drop_dead_work(graph)


@pytest.mark.parametrize("gradient", ["torch.func", "autograd"])
def test_the_gradient_of_a_sum_of_means_takes_one_all_reduce(backend, gradient):
    def step(weights, x):
        loss = lambda weights: sum((x @ w).tanh().mean() for w in weights)
        if gradient == "torch.func":
            return torch.func.grad(loss)(weights)
        weights = [w.detach().requires_grad_() for w in weights]
        return list(torch.autograd.grad(loss(weights), weights))

    weights, x = [torch.randn(4, 3) for _ in range(5)], torch.randn(7, 4)
    jitted = hp.jit(hp.shard(hp.Mesh((4,), ("x",)), (P(), P("x")), P())(step))
    with hp.record() as log:
        grads = jitted(weights, x)
    assert kinds(log) == ["all_reduce"]
    assert_equal(grads, step(weights, x))


# Moves that are made twice


def test_neighbours_share_a_gather():
    graph = assert_keeps_results(reuse_moves, lambda x: [whole(x) + k for k in range(3)], rows())
    assert sent(graph) == [("all_gather", 1)]


def test_a_write_to_a_shared_gather_reaches_no_other_reader():
    graph = assert_keeps_results(reuse_moves, lambda x: (whole(x).zero_(), whole(x).mul_(2), whole(x)), rows())
    assert sent(graph) == [("all_gather", 1)]


@pytest.mark.parametrize(
    "between",
    [lambda x: x.t().add_(1), lambda x: [x + 1 for _ in range(40)], lambda x: x.view(2, 16).add_(1)],
    ids=["a write", "many ops", "a write through a mirror"],
)
def test_a_gather_is_made_again_after(between):
    fn = lambda x: (whole(x), between(x), whole(x))[::2]
    before = sent(traced(fn, rows()))
    assert sent(assert_keeps_results(reuse_moves, fn, rows()))[-1] == before[-1] == ("all_gather", 1)
    assert names(reuse_moves(traced(fn, rows())))[-2] == "all_gather"


def test_other_parts_of_a_tensor_share_no_gather():
    graph = assert_keeps_results(reuse_moves, lambda x: (whole(x[:, :2]), whole(x[:, 2:])), rows())
    assert sent(graph) == [("all_gather", 1)] * 2


# Packing


def test_sums_that_are_ready_together_travel_together():
    def fn(x):
        sums = [(x + k).sum(0) for k in range(3)]
        return [(2 * total[None]).exp() for total in sums]

    assert sent(assert_keeps_results(pack_reductions, fn, rows())) == [("all_reduce", 3)]


def test_a_reshard_waits_for_later_sums():
    graph = assert_keeps_results(pack_reductions, lambda x: [whole((x + k).sum(0)) for k in range(3)], rows())
    assert names(graph)[-4:] == ["all_reduce", *["hp.reshard"] * 3]


def test_a_sum_does_not_wait_past_a_write_to_its_terms():
    def fn(x):
        first = whole(terms := x.sum(0))
        terms.mul_(3)
        return first, whole(x.exp().sum(0))

    assert sent(assert_keeps_results(pack_reductions, fn, rows())) == [("all_reduce", 1)] * 2


def test_a_sum_that_needs_another_travels_after_it():
    graph = assert_keeps_results(pack_reductions, lambda x: whole((x * whole(x.sum(0))).sum(0)), rows())
    assert sent(graph) == [("all_reduce", 1)] * 2


def test_sums_over_two_axes_in_opposite_orders_make_no_cycle():
    def fn(x):
        a, b = x.sum(), (x + 1).sum()
        a, b = hp.reshard(a, P(partial="y")), hp.reshard(b, P(partial="x"))
        return whole(b), whole(a)

    mesh = square()
    assert_keeps_results(pack_reductions, hp.shard(mesh, None, None)(fn), put(torch.randn(4, 4), "x", "y", mesh=mesh))


def test_an_all_reduce_starts_as_soon_as_its_terms_are_there():
    graph = assert_keeps_results(pack_reductions, lambda x: (y := x.sum(0), x.sin(), y.exp()), rows())
    assert names(graph) == ["sum", "all_reduce", "sin", "exp"]


def test_a_bucket_has_one_dtype_and_a_bounded_size(monkeypatch):
    monkeypatch.setattr(packing, "BUCKET", 32)
    fn = lambda x: whole([y.sum(0) for y in (x, x + 1, x.double(), x + 2)])
    graph = assert_keeps_results(pack_reductions, fn, rows())
    assert sorted(sent(graph)) == [("all_reduce", 1), ("all_reduce", 1), ("all_reduce", 2)]


@pytest.mark.parametrize("change", passes.PASSES)
def test_a_pass_leaves_the_graph_that_it_was_given(change):
    graph = traced(lambda x: (x.cos(), whole(x), whole(x), whole([x.sum(0), x.exp().sum(0)]))[1:], rows())
    described = lambda graph: (repr(graph), [list(node.kernels) for node in graph.nodes])
    before = described(graph)
    assert described(change(graph)) != before == described(graph)


# Tensors that look alike to a pass, and are not


def test_rows_inside_shard_map_share_no_gather():
    both = lambda x: [hp.all_gather(row, "x") for row in x]
    fn = hp.shard_map(hp.Mesh((4,), ("x",)), P("x"), P())(both)
    assert sent(assert_keeps_results(reuse_moves, fn, rows())) == [("all_gather", 1)] * 2


def test_a_lazy_negation_shares_no_gather():
    fn = lambda x: (whole(x.imag), whole(x.conj().imag))
    assert_keeps_results(reuse_moves, fn, put(torch.randn(8, 2, dtype=torch.complex64), "x"))


def test_views_of_another_dtype_start_where_torchs_do():
    fn = lambda x: (whole(x[:, 2:].view(torch.int16)), whole(x.view(torch.int16)[:, 2:6]))
    assert_keeps_results(reuse_moves, fn, rows())
    assert rows()[:, 2:].view(torch.int16).storage_offset() == 4


def test_what_the_steps_of_an_op_have_moved_shares_no_gather():
    op = torch.library.custom_op("passes::twice", lambda x: 2 * x, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(lambda x: 2 * x)
    steps = lambda run, x: 2 * run.move(run.move(x, run.layout(x).permuted([1, 0])), run.layout(x).whole)
    hp.rule(op)(lambda x: Steps(steps))
    assert_keeps_results(reuse_moves, lambda x: (op(x[:, :4]), op(x[:, 4:])), rows(4, 8))


def test_arguments_that_share_memory_share_no_gather_since_they_may_lie_apart_next_time():
    x, both = rows(), hp.jit(lambda a, b: whole(a) - whole(b))
    for start in 0, 2:
        assert_equal(both(x[:, :2], x[:, start : start + 2]), hp.gather(x)[:, :2] - hp.gather(x)[:, start : start + 2])


def test_a_backward_gathers_once_what_neighbours_have_saved():
    def scaled(x, w):
        flat, copy = x.view(8, 4), w * 1
        copy.register_hook(lambda grad: grad * whole(flat).sum(0))
        return copy

    x, w = rows(8, 2, 2), put(torch.ones(4, requires_grad=True))
    out = hp.jit(lambda x, w: scaled(x, w) + scaled(x, w))(x, w)
    with hp.record() as log:
        out.backward(torch.ones_like(out))
    assert kinds(log) == ["all_gather"]
    assert_equal(w.grad, 2 * hp.gather(x).view(8, 4).sum(0))


# What some ranks do to their own shards


def gathers_around_a_write(x):
    before = whole(x)
    for shard in hp.local_shards(x):
        if shard.numel():
            shard.div_(shard.max())
    return before + whole(x)


def sums_around_a_write(x):
    terms, others = x.sum(0), x.exp().sum(0)
    first = whole(others)
    for coords, term in zip(hp.layout_of(x).mesh.local_coords, hp.local_shards(terms)):
        if coords["x"] == 0:
            term.add_(100)
    return first + whole(terms)


def reads_after_a_sharded_write(x):
    shards = hp.local_shards(y := x * 1)
    y.add_(x.sum())
    return shards[0] * 1 if shards[0].numel() else torch.zeros(())


@pytest.mark.parametrize("fn", [gathers_around_a_write, sums_around_a_write, reads_after_a_sharded_write])
def test_no_pass_decides_by_what_only_some_ranks_do_to_their_shards(backend, fn):
    x = torch.tensor([[1.0, 2.0], [3.0, 8.0]])
    assert_equal(hp.jit(fn)(put(x, "x")), hp.gather(fn(put(x, "x"))))


# Through jit, on real ranks too


def test_a_draw_takes_the_shape_of_a_tensor_that_nobody_reads(backend):
    fn, x = lambda x: torch.randn_like((x * 2).add_(x.sum(0))), torch.ones(2, 3)
    torch.manual_seed(0)
    got = hp.jit(fn)(put(x, "x"))
    torch.manual_seed(0)
    assert_equal(got, fn(x))


def test_a_sum_of_a_sum_is_not_packed_with_itself(backend):
    twice = hp.shard_map(hp.Mesh((4,), ("x",)), P("x"), P())(lambda x: hp.psum(hp.psum(x, "x"), "x"))
    assert hp.jit(twice)(torch.arange(4.0)).tolist() == [24.0]


def test_each_result_of_a_bucket_starts_its_own_memory(backend):
    def fn(x):
        a, b = whole([x.sum(0), (x * 10).sum(0)])
        return a + 1, b.as_strided((2,), (1,), 1) * 1, hp.gather(b)

    x = torch.arange(8.0).view(2, 4)
    got = hp.jit(fn)(put(x, "x"))
    assert_equal(got, fn(x))
    assert got[2].storage_offset() == 0


def test_an_unread_op_goes_though_it_was_the_first_to_read_a_mirror():
    def fn(x):
        view = x.view(3, 8)
        view + x.sum()
        return view * 1

    assert sent(assert_keeps_results(drop_dead_work, fn, rows(8, 3))) == [("all_gather", 1)]


def test_a_long_chain_of_scalings_comes_forward():
    def fn(x):
        total, other = x.sum(0), x.sin()
        for _ in range(1200):
            total = -total
        return whole(total), other

    graph = pack_reductions(traced(fn, put(torch.ones(2, 2), "x", mesh=hp.Mesh((2,), ("x",)))))
    assert names(graph)[-3:] == ["all_reduce", "sin", "hp.reshard"]


def test_pinned_nodes_depend_on_each_other():
    first, second = (graph := traced(lambda x: (torch.rand_like(x), torch.rand_like(x)), rows())).nodes
    assert first in graph.dependencies()[second]


def test_a_plain_op_of_one_ranks_own_changes_no_order_of_collectives():
    def order(logs):
        def fn(x):
            hp.local_shards(largest := x.amax(0))
            total = x.sum(0)
            if logs:
                torch.ones(1)
            return whole(largest), whole(total)

        return [node.op.hops[0].reduction for node in pack_reductions(traced(fn, rows())).nodes if node.collective]

    assert order(logs=True) == order(logs=False)
