"""A gradient is split like its value.

Dispatch sits under autograd, so it sees backward ops as any others. But it can tell which autograd node is
running, and which forward op made that node: both go by one sequence number.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.layout import Layout
from hp.ops.factors import Plan, Steps
from hp.ops.meta import Operand
from hp.ops.schema import Args, Kwargs, pack, results
from hp.runtime import aliasing
from hp.runtime.agreement import agree
from hp.runtime.context import MAIN, on_behalf_of, state, this_thread
from hp.runtime.runners.call import Call, Run
from hp.runtime.tensor import ShardedTensor, become, wrap
from hp.runtime.value import Plain, Value, blank

aten = torch.ops.aten


class Forward(NamedTuple):
    split: tuple[Layout, ...] = ()  # the op's operands that were split
    gathered: tuple[Operand, ...] = ()  # those that it had to gather


_NOTHING = Forward()
_MOST_NODES = 1 << 15  # a node that is forgotten costs memory, never correctness
_OF_MAIN: collections.OrderedDict[int, Forward] = collections.OrderedDict()


class _Notes(threading.local):
    """Each thread numbers its nodes from zero, so each has a table of its own."""

    def __init__(self) -> None:
        self.by_number = _OF_MAIN if this_thread.role == MAIN else collections.OrderedDict()


_notes = _Notes()


def forward_of(node: Any) -> Forward:
    # A custom Function's backward is the user's own code, and its first op says nothing about the others.
    if isinstance(node, private.PythonNode):
        return _NOTHING
    return _notes.by_number.get(private.sequence_nr(node), _NOTHING)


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
            return pack(result, (_scattered(x, gathered) for x in results(result)))

    return scattering


def _scattered(x: Any, gathered: tuple[Operand, ...]) -> Any:
    for operand in gathered if isinstance(x, ShardedTensor) else ():
        mine, theirs = x._value.layout, operand.layout
        stay = [mark for mark in mine.pending if mark[0] not in theirs.split_axes]
        if (theirs.shape, operand.order) == (mine.shape, x._value.operand.order) and len(stay) < len(mine.pending):
            return wrap(aliasing.copy(x._value, theirs.replace(dtype=mine.dtype, pending=stay, owners=())))
    return x


SUMMING = (aten.detach.default, aten.new_empty_strided.default, aten.add_.Tensor, aten.add.Tensor, aten.clone.default)


def summed(node: Any, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """One of the `SUMMING` ops, if autograd is adding or storing gradients by it. Otherwise NotImplemented."""
    if type(node) is private.AccumulateGrad:
        return NotImplemented if state.op else _accumulate(node.variable, op, args)
    return _add_terms(args, kwargs) if op is aten.add.Tensor and not state.op else NotImplemented


def _add_terms(args: Any, kwargs: Any) -> Any:
    """A gradient plus a pending one stays pending: more terms may follow, as where a residual meets q, k and v."""
    a, b = args
    if kwargs or type(a) is not ShardedTensor or type(b) is not ShardedTensor:
        return NotImplemented
    if a._value.layout.pending == b._value.layout.pending:
        return NotImplemented
    done, term = sorted((x._value for x in args), key=lambda value: len(value.layout.pending))
    layout = term.layout
    sums = {kind for _, kind in layout.pending} == {"sum"}
    if not sums or done.layout is not layout.reduced or layout.owners or layout.is_manual or term.known():
        return NotImplemented
    return aten.add.Tensor(*(wrap(aliasing.copy(done, layout)) if x._value is done else x for x in args))


def _accumulate(leaf: torch.Tensor, op: Any, args: Any) -> Any:
    """An op by which autograd fills `leaf.grad`, such that it ends in the leaf's layout, or plain for a plain leaf."""
    x, adding = args[0], op in (aten.add_.Tensor, aten.add.Tensor)
    agree.on_gradient(next(arg for arg in args if isinstance(arg, ShardedTensor))._value.layout.mesh)
    if (
        x.shape != leaf.shape
        or x is leaf
        or (adding and (x is not leaf.grad or not isinstance(args[1], ShardedTensor)))
    ):
        return NotImplemented
    grad = args[1] if adding else x
    value, plain = grad._value, not isinstance(leaf, ShardedTensor)
    if value.layout.is_manual:
        return NotImplemented
    layout = value.layout.whole if plain else leaf._value.layout.reduced.replace(dtype=value.layout.dtype)  # type: ignore[attr-defined]
    if not state.sync and not plain and value.layout.pending:
        layout = value.layout.fetched
    finish = (lambda v: v.shards[0]) if plain else wrap
    with on_behalf_of("accumulating a gradient", asked=True, inside=True):
        if op is aten.new_empty_strided.default:
            return finish(blank(Operand(layout, args[2], value.operand.device), value.shards[0]))
        if not adding:
            fits = not plain and layout is value.layout and not value.memory.link
            return NotImplemented if fits else finish(aliasing.copy(value, layout))
        if op is aten.add_.Tensor and (not isinstance(x, ShardedTensor) or x._value.layout is layout):
            return NotImplemented
        # Whatever is pending is added first and reduced once.
        old = x._value if isinstance(x, ShardedTensor) else Plain(x, layout.mesh)
        common = max(old.layout, value.layout, key=lambda l: len(l.pending)).fetched
        terms = zip(aliasing.read(old, common), aliasing.read(value, common))
        total = finish(aliasing.copy(Value(old.operand.moved(common), tuple(a + b for a, b in terms)), layout))
    if op is aten.add_.Tensor:
        become(x, total) if not plain else x.copy_(total)
        return x
    return total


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
