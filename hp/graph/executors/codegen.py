"""A program as straight-line Python: to run, and to read."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch

from hp.compat.private import Op
from hp.graph.lowering.simplify import RESHAPES
from hp.graph.program import Exchange, Kernel, Program, Var
from hp.runtime.agreement import agree
from hp.runtime.backends import backend_of
from hp.runtime.runners.bindings import quickest

aten = torch.ops.aten


def starter(exchange: Exchange, borrows: bool = True) -> Callable[..., Any]:
    mesh, entry = exchange.hops[0].source.mesh, exchange.entry
    label = f"{entry.op} ({entry.where})"

    def start(shards: Any) -> Any:
        agree.on_collective(exchange.hops, entry.op)
        return backend_of(mesh).start(exchange.hops, shards, exchange.spare, label, borrows)

    return start


class _Writer:
    def __init__(self, program: Program) -> None:
        self.names = {
            var: f"v{i}"
            for i, var in enumerate(dict.fromkeys(itertools.chain(program.inputs, *(n.outs for n in program.kernels))))
        }
        self.constants: dict[str, Any] = {}

    def text(self, item: Any) -> str:
        if isinstance(item, Var):
            return self.names[item]
        if isinstance(item, list | tuple):
            return "[" + ", ".join(self.text(inner) for inner in item) + "]"
        return "None" if item is None else self.constant(item)

    def targets(self, out: Any) -> str:
        """What a kernel's results are assigned to. Those that are no tensors, such as sizes, are known already."""
        if isinstance(out, list | tuple):
            return "[" + ", ".join(map(self.targets, out)) + "]"
        return self.names[out] if isinstance(out, Var) else "_"

    def constant(self, item: Any) -> str:
        """Only numbers are written into the code."""
        if type(item) in (int, bool):
            return repr(item)
        self.constants[name := f"c{len(self.constants)}"] = item
        return name

    def line(self, kernel: Kernel, function: str) -> str:
        arguments = [self.text(arg) for arg in kernel.args] + [
            f"{name}={self.text(item)}" for name, item in kernel.kwargs.items()
        ]
        return f"{self.targets(kernel.out)} = " * bool(kernel.outs) + f"{function}({', '.join(arguments)})"


def build(program: Program, empties: bool = False) -> Callable[..., Any]:
    """empties: the function empties the list of its inputs, so that each can be freed after its last use."""
    writer = _Writer(program)
    exact = {storage for kernel in program.kernels if not kernel.recycles for storage in kernel.writes} | {
        var.storage for var in program.inputs
    }
    lines = ["def program(inputs):", f"    {writer.text(program.inputs)} = inputs"]
    lines.append("    inputs.clear()" if empties else "    del inputs")
    kept = set(program.outputs)
    for kernel, last_used in program.last_uses().items():
        if isinstance(kernel.target, Exchange):
            function = starter(kernel.target)
        elif kernel.target in RESHAPES and (
            kernel.args[0].storage not in exact or kernel.target is aten._unsafe_view.default
        ):
            function = torch.reshape  # a real kernel may give other strides than its fake one did
        else:
            function = (
                quickest(kernel.target, kernel.args, kernel.kwargs) if isinstance(kernel.target, Op) else kernel.target
            )
        lines.append("    " + writer.line(kernel, writer.constant(function)))
        if dead := [writer.names[var] for var in last_used if var not in kept]:
            lines.append(f"    del {', '.join(dead)}")
    lines.append(f"    return {writer.text(program.outputs)}")
    exec(compile("\n".join(lines), "<hp program>", "exec"), writer.constants)
    return writer.constants["program"]


class _Reader(_Writer):
    def constant(self, item: Any) -> str:
        return f"<constant {item.dtype}{list(item.shape)}>" if isinstance(item, torch.Tensor) else repr(item)


def listing(program: Program, title: str) -> str:
    writer = _Reader(program)
    lines = [f"def {title}(", *(f"    {writer.names[var]}: {var}," for var in program.inputs), "):"]
    for kernel in program.kernels:
        name, remark = (
            str(kernel.target) if isinstance(kernel.target, Op) else getattr(kernel.target, "__name__", ""),
            ", ".join(map(repr, kernel.outs)),
        )
        if isinstance(kernel.target, Exchange):
            entry = kernel.target.entry
            name, remark = (
                f"{entry.kind}{list(entry.axes)}",
                f"{entry.nbytes:,} B for {entry.op} at {os.path.basename(entry.where)}",
            )
        lines.append(f"    {writer.line(kernel, name)}" + f"  # {remark}" * bool(remark))
    return "\n".join([*lines, f"    return {writer.text(program.outputs)}"])
