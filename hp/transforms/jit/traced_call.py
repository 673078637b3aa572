"""One trace of a function, ready to replay, with its backward."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from hp import trees
from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.graph import executors
from hp.graph.lowering import simplify
from hp.graph.program import Program, Var
from hp.runtime import value as values
from hp.runtime.agreement import replicas
from hp.runtime.context import state
from hp.runtime.reshard import move
from hp.runtime.tensor import ShardedTensor, layout_or_none, wrap
from hp.transforms.jit import arguments, between_results
from hp.transforms.jit.arguments import Description, shards_of
from hp.transforms.jit.autograd_node import REQUEST, Call, versions
from hp.transforms.jit.eagerly import Obstacle, Unreplayable
from hp.transforms.jit.outputs import Outputs, template
from hp.transforms.jit.plain_sources import plain_sources
from hp.transforms.jit.policy import JitTracer
from hp.transforms.jit.replay import Replay

Mask = tuple[bool, ...]  # for each result, whether it gets a gradient
_ASKS_IDENTITY = "may ask whether an argument is a tensor that it also holds"


class _NotLeaf(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.detach())
    backward = staticmethod(lambda ctx, grad: grad)


@contextlib.contextmanager
def no_cast_cache() -> Iterator[None]:
    """Autocast's cached weights would be traced as constants, and traced ones would leak out."""
    before = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(before)


