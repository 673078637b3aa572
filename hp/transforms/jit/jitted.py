"""jit: trace once, then replay each rank's program with no dispatch."""

import collections
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

from hp import trees
from hp.compat import hugging_face, private
from hp.errors import ShardingError, user_line
from hp.layout import Mesh
from hp.runtime.adapters import flex
from hp.runtime.agreement import agree
from hp.runtime.agreement.ledger import Vote
from hp.runtime.backends import distributed
from hp.runtime.context import state
from hp.runtime.place import check_arguments_agree
from hp.runtime.tensor import layout_or_none
from hp.transforms.jit.arguments import Description, modes, named_leaves, signature
from hp.transforms.jit.eagerly import CALLS_A_PIPELINE, Obstacle, Setbacks, Unreplayable
from hp.transforms.jit.replayable_call import Replayable, prepare

MOST_TRACES, WARN_AT = 32, 8


def _summary(args: Any, kwargs: Any) -> dict[str, str]:
    def short(leaf: Any) -> str:
        if isinstance(leaf, BlockMask):  # its repr reads its tensors
            return f"BlockMask{leaf.shape}"
        return (
            f"{layout_or_none(leaf) or (leaf.dtype, tuple(leaf.shape))}"
            if isinstance(leaf, torch.Tensor)
            else repr(leaf)[:80]
        )

    return {path: short(leaf) for path, leaf in named_leaves(args, kwargs)}


def _opened(call: Any) -> Any:
    """Each batch has a new BlockMask, which as a static value would need a new trace."""
    return trees.map_with_specs(lambda leaf, _: flex.opened(leaf), call, None, "the arguments")


def _described(args: Any, kwargs: Any) -> tuple[Description, Any, Any]:
    given = Description((args, kwargs))
    if any(isinstance(item, BlockMask) for item in given.others):
        args, kwargs = _opened((args, kwargs))
        given = Description((args, kwargs))
    return given, args, kwargs


