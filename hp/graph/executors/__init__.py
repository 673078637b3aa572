"""The ways to run a program: as straight-line Python, by Inductor, or as a CUDA graph."""

from collections.abc import Callable
from typing import Any

from hp.graph.executors import codegen, cuda_graph, host, inductor
from hp.graph.lowering import for_replay
from hp.graph.program import Program


def _compiled(program: Program) -> Callable[..., Any]:
    if inductor.accepts(program) and (compiled := inductor.build(program)):
        return compiled
    return codegen.build(for_replay(program))


def build_without_graphs(program: Program, compile: bool) -> Callable[..., Any]:
    """As `build`, for a program of which several runs are under way at once, so that they can't share memory."""
    return _compiled(program) if compile and program.kernels else codegen.build(for_replay(program), empties=True)


def uses_cuda(program: Program) -> bool:
    return any(var.device.type == "cuda" for kernel in program.kernels for var in kernel.reads + kernel.outs)


def graph_obstacle(program: Program) -> str | None:
    """Why this rank can't replay the compiled program as a CUDA graph."""
    return cuda_graph.obstacle(host.split(program).device)


def build(program: Program, compile: bool, results: int) -> Callable[..., Any]:
    """A function from the input tensors to the output tensors, to be called below autograd. It may empty the list.

    results: how many of the outputs the caller gets. The rest are saved for a backward.
    """
    if not compile:
        return codegen.build(for_replay(program), empties=True)
    if not uses_cuda(program):
        return _compiled(program)
    parts = host.split(program)
    if cuda_graph.obstacle(parts.device):  # the other ranks must hear of it
        return cuda_graph.CudaGraph(_compiled(program), program, results, can_capture=False)
    first_saved = results - sum(position < results for position in parts.host_results)
    graph = cuda_graph.CudaGraph(_compiled(parts.device), parts.device, first_saved, can_capture=True)
    return host.joined(parts, codegen.build(parts.host), graph)
