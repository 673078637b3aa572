"""pipeline."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError
from hp.runtime.context import state
from hp.runtime.gradients import no_sync
from hp.runtime.stages import Placing
from hp.transforms.explaining import Explaining
from hp.transforms.jit.arguments import Description, modes
from hp.transforms.jit.eagerly import Obstacle, Unreplayable
from hp.transforms.jit.jitted import MOST_TRACES, Jitted
from hp.transforms.jit.trace import first_line
from hp.transforms.pipeline import ending
from hp.transforms.pipeline.explaining import explained
from hp.transforms.pipeline.microbatch import NO_STAGES, Unpipelinable, check_result
from hp.transforms.pipeline.replayable import ReplayablePipeline, Traced, traced_microbatch
from hp.transforms.pipeline.schedules import SCHEDULES
from hp.transforms.pipeline.step import Step

_WARNING = (
    "hp.pipeline runs {name} as a plain loop, since {line} {cause}. The result is right, but the stages take turns."
)


class Pipeline(Jitted):
    """What `pipeline` returns. To jit's cache of traces, it is a function of the list of microbatches."""

    def __init__(self, fn: Callable[..., Any], schedule: str, refuses: bool = True) -> None:
        if not callable(fn):
            raise ShardingError(f"hp.pipeline takes a function, not {fn!r}. Pass its options by keyword.")
        super().__init__(fn, compile=False)
        self._schedule, self._refuses, self._setbacks.warning = schedule, refuses, _WARNING
        self._summing = Jitted(ending.summing_gradients, compile=False)
        self._kinds: collections.deque[tuple[Any, list[Any], Traced]] = collections.deque(maxlen=MOST_TRACES)
        self._may_have_stages = True

    def __reduce__(self) -> Any:
        return Pipeline, (self.__wrapped__, self._schedule)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Each object gets its own, around the bound method."""
        if instance is None:
            return self
        bound = Pipeline(self.__wrapped__.__get__(instance), self._schedule)
        return vars(instance).setdefault(self.__name__, bound)

    def __call__(self, microbatches: Iterable[Any]) -> torch.Tensor:  # type: ignore[override]
        micros = _listed(microbatches)
        if not micros:
            return torch.empty(0)
        schedule, loop = self._schedule if torch.is_grad_enabled() else None, functools.partial(self._loop, micros)
        if state.tracer and isinstance(policy := state.tracer.policy, Explaining):
            found = explained(policy, self.__wrapped__, micros, schedule, self._summing)
            return loop() if found is None else found
        if state.tracer or state.manual or private.in_functorch() or not self._may_have_stages:
            return loop()
        given = Description(((micros,), {}))
        if odd := [item for item in given.others if type(item).__hash__ is None]:
            cause = f"is given a {type(odd[0]).__name__}, and can't tell when that changes"
            return self._run_eagerly(loop, Obstacle(first_line(self.__wrapped__), cause))
        given.key.append(state.compiles)
        return self._replay(given, (micros,), {}, loop)

    def _loop(self, micros: list[Any]) -> torch.Tensor:
        results, placed = [], Placing.calls
        for k, micro in enumerate(micros):
            with no_sync() if k + 1 < len(micros) else contextlib.nullcontext():
                check_result(out := self.__wrapped__(micro))
                if not state.tracer:
                    self._may_have_stages = Placing.calls != placed
                elif Placing.calls != placed:
                    state.tracer.policy.meets_a_pipeline()
                if torch.is_grad_enabled():
                    out.backward()
            results.append(out.detach())
        return ending.stacked(results)

    def _trace(self, given: Description, args: Any, kwargs: Any, forgiving: bool = True) -> tuple[Any, Any]:
        traces, writing = list[Traced](), list[Traced]()
        owns = [Description(((micro,), {})) for micro in args[0]]

        def undo() -> None:
            for traced in reversed(writing):
                traced.undo()

        try:
            for micro, own in zip(args[0], owns):
                traces.append(traced := self._kind_of(micro, own))
                if traced.write:  # a first call may set something up. Two that write are a habit
                    writing.append(traced)
                    if len(writing) > 1:
                        raise Unreplayable(traced.write)
            schedule = self._schedule if torch.is_grad_enabled() else None
            step = Step([traced.split for traced in traces], schedule, state.compiles)
        except BaseException as error:
            undo()
            if isinstance(error, Unpipelinable):
                return Obstacle(error.line, error.cause), lambda: None
            if isinstance(error, ShardingError) and not self._refuses:
                return Obstacle(first_line(self.__wrapped__), f"is refused ({error})"), lambda: None
            if not isinstance(error, Unreplayable):
                raise
            return error.obstacle, lambda: None
        position = {id(x): i for i, x in enumerate(given.tensors)}
        places = [[position[id(x)] for x in own.tensors] for own in owns]
        return ReplayablePipeline(step, traces, places, self._summing), undo

    def _kind_of(self, micro: Any, given: Description) -> Traced:
        key = modes(), *given.key
        for known, facts, traced in self._kinds:
            if known == key and traced.facts(given.tensors) == facts and not traced.guard.change():
                return traced
        traced = traced_microbatch(self.__wrapped__, micro, given)
        if not traced.write:
            self._kinds.appendleft((key, traced.facts(given.tensors), traced))
        return traced

    def _run_eagerly(self, eager: Callable[[], Any], obstacle: Obstacle) -> Any:
        """Without stages, the loop is all that there is to do."""
        result = eager()
        if self._may_have_stages and obstacle.cause != NO_STAGES:
            self._setbacks.tell(obstacle)
        return result


def _listed(microbatches: Any) -> list[Any]:
    if isinstance(microbatches, collections.abc.Mapping | str) or not isinstance(microbatches, Iterable):
        raise ShardingError(
            f"a pipeline takes a list of microbatches, not a {type(microbatches).__name__}. "
            "Cut the batch into several of that form, and pass the list."
        )
    return list(microbatches)


def pipeline(fn: Callable[..., Any] | None = None, *, schedule: str = "1f1b") -> Any:
    """`pipeline(fn)(micros)` does `for micro in micros: fn(micro).backward()`, with all stages at work at once.

    >>> model, mesh = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)), hp.Mesh((2,), ("pp",))
    >>> _ = hp.distribute_module(model, mesh, hp.stages(model, mesh, "pp"))
    >>> losses = hp.pipeline(lambda x: model(x).sum())(torch.ones(6, 4).chunk(3))
    >>> losses.shape, hp.layout_of(model[1].bias.grad), model[1].bias.grad.tolist()
    (torch.Size([3]), f32[1]{on pp=1}, [6.0])

    It returns the losses, which any rank may read. Under `no_grad` it runs forward only, and stacks what `fn` returns.
    schedule: "gpipe", "1f1b" or "zero_bubble". With several stages a rank, each is interleaved.
    """
    if not isinstance(schedule, str) or schedule not in SCHEDULES:
        raise ShardingError(f"{schedule!r} is not a schedule. Give one of {', '.join(map(repr, SCHEDULES))}.")
    return functools.partial(pipeline, schedule=schedule) if fn is None else Pipeline(fn, schedule)
