"""Embeddings, and bags of them as a lookup and a sum by bag. A table's split rows leave a pending sum."""

from typing import Any

import torch

from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Run, Steps, dims
from hp.ops.rules.helpers.locate import locate, lookup, table_dims, with_spare
from hp.ops.table import rule

_MEAN, _MAX = 1, 2


@rule("embedding")
def embedding(weight: Layout, indices: Layout) -> Factors:
    batch, names = dims(indices, "i"), table_dims(weight)
    return lookup([names, batch], [*batch, names[1]], [0], 1)


@rule("embedding_dense_backward")
def embedding_backward(
    grad: Layout, indices: Layout, num_weights: int, padding_idx: int, scale_grad_by_freq: bool, *, like: Layout | None
) -> Factors | Steps:
    def by_frequency(run: Run, grad: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        ones = torch.ones_like(indices, dtype=torch.float32).unsqueeze(-1)
        counts = run.call(ones, indices, padding_idx=-1, scale_grad_by_freq=False)
        return run.call((grad / torch.embedding(counts, indices)).to(grad.dtype), indices, scale_grad_by_freq=False)

    def kernel(here: Here, grad: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        if (rows := here.shape[0]) == num_weights:
            return here.call(grad, indices)
        local, mine = locate(here.outs[0].dims[0], here.coords, indices)
        local = local.where(mine & (indices != padding_idx), rows)
        return here.call(grad, local, num_weights=rows + 1, padding_idx=rows)[:rows]

    if scale_grad_by_freq:
        return Steps(by_frequency)
    batch = dims(indices, "i")
    like = like and like.without(indices.split_axes)  # as in forward, the batch keeps an axis that both want
    return Factors([[*batch, "width"], batch], ["rows width"], passes="sum", through=[0], like=like, kernel=kernel)


def _bags(indices: torch.Tensor, offsets: torch.Tensor, count: int, padding_idx: int) -> tuple[Any, Any]:
    """Each index's bag, which is `count` for padding; and the size of each bag, that one included."""
    places = torch.zeros_like(indices) + torch.arange(len(indices), device=indices.device)
    bag = (torch.searchsorted(offsets[:count], places, right=True) - 1).masked_fill(indices == padding_idx, count)
    return bag, bag.new_zeros(count + 1).index_add(0, bag, torch.ones_like(bag))


def _shares(bag: torch.Tensor, sizes: torch.Tensor, mode: int, weights: Any, dtype: torch.dtype) -> Any:
    return sizes[bag].to(dtype).reciprocal() if mode == _MEAN else weights


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    weight: Layout, indices: Layout, *, mode: int, padding_idx: int, include_last_offset: bool, out: Any
) -> Steps | None:
    count = len(out[0])

    def checked(here: Here, tokens: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        require = torch.ops.aten._assert_async.msg
        require(((tokens >= 0) & (tokens < weight.shape[0])).all(), "embedding_bag: an index is out of range")
        require((offsets[0] == 0) & (offsets[-1] <= indices.numel), "embedding_bag: offsets must span the indices")
        return tokens.clone()

    def largest(here: Here, rows: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor) -> Any:
        places = torch.arange(len(rows), device=rows.device).masked_fill(tokens == padding_idx, len(rows))
        best, _, _, at = torch.embedding_bag(
            with_spare(rows, 0), places, offsets, False, _MAX, False, None, include_last_offset, len(rows)
        )
        return best, with_spare(tokens, 0)[at].to(out[3].dtype)

    def steps(run: Run, table: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor, weights: Any) -> Any:
        offsets = run.move(offsets, run.layout(offsets).whole)
        tokens = run.local(checked, indices.reduced, run.move(tokens, indices.reduced), offsets)
        bag, sizes = _bags(tokens, offsets, count, padding_idx)
        rows = torch.embedding(run.move(table, weight.reduced), tokens)
        layout = run.layout(rows)
        if mode == _MAX:
            rows = run.move(rows, layout.reduced.with_dim(0, Dim.whole(len(rows))))
            bags = layout.reduced.with_dim(0, Dim.whole(count))
            outs = [bags, bags.replace(dtype=out[3].dtype)]
            result, chosen = run.local(largest, outs, rows, run.move(tokens, indices.whole), offsets)
        else:
            if (shares := _shares(bag, sizes, mode, weights, weight.dtype)) is not None:
                # Term by term, so that the rows are summed by bag before they are summed over ranks.
                shares = run.move(shares, Layout.of(weight.mesh, layout.dims[:1], weight.dtype))
                rows = run.local(lambda here, rows, shares: rows * shares[:, None], layout, rows, shares)
            result = offsets.new_zeros(count + 1, rows.shape[1], dtype=rows.dtype).index_add(0, bag, rows)[:count]
            chosen = offsets.new_zeros(out[3].shape)
        # Backward works the bags out again, as torch's does when the second result is empty.
        sizes = sizes[:count] if count == len(out[2]) else sizes
        return result, bag[: len(out[1])].clamp(max=count - 1), sizes, chosen

    return Steps(steps) if count else None


@rule("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Layout, *, num_weights: int, mode: int, padding_idx: int, bound: dict[str, Any], like: Layout | None
) -> Steps | None:
    """Asks for `like` so that it runs even on whole operands: the steps take the table's split from it."""

    def steps(run: Run, grad: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor, *rest: Any) -> torch.Tensor:
        _, _, chosen, weights = rest
        bag, sizes = _bags(tokens, offsets, len(grad), padding_idx)
        if mode == _MAX:
            filled = sizes[:-1, None] > 0
            zeros = grad.new_zeros(num_weights, grad.shape[1])
            return zeros.scatter_add(0, chosen.long().where(filled, 0), grad.where(filled, 0))
        rows, shares = grad[bag.clamp(max=len(grad) - 1)], _shares(bag, sizes, mode, weights, grad.dtype)
        rows = rows if shares is None else rows * shares[:, None]
        return torch.ops.aten.embedding_dense_backward(rows, tokens, num_weights, padding_idx, False)

    return None if bound["sparse"] or bound["scale_grad_by_freq"] or not grad.shape[0] else Steps(steps)


@rule("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(grad: Layout, *, padding_idx: int) -> Steps:
    def steps(run: Run, grad: Any, table: Any, tokens: Any, offsets: Any, _: Any) -> torch.Tensor:
        bag, _ = _bags(tokens, offsets, len(grad), padding_idx)
        products = grad[bag.clamp(max=len(grad) - 1)] * torch.embedding(table, tokens)
        return products.sum(1).where(bag < len(grad), 0)

    return Steps(steps)
