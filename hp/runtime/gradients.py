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
from hp.ops.meta import Operand
from hp.runtime import value as values
from hp.runtime.agreement import agree
from hp.runtime.context import MAIN, on_behalf_of, state, this_thread
from hp.runtime.tensor import ShardedTensor, become, wrap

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


def note_forward(forward: Forward) -> None:
    """The first op to see a node's number is the one that made it; its steps may add what they gather."""
    number, notes = private.next_sequence_nr() - 1, _notes.by_number
    first = notes.get(number)
    if first is None:
        notes[number] = forward
        if len(notes) > _MOST_NODES:
            notes.popitem(last=False)
    elif forward.gathered and state.op:
        notes[number] = Forward(first.split, tuple(dict.fromkeys(first.gathered + forward.gathered)))


def forward_of(node: Any) -> Forward:
    # A custom Function's backward is the user's own code, and its first op says nothing about the others.
    return (
        _NOTHING if isinstance(node, private.PythonNode) else _notes.by_number.get(private.sequence_nr(node), _NOTHING)
    )


def scatter_early(x: Any, gathered: tuple[Operand, ...]) -> Any:
    """Reduce a gathered weight's gradient as soon as it is made: kept pending, each would be whole until the end."""
    if isinstance(x, ShardedTensor):
        mine = x._value.operand
        for operand in gathered:
            theirs = operand.layout
            stay = [mark for mark in mine.layout.pending if mark[0] not in theirs.split_axes]
            if (theirs.shape, operand.order) == (mine.layout.shape, mine.order) and len(stay) < len(
                mine.layout.pending
            ):
                return wrap(values.copy(x._value, theirs.replace(dtype=mine.layout.dtype, pending=stay, owners=())))
    return x


ACCUMULATES = (
    aten.detach.default,
    aten.new_empty_strided.default,
    aten.add_.Tensor,
    aten.add.Tensor,
    aten.clone.default,
)


def add_terms(args: Any, kwargs: Any) -> Any:
    """A gradient plus a pending one stays pending: more terms may follow, as where a residual meets q, k and v."""
    a, b = args
    if kwargs or type(a) is not ShardedTensor or type(b) is not ShardedTensor:
        return NotImplemented
    if a._value.layout.pending == b._value.layout.pending:
        return NotImplemented
    done, term = sorted((x._value for x in args), key=lambda value: len(value.layout.pending))
    layout = term.layout
    sums = {kind for _, kind in layout.pending} == {"sum"}
    if not sums or done.layout is not layout.reduced or layout.owners or layout.is_manual or values.known(term):
        return NotImplemented
    return aten.add.Tensor(*(wrap(values.copy(done, layout)) if x._value is done else x for x in args))


def accumulate(leaf: torch.Tensor, op: Any, args: Any) -> Any:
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
            return finish(values.blank(Operand(layout, args[2], value.operand.device), value.shards[0]))
        if not adding:
            fits = not plain and layout is value.layout and not (value.root or value).link
            return NotImplemented if fits else finish(values.copy(value, layout))
        if op is aten.add_.Tensor and (not isinstance(x, ShardedTensor) or x._value.layout is layout):
            return NotImplemented
        # Whatever is pending is added first and reduced once.
        old = x._value if isinstance(x, ShardedTensor) else values.Plain(x, layout.mesh)
        common = max(old.layout, value.layout, key=lambda l: len(l.pending)).fetched
        terms = zip(values.read(old, common), values.read(value, common))
        total = finish(values.copy(values.Value(old.operand.moved(common), tuple(a + b for a, b in terms)), layout))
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
