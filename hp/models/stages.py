"""Cutting a module into stages, and telling the runtime which stage's submodule is being called."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Home, Mesh, P
from hp.layout.spec import common_home
from hp.models.layers import CONTAINERS, LISTS, has_repeats
from hp.models.plans import exactly, named_tensors, specs_of
from hp.runtime import stages as running
from hp.runtime.place import check_mesh
from hp.runtime.stages import Stage, stage_in
from hp.runtime.tensor import layout_or_none


class _Piece(NamedTuple):
    """What no cut goes through: a submodule, or only its own tensors."""

    name: str
    module: nn.Module
    is_whole: bool

    @property
    def weight(self) -> int:
        return sum(x.numel() for x in self.module.parameters(recurse=self.is_whole))

    def parts(self) -> list["_Piece"]:
        children = private.children(self.module)
        inner = [_Piece(f"{self.name}.{name}".removeprefix("."), child, True) for name, child in children]
        return [self._replace(is_whole=False), *inner]

    def tensor_names(self) -> list[str]:
        """A 0-d parameter stays everywhere, so that one rank may read it. So does a buffer with no parameter beside it,
        such as a rotary table, unless it has statistics.
        """
        named: list[Any] = list(self.module.named_parameters(self.name, self.is_whole, remove_duplicate=False))
        named = [(name, x) for name, x in named if x.ndim]
        is_leaf = not private.children(self.module)
        if (named and (self.is_whole or is_leaf)) or hasattr(self.module, "running_mean"):
            named += self.module.named_buffers(self.name, self.is_whole, remove_duplicate=False)
        return [name for name, _ in named]


def _pieces(piece: _Piece, is_listed: bool, share: float, starts: Sequence[str]) -> Iterator[_Piece]:
    """An item of a list, such as a block, stays whole, unless it is a stack of blocks that outweighs a stage."""
    is_cut = any(start.startswith(f"{piece.name}.") for start in starts)
    is_stack = isinstance(piece.module, CONTAINERS) or (piece.weight > share and has_repeats(piece.module))
    if piece.is_whole and (is_cut or is_stack or not is_listed):
        for part in piece.parts():
            yield from _pieces(part, isinstance(piece.module, LISTS), share, starts)
    else:
        yield piece


def _at_least(count: int, pieces: list[_Piece], name: str) -> list[_Piece]:
    """The heaviest are taken apart, until so many have parameters."""
    while (have := sum(piece.weight > 0 for piece in pieces)) < count:
        large = [piece for piece in pieces if piece.is_whole and piece.weight]
        if not large:
            raise ShardingError(
                f"this {name} can't be cut into {count} stages: only {have} of its submodules have parameters. "
                "Use a shorter axis, or a smaller per_rank."
            )
        k = pieces.index(max(large, key=lambda piece: piece.weight))
        pieces[k : k + 1] = pieces[k].parts()
    return pieces


def _even_cuts(weights: Sequence[int], count: int) -> list[int]:
    """Where each run after the first starts, such that the runs' sums have the least sum of squares."""
    ends = torch.tensor([0, *itertools.accumulate(weights)], dtype=torch.float64, device="cpu")
    sums = ends[None] - ends[:, None]  # by where a run starts, and where it ends
    costs = sums.square().masked_fill(sums <= 0, torch.inf)
    best, choices = costs[0], []
    for _ in range(count - 1):
        best, starts = (best[:, None] + costs).flip(0).min(0)  # the last of equals: a stage starts with parameters
        choices.append(len(weights) - starts)
    cuts = [len(weights)]
    for starts in reversed(choices):
        cuts.append(int(starts[cuts[-1]]))
    return cuts[:0:-1]


def _named_cuts(pieces: list[_Piece], starts: Sequence[str]) -> list[int]:
    names = [piece.name for piece in pieces]
    cuts = list(map(names.index, starts))
    for before, cut, start in zip([0, *cuts], cuts, starts):
        if cut <= before and before:
            raise ShardingError(
                f"starts has {start!r} after {names[before]!r}, which is not the order in which they were registered. "
                "List them as named_modules() does."
            )
    for begin, end in itertools.pairwise([0, *cuts, len(pieces)]):
        if not any(piece.weight for piece in pieces[begin:end]):
            which = f"from {names[begin]!r} on" if begin else f"before {starts[0]!r}"
            raise ShardingError(f"the stage {which} would have no parameters. Give other names in starts.")
    return cuts


