"""Where the traced kernels of an op don't show the FLOPs that the busiest rank is expected to do."""

import math
from collections.abc import Mapping
from typing import Any

from hp.compat.private import Op
from hp.graph.graph import Buffer, Kind, Node
from hp.layout import Coords, Dim
from hp.ops.schema import schema_of
from hp.timing.arithmetic import PRODUCTS, is_attention


def share_of(node: Node, filled: Mapping[Buffer, float]) -> float:
    """Over those of its kernels. `filled` has the share of experts' rows in use, by the tensor that counts them."""
    if node.kind not in (Kind.OP, Kind.PART) or not isinstance(node.op, Op) or not node.sharded:
        return 1
    schema = schema_of(node.op)
    if "experts" in schema.name or "by_expert" in schema.name:
        return next((filled[s.buffers[0]] for s in node.operands if s.buffers[0] in filled), 1)
    if "grouped_mm" in schema.name:  # a rank has all the rows, and multiplies those of its own experts
        symbols = [*(node.moved.get(symbol, symbol) for symbol in node.operands[:2]), *node.results]
        stacks: list[Any] = [symbol.layout for symbol in symbols if symbol.layout and symbol.layout.ndim == 3]
        return stacks[0].dims[0].longest / max(stacks[0].shape[0], 1) if len(stacks) == 1 else 1
    if is_attention(schema.name) and (bound := schema.bind(node.args, dict(node.kwargs))).get("is_causal"):
        out = bound.get("out") or next(iter(node.results), bound["query"])  # it is split as the queries were
        layout: Any = node.moved.get(out, out).layout
        if layout and (queries := layout.dims[2]).axes and layout.mesh.backend != "simulated":  # one rank was traced
            most = max(_pairs(queries, coords) for coords in layout.mesh.coords(queries.axes))
            return most / (_pairs(queries, layout.mesh.local_coords[0]) or most)
    own, most = _multiplications(node)
    return most / own if own else 1


def _multiplications(node: Node) -> tuple[int, int]:
    """For a product of which one rank was traced: that rank's, and the most of any. They differ if it is ragged."""
    if not isinstance(node.op, Op) or (position := PRODUCTS.get(schema_of(node.op).name)) is None:
        return 0, 0
    layouts: Any = [node.moved.get(symbol, symbol).layout for symbol in node.operands[position : position + 2]]
    if not all(layouts) or layouts[0].mesh.backend == "simulated":
        return 0, 0
    left, right = (layout.local_shape(layout.mesh.local_coords[0]) for layout in layouts)
    return math.prod(left) * right[-1], math.prod(dim.longest for dim in (*layouts[0].dims, layouts[1].dims[-1]))


def is_done_elsewhere(node: Node) -> bool:
    """Whether it is a product of which the traced rank has no part, so that its time is not seen."""
    own, most = _multiplications(node)
    return own == 0 < most


def _pairs(queries: Dim, coords: Coords) -> int:
    """Twice those of a query and a key that it sees."""
    return sum(stop**2 - start**2 for start, stop in queries.runs(coords))
