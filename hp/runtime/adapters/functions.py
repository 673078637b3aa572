"""torch functions that go wrong on a tensor subclass before they reach dispatch."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from hp.compat import patches, private
from hp.errors import ShardingError, user_line
from hp.layout import Layout
from hp.ops.schema import results
from hp.runtime import storage
from hp.runtime.context import state
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import ShardedTensor, layout_or_none, unwrap, value_of
from hp.runtime.value import Value


def _tensor_split(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch reads a tensor of indices through its data pointer."""

    def read(x: Any) -> Any:
        if not isinstance(x, ShardedTensor):
            return x
        if x.dtype != torch.int64 or x.ndim > 1:
            raise RuntimeError(
                "tensor_split expected a 0-d or 1-d tensor of dtype long as its indices, "
                f"but got {x.dtype} of shape {tuple(x.shape)}"
            )
        found = x.tolist()
        if state.tracer and x.ndim:  # `infer` made them up. These differ from its other guess in every piece's size.
            return [max(input.shape) * ((index + k) % 2) for k, index in enumerate(found)]
        if state.tracer:
            raise state.tracer.policy.needs_data("takes its number of pieces from a tensor")
        return found

    names = {"tensor_indices_or_sections", "indices_or_sections"}
    args = (*args, *(kwargs.pop(name) for name in names & kwargs.keys()))
    if args and isinstance(args[0], torch.Tensor) and state.tracer and not isinstance(args[0], ShardedTensor):
        args = (args[0].tolist(), *args[1:])
    return torch.tensor_split(input, *map(read, args), **kwargs)


def _setitem(x: torch.Tensor, key: Any, value: Any) -> None:
    """A slice of an interleaved dim may be no local view. As a list of indices, its owners can still write it."""
    layout, parts = layout_or_none(x), list(key) if isinstance(key, tuple) else [key]
    if layout and any(len(dim) > 1 for dim in layout.dims) and all(type(p) in (int, slice, type(...)) for p in parts):
        if ... in parts:
            parts[parts.index(...) : parts.index(...) + 1] = [slice(None)] * (x.ndim - len(parts) + 1)
        slices = [(d, p) for d, p in enumerate(parts[: x.ndim]) if type(p) is slice and len(layout.dims[d]) > 1]
        view = x[key]  # torch's own checks of the key
        if view._value.memory.link and slices:  # type: ignore[attr-defined]
            grid, kept = list(parts), [d for d, _ in slices]
            span = [d for d in range(kept[0], kept[-1] + 1) if type(parts[d]) is slice]
            for k, d in enumerate(span):  # adjacent index tensors that broadcast to the slices' own shape
                index = torch.arange(x.shape[d], device=x.device)[parts[d]]
                grid[d] = index.view(-1, *[1] * (len(span) - k - 1))
            x[tuple(grid)] = value.to(x.dtype) if isinstance(value, torch.Tensor) else value
            return
    x[key] = value


def _pooling(fn: Any, ndim: int) -> Any:
    """torch pools a channels-last tensor to one value by a mean and `as_strided_`, which needs the whole tensor."""

    def pool(input: torch.Tensor, output_size: Any) -> torch.Tensor:
        to_one = output_size in (1, (1,) * ndim, [1] * ndim) and input.ndim - ndim in (1, 2) and input.numel()
        return input.mean(list(range(-ndim, 0)), keepdim=True) if to_one else fn(input, output_size)

    return pool


