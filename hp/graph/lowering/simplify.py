"""Dead code, repeated work, chains of views and needless copies."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.graph.program import Exchange, Node, Program, Storage, Var, mapped

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten._unsafe_view.default)
_REACH = 200  # nodes: a result kept for longer would cost more memory than computing it again costs time


def live_steps(steps: Sequence[Any], wanted: Collection[Any]) -> set[int]:
    """The steps that the places in `wanted` depend on."""
    needed, live = set(wanted), set()
    for index in reversed(range(len(steps))):
        if steps[index].pinned or not needed.isdisjoint(steps[index].writes):
            live.add(index)
            needed.update(steps[index].reads)
    return live


def prune(program: Program, live: Collection[int] | None) -> Program:
    """Drop what nothing needs. A collective stays if its step is in `live`, or that is None: others may need it."""
    used = set(program.outputs)
    memory = {var.storage for var in program.outputs + program.inputs}
    kept = []
    for node in reversed(program.nodes):
        shared = isinstance(node.target, Exchange) and (live is None or node.step in live)
        if shared or node.pinned or not used.isdisjoint(node.outs) or not memory.isdisjoint(node.writes):
            kept.append(node)
            used.update(reads := node.reads)
            memory.update(var.storage for var in reads)
    return Program(program.inputs, kept[::-1], program.outputs)


class Rewriter:
    """Builds a program from another, node by node, in which some variables stand for others."""

    def __init__(self, program: Program) -> None:
        self.program, self.nodes = program, list[Node]()
        self.names: dict[Var, Var] = {}
        self.homes: dict[Storage, Storage] = {}
        self.maker: dict[Var, Node] = {}
        self.outside = {var.storage for var in program.inputs}
        self.escaping = {var.storage for var in program.outputs}
        self.last_write: dict[Storage, int] = {}
        self.last_use: dict[Storage, int] = {}
        for index, node in enumerate(program.nodes):
            self.last_write.update(dict.fromkeys(node.writes, index))
            self.last_use.update((var.storage, index) for var in node.reads)

    def renamed(self, node: Node) -> Node:
        args, kwargs = mapped(lambda var: self.names.get(var, var), (node.args, node.kwargs))
        return node.replace(
            args=args,
            kwargs=kwargs,
            out=mapped(self._rehomed, node.out),
            writes=tuple(self.homes.get(s, s) for s in node.writes),
        )

    def _rehomed(self, var: Var) -> Var:
        if var.storage in self.homes:
            self.names[var] = dataclasses.replace(var, storage=self.homes[var.storage])
        return self.names.get(var, var)

    def keep(self, node: Node) -> None:
        self.nodes.append(node)
        self.maker.update(dict.fromkeys(node.outs, node))

    def stand_in(self, old: Var, new: Var) -> None:
        """From here on `new` serves for `old`, a result of the original program."""
        self.names[old] = new
        gone, home = self.homes.get(old.storage, old.storage), new.storage
        if gone is not home:
            self.homes[old.storage] = home
            for table in (self.last_write, self.last_use):
                table[home] = max(table.get(home, -1), table.get(gone, -1))
            if gone in self.escaping:
                self.escaping.add(home)

    def is_spare(self, var: Var, index: int) -> bool:
        """Whether the node at `index` is the last to need the memory of `var`."""
        home = var.storage
        return (
            var.fills_storage
            and home not in self.outside
            and home not in self.escaping
            and self.last_use[home] <= index
        )

    def finish(self) -> Program:
        return Program(self.program.inputs, self.nodes, [self.names.get(var, var) for var in self.program.outputs])


def fold(program: Program) -> Program:
    new = Rewriter(program)
    seen: dict[Any, tuple[int, Node]] = {}
    for index, original in enumerate(program.nodes):
        node = new.renamed(original)
        if (
            node.is_view
            and node.target in RESHAPES
            and (parent := new.maker.get(node.args[0]))
            and parent.target in RESHAPES
        ):
            node = node.replace(args=(parent.args[0], node.args[1])) if parent.is_view else node
        same = _same_view(new, node) or _needless_copy(new, node, index) or _done_before(new, node, index, seen)
        if same:
            for old, var in zip(original.outs, same):
                new.stand_in(old, var)
        else:
            new.keep(node)
    return new.finish()


def _same_view(new: Rewriter, node: Node) -> list[Var] | None:
    """A view that leads back to something that it was made from."""
    step: Node | None = node
    while step and step.is_view and isinstance(node.out, Var):
        if step.args[0].form == node.out.form:
            return [step.args[0]]
        step = new.maker.get(step.args[0])
    return None


def _can_share(new: Rewriter, a: Var, b: Var, since: int) -> bool:
    """Whether no one could tell if two equal tensors were one."""
    unwritten = all(new.last_write.get(var.storage, -1) < since for var in (a, b))
    exposed = b.storage in new.escaping and (
        a.storage in new.escaping or a.storage in new.outside or not a.fills_storage
    )
    return unwritten and not exposed


def _needless_copy(new: Rewriter, node: Node, index: int) -> list[Var] | None:
    copies = node.target is aten.clone.default or (node.target is aten.pow.Tensor_Scalar and node.args[1] == 1)
    if copies and isinstance(source := node.args[0], Var) and source.form == node.out.form:
        if new.is_spare(source, index) or _can_share(new, source, node.out, index):
            return [source]
    return None


def _key(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    return id(item) if isinstance(item, Var | torch.Tensor) else (type(item), repr(item))


def _done_before(new: Rewriter, node: Node, index: int, seen: dict[Any, tuple[int, Node]]) -> list[Var] | None:
    if not isinstance(node.target, Op) or node.target.namespace != "aten" or node.pinned or node.writes:
        return None
    key = node.target, _key(node.args), _key(list(node.kwargs.items()))
    then, earlier = seen.get(key, (0, None))
    if earlier and (
        node.is_view
        or (earlier.phase == node.phase and index - then < _REACH)  # checkpointing computes again on purpose
        and all(new.last_write.get(var.storage, -1) < then for var in node.reads)
        and all(_can_share(new, a, b, then) for a, b in zip(earlier.outs, node.outs))
    ):
        return earlier.outs
    seen[key] = index, node
    return None
