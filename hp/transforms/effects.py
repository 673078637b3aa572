"""A tracer for jit. It refuses what a replay would silently drop."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from hp import _torch, trees
from hp.errors import ShardingError, user_line
from hp.layout.moves import Hop
from hp.runtime.pieces import Shards
from hp.runtime.record import Collective
from hp.runtime.tensor import ShardedTensor, unwrap
from hp.runtime.value import Value
from hp.transforms.trace import Tracer
from hp.transforms.watch import Watch

_Tensor: Any = torch.Tensor
_BACKWARD = (_Tensor.backward, torch.autograd.backward)
_NEAR = 32  # steps within which a move is used again, rather than made again


def _dropped(what: str, remedy: str) -> ShardingError:
    return ShardingError(f"{user_line()} {what}, which hp.jit's replay would silently drop. {remedy}")


class _Calls(TorchFunctionMode):
    def __init__(self, tracer: "JitTracer") -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, name = self.tracer, getattr(func, "__name__", "")
        if func in _BACKWARD:
            raise _dropped(
                "calls .backward()", "Use torch.func.grad inside, or call .backward() outside, on the result."
            )
        if name in ("tolist", "numpy") and not isinstance(args[0], ShardedTensor):
            if tracer.is_outer(args[0]) or getattr(args[0], "constant", None) is None:
                raise tracer.needs_data("reads a tensor's values")
        if name in ("__get__", "__set__") and (field := getattr(func.__self__, "__name__", "")) in ("grad", "data"):
            if name == "__set__" and (field == "data" or tracer.is_outer(args[0])):
                raise _dropped(f"assigns to a tensor's .{field}", "Write in place with copy_, or return the new value.")
            if field == "grad" and name == "__get__" and tracer.is_outer(args[0]):
                tracer.replayable = False  # `.grad` is another tensor after each backward
        return func(*args, **kwargs or {})


class JitTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.watch = Watch()
        self._recent: dict[Any, tuple[int, Any, Shards]] = {}

    def is_outer(self, x: torch.Tensor) -> bool:
        return not _torch.is_wrapped(x) and (id(x) in self.captured or self.is_input(x))

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        def no_step(*_: Any) -> None:
            raise _dropped("takes an optimizer's step", "Call it outside, or update the parameters with torch ops.")

        with (
            register_optimizer_step_pre_hook(no_step),
            register_module_forward_pre_hook(lambda module, _: self.watch.add(module, "the function")),
            _Calls(self),
        ):
            yield

    def check_nothing_leaked(self) -> None:
        leaks = [slot for slot in self.watch.settle() if any(self.owns(unwrap(x)[0]) for x in trees.tensors(slot.seen))]
        for slot in leaks:
            slot.restore()
        if leaks:
            raise ShardingError(
                f"the function stores a tensor in {leaks[0].name}, "
                f"which hp.jit's replay would silently drop  ({user_line()}). "
                "Return the tensor, or write to an existing one in place."
            )

    def collective(self, hop: Hop, shards: Shards, entry: Collective, origin: Value | None) -> Shards:
        """Make a move once for neighbouring ops. Never across forward and backward: that would keep weights whole."""
        if origin is None or hop.kind not in ("all_gather", "all_to_all") or hop.source.dtype.is_complex:
            return super().collective(hop, shards, entry, origin)
        if (root := origin.root or origin) in self.shared_roots:
            return super().collective(hop, shards, entry, origin)
        key = self.places_of(root)[0], root.writes, origin.operand, origin.offset, hop, self.current_phase()
        step, place, moved = self._recent.get(key, (-_NEAR, None, ()))
        if len(self.steps) - step < _NEAR:
            self.steps[-1].reads.append(place)
        else:
            place, moved = object(), super().collective(hop, shards, entry, origin)
            self.steps[-1].writes.append(place)
            self._recent[key] = len(self.steps), place, moved
        return tuple(shard.clone() for shard in moved)  # a later pass drops the copies that nobody writes to
