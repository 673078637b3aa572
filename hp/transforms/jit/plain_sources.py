"""Where a program's plain tensors come from, so that ranks can check at each replay that they agree on them."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.graph.graph import Graph
from hp.graph.program import Kernel, Program, Storage, Var, mapped
from hp.graph.tracer import Tracer
from hp.layout import Mesh
from hp.ops.schema import schema_of
from hp.runtime.agreement import agree
from hp.runtime.rng.generators import get_state, set_state

_OVERWRITE = ("copy_", "fill_", "zero_")


@dataclasses.dataclass
class PlainSources:
    """All that decides the plain tensors which meet sharded ones, and the draws of sharded ops."""

    mesh: Mesh
    subject: str  # in words
    inputs: list[int]  # positions among the program's
    recipe: int  # a checksum of the plain ops that lead from those, with their constants
    draws: Any  # a random op that depends on the generator's state before the call, or None
    splits_a_draw: bool

    def note(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.inputs or self.recipe:
            agree.note_plain(self.mesh, self.subject, [tensors[i] for i in self.inputs], self.recipe)
        if self.draws:
            agree.note_draw(self.mesh, self.draws, None, self.splits_a_draw)


def plain_sources(tracer: Tracer, positions: range, inputs: Sequence[Var]) -> PlainSources | None:
    """For the nodes of a trace at these positions. None if no other process takes part."""
    met = [meeting for meeting in tracer.meetings if meeting.position in positions]
    drawn = {position: draw for position, draw in tracer.sharded_draws.items() if position in positions}
    if not met and not drawn:
        return None
    needed, recipe, later = set[Storage](), 0, list(met)
    draws = {position: op for position, (_, op, _) in drawn.items()}
    for position in reversed(positions):
        while later and later[-1].position >= position:
            needed.update(var.storage for var in later.pop().vars)
        for kernel in reversed((node := tracer.nodes[position]).kernels):
            if needed.isdisjoint([*kernel.writes, *(var.storage for var in kernel.outs)]):
                continue
            schema = schema_of(kernel.target) if isinstance(kernel.target, Op) else None
            if overwrites := bool(schema and schema.name in _OVERWRITE and kernel.args[0].fills_storage):
                needed.discard(kernel.args[0].storage)
            if not node.sharded:
                skips_first = overwrites or bool(schema and schema.reads_only_shape)
                needed.update(var.storage for var in kernel.reads[skips_first:])
                recipe = zlib.crc32(_spelled(kernel).encode(), recipe)
                if kernel.pinned:
                    draws[position] = kernel.target
    subject = f"a plain tensor that meets a sharded one under hp.jit, first at {met[0].line}," if met else ""
    mesh = met[0].mesh if met else next(iter(drawn.values()))[0]
    splits = any(split for _, _, split in drawn.values())
    # In order of use. That of the arguments may differ between processes, as in a dict that was made from a set.
    reads = [var for position in positions for symbol in tracer.nodes[position].operands for var in symbol.shards]
    first_use = {var.storage: k for k, var in reversed(list(enumerate(reads)))}
    sources = [i for i, var in enumerate(inputs) if var.storage in needed]
    sources.sort(key=lambda i: first_use.get(inputs[i].storage, len(reads)))
    return PlainSources(mesh, subject, sources, recipe, _first_unseeded(tracer, positions, draws), splits)


def inputs_of(program: Program, graph: Graph) -> list[Var]:
    """With stages, that includes plain tensors which only another rank reads, since all must compare the same ones."""
    used = Graph.of(graph.nodes, graph.outputs).inputs if graph.homes else ()
    plain = (var for symbol in used if not symbol.layout for var in symbol.shards)
    return list(dict.fromkeys([*program.unmade(), *plain]))


def _spelled(kernel: Kernel) -> str:
    """Without what differs between ranks by right, such as a GPU's number."""
    arguments = mapped(agree.checksum, (kernel.args, kernel.kwargs), torch.Tensor)
    return repr((kernel.target, mapped(lambda _: None, arguments, Var | torch.device)))


def _first_unseeded(tracer: Tracer, positions: range, draws: dict[int, Any]) -> Any:
    """The first of the draws, given by position, before which the program has not set the generator itself."""
    unseeded, tokens = True, dict[Var, bool]()
    for position in positions:
        if unseeded and position in draws:
            return draws[position]
        for kernel in tracer.nodes[position].kernels:
            if kernel.target is get_state:
                tokens[kernel.out] = unseeded
            elif kernel.target is set_state:
                unseeded = isinstance(kernel.args[1], Var) and tokens.get(kernel.args[1], False)
    return None
