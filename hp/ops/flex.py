"""`flex_attention` and `create_block_mask` as ordinary ops, which can have rules and be traced.

torch's own take Python functions, the *mods*. These take each mod as source text, and the tensors that it looks into as
operands; `runtime/adapters/mods.py` makes both. The text defines

    def mod(score, b, h, m, n, B, H, M, x)

where b, h, m and n count batch, head, query and key within the operands, B, H and M count within the whole attention,
and x has the tensors. A rule gives each rank's call its `places`: the B, H and M of each b, h and m, or None for a dim
that is not split.
"""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask

from hp.compat import private
from hp.ops import own
from hp.ops.operand import dense_strides

Tensor = torch.Tensor
Mod = Callable[..., Any]
UNFUSED = -1
_index = torch.ops.aten.index.Tensor  # inside a mod, brackets go through an autograd.Function, which is slow
# A BlockMask's tensors, in the order of its constructor: a count and a list of blocks for each of these.
BLOCK_LISTS = [f"{kind}_{part}" for kind in ("kv", "full_kv", "q", "full_q") for part in ("num_blocks", "indices")]
_SKIPPED, _PARTIAL, _FULL = 0, 1, 2  # what a fused kernel does with a block. Only in a partial one is mask_mod asked
_HUGE = 1 << 30  # a block size above any length
_STRIP = 1 << 22  # about how many elements of a mask exist at once, while its blocks are found

_MODS = "Tensor[] captured, Tensor?[] places, str[] roles, str mask_mod, int[] block_size"
_ATTENTION = f"Tensor query, Tensor key, Tensor value, Tensor?[] blocks, {_MODS}, str score_mod, float scale"
_ATTENTION += ", str options, int compiler"
_backends: list[Any] = []  # those that users gave torch.compile. An op can take only a number: its `compiler`


def compiler_for(backend: Any) -> int:
    if backend not in _backends:
        _backends.append(backend)
    return _backends.index(backend)


def score_dtype(query: Tensor) -> torch.dtype:
    return torch.float64 if query.dtype == torch.float64 else torch.float32


@functools.lru_cache(maxsize=256)
def function_of(source: str) -> Mod:
    names = {"__name__": __name__, "torch": torch, "inf": math.inf, "nan": math.nan}
    exec(compile(source, "<hp mod>", "exec"), names)
    return names["mod"]  # type: ignore[return-value]


def _whole(i: Tensor, place: Tensor | None) -> Tensor:
    return i if place is None else _index(place, [i]).to(i.dtype)


def _apply(mod: Mod, score: Any, at: Sequence[Tensor], places: Any, tensors: Any) -> Tensor:
    """`at` is b, h, m and n."""
    return mod(score, *at, *[_whole(i, place) for i, place in zip(at, places)], tensors)


# Block masks. A *table* has _SKIPPED, _PARTIAL or _FULL for each batch, head, block of queries and block of keys.


def _table(blocks: Sequence[Any], columns: int) -> Tensor:
    table = blocks[0].new_zeros(*blocks[0].shape, columns + 1, dtype=torch.int8)  # the last column takes unused entries
    for kind, (counts, indices) in ((_PARTIAL, blocks[:2]), (_FULL, blocks[2:4])):
        if counts is not None:
            used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            table.scatter_(-1, torch.where(used, indices, columns).long(), kind)
    return table[..., :columns]


def _lists(table: Tensor) -> list[Tensor]:
    """The tensors that BLOCK_LISTS names."""
    made = []
    for side in (table, table.mT):
        for kind in (_PARTIAL, _FULL):
            chosen = (side == kind).int()
            made += [chosen.sum(-1), chosen.argsort(dim=-1, descending=True, stable=True)]
    return [x.to(torch.int32, memory_format=torch.contiguous_format) for x in made]


def _regrouped(table: Tensor, queries: Tensor, size: int) -> Tensor:
    """The table for blocks of just these queries. One block of theirs may span several of the table's."""
    rows = queries // size
    rows = torch.cat([rows, rows[-1:].expand(-len(rows) % size)])
    least, most = table[..., rows, :].unflatten(-2, (-1, size)).aminmax(dim=-2)
    return torch.where(least == most, most, _PARTIAL)


