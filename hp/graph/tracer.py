"""The one tracer. It runs dispatch on tensors without data, records what happens as a graph, and does nothing else."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import patches, private
from hp.errors import ShardingError, user_line
from hp.graph.graph import Buffer, Graph, Kind, Move, Node, Symbol, packed
from hp.graph.program import Exchange, Kernel, Var, mapped
from hp.graph.stand_ins import StandIns
from hp.graph.symbols import Symbols
from hp.layout import Mesh
from hp.layout.mesh import as_reported
from hp.layout.moves import Hop
from hp.ops.schema import Schema, results, schema_of
from hp.runtime.context import state
from hp.runtime.dispatch import dispatch
from hp.runtime.record import Collective, Log
from hp.runtime.shards import Shards
from hp.runtime.tensor import ShardedTensor
from hp.runtime.tracing import Policy
from hp.runtime.value import Value

_ITEMS = (torch.Tensor, Value)  # what has a symbol
_LIFT, _LINEAR = torch.ops.aten.lift_fresh.default, torch.ops.aten.linear.default


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A trace makes many objects and frees few, so Python's collector would walk the whole heap again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Meeting(NamedTuple):
    """Plain tensors meet sharded ones, on a mesh of several processes."""

    position: int  # among the nodes
    mesh: Mesh
    vars: list[Var]
    line: str


class Tracer(private.QuickMode):
    """While one of the user's ops runs, its node is *open*, and takes the kernels of all the ops inside it."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.stand_ins = policy, StandIns(policy, self._emit)
        self.symbols, self.captured = Symbols(self.stand_ins), self.stand_ins.captured
        self.nodes: list[Node] = []
        self.open: Node | None = None
        self.log = Log()
        self.modules: dict[torch.nn.Module, None] = {}  # those that were called, and that other processes share
        self.meetings: list[Meeting] = []
        self.sharded_draws: dict[int, tuple[Mesh, Any, bool]] = {}  # by position: the op, and whether it is split
        self.has_drawn = False
        self.layer_size = 0  # of the distributed module that was last called
        self._has_begun = False  # the open op has done work that no move may be put in front of
        self._number = self._phase = 0
        self._lines: dict[int, str] = {}  # by the number of autograd's node

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with (
            self.stand_ins.lent(),
            state.set(tracer=self, logs=(self.log,), op=None),
            patches.compiling(lambda: state.tracer is not None),
            patches.quiet_fakes(),
            patches.foreach_on_fakes(),
            private.no_saved_tensor_hooks(),
            self,
        ):
            yield

    def graph(self, outputs: Sequence[Any], start: int = 0, inputs: Sequence[Any] = ()) -> Graph:
        """The nodes from `start` on. `outputs` and `inputs` are tensors or values."""
        first, last = list(map(self.symbol, inputs)), list(map(self.symbol, outputs))
        return Graph.of(self.nodes[start:], last, first)

    def symbol(self, item: Any) -> Symbol:
        """What has none yet is an input, or was put together from plain tensors, as by `hp.from_local`."""
        if found := self.symbols.find(item):
            return found
        item = self.symbols.resolved(item)
        parts = list(filter(None, map(self.symbols.find, item.shards))) if isinstance(item, Value) else []
        symbol = self.symbols.new(item, self.symbols.under(item))
        if parts:
            self.nodes.append(self._start(Kind.REQUEST, "hp.from_local", parts, {}).replace(results=[symbol]))
            self._number += 1
            _expose(symbol)
        else:
            symbol.buffers[0].inputs += 1
        return symbol

    # Ops

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs or {})
        if self.open:
            return self._op(op, types, args, kwargs or {})
        with self.policy.outside_users_code():
            return self._op(op, types, args, kwargs or {})

    def _op(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("device"):
            kwargs = kwargs | {"device": as_reported(self.policy.device_for(kwargs["device"]))}
        self.policy.check(op, args, kwargs)
        schema, stand_ins, is_sharded = schema_of(op), self.stand_ins, ShardedTensor in types
        written, draws = list[Any](), False
        if not schema.only_computes:
            slots = schema.operands(bound := schema.bind(args, kwargs))
            written, draws = [slots[i] for i in schema.writes(bound)], schema.draws(bound)
            self._check_effects(schema, bound, written)
            self.has_drawn |= draws
        if op is _LIFT and not is_sharded and not stand_ins.owns(args[0]):
            return self._record(Kind.OP, "constant", (), {}, lambda: stand_ins.constant(args[0]))

        def run() -> Any:
            if is_sharded:
                return self.again(dispatch, ShardedTensor, op, types, args, kwargs)
            if private.is_composite(op):
                return self.again(lambda: private.run_composite(op, *args, **kwargs))
            if schema.writes_lists and not state.op:
                schema.count_versions(args, kwargs)
            return stand_ins.run(op, args, kwargs, written, draws)

        if self.open and not is_sharded and not draws:  # a kernel, as most are
            return run()
        if op is _LINEAR and args[1].ndim == 2:  # whole under inference_mode. Passes must see its weight's transpose
            return run()
        return self._record(Kind.OP, op, args, kwargs, run, written, pinned=draws)

    def _check_effects(self, schema: Schema, bound: dict[str, Any], written: list[Any]) -> None:
        if bound.get("generator") is not None:  # no telling whether the function made or seeded it
            self.policy.inexact("draws from a generator of its own")
        if schema.reshapes_self and any(map(self.stand_ins.is_input, written)):
            if schema.name == "set_":  # torch's parametrizations call it, so the user has no other way to write it
                self.policy.inexact("gives an input other memory")
            raise ShardingError(
                f"{user_line()} changes an input's shape in place, which {self.policy.name} can't repeat. "
                "Use the op that returns a view."
            )

    def request(self, name: str, x: Any, run: Callable[[], Any], pinned: bool = False, aliases: bool = False) -> Any:
        """Run a function of hp's on `x`. aliases: its result may have the very shards of `x`."""
        with self.policy.outside_users_code():
            return self._record(Kind.REQUEST, name, (x,), {}, run, pinned=pinned, aliases=aliases)

    def effect(self, function: Callable[..., Any], *args: Any, out: Var | None = None) -> None:
        """Have a replay call `function`, with the real shards for each value, and the real tensor for each stand-in."""
        traced = {id(x): self.symbol(x) for x in args if isinstance(x, Value | private.FakeTensor)}
        node = self._start(Kind.OP, function.__name__, list(traced.values()), {}).replace(pinned=True, sharded=False)
        spelled = (x if not (s := traced.get(id(x))) else s.shards if s.layout else s.shards[0] for x in args)
        self.nodes.append(node)
        self._emit(Kernel(function, tuple(spelled), {}, out, pinned=out is None))

    def value_of(self, x: Any) -> Value:
        """Outside any op, the shards are about to be used in ways that may differ between ranks."""
        self.stand_ins.adopt(x)
        if not self.open:
            self.request("expose", x, lambda: None)
            _expose(self.symbol(x))
        return x._value

    def captures(self, x: Any) -> None:
        self.symbol(x)

    def refreshes(self, mirror: Value, run: Callable[[], None]) -> None:
        """Filling a mirror is a node of its own where it can be, so that the op which first reads it may be dropped."""
        if self.open and (self._has_begun or self.open.writes or not self.symbols.find(mirror)):
            return run()
        op, self.open = self.open, None
        try:
            self.request("refresh", mirror, run)
        finally:
            self.open, self._has_begun = op, False

    def _start(self, kind: Kind, op: Any, args: Any, kwargs: Any, pinned: bool = False) -> Node:
        line, running = user_line(), private.current_node()
        self._phase += (running is not None) != self._phase % 2
        if running is None:
            self._lines.setdefault(private.next_sequence_nr() - 1, line)
        else:
            line = self._lines.get(private.sequence_nr(running), line)
        node = Node(
            kind,
            op,
            args,
            kwargs,
            pinned=pinned,
            number=self._number,
            phase=self._phase,
            line=line,
            layer_size=self.layer_size,
        )
        node.reads.extend(node.operands)
        return node

    def _record(
        self,
        kind: Kind,
        op: Any,
        args: Any,
        kwargs: Any,
        run: Callable[[], Any],
        written: Sequence[Any] = (),
        pinned: bool = False,
        aliases: bool = False,
    ) -> Any:
        tensors = [x for x in results([args, *kwargs.values()]) if isinstance(x, torch.Tensor)]
        is_sharded = any([isinstance(self.stand_ins.adopt(x), ShardedTensor) for x in tensors])
        if self.open:
            out = run()
            self._has_begun |= is_sharded
            if pinned or (is_sharded and not written and out is None):
                self.open = self.open.replace(pinned=True)
            return out
        args, kwargs = mapped(self.symbol, tuple(args), _ITEMS), kwargs and mapped(self.symbol, kwargs, _ITEMS)
        node = self._start(kind, op, args, kwargs, pinned)
        for x in written:
            node.writes.extend(self.symbol(x).buffers)
        self.open, self._has_begun, count, out = node, False, len(self.nodes), None
        try:
            out = run()
        finally:  # the function may catch an error and go on
            node, self.open = self.open, None
            self._close(node, out, is_sharded, aliases, is_whole=len(self.nodes) == count)
        return out

    def _close(self, node: Node, out: Any, is_sharded: bool, aliases: bool, is_whole: bool) -> None:
        made = [x for x in results(out) if isinstance(x, torch.Tensor)]
        shared = node.operands[0].buffers if aliases else ()
        symbols = [self._as_operand(node, x) or self.symbols.new(x, shared) for x in made]
        reads_only_shape = isinstance(node.op, private.Op) and schema_of(node.op).reads_only_shape
        if reads_only_shape and is_whole and not node.writes and not node.pinned:  # a draw copies its operand
            del node.reads[0]
        gives_a_number = any(not (x is None or isinstance(x, torch.Tensor)) for x in results(out))
        pinned = node.pinned or gives_a_number or not (made or node.writes)
        is_sharded |= any(isinstance(x, ShardedTensor) for x in made)
        self.nodes.append(node.replace(results=symbols, pinned=pinned, sharded=is_sharded))
        self._number += is_sharded

    def _as_operand(self, node: Node, x: torch.Tensor) -> Symbol | None:
        """The operand that a result is, as where the op wrote to it and left its shape alone."""
        symbol = self.symbols.find(x) if node.writes or isinstance(x, ShardedTensor) else None
        is_same = symbol in node.operands and (symbol.operand or symbol.shards[0] is self.stand_ins.var(x))  # type: ignore[union-attr]
        return symbol if is_same else None

    def _emit(self, kernel: Kernel) -> None:
        if node := self.open or (self.nodes and self.nodes[-1]):  # Python may free memory between two ops
            kernel.phase, kernel.line = node.phase, node.line
            node.kernels.append(kernel)

    # Moves

    def move(self, hop: Hop, entry: Collective | None, value: Value, run: Callable[[], Value]) -> Value:
        """A hop is a node of its own. It goes in front of the op that needs it, or else parts that op in two."""
        source = self.symbols.find(value) if self.open else self.symbol(value)
        # An op may have written to a plain operand by kernels alone.
        if self.open and (not source or self._has_begun or (self.open.writes and not source.layout)):
            source = self._part(self.open, value, source)
        assert source
        op, self.open = self.open, self._start(Kind.MOVE, Move((hop,), entry), (source,), {})
        try:
            moved = run()
        finally:
            node, self.open = self.open, op
        result = self.symbols.new(moved, source.buffers if hop.local else ())
        self.nodes.append(node.replace(results=[result], pinned=op is None))
        self.uses(moved)
        return moved

    def pack(self, count: int) -> None:
        """The last `count` moves travel as one."""
        members, parts = list[Node](), list[Node]()
        while len(members) < count:
            (members if self.nodes[-1].kind is Kind.MOVE else parts).append(self.nodes.pop())
        self.nodes += [*parts[::-1], packed(members[::-1])]

    def _part(self, op: Node, value: Value, source: Symbol | None) -> Symbol:
        """Close what the open op has done so far. Gives the symbol of `value`."""
        made = [] if source else [self.symbols.new(value)]
        rest = Symbol(None, 0, (Buffer(),), ())  # stands for all else that the next part takes over
        self.nodes.append(op.replace(kind=Kind.PART, results=made, moved=dict(op.moved), kept=[*op.kept, rest]))
        self.open = op.replace(kept=[], reads=[*op.reads, rest], writes=list(op.writes), kernels=[])
        self._has_begun = False
        return source or made[0]

    def exchange(self, hop: Hop, shards: Shards, entry: Collective, device: torch.device) -> Shards:
        new, stand_ins = self.stand_ins.arrivals(hop.target, device), self.stand_ins
        sent, arrived = list(map(stand_ins.var, shards)), list(map(stand_ins.declare, new))
        self._emit(Kernel(Exchange((hop,), entry), ([sent],), {}, [arrived]))
        return new

    # What the open op does besides reading and writing its operands

    def takes(self, operand: Value, moved: Value) -> None:
        if self.open and (old := self.symbols.find(operand)) and (new := self.symbols.find(moved)):
            self.open.moved.setdefault(old, new)

    def keeps(self, value: Value) -> None:
        if self.open and not self.symbols.find(value):
            self.open.kept.append(self.symbols.new(value))
            self._has_begun = True

    def uses(self, value: Value) -> None:
        if self.open and (symbol := self.symbols.find(value)) and symbol not in self.open.kept:
            self.open.reads.append(symbol)

    def overwrites(self, value: Value) -> None:
        if self.open:
            self.open.writes.extend(self.symbols.buffers(value.memory))
            self._has_begun = True

    def meets_plain(self, mesh: Mesh, tensors: Sequence[torch.Tensor]) -> None:
        self.meetings.append(Meeting(len(self.nodes), mesh, list(map(self.stand_ins.var, tensors)), user_line()))

    def draws_sharded(self, mesh: Mesh, op: Any, is_split: bool) -> None:
        self.sharded_draws[len(self.nodes)] = mesh, op, is_split


def _expose(symbol: Symbol) -> None:
    for buffer in symbol.buffers:
        buffer.is_exposed = True
