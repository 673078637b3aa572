"""Reading and writing values, such that every alias sees the same.

Most views are local: each shard is a view of the base's shard, and torch does the aliasing. A view that can't
be local is a view of a *mirror*, a copy of the base in a layout where it can. A mirror is filled when it is read,
again if the base has been written since, and a write to it is copied back.
"""

import contextlib
import functools
from collections.abc import Sequence

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.layout import Layout
from hp.layout.moves import route, send_for
from hp.layout.spec import covers
from hp.ops.operand import Operand, dense_strides
from hp.runtime.context import state
from hp.runtime.fsdp import gathers
from hp.runtime.hops import run_hop
from hp.runtime.shards import Shards
from hp.runtime.value import Link, Memory, Value, View, ViewOp, blank, is_ghost

_LONGEST_CHAIN = 3  # of mirrors, each a copy of the next


def read(value: Value, target: Layout, afresh: bool = False) -> Shards:
    """The value's shards in another layout. They may share memory with it: don't write to them.

    afresh: a weight is gathered for this caller alone, and not with its layer.
    """
    return moved_to(value, target, afresh).shards


def moved_to(value: Value, target: Layout, afresh: bool = False) -> Value:
    """As `read`, but as a value."""
    refresh(value)
    if value.operand.layout is target:
        return value
    moved = _moved(value, target, afresh)
    if state.tracer:
        state.tracer.takes(value, moved)
    return moved


def _moved(value: Value, target: Layout, afresh: bool = True) -> Value:
    """A reduction is done once: the value remembers it, and its views share it."""
    source, order = value.layout, value.operand.order
    if source.is_manual and not set(source.manual_axes) <= set(target.manual_axes):
        raise ShardingError(
            f"{source} is one rank's value inside shard_map, and has no global one ({user_line()}). "
            "Return it through out_specs."
        )
    if source.home and source.numel and not covers(source.home, target.home):
        is_shared = not afresh or private.current_node() is not None  # a gradient often goes several ways
        return _moved(_sent(value, target, remembers=bool(target.home) and is_shared), target)
    settling, rest = route(source, target)
    if settling and value.origin and settling[-1].target is source.reduced and not value.known():
        if (parent := value.origin[0]).layout.numel <= source.numel:
            read(parent, parent.layout.reduced)  # it costs no more, and serves the parent's other views too
    if settling and (done := value.known()) and set(done.layout.pending) <= set(target.pending):
        refresh(done)
        return done if done.layout is target else _moved(done, target)
    moved = value
    for hop in settling:
        moved = run_hop(hop, moved, source, target, order)
    if not all(hop.local for hop in settling):  # otherwise the shards are still the value's own
        value.remember(moved)
    for hop in rest:
        with_its_layer = moved.weight and not afresh and gathers.gathered(moved, hop.target)
        moved = with_its_layer or run_hop(hop, moved, source, target, order)
    return moved


def _sent(value: Value, target: Layout, remembers: bool) -> Value:
    """The value in the target's home. Ops there share one send of it, and of its views."""
    send, writes = send_for(value.layout, target), value.memory.writes
    seen, arrived = (value.sent or {}).get(send.target, (None, None))
    if arrived and seen == writes:
        if state.tracer:
            state.tracer.uses(arrived)
        return arrived
    arrived, (parent, view_op) = None, value.origin or (value, None)
    is_as_large = parent.layout.numel <= value.layout.numel and send.source is value.layout.reduced
    if remembers and view_op and is_as_large and not parent.operand.overlaps:
        arrived = view_op(_sent(parent, parent.layout.reduced.at(send.target.home), remembers))
    if not arrived or arrived.layout is not send.target or arrived.memory.link:
        arrived = run_hop(send, _moved(value, send.source), value.layout, target, value.operand.order)
    if remembers:
        value.sent = (value.sent or {}) | {send.target: (writes, arrived)}
        if state.tracer:
            state.tracer.keeps(arrived)
    return arrived


def copy(value: Value, target: Layout) -> Value:
    """The value in another layout, in memory of its own."""
    shards, operand = read(value, target, afresh=True), value.operand.moved(target)
    settling, rest = route(value.layout, target)
    if not settling and rest and not rest[-1].local:  # they have just arrived, and nothing remembers them
        return Value(operand, shards)
    is_dense = all(shard.stride() == dense_strides(shard.shape, operand.order) for shard in shards)
    if is_dense and not shards[0].is_conj() and not shards[0].is_neg():
        return Value(operand, tuple(shard.clone() for shard in shards))
    return fill(blank(operand, shards[0]), shards)


def fill(value: Value, shards: Shards) -> Value:
    for mine, theirs in zip(value.shards, shards):
        mine.copy_(theirs)
    if state.tracer:
        state.tracer.overwrites(value)
    return value


