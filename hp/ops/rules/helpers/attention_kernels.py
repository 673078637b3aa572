"""torch's fused attention kernels: their names, where their fake kernels are wrong, and how to seed their dropout."""

import hashlib
from typing import Any

import torch

from hp.compat import private
from hp.compat.private import Op
from hp.ops import own
from hp.ops.meta import STATIC_MENDS
from hp.ops.schema import Kwargs, schema_of

Tensor = torch.Tensor
CPU = "_scaled_dot_product_flash_attention_for_cpu"
FLASH = "_scaled_dot_product_flash_attention"
EFFICIENT = "_scaled_dot_product_efficient_attention"
CUDNN = "_scaled_dot_product_cudnn_attention"
OTHER_DEVICES = "_scaled_dot_product_fused_attention_overrideable"
KERNELS = [CPU, FLASH, EFFICIENT, CUDNN, OTHER_DEVICES]


def _mend_efficient(out: Any, bound: Kwargs) -> Any:
    """Outside a CUDA graph, its seed and offset are on the host, where its backward reads them."""
    if torch.version.hip or not out[0].is_cuda:
        return out
    return *out[:2], *(t.new_empty((), device="cpu") for t in out[2:])


def _mend_cudnn(out: Any, bound: Kwargs) -> Any:
    """Its log-sum-exp is undefined unless it is asked for."""
    return out if bound["compute_log_sumexp"] else (out[0], None, *out[2:])


_MENDS = {EFFICIENT: _mend_efficient, CUDNN: _mend_cudnn}
STATIC_MENDS.update({getattr(torch.ops.aten, name).default: mend for name, mend in _MENDS.items()})


def _reseeded(name: str) -> Op:
    """The kernel as an op that takes a stream number first, and draws that stream's own dropout mask.

    The `last` stream in a process moves the generator on by one draw, whatever the shards' sizes, so ranks stay in
    step. `after` is a result of the call before, so that no compiler runs the last one early. It is an op so that `jit`
    replays the seeding too.
    """
    op = getattr(torch.ops.aten, name).default

    def real(stream: int, last: bool, after: Tensor | None, query: Tensor, *args: Any, **kwargs: Any) -> Any:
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

    def fake(stream: int, last: bool, after: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        out = op(*args, **kwargs)
        return _MENDS[name](out, schema_of(op).bind(args, kwargs)) if name in _MENDS else out

    schema = f"{name}(int stream, bool last, Tensor? after, {str(private.schema(op)).partition('(')[2]}"
    return own.define(schema, real, fake, [torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe])


RESEEDED = {name: _reseeded(name) for name in KERNELS if name != CPU}


def offset_seed(seed: Tensor, by: int) -> Tensor:
    """A 0-d seed, or flash attention's pair of a seed and an offset, with `by` added to the seed."""
    moved = seed.view(torch.int64).clone()
    moved.view(-1)[:1] += by
    return moved.view(seed.dtype)
