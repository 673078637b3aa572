"""Tensors without data that stand in for real ones in a trace, and the kernels that run on them."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hp import trees
from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.graph import outcomes
from hp.graph.program import Kernel, Storage, Var, free, mapped, variables
from hp.layout import Layout
from hp.layout.mesh import as_reported
from hp.ops.meta import STATIC_MENDS
from hp.ops.operand import Operand, dense_strides
from hp.ops.schema import schema_of
from hp.runtime import loans
from hp.runtime.rng.generators import undrawn
from hp.runtime.tensor import ShardedTensor, wrap
from hp.runtime.tracing import Policy
from hp.runtime.value import Memory, Value, View, count_write, is_ghost, shard_forms

aten = torch.ops.aten


def _was_kept(transform: str) -> ShardingError:
    return ShardingError(
        f"{user_line()} uses a tensor that was made under {transform}, and so has no data. Something has kept it, such "
        f"as a cache: empty that, or fill it by a real call before you call {transform}."
    )


class StandIns:
    """A tensor from outside is *captured* when it is first used, and is an input of the trace from then on."""

    def __init__(self, policy: Policy, emit: Callable[[Kernel], None]) -> None:
        self.policy, self.emit = policy, emit
        self.fakes = private.fake_mode()
        self.captured: dict[int, tuple[torch.Tensor, Any]] = {}  # by id: the real tensor, and its Value or fake
        self.versions: dict[int, int] = {}  # by id: the version that a captured tensor came with
        self.grads: list[tuple[torch.Tensor, Any]] = []  # captured leaves, and the gradients that they came with
        self.external: list[Var] = []  # all that is in the caller's memory
        self.borrowed: set[Storage] = set()  # of constants that share their memory with NumPy arrays
        self.notes_frees = False  # whether to record when Python lets go of memory
        self._bases: dict[Any, tuple[torch.Tensor, Any]] = {}  # with the real storage, so that no other gets its id
        self._memories: dict[Memory, Memory] = {}

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """In this block, this thread sees the stand-in as the value of each captured tensor."""
        try:
            for x, _ in self.captured.values():
                if isinstance(x, ShardedTensor):
                    loans.lend(x, self)
            yield
        finally:
            for x, _ in self.captured.values():
                loans.give_back(x, self)

    def fake(self, real: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        """A stand-in for a plain tensor. Stand-ins share memory where the real ones do."""
        with private.no_modes(), private.below_autograd():
            storage, key = real.untyped_storage(), (private.storage_id(real), real.dtype)
            size, device = storage.nbytes() // real.dtype.itemsize, self.policy.device_for(device or real.device)
            if key not in self._bases:
                self._bases[key] = private.fake(self.fakes, (size,), (1,), real.dtype, as_reported(device)), storage
            base, offset = self._bases[key][0], int(real.storage_offset())
            fake = private.fake(self.fakes, real.shape, real.stride(), real.dtype, as_reported(device), base, offset)
        if real.is_conj() or real.is_neg():
            self.policy.inexact("uses a lazy conjugate or negation from outside")
        home = self.declare(fake, external=True).storage
        if (place := getattr(storage, "place", None)) and real.shape[1:] == place.block.shape[1:]:
            home.place = id(place.block), place.row
        return fake

    def _value_for(self, real: Value) -> Value:
        device = self.policy.device_for(real.operand.device)
        shards = tuple(self.fake(shard, device if self.policy.sees_all_stages else None) for shard in real.shards)
        operand = Operand(real.layout, real.operand.stride, device)
        if isinstance(real, View) or real.memory in self._memories:
            memory = self._memories.setdefault(real.memory, Memory(real.memory.operand, ()))
            return View(operand, shards, real.offset, memory)
        new = Value(operand, shards, real.offset)
        self._memories[real.memory] = new.memory
        return new

    def of(self, x: torch.Tensor) -> torch.Tensor:
        """A new tensor that stands for an argument."""
        new = wrap(self._value_for(x._value)) if isinstance(x, ShardedTensor) else self.fake(x)
        return new.requires_grad_(x.requires_grad)

    def blank(self, like: Layout | torch.Tensor) -> torch.Tensor:
        """An input that has nothing but a layout, or the shape of a plain tensor."""
        if isinstance(like, Layout):
            value = Value(operand := Operand(like), self.arrivals(like, operand.device))
        else:
            with private.no_torch_function_at_all():
                shard = private.fake(self.fakes, like.shape, dense_strides(like.shape), like.dtype, like.device)
        for x in value.shards if isinstance(like, Layout) else [shard]:
            self.declare(x, external=True)
        return wrap(value) if isinstance(like, Layout) else shard

    def arrivals(self, layout: Layout, device: torch.device) -> tuple[torch.Tensor, ...]:
        """New shards, as a collective gives. Anything made from an operand would be taken for a constant if that is."""
        device = torch.device("meta") if is_ghost(layout) else device
        return tuple(private.fake(self.fakes, *form, layout.dtype, device) for form in shard_forms(Operand(layout)))

    def owns(self, x: torch.Tensor) -> bool:
        inner: Any = x._value.shards[0] if type(x) is ShardedTensor else x
        return type(inner) is private.FakeTensor and inner.fake_mode is self.fakes

    def is_input(self, x: torch.Tensor) -> bool:
        return id(x) in self.captured or not self.owns(x) or vars(x).get("is_argument", False)

    def adopt(self, x: torch.Tensor) -> torch.Tensor:
        """The tensor to trace with: for a plain one from outside, its stand-in."""
        if self.owns(x):
            return x
        if id(x) not in self.captured:
            if isinstance(inner := x._value.shards[0] if isinstance(x, ShardedTensor) else x, private.FakeTensor):
                if transform := vars(inner.fake_mode).get("retired_by"):
                    raise _was_kept(transform)
                raise ShardingError(
                    f"a tensor from another trace is used here ({user_line()}). "
                    "Return it from the traced function instead."
                )
            self.captured[id(x)] = x, self._value_for(x._value) if isinstance(x, ShardedTensor) else self.fake(x)
            with private.no_torch_function_at_all():
                self.versions[id(x)] = private.version(x)
                if x.is_leaf and x.requires_grad:
                    self.grads.append((x, x.grad))
            if isinstance(x, ShardedTensor):
                loans.lend(x, self)
        return x if isinstance(x, ShardedTensor) else self.captured[id(x)][1]

    def retire(self) -> None:
        """From now on, an op that mixes these with real tensors raises. It would silently give more stand-ins."""
        name = vars(self.fakes)["retired_by"] = self.policy.name

        def check(args: Any, kwargs: Any) -> None:
            if any(not isinstance(x, private.FakeTensor) for x in trees.tensors((args, kwargs))):
                raise _was_kept(name)

        private.before_dispatch(self.fakes, check)

    def forget_arguments(self) -> None:
        """Let go of the caller's memory."""
        for table in (self.grads, self._bases, self._memories):
            table.clear()

    def declare(self, fake: Any, external: bool = False) -> Var:
        if fake.layout != torch.strided:
            raise ShardingError(
                f"{user_line()} makes a sparse tensor or gradient, which {self.policy.name} can't trace. "
                "Use a dense one, as with nn.Embedding's sparse=False."
            )
        with private.no_python_dispatch(), private.no_torch_function_at_all():
            memory: Any = fake.untyped_storage()
            if not hasattr(memory, "record"):
                memory.record = Storage(memory.nbytes(), external)
                if self.notes_frees and not external:
                    weakref.finalize(memory, self.emit, Kernel(free, (memory.record,)))
            place = memory.record, int(fake.storage_offset()), fake.is_conj() or fake.is_neg()
            var = vars(fake)["variable"] = Var(tuple(fake.shape), fake.stride(), fake.dtype, fake.fake_device, *place)
        if external:
            self.external.append(var)
        return var

    def var(self, x: torch.Tensor) -> Var:
        return vars(self.adopt(x))["variable"]

    def constant(self, real: torch.Tensor) -> torch.Tensor:
        with self.fakes:
            fake = aten.lift_fresh.default(real)
        self.emit(Kernel(aten.clone.default, (real.clone(),), {}, var := self.declare(fake)))
        if type(real) is torch.Tensor and not real.untyped_storage().resizable():
            self.borrowed.add(var.storage)
        return fake

    def run(self, op: Any, args: Any, kwargs: Any, written: list[torch.Tensor], draws: bool) -> Any:
        """Run an op on plain tensors, and record it as a kernel."""
        schema, mine = schema_of(op), list(map(self.adopt, written))
        own, operands = dict(zip(map(id, mine), written)), list[Any]()

        def adopted(x: torch.Tensor) -> Var:
            operands.append(self.adopt(x))
            return vars(operands[-1])["variable"]

        var_args, var_kwargs = mapped(adopted, tuple(args), torch.Tensor), mapped(adopted, kwargs, torch.Tensor)
        is_usual = op.namespace == "aten" and not (draws or schema.outs or schema.reshapes_self)
        key = is_usual and all(map(private.is_ordinary, operands)) and outcomes.key_of(op, var_args, var_kwargs)
        try:
            if known := key and outcomes.recall(key, operands, self.fakes):
                (out,) = known
            else:
                args, kwargs = mapped(self.adopt, (args, kwargs), torch.Tensor)
                with (
                    self.fakes,
                    undrawn() if draws else contextlib.nullcontext(),
                ):  # without a fake kernel, torch runs it
                    out = op(*args, **kwargs)
                    if op in STATIC_MENDS:
                        out = STATIC_MENDS[op](out, schema.bind(args, kwargs))
        except private.NEEDS_DATA:
            return self.policy.without_data(op, args)
        except private.NO_META as error:
            raise ShardingError(
                f"{user_line()} calls {op}, which can't run without data ({error}). Give it a fake kernel, "
                f"or call it outside {self.policy.name}."
            ) from None
        if op in (aten.detach.default, aten.alias.default):
            vars(out).update(variable=var_args[0], _symbol=vars(operands[0]).get("_symbol"))
        elif schema.reshapes_self and schema.functional and schema.name not in ("resize_", "resize_as_", "set_"):
            self.emit(Kernel(schema.functional, var_args, var_kwargs, self.declare(out)))
        elif schema.reshapes_self or (mine and any(self.var(x).shape != x.shape for x in mine)):
            key = None
            self.policy.inexact("resizes a plain tensor")  # a variable keeps its shape and its memory
            for x in mine:
                self.declare(x)
        elif torch.Tag.data_dependent_output not in op.tags:  # otherwise it has read a constant
            made = mapped(lambda x: None if id(x) in own else self.declare(x), out, torch.Tensor)
            silent, storages = not mine and not variables(made), tuple([self.var(x).storage for x in mine])
            self.emit(Kernel(op, var_args, var_kwargs, made, writes=storages, pinned=draws or silent))
        if key and not known and torch.Tag.data_dependent_output not in op.tags:
            outcomes.remember(key, out, operands)
        if not mine:
            return out
        for x in mine:
            count_write(x)
        return mapped(lambda x: own.get(id(x), x), out, torch.Tensor)
