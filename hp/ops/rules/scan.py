"""Scans. Across a split dim each rank starts from the totals of the ranks before it."""

import math
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Run, Steps, dims, wrap_dim
from hp.ops.rules.helpers.forms import crosses, reduced_dims
from hp.ops.rules.helpers.slabs import slabs
from hp.ops.schema import schema_of
from hp.ops.table import rule

Tensor = torch.Tensor
_SCANS: dict[str, Any] = {
    "cumsum": (torch.cumsum, torch.sum),
    "cumprod": (torch.cumprod, torch.prod),
    "logcumsumexp": (torch.logcumsumexp, torch.logsumexp),
}


@rule("cumsum.default cumprod.default logcumsumexp _logcumsumexp")
def scan(x: Layout, dim: int, *, op: Op, out: Any) -> Factors | Steps:
    name, names, d = schema_of(op).name.lstrip("_"), dims(x), wrap_dim(dim, x.ndim)
    has_branches = name == "logcumsumexp" and out.dtype.is_complex  # the order of its steps decides which is taken
    if has_branches or not crosses(x, reduced_dims(x, dim)):
        return Factors([names], [names], whole=names[dim], passes="sum" if name == "cumsum" else ())
    inexact = out.dtype.is_floating_point or out.dtype.is_complex
    if out.dtype == torch.bool or (name == "logcumsumexp" and not inexact):
        raise NotImplementedError(f'"{name}" not implemented for {out.dtype}')
    # A rank's product can overflow where the running one doesn't.
    wide = torch.promote_types(out.dtype, torch.double if name == "cumprod" else torch.float) if inexact else torch.long
    running, total = _SCANS[name]
    along = x.dims[d] if len(x.dims[d]) == 1 else x.dims[d].contiguous()
    source = x.reduced.with_dim(d, along)
    ranks = Dim.chunked(x.mesh, math.prod(along.counts), along.axes)
    totals = source.with_dim(d, ranks).replace(dtype=wide)

    def begin(here: Here, shard: Tensor) -> Tensor:
        return total(torch.cat([total(slab.to(wide), d, keepdim=True) for slab in slabs(shard, d)], d), d, keepdim=True)

    def finish(here: Here, shard: Tensor, totals: Tensor) -> Tensor:
        result, carried = shard.new_empty(shard.shape), totals.narrow(d, 0, ranks[0].span(here.coords)[0])
        for part, slab in zip(slabs(result, d), slabs(shard, d)) if shard.numel() else ():
            scanned = running(torch.cat([carried, slab.to(wide)], d), d)
            part.copy_(scanned.narrow(d, carried.shape[d], slab.shape[d]))
            carried = scanned.narrow(d, -1, 1)
        return result

    def steps(run: Run, x: Tensor) -> Tensor:
        x = run.move(x, source).to(out.dtype)
        own = run.local(begin, totals, x)
        return run.local(finish, run.layout(x), x, run.move(own, totals.without(along.axes)))

    return Steps(steps)


@rule("cummax cummin")
def running_extreme(x: Layout, dim: int) -> Factors:
    names = dims(x)
    return Factors([names], [names, names], whole=names[dim])
