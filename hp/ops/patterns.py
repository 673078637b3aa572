"""The results of a pointwise op at a new size, told from those at an earlier one. torch's fake kernels are slow at it.

Which dtype such a result has, and how its dims lie in memory, depends on the operands' *pattern*: their dtypes, which
of their dims have size 1, and how their strides compare.
"""

import collections
from typing import Any, NamedTuple

import torch

from hp.ops.operand import Operand, dense_strides
from hp.ops.schema import Kwargs, Schema

_MOST = 4096
_PLAIN_DATA = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Outcome(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # of its dims in memory


_known: collections.OrderedDict[Any, Outcome] = collections.OrderedDict()


def _pattern(operand: Operand) -> Any:
    shape, stride = operand.layout.shape, operand.stride
    steps = [step for size, step in zip(shape, stride) if size > 1 and step]
    if 0 in shape or len(set(steps)) < len(steps):  # torch breaks a tie between strides by the sizes
        return None
    ranked = sorted({0, *stride})
    is_dense = stride == dense_strides(shape, operand.order)
    return (
        operand.layout.dtype,
        operand.device,
        is_dense,
        *((size == 1, ranked.index(s)) for size, s in zip(shape, stride)),
    )


def key_and_shape(schema: Schema, bound: Kwargs) -> tuple[Any, tuple[int, ...]] | None:
    """The call's pattern and its result's shape, if it is a pointwise one whose operands broadcast."""
    op = schema.op
    is_pointwise = torch.Tag.pointwise in op.tags or op is torch.ops.aten._to_copy.default
    if not is_pointwise or op.namespace != "aten" or not schema.only_computes:
        return None
    key, sizes = [op, torch.get_default_dtype()], dict[int, int]()
    for item in bound.values():
        if isinstance(item, Operand):
            key.append(_pattern(item))
            for d, size in enumerate(reversed(item.layout.shape)):
                if size != 1 and sizes.get(d, 1) not in (1, size):
                    return None
                sizes[d] = max(size, sizes.get(d, 1))
        else:
            key.append((type(item), item) if type(item) in _PLAIN_DATA else None)
    return None if None in key else (tuple(key), tuple(reversed(sizes.values())))


def remember(key: Any, shape: tuple[int, ...], out: Any) -> None:
    if isinstance(out, torch.Tensor) and out.shape == shape and not out.storage_offset():
        order = tuple(sorted(range(out.ndim), key=lambda d: (-out.stride()[d], shape[d] == 1)))
        if out.stride() == dense_strides(shape, order):
            _known[key] = Outcome(out.dtype, out.device, order)
        if len(_known) > _MOST:
            _known.popitem(last=False)


def recall(key: Any) -> Outcome | None:
    return _known.get(key)
