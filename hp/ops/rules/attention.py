"""Fused attention, split by batch, by head or by query position. A rank sees all the keys of its heads."""

import hashlib
import math
from typing import Any

import torch
import torch.nn.functional as F

from hp.compat import private
from hp.compat.private import Op
from hp.layout import Coords, Dim, Layout
from hp.ops.factors import Factors, Here, Plan
from hp.ops.meta import STATIC_MENDS
from hp.ops.rules.helpers.forms import blank, pending_over, resized
from hp.ops.rules.helpers.locate import positions
from hp.ops.schema import Kwargs, schema_of
from hp.ops.solver import solve
from hp.ops.table import rule

Tensor = torch.Tensor
_CPU = "_scaled_dot_product_flash_attention_for_cpu"
_FLASH = "_scaled_dot_product_flash_attention"
_EFFICIENT = "_scaled_dot_product_efficient_attention"
_CUDNN = "_scaled_dot_product_cudnn_attention"
_KERNELS = [_CPU, _FLASH, _EFFICIENT, _CUDNN, "_scaled_dot_product_fused_attention_overrideable"]
_LIBRARY = torch.library.Library("hp", "FRAGMENT")


def _mend_efficient(out: Any, bound: Kwargs) -> Any:
    """Outside a CUDA graph, its seed and offset are on the host, where its backward reads them."""
    if torch.version.hip or not out[0].is_cuda:
        return out
    return *out[:2], *(t.new_empty((), device="cpu") for t in out[2:])


def _mend_cudnn(out: Any, bound: Kwargs) -> Any:
    """Its log-sum-exp is undefined unless it is asked for."""
    return out if bound["compute_log_sumexp"] else (out[0], None, *out[2:])


_MENDS = {_EFFICIENT: _mend_efficient, _CUDNN: _mend_cudnn}
STATIC_MENDS.update({getattr(torch.ops.aten, name).default: mend for name, mend in _MENDS.items()})


