"""Damaged files, killed saves, and ranks that fail or disagree."""

import os
import pickle
import re
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import hp
from hp import P, ShardingError
from tests.helpers import assert_equal, line, put

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def names(file):
    return pytest.raises(ShardingError, match=re.escape(str(file)))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_a_missing_cut_or_altered_file_is_named(tmp_path):
    hp.save({"x": put(torch.randn(5), "x"), "step": 1}, tmp_path)
    files = list(tmp_path.iterdir())
    assert len(files) == 2
    for file in files:
        data = file.read_bytes()
        places = [*range(0, len(data), 61), *range(len(data) - 25, len(data))]
        for bad in [data + b"\0", *(data[:at] for at in places), *(flipped(data, at) for at in places)]:
            file.write_bytes(bad)
            with names(file):
                hp.load(tmp_path)
        file.unlink()
        with names(file):
            hp.load(tmp_path)
        file.write_bytes(data)
    with names(tmp_path / "nowhere"):
        hp.load(tmp_path / "nowhere")


@pytest.mark.parametrize("writer", ["dcp", "safetensors"])
def test_a_changed_weight_is_found_in_torchs_files_and_in_exports(writer, tmp_path):
    x = torch.randn(64)
    dcp.save({"x": x}, checkpoint_id=tmp_path) if writer == "dcp" else hp.save({"x": x}, tmp_path, format=writer)
    (file,) = (file for file in tmp_path.iterdir() if file.name != ".metadata")
    data = file.read_bytes()
    retyped = [data.replace(b"F32", b"I32")] * (writer == "safetensors")
    for bad in [flipped(data, data.index(x.numpy().tobytes()) + 9), data[:-1], data[:5], b"", *retyped]:
        file.write_bytes(bad)
        with names(file):
            hp.load(tmp_path)


@pytest.mark.parametrize("format", ["dcp", "safetensors"])
def test_a_newer_format_is_refused(format, tmp_path):
    with mock.patch(f"hp.checkpoint.{format}.VERSION", 2):
        hp.save({"x": torch.ones(1)}, tmp_path, format=format)
    with pytest.raises(ShardingError, match="version 2, and this hp reads up to 1. Upgrade"):
        hp.load(tmp_path)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code(tmp_path):
    payload, folder = MakesFolder(tmp_path / "ran"), tmp_path / "checkpoint"
    with pytest.raises(ShardingError, match=r"tree\['note'\] is a MakesFolder"):
        hp.save({"note": payload}, folder)
    dcp.save({"note": payload}, checkpoint_id=folder)
    with pytest.raises(ShardingError, match=r"__0_0.distcp .* runs no code"):
        hp.load(folder)
    (folder / ".metadata").write_bytes(pickle.dumps(payload))
    with pytest.raises(ShardingError, match=r"\.metadata .* runs no code"):
        hp.load(folder)
    assert not payload.path.exists()


def test_a_like_that_does_not_fit_names_the_leaf(tmp_path):
    hp.save({"model": {"weight": torch.ones(4), "step": 1}}, tmp_path)
    for like, message in [
        ({"weight": hp.Layout(line(), (5,), P("x"))}, r"tree\['model'\]\['weight'\] .* \(4,\) .* \(5,\)"),
        ({"weight": torch.zeros(4, dtype=torch.int64)}, r"\['weight'\] .* can't fill torch.int64"),
        ({"wieght": None}, r"\['wieght'\] is not in .*'model.weight'"),
        ({"step": torch.zeros(())}, r"\['step'\] is not a tensor"),
        ({"weight": P("x")}, r"\['weight'\] .* no mesh"),
        ({"weight": hp.Layout(hp.Mesh((2,), ("x",), backend="abstract"), (4,), P())}, "holds no values"),
    ]:
        with pytest.raises(ShardingError, match=message):
            hp.load(tmp_path, {"model": like})


def test_what_cannot_be_saved_is_named_before_anything_is_written(tmp_path):
    for tree, format, message in [
        ({"x": torch.ones(2, device="meta")}, "dcp", r"\['x'\] is on the meta device"),
        ({"x": torch.ones(2).to_sparse()}, "dcp", r"\['x'\] .* nor dense"),
        ({"f": lambda: 0}, "dcp", r"\['f'\] is a function"),
        ({object(): 0}, "dcp", "has the key"),
        ({"step": 1}, "safetensors", r"can't hold tree\['step'\]"),
        ({"a": {"b": torch.ones(1)}}, "safetensors", "flat dict"),
        (torch.ones(1), "safetensors", "a dict of tensors"),
        ({}, "zip", "format must be"),
    ]:
        with pytest.raises(ShardingError, match=message):
            hp.save(tree, tmp_path, format=format)
    assert not list(tmp_path.iterdir())


