"""shard_map: write one rank's program, with its collectives."""

import functools
from collections.abc import Callable, Iterable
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
from hp.transforms.shard_map.primitives import Primitive, Scope, variation_of, varying


def _check_even(layout: Layout) -> None:
    if not all(dim.even for dim in layout.dims):
        raise ShardingError(
            f"shard_map needs shards of equal size, but those of {layout} are not. Pad the dim to a multiple of "
            "the number of ranks, or use hp.shard, which takes any size."
        )


def _enter(scope: Scope, axes: tuple[str, ...], x: torch.Tensor, spec: P | None) -> Any:
    """`axes` are those that become manual."""
    mesh, now = scope.mesh, layout_or_none(x)
    if spec is None:
        spec = _split_over(axes, now)
    if spec.partial:
        raise ShardingError(f"{spec} is pending, but shard_map's arguments must be reduced. Drop `partial`.")
    _check_even(layout := Layout(mesh, x.shape, spec, x.dtype))
    return Primitive("enter", scope, axes, layout=layout.at(None))(x)


def _split_over(axes: tuple[str, ...], layout: Layout | None) -> P:
    return layout.reduced.without(set(layout.split_axes) - set(axes)).at(None).spec if layout else P()


def _leave(scope: Scope, axes: tuple[str, ...], check: bool, x: Any, spec: P | None) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    mesh, spec = scope.mesh, spec or P()
    layout = Layout(mesh, [size * mesh.count(axes_of(spec[d])) for d, size in enumerate(x.shape)], spec, x.dtype)
    _check_even(layout)
    variation = variation_of(x)
    if check and (wrong := mesh.ordered(variation.differs & set(axes) - set(layout.axes))):
        raise ShardingError(
            f"{spec} claims that the value is replicated along {', '.join(map(repr, wrong))}, "
            f"but it varies there ({user_line()}). "
            "Reduce it with hp.psum or hp.pmean, name the axis in its spec, "
            "or pass check=False if you know it is the same."
        )
    x = varying(scope, x, layout.axes)
    copies = mesh.count(variation.varies & set(axes) - set(layout.axes))
    if copies > 1 and (x.is_floating_point() or x.is_complex()):
        x = _Shared.apply(x, copies)
    x = Primitive("leave", scope, axes, layout=layout.at(None))(x)
    return move(x, now.at(layout.home), Request("hp.shard_map")) if layout.home and (now := layout_or_none(x)) else x


class _Shared(torch.autograd.Function):
    """Several ranks hold the one result, so each gets its share of the gradient."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x, copies: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: setattr(ctx, "copies", inputs[1]))
    backward = staticmethod(lambda ctx, grad: (grad / ctx.copies, None))
    jvp = staticmethod(lambda ctx, tangent, _: tangent.clone())


def shard_map(
    mesh: Mesh, in_specs: Any, out_specs: Any, *, check: bool = True, axis_names: Iterable[str] | None = None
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
    axis_names: it is manual over these axes only, and the specs name no others. Over the rest, the body's tensors stay
        sharded, as under `shard`. A `shard_map` in the body may take some of those; by default it takes them all.
    """
    check_mesh(mesh)
    check_specs(mesh, in_specs, "in_specs")
    check_specs(mesh, out_specs, "out_specs")

    named = None if axis_names is None else (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
    if named is not None and (not named or len(set(named)) < len(named) or not set(named) <= set(mesh.axis_names)):
        raise ShardingError(f"axis_names is {axis_names!r}. Give some of the mesh's axes {mesh.axis_names}, each once.")

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        check_ranks = first_call_check(mesh)

        @functools.wraps(fn, updated=())
        def mapped(*args: Any, **kwargs: Any) -> Any:
            axes = _new_axes(mesh, named, {"in_specs": in_specs, "out_specs": out_specs})
            scope = Scope(mesh, mesh.ordered([*axes, *(state.manual.axes if state.manual else ())]))
            leave = functools.partial(_leave, scope, axes, check)
            check_ranks(args, kwargs)
            entered: dict[Any, Any] = {}

            def enter(x: Any, spec: P | None) -> Any:
                if not isinstance(x, torch.Tensor):
                    return x
                if (id(x), spec) not in entered:  # a tensor that is passed twice is one tensor in the body too
                    local = _enter(scope, axes, x, spec)
                    entered[id(x), spec] = x, local, spec, private.version(local)
                return entered[id(x), spec][1]

            local = trees.map_with_specs(enter, args, per_argument(in_specs, args), "args")
            mode = ManualMode(scope)
            with (
                state.set(manual=scope, manual_mode=mode),
                private.replay_views(True),
                mode,
                patches.around_functions(_custom, _check_custom),
            ):
                out = fn(*local, **kwargs)
            with state.set(manual=scope):
                mode.refresh(out)
            for x, mine, spec, version in entered.values():
                if private.version(mine) != version:
                    with state.set(manual=None):
                        new = leave(mine, spec or _split_over(axes, layout_or_none(x)))
                    _write_back(x, new)
            with state.set(manual=None):  # an outer body has no say in this
                return trees.map_with_specs(leave, out, out_specs, "result")

        vars(mapped)["mesh"] = mesh
        return mapped

    return decorate


def _new_axes(mesh: Mesh, named: tuple[str, ...] | None, specs: dict[str, Any]) -> tuple[str, ...]:
    """Those that this call makes manual."""
    outer: Scope = state.manual or Scope(mesh, ())
    axes = mesh.ordered(set(mesh.axis_names) - set(outer.axes) if named is None else named)
    if outer.mesh is not mesh or not axes or set(axes) & set(outer.axes):
        raise ShardingError(
            f"this shard_map can't be nested ({user_line()}): {', '.join(map(repr, outer.axes))} of {outer.mesh} are "
            "manual already. Give each its own axes of one mesh in axis_names, or call the inner function itself."
        )
    for path, spec in [pair for name, tree in specs.items() for pair in trees.named_leaves(tree, name)]:
        spec = getattr(spec, "spec", spec)
        if (
            others := [axis for axis in (*spec.axes, *dict(spec.partial)) if axis not in axes]
            if spec is not None
            else ()
        ):
            raise ShardingError(
                f"{path} is {spec}, but this shard_map is not the one that is manual over {others[0]!r}. Leave that "
                "axis out of the spec: a tensor keeps its split over the axes that are not in axis_names."
            )
    return axes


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
