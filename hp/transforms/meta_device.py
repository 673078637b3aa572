"""Under `infer` and `explain`, a meta tensor acts as one on the mesh's device.

Dispatch is too late to arrange that: autocast, optimizers and the choice of kernels all look at the device before it.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hp import trees
from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.graph.program import mapped
from hp.graph.tracer import Tracer
from hp.ops.operand import Operand
from hp.ops.schema import results
from hp.runtime.tensor import ShardedTensor, wrap
from hp.runtime.value import Value


class OnMeshDevice(TorchFunctionMode):
    """Moves each meta tensor when torch first sees it, and moves them back at the end."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer, self.device = tracer, torch.device("cpu")
        self.moved: list[tuple[ShardedTensor, ShardedTensor]] = []  # each tensor, and what it was
        self.stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by id: a plain tensor, and its stand-in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Where the tracer is not among the modes, the call is its own, and a meta tensor is part of a fake one.
        if self.tracer in private.dispatch_modes() and any(map(_is_meta, results([args, *kwargs.values()]))):
            args, kwargs = mapped(self.on_device, (args, kwargs), torch.Tensor)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            _refuse_autograd_without_a_gpu(func, [args, *kwargs.values()])
        if func is torch.Tensor.backward:
            return args[0].backward(*args[1:], **kwargs)  # a sharded tensor's own keeps the overrides on
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        with private.no_modes(), private.no_torch_function_at_all(), torch.inference_mode(False):
            for x, before in self.moved:
                private.set_data(x, before)

    def on_device(self, x: torch.Tensor) -> torch.Tensor:
        """`x` itself, unless it is a plain meta tensor: that has a stand-in."""
        if not _is_meta(x):
            return x
        with private.no_modes(), private.no_torch_function_at_all(), torch.inference_mode(False):
            return self._relabelled(x) if isinstance(x, ShardedTensor) else self._stand_in(x)

    def _relabelled(self, x: ShardedTensor) -> ShardedTensor:
        """A sharded tensor has no memory of its own, so its device can change in place."""
        value = x._value
        self.device = value.layout.mesh.device
        self.moved.append((x, _labelled(value, x.device)))
        private.set_data(x, _labelled(value, self.device))
        if x.is_leaf and x.grad is not None:
            self.on_device(x.grad)
        return x

    def _stand_in(self, x: torch.Tensor) -> torch.Tensor:
        if id(x) not in self.stand_ins:
            self.stand_ins[id(x)] = x, self.tracer.stand_ins.of(x)
        return self.stand_ins[id(x)][1]


def _refuse_autograd_without_a_gpu(func: Any, args: Any) -> None:
    """A CPU build of torch can't even record a graph on CUDA tensors. A CUDA build fails only in backward."""
    if private.knows_cuda():
        is_backward = func in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
        fails = is_backward and torch.backends.cuda.is_built()
    else:
        fails = torch.is_grad_enabled() and any(x.requires_grad for x in trees.tensors(args))
    if fails:
        raise ShardingError(
            f"torch's autograd needs a GPU even for CUDA tensors without data, and there is none ({user_line()}). "
            'To plan on this machine, leave device="cuda" out of the mesh, and use torch.autocast("cpu").'
        )


def _is_meta(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or isinstance(x, private.FakeTensor) or private.is_wrapped(x):
        return False
    with private.no_torch_function_at_all():
        return x.is_meta and not x.is_inference()  # torch lets nothing change such a tensor's device


def _labelled(value: Value, device: torch.device) -> ShardedTensor:
    """A tensor with the shape, strides and dtype of `value`, on `device`."""
    return wrap(Value(Operand(value.layout, value.operand.stride, device), (), value.offset))
