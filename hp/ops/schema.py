"""What an op's signature says: which arguments are tensors, which are written, and what it is a form of."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hp.compat import private
from hp.compat.private import Op, Packet

Args = Sequence[Any]
Kwargs = dict[str, Any]

INDEX_PUTS = ("index_put", "index_put_", "_index_put_impl", "_index_put_impl_", "_unsafe_index_put")
# These take only the shape and the dtype of their first operand.
_LIKES = frozenset(
    """empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_empty_strided new_zeros
    new_ones new_full""".split()
)
_SWITCHES = ("dropout_p", "dropout", "train", "training")  # arguments that can turn a random op off
# These write to their running statistics, which their schemas don't declare.
_UPDATE_STATISTICS = frozenset(
    """native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats batch_norm_gather_stats
    batch_norm_gather_stats_with_counts""".split()
)

_ENUMS: dict[str, list[Any]] = {
    "layout": [torch.strided],
    "memory_format": [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d],
    "dtype": [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.double],
}


def overloads(op: Op | Packet) -> list[Op]:
    return [op] if isinstance(op, Op) else [getattr(op, name) for name in op.overloads()]


class Schema:
    def __init__(self, op: Op) -> None:
        schema = private.schema(op)
        self.op, self.arguments = op, schema.arguments
        self.name: str = schema.name.partition("::")[2]
        self.names = [a.name for a in self.arguments]
        self.positional = [a.name for a in self.arguments if not a.kwarg_only]
        self.types = {a.name: str(a.type) for a in self.arguments}
        self.defaults = {a.name: _default(a) for a in self.arguments if a.has_default_value()}
        self.tensors = [name for name in self.names if "Tensor" in self.types[name]]
        self.numeric = [name for name in self.names if re.search("number|float|Tensor", self.types[name])]
        self.written = [a.name for a in self.arguments if a.alias_info and a.alias_info.is_write]
        self.outs = [a.name for a in self.arguments if a.is_out]
        self.is_view = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
        self.writes_lists = bool(self.written) and self.name.startswith("_foreach_")
        self.reads_only_shape = self.name in _LIKES and op.namespace == "aten"
        self.reshapes_self = torch.Tag.inplace_view in op.tags
        may_draw = torch.Tag.nondeterministic_seeded in op.tags or "generator" in self.names
        self.only_computes = not (self.written or may_draw or self.name in _UPDATE_STATISTICS)  # whatever its arguments
        # For each result, the written argument that it is, if any.
        by_alias = {frozenset(a.alias_info.before_set): a.name for a in self.arguments if a.name in self.written}
        self.returned = [r.alias_info and by_alias.get(frozenset(r.alias_info.before_set)) for r in schema.returns]

    def bind(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """Every argument by name, in order, defaults filled in."""
        given = dict(zip(self.names, args)) | kwargs
        return {name: given[name] if name in given else self.defaults.get(name) for name in self.names}

    def unbind(self, bound: Kwargs) -> tuple[list[Any], Kwargs]:
        rest = {name: bound[name] for name in self.names[len(self.positional) :]}
        changed = {k: v for k, v in rest.items() if k not in self.defaults or v is not self.defaults[k]}
        return [bound[name] for name in self.positional], changed

    def slots(self, bound: Kwargs) -> Iterator[tuple[str, Any]]:
        """The op's operands with their arguments' names: lists flattened, absent ones and numbers included."""
        for name in self.tensors:
            value = bound[name]
            yield from ((name, item) for item in (value if isinstance(value, list | tuple) else [value]))

    def operands(self, bound: Kwargs) -> list[Any]:
        return [item for _, item in self.slots(bound)]

    def with_operands(self, bound: Kwargs, operands: Sequence[Any]) -> Kwargs:
        supply, new = iter(operands), dict(bound)
        for name in self.tensors:
            old = bound[name]
            new[name] = [next(supply, item) for item in old] if isinstance(old, list | tuple) else next(supply, old)
        return new

    def call(self, bound: Kwargs, operands: Sequence[Any] = (), changes: Kwargs | None = None) -> Any:
        """The op, with its first operands replaced, and some other arguments changed."""
        args, kwargs = self.unbind(self.with_operands(bound, operands) | (changes or {}))
        return self.op(*args, **kwargs)

    def count_versions(self, args: Args, kwargs: Kwargs) -> None:
        """torch leaves it to a `_foreach_` op's kernel to tell autograd of its writes, and that sees only shards."""
        bound = self.bind(args, kwargs)
        torch.autograd.graph.increment_version(results([bound[name] for name in self.written]))

    def writes(self, bound: Kwargs) -> list[int]:
        """Which operands are written."""
        names = self.written
        if self.name in _UPDATE_STATISTICS and bound.get("training", True):
            names = ["running_mean", "running_var"]
        return [i for i, (name, item) in enumerate(self.slots(bound)) if name in names and item is not None]

    def draws(self, bound: Kwargs) -> bool:
        """Whether this call itself draws random numbers. The tag is also on attention, and on dropout that is off."""
        off = any(name in bound and bound[name] in (0, False) for name in _SWITCHES)
        return torch.Tag.nondeterministic_seeded in self.op.tags and not off and not private.is_composite(self.op)

    @functools.cached_property
    def functional(self) -> Op | None:
        """For an in-place or `out=` op, the op that returns the same result as a new tensor."""
        if not self.written:
            return None
        dunder = self.name.startswith("__i")
        name = self.name if self.outs else "__" + self.name[3:] if dunder else self.name.removesuffix("_")
        wanted = [kind for arg, kind in self.types.items() if arg not in self.outs]
        for op in overloads(packet) if (packet := getattr(getattr(torch.ops, self.op.namespace), name, None)) else []:
            other = schema_of(op)
            if not other.written and list(other.types.values()) == wanted and is_dispatched(op):
                return op
        return None

    def as_functional(self, bound: Kwargs) -> tuple["Schema", Kwargs]:
        assert self.functional
        functional = schema_of(self.functional)
        return functional, dict(zip(functional.names, (item for name, item in bound.items() if name not in self.outs)))


def _default(argument: Any) -> Any:
    """A schema gives enums as their numbers."""
    value = argument.default_value
    return _ENUMS[argument.name][value] if argument.name in _ENUMS and isinstance(value, int) else value


def is_dispatched(op: Op) -> bool:
    """False for the overloads that only TorchScript has."""
    return private.has_kernel(op)


@functools.cache
def schema_of(op: Op) -> Schema:
    return Schema(op)


def results(value: Any) -> list[Any]:
    """What an op returned, flattened."""
    if not isinstance(value, (list, tuple)):
        return [value]
    flat = []
    for item in value:
        if isinstance(item, (list, tuple)):
            flat += results(item)
        else:
            flat.append(item)
    return flat


def pack(template: Any, flat: Iterator[Any]) -> Any:
    """Undo `results`."""
    if isinstance(template, list | tuple):
        items = [pack(item, flat) for item in template]
        return items if isinstance(template, list) else tuple(items)
    return next(flat)
