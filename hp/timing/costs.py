"""The seconds that one kernel or one collective takes."""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hp.layout import Mesh
from hp.timing.hardware import Hardware
from hp.timing.work import Kind, Work


def kernel_seconds(work: Work, hardware: Hardware) -> float:
    traits = hardware._traits
    if not (work.nbytes or work.flops) or (work.is_only_on_cpus and not traits.is_host):
        return 0
    seconds = traits.kernel * (not work.loops_on_cpus) + work.nbytes / (
        hardware.memory_bandwidth * traits.memory_efficiency
    )
    if work.flops:
        rate = traits.rates[min(work.itemsize.bit_length() - 1, 3)]
        if work.itemsize == 4 and not traits.is_host and torch.backends.cuda.matmul.fp32_precision == "tf32":
            rate = 1 / 2
        if traits.is_host:  # a CPU first packs the operands, and then reads those copies
            seconds += 2 * work.nbytes / hardware.memory_bandwidth
        intensity = traits.attention_intensity if work.kind is Kind.ATTENTION else traits.product_intensity
        seconds += work.flops / (hardware.flops * rate)
        seconds += work.flops * work.itemsize / 2 / (intensity * hardware.memory_bandwidth)
    return seconds


class Transfer(NamedTuple):
    """For how long a collective takes up each kind of link."""

    link: float
    network: float

    @property
    def seconds(self) -> float:
        return max(self)


@functools.lru_cache(maxsize=1024)
def _spread(mesh: Mesh, axes: tuple[str, ...], ranks_per_host: int) -> tuple[int, int]:
    """The ranks of a group along these axes, and the hosts that they are on. Of the first group and the last."""
    offsets = [0]
    for k, (axis, count) in enumerate(zip(mesh.axis_names, mesh.shape)):
        if axis in axes:
            stride = math.prod(mesh.shape[k + 1 :])
            offsets = [offset + index * stride for offset in offsets for index in range(count)]
    firsts = 0, mesh.size - 1 - offsets[-1]
    return len(offsets), max(len({mesh.ranks[first + k] // ranks_per_host for k in offsets}) for first in firsts)


def transfer(kind: str, mesh: Mesh, axes: tuple[str, ...], nbytes: float, hardware: Hardware) -> Transfer:
    """`nbytes` is what a rank receives."""
    traits, (ranks, hosts) = hardware._traits, _spread(mesh, axes, hardware.ranks_per_host)
    neighbours = -(-ranks // hosts)
    if ranks == 1:
        return Transfer(0, 0)
    if timed := traits.timed_sums if kind == "all_reduce" else traits.timed_gathers:
        if hosts == 1:
            return Transfer(_interpolated(timed, nbytes, hardware.link_bandwidth), 0)
    link = nbytes / (hardware.link_bandwidth * traits.link_efficiency)
    network = nbytes / (hardware.network_bandwidth * traits.network_efficiency)
    link_steps, network_steps = ranks - hosts, hosts - 1.0
    if kind in ("permute", "all_to_all"):  # straight to each receiver
        link_steps, network_steps = 1, hosts > 1
        network *= 1 if kind == "permute" else (ranks - neighbours) / (ranks - 1)
    else:  # several rings, each of which leaves a host by another rank's port
        network /= neighbours
    if kind in ("all_reduce", "broadcast"):  # along a tree between hosts
        link_steps, network_steps = 2 * (neighbours - 1), 2 * math.log2(hosts)
    latency = traits.collective + link_steps * traits.link_step + network_steps * traits.network_step
    if hosts == 1:
        return Transfer(latency + link, 0)
    link = link if neighbours > 1 else 0
    return Transfer(link, latency + max(link, network))


def _interpolated(points: Sequence[tuple[int, float]], nbytes: float, bandwidth: float) -> float:
    k = bisect.bisect(points, (nbytes,))
    if k in (0, len(points)):
        return points[0][1] if not k else points[-1][1] + (nbytes - points[-1][0]) / bandwidth
    (less, sooner), (more, later) = points[k - 1 : k + 1]
    return sooner + (later - sooner) * (nbytes - less) / (more - less)
