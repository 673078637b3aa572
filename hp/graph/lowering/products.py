"""Matmuls that share an input, such as the projections to q, k and v, run as one where their weights are adjacent."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hp.graph.lowering.simplify import Rewriter, prune
from hp.graph.program import Kernel, Program, Storage, Var
from hp.runtime import adjacent

aten = torch.ops.aten


class _Product(NamedTuple):
    kernel: Kernel  # `x @ weight.t()`, perhaps with a bias
    weight: Var
    bias: Var | None

    @property
    def rows(self) -> range:
        """Of the weight, in its block."""
        start = self.weight.storage.place[1]
        return range(start, start + self.weight.shape[0])


@dataclasses.dataclass(frozen=True)
class Joined:
    """A program that takes, in the place of each group of weights, one matrix that has their rows."""

    program: Program
    kept: list[int]  # positions among the original's inputs, which come first
    groups: list[list[int]]

    def taking_the_parts(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """From a function for this program, one for the original."""

        def function(inputs: list[torch.Tensor]) -> Any:
            operands = [inputs[i] for i in self.kept]
            operands += [adjacent.joined([inputs[i] for i in group]) for group in self.groups]
            inputs.clear()
            return run(operands)

        return function if self.groups else run


def _groups(program: Program) -> list[list[_Product]]:
    """The products of each have one input, and weights that follow each other."""
    written, makers = program.written, {var: kernel for kernel in program.kernels for var in kernel.outs}
    homes = collections.Counter(var.storage for var in program.inputs)
    steady = {var for var in program.inputs if homes[var.storage] == 1 and var.storage not in written}
    alike: dict[Any, dict[Var, _Product]] = collections.defaultdict(dict)
    for kernel in program.kernels:
        if kernel.target in (aten.mm.default, aten.addmm.default) and not kernel.kwargs:
            *biases, x, transposed = kernel.args
            if (turn := makers.get(transposed)) and turn.target is aten.t.default and x.storage not in written:
                weight = turn.args[0]
                is_whole = weight.fills_storage and weight.stride == (weight.shape[1], 1) and weight.storage.place
                fit = all(bias.shape == weight.shape[:1] for bias in biases) and 0 not in x.shape
                if is_whole and fit and steady.issuperset([weight, *biases]):
                    key = x, kernel.target, kernel.phase, weight.storage.place[0]
                    alike[key].setdefault(weight, _Product(kernel, weight, *biases or [None]))
    found = []
    for products in alike.values():
        runs: list[list[_Product]] = []
        for product in sorted(products.values(), key=lambda product: product.rows.start):
            if not runs or runs[-1][-1].rows.stop != product.rows.start:
                runs.append([])
            runs[-1].append(product)
        found += [run for run in runs if len(run) > 1]
    return found


def join_products(program: Program) -> Joined:
    wholes: dict[tuple[Var, ...], Var] = {}
    group_of: dict[Kernel, list[_Product]] = {}
    taken: set[Var] = set()
    for group in _groups(program):
        weights = tuple(product.weight for product in group)
        if weights not in wholes and taken.isdisjoint(weights):
            taken.update(weights)
            wholes[weights] = _dense((sum(var.shape[0] for var in weights), weights[0].shape[1]), weights[0])
        if weights in wholes:
            group_of.update({product.kernel: group for product in group})
    kept, places = [var for var in program.inputs if var not in taken], {v: i for i, v in enumerate(program.inputs)}
    new = Rewriter(Program([*kept, *wholes.values()], program.kernels, program.outputs))
    for weights, whole in wholes.items():  # for whatever else reads a weight, such as backward
        for weight, kernel in zip(weights, _slices(whole, 0, [var.shape[0] for var in weights], 0)):
            new.keep(kernel)
            new.stand_in(weight, kernel.out)
    done: set[int] = set()
    for kernel in program.kernels:
        if kernel not in group_of:
            new.keep(new.renamed(kernel))
        elif id(group := group_of[kernel]) not in done:
            done.add(id(group))
            for part in _as_one(group, wholes[tuple(product.weight for product in group)]):
                new.keep(new.renamed(part))
    groups = [[places[var] for var in weights] for weights in wholes]
    return Joined(prune(new.finish()) if groups else program, [places[var] for var in kept], groups)


def _dense(shape: tuple[int, ...], like: Var) -> Var:
    stride = (shape[1], 1) if len(shape) == 2 else (1,)
    return Var(shape, stride, like.dtype, like.device, Storage(torch.Size(shape).numel() * like.dtype.itemsize))


def _slices(whole: Var, dim: int, sizes: Sequence[int], phase: int) -> list[Kernel]:
    kernels = []
    for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        shape = (*whole.shape[:dim], stop - start, *whole.shape[dim + 1 :])
        part = dataclasses.replace(whole, shape=shape, offset=start * whole.stride[dim])
        kernels.append(Kernel(aten.slice.Tensor, (whole, dim, start, stop), {}, part, phase))
    return kernels


def _as_one(group: list[_Product], weights: Var) -> list[Kernel]:
    """Each result is copied out, to have the strides that were traced. Inductor fuses that into what follows."""
    first, width = group[0].kernel, weights.shape[0]
    x, kernels, biases = first.args[-2], [], []
    if group[0].bias:
        biases = [_dense((width,), group[0].bias)]
        kernels.append(Kernel(aten.cat.default, ([product.bias for product in group],), {}, biases[0], first.phase))
    transposed = dataclasses.replace(weights, shape=weights.shape[::-1], stride=weights.stride[::-1])
    out = _dense((x.shape[0], width), first.out)
    kernels += [
        Kernel(aten.t.default, (weights,), {}, transposed),
        first.replace(args=(*biases, x, transposed), out=out),
    ]
    for product, part in zip(group, _slices(out, 1, [len(product.rows) for product in group], first.phase)):
        dense = {"memory_format": torch.contiguous_format}
        kernels += [part, Kernel(aten.clone.default, (part.out,), dense, product.kernel.out, first.phase)]
    return kernels
