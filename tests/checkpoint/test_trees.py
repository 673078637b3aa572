"""Layouts, dtypes and trees survive a save and a load, by hp and by torch."""

import collections
import dataclasses
from pathlib import Path
from unittest import mock

import hypothesis
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import hp
from hp import P
from hp.checkpoint.stored import Span
from hp.testing import layouts
from tests.helpers import assert_equal, kinds, line, put, square

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SPECS = [
    P(),
    P("x"),
    P("y", "x"),
    P(None, ("y", "x")),
    P(hp.Ragged(("x", "y"), sizes=(5, 0, 1, 0))),
    P("y", hp.Interleaved("x", groups=3)),
    P(None, hp.Factored((3, "x"), (5, "y"))),
    P("x", partial=("y",)),
    P(partial={"x": "max"}),
]
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Progress:
    weight: torch.Tensor
    step: int


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.distcp"))


def test_every_layout_loads_into_every_other(backend, tmp_path):
    x, mesh = torch.randn(6, 15), square()
    hp.save([hp.distribute(x, mesh, spec) for spec in SPECS], tmp_path)
    for other in (mesh, hp.Mesh((2, 2), ("y", "x"), ranks=(3, 1, 0, 2))):
        for spec in SPECS:
            layout = hp.Layout(other, x.shape, spec)
            with hp.record() as log:
                loaded = hp.load(tmp_path, [layout] * len(SPECS))
            assert not log.collectives
            assert hp.layout_of(loaded) == [layout] * len(SPECS)
            assert_equal(loaded, [x] * len(SPECS), rtol=0, atol=0)
    three = hp.Mesh((3,), ("z",), backend="simulated")
    assert_equal(hp.load(tmp_path, [hp.Layout(three, x.shape, P(None, "z"))]), [x])
    by_torch = {str(i): torch.empty_like(x) for i in range(len(SPECS))}
    dcp.load(by_torch, checkpoint_id=tmp_path)
    assert_equal(list(by_torch.values()), [x] * len(SPECS), rtol=0, atol=0)


@hypothesis.settings(max_examples=25)
@hypothesis.given(layout=layouts())
def test_drawn_layouts_round_trip(layout, tmp_path):
    x = torch.randn(layout.shape).to(layout.dtype)
    hp.save(hp.distribute(x, layout.mesh, layout.spec), tmp_path)
    assert_equal([hp.load(tmp_path), hp.load(tmp_path, layout)], [x, x])


def test_views_scalars_and_empty_tensors(backend, tmp_path):
    x = torch.randn(7, 6, dtype=torch.complex64)

    def views(x):
        found = [x[5], x[2, 3], x.t(), x.reshape(6, 7), x[1:6:2], x[:0], x[:, :0], x.conj(), x.conj().imag, x.imag]
        return {str(i): view for i, view in enumerate([*found, x.sum(0), x[:1].expand(3, 6), x])}

    sharded = views(put(x, "x"))
    hp.save(sharded, tmp_path)
    assert_equal(hp.load(tmp_path), views(x))
    assert_equal(hp.load(tmp_path, sharded), views(x))
    by_torch = {key: torch.zeros(view.shape, dtype=view.dtype) for key, view in views(x).items()}
    dcp.load(by_torch, checkpoint_id=tmp_path)
    assert_equal(by_torch, views(x))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(tmp_path):
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex32 "
    names += "complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    bits = torch.randint(256, (6, 96), dtype=torch.uint8)
    plain = {name: (bits % 2 if name == "bool" else bits).view(getattr(torch, name)) for name in names.split()}
    hp.save(hp.distribute(plain, line(), P("x")), tmp_path)
    like = {name: hp.Layout(line(), x.shape, P(None, hp.Interleaved("x", 2)), x.dtype) for name, x in plain.items()}
    for name, x in hp.gather(hp.load(tmp_path, like)).items():
        assert x.dtype == plain[name].dtype and torch.equal(x.view(torch.uint8), plain[name].view(torch.uint8))


