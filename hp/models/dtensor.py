"""To and from torch's DTensor."""

import functools
from typing import Any

import torch

from hp.errors import ShardingError
from hp.layout import Dim, Layout, Mesh, P
from hp.runtime.backends import backend_of
from hp.runtime.place import from_local, local_shards, reshard
from hp.runtime.tensor import ShardedTensor

_KINDS = {"sum": "sum", "max": "max", "min": "min", "product": "prod"}


def from_dtensor(x: Any) -> ShardedTensor:
    """A DTensor as a sharded tensor, with no copy for Shard, Replicate and Partial. Differentiable.

    >>> hp.from_dtensor(torch.ones(2))
    Traceback (most recent call last):
    hp.ShardingError: from_dtensor takes a DTensor, not a Tensor. For a plain tensor, use hp.distribute.

    Under torchrun, `hp.from_dtensor(hp.to_dtensor(x))` has the layout and the memory of `x`.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not isinstance(x, DTensor):
        raise ShardingError(
            f"from_dtensor takes a DTensor, not a {type(x).__name__}. For a plain tensor, use hp.distribute."
        )
    devices = x.device_mesh
    names = devices.mesh_dim_names or [f"axis{i}" for i in range(devices.ndim)]
    mesh = Mesh(
        devices.shape, names, device=devices.device_type, backend="distributed", ranks=devices.mesh.flatten().tolist()
    )
    known = lambda p: type(p) is Shard or (type(p) is Partial and p.reduce_op in _KINDS)
    placements: list[Any] = [p if known(p) else Replicate() for p in x.placements]
    x = x if tuple(placements) == x.placements else x.redistribute(placements=placements)
    entries = [tuple(name for name, p in zip(names, placements) if p.is_shard(d)) for d in range(x.ndim)]
    pending = {name: _KINDS[p.reduce_op] for name, p in zip(names, placements) if p.is_partial()}
    local = x.to_local(grad_placements=[Replicate() if p.is_partial() else p for p in placements])
    return from_local([local], Layout(mesh, x.shape, P(*entries, partial=pending), x.dtype))


@functools.cache
def _device_mesh(mesh: Mesh, backend: Any) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh(mesh.device.type, torch.tensor(mesh.ranks).view(mesh.shape), mesh_dim_names=mesh.axis_names)


class _ToDTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor, layout: Layout) -> Any:
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        mesh, ctx.layout = layout.mesh, layout
        where: dict[str, Any] = {axis: Shard(d) for d, dim in enumerate(layout.dims) for axis in dim.axes}
        where |= {axis: Partial(kind.replace("prod", "product")) for axis, kind in layout.pending}
        placements = [where.get(axis, Replicate()) for axis in mesh.axis_names]
        return DTensor.from_local(
            local_shards(x)[0], _device_mesh(mesh, backend_of(mesh)), placements, shape=x.shape, stride=x.stride()
        )

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return reshard(from_dtensor(grad), ctx.layout.reduced.spec), None


def to_dtensor(x: ShardedTensor) -> Any:
    """A distributed tensor as a DTensor, with no copy where that can express the layout. Differentiable.

    >>> hp.to_dtensor(hp.distribute(torch.ones(2), hp.Mesh((2,), ("x",), backend="simulated"), hp.P("x")))
    Traceback (most recent call last):
    hp.ShardingError: to_dtensor takes a sharded tensor on a distributed mesh: ...

    A ragged, interleaved or factored dim is first cut as `torch.chunk` cuts it.
    """
    if not isinstance(x, ShardedTensor) or x._value.layout.mesh.backend != "distributed":
        raise ShardingError(
            "to_dtensor takes a sharded tensor on a distributed mesh: a DTensor needs a process a rank. "
            "Run under torchrun."
        )
    layout = x._value.layout.fetched.at(None)
    mesh = layout.mesh
    layout = layout.replace(dims=[Dim.chunked(mesh, dim.size, mesh.ordered(dim.axes)) for dim in layout.dims])
    layout = layout.reduced if len({kind for _, kind in layout.pending}) > 1 else layout
    return _ToDTensor.apply(reshard(x, layout.spec), layout)
