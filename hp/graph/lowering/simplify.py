"""Dead code, repeated work, chains of views and needless copies."""

import dataclasses
from typing import Any

import torch

from hp.compat.private import Op
from hp.graph.program import Exchange, Kernel, Program, Storage, Var, mapped

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten._unsafe_view.default)
_REACH = 200  # kernels: a result kept for longer would cost more memory than computing it again costs time


def prune(program: Program) -> Program:
    """Drop the kernels that nothing needs. A collective stays, since other ranks may need it."""
    used = set(program.outputs)
    memory = {var.storage for var in program.outputs + program.inputs}
    kept = []
    for kernel in reversed(program.kernels):
        shared = isinstance(kernel.target, Exchange)
        if shared or kernel.pinned or not used.isdisjoint(kernel.outs) or not memory.isdisjoint(kernel.writes):
            kept.append(kernel)
            used.update(reads := kernel.reads)
            memory.update(var.storage for var in reads)
    return Program(program.inputs, kept[::-1], program.outputs)


class Rewriter:
    """Builds a program from another, kernel by kernel, in which some variables stand for others."""

    def __init__(self, program: Program) -> None:
        self.program, self.kernels = program, list[Kernel]()
        self.names: dict[Var, Var] = {}
        self.homes: dict[Storage, Storage] = {}
        self.maker: dict[Var, Kernel] = {}
        self.outside = {var.storage for var in program.inputs}
        self.escaping = {var.storage for var in program.outputs}
        self.last_write: dict[Storage, int] = {}
        self.last_use: dict[Storage, int] = {}
        for index, kernel in enumerate(program.kernels):
            self.last_write.update(dict.fromkeys(kernel.writes, index))
            self.last_use.update((var.storage, index) for var in kernel.reads)

    def renamed(self, kernel: Kernel) -> Kernel:
        new = kernel.reading(self.names)
        if self.homes.keys().isdisjoint([*kernel.writes, *[var.storage for var in kernel.outs]]):
            return new
        writes = tuple(self.homes.get(home, home) for home in kernel.writes)
        return new.replace(out=mapped(self._rehomed, kernel.out), writes=writes)

    def _rehomed(self, var: Var) -> Var:
        if var.storage in self.homes:
            self.names[var] = dataclasses.replace(var, storage=self.homes[var.storage])
        return self.names.get(var, var)

    def keep(self, kernel: Kernel) -> None:
        self.kernels.append(kernel)
        self.maker.update(dict.fromkeys(kernel.outs, kernel))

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
        """Whether the kernel at `index` is the last to need the memory of `var`."""
        home = var.storage
        return (
            var.fills_storage
            and home not in self.outside
            and home not in self.escaping
            and self.last_use[home] <= index
        )

    def finish(self) -> Program:
        return Program(self.program.inputs, self.kernels, [self.names.get(var, var) for var in self.program.outputs])


def fold(program: Program) -> Program:
    new = Rewriter(program)
    seen: dict[Any, tuple[int, Kernel]] = {}
    for index, original in enumerate(program.kernels):
        kernel = new.renamed(original)
        if (
            kernel.is_view
            and kernel.target in RESHAPES
            and (parent := new.maker.get(kernel.args[0]))
            and parent.target in RESHAPES
        ):
            kernel = kernel.replace(args=(parent.args[0], kernel.args[1])) if parent.is_view else kernel
        same = _same_view(new, kernel) or _needless_copy(new, kernel, index) or _done_before(new, kernel, index, seen)
        if same:
            for old, var in zip(original.outs, same):
                new.stand_in(old, var)
        else:
            new.keep(kernel)
    return new.finish()


def _same_view(new: Rewriter, kernel: Kernel) -> list[Var] | None:
    """A view that leads back to something that it was made from."""
    step: Kernel | None = kernel
    while step and step.is_view and isinstance(kernel.out, Var):
        if step.args[0].form == kernel.out.form:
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


def _needless_copy(new: Rewriter, kernel: Kernel, index: int) -> list[Var] | None:
    copies = kernel.target is aten.clone.default or (kernel.target is aten.pow.Tensor_Scalar and kernel.args[1] == 1)
    if copies and isinstance(source := kernel.args[0], Var) and source.form == kernel.out.form:
        if new.is_spare(source, index) or _can_share(new, source, kernel.out, index):
            return [source]
    return None


def _key(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    return id(item) if isinstance(item, Var | torch.Tensor) else (type(item), repr(item))


def _done_before(new: Rewriter, kernel: Kernel, index: int, seen: dict[Any, tuple[int, Kernel]]) -> list[Var] | None:
    if not isinstance(kernel.target, Op) or kernel.target.namespace != "aten" or kernel.pinned or kernel.writes:
        return None
    key = kernel.target, _key(kernel.args), _key(list(kernel.kwargs.items()))
    then, earlier = seen.get(key, (0, None))
    if earlier and (
        kernel.is_view
        or (earlier.phase == kernel.phase and index - then < _REACH)  # checkpointing computes again on purpose
        and all(new.last_write.get(var.storage, -1) < then for var in kernel.reads)
        and all(_can_share(new, a, b, then) for a, b in zip(earlier.outs, kernel.outs))
    ):
        return earlier.outs
    seen[key] = index, kernel
    return None