def refresh(value: Value) -> None:
    """Bring a mirror, or a view of one, up to date."""
    if (link := value.memory.link) and value.memory.is_stale():
        refill = link.arrive or functools.partial(_refill, value.memory, link)
        state.tracer.refreshes(value, refill) if state.tracer else refill()


def _refill(mirror: Memory, link: Link) -> None:
    with state.set(asked=state.asked or link.asked):
        fill(mirror.owner(), read(link.base, mirror.operand.layout))
    link.seen, link.fills = link.base.memory.writes, link.fills + 1
    mirror.writes += 1


def write(value: Value, new: Value) -> None:
    """Overwrite `value`, which keeps its layout. Nothing may write to `new` afterwards, unless it is a mirror."""
    wrote(fill(value, read(new, value.layout)))
    is_done = new.layout is new.layout.reduced and new.layout.manual_axes == value.layout.manual_axes
    if value.layout is not value.layout.reduced and is_done and not new.memory.link:
        value.remember(new)


def wrote(value: Value) -> None:
    """Tell the aliases of `value` that its shards have been written."""
    memory = value.memory
    memory.writes += 1
    if link := memory.link:
        if link.base.operand.overlaps:
            return _write_to_storage(value, link)
        with state.set(asked=state.asked or link.asked):
            write(link.base, memory.owner())
        link.seen = link.base.memory.writes


def _write_to_storage(view: Value, link: Link) -> None:
    """The mirror has several copies of some elements, and only those in `view` are new. So only those go back."""
    if link.asked or not isinstance(view, View) or view.operand.overlaps:
        raise ShardingError(
            f"can't write through this view of {link.base.layout}: its elements share memory, and the view is not "
            "local. Write to the base tensor, or clone() the view first."
        )
    link.seen = -1
    target = strided_view(storage_of(link.base), view.layout.shape, view.operand.stride, view.offset)
    refresh(target)
    write(target, Value(view.operand, view.shards))


def mirror(value: Value, layout: Layout) -> Value:
    new = blank(value.operand.moved(layout), value.shards[0])
    new.memory.link = Link(value)
    return new


def link_to(base: Value, asked: bool) -> Link:
    """The link for a fresh copy of `base`. A long chain of mirrors is skipped, so that those in it can be freed."""
    path: tuple[ViewOp, ...] = ()
    source, length = base, 0
    while (link := source.memory.link) and (ops := source.path if isinstance(source, View) else ()) is not None:
        source, path, length = link.base, ops + path, length + 1
    if length >= _LONGEST_CHAIN:
        with contextlib.suppress(RuntimeError):  # a mirror is dense, and may allow a view that its source doesn't
            base = functools.reduce(lambda value, view_op: view_op(value), path, source)
    return Link(base, base.memory.writes, asked)


def strided_view(storage: Value, shape: Sequence[int], stride: Sequence[int], offset: int) -> Value:
    """`as_strided` of what `storage_of` gives."""
    shard, layout = storage.shards[0], storage.layout
    operand = Operand(
        Layout.replicated(layout.mesh, shape, layout.dtype).at(layout.home), stride, storage.operand.device
    )
    if is_ghost(layout):
        return View(operand, blank(operand, shard).shards, offset, storage.memory)
    shard = shard.as_strided(shape, stride, shard.storage_offset() - storage.offset + offset)
    return View(operand, (shard,), offset, storage.memory)


def storage_of(value: Value) -> Value:
    """The memory that plain torch would keep `value` in, whole on each rank of its home, for `as_strided` to see."""
    memory = value.memory.original()
    if not memory.shards:
        raise ShardingError(
            "as_strided looks outside a view that came from outside the traced function. Pass its base instead."
        )
    owner = value if memory is value.memory and not isinstance(value, View) else memory.owner()
    layout, operand, offset = owner.layout, owner.operand, owner.offset
    if not layout.axes:
        return owner
    buffer = owner.shards[0].new_empty(offset + operand.extent).as_strided(layout.shape, operand.stride, offset)
    new = Value(Operand(layout.whole.at(layout.home), operand.stride, operand.device), (buffer,), offset)
    new.memory.link = Link(owner)
    return new


def copies_to_write(operands: list[Value], targets: Sequence[Layout], written: Sequence[int]) -> list[Value]:
    """An op's operands, with a copy for each that it writes to and that isn't in its target layout."""
    copies = list(operands)
    for k in written:
        if operands[k].layout is not targets[k]:
            copies[k] = copy(operands[k], targets[k])
    return copies


def write_back(operands: list[Value], copies: list[Value], written: Sequence[int]) -> None:
    """After the op has written to what `copies_to_write` gave."""
    for k in written:
        if copies[k] is operands[k]:
            wrote(operands[k])
        else:
            write(operands[k], copies[k])
