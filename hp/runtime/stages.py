"""Where an op runs when its operands have homes.

A *stage* is a home with a number, which counts along the model. A rank may have several stages, so its index alone
doesn't tell which of two tensors is the later. Every rank dispatches every op, and all choose alike:

1. An op runs where the tensor that it writes to is, and a view is where its base is.
2. A backward op runs where its forward op did.
3. A weight stays where it is. In a pipeline, a stage borrows one that is behind it instead.
4. Otherwise the op runs on the stage of the submodule that is being called, or else on its operands' latest.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.layout import Home, Layout, Mesh
from hp.layout.spec import common_home, covers
from hp.ops import table
from hp.ops.schema import Args, Kwargs, pack, results
from hp.runtime import aliasing, gradients
from hp.runtime.context import Outermost, on_behalf_of, state
from hp.runtime.runners import meshes
from hp.runtime.runners.call import Call, Run
from hp.runtime.tensor import ShardedTensor, wrap
from hp.runtime.value import Value, View

aten = torch.ops.aten
# These hand a gradient on, and autograd may run them for any node. They wait for an op that is worth a send.
_HANDING_ON = (aten.add.Tensor, aten.clone.default, aten._to_copy.default)


class Stage(NamedTuple):
    number: int
    home: Home


called: Outermost[Stage] = Outermost()  # that of the submodule which is being called, if it has just one


def stage_in(layout: Layout, earliest: int) -> Stage:
    """The first stage from that number on which has the layout's tensor."""
    assert layout.home
    (axis, indices), count = layout.home, layout.mesh.count([layout.home.axis])
    number = earliest + min((index - earliest) % count for index in indices)
    return Stage(number, Home(axis, (number % count,)))


def _number(value: Value) -> int:
    return stage_in(value.layout, 0).number if value.memory.stage is None else value.memory.stage


def _own(value: Value) -> Stage:
    return stage_in(value.layout, _number(value))


def _meets(value: Value, home: Home) -> bool:
    shared = common_home([value.layout.home, home])
    return bool(shared and shared.indices)


def _nearest_before(stage: Stage, home: Home, mesh: Mesh) -> Stage:
    count = mesh.count([home.axis])
    number = stage.number - (stage.number - home.nearest_before(stage.number, count)) % count
    return Stage(number, Home(home.axis, (number % count,)))


