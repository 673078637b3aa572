"""Where a program's plain tensors come from, so that ranks can check at each replay that they agree on them."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.graph.program import Node, Storage, Var, mapped
from hp.graph.tracer import Tracer
from hp.layout import Mesh
from hp.ops.schema import schema_of
from hp.runtime.agreement import agree
from hp.transforms.jit import seeds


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


def plain_sources(tracer: Tracer, nodes: Sequence[Node], inputs: Sequence[Var], steps: range) -> PlainSources | None:
    """For the part of a trace that has these nodes and steps. None if no other process takes part."""
    met = [meeting for meeting in tracer.plain_met if meeting.step in steps]
    drawn = {step: draw for step, draw in tracer.sharded_draws.items() if step in steps}
    if not met and not drawn:
        return None
    needed, recipe, later = set[Storage](), 0, list(met)
    draws = {step: op for step, (_, op, _) in drawn.items()}
    for node in reversed(nodes):
        while later and later[-1].step >= node.step:
            needed.update(var.storage for var in later.pop().vars)
        if needed.isdisjoint([*node.writes, *(var.storage for var in node.outs)]):
            continue
        name = schema_of(node.target).name if isinstance(node.target, Op) else ""
        if overwrites := name in ("copy_", "fill_", "zero_") and node.args[0].fills_storage:
            needed.discard(node.args[0].storage)
        if node.step not in tracer.sharded_steps:
            reads_shape = name.endswith("_like") or name.startswith("new_")
            needed.update(var.storage for var in node.reads[overwrites or reads_shape :])
            recipe = zlib.crc32(_spelled(node).encode(), recipe)
            draws |= {node.step: node.target} if node.pinned else {}
    needed.update(var.storage for meeting in later for var in meeting.vars)
    subject = f"a plain tensor that meets a sharded one under hp.jit, first at {met[0].line}," if met else ""
    positions = [i for i, var in enumerate(inputs) if var.storage in needed]
    mesh = met[0].mesh if met else next(iter(drawn.values()))[0]
    splits = any(split for _, _, split in drawn.values())
    return PlainSources(mesh, subject, positions, recipe, _first_unseeded(nodes, draws), splits)


def _spelled(node: Node) -> str:
    """Without what differs between ranks by right, such as a GPU's number."""
    arguments = mapped(agree.checksum, (node.args, node.kwargs), torch.Tensor)
    return repr((node.target, mapped(lambda _: None, arguments, Var | torch.device)))  # type: ignore[arg-type]


def _first_unseeded(nodes: Sequence[Node], draws: dict[int, Any]) -> Any:
    """The first of the draws, which are given by step, before which the program has not set the generator itself."""
    events = [(node.step + 0.5, node) for node in nodes if node.target in (seeds.get_state, seeds.set_state)]
    unseeded, tokens = True, dict[Var, bool]()
    for _, event in sorted([*events, *draws.items()], key=lambda pair: pair[0]):
        if not isinstance(event, Node):
            if unseeded:
                return event
        elif event.target is seeds.get_state:
            tokens[event.out] = unseeded
        else:
            unseeded = isinstance(event.args[1], Var) and tokens.get(event.args[1], False)
    return None
