"""How to make a traced function's result again, from the tensors that its program returns."""

import collections
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp import trees
from hp.compat import private
from hp.graph.program import Var
from hp.graph.tracer import Tracer
from hp.layout.frozen import Frozen
from hp.runtime import value as values
from hp.runtime.tensor import ShardedTensor, wrap
from hp.runtime.value import Value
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


def _chain(value: Value) -> list[Value]:
    root = value.root or value
    return [root, *(_chain(root.link.base) if root.link else [])]


class Outputs:
    """Results alias the inputs and each other as they did in the trace."""

    def __init__(self, tracer: Tracer, made: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        self.tracer: Any = tracer
        self.vars: list[Var] = []
        self.given = {x._value: i for i, x in enumerate(inputs) if isinstance(x, ShardedTensor)}
        self.given_roots = {value.root or value: i for value, i in self.given.items()}
        self.plain = {tracer.var(x): i for i, x in enumerate(inputs) if not isinstance(x, ShardedTensor)}
        sharded = [tracer.value_of(x) for x in made if isinstance(x, ShardedTensor)]
        for value in sharded:
            values.refresh(value)
        self.sharers = collections.Counter(root for value in sharded for root in _chain(value))
        self.recipes: list[Callable[..., Value]] = []
        self.numbers: dict[Value, int] = {}
        positions = {id(x): i for i, x in enumerate(inputs)}
        self.passed = [positions.get(id(x)) for x in made]  # for each result, the input that it is, if any
        self.makers = [self._maker(x, position) for x, position in zip(made, self.passed)]
        outside = {tracer.var(x).storage for x in inputs if not isinstance(x, ShardedTensor)}
        self.alias_inputs = any(var.storage.external for var in self.vars) or any(
            root in self.given_roots
            or (isinstance(root, values.Plain) and tracer.var(root.shards[0]).storage in outside)
            for x, value in zip([x for x in made if isinstance(x, ShardedTensor)], sharded)
            if id(x) not in positions
            for root in _chain(value)
        )
        del self.tracer, self.given, self.given_roots, self.sharers, self.numbers

    def _take(self, shards: Sequence[torch.Tensor]) -> slice:
        self.vars += map(self.tracer.var, shards)
        return slice(len(self.vars) - len(shards), len(self.vars))

    def _maker(self, x: torch.Tensor, position: int | None) -> Callable[..., torch.Tensor]:
        if position is not None:
            return lambda inputs, flat, built: inputs[position]
        if not isinstance(x, ShardedTensor):
            index = self._take([x]).start
            return lambda inputs, flat, built: flat[index].detach()
        number, conj, neg = self._number(x._value), x.is_conj(), x.is_neg()
        if not conj and not neg:
            return lambda inputs, flat, built: wrap(built[number])

        def signed(inputs: Any, flat: Any, built: Any) -> torch.Tensor:
            private.set_conj(new := wrap(built[number]), conj)
            private.set_neg(new, neg)
            return new

        return signed

    def _is_shared(self, root: Value) -> bool:
        return any(
            r in self.given_roots or self.sharers[r] > 1 or self._plain_input(r) is not None for r in _chain(root)
        )

    def _plain_input(self, value: Value) -> int | None:
        return self.plain.get(self.tracer.var(value.shards[0])) if isinstance(value, values.Plain) else None

    def _number(self, value: Value) -> int:
        if value not in self.numbers:
            recipe = self._recipe(value)
            self.numbers[value] = len(self.recipes)
            self.recipes.append(recipe)
        return self.numbers[value]

    def _recipe(self, value: Value) -> Callable[..., Value]:
        operand, offset, path = value.operand, value.offset, value.path
        if (i := self.given.get(value)) is not None:
            return lambda inputs, flat, built: inputs[i]._value
        if (j := self.given_roots.get(value)) is not None:
            return lambda inputs, flat, built: inputs[j]._value.root or inputs[j]._value
        if (k := self._plain_input(value)) is not None:
            return lambda inputs, flat, built: values.Plain(inputs[k], operand.layout.mesh)
        shards, shared = self._take(value.shards), self._is_shared(value.root or value)
        root = self._number(value.root) if shared and value.root else None
        base, asked = (self._number(value.link.base), value.link.asked) if shared and value.link else (None, False)

        def build(inputs: Any, flat: Any, built: Any) -> Value:
            new = Value(operand, tuple(flat[shards]))
            new.offset = offset
            if root is not None:
                new.root, new.path = built[root], path
            if base is not None:
                new.link = values.link_to(built[base], asked)
            return new

        return build

    def build(self, inputs: Sequence[torch.Tensor], flat: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        built: list[Value] = []
        for recipe in self.recipes:
            built.append(recipe(inputs, flat, built))
        return [make(inputs, flat, built) for make in self.makers]
