"""hp.ops and hp.infer."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import hp
from hp import Layout, Mesh, P, Ragged
from hp.testing import assert_matches, layouts
from hp.testing.laws import placed
from tests.helpers import assert_equal, kinds, put, traffic

MESH = Mesh((2, 4), ("dp", "tp"), backend="abstract")


def f32(shape, *dims, **spec):
    return Layout(MESH, shape, P(*dims, **spec))


def i64(shape, *dims):
    return Layout(MESH, shape, P(*dims), torch.int64)


X = f32((8, 6, 16), "dp", None, "tp")
FREE = [
    ("getitem", [X], {"key": (slice(None), 2)}, [f32((8, 16), "dp", "tp")]),
    ("getitem", [X], {"key": (None, ..., slice(1, 4), slice(None))}, [f32((1, 8, 3, 16), None, "dp", None, "tp")]),
    ("getitem", [X], {"key": (slice(None), [0, 2])}, [f32((8, 2, 16), "dp", None, "tp")]),
    ("getitem", [f32((3, 8, 5), None, "dp")], {"key": (i64((7,)), slice(None), i64((7,)))}, [f32((7, 8), None, "dp")]),
    ("setitem", [X], {"key": (slice(None), 2), "value": 1.0}, [X]),
    ("setitem", [X, f32((8, 16), "dp", "tp")], {"key": (slice(None), 2)}, [X]),
    ("stack", [X, X], {"dim": -4}, [f32((2, 8, 6, 16), None, "dp", None, "tp")]),
    ("one_hot", [i64((8, 4), "dp")], {"num_classes": 5}, [i64((8, 4, 5), "dp")]),
    ("one_hot", [i64((8,), "dp")], {"num_classes": 5, "axis": 0, "on_value": 2.0}, [f32((5, 8), None, "dp")]),
    ("expand", [f32((8, 1), "dp")], {"size": (3, -1, 5)}, [f32((3, 8, 5), None, "dp")]),
    ("expand_as", [f32((8, 1), "dp"), f32((8, 5))], {}, [f32((8, 5), "dp")]),
    ("split", [X], {"split_size": 4, "dim": 1}, [f32((8, n, 16), "dp", None, "tp") for n in (4, 2)]),
    (
        "split_with_sizes",
        [f32((8,), "dp")],
        {"split_sizes": [3, 5]},
        [f32((3,), Ragged("dp", (3, 0))), f32((5,), Ragged("dp", (1, 4)))],
    ),
    ("chunk", [X], {"chunks": 2, "dim": 1}, [f32((8, 3, 16), "dp", None, "tp")] * 2),
    ("tensor_split", [X], {"indices": [1], "dim": 1}, [f32((8, n, 16), "dp", None, "tp") for n in (1, 5)]),
    ("unbind", [X], {"dim": 1}, [f32((8, 16), "dp", "tp")] * 6),
    ("slice", [X], {"dim": 0, "start": 0, "end": 8, "step": 2}, [f32((4, 6, 16), "dp", None, "tp")]),
    ("narrow", [X], {"dim": 1, "start": 1, "length": 2}, [f32((8, 2, 16), "dp", None, "tp")]),
    ("sort", [X], {"dim": 1}, [X, i64(X.shape, *X.spec)]),
    ("argsort", [X], {"dim": 1, "descending": True}, [i64(X.shape, *X.spec)]),
    ("isin", [X, f32((3,))], {}, [Layout(MESH, X.shape, X.spec, torch.bool)]),
    ("nonzero", [f32((8, 3))], {}, [i64((None, 2))]),
    ("nonzero", [f32((8, 3), "dp")], {"as_tuple": True}, [i64((None,), "dp")] * 2),
    ("tuple_elementwise", [X, None, f32((4,), "tp")], {}, [X, None, f32((4,), "tp")]),
    ("_foreach_add", [X, f32((4,), "tp")], {"scalar": 1}, [X, f32((4,), "tp")]),
    ("mm", [f32((8, 4), "dp", "tp"), f32((4, 6), "tp")], {}, [f32((8, 6), "dp", partial="tp")]),
    ("linear", [f32((8, 4), "dp"), f32((16, 4), "tp"), None], {}, [f32((8, 16), "dp", "tp")]),
    ("sum", [X], {"dim": -1}, [f32((8, 6), "dp", partial="tp")]),
]


@pytest.mark.parametrize("name, ins, static, outs", FREE)
def test_a_rule_is_a_pure_function_that_moves_nothing_here(name, ins, static, outs):
    rule = getattr(hp.ops, name)
    assert rule(tuple(ins), static) == tuple(outs)
    assert rule.plan(tuple(ins), static).in_layouts == tuple(ins)


def test_the_solver_keeps_the_batch_and_follows_a_written_operand():
    x, w = f32((8, 4), "dp"), f32((4, 64), None, "dp")
    assert hp.ops.mm.plan((x, w), {}).in_layouts == (x, f32((4, 64)))
    small, large = f32((8, 1), "tp"), f32((8, 4), "dp")
    assert hp.ops.add.plan((small, large), {}).in_layouts == (f32((8, 1), "dp"), large)
    assert hp.ops.add_.plan((f32((8, 4)), large), {}).in_layouts == (f32((8, 4)),) * 2


@pytest.mark.parametrize(
    "name, ins, static, error",
    [
        ("getitem", [X], {"key": 8}, IndexError),
        ("getitem", [X], {"key": (0, 0, 0, 0)}, IndexError),
        ("getitem", [X], {"key": [0, 8]}, IndexError),
        ("setitem", [X, f32((5,))], {"key": 0}, RuntimeError),
        ("setitem", [X, f32((5,))], {"key": [0]}, RuntimeError),
        ("stack", [], {}, ValueError),
        ("stack", [X, f32((8,))], {}, RuntimeError),
        ("stack", [X], {"dim": 4}, IndexError),
        ("stack", [X], {"dim": 1.0}, TypeError),
        ("split_with_sizes", [X], {"split_sizes": [3, 3]}, RuntimeError),
        ("chunk", [X], {"chunks": 2.0}, TypeError),
        ("expand", [X], {"size": (8, 7, 16)}, RuntimeError),
        ("one_hot", [X], {"num_classes": 3}, RuntimeError),
        ("one_hot", [i64((4,))], {"num_classes": -2}, RuntimeError),
        ("one_hot", [i64((4,))], {"num_classes": 3, "axis": 2}, IndexError),
        ("sort", [X], {"dim": 3}, IndexError),
        ("sort", [f32((4,))], {"dim": 3}, IndexError),
        ("mm", [f32((2, 2)), i64((2, 2))], {}, RuntimeError),
    ],
)
def test_a_rule_refuses_what_torch_refuses(name, ins, static, error):
    with pytest.raises(error):
        getattr(hp.ops, name)(tuple(ins), static)


@given(data=st.data())
def test_infer_agrees_with_eager(data):
    a = data.draw(layouts(shape=(4, 6)))
    b = data.draw(layouts(a.mesh, (6, 4)))
    fn = lambda a, b: {"y": (a @ b).softmax(-1)[1:], "z": [a.view(3, 8) * 2, b[2], a.sum()]}
    assert hp.infer(fn, a, b) == hp.layout_of(fn(*(placed(torch.randn(l.shape), l) for l in (a, b))))


def test_one_hot_on_any_layout():
    general = lambda i, on: (F.one_hot(i), F.one_hot(i, 9), hp.one_hot(i, 7, on, -1.0, axis=1))
    assert_matches(general, torch.randint(6, (5, 4)), torch.tensor(2.0), fallback=False)


def test_one_hot_counts_its_classes_with_one_small_all_reduce(backend):
    labels = torch.tensor([0, 5, 2])
    hot, log = traffic(F.one_hot, put(labels, "x"))
    assert_equal(hot, F.one_hot(labels))
    assert kinds(log) == ["all_reduce"] and log.collectives[0].nbytes <= 16 and hp.layout_of(hot).spec == P("x")


@pytest.mark.parametrize("stage", [lambda fn: fn, hp.jit])
@pytest.mark.parametrize("labels, message", [([0, 3], "smaller than num_classes"), ([0, -1], "non-negative")])
def test_one_hot_refuses_a_class_out_of_range(stage, labels, message):
    with pytest.raises(RuntimeError, match=message):
        stage(lambda i: F.one_hot(i, 3))(put(torch.tensor(labels), "x"))


def test_tensor_split_takes_sharded_indices():
    assert_matches(
        lambda x, at: (*x.tensor_split(at), *torch.tensor_split(x, at[0], dim=1)),
        torch.randn(8, 4),
        torch.tensor([2, 3, 7]),
        examples=20,
    )


@pytest.mark.parametrize(
    "name, ins, static, out",
    [
        ("setitem", [X, None], {"key": 0, "value": 1.0}, X),
        ("reshape", [f32((8, 2), "dp")], {"shape": -1}, f32((16,), "dp")),
        ("sum", [X], {"dim": 1, "keepdims": True}, f32((8, 1, 16), "dp", None, "tp")),
        ("dropout", [X], {"p": 0.5, "training": True}, X),
        ("mse_loss", [X, X], {"reduction": "none"}, X),
        ("cross_entropy", [f32((8, 5), "dp"), i64((8,), "dp")], {"reduction": "none"}, f32((8,), "dp")),
        ("_foreach_mul", [X], {"other": 2}, X),
        ("long", [X], {}, i64(X.shape, *X.spec)),
    ],
)
def test_a_rule_takes_the_spellings_of_torchs_python_functions(name, ins, static, out):
    assert getattr(hp.ops, name)(tuple(ins), static) == (out,)


def test_every_piece_cut_at_a_tensors_values_has_an_unknown_size():
    pieces = (f32((8, None, 16), "dp", None, "tp"),) * 4
    assert hp.ops.tensor_split((X, i64((3,))), {"dim": 1}) == pieces
    assert hp.ops.tensor_split((X,), {"indices_or_sections": i64((3,)), "dim": 1}) == pieces
    with pytest.raises(hp.ShardingError, match="number of pieces"):
        hp.ops.tensor_split((X, i64(())), {})
