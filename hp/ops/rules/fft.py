"""Fourier transforms."""

from collections.abc import Sequence

import torch

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Run, Steps
from hp.ops.rules.helpers.forms import along
from hp.ops.table import rule

aten = torch.ops.aten


@rule("_fft_c2c _fft_r2c _fft_c2r")
def fft(x: Layout, dim: Sequence[int], normalization: int, *, op: Op, out: torch.Tensor) -> Factors | Steps:
    """Over several dims, one is transformed at a time while another holds its split, so that none is gathered."""
    if len(dim) < 2 or not any(x.dims[d].axes for d in dim):
        return along(x, dim)
    forward, backward = op is aten._fft_r2c.default, op is aten._fft_c2r.default
    order = sorted(dim, key=lambda d: ((d == dim[-1]) * (backward - forward), bool(x.dims[d].axes)))
    result = [old if old.size == size else old.contiguous(size) for old, size in zip(x.dims, out.shape)]

    def steps(run: Run, x: torch.Tensor) -> torch.Tensor:
        for d in order:
            layout = run.layout(x).reduced
            if axes := layout.dims[d].axes:
                other = max((k for k in dim if k != d), key=lambda k: layout.shape[k])
                x = run.move(x, layout.without(axes).with_dim(other, layout.dims[other].subdivided(layout.mesh, axes)))
            complex_only = (forward or backward) and d != dim[-1]
            x = aten._fft_c2c(x, [d], normalization, forward) if complex_only else run.call(x, dim=[d])
        return run.move(x, run.layout(x).replace(dims=result))

    return Steps(steps)
