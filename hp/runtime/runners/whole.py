"""Running the op itself on whole operands. Where that takes gathering them, it is the fallback."""

from typing import Any

import torch

from hp.ops.operand import Operand
from hp.ops.schema import Args, Kwargs, pack, results
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of, state
from hp.runtime.record import note_fallback
from hp.runtime.runners import bindings, quick
from hp.runtime.runners.call import Call, Run
from hp.runtime.tensor import ShardedTensor, become, wrap
from hp.runtime.value import Value, plain_operand


class OnWhole:
    def __init__(self, call: Call) -> None:
        self.call, self.targets = call, [layout.whole for layout in call.layouts]
        # A result of a split operand's shape is split as that is.
        self.split = {layout.shape: layout.reduced for layout in reversed(call.layouts) if layout.split_axes}
        self.made: Operand | None = None  # its last result

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        call = self.call
        if self.split:
            note_fallback(call.op, call.layouts)
        with on_behalf_of(call.op, call.layouts, asked=state.asked or bool(self.split)):
            copies = aliasing.copies_to_write(operands, self.targets, call.written)
            local = [aliasing.read(value, target)[0] for value, target in zip(copies, self.targets)]
            result = call.again(args, kwargs, local)
            resized = [k for k in call.written if local[k].shape != call.layouts[k].shape]  # as an `out` may be
            for k in resized:
                if isinstance(x := call.tensors(args, kwargs)[k], ShardedTensor):
                    become(x, self.wrapped(local[k]))
            aliasing.write_back(operands, copies, [k for k in call.written if k not in resized])
        return call.returning(args, kwargs, None if all(call.schema.returned) else self.wrapped(result))

    def wrapped(self, result: Any) -> Any:
        if isinstance(result, (list, tuple)):
            return pack(result, map(self.wrapped, results(result)))
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
            return result
        if result.is_conj() or result.is_neg():
            result = torch.empty_like(result).copy_(result)
        self.made = plain_operand(self.call.mesh, result.shape, result.stride(), result.dtype, result.device)
        value = Value(self.made, (result,))
        if self.split and (like := self.split.get(value.layout.shape)):
            value = aliasing.copy(value, like.replace(dtype=result.dtype))
        return wrap(value)

    def quickest(self, args: Args, kwargs: Kwargs) -> Run:
        """The quick path, if every operand is replicated. Otherwise itself."""
        call, made = self.call, self.made
        if not call.positions or self.targets != call.layouts:
            return self
        if quick.writes_to_self(call):
            return quick.quick_path(call, bindings.quickest(call.op, args, kwargs), quick.finish_write, self)
        if not made or call.written or len(call.schema.returned) != 1:
            return self
        shape, stride = made.layout.shape, made.stride

        def finish(result: Any, *_: Any) -> Any:
            if type(result) is torch.Tensor and result.stride() == stride and result.shape == shape:
                return wrap(Value(made, (result,)))
            return self.wrapped(result)

        return quick.quick_path(call, bindings.quickest(call.op, args, kwargs), finish, self)
