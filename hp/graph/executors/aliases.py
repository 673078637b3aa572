"""Inductor may change which tensors share memory. These undo that where someone could tell."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from hp.graph.program import Program, Storage, Var

aten = torch.ops.aten
_MADE_IN_PLACE = (
    *(aten.index_put, aten._unsafe_index_put),
    *(aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, aten.as_strided_scatter),
)


def _viewed(node: torch.fx.Node) -> torch.fx.Node:
    """The node whose memory this one's result is in."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return _viewed(source.args[0]) if getattr(source.target, "is_view", False) else node


def copy_overlaps(graph: torch.fx.Graph) -> None:
    """Inductor drops the clone in `x[1:] = x[:-1].clone()`, and then writes over what it has yet to read.

    So wherever an op that it may run in place reads the memory of its destination, put a clone back.
    """
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) not in _MADE_IN_PLACE:
            continue

        def apart(read: torch.fx.Node, node: torch.fx.Node = node) -> torch.fx.Node:
            if _viewed(read) is not _viewed(node.all_input_nodes[0]):
                return read
            with graph.inserting_before(node):
                return graph.call_function(aten.clone.default, (read,))

        node.args = (node.args[0], *torch.fx.map_arg(node.args[1:], apart))


def _placed(x: torch.Tensor, var: Var, memory: torch.Tensor) -> torch.Tensor:
    """A copy of `x` that lies in `memory` as `var` does in its storage."""
    new = x.new_empty(0).set_(memory.untyped_storage(), var.offset, var.shape, var.stride)
    new = new.conj() if x.is_conj() else aten._neg_view(new) if x.is_neg() else new
    unexpanded = tuple(slice(None if step else 1) for step in var.stride)
    new[unexpanded].copy_(x[unexpanded])
    return new


class Sharing:
    """Makes outputs share memory as traced. Inductor may merge equal tensors, or part a view from its base."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.wrong: set[Storage] | None = None  # the same in every run

    def _find_wrong(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> set[Storage]:
        given = {var.storage for var in self.program.inputs}
        owners = {x.untyped_storage().data_ptr(): var.storage for x, var in zip(inputs, self.program.inputs)}
        addresses: dict[Storage, int] = {}
        wrong = set()
        for x, var in zip(outputs, self.program.outputs):
            if x.numel() and var.storage not in given:
                address = x.untyped_storage().data_ptr()
                merged = owners.setdefault(address, var.storage) is not var.storage
                parted = addresses.setdefault(var.storage, address) != address
                if merged or parted:
                    wrong.add(var.storage)
        return wrong

    def __call__(self, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.wrong is None:
            self.wrong = self._find_wrong(inputs, outputs)
        if not self.wrong:
            return outputs
        traced = self.program.outputs
        devices = {var.storage: var.device for var in traced if var.storage in self.wrong}
        fresh = {home: torch.empty(home.nbytes, dtype=torch.uint8, device=device) for home, device in devices.items()}
        return [_placed(x, var, fresh[var.storage]) if var.storage in fresh else x for x, var in zip(outputs, traced)]
