"""What an op gave on stand-ins, remembered: a model's layers repeat each other, and torch's fake kernels are slow."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.graph.program import Var, mapped

_MOST = 2048
_PLAIN_DATA = (bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Result(NamedTuple):
    like: Var
    operand: int | None  # in whose memory it lies, by position among the tensors that the op is given
    is_operand: bool


_known: collections.OrderedDict[Any, Any] = collections.OrderedDict()


class _Unusual(Exception):
    pass


def _described(item: Any) -> Any:
    kind = type(item)
    if kind is Var:
        if item.signed:
            raise _Unusual
        return item.shape, item.stride, item.offset, item.dtype, item.device, item.storage.nbytes
    if kind is int:
        return item
    if kind is list or kind is tuple:
        return tuple([_described(inner) for inner in item])
    if kind is float or kind in _PLAIN_DATA:
        return kind, item
    raise _Unusual


def key_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a call with a `Var` for each tensor. None if something else may decide its results."""
    try:
        return op, _described(args), _described(list(kwargs.items())), torch.get_default_dtype()
    except _Unusual:
        return None


def remember(key: Any, out: Any, operands: Sequence[torch.Tensor]) -> None:
    """`out` has what the op returned. Each tensor there and in `operands` has its `variable`."""
    homes = [vars(x)["variable"].storage for x in operands]

    def result(x: torch.Tensor) -> Result:
        var = vars(x)["variable"]
        itself = next((k for k, operand in enumerate(operands) if operand is x), None)
        shares = [k for k, home in enumerate(homes) if home is var.storage]
        is_new = not shares and not var.offset and var.fills_storage and var.storage not in fresh
        if var.signed or not private.is_ordinary(x) or not (is_new or itself is not None or shares == [0]):
            raise _Unusual
        fresh.append(var.storage)
        return Result(var, itself if itself is not None else None if is_new else 0, itself is not None)

    fresh: list[Any] = []
    try:
        _known[key] = (mapped(result, out, torch.Tensor),)
    except _Unusual:
        return
    if len(_known) > _MOST:
        _known.popitem(last=False)


def recall(key: Any, operands: Sequence[torch.Tensor], mode: Any) -> tuple[Any] | None:
    """The op's results, as new stand-ins of this mode, in a tuple."""

    def tensor(result: Result) -> torch.Tensor:
        like, k, is_operand = result
        if k is not None and is_operand:
            return operands[k]
        base = None if k is None else operands[k]
        return private.fake(mode, like.shape, like.stride, like.dtype, like.device, base, like.offset)

    found = _known.get(key)
    return found and (mapped(tensor, found[0], Result),)
