"""What runs in place of `flex_attention` and `create_block_mask`: they become the ops of `ops/flex.py`.

torch sends both through its compiler, which can't see into a sharded tensor. Each function here gets torch's own, the
back end of the `torch.compile` that it is called through, if any, and the arguments. It returns NotImplemented for a
call that is none of hp's business.
"""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.layout.mesh import as_reported
from hp.ops import flex
from hp.runtime.adapters.mods import MaskMod, Mods
from hp.runtime.context import state
from hp.runtime.tensor import layout_or_none

Tensor = torch.Tensor
_OF_TRANSFORMERS = os.path.join("transformers", "integrations", "flex_attention.py")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: Any, static: Any, q: Tensor, k: Tensor, v: Tensor, *captured: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, k, v, *captured, *blocks)
        ctx.static = static
        out, lse, most = flex.attention(q, k, v, blocks, captured, [], *static)
        ctx.mark_non_differentiable(most)
        return out, lse, most

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> Any:
        (q, k, v, *rest), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        captured, blocks = rest[: len(needs) - 3], rest[len(needs) - 3 :]
        wanted = [i for i, needed in enumerate(needs) if needed and (grad_out is not None or grad_lse is not None)]
        grads = wanted and flex.attention_backward(
            q, k, v, blocks, captured, [], *ctx.static, grad_out, grad_lse, wanted
        )
        return None, None, *map(dict(zip(wanted, grads)).get, range(len(needs)))


def _attend(
    compiler: int, q: Tensor, k: Tensor, v: Tensor, score_mod: Any, mask: Any, scale: float, options: Any
) -> Any:
    """In place of torch's op. `mask` is a BlockMask as a tuple."""
    if torch.is_autocast_enabled(kind := q.device.type):
        q, k, v = (x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(kind)) for x in (q, k, v))
    *block_size, mask_mod = mask[-3:]
    mods = Mods(q.shape[:3], q.device)
    mask_source = mods.source(mask_mod)
    score_source = mods.source(score_mod, flex.score_dtype(q))
    blocks = [] if compiler == flex.UNFUSED else list(mask[2:10])
    static = mods.roles, mask_source, block_size, score_source, float(scale), repr(options), compiler
    return _Attention.apply(blocks, static, q, k, v, *mods.captured)


def _has_sharded(items: Any) -> bool:
    return any(map(layout_or_none, items))


def _captures_sharded(mod: Any, device: torch.device, score: torch.dtype | None = None) -> bool:
    mods = Mods((), device)
    try:
        with torch.no_grad():
            mods.source(mod, score)
    except Exception:  # torch's own function may know better, and says it in its own words if it doesn't
        pass
    return _has_sharded(mods.captured)


def attention(original: Callable[..., Any], backend: Any, args: Any, kwargs: Any, has_failed: bool) -> Any:
    """Looking into the mods takes too long for every plain call, so that waits until torch's own way `has_failed`."""
    given = dict(zip(("query", "key", "value", "score_mod", "block_mask"), args)) | kwargs
    q, mask = given.get("query"), given.get("block_mask")
    if has_failed and isinstance(q, Tensor):
        mods = (given.get("score_mod"), q.dtype), (getattr(mask, "mask_mod", None), None)
        if not any(_captures_sharded(mod, q.device, score) for mod, score in mods):
            return NotImplemented
    elif not state.tracer and not _has_sharded([*given.values(), getattr(mask, "kv_indices", None)]):
        return NotImplemented
    if backend is None and state.tracer and _OF_TRANSFORMERS in user_line():
        backend = "inductor"  # it drops its own torch.compile when it is told that it is being compiled
    compiler = flex.UNFUSED if backend is None else flex.compiler_for(backend)
    return private.flex_attention_around(original, functools.partial(_attend, compiler))(*args, **kwargs)


def block_mask(original: Callable[..., Any], backend: Any, args: Any, kwargs: Any, has_failed: bool) -> Any:
    if has_failed:
        return NotImplemented
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    mask_mod, size = given["mask_mod"], given["BLOCK_SIZE"]
    device = as_reported(torch.device(given["device"] or torch.accelerator.current_accelerator() or "cpu"))
    if not state.tracer and not _captures_sharded(mask_mod, device):
        return NotImplemented
    if given.get("compute_dq_write_order"):
        raise ShardingError(f"hp can't make a block mask with compute_dq_write_order ({user_line()}). Leave that off.")
    shape = [1 if given[name] is None else given[name] for name in ("B", "H", "Q_LEN", "KV_LEN")]
    size, full = (size, size) if isinstance(size, int) else tuple(size), given.get("separate_full_blocks", True)
    mods = Mods(shape[:2], device)
    with torch.no_grad():
        source = mods.source(mask_mod)
        lists = flex.block_mask(mods.captured, [], mods.roles, source, size, shape, full, device)
    named: Any = {name: x if full or "full" not in name else None for name, x in zip(flex.BLOCK_LISTS, lists)}
    return BlockMask(seq_lengths=(shape[2], shape[3]), **named, BLOCK_SIZE=size, mask_mod=mask_mod)


def opened(item: Any) -> Any:
    """A BlockMask with all its tensors in sight, those of its mask_mod too, so that jit can take them as arguments."""
    if not isinstance(item, BlockMask) or isinstance(item.mask_mod, MaskMod):
        return item
    mods = Mods((), item.kv_indices.device)
    try:
        source = mods.source(item.mask_mod)
    except Exception:  # as for a slice of a mask, which the function may yet give a mask_mod
        return item
    if mods.has_read:  # that came too early, if the function writes to those tensors
        return item
    new = copy.copy(item)
    new.mask_mod = MaskMod(source, mods.captured)
    return new