def test_ranks_that_disagree_are_all_told(gloo, tmp_path):
    rank, x = line().local_coords[0]["x"], put(torch.ones(4), "x")
    for tree, path, message in [
        ({"step": rank}, tmp_path, r"\['step'\] differs between ranks: rank 0 has 0, and rank 1 has 1"),
        ({"x": torch.tensor(rank == 2)}, tmp_path, r"\['x'\] differs .* rank 2"),
        ({"x": x} if rank else {}, tmp_path, r"ranks \[0\] don't save it"),
        ({"x": x}, tmp_path / str(rank), "the path differs"),
        ({"x": x, rank: print if rank == 1 else 0}, tmp_path, r"tree\[1\] .* \(on rank 1\)"),
    ]:
        with pytest.raises(ShardingError, match=message):
            hp.save(tree, path)


def test_ranks_that_load_different_checkpoints_are_told(gloo, tmp_path):
    for step in range(2):
        hp.save(x := put(torch.full((4,), step), "x"), tmp_path / str(step))
    with pytest.raises(ShardingError, match="ranks 0 and 3 see different checkpoints"):
        hp.load(tmp_path / str(dist.get_rank() // 3), x)


def test_an_error_on_one_rank_is_one_on_all_and_keeps_the_last_checkpoint(gloo, tmp_path):
    rank, x = line().local_coords[0]["x"], put(torch.arange(8.0), "x")
    for format, culprit, step in [
        ("dcp", 2, "os.fsync"),
        ("dcp", 0, "os.replace"),
        ("safetensors", 0, "hp.checkpoint.safetensors.Writer.add"),
    ]:
        hp.save({"a": x, "b": x + 1}, tmp_path / format, format=format)
        with mock.patch(step if rank == culprit else "os.getlogin", side_effect=OSError("No space left")):
            with pytest.raises(ShardingError, match=rf"No space left \(on rank {culprit}\)"):
                hp.save({"a": -x, "b": -x}, tmp_path / format, format=format)
        assert_equal(hp.load(tmp_path / format), hp.gather({"a": x, "b": x + 1}))


def test_a_load_that_fails_on_one_rank_changes_nothing_on_any(gloo, tmp_path):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(put(torch.ones(8), "x"))
    hp.save({"weight": put(torch.zeros(8), "x")}, tmp_path)
    (file,) = tmp_path.glob("*-2.distcp")
    dist.barrier()
    if dist.get_rank() == 2:
        file.write_bytes(flipped(file.read_bytes(), 700))
    with names(file):
        hp.load(tmp_path, model)
    assert_equal(model.weight, torch.ones(8))


KILLED = """
import itertools, os, signal, sys, torch, hp

folder, format = sys.argv[1:]
mesh = hp.Mesh((2,), ("x",))
tree = lambda n: {key: hp.distribute(torch.full((4,), n), mesh, hp.P("x")) for key in "ab"}
for moment in itertools.count():
    hp.save(tree(0), folder, format=format)
    if not os.fork():
        calls = itertools.count()

        def die(frame, event, function):  # before and after each call that changes the disk
            changes = ("open", "write", "flush", "fsync", "replace", "unlink")
            if event.startswith("c_") and function.__name__ in changes and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(die)
        hp.save(tree(1), folder, format=format)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    print(status, *set(torch.cat(list(hp.load(folder).values())).tolist()))
    if status != -signal.SIGKILL:
        break
"""


@pytest.mark.parametrize("format", ["dcp", "safetensors"])
def test_a_save_killed_at_any_point_leaves_one_whole_checkpoint(format, tmp_path):
    theirs = ["notes.txt", "hp-notes.tmp", "__0_0.distcp"]
    for name in theirs:
        (tmp_path / name).write_text("mine")
    command = [sys.executable, "-c", KILLED, tmp_path, format]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=200).stdout.splitlines()
    old, new = f"{-signal.SIGKILL} 0", f"{-signal.SIGKILL} 1"
    assert lines.count(old) > 10 and new in lines
    assert lines == [old] * lines.count(old) + [new] * lines.count(new) + ["0 1"]
    assert all((tmp_path / name).read_text() == "mine" for name in theirs)
    assert len(list(tmp_path.iterdir())) == len(theirs) + (2 if format == "dcp" else 1)


def test_hp_needs_neither_numpy_nor_safetensors(tmp_path):
    script = """
import sys
sys.modules["numpy"] = sys.modules["safetensors"] = None
import torch, hp
assert "torch.distributed.checkpoint" not in sys.modules
for format in ("safetensors", "dcp"):
    hp.save({"x": torch.ones(2)}, sys.argv[1], format=format)
    assert hp.load(sys.argv[1])["x"].tolist() == [1, 1]
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script, tmp_path], check=True, timeout=200)
