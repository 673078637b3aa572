"""torch's own Python functions for ATen ops. They are a microsecond or two quicker to call than `torch.ops`."""

from collections.abc import Callable
from typing import Any

import torch

from hp import trees
from hp.compat import private
from hp.compat.private import Op
from hp.ops.schema import Args, Kwargs, schema_of

aten = torch.ops.aten

# Python passes a number as a tensor, which comes to the same.
_SAME = {
    getattr(aten, name).Scalar: getattr(aten, name).Tensor for name in ("add", "add_", "mul", "mul_", "div", "div_")
}


class _Arrived(Exception):
    pass


class _Probe(private.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Arrived(op, schema_of(op).bind(args, kwargs or {}))


def _kind(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return (list, *dict.fromkeys(map(_kind, item)))
    return (torch.Tensor, not item.shape, item.dtype) if _is_tensor(item) else type(item)


def _is_tensor(item: Any) -> bool:
    return hasattr(item, "shape") and hasattr(item, "device")


def _blank(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return list(map(_blank, item))
    return torch.empty(item.shape, dtype=item.dtype, device="meta") if _is_tensor(item) else item


_found: dict[Any, Callable[..., Any]] = {}


def quickest(op: Op, args: Args, kwargs: Kwargs) -> Callable[..., Any]:
    """A function that reaches this very op with arguments like these, in which a tensor needs only its metadata."""
    key = op, *map(_kind, args), *((name, _kind(item)) for name, item in kwargs.items())
    if key not in _found:
        candidates = private.bindings(schema_of(op).name) if op.namespace == "aten" else []
        with private.no_modes(), private.below_autograd():
            blanks = _blank(args), {name: _blank(item) for name, item in kwargs.items()}
            _found[key] = next((fn for fn in candidates if _reaches(fn, op, *blanks)), private.fast(op))
    return _found[key]


def _reaches(fn: Callable[..., Any], op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Names and overloads don't always line up, so each candidate is tried."""
    describe = lambda bound: repr(trees.map_tensors(id, list(bound.values())))
    try:
        with _Probe():
            fn(*args, **kwargs)
    except _Arrived as call:
        reached, bound = call.args
        return reached in (op, _SAME.get(op)) and describe(bound) == describe(schema_of(op).bind(args, kwargs))
    except (TypeError, RuntimeError):
        pass
    return False
