"""The one interpreter, on shards without data: it records what dispatch does."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from hp.compat import patches, private
from hp.errors import ShardingError, user_line
from hp.graph.program import Exchange, Node, Step, Storage, Var, mapped
from hp.layout import Layout, Mesh
from hp.layout.mesh import as_reported
from hp.layout.moves import Hop
from hp.ops.meta import STATIC_MENDS, Operand
from hp.ops.schema import results, schema_of
from hp.runtime import loans
from hp.runtime import value as values
from hp.runtime.context import state
from hp.runtime.dispatch import count_versions, dispatch
from hp.runtime.record import Collective, Log
from hp.runtime.rng.generators import undrawn
from hp.runtime.shards import Shards
from hp.runtime.tensor import ShardedTensor, wrap
from hp.runtime.value import Value

aten = torch.ops.aten
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.neg.default, aten._to_copy.default)


class Meeting(NamedTuple):
    """Plain tensors meet sharded ones, on a mesh of several processes."""

    step: int
    mesh: Mesh
    vars: list[Var]
    line: str


class Tracer(private.TorchDispatchMode):
    """Records local kernels and collectives. A tensor from outside becomes an input when it is first used."""

    name = "hp.jit"

    def __init__(self) -> None:
        super().__init__()
        self.fakes = private.FakeTensorMode(allow_non_fake_inputs=True)
        self.nodes: list[Node] = []
        self.steps: list[Step] = [Step("inputs", [], pinned=True)]
        self.log = Log()
        self.captured: dict[int, tuple[torch.Tensor, Any]] = {}  # by id: the real tensor, and its Value or fake
        self.memory: list[tuple[Storage, int]] = []  # each allocation (+1) and release (-1), as an eager run has them
        self.moved: weakref.WeakKeyDictionary[Value, Layout] = weakref.WeakKeyDictionary()  # where each went first
        self.grads: list[tuple[torch.Tensor, Any]] = []  # captured leaves, and the gradients that they came with
        self.versions: dict[int, int] = {}  # by id: the version that a captured tensor came with
        self.shared_roots: set[Value] = set()  # those of several inputs, whose offsets may differ on another call
        self.drawn: list[Any] = []  # the random ops, which a rank with empty shards sees too
        self.modules: dict[torch.nn.Module, None] = {}  # those that were called, and that other processes share
        self.plain_met: list[Meeting] = []
        self.sharded_draws: dict[int, tuple[Mesh, Any, bool]] = {}  # by step: the op, and whether it is split
        self.sharded_steps: set[int] = set()  # the others are the same on every rank
        self._bases: dict[Any, torch.Tensor] = {}
        self._alive: list[Any] = []
        self._roots: dict[Value, Value] = {}
        self._written: dict[Any, tuple[int, int]] = {}  # place -> the step that last wrote it, and its count of writes
        self._depth = self.phase = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        try:
            for x, _ in self.captured.values():
                if isinstance(x, ShardedTensor):
                    loans.lend(x, self)
            with (
                state.set(tracer=self, logs=(self.log,), op=None),
                patches.compiling(lambda: state.tracer is not None),
                patches.quiet_fakes(),
                patches.foreach_on_fakes(),
                private.no_saved_tensor_hooks(),
                self,
            ):
                yield
        finally:
            for x, _ in self.captured.values():
                loans.give_back(x, self)

    # Tensors from outside

    def fake(self, real: torch.Tensor) -> torch.Tensor:
        """A stand-in for a plain tensor. Stand-ins share memory where the real ones do."""
        with private.no_modes(), private.below_autograd():
            memory = real.untyped_storage()
            key = private.storage_id(real), real.dtype
            with self.fakes:
                if key not in self._bases:
                    self._alive.append(memory)  # so that no other gets its address
                    self._bases[key] = torch.empty(
                        memory.nbytes() // real.dtype.itemsize, dtype=real.dtype, device=self.device_of(real)
                    )
                fake = self._bases[key].as_strided(real.shape, real.stride(), real.storage_offset())
        if real.is_conj() or real.is_neg():
            self.inexact("uses a lazy conjugate or negation from outside")
        self.declare(fake, external=True)
        return fake

    def device_of(self, real: torch.Tensor) -> torch.device:
        return real.device

    def inline(self, run: Callable[[], Any]) -> Any:
        """A call of a jitted function."""
        return run()

    def twin(self, real: Value) -> Value:
        """A stand-in for a sharded value."""
        shards = tuple(map(self.fake, real.shards))
        new = Value(Operand(real.layout, real.operand.stride, shards[0].device), shards)
        root = real.root or real
        new.offset = real.offset
        if root in self._roots:
            self.shared_roots.add(self._roots[root])
        if root is real and root not in self._roots:
            self._roots[root] = new
        else:
            new.root = self._roots.setdefault(root, Value(root.operand, ()))
        self._note_written([new], 0)
        return new

    def blank(self, layout: Layout) -> ShardedTensor:
        """An input that has nothing but a layout."""
        with private.no_modes(), private.below_autograd(), self.fakes:
            value = values.blank(Operand(layout), torch.empty(0, device=layout.mesh.device))
        for shard in value.shards:
            self.declare(shard, external=True)
        self._note_written([value], 0)
        return wrap(value)

    def blank_like(self, x: torch.Tensor) -> torch.Tensor:
        with private.no_modes(), private.below_autograd(), self.fakes:
            new = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        self.declare(new, external=True)
        return new

    def adopted(self, x: torch.Tensor) -> torch.Tensor:
        self._adopt(x)
        return x

    def owns(self, x: torch.Tensor) -> bool:
        inner = x._value.shards[0] if isinstance(x, ShardedTensor) else x
        return isinstance(inner, private.FakeTensor) and inner.fake_mode is self.fakes

    def _adopt(self, x: torch.Tensor) -> torch.Tensor:
        if self.owns(x):
            return x
        if id(x) not in self.captured:
            if isinstance(x._value.shards[0] if isinstance(x, ShardedTensor) else x, private.FakeTensor):
                raise ShardingError(
                    f"a tensor from another trace is used here ({user_line()}). "
                    "Return it from the traced function instead."
                )
            self.captured[id(x)] = x, self.twin(x._value) if isinstance(x, ShardedTensor) else self.fake(x)
            with private.no_torch_function_at_all():
                self.versions[id(x)] = private.version(x)
                self.grads += [(x, x.grad)] if x.is_leaf and x.requires_grad else []
            if isinstance(x, ShardedTensor):
                loans.lend(x, self)
        return x if isinstance(x, ShardedTensor) else self.captured[id(x)][1]

    def value_of(self, x: ShardedTensor) -> Value:
        self._adopt(x)
        if not self._depth:
            self.steps.append(Step("read", self.places_of(x._value), pinned=True))
        return x._value

    def forget_arguments(self) -> None:
        """Let go of the caller's memory."""
        self.grads.clear()
        self._alive.clear()
        self._bases.clear()
        self._roots.clear()

    # Variables

    def declare(self, fake: torch.Tensor, external: bool = False) -> Var:
        if fake.layout != torch.strided:
            raise ShardingError(
                f"{user_line()} makes a sparse tensor or gradient, which {self.name} can't trace. "
                "Use a dense one, as with nn.Embedding's sparse=False."
            )
        with private.no_modes(), private.below_autograd():
            memory: Any = fake.untyped_storage()
            if not hasattr(memory, "record"):
                memory.record = Storage(memory.nbytes(), external)
                self.memory.append((memory.record, 1))
                if not external:
                    weakref.finalize(memory, self.memory.append, (memory.record, -1))
            signed = fake.is_conj() or fake.is_neg()
            var = Var(
                tuple(fake.shape),
                fake.stride(),
                fake.dtype,
                fake.device,
                memory.record,
                int(fake.storage_offset()),
                signed,
            )
        vars(fake)["variable"] = var
        return var

    def var(self, x: torch.Tensor) -> Var:
        return vars(self._adopt(x))["variable"]

    def emit(self, target: Any, args: Any, kwargs: Any, out: Any, **effects: Any) -> None:
        self.nodes.append(Node(target, tuple(args), kwargs, out, len(self.steps) - 1, self.current_phase(), **effects))

    def current_phase(self) -> int:
        self.phase += (private.current_node() is not None) != self.phase % 2
        return self.phase

    # Steps

    def places_of(self, x: Any) -> list[Any]:
        if isinstance(x, values.Plain):
            x = x.shards[0]
        if isinstance(x, torch.Tensor):
            return self.places_of(x._value) if isinstance(x, ShardedTensor) else [self.var(x).storage]
        root = x.root or x
        if not hasattr(root, "place"):
            root.place = object()  # not the value itself, which would keep its memory alive
        return [root.place, *(self.places_of(root.link.base) if root.link else [])]

    def places(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [place for x in tensors for place in self.places_of(x)]

    def _note_written(self, written: Sequence[Value], step: int) -> None:
        for value in written:
            self._written[self.places_of(value)[0]] = step, (value.root or value).writes
            self._note_ranks(value.layout, value.shards)

    def _last_written(self, value: Value) -> int | None:
        """The step, unless the write came by a way that isn't noted, such as through a mirror."""
        root = value.root or value
        step, writes = self._written.get(self.places_of(value)[0], (None, None))
        return step if writes == root.writes and not root.link else None

    def _note_ranks(self, layout: Layout, shards: Shards) -> None:
        for coords, shard in zip(layout.mesh.slots(layout.axes), shards):
            storage = self.var(shard).storage
            storage.ranks = storage.ranks or (
                {axis: coords[axis] for axis in layout.axes} if self.var(shard).fills_storage else {}
            )

    def step(
        self,
        name: Any,
        run: Callable[[], Any],
        operands: Sequence[torch.Tensor],
        written: Sequence[Any] = (),
        pinned: bool = False,
    ) -> Any:
        """Run one op or move. What it depends on is noted here, since a rank's own kernels may show less."""
        for x in operands:
            self._adopt(x)
        if self._depth:
            return run()
        step, first = Step(str(name), self.places(operands), pinned=pinned), len(self.nodes)
        self.steps.append(step)
        self.current_phase()
        self._depth += 1
        try:
            out = run()
        finally:
            self._depth -= 1
        made = [x for x in results(out) if isinstance(x, torch.Tensor)]
        if any(isinstance(x, ShardedTensor) for x in (*operands, *made)):
            self.sharded_steps.add(len(self.steps) - 1)
        new = [x for x in made if self.places_of(x)[0] not in step.reads]
        step.writes += self.places([*written, *made])
        step.pinned |= any(not isinstance(x, torch.Tensor | None) for x in results(out)) or not step.writes
        ready = len(self.steps) - 1
        if name in _SCALINGS and len(step.reads) == 1 and all(node.target is name for node in self.nodes[first:]):
            # It can come forward with a reduction of its result.
            last = self._last_written(operands[0]._value) if isinstance(operands[0], ShardedTensor) else None
            ready = ready if last is None else last
        self._note_written([x._value for x in (*written, *new) if isinstance(x, ShardedTensor)], ready)
        self.describe(step, operands, made)
        return out

    @property
    def is_inside_an_op(self) -> bool:
        return self._depth > 0

    def describe(self, step: Step, operands: Sequence[torch.Tensor], made: Sequence[torch.Tensor]) -> None:
        """For subclasses that report on each step."""

    def collective(self, hop: Hop, shards: Shards, entry: Collective, origin: Value | None) -> Shards:
        """`origin` is the value that `shards` belong to, if they are not the result of an earlier hop."""
        if not self._depth:
            self.steps.append(Step("collective", [], pinned=True))
        ready = None
        if origin and not (origin.root or origin).link:
            if hop.kind in ("all_reduce", "reduce_scatter", "broadcast"):  # later reads use what it remembers
                self.steps[-1].writes += self.places_of(origin)
            ready = self._last_written(origin)
        with private.no_modes(), private.below_autograd(), self.fakes:
            like = torch.empty(0, device=shards[0].device)  # what is made from a constant is taken for one
            new = values.blank(Operand(hop.target), like).shards
        self.emit(Exchange((hop,), entry, ready), [[list(map(self.var, shards))]], {}, [list(map(self.declare, new))])
        self._note_ranks(hop.target, new)
        return new

    def meets_plain(self, mesh: Mesh, tensors: Sequence[torch.Tensor]) -> None:
        self.plain_met.append(Meeting(len(self.steps) - 1, mesh, list(map(self.var, tensors)), user_line()))

    def draws_sharded(self, mesh: Mesh, op: Any, is_split: bool) -> None:
        self.sharded_draws[len(self.steps) - 1] = mesh, op, is_split

    def guess(self, x: torch.Tensor) -> torch.Tensor:
        """The values of `x`, which Python wants to read."""
        raise self.needs_data("reads a tensor's value")

    def without_data(self, op: Any, args: Any) -> Any:
        raise self.needs_data(f"calls {op}, whose result depends on a tensor's values")

    def cannot_replay(self, cause: str) -> NoReturn:
        """The function is about to do something that no program can repeat. `cause` follows the user's line."""
        raise ShardingError(f"{user_line()} {cause}, which {self.name} can't trace. Do that part outside it.")

    def inexact(self, cause: str) -> None:
        """The trace can go on and be looked at, but its program must not run."""

    def needs_data(self, what: str) -> ShardingError:
        return ShardingError(
            f"{user_line()} {what}, but {self.name} traces without data, "
            "so neither a branch nor a size can depend on it. "
            "Use torch.where or a mask of fixed size, or do that part outside the traced function."
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if kwargs.get("device"):
            kwargs = kwargs | {"device": as_reported(kwargs["device"])}
        schema = schema_of(op)
        bound = schema.bind(args, kwargs)
        slots = schema.operands(bound)
        operands = [x for x in slots if isinstance(x, torch.Tensor)]
        written = [slots[i] for i in schema.writes(bound)]
        if random := schema.draws(bound):
            self.drawn.append(op)
        if bound.get("generator") is not None:  # no telling whether the function made or seeded it
            self.inexact("draws from a generator of its own")
        if op is aten.lift_fresh.default and not isinstance(args[0], ShardedTensor) and not self.owns(args[0]):
            return self._constant(args[0])

        def run() -> Any:
            if any(isinstance(x, ShardedTensor) for x in operands):
                with self:
                    return dispatch(ShardedTensor, op, types, args, kwargs)
            if private.is_composite(op):
                with self:
                    return private.run_composite(op, *args, **kwargs)
            if schema.writes_lists and not state.op:
                count_versions(schema, args, kwargs)
            return self._kernel(op, args, kwargs, written, random)

        if schema.reshapes_self and any(id(x) in self.captured or self.is_input(x) for x in written):
            raise ShardingError(
                f"{user_line()} changes an input's shape in place, which {self.name} can't repeat. "
                "Use the op that returns a view."
            )
        return self.step(op, run, operands, written, pinned=random)

    def is_input(self, x: torch.Tensor) -> bool:
        return not self.owns(x) or vars(x).get("is_argument", False)

    def _constant(self, real: torch.Tensor) -> torch.Tensor:
        with self.fakes:
            fake = aten.lift_fresh.default(real)
        self.emit(aten.clone.default, [real.clone()], {}, self.declare(fake))
        return fake

    def _kernel(self, op: Any, args: Any, kwargs: Any, written: list[torch.Tensor], random: bool) -> Any:
        schema = schema_of(op)
        fake_args, fake_kwargs = mapped(self._adopt, (args, kwargs), torch.Tensor)
        var_args, var_kwargs = mapped(self.var, (fake_args, fake_kwargs), torch.Tensor)
        try:
            with self.fakes, undrawn() if random else contextlib.nullcontext():  # without a fake kernel, torch runs it
                out = op(*fake_args, **fake_kwargs)
                if op in STATIC_MENDS:
                    out = STATIC_MENDS[op](out, schema.bind(fake_args, fake_kwargs))
        except private.NEEDS_DATA:
            return self.without_data(op, fake_args)
        except private.NO_META as error:
            raise ShardingError(
                f"{user_line()} calls {op}, which can't run without data ({error}). Give it a fake kernel, "
                f"or call it outside {self.name}."
            ) from None
        if op in (aten.detach.default, aten.alias.default):
            vars(out)["variable"] = var_args[0]
        elif schema.reshapes_self and schema.functional and "resize" not in schema.name and schema.name != "set_":
            self.emit(schema.functional, var_args, var_kwargs, self.declare(out))
        elif schema.reshapes_self or any(self.var(x).shape != self._adopt(x).shape for x in written):
            self.inexact("resizes a plain tensor")  # a variable keeps its shape and its memory
            for x in written:
                self.declare(self._adopt(x))
        elif torch.Tag.data_dependent_output not in op.tags:  # otherwise it has read a constant
            mine = [self._adopt(x) for x in written]
            made = mapped(lambda x: None if any(x is m for m in mine) else self.declare(x), out, torch.Tensor)
            silent = not written and not any(isinstance(x, torch.Tensor) for x in results(out))
            storages = tuple(self.var(x).storage for x in written)
            self.emit(op, var_args, var_kwargs, made, writes=storages, pinned=random or silent)
        for x in written:
            values.count_write(self._adopt(x))
        own = {id(self._adopt(x)): x for x in written}
        return mapped(lambda x: own.get(id(x), x), out, torch.Tensor)
