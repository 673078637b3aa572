"""shard: run single-device code on a mesh."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hp import trees
from hp.compat import hugging_face, private
from hp.errors import ShardingError
from hp.layout import Mesh
from hp.layout.layout import check_spec
from hp.runtime import record
from hp.runtime.adapters import functions
from hp.runtime.agreement import agree
from hp.runtime.context import state
from hp.runtime.place import check_arguments_agree, check_mesh, place
from hp.runtime.reshard import Request, keep_gradient_layout, move
from hp.runtime.tensor import layout_or_none, unwrap
from hp.runtime.value import View


def check_specs(mesh: Mesh, specs: Any, path: str) -> None:
    for name, spec in trees.named_leaves(specs, path):
        try:
            if spec is not None:
                check_spec(mesh, getattr(spec, "spec", spec))
        except ShardingError as error:
            raise ShardingError(f"{name}: {error}") from None


def per_argument(in_specs: Any, args: tuple[Any, ...]) -> Any:
    """`in_specs` as a prefix of the positional arguments."""
    if isinstance(in_specs, list | tuple) and len(in_specs) != len(args):
        raise ShardingError(
            f"in_specs has {len(in_specs)} entries, but the call has {len(args)} positional args. "
            "Give an entry for each (None takes one as it comes), or one hp.P(...) for all."
        )
    return (in_specs,) if len(args) == 1 and not isinstance(in_specs, list | tuple) else in_specs


def first_call_check(mesh: Mesh) -> Callable[[Any, Any], None]:
    """A check that ranks pass the same plain tensors: on a function's first call, or with HP_CHECK=1 on each."""
    done = False

    def check(args: Any, kwargs: Any) -> None:
        nonlocal done
        if not state.tracer and (not done or agree.always()):
            check_arguments_agree(mesh, args, kwargs)
            done = True

    return check


def shard(
    mesh: Mesh, in_specs: Any, out_specs: Any, *, strict: bool = False, allow: Iterable[str] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator: the function sees global shapes, and runs on the mesh.

    >>> mesh = hp.Mesh((4,), ("tp",))
    >>> @hp.shard(mesh, in_specs=(hp.P(), hp.P(None, "tp")), out_specs=hp.P(None, "tp"), strict=True)
    ... def layer(x, w):
    ...     return (x @ w).relu()
    >>> hp.layout_of(layer(torch.ones(2, 3), torch.ones(3, 8)))
    f32[2, 8@tp]

    in_specs: an entry a positional argument, or one P for all. None takes a tensor as it comes.
    out_specs: a prefix of the result. None leaves a tensor as it falls, except that a 0-d one is never pending.
    strict: any collective or fallback that no spec and no `reshard` asked for raises.
    allow: the kinds of collective, or "fallback", that `strict` lets through.
    """
    check_mesh(mesh)
    check_specs(mesh, in_specs, "in_specs")
    check_specs(mesh, out_specs, "out_specs")
    hugging_face.adapt_if_in_use()
    allowed = frozenset([allow] if isinstance(allow, str) else allow)
    if unknown := allowed - {*record.KINDS, "fallback"}:
        raise ShardingError(f"allow names {sorted(unknown)}. The kinds are {', '.join(record.KINDS)} and fallback.")

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        check_ranks = first_call_check(mesh)

        @functools.wraps(fn, updated=())
        def sharded(*args: Any, **kwargs: Any) -> Any:
            check_ranks(args, kwargs)
            inner = place(args, mesh, per_argument(in_specs, args), "args", Request("hp.shard", linked=True))
            moved = []
            for old, new in zip(trees.tensors((args, kwargs)), trees.tensors((inner, kwargs))):
                if old is new:
                    keep_gradient_layout(old)
                else:
                    moved.append((old, new, _writes(new), old.grad_fn))
            limit = state.allowed if not strict else allowed if state.allowed is None else allowed & set(state.allowed)
            # Under torch.func, the backward of a write through a view would otherwise go through as_strided.
            with (
                state.set(inside=True, mesh=mesh, allowed=limit),
                private.replay_views(True),
                functions.in_torch_func(),
            ):
                out = fn(*inner, **kwargs)
                refilled = [(old, history) for old, new, _, history in moved if _was_refilled(new)]
                for old, new, writes, _ in moved:
                    if _writes(new) != writes:
                        _tell_autograd(old, new)
                if torch.is_grad_enabled() and any(old.grad_fn is not history for old, history in refilled):
                    raise ShardingError(
                        "the function read an argument after writing to it through an alias, and the gradient would "
                        "miss that write, as the argument was moved. Pass it in the layout of its spec, or a clone."
                    )
                return _settled(place(out, mesh, out_specs, "result", Request("hp.shard")), (inner, kwargs))

        vars(sharded)["mesh"] = mesh
        return sharded

    return decorate


def _writes(x: torch.Tensor) -> int:
    return private.version(x) if private.is_wrapped(x) else private.version(unwrap(x)[0])


def _was_refilled(x: torch.Tensor) -> bool:
    return (link := unwrap(x)[0]._value.memory.link) and link.fills  # type: ignore[attr-defined]


def _tell_autograd(old: torch.Tensor, new: torch.Tensor) -> None:
    """An argument that had to move was written. Its data has reached the caller's tensor; its history must too."""
    if new.shape != old.shape:
        raise ShardingError(
            f"the function changed the shape of an argument in place, from {tuple(old.shape)} to {tuple(new.shape)}, "
            "which "
            "can't reach the caller's tensor, as that was moved. Pass it in the layout of its spec, or return a view."
        )
    tracked = (
        private.is_wrapped(new)
        or private.in_forward_ad()
        or (new.requires_grad and not (old.is_leaf and old.requires_grad))
    )
    if tracked:
        layout = layout_or_none(old)
        old.copy_(move(new, layout and layout.reduced, Request("hp.shard")))
    else:
        torch.autograd.graph.increment_version(old)


def _settled(out: Any, given: Any) -> Any:
    """Results that one rank alone may read: fetched, and on every rank if 0-d. They alias what they did before."""
    distinct = {id(x): x for x in trees.tensors(out)}
    moved = {}
    for key, x in distinct.items():
        layout = layout_or_none(x)
        if layout and layout is not (target := layout.fetched if layout.dims else layout.reduced.at(None)):
            others = [other for other in distinct.values() if other is not x] + trees.tensors(given)
            value, *theirs = (getattr(unwrap(y)[0], "_value", None) for y in (x, *others))
            aliased = isinstance(value, View) or any(other and other.memory is value.memory for other in theirs)  # type: ignore[union-attr]
            moved[key] = move(x, target, Request("hp.shard", linked=aliased))
    return trees.map_tensors(lambda x: moved.get(id(x), x), out)
