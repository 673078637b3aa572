"""hp runs ordinary torch code on tensors that are split over a mesh of devices."""

import importlib

from hp import ops, wiring
from hp.checkpoint import load, save
from hp.display.show import show
from hp.errors import ShardingError
from hp.layout import Factored, Interleaved, Layout, Mesh, P, Ragged
from hp.models.dtensor import from_dtensor, to_dtensor
from hp.models.module import distribute_module
from hp.models.plans import fsdp, tp_plan
from hp.models.stages import stages
from hp.ops.factors import Factors, dims
from hp.ops.table import rule
from hp.planning.auto import auto
from hp.planning.choice import Choice
from hp.runtime.adapters.one_hot import one_hot
from hp.runtime.gradients import no_sync
from hp.runtime.parts import from_parts
from hp.runtime.place import (
    distribute,
    from_callback,
    from_local,
    gather,
    layout_of,
    local_shards,
    reshard,
    specs_by_name,
)
from hp.runtime.record import record
from hp.runtime.tensor import ShardedTensor
from hp.timing.hardware import Hardware
from hp.transforms.explain import explain
from hp.transforms.infer import infer
from hp.transforms.jit.jitted import jit
from hp.transforms.pipeline.transform import pipeline
from hp.transforms.shard import shard
from hp.transforms.shard_map.collectives import (
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    pmax,
    pmean,
    pmin,
    ppermute,
    psum,
    psum_scatter,
)
from hp.transforms.shard_map.transform import shard_map

__all__ = [
    "Factored",
    "Factors",
    "Interleaved",
    "Layout",
    "Mesh",
    "P",
    "Ragged",
    "ShardedTensor",
    "ShardingError",
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "psum",
    "psum_scatter",
    "shard_map",
    "from_dtensor",
    "to_dtensor",
    "distribute_module",
    "fsdp",
    "tp_plan",
    "stages",
    "pipeline",
    "explain",
    "Hardware",
    "auto",
    "Choice",
    "dims",
    "distribute",
    "from_callback",
    "from_local",
    "from_parts",
    "gather",
    "infer",
    "jit",
    "layout_of",
    "load",
    "local_shards",
    "no_sync",
    "one_hot",
    "ops",
    "record",
    "reshard",
    "rule",
    "save",
    "shard",
    "show",
    "specs_by_name",
]

wiring.connect()


def __getattr__(name: str) -> object:
    """`hp.hf` needs transformers, so it is imported when it is first named."""
    if name != "hf":
        raise AttributeError(f"module 'hp' has no attribute {name!r}")
    return importlib.import_module("hp.hf")