def _first_line(fn: Callable[..., Any]) -> str:
    """Where `fn` is defined, for an obstacle that belongs to no one line of it."""
    inner = inspect.unwrap(fn)
    code = getattr(getattr(inner, "forward", inner), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()


class Staged:
    """`inputs` are the distinct tensors among the arguments, and then those that the function captured.

    Making one raises `Unreplayable`, or the function's own error, unless its program can stand for the call.
    Python's state is then as it was before.
    """

    def __init__(self, fn: Any, call: Any, given: Description, compile: bool, on_rerun: Callable[..., None]) -> None:
        self.tracer = tracer = JitTracer()
        self.compile, self.line, self.on_rerun = compile, _first_line(fn), on_rerun
        self.autocast = [(d, torch.get_autocast_dtype(d), torch.is_autocast_enabled(d)) for d in ("cpu", "cuda")]
        self.backwards: dict[tuple[Mask, Any], Any] = {}  # also by the autocast under which backward is called
        self.backward_runs_python = False  # such as a hook, or an autograd.Function of the user's
        self._tracing = threading.RLock()
        self.write: Obstacle | None = None  # to Python's state: the program then stands for this one call only
        try:
            self._trace(fn, call, given)
            self._check_replayable(given)
            self._finish()
        except BaseException:
            tracer.undo()
            raise
        finally:
            private.set_versions([x for x, _ in tracer.captured.values()], list(tracer.versions.values()))
            tracer.forget_arguments()

    def _give_up(self, cause: str) -> NoReturn:
        self.tracer.cannot_replay(cause, self.line)

    def _stand_in(self, x: torch.Tensor) -> torch.Tensor:
        tracer = self.tracer
        if type(x) not in arguments.USUAL_TENSORS:
            self._give_up(f"is given a {type(x).__name__}, whose class may change what any op does")
        if x.is_conj() or x.is_neg():
            self._give_up("is given a lazy conjugate or negation")
        with torch.inference_mode(False):
            new = wrap(tracer.twin(x._value)) if isinstance(x, ShardedTensor) else tracer.fake(x)
        new.requires_grad = x.requires_grad
        vars(new).update({"is_argument": True} | ({"_is_param": True} if arguments.is_parameter(x) else {}))
        return new

    def _trace(self, fn: Callable[..., Any], call: Any, given: Description) -> None:
        tracer, watch, modes = self.tracer, self.tracer.watch, arguments.modes()
        paths = {id(leaf): path for path, leaf in arguments.named_leaves(*call)}
        for item in [fn, *given.beyond_the_key()]:
            watch.add(item, paths.get(id(item), "the function"))
        self.arguments = [self._stand_in(x) for x in given.tensors]
        with no_cast_cache(), tracer.active():
            inner = {id(x): new if x.is_leaf else _NotLeaf.apply(new) for x, new in zip(given.tensors, self.arguments)}
            for x in inner.values():
                vars(x)["is_argument"] = True
            histories = [x.grad_fn for x in inner.values()]
            args, kwargs = arguments.replaced(call, lambda x: inner[id(x)])
            before, counts = Description((args, kwargs)), versions(list(inner.values()))
            with tracer.guarding():
                out = tracer.observed(functools.partial(fn, *args, **kwargs))
            if not Description((args, kwargs)).same_as(before):
                self._give_up("changes a container or an attribute of an argument")
            if any(x.grad_fn is not old and x.requires_grad for x, old in zip(inner.values(), histories)):
                self._give_up("writes differentiably to an argument")
            self._take_results(out, list(inner.values()), counts)
        self.write = tracer.writes(self.line)
        if any(getattr(slot, "container", None) is node for slot in watch.changed() for node in given.containers):
            self._give_up("changes a container that is also an argument")
        if tracer.observer.formats_a_tensor and (self.write or any(type(leaf) is str for leaf in trees.leaves(out))):
            self._give_up("turns a tensor into text")
        if arguments.modes() != modes:
            self._give_up("changes grad mode, autocast or a default of torch's for its caller")

    def _take_results(self, out: Any, inner: list[torch.Tensor], counts: list[int]) -> None:
        tracer = self.tracer
        found: dict[int, torch.Tensor] = {}
        self.rebuild = template(out, found, tracer.watch.knows)
        hidden = any(id(x) not in found for x in tracer.watch.new_tensors(out))
        lazy = (leaf for leaf in trees.leaves(out) if isinstance(leaf, types.FunctionType | Iterator))
        if hidden or not all(map(tracer.watch.knows, lazy)):
            self._give_up("returns a function, an iterator, or an object that hides a tensor")
        if any(arguments.attributes(x) for x in found.values() if not tracer.is_outer(x)):
            self._give_up("returns a tensor to which it has given an attribute")
        self.made = [tracer.adopted(x) for x in found.values()]
        self.inputs = [*inner, *(x for x, _ in tracer.captured.values())]
        # Some writes leave the version alone, such as batch norm's to the statistics that its backward saves.
        pairs = zip([*counts, *tracer.versions.values()], versions(self.inputs))
        self.bumped = [i for i, (old, new) in enumerate(pairs) if old != new]
        self.outputs = Outputs(tracer, self.made, self.inputs)
        self.live = [x.requires_grad and not any(x is y for y in self.inputs) for x in self.made]
        self.wanted = tracer.places([*self.made, *self.inputs])
        self.differentiable = any(self.live)
        self.feeds = between_results.feeds(self.made, self.live)

    def _check_replayable(self, given: Description) -> None:
        """Autograd's account of writes, aliases and hooks that cross the call's boundary can't be replayed."""
        tracer = self.tracer
        self.captured = [x for x, _ in tracer.captured.values()]
        self.tracked = [x for x in self.captured if x.requires_grad]
        self.versions = versions(self.captured)
        live = [x for x, is_live in zip(self.made, self.live) if is_live]
        touched = {s for node in tracer.nodes for s in node.writes} | {var.storage for var in self.outputs.vars}
        obstacles = {
            "uses a tensor from outside that requires grad and is no leaf": any(not x.is_leaf for x in self.tracked),
            "returns a view of an input, with a gradient": self.differentiable and self.outputs.alias_inputs,
            "returns a view of another result, with a gradient": len({id(private.base_of(x)) for x in live})
            < len(live),
            "returns a plain tensor and another that is computed from it, with gradients": any(
                not isinstance(self.made[k], ShardedTensor) for k in self.feeds
            ),
            "returns a tensor that keeps its gradient": any(x.retains_grad for x in live),
            _ASKS_IDENTITY: tracer.watch.compares_identity
            and any(id(x) in tracer.watch.tensors for x in given.tensors),
            "writes to, or returns, a NumPy array's memory": tracer.watch.has_arrays and tracer.borrowed & touched,
            "computes with a generator's state": any(map(tracer.seeds.is_token, self.captured)),
        }
        for cause, applies in obstacles.items():
            if applies:
                self._give_up(cause)

    def _input_vars(self) -> list[list[Var]]:
        tracer = self.tracer
        twins = [*(getattr(x, "_value", x) for x in self.arguments), *(twin for _, twin in tracer.captured.values())]
        return [[tracer.var(shard) for shard in getattr(twin, "shards", [twin])] for twin in twins]

    def keep(self) -> None:
        """The trace will not be undone. Only a backward needs more than the program from now on."""
        if not self.differentiable:
            del self.tracer, self.made

    def _finish(self) -> None:
        tracer = self.tracer
        nodes, steps, fallbacks = list(tracer.nodes), range(len(tracer.steps)), list(tracer.log.fallbacks)
        self.draws = next(iter(tracer.drawn), None)
        self.saved: list[Var] = []
        if self.differentiable:
            self._first_backward()
        self.guard = tracer.watch.guard(tracer.captured)
        groups = self._input_vars()
        program = Program([var for group in groups for var in group], nodes, self.outputs.vars + self.saved)
        program = executors.optimise(program, tracer.steps, self.wanted)
        plain = plain_sources(tracer, nodes, program.inputs, steps)
        self.forward = Replay(program, self.outputs, fallbacks, plain, self.compile)
        written, kept = program.written, {var.storage for var in self.saved}
        # A write may skip this rank's shard, yet every rank must count it.
        twins = [*(getattr(x, "_value", None) for x in self.arguments), *(twin for _, twin in tracer.captured.values())]
        counted = [isinstance(twin, values.Value) and (twin.root or twin).writes > 0 for twin in twins]
        self.written = [
            i for i, group in enumerate(groups) if counted[i] or any(var.storage in written for var in group)
        ]
        self.kept_inputs = [i for i, group in enumerate(groups) if any(var.storage in kept for var in group)]
        self.kept_outputs = [
            k
            for k, x in enumerate(self.made)
            if tracer.owns(x) and any(tracer.var(s).storage in kept for s in shards_of([x]))
        ]
        self.uses_offsets = self.outputs.alias_inputs or any("as_strided" in str(node.target) for node in program.nodes)
        replays = [self.forward, *(found[0] for found in self.backwards.values())]
        self.mesh = next((r.widest.source.mesh for r in replays if r.widest), None)  # if other processes take part
        self.modules = list(tracer.modules)
        self.compared = set(tracer.watch.tensors if tracer.watch.compares_identity else ())

    def _first_backward(self) -> None:
        """From all the results, outside autocast. It settles what the forward saves."""
        tracer, mask = self.tracer, tuple(self.live)
        calls = tracer.observer.foreign_calls
        try:
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                self.backwards[mask, arguments.autocasts()] = self._trace_backward(mask, first=True)
        except RuntimeError as error:
            if "use_reentrant=True" not in str(error):
                raise
            self._give_up("uses a checkpoint with use_reentrant=True, whose backward calls .backward()")
        self.versions += list(tracer.versions.values())[len(self.captured) :]
        self.captured = [x for x, _ in tracer.captured.values()]
        self.backward_runs_python = tracer.observer.foreign_calls > calls
        write = tracer.writes(self.line)
        if write and (self.backward_runs_python or not self.write):  # it may be the backward's, and so not yet due
            tracer.cannot_replay(write.cause, write.line)

    def backward(self, mask: Mask) -> tuple[Mask, Replay, list[int | None]]:
        """The results that a backward starts from, its program, and where that returns each input's gradient."""
        with self._tracing:
            change = self.backward_runs_python and self.guard.change()
            programs = {} if change else self.backwards
            try:
                for tried in (mask, tuple(self.live)):  # one from fewer results may need what was not saved
                    if (key := (tried, arguments.autocasts())) not in programs:
                        programs[key] = self._trace_backward(tried)
                    if programs[key]:
                        return tried, programs[key][0], programs[key][1]
                cause = "it needs a tensor that the forward didn't keep"
            except Unreplayable as error:
                cause = f"{error.obstacle.line} {error.obstacle.cause}"
        raise ShardingError(
            f"hp.jit can't replay this backward ({user_line()}): {change or 'autocast'} has changed since the forward, "
            f"and now {cause}. Call backward outside autocast and before that change, or call the function without jit."
        )

    def _trace_backward(self, mask: Mask, first: bool = False) -> Any:
        tracer = self.tracer
        start, first_step, earlier = len(tracer.nodes), len(tracer.steps), len(tracer.log.fallbacks)
        outs = [x for x, wanted in zip(self.made, mask) if wanted]
        sources = [x for x in (*self.arguments, *self.tracked) if x.requires_grad]
        with (
            private.as_they_were(self.captured, self.versions),
            torch.autograd.set_multithreading_enabled(False),  # the observer sees this thread only
            torch.enable_grad(),
            no_cast_cache(),
            tracer.active(),
            state.set(inside=True),
        ):
            cotangents = [
                tracer.blank(layout.reduced) if (layout := layout_or_none(x)) else tracer.blank_like(x) for x in outs
            ]
            grads = tracer.observed(
                functools.partial(torch.autograd.grad, outs, sources, cotangents, retain_graph=True, allow_unused=True)
            )
            placed = {id(x): _like(grad, x) for x, grad in zip(sources, grads) if grad is not None}
            # Autograd keeps what it is handed as `.grad`, and adds to it in place, so each needs its own memory.
            taken = set(tracer.places(cotangents))
            for key, grad in placed.items():
                placed[key] = grad if taken.isdisjoint(places := tracer.places([grad])) else grad.clone()
                taken.update(places)
            outputs = Outputs(tracer, list(placed.values()), [])
            wanted = tracer.places([*placed.values(), *self.inputs])
        given = [tracer.var(shard) for shard in shards_of(cotangents)]
        live = simplify.live_steps(tracer.steps, wanted)
        inputs = [var for group in self._input_vars() for var in group]
        program = simplify.prune(
            Program(inputs, tracer.nodes[start:], outputs.vars), {step for step in live if step >= first_step}
        )
        made = {var for node in program.nodes for var in node.outs}.union(given)
        needs = list(
            dict.fromkeys(
                var for var in [*(v for node in program.nodes for v in node.reads), *program.outputs] if var not in made
            )
        )
        if first:
            self.saved, self.wanted = needs, self.wanted + wanted
        found = None
        if set(needs) <= set(self.saved):
            program = executors.optimise(
                Program(self.saved + given, program.nodes, program.outputs), tracer.steps, wanted
            )
            order = list(placed)
            where = [
                order.index(id(x)) if id(x) in placed else None
                for x in (*self.arguments, *(x for x, _ in tracer.captured.values()))
            ]
            plain = plain_sources(tracer, tracer.nodes[start:], program.inputs, range(first_step, len(tracer.steps)))
            found = Replay(program, outputs, tracer.log.fallbacks[earlier:], plain, self.compile), where
        return found

    def obstacle_to(self, inputs: list[torch.Tensor]) -> Obstacle | None:
        """What keeps it from standing for a call on these tensors, which no signature tells."""
        if self.written and _linked(inputs):
            return Obstacle(self.line, "writes to its inputs, of which one is a copy that is kept in step with another")
        if self.compared and not self.compared.isdisjoint(map(id, inputs[: len(self.arguments)])):
            return Obstacle(self.line, _ASKS_IDENTITY)
        return None

    def __call__(self, inputs: list[torch.Tensor], eager: Callable[[], Any]) -> Any:
        for module in self.modules:
            replicas.note_module(module)
        if linked := _linked(inputs):
            with private.below_autograd():
                for value in linked:
                    values.refresh(value)
        if not self.differentiable:
            return self.rebuild(self.run(inputs)[0])
        made = list(Call.apply(self, eager, *inputs))
        return self.rebuild([inputs[i] if i is not None else x for x, i in zip(made, self.outputs.passed)])

    def run(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        flat = self.forward(shards_of(inputs))
        for i in self.bumped:
            torch.autograd.graph.increment_version(inputs[i])
        for i in self.written:
            if isinstance(x := inputs[i], ShardedTensor):
                values.wrote(x._value)
        return self.outputs.build(inputs, flat), flat[len(self.outputs.vars) :]

    def __str__(self) -> str:
        parts = [str(self.write)] if self.write else []
        backwards = [found[0] for found in list(self.backwards.values())[:1]]
        for title, replay in zip(("forward", "backward"), (self.forward, *backwards)):
            parts.append(replay.listing(title))
        return "\n\n".join(parts)

    __repr__ = __str__


def _linked(inputs: Sequence[torch.Tensor]) -> list[values.Value]:
    return [x._value for x in inputs if isinstance(x, ShardedTensor) and (x._value.root or x._value).link]


def _like(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    layout = layout_or_none(x)
    return grad if layout and not state.sync else move(grad, layout and layout.reduced, REQUEST)
