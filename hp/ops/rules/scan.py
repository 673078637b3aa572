"""Scans. Across a split dim each rank starts from the totals of the ranks before it."""

from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Run, Steps, wrap_dim
from hp.ops.rules.helpers.forms import along, crosses, in_one_piece, reduced_dims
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
    name, d = schema_of(op).name.lstrip("_"), wrap_dim(dim, x.ndim)
    has_branches = name == "logcumsumexp" and out.dtype.is_complex  # the order of its steps decides which is taken
    if has_branches or not crosses(x, reduced_dims(x, dim)):
        return along(x, dim, passes="sum" if name == "cumsum" else ())
    inexact = out.dtype.is_floating_point or out.dtype.is_complex
    if out.dtype == torch.bool or (name == "logcumsumexp" and not inexact):
        raise NotImplementedError(f'"{name}" not implemented for {out.dtype}')
    # A rank's product can overflow where the running one doesn't.
    wide = torch.promote_types(out.dtype, torch.double if name == "cumprod" else torch.float) if inexact else torch.long
    running, total = _SCANS[name]
    source, axes = x.reduced.with_dim(d, in_one_piece(x.dims[d])), x.dims[d].axes
    ranks = Dim.chunked(x.mesh, x.mesh.count(axes), axes)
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
        return run.local(finish, run.layout(x), x, run.move(own, totals.without(axes)))

    return Steps(steps)


@rule("cummax cummin")
def running_extreme(x: Layout, dim: int) -> Factors:
    return along(x, dim, outs=2)
