"""hp.one_hot, and torch's own on sharded tensors. The op that both run has its rule in `ops/rules/one_hot.py`."""

import numbers
from typing import Any

import torch
import torch.nn.functional as F

from hp.ops.factors import wrap_dim
from hp.runtime.context import on_behalf_of
from hp.runtime.tensor import layout_or_none


def one_hot(
    indices: torch.Tensor, num_classes: int = -1, on_value: Any = 1, off_value: Any = 0, axis: int = -1
) -> torch.Tensor:
    """`on_value` at each index and `off_value` elsewhere, along a new dim at `axis`. On plain or sharded tensors.

    >>> hp.one_hot(torch.tensor([0, 2]), on_value=0.5, off_value=-1.0, axis=0)
    tensor([[ 0.5000, -1.0000],
            [-1.0000, -1.0000],
            [-1.0000,  0.5000]])

    The values are numbers or 0-d tensors. With `num_classes=-1` the count is the largest index plus one.
    """
    for name, number in (("num_classes", num_classes), ("axis", axis)):
        if not isinstance(number, numbers.Integral) or isinstance(number, bool):
            raise TypeError(f"one_hot's {name} must be an integer, not {number!r}")
    for name, value in (("on_value", on_value), ("off_value", off_value)):
        if not isinstance(value, numbers.Number) and not (isinstance(value, torch.Tensor) and value.ndim == 0):
            raise TypeError(f"one_hot's {name} must be a number or a 0-d tensor, not {value!r}")
    if num_classes < -1:
        raise RuntimeError(f"num_classes must be a count, or -1 to take it from the indices, not {num_classes}")
    axis = wrap_dim(axis, indices.ndim + 1)
    hot = _one_hot(indices, num_classes).movedim(-1, axis)
    plain = type(on_value) is int and type(off_value) is int and (on_value, off_value) == (1, 0)
    return hot.contiguous() if plain else torch.where(hot.contiguous().bool(), on_value, off_value)


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """On a subclass, torch skips the check that the classes are in range."""
    if layout_or_none(tensor) is None:
        return F.one_hot(tensor, num_classes)
    if not isinstance(num_classes, numbers.Integral | torch.Tensor) or isinstance(num_classes, bool):
        raise TypeError(f"one_hot's num_classes must be an integer, not {num_classes!r}")
    if tensor.dtype != torch.int64:
        raise RuntimeError(
            f"one_hot is only applicable to index tensor of type LongTensor (int64), not {tensor.dtype}."
        )
    if num_classes == -1 and not tensor.numel():
        raise RuntimeError("Can not infer total number of classes from empty tensor.")
    with on_behalf_of("aten.one_hot.default", [layout_or_none(tensor)], inside=True):
        if num_classes == -1:
            # A negative class counts as the largest there can be, so that one reduction tells every rank of it.
            largest = torch.iinfo(torch.int64).max
            num_classes = int(tensor.masked_fill(tensor < 0, largest).max()) + 1
            if num_classes > largest:
                raise RuntimeError("Class values must be non-negative.")
        if num_classes < 1:
            raise RuntimeError(f"Class values must be smaller than num_classes, which is {int(num_classes)}.")
        return torch.ops.hp.one_hot(tensor, int(num_classes))


OVERRIDES = {F.one_hot: _one_hot}