def test_each_shard_is_written_once_and_nothing_is_sent(backend, tmp_path):
    x = torch.randn(1024, 1024)
    split = put(x, "x", mesh=square())
    with hp.record() as log:
        hp.save({"split": split, "tied": split.detach(), "replicated": put(x, mesh=square()), "plain": x}, tmp_path)
    assert kinds(log) == []
    assert 3 * x.nbytes < size_of(tmp_path) < 3.01 * x.nbytes
    if backend == "gloo":
        assert [file.stat().st_size // 2**20 for file in tmp_path.glob("*.distcp")] == [3] * 4
    assert_equal(list(hp.load(tmp_path).values()), [x] * 4)


def test_a_rank_reads_only_what_it_needs(gloo, tmp_path):
    x = torch.randn(1024, 1024)
    hp.save({"x": x, "unwanted": x + 1}, tmp_path)
    for spec, share in [(P("x", "y"), 0.25), (P(None, "x"), 0.5), (P("y"), 0.5)]:
        with mock.patch.object(Span, "read", autospec=True, side_effect=Span.read) as read:
            loaded = hp.load(tmp_path, {"x": hp.Layout(square(), x.shape, spec)})
        assert sum(call.args[0].length for call in read.call_args_list) < 1.01 * share * x.nbytes
        assert_equal(loaded, {"x": x})


def test_a_tree_keeps_its_structure_and_plain_data(backend, tmp_path):
    x = torch.arange(5)
    data = {
        "z": [1, 2.5, None, "é", (True, b"\0", 1j, float("inf"), 2**70, {3}, torch.bfloat16)],
        "a.b": 1,
        "a": {"b": 2, 1: 3, "1": 4, (5, "k"): {}, None: [], "": ()},
        "milestones": collections.Counter([3, 3, 8]),
        "groups": ({"lr": 0.1}, [{}]),
    }
    hp.save(data | {"x": [(put(x, "x"), "note")], "rate": np.float64(0.5)}, tmp_path)
    assert repr(hp.load(tmp_path)) == repr(data | {"x": [(x, "note")], "rate": 0.5})
    assert hp.load(tmp_path, {"a": None, "z": [], "a.b": 0}) == {key: data[key] for key in ("a", "z", "a.b")}


def test_like_gives_types_dtypes_and_new_tensors(tmp_path):
    x = torch.arange(5.0)
    hp.save({"p": Point(1, 2), "run": Progress(put(x, "x"), 4), "w": x.bfloat16()}, tmp_path)
    like = {"p": Point(0, 0), "run": Progress(torch.zeros(5), 0), "w": put(torch.zeros(5, requires_grad=True), "x")}
    loaded = hp.load(tmp_path, like)
    assert loaded["p"].y == 2 and loaded["run"].step == 4 and loaded["w"].requires_grad
    assert_equal([loaded["run"].weight, loaded["w"], like["w"]], [x, x, torch.zeros(5)])


def test_keys_may_be_on_some_ranks_only(gloo, tmp_path):
    rank, replicated = line().local_coords[0]["x"], put(torch.ones(2))
    pending = [("a", put(torch.ones(2), partial=("x",))), ("b", put(torch.zeros(9), partial=("x",)))]
    tree = dict(pending[:: 1 if rank % 2 else -1]) | {"seeds": {rank: torch.full((2,), rank)}}
    hp.save(tree | ({"note": "last", "replicated": replicated} if rank == 3 else {}), tmp_path)
    loaded = hp.load(tmp_path)
    assert loaded.pop("note") == "last"
    seeds = {r: torch.full((2,), r) for r in range(4)}
    assert_equal(loaded, {"a": torch.ones(2), "b": torch.zeros(9), "seeds": seeds, "replicated": torch.ones(2)})
    assert_equal(hp.load(tmp_path, tree)["seeds"], {rank: seeds[rank]})


def test_dtensor_reads_ours_and_we_read_its(gloo, tmp_path):
    x, mesh = torch.randn(5, 3), square()
    hp.save({"model": {"w": put(x, "x", "y", mesh=mesh)}, "step": 3, "list": [x, {"betas": (1, 2)}]}, tmp_path / "hp")
    devices = init_device_mesh("cpu", (2, 2))
    theirs = {
        "model": {"w": distribute_tensor(torch.zeros(5, 3), devices, [Shard(1), Shard(1)])},
        "step": 0,
        "list": [distribute_tensor(torch.zeros(5, 3), devices, [Replicate(), Shard(0)]), {"betas": None}],
    }
    dcp.load(theirs, checkpoint_id=tmp_path / "hp")
    assert_equal([theirs["model"]["w"].full_tensor(), theirs["list"][0].full_tensor()], [x, x])
    dcp.save(theirs, checkpoint_id=tmp_path / "torch")
    dist.barrier()
    assert_equal(hp.load(tmp_path / "torch"), {"model": {"w": x}, "step": 3, "list": [x, {"betas": (1, 2)}]})
    assert_equal(hp.load(tmp_path / "torch", {"model": {"w": hp.Layout(line(), (5, 3), P("x"))}}), {"model": {"w": x}})


@pytest.mark.parametrize("name", ["v1", "v1.safetensors"])
def test_what_the_first_release_wrote_still_opens(name):
    """Never write these files again: add new ones for a new version."""
    path, x = Path(__file__).with_name("fixtures") / name, torch.arange(30.0).view(5, 6)
    weights = {"w": x, "tied": x, "qkv": x.bfloat16(), "empty": x[:0], "count": torch.tensor(7)}
    loaded = hp.load(path)
    if name == "v1":
        assert loaded.pop("run") == {"step": 3, "name": "é", 0: (0.9, None), "a.b": []}
    assert_equal(loaded, weights, rtol=0, atol=0)
    assert_equal(hp.load(path, {"w": hp.Layout(line(), x.shape, P("x"))}), {"w": x})
