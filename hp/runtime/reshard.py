"""The differentiable move: between two layouts, or between a plain tensor and a layout."""

import contextlib
import dataclasses
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Dim, Home, Layout
from hp.layout.moves import Hop
from hp.ops.operand import Operand
from hp.runtime import aliasing
from hp.runtime.agreement import agree
from hp.runtime.context import requested, state
from hp.runtime.hops import run_hop
from hp.runtime.runners.views import view_again
from hp.runtime.tensor import ShardedTensor, layout_or_none, value_of, wrap
from hp.runtime.value import Plain, Value, is_ghost


@dataclasses.dataclass(frozen=True)  # torch.func would take a NamedTuple apart
class Request:
    name: str  # the hp function that asks
    linked: bool = False  # writes to the result reach the source, and the other way round
    src: int | None = None  # the global rank whose plain tensor counts
    agreed: bool = False  # ranks have compared their plain tensors already
    asked: bool = True  # by the user, so that strict=True allows it
    filled: float = 1.0  # see `Hop`


def move(x: torch.Tensor, target: Layout | None, request: Request) -> torch.Tensor:
    """`x` in the layout `target`, or plain if that is None. Returns `x` itself if it is so already."""
    source = layout_or_none(x)
    if source is target:
        return x
    if source and target and source.mesh is not target.mesh:
        raise ShardingError(
            f"{source} is on {source.mesh}, not on {target.mesh}. Bring it across with hp.distribute(hp.gather(x), "
            "mesh, spec)."
        )
    if private.in_functorch() or private.in_forward_ad() or (x.requires_grad and torch.is_grad_enabled()):
        return _Move.apply(x, source, target, request)
    return _moved(x, target, request)


def _moved(x: torch.Tensor, target: Layout | None, request: Request) -> torch.Tensor:
    def run() -> torch.Tensor:
        with contextlib.nullcontext() if request.asked else state.set(asked=False, filled=request.filled):
            return _copied(x, target, request)

    # A plain result may be used by some ranks only, so no rank may drop it as dead.
    return requested(request.name, x, run, pinned=target is None)


def _copied(x: torch.Tensor, target: Layout | None, request: Request) -> torch.Tensor:
    if target is None:
        assert isinstance(x, ShardedTensor)
        shard = aliasing.copy(value_of(x), x._value.layout.whole).shards[0]
        return shard.detach()
    if isinstance(x, ShardedTensor):
        old = value_of(x)
        if request.linked and (expanded := _expanded_dims(old, target)):
            return wrap(_expanded_mirror(old, target, expanded))
        new = aliasing.copy(old, target)
        new.memory.vary(old.memory.variation)
    else:
        old = Plain(x.detach(), target.mesh)
        if not request.agreed:
            agree.note_plain(target.mesh, f"a plain tensor given to {request.name}", [x])
        new = _placed(old, target, request.src)
    if request.linked:
        old = Plain(x, target.mesh) if isinstance(old, Plain) else old
        new.memory.link = aliasing.link_to(old, asked=True)
    return wrap(new)


def _expanded_dims(value: Value, target: Layout) -> list[int]:
    """The dims that only repeat one element, and are whole before and after the move."""
    dims = enumerate(zip(value.layout.dims, target.dims, value.operand.stride))
    return [d for d, (old, new, step) in dims if step == 0 and old.size > 1 and not old.axes and not new.axes]


def _expanded_mirror(value: Value, target: Layout, expanded: list[int]) -> Value:
    """A mirror of each element once, expanded again. Copies of an element would not follow each other's writes."""
    shape = target.shape
    for d in expanded:
        value = view_again(torch.ops.aten.slice.Tensor, (d, 0, 1), {}, 0, value)
        target = target.with_dim(d, Dim.whole(1))
    new = aliasing.copy(value, target)
    new.memory.link = aliasing.link_to(value, asked=True)
    return view_again(torch.ops.aten.expand.default, (shape,), {}, 0, new)


