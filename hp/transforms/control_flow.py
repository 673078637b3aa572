"""`torch.cond` and `torch.while_loop` on sharded tensors.

torch runs them through its compiler, which can't see into a sharded tensor. Every rank reads the same predicate, so
Python's own `if` and `while` do as well, but for one thing: torch gives a gradient of zero, where Python would give
none, to each tensor that only the path not taken uses. Those are found by running that path without data.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp import trees
from hp.compat import private
from hp.errors import ShardingError
from hp.runtime.context import state
from hp.runtime.tensor import ShardedTensor, layout_or_none, unwrap
from hp.transforms.guessing import Guessing


class _DryRun(Guessing):
    """A function, traced to see which tensors from outside it uses."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        super().__init__(2)
        self.structure: Any = None  # of its result
        # If it can't run to its end without data, what it has used so far must do.
        with contextlib.suppress(ShardingError), torch.no_grad(), private.no_cast_cache(), self.tracing():
            self.structure = private.pytree.tree_structure(fn(*args))
        self.used = [x for x, _ in self.tracer.captured.values()]


class _Depending(torch.autograd.Function):
    """A copy of `x` that depends on other tensors, with a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        ctx.others = [other.detach() for other in others]  # only their layouts matter, so they may be written
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, *map(torch.zeros_like, ctx.others)


def _with_zero_gradients(out: Any, operands: Sequence[Any], skipped: Sequence[Callable[..., Any]]) -> Any:
    """`out`, made to depend on the operands and on what the skipped functions use."""
    if not torch.is_grad_enabled() or private.in_functorch() or private.in_forward_ad():
        return out
    others = {id(x): x for x in trees.tensors(operands) if x.requires_grad}
    for fn in skipped:
        others |= {id(x): x for x in _DryRun(fn, operands).used if x.requires_grad}

    def depending(x: torch.Tensor) -> torch.Tensor:
        return _Depending.apply(x, *others.values()) if x.is_floating_point() or x.is_complex() else x

    return trees.map_tensors(depending, out) if others else out


def _cond(pred: torch.Tensor, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any) -> Any:
    if state.tracer and isinstance(state.tracer.policy, _DryRun):
        if_false(*operands)
        return if_true(*operands)
    if state.tracer:
        state.tracer.policy.cannot_replay("calls torch.cond, whose branch depends on data")
    inner, shown = unwrap(pred)
    if len(shown) < inner.ndim:  # under vmap, each example takes its own branch
        firsts, seconds = if_true(*operands), if_false(*operands)
        return private.pytree.tree_map(lambda a, b: torch.where(pred.reshape(()).bool(), a, b), firsts, seconds)
    taken, skipped = (if_true, if_false) if pred else (if_false, if_true)
    return _with_zero_gradients(taken(*operands), operands, [skipped])


def _while_loop(test: Callable[..., Any], body: Callable[..., Any], start: Any, _: Any) -> Any:
    """`start` is flat, and the two functions take it so."""
    if state.tracer and isinstance(state.tracer.policy, _DryRun):
        return body(*start)
    if state.tracer:
        state.tracer.policy.cannot_replay("calls torch.while_loop, whose length depends on data")
    carried, structure = list(start), None
    while _as_bool(test(*carried)):
        carried, structure = private.pytree.tree_flatten(body(*carried))
        if len(carried) != len(start):
            raise RuntimeError(f"body_fn must return as many values as it takes, {len(start)}, not {len(carried)}")
    if structure is not None:
        return _with_zero_gradients(structure.unflatten(carried), start, [test])
    copies = trees.map_tensors(torch.clone, tuple(start))
    structure = _DryRun(body, start).structure
    return _with_zero_gradients(structure.unflatten(copies) if structure else copies, start, [test, body])


def _as_bool(pred: Any) -> bool:
    if isinstance(pred, bool) or (isinstance(pred, torch.Tensor) and not pred.ndim and pred.dtype == torch.bool):
        return bool(pred)
    raise RuntimeError(f"cond_fn must return a boolean scalar tensor or a boolean but got {pred}")


def run(name: str, args: Any, compiled: Callable[[], Any]) -> Any:
    """torch's own way, `compiled`, unless a sharded tensor takes part."""
    in_python: Any = _cond if name == "cond" else _while_loop
    if state.tracer or any(map(layout_or_none, trees.tensors(args))):
        return in_python(*args)
    try:
        return compiled()
    except private.compiler_error():
        # The functions may use sharded tensors that they were not passed, such as a module's weights.
        *functions, operands = args[1:] if name == "cond" else args[:3]
        if not any(isinstance(x, ShardedTensor) for fn in functions for x in _DryRun(fn, operands).used):
            raise
    return in_python(*args)
