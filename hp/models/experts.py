"""A layer of experts in which the tokens travel, and the weights stay where they are.

Tokens are first viewed as blocks (see `hp/ops/rules/experts.py`), with no traffic. Each rank then gets its group's
tokens, by a gather, or by an all_to_all of only those that chose its experts. It sorts the pairs of a token and one of
its own experts, runs those, and sends back each token's sum. All sizes are static, so each buffer has room for the
worst case, in which every token chooses this rank's experts.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hp.compat import private
from hp.layout import Dim, Layout, Mesh
from hp.ops.rules import experts as ops
from hp.ops.rules.helpers.forms import in_one_piece
from hp.runtime.context import state
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import layout_or_none

Tensor = torch.Tensor
_REQUEST = Request("routing tokens to experts", asked=False)


def _layout(x: Tensor) -> Any:
    return layout_or_none(x)


def _with_dims(x: Tensor, mesh: Mesh, *dims: Dim, request: Request = _REQUEST, pending: Any = ()) -> Tensor:
    """With these first dims. The others keep any splits over other axes."""
    now = _layout(x) or Layout.replicated(mesh, x.shape, x.dtype)
    rest = now.without([axis for dim in dims for axis in dim.axes]).dims[len(dims) :]
    return move(x, now.reduced.replace(dims=[*dims, *rest], pending=pending), request)


class _Linear(torch.autograd.Function):
    """`take_rows` or `add_rows`, which are each other's transposes. `form` is that of the side that has the tokens."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, index: Tensor, takes: bool, form: tuple[int, int]) -> Tensor:
        return ops.take_rows(x, index) if takes else ops.add_rows(x, index, *form)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, index, ctx.takes, ctx.form = inputs
        ctx.save_for_backward(index)
        ctx.save_for_forward(index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Linear.apply(grad, *ctx.saved_tensors, not ctx.takes, ctx.form), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _Linear.apply(tangent, *ctx.saved_tensors, ctx.takes, ctx.form)


def _take(x: Tensor, index: Tensor) -> Tensor:
    return _Linear.apply(x, index, True, tuple(x.shape[1:3]))


def _add(x: Tensor, index: Tensor, like: Tensor) -> Tensor:
    return _Linear.apply(x, index, False, tuple(like.shape[1:3]))


class _Product(torch.autograd.Function):
    """`times_experts` if `b` has the experts' matrices, and `sum_by_expert` if it has rows as `a` does."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, ends: Tensor, cuts: tuple[int, ...]) -> Tensor:
        return ops.times_experts(a, b, ends) if b.ndim == 3 else ops.sum_by_expert(a, b, ends, list(cuts))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        *tensors, ctx.cuts = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b, ends = ctx.saved_tensors
        product = lambda x, y: _Product.apply(x, y, ends, ctx.cuts)
        of_a = of_b = None
        if ctx.needs_input_grad[0]:
            of_a = product(grad, b.mT) if b.ndim == 3 else product(b, grad.mT)
        if ctx.needs_input_grad[1]:  # a transposed weight gets a gradient that lies as it does
            of_b = product(grad, a).mT if b.ndim == 3 and b.stride(2) != 1 else product(a, grad)
        return of_a, of_b, None, None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, of_b: Tensor, *_: Any) -> Tensor:
        a, b, ends = ctx.saved_tensors
        return _Product.apply(of_a, b, ends, ctx.cuts) + _Product.apply(a, of_b, ends, ctx.cuts)


class _Swiglu(torch.autograd.Function):
    """`Rows.swiglu`, as one op."""

    @staticmethod
    def forward(ctx: Any, like: "Rows", *operands: Tensor) -> Tensor:
        result, hidden = ops.swiglu_experts(*operands)
        ctx.save_for_backward(*operands, hidden)
        ctx.form = like.cuts, like.experts
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, *ops.swiglu_experts_backward(*saved, grad), None
        up, down, inputs, shares, ends, _ = saved  # for a second derivative
        result = Rows(inputs, shares, ends, *ctx.form).swiglu_in_steps(up, down)
        wanted = itertools.compress(saved, ctx.needs_input_grad[1:])
        grads = iter(torch.autograd.grad(result, list(wanted), grad, create_graph=True))
        return tuple(next(grads) if is_needed else None for is_needed in ctx.needs_input_grad)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """How a dim of tokens is seen as blocks. Each axis that splits it becomes a dim, and those go to the front."""

    mesh: Mesh
    tokens: Dim  # split evenly
    group_axes: tuple[str, ...]
    rank_axes: tuple[str, ...]  # those of the experts, or none if the ranks of a group all have the same tokens

    @staticmethod
    def of(mesh: Mesh, tokens: Dim, expert_axes: tuple[str, ...]) -> "_Blocks":
        group_axes = tuple(axis for axis in tokens.axes if axis not in expert_axes)
        rank_axes = expert_axes if len(group_axes) < len(tokens.axes) else ()
        if not tokens.even or not set(rank_axes) <= set(tokens.axes):
            axes = (*tokens.axes, *(axis for axis in rank_axes if axis not in tokens.axes))
            tokens = Dim.chunked(mesh, tokens.size + -tokens.size % mesh.count(axes), axes)
        return _Blocks(mesh, tokens, group_axes, rank_axes)

    def counting(self, axes: Sequence[str]) -> Dim:
        return Dim.of(Dim.chunked(self.mesh, self.mesh.count(axes), axes))

    def _parts(self) -> tuple[list[int], list[int]]:
        """The sizes into which the dim is unflattened, and their order in a block."""
        sizes, places, own = list[int](), {}, []
        for factor in self.tokens:
            for axis, count in zip(factor.axes, factor.counts):
                places[axis] = len(sizes)
                sizes.append(count)
            own.append(len(sizes))
            sizes.append(factor.size // math.prod(factor.counts))
        return sizes, [*(places[axis] for axis in self.group_axes + self.rank_axes if axis in places), *own]

    def entered(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, 0, self.tokens.size - len(x))) if len(x) < self.tokens.size else x
        sizes, order = self._parts()
        x = _with_dims(x, self.mesh, self.tokens).reshape(*sizes, x.shape[1]).permute(*order, -1)
        return x.reshape(self.mesh.count(self.group_axes), self.mesh.count(self.rank_axes), -1, x.shape[-1])

    def left(self, x: Tensor, count: int) -> Tensor:
        sizes, order = self._parts()
        x = x.reshape(*(sizes[d] for d in order), x.shape[-1]).permute(*map(order.index, range(len(order))), -1)
        x = x.reshape(-1, x.shape[-1])
        return x[:count] if count < len(x) else x


@dataclasses.dataclass(frozen=True)
class Rows:
    """What a rank's experts work on: a row for each pair of a token and one of them."""

    inputs: Tensor
    shares: Tensor  # the router's weight for each row, as a column
    ends: Tensor
    cuts: tuple[int, ...]
    experts: Dim

    def times(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Each row of `x` times its own expert's matrix, of `matrices` that are [experts, inputs, outputs]."""
        matrices = self._ready(matrices)
        with torch.autocast(x.device.type, enabled=False):
            return _Product.apply(x.to(matrices.dtype), matrices, self.ends, self.cuts)

    def _ready(self, matrices: Tensor) -> Tensor:
        if torch.is_autocast_enabled(kind := self.inputs.device.type) and matrices.dtype != torch.float64:
            matrices = matrices.to(torch.get_autocast_dtype(kind))
        if not _layout(matrices) or _layout(matrices).dims[0] != self.experts:
            matrices = _with_dims(matrices, _layout(self.inputs).mesh, self.experts)
        return matrices

    def swiglu(self, up: Tensor, down: Tensor) -> Tensor:
        """The commonest experts, times the shares. The weights are [experts, outputs, inputs], with the gates first.

        The one op always gives the weights' gradients, and on a GPU it would wait to count the rows.
        """
        is_frozen = torch.is_grad_enabled() and not (up.requires_grad and down.requires_grad)
        if is_frozen or self.inputs.is_cuda or private.in_functorch() or private.in_forward_ad():
            return self.swiglu_in_steps(up, down)
        up, down = self._ready(up), self._ready(down)
        with torch.autocast(self.inputs.device.type, enabled=False):
            return _Swiglu.apply(self, up, down, self.inputs.to(up.dtype), self.shares.to(up.dtype), self.ends)

    def swiglu_in_steps(self, up: Tensor, down: Tensor) -> Tensor:
        gate, linear = self.times(self.inputs, up.mT).chunk(2, -1)
        return self.times(F.silu(gate) * linear * self.shares.to(gate.dtype), down.mT)


class _SketchedRows(Rows):
    """For the search for a plan: every row goes to the first expert, by ordinary ops whose rules it can probe."""

    def times(self, x: Tensor, matrices: Tensor) -> Tensor:
        assert state.tracer
        state.tracer.policy.meets_experts(matrices)
        return x.to(matrices.dtype) @ matrices[0]

    def swiglu(self, up: Tensor, down: Tensor) -> Tensor:
        return self.swiglu_in_steps(up, down)


def through_experts(
    tokens: Tensor, choices: Tensor, shares: Tensor, weight: Tensor, run: Callable[[Rows], list[Tensor]]
) -> Tensor:
    """For each token, the sum of what its experts give.

    tokens: [tokens, width]. choices, shares: [tokens, k], the experts' numbers and the router's weights for them.
    weight: any of the experts', whose first dim says which ranks have which.
    run: gives terms whose sum is the result of each row, times its share.
    """
    if state.tracer and state.tracer.policy.sketches_experts:
        inputs = tokens[:, None].expand(-1, choices.shape[1], -1).contiguous()
        first, *others = run(_SketchedRows(inputs, shares[:, :, None], choices, (), Dim.whole(len(weight))))
        return sum(others, first).sum(1).to(tokens.dtype)
    mesh = next(layout.mesh for layout in map(_layout, (weight, tokens)) if layout)
    experts = in_one_piece(_layout(weight).dims[0]) if _layout(weight) else Dim.whole(len(weight))
    given = _layout(tokens).dims[0] if _layout(tokens) else Dim.whole(len(tokens))
    blocks, k = _Blocks.of(mesh, given, experts.axes), choices.shape[1]
    if experts.longest < k:
        choices, shares = _without_repeats(choices, shares, experts.size)
    # One tensor has both, so that they travel together. It counts experts from 1, and so padding chooses none.
    wide = torch.promote_types(shares.dtype, torch.float32)
    routes = torch.cat([(choices + 1).masked_fill(choices >= experts.size, 0).to(wide), shares.to(wide)], 1)
    routes = _with_dims(routes, mesh, given, Dim.whole(2 * k))
    is_graphed = mesh.device.type == "cuda" and state.tracer is not None and state.tracer.policy.compiles
    exchange = _sending if mesh.count(blocks.rank_axes) > k and not is_graphed else _gathering
    locally = lambda x, routes: _run_locally(blocks, experts, x, routes, run)
    out = blocks.left(exchange(blocks, experts, blocks.entered(tokens), blocks.entered(routes), locally), len(tokens))
    return _with_dims(out, mesh, given).to(tokens.dtype)


def _without_repeats(choices: Tensor, shares: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A buffer has room for each token once an expert. So a repeated choice gives its share to the first."""
    same = choices[:, :, None] == choices[:, None, :]
    return choices.masked_fill(same.tril(-1).any(2), count), shares[:, None, :].where(same, 0).sum(2)


def _holders(routes: Tensor, experts: Dim) -> tuple[Tensor, Tensor]:
    """For each choice: the rank that has that expert, or else -1, and the expert's number there."""
    chosen = routes[..., : routes.shape[-1] // 2].detach().long()
    sizes = experts[0].sizes
    table = [(-1, 0), *((rank, number) for rank, size in enumerate(sizes) for number in range(size))]
    ranks, numbers = torch.tensor(table, device=routes.device)[chosen].unbind(-1)
    return ranks, numbers


def _run_locally(blocks: _Blocks, experts: Dim, x: Tensor, routes: Tensor, run: Callable[[Rows], Any]) -> Tensor:
    """`x` has all of a group's tokens, or each rank's own. In the first case the result is a pending sum."""
    (ranks, numbers), most, count = _holders(routes, experts), experts.longest, x.shape[2]
    k, every_rank = ranks.shape[3], blocks.counting(experts.axes)
    own = _with_dims(torch.arange(every_rank.size, device=x.device), blocks.mesh, every_rank)
    keys = numbers.flatten(2).where(ranks.flatten(2) == own[:, None], most)
    keys, pairs = (part[..., : count * min(k, most)] for part in keys.sort(stable=True))
    ends = (keys[:, :, None, :] <= torch.arange(most, device=x.device)[:, None]).sum(3)
    if state.tracer:
        state.tracer.policy.expects_rows(ends, k * most / experts.size / min(k, most))
    pairs = pairs.masked_fill(keys == most, count * k)
    index, shares = pairs // k, routes[..., k:].reshape(*routes.shape[:2], -1, 1)
    cuts = tuple(itertools.accumulate(experts[0].sizes))
    first, *others = (
        _add(term, index, x) for term in run(Rows(_take(x, index), _take(shares, pairs), ends, cuts, experts))
    )
    return sum(others, first)


def _other_sums(x: Tensor, axes: Sequence[str]) -> list[Any]:
    """Such as that of tensor parallelism. It is cheapest once each rank has only its own tokens again."""
    return [mark for mark in _layout(x).pending if mark[0] not in axes]


def _gathering(blocks: _Blocks, experts: Dim, x: Tensor, routes: Tensor, locally: Callable[..., Tensor]) -> Tensor:
    groups, ranks = blocks.counting(blocks.group_axes), blocks.counting(blocks.rank_axes)
    everyones = lambda y: _with_dims(y, blocks.mesh, groups, Dim.whole(ranks.size)).flatten(1, 2)[:, None]
    out = locally(everyones(x), everyones(routes)).reshape(*x.shape[:3], -1)
    return _with_dims(out, blocks.mesh, groups, ranks, pending=_other_sums(out, ranks.axes))


def _sending(blocks: _Blocks, experts: Dim, x: Tensor, routes: Tensor, locally: Callable[..., Tensor]) -> Tensor:
    """Each rank lists, for every other, the tokens that it needs, and then zeros, which the all_to_all leaves out."""
    groups, ranks, count = blocks.counting(blocks.group_axes), blocks.counting(blocks.rank_axes), x.shape[2]
    holders, whole = _holders(routes, experts)[0], Dim.whole(ranks.size)
    is_needless = (holders[:, :, None] != torch.arange(ranks.size, device=x.device)[:, None, None]).all(4)
    is_needless, index = is_needless.to(torch.uint8).sort(stable=True)
    index = index.masked_fill(is_needless.bool(), count).flatten(2)
    elsewhere = experts.size * (1 - 1 / ranks.size)  # the experts that a rank lacks
    missed = math.prod(max(elsewhere - i, 0) / max(experts.size - i, 1) for i in range(holders.shape[3]))
    request = dataclasses.replace(_REQUEST, filled=1 - missed)

    def traded(y: Tensor) -> Tensor:
        y = y.unflatten(2, (ranks.size, count))
        y = _with_dims(y, blocks.mesh, groups, whole, ranks, request=request, pending=_layout(y).pending)
        return y.transpose(1, 2).flatten(2, 3)

    return _add(traded(locally(traded(_take(x, index)), traded(_take(routes, index)))), index, x)
