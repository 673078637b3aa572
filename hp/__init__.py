"""hp runs ordinary torch code on tensors that are split over a mesh of devices."""

from hp import ops
from hp.errors import ShardingError
from hp.layout import Factored, Interleaved, Layout, Mesh, P, Ragged
from hp.ops.factors import Factors, dims
from hp.ops.table import rule
from hp.runtime import dispatch as _dispatch  # noqa: F401 (it gives ShardedTensor its ops)
from hp.runtime.gradients import no_sync
from hp.runtime.overrides import one_hot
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
from hp.transforms import pure as _pure  # noqa: F401 (it fills hp.ops)
from hp.transforms.infer import infer
from hp.transforms.jit import jit
from hp.transforms.shard import shard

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
    "dims",
    "distribute",
    "from_callback",
    "from_local",
    "gather",
    "infer",
    "jit",
    "layout_of",
    "local_shards",
    "no_sync",
    "one_hot",
    "ops",
    "record",
    "reshard",
    "rule",
    "shard",
    "specs_by_name",
]
