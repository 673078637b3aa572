"""Fused attention, split by batch, by head or by query position. A rank sees all the keys of its heads.

A rank calls the kernel once for each of its tiles (see `helpers/attention_tiles.py`). Unless causal attention is split
by position, it has just one.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hp.compat.private import Op
from hp.layout import Coords, Dim, Layout
from hp.ops.factors import Factors, Here, Plan, Run, Steps
from hp.ops.operand import dense_strides
from hp.ops.rules.helpers.attention_kernels import CPU, EFFICIENT, FLASH, KERNELS, RESEEDED, offset_seed
from hp.ops.rules.helpers.attention_tiles import Partial, Tile, causal_tiles, merged, partial, unexpanded
from hp.ops.rules.helpers.forms import blank, pending_over, resized
from hp.ops.rules.helpers.locate import positions
from hp.ops.schema import Kwargs, schema_of
from hp.ops.solver import solve
from hp.ops.table import rule

Tensor = torch.Tensor


def _key_heads(heads: Dim, count: int) -> Dim | None:
    """The split of `count` key heads that goes with the query heads', unless a group of those spans ranks."""
    parts = heads.unflatten([count, heads.size // count])
    return parts[0] if parts and not parts[1].axes else None


class _Split:
    """How one attention is split. Forward and backward both work it out from the same four operands."""

    def __init__(self, name: str, bound: Kwargs) -> None:
        self.name, self.causal = name, bound["is_causal"]
        self.bias_name = "attn_mask" if name == CPU else "attn_bias"
        q, k, v, bias = bound["query"], bound["key"], bound["value"], bound.get(self.bias_name)
        self.group, self.keys = q.shape[1] // k.shape[1], k.shape[2]
        rows, shared = "b h l _", "b h _ _" if self.group == 1 else "b _ _ _"
        names = [rows, shared, shared, bias and rows.split()[4 - bias.ndim : 3] + [None]]
        # Flash attention aligns its causal mask with the last key, so the first queries may have no keys at all.
        whole = "l" if name == FLASH and self.causal and q.shape[2] > self.keys else ""
        factors = Factors(names, [rows], whole=whole, like=q)
        q, k, v, bias = solve(factors, [q, k, v, bias], [blank(q.shape, q.dtype)]).in_layouts
        _, self.heads, self.queries, _ = q.dims
        # Where a group of query heads spans ranks, each rank has all the key heads and picks from them.
        key_heads = _key_heads(self.heads, k.shape[1])
        self.picks = self.group > 1 and key_heads is None
        if self.group > 1 and key_heads:
            k, v = k.with_dim(1, key_heads), v.with_dim(1, key_heads)
        self.q, self.parts = q, {"query": q, "key": k, "value": v, self.bias_name: bias}
        # A move to interleaved rows is a copy, which would fill in a mask that is only expanded to all the queries.
        self.cuts_bias = bool(bias and len(bias.dims[-2]) > 1 and not bound[self.bias_name].dims[-2].axes)
        self.ins = dict(self.parts)
        if self.cuts_bias:
            self.ins[self.bias_name] = bias.with_dim(-2, Dim.whole(self.queries.size))
        self.drops = name != CPU and bound["dropout_p"] > 0

    def like_queries(self, t: Any) -> Layout:
        """For the output and the log-sum-exp, which the efficient kernel pads to 32 queries, or leaves empty."""
        along, extra, pending = self.queries, t.shape[2] - self.queries.size, {}
        if extra < 0 or not along.axes:
            along = Dim.whole(t.shape[2])
        elif extra and len(along) == 1:
            along = Dim([along[0].with_sizes([*along[0].sizes[:-1], along[0].sizes[-1] + extra])])
        elif extra:  # no layout is interleaved and then padded, so each rank puts its rows among zeros
            along, pending = Dim.whole(t.shape[2]), dict.fromkeys(along.axes, "sum")
        return Layout.of(self.q.mesh, [*self.q.dims[:2], along, *map(Dim.whole, t.shape[3:])], t.dtype, pending)

    def picked(self, coords: Coords, device: torch.device) -> Tensor:
        """The key head of each of a rank's query heads."""
        return positions(self.heads, coords, device) // self.group

    def stream(self, coords: Coords, tile: int) -> int:
        """A number for a rank's tile that no other has, from which its dropout is seeded."""
        return tile * self.q.mesh.count(self.q.axes) + self.q.mesh.index(coords, self.q.axes)

    def tiles(self, coords: Coords) -> list[Tile]:
        if self.causal and self.queries.axes:
            return causal_tiles(self.name, self.queries.runs(coords), self.queries.size, self.keys)
        return [Tile(range(self.queries.length(coords)), range(self.keys), self.causal)]

    def operands(self, coords: Coords, shards: Kwargs) -> Kwargs:
        """A rank's shards as the kernel can read them."""
        q, k, v, bias = (shards.get(name) for name in self.ins)
        assert q is not None and k is not None and v is not None
        if self.picks:
            k, v = (t.index_select(1, self.picked(coords, q.device)) for t in (k, v))
        q, k, v = (t if t.stride(-1) == 1 else t.contiguous() for t in (q, k, v))
        shards = shards | {"query": q, "key": k, "value": v}
        if bias is None:
            return shards
        bias = unexpanded(bias)
        if self.cuts_bias and bias.shape[-2] > 1:
            bias = bias.index_select(-2, positions(self.queries, coords, q.device))
        return shards | {self.bias_name: bias}

    def arguments(self, tile: Tile, operands: Kwargs) -> Kwargs:
        """A tile of them as the arguments of an attention of its own."""
        q, bias = tile.of_rows(operands["query"]), operands.get(self.bias_name)
        given = operands | {name: tile.of_keys(operands[name]) for name in ("key", "value")}
        given |= {"query": q, "is_causal": tile.causal}
        rows, keys = len(tile.rows), len(tile.keys)
        bias = None if bias is None else tile.of_bias(bias)
        if tile.mask_from is not None:
            ahead = q.new_ones(rows, keys, dtype=torch.bool).triu(tile.mask_from + 1)
            bias = torch.where(ahead, -math.inf, q.new_zeros(()) if bias is None else bias)
        if bias is None:
            return given
        if self.name == EFFICIENT and any(n % 8 for n in (tile.keys.start, *bias.stride()[:-1])):
            bias = F.pad(bias, (0, 8 - bias.shape[-1] % 8))[..., : bias.shape[-1]]  # it reads aligned rows
        return given | {self.bias_name: bias if self.name == CPU else bias.expand(*q.shape[:3], keys)}


def _covered(bound: Kwargs) -> bool:
    q, k, v = bound["query"], bound["key"], bound["value"]
    if not all(t.ndim == 4 and t.numel for t in (q, k, v)) or bound.get("return_debug_mask"):
        return False
    if (mask := bound.get("attn_mask") or bound.get("attn_bias")) and not mask.dtype.is_floating_point:
        return False
    return q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3] and q.shape[1] % k.shape[1] == 0


def _copies_of_key_heads(split: _Split, key: Layout) -> int:
    """How often to repeat each key head so that each rank gets only its own, where picking would gather them all."""
    if not split.picks or not set(split.heads.axes) & set(key.split_axes):
        return 1
    divisors = (n for n in range(2, split.group) if split.group % n == 0)
    return next((n for n in divisors if _key_heads(split.heads, key.shape[1] * n)), split.group)


def _repeated(run: Run, copies: int) -> Kwargs:
    return {name: run.bound[name].repeat_interleave(copies, 1) for name in ("key", "value")}


def _strides_like(whole: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """In the order of the kernel's own result, which the efficient kernel's backward takes for granted."""
    return dense_strides(shape, sorted(range(whole.ndim), key=lambda d: -whole.stride()[d]))


def _fill(out: Tensor, parts: Iterator[Partial], bias: Tensor | None) -> Tensor:
    """Fill `out` from a rank's tiles, a run at a time. Gives the log-sum-exp."""
    lses = []
    for _, of_run in itertools.groupby(parts, lambda part: part.tile.rows):
        first, *second = of_run
        values, lse = merged(first, second[0], bias) if second else (first.out, first.lse)
        first.tile.of_rows(out).copy_(values)
        lses.append(lse)
    return torch.cat(lses, 2)


@rule(*(f"{name}.default" for name in KERNELS))
def attention(*, op: Op, bound: Kwargs, out: Any) -> Plan | Steps | None:
    if not _covered(bound):
        return None
    schema = schema_of(op)
    split, mesh = _Split(schema.name, bound), bound["query"].mesh
    if (copies := _copies_of_key_heads(split, bound["key"])) > 1:
        return Steps(lambda run, *_: run.call(**_repeated(run, copies)))
    rest = (Layout.replicated(mesh, t.shape, t.dtype) if isinstance(t, Tensor) else None for t in out[2:])
    outs: tuple[Any, ...] = (*(None if t is None else split.like_queries(t) for t in out[:2]), *rest)
    seed = 2 if schema.name == EFFICIENT else 6

    def calls(coords: Coords, arguments: Iterator[Kwargs], count: int) -> Iterator[list[Any]]:
        """The kernel's results for each tile, with the seed that all tiles and ranks share."""
        after = None
        for number, given in enumerate(arguments):
            if count > 1 and "compute_log_sumexp" in bound:
                given["compute_log_sumexp"] = True
            args, kwargs = schema.unbind(bound | given)
            if not split.drops:
                yield list(op(*args, **kwargs))
                continue
            stream, last = split.stream(coords, number), number == count - 1 and coords == mesh.slots(split.q.axes)[-1]
            made = list(RESEEDED[schema.name](stream, last, after, *args, **kwargs))
            after, made[seed] = made[seed], offset_seed(made[seed], -stream)
            yield made

    def attend(coords: Coords, shards: Kwargs) -> list[Any]:
        q = shards["query"]
        if not q.numel():  # the kernels refuse an empty shard, but its rank owes a draw and the shared results
            given: Kwargs = dict.fromkeys(schema.tensors)
            given |= {name: q.new_zeros(1, 1, 8, bound[name].shape[-1]) for name in ("query", "key", "value")}
            return next(calls(coords, iter([given]), 1))
        operands, tiles = split.operands(coords, shards), split.tiles(coords)
        results = calls(coords, (split.arguments(tile, operands) for tile in tiles), len(tiles))
        if len(tiles) == 1:
            return next(results)
        shared: list[Any] = []

        def parts() -> Iterator[Partial]:
            for tile, (values, lse, *others) in zip(tiles, results):
                shared[:] = others
                yield partial(tile, values, lse, operands["query"], operands["key"])

        shape = outs[0].local_shape(coords)
        values = q.new_empty_strided(shape, _strides_like(out[0], shape))
        lse = _fill(values, parts(), operands.get(split.bias_name))
        return [values, lse[..., None] if outs[1] and outs[1].ndim == 4 else lse, *shared]

    def kernel(here: Here, *shards: Any) -> Any:
        made = attend(here.coords, dict(zip(schema.tensors, shards)))
        if outs[1] and outs[1].pending:
            own = resized(made[1], split.q.local_shape(here.coords)[:3])
            zeros = own.new_zeros(outs[1].local_shape(here.coords))
            made[1] = zeros.index_copy_(2, positions(split.queries, here.coords, own.device), own)
        made[:2] = (layout and resized(t, layout.local_shape(here.coords)) for t, layout in zip(made[:2], outs))
        return [mine if isinstance(common, Tensor) else common for mine, common in zip(made, out)]

    return Plan(tuple(split.ins[name] for name in schema.tensors), outs, kernel)


def _returning_to_keys(split: _Split, copies: int) -> Steps:
    """Backward, with the gradients of the keys and values sent back to the ranks that those are fetched from.

    Left pending, each would be summed on every rank, and be whole there.
    """

    def steps(run: Run, *_: Any) -> Any:
        if copies > 1:
            own = _repeated(run, copies)
            grads = list(run.call(**own))
        else:
            own = {name: run.bound[name] for name in ("key", "value")}
            grads = list(run.call(**{name: run.move(t, split.ins[name]) for name, t in own.items()}))
        for i, t in enumerate(own.values(), start=1):
            grad = run.move(grads[i], pending_over(run.layout(t).reduced, dict(run.layout(grads[i]).pending)))
            grads[i] = grad.unflatten(1, (-1, copies)).sum(2) if copies > 1 else grad
        return tuple(grads)

    return Steps(steps)


def _zero_total(like: Tensor, shape: Sequence[int], whole: Tensor, tiles: list[Tile]) -> Tensor:
    """To add a gradient up in. A key gets a term from each run, and half precision would lose the small ones."""
    one_run = tiles[0].rows == tiles[-1].rows
    dtype = whole.dtype if one_run else torch.promote_types(whole.dtype, torch.float32)
    return like.new_empty_strided(shape, _strides_like(whole, shape), dtype=dtype).zero_()


def _add_terms(totals: list[Any], tile: Tile, terms: list[Any]) -> None:
    """To the gradients of the queries, the keys, the values and the bias."""
    for total, term, part_of in zip(totals, terms, [tile.of_rows, tile.of_keys, tile.of_keys, tile.of_bias]):
        if total is not None:
            part = part_of(total)
            part.add_(term.sum_to_size(part.shape))


@rule(*(f"{name}_backward" for name in KERNELS))
def attention_backward(*, op: Op, bound: Kwargs, out: Any) -> Plan | Steps | None:
    if not _covered(bound):
        return None
    schema = schema_of(op)
    split = _Split(schema.name.removesuffix("_backward"), bound)
    gathered = {axis for t in ("key", "value") for axis in bound[t].split_axes if axis not in split.ins[t].split_axes}
    if gathered & set(split.q.axes):
        return _returning_to_keys(split, _copies_of_key_heads(split, bound["key"]))
    by_query = {name: split.like_queries(bound[name]).reduced for name in (schema.names[0], "out", "logsumexp")}
    ins = {name: bound[name] and bound[name].whole for name in schema.tensors} | by_query | split.ins
    outs: list[Any] = [
        pending_over(x.replace(dtype=t.dtype), split.q.axes) if x and t is not None else None
        for x, t in zip(split.parts.values(), out)
    ]

    def of_tile(here: Here, operands: Kwargs, number: int, tile: Tile) -> list[Any]:
        """A tile's terms of the gradients. With the merged output and log-sum-exp, they need no weighing."""
        given = split.arguments(tile, operands) | {name: tile.of_rows(operands[name]) for name in by_query}
        lse, rows = given["logsumexp"], len(tile.rows)
        if split.name == EFFICIENT:
            lse = resized(lse, (*lse.shape[:2], rows + -rows % 32), math.inf)
        given["logsumexp"] = lse if split.name == CPU else lse.contiguous()
        if split.drops:
            given["philox_seed"] = offset_seed(operands["philox_seed"], split.stream(here.coords, number))
        if "max_q" in bound:
            given |= {"max_q": rows, "max_k": len(tile.keys)}
        return list(here.call(**given))

    def kernel(here: Here, *shards: Any) -> Any:
        operands, tiles = split.operands(here.coords, dict(zip(schema.tensors, shards))), split.tiles(here.coords)
        if split.queries.axes and not ins["logsumexp"].dims[2].axes:
            lse = operands["logsumexp"]
            operands["logsumexp"] = lse.index_select(2, positions(split.queries, here.coords, lse.device))
        shapes = [operands[name].shape for name in ("query", "key", "value")]
        shapes += [layout and layout.local_shape(here.coords) for layout in outs[3:]]
        if len(tiles) == 1 and len(tiles[0].keys) == split.keys:
            terms = of_tile(here, operands, 0, tiles[0])
            grads = [shape and term.sum_to_size(shape) for term, shape in zip(terms, shapes)]
        else:
            grads = [shape and _zero_total(shards[0], shape, whole, tiles) for shape, whole in zip(shapes, out)]
            for number, tile in enumerate(tiles):
                _add_terms(grads, tile, of_tile(here, operands, number, tile))
            for i, layout in enumerate(outs):
                grads[i] = layout and grads[i].to(layout.dtype)
        for i in (1, 2) if split.picks else ():
            shape = outs[i].local_shape(here.coords)
            zeros = grads[i].new_empty_strided(shape, _strides_like(out[i], shape)).zero_()
            grads[i] = zeros.index_add_(1, split.picked(here.coords, zeros.device), grads[i])
        return grads

    return Plan(tuple(ins[name] for name in schema.tensors), tuple(outs), kernel, skip_empty=True)
