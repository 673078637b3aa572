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
from hp.ops.solver import keeps_terms
from hp.runtime import aliasing, hops
from hp.runtime.agreement import agree
from hp.runtime.context import MAIN, on_behalf_of, requested, state, this_thread
from hp.runtime.fsdp import reductions
from hp.runtime.reshard import Request, move
from hp.runtime.runners.call import Call, Run
from hp.runtime.tensor import ShardedTensor, become, layout_or_none, wrap
from hp.runtime.value import Plain, Value, blank

aten = torch.ops.aten


class Forward(NamedTuple):
    split: tuple[Layout, ...] = ()  # the op's operands that were split
    gathered: tuple[Operand, ...] = ()  # those that it had to gather


_NOTHING = Forward()
_MOST_NODES = 1 << 15  # a node that is forgotten costs memory, never correctness
_MOST_STEPS = 6  # between a parameter and the op that gathers it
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
            return pack(result, (_scattered(x, gathered, node) for x in results(result)))

    return scattering


def _scattered(x: Any, gathered: tuple[Operand, ...], node: Any) -> Any:
    for operand in gathered if isinstance(x, ShardedTensor) else ():
        if target := _scattered_layout(x._value.operand, operand):
            end = _end_for(node, target.numel)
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


def end_of(node: Any) -> Any:
    """The node of the leaf, or of its cast for mixed precision, that this one leads to by a few ops on one tensor."""
    for _ in range(_MOST_STEPS):
        if node is None or type(node) is private.AccumulateGrad or hasattr(node, "reduce_dtype"):
            return node
        if len(edges := [child for child, _ in node.next_functions if child is not None]) != 1:
            break
        node = edges[0]
    return None


def _end_for(node: Any, numel: int) -> Any:
    """The same for that operand of the node's op which has so many elements, and is split."""
    for child, _ in node.next_functions:
        if end := end_of(child):
            layout = end.layout if hasattr(end, "reduce_dtype") else layout_or_none(end.variable)
            if layout and layout.numel == numel and layout.split_axes:
                return end
    return None


def has_pending_grad(node: Any) -> bool:
    """Whether the node will add to a `.grad` that `no_sync` has left pending. One reduction then serves for both."""
    if type(node) is not private.AccumulateGrad or type(node.variable) is not ShardedTensor:
        return False
    with private.no_torch_function_at_all():
        layout = layout_or_none(node.variable.grad)
    return bool(layout and layout.pending) and private.will_accumulate(node)


def reduced(grad: Value, target: Layout, leaf: Any) -> Value:
    """A leaf's gradient in another layout, in memory of its own. For a module's parameter, it may be awaited."""
    layer_size, _ = getattr(leaf, "_reduction", (0, None))
    if layer_size and reductions.can_put_off(grad, target):
        return reductions.reduced(grad, target, layer_size)
    return aliasing.copy(grad, target)


def recast(grad: Value, dtype: torch.dtype) -> Value:
    """Term by term, if it is pending. It may be `grad` itself."""
    if grad.layout.dtype == dtype:
        return grad
    if reductions.is_awaited(grad):
        return reductions.summed(grad.operand.moved(grad.layout.replace(dtype=dtype)), [grad])
    aliasing.refresh(grad)
    return hops.cast(grad, dtype)


def to_parameter(grad: torch.Tensor, layout: Layout | None, dtype: torch.dtype, reduce_dtype: torch.dtype) -> Any:
    """The backward of a parameter's cast for mixed precision. `layout` and `dtype` are the parameter's."""
    now, (leaf_node, _) = layout_or_none(grad), private.current_node().next_functions[0]
    if layout and now and now.pending and not now.is_manual and state.sync and not has_pending_grad(leaf_node):
        grad, target = grad.to(reduce_dtype), layout.reduced.replace(dtype=reduce_dtype)
        if type(grad) is ShardedTensor and not torch.is_grad_enabled():
            value, leaf = grad._value, getattr(leaf_node, "variable", None)
            grad = requested("accumulating a gradient", grad, lambda: wrap(reduced(value, target, leaf)))
        else:
            grad = move(grad, target, Request("accumulating a gradient"))
    return grad.to(dtype)


SUMMING = (aten.detach.default, aten.new_empty_strided.default, aten.add_.Tensor, aten.add.Tensor, aten.clone.default)
SUMMING += (aten._to_copy.default,)  # type: ignore[assignment]


