"""rng="sharded": each element's draw is a hash of one key from torch's generator and the element's global index."""

import math
from collections.abc import Callable
from typing import Any

import torch

from hp.layout import Coords, Layout
from hp.ops.schema import Args, Kwargs
from hp.runtime.pieces import Shards


def _signed(bits: int) -> int:
    return bits - (1 << 64) if bits >> 63 else bits


# The increment and the two multipliers of SplitMix64 (Steele, Lea and Flood, 2014).
_STEP, _FIRST, _SECOND = map(_signed, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _shifted(x: torch.Tensor, bits: int) -> torch.Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)  # torch's shift keeps the sign


def _mixed(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ _shifted(x, 30)) * _FIRST
    x = (x ^ _shifted(x, 27)) * _SECOND
    return x ^ _shifted(x, 31)


class Source:
    """Random bits for one shard."""

    def __init__(self, key: torch.Tensor, layout: Layout, coords: Coords, device: torch.device) -> None:
        index = torch.zeros((), dtype=torch.int64, device=device)
        factors = [factor for dim in layout.dims for factor in dim]
        for factor in factors:
            index = index[..., None] * factor.size + torch.arange(*factor.span(coords), device=device)
        self.key, self.index, self.dtype = key, index.reshape(layout.local_shape(coords)), layout.dtype

    def bits(self) -> torch.Tensor:
        self.key = _mixed(self.key + _STEP)
        return _mixed(_mixed(self.index * _STEP + self.key) + self.key)

    def uniform(self) -> torch.Tensor:
        """In (0, 1), as float64."""
        return (_shifted(self.bits(), 12).double() + 0.5) * 2.0**-52

    def between(self, low: float, high: float) -> torch.Tensor:
        """In [low, high), also after rounding to the result's dtype."""
        if self.dtype.is_complex:
            self.dtype = self.dtype.to_real()
            return torch.complex(self.between(low, high), self.between(low, high))
        x = (low + (high - low) * self.uniform()).to(self.dtype)
        return x.masked_fill(x >= high, low)

    def normal(self) -> torch.Tensor:
        real = torch.special.ndtri(self.uniform())
        return (
            torch.complex(real, torch.special.ndtri(self.uniform())) * math.sqrt(0.5) if self.dtype.is_complex else real
        )

    def integers(self, low: int, high: int | None) -> torch.Tensor:
        if high is None:
            floats = self.dtype.is_floating_point
            high = (
                2
                if self.dtype == torch.bool
                else int(2 / torch.finfo(self.dtype).eps) + 1
                if floats
                else torch.iinfo(self.dtype).max + 1
            )
        bits = _shifted(self.bits(), 1)
        return low + (bits % (high - low) if high - low < 1 << 63 else bits)


def _dropout(source: Source, a: Kwargs) -> tuple[torch.Tensor, torch.Tensor]:
    p = 0.0 if a["train"] is False else a["p"]
    keep = source.uniform() < 1 - p
    return a["input"] * keep * (1 / (1 - p) if p < 1 else 0.0), keep


_DRAWS: dict[str, Callable[[Source, Kwargs], Any]] = {
    "bernoulli": lambda s, a: s.uniform() < a.get("p", a["self"]),
    "uniform": lambda s, a: s.between(a["from"], a["to"]),
    "rand_like": lambda s, a: s.between(0.0, 1.0),
    "normal": lambda s, a: s.normal() * a["std"] + a["mean"],
    "normal_functional": lambda s, a: s.normal() * a["std"] + a["mean"],
    "randn_like": lambda s, a: s.normal(),
    "log_normal": lambda s, a: (s.normal() * a["std"] + a["mean"]).exp(),
    "exponential": lambda s, a: -s.uniform().log() / a["lambd"],
    "cauchy": lambda s, a: a["median"] + a["sigma"] * (math.pi * (s.uniform() - 0.5)).tan(),
    "geometric": lambda s, a: (s.uniform().log() / math.log1p(-a["p"])).ceil(),
    "random": lambda s, a: s.integers(a.get("from", 0), a.get("to")),
    "randint_like": lambda s, a: s.integers(a.get("low", 0), a["high"]),
    "native_dropout": _dropout,
}


def draw(call: Any, args: Args, kwargs: Kwargs, shards: list[Shards]) -> list[Any] | None:
    """Each lane's results, or None for an op that is not drawn element by element."""
    schema = call.schema
    if (fn := _DRAWS.get(schema.name.removesuffix("_"))) is None:
        return None
    bound = schema.bind(args, kwargs)
    generator = bound.get("generator")
    device = generator.device if generator else "cpu"
    key = torch.randint(1 << 62, (), generator=generator, device=device) if generator else torch.randint(1 << 62, ())
    made = []
    for lane in call.lanes:
        slots = schema.operands(bound)
        for i, mine, slot in zip(call.present, shards, lane.slots):
            slots[i] = mine[slot]
        nothing = [x.reshape(-1)[:0] if i in call.present else x for i, x in enumerate(slots)]
        empty_args, empty_kwargs = schema.unbind(
            schema.with_operands(bound, nothing) | ({"generator": None} if generator else {})
        )
        if lane is call.lanes[0]:
            schema.op(*empty_args, **empty_kwargs)  # torch's own checks of the arguments; it draws nothing
        like = slots[call.present[0]]
        drawn = fn(Source(key, lane.outs[0], lane.coords, like.device), schema.with_operands(bound, slots))
        outs = [like] if call.written else call.nothing(lane, like)
        made.append([out.copy_(x) for out, x in zip(outs, drawn if isinstance(drawn, tuple) else [drawn])])
    return made
