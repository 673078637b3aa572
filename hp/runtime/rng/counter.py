"""rng="sharded": each element's draw is a hash of one key from torch's generator and the element's global index."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hp.compat import private
from hp.layout import Coords, Layout
from hp.ops.meta import drawing_aside
from hp.ops.operand import dense_strides
from hp.ops.schema import Args, Kwargs
from hp.runtime.shards import Shards

# Hashing takes several 8-byte temporaries an element, so a shard is drawn in blocks; few, since jit traces each.
_BLOCK, _MOST_BLOCKS = 1 << 16, 32


def _signed(bits: int) -> int:
    return (bits + (1 << 63)) % (1 << 64) - (1 << 63)


# The increment and the two multipliers of SplitMix64 (Steele, Lea and Flood, 2014).
_STEP, _FIRST, _SECOND = map(_signed, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _fold(x: torch.Tensor, bits: int) -> torch.Tensor:
    return x.bitwise_xor_((x >> bits).bitwise_and_((1 << (64 - bits)) - 1))  # torch's shift keeps the sign


def _counters(key: torch.Tensor, layout: Layout, coords: Coords, device: torch.device) -> list[torch.Tensor]:
    """The key, and a vector a dim. Broadcast and summed, they give each element of a shard its SplitMix64 state."""
    terms = [key]
    # The products below must wrap around. A compiler that sees a loop's counter in one assumes that it doesn't, and
    # miscompiles the loop. So each index is mixed with a zero that is known only at run time.
    zero = key >> 63
    for d, (dim, stride) in enumerate(zip(layout.dims, dense_strides(layout.shape))):
        index = torch.zeros((), dtype=torch.int64, device=device)
        for factor in dim:
            index = index[..., None] * factor.size + torch.arange(*factor.span(coords), device=device)
        index = index ^ zero
        terms.append(index.view(dim.length(coords), *[1] * (layout.ndim - d - 1)) * _signed(stride * _STEP))
    return terms


class Source:
    """Random numbers for a block of elements of `dtype`, fresh on each call."""

    def __init__(self, counters: list[torch.Tensor], dtype: torch.dtype) -> None:
        self.counters, self.dtype, self.calls = counters, dtype, 0

    def bits(self) -> torch.Tensor:
        self.calls += 1
        state = sum(self.counters[1:], self.counters[0] + _signed(self.calls * _FIRST))
        return _fold(_fold(_fold(state, 30).mul_(_FIRST), 27).mul_(_SECOND), 31)

    def uniform(self) -> torch.Tensor:
        """In (0, 1), as float64."""
        return self.bits().bitwise_right_shift_(12).double().mul_(2.0**-52).add_(0.5 + 2.0**-53)

    def between(self, low: float, high: float) -> torch.Tensor:
        """In [low, high), also after rounding to the result's dtype."""

        def real() -> torch.Tensor:
            x = self.uniform().mul_(high - low).add_(low).to(self.dtype.to_real())
            return x.masked_fill_(x >= high, low)

        return torch.complex(real(), real()) if self.dtype.is_complex else real()

    def normal(self) -> torch.Tensor:
        half = lambda: self.uniform().mul_(2).sub_(1).erfinv_()  # of variance 1/2
        return torch.complex(half(), half()) if self.dtype.is_complex else half().mul_(math.sqrt(2))

    def integers(self, low: int, high: Any) -> torch.Tensor:
        """With no `high`, up to the last integer that the dtype holds exactly."""
        if high is None and self.dtype.is_floating_point:
            high = int(2 / torch.finfo(self.dtype).eps) + 1
        elif high is None:
            high = 2 if self.dtype == torch.bool else torch.iinfo(self.dtype).max + 1
        bits, count = self.bits(), high - low
        if isinstance(count, torch.Tensor) or count < 1 << 63:
            return bits.remainder_(count).add_(low)
        return bits + _signed(low + (1 << 63)) - (bits > count - (1 << 63) - 1) * _signed(count)


def _checked(x: Any, valid: Callable[[Any], Any], message: str) -> Any:
    """torch's check of a tensor's values, in a form that can be traced."""
    if isinstance(x, torch.Tensor):
        torch.ops.aten._assert_async.msg(valid(x).all(), message)
    return x


def _bernoulli(source: Source, a: Kwargs) -> torch.Tensor:
    p = _checked(a.get("p", a["self"]), lambda p: (p >= 0) & (p <= 1), "bernoulli expects 0 <= p <= 1")
    return source.uniform() < p


def _normal(source: Source, a: Kwargs) -> torch.Tensor:
    std = _checked(a["std"], lambda std: std >= 0, "normal expects all elements of std >= 0.0")
    return source.normal().mul_(std).add_(a["mean"])


def _randint(source: Source, a: Kwargs) -> torch.Tensor:
    return source.integers(a.get("low", 0), _checked(a["high"], lambda high: high > 0, "randint expects high > 0"))


def _dropout(source: Source, a: Kwargs) -> tuple[torch.Tensor, torch.Tensor]:
    p = 0.0 if a["train"] is False else a["p"]
    keep = source.uniform() < 1 - p
    return a["input"] * keep * (1 / (1 - p) if p < 1 else 0.0), keep


