"""How many FLOPs a kernel does, and how many bytes it moves. Only products and attention count as FLOPs."""

import math
from typing import Any

from hp.compat.private import Op
from hp.graph.program import Kernel, Var, variables
from hp.ops.schema import schema_of

# By name, the position of the left matrix. The right one follows it.
PRODUCTS = dict.fromkeys("mm bmm _int_mm _scaled_mm _scaled_mm_v2 times_experts sum_by_expert".split(), 0)
PRODUCTS |= dict.fromkeys("_grouped_mm grouped_mm _scaled_grouped_mm".split(), 0)
PRODUCTS |= dict.fromkeys("addmm baddbmm addbmm _addmm_activation".split(), 1)
_FOR_EACH_EXPERT = {"times_experts": 5, "sum_by_expert": 6, "swiglu_experts": 14, "swiglu_experts_backward": 33}
_LOOKUPS = frozenset("embedding index index_select gather take take_rows nll_loss_forward nll_loss2d_forward".split())
_SCATTERS = frozenset("index_put_ _index_put_impl_ index_copy_ index_add_ scatter_ scatter_add_".split())
_OVERWRITES = frozenset("copy_ fill_ zero_ bernoulli_ uniform_ normal_ _foreach_copy_ _foreach_zero_".split())


def name_of(kernel: Kernel) -> str:
    return schema_of(kernel.target).name if isinstance(kernel.target, Op) else ""


def is_attention(name: str) -> bool:
    return name.startswith(("_scaled_dot_product", "flex_attention"))


def _numel(var: Var) -> int:
    return math.prod(var.shape)


def flops_of(kernel: Kernel) -> float:
    name, args = name_of(kernel), kernel.args
    if (position := PRODUCTS.get(name.removesuffix("_"))) is not None:
        left, right = args[position : position + 2]
        return 2 * _numel(left) * right.shape[-1]
    if name in ("mv", "addmv", "dot"):
        return 2 * _numel(args[name == "addmv"])
    if name.startswith("swiglu_experts"):
        up, down, rows = args[:3]
        return (4 if name.endswith("backward") else 2) * rows.shape[2] * sum(math.prod(w.shape[1:]) for w in (up, down))
    if name.startswith("mkldnn_rnn_layer"):
        return (4 if name.endswith("backward") else 2) * math.prod(args[0].shape[:2]) * sum(map(_numel, args[1:3]))
    if is_attention(name):
        return _of_attention(name, schema_of(kernel.target).bind(args, kernel.kwargs))
    if name in ("convolution", "convolution_backward"):
        bound = schema_of(kernel.target).bind(args, kernel.kwargs)
        positions = bound["input"] if bound["transposed"] else bound.get("grad_output", kernel.out)
        return 2 * _numel(positions) * math.prod(bound["weight"].shape[1:]) * sum(bound.get("output_mask", [1])[:2])
    return 0


def _of_attention(name: str, bound: dict[str, Any]) -> float:
    """A causal kernel skips what is masked. Backward computes the scores again, and so has five products for two."""
    (*heads, queries, width), keys = bound["query"].shape, bound["key"].shape[-2]
    pairs: float = queries * keys
    if bound.get("is_causal"):
        is_at_the_last_key = name.removesuffix("_backward").endswith("flash_attention")
        pairs -= min(queries, keys) ** 2 / 2 + (0 if is_at_the_last_key else queries * max(keys - queries, 0))
    return 2 * math.prod(heads) * pairs * (width + bound["value"].shape[-1]) * (2.5 if "backward" in name else 1)


def calls_of(kernel: Kernel) -> int:
    """About how many of torch's kernels it is made of, on a CPU."""
    name = name_of(kernel)
    if name.startswith("_foreach_"):
        return len(kernel.args[0])
    if name in _FOR_EACH_EXPERT:
        return _FOR_EACH_EXPERT[name] * next(
            var.shape[0] for var in (*kernel.reads, *kernel.outs) if len(var.shape) == 3
        )
    return 8 if name in ("take_rows", "add_rows") else 1


def size_of(var: Var) -> int:
    """An expanded dim takes no memory."""
    return math.prod(size if step else min(size, 1) for size, step in zip(var.shape, var.stride)) * var.dtype.itemsize


def bytes_of(kernel: Kernel) -> tuple[dict[Var, int], dict[Var, int]]:
    """What it reads of each variable, and what it writes."""
    name, reads = name_of(kernel), {var: size_of(var) for var in kernel.reads}
    written = [var for var in reads if var.storage in kernel.writes]
    writes = {var: size_of(var) for var in (*written, *kernel.outs)}
    if "empty" in name:
        return {}, {}
    if name in _LOOKUPS:
        reads[kernel.args[0]] = min(reads[kernel.args[0]], sum(writes.values()))
    elif name in _SCATTERS:
        others = sum(size for var, size in reads.items() if var not in written)
        reads |= (writes := {var: min(size, others) for var, size in writes.items()})
    elif name in _OVERWRITES or (name and schema_of(kernel.target).reads_only_shape):
        reads |= dict.fromkeys(variables(kernel.args[0]), 0)
    return reads, writes
