"""The policy of jit. What a replay would drop or freeze, it refuses, or leaves to an eager run."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from hp.compat import private
from hp.errors import TORCH_FOLDER, ShardingError, user_line
from hp.graph.tracer import Tracer
from hp.ops.schema import results, schema_of
from hp.runtime.context import state
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import ShardedTensor, unwrap
from hp.runtime.tracing import Policy
from hp.transforms.jit.arguments import autocasts
from hp.transforms.jit.eagerly import CALLS_A_PIPELINE, Obstacle, Unreplayable
from hp.transforms.jit.python_state.observer import Observer
from hp.transforms.jit.python_state.slots import Slot, same
from hp.transforms.jit.python_state.watch import Watch
from hp.transforms.jit.seeds import Seeds
from hp.transforms.jit.step.deferred import Deferred
from hp.transforms.jit.step.grads import Grads
from hp.transforms.jit.step.stretches import Stretches
from hp.transforms.updaters import watching_updaters

REQUEST = Request("hp.jit")
_Tensor: Any = torch.Tensor
_BACKWARD = (_Tensor.backward, torch.autograd.backward)
# torch functions, by what they do without going through dispatch.
_READ_VALUES = ("tolist", "numpy")
_READ_A_NUMBER = ("__float__", "__int__", "__index__", "__complex__")
_READ_MEMORY = ("__array__", "__dlpack__", "data_ptr", "__reduce_ex__", "apply_", "map_", "map2_")
_READ_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__")
_CHANGE_AUTOGRAD = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "detach_")
_DISTRIBUTIONS = os.path.join(TORCH_FOLDER, "distributions", "")


def _has_listed_tensor(item: Any, listed: bool = False) -> bool:
    if isinstance(item, list | tuple):
        return any(_has_listed_tensor(inner, True) for inner in item)
    return listed and isinstance(item, torch.Tensor)


def _check_support(valid: torch.Tensor, line: str) -> None:
    if not valid:
        raise ValueError(f"a distribution's parameter or value is outside its support ({line}).")


def _check_assertion(valid: torch.Tensor, line: str) -> None:
    if not valid:
        raise RuntimeError(f"a check of a tensor's values has failed ({line}). Run without hp.jit for its message.")


class _Calls(TorchFunctionMode):
    """Looks at the torch functions that dispatch would not see."""

    def __init__(self, policy: "JitPolicy") -> None:
        super().__init__()
        self.policy = policy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.policy.tracer.open:
            return func(*args, **kwargs)
        if func in _BACKWARD:
            return self._backward(func, *args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "_is_all_true" and _is_called_by_distributions() and not private.in_functorch():
            return self.policy.check_at_replay(_check_support, func(*args))
        if name == "_is_all_true" and private.is_asserting() and not private.in_functorch():
            self.policy.check_at_replay(_check_assertion, func(*args))
            return SimpleNamespace(item=lambda: True)
        if name in _READ_LISTS:
            self._check_lists(name, [*args, *kwargs.values()])
        elif name in ("__get__", "__set__"):
            field = getattr(func.__self__, "__name__", "")
            if field == "grad" and self.policy.is_outer(args[0]):
                return func(self.policy.use_grad(args[0], reads=name == "__get__"), *args[1:])
            if field == "data" and name == "__set__" and self.policy.is_same(*args):  # as after `p.data -= step`
                return None
            self._check_field(field, name == "__set__", *args)
        elif args and isinstance(args[0], torch.Tensor):
            self._check_method(name, *args, **kwargs)
        return func(*args, **kwargs)

    def _backward(self, func: Any, roots: Any, grads: Any = None, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(("retain_graph", "create_graph"), args)) | kwargs
        ends = [roots] if isinstance(roots, torch.autograd.graph.GradientEdge) else roots
        ends = list(ends) if isinstance(ends, list | tuple) else [ends]
        self.policy.grads.before_backward(ends, bool(options.get("retain_graph") or options.get("create_graph")))
        with torch.autograd.set_multithreading_enabled(False):  # the observer sees this thread only
            # A sharded tensor's own method keeps the overrides on.
            backward = type(roots).backward if func is _Tensor.backward else func
            backward(roots, *([] if grads is None and not args else [grads]), *args, **kwargs)

    def _check_lists(self, name: str, args: list[Any]) -> None:
        if name.endswith("item__"):  # the index's own tuple is no list of numbers
            args = [*(args[1] if isinstance(args[1], tuple) else [args[1]]), *args[2:]]
        if any(map(_has_listed_tensor, args)):
            self.policy.cannot_replay("makes a tensor from a list of tensors, where torch.stack would be traced")

    def _check_field(self, field: str, assigns: bool, x: torch.Tensor, new: Any = None) -> None:
        policy = self.policy
        if assigns and field == "data":
            raise ShardingError(
                f"{user_line()} assigns to a tensor's .data, which hp.jit's replay would silently drop. "
                "Write in place with copy_, or return the new value."
            )
        if field == "requires_grad" and assigns and policy.is_outer(x) and x.requires_grad != new:
            policy.cannot_replay("changes requires_grad on a tensor from outside")

    def _check_method(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        policy, x = self.policy, args[0]
        reads = name in _READ_VALUES or (name in _READ_A_NUMBER and not private.is_wrapped(x))
        if reads and not isinstance(x, ShardedTensor) and (policy.is_outer(x) or getattr(x, "constant", None) is None):
            raise policy.needs_data("reads a tensor's values")
        if name in _READ_MEMORY:
            policy.cannot_replay(f"reads a tensor's memory, through {name}")
        if name == "requires_grad_":
            self._check_field("requires_grad", True, x, [*args[1:], *kwargs.values(), True][0])
        if name in _CHANGE_AUTOGRAD and policy.is_outer(x) and not hasattr(args[-1], "keeps_layout"):
            policy.cannot_replay(f"calls {name} on a tensor from outside")


def _is_called_by_distributions() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename != user_line().rpartition(":")[0]:
        if frame.f_code.co_filename.startswith(_DISTRIBUTIONS):
            return True
        frame = frame.f_back
    return False


def _modes_of_a_step() -> Any:
    """Those that a deferred call could tell from its caller's."""
    return autocasts(), torch.is_inference_mode_enabled(), state.allowed, private.current_node()


