"""Tracing one call of a jitted function, and finding out whether a program can stand for it."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hp import trees
from hp.compat import private
from hp.errors import user_line
from hp.graph.graph import Symbol
from hp.graph.program import Var
from hp.runtime.tensor import ShardedTensor
from hp.transforms.jit import arguments, between_results
from hp.transforms.jit.arguments import Description, versions
from hp.transforms.jit.eagerly import Obstacle
from hp.transforms.jit.outputs import Outputs, template
from hp.transforms.jit.policy import JitPolicy

ASKS_IDENTITY = "may ask whether an argument is a tensor that it also holds"


@dataclasses.dataclass(frozen=True)
class Trace:
    policy: JitPolicy
    arguments: list[torch.Tensor]  # a stand-in for each distinct tensor among them
    made: list[torch.Tensor]  # the distinct tensors of its result
    symbols: list[Symbol]  # and theirs
    live: list[bool]  # for each of those, whether it requires grad
    bumped: list[int]  # the inputs whose version it raised
    rebuild: Callable[[Sequence[Any]], Any]  # the result, from tensors like `made`
    outputs: Outputs  # and those, from the program's outputs
    feeds: dict[int, list[int]]  # see `between_results`
    write: Obstacle | None  # to Python's state: the program then stands for this one call only

    def captured(self) -> list[torch.Tensor]:
        """By now: a backward may capture more."""
        return [x for x, _ in self.policy.tracer.captured.values()]

    def stand_ins(self) -> list[Any]:
        """For each argument and captured tensor: a value, or a plain tensor."""
        captured = (stand_in for _, stand_in in self.policy.tracer.captured.values())
        return [*(getattr(x, "_value", x) for x in self.arguments), *captured]

    def input_vars(self) -> list[list[Var]]:
        return [list(self.policy.tracer.symbol(item).shards) for item in self.stand_ins()]


class _NotLeaf(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.detach())
    backward = staticmethod(lambda ctx, grad: grad)


def first_line(fn: Callable[..., Any]) -> str:
    """Where `fn` is defined, for an obstacle that belongs to no one line of it."""
    inner = inspect.unwrap(fn)
    code = getattr(getattr(inner, "forward", inner), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()


def trace(policy: JitPolicy, fn: Callable[..., Any], call: Any, given: Description) -> Trace:
    """Raises `Unreplayable`, or the function's own error, unless a program can stand for the call."""
    tracer, watch, modes = policy.tracer, policy.watch, arguments.modes()
    paths = {id(leaf): path for path, leaf in arguments.named_leaves(*call)}
    for item in [fn, *given.beyond_the_key()]:
        watch.add(item, paths.get(id(item), "the function"))
    stand_ins = [_stand_in(policy, x) for x in given.tensors]
    with private.no_cast_cache(), tracer.active():
        inner = [new if x.is_leaf else _NotLeaf.apply(new) for x, new in zip(given.tensors, stand_ins)]
        counts, policy.stretches.arguments = versions(inner), inner
        policy.grads.know_arguments(given.tensors, inner)
        out = _run(policy, fn, call, dict(zip(map(id, given.tensors), inner)))
        rebuild, made = _results(policy, out)
        if not policy.is_step:
            _capture_leaves(policy, made)
        inputs = [*inner, *(x for x, _ in tracer.captured.values())]
        # Some writes leave the version alone, such as batch norm's to the statistics that its backward saves.
        pairs = zip([*counts, *tracer.stand_ins.versions.values()], versions(inputs))
        bumped = [i for i, (old, new) in enumerate(pairs) if old != new]
        outputs = Outputs(tracer, made, inputs)
        symbols = list(map(tracer.symbol, made))
        live = [x.requires_grad and position is None for x, position in zip(made, outputs.passed)]
        feeds = {} if policy.is_step else between_results.feeds(made, live)
        if policy.is_step:
            _end_step(policy, made, live)
    traced = Trace(policy, stand_ins, made, symbols, live, bumped, rebuild, outputs, feeds, policy.write())
    if any(getattr(slot, "container", None) is node for slot in watch.changed() for node in given.containers):
        policy.give_up("changes a container that is also an argument")
    if policy.observer.formats_a_tensor and (traced.write or any(type(leaf) is str for leaf in trees.leaves(out))):
        policy.give_up("turns a tensor into text")
    if arguments.modes() != modes:
        policy.give_up("changes grad mode, autocast or a default of torch's for its caller")
    _check_replayable(traced, given)
    return traced


