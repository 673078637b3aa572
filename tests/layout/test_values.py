import collections
import copy
import dataclasses
import pickle
import types

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hp
from hp import Factored, Interleaved, Layout, Mesh, P, Ragged, ShardingError
from hp.layout import boxes
from hp.testing import layouts
from tests.helpers import line, put, square


@given(layouts())
def test_a_layout_survives_its_spec_pickle_and_optree(layout):
    assert Layout(layout.mesh, layout.shape, layout.spec, layout.dtype) == layout
    assert pickle.loads(pickle.dumps(layout)) == copy.deepcopy(layout) == layout
    assert pickle.loads(pickle.dumps(layout.spec)) == layout.spec
    leaves, structure = optree.tree_flatten(layout, namespace="hp")
    assert layout not in leaves and optree.tree_unflatten(structure, leaves) == layout
    assert optree.tree_leaves({"a": layout}) == [layout]


@given(data=st.data())
def test_layouts_that_place_elements_alike_are_equal(data):
    a = data.draw(layouts(shape=(12,), partial=()))
    b = data.draw(layouts(a.mesh, (12,), partial=()))
    held = [[[i for run in boxes.box(l, c)[0] for i in range(*run)] for c in a.mesh.local_coords] for l in (a, b)]
    assert (a == b) == (held[0] == held[1]) or a.dims[0].axes != b.dims[0].axes


def test_a_dim_is_cut_as_torch_chunk_cuts_it_axis_after_axis():
    assert [len(s) for s in hp.local_shards(put(torch.ones(5), ("x", "y"), mesh=square()))] == [2, 1, 1, 1]
    assert [len(s) for s in hp.local_shards(put(torch.ones(5), "x"))] == [2, 2, 1, 0]


@pytest.mark.parametrize(
    "long, short",
    [
        (Ragged("x", (4, 4)), "x"),
        (Interleaved("x", groups=1), "x"),
        (Factored((4, "x"), (2, None)), "x"),
        (Factored((2, "x"), (4, "y")), ("x", "y")),
        (Factored((2, None), (4, "x")), Interleaved("x", groups=2)),
        (Factored((2, Ragged("x", (2, 0))), (4, None)), Ragged("x", (8, 0))),
    ],
)
def test_spec_is_the_simplest_spelling(long, short):
    assert Layout(square(), (8,), P(long)).spec == P(short)


def test_values_print_short_and_are_immutable():
    layout = Layout(Mesh((2, 4), ("dp", "tp")), (8, 16), P("dp", "tp"))
    assert str(layout) == "f32[8@dp, 16@tp]"
    for value, name in [(layout, "shape"), (layout.mesh, "shape"), (layout.spec, "dims")]:
        with pytest.raises(AttributeError):
            setattr(value, name, ())


@pytest.mark.parametrize(
    "spec, message",
    [
        (P("z"), r"tree\['w'\].*axis 'z'.*only 'x', 'y'"),
        (P("x", "x"), r"tree\['w'\].*'x' twice"),
        (P("x", partial="x"), "twice"),
        (P(None, None, "x"), "3 entries.*2 dims"),
        (P(Ragged("x", (1, 1))), "add up to 2.*4"),
        (P(Ragged("x", (1, 1, 2))), "3 sizes.*2 ranks"),
        (P(Interleaved("x", 3)), "equal groups"),
        (P(Factored((3, "x"), (2, None))), "multiply to 6"),
        ("x", "not a spec"),
        ([P(), P()], "single Tensor"),
    ],
)
def test_a_bad_spec_names_the_path_and_the_fault(spec, message):
    with pytest.raises(ShardingError, match=message):
        hp.distribute({"w": torch.ones(4, 4)}, square(), {"w": spec})


def test_a_spec_tree_must_fit():
    with pytest.raises(ShardingError, match=r"tree\['a'\]: there is no spec for \['c'\] and it has no \['d'\]"):
        hp.distribute({"a": {"b": torch.ones(2), "c": torch.ones(2)}}, line(), {"a": {"b": P(), "d": P()}})


def test_bad_meshes_are_refused(backend):
    with pytest.raises(ShardingError, match="1,024.*abstract"):
        Mesh((64, 32), ("a", "b"), backend="simulated")
    with pytest.raises(ShardingError, match="needs 3 processes.*torchrun"):
        Mesh((3,), ("a",), backend="distributed")
    with pytest.raises(ShardingError, match="two meshes"):
        put(torch.ones(4), "x") + put(torch.ones(4), "x", mesh=square())
    with pytest.raises(ShardingError, match="abstract mesh holds no data"):
        hp.distribute(torch.ones(4), Mesh((4096,), ("a",), backend="abstract"), P("a"))


@dataclasses.dataclass(frozen=True)
class Batch:
    ids: torch.Tensor
    name: str


def test_trees_come_back_with_their_type_and_order():
    from transformers import BatchEncoding
    from transformers.modeling_outputs import CausalLMOutput

    x = torch.arange(4.0)
    pair = collections.namedtuple("Pair", "b a")
    for tree in [
        {"b": x, "a": None},
        pair(x, 3),
        Batch(x, "one"),
        collections.defaultdict(list, b=x),
        types.MappingProxyType({"b": x}),
        BatchEncoding({"z": x, "a": x}),
        CausalLMOutput(loss=x, logits=x),
    ]:
        sharded = hp.distribute(tree, line(), P("x"))
        assert all(isinstance(t, hp.ShardedTensor) for t in hp.trees.tensors(sharded))
        assert all(t is x for t in hp.trees.tensors(tree))
        assert type(sharded) is type(tree) and repr(hp.gather(sharded)) == repr(tree)