class Placing:
    """Runs a call of which some operand has a home. `first_run` is for when none has to be sent."""

    calls = 0  # of all, so far

    def __init__(self, call: Call, first_run: Callable[..., tuple[Any, Run]]) -> None:
        self.call, self.first_run = call, first_run
        self.run: Run | None = None
        self.groups = _items_by_home(call)
        self.never_sends = call.schema.is_view or (private.is_composite(call.op) and call.op not in table.RULES)
        self.never_sends |= any(layout.mesh is not call.mesh for layout in call.layouts)
        is_attention = call.schema.name.startswith("_scaled_dot_product")  # its seeds are for its backward alone
        self.may_give_scalars = not is_attention and bool(call.layouts[0].ndim or not call.schema.is_view)

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        Placing.calls += 1
        call = self.call
        if len(self.groups) > 1:
            return meshes.by_groups(call.schema, self.groups, args, kwargs)
        tensors = call.tensors(args, kwargs) if call.positions is None else [args[i] for i in call.positions]
        for x, value in zip(tensors, operands):
            if value.layout.home and "_is_param" in (attributes := vars(x)):
                value.memory.is_weight, value.memory.stage = True, attributes.get("_stage")
        node = None if torch.is_grad_enabled() else private.current_node()
        stage = self._stage([value for value in operands if value.layout.home], node)
        if torch.is_grad_enabled():
            gradients.note_stage(called.current() if call.schema.is_view else stage)
        if missing := self._missing(operands, stage):
            return call.again(args, kwargs, self._fetched(tensors, operands, missing, stage))
        if self.run:
            result = self.run(args, kwargs, operands)
        else:
            result, self.run = self.first_run(args, kwargs, operands)
        if call.written:
            return result
        of_weights = all(value.memory.is_weight for value in operands)
        for x in results(result) if stage and not self.never_sends else ():
            if isinstance(x, ShardedTensor) and x._value.layout.home and len(x._value.layout.home.indices) == 1:
                x._value.memory.stage = stage_in(x._value.layout, stage.number).number  # type: ignore[union-attr]
            if isinstance(x, ShardedTensor):
                x._value.memory.is_weight = of_weights
        is_read_alone = self.may_give_scalars and not state.inside and node is None
        return _with_scalars_everywhere(call, result) if is_read_alone else result

    def _stage(self, staged: list[Value], node: Any) -> Stage | None:
        """None if it runs on every rank. `node` is autograd's, in backward."""
        call, shared = self.call, self.call.home
        if not shared:
            return None
        weights = [value for value in staged if value.memory.is_weight]
        moving = [value for value in staged if not value.memory.is_weight]
        settled = [value for value in moving or weights if len(value.layout.home.indices) == 1]  # type: ignore[union-attr]
        last = (min if node else max)(settled or moving or weights, key=_number)
        if call.written or self.never_sends or (shared.indices and (not moving or (node and call.op in _HANDING_ON))):
            return Stage(_number(last), shared)
        known = gradients.stage_of(node) if node else called.current()
        if known and node:
            return known if len(known.home.indices) == 1 else _nearest_before(_own(last), known.home, call.mesh)
        stage = known or (Stage(_number(last), shared) if shared.indices else _own(last))
        for weight in weights:
            is_behind = known or _number(weight) < stage.number
            if not _meets(weight, stage.home) and not (state.pipelined and is_behind and not node):
                return stage_in(weight.layout, _number(weight) if weight.memory.stage is not None else stage.number)
        return stage

    def _missing(self, operands: list[Value], stage: Stage | None) -> dict[int, Layout]:
        """By position, the layouts in which operands must first come to the stage."""
        home, missing = stage and stage.home, {}
        for k, layout in enumerate(() if self.never_sends else self.call.layouts):
            if k in self.call.written:
                continue
            if not covers(layout.home, home):
                missing[k] = (layout.reduced.clear_of(home.axis) if home else layout.reduced).at(home)
            elif home and home.axis in layout.axes:
                missing[k] = layout.clear_of(home.axis)
        return missing

    def _fetched(
        self, tensors: list[Any], operands: list[Value], missing: dict[int, Layout], stage: Stage | None
    ) -> list[Any]:
        with on_behalf_of(self.call.op, self.call.layouts):
            for k, layout in missing.items():
                arrived = aliasing.moved_to(operands[k], layout)
                arrived.memory.vary(operands[k].memory.variation)
                if stage and arrived.memory is not operands[k].memory:
                    arrived.memory.stage = stage.number
                tensors[k] = wrap(arrived)
        return tensors


def _items_by_home(call: Call) -> list[list[int]]:
    """For an op on lists, such as an optimizer's: the positions in them, grouped by the homes of their tensors."""
    groups: dict[Any, list[int]] = {}
    for i, item in enumerate(zip(*meshes.lists_among(call.bound).values()) if meshes.is_on_lists(call.schema) else ()):
        groups.setdefault(tuple(x.layout.home for x in item if hasattr(x, "layout")), []).append(i)
    return list(groups.values())


def _with_scalars_everywhere(call: Call, result: Any) -> Any:
    """Outside a transform a 0-d tensor is sent to every rank at once, so that one rank alone may read it."""
    made, alike = results(result), dict[Layout, list[int]]()
    for k, x in enumerate(made):
        if isinstance(x, ShardedTensor) and x._value.layout.home and not x._value.layout.dims:
            alike.setdefault(x._value.layout, []).append(k)
    if not alike:
        return result
    with on_behalf_of(call.op, call.layouts, inside=True):
        for positions in alike.values():
            for k, x in zip(positions, _everywhere([made[k] for k in positions])):
                made[k] = x
    return pack(result, iter(made))


def _everywhere(scalars: Sequence[Any]) -> list[torch.Tensor]:
    """They travel together."""
    first = scalars[0]._value
    if isinstance(first, View):
        mirrors = [aliasing.mirror(x._value, first.layout.whole) for x in scalars]
        for mirror in mirrors:
            aliasing.refresh(mirror)
        return list(map(wrap, mirrors))
    joined = aten.stack.default(list(scalars))._value
    return list(map(aten.clone.default, wrap(aliasing.copy(joined, joined.layout.whole)).unbind()))
