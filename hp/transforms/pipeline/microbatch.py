"""One microbatch as a graph: its forward, and a backward that hands each parameter's gradient over as it comes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.errors import ShardingError
from hp.graph.graph import Buffer, Graph, Kind, Node, Symbol
from hp.graph.passes.dead_work import drop_dead_work
from hp.graph.program import free
from hp.graph.tracer import Tracer
from hp.runtime.context import state
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import layout_or_none
from hp.transforms.jit.outputs import refreshed
from hp.transforms.jit.step.grads import behind

aten = torch.ops.aten
REQUEST = Request("hp.pipeline")
NO_STAGES = "has no stages"
IN_FORWARD, IN_BACKWARD = 0, 1  # the phases of its nodes


class Unpipelinable(Exception):
    """Stages that work at the same time would not give what the loop gives. The cause reads on from the line."""

    def __init__(self, line: str, cause: str) -> None:
        self.line, self.cause = line, cause


class Term(NamedTuple):
    """A leaf's gradient is the sum of its terms, which may be on several stages, and pending."""

    leaf: torch.Tensor
    symbol: Symbol


class Shared(NamedTuple):
    """What an input stands for that all microbatches have. Each field is equal in all their traces."""

    memory: Hashable
    tensor: Hashable


@dataclasses.dataclass(frozen=True)
class Microbatch:
    graph: Graph
    result: Symbol
    terms: list[Term]
    shared: Mapping[Symbol, Shared]

    @property
    def memories(self) -> dict[Buffer, Hashable]:
        return {symbol.buffers[0]: name.memory for symbol, name in self.shared.items()}


def tracing_one() -> contextlib.AbstractContextManager[None]:
    return state.set(inside=True, pipelined=True, sync=False)


def check_result(out: Any) -> None:
    if not isinstance(out, torch.Tensor):
        raise ShardingError(
            f"the function given to hp.pipeline returned a {type(out).__name__}. Return one tensor, such as `.loss`."
        )
    if out.ndim and torch.is_grad_enabled():
        raise ShardingError(
            f"the function given to hp.pipeline returned a loss of shape {tuple(out.shape)}, but it must be 0-d. "
            "Reduce it with .mean() or .sum(), or call the pipeline under torch.no_grad() for results of any shape."
        )


def finished(
    tracer: Tracer,
    start: int,
    out: torch.Tensor,
    backward: Callable[[list[torch.Tensor]], None],
    shared: Callable[[Symbol], Shared | None],
) -> Microbatch:
    """For a forward that has just given `out`, and whose nodes begin at `start`.

    backward: runs `out.backward()`, and is told the leaves from outside that may get a gradient.
    """
    result, middle = _settled(tracer, out.detach()), len(tracer.nodes)
    terms = _gradients(tracer, start, out, backward) if torch.is_grad_enabled() else []
    nodes = [
        node.replace(phase=int(position >= middle), kernels=[k for k in node.kernels if k.target is not free])
        for position, node in enumerate(tracer.nodes[start:], start)
    ]
    sums = _Sums(nodes)
    terms = [Term(leaf, part) for leaf, symbol in terms for part in sums.parts(symbol)]
    graph = drop_dead_work(Graph.of(nodes, [result, *(term.symbol for term in terms)]))
    graph = Graph.of(graph.nodes, graph.outputs)
    return Microbatch(graph, result, terms, {s: name for s in graph.inputs if (name := shared(s)) is not None})


def _settled(tracer: Tracer, x: torch.Tensor) -> Symbol:
    """With nothing left to do but sums."""
    layout = layout_or_none(x)
    if layout and (layout.owners or any(kind != "sum" for _, kind in layout.pending)):
        x = move(x, layout.reduced, REQUEST)
    refreshed([x])
    return tracer.symbol(x)


def _gradients(tracer: Tracer, start: int, loss: torch.Tensor, backward: Callable[..., None]) -> list[Term]:
    """No `.grad` changes: each is taken just before autograd would store it."""
    with private.no_torch_function_at_all():
        stores = {id(n.variable): n for n in behind([loss.grad_fn]) if type(n) is private.AccumulateGrad}
        hidden = [x for x, _ in tracer.captured.values() if x.requires_grad and x.is_leaf and id(x) not in stores]
    for x in hidden:  # a reentrant checkpoint doesn't show its graph
        stores[id(x)] = torch.autograd.graph.get_gradient_edge(x).node
    made, taken = {symbol for node in tracer.nodes[start:] for symbol in node.results}, list[Any]()
    outer = [node for node in stores.values() if tracer.symbol(node.variable) not in made]

    def take(leaf: torch.Tensor, grads: Any) -> Any:
        if grads[0] is not None:
            taken.append((leaf, grads[0]))
        return (None,)

    with contextlib.ExitStack() as hooks:
        for node in outer:
            hooks.enter_context(node.register_prehook(functools.partial(take, node.variable)))
        backward([node.variable for node in outer])
    return [Term(leaf, _settled(tracer, grad)) for leaf, grad in taken]


class _Sums:
    """Takes apart a gradient that autograd has added up across stages, so that each stage can keep its own term."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.maker = {symbol: node for node in reversed(nodes) for symbol in node.results if node.kind is Kind.OP}
        self.position = {node: k for k, node in enumerate(nodes)}
        self.last_write: dict[Buffer, int] = {buffer: k for k, node in enumerate(nodes) for buffer in node.writes}

    def parts(self, symbol: Symbol) -> list[Symbol]:
        node = self.maker.get(symbol)
        if not node or not _adds_or_widens(node, symbol):
            return [symbol]
        buffers = [buffer for item in (symbol, *node.operands) for buffer in item.buffers]
        if any(self.last_write.get(buffer, -1) > self.position[node] for buffer in buffers):
            return [symbol]
        parts = [part for operand in node.operands for part in self.parts(operand)]
        if len(parts) == 1:  # the total widens it as it adds
            return parts
        return parts if any(part.home != symbol.home for part in parts) else [symbol]


def _adds_or_widens(node: Node, result: Symbol) -> bool:
    layouts: list[Any] = [symbol.layout for symbol in (result, *node.operands)]
    if not all(x and x.shape == layouts[0].shape and not x.owners for x in layouts):
        return False
    if any(len(symbol.buffers) > 1 for symbol in node.operands):  # it may be a mirror
        return False
    if any(kind != "sum" for x in layouts for _, kind in x.pending):
        return False
    if any(torch.promote_types(x.dtype, layouts[0].dtype) != layouts[0].dtype for x in layouts):
        return False
    is_sum = node.op is aten.add.Tensor and len(node.operands) == 2 and not node.kwargs
    return is_sum or node.op in (aten._to_copy.default, aten.detach.default)
