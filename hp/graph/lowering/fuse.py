"""Fewer and cheaper kernels for a program that is replayed as it is."""

import collections
import dataclasses
from typing import Any

import torch

from hp.compat.private import Op
from hp.graph.lowering.simplify import Rewriter
from hp.graph.program import Exchange, Kernel, Program, Var
from hp.ops.schema import schema_of

aten = torch.ops.aten


class _Matcher(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.uses = collections.Counter([var for kernel in program.kernels for var in kernel.reads] + program.outputs)

    def match(self, pattern: Any, item: Any, found: dict[str, Any]) -> bool:
        """A pattern is a name to bind, a constant, or (op or ops, *patterns for its arguments)."""
        if isinstance(pattern, str):
            return found.setdefault(pattern, item) is item
        if not isinstance(pattern, tuple):
            return not isinstance(item, Var) and item == pattern
        kernel = item if isinstance(item, Kernel) else self.maker.get(item) if isinstance(item, Var) else None
        ops = pattern[0] if isinstance(pattern[0], tuple) else pattern[:1]
        if kernel is None or kernel.target not in ops or kernel.kwargs or len(kernel.args) != len(pattern) - 1:
            return False
        # The fused kernel reads its operands later than the parts did.
        if any(var.storage in self.last_write for var in kernel.reads):
            return False
        return all(self.match(part, arg, found) for part, arg in zip(pattern[1:], kernel.args))


_MUL, _ADD = (aten.mul.Tensor, aten.mul.Scalar), (aten.add.Tensor, aten.add.Scalar)
_SIGMOID = (aten.sigmoid.default, "x")
# What autograd writes for silu when it must stay differentiable, as under torch.func.grad.
_SILU_BACKWARD = (_MUL, (_MUL, "grad", _SIGMOID), (_ADD, (_MUL, "x", (aten.rsub.Scalar, _SIGMOID, 1)), 1))


def _fused(new: _Matcher, kernel: Kernel) -> Kernel:
    found: dict[str, Any] = {}
    if (
        new.match(_SILU_BACKWARD, kernel, found)
        and found["x"].form[:3] == found["grad"].form[:3] == kernel.out.form[:3]
    ):
        return kernel.replace(target=aten.silu_backward.default, args=(found["grad"], found["x"]))
    for a, b in (kernel.args, kernel.args[::-1]) if kernel.target is aten.add.Tensor and not kernel.kwargs else ():
        found = {}
        if new.match((aten.mm.default, "a", "b"), b, found) and new.uses[b] == 1 and isinstance(a, Var):
            if a.form[:3] == b.form[:3] and b.dtype.itemsize > 2:  # in half precision the one rounding less would show
                return kernel.replace(target=aten.addmm.default, args=(a, found["a"], found["b"]))
    return _accumulating(new, kernel) if kernel.target is aten.add_.Tensor and not kernel.kwargs else kernel


def _accumulating(new: _Matcher, kernel: Kernel) -> Kernel:
    """A product that is added to a total, as a weight's gradient is, needs no memory of its own."""
    (total, term), found = kernel.args, dict[str, Any]()
    if new.match((aten.mm.default, "a", "b"), term, found) and new.uses[term] == 1 and term.dtype.itemsize > 2:
        if total.form[:3] == term.form[:3]:
            return kernel.replace(
                target=aten.addmm_.default, args=(total, found["a"], found["b"]), line=new.maker[term].line
            )
    return kernel


def _without_scratch(kernels: list[Kernel]) -> list[Kernel]:
    """C++ spells `1 - x` as empty_like, fill_ and sub_."""
    new: list[Kernel] = []
    for kernel in kernels:
        new.append(kernel)
        if [n.target for n in new[-3:]] == [aten.empty_like.default, aten.fill_.Scalar, aten.sub_.Tensor]:
            empty, fill, sub = new[-3:]
            if fill.args[0] is empty.out and sub.args == (empty.out, empty.args[0]) and not sub.kwargs:
                if empty.out.dtype.is_floating_point and empty.out.form[:3] == empty.args[0].form[:3]:
                    new[-3:] = [empty.replace(target=aten.rsub.Scalar, args=(empty.args[0], fill.args[1]), kwargs={})]
    return new


def fuse(program: Program) -> Program:
    program = Program(program.inputs, _without_scratch(program.kernels), program.outputs)
    new = _Matcher(program)
    for kernel in program.kernels:
        new.keep(_fused(new, kernel))
    return new.finish()


def _in_place(op: Any) -> Op | None:
    """The form of a pointwise op that writes to its first operand."""
    if (
        not isinstance(op, Op)
        or op.namespace != "aten"
        or (torch.Tag.pointwise not in op.tags and op is not aten.addmm.default)
    ):
        return None
    packet = getattr(aten, schema_of(op).name + "_", None)
    form = getattr(packet, op.name().partition(".")[2] or "default", None)
    return form if form is not None and schema_of(form).functional is op else None


def reuse_memory(program: Program) -> Program:
    """Write a result over an operand that nothing needs afterwards."""
    new = Rewriter(program)
    for index, original in enumerate(program.kernels):
        kernel = new.renamed(original)
        homes = [var.storage for var in kernel.reads]
        spare = [var for var in kernel.reads if new.is_spare(var, index) and homes.count(var.storage) == 1]
        if isinstance(kernel.target, Exchange):
            kernel = kernel.replace(target=dataclasses.replace(kernel.target, spare=len(spare) == len(homes)))
        elif spare and isinstance(kernel.out, Var) and not kernel.pinned and (form := _in_place(kernel.target)):
            args = kernel.args
            commutes = kernel.target in (aten.add.Tensor, aten.mul.Tensor) and not kernel.kwargs
            commutes &= len({var.dtype for var in kernel.reads}) == 1  # a wider 0-d operand is rounded only if first
            args = args[::-1] if commutes and args[0] not in spare else args
            if args[0] in spare and args[0].form == kernel.out.form:
                new.stand_in(original.out, args[0])
                kernel = kernel.replace(target=form, args=args, out=None, writes=(args[0].storage,), recycles=True)
        new.keep(kernel)
    return new.finish()
