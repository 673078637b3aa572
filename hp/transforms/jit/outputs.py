"""How to make a traced function's result again, from the tensors that its program returns."""

import collections
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp import trees
from hp.graph.program import Var
from hp.graph.tracer import Tracer
from hp.layout.frozen import Frozen
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of
from hp.runtime.tensor import ShardedTensor, wrap, wrap_signed
from hp.runtime.value import Memory, Plain, PlainMemory, Value, View
from hp.transforms.jit.arguments import attributes

_DEEPEST = 6  # objects within objects


def template(
    node: Any, found: dict[int, torch.Tensor], existed: Callable[[Any], bool], depth: int = 0
) -> Callable[[Sequence[Any]], Any]:
    """A function that builds `node` again around other tensors, given in the order of `found`, which it fills.

    It looks inside plain objects too, such as a KV cache. One that `existed` before the call stays itself.
    """
    if isinstance(node, torch.Tensor):
        found.setdefault(id(node), node)
        position = list(found).index(id(node)) if next(reversed(found)) != id(node) else len(found) - 1
        return lambda tensors: tensors[position]
    if existed(node):
        return lambda tensors: node
    items, has_attributes = trees.children(node), hasattr(node, "__dict__")
    if items is not None:
        parts = [(key, template(item, found, existed, depth)) for key, item in items.items()]
        shell = trees.rebuild(node, dict.fromkeys(items, ...))
        build = lambda tensors: trees.rebuild(shell, {key: part(tensors) for key, part in parts})
        if not (extra := {k: v for k, v in attributes(node).items() if k not in items}) or depth >= _DEEPEST:
            return build
        more = template(extra, found, existed, depth + 1)
        return lambda tensors: _with_attributes(build(tensors), more(tensors))
    if has_attributes and depth < _DEEPEST and not callable(node) and not isinstance(node, Frozen | type(torch)):
        inner = template(dict(vars(node)), found, existed, depth + 1)
        return lambda tensors: _with_attributes(node, inner(tensors))
    is_mutable = type(node).__hash__ is None  # a set or an array: the caller may change it
    return (lambda tensors: copy.copy(node)) if is_mutable else lambda tensors: node


def _with_attributes(node: Any, table: dict[str, Any]) -> Any:
    new = copy.copy(node)
    vars(new).update(table)
    return new


def refreshed(made: Sequence[torch.Tensor]) -> list[ShardedTensor]:
    """The sharded ones among a trace's results, with their mirrors filled."""
    sharded = [x for x in made if isinstance(x, ShardedTensor)]
    with on_behalf_of("hp.jit"):
        for x in sharded:
            aliasing.refresh(x._value)
    return sharded


class Outputs:
    """Results alias the inputs and each other as they did in the trace.

    Each value and memory has a recipe, `(inputs, flat, built) -> it`, where `flat` has the program's outputs, and
    `built` what the recipes before it gave.
    """

    def __init__(self, tracer: Tracer, made: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        self.var = tracer.stand_ins.var
        self.vars: list[Var] = []
        sharded = {i: x._value for i, x in enumerate(inputs) if isinstance(x, ShardedTensor)}
        self.given = {item: i for i, value in sharded.items() for item in (value, value.memory)}
        self.plain = {self.var(x): i for i, x in enumerate(inputs) if i not in sharded}
        positions = {id(x): i for i, x in enumerate(inputs)}
        self.passed = [positions.get(id(x)) for x in made]  # for each result, the input that it is, if any
        chains = {id(x): x._value.memory.chain() for x in refreshed(made)}
        self.sharers = collections.Counter(memory for chain in chains.values() for memory in chain)
        self.recipes: list[Callable[..., Any]] = []
        self.numbers: dict[Value | Memory, int] = {}
        self.makers = [self._maker(x, position) for x, position in zip(made, self.passed)]
        outside = {var.storage for var in self.plain}
        self.alias_inputs = any(var.storage.external for var in self.vars) or any(
            memory in self.given or (isinstance(memory, PlainMemory) and self.var(memory.shards[0]).storage in outside)
            for key in chains.keys() - positions.keys()
            for memory in chains[key]
        )
        del self.var, self.given, self.sharers, self.numbers

    def _take(self, shards: Sequence[torch.Tensor]) -> slice:
        self.vars += map(self.var, shards)
        return slice(len(self.vars) - len(shards), len(self.vars))

    def _maker(self, x: torch.Tensor, position: int | None) -> Callable[..., torch.Tensor]:
        if position is not None:
            return lambda inputs, flat, built: inputs[position]
        if not isinstance(x, ShardedTensor):
            index = self._take([x]).start
            return lambda inputs, flat, built: flat[index].detach()
        number, finish = self._number(x._value), wrap_signed if x.is_conj() or x.is_neg() else wrap
        return lambda inputs, flat, built: finish(built[number])

    def _plain_input(self, memory: Memory) -> int | None:
        return self.plain.get(self.var(memory.shards[0])) if isinstance(memory, PlainMemory) else None

    def _number(self, item: Value | Memory) -> int:
        if item not in self.numbers:
            recipe = self._value_recipe(item) if isinstance(item, Value) else self._memory_recipe(item)
            self.numbers[item] = len(self.recipes)
            self.recipes.append(recipe)
        return self.numbers[item]

    def _value_recipe(self, value: Value) -> Callable[..., Value]:
        if (i := self.given.get(value)) is not None:
            return lambda inputs, flat, built: inputs[i]._value
        operand, offset, chain = value.operand, value.offset, value.memory.chain()
        if not any(m in self.given or self.sharers[m] > 1 or self._plain_input(m) is not None for m in chain):
            own = self._take(value.shards)
            return lambda inputs, flat, built: Value(operand, tuple(flat[own]), offset)
        memory = self._number(value.memory)
        if not isinstance(value, View):
            return lambda inputs, flat, built: built[memory].owner()
        shards, path = self._take(value.shards), value.path

        def view(inputs: Any, flat: Any, built: Any) -> Value:
            new = View(operand, tuple(flat[shards]), offset, built[memory])
            new.path = path
            return new

        return view

    def _memory_recipe(self, memory: Memory) -> Callable[..., Memory]:
        operand, offset, link = memory.operand, memory.offset, memory.link
        if (i := self.given.get(memory)) is not None:
            return lambda inputs, flat, built: inputs[i]._value.memory
        if (k := self._plain_input(memory)) is not None:
            return lambda inputs, flat, built: Plain(inputs[k], operand.layout.mesh).memory
        shards, base, asked = self._take(memory.shards), link and self._number(link.base), bool(link and link.asked)

        def own(inputs: Any, flat: Any, built: Any) -> Memory:
            new = Memory(operand, tuple(flat[shards]), offset)
            new.link = None if base is None else aliasing.link_to(built[base], asked)
            return new

        return own

    def build(self, inputs: Sequence[torch.Tensor], flat: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        built: list[Any] = []
        for recipe in self.recipes:
            built.append(recipe(inputs, flat, built))
        return [make(inputs, flat, built) for make in self.makers]
