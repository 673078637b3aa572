"""A program as straight-line Python: to run, and to read."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch

from hp.compat.private import Op
from hp.graph.lowering.simplify import RESHAPES
from hp.graph.program import Exchange, Node, Program, Var
from hp.runtime.agreement import agree
from hp.runtime.backends import backend_of
from hp.runtime.runners.bindings import quickest

aten = torch.ops.aten


def starter(exchange: Exchange) -> Callable[..., Any]:
    mesh, entry = exchange.hops[0].source.mesh, exchange.entry
    label = f"{entry.op} ({entry.where})"

    def start(shards: Any) -> Any:
        if mesh.backend == "distributed" and agree.always():
            agree.on_collective(mesh, "; ".join(agree.describe(hop, entry.op) for hop in exchange.hops))
        return backend_of(mesh).start_all(exchange.hops, shards, exchange.spare, label)

    return start


class _Writer:
    def __init__(self, program: Program) -> None:
        self.names = {
            var: f"v{i}"
            for i, var in enumerate(dict.fromkeys(itertools.chain(program.inputs, *(n.outs for n in program.nodes))))
        }
        self.constants: dict[str, Any] = {}

    def text(self, item: Any) -> str:
        if isinstance(item, Var):
            return self.names[item]
        if isinstance(item, list | tuple):
            return "[" + ", ".join(self.text(inner) for inner in item) + "]"
        return "None" if item is None else self.constant(item)

    def targets(self, out: Any) -> str:
        """What a node's results are assigned to. Those that are no tensors, such as sizes, are known already."""
        if isinstance(out, list | tuple):
            return "[" + ", ".join(map(self.targets, out)) + "]"
        return self.names[out] if isinstance(out, Var) else "_"

    def constant(self, item: Any) -> str:
        """Only numbers are written into the code."""
        if type(item) in (int, bool):
            return repr(item)
        self.constants[name := f"c{len(self.constants)}"] = item
        return name

    def line(self, node: Node, function: str) -> str:
        arguments = [self.text(arg) for arg in node.args] + [
            f"{name}={self.text(item)}" for name, item in node.kwargs.items()
        ]
        return f"{self.targets(node.out)} = " * bool(node.outs) + f"{function}({', '.join(arguments)})"


def build(program: Program) -> Callable[..., Any]:
    writer = _Writer(program)
    last = {var: node for node in program.nodes for var in node.outs + node.reads}
    exact = {storage for node in program.nodes if not node.recycles for storage in node.writes} | {
        var.storage for var in program.inputs
    }
    lines = ["def program(inputs):", f"    {writer.text(program.inputs)} = inputs", "    del inputs"]
    kept = set(program.outputs)
    for node in program.nodes:
        if isinstance(node.target, Exchange):
            function = starter(node.target)
        elif node.target in RESHAPES and (
            node.args[0].storage not in exact or node.target is aten._unsafe_view.default
        ):
            function = torch.reshape  # a real kernel may give other strides than its fake one did
        else:
            function = quickest(node.target, node.args, node.kwargs) if isinstance(node.target, Op) else node.target
        lines.append("    " + writer.line(node, writer.constant(function)))
        if dead := [
            writer.names[var] for var in dict.fromkeys(node.reads + node.outs) if last[var] is node and var not in kept
        ]:
            lines.append(f"    del {', '.join(dead)}")
    lines.append(f"    return {writer.text(program.outputs)}")
    exec(compile("\n".join(lines), "<hp program>", "exec"), writer.constants)
    return writer.constants["program"]


class _Reader(_Writer):
    def constant(self, item: Any) -> str:
        return f"<constant {_type(item)}>" if isinstance(item, torch.Tensor) else repr(item)


def _type(var: Any) -> str:
    return f"{str(var.dtype).removeprefix('torch.')}{list(var.shape)}"


def listing(program: Program, title: str) -> str:
    writer = _Reader(program)
    lines = [f"def {title}(", *(f"    {writer.names[var]}: {_type(var)}," for var in program.inputs), "):"]
    for node in program.nodes:
        name, remark = (
            str(node.target) if isinstance(node.target, Op) else getattr(node.target, "__name__", ""),
            ", ".join(map(_type, node.outs)),
        )
        if isinstance(node.target, Exchange):
            entry = node.target.entry
            name, remark = (
                f"{entry.kind}{list(entry.axes)}",
                f"{entry.nbytes:,} B for {entry.op} at {os.path.basename(entry.where)}",
            )
        lines.append(f"    {writer.line(node, name)}" + f"  # {remark}" * bool(remark))
    return "\n".join([*lines, f"    return {writer.text(program.outputs)}"])
