"""Lanes. A lane is one run of an op's kernel; simulated ranks that would compute the same thing share one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hp.layout import Coords


class Lane(NamedTuple):
    coords: Coords
    slots: tuple[int, ...]  # the shard of each operand that it reads
    ins: Sequence[Any]
    outs: Sequence[Any]
    shapes: tuple[Any, ...]  # of its results
    idle: bool  # it has no work

    def shards(self, operands: Sequence[Sequence[Any]]) -> list[Any]:
        return [shards[slot] for shards, slot in zip(operands, self.slots)]


def lanes_of(ins: Sequence[Any], outs: Sequence[Any], skip_empty: bool = False) -> tuple[list[Lane], list[list[int]]]:
    """The lanes, and for each result, the lane that makes each of its shards."""
    layouts = [layout for layout in (*ins, *outs) if layout]
    mesh = layouts[0].mesh
    axes = mesh.ordered(axis for layout in layouts for axis in layout.axes)
    split = [dim for layout in ins if layout for dim in layout.dims if dim.axes]
    lanes = []
    for coords in mesh.slots(axes):
        idle = skip_empty and not all(dim.length(coords) for dim in split)
        slots = tuple(mesh.slot(coords, layout.axes) for layout in ins if layout)
        lanes.append(Lane(coords, slots, ins, outs, tuple(out and out.local_shape(coords) for out in outs), idle))
    return lanes, [[mesh.slot(coords, axes) for coords in mesh.slots(out.axes)] if out else [0] for out in outs]
