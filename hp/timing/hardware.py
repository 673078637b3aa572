"""Hardware: what a rank can do in a second."""

import dataclasses
import math
import numbers
from typing import Any

from hp.errors import ShardingError
from hp.layout import Mesh


@dataclasses.dataclass(frozen=True)
class Traits:
    """What no data sheet says. The defaults are for NVIDIA's GPUs; docs/planning.md has where each comes from."""

    # A product takes its FLOPs' time, and also that of reading each tile of its operands again and again.
    product_intensity: float = 650.0  # FLOPs for each byte that its tiles read
    attention_intensity: float = 160.0
    rates: tuple[float, ...] = (
        2,
        1,
        1 / 16,
        1 / 16,
    )  # of products, over bfloat16's, for elements of 1, 2, 4 and 8 bytes
    memory_efficiency: float = 0.85
    link_efficiency: float = 0.8
    network_efficiency: float = 0.9
    contention: float = 0.1  # the share of a collective's time for which kernels that overlap it are held up
    # In seconds:
    kernel: float = 2e-6  # the least that one takes
    launch: float = 5e-6  # the host's, for each kernel
    dispatch: float = 20e-6  # the host's, for each sharded op outside jit
    collective: float = 10e-6
    link_step: float = 0.7e-6  # of a ring, within a host
    network_step: float = 5e-6
    is_host: bool = False  # a CPU runs its kernels itself, so Python can't run ahead of them
    # If measured: the seconds of an all_reduce and of any other collective, by the bytes that a rank receives.
    timed_sums: tuple[tuple[int, float], ...] = ()
    timed_gathers: tuple[tuple[int, float], ...] = ()


_FIGURES = ("flops", "memory", "memory_bandwidth", "ranks_per_host", "link_bandwidth", "network_bandwidth")
_DATA_SHEETS: dict[str, tuple[Any, ...]] = {  # SXM, with an InfiniBand port for each GPU
    "a100": (312e12, 80e9, 2.039e12, 8, 300e9, 25e9),
    "h100": (989e12, 80e9, 3.35e12, 8, 450e9, 50e9),
    "h200": (989e12, 141e9, 4.8e12, 8, 450e9, 50e9),
    "b200": (2250e12, 180e9, 7.7e12, 8, 900e9, 50e9),
}


def check_positive(name: str, value: Any, kind: type = numbers.Real) -> None:
    if not isinstance(value, kind) or isinstance(value, bool) or not 0 < value < math.inf:  # type: ignore[operator]
        number = "whole number" if kind is numbers.Integral else "finite number"
        raise ShardingError(f"{name} can't be {value!r}. Give a {number} above zero.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """Data-sheet figures for one rank, from which hp predicts times.

    >>> hp.Hardware.named("h100", network_bandwidth=25e9).link_bandwidth
    450000000000.0

    flops: dense bfloat16 FLOPs a second. memory: bytes.
    memory_bandwidth, link_bandwidth, network_bandwidth: bytes a second, one way: to its own memory, to ranks on its
        host, and to other hosts. A host has `ranks_per_host` neighbouring ranks.
    """

    flops: float
    memory: float
    memory_bandwidth: float
    ranks_per_host: int
    link_bandwidth: float
    network_bandwidth: float
    _traits: Traits = dataclasses.field(default=Traits(), repr=False)

    def __post_init__(self) -> None:
        for name in _FIGURES:
            check_positive(name, getattr(self, name), numbers.Integral if name == "ranks_per_host" else numbers.Real)

    @staticmethod
    def named(name: str, **changes: Any) -> "Hardware":
        """ "a100", "h100", "h200" or "b200", eight to a host, with any figures changed."""
        if str(name).lower() not in _DATA_SHEETS:
            raise ShardingError(
                f"hp has no figures for {name!r}. Give one of {', '.join(map(repr, _DATA_SHEETS))}, or make an "
                "hp.Hardware from its data sheet."
            )
        if unknown := [figure for figure in changes if figure not in _FIGURES]:
            raise ShardingError(f"Hardware has no figure {unknown[0]!r}. It has {', '.join(_FIGURES)}.")
        return Hardware(**dict(zip(_FIGURES, _DATA_SHEETS[name.lower()])) | changes)

    @staticmethod
    def measure(mesh: Mesh) -> "Hardware":
        """Times this machine for a few seconds. Every rank must call it, and all get the same result."""
        return measuring(mesh)


measuring: Any = None  # `hp/wiring.py` supplies it, since it runs transforms


def check_hardware(hardware: Any) -> None:
    if not isinstance(hardware, Hardware):
        raise ShardingError(f'{hardware!r} is not an hp.Hardware. Pass hp.Hardware.named("h100") or the like.')