def summed(node: Any, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """One of the `SUMMING` ops, if autograd is adding, casting or storing gradients by it. Otherwise NotImplemented."""
    if op is aten._to_copy.default:
        return _cast(node, args[0], kwargs)
    if type(node) is private.AccumulateGrad:
        return NotImplemented if state.op else _accumulate(node.variable, op, args)
    return _add_terms(args, kwargs) if op is aten.add.Tensor and not state.op else NotImplemented


def _cast(node: Any, x: Any, kwargs: Kwargs) -> Any:
    """A cast on a gradient's way to its parameter leaves it pending, or awaited, as it was."""
    value, dtype = x._value, kwargs.get("dtype")
    layout = value.layout
    if not (layout.pending or value.memory.link) or layout.is_manual or layout.owners or state.op:
        return NotImplemented
    usual = (None, torch.strided, torch.preserve_format, value.operand.device, False)
    only_casts = all(item in usual for name, item in kwargs.items() if name != "dtype")
    if not only_casts or not dtype or dtype == layout.dtype or not (dtype.is_floating_point and x.is_floating_point()):
        return NotImplemented
    is_exact = not layout.pending or keeps_terms(layout.dtype, dtype)
    if hasattr(node, "reduce_dtype") or (is_exact and node.name() == "ToCopyBackward0" and end_of(node)):
        return wrap(recast(value, dtype))
    return NotImplemented


def _add_terms(args: Any, kwargs: Any) -> Any:
    """A gradient plus a pending one stays pending: more terms may follow, as where a residual meets q, k and v."""
    a, b = args
    if kwargs or type(a) is not ShardedTensor or type(b) is not ShardedTensor:
        return NotImplemented
    if a._value.operand is b._value.operand and (reductions.is_awaited(a._value) or reductions.is_awaited(b._value)):
        return wrap(reductions.summed(a._value.operand.moved(a._value.layout), [a._value, b._value]))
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
    with private.no_torch_function():
        is_users = x.shape != leaf.shape or x is leaf or (adding and x is not leaf.grad)  # as in a hook
    if is_users or (adding and not isinstance(args[1], ShardedTensor)):
        return NotImplemented
    grad = args[1] if adding else x
    value, plain = grad._value, not isinstance(leaf, ShardedTensor)
    if value.layout.is_manual:
        return NotImplemented
    layout = value.layout.whole if plain else leaf._value.layout.reduced  # type: ignore[attr-defined]
    if layout.dtype != value.layout.dtype:
        layout = layout.replace(dtype=value.layout.dtype)
    if not state.sync and not plain and value.layout.pending:
        layout = value.layout.fetched
    is_own = not value.memory.link or reductions.is_awaited(value)
    if op in (aten.detach.default, aten.clone.default) and not plain and layout is value.layout and is_own:
        return NotImplemented
    finish = (lambda v: v.shards[0]) if plain else wrap
    with on_behalf_of("accumulating a gradient", asked=True, inside=True):
        if op is aten.new_empty_strided.default:
            return finish(blank(Operand(layout, args[2], value.operand.device), value.shards[0]))
        if not adding:
            return finish(_in_reduce_dtype(value, layout, leaf))
        if op is aten.add_.Tensor and (not isinstance(x, ShardedTensor) or x._value.layout is layout):
            return NotImplemented if plain else _add_to(x, value, leaf)
        # Whatever is pending is added first and reduced once.
        old = x._value if isinstance(x, ShardedTensor) else Plain(x, layout.mesh)
        common = max(old.layout, value.layout, key=lambda l: len(l.pending)).fetched
        terms = zip(aliasing.read(old, common), aliasing.read(value, common))
        added = Value(old.operand.moved(common), tuple(a + b for a, b in terms))
        total = finish(_in_reduce_dtype(added, layout, leaf))
    if op is aten.add_.Tensor:
        become(x, total) if not plain else x.copy_(total)
        return x
    return total


def _in_reduce_dtype(grad: Value, target: Layout, leaf: Any) -> Value:
    """As `reduced`, and summed in the dtype that the leaf's module asks for."""
    _, dtype = getattr(leaf, "_reduction", (0, None))
    if not dtype or grad.layout.pending == target.pending or not grad.layout.dtype.is_floating_point:
        return reduced(grad, target, leaf)
    return recast(reduced(recast(grad, dtype), target.replace(dtype=dtype), leaf), target.dtype)


def _add_to(total: Any, grad: Value, leaf: Any) -> Any:
    """`total.add_(grad)`, if the reduction can be put off. Otherwise NotImplemented."""
    if not isinstance(total, ShardedTensor) or total._value.memory.link:
        return NotImplemented
    layout = total._value.layout
    if grad.layout is not layout and hasattr(leaf, "_reduction") and reductions.can_put_off(grad, layout):
        grad = _in_reduce_dtype(grad, layout, leaf)
    if grad.layout is not layout or not reductions.is_awaited(grad):
        return NotImplemented
    reductions.add_to(total._value, grad)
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
