"""A gradient is split like its value.

Dispatch sits under autograd, so it sees backward ops as any others. But it can tell which autograd node is
running, and which forward op made that node: both go by one sequence number.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.layout import Layout
from hp.ops.factors import Plan, Steps
from hp.ops.operand import Operand
from hp.ops.schema import Args, Kwargs, pack, results
from hp.runtime.accumulation import end_for, has_pending_grad, reduced
from hp.runtime.context import MAIN, on_behalf_of, state, this_thread
from hp.runtime.runners.call import Call, Run
from hp.runtime.tensor import ShardedTensor, wrap
from hp.runtime.value import Value


class Forward(NamedTuple):
    split: tuple[Layout, ...] = ()  # the op's operands that were split
    gathered: tuple[Operand, ...] = ()  # those that it had to gather


_NOTHING = Forward()
_MOST_NODES = 1 << 15  # a node that is forgotten costs memory, never correctness
_OF_MAIN: collections.OrderedDict[int, Forward] = collections.OrderedDict()
_STAGES_OF_MAIN: collections.OrderedDict[int, Any] = collections.OrderedDict()


class _Notes(threading.local):
    """Each thread numbers its nodes from zero, so each has a table of its own."""

    def __init__(self) -> None:
        self.by_number = _OF_MAIN if this_thread.role == MAIN else collections.OrderedDict()
        self.stages = _STAGES_OF_MAIN if this_thread.role == MAIN else collections.OrderedDict()


_notes = _Notes()


def forward_of(node: Any) -> Forward:
    # A custom Function's backward is the user's own code, and its first op says nothing about the others.
    if isinstance(node, private.PythonNode):
        return _NOTHING
    return _notes.by_number.get(private.sequence_nr(node), _NOTHING)


def note_stage(stage: Any) -> None:
    """Where a forward op has run. `stage_of` gives it back for the op's node."""
    _notes.stages.setdefault(private.next_sequence_nr() - 1, stage)
    if len(_notes.stages) > 4 * _MOST_NODES:
        _notes.stages.popitem(last=False)


def stage_of(node: Any) -> Any:
    return None if isinstance(node, private.PythonNode) else _notes.stages.get(private.sequence_nr(node))


def leaving_hints(call: Call, how: Plan | Steps | None, run: Run) -> Run:
    """A forward op notes how its operands were split, for the node that autograd has just made for it."""
    plan = how if isinstance(how, Plan) else None
    moves = zip(call.operands, call.targets(plan) if plan else call.layouts)
    forward = Forward(
        split=tuple(layout.reduced for layout in call.layouts if layout.split_axes),
        gathered=tuple(old for old, new in moves if set(old.layout.split_axes) - set(new.split_axes)),
    )
    # A gradient needs no hint where it has its operand's shape, or is a rearrangement of what has.
    made = plan.out_layouts if plan and (call.schema.is_view or torch.Tag.pointwise in call.op.tags) else ()
    alike = made and all(out and all(out.numel == layout.numel for layout in forward.split) for out in made)
    if not forward.gathered and (alike or not forward.split):
        return run

    def hinting(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        if torch.is_grad_enabled():
            _note(forward)
        return run(args, kwargs, operands)

    return hinting


def _note(forward: Forward) -> None:
    """The first op to see a node's number is the one that made it; its steps may add what they gather."""
    number, notes = private.next_sequence_nr() - 1, _notes.by_number
    first = notes.get(number)
    if first is None:
        notes[number] = forward
        if len(notes) > _MOST_NODES:
            notes.popitem(last=False)
    elif forward.gathered and state.op:
        notes[number] = Forward(first.split, tuple(dict.fromkeys(first.gathered + forward.gathered)))


def scattering_early(call: Call, how: Plan | Steps | None, run: Run) -> Run:
    """Reduce a gathered weight's gradient as soon as it is made: kept pending, each would be whole until the end."""
    may_pend = isinstance(how, Steps) or (how and any(out and out.pending for out in how.out_layouts))
    # A write to a view must reach its base. But a matmul's backward ends by transposing the finished gradient.
    if not may_pend or call.schema.written or (call.schema.is_view and call.schema.name not in ("t", "transpose")):
        return run

    def scattering(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        result, node = run(args, kwargs, operands), private.current_node()
        if node is None or not (gathered := forward_of(node).gathered) or not state.sync or state.op:
            return result
        with on_behalf_of(call.op, call.layouts):
            return pack(result, (_scattered(x, gathered, node) for x in results(result)))

    return scattering


def _scattered(x: Any, gathered: tuple[Operand, ...], node: Any) -> Any:
    for operand in gathered if isinstance(x, ShardedTensor) else ():
        if target := _scattered_layout(x._value.operand, operand):
            end = end_for(node, target.numel)
            if hasattr(end, "reduce_dtype") or has_pending_grad(end):  # it is reduced there
                return x
            return wrap(reduced(x._value, target, getattr(end, "variable", None)))
    return x


@functools.lru_cache(maxsize=1024)
def _scattered_layout(grad: Operand, gathered: Operand) -> Layout | None:
    """Where the gradient belongs, if it is that of the operand."""
    mine, theirs = grad.layout, gathered.layout
    stay = [mark for mark in mine.pending if mark[0] not in theirs.split_axes]
    if (theirs.shape, gathered.order) == (mine.shape, grad.order) and len(stay) < len(mine.pending):
        return theirs.replace(dtype=mine.dtype, pending=stay, owners=())
    return None


@contextlib.contextmanager
def no_sync() -> Iterator[None]:
    """Leave parameters' gradients pending: the first backward outside the block reduces all that has accumulated.

    >>> mesh = hp.Mesh((2,), ("dp",))
    >>> w, x = hp.distribute((torch.ones(3), torch.ones(4, 3)), mesh, (hp.P(), hp.P("dp")))
    >>> with hp.no_sync():
    ...     (x @ w.requires_grad_()).sum().backward()
    >>> hp.layout_of(w.grad)
    f32[3]{sum@dp}
    >>> (x @ w).sum().backward()
    >>> hp.layout_of(w.grad), w.grad.tolist()
    (f32[3], [8.0, 8.0, 8.0])
    """
    with state.set(sync=False):
        yield
