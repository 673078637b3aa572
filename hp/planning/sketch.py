"""A sketch: the step's graph on one rank, with what the search needs to know of it."""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hp.compat.private import Op
from hp.graph.graph import Kind, Node, Symbol
from hp.layout import Mesh
from hp.ops.schema import schema_of
from hp.planning.depth import DEPTHS, Stack
from hp.planning.trials import Source, Specs, Subject
from hp.runtime.tensor import unwrap
from hp.timing.arithmetic import flops_of, is_attention
from hp.timing.costs import kernel_seconds
from hp.timing.hardware import Hardware
from hp.timing.work import works_of
from hp.transforms.explaining import Explaining

_COPIES = ("_to_copy", "clone", "_unsafe_view")
_LARGE = 0.01  # of the bytes of all sources


class Call(NamedTuple):
    """Of a submodule."""

    name: str
    nodes: range  # their positions in the trace
    result: Symbol | None  # if it is one tensor


class _Sketching(Explaining):
    sketches_experts = True

    def __init__(self) -> None:
        super().__init__(is_trial=True)
        self.experts: list[Symbol] = []
        self.calls: list[Call] = []  # an inner one before the one around it
        self._starts: list[int] = []

    def meets_experts(self, matrices: torch.Tensor) -> None:
        self.experts.append(self.tracer.symbol(unwrap(matrices)[0]))

    def enter(self, *_: Any) -> None:
        self._starts.append(len(self.tracer.nodes))

    def leave(self, name: str, module: Any, args: Any, out: Any) -> None:
        result = self.tracer.symbols.find(unwrap(out)[0]) if isinstance(out, torch.Tensor) else None
        self.calls.append(Call(name, range(self._starts.pop(), len(self.tracer.nodes)), result))


def nbytes(symbol: Symbol) -> int:
    (var,) = symbol.shards
    return torch.Size(var.shape).numel() * var.dtype.itemsize


def name_of(node: Node) -> str:
    return schema_of(node.op).name if isinstance(node.op, Op) else ""


def is_product(node: Node) -> bool:
    return any(map(flops_of, node.kernels)) and not is_attention(name_of(node))


@dataclasses.dataclass(eq=False)
class Sketch:
    stacks: list[Stack]  # of which only the first layers were traced
    forward: dict[Node, int]  # each op of a forward pass, with its position in the trace
    sources: dict[Symbol, Source]
    calls: list[Call]
    given_experts: list[Symbol]
    trained: set[Source]  # the module's parameters, and arguments that require grad
    # Over the whole depth, in kernels:
    repeats: dict[Node, float]  # how many nodes of the whole model each stands for
    seconds: dict[Node, float]  # each one's, with its share of backward's
    update_seconds: float  # of what follows backward, for a byte of weights
    kernels: float
    is_training: bool
    state_bytes: float  # that lasts, for a byte of weights: gradients and the optimizer's
    peak_bytes: int  # of the shallow step
    writes: bool  # to Python's state
    guessed: bool  # as for `explain`
    other_bytes: int  # of the tensors from outside that are no sources

    @functools.cached_property
    def makers(self) -> dict[Symbol, Node]:
        return {
            symbol: node for node in reversed(self.forward) for symbol in node.results if symbol not in node.operands
        }

    def origins(self, symbol: Symbol) -> Iterator[Symbol]:
        """Itself, and then what it is a view or a copy of, and so on."""
        yield symbol
        if (node := self.makers.get(symbol)) and (schema_of(node.op).is_view or name_of(node) in _COPIES):
            yield from self.origins(node.operands[0])

    def source_of(self, symbol: Symbol) -> Source | None:
        return next((self.sources[s] for s in self.origins(symbol) if s in self.sources), None)

    @functools.cached_property
    def matrices(self) -> dict[Source, None]:
        """The weights of products, and tables. Where nothing says which are weights, they are those on the right."""
        found = []
        for node in self.forward:
            if name_of(node) == "embedding":
                found.append(self.source_of(node.operands[0]))
            elif is_product(node):
                sources = [self.source_of(symbol) for symbol in node.operands if len(symbol.shards[0].shape) > 1]
                found += [source for source in sources if source in self.trained] if self.trained else sources[1:]
        return dict.fromkeys(source for source in found if source is not None)

    @functools.cached_property
    def causal_seconds(self) -> float:
        attentions = [node for node in self.forward if is_attention(name_of(node))]
        bound = {node: schema_of(node.op).bind(node.args, dict(node.kwargs)) for node in attentions}
        return sum(self.seconds[node] for node in attentions if bound[node].get("is_causal"))

    @functools.cached_property
    def weights(self) -> dict[Source, None]:
        return dict.fromkeys(s for s in self.sources.values() if s in self.trained or s in self.matrices)

    @functools.cached_property
    def data(self) -> dict[Source, None]:
        """The other arguments, and the buffers that are large, such as a cache of keys."""
        least = _LARGE * sum(map(nbytes, self.sources))
        large = (source for symbol, source in self.sources.items() if isinstance(source, int) or nbytes(symbol) > least)
        return dict.fromkeys(source for source in large if source not in self.weights)

    @functools.cached_property
    def experts(self) -> dict[Source, None]:
        """The weights that are stacks of experts."""
        grouped = [node.operands[1] for node in self.forward if "grouped_mm" in name_of(node)]
        sources = (self.source_of(s) for s in (*self.given_experts, *grouped) if len(s.shards[0].shape) == 3)
        return dict.fromkeys(source for source in sources if source in self.weights and source is not None)


