"""Mixed precision: while a module is called, its parameters read as casts, whose gradients are summed in one dtype."""

import collections
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hp import trees
from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.runtime.accumulation import to_parameter
from hp.runtime.context import Outermost, state
from hp.runtime.tensor import ShardedTensor, layout_or_none


class _Cast(torch.autograd.Function):
    """`hp.runtime.accumulation` knows its node by `reduce_dtype`, and leaves the gradient pending until then."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, param_dtype: torch.dtype, reduce_dtype: torch.dtype) -> torch.Tensor:
        return x.detach() if x.dtype == param_dtype else x.to(param_dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, ctx.param_dtype, ctx.reduce_dtype = inputs
        ctx.layout, ctx.dtype, ctx.has_run = layout_or_none(x), x.dtype, False
        ctx.memory = x._value.memory if type(x) is ShardedTensor and x.dtype != ctx.param_dtype else None
        ctx.writes = ctx.memory and ctx.memory.writes

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if ctx.has_run and ctx.memory and ctx.memory.writes != ctx.writes and not state.tracer:
            raise ShardingError(
                f"this backward pass ({user_line()}) goes through a parameter's cast to param_dtype that an earlier "
                "forward has kept, and the parameter has changed since. Read the parameter afresh in each forward."
            )
        ctx.has_run = True
        return to_parameter(grad, ctx.layout, ctx.dtype, ctx.reduce_dtype), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: Any) -> torch.Tensor:
        return tangent.to(ctx.param_dtype, copy=True)


def _writes(x: torch.Tensor) -> Any:
    with private.no_torch_function():
        value = getattr(x, "_value", None)
        return (value, value.memory.writes) if value else private.version(x)


# For the call under way, by parameter and grad mode: its name, itself and its cast, and the writes to both by then.
_calls: Outermost[dict[Any, tuple[str, torch.Tensor, torch.Tensor, Any, Any]]] = Outermost()


class _History(threading.local):
    def __init__(self) -> None:
        # For each recent call that no checkpoint was around: the numbers of the nodes of autograd's that it made.
        self.calls: collections.deque[range] = collections.deque(maxlen=1024)
        self.first: int | None = None  # of the call under way


_history = _History()


def _shows_casts() -> bool:
    """During a call, and where a checkpoint computes again some part of one."""
    if _calls.current() is not None:
        return True
    if (node := private.current_node()) is None or not torch.is_grad_enabled():
        return False
    return any(private.sequence_nr(node) in made for made in reversed(_history.calls))


class Parameters(dict[str, Any]):
    """A module's table of parameters. Nothing is swapped, so other threads and the optimizer see the real ones."""

    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None

    def __getitem__(self, name: str) -> Any:
        x = dict.__getitem__(self, name)
        if x is None or not _shows_casts() or not x.is_floating_point():
            return x
        casts = _calls.current()
        found = casts.get(key := (id(x), torch.is_grad_enabled())) if casts is not None else None
        if found and (found[3] == _writes(x) or found[2].dtype == x.dtype):
            return found[2]
        param_dtype = self.param_dtype or x.dtype
        cast = _Cast.apply(x, param_dtype, self.reduce_dtype or param_dtype)
        if cast.grad_fn and not private.is_wrapped(cast):
            private.run_first(cast.grad_fn)  # until it has run, the gradient is whole
        vars(cast)["_cast_of"] = x
        if casts is not None:
            casts[key] = name, x, cast, _writes(x), _writes(cast)
        return cast

    def __setitem__(self, name: str, x: Any) -> None:
        """Code that swaps parameters, as `functional_call` does, puts back what it has read."""
        original = getattr(x, "_cast_of", None)
        dict.__setitem__(self, name, x if original is None else original)

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((name, self[name]) for name in self) if _shows_casts() else dict.items(self)  # type: ignore[return-value]


def _enter(module: nn.Module, args: Any) -> None:
    if _calls.current() is None:
        if private.is_under_torch_compile():
            raise ShardingError(
                "torch.compile would not see the casts for param_dtype or reduce_dtype. Use hp.jit(compile=True)."
            )
        _calls.enter(sys._getframe(1), {})
        _history.first = None if private.is_checkpointing() else private.next_sequence_nr()
        private.run_last(module, _leave)


def _leave(module: nn.Module, args: Any, out: Any) -> None:
    if (casts := _calls.leave(sys._getframe(1))) is None:
        return
    if _history.first is not None and (made := range(_history.first, private.next_sequence_nr())):
        _history.calls.append(made)
    for name, x, cast, _, before in casts.values():
        now = _writes(cast)
        is_replaced = isinstance(now, tuple) and now[0].memory is not before[0].memory
        if is_replaced or (now != before and cast.dtype != x.dtype):
            raise ShardingError(
                f"the forward of {type(module).__name__} writes to its parameter {name!r}, but with param_dtype or "
                "reduce_dtype it sees only a cast of that, and the write would be lost. Write to it outside forward, "
                "or make it a buffer."
            )


class _CastingInputs:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        needs_cast = lambda x: x.is_floating_point() and x.dtype != self.dtype
        cast = lambda tree: trees.map_tensors(lambda x: x.to(self.dtype) if needs_cast(x) else x, tree)
        # An argument with nothing to cast stays the caller's own object.
        one = lambda item: cast(item) if any(map(needs_cast, trees.tensors(item))) else item
        return tuple(map(one, args)), {name: one(item) for name, item in kwargs.items()}


def check_dtypes(**dtypes: Any) -> None:
    for name, dtype in dtypes.items():
        if dtype is not None and not (
            isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1
        ):
            raise ShardingError(
                f"{name}={dtype!r} is no dtype in which a model can train. Give torch.bfloat16, torch.float16, "
                "torch.float32, torch.float64 or None."
            )


def give_casting_tables(module: nn.Module, param_dtype: torch.dtype | None, reduce_dtype: torch.dtype | None) -> None:
    for inner in module.modules():
        if own := private.parameter_table(inner):
            private.set_parameter_table(inner, table := Parameters(own))
            # A batch norm's weights must have the dtype of its statistics, and its kernels take a narrower input.
            table.param_dtype = None if hasattr(inner, "running_mean") else param_dtype
            table.reduce_dtype = reduce_dtype


def cast_during_calls(module: nn.Module, param_dtype: torch.dtype | None) -> None:
    for inner in module.modules():
        private.remove_hooks(inner, lambda hook: hook in (_enter, _leave) or isinstance(hook, _CastingInputs))
        if next(inner.parameters(), None) is not None:
            inner.register_forward_pre_hook(_enter, prepend=True)
            inner.register_forward_hook(_leave, always_call=True)
    if param_dtype:
        module.register_forward_pre_hook(_CastingInputs(param_dtype), prepend=True, with_kwargs=True)