def _pad(input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> torch.Tensor:
    """torch pads circularly by writing into a new tensor, which would be whole on every rank."""
    if mode != "circular" or min(pad, default=-1) < 0:
        return F.pad(input, pad, mode, value)
    F.pad(torch.empty(input.shape, device="meta"), pad, mode, value)  # torch's own checks
    for d, before, after in zip(reversed(range(input.ndim)), pad[::2], pad[1::2]):
        input = torch.cat([input.narrow(d, input.shape[d] - before, before), input, input.narrow(d, 0, after)], d)
    return input.contiguous()


def _copying_out(fn: Any, casts: bool) -> Any:
    """On a subclass, torch's `out=` forms of these write to a view that it doesn't declare, or don't write at all."""

    def call(*args: Any, out: torch.Tensor | None = None, **kwargs: Any) -> torch.Tensor:
        result = fn(*args, **kwargs)
        if out is None:
            return result
        if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
            raise RuntimeError("functions with out=... arguments don't support automatic differentiation")
        if not (torch.can_cast(result.dtype, out.dtype) if casts else result.dtype == out.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {out.dtype}")
        return (out if out.shape == result.shape else out.resize_as_(result)).copy_(result)

    return call


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """torch turns a mask into floats and saves it, for each layer. Let a rank do that to its own rows only."""
    rows, now = layout_or_none(query), layout_or_none(attn_mask)
    if (
        rows
        and attn_mask is not None
        and attn_mask.dtype == torch.bool
        and attn_mask.ndim == rows.ndim
        and not (now and now.axes)
    ):
        if rows.dims[0].axes and attn_mask.shape[0] == rows.shape[0] > 1:
            split = Layout.replicated(rows.mesh, attn_mask.shape, torch.bool).with_dim(0, rows.dims[0])
            attn_mask = move(attn_mask, split, Request("hp.reshard"))
    has_a_home = any(layout and layout.home for layout in (rows, layout_or_none(key), layout_or_none(value), now))
    drops = has_a_home and (args[0] if args else kwargs.get("dropout_p"))
    # Other stages' ranks must advance their generators too, and can't tell how far a fused kernel would.
    with sdpa_kernel(SDPBackend.MATH) if drops else contextlib.nullcontext():
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)


def sync_batch_norm(apply: Any, *args: Any) -> torch.Tensor:
    """A sharded batch is the whole batch already. Pooling it over the ranks would count each element once a rank."""
    x, weight, bias, running_mean, running_var, eps, momentum, _, ranks = args
    layouts = [layout for layout in map(layout_or_none, args) if layout]
    if not layouts or any(layout.is_manual for layout in layouts):
        return apply(*args)
    if ranks != torch.distributed.get_world_size():
        raise ShardingError(
            f"nn.SyncBatchNorm has a process group of only {ranks} of the ranks ({user_line()}), but {layouts[0]} is "
            "one value for all of them. Leave the group out, for the statistics of the whole batch."
        )
    return F.batch_norm(x, running_mean, running_var, weight, bias, True, momentum, eps)


def _record_stream(x: ShardedTensor, stream: Any) -> None:
    """For all the memory that a read of `x` may touch. torch declares it a write, which would cause traffic."""
    values = list(_read_with(value_of(x)))
    if state.tracer:
        return state.tracer.effect(_record_each, stream, *values)
    _record_each(stream, *(value.shards for value in values))


def _read_with(value: Value) -> Iterator[Value]:
    """Itself, its reduced copy, and what it mirrors."""
    yield from filter(None, (value, value.known()))
    if link := value.memory.link:
        yield from _read_with(link.base)


def _record_each(stream: Any, *values: Any) -> None:
    for shard in results(values):
        shard.record_stream(stream)


def _tolist(x: torch.Tensor) -> Any:
    """Inside torch.func a sharded tensor hides in a plain wrapper, on which no override fires."""
    inner, shown = unwrap(x)
    return inner.tolist() if isinstance(inner, ShardedTensor) and len(shown) == inner.ndim else private.tolist(x)


def in_torch_func() -> Any:
    """A context manager for the overrides that must also reach inside torch.func."""
    return patches.tolist_as(_tolist)


def can_set_data(x: torch.Tensor, new: torch.Tensor) -> bool:
    """`plain.data = sharded` would leave a tensor with no memory, which crashes the process when it is read."""
    if isinstance(new, ShardedTensor) and not isinstance(x, ShardedTensor):
        return False
    # `explain` takes a sharded tensor off the meta device in this way, which torch would refuse.
    return bool(state.tracer and isinstance(new, ShardedTensor)) or private.can_set_data(x, new)


_NEED_MEMORY = ("__dlpack__", "__dlpack_device__", "share_memory_", "apply_", "map_", "map2_")
OVERRIDES: dict[Any, Any] = {
    **{getattr(torch.Tensor, name): functools.partial(storage.refuse, name) for name in _NEED_MEMORY},
    **{fn: _copying_out(fn, casts=False) for fn in (torch.matmul, torch.linalg.matmul)},
    **{fn: _copying_out(fn, casts=True) for fn in (torch.kron, torch.linalg.matrix_rank)},
    torch.Tensor.record_stream: _record_stream,
    torch.ops.aten.record_stream: _record_stream,
    torch.ops.aten.record_stream.default: _record_stream,
    torch.Tensor.is_pinned: lambda *_: False,
    F.scaled_dot_product_attention: _attention,
    F.pad: _pad,
    F.adaptive_avg_pool1d: _pooling(F.adaptive_avg_pool1d, 1),
    F.adaptive_avg_pool2d: _pooling(F.adaptive_avg_pool2d, 2),
    F.adaptive_avg_pool3d: _pooling(F.adaptive_avg_pool3d, 3),
    torch.tensor_split: _tensor_split,
    torch.Tensor.tensor_split: _tensor_split,
    torch.Tensor.__setitem__: _setitem,
}