def _capture_leaves(policy: JitPolicy, made: list[torch.Tensor]) -> None:
    with private.no_torch_function_at_all():
        leaves = policy.grads.leaves_behind([x.grad_fn for x in made if not policy.is_outer(x)])
    for leaf in leaves:
        policy.tracer.stand_ins.adopt(leaf)


def _end_step(policy: JitPolicy, made: list[torch.Tensor], live: list[bool]) -> None:
    if not all(policy.grads.is_spent(x) for x, is_live in zip(made, live) if is_live):
        policy.give_up("uses .grad or an optimizer, and returns a tensor that could still take a gradient")
    if any(x.retains_grad for x in made):
        policy.give_up("returns a tensor that keeps its gradient")
    policy.check_deferred_calls()
    policy.stretches.cut(None, results=made)


def _stand_in(policy: JitPolicy, x: torch.Tensor) -> torch.Tensor:
    if type(x) not in arguments.USUAL_TENSORS:
        policy.give_up(f"is given a {type(x).__name__}, whose class may change what any op does")
    if x.is_conj() or x.is_neg():
        policy.give_up("is given a lazy conjugate or negation")
    # In inference mode, torch can't cast a view of a normal stand-in. A sharded one's ops never meet that.
    with torch.inference_mode(torch.is_inference_mode_enabled() and type(x) is torch.Tensor and x.is_inference()):
        new = policy.tracer.stand_ins.of(x)
    if arguments.is_parameter(x):
        vars(new)["_is_param"] = True
    return new


def _run(policy: JitPolicy, fn: Callable[..., Any], call: Any, inner: dict[int, torch.Tensor]) -> Any:
    """`inner` has the tensor to pass for each one of the call, by its id."""
    for x in inner.values():
        vars(x)["is_argument"] = True
    histories = [x.grad_fn for x in inner.values()]
    args, kwargs = arguments.replaced(call, lambda x: inner[id(x)])
    before = Description((args, kwargs))
    with policy.guarding():
        out = policy.observed(functools.partial(fn, *args, **kwargs))
    if not Description((args, kwargs)).same_as(before):
        policy.give_up("changes a container or an attribute of an argument")
    if any(x.grad_fn is not old and x.requires_grad for x, old in zip(inner.values(), histories)):
        policy.give_up("writes differentiably to an argument")
    return out


def _results(policy: JitPolicy, out: Any) -> tuple[Callable[[Sequence[Any]], Any], list[torch.Tensor]]:
    found: dict[int, torch.Tensor] = {}
    rebuild = template(out, found, policy.watch.knows)
    hidden = any(id(x) not in found for x in policy.watch.new_tensors(out))
    lazy = (leaf for leaf in trees.leaves(out) if isinstance(leaf, types.FunctionType | Iterator))
    if hidden or not all(map(policy.watch.knows, lazy)):
        policy.give_up("returns a function, an iterator, or an object that hides a tensor")
    if any(arguments.attributes(x) for x in found.values() if not policy.is_outer(x)):
        policy.give_up("returns a tensor to which it has given an attribute")
    for x in found.values():
        policy.tracer.stand_ins.adopt(x)
    return rebuild, list(found.values())


def _check_replayable(traced: Trace, given: Description) -> None:
    """Autograd's account of writes, aliases and hooks that cross the call's boundary can't be replayed."""
    policy, captured = traced.policy, traced.captured()
    watch, tracer = policy.watch, policy.tracer
    live = [x for x, is_live in zip(traced.made, traced.live) if is_live and not policy.is_step]
    touched = {storage for node in tracer.nodes for kernel in node.kernels for storage in kernel.writes}
    touched.update(var.storage for var in traced.outputs.vars)
    obstacles = {
        "uses a tensor from outside that requires grad and is no leaf": any(
            x.requires_grad and not x.is_leaf for x in captured
        ),
        "returns a view of an input, with a gradient": live and traced.outputs.alias_inputs,
        "returns a view of another result, with a gradient": len({id(private.base_of(x)) for x in live}) < len(live),
        "returns a plain tensor and another that is computed from it, with gradients": any(
            not isinstance(traced.made[k], ShardedTensor) for k in traced.feeds
        ),
        "returns a tensor that keeps its gradient": any(x.retains_grad for x in live),
        ASKS_IDENTITY: watch.compares_identity and any(id(x) in watch.tensors for x in given.tensors),
        "writes to, or returns, a NumPy array's memory": watch.has_arrays and tracer.stand_ins.borrowed & touched,
        "computes with a generator's state": any(map(policy.seeds.is_token, captured)),
    }
    for cause, applies in obstacles.items():
        if applies:
            policy.give_up(cause)
