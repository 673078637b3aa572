"""Replay a program as one CUDA graph, which reads parameters where they lie."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hp.transforms.program import Exchange, Program

_WARM_UPS, _MOST_CAPTURES = 2, 8


def can_capture(program: Program) -> bool:
    """A graph replays GPU work alone, and its results are copied out of it, which would undo any aliasing."""
    for node in program.nodes:
        if isinstance(node.target, Exchange):
            if node.target.hops[0].source.mesh.backend == "distributed" and dist.get_backend() == "gloo":
                return False
        elif node.target.namespace != "aten" or any(isinstance(arg, torch.Tensor) for arg in node.args):
            return False  # a custom op may do anything on the host, and a constant is copied from there
        if any(var.device.type != "cuda" for var in node.reads + node.outs):
            return False
    homes = [var.storage for var in program.outputs]
    aliased = len(set(homes)) < len(homes) or any(var.storage in homes for var in program.inputs)
    return not aliased and not any(0 in var.form[1] for var in program.inputs)


class CudaGraph:
    """An input whose address has ever changed is copied into a buffer of the graph's. The others are not copied."""

    def __init__(self, run: Callable[..., Any], program: Program) -> None:
        self.run = run
        written = {storage for node in program.nodes for storage in node.writes}
        self.written = {i for i, var in enumerate(program.inputs) if var.storage in written}
        self.captures_left = _MOST_CAPTURES if can_capture(program) else 0
        self.calls, self.graph = 0, None
        self.addresses: list[int] = []
        self.buffers: dict[int, torch.Tensor] = {}

    def __call__(self, inputs: list[torch.Tensor]) -> Any:
        addresses = [x.data_ptr() for x in inputs]
        for i, (old, new) in enumerate(zip(self.addresses, addresses)):
            if old != new and i not in self.buffers:
                self.buffers[i], self.graph = inputs[i].new_empty_strided(inputs[i].shape, inputs[i].stride()), None
        self.addresses, self.calls = addresses, self.calls + 1
        if self.calls <= _WARM_UPS or (self.graph is None and not self.captures_left):
            return self.run(inputs)
        for i, buffer in self.buffers.items():
            buffer.copy_(inputs[i])
        if self.graph is None:
            self.captures_left -= 1
            self.graph = graph = torch.cuda.CUDAGraph()  # type: ignore[assignment]
            with torch.cuda.graph(graph):
                self.outputs = self.run([self.buffers.get(i, x) for i, x in enumerate(inputs)])
        self.graph.replay()  # type: ignore[attr-defined]
        for i in self.written & self.buffers.keys():
            inputs[i].copy_(self.buffers[i])
        return [x.clone() for x in self.outputs]
