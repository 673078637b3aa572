"""Running a program in place of the ops that it was traced from."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hp.compat import private
from hp.graph import executors
from hp.graph.program import Exchange, Program
from hp.runtime.agreement import agree
from hp.runtime.context import state
from hp.transforms.jit.outputs import Outputs
from hp.transforms.jit.plain_sources import PlainSources


class Replay:
    """A program, with what `record` should hear and what ranks should compare when it runs."""

    def __init__(
        self, program: Program, outputs: Outputs, fallbacks: list[str], plain: PlainSources | None, compile: bool
    ) -> None:
        self.program, self.outputs, self.fallbacks, self.plain = program, outputs, fallbacks, plain
        self.compile, self.collectives = compile, program.collectives
        hops = [node.target.hops[0] for node in program.nodes if isinstance(node.target, Exchange)]
        real = [hop for hop in hops if hop.source.mesh.backend == "distributed"]
        self.widest = max(real, key=lambda hop: hop.source.mesh.count(hop.axes), default=None)  # of those that travel

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return executors.build(self.program, self.compile, len(self.outputs.vars))

    def listing(self, title: str) -> str:
        text = executors.codegen.listing(self.program, title)
        if not self.compile or not executors.uses_cuda(self.program):
            return text
        if obstacle := executors.graph_obstacle(self.program):
            return f"# This runs without a CUDA graph, since {obstacle}.\n{text}"
        return f"# This can be captured as a CUDA graph.\n{text}"

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        function = self.function
        for log in state.logs:
            log.collectives += self.collectives
            log.fallbacks += self.fallbacks
        with private.below_autograd(), torch.enable_grad():  # some kernels keep what backward needs only in grad mode
            if self.plain:
                self.plain.note(tensors)
            check = self.widest and agree.before_collective(self.widest.source.mesh, self.widest.axes)
            results = function(tensors)
        if check:
            check()
        return results