def _check(module: nn.Module, mesh: Mesh, axis: str, per_rank: Any, starts: Any) -> None:
    check_mesh(mesh)
    if axis not in mesh.axis_names:
        raise ShardingError(f"{axis!r} is not an axis of {mesh}. Give one of {mesh.axis_names}.")
    if type(per_rank) is not int or per_rank < 1:
        raise ShardingError(f"per_rank must be an integer of at least 1, not {per_rank!r}.")
    if starts is None:
        return
    if not isinstance(starts, Sequence):
        raise ShardingError(f"starts is {starts!r}. Give a list of submodules' names.")
    known = dict(module.named_modules(remove_duplicate=False))
    if unknown := [start for start in starts if not isinstance(start, str) or start not in known]:
        raise ShardingError(
            f"starts has {unknown[0]!r}, but this {type(module).__name__} has no submodule of that name. "
            f"Give names from named_modules(), such as {list(known)[len(known) // 2]!r}."
        )
    if len(starts) + 1 != (count := per_rank * mesh.count([axis])):
        raise ShardingError(
            f"starts has {len(starts)} names, but there are {count} stages. Name the first submodule of each stage "
            "after the first."
        )


def stages(
    module: nn.Module,
    mesh: Mesh,
    axis: str,
    plan: Mapping[str, P] | None = None,
    *,
    per_rank: int = 1,
    starts: Sequence[str] | None = None,
) -> dict[str, P]:
    """A plan, on top of `plan`, that cuts the module into consecutive stages and deals them out along `axis`.

    >>> model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(4)))
    >>> [spec.on["pp"] for spec in hp.stages(model, hp.Mesh((2,), ("pp",)), "pp").values()]
    [0, 0, 1, 1]

    Stages follow the order in which submodules were registered, and have about as many parameters each.
    per_rank: how many stages each index of the axis gets, in turn.
    starts: the name of the submodule that begins each stage after the first.
    """
    starts = [starts] if isinstance(starts, str) else starts
    _check(module, mesh, axis, per_rank, starts)
    ranks, specs, tensors = mesh.count([axis]), specs_of(module, plan or {}), named_tensors(module)
    whole, count = _Piece("", module, True), per_rank * ranks
    pieces = list(_pieces(whole, False, whole.weight / count, starts or ()))
    if starts is None:
        pieces = _at_least(count, pieces, type(module).__name__)
        cuts = _even_cuts([piece.weight for piece in pieces], count)
    else:
        cuts = _named_cuts(pieces, starts)
    indices: dict[int, set[int]] = {}  # by a tensor's id
    for number, (begin, end) in enumerate(itertools.pairwise([0, *cuts, len(pieces)])):
        for name in (name for piece in pieces[begin:end] for name in piece.tensor_names()):
            indices.setdefault(id(tensors[name]), set()).add(number % ranks)
    staged = {}
    for name, x in tensors.items():
        if axis in (spec := specs[name]).axes:
            raise ShardingError(
                f"the plan gives {name} {spec}, which uses {axis!r}. Give the stages an axis of their own."
            )
        if id(x) in indices:
            staged[exactly(name)] = P(*spec, partial=spec.partial, on={axis: indices[id(x)]})
    return staged | {pattern: spec for pattern, spec in (plan or {}).items() if pattern not in staged}


@dataclasses.dataclass(eq=False)
class _Hooks:
    stage: Stage

    def enter(self, module: nn.Module, args: Any) -> None:
        if not running.called.current():
            running.called.enter(sys._getframe(1), self.stage)

    def leave(self, module: nn.Module, args: Any, out: Any) -> None:
        running.called.leave(sys._getframe(1))


def _home(x: torch.Tensor) -> Home | None:
    return layout.home if (layout := layout_or_none(x)) else None


def mark_stages(module: nn.Module) -> None:
    """Number the parameters' stages, and hook the submodules that lie on one.

    Without the hooks, what a block does before its first weight would run on the stage before, and be sent as well.
    """
    for inner in module.modules():
        private.remove_hooks(inner, lambda hook: isinstance(getattr(hook, "__self__", None), _Hooks))
    number = 0
    for x in module.parameters():
        vars(x).pop("_stage", None)
        if (home := _home(x)) and len(home.indices) == 1:
            number = vars(x)["_stage"] = stage_in(x._value.layout, number).number  # type: ignore[attr-defined]
    _hook(module)


def _hook(module: nn.Module) -> None:
    numbers = {vars(x)["_stage"] for x in module.parameters() if "_stage" in vars(x)}
    home = common_home(map(_home, module.parameters()))
    if len(numbers) == 1 and home and home.indices and not isinstance(module, CONTAINERS):
        hooks = _Hooks(Stage(numbers.pop(), home))
        module.register_forward_pre_hook(hooks.enter, prepend=True)
        module.register_forward_hook(hooks.leave, always_call=True)
    for child in module.children() if numbers else ():  # an activation checkpoint may call one of these alone
        _hook(child)
