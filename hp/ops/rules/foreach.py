"""Ops on lists of tensors: `torch._foreach_*` and the fused optimizers.

An item is one position of the lists: a tensor and its partners. Each item is split as its first tensor is.
"""

import cmath
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from hp.compat import patches
from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Plan, Run, Steps, dims
from hp.ops.schema import Kwargs, overloads, schema_of
from hp.ops.solver import solve
from hp.ops.table import family, rule

aten = torch.ops.aten

_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
for _packet in (aten._fused_sgd_, aten._fused_adagrad_, aten._amp_foreach_non_finite_check_and_unscale_):
    for _op in overloads(_packet):
        patches.give_meta_kernel(_op)


def _groups(keys: Iterable[Hashable]) -> list[list[int]]:
    found: dict[Hashable, list[int]] = {}
    for i, key in enumerate(keys):
        found.setdefault(key, []).append(i)
    return list(found.values())


def _lists(bound: Kwargs) -> Kwargs:
    """The arguments with an entry an item. An optimizer leaves the lists that it doesn't need empty."""
    return {name: value for name, value in bound.items() if isinstance(value, list | tuple) and value}


def _by_groups(groups: list[list[int]]) -> Steps:
    """The op once for each group of items."""

    def steps(run: Run, *_: Any) -> list[torch.Tensor]:
        lists, made = _lists(run.bound), dict[int, torch.Tensor]()
        for group in groups:
            made.update(zip(group, run.call(**{name: [xs[i] for i in group] for name, xs in lists.items()}) or ()))
        return [made[i] for i in sorted(made)]

    return Steps(steps)


def _is_linear(name: str, item: Kwargs) -> bool:
    """Whether a pending sum passes through the op, as it does through its namesake on one tensor."""
    name = name.removeprefix("_foreach_").removesuffix("_")
    if name in ("mul", "div"):
        by = item.get("scalar", item.get("scalars"))
        return by is not None and cmath.isfinite(by) and (by != 0 or name == "mul")
    alike = len({x.dtype for x in item.values() if isinstance(x, Layout)}) == 1
    adds = name in ("add", "sub") and "other" in item and cmath.isfinite(item["alpha"])
    return alike and (adds or name in ("neg", "clone", "copy", "zero"))


def _item_plan(name: str, item: Kwargs, out: list[torch.Tensor]) -> Kwargs:
    """Where an item's tensors must be, by argument, and under "" the layout of its result."""
    tensors = {key: x for key, x in item.items() if isinstance(x, Layout)}
    layouts = list(tensors.values())
    factors = Factors(map(dims, layouts), map(dims, out), passes="sum" if _is_linear(name, item) else ())
    plan = solve(factors, layouts, out, 0 if not out or out[0].shape == layouts[0].shape else None)
    return dict(zip([*tensors, ""], plan.in_layouts + plan.out_layouts))


def _stored_along(x: Layout) -> tuple[str, ...]:
    """The axes along which this process has several shards of `x`. Items that agree on them share local calls."""
    return x.axes if len(x.mesh.slots(x.axes)) > 1 else ()


def _on_dense(here: Here, *shards: Any) -> None:
    """The fused kernels walk raw memory, and a shard need not be laid out as its partners are."""
    dense = [x if x is None else x.contiguous() for x in shards]
    here.call(*dense)
    for x, written in zip(shards, dense):
        if written is not x:
            x.copy_(written)


def _is_foreach(writes: bool) -> Callable[[Op], bool]:
    def test(op: Op) -> bool:
        schema = schema_of(op)
        listed = op.namespace == "aten" and (schema.name.startswith("_foreach_") or schema.name in _FUSED)
        return listed and not schema.outs and bool(schema.written) == writes

    return test


# Registered twice so that the in-place forms run as themselves, not as the functional form and a copy.
@family(_is_foreach(writes=True), any_number=True)
@family(_is_foreach(writes=False), any_number=True)
def foreach(*, op: Op, bound: Kwargs, out: Any) -> Plan | Steps:
    schema, lists = schema_of(op), _lists(bound)
    if len(counts := {len(value) for value in lists.values()}) > 1:
        raise RuntimeError(f"Tensor lists must have the same number of tensors, got {sorted(counts)}")
    if isinstance(bound.get("scalars"), Layout):
        return Steps(_with_scalars_read)
    items = [bound | {name: value[i] for name, value in lists.items()} for i in range(counts.pop())]
    plans = [_item_plan(schema.name, item, [] if schema.written else [out[i]]) for i, item in enumerate(items)]
    moves = any(plan.get(name, x) is not x for item, plan in zip(items, plans) for name, x in item.items())
    stored = [[_stored_along(x) for x in plan.values()] for plan in plans]
    groups = _groups(axes[0] for axes in stored)
    # One by one, only one moved copy is alive, and the order holds where a group may read what another writes.
    if moves or (len(groups) > 1 and schema.written == ["self"] and any(len(set(axes)) > 1 for axes in stored)):
        groups = [[i] for i in range(len(items))]
    if len(groups) > 1:
        return _by_groups(groups)
    ins = bound | {
        name: [plan[name] for plan in plans] if name in lists else plans[0][name] for name in plans[0] if name
    }
    outs = tuple(plan[""] for plan in plans if "" in plan)
    return Plan(tuple(schema.operands(ins)), outs, _on_dense if schema.name in _FUSED else None)


