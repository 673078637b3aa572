"""What each process of a job checks: `torchrun -m tests.gpu.ranks START FOLDER WHAT`. See test_ranks.py."""

from tests.gpu.device import DEVICE  # before torch  # noqa: I001

import itertools
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import hp
from hp import P
from tests.gpu import llama
from tests.gpu.counting import graph_calls
from tests.gpu.oracle import assert_close, assert_matches, randn

RANK, SIZE = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
SHAPE = (2, SIZE // 2) if SIZE % 2 == 0 else (SIZE, 1)
LIBRARY = "nccl" if DEVICE == "cuda" else "gloo"


def mesh_on(device=DEVICE, **options):
    return hp.Mesh(SHAPE, ("x", "y"), device=device, backend="distributed", **options)


def after_a_mesh_on_the_cpu():
    assert hp.distribute(torch.ones(8), mesh_on("cpu"), P("x")).sum().item() == 8


STARTS = {
    "hp": lambda: None,
    "cpu-first": after_a_mesh_on_the_cpu,
    "bare": lambda: dist.init_process_group(),
    "named": lambda: dist.init_process_group(f"{DEVICE}:{LIBRARY}"),
    "device-mesh": lambda: init_device_mesh(DEVICE, (SIZE,)),
    "gloo": lambda: dist.init_process_group("gloo"),
}


def moves(mesh):
    specs = [P(), P("x"), P(None, "x"), P("x", "y"), P(("y", "x"))]
    for dtype, rows in itertools.product([torch.bfloat16, torch.bool, torch.complex64], [8, 3]):
        x = randn(rows, 8).relu().to(dtype)
        for source, target in itertools.permutations(specs, 2):
            assert torch.equal(hp.gather(hp.reshard(hp.distribute(x, mesh, source), target)), x)
    reduce = lambda x: (x.sum(0), x.amax(0), (x > 0).any(0), x.T @ x + x[0], (x @ x.T).softmax(0))
    assert_matches(reduce, [randn(7, 8, requires_grad=True)], mesh, [P("x", "y")])


def training(mesh, has_graphs):
    llama.assert_trains(mesh, "eager", dropout=0.1)
    llama.assert_trains(mesh, "jit", dtype=torch.bfloat16)
    with graph_calls() as calls:
        forward = llama.assert_trains(mesh, "compiled", steps=5)
    assert calls["replay"] == (6 if has_graphs else 0), calls
    return forward


def checkpoint(mesh, folder):
    x = randn(5, 7)
    hp.save({"x": hp.distribute(x, mesh, P("x", "y"))}, f"{folder}/run")
    assert_close(hp.load(f"{folder}/run", {"x": hp.Layout(mesh, x.shape, P(None, "x"))}), {"x": x})


def differing_data_is_refused(mesh):
    try:
        hp.distribute(randn(4) + RANK, mesh, P("x"))
    except hp.ShardingError as error:
        assert "differ" in str(error), error
    else:
        assert SIZE == 1


def one_fails_to_capture(mesh):
    """Then none replays, and the answers stay right."""
    staged, x = hp.jit(lambda x: x.softmax(0), compile=True), randn(8, 8)
    end = torch.cuda.CUDAGraph.capture_end

    def fail(graph):
        end(graph)
        graph.reset()
        torch.cuda.CUDAGraph.capture_end = end
        raise torch.OutOfMemoryError("no room for the graph")

    torch.cuda.CUDAGraph.capture_end = fail if RANK == SIZE - 1 else end
    with graph_calls() as calls:
        for _ in range(5):
            assert_close(staged(hp.distribute(x, mesh, P("x", "y"))), x.softmax(0))
    assert calls["capture_begin"] and not calls["replay"] and torch.cuda.CUDAGraph.capture_end is end, calls


def one_raises(mesh):
    x = hp.distribute(randn(8), mesh, P(("x", "y")))
    x.sum().item()
    if RANK == SIZE - 1:
        raise ValueError("a bad batch")
    x.sum().item()


def main(start, folder, what):
    warnings.filterwarnings("error", "hp.(jit|pipeline)")
    torch.manual_seed(0)
    shares_a_gpu = start == "gloo" and DEVICE == "cuda"
    if start not in ("hp", "cpu-first"):
        mesh = mesh_on("cuda:0" if shares_a_gpu else DEVICE)  # the job may be started after a mesh is made
    STARTS[start]()
    mesh = mesh_on("cuda:0" if shares_a_gpu else DEVICE)
    assert torch.ones(1).to(DEVICE).device == mesh.device
    assert mesh.device.index == (None if DEVICE == "cpu" else 0 if shares_a_gpu else RANK)
    checkpoint(mesh, folder)
    differing_data_is_refused(mesh)
    after_a_mesh_on_the_cpu()
    if what == "raise":
        one_raises(mesh)
    if what == "all":
        llama.assert_pipelines(mesh)
        moves(mesh)
        if has_graphs := DEVICE == "cuda" and not shares_a_gpu:
            one_fails_to_capture(mesh)
        return training(mesh, has_graphs)


if __name__ == "__main__":
    alive = main(*sys.argv[1:])  # its graphs must not keep the job from ending
    if sys.argv[1] not in ("hp", "cpu-first"):
        dist.destroy_process_group()
