"""All that `import hp` connects. Nowhere else is a layer handed code from one that it can't import."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from hp import ops
from hp.compat import hugging_face, patches, private
from hp.models import replace
from hp.ops import rules, table
from hp.planning import measuring
from hp.runtime import dispatch, first_call, tensor
from hp.runtime.adapters import flex, functions, one_hot, optimizers, sequences
from hp.runtime.agreement import replicas
from hp.timing import hardware
from hp.transforms import control_flow, op_layouts
from hp.transforms.jit import between_results
from hp.transforms.shard_map import collectives, partly

# A pickle names a function or a class by its module. These modules were released under other names.
_FORMER_NAMES = {
    "hp.runtime.overrides": one_hot,
    "hp.runtime.replicas": replicas,
    "hp.transforms.collectives": collectives,
    "hp.transforms.pure": op_layouts,
}


def _later(file: str, function: str) -> Callable[..., Any]:
    """A function of `hp/hf/`, which imports transformers, and so is itself imported only when it is needed."""
    return lambda *args: getattr(importlib.import_module(f"hp.hf.{file}"), function)(*args)


def connect() -> None:
    rules.load()
    table.ON_CHANGE.append(dispatch.forget_calls)
    vars(ops)["__getattr__"] = op_layouts.by_name

    tensor.ShardedTensor.__torch_dispatch__ = classmethod(dispatch.dispatch)  # type: ignore[assignment, method-assign]
    private.hide_from_compiler(dispatch.dispatch)
    first_call.in_shard_map = partly.runner
    hardware.measuring = measuring.measure
    for module in (functions, one_hot, sequences, between_results):
        tensor.OVERRIDES.update(module.OVERRIDES)
    for function in (torch.autograd.grad, torch.autograd.backward):
        tensor.OVERRIDES[function] = between_results.differentiating(replace.checking(function))

    patches.allow_foreach(tensor.ShardedTensor)
    patches.allow_unpickling(tensor._restored)
    patches.before_optimizer_steps(optimizers.before_step)
    patches.guard_set_data(functions.can_set_data)
    patches.around_sync_batch_norm(functions.sync_batch_norm)
    patches.around_control_flow(control_flow.run)
    patches.before_flex("flex_attention", flex.attention)
    patches.before_flex("create_block_mask", flex.block_mask)

    hugging_face.adapt = _later("adapting", "adapt")
    hugging_face.refuse_stock_trainer = _later("stock_trainer", "refuse_stock_trainer")
    hugging_face.translated = _later("loading", "translated")
    hugging_face.published = _later("saving", "published")
    hugging_face.generating = _later("generation", "generating")
    hugging_face.cached_calls = _later("cached_calls", "CachedCalls")

    sys.modules.update(_FORMER_NAMES)
