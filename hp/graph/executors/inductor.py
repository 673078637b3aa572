"""Hand a program to Inductor."""

import math
import operator
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hp.compat import patches, private
from hp.compat.private import Op
from hp.graph.executors import aliases, opaque
from hp.graph.lowering.overlap import await_late, must_take_turns, wait
from hp.graph.program import Exchange, Kernel, Program, Var, mapped, variables
from hp.runtime.agreement import agree
from hp.runtime.backends import distributed

aten = torch.ops.aten

_INEXACT_VIEWS = (aten.unfold.default, aten.expand.default, aten.as_strided.default)


def accepts(program: Program) -> bool:
    """Inductor can't follow a generator being reseeded, nor every write. Before 2.13 it drops linalg's checks."""
    if torch.__version__ < "2.13" and any(
        kernel.target is aten._linalg_check_errors.default for kernel in program.kernels
    ):
        return False
    only_ops = all(isinstance(kernel.target, Op | Exchange) for kernel in program.kernels)
    return only_ops and bool(program.inputs) and _can_follow_writes(program)


def _can_follow_writes(program: Program) -> bool:
    """Not to inputs that share memory, nor through a view that may repeat or skip elements.

    Inductor rebuilds a base from its written view. Through `unfold`, that zeroes the elements which no window has.
    What it rebuilds may have other strides, which `as_strided` would misread.
    """
    written = program.written
    if any(
        kernel.target is aten.as_strided.default and kernel.reads[0].storage in written for kernel in program.kernels
    ):
        return False
    homes = [var.storage for var in program.inputs]
    inexact = {var for var in program.inputs if homes.count(var.storage) > 1 or 0 in var.form[1]}
    for kernel in program.kernels:
        if any(var in inexact and var.storage in kernel.writes for var in kernel.reads):
            return False
        if kernel.is_view and (kernel.args[0] in inexact or kernel.target in _INEXACT_VIEWS):
            inexact.update(kernel.outs)
    return True


def _is_native_sum(kernel: Kernel) -> bool:
    hops, device = kernel.target.hops, kernel.reads[0].device
    mesh = hops[0].source.mesh
    if mesh.backend != "distributed" or distributed.backend(mesh).is_private(device):
        return False
    nbytes = sum(math.prod(var.shape) * var.dtype.itemsize for var in kernel.reads)
    if distributed.is_small(nbytes, device, mesh.count(hops[0].axes)):
        return False  # it may go through shared memory, as it would on a rank whose compiler has failed
    return all(map(distributed.is_plain_sum, hops))


def _only_sums(program: Program) -> bool:
    """Whether torch's own collectives will do for all. Inductor keeps those in order, and calls them without Python."""
    kernels = [kernel for kernel in program.kernels if isinstance(kernel.target, Exchange)]
    if any(must_take_turns(first, kernel) for first in kernels[:1] for kernel in kernels):
        return False  # Inductor may start a sum before it has waited for the last
    return not agree.always() and all(map(_is_native_sum, kernels))


