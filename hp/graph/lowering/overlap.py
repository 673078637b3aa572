"""Pack small reductions together, start them early, and wait for them late.

Ranks must start the same collectives in the same order, though their kernels differ where shards are empty.
So what is packed, and when it starts, is decided from steps alone. Each rank may wait when it likes.
"""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from hp.graph.program import Exchange, Node, Program, Step, Storage, Var

SMALL, BUCKET = 4 << 20, 16 << 20  # bytes: the most for one member, and for all


def _bytes(nodes: list[Node]) -> int:
    return sum(node.target.hops[0].target.shard_bytes for node in nodes)


def _deadlines(steps: Sequence[Step]) -> list[int]:
    """For each step, the step by which its collectives must be done. A mere move can wait for its first reader."""
    next_read: dict[Any, int] = {}
    deadlines = list(range(len(steps)))
    for index, step in reversed(list(enumerate(steps))):
        if step.is_move:
            deadlines[index] = min(
                (next_read.get(place, len(steps)) for place in step.writes + step.reads), default=index
            )
        next_read.update(dict.fromkeys(step.reads, index))
    return deadlines


def _buckets(nodes: list[Node], deadlines: list[int]) -> list[list[Node]]:
    buckets: list[list[Node]] = []
    latest: dict[Any, list[Node]] = {}
    for node in nodes:
        exchange = node.target
        if (
            isinstance(exchange, Exchange)
            and exchange.ready is not None
            and (hop := exchange.hops[0]).kind == "all_reduce"
        ):
            key = hop.source.mesh, hop.axes, hop.reduction, hop.source.dtype
            members, small = latest.get(key, []), _bytes([node]) <= SMALL
            in_time = all(exchange.ready < deadlines[member.step] for member in members)
            if small and members and in_time and _bytes([*members, node]) <= BUCKET:
                members.append(node)
            else:
                buckets.append([node])
                latest.update({key: buckets[-1]} if small else {})
    return buckets


def _packed(members: list[Node]) -> Node:
    entries = [node.target.entry for node in members]
    entry = entries[0]
    if len(entries) > 1:
        entry = dataclasses.replace(
            entry, nbytes=sum(e.nbytes for e in entries), why=f"{len(entries)} packed together, as: {entry.why}"
        )
    exchange = Exchange(tuple(node.target.hops[0] for node in members), entry, first=entries[0])
    step = max(node.target.ready for node in members)
    return members[0].replace(
        target=exchange, args=([n.args[0][0] for n in members],), out=[n.out[0] for n in members], step=step
    )


def bucket(program: Program, steps: Sequence[Step]) -> Program:
    buckets = _buckets(program.nodes, _deadlines(steps))
    packs = list(map(_packed, buckets))
    after: dict[Node, list[Node]] = {pack: [] for pack in packs}  # the rest of a move that waits for its bucket
    pack_of = {node: pack for members, pack in zip(buckets, packs) for node in members}
    delayed: dict[int, Node] = {}
    rest: list[Node] = []
    for node in program.nodes:
        if node in pack_of:
            delayed.update({node.step: pack_of[node]} if pack_of[node].step >= node.step else {})
        else:
            (after[delayed[node.step]] if node.step in delayed else rest).append(node)
    starting: dict[int, list[Node]] = {}
    for pack in sorted(packs, key=lambda pack: pack.step):
        position = bisect.bisect_right(rest, pack.step, key=lambda node: node.step)
        starting.setdefault(position, []).extend([pack, *(node.replace(step=pack.step) for node in after[pack])])
    maker = {var: node for node in rest for var in node.outs}
    order: dict[Node, None] = {}

    def place(node: Node) -> None:
        if node not in order:
            for var in node.reads:  # the views that lead to a reduction come forward with it
                if var in maker:
                    place(maker[var])
            order[node] = None

    for index in range(len(rest) + 1):
        for node in starting.get(index, []) + rest[index : index + 1]:
            place(node)
    return Program(program.inputs, list(order), program.outputs)


def must_take_turns(a: Node, b: Node) -> bool:
    """Whether two collectives may not be in flight together: NCCL can deadlock if they are of different groups."""
    first, second = a.target.hops[0], b.target.hops[0]
    on_gpu = a.reads[0].device.type != "cpu" or b.reads[0].device.type != "cpu"
    return on_gpu and (first.source.mesh, first.axes) != (second.source.mesh, second.axes)


def wait(started: Any, *operands: Any) -> Any:
    """The operands are named so that they stay alive and unwritten until now."""
    return started()


def await_late(program: Program) -> Program:
    nodes: list[Node] = []
    flying: list[list[Node]] = []  # each a wait, and then the views of its results
    starts: dict[Node, Node] = {}  # by wait
    for node in program.nodes:
        reads = set(node.reads)
        for group in list(flying):
            needed = any(not reads.isdisjoint(member.outs) for member in group)
            if needed and node.is_view:
                group.append(node)
                break
            # Its operands live until the wait, so no more than a few are left in flight.
            crowded = isinstance(node.target, Exchange) and (
                (group is flying[0] and len(flying) > 1) or must_take_turns(starts[group[0]], node)
            )
            if needed or crowded or any(var.storage in node.writes for var in group[0].reads):
                nodes += group
                flying.remove(group)
        else:
            if isinstance(node.target, Exchange):
                handle = Var((), (), torch.uint8, torch.device("cpu"), Storage(0))
                flying.append([node.replace(target=wait, args=(handle, *node.reads))])
                node = starts[flying[-1][0]] = node.replace(out=handle)
            nodes.append(node)
    return Program(program.inputs, nodes + [node for group in flying for node in group], program.outputs)
