"""Training arguments and an accelerator that show a Trainer the whole mesh as one process with the global batch.

A sharded tensor is one value for all ranks, so nothing must be gathered, padded or scaled between them. The rank
matters only where it says who logs and who writes.
"""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from transformers.training_args import ParallelMode

from hp import trees
from hp.hf.batches import Batches
from hp.layout import Mesh
from hp.layout.mesh import process
from hp.runtime.gradients import no_sync
from hp.runtime.place import gather
from hp.runtime.tensor import layout_or_none
from hp.transforms.jit.jitted import without_jit


def _rank(mesh: Mesh) -> int:
    return (process() or (0, 1))[0] if mesh.backend == "distributed" else 0


class _Arguments:
    """Mixed into the class of the user's arguments, whose fields it shares."""

    __slots__ = ()
    own: Any  # the user's object
    batches: Batches
    per_device_train_batch_size: int
    per_device_eval_batch_size: int

    world_size = 1
    parallel_mode = ParallelMode.NOT_PARALLEL
    train_batch_size = property(lambda self: self.per_device_train_batch_size * self.batches.parts)
    eval_batch_size = property(lambda self: self.per_device_eval_batch_size * self.batches.parts)
    device = property(lambda self: self.batches.mesh.device)
    n_gpu = property(lambda self: int(self.device.type != "cpu"))
    process_index = property(lambda self: _rank(self.batches.mesh))
    local_process_index = property(lambda self: self.process_index and int(os.environ.get("LOCAL_RANK", 1)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is saved opens without hp."""
        return copy.copy, (self.own,)


def arguments_for(args: Any, batches: Batches) -> Any:
    """The user's own object stays fit for any other Trainer."""
    own = args.own if isinstance(args, _Arguments) else args
    view: Any = object.__new__(type(type(own).__name__, (_Arguments, type(own)), {"own": own, "batches": batches}))
    view.__dict__ = own.__dict__
    return view


class OneAccelerator(Accelerator):
    batches: Batches

    num_processes = 1
    use_distributed = False
    device = property(lambda self: self.batches.mesh.device)
    process_index = property(lambda self: _rank(self.batches.mesh))
    is_main_process = property(lambda self: self.process_index == 0)

    @classmethod
    def of(cls, accelerator: Any, batches: Batches) -> "OneAccelerator":
        accelerator.__class__, accelerator.batches = cls, batches
        return accelerator

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """It gets autocast, but is neither moved nor wrapped."""
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def unwrap_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(without_jit(model), *args, **kwargs)

    def wait_for_everyone(self) -> None:
        if self.batches.mesh.backend == "distributed":
            torch.distributed.barrier()

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        return self.batches.loader(data_loader, self.dataloader_config)

    @contextlib.contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        """Not under FSDP, where a pending gradient would be whole."""
        layouts = (layout_or_none(x) for x in model.parameters() if x.requires_grad)
        is_fsdp = any(layout and not set(layout.axes).isdisjoint(self.batches.axes) for layout in layouts)
        each_batch = self.gradient_state.plugin_kwargs.get("sync_each_batch")
        with contextlib.nullcontext() if is_fsdp or each_batch else no_sync():
            yield

    def loss_of(self, step: Callable[[], Any]) -> torch.Tensor:
        """The loss from which `step` would run backward. It runs none."""
        losses: list[torch.Tensor] = []
        self.backward = lambda loss, **_: losses.append(loss)
        try:
            step()
        finally:
            del self.backward
        return sum(losses[1:], losses[0])

    def gather(self, tensor: Any) -> Any:
        return gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """The Trainer repeats each batch's loss for a full batch's rows, and counts on this to cut the last."""
        data, state = gather(input_data), self.gradient_state
        if not state.end_of_dataloader or state.remainder <= 0:
            return data
        if use_gather_object or not all(isinstance(leaf, torch.Tensor) for leaf in trees.leaves(data)):
            return data[: state.remainder] if isinstance(data, list | tuple | torch.Tensor) else data
        return trees.map_tensors(lambda x: x[: state.remainder] if x.ndim else x, data)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return trees.map_tensors(torch.clone, gather(tensor))
