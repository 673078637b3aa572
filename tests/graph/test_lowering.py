"""The rewrites of one rank's program, and the model of memory."""

import torch

import hp
from hp import P
from hp.graph import lowering, memory
from hp.graph.lowering import fuse, overlap, simplify
from hp.graph.program import Exchange
from tests.graph.graphs import run, traced
from tests.helpers import put


def rewritten(rewrite, fn, *args):
    """The names of the kernels afterwards. The results must not change."""
    before = lowering.lower(traced(fn, *args))
    after = simplify.prune(rewrite(before))
    torch.testing.assert_close(*(run(program, *(x.clone() for x in args)) for program in (after, before)))
    return names(after)


def names(program):
    return ["start" if isinstance(k.target, Exchange) else k.target.__name__.partition(".")[0] for k in program.kernels]


def test_lowering_drops_unused_kernels_but_no_collective():
    assert rewritten(lambda program: program, lambda x: (x.sin(), x.cos())[1], torch.randn(3)) == ["cos"]
    found = rewritten(lambda program: program, lambda x: (x.sum(0).exp(), x)[1], put(torch.randn(4, 2), "x"))
    assert found == ["sum"] * 4 + ["start"]


def test_folding_drops_repeated_work_idle_views_and_needless_copies():
    fn = lambda x: x.sin().t().t().clone() + x.sin()
    assert rewritten(simplify.fold, fn, torch.randn(3, 2)) == ["sin", "add"]


def test_folding_repeats_work_after_a_write_and_keeps_results_apart():
    assert rewritten(simplify.fold, lambda x: x.sin() + x.neg_().sin(), torch.randn(3)).count("sin") == 2
    assert rewritten(simplify.fold, lambda x: (x.sin(), x.sin(), x.clone()), torch.randn(3)) == ["sin", "sin", "clone"]


def test_a_product_and_a_sum_are_fused():
    assert rewritten(fuse.fuse, lambda x: x + x @ x, torch.randn(3, 3)) == ["addmm"]


def test_only_memory_that_nothing_needs_is_written_over():
    fn = lambda x: (y := x.sin()).cos().exp() * y
    assert rewritten(fuse.reuse_memory, fn, torch.randn(3)) == ["sin", "cos", "exp_", "mul_"]


def test_a_collective_is_waited_for_by_its_first_reader():
    def fn(x, y):
        total = hp.reshard(x.sum(0), P())
        return y.sin(), total.exp()

    program = simplify.fold(lowering.lower(traced(fn, put(torch.ones(4, 2), "x"), torch.ones(2))))
    assert names(overlap.await_late(program))[4:] == ["start", "sin", "wait", "exp"]


def test_a_replay_frees_each_tensor_at_its_last_use():
    program = lowering.lower(traced(lambda x: x.sin().cos().exp().tanh(), torch.ones(100)))
    assert memory.peak_bytes(program, [{}]) == 5 * 400
    assert memory.peak_bytes(memory.with_frees(program), [{}]) == 3 * 400


def test_a_rank_is_charged_for_its_own_shards_only():
    x = put(torch.ones(10, 10), hp.Ragged("x", (1, 6, 3, 0)))
    program = lowering.lower(traced(torch.sin, x))
    assert [memory.peak_bytes(program, [{"x": index}]) for index in range(4)] == [80, 480, 240, 0]


def test_explain_gives_a_jitted_call_the_memory_and_the_collectives_of_its_program():
    jitted = hp.jit(lambda x: hp.reshard([x.sin().cos().sum(0), x.exp().sum(0)], P()))
    x = put(torch.ones(8, 100), "x")
    replay, report = jitted.program(x).forward, hp.explain(jitted, x)
    program = memory.with_frees(lowering.for_replay(replay.program))
    assert report.peak_bytes == memory.peak_bytes(program, hp.layout_of(x).mesh.local_coords)
    assert [(c.kind, c.nbytes) for c in report.collectives] == [(c.kind, c.nbytes) for c in replay.collectives]
    assert len(report.collectives) == 1


def test_explain_counts_the_move_that_fills_a_jitted_calls_result():
    jitted, x = hp.jit(lambda x: (x + 1).view(3, 8)), put(torch.ones(8, 3), "x")
    assert [c.kind for c in hp.explain(jitted, x).collectives] == [c.kind for c in jitted.program(x).graph.collectives]
    assert len(jitted.program(x).graph.collectives) == 1