def sketch_of(subject: Subject, stacks: list[Stack], device: torch.device, hardware: Hardware) -> Sketch:
    policy, mesh, sources = _Sketching(), Mesh((1,), ("x",), device=device, backend="abstract"), dict[Symbol, Source]()
    trained = {source for source, x in subject.sources.items() if x.requires_grad or isinstance(x, torch.nn.Parameter)}

    def step(*args: Any) -> Any:
        for source, x in dataclasses.replace(subject, args=args).sources.items():
            sources.setdefault(policy.tracer.symbol(x), source)
        return subject.fn(*args)

    with subject.sharded(Specs(mesh, {}, {}), stacks, DEPTHS[0]) as args:
        for name, inner in subject.module.named_modules():
            inner.register_forward_pre_hook(policy.enter)
            inner.register_forward_hook(functools.partial(policy.leave, name), always_call=True)
        peak = subject.explained(policy, mesh, args, step).peak_bytes

    nodes = policy.tracer.nodes
    last = max((k for k, node in enumerate(nodes) if node.phase % 2), default=len(nodes))
    forward = {n: k for k, n in enumerate(nodes[:last]) if not n.phase % 2 and n.kind is Kind.OP and name_of(n)}
    times = collections.defaultdict[int, float](lambda: 1)
    layers = {name: len(stack.keys) / DEPTHS[0] for stack in stacks for name in stack.names[: DEPTHS[0]]}
    for call in policy.calls:
        times.update(dict.fromkeys(call.nodes if call.name in layers else (), layers.get(call.name, 1)))
    costs = [sum(kernel_seconds(work, hardware) for work in works_of(node.kernels, {})) for node in nodes]
    with_backward = sum(costs[: last + 1]) / (sum(costs[k] for k in forward.values()) or 1)
    weights = sum(nbytes(symbol) for symbol, source in sources.items() if source in trained) or 1
    kernels = sum(len(node.kernels) for node in nodes[: last + 1]) / max(len(forward), 1)
    outside = {var.storage for var in policy.tracer.stand_ins.external}
    return Sketch(
        stacks=stacks,
        forward=forward,
        sources=sources,
        calls=policy.calls,
        given_experts=policy.experts,
        trained=trained,
        repeats={node: times[k] for node, k in forward.items()},
        seconds={node: costs[k] * times[k] * with_backward for node, k in forward.items()},
        update_seconds=sum(costs[last + 1 :]) / weights,
        kernels=kernels * sum(times[k] for k in forward.values()),
        is_training=last < len(nodes),
        state_bytes=sum(var.storage.nbytes for var in policy.optimizers.made) / weights + (last < len(nodes)),
        peak_bytes=peak,
        writes=bool(policy.python.undone),
        guessed=policy.guessed,
        other_bytes=sum(storage.nbytes for storage in outside - {symbol.shards[0].storage for symbol in sources}),
    )
