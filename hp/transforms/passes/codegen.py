"""A program as straight-line Python: to run, and to read."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch

from hp import _torch
from hp._torch import Op
from hp.ops.schema import schema_of
from hp.runtime import agree
from hp.runtime.backends import backend_of
from hp.transforms.passes.simplify import RESHAPES
from hp.transforms.program import Exchange, Node, Program, Var, mapped

aten = torch.ops.aten


def starter(exchange: Exchange) -> Callable[..., Any]:
    mesh, entry = exchange.hops[0].source.mesh, exchange.entry
    label = f"{entry.op} ({entry.where})"

    def start(shards: Any) -> Any:
        if mesh.backend == "distributed" and agree.always():
            agree.on_collective(mesh, "; ".join(agree.describe(hop, entry.op) for hop in exchange.hops))
        return backend_of(mesh).start_all(exchange.hops, shards, exchange.spare, label)

    return start


class _Arrived(Exception):
    pass


class _Probe(_torch.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Arrived(op, schema_of(op).bind(args, kwargs or {}))


def _kind(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return (list, *dict.fromkeys(map(_kind, item)))
    return (Var, not item.shape, item.dtype) if isinstance(item, Var) else type(item)


_bindings: dict[Any, Callable[..., Any]] = {}


def _binding(node: Node) -> Callable[..., Any]:
    """The quickest Python function that reaches this very op with these very arguments: each is tried, to see."""
    op, schema = node.target, schema_of(node.target)
    key = op, *map(_kind, node.args), *((name, _kind(item)) for name, item in node.kwargs.items())
    if key not in _bindings:
        _bindings[key] = _torch.fast(op)
        args, kwargs = mapped(
            lambda var: torch.empty(var.shape, dtype=var.dtype, device="meta"), (node.args, node.kwargs)
        )
        describe = lambda bound: repr(mapped(id, list(bound.values()), torch.Tensor))
        for candidate in _torch.bindings(schema.name) if op.namespace == "aten" else []:
            try:
                with _torch.below_autograd(), _Probe():
                    candidate(*args, **kwargs)
            except _Arrived as call:
                if call.args[0] is op and describe(call.args[1]) == describe(schema.bind(args, kwargs)):
                    _bindings[key] = candidate
                    break
            except (TypeError, RuntimeError):
                pass
    return _bindings[key]


class _Writer:
    def __init__(self, program: Program) -> None:
        self.names = {
            var: f"v{i}"
            for i, var in enumerate(dict.fromkeys(itertools.chain(program.inputs, *(n.outs for n in program.nodes))))
        }
        self.constants: dict[str, Any] = {}

    def text(self, item: Any, blank: str = "None") -> str:
        if isinstance(item, Var):
            return self.names[item]
        if isinstance(item, list | tuple):
            return "[" + ", ".join(self.text(inner, blank) for inner in item) + "]"
        return blank if item is None else self.constant(item)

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
        return f"{self.text(node.out, '_')} = " * bool(node.outs) + f"{function}({', '.join(arguments)})"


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
            function = _binding(node) if isinstance(node.target, Op) else node.target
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
