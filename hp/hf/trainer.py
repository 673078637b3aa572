"""transformers' Trainer, for a sharded model."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from hp import trees
from hp.checkpoint import load, save
from hp.checkpoint.job import Job
from hp.errors import ShardingError
from hp.hf.batches import Batches, finishing
from hp.hf.one_process import OneAccelerator, arguments_for
from hp.layout import Mesh, P
from hp.models.module import replicate_plain_tensors
from hp.runtime.place import gather
from hp.runtime.tensor import layout_or_none
from hp.transforms.jit.jitted import without_jit
from hp.transforms.pipeline.transform import Pipeline

OPTIMIZER_FOLDER = "optimizer"  # in a checkpoint. It is what hp.save writes

# Arguments that ask for another way of using several devices, and what does that here.
_INSTEAD = {
    "fsdp": "Use the plan hp.fsdp(model, axis)",
    "deepspeed": "Use the plan hp.fsdp(model, axis)",
    "parallelism_config": "Give the axes to hp.Mesh",
    "torch_compile": "Pass hp.jit(model, compile=True) as the model",
    "auto_find_batch_size": "Ranks can't agree on running out of memory: size the batch with hp.explain",
    "enable_jit_checkpoint": "A signal reaches ranks at different steps: set save_steps",
}


class Trainer(transformers.Trainer):
    """transformers' Trainer for a model that has been through `hp.distribute_module`.

    >>> import tempfile, transformers
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9))
    >>> _ = hp.distribute_module(model, hp.Mesh((2,), ("dp",)), hp.fsdp(model, "dp"))
    >>> rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    >>> args = transformers.TrainingArguments(tempfile.mkdtemp(), per_device_train_batch_size=3)
    >>> trainer = hp.hf.Trainer(model, args, train_dataset=rows, batch_spec=hp.P("dp"))
    >>> [hp.layout_of(batch["labels"]) for batch in trainer.get_train_dataloader()]
    [i64[6@dp, 3], i64[2@dp, 3]]

    batch_spec: how each tensor of a batch is laid out, or a dict of that by key. By default it is replicated.
        `per_device_train_batch_size` counts the rows for each index of the axes that split the first dim.

    Losses, metrics and weights are those of one process with the global batch. The model may be jitted. If it
    is, and has stages, the batches that one update accumulates go through them as a pipeline.
    Other trainers take it as a mixin: `class T(hp.hf.Trainer, trl.SFTTrainer)`.
    """

    args: Any
    accelerator: Any
    _pipeline: Pipeline | None = None
    _waiting: list[Any]

    def __init__(self, model: Any = None, *args: Any, batch_spec: Any = None, **kwargs: Any) -> None:
        if model is None and kwargs.get("model_init"):
            raise ShardingError("hp.hf.Trainer doesn't take model_init. Make the sharded model, and pass that.")
        module = without_jit(model)
        self._batches = Batches(_mesh_of(module), P() if batch_spec is None else batch_spec)
        self._jitted = None if module is model else model
        super().__init__(module, *args, **kwargs)
        self._train_batch_size = self.args.train_batch_size
        if self._jitted and self.model is not module:
            raise ShardingError(f"{type(self).__name__} has wrapped the jitted model. Add the adapter before hp.jit.")
        replicate_plain_tensors(self.model, self._batches.mesh)

    def create_accelerator_and_postprocess(self) -> None:
        for name, remedy in _INSTEAD.items():
            if getattr(self.args, name, None):
                raise ShardingError(f"hp.hf.Trainer doesn't take {name}={getattr(self.args, name)!r}. {remedy}.")
        if hasattr(self.args, "generation_batch_size"):
            raise ShardingError(
                f"hp.hf.Trainer can't be mixed into a trainer that takes a {type(self.args).__name__}, since that "
                "deals out prompts and seeds by rank. Write the loop around hp.jit(model).generate."
            )
        self.args = arguments_for(self.args, self._batches)
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ShardingError("accelerate is set up for FSDP or DeepSpeed, but hp shards this model. Use torchrun.")
        self.accelerator = OneAccelerator.of(self.accelerator, self._batches)
        self.gather_function = lambda data: self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """Its shards are on the mesh's device already."""

    # Steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return finishing(super().get_resumed_dataloader(dataloader, num_batches))

    def _prepare_inputs(self, inputs: Any) -> Any:
        """A loader of the user's that accelerate has not prepared must give every rank the whole batch."""
        inputs = super()._prepare_inputs(inputs)
        return inputs if any(map(layout_or_none, trees.tensors(inputs))) else self._batches.placed(inputs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_jitted = self._jitted is not None and model is self.model
        return super().compute_loss(self._jitted if is_jitted else model, inputs, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """With a pipeline, the batches that one update accumulates wait for the last, whose loss is that of all."""
        if not self._pipeline or model is not self.model:
            return gather(super().training_step(model, inputs, *args, **kwargs))
        self._waiting.append((self._prepare_inputs(inputs), args, kwargs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        microbatches, self._waiting = self._waiting, []
        return self._pipeline(microbatches).sum()

    def _microbatch_loss(self, microbatch: Any) -> torch.Tensor:
        step, (inputs, args, kwargs) = super().training_step, microbatch
        return self.accelerator.loss_of(lambda: step(self.model, copy.copy(inputs), *args, **kwargs))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        has_stages = any(layout and layout.home for layout in map(layout_or_none, self.model.parameters()))
        only_differentiates = not self.accelerator.scaler and "lomo" not in self.args.optim  # `accelerator.backward`
        if self._jitted and has_stages and only_differentiates:
            self._pipeline, self._waiting = Pipeline(self._microbatch_loss, "1f1b", refuses=False), []
        try:
            return super().train(*args, **kwargs)
        finally:
            self._pipeline = None

    # Checkpoints. Every rank comes to these methods, and only the first writes what is not sharded.

    def _on_the_first_rank(self, write: Callable[[], None]) -> None:
        job = Job(self.model, everyone=False)
        job.together(lambda: None if job.rank else write())

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        save(self.model, folder, format="safetensors")

        def write() -> None:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args.own, folder / TRAINING_ARGS_NAME)

        self._on_the_first_rank(write)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._on_the_first_rank(lambda: None)  # no rank goes on to read it before it is whole

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save(self._own_optimizer(), os.path.join(output_dir, OPTIMIZER_FOLDER))
        self._on_the_first_rank(lambda: torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME)))

    def _save_rng_state(self, output_dir: str) -> None:
        write = super()._save_rng_state
        self._on_the_first_rank(lambda: write(output_dir))

    def _own_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load(resume_from_checkpoint, self.model)

    def _load_best_model(self) -> None:
        load(self.state.best_model_checkpoint, self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """From a checkpoint of this Trainer's or of the stock one's. One of only the model has neither."""
        if checkpoint is None:
            return
        ours, stock, scheduler = (Path(checkpoint, name) for name in (OPTIMIZER_FOLDER, OPTIMIZER_NAME, SCHEDULER_NAME))
        if ours.exists() or stock.exists() or scheduler.exists():
            load(stock if stock.exists() and not ours.exists() else ours, self._own_optimizer())
            self.lr_scheduler.load_state_dict(load(scheduler))

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """It warns if the checkpoint's batch is not `per_device_train_batch_size`. Here the global one must match."""
        own, self.args = self.args, copy.copy(self.args.own)
        self.args.per_device_train_batch_size = own.train_batch_size
        self.args = arguments_for(self.args, Batches(self._batches.mesh, P()))
        try:
            return super()._init_training_state(*args, **kwargs)
        finally:
            self.args = own


def _mesh_of(model: Any) -> Mesh:
    tensors = model.parameters() if isinstance(model, torch.nn.Module) else ()
    meshes = {layout.mesh for layout in map(layout_or_none, tensors) if layout}
    if len(meshes) != 1:
        found = "parameters on several meshes" if meshes else "no sharded parameters"
        raise ShardingError(
            f"hp.hf.Trainer takes a model on one mesh, and this {type(model).__name__} has {found}. "
            "Pass the model through hp.distribute_module first."
        )
    return meshes.pop()
