import collections
import copy
import pickle

import pytest
import torch
from hypothesis import given

import hp
from hp import P, ShardingError
from hp.testing import layouts
from hp.testing.laws import placed
from tests.helpers import assert_equal, kinds, line, put, square, traffic


@given(layout=layouts())
def test_shards_and_callbacks_round_trip(backend, layout):
    x = torch.arange(float(layout.numel)).view(layout.shape)
    assert_equal(hp.from_local(hp.local_shards(placed(x, layout)), layout), x)
    assert_equal(hp.from_callback(layout, lambda index: x[index]), x)


def test_a_callback_is_asked_for_local_blocks_only(backend):
    asked, mesh = [], line()
    hp.from_callback(hp.Layout(mesh, (8,), P("x")), lambda index: (asked.append(index), torch.ones(2))[1])
    assert asked == [(slice(2 * c["x"], 2 * c["x"] + 2),) for c in mesh.local_coords]


def test_from_local_refuses_shards_that_do_not_fit():
    layout = hp.Layout(line(), (4,), P("x"))
    with pytest.raises(ShardingError, match="drives 4 ranks"):
        hp.from_local([torch.ones(1)], layout)
    with pytest.raises(ShardingError, match=r"shards\[0\].*shape \(2,\)"):
        hp.from_local([torch.ones(2)] * 4, layout)
    with pytest.raises(ShardingError, match="replicas"):
        hp.from_local([torch.tensor(float(i)) for i in range(4)], hp.Layout(line(), (), P()))


def test_one_tensor_given_for_every_rank_is_written_once_a_rank():
    x = hp.from_local([torch.ones(1)] * 4, hp.Layout(line(), (4,), P("x")))
    assert x.add_(1).tolist() == [2.0] * 4


def test_src_sends_one_ranks_values(backend):
    mesh = square()
    mine = torch.arange(6.0) + (0 if mesh.is_main else 100)
    x, log = traffic(lambda: hp.distribute(mine, mesh, P("y"), src=0))
    assert_equal(x, torch.arange(6.0))
    assert kinds(log) == ["broadcast"]


def test_copies_never_alias(backend):
    plain = torch.zeros(4)
    x = hp.distribute(plain, line(), P())
    for other in (plain, hp.gather(x), hp.reshard(x, P("x")), x.clone(), copy.deepcopy(x)):
        other.add_(1)
    assert x.tolist() == [0.0] * 4


def test_moves_are_differentiable(backend):
    x = torch.randn(5, 3, requires_grad=True)
    hp.gather(hp.reshard(hp.distribute(x, line(), P("x")), P(None, "x"))).square().sum().backward()
    assert type(x.grad) is torch.Tensor
    torch.testing.assert_close(x.grad, 2 * x.detach())


def test_python_reads_give_the_global_value(backend):
    x = put(torch.tensor([1.5, 2.0, 3.0]), "x")
    assert torch.tensor([x[2], x.sum()]).tolist() == [3.0, 6.5]
    assert (f"{x.sum():.2f}", int(x[1]), bool(x[0]), x.numpy().tolist()) == ("6.50", 2, True, [1.5, 2.0, 3.0])
    assert [10, 20, 30][x.long()[1]] == 30


def test_one_rank_alone_may_print_a_scalar(backend):
    x = put(torch.arange(8.0), "x")
    scalars = x.sum(), x.view(4, 2).sum(0)[1], hp.shard(line(), None, None)(lambda x: x[7])(x)
    with hp.record() as log:
        if line().is_main:
            assert [s.item() for s in scalars] == [28, 16, 7] and repr(x) and repr(x[3])
    assert not log.collectives


def test_a_simulated_tensor_pickles():
    x = put(torch.randn(5, 2), "x")
    assert_equal(pickle.loads(pickle.dumps(x)), hp.gather(x))


def test_specs_by_name_takes_the_first_match_and_refuses_an_idle_pattern():
    names = dict.fromkeys(["a.weight", "b.weight", "b.bias"])
    specs = hp.specs_by_name(names, {"^a": P(None, "x"), "weight": P("x")})
    assert specs == {"a.weight": P(None, "x"), "b.weight": P("x"), "b.bias": P()}
    with pytest.raises(ShardingError, match="'wieght' matches none"):
        hp.specs_by_name(names, {"wieght": P("x")})


def test_the_fallback_is_right_recorded_and_warned_of_once():
    @torch.library.custom_op("tests::running_total", mutates_args=())
    def running_total(x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(0)

    x = put(torch.arange(7.0), "x")
    with hp.record() as log, pytest.warns(UserWarning, match="no rule") as warned:
        out = running_total(running_total(x))
    assert_equal(out, torch.arange(7.0).cumsum(0).cumsum(0))
    assert log.fallbacks == ["tests.running_total.default"] * 2 and len(warned) == 1
    assert hp.layout_of(out).spec == P("x")


def test_the_default_dtype_is_part_of_a_plan():
    x = put(torch.arange(4), "x")
    assert (x / 2).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert_equal(x / 2, torch.arange(4) / 2)
    finally:
        torch.set_default_dtype(torch.float32)


def test_distribute_leaves_the_dicts_behind_a_mapping_alone():
    inner = {"w": torch.ones(4)}
    placed = hp.distribute(collections.ChainMap(inner), hp.Mesh((2,), ("x",)), hp.P("x"))
    assert (type(placed["w"]), type(inner["w"])) == (hp.ShardedTensor, torch.Tensor)


def test_distribute_points_a_module_to_distribute_module():
    with pytest.raises(hp.ShardingError, match="distribute_module"):
        hp.distribute(torch.nn.Linear(2, 2), hp.Mesh((2,), ("x",)), hp.P("x"))


def test_what_needs_raw_memory_is_refused_and_does_not_crash():
    x, plain = put(torch.ones(8), "x"), torch.nn.Parameter(torch.zeros(8))
    with pytest.raises(ShardingError, match="hp.gather"):
        torch.from_dlpack(x)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = x
    plain.data = torch.ones(2)
    assert plain.tolist() == [1.0, 1.0]


def test_tolist_works_inside_torch_func():
    grad = hp.shard(line(), P("x"), P())(torch.func.grad(lambda x: x.sum() * x.tolist()[3]))
    assert grad(torch.arange(4.0)).tolist() == [3.0] * 4
