"""Optimizer state follows its parameter's layout, even if it was loaded or made while the parameter was plain."""

from typing import Any

import torch

from hp import trees
from hp.layout import Dim, Layout
from hp.runtime.context import state
from hp.runtime.place import distribute, gather, layout_of
from hp.runtime.tensor import ShardedTensor


def split_state(optimizer: torch.optim.Optimizer) -> None:
    """Replace each tensor of state that is not yet split as its parameter is."""
    if isinstance(optimizer, torch.optim.LBFGS):
        return _split_flat_state(optimizer)
    for param, entries in optimizer.state.items():
        if not isinstance(param, ShardedTensor) or not isinstance(entries, dict):
            continue
        for name, x in entries.items():
            if target := _target(x, param._value.layout):
                if isinstance(x, ShardedTensor) and x._value.layout.mesh is not target.mesh:
                    x = gather(x)
                entries[name] = distribute(x, target.mesh, target.spec)


def _split_flat_state(optimizer: torch.optim.LBFGS) -> None:
    """L-BFGS joins all gradients into one vector, and keeps a history of such vectors under its first parameter."""
    params = optimizer.param_groups[0]["params"]
    entries = optimizer.state.get(params[0], {})
    if type(entries.get("d")) is not torch.Tensor or not any(isinstance(p, ShardedTensor) for p in params):
        return
    reals = [torch.view_as_real(p.detach()) if p.is_complex() else p.detach() for p in params]
    flat = layout_of(torch.cat([p.reshape(-1) for p in reals]))
    split = lambda x: distribute(x, flat.mesh, flat.spec) if x.shape == flat.shape else x
    entries.update(trees.map_tensors(split, entries))


def _target(x: Any, param: Layout) -> Layout | None:
    """Where the state `x` of a parameter should be, if it is not there already."""
    now = x._value.layout if isinstance(x, ShardedTensor) else None
    if now is param or not isinstance(x, torch.Tensor) or not x.ndim or x.layout != torch.strided:
        return None
    if x.ndim != param.ndim or any(size not in (1, full) for size, full in zip(x.shape, param.shape)):
        return None
    # Adafactor's statistics have size 1 where they were averaged.
    dims = [dim if dim.size == size else Dim.whole(size) for dim, size in zip(param.dims, x.shape)]
    if (
        now
        and (now.mesh, now.home) == (param.mesh, param.home)
        and all(set(a.axes) <= set(b.axes) for a, b in zip(dims, now.dims))
    ):
        return None  # the user may have split it further, as ZeRO-1 does
    return Layout.of(param.mesh, dims, x.dtype, home=param.home)


def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not state.tracer:  # traced tensors must not be left in the optimizer
        split_state(optimizer)
