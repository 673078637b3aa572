"""Into, between and out of layouts."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from hp import trees
from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Layout, Mesh, P, boxes
from hp.ops.operand import Operand
from hp.runtime import aliasing
from hp.runtime.agreement import agree
from hp.runtime.context import on_behalf_of, state
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import ShardedTensor, layout_or_none, unwrap, value_of, wrap
from hp.runtime.value import Value, blank


def check_mesh(mesh: Any) -> None:
    if not isinstance(mesh, Mesh):
        raise ShardingError(f"{mesh!r} is not a mesh. Make one with hp.Mesh(shape, axis_names).")


def check_src(mesh: Mesh, src: int | None) -> None:
    if src is not None and src not in mesh.ranks:
        raise ShardingError(f"src={src!r} is not a rank of {mesh}. Give one from 0 to {mesh.size - 1}.")


def layout_for(x: torch.Tensor, mesh: Mesh, spec: Any) -> Layout:
    spec = spec.spec if isinstance(spec, Layout) else spec
    if (
        isinstance(x, ShardedTensor)
        and (now := x._value.layout).spec is spec
        and now.mesh is mesh
        and not now.is_manual
    ):
        return now.fetched
    return (_remembered if isinstance(spec, P) else Layout)(mesh, x.shape, spec, x.dtype)


_remembered = functools.lru_cache(maxsize=1024)(Layout)


def plain_tensors(tree: Any, path: str) -> list[tuple[str, torch.Tensor]]:
    inner = ((name, unwrap(x)[0]) for name, x in trees.named_leaves(tree, path) if isinstance(x, torch.Tensor))
    return [(name, x) for name, x in inner if not isinstance(x, ShardedTensor)]


def check_arguments_agree(mesh: Mesh, args: Any, kwargs: Any) -> None:
    if mesh.backend == "distributed":
        agree.on_tensors(mesh, plain_tensors(args, "args") + plain_tensors(kwargs, "kwargs"))


def place(tree: Any, mesh: Mesh, specs: Any, path: str, request: Request, keeps_homes: bool = False) -> Any:
    """Move each tensor that has a spec. One that occurs twice is moved once, so ties hold.

    keeps_homes: a spec without `on` leaves the tensor on its stage.
    """
    done: dict[Any, torch.Tensor] = {}

    def one(x: Any, spec: Any) -> Any:
        if not isinstance(x, torch.Tensor) or spec is None:
            return x
        now, target = layout_or_none(x), layout_for(x, mesh, spec)
        if keeps_homes and now and now.home and not target.home and now.home.axis not in target.axes:
            target = target.at(now.home)
        if target is now:
            return x
        if (key := (id(x), target)) not in done:
            done[key] = move(x, target, request)
        return done[key]

    return trees.map_with_specs(one, tree, specs, path)


def distribute(tree: Any, mesh: Mesh, specs: Any, *, src: int | None = None) -> Any:
    """Plain tensors to sharded copies. Each rank keeps its piece of values that all hold, or that rank `src` sends.

    >>> x = hp.distribute(torch.arange(5.0), hp.Mesh((2,), ("x",)), hp.P("x"))
    >>> hp.local_shards(x)
    (tensor([0., 1., 2.]), tensor([3., 4.]))

    `specs` is a prefix of `tree`, and None leaves a tensor as it is. Differentiable.
    """
    check_mesh(mesh)
    check_src(mesh, src)
    if isinstance(tree, torch.nn.Module):
        raise ShardingError(f"distribute takes tensors, not a {type(tree).__name__}. Use hp.distribute_module.")
    if mesh.backend == "distributed":
        agree.on_tensors(mesh, plain_tensors(tree, "tree"), contents=src is None)
    agreed = not state.tracer or src is not None
    return place(tree, mesh, specs, "tree", Request("hp.distribute", src=src, agreed=agreed))


def reshard(tree: Any, specs: Any) -> Any:
    """Sharded tensors in other layouts. One that is in its layout already is returned itself. Differentiable.

    >>> x = hp.distribute(torch.ones(4, 6), hp.Mesh((2,), ("x",)), hp.P("x"))
    >>> hp.layout_of(hp.reshard(x, hp.P(None, "x")))
    f32[4, 6@x]

    Inside `shard`, a plain tensor is put on its mesh. Outside, it passes through, so that the same code runs unsharded.
    """

    def one(x: Any, spec: Any) -> Any:
        layout = layout_or_none(x)
        mesh = layout.mesh if layout else state.mesh
        if not isinstance(x, torch.Tensor) or spec is None or mesh is None:
            return x
        target, manual = layout_for(x, mesh, spec), layout.manual_axes if layout else ()
        if clash := [axis for axis in manual if axis in target.axes]:
            raise ShardingError(
                f"{spec} names {clash}, over which shard_map is manual. Use its collectives there, such as "
                "hp.all_gather, or leave the axis out of axis_names."
            )
        return move(x, target.manual_over(manual), Request("hp.reshard"))

    return trees.map_with_specs(one, tree, specs, "tree")


def gather(tree: Any) -> Any:
    """Sharded tensors to plain copies, whole on every rank. Plain tensors pass through. Differentiable.

    >>> hp.gather({"x": hp.distribute(torch.arange(3), hp.Mesh((2,), ("x",)), hp.P("x"))})
    {'x': tensor([0, 1, 2])}
    """
    return trees.map_tensors(lambda x: move(x, None, Request("hp.gather")), tree)


def layout_of(tree: Any) -> Any:
    """The layout of each sharded tensor, and None for each plain one.

    >>> hp.layout_of(hp.distribute([torch.ones(4, 6)], hp.Mesh((2,), ("x",)), hp.P("x")))
    [f32[4@x, 6]]
    """
    return trees.map_tensors(lambda x: (layout := layout_or_none(x)) and layout.fetched, tree)


def local_shards(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A plain tensor for each rank that this process drives, in mesh order. They are outside autograd.

    A rank on which the tensor doesn't live gets an empty one.

    >>> hp.local_shards(hp.distribute(torch.arange(3), hp.Mesh((2,), ("x",)), hp.P("x")))
    (tensor([0, 1]), tensor([2]))
    """
    if not isinstance(x, ShardedTensor):
        raise ShardingError(
            f"local_shards takes a sharded tensor, outside torch.func, not a {type(x).__name__}. "
            "Make one with hp.distribute; hp.shard_map gives differentiable shards."
        )
    layout = x._value.layout.fetched
    with private.below_autograd(), on_behalf_of("hp.local_shards", asked=True):
        shards = aliasing.read(value_of(x), layout)
        found, seen = [], set()
        for coords in layout.mesh.local_coords:
            shard = shards[slot := layout.mesh.slot(coords, layout.axes)]
            if layout.lives_at(coords):
                found.append(shard.clone() if slot in seen else shard.detach())
                seen.add(slot)
            else:
                found.append(shard.new_empty(0, device=x._value.operand.device))
        return tuple(found)


