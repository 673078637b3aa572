"""A replayed call, as one node of autograd's graph."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.runtime import aliasing
from hp.runtime.accumulation import has_pending_grad
from hp.runtime.context import state
from hp.runtime.reshard import move
from hp.runtime.tensor import ShardedTensor, layout_or_none, wrap
from hp.runtime.value import Value
from hp.transforms.jit import arguments, between_results
from hp.transforms.jit.arguments import shards_of, versions
from hp.transforms.jit.backward import Backwards
from hp.transforms.jit.eagerly import Obstacle
from hp.transforms.jit.outputs import template
from hp.transforms.jit.policy import REQUEST

# Saved by each replay. If a checkpoint repeats a replay by an eager run, or the other way round, torch then notices.
with torch.inference_mode(False):
    _MARK = torch.empty(0, 0, 0, dtype=torch.uint8, device="cpu")


class _Gate(torch.autograd.Function):
    """Lets no gradient through while `shut` has an item."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, shut: list[bool]) -> torch.Tensor:
        ctx.shut = shut
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None if ctx.shut else grad, None


@dataclasses.dataclass(frozen=True)
class Differentiable:
    """What a replayable call needs to take part in autograd."""

    backwards: Backwards
    kept_inputs: list[int]  # those in whose memory something is saved
    kept_outputs: list[int]
    has_effects: bool  # writes or draws, which a second run would repeat
    autocast: list[tuple[str, torch.dtype, bool]]  # as it was traced, by device
    on_rerun: Callable[[Obstacle], None]

    @staticmethod
    def of(backwards: Backwards, has_effects: bool, on_rerun: Callable[[Obstacle], None]) -> "Differentiable":
        traced, kept = backwards.traced, {var.storage for var in backwards.saved}
        stand_ins = traced.policy.tracer.stand_ins
        holds = lambda shards: any(var.storage in kept for var in shards)
        inputs = [i for i, group in enumerate(traced.input_vars()) if holds(group)]
        made = [k for k, x in enumerate(traced.made) if stand_ins.owns(x) and holds(map(stand_ins.var, shards_of([x])))]
        autocast = [(d, torch.get_autocast_dtype(d), torch.is_autocast_enabled(d)) for d in ("cpu", "cuda")]
        return Differentiable(backwards, inputs, made, has_effects, autocast, on_rerun)


class Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replayable: Any, eager: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        (made, saved), gradients, traced = (
            replayable.run(inputs),
            replayable.gradients,
            replayable.gradients.backwards.traced,
        )
        made = [x if i is None else x.detach() for x, i in zip(made, replayable.forward.outputs.passed)]
        # The inputs and outputs among them are saved too, for torch's check that nobody has written to them since.
        ctx.save_for_backward(
            _MARK,
            *(x.detach() for x in saved),
            *(inputs[i] for i in gradients.kept_inputs),
            *(made[k] for k in gradients.kept_outputs),
        )
        ctx.mark_non_differentiable(*(x for x, live in zip(made, traced.live) if not live))
        ctx.set_materialize_grads(False)
        ctx.replayable, ctx.eager, ctx.inputs, ctx.versions = replayable, eager, inputs, versions(inputs)
        ctx.feeds, ctx.observed = traced.feeds, {}
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        backwards, saved = ctx.replayable.gradients.backwards, list(ctx.saved_tensors[1:])
        traced = backwards.traced
        between_results.check_unobserved(ctx, grads)
        if torch.is_grad_enabled():
            return None, None, *_differentiably(ctx, grads)
        mask = tuple(live and grad is not None for live, grad in zip(traced.live, grads))
        if not any(mask):
            return (None,) * (2 + len(ctx.inputs))
        # Gradients that no_sync has left pending are reduced together with these, when autograd adds them.
        syncs = state.sync and not any(has_pending_grad(node) for node, _ in ctx.next_functions)
        mask, replay, where = backwards.get(mask, syncs, ctx.replayable.guard)
        cotangents = [_cotangent(grad, x) for grad, x, wanted in zip(grads, traced.made, mask) if wanted]
        saved[len(backwards.saved) :] = shards_of(cotangents)
        private.release_saved(ctx)  # the program frees each after its last use
        found = replay.outputs.build([], replay(saved))
        return None, None, *(None if k is None else found[k] for k in where)


def _cotangent(grad: torch.Tensor | None, traced: torch.Tensor) -> torch.Tensor:
    """As the backward was traced for: in the output's layout, and contiguous."""
    layout = layout_or_none(traced)
    with private.no_torch_function():
        grad = torch.zeros(traced.shape, dtype=traced.dtype, device=traced.device) if grad is None else grad
    grad = move(grad.resolve_conj().resolve_neg(), layout and layout.reduced, REQUEST)
    if not isinstance(grad, ShardedTensor):
        return grad.contiguous()
    with private.below_autograd():
        shards = aliasing.read(grad._value, grad._value.layout)
        return wrap(Value(grad._value.operand, tuple(shard.contiguous() for shard in shards)))


def _differentiably(ctx: Any, grads: Sequence[Any]) -> list[Any]:
    """A backward with create_graph=True: run the function again, eagerly, so that autograd has its ops."""
    replayable, gradients, traced = ctx.replayable, ctx.replayable.gradients, ctx.replayable.gradients.backwards.traced
    if gradients.has_effects:
        raise ShardingError(
            "create_graph=True through hp.jit runs the function again, which would repeat its writes or random draws. "
            "Take the first derivative inside the jitted function, or call the function without jit."
        )
    if cause := replayable.guard.change() or (versions(ctx.inputs) != ctx.versions and "one of its tensors"):
        raise ShardingError(
            f"create_graph=True through hp.jit runs the function again, but {cause} has changed since the call. "
            "Take the derivative before that change."
        )
    gradients.on_rerun(Obstacle(user_line(), "takes a gradient through it with create_graph=True"))
    # One input may be made from another. That path is for the caller's backward to follow, not for this one.
    given, shut = ctx.inputs[: len(traced.arguments)], [True]
    gated = {id(x): _Gate.apply(x, shut) if x.requires_grad else x for x in given}
    args, kwargs = arguments.replaced((ctx.eager.args, ctx.eager.keywords), lambda x: gated[id(x)])
    with contextlib.ExitStack() as stack:
        for device, dtype, enabled in gradients.autocast:
            stack.enter_context(torch.autocast(device, dtype, enabled))
        template(ctx.eager.func(*args, **kwargs), made := dict[int, torch.Tensor](), traced.policy.watch.knows)
    pairs = [(x, grad) for x, grad, live in zip(made.values(), grads, traced.live) if live and grad is not None]
    inputs = [*gated.values(), *ctx.inputs[len(given) :]]
    outs, cotangents, sources = [x for x, _ in pairs], [g for _, g in pairs], [x for x in inputs if x.requires_grad]
    with private.as_they_were(sources, versions(sources)):  # their hooks run in the caller's backward
        found = iter(torch.autograd.grad(outs, sources, cotangents, create_graph=True, allow_unused=True))
    shut.clear()
    return [next(found) if x.requires_grad else None for x in inputs]