_DRAWS: dict[str, Callable[[Source, Kwargs], Any]] = {
    "bernoulli": _bernoulli,
    "uniform": lambda s, a: s.between(a["from"], a["to"]),
    "rand_like": lambda s, a: s.between(0.0, 1.0),
    "normal": _normal,
    "normal_functional": _normal,
    "randn_like": lambda s, a: s.normal(),
    "log_normal": lambda s, a: _normal(s, a).exp_(),
    "exponential": lambda s, a: s.uniform().log_().div_(-a["lambd"]),
    "cauchy": lambda s, a: s.uniform().sub_(0.5).mul_(math.pi).tan_().mul_(a["sigma"]).add_(a["median"]),
    "geometric": lambda s, a: s.uniform().log_().div_(math.log1p(-a["p"])).ceil_(),
    "random": lambda s, a: s.integers(a.get("from", 0), a.get("to")),
    "randint_like": _randint,
    "native_dropout": _dropout,
}


def _multinomial(source: Callable[[Layout], Source], lane: Any, a: Kwargs) -> torch.Tensor:
    valid = lambda p: (p.isfinite() & (p >= 0)).all(-1) & (p > 0).any(-1)
    weights = _checked(
        a["self"], valid, "probability tensor contains inf, nan or an element < 0, or sums to 0"
    ).double()
    if a["replacement"]:
        edges = weights.contiguous().cumsum(-1)
        return torch.searchsorted(edges, source(lane.outs[0]).uniform() * edges[..., -1:])
    # A race: each category waits an exponential time at its own rate, and the first to arrive are drawn.
    return (weights / source(lane.ins[0]).uniform().log_().neg_()).topk(a["num_samples"]).indices


def _blocks(shape: tuple[int, ...]) -> Iterator[Callable[[Any], Any]]:
    """For each block of a shard, a function that cuts it from a tensor which broadcasts to the shard."""
    count = min(math.prod(shape) // _BLOCK, _MOST_BLOCKS)
    if count <= 1:
        yield lambda x: x
        return
    d = max(range(-len(shape), 0), key=lambda d: min(shape[d], count))
    step = -(-shape[d] // count)
    spans = lambda x: isinstance(x, torch.Tensor) and x.ndim >= -d and x.shape[d] == shape[d]
    for start in range(0, shape[d], step):
        yield lambda x, start=start: x.narrow(d, start, min(step, shape[d] - start)) if spans(x) else x  # type: ignore[misc]


def _check_arguments(planned: Any, bound: Kwargs) -> None:
    """Let torch refuse what it would, by a draw of one element, or of one row, that leaves no trace."""
    schema = planned.call.schema
    with private.no_modes(), drawing_aside(schema, bound) as changes:
        slots = schema.operands(bound)
        for i, layout in zip(planned.call.present, planned.targets):
            shape = layout.shape[-1:] if schema.name == "multinomial" else ()
            slots[i] = torch.ones(shape, dtype=layout.dtype, device="cpu")
        neutral = dict.fromkeys(bound.keys() & {"device", "memory_format"}) | changes
        schema.call(bound, slots, neutral)
    planned.checked = True


def draw(planned: Any, args: Args, kwargs: Kwargs, shards: list[Shards]) -> list[Any]:
    """Each lane's results. `planned` is the op's runner."""
    schema = planned.call.schema
    bound = schema.bind(args, kwargs)
    if not planned.checked:
        _check_arguments(planned, bound)
    generator = bound.get("generator")
    if generator is None:
        key = torch.randint(1 << 62, (), device="cpu")
    else:
        key = torch.randint(1 << 62, (), generator=generator, device=generator.device)
    if planned.runs_elsewhere:
        return [planned.ghosts(shards[0][0])]
    key = key.to(shards[0][0].device, non_blocking=key.is_cpu)  # once, so that all the rest is the device's work
    return [_on_lane(planned, lane, key, bound, lane.shards(shards)) for lane in planned.lanes]


def _on_lane(planned: Any, lane: Any, key: torch.Tensor, bound: Kwargs, shards: list[torch.Tensor]) -> Any:
    outs = shards[:1] if planned.call.written else planned.nothing(lane, shards[0])
    if lane.idle or not outs[0].numel():
        return outs
    counters = lambda layout: _counters(key, layout, lane.coords, outs[0].device)
    if planned.call.schema.name == "multinomial":
        return [_multinomial(lambda layout: Source(counters(layout), layout.dtype), lane, bound | {"self": shards[0]})]
    fn, terms = _DRAWS[planned.call.schema.name.removesuffix("_")], counters(lane.outs[0])
    for cut in _blocks(outs[0].shape):
        source = Source([cut(term) for term in terms], outs[0].dtype)
        drawn = fn(source, planned.call.schema.with_operands(bound, [cut(shard) for shard in shards]))
        for out, block in zip(outs, drawn if isinstance(drawn, tuple) else [drawn]):
            cut(out).copy_(block)
    return outs
