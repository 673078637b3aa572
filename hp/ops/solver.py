"""The solver: from Factors and the operands' layouts to a Plan. It invents no split.

1. A written operand keeps its layout, and the others follow it. Otherwise a factor keeps the split that any
   operand gives it; between two, the largest operand's, then the first's.
2. Where two factors want one axis, the one that comes first in the results keeps it; a reduced factor comes last.
3. An axis that loses, or sits on a dim that must be whole, is gathered.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from hp.errors import ShardingError
from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Plan


def _parts(entry: Any) -> tuple[Any, ...]:
    return entry if isinstance(entry, tuple) else (entry,)


def _flat(names: Iterable[Any]) -> list[Any]:
    return [name for entry in names for name in _parts(entry) if name is not None]


def keeps_terms(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether casting each term of a reduction is as good as casting the result."""
    floats = all(d.is_floating_point or d.is_complex for d in (source, target))
    return source == target or (
        floats and source.itemsize > 1 and target.itemsize > 1 and torch.promote_types(source, target) == target
    )


class _Problem:
    def __init__(self, rule: Factors, operands: Sequence[Layout | None], outs: Sequence[Any]) -> None:
        self.rule = rule
        present = [i for i, layout in enumerate(operands) if layout]
        # A rule may name every operand, or only those that are there.
        self.slots = range(len(operands)) if len(rule.ins) == len(operands) else present
        made = [i for i, out in enumerate(outs) if isinstance(out, torch.Tensor)]
        out_slots = range(len(outs)) if len(rule.outs) == len(outs) else made
        if len(rule.ins) != len(self.slots) or (len(rule.outs) != len(out_slots) and (outs or rule.outs != ((),))):
            raise ShardingError(
                f"its rule names {len(rule.ins)} operands and {len(rule.outs)} results, but the op has "
                f"{len(present)} and {len(made)}. Give Factors a list of names for each."
            )
        self.ins: dict[int, Any] = {i: (operands[i], names) for i, names in zip(self.slots, rule.ins) if operands[i]}
        self.outs: dict[int, Any] = {i: (outs[i], names) for i, names in zip(out_slots, rule.outs) if i in made}
        self.whole = set(rule.whole)
        self.sizes: dict[Hashable, int] = dict(rule.sizes)
        for table in (self.ins, self.outs):
            for i, (tensor, names) in table.items():
                table[i] = tensor, self._measure(tensor, names, broadcasts=table is self.ins)
        for tensor, names in [*self.ins.values(), *self.outs.values()]:
            for entry, size in zip(names, tensor.shape):
                if isinstance(entry, tuple) and (unknown := [name for name in entry if name not in self.sizes]):
                    self.sizes[unknown[0]] = size // max(math.prod(self.sizes.get(name, 1) for name in entry), 1)

    def _measure(self, tensor: Any, names: Any, broadcasts: bool) -> tuple[Any, ...]:
        names = (None,) * tensor.ndim if names is None else names
        if len(names) != tensor.ndim:
            raise ShardingError(
                f"its rule names the dims {names} for a tensor of shape {tuple(tensor.shape)}. "
                'Name each dim, with spaces between, as in "m k, k n -> m n"; hp.dims(x) names any number of them.'
            )
        self.whole.update(name for name in _flat(names) if _flat(names).count(name) > 1)
        for name, size in zip(names, tensor.shape):
            if name is None or isinstance(name, tuple):
                continue
            known = self.sizes.setdefault(name, size)
            if known == 1:
                self.sizes[name] = size
            elif size != known and not (size == 1 and broadcasts):
                self.whole.add(name)  # dims of different sizes can't be split alike
        return names

    def splits(self, layout: Layout, names: Sequence[Any]) -> dict[Hashable, Dim]:
        """How a layout splits each name."""
        found: dict[Hashable, Dim] = {}
        for entry, dim in zip(names, layout.dims):
            parts = _parts(entry)
            sizes = [self.sizes.get(name, -1) for name in parts]
            if math.prod(sizes) == dim.size:
                found.update(zip(parts, dim.unflatten(sizes) or [dim.contiguous(sizes[0])]))
        return found

    def dims(self, tensor: Any, names: Sequence[Any], chosen: dict[Hashable, Dim]) -> list[Dim]:
        def dim(entry: Any, size: int) -> Dim:
            parts = _parts(entry)
            if None in parts or math.prod(self.sizes[name] for name in parts) != size:
                return Dim.whole(size)
            return Dim.flatten(chosen.get(name, Dim.whole(self.sizes[name])) for name in parts)

        return [dim(entry, size) for entry, size in zip(names, tensor.shape)]


