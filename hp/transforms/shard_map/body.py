"""What happens to each torch call in a `shard_map` body, above autograd.

Where a value that is the same on every rank meets one that varies, it is first marked as varying. The transpose
of that mark is a psum, which is what makes gradients the true ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hp import trees
from hp.compat import private
from hp.ops.factors import key_dims
from hp.runtime.context import state
from hp.runtime.tensor import layout_or_none, unwrap
from hp.transforms.shard_map.primitives import Primitive, Scope, enter_replicated, is_manual, variation_of, varying

# They take tensors, but as the things to differentiate, not as operands.
_AS_THEY_ARE = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward, torch.Tensor.register_hook)
_AUGMENTED = {f"__i{op}__" for op in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}


def _is_tracked(x: torch.Tensor) -> bool:
    return (x.is_floating_point() or x.is_complex()) and (
        x.requires_grad or private.is_wrapped(x) or private.in_forward_ad()
    )


class ManualMode(TorchFunctionMode):
    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.scope, self.mesh, self.has_rows = scope, scope.mesh, False
        self.marked: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (
            state.manual is not self.scope
            or func in _AS_THEY_ARE
            or name in ("__get__", "__set__", "requires_grad_")
            or private.is_internal(func)
        ):
            return func(*args, **kwargs)
        self.refresh((args, kwargs))
        if name in ("__getitem__", "__setitem__") and (found := _varying_index(args[0], args[1])):
            return self._index_by_rank(func, args, *found)
        writes = name == "__setitem__" or name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
        targets = trees.tensors(args[:1] if writes or kwargs.get("inplace") else kwargs.get("out"))
        out = self.call(func, args, kwargs, targets)
        for base in map(private.base_of, targets):
            if put_back := vars(base).get("put_back"):
                put_back(base)
        given = [unwrap(x)[0] for x in trees.tensors((args, kwargs))]
        return trees.map_tensors(lambda x: self._local(x, given), out) if isinstance(out, torch.Tensor) else out

    def refresh(self, tree: Any) -> None:
        """Bring up to date the rows that `_index_by_rank` copied, as if they were views."""
        for base in map(private.base_of, trees.tensors(tree) if self.has_rows else ()):
            if take_again := vars(base).get("take_again"):
                take_again(base)

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any, targets: Sequence[torch.Tensor] = ()) -> Any:
        tensors = trees.tensors((args, kwargs))
        axes = frozenset().union(*(variation_of(x).varies for x in tensors))
        for base in (private.base_of(x) for x in targets if self.scope.holds(x) and torch.is_grad_enabled()):
            if _is_tracked(base) and (missing := self.mesh.ordered(axes - variation_of(base).varies)):
                base.copy_(Primitive("vary", self.scope, missing)(base.clone()))
        written = set(map(id, targets))
        mixes = any(map(layout_or_none, tensors))
        args, kwargs = trees.map_tensors(
            lambda x: x if id(x) in written or not mixes else self._marked(x, axes), (args, kwargs)
        )
        return func(*args, **kwargs)

    def would_mark(self, tree: Any) -> bool:
        """Whether `call` would mark one of these arguments that needs a gradient."""
        with private.no_torch_function_at_all():
            tensors = trees.tensors(tree)
            axes = frozenset().union(*(variation_of(x).varies for x in tensors))
            return any(_is_tracked(x) and axes - variation_of(x).varies for x in tensors)

    def _marked(self, x: torch.Tensor, axes: frozenset[str]) -> torch.Tensor:
        outer = not self.scope.holds(x) and (_is_tracked(x) or layout_or_none(x) is not None)
        if not outer and not (_is_tracked(x) and axes - variation_of(x).varies):
            return x
        key = id(x), private.version(x), axes, torch.is_grad_enabled(), private.functorch_level()
        if key not in self.marked:  # once, so that all its uses share one psum
            self.marked[key] = (
                x,
                varying(self.scope, enter_replicated(self.scope, x) if outer else x, axes if _is_tracked(x) else ()),
            )
        return self.marked[key][1]

    def _local(self, x: torch.Tensor, given: list[torch.Tensor]) -> torch.Tensor:
        """A new plain tensor becomes each rank's own, so that each can write its own values to it."""
        inner = unwrap(x)[0]
        if layout_or_none(x) or inner.device != self.mesh.device or inner.layout != torch.strided:
            return x
        if any(not layout_or_none(old) and private.storage_id(old) == private.storage_id(inner) for old in given):
            return x
        if x.requires_grad and x.is_leaf:
            return enter_replicated(self.scope, x.detach()).requires_grad_()
        return enter_replicated(self.scope, x)

    def _index_by_rank(self, func: Any, args: Any, key: list[Any], position: int, dim: int) -> Any:
        """torch reads a 0-d index with `.item()`. Take each rank's row as a copy, and put it back when written."""
        x, index = args[0], key[position]
        with self:
            index = torch.where(index < 0, index + x.shape[dim], index).long().view(1)
            row = x.index_select(dim, index)

        seen, self.has_rows = private.version(x), True

        def put_back(row: torch.Tensor) -> None:
            nonlocal seen
            with self:
                x.index_copy_(dim, index, row.clone())  # autograd keeps it, and the row may be written again
            seen = private.version(x)

        def take_again(row: torch.Tensor) -> None:
            nonlocal seen
            self.refresh(x)
            if seen != private.version(x):
                seen = private.version(x)
                with self:
                    now = x.index_select(dim, index)
                self.call(torch.Tensor.copy_, (row, now), {}, [row])

        vars(row).update(put_back=put_back, take_again=take_again)
        with self:
            return func(row, (*key[:position], 0, *key[position + 1 :]), *args[2:])


def _varying_index(x: torch.Tensor, key: Any) -> tuple[list[Any], int, int] | None:
    parts = list(key) if isinstance(key, tuple) else [key]
    for position, part in enumerate(parts):
        if (
            isinstance(part, torch.Tensor)
            and not part.ndim
            and part.dtype in (torch.int32, torch.int64)
            and is_manual(part)
        ):
            return parts, position, key_dims(parts, x.ndim)[position]
    return None
