"""A trial: `explain` of the user's step under one set of specs. It leaves the module and the arguments as they were."""

import collections
import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from hp import trees
from hp.compat import private
from hp.errors import ShardingError
from hp.graph.graph import Node
from hp.graph.program import free
from hp.layout import Mesh, P
from hp.models.module import distribute_module
from hp.models.plans import compact, named_tensors
from hp.planning.depth import Stack, skip_layers
from hp.runtime.place import distribute, layout_of, reshard
from hp.runtime.record import unwarned
from hp.timing.clock import Timing
from hp.timing.hardware import Hardware
from hp.timing.shares import is_done_elsewhere
from hp.transforms.explain import Explanation, explained_by
from hp.transforms.explaining import Explaining
from hp.transforms.jit.jitted import Jitted
from hp.transforms.shard import shard

Source = str | int  # a module's tensor by name, or an argument's by its position among their distinct tensors


class Specs(NamedTuple):
    mesh: Mesh  # abstract
    of_sources: dict[Source, P]  # the rest is replicated
    of_outputs: dict[str, P]  # by a submodule's name


class Trial(NamedTuple):
    timing: Timing
    peak_bytes: int
    piling_bytes: tuple[int, int]  # what grows with depth: weights and state, and the more of activations and gradients
    out_specs: Any
    nodes: int  # that were traced: what it cost