def _block_mask(
    captured: Any, places: Any, roles: Any, mask_mod: str, block_size: Any, shape: Any, full: bool, device: Any
) -> list[Tensor]:
    """A strip of queries at a time, so that the mask never exists as a whole."""
    (batch, heads, _, keys), (height, width) = shape, block_size
    mod, places, strips = function_of(mask_mod), places or [None] * 3, []
    step = height * max(_STRIP // max(batch * heads * height * keys, 1), 1)
    with private.above_dispatch(), private.indexing_for_mods():
        b, h, m, n = (torch.arange(size, device=device) for size in shape)
        over_all = private.vmap_for_mods(lambda *at: _apply(mod, None, at, places, captured), prefix=())
        for rows in m.split(step):
            mask = over_all(b, h, rows, n)
            if mask.dtype != torch.bool:
                raise AssertionError(f"mask.dtype must be torch.bool, got {mask.dtype}")
            mask = F.pad(mask, (0, -keys % width, 0, -len(rows) % height))
            mask = mask.unflatten(3, (-1, width)).unflatten(2, (-1, height))
            some = mask.any(5).any(3).to(torch.int8)
            strips.append(some + mask.all(5).all(3) if full else some)
    return _lists(torch.cat(strips, 2))


def _block_mask_fake(
    captured: Any, places: Any, roles: Any, mask_mod: str, block_size: Any, shape: Any, full: bool, device: Any
) -> list[Tensor]:
    rows, columns = (-(-length // size) for length, size in zip(shape[2:], block_size))
    ends = [(rows,), (rows, columns)] * 2 + [(columns,), (columns, rows)] * 2
    return [torch.empty(*shape[:2], *end, dtype=torch.int32, device=device) for end in ends]


# Attention


def _attend(
    qkv: Any, mods: Any, block_mask: BlockMask, table: Any, places: Any, captured: Any, scale: float, options: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Call torch's op. This is the function that is compiled for a fused kernel."""
    is_fused, (height, width) = torch.compiler.is_dynamo_compiling(), block_mask.BLOCK_SIZE
    # After some number of variants torch gives up compiling, and then it would read no blocks.
    if table is None and not is_fused and height < _HUGE:
        table = _table(block_mask.as_tuple()[2:6], -(-qkv[1].shape[2] // width))

    def score_mod(score: Tensor, b: Tensor, h: Tensor, m: Tensor, n: Tensor, *handed: Any) -> Tensor:
        if is_fused:
            return _apply(mods[0], score, (b, h, m, n), places, captured)
        rest = iter(handed[len(captured) :])
        return _apply(mods[0], score, (b, h, m, n), [x if x is None else next(rest) for x in places], handed)

    def mask_mod(b: Tensor, h: Tensor, m: Tensor, n: Tensor) -> Tensor:
        keep = _apply(mods[1], None, (b, h, m, n), places, captured)
        if table is None:
            return keep
        # Regrouping makes some blocks partial that weren't, and a mask made by hand needn't agree with its mask_mod.
        row = _whole(m, places[2]) // height
        kind = _index(table, [b % table.shape[0], h % table.shape[1], row, n // width])
        return (kind == _FULL) | ((kind == _PARTIAL) & keep)

    arguments = (*qkv, score_mod, (*block_mask.as_tuple()[:-1], mask_mod), scale, options)
    # Compiled, the op finds a mod's tensors in its closure. Otherwise it must be handed them, to give their gradients.
    if is_fused:
        made = private.flex_op(*arguments)
    else:
        made = private.flex_op(*arguments, (*captured, *(x for x in places if x is not None)))
    return made[0], made[1] if options["OUTPUT_LOGSUMEXP"] else None, made[2] if options["OUTPUT_MAX"] else None


@functools.cache
def _compiled(compiler: int, on_cpu: bool) -> Callable[..., Any]:
    """With dynamic sizes, which uneven shards would bring on, Inductor may write C++ for it that doesn't compile."""
    backend = _backends[compiler]
    return torch.compile(_attend, backend=backend, dynamic=False if on_cpu else getattr(backend, "dynamic", None))


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Any,
    captured: Any,
    places: Any,
    roles: Any,
    mask_mod: str,
    block_size: Any,
    score_mod: str,
    scale: float,
    options: str,
    compiler: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each query's log-sum-exp and largest score, to base 2."""
    places, settings, table = places or [None] * 3, ast.literal_eval(options), None
    if not blocks:  # uncompiled, torch goes by mask_mod alone, as if all were one partial block
        blocks, block_size = _lists(torch.full((1, 1, 1, 1), _PARTIAL, device=query.device)), (_HUGE, _HUGE)
    elif places[2] is not None and blocks[0].shape[-1] > 1:
        table = _table(blocks, -(-key.shape[2] // block_size[1]))
        blocks = _lists(_regrouped(table, places[2], block_size[0]))
        settings |= {"BLOCKS_ARE_CONTIGUOUS": False}  # the user's promise was about other blocks
    block_mask = BlockMask((query.shape[2], key.shape[2]), *blocks, BLOCK_SIZE=tuple(block_size))  # type: ignore[misc]
    attend = _attend if compiler == UNFUSED else _compiled(compiler, query.is_cpu)
    qkv = [x if compiler == UNFUSED else private.with_static_dims(x, (1, 3)) for x in (query, key, value)]
    mods = function_of(score_mod), function_of(mask_mod)
    out, *statistics = attend(qkv, mods, block_mask, table, places, captured, scale, settings)
    _, zeros = _forms(query, value)
    if compiler != UNFUSED and settings.get("BACKEND") == "FLASH":  # that kernel alone uses natural logarithms
        statistics = [x if x is None else x / math.log(2) for x in statistics]
    lse, most = (zeros.clone() if x is None else x.to(zeros.dtype).contiguous() for x in statistics)
    return out, lse, most


def _forms(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """A blank output, whose dims lie in memory as the queries' do, and zeros for a statistic."""
    shape, order = (*query.shape[:3], value.shape[3]), sorted(range(3), key=lambda d: -query.stride()[d])
    zeros = query.new_zeros(shape[:3], dtype=score_dtype(query))
    return query.new_empty_strided(shape, dense_strides(shape, [*order, 3])), zeros


def _attention(query: Tensor, key: Tensor, value: Tensor, blocks: Any, captured: Any, *rest: Any) -> Any:
    with private.above_dispatch(), torch.no_grad():
        query, key, value, *captured = (x.detach() for x in (query, key, value, *captured))
        out, *statistics = _run(query, key, value, blocks, captured, *rest)
        blank, _ = _forms(query, value)
        return out if out.stride() == blank.stride() else blank.copy_(out), *statistics


def _attention_fake(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Any:
    out, zeros = _forms(query, value)
    return out, zeros, zeros.clone()


def _backward(query: Tensor, key: Tensor, value: Tensor, blocks: Any, captured: Any, *rest: Any) -> list[Tensor]:
    """The gradients of the `wanted` ones among query, key, value and `captured`.

    It runs the forward again, because torch offers a fused backward only to the autograd of a compiled forward.
    """
    *rest, grad_out, grad_lse, wanted = rest  # type: ignore[assignment]
    with private.above_dispatch(), private.no_saved_tensor_hooks(), torch.enable_grad():
        inputs = [x.detach().requires_grad_(i in wanted) for i, x in enumerate((query, key, value, *captured))]
        made = _run(inputs[0], inputs[1], inputs[2], blocks, inputs[3:], *rest)
        outs, grads = zip(*(pair for pair in zip(made, (grad_out, grad_lse)) if pair[1] is not None))
        found = torch.autograd.grad(outs, [inputs[i] for i in wanted], grads, materialize_grads=True)
    return [x.contiguous() for x in found]


def _backward_fake(query: Tensor, key: Tensor, value: Tensor, blocks: Any, captured: Any, *rest: Any) -> list[Tensor]:
    inputs = query, key, value, *captured
    return [inputs[i].new_empty(inputs[i].shape) for i in rest[-1]]


def _define(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    return own.define(name + signature, real, fake, [torch.Tag.cudagraph_unsafe])  # any call may compile


attention = _define("flex_attention", f"({_ATTENTION}) -> (Tensor, Tensor, Tensor)", _attention, _attention_fake)
attention_backward = _define(
    "flex_attention_backward",
    f"({_ATTENTION}, Tensor? grad_out, Tensor? grad_lse, int[] wanted) -> Tensor[]",
    _backward,
    _backward_fake,
)
block_mask = _define(
    "create_block_mask", f"({_MODS}, int[] shape, bool full, Device device) -> Tensor[]", _block_mask, _block_mask_fake
)