def _with_scalars_read(run: Run, *_: Any) -> Any:
    """A tensor with a number for each item, which torch too reads on the host."""
    *lists, scalars = run.bound.values()
    if scalars.ndim != 1:
        raise RuntimeError(f"Expected packed scalar Tensor to be of dimension 1. Got {scalars.ndim} instead.")
    return run.op.overloadpacket.ScalarList(*lists, run.read(scalars))


@rule("_foreach_mm")
def foreach_mm() -> Steps:
    return Steps(lambda run, *_: [a.mm(b) for a, b in zip(*run.bound.values(), strict=True)])


def _packed(tensors: list[Layout], size: tuple[int, ...], dtype: torch.dtype, kind: str) -> Layout:
    """Whole, and pending over every axis that splits one of the tensors."""
    pending = {axis: kind for x in tensors for axis in x.split_axes}
    return Layout.replicated(tensors[0].mesh, size, dtype).replace(pending=pending)


@rule("_amp_foreach_non_finite_check_and_unscale_")
def unscale(tensors: list[Layout], found_inf: Layout, inv_scale: Layout) -> Plan:
    flag = _packed(tensors, found_inf.shape, found_inf.dtype, "max")
    return Plan((*(x.reduced for x in tensors), flag, inv_scale.whole), ())


@rule("_foreach_norm _foreach_powsum _foreach_max")
def reduce_each(tensors: list[Layout], ord: Any = math.inf, dtype: Any = None, *, op: Op, out: Any) -> Steps:
    """Each rank's share of every result goes into one vector, so that one all_reduce serves them all."""
    is_norm, is_max = op.overloadpacket is aten._foreach_norm, op.overloadpacket is aten._foreach_max
    if len(groups := _groups(y.is_floating_point() for y in out)) > 1:
        return _by_groups(groups)  # no dtype holds both exactly
    kind = "max" if is_max or (is_norm and ord == math.inf) else "min" if is_norm and ord == -math.inf else "sum"
    if dtype and any(torch.promote_types(x.dtype, dtype) != dtype for x in tensors):
        raise RuntimeError(f"{schema_of(op).name}: the inputs should be convertible without narrowing to {dtype}")
    if (kind != "sum" or (is_norm and ord < 0)) and not all(x.numel for x in tensors):
        raise RuntimeError(f"{schema_of(op).name} cannot reduce an empty tensor: the operation has no identity")
    power = ord if is_norm and kind == "sum" and ord else 1
    packed = _packed(tensors, (len(tensors),), torch.double if out[0].is_floating_point() else torch.long, kind)
    least = -math.inf if out[0].is_floating_point() else torch.iinfo(torch.long).min
    nothing = {"sum": 0, "max": least, "min": math.inf}[kind]

    def shares(here: Here, *shards: torch.Tensor) -> torch.Tensor:
        # Of the ranks that hold the same shard, the first counts it.
        first = lambda x: not any(here.coords[axis] for axis in packed.axes if axis not in x.split_axes)
        mine = [i for i, x in enumerate(tensors) if shards[i].numel() and first(x)]
        parts = [shards[0].new_full((), nothing, dtype=packed.dtype)] * len(shards)
        for group in _groups(shards[i].dtype for i in mine):
            alike = [shards[mine[k]] for k in group]
            wide = torch.promote_types(dtype or alike[0].dtype, torch.float32)  # a share is not rounded to half
            found = op(alike) if is_max else op(alike, ord, wide)
            for k, part in zip(group, torch.stack(found).to(packed.dtype).pow(power).unbind()):
                parts[mine[k]] = part
        return torch.stack(parts)

    def unpack(here: Here, total: torch.Tensor) -> list[torch.Tensor]:
        parts = (total if power == 1 else total.pow(1 / power)).unbind()
        return [part.to(y.dtype, copy=True) for part, y in zip(parts, out)]

    outs = [Layout.replicated(packed.mesh, (), y.dtype) for y in out]

    def steps(run: Run, *xs: torch.Tensor) -> Any:
        pending = run.local(shares, packed, *(run.move(x, layout.reduced) for x, layout in zip(xs, tensors)))
        return run.local(unpack, outs, run.move(pending, packed.reduced))

    return Steps(steps)
