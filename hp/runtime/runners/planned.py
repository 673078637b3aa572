"""Carrying out a Plan: move the operands, run the kernel in each lane, and wrap the results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.errors import ShardingError
from hp.ops.factors import Here, Plan
from hp.ops.lanes import Lane, lanes_of
from hp.ops.operand import Operand, dense_strides
from hp.ops.schema import Args, Kwargs, pack, results
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of
from hp.runtime.rng import counter, generators
from hp.runtime.runners import bindings, quick
from hp.runtime.runners.call import Call, Run
from hp.runtime.shards import Shards, neutral
from hp.runtime.tensor import wrap, wrapping
from hp.runtime.value import Value, blank, is_ghost


class Result(NamedTuple):
    operand: Any  # None for a result that is no tensor
    offset: int
    other: Any  # what it is then


def _results(call: Call, plan: Plan, outs: Any) -> list[Result]:
    device = max((operand.device for operand in call.operands), key=lambda device: device.type != "cpu")
    return [
        Result(Operand(layout, out.stride(), device if call.schema.is_view else out.device), out.storage_offset(), None)
        if layout
        else Result(None, 0, None if isinstance(out, torch.Tensor) else out)
        for layout, out in zip(plan.out_layouts, results(outs) if call.schema.returned else [])
    ]


class Planned:
    """An op that makes new tensors, or writes to its operands. `outs` is what it returns, without data."""

    def __init__(self, call: Call, plan: Plan, outs: Any) -> None:
        self.call, self.plan, self.targets = call, plan, call.targets(plan)
        self.results, self.nesting = _results(call, plan, outs), pack(outs, (None for _ in results(outs)))
        self.lanes, self.makers = lanes_of(plan.in_layouts, plan.out_layouts, plan.skip_empty)
        if call.written and (owners := dict(self.targets[call.written[0]].owners)):  # only the owner writes
            self.lanes = [l if owners.items() <= l.coords.items() else l._replace(idle=True) for l in self.lanes]
        self.moves, self.checked = self.targets != call.layouts, False

    @property
    def runs_elsewhere(self) -> bool:
        return bool(self.call.home) and any(map(is_ghost, self.targets))

    def ghosts(self, like: torch.Tensor) -> list[Any]:
        """Its results, in a process that is outside its home."""
        return [blank(result.operand, like).shards[0] if result.operand else result.other for result in self.results]

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        if self.call.written:
            return self.writing(args, kwargs, operands)
        return self.wrapped(self.compute(args, kwargs, self.fetch(operands)))

    def fetch(self, operands: list[Value]) -> list[Shards]:
        """Each operand's shards, in the layout that the plan wants."""
        if not self.moves and not any(value.memory.link for value in operands):
            return [value.shards for value in operands]
        pairs = list(zip(operands, self.targets))
        with on_behalf_of(self.call.op, self.call.layouts):
            moved = {pair: aliasing.read(*pair) for pair in dict.fromkeys(pairs)}  # `x * x` moves x once
        return [moved[pair] for pair in pairs]

    def compute(self, args: Args, kwargs: Kwargs, shards: list[Shards]) -> list[list[Any]]:
        """Each lane's results."""
        if self.plan.draws:
            return (counter if self.call.mesh.rng == "sharded" else generators).draw(self, args, kwargs, shards)
        if self.runs_elsewhere:
            return [self.ghosts(shards[0][0])]
        ins = [lane.shards(shards) for lane in self.lanes]
        for k in self.call.written if len(ins) > 1 else ():  # replicas are stored once, and so must be written once
            seen = set()
            for lane, mine in zip(self.lanes, ins):
                if not lane.idle:
                    mine[k] = mine[k].clone() if lane.slots[k] in seen else mine[k]
                    seen.add(lane.slots[k])
        made = [results(self.on_lane(lane, args, kwargs, mine)) for lane, mine in zip(self.lanes, ins)]
        if not self.checked:
            self.check(made)
        return made

    def on_lane(self, lane: Lane, args: Args, kwargs: Kwargs, shards: list[Any]) -> Any:
        call, kernel = self.call, self.plan.kernel
        if lane.idle:
            return None if call.written and all(call.schema.returned) else self.nothing(lane, shards[0])
        if kernel is None and call.positions is not None:
            local = list(args)
            for position, shard in zip(call.positions, shards):
                local[position] = shard
            return private.fast(call.op)(*local, **kwargs)
        slots = call.slots(args, kwargs, shards) if call.has_gaps else shards
        here = Here(lane, call.schema, args, kwargs)
        return kernel(here, *slots) if kernel else here.call(*slots)

    def nothing(self, lane: Lane, like: torch.Tensor) -> list[Any]:
        """An idle lane's results: empty, or terms that change no reduction."""

        def filler(operand: Operand, shape: tuple[int, ...]) -> torch.Tensor:
            layout, strides = operand.layout, dense_strides(shape, operand.order)
            shard = like.new_empty_strided(shape, strides, dtype=layout.dtype, device=operand.device)
            return shard.fill_(neutral(next((kind for _, kind in layout.automatic.pending), "sum"), layout.dtype))

        return [filler(r.operand, shape) if r.operand else r.other for r, shape in zip(self.results, lane.shapes)]

    def check(self, made: list[list[Any]]) -> None:
        """The first run of a plan shows whether its rule fits the kernel."""
        for lane, shards in zip(self.lanes, made):
            for (operand, _, _), shape, shard in zip(self.results, lane.shapes, [] if lane.idle else shards):
                if operand and shard is not None and (shard.shape != shape or shard.dtype != operand.layout.dtype):
                    raise ShardingError(
                        f"{self.call.op} on {', '.join(map(str, self.targets))} should give {operand.layout}, whose "
                        f"shard has shape {shape}, but its kernel made {shard.dtype} of shape {tuple(shard.shape)}. "
                        "Its rule or its fake kernel is wrong."
                    )
        self.checked = True

    def wrapped(self, made: list[list[Any]]) -> Any:
        new = [
            wrap(Value(operand, _as_declared(operand, tuple([made[lane][k] for lane in makers]))))
            if operand and made[0][k] is not None
            else made[0][k]
            for k, ((operand, _, _), makers) in enumerate(zip(self.results, self.makers))
        ]
        return pack(self.nesting, iter(new)) if new else self.nesting

    def writing(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        """An operand that has to move is written as a copy, which is then moved back."""
        call, targets = self.call, self.targets
        with on_behalf_of(call.op, call.layouts):
            copies = aliasing.copies_to_write(operands, targets, call.written)
            made = self.compute(args, kwargs, self.fetch(copies))
            aliasing.write_back(operands, copies, call.written)
        if call.schema.returned == ["self"]:
            return args[0]
        return call.returning(args, kwargs, None if all(call.schema.returned) else self.wrapped(made))

    def quickest(self, args: Args, kwargs: Kwargs) -> Run:
        """The quick path, if the plan has one busy lane. Otherwise itself."""
        call, plan, (lane, *others) = self.call, self.plan, self.lanes
        if others or lane.idle or plan.draws or call.draws or any(layout.is_elsewhere for layout in self.targets):
            return self
        if not call.positions:
            return self.on_lists()
        if self.moves and (call.written or call.schema.is_view):
            return self
        finish: quick.Finish | None
        if call.written:
            finish = quick.finish_write if quick.writes_to_self(call) and not plan.kernel else None
        else:
            finish = self.finisher() if self.nesting is None and self.results and self.results[0].operand else None
        if not finish or (plan.kernel and call.has_gaps):
            return self
        kernel = self.own_kernel() if plan.kernel else bindings.quickest(call.op, args, kwargs)
        if self.moves:
            return quick.after_moves(call, kernel, finish, self.fetch)
        return quick.quick_path(call, kernel, finish, self)

    def on_lists(self) -> Run:
        call, operands = self.call, [result.operand for result in self.results]
        is_foreach = call.schema.name.startswith("_foreach_") and set(call.schema.tensors) <= set(
            call.schema.positional
        )
        if not is_foreach or self.plan.kernel or self.moves or any(map(_shows_strides, operands)):
            return self
        return quick.on_lists(call, list(map(wrapping, operands)), self)

    def own_kernel(self) -> Callable[..., Any]:
        """The plan's kernel in its one lane, as a function of the op's own arguments."""
        kernel, positions = self.plan.kernel, self.call.positions
        assert kernel and positions
        lane, schema = self.lanes[0], self.call.schema

        def run(*args: Any, **kwargs: Any) -> Any:
            shard = kernel(Here(lane, schema, args, kwargs), *[args[position] for position in positions])
            return shard[0] if type(shard) is list else shard

        return run

    def finisher(self) -> quick.Finish | None:
        """For the quick path of an op with one result."""
        operand = self.results[0].operand
        return None if _shows_strides(operand) else wrapping(operand)


def _shows_strides(operand: Operand) -> bool:
    """Ops run on a replicated tensor's shard as it is, so its strides decide their results' and the order of draws."""
    return not operand.layout.axes and len(operand.stride) > 1


def _as_declared(operand: Operand, shards: Shards) -> Shards:
    """A kernel takes its result's strides from its operands' shards, which need not lie as plain tensors would."""
    shard = shards[0]
    if _shows_strides(operand) and shard.numel() and not operand.overlaps:
        if any(size > 1 and a != b for size, a, b in zip(shard.shape, shard.stride(), operand.stride)):
            return (shard.new_empty_strided(shard.shape, operand.stride).copy_(shard),)
    return shards
