"""A tensor's `repr`: its layout and the values that this process holds. It looks at shards, and never moves them."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from hp.compat import private
from hp.display.words import printable
from hp.layout import Coords, Dim
from hp.runtime.context import state
from hp.runtime.tensor import ShardedTensor
from hp.runtime.value import Value


def _runs(dim: Dim, indices: Sequence[int]) -> list[tuple[Coords, slice, slice]]:
    """For each run of `indices` that one rank holds: that rank, the run's place in its shard, and in `indices`."""
    runs: list[tuple[Coords, slice, slice]] = []
    for place, index in enumerate(indices):
        owner, local, inner = dim.owner(index), 0, dim.size
        for factor in dim:
            inner //= factor.size
            start, stop = factor.span(owner)
            local = local * (stop - start) + index // inner % factor.size - start
        first = local, place
        if runs and runs[-1][0] == owner and runs[-1][1].stop == local:
            _, source, target = runs.pop()
            first = source.start, target.start
        runs.append((owner, slice(first[0], local + 1), slice(first[1], place + 1)))
    return runs


def _assembled(value: Value, at: Coords) -> str:
    """What the ranks at `at` hold between them. Of a large tensor, only the edges that torch prints are copied."""
    layout, options = value.layout, private.PRINT_OPTIONS
    edge, cut = options.edgeitems, layout.numel > options.threshold
    if not layout.numel:
        return str(value.shards[0].new_empty(layout.shape))
    picks = [[*range(edge + 1), *range(n - edge, n)] if cut and n > 2 * edge else range(n) for n in layout.shape]
    edges = value.shards[0].new_empty([len(pick) for pick in picks])
    for runs in itertools.product(*map(_runs, layout.dims, picks)):
        coords = at | {axis: index for owner, _, _ in runs for axis, index in owner.items()}
        shard = value.shards[layout.mesh.slot(coords, layout.axes)]
        edges[tuple(run[2] for run in runs)] = shard.detach()[tuple(run[1] for run in runs)]
    with private.print_options(threshold=0 if cut else options.threshold):
        return str(edges)


def _named(coords: Coords) -> str:
    return printable(", ".join(f"{axis}={index}" for axis, index in coords.items()))


def _simulated(value: Value) -> Iterator[str]:
    layout, mesh = value.layout, value.layout.mesh
    terms = mesh.coords(list(dict(layout.pending)))
    shown = terms[: 4 if layout.numel <= 32 else 1]
    for at in shown:
        if layout.pending:
            yield f"rank {mesh.rank_at(at)} holds:" if layout.is_manual else f"the term at {_named(at)}:"
        yield _assembled(value, at | dict(layout.owners))
    if len(terms) > len(shown):
        yield f"and {len(terms) - len(shown)} more"


def _distributed(value: Value) -> Iterator[str]:
    layout, mesh = value.layout, value.layout.mesh
    here = mesh.local_coords[0]
    if not dict(layout.owners).items() <= here.items():
        yield f"no values here: they are at {_named(dict(layout.owners))}, and are fetched when read"
        return
    if layout.fetched.axes:
        spans = (
            "{}:{}".format(*dim[0].span(here)) if len(dim) == 1 else f"{dim.length(here)} interleaved"
            for dim in layout.dims
        )
        term = "one term of " * (bool(layout.pending) and not layout.is_manual)
        yield f"rank {mesh.rank_at(here)} holds" + (":" if layout.is_manual else f" {term}[{', '.join(spans)}]:")
    yield str(value.shards[0].detach())


def _contents(value: Value) -> Iterator[str]:
    if state.tracer or isinstance(value.shards[0], private.FakeTensor):
        yield "no values: it is being traced"
    elif value.layout.is_elsewhere:
        yield f"no values here: they are on {printable(str(value.layout.home))}"
    elif value.shards[0].is_meta:
        yield "no values: it is on the meta device"
    elif value.memory.is_stale():
        yield "no values yet: this view is fetched from its base when read"
    else:
        yield from (_simulated if value.layout.mesh.backend == "simulated" else _distributed)(value)


def _autograd(x: torch.Tensor) -> str:
    # Asking a view for its grad_fn may replay the view, which a tracer would record.
    try:
        node = None if state.tracer else x.grad_fn
    except RuntimeError:  # a view made under no_grad, whose base has been written since
        return ", grad_fn=<Invalid>"
    return f", grad_fn=<{type(node).__name__}>" if node else ", requires_grad=True" * x.requires_grad


def tensor_repr(x: ShardedTensor) -> str:
    layout = x._value.layout
    with private.no_torch_function_at_all():
        name, autograd = "Parameter" if isinstance(x, torch.nn.Parameter) else "ShardedTensor", _autograd(x)
    described = f"{layout.automatic}, inside shard_map" if layout.is_manual else str(layout)
    with private.no_modes(), private.below_autograd(), private.lazy_signs():
        return "\n".join([f"{name}({printable(described)}{autograd})", *_contents(x._value)])
