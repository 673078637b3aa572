"""ShardedTensor: the torch.Tensor that users hold. `hp/wiring.py` sends its ops to dispatch."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Layout, portable
from hp.ops.operand import Operand
from hp.runtime import aliasing, storage
from hp.runtime.agreement import agree
from hp.runtime.context import on_behalf_of, requested, state
from hp.runtime.value import Plain, Value

# torch functions that go wrong before they reach dispatch, and what runs in their place. `hp/wiring.py` fills it.
OVERRIDES: dict[Any, Callable[..., Any]] = {}


class _WhileLent:
    """Where a tensor finds its value while a trace has it: the tracing thread sees a stand-in, and others the data."""

    def __get__(self, x: Any, owner: type) -> Any:
        if x is None:
            return self
        captured = state.tracer and state.tracer.captured.get(id(x))
        return captured[1] if captured else x._loan.value


def _has_own_functions(kind: Any) -> bool:
    """Such as torch's `CausalBias`, which has no data and is meant for its own `__torch_function__` alone."""
    method = getattr(kind.__torch_function__, "__func__", None)
    return method is not torch.Tensor.__torch_function__.__func__ and not issubclass(kind, ShardedTensor)  # type: ignore[attr-defined]


class ShardedTensor(torch.Tensor):
    """A tensor that is split over a mesh. It has the global shape, and every torch op works on it.

    >>> x = hp.distribute(torch.arange(6.0), hp.Mesh((2,), ("x",)), hp.P("x"))
    >>> isinstance(x, hp.ShardedTensor), x.shape, (x * 2).tolist()
    (True, torch.Size([6]), [0.0, 2.0, 4.0, 6.0, 8.0, 10.0])
    """

    _value: Value = _WhileLent()  # type: ignore[assignment]  # the tensor's own attribute hides it

    _cast_of: Any = None  # under mixed precision: the parameter for which it stands during a forward

    def __new__(cls, *args: Any, **kwargs: Any) -> "ShardedTensor":
        raise ShardingError("make a ShardedTensor with hp.distribute, hp.from_local or hp.from_callback.")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1:  # as if hp's tensors were plain, a class with ways of its own goes first
            for other in filter(_has_own_functions, types[types.index(cls) + 1 :]):
                if (result := other.__torch_function__(func, types, args, kwargs or {})) is not NotImplemented:
                    return result
        with private.no_torch_function():
            return OVERRIDES.get(func, func)(*args, **kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return private.get_data(self)

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if not isinstance(new, ShardedTensor):
            layout = self._value.layout.reduced
            fits = layout.shape == new.shape
            agree.note_plain(layout.mesh, "a plain tensor assigned to .data", [new])
            with private.below_autograd():
                source = Plain(new.detach(), layout.mesh)
                new = wrap(aliasing.copy(source, layout.replace(dtype=new.dtype) if fits else source.layout))
            new._value.memory.writes = self._value.memory.writes + 1  # ranks compare that count
        become(self, new)

    @property
    def grad(self) -> torch.Tensor | None:
        """Optimizers read it so often that it is worth sparing them `__torch_function__`."""
        with private.no_torch_function():
            return private.get_grad(self if self._cast_of is None else self._cast_of)

    @grad.setter
    def grad(self, new: torch.Tensor | None) -> None:
        with private.no_torch_function():
            private.set_grad(self if self._cast_of is None else self._cast_of, new)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def backward(
        self, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
    ) -> None:
        """Through `__torch_function__`, the overrides would be off for all that backward runs, such as a checkpoint."""
        if private.has_function_mode() or not self.grad_fn or gradient is not None or self.ndim or self.is_complex():
            return super().backward(gradient, retain_graph, create_graph, inputs)
        edge = torch.autograd.graph.get_gradient_edge(self)
        torch.autograd.backward([edge], [torch.ones_like(self)], retain_graph, create_graph, inputs=inputs)

    # These read the data pointer, or run where dispatch is off, as inside `torch.tensor([a, b])`.
    def tolist(self) -> Any:
        with private.below_autograd():
            return whole(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return whole(self).requires_grad_(self.requires_grad).numpy(force=force)

    def __float__(self) -> float:
        return float(_element(self))

    def __int__(self) -> int:
        return int(_element(self))

    def __complex__(self) -> complex:
        return complex(_element(self))

    def __index__(self) -> int:
        if self.dtype.is_floating_point or self.dtype.is_complex or self.numel() != 1:
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self)

    def __format__(self, spec: str) -> str:
        return (
            format(self.item(), spec)
            if self.ndim == 0 and (spec or _is_at_hand(self._value))
            else format(repr(self), spec)
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        from hp.display import contents

        return contents.tensor_repr(self)

    def _repr_html_(self) -> str:
        from hp.display import show

        return show.html(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        if not self.is_leaf:
            raise RuntimeError(
                "Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol"
            )
        layout = self._value.layout.fetched
        new = memo[id(self)] = requested("deepcopy", self, lambda: wrap(aliasing.copy(value_of(self), layout)))
        new.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        vars(new).update(copy.deepcopy(_attributes(self), memo))
        return new

    def __reduce_ex__(self, protocol: Any) -> Any:
        layout = self._value.layout
        if layout.mesh.backend == "distributed" and (layout.axes or layout.home):
            raise ShardingError(
                f"pickling {layout} would keep only this rank's shard. Use hp.save, or hp.gather it first."
            )
        with private.below_autograd():
            shards = aliasing.copy(self._value, layout.fetched).shards
        saved = portable.describe(layout.fetched)
        return _restored, (saved, self.stride(), shards, self.requires_grad, _attributes(self))

    def data_ptr(self) -> Any:
        return storage.Address.of(self._value)

    const_data_ptr = data_ptr

    def untyped_storage(self) -> Any:
        return storage.without_data(super().untyped_storage())


def _attributes(x: ShardedTensor) -> dict[str, Any]:
    return {name: item for name, item in vars(x).items() if name not in ("_value", "_loan", "_cast_of")}


# Pickles name the next two functions, so they must keep their names and their module.


def _restored(
    saved: dict[str, Any], stride: Any, shards: Any, requires_grad: bool, attributes: dict[str, Any]
) -> torch.Tensor:
    """`torch.load` lets any file call this. It takes plain data only, and checks it."""
    if not portable.fits_this_job(saved):  # a whole tensor from a job of another size, whose mesh can't be made here
        (x,) = shards
        x = torch.nn.Parameter(x, requires_grad) if attributes.get("_is_param") else x.requires_grad_(requires_grad)
        vars(x).update(attributes)
        return x
    layout = portable.layout_from(saved)
    wanted = [(layout.local_shape(coords), layout.dtype) for coords in layout.mesh.slots(layout.axes)]
    if [(shard.shape, shard.dtype) for shard in shards] != wanted or "_value" in attributes:
        raise ShardingError(f"the pickled shards are not those of {layout}, so the file is damaged. Use another copy.")
    return _unpickled(layout, stride, tuple(shards), requires_grad, attributes)


def _unpickled(
    layout: Layout, stride: Any, shards: Any, requires_grad: bool, attributes: dict[str, Any]
) -> ShardedTensor:
    """Pickles from hp 0.1 call this, and need `weights_only=False`."""
    x = wrap(Value(Operand(layout, stride, shards[0].device).moved(layout), shards))
    vars(x).update(attributes)
    x.requires_grad = requires_grad
    return x


def _is_at_hand(value: Value) -> bool:
    return not (value.layout.axes or value.layout.home) and not value.memory.is_stale() and not state.tracer


_make, _STRIDED = private.make_wrapper, torch.strided


def wrap(value: Value) -> ShardedTensor:
    operand = value.operand
    layout, offset = operand.layout, value.offset or None  # torch parses None sooner than 0
    x = _make(ShardedTensor, layout.shape, operand.stride, offset, None, layout.dtype, _STRIDED, operand.device)
    x._value = value
    return x


def wrapping(operand: Operand) -> Callable[..., ShardedTensor]:
    """The same for a new value of one shard, with less to look up. Further arguments are ignored."""
    shape, dtype = operand.layout.shape, operand.layout.dtype
    make = functools.partial(_make, ShardedTensor, shape, operand.stride, None, None, dtype, _STRIDED, operand.device)

    def wrap_shard(shard: torch.Tensor, *_: Any) -> ShardedTensor:
        x = make()
        x._value = Value(operand, (shard,))
        return x

    return wrap_shard


def wrap_signed(value: Value) -> ShardedTensor:
    """For a value whose shards may be lazy conjugates or negations."""
    x = wrap(value)
    private.set_conj(x, value.shards[0].is_conj())
    private.set_neg(x, value.shards[0].is_neg())
    return x


def value_of(x: ShardedTensor) -> Value:
    """While tracing, a tensor from outside gets a stand-in."""
    return state.tracer.value_of(x) if state.tracer else x._value


def become(x: ShardedTensor, other: ShardedTensor) -> None:
    """Make `x` an alias of `other`, shape and all, keeping its identity and its place in autograd."""
    with private.no_torch_function():
        if x.is_meta == other.is_meta:
            private.set_data(x, other)
        else:  # torch sets no data across the meta device
            other = wrap(other._value).requires_grad_(x.requires_grad)  # type: ignore[assignment]
            vars(other).update(_attributes(x))
            return private.swap(x, other)
    x._value = other._value


def whole(x: ShardedTensor) -> torch.Tensor:
    """The global value, for Python to read. strict=True allows this."""
    value = x._value
    value.memory.variation.check_readable(value.layout.mesh, "as a Python number")
    if state.tracer:
        return state.tracer.policy.guess(x)
    with private.below_autograd(), on_behalf_of("aten._local_scalar_dense.default", asked=True):
        return aliasing.copy(value, value.layout.whole.manual_over(value.layout.manual_axes)).shards[0]


def _element(x: ShardedTensor) -> torch.Tensor:
    if x.numel() != 1:
        raise ValueError("only one element tensors can be converted to Python scalars")
    return whole(x)


def unwrap(x: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The tensor inside torch.func's wrappers, and which of its dims `x` shows; vmap hides the others."""
    hidden = []
    while private.is_wrapped(x):
        hidden += [private.batch_dim(x)] * private.is_batched(x)
        x = private.unwrap_once(x)
    shown = list(range(len(x._value.layout.dims) if isinstance(x, ShardedTensor) else x.ndim))
    for dim in reversed(hidden):
        del shown[dim]
    return x, shown


def layout_or_none(x: Any) -> Layout | None:
    """The layout of `x` as the caller sees it, or None if it is not sharded."""
    if type(x) is ShardedTensor:
        return x._value.layout
    if not isinstance(x, torch.Tensor):
        return None
    inner, shown = unwrap(x)
    if not isinstance(inner, ShardedTensor):
        return None
    layout = inner._value.layout
    return layout if inner is x else layout.permuted(shown)
