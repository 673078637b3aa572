"""Ranks that disagree, die or stall. Every rank must get an error, not a hang or a wrong number."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import hp
from hp import P, ShardingError
from tests.helpers import line, put
from tests.pool import free_port, job_env


def rank():
    return line().local_coords[0]["x"]


def test_plain_tensors_that_differ_are_refused_everywhere(gloo):
    odd = rank() == 2
    with pytest.raises(ShardingError, match=r"tree\['b'\] differs.*rank 2.*src=0"):
        hp.distribute({"a": torch.ones(2), "b": torch.tensor([1.0, 2.0]).roll(int(odd))}, line(), P())
    with pytest.raises(ShardingError, match=r"shape \(4,\).*shape \(5,\)"):
        hp.distribute(torch.ones(4 + odd), line(), P("x"), src=0)
    with pytest.raises(ShardingError, match="weight differs"):
        torch.manual_seed(rank())
        hp.distribute_module(torch.nn.Linear(2, 2), line(), {})
    for stage in (lambda fn: fn, hp.jit):
        for transform in (hp.shard, hp.shard_map):
            with pytest.raises(ShardingError, match=r"args\[0\] differs"):
                stage(transform(line(), P("x"), P("x"))(torch.sin))(torch.full((4,), float(odd)))


@pytest.mark.parametrize("order", [(0, 1, 3, 2), (0, 2, 1, 3)])
def test_generators_that_differ_are_refused_at_the_first_draw(gloo, order):
    x = put(torch.ones(8), "x", mesh=hp.Mesh((4,), ("x",), ranks=order))
    torch.manual_seed(rank() == 3)
    with pytest.raises(ShardingError, match="generator's state.*rank 3.*manual_seed"):
        (F.dropout if order[1] == 1 else hp.jit(F.dropout))(x)


def test_hp_check_looks_on_every_call(gloo):
    fn, x = hp.shard(line(), P("x"), None)(torch.sin), put(torch.ones(8, 4), "x")
    fn(torch.ones(4)), F.dropout(x)
    staged = hp.jit(torch.sum)
    with mock.patch.dict(os.environ, HP_CHECK="1"):
        with pytest.raises(ShardingError, match=r"args\[0\] differs"):
            fn(torch.full((4,), float(rank())))
        for total in (torch.sum, staged):
            with pytest.raises(ShardingError, match="next collective differs.*all_gather.*rank 1.*all_reduce"):
                total(x) if rank() else hp.gather(x)
        torch.rand(rank())
        with pytest.raises(ShardingError, match="generator"):
            F.dropout(x)


SCRIPT = """
import os, signal, time, torch, hp
mesh = hp.Mesh((2,), ("x",))
x = hp.distribute(torch.ones(4), mesh, hp.P("x"))
index = hp.distribute(torch.tensor([0, 9]), mesh, hp.P("x"))
os.environ["HP_TIMEOUT"] = "3"
x = hp.distribute(torch.ones(4), hp.Mesh((2,), ("y",)), hp.P("y"))
if not mesh.is_main:
    {fault}
print(x.sum().item())
"""


def error_of_rank_0(folder, program):
    (script := folder / "job.py").write_text(program)
    port = free_port()
    start = lambda r: subprocess.Popen(
        [sys.executable, script], env=os.environ | job_env(r, 2, port), stderr=subprocess.PIPE, text=True
    )
    main, other = start(0), start(1)
    try:
        message = main.communicate(timeout=120)[1]
    finally:
        main.kill(), other.kill(), other.wait()
    assert main.returncode == 1
    return message


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), signal.SIGKILL)", "time.sleep(600)", "torch.ones(3)[index]"])
def test_a_rank_that_dies_stalls_or_raises_ends_the_job(tmp_path, fault):
    message = error_of_rank_0(tmp_path, SCRIPT.format(fault=fault))
    assert (
        "ShardingError: rank 0 gave up on the all_reduce over ('y',) for aten.sum.default" in message
        and "job.py:10" in message
    )


def test_a_compiled_program_names_the_collective_on_which_a_rank_has_died(tmp_path):
    program = """
import os, torch, hp
x = hp.distribute(torch.ones(4, 1 << 15), mesh := hp.Mesh((2,), ("x",)), hp.P("x"))
total = hp.jit(lambda x: x.sum(0).exp(), compile=True)  # too large for shared memory
total(x), total(x)
total(x) if mesh.is_main else os._exit(0)
"""
    assert "ShardingError: rank 0 gave up on a collective for a compiled program" in error_of_rank_0(tmp_path, program)


def test_one_rank_alone_may_not_read_a_gradient_that_is_still_awaited(tmp_path):
    program = """
import os, torch, hp
os.environ["HP_TIMEOUT"] = "6"
torch.manual_seed(0)
model, mesh = torch.nn.Linear(4, 4), hp.Mesh((2,), ("x",))
hp.distribute_module(model, mesh, hp.fsdp(model, "x"))
if mesh.is_main:
    model.weight.register_post_accumulate_grad_hook(lambda p: print(hp.local_shards(p.grad)))
model(hp.distribute(torch.ones(2, 4), mesh, hp.P("x"))).sum().backward()
"""
    assert "job.py:8 reads a gradient that has yet to be reduced" in error_of_rank_0(tmp_path, program)


def test_generators_may_differ_while_nothing_is_drawn(gloo):
    plain = torch.randn(3, 2, 4, 8)
    x = put(plain, "x", mesh=hp.Mesh((4,), ("x",), ranks=(1, 0, 2, 3)))
    fn = lambda x: F.dropout(F.scaled_dot_product_attention(x, x, x), training=False)
    torch.manual_seed(rank())
    for variant in (fn, hp.jit(fn), torch.inference_mode()(fn)):
        torch.testing.assert_close(hp.gather(variant(x)), fn(plain))