class JitPolicy(Policy):
    name = "hp.jit"

    def __init__(self, line: str) -> None:
        self.line = line  # of the function, for an obstacle that belongs to no one line of it
        self.obstacle: Obstacle | None = None  # the first, even if the function caught the exception
        self.tracer = Tracer(self)
        self.watch = Watch(self.cannot_replay)
        self.seeds = Seeds(self.tracer.effect, self.cannot_replay)
        self.observer = Observer(self.watch, self.seeds, self.cannot_replay)
        self.grads = Grads(self.tracer.stand_ins, self.cannot_replay)
        self.stretches = Stretches(self.tracer, self.grads)
        self.deferred = Deferred(self.watch, self.grads, self._cut)
        self._writes_at_cuts: list[list[Any]] = []
        self._modes: Any = None  # the caller's, while the function itself runs

    @property
    def is_step(self) -> bool:
        return bool(self.grads.has_run_backward or self.grads.owners or self.stretches.closed)

    def use_grad(self, x: torch.Tensor, reads: bool) -> torch.Tensor:
        with self.outside_users_code():
            return self.grads.use(x, reads)

    def _cut(self, call: Any, updated: Sequence[torch.Tensor]) -> None:
        if self._modes != _modes_of_a_step():
            self.cannot_replay(f"calls {call} in a backward pass, or under an autocast or a strict=True of its own")
        with self.outside_users_code():
            self.stretches.cut(call, updated)
            self._writes_at_cuts.append(self._writes())

    def _writes(self) -> list[Any]:
        """What the function has changed of Python's state so far, and to what."""
        slots = filter(self.watch.is_write, self.watch.changed())
        return [item for slot in slots for item in (slot, *slot.held())]

    def check_deferred_calls(self) -> None:
        """After the function has returned. A replay makes them on Python's state as it is now."""
        self.deferred.check_unseen()
        now = self._writes() if self._writes_at_cuts else []
        for then in self._writes_at_cuts:
            if len(then) != len(now) or not all(map(same, then, now)):
                slot = next(item for item in (*then, *now) if isinstance(item, Slot))
                self.give_up(f"changes {slot.change() or slot.name!r} around an optimizer's step")

    def is_same(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        """Whether two tensors show the same memory alike."""
        first, second = self.tracer.symbol(a), self.tracer.symbol(b)
        return (first.operand, first.buffers, first.shards) == (second.operand, second.buffers, second.shards)

    def is_outer(self, x: torch.Tensor) -> bool:
        return not private.is_wrapped(x) and self.tracer.stand_ins.is_input(x)

    def attribute(self, owner: Any, name: str) -> Any:
        with self.outside_users_code():
            return self.deferred.get(owner, name)

    def before_assigning(self, owner: Any, name: str) -> None:
        self.deferred.set(owner, name)

    def outside_users_code(self) -> contextlib.AbstractContextManager[None]:
        return self.observer.paused()

    def observed(self, run: Callable[[], Any]) -> Any:
        """Run some of the user's code."""
        try:
            with watching_updaters():
                result = self.observer.run(run)
        finally:
            self.seeds.put_back()
        if self.obstacle:
            raise Unreplayable(self.obstacle)
        return result

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        def no_step(*_: Any) -> None:
            if state.tracer is self.tracer:
                self.cannot_replay("steps an optimizer that it has made itself, or by a method that it was handed")

        self._modes = _modes_of_a_step()
        with register_optimizer_step_pre_hook(no_step), _Calls(self):
            yield
        self._modes = None

    # Obstacles

    def cannot_replay(self, cause: str, line: str | None = None) -> NoReturn:
        self.obstacle = Obstacle(line or user_line(), cause)
        raise Unreplayable(self.obstacle)

    def give_up(self, cause: str) -> NoReturn:
        self.cannot_replay(cause, self.line)

    def meets_a_pipeline(self) -> None:
        self.give_up(CALLS_A_PIPELINE)

    def inexact(self, cause: str) -> None:
        self.cannot_replay(cause)

    def needs_data(self, what: str) -> ShardingError:
        if _is_called_by_distributions():  # the user has no way to write that code otherwise
            self.cannot_replay(f"uses a distribution that {what}")
        self.obstacle = Obstacle(user_line(), f"{what}, and catches the error")
        return super().needs_data(what)

    def check_at_replay(self, check: Callable[..., None], valid: torch.Tensor) -> bool:
        """Distributions and assertions validate with a branch on data. Take it as passed, and check it later."""
        self.tracer.effect(check, self.tracer.stand_ins.adopt(move(valid, None, REQUEST)), user_line())
        return True

    def check(self, op: Any, args: Any, kwargs: Any) -> None:
        if self.tracer.open:
            return
        if type(node := private.current_node()) is private.AccumulateGrad:
            self.grads.check_expected(node.variable)
        if op.namespace == "c10d":
            self.cannot_replay("calls torch.distributed")
        if op.namespace == "aten" and schema_of(op).name.endswith("_") and torch.is_grad_enabled():
            self._check_history(results(args[0]), results(args))

    def _check_history(self, written: Sequence[Any], operands: Sequence[Any]) -> None:
        """Autograd is about to give a real tensor a history, which would be made of traced ones."""
        with private.no_torch_function_at_all():
            real = [x for x in written if isinstance(x, torch.Tensor) and self._is_real(private.base_of(x))]
            if real and any(isinstance(x, torch.Tensor) and x.requires_grad for x in operands):
                self.cannot_replay("writes differentiably to a tensor from outside")

    def _is_real(self, x: torch.Tensor) -> bool:
        return id(x) in self.tracer.captured or not self.tracer.stand_ins.owns(x)

    # What the function did to Python's state

    def write(self) -> Obstacle | None:
        """Its first write to an attribute, item or global. One that stores a traced tensor can't even stand once."""
        changed = self.watch.changed()
        for slot in filter(self._leaks, changed):
            self.cannot_replay(f"stores a tensor in {slot.change()!r}", self.watch.line_of(slot) or self.line)
        for slot in filter(self.watch.is_write, changed):
            anothers = self.watch.is_anothers(slot, self.observer.called)
            cause = (
                f"uses {slot.change()!r}, which another thread changes" if anothers else f"changes {slot.change()!r}"
            )
            return Obstacle(self.watch.line_of(slot) or self.line, cause)
        return None

    def _leaks(self, slot: Slot) -> bool:
        tensors = (unwrap(x)[0] for x in self.watch.new_tensors(list(slot.held())))
        return any(not self._is_real(x) or self.seeds.is_token(x) for x in tensors)

    def undo(self) -> None:
        """Put back what the function changed, for a call that is abandoned or that starts again eagerly."""
        for slot in self.watch.changed():
            if self._leaks(slot) or self.watch.is_ours(slot, self.observer.called):
                slot.put_back()