def _check_block(block: Any, shape: tuple[int, ...], layout: Layout, what: str) -> None:
    if not isinstance(block, torch.Tensor) or isinstance(block, ShardedTensor):
        raise ShardingError(f"{what} is a {type(block).__name__}. Give a plain tensor.")
    if block.shape != shape or block.dtype != layout.dtype:
        raise ShardingError(
            f"{what} is {block.dtype} of shape {tuple(block.shape)}, "
            f"but {layout} needs {layout.dtype} of shape {shape} there. "
            "Give the layout the right shape and dtype; hp.Ragged describes shards of other sizes."
        )


def from_local(shards: Sequence[torch.Tensor], layout: Layout) -> ShardedTensor:
    """A sharded tensor made of the shards that this process holds, in mesh order, with no copy. Differentiable.

    >>> layout = hp.Layout(hp.Mesh((2,), ("x",)), (3,), hp.P("x"))
    >>> hp.gather(hp.from_local((torch.zeros(2), torch.ones(1)), layout))
    tensor([0., 0., 1.])
    """
    mesh, shards = layout.mesh, [shards] if isinstance(shards, torch.Tensor) else list(shards)
    ranks = mesh.local_coords
    if len(shards) != len(ranks):
        raise ShardingError(
            f"this process drives {len(ranks)} ranks of {mesh}, but got {len(shards)} shards. Give one for each."
        )
    for rank, (shard, coords) in enumerate(zip(shards, ranks)):
        _check_block(shard, layout.local_shape(coords) if layout.lives_at(coords) else (0,), layout, f"shards[{rank}]")
    return _FromLocal.apply(layout, *shards)


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, *shards: torch.Tensor) -> ShardedTensor:
        mesh, ctx.layout = layout.mesh, layout
        if layout.is_elsewhere:
            return wrap(blank(Operand(layout, None, shards[0].device if shards[0].is_meta else None), shards[0]))
        kept: dict[int, torch.Tensor] = {}
        memory = set()
        for rank, (shard, coords) in enumerate(zip(shards, mesh.local_coords)):
            if not layout.lives_at(coords):
                continue
            slot = mesh.slot(coords, layout.axes)
            real = not shard.is_meta and not state.tracer
            if slot not in kept:
                place = shard.data_ptr() if real else id(shard)  # two ranks can't share memory
                kept[slot] = shard.detach().to(shard.device if shard.is_meta else mesh.device, copy=place in memory)
                memory.add(place)
            elif real and agree.checksum(shard) != agree.checksum(kept[slot]):
                raise ShardingError(
                    f"shards[{rank}] differs from that of another rank, but {layout} makes them replicas. "
                    "Split a dim over that axis, or mark it as partial."
                )
        return wrap(Value(Operand(layout, None, kept[0].device), tuple(kept[slot] for slot in sorted(kept))))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if any(kind != "sum" for _, kind in ctx.layout.pending):
            raise ShardingError(f"from_local is not differentiable for {ctx.layout}. Reduce with hp.shard_map instead.")
        return None, *local_shards(move(grad, ctx.layout.reduced, Request("hp.from_local")))


