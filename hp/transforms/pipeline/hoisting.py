"""What every microbatch would repeat runs once a step: casts and gathers of weights, and sends of borrowed ones."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat.private import Op
from hp.graph.graph import Buffer, Kind, Node, Symbol
from hp.graph.passes.reuse import elements_of
from hp.graph.program import Var, mapped
from hp.ops.schema import schema_of
from hp.transforms.pipeline.microbatch import Shared

_CAST = torch.ops.aten._to_copy.default


class Hoisted(NamedTuple):
    name: Hashable  # equal for those that bring the same elements, also in other traces
    nodes: list[Node]  # the node, after all that leads to it
    arrived: list[Var]


def _prepares(node: Node) -> bool:
    """Whether it only brings a weight into the form in which it is used."""
    return node.kind is Kind.MOVE or node.kind is Kind.REQUEST or node.op is _CAST or _is_view(node)


def _is_view(node: Node) -> bool:
    return isinstance(node.op, Op) and schema_of(node.op).is_view


def _narrows(node: Node) -> bool:
    if node.op is not _CAST or node.kind is not Kind.OP or node.moved or not node.sharded:
        return False
    return node.results[0].shards[0].dtype.itemsize < node.operands[0].shards[0].dtype.itemsize


def _gathers(node: Node) -> bool:
    return bool(node.collective) and (node.op.hops[0].kind == "all_gather" or node.op.hops[0].is_send)


def taken_out(nodes: Sequence[Node], shared: Mapping[Symbol, Shared]) -> tuple[dict[Node, Hoisted], list[Node]]:
    """The nodes again, of which some now find their result among their inputs. The dict has those."""
    written = {buffer for node in nodes for buffer in node.writes}
    names: dict[Symbol, Hashable] = {
        symbol: name for symbol, name in shared.items() if written.isdisjoint(symbol.buffers)
    }
    owners: dict[Buffer, Hashable] = {symbol.buffers[0]: name for symbol, name in names.items()}
    leading: dict[Symbol, list[Node]] = {symbol: [] for symbol in names}
    hoisted, rest = {}, []
    for node in nodes:
        made, used = [*node.results, *node.kept], list(dict.fromkeys([*node.operands, *node.reads]))
        is_steady = used and all(symbol in names for symbol in used) and len(node.operands) == 1 and not node.pinned
        if (
            is_steady
            and not node.writes
            and _prepares(node)
            and written.isdisjoint(buffer for symbol in made for buffer in symbol.buffers)
        ):
            name, way = (_step(node), names[used[0]]), list(dict.fromkeys(n for s in used for n in leading[s]))
            for k, symbol in enumerate(made):
                names[symbol], leading[symbol] = (name, k), [*way, node]
                owners.setdefault(symbol.buffers[0], names[symbol])
            if _narrows(node):
                stand_in = node.replace(op="hoisted", args=(), reads=[], kernels=[])
                hoisted[stand_in], node = Hoisted(name, [*way, node], list(node.results[0].shards)), stand_in
            elif _gathers(node):
                _, exchange, after = node.around_exchange()
                if not isinstance((elements := elements_of(node))[0], Symbol):  # so that a transpose is the same
                    name = owners.get(node.reads[0].buffers[0], name), elements
                stand_in = node.replace(kind=Kind.OP, op="hoisted", args=(), reads=[], kernels=after)
                hoisted[stand_in], node = Hoisted(name, [*way, node], exchange.outs), stand_in
        rest.append(node)
    return hoisted, rest


def _step(node: Node) -> Hashable:
    """Equal for nodes that do the same to their one operand."""
    if node.kind is Kind.MOVE:
        return node.op.hops
    static: Any = mapped(lambda _: None, (node.args, dict(node.kwargs)), Symbol)
    return node.kind, node.op, repr(static), tuple(symbol.operand for symbol in node.results)