def solve(
    rule: Factors,
    operands: Sequence[Layout | None],
    outs: Sequence[Any],
    target: int | None = None,
    updated: Sequence[int] = (),
) -> Plan:
    """`outs` are the results without data. `target` is the operand that is written to, if any.

    `updated` are written operands that are not among the results. Nothing can be left pending in those.
    """
    problem = _Problem(rule, operands, outs)
    named = {name for _, names in problem.ins.values() for name in _flat(names)}
    for i in updated:
        problem.whole |= named - set(_flat(problem.ins[i][1]))
    mesh = next(layout.mesh for layout, _ in problem.ins.values())
    through = [problem.slots[i] for i in (range(len(rule.ins)) if rule.through is None else rule.through)]
    if rule.through is None:
        through = [i for i in through if operands[i]]
    passing = _passing(rule, problem, operands, through, target)
    chosen = _choose(rule, problem, target, reserved=set(passing) if target is not None else set())
    taken = {axis for dim in chosen.values() for axis in dim.axes}
    passing = {axis: kind for axis, kind in passing.items() if axis not in taken}

    def reduced(names: Sequence[Any]) -> dict[str, str]:
        return {axis: rule.reduce for name, dim in chosen.items() if name not in _flat(names) for axis in dim.axes}

    made = [reduced(names) for _, names in problem.outs.values()]
    if len({*passing.values(), *(kind for marks in made for kind in marks.values())}) > 1:
        passing = {}
    in_layouts: list[Any] = [None] * len(operands)
    for i, (layout, names) in problem.ins.items():
        position = problem.slots.index(i)
        pending = dict(passing) if i in through else {}
        if position in rule.added:
            pending |= made[0]
        if position in rule.unread:
            pending = {axis: kind for axis, kind in layout.pending if axis not in taken}
        in_layouts[i] = Layout.of(mesh, problem.dims(layout, names, chosen), layout.dtype, pending)
    out_layouts: list[Any] = [None] * len(outs)
    for (i, (out, names)), marks in zip(problem.outs.items(), made):
        out_layouts[i] = Layout.of(mesh, problem.dims(out, names, chosen), out.dtype, passing | marks)
    return Plan(tuple(in_layouts), tuple(out_layouts), rule.kernel, rule.skip_empty and not rule.added, rule.draws)


def _choose(rule: Factors, problem: _Problem, target: int | None, reserved: set[str]) -> dict[Hashable, Dim]:
    """The split of each name that has one."""
    chosen: dict[Hashable, Dim] = {}
    by_size = sorted(problem.ins.values(), key=lambda pair: -pair[0].numel)
    offers = [problem.splits(layout, names) for layout, names in by_size]
    order = [name for _, names in [*problem.outs.values(), *problem.ins.values()] for name in _flat(names)]
    if target is not None:
        layout, names = problem.ins[target]
        chosen = {name: dim for name, dim in problem.splits(layout, names).items() if name not in problem.whole}
        order = [name for name in order if name not in _flat(names)]
        reserved |= set(dict(layout.owners))
    elif rule.like and (first := next(iter(problem.outs.values())))[0].shape == rule.like.shape:
        offers.insert(0, problem.splits(rule.like, first[1]))
        order = [name for name, dim in offers[0].items() if dim.axes] + order
    taken = reserved | {axis for dim in chosen.values() for axis in dim.axes}
    for name in dict.fromkeys(order):
        left = (offer[name].without(taken) for offer in offers if name in offer)
        if name not in problem.whole and (dim := next((dim for dim in left if dim.axes), None)):
            chosen[name] = dim
            taken.update(dim.axes)
    return chosen


def _passing(
    rule: Factors, problem: _Problem, operands: Sequence[Any], through: list[int], target: int | None
) -> dict[str, str]:
    """The pending reductions that can wait until after the op."""
    if not through or not all(operands[i] for i in through):
        return {}
    if not all(keeps_terms(operands[i].dtype, out.dtype) for i in through for out, _ in problem.outs.values()):
        return {}
    if target is not None and target not in through:
        return {}
    deciding = [operands[i].pending for i in (through if target is None else [target])]
    unordered = any(out.dtype.is_complex for out, _ in problem.outs.values())
    kinds = [kind for kind in rule.passes if not (unordered and kind in ("max", "min"))]
    common = {axis: kind for axis, kind in deciding[0] if kind in kinds and all((axis, kind) in p for p in deciding)}
    if any(len({kind for _, kind in p}) > 1 and dict(p) != common for p in deciding):
        return {}  # different kinds don't commute
    return common
