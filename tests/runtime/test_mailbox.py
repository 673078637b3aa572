"""Small collectives through shared memory."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hp
from hp import P
from hp.runtime.backends import mailbox
from tests.helpers import assert_equal, line, put
from tests.runtime.test_failures import error_of_rank_0

pytestmark = pytest.mark.skipif(not mailbox.IS_POSSIBLE, reason="it needs Linux on x86-64")


def test_many_rounds_of_changing_sizes_and_dtypes_give_the_sums(gloo):
    with mock.patch.object(
        mailbox.Mailbox, "all_reduce", autospec=True, side_effect=mailbox.Mailbox.all_reduce
    ) as used:
        for step in range(300):
            x = torch.randint(9, (4, step % 7 * 100)).to([torch.float64, torch.int64, torch.bfloat16][step % 3])
            assert_equal([put(x, "x").sum(0), put(x, "x").amax(0)], [x.sum(0), x.amax(0)])
    assert used.call_count >= 500


def test_uneven_exchanges_go_through_it_while_they_fit(gloo):
    with mock.patch.object(mailbox.Mailbox, "exchange", autospec=True, side_effect=mailbox.Mailbox.exchange) as used:
        for rows in (1, 3, 7, 50, 401):
            x = torch.randn(rows, 5)
            for moved in (hp.reshard(put(x, "x"), P(None, "x")), hp.reshard(put(x, partial="x"), P("x"))):
                assert_equal(moved, x)
        small = used.call_count
        assert_equal(put(x := torch.randn(4, 1 << 18), "x"), x)
    assert used.call_count == small >= 15


def test_rounds_that_are_in_flight_together_keep_their_own_sums(gloo):
    def three(x):
        first, second, third = x.sum(0), x.amax(0), x.amin(0)
        return hp.reshard((third, first, second), P())

    staged = hp.jit(three)
    for x in torch.randn(5, 4, 3):
        assert_equal(staged(put(x, "x")), three(x))


def test_ranks_that_share_no_memory_have_no_mailbox_and_leave_no_file(gloo, tmp_path):
    put(torch.ones(4), "x", mesh=line())
    group = dist.new_group(backend="gloo")
    with mock.patch.object(mailbox, "FOLDER", tmp_path / "another host" if dist.get_rank() == 2 else tmp_path):
        assert mailbox.open_for(group, 64, 5) is None
    with mock.patch.object(mailbox, "FOLDER", tmp_path):
        assert mailbox.open_for(group, 64, 5) is not None
    dist.barrier()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("fault, cause", [("os._exit(0)", "has ended"), ("time.sleep(600)", "timed out")])
def test_a_rank_that_stops_coming_is_noticed(tmp_path, fault, cause):
    program = f"""
import os, time, torch, hp
x = hp.distribute(torch.ones(4), mesh := hp.Mesh((2,), ("x",)), hp.P("x"))
os.environ["HP_TIMEOUT"] = "3"
x = hp.distribute(torch.ones(4), hp.Mesh((2,), ("y",)), hp.P("y"))
x.sum().item()
x.sum().item() if mesh.is_main else {fault}
"""
    message = error_of_rank_0(tmp_path, program)
    assert "rank 0 gave up on the all_reduce over ('y',)" in message and cause in message
