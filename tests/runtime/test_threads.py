"""What `record`, `strict`, `no_sync`, `shard` and `shard_map` set holds for the calling thread, and for no other."""

import concurrent.futures
import contextlib
import sys
import threading

import pytest
import torch

import hp
from hp import P
from hp.compat import private
from tests.helpers import assert_equal, kinds, line, put

WAIT = 60  # seconds, which only a broken test waits for


def elsewhere(fn):
    """`fn()` in a new thread, while this one waits."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result(WAIT)


def strictly(fn):
    return hp.shard(line(), None, None, strict=True)(fn)


def load():
    """What a loader does: it places a batch, and an op on that needs an all_gather."""
    batch = hp.distribute(torch.arange(8.0), line(), P("x"))
    return batch.cummax(0).values.tolist()


LOADED = list(range(8))


@contextlib.contextmanager
def held_open(run):
    """Another thread is inside `run(pause)` until the block ends, or until the function that is yielded is called."""
    inside, go_on = threading.Event(), threading.Event()

    def pause():
        inside.set()
        assert go_on.wait(WAIT)

    def finish():
        go_on.set()
        return future.result(WAIT)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(run, pause)
        try:
            assert inside.wait(WAIT)
            yield finish
        finally:
            finish()


def test_a_log_lists_only_its_own_threads_traffic(backend):
    def loader():
        with hp.record() as log:
            assert load() == LOADED
        return kinds(log)

    with hp.record() as log:
        assert elsewhere(load) == LOADED
        theirs = elsewhere(loader)
        put(torch.ones(8), "x").sum()
    assert kinds(log) == ["all_reduce"] and set(theirs) == {"all_gather"}


def test_strict_does_not_refuse_a_loader(backend):
    @strictly
    def step():
        assert elsewhere(load) == LOADED
        with pytest.raises(hp.ShardingError, match="strict=True forbids"):
            load()

    step()


def test_a_loader_that_outlasts_a_strict_call_does_not_leave_strict_on():
    """It enters hp during the call and leaves after it, so it must not put back the state that it found."""

    def loader(pause):
        hp.shard(line(), None, None)(pause)()
        return load()

    with contextlib.ExitStack() as stack:
        finish = strictly(lambda: stack.enter_context(held_open(loader)))()
        assert load() == LOADED
        assert finish() == LOADED
    assert load() == LOADED


def test_a_loader_that_ends_during_a_strict_call_does_not_turn_strict_off():
    with held_open(lambda pause: hp.shard(line(), None, None)(pause)()) as finish:
        with pytest.raises(hp.ShardingError, match="strict=True forbids"):
            strictly(lambda: (finish(), load()))()


def gradient(backward=lambda loss: loss.backward()):
    w = put(torch.ones(3, requires_grad=True))
    backward((put(torch.ones(8, 3), "x") @ w).sum())
    return w.grad


def test_no_sync_leaves_another_threads_gradients_reduced():
    with hp.no_sync():
        mine, theirs = gradient(), elsewhere(gradient)
    assert hp.layout_of(mine).pending and not hp.layout_of(theirs).pending
    assert_equal([mine, theirs], [torch.full((3,), 8.0)] * 2)


def test_shard_leaves_another_threads_scalars_reduced():
    x = put(torch.ones(8), "x")
    is_pending = lambda: bool(hp.layout_of(x.sum()).pending)
    assert hp.shard(line(), None, None)(lambda: (is_pending(), elsewhere(is_pending)))() == (True, False)


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def test_shard_map_is_manual_in_its_own_thread_only():
    total = hp.shard_map(line(), P("x"), P())(lambda x: hp.psum(Twice.apply(x), "x"))

    def other():
        with pytest.raises(hp.ShardingError, match="shard_map"):
            hp.axis_index("x")
        return load(), type(Twice.apply(torch.ones(2))), total(torch.ones(4)).tolist()

    @hp.shard_map(line(), P("x"), P("x"))
    def body(x):
        assert elsewhere(other) == (LOADED, torch.Tensor, [8])
        return Twice.apply(x) + hp.axis_index("x")

    assert body(torch.ones(4)).tolist() == [2, 3, 4, 5]


class Nested(torch.autograd.Function):
    """Calls `fn` in a backward that is nested `depth` deep."""

    @staticmethod
    def forward(ctx, x, depth, fn):
        ctx.depth, ctx.fn = depth, fn
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        nest(ctx.depth - 1, ctx.fn) if ctx.depth else ctx.fn()
        return grad, None, None


def nest(depth, fn):
    with torch.enable_grad():
        Nested.apply(torch.ones((), requires_grad=True), depth, fn).backward()


def in_autograds_thread(fn):
    """Autograd runs a backward in a thread of its own once it is nested over 60 deep."""
    ran = []
    nest(62, lambda: ran.append((threading.get_ident(), torch.enable_grad()(fn)())))
    ((thread, result),) = ran
    assert thread != threading.get_ident()
    return result


@pytest.mark.skipif(not private.HAS_THREAD_STATE, reason="this torch can't hand an object to autograd's threads")
def test_autograds_threads_work_under_the_callers_state():
    x = put(torch.ones(8), "x")
    with hp.record() as log:
        in_autograds_thread(x.sum)
    assert kinds(log) == ["all_reduce"]
    with hp.no_sync():
        assert hp.layout_of(in_autograds_thread(gradient)).pending
    with pytest.raises(hp.ShardingError, match="strict=True forbids"):
        strictly(lambda: in_autograds_thread(load))()
    assert in_autograds_thread(load) == LOADED and not hp.layout_of(in_autograds_thread(gradient)).pending
    assert kinds(log) == ["all_reduce"]


def test_blocks_may_end_out_of_order():
    def batches():
        with hp.record() as log:
            yield log

    log = next(source := batches())
    with hp.no_sync():
        source.close()
        assert hp.layout_of(gradient()).pending
    assert not hp.layout_of(gradient()).pending and not log.collectives


def test_threads_may_plan_new_ops_at_once():
    def work(width):
        for rows in range(1, 30):
            x = torch.arange(float(rows * width)).view(rows, width)
            assert_equal(put(x, "x") * 2, x * 2)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(work, (101, 103)))
    finally:
        sys.setswitchinterval(interval)
