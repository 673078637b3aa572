"""The graph: a function's ops and moves in order, on global tensors. It is the same on every rank.

Each node also carries this rank's kernels for it. Those differ where shards are empty, so a pass may rewrite them, but
must never decide anything by them. Nor by what plain ops do to an exposed buffer.
"""

import dataclasses
import enum
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hp.graph.program import Exchange, Kernel, Var, changed, mapped
from hp.layout import Home, Layout
from hp.layout.moves import Hop
from hp.ops.operand import Operand
from hp.ops.schema import results
from hp.runtime import buckets
from hp.runtime.record import Collective


class Buffer:
    """Stands for some memory, on all ranks."""

    inputs = 0  # how many inputs lie in it. On another call, several may lie differently in it
    is_exposed = False  # the user holds its shards as plain tensors, which each rank may read and write as it likes


@dataclasses.dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor of the graph."""

    operand: Operand | None  # its layout and strides, or None if it is plain
    offset: int
    buffers: tuple[Buffer, ...]  # its own memory first, and then any other whose writes reach it
    shards: tuple[Var, ...]  # this rank's

    @property
    def layout(self) -> Layout | None:
        return self.operand.layout if self.operand else None

    @property
    def home(self) -> Home | None:
        return self.operand.layout.home if self.operand else None

    @property
    def is_exposed(self) -> bool:
        return any(buffer.is_exposed for buffer in self.buffers)

    def __str__(self) -> str:
        return str(self.layout or f"plain {self.shards[0]}")


class Kind(enum.Enum):
    OP = "an op of the user's"
    PART = "the part of such an op that comes before a move in the middle of it"
    MOVE = "a hop: a collective, or a local step to another layout"
    REQUEST = "a function of hp's that hands on what its moves gave, as `hp.reshard` does"


class Move(NamedTuple):
    """The `op` of a move. Several hops are a bucket, and travel together."""

    hops: tuple[Hop, ...]
    collective: Collective | None  # None for a local hop


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    kind: Kind
    op: Any  # an ATen op, a Move, or the name of a function
    args: Sequence[Any] = ()  # as the user gave them, with a Symbol for each tensor
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    results: Sequence[Symbol] = ()
    moved: dict[Symbol, Symbol] = dataclasses.field(default_factory=dict)  # for an operand, what was read in its place
    kept: list[Symbol] = dataclasses.field(default_factory=list)  # what it makes for later nodes, besides its results
    reads: list[Symbol] = dataclasses.field(default_factory=list)  # all whose values it needs
    writes: list[Buffer] = dataclasses.field(default_factory=list)
    pinned: bool = False  # it has an effect besides its results and writes, such as a random draw
    sharded: bool = True  # a sharded tensor takes part
    number: int = 0  # of the sharded op or request that it is, or that it serves
    phase: int = 0  # counts the changes between forward and backward, so it is odd in backward
    line: str = ""  # the user's; in backward, that of the forward op
    layer_size: int = 0  # the elements of one layer's shards, where the model has told the tracer
    kernels: list[Kernel] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def operands(self) -> list[Symbol]:
        return [item for item in results([self.args, *self.kwargs.values()]) if isinstance(item, Symbol)]

    @property
    def collective(self) -> Collective | None:
        return self.op.collective if self.kind is Kind.MOVE else None

    @property
    def resumes(self) -> bool:
        """Whether it is what is left of an op after a move in its middle."""
        return any(not symbol.shards for symbol in self.reads)

    def around_exchange(self) -> tuple[list[Kernel], Kernel, list[Kernel]]:
        """A collective's kernels: those that prepare its shards, the one that sends them, and those that follow."""
        k = next(k for k, kernel in enumerate(self.kernels) if isinstance(kernel.target, Exchange))
        return self.kernels[:k], self.kernels[k], self.kernels[k + 1 :]

    def replace(self, **changes: Any) -> "Node":
        return changed(self, changes, ("operands",) if "args" in changes or "kwargs" in changes else ())