def _reseeded(name: str) -> Op:
    """The kernel as an op that takes a stream number first, and draws that stream's own dropout mask.

    The last stream in a process moves the generator on by one draw, whatever the shards' sizes, so ranks stay in step.
    It is an op so that `jit` replays the seeding too.
    """
    op = getattr(torch.ops.aten, name).default

    def real(stream: int, last: bool, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        device = query.device
        on_host = device.type == "cpu"
        source = (
            torch.default_generator if on_host else torch.get_device_module(device).default_generators[device.index]
        )
        state = source.get_state()
        source.manual_seed(int.from_bytes(hashlib.sha256(bytes(state.tolist())).digest()[:7], "big") + stream)
        try:
            return op(query, *args, **kwargs)
        finally:
            source.set_state(state)
            if last:
                torch.rand((), device=device)

    signature = str(private.schema(op)).partition("(")[2]
    _LIBRARY.define(
        f"{name}(int stream, bool last, {signature}",
        tags=[torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe],
    )
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")

    def fake(stream: int, last: bool, *args: Any, **kwargs: Any) -> Any:
        out = op(*args, **kwargs)
        return _MENDS[name](out, schema_of(op).bind(args, kwargs)) if name in _MENDS else out

    torch.library.register_fake(f"hp::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.hp, name).default


_RESEEDED = {name: _reseeded(name) for name in _KERNELS if name != _CPU}


def _offset_seed(seed: Tensor, by: int) -> Tensor:
    """A 0-d seed, or flash attention's pair of a seed and an offset, with `by` added to the seed."""
    moved = seed.view(torch.int64).clone()
    moved.view(-1)[:1] += by
    return moved.view(seed.dtype)


class _Split:
    """How one attention is split. Forward and backward both work it out from the same four operands."""

    def __init__(self, name: str, bound: Kwargs) -> None:
        self.name, self.causal = name, bound["is_causal"]
        self.bias_name = "attn_mask" if name == _CPU else "attn_bias"
        q, k, v, bias = bound["query"], bound["key"], bound["value"], bound.get(self.bias_name)
        self.group, self.keys = q.shape[1] // k.shape[1], k.shape[2]
        # Flash attention takes no mask, and aligns its causal one with the last key, where the others take the first.
        self.by_prefix = name == _FLASH and self.causal
        rows, shared = "b h l _", "b h _ _" if self.group == 1 else "b _ _ _"
        names = [rows, shared, shared, bias and rows.split()[4 - bias.ndim : 3] + [None]]
        whole = "l" if self.by_prefix and q.shape[2] > self.keys else ""
        factors = Factors(names, [rows], whole=whole, like=q)
        q, k, v, bias = solve(factors, [q, k, v, bias], [blank(q.shape, q.dtype)]).in_layouts
        _, self.heads, self.queries, _ = q.dims
        if len(self.queries) > 1 and (self.by_prefix or name == _EFFICIENT):
            self.queries = self.queries.contiguous()
            q = q.with_dim(2, self.queries)
            bias = bias.with_dim(-2, self.queries) if bias and bias.dims[-2].axes else bias
        # Where a group of query heads spans ranks, each rank has all the key heads and picks from them.
        parts = self.heads.unflatten([k.shape[1], self.group])
        self.picks = self.group > 1 and (parts is None or bool(parts[1].axes))
        if self.group > 1 and parts and not self.picks:
            k, v = k.with_dim(1, parts[0]), v.with_dim(1, parts[0])
        self.q, self.ins = q, {"query": q, "key": k, "value": v, self.bias_name: bias}
        self.drops = name != _CPU and bound["dropout_p"] > 0

    def like_queries(self, t: Any) -> Layout:
        """For the output and the log-sum-exp, which the efficient kernel pads to 32 queries, or leaves empty."""
        along, extra = self.queries, t.shape[2] - self.queries.size
        if extra < 0 or not along.axes:
            along = Dim.whole(t.shape[2])
        elif extra:
            along = Dim([along[0].with_sizes([*along[0].sizes[:-1], along[0].sizes[-1] + extra])])
        return Layout.of(self.q.mesh, [*self.q.dims[:2], along, *map(Dim.whole, t.shape[3:])], t.dtype)

    def key_heads(self, coords: Coords, device: torch.device) -> Tensor:
        return positions(self.heads, coords, device) // self.group

    def arguments(self, coords: Coords, shards: Kwargs) -> Kwargs:
        """The shards as the arguments of an attention of their own."""
        q, k, v, bias = (shards.get(name) for name in self.ins)
        assert q is not None and k is not None and v is not None
        changes: Kwargs = {}
        if self.picks:
            k, v = (t.index_select(1, self.key_heads(coords, q.device)) for t in (k, v))
        if self.causal and self.queries.axes and self.by_prefix:
            seen = self.queries[0].span(coords)[1] + self.keys - self.queries.size
            k, v = k[:, :, :seen], v[:, :, :seen]
        elif self.causal and self.queries.axes:
            ahead = torch.arange(self.keys, device=q.device) > positions(self.queries, coords, q.device)[:, None]
            bias = torch.where(ahead, -math.inf, q.new_zeros(()) if bias is None else bias)
            changes["is_causal"] = False
        if bias is not None and self.name != _CPU:
            if self.name == _EFFICIENT and any(step % 8 for step in bias.stride()[:-1]):  # it reads aligned rows
                bias = F.pad(bias, (0, -bias.shape[-1] % 8))[..., : bias.shape[-1]]
            bias = bias.expand(*q.shape[:3], self.keys)
        if bias is not None:
            changes[self.bias_name] = bias
        q, k, v = (t if t.stride(-1) == 1 else t.contiguous() for t in (q, k, v))
        return shards | changes | {"query": q, "key": k, "value": v}


def _covered(bound: Kwargs) -> bool:
    q, k, v = bound["query"], bound["key"], bound["value"]
    if not all(t.ndim == 4 and t.numel for t in (q, k, v)) or bound.get("return_debug_mask"):
        return False
    if (mask := bound.get("attn_mask") or bound.get("attn_bias")) and not mask.dtype.is_floating_point:
        return False
    return q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3] and q.shape[1] % k.shape[1] == 0


@rule(*(f"{name}.default" for name in _KERNELS))
def attention(*, op: Op, bound: Kwargs, out: Any) -> Plan | None:
    if not _covered(bound):
        return None
    schema = schema_of(op)
    split, mesh = _Split(schema.name, bound), bound["query"].mesh
    rest = (Layout.replicated(mesh, t.shape, t.dtype) if isinstance(t, Tensor) else None for t in out[2:])
    outs: tuple[Any, ...] = (*(None if t is None else split.like_queries(t) for t in out[:2]), *rest)
    seed = 2 if schema.name == _EFFICIENT else 6

    def kernel(here: Here, *shards: Any) -> Any:
        given = split.arguments(here.coords, dict(zip(schema.tensors, shards)))
        if not shards[0].numel():  # the kernels refuse an empty shard, but its rank owes a draw and the shared results
            given = dict.fromkeys(schema.tensors)
            given |= {name: shards[0].new_zeros(1, 1, 8, bound[name].shape[-1]) for name in ("query", "key", "value")}
        args, kwargs = schema.unbind(bound | given)
        stream, last = mesh.index(here.coords, split.q.axes), here.coords == mesh.slots(split.q.axes)[-1]
        made = list(_RESEEDED[schema.name](stream, last, *args, **kwargs) if split.drops else op(*args, **kwargs))
        if split.drops:  # the seed that all ranks share
            made[seed] = _offset_seed(made[seed], -stream)
        made[:2] = (layout and resized(t, layout.local_shape(here.coords)) for t, layout in zip(made[:2], outs))
        return [mine if isinstance(common, Tensor) else common for mine, common in zip(made, out)]

    return Plan(tuple(split.ins[name] for name in schema.tensors), outs, kernel)


@rule(*(f"{name}_backward" for name in _KERNELS))
def attention_backward(*, op: Op, bound: Kwargs, out: Any) -> Plan | None:
    if not _covered(bound):
        return None
    schema = schema_of(op)
    split = _Split(schema.name.removesuffix("_backward"), bound)
    by_query = {name: split.like_queries(bound[name]) for name in (schema.names[0], "out", "logsumexp")}
    ins = {name: bound[name] and bound[name].whole for name in schema.tensors} | by_query | split.ins
    outs: list[Any] = [
        pending_over(x.replace(dtype=t.dtype), split.q.axes) if x and t is not None else None
        for x, t in zip(split.ins.values(), out)
    ]

    def kernel(here: Here, *shards: Any) -> Any:
        own = dict(zip(schema.tensors, shards))
        given = split.arguments(here.coords, own)
        (batch, heads, length, _), keys = given["query"].shape, given["key"].shape[2]
        if split.name == _EFFICIENT:
            trimmed = own["logsumexp"][..., :length]
            given["logsumexp"] = resized(trimmed, (batch, heads, length + -length % 32), math.inf)
        if split.name != _CPU:
            given["logsumexp"] = given["logsumexp"].contiguous()
        if split.drops:
            given["philox_seed"] = _offset_seed(own["philox_seed"], split.q.mesh.index(here.coords, split.q.axes))
        if "max_q" in bound:
            given |= {"max_q": length, "max_k": keys}
        grads = list(here.call(**given))
        for i in (1, 2):
            grad = resized(grads[i], (*grads[i].shape[:2], split.keys, grads[i].shape[3]))
            if split.picks:
                zeros = grad.new_zeros(outs[i].local_shape(here.coords))
                grad = zeros.index_add_(1, split.key_heads(here.coords, grad.device), grad)
            grads[i] = grad
        if len(grads) > 3:
            grads[3] = outs[3] and grads[3].sum_to_size(outs[3].local_shape(here.coords))
        return grads

    return Plan(tuple(ins[name] for name in schema.tensors), tuple(outs), kernel, skip_empty=True)
