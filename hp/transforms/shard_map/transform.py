"""shard_map: write one rank's program, with its collectives."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hp import trees
from hp.compat import patches, private
from hp.errors import ShardingError, user_line
from hp.layout import Layout, Mesh, P
from hp.layout.spec import axes_of
from hp.runtime.context import state
from hp.runtime.place import check_mesh
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import layout_or_none
from hp.transforms.shard import check_specs, first_call_check, per_argument
from hp.transforms.shard_map.body import ManualMode
from hp.transforms.shard_map.primitives import Primitive, variation_of, varying


def _check_even(layout: Layout) -> None:
    if not all(dim.even for dim in layout.dims):
        raise ShardingError(
            f"shard_map needs shards of equal size, but those of {layout} are not. Pad the dim to a multiple of "
            "the number of ranks, or use hp.shard, which takes any size."
        )


def _enter(mesh: Mesh, x: torch.Tensor, spec: P | None) -> Any:
    if spec is None:
        spec = now.reduced.spec if (now := layout_or_none(x)) else P()
    if spec.partial:
        raise ShardingError(f"{spec} is pending, but shard_map's arguments must be reduced. Drop `partial`.")
    _check_even(layout := Layout(mesh, x.shape, spec, x.dtype))
    return Primitive("enter", mesh, layout=layout)(x)


def _leave(mesh: Mesh, check: bool, x: Any, spec: P | None) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    spec = spec or P()
    layout = Layout(mesh, [size * mesh.count(axes_of(spec[d])) for d, size in enumerate(x.shape)], spec, x.dtype)
    _check_even(layout)
    variation = variation_of(x)
    if check and (wrong := mesh.ordered(variation.differs - set(layout.axes))):
        raise ShardingError(
            f"{spec} claims that the value is replicated along {', '.join(map(repr, wrong))}, "
            f"but it varies there ({user_line()}). "
            "Reduce it with hp.psum or hp.pmean, name the axis in its spec, "
            "or pass check=False if you know it is the same."
        )
    x = varying(mesh, x, layout.axes)
    if (copies := mesh.count(variation.varies - set(layout.axes))) > 1 and (x.is_floating_point() or x.is_complex()):
        x = _Shared.apply(x, copies)
    return Primitive("leave", mesh, layout=layout)(x)


class _Shared(torch.autograd.Function):
    """Several ranks hold the one result, so each gets its share of the gradient."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x, copies: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: setattr(ctx, "copies", inputs[1]))
    backward = staticmethod(lambda ctx, grad: (grad / ctx.copies, None))
    jvp = staticmethod(lambda ctx, tangent, _: tangent.clone())


def shard_map(
    mesh: Mesh, in_specs: Any, out_specs: Any, *, check: bool = True
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator: the function sees one rank's shards, and calls the collectives itself.

    >>> @hp.shard_map(hp.Mesh((2,), ("tp",)), in_specs=(hp.P(None, "tp"), hp.P("tp")), out_specs=hp.P())
    ... def product(x, w):
    ...     assert x.shape == (1, 2)
    ...     return hp.psum(x @ w, "tp")
    >>> product(torch.ones(1, 4), torch.ones(4, 1)).tolist()
    [[4.0]]

    It tracks the axes along which each value varies. Python can't read a varying value.
    check: an out_spec that claims replication of a varying value raises.
    """
    check_mesh(mesh)
    check_specs(mesh, in_specs, "in_specs")
    check_specs(mesh, out_specs, "out_specs")

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        check_ranks = first_call_check(mesh)

        @functools.wraps(fn, updated=())
        def mapped(*args: Any, **kwargs: Any) -> Any:
            if state.manual:
                raise ShardingError(
                    f"shard_map can't be nested ({user_line()}): every axis is manual already. "
                    "Call the inner function itself."
                )
            check_ranks(args, kwargs)
            entered: dict[Any, Any] = {}

            def enter(x: Any, spec: P | None) -> Any:
                if not isinstance(x, torch.Tensor):
                    return x
                if (id(x), spec) not in entered:  # a tensor that is passed twice is one tensor in the body too
                    local = _enter(mesh, x, spec)
                    entered[id(x), spec] = x, local, spec, private.version(local)
                return entered[id(x), spec][1]

            local = trees.map_with_specs(enter, args, per_argument(in_specs, args), "args")
            mode = ManualMode(mesh)
            with (
                state.set(manual=mesh, manual_mode=mode),
                private.replay_views(True),
                mode,
                patches.around_functions(_custom, _check_custom),
            ):
                out = fn(*local, **kwargs)
            with state.set(manual=mesh):
                mode.refresh(out)
            for x, mine, spec, version in entered.values():
                if private.version(mine) != version:
                    _write_back(x, _leave(mesh, check, mine, spec or getattr(layout_or_none(x), "spec", None)))
            return trees.map_with_specs(functools.partial(_leave, mesh, check), out, out_specs, "result")

        vars(mapped)["mesh"] = mesh
        return mapped

    return decorate


def _custom(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A custom autograd.Function is one op to autograd, so its arguments are marked as an op's are."""
    return state.manual_mode.call(apply, args, kwargs) if state.manual and state.manual_mode else apply(*args, **kwargs)


def _check_custom(function: type, *args: Any, **kwargs: Any) -> None:
    """If `_custom` was bypassed, an argument's gradient would lack its sum over the ranks."""
    if state.manual and state.manual_mode and not function.__module__.startswith("hp."):
        if state.manual_mode.would_mark((args, kwargs)):
            name = function.__name__
            raise ShardingError(
                f"in hp.shard_map, {name} mixes a value that varies with one that doesn't ({user_line()}), and this "
                f"version of torch hides such a call when it goes through a stored `{name}.apply`. "
                f"Write {name}.apply(...) in the body, or store `lambda *args: {name}.apply(*args)`."
            )


def _write_back(x: torch.Tensor, new: torch.Tensor) -> None:
    layout = layout_or_none(x)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not (x.is_leaf and x.requires_grad)):
        x.copy_(move(new, layout and layout.fetched, Request("hp.shard_map")))