def _placed(plain: Value, target: Layout, src: int | None) -> Value:
    mesh, tensor = target.mesh, plain.shards[0]
    if mesh.backend == "abstract" and not tensor.is_meta and not state.tracer:
        raise ShardingError(
            "an abstract mesh holds no data. Give hp.infer or hp.explain layouts or meta tensors, "
            "or use backend='simulated'."
        )
    if src is not None and mesh.size > 1:
        owner = mesh.coords(mesh.axis_names)[mesh.ranks.index(src)]
        hop = Hop("broadcast", mesh.axis_names, plain.layout.replace(owners=owner), target.reduced.at(None))
        sent = tensor.new_empty(tensor.shape, device=mesh.device) if tensor.is_meta else tensor.to(mesh.device)
        held = Value(Operand(hop.source, plain.operand.stride, mesh.device), (sent,) * len(mesh.local_coords))
        plain = run_hop(hop, held, hop.source, target, plain.operand.order)
    new = aliasing.copy(plain, target)
    if new.operand.device.type == "meta" or new.operand.device == mesh.device:
        return new
    shards = new.shards if is_ghost(target) else tuple(shard.to(mesh.device) for shard in new.shards)
    return Value(Operand(target, new.operand.stride, mesh.device), shards)


def _for_gradient(source: Layout | None, grad: torch.Tensor, is_leaf: bool) -> Layout | None:
    """What several stages have computed, as from a tied weight, needs its gradient on only one of them."""
    now = layout_or_none(grad)
    if source and source.home and now and now.home and now.home.axis == source.home.axis and not is_leaf:
        index = source.home.nearest_before(now.home.indices[0], source.mesh.count([now.home.axis]))
        source = source.at(Home(now.home.axis, (index,)))
    return source and source.reduced


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(x: torch.Tensor, source: Layout | None, target: Layout | None, request: Request) -> torch.Tensor:
        return _moved(x, target, request)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, ctx.source, ctx.target, request = inputs
        ctx.request = Request(request.name, asked=request.asked, filled=request.filled)
        ctx.device, ctx.is_leaf = x.device, x.is_leaf

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if ctx.source and (now := layout_or_none(grad)) and now.mesh is not ctx.source.mesh:
            grad = move(grad, None, ctx.request)  # the gathered tensor was used on another mesh
        if state.sync or not (ctx.is_leaf and ctx.source):
            grad = move(grad, _for_gradient(ctx.source, grad, ctx.is_leaf), ctx.request)
        if ctx.is_leaf and not ctx.source:
            agree.on_gradient(ctx.target.mesh)
        return grad.to(ctx.device), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: Any) -> torch.Tensor:
        moved = move(tangent, ctx.target, ctx.request)
        return moved.clone() if moved is tangent else moved

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: torch.Tensor, source: Any, target: Layout | None, request: Request) -> Any:
        dim, now = in_dims[0], layout_or_none(x)
        if target is not None:  # the batch keeps the axes that the target leaves free
            batch = now.dims[dim].without(target.axes) if now else Dim.whole(x.shape[dim])
            target = target.replace(dims=[*target.dims[:dim], batch, *target.dims[dim:]])
        return move(x, target, request), dim


def keep_gradient_layout(x: torch.Tensor) -> None:
    """From now on, the gradient of `x` comes in the layout of `x`, or plain if `x` is."""
    while private.is_batched(x):
        x = private.unwrap_once(x)
    if not x.requires_grad or not torch.is_grad_enabled() or private.has_hook(x, "keeps_layout"):
        return
    layout = layout_or_none(x)

    def hook(grad: torch.Tensor | None) -> torch.Tensor | None:
        node, target = private.current_node(), layout
        if type(node) is private.AccumulateGrad and not private.is_wrapped(node.variable):
            target, earlier = layout_or_none(node.variable), layout_or_none(node.variable.grad)
            if target and (not state.sync or (earlier and earlier.pending)):
                return None  # it is reduced later, with those of the other micro-batches
        if grad is None or (target and target.shape != grad.shape):
            return None
        return move(grad, target and target.reduced.replace(dtype=grad.dtype), Request("hp.shard"))

    vars(hook).update(keeps_layout=True, __torch_unserializable__=True)
    x.register_hook(hook)