class Jitted:
    """What `jit` returns."""

    __wrapped__: Callable[..., Any]
    _calls_a_pipeline = False  # that replays nearly all of a step, and the optimizer is never replayed
    _refuses = True  # where a trace raises a ShardingError. Otherwise the call runs eagerly

    def __init__(self, fn: Callable[..., Any], compile: bool) -> None:
        if not callable(fn):
            raise ShardingError(f"hp.jit takes a function or a module, not {fn!r}. Pass its options by keyword.")
        functools.update_wrapper(self, fn, updated=())
        self._compile, self._count, self._checked = compile, 0, False
        self._traces: collections.OrderedDict[Any, list[tuple[list[Any], Replayable]]] = collections.OrderedDict()
        self._kept = 0  # traces, including those that were dropped since
        self._last: dict[str, str] = {}
        self._eager_checkpoints: dict[int, Obstacle] = {}
        self._cached_calls: dict[int, Jitted] = {}  # by a function's id, for its calls with a cache of transformers
        self._setbacks = Setbacks(getattr(fn, "__name__", type(fn).__name__))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """A jitted module still has its `parameters()`, `train()` and `state_dict()`."""
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.__wrapped__, name)
        if not isinstance(found, types.MethodType):
            return found
        if name == "generate" and hugging_face.is_model(self.__wrapped__) and not state.tracer:
            return hugging_face.generating(self.__wrapped__, self._call_with_a_cache, self._setbacks.tell)

        @functools.wraps(found)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = found(*args, **kwargs)
            return self if result is self.__wrapped__ else result  # `jit(model).eval()` is still jitted

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(module := vars(self).get("__wrapped__"), torch.nn.Module) and not name.startswith("_"):
            setattr(module, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> Any:
        """A copy traces for itself."""
        return Jitted, (self.__wrapped__, self._compile)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        eager = functools.partial(self.__wrapped__, *args, **kwargs)
        if state.tracer:
            return state.tracer.policy.call_jitted(eager, self._compile)
        if state.manual or private.in_functorch() or private.in_forward_ad():
            cause = "calls it under torch.func or shard_map, which must see each op"
            return self._run_eagerly(eager, Obstacle(user_line(), cause))
        if self._calls_a_pipeline:
            with state.set(compiles=self._compile):
                return eager()
        given, args, kwargs = _described(args, kwargs)
        if any(map(hugging_face.is_cache, given.others)):
            return self._call_with_a_cache(self.__wrapped__, *args, **kwargs)
        return self._replay(given, args, kwargs, eager)

    def _call_with_a_cache(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _opened((args, kwargs))
        return self._for_caches(fn)(*args, **kwargs)

    def _for_caches(self, fn: Callable[..., Any]) -> "Jitted":
        if id(fn) not in self._cached_calls:
            self._cached_calls[id(fn)] = hugging_face.cached_calls(fn, self._compile)
        return self._cached_calls[id(fn)]

    def _replay(self, given: Description, args: Any, kwargs: Any, eager: Callable[[], Any]) -> Any:
        """Replay a trace that fits the arguments, which may first have to be made, or else call `eager`."""
        if not self._checked or agree.always():
            self._check_ranks_agree(args, kwargs)
        key = (modes(), *given.key)
        found, change = self._find(key, given, args, kwargs)
        if private.has_saved_tensor_hooks():
            found = self._under_a_checkpoint(found, key, given, args, kwargs, change)
        found = found or self._trace_if_worth_it(key, given, args, kwargs, change)
        if isinstance(found, Obstacle) and found.cause == CALLS_A_PIPELINE:
            self._calls_a_pipeline = True
            with state.set(compiles=self._compile):
                return eager()
        if isinstance(found, Obstacle):
            with agree.ledger().running_eagerly(self._setbacks.name, f"{found.line} {found.cause}"):
                return self._run_eagerly(eager, found)
        inputs = found.inputs(given.tensors)
        if obstacle := found.obstacle_to(inputs):
            return self._run_eagerly(eager, obstacle)
        return found(inputs, eager)

    def _run_eagerly(self, eager: Callable[[], Any], obstacle: Obstacle) -> Any:
        """If the function raises, that says more than a warning would."""
        result = eager()
        self._setbacks.tell(obstacle)
        return result

    def program(self, *args: Any, **kwargs: Any) -> Replayable | Obstacle:
        """This process's program for these arguments, or why it has none. Print it."""
        given, args, kwargs = _described(args, kwargs)
        if any(map(hugging_face.is_cache, given.others)):
            return self._for_caches(self.__wrapped__).program(*args, **kwargs)
        key = (modes(), *given.key)
        if found := self._find(key, given, args, kwargs)[0]:
            return found
        replayable, undo = self._trace(given, args, kwargs, forgiving=False)
        undo()  # it is not kept: other ranks may not be here, and a write has yet to happen
        return replayable

    def _check_ranks_agree(self, args: Any, kwargs: Any) -> None:
        layouts = (layout for layout in map(layout_or_none, trees.tensors((args, kwargs))) if layout)
        mesh = getattr(self.__wrapped__, "__dict__", {}).get("mesh") or next((layout.mesh for layout in layouts), None)
        if isinstance(mesh, Mesh):
            check_arguments_agree(mesh, args, kwargs)
        self._checked = True

    def _find(self, key: Any, given: Description, args: Any, kwargs: Any) -> tuple[Any, str | None]:
        """A trace that still holds, or else what has changed since the nearest one."""
        try:
            traces = self._traces.get(key, ())
        except TypeError as error:
            raise ShardingError(
                f"hp.jit can't tell when {_unhashable(args, kwargs)} changes ({error}). Pass a tensor, "
                "or a value that can be hashed."
            ) from None
        change = None
        for facts, replayable in traces:
            if replayable.facts(given.tensors) == facts:
                if not (change := replayable.guard.change()):
                    self._traces.move_to_end(key)
                    return replayable, None
        return None, change

    def _trace(self, given: Description, args: Any, kwargs: Any, forgiving: bool = True) -> tuple[Any, Any]:
        """What `prepare` gives, or else an obstacle."""
        try:
            compile = self._compile and self._kept < MOST_TRACES
            return prepare(self.__wrapped__, (args, kwargs), given, compile, self._setbacks.tell)
        except Unreplayable as error:
            return error.obstacle, lambda: None
        except Exception as error:  # if it is the function's own, an eager run raises it too
            if (isinstance(error, ShardingError) and self._refuses) or not forgiving:
                raise
            return Obstacle.of(error), lambda: None

    def _under_a_checkpoint(
        self, found: Any, key: Any, given: Description, args: Any, kwargs: Any, change: str | None
    ) -> Replayable | Obstacle:
        """Backward repeats this call and expects the same saved tensors. So what once ran eagerly here always does."""
        if (kind := hash(tuple(given.key))) not in self._eager_checkpoints:
            found = found or self._trace_if_worth_it(key, given, args, kwargs, change, may_write=False)
            if not isinstance(found, Obstacle):
                return found
            self._eager_checkpoints[kind] = found
        return self._eager_checkpoints[kind]

    def _trace_if_worth_it(
        self, key: Any, given: Description, args: Any, kwargs: Any, change: str | None, may_write: bool = True
    ) -> Replayable | Obstacle:
        kind = hash((key, *signature(given.tensors, False)))
        setback = self._setbacks.of(kind)
        if setback.obstacle and not setback.worth_tracing:
            setback.calls += 1
            return setback.obstacle
        if not setback.calls:
            self._note_trace(_summary(args, kwargs), change)
        traced, undo = self._trace(given, args, kwargs)
        if isinstance(traced, Obstacle):
            setback.obstacle, setback.calls = traced, setback.calls + 1
            return traced
        # A first call may set something up. Its writes then stand, and its program runs once.
        mine = (
            Vote.REPLAY if not traced.write else Vote.ONCE if may_write and not setback.calls else Vote.RATHER_EAGERLY
        )
        alone = not traced.mesh or not agree.has_peers(traced.mesh)
        in_step = self._compile and traced.mesh is not None and distributed.uses_nccl(traced.mesh)
        verdict = mine if alone else agree.ledger().vote(self._setbacks.name, mine, needs_all=in_step)
        if verdict is None and in_step:
            undo()
            raise ShardingError(
                f"this rank traced {self._setbacks.name} again ({user_line()}), because of "
                f"{change or 'its arguments'}, but another replays it or has not come in time. With compile=True, "
                "NCCL needs all ranks to replay the same CUDA graphs. Move what differs between ranks out of the "
                "jitted function."
            )
        if mine == Vote.REPLAY and not verdict:
            self._setbacks.clear(kind)
            self._keep(key, given, traced)
        elif verdict is not None:  # otherwise other ranks are replaying, and only a program has their collectives
            setback.obstacle = traced.write or Obstacle(traced.line, "can't be replayed on another rank")
            setback.calls += 1
            if verdict > Vote.ONCE:
                undo()
                return setback.obstacle
        return traced

    def _keep(self, key: Any, given: Description, replayable: Replayable) -> None:
        facts, self._kept = replayable.facts(given.tensors), self._kept + 1
        if self._compile and self._kept == MOST_TRACES + 1:
            warnings.warn(
                f"hp.jit has compiled {self._setbacks.name} {MOST_TRACES} times, and replays further traces without "
                "compiling them, since a process can never free compiled code. Pad tensors to a few fixed shapes.",
                stacklevel=4,
            )
        self._traces[key] = [(facts, replayable), *self._traces.get(key, ())]
        self._traces.move_to_end(key)
        if sum(map(len, self._traces.values())) > MOST_TRACES:
            oldest = next(iter(self._traces))
            self._traces[oldest].pop()
            if not self._traces[oldest]:
                del self._traces[oldest]

    def _note_trace(self, summary: dict[str, str], cause: str | None) -> None:
        self._count += 1
        if self._count == WARN_AT:
            changed = [
                f"{_spelled(self.__wrapped__, path)} (was {self._last.get(path)}, now {now})"
                for path, now in summary.items()
                if self._last.get(path) != now
            ]
            warnings.warn(
                f"hp.jit has traced {getattr(self, '__name__', 'this module')} {WARN_AT} times, "
                "and keeps retracing because of "
                f"{', '.join(changed[:3]) or cause or 'a change of grad mode, autocast or strides'}. "
                "Pass a number that changes as a 0-d tensor, and pad tensors to a few fixed shapes.",
                stacklevel=4,
            )
        self._last = summary


def without_jit(node: Any) -> Any:
    """A jitted module is saved, loaded and planned as the module."""
    return node.__wrapped__ if isinstance(node, Jitted) and isinstance(node.__wrapped__, torch.nn.Module) else node


def _spelled(fn: Callable[..., Any], path: str) -> str:
    """A path such as `args[1]`, with the parameter's name where the function has one."""
    while hasattr(fn, "__wrapped__"):
        fn = fn.__wrapped__
    code = getattr(fn, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return next((f"{name!r}, {path}" for i, name in enumerate(names) if path.startswith(f"args[{i}]")), path)


def _unhashable(args: Any, kwargs: Any) -> str:
    return next((path for path, leaf in named_leaves(args, kwargs) if type(leaf).__hash__ is None), "an argument")


def jit(fn: Callable[..., Any] | None = None, *, compile: bool = False) -> Any:
    """Trace `fn` once for each set of layouts and static values, and from then on replay each rank's program.

    >>> mesh = hp.Mesh((2,), ("tp",))
    >>> @hp.jit
    ... @hp.shard(mesh, in_specs=(hp.P(None, "tp"), hp.P("tp")), out_specs=hp.P())
    ... def product(x, w):
    ...     return x @ w
    >>> product(torch.ones(1, 4), torch.ones(4, 2)).tolist()
    [[4.0, 4.0]]
    >>> "all_reduce" in str(product.program(torch.ones(1, 4), torch.ones(4, 2)))
    True

    `fn` is a `shard`ed function, a module, or any function of sharded tensors. The result is differentiable.
    It may also be a whole training step, which calls `.backward()` and steps an optimizer.
    compile: hand the program to Inductor, and on a GPU replay it as a CUDA graph.
    """
    return functools.partial(jit, compile=compile) if fn is None else Jitted(fn, compile)
