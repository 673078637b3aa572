"""The first call of its kind: choose a runner, and put around it what this kind of call needs besides.

Each concern is a function that takes a `Run` and returns one. It returns the same if the call doesn't concern it, so
a later call pays only for what it needs.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat import patches, private
from hp.layout import Layout
from hp.ops import homes, table
from hp.ops.factors import Plan, Steps
from hp.ops.schema import Args, Kwargs, results
from hp.runtime import gradients, pending
from hp.runtime.agreement import agree
from hp.runtime.context import on_behalf_of, state
from hp.runtime.fsdp.weights import following_weights
from hp.runtime.routed import staying_with_experts
from hp.runtime.runners import meshes, views
from hp.runtime.runners.call import Call, Run
from hp.runtime.runners.planned import Planned
from hp.runtime.runners.stepwise import Stepwise
from hp.runtime.runners.whole import OnWhole
from hp.runtime.stages import Placing
from hp.runtime.value import Plain, Value

in_shard_map: Any = None  # gives the runner for its values, which `hp/wiring.py` supplies


def first_run(
    call: Call, forward: Sequence[Layout], args: Args, kwargs: Kwargs, operands: list[Value]
) -> tuple[Any, Run]:
    """The result, and what runs later calls. Those go a quicker way, since this one checks the plan."""
    if any(operand.device.type not in ("cpu", "meta") for operand in call.operands):
        patches.run_backward_in_calling_thread()
    if not any(layout.home for layout in call.layouts) or call.schema.reshapes_self:
        return _first_run_here(call, forward, args, kwargs, operands)
    placing = Placing(call, functools.partial(_first_run_here, call, forward))
    return placing(args, kwargs, operands), placing


def _first_run_here(
    call: Call, forward: Sequence[Layout], args: Args, kwargs: Kwargs, operands: list[Value]
) -> tuple[Any, Run]:
    runner, how = _choose(call, forward, args, kwargs)

    def complete(run: Run) -> Run:
        if not call.in_shard_map:
            run = following_weights(call, how, run)
            run = pending.passing_on(call, how, run)
            run = staying_with_experts(call, how, run)
            run = gradients.scattering_early(call, how, run)
            run = pending.settling_scalars(call, how, run)
        run = _checking_agreement(call, operands, _item_by_item(call, run))
        return gradients.leaving_hints(call, how, run)

    result = complete(_with_lazy_signs(runner))(args, kwargs, operands)
    tensors: list[Any] = [*call.layouts, *(x for x in results(result) if isinstance(x, torch.Tensor))]
    if call.op.namespace != "aten" or any(x.dtype.is_complex for x in tensors):
        return result, complete(_with_lazy_signs(runner))
    return result, complete(runner.quickest(args, kwargs) if isinstance(runner, Planned | OnWhole) else runner)


def _choose(call: Call, forward: Sequence[Layout], args: Args, kwargs: Kwargs) -> tuple[Run, Plan | Steps | None]:
    """The runner, and what the planner said, if it was asked."""
    if any(layout.mesh is not call.mesh for layout in call.layouts):
        return meshes.across(call.schema, args, kwargs), None
    if call.schema.reshapes_self and not private.is_composite(call.op):
        return views.Reshaping(call.schema), None
    if call.in_shard_map and (not private.is_composite(call.op) or _has_a_rule_for_splits(call)):
        return in_shard_map(call), None
    if call.op is torch.ops.aten.as_strided.default:
        return views.as_strided, None
    with private.no_modes():  # a rule may try things on tensors of its own
        how, outs = homes.decide(call.op, call.bound, forward, call.home)
    if isinstance(how, Plan):
        return (views.Viewing if call.schema.is_view else Planned)(call, how, outs), how
    return (Stepwise(call, how, outs) if how else OnWhole(call)), how


def _has_a_rule_for_splits(call: Call) -> bool:
    return call.op in table.RULES and any(layout.automatic.axes for layout in call.layouts)


def _with_lazy_signs(run: Run) -> Run:
    def signed(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        with private.lazy_signs():
            return run(args, kwargs, operands)

    return signed


def _item_by_item(call: Call, run: Run) -> Run:
    """A `_foreach_` write keeps torch's order if it would work on a copy of a tensor that may alias another."""
    schema = call.schema
    if not schema.writes_lists:
        return run

    def writing(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        if not state.op:
            schema.count_versions(args, kwargs)
        several = len(args[0]) > 1 and all(len(item) == len(args[0]) for item in args if type(item) is list)
        if not several or not any(value.memory.link or value.operand.layout.owners for value in operands):
            return run(args, kwargs, operands)
        with on_behalf_of(call.op, call.layouts, inside=True):
            return meshes.by_groups(schema, [[i] for i in range(len(args[0]))], args, kwargs)

    return writing


def _checking_agreement(call: Call, operands: list[Value], run: Run) -> Run:
    """Ranks must agree on the generator, and on each plain operand but one that only receives a result."""
    is_split = any(layout.split_axes for layout in call.layouts)
    is_shared_out = torch.Tag.pointwise in call.op.tags and any(layout.axes for layout in call.layouts)
    unread = set(call.written) - ({0} if is_shared_out and call.schema.name != "copy_" else set())
    plain = [k for k, value in enumerate(operands) if type(value) is Plain and k not in unread]
    if call.mesh.backend != "distributed" or not (plain or call.draws):
        return run
    subject = f"a plain operand of {call.op}"

    def noting(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        if plain and not state.op:
            agree.note_plain(call.mesh, subject, [operands[k].shards[0] for k in plain])
        if call.draws:
            agree.note_draw(call.mesh, call.op, call.schema.bind(args, kwargs).get("generator"), is_split)
        return run(args, kwargs, operands)

    return noting