def _native_sum(kernel: Kernel) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A function that starts it, and one that waits for what that gave."""
    hop, ops, shapes = kernel.target.hops[0], torch.ops._c10d_functional, [var.shape for var in kernel.reads]
    group = distributed.backend(hop.source.mesh).group(hop.axes, kernel.reads[0].device)

    def start_sum(*shards: torch.Tensor) -> torch.Tensor:
        return ops.all_reduce(torch.cat([shard.flatten() for shard in shards]), "sum", group.group_name)

    def finish_sum(started: torch.Tensor) -> list[torch.Tensor]:
        total = ops.wait_tensor(started)
        return [part.view(shape).clone() for part, shape in zip(total.split(list(map(math.prod, shapes))), shapes)]

    return start_sum, finish_sum


def _sample(drawn: Any) -> torch.Tensor:
    """An element of a draw, for the graph to return. Inductor would drop an unused draw, and so shift later ones."""
    return (drawn if isinstance(drawn, torch.Tensor) else drawn[0]).flatten()[:1].clone()


def _graph(program: Program, numbers: list[int]) -> torch.fx.GraphModule:
    """It adds to `numbers` those under which its opaque kernels are registered."""
    graph, root = torch.fx.Graph(), torch.nn.Module()
    names: dict[Var, Any] = {var: graph.placeholder(f"v{i}") for i, var in enumerate(program.inputs)}
    device = max((var.device for var in program.inputs), key=lambda device: device.type != "cpu")
    token = graph.call_function(aten.empty.memory_format, ([1],), {"device": device})

    def constant(tensor: torch.Tensor) -> Any:
        root.register_buffer(name := f"c{len(graph.nodes)}", tensor)
        return graph.get_attr(name)

    def bind(out: Any, value: Any) -> None:
        if isinstance(out, Var):
            names[out] = value
        for i, item in enumerate(out if isinstance(out, list | tuple) else ()):
            if any(variables(item)):
                bind(item, graph.call_function(operator.getitem, (value, i)))

    native, draws, finishers = _only_sums(program), [], dict[Var, Any]()
    for kernel in await_late(program).kernels:
        if isinstance(kernel.target, Exchange) and native:
            start, finishers[kernel.out] = _native_sum(kernel)
            names[kernel.out] = graph.call_function(start, tuple(names[var] for var in kernel.reads))
        elif kernel.target is wait and native:
            bind(kernel.outs, graph.call_function(finishers[kernel.args[0]], (names[kernel.args[0]],)))
        elif isinstance(kernel.target, Exchange) or kernel.target is wait or opaque.is_opaque(kernel):
            operands, count = [names[var] for var in opaque.operands(kernel)], len(opaque.made(kernel))
            number, forms = opaque.register(kernel)
            numbers.append(number)
            value = graph.call_function(torch.ops.hp.as_it_is.default, (operands, token, number, forms))
            *values, token = (graph.call_function(operator.getitem, (value, i)) for i in range(count + 1))
            if kernel.writes:
                values = [graph.call_function(aten.copy_.default, (names[kernel.args[0]], values[0]))]
            names.update(zip(kernel.outs, values))
        else:
            args, kwargs = mapped(names.__getitem__, mapped(constant, (kernel.args, kernel.kwargs), torch.Tensor))
            bind(kernel.out, value := graph.call_function(kernel.target, args, kwargs))
            if torch.Tag.nondeterministic_seeded in kernel.target.tags:
                draws.append(graph.call_function(_sample, (value,)))
    graph.output((*(names[var] for var in program.outputs), token, *draws))
    return torch.fx.GraphModule(root, graph)


def build(program: Program) -> Callable[..., Any] | None:
    """None, with a warning, if Inductor fails."""
    with private.no_modes(), torch.no_grad(), private.no_autocast():
        with private.FakeTensorMode(allow_non_fake_inputs=True):
            examples = [var.blank() for var in program.inputs]
        graph = _graph(program, numbers := list[int]())
        try:
            with patches.scalar_atomic_adds():
                compiled = private.inductor(graph, examples, aliases.copy_overlaps, bool(program.exchanges))
        except Exception as error:  # each of its stages raises kinds of its own
            warnings.warn(f"hp.jit replays a program without compiling it, as Inductor failed: {error}", stacklevel=1)
            opaque.forget(numbers)
            return None

    written, share_as_traced = program.written_inputs(), aliases.Sharing(program)

    def run(inputs: list[torch.Tensor]) -> Any:
        inputs = list(inputs)
        for i in written:  # Inductor would bump each one's version, even where an eager run doesn't
            inputs[i] = inputs[i].data
        try:
            return share_as_traced(inputs, list(compiled(*inputs)[: len(program.outputs)]))
        except RuntimeError as error:
            if not private.is_from_a_collective(error):
                raise
            exchange = program.exchanges[0]
            label = f"a compiled program, whose first is for {exchange.entry.op} ({exchange.entry.where})"
            raise distributed.backend(exchange.hops[0].source.mesh).gave_up("a collective", label, error) from None

    weakref.finalize(run, opaque.forget, numbers)
    return run