@dataclasses.dataclass(frozen=True)
class Subject:
    """What `auto` was given."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    module: nn.Module
    may_write: bool = True  # to Python's state, which each trial must then watch

    @property
    def sources(self) -> dict[Source, torch.Tensor]:
        distinct = {id(x): x for x in trees.tensors(self.args)}
        return {**named_tensors(self.module), **dict(enumerate(distinct.values()))}  # type: ignore[dict-item]

    def in_specs(self, specs: Specs) -> tuple[Any, ...]:
        by_id = {id(x): specs.of_sources.get(source, P()) for source, x in self.sources.items()}
        return tuple(spec_tree(arg, lambda x: by_id[id(x)]) for arg in self.args)

    @contextlib.contextmanager
    def sharded(self, specs: Specs, stacks: list[Stack], depth: int) -> Iterator[tuple[Any, ...]]:
        """The module is sharded in the block, with no data. Gives the arguments likewise."""
        with _put_back(self.module), contextlib.ExitStack() as swaps:
            every = {id(x): x for x in named_tensors(self.module).values()}
            skip_layers(self.module, stacks, depth)
            present = named_tensors(self.module)
            used = set(map(id, present.values()))
            for key, x in every.items():  # the optimizer still has those of skipped layers
                swaps.enter_context(private.swapped(x, _without_data(x if key in used else x.new_empty(0), x)))
            plan = compact({name: specs.of_sources.get(name, P()) for name in present})
            outputs = compact({name: specs.of_outputs.get(name) for name, _ in self.module.named_modules()}, None)
            distribute_module(self.module, specs.mesh, plan, outputs=outputs)
            new = {id(x): x for x in every.values()}
            for source, x in self.sources.items():
                if id(x) not in new:
                    blank = distribute(
                        torch.empty_like(x, device="meta"), specs.mesh, specs.of_sources.get(source, P())
                    )
                    new[id(x)] = blank.requires_grad_(x.requires_grad)
            yield trees.map_tensors(lambda x: new[id(x)], self.args)

    def explained(self, policy: Explaining, mesh: Mesh, args: Any, fn: Callable[..., Any]) -> Explanation:
        """For a module that is sharded now."""

        def step(*args: Any) -> Any:
            for x in named_tensors(self.module).values():  # one that is never used takes memory too
                policy.tracer.symbol(policy.meta.on_device(x))
            return fn(*args)

        policy.meta.device, policy.python.is_on = mesh.device, self.may_write
        with unwarned():
            return explained_by(policy, step, args, {})

    def trial(self, specs: Specs, hardware: Hardware, stacks: list[Stack], depth: int = 0) -> Trial:
        is_jitted = isinstance(self.fn, Jitted)
        fn: Any = self.fn.__wrapped__ if type(self.fn) is Jitted else self.fn
        policy, out_specs = Explaining(is_trial=True), []

        def settled(*args: Any) -> Any:
            out = fn(*args)
            out_specs.append(spec_tree(out, _SpecsOfResults(args)))
            return reshard(out, out_specs[-1]) if any(map(layout_of, trees.tensors(out))) else out

        step = Jitted(shard(specs.mesh, None, None)(settled), compile=is_jitted and self.fn._compile)  # type: ignore[attr-defined]
        with self.sharded(specs, stacks, depth) as args:
            report = self.explained(policy, specs.mesh, args, step)
            trained = (layout_of(x).shard_bytes for x in self.module.parameters() if x.requires_grad)
            gradients = sum(trained) if any(node.phase for node in policy.tracer.nodes) else 0
        if node := next(filter(is_done_elsewhere, policy.tracer.nodes), None):
            raise ShardingError(f"the plan leaves the first rank out of a product ({node.line}). Pin an even split.")
        lasting = {var.storage for var in (*policy.tracer.stand_ins.external, *policy.optimizers.made)}
        piling = sum(storage.nbytes for storage in lasting), max(gradients, _saved_bytes(policy.tracer.nodes))
        return Trial(report.timing(hardware), report.peak_bytes, piling, out_specs[-1], len(policy.tracer.nodes))


def _saved_bytes(nodes: list[Node]) -> int:
    """What the first forward pass has made, and still holds at its end."""
    kernels = [kernel for node in nodes if not node.phase for kernel in node.kernels]
    made = {var.storage for kernel in kernels for var in kernel.outs if not var.storage.external}
    return sum(storage.nbytes for storage in made - {kernel.args[0] for kernel in kernels if kernel.target is free})


def _without_data(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    new = torch.empty_like(x, device="meta")
    return nn.Parameter(new, like.requires_grad) if isinstance(like, nn.Parameter) else new


@contextlib.contextmanager
def _put_back(module: nn.Module) -> Iterator[None]:
    """In the block, each submodule has copies of its tables of hooks, tensors and children."""
    before = {inner: dict(vars(inner)) for inner in module.modules()}
    for inner, attributes in before.items():
        vars(inner).update({k: copy.copy(v) for k, v in attributes.items() if isinstance(v, dict | set | list)})
    try:
        yield
    finally:
        for inner, attributes in before.items():
            vars(inner).clear()
            vars(inner).update(attributes)


class _SpecsOfResults:
    """Results of an argument's shape, such as new weights or gradients, get those arguments' specs in turn."""

    def __init__(self, args: Any) -> None:
        alike = collections.defaultdict(list)
        for layout in map(layout_of, trees.tensors(args)):
            alike[layout.shape, layout.dtype].append(layout.spec)
        self.supplies = {form: itertools.cycle(specs) for form, specs in alike.items()}

    def __call__(self, x: torch.Tensor) -> P | None:
        if not (layout := layout_of(x)):
            return None
        supply = self.supplies.get((layout.shape, layout.dtype))
        return next(supply) if supply else layout.fetched.reduced.spec if layout.ndim else P()


def spec_tree(tree: Any, spec_of: Callable[[torch.Tensor], P | None]) -> Any:
    """Made of tuples and dicts, so that it prints as code. One spec stands for a branch where it can."""
    if (items := trees.children(tree)) is None:
        return spec_of(tree) if isinstance(tree, torch.Tensor) else None
    specs = {key: spec_tree(item, spec_of) for key, item in items.items()}
    found = [spec for key, spec in specs.items() if trees.tensors(items[key])]
    if all(isinstance(spec, P | None) and spec is found[0] for spec in found):
        return next(iter(found), None)
    return tuple(specs.values()) if isinstance(tree, list | tuple) else specs
