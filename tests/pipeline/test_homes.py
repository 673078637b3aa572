"""`P(on=)` and `hp.stages`."""

import pickle

import pytest
import torch
from torch import nn

import hp
from hp import P, ShardingError
from tests.helpers import assert_equal, kinds, put, square, traffic
from tests.pipeline.staged import Tied, four, stack, staged


def on(index, *dims, x=None):
    return put(torch.randn(5, 4) if x is None else x, *dims, mesh=square(), on={"x": index})


def home(x):
    return hp.layout_of(x).spec.on


def test_other_ranks_hold_nothing(backend):
    x = on(1, "y", x=(plain := torch.randn(5, 4)))
    shapes = [(0,), (0,), (3, 4), (2, 4)]
    assert [s.shape for s in hp.local_shards(x)] == [shapes[square().rank_at(at)] for at in square().local_coords]
    assert_equal(hp.from_local(hp.local_shards(x), hp.layout_of(x)), plain)
    assert pickle.loads(pickle.dumps(layout := hp.layout_of(x))) == layout and "on x=1" in repr(x)


def test_an_op_runs_where_its_operands_are(backend):
    a, b, c = torch.randn(3, 4, 4)
    first, second = on(0, x=a), on(1, "y", x=b)
    out, log = traffic(lambda: (first @ c).exp())
    assert (home(out), kinds(log)) == ({"x": 0}, [])
    out, log = traffic(lambda: first * second + first)
    assert (home(out), kinds(log)) == ({"x": 1}, ["permute"])
    assert_equal(out, a * b + a)
    out, log = traffic(lambda: second @ nn.Parameter(first))
    assert (home(out), kinds(log)) == ({"x": 0}, ["permute"])


def test_one_rank_alone_may_read_a_0d_result(backend):
    x = on(1, "y", x=(plain := torch.randn(5, 4)))
    results = x.sum(), x[2, 3], hp.jit(torch.mean)(x), hp.shard(square(), None, None)(torch.max)(x)
    if square().is_main:
        want = plain.sum(), plain[2, 3], plain.mean(), plain.max()
        assert [got.item() for got in results] == pytest.approx([x.item() for x in want], abs=1e-5)


@pytest.mark.parametrize("jit", [False, True])
def test_writes_views_and_gradients_cross_homes(backend, jit):
    def fn(a, b):
        out = a * 2
        before = b + out
        out[1:3] += b[:2]
        return (b * out + before).T

    plain = [torch.randn(5, 4, requires_grad=True) for _ in range(2)]
    given = on(0, "y", x=plain[0]), on(1, None, "y", x=plain[1])
    assert_equal(got := (hp.jit(fn) if jit else fn)(*given), want := fn(*plain))
    got.square().sum().backward(), want.square().sum().backward()
    assert_equal([x.grad for x in given], [x.grad for x in plain])
    assert [home(x.grad) for x in given] == [{"x": 0}, {"x": 1}]


def test_it_works_wherever_a_spec_does(backend):
    x, first, second = torch.randn(6, 4), P("y", on={"x": 0}), P(None, "y", on={"x": 1})
    made = [
        hp.shard(square(), first, second)(torch.neg)(-x),
        hp.reshard(hp.distribute(x, square(), first), second),
        hp.distribute(x, square(), second, src=0),
        hp.from_callback(hp.Layout(square(), x.shape, second), x.__getitem__),
        hp.shard_map(square(), first, P("y", on={"x": 0}))(torch.neg)(-x),
    ]
    assert_equal(made, [x] * len(made))
    assert [home(y) for y in made] == [{"x": 1}] * 4 + [{"x": 0}]
    assert hp.infer(torch.exp, hp.Layout(square(), x.shape, second)).spec == second


@pytest.mark.parametrize(
    "spec, message",
    [
        (lambda: P(on=1), "one axis with an index"),
        (lambda: P(on={"x": -1}), "an index in `on`"),
        (lambda: P(on={"x": 2}), "from 0 to 1"),
        (lambda: P(on={"z": 0}), "names the axis 'z'"),
        (lambda: P("x", on={"x": 0}), "twice"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(ShardingError, match=message):
        hp.distribute(torch.ones(4), square(), spec())


def homes(model):
    return [home(next(block.parameters()))["pp"] for block in model]


def test_stages_are_even_dealt_in_turn_or_named():
    assert homes(staged(stack(8), four())) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert homes(staged(stack(8), four(), per_rank=2)) == [0, 1, 2, 3] * 2
    assert homes(staged(stack(6), four(), starts=["1", "2", "5"])) == [0, 1, 2, 2, 2, 3]
    uneven = nn.Sequential(nn.Linear(40, 40), *(nn.Linear(20, 20) for _ in range(4)))
    assert homes(staged(uneven, hp.Mesh((2,), ("pp",)))) == [0, 1, 1, 1, 1]


def test_a_0d_parameter_is_on_every_rank():
    (plain := stack())[3].scale = nn.Parameter(torch.tensor(2.0))
    assert not home(staged(plain, four())[3].scale)


def test_tied_weights_stay_tied():
    model = staged(Tied(), four())
    assert model.first.weight is model.last.weight and home(model.first.weight) == {"pp": (0, 3)}


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(per_rank=4), "can't be cut into 16 stages: only 12"),
        (dict(per_rank=0), "per_rank must be"),
        (dict(starts=["1", "two", "3"]), "no submodule of that name"),
        (dict(starts=["2", "1", "3"]), "not the order"),
        (dict(starts=["1", "1", "3"]), "not the order"),
        (dict(starts=["0", "1", "3"]), "no parameters"),
        (dict(starts=2), "Give a list"),
        (dict(starts=["1"]), "there are 4 stages"),
        (dict(plan={"weight": P("pp")}), "an axis of their own"),
    ],
)
def test_bad_stages(options, message):
    with pytest.raises(ShardingError, match=message):
        hp.stages(stack(4), four(), "pp", **options)


def test_a_picture_names_only_the_ranks_of_the_home(capsys):
    hp.show(hp.Layout(square(), (4,), P("y", on={"x": 1})))
    assert "│  2  │  3  │" in (shown := capsys.readouterr().out) and "Only on x=1" in shown