def from_callback(layout: Layout, fn: Callable[[tuple[slice, ...]], Any]) -> ShardedTensor:
    """A sharded tensor for which each rank reads only its own data: `fn` gets a tuple of slices and returns that block.

    >>> layout = hp.Layout(hp.Mesh((2,), ("x",)), (4,), hp.P("x"), torch.int64)
    >>> hp.local_shards(hp.from_callback(layout, lambda index: torch.arange(4)[index]))
    (tensor([0, 1]), tensor([2, 3]))
    """
    mesh, split = layout.mesh, layout.reduced
    value = blank(Operand(split), torch.empty(0, device=mesh.device))
    for coords, shard in zip(mesh.slots(split.axes), value.shards):
        for block in () if split.is_elsewhere else boxes.blocks(split, coords):
            data = fn(block.index)
            data = data if isinstance(data, torch.Tensor) else torch.tensor(data)
            _check_block(data, block.shape, layout, f"the block for {block.index}")
            shard[block.local].copy_(data.detach())
    return wrap(value if split is layout else aliasing.copy(value, layout))


def specs_by_name(params: Mapping[str, Any], plan: Mapping[str, P]) -> dict[str, P]:
    """A spec for each named tensor: that of the first pattern found in its name, or else replicated.

    >>> hp.specs_by_name({"up.weight": ..., "up.bias": ...}, {r"weight$": hp.P("tp")})
    {'up.weight': P('tp'), 'up.bias': P()}
    """
    specs = [*plan.values(), P()]
    return {name: specs[index] for name, index in first_matches(dict(params), plan).items()}


def first_matches(names: Collection[str], plan: Mapping[str, P]) -> dict[str, int]:
    """For each name, the position in `plan` of the first pattern found in it, or `len(plan)`."""
    first = dict.fromkeys(names, len(plan))
    for index, (pattern, spec) in enumerate(plan.items()):
        if not isinstance(spec, P):
            raise ShardingError(f"plan[{pattern!r}] is {spec!r}, not a spec. Write hp.P(...).")
        try:
            matched = list(filter(re.compile(pattern).search, names))
        except re.error as error:
            raise ShardingError(
                f"the plan's pattern {pattern!r} is not a regular expression ({error}). Write '.*' for any text."
            ) from None
        if not matched:
            some = ", ".join(map(repr, itertools.islice(names, 8))) + ", ..." * (len(names) > 8)
            raise ShardingError(
                f"the plan's pattern {pattern!r} matches none of the names {some}. Mend it or remove it."
            )
        first.update({name: min(index, first[name]) for name in matched})
    return first
