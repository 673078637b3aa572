"""Operand: all that planning may know of a tensor."""

import functools
import math
from collections.abc import Iterable, Sequence

import torch

from hp.layout import Layout
from hp.layout.frozen import Frozen
from hp.layout.mesh import as_reported


def dense_strides(shape: Sequence[int], order: Iterable[int] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else list(order)):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


class Operand(Frozen):
    """All that planning may know of a tensor. The strides are those that plain torch would give it."""

    layout: Layout
    stride: tuple[int, ...]
    device: torch.device

    def __new__(
        cls, layout: Layout, stride: Sequence[int] | None = None, device: torch.device | None = None
    ) -> "Operand":
        stride = dense_strides(layout.shape) if stride is None else tuple(stride)
        return cls._intern(layout=layout, stride=stride, device=as_reported(device or layout.mesh.device))

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @functools.cached_property
    def order(self) -> tuple[int, ...]:
        """The dims from major to minor in memory. One of size 1, or an expanded one, stays in its place."""
        real = [d for d, (size, step) in enumerate(zip(self.layout.shape, self.stride)) if size > 1 and step]
        ranked = iter(sorted(real, key=lambda d: -self.stride[d]))
        return tuple(next(ranked) if d in real else d for d in range(len(self.stride)))

    def moved(self, layout: Layout) -> "Operand":
        """What a copy in another layout is."""
        return _dense(layout, self.order, self.device)

    @functools.cached_property
    def overlaps(self) -> bool:
        """Whether some of its elements may share memory."""
        reach = 0
        for step, size in sorted(zip(self.stride, self.layout.shape)):
            if size > 1 and step <= reach:
                return self.layout.numel > 0
            reach += (size - 1) * step
        return False

    @functools.cached_property
    def extent(self) -> int:
        """The elements of storage that it spans."""
        shape = self.layout.shape
        return 1 + sum((size - 1) * step for size, step in zip(shape, self.stride)) if math.prod(shape) else 0


@functools.lru_cache(maxsize=1024)
def _dense(layout: Layout, order: tuple[int, ...], device: torch.device) -> Operand:
    return Operand(layout, dense_strides(layout.shape, order), device)