def packed(members: Sequence[Node]) -> Node:
    """One move that does the work of several."""
    if len(members) == 1:
        return members[0]
    befores, exchanges, afters = zip(*(node.around_exchange() for node in members))
    entry = buckets.entry_of([node.op.collective for node in members])
    target = Exchange(tuple(hop for kernel in exchanges for hop in kernel.target.hops), entry)
    sent, arrived = [group for k in exchanges for group in k.args[0]], [group for k in exchanges for group in k.out]
    return members[0].replace(
        op=Move(tuple(hop for node in members for hop in node.op.hops), entry),
        args=[source for node in members for source in node.args],
        reads=[source for node in members for source in node.reads],
        results=[result for node in members for result in node.results],
        kept=[copy for node in members for copy in node.kept],
        pinned=any(node.pinned for node in members),
        kernels=[*sum(befores, []), exchanges[0].replace(target=target, args=(sent,), out=arrived), *sum(afters, [])],
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Graph:
    inputs: Sequence[Symbol]
    nodes: Sequence[Node]
    outputs: Sequence[Symbol]

    @staticmethod
    def of(nodes: Sequence[Node], outputs: Sequence[Symbol], first: Sequence[Symbol] = ()) -> "Graph":
        """Its inputs are `first`, and whatever else it uses without making it."""
        inputs, made = dict.fromkeys(first), set[Symbol]()
        for node in nodes:
            inputs.update(dict.fromkeys(symbol for symbol in (*node.operands, *node.reads) if symbol not in made))
            made.update(symbol for symbol in (*node.results, *node.kept) if symbol not in inputs)
        inputs.update(dict.fromkeys(symbol for symbol in outputs if symbol not in made))
        return Graph(list(inputs), nodes, outputs)

    @property
    def collectives(self) -> list[Collective]:
        return [node.collective for node in self.nodes if node.collective]

    @property
    def homes(self) -> set[Home]:
        symbols = [*self.inputs, *(symbol for node in self.nodes for symbol in node.results)]
        return {symbol.home for symbol in symbols if symbol.home}

    def dependencies(self) -> dict[Node, list[Node]]:
        """For each node, those that must run before it: for a symbol, for a write, or as both are pinned."""
        maker: dict[Symbol, Node] = {}
        writer: dict[Buffer, Node] = {}
        readers: dict[Buffer, list[Node]] = {}
        found, pinned = {}, list[Node]()
        for node in self.nodes:
            read = [buffer for symbol in node.reads for buffer in symbol.buffers]
            before = [maker[symbol] for symbol in (*node.operands, *node.reads) if symbol in maker]
            before += [writer[buffer] for buffer in read + node.writes if buffer in writer]
            found[node] = before + [reader for buffer in node.writes for reader in readers.pop(buffer, [])]
            if node.pinned:
                found[node], pinned = found[node] + pinned, [node]
            maker.update(dict.fromkeys([*node.results, *node.kept], node))
            writer.update(dict.fromkeys(node.writes, node))
            for buffer in read:
                readers.setdefault(buffer, []).append(node)
        return found

    def __repr__(self) -> str:
        names = _Names()
        lines = ["graph(", *(f"    {names[symbol]}: {symbol}," for symbol in self.inputs), "):"]
        lines += [f"    {_line(node, names)}" for node in self.nodes]
        return "\n".join([*lines, f"    return {', '.join(names[symbol] for symbol in self.outputs)}"])


class _Names(dict[Symbol, str]):
    def __missing__(self, symbol: Symbol) -> str:
        return self.setdefault(symbol, f"%{len(self)}")

    def spelled(self, item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(self.spelled, item))}]"
        if isinstance(item, torch.device):  # its index differs between ranks
            return item.type
        return self[item] if isinstance(item, Symbol) else repr(item)


def _line(node: Node, names: _Names) -> str:
    args, kwargs = mapped(lambda symbol: node.moved.get(symbol, symbol), (node.args, node.kwargs), Symbol)
    arguments = [*map(names.spelled, args), *(f"{name}={names.spelled(item)}" for name, item in kwargs.items())]
    name, remarks = f"begin {node.op}" if node.kind is Kind.PART else node.op, [os.path.basename(node.line)]
    if node.kind is Kind.MOVE:
        name = node.op.hops[0].kind
    if entry := node.collective:
        remarks = [f"over {', '.join(entry.axes)}", f"{entry.nbytes:,} B", f"for {entry.op}"]
    made = ", ".join(f"{names[symbol]}: {symbol}" for symbol in node.results)
    remarks += [f"keeps {names[symbol]}" for symbol in node.kept if symbol.shards]
    call = f"{name}({', '.join(arguments)})  # {', '.join(remarks)}"
    return f"{made} = {call}" if made else call
