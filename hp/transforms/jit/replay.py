"""Running a program in place of the ops that it was traced from."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hp.compat import private
from hp.graph import executors, lowering
from hp.graph.graph import Graph
from hp.graph.lowering.products import Joined, join_products
from hp.graph.program import Program
from hp.ops.schema import schema_of
from hp.runtime.agreement import agree
from hp.runtime.context import state
from hp.transforms.jit.outputs import Outputs
from hp.transforms.jit.plain_sources import PlainSources

_READ_OFFSETS = ("as_strided", "as_strided_copy", "as_strided_scatter")


def reads_offsets(targets: Iterable[Any]) -> bool:
    return any(schema_of(op).name in _READ_OFFSETS for op in {op for op in targets if isinstance(op, private.Op)})


class Replay:
    """A program, with what `record` should hear and what ranks should compare when it runs."""

    def __init__(
        self,
        graph: Graph,
        program: Program,
        outputs: Outputs,
        fallbacks: list[str],
        plain: PlainSources | None,
        compile: bool,
    ) -> None:
        compile &= not graph.homes  # neither Inductor nor a CUDA graph can take ghosts
        self.graph, self.program, self.outputs, self.compile = graph, lowering.simplified(program), outputs, compile
        self.collectives, self.fallbacks, self.plain = graph.collectives, fallbacks, plain
        real = [one.hops[0] for one in program.exchanges if one.hops[0].source.mesh.backend == "distributed"]
        self.widest = max(real, key=lambda hop: hop.source.mesh.count(hop.axes), default=None)  # of those that travel
        self.may_join = compile and not self.uses_offsets  # a joined weight has another offset

    @property
    def uses_offsets(self) -> bool:
        """Whether it depends on where its inputs start in their storage."""
        return self.outputs.alias_inputs or reads_offsets(kernel.target for kernel in self.program.kernels)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return self.joined.taking_the_parts(executors.build(self.joined.program, self.compile, len(self.outputs.vars)))

    @functools.cached_property
    def joined(self) -> Joined:
        return join_products(self.program) if self.may_join else Joined(self.program, [], [])

    def listing(self, title: str) -> str:
        text = executors.codegen.listing(self.joined.program, title)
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
            check = self.widest and agree.before_collective(self.widest.source.mesh, self.widest.meeting_axes)
            results = function(tensors)
        if check:
            check()
        return results
