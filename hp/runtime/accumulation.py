"""A gradient's last steps: its casts, its sum with others, and its reduction into a leaf's `.grad`."""

from typing import Any

import torch

from hp.compat import private
from hp.layout import Layout
from hp.ops.operand import Operand
from hp.ops.schema import Args, Kwargs
from hp.ops.solver import keeps_terms
from hp.runtime import aliasing, hops
from hp.runtime.agreement import agree
from hp.runtime.context import on_behalf_of, requested, state
from hp.runtime.fsdp import reductions
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import ShardedTensor, become, layout_or_none, wrap
from hp.runtime.value import Plain, Value, blank

aten = torch.ops.aten
_MOST_STEPS = 6  # between a parameter and the op that gathers it


def end_of(node: Any) -> Any:
    """The node of the leaf, or of its cast for mixed precision, that this one leads to by a few ops on one tensor."""
    for _ in range(_MOST_STEPS):
        if node is None or type(node) is private.AccumulateGrad or hasattr(node, "reduce_dtype"):
            return node
        if len(edges := [child for child, _ in node.next_functions if child is not None]) != 1:
            break
        node = edges[0]
    return None


def end_for(node: Any, numel: int) -> Any:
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
