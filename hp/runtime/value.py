"""Values: the shards behind a tensor, how they move, and how reads and writes reach every alias.

Most views are local: each shard is a view of the base's shard, and torch does the aliasing. A view that can't
be local is a view of a *mirror*, a copy of the base in a layout where it can. A mirror is filled when it is read,
again if the base has been written since, and a write to it is copied back.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.layout import Layout, Mesh
from hp.layout.moves import Hop, route
from hp.ops.meta import Operand, dense_strides
from hp.runtime.agreement import agree
from hp.runtime.backends import backend_of
from hp.runtime.context import state
from hp.runtime.record import note
from hp.runtime.shards import Shards, local_hop

_LONGEST_CHAIN = 3  # of mirrors, each a copy of the next


@dataclasses.dataclass
class Link:
    base: "Value"
    seen: int = -1  # the base's count of writes when the mirror was last in step with it
    asked: bool = False  # a spec asked for the mirror, so strict=True allows its traffic


class Variation(NamedTuple):
    """Inside shard_map: the axes along which a value is not known to be the same."""

    varies: frozenset[str] = frozenset()  # for autograd, along which each rank's value has a gradient of its own
    differs: frozenset[str] = frozenset()  # those among them along which the values may really differ

    def union(self, other: "Variation") -> "Variation":
        return Variation(self.varies | other.varies, self.differs | other.differs)

    def check_readable(self, mesh: Mesh, what: str) -> None:
        if self.differs:
            raise ShardingError(
                f"{user_line()} reads a value ({what}) that varies along "
                f"{', '.join(map(repr, mesh.ordered(self.differs)))}, so "
                "ranks would take different paths. Use torch.where and fixed sizes, "
                "or reduce it first with hp.psum or hp.pmax."
            )


class Value:
    variation = Variation()  # on a root
    root: "Value | None" = None  # for a view, the value that owns the memory
    offset = 0  # where plain torch's view would start in its storage
    writes = 0  # on a root. torch's version counter misses writes through `.data` and `_foreach_` ops
    link: Link | None = None  # on a root that is a mirror
    known: "tuple[int, Value] | None" = None  # itself fetched and reduced, as of that count of writes
    origin: "tuple[Value, Callable[[Value], Value]] | None" = (
        None  # on a pending view: its parent, and how to make it again
    )

    # On a view of a mirror: the view ops that lead to it from the mirror, where they are known.
    path: "tuple[Callable[[Value], Value], ...] | None" = None

    place: Any  # while tracing, on a root: what stands for its memory

    def __init__(self, operand: Operand, shards: Shards) -> None:
        self.operand = operand
        self.shards = shards  # one for each of `mesh.slots(layout.axes)`

    @property
    def layout(self) -> Layout:
        return self.operand.layout


class Plain(Value):
    """A plain tensor as a replicated value. Writes to it go past hp, so torch must count them."""

    def __init__(self, tensor: torch.Tensor, mesh: Mesh) -> None:
        super().__init__(plain_operand(mesh, tensor.shape, tensor.stride(), tensor.dtype, tensor.device), (tensor,))
        self.offset = int(tensor.storage_offset())

    @property
    def writes(self) -> int:
        return private.version(self.shards[0]) + getattr(self.shards[0].untyped_storage(), "hp_writes", 0)

    @writes.setter
    def writes(self, _: int) -> None:
        count_write(self.shards[0])


def count_write(tensor: torch.Tensor) -> None:
    """For a write to a plain tensor that torch's version counter doesn't see."""
    memory: Any = tensor.untyped_storage()
    memory.hp_writes = getattr(memory, "hp_writes", 0) + 1


@functools.lru_cache(maxsize=4096)
def plain_operand(
    mesh: Mesh, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Operand:
    return Operand(Layout.replicated(mesh, shape, dtype), stride, device)


def blank(operand: Operand, like: torch.Tensor) -> Value:
    """A value with nothing in it yet."""
    layout = operand.layout
    shapes = [layout.local_shape(coords) for coords in layout.mesh.slots(layout.axes)]
    return Value(
        operand, tuple(like.new_empty_strided(s, dense_strides(s, operand.order), dtype=layout.dtype) for s in shapes)
    )


def run_hop(
    hop: Hop, shards: Shards, source: Layout, target: Layout, order: tuple[int, ...] = (), origin: Value | None = None
) -> Shards:
    """One hop of the move from `source` to `target`. Dims keep their `order` in memory."""
    if hop.local:
        return local_hop(hop, shards)
    entry = note(hop, source, target)
    if shards[0].is_conj() or shards[0].is_neg():
        shards = tuple(torch.empty_like(shard).copy_(shard) for shard in shards)
    turned = order != tuple(sorted(order))
    if turned:
        hop, shards = hop.permuted(order), tuple(shard.permute(order) for shard in shards)
    if state.tracer:
        shards = state.tracer.collective(hop, shards, entry, origin)
    elif shards[0].is_meta or isinstance(shards[0], private.FakeTensor):
        shards = blank(Operand(hop.target), shards[0]).shards
    else:
        check = agree.before_collective(source.mesh, hop.axes)
        if source.mesh.backend == "distributed" and agree.always():
            agree.on_collective(source.mesh, agree.describe(hop, state.op))
        shards = backend_of(source.mesh).start(hop, shards)()
        if check:
            check()
    return tuple(shard.permute([order.index(d) for d in range(len(order))]) for shard in shards) if turned else shards


def refresh(value: Value) -> None:
    """Bring a mirror, or a view of one, up to date."""
    root = value.root or value
    if link := root.link:
        refresh(link.base)
        if link.seen != (writes := (link.base.root or link.base).writes):
            with state.set(asked=state.asked or link.asked):
                fill(root, read(link.base, root.layout))
            link.seen = writes
            root.writes += 1


def is_stale(value: Value) -> bool:
    link = (value.root or value).link
    return link is not None and (link.seen != (link.base.root or link.base).writes or is_stale(link.base))


def known(value: Value) -> Value | None:
    """The value with its reductions done, if some read has done them since the last write."""
    if is_stale(value):  # a mirror counts a write to its base only once it is filled again
        return None
    if value.known and value.known[0] == (value.root or value).writes:
        return value.known[1]
    if value.origin and (parent := known(value.origin[0])) and parent.layout is value.origin[0].layout.reduced:
        remember(value, view := value.origin[1](parent))
        return view
    return None


def remember(value: Value, reduced: Value) -> None:
    value.known = (value.root or value).writes, reduced


def read(value: Value, target: Layout) -> Shards:
    """The value's shards in another layout. They may share memory with it: don't write to them."""
    refresh(value)
    source = value.layout
    if source is target:
        return value.shards
    if source.is_manual:
        raise ShardingError(
            f"{source} is one rank's value inside shard_map, and has no global one ({user_line()}). "
            "Return it through out_specs."
        )
    settling, rest = route(source, target)
    if state.tracer:
        state.tracer.moved.setdefault(value, target)
    if settling:
        origin = value.origin
        if (
            origin
            and settling[-1].target is source.reduced
            and origin[0].layout.numel <= source.numel
            and not known(value)
        ):
            read(origin[0], origin[0].layout.reduced)  # it costs no more, and serves the parent's other views too
        if (done := known(value)) and set(done.layout.pending) <= set(target.pending):
            return read(done, target)
    shards, order = value.shards, value.operand.order
    for hop in settling:
        shards = run_hop(hop, shards, source, target, order, value if shards is value.shards else None)
    if not all(hop.local for hop in settling):  # otherwise the shards are still the value's own
        remember(value, Value(value.operand.moved(settling[-1].target), shards))
    for hop in rest:
        shards = run_hop(hop, shards, source, target, order, value if shards is value.shards else None)
    return shards


def copy(value: Value, target: Layout) -> Value:
    """The value in another layout, in memory of its own."""
    shards, operand = read(value, target), value.operand.moved(target)
    settling, rest = route(value.layout, target)
    if not settling and rest and not rest[-1].local:  # they have just arrived, and nothing remembers them
        return Value(operand, shards)
    first = shards[0]
    if (
        all(s.stride() == dense_strides(s.shape, operand.order) for s in shards)
        and not first.is_conj()
        and not first.is_neg()
    ):
        return Value(operand, tuple(shard.clone() for shard in shards))
    new = blank(operand, first)
    fill(new, shards)
    return new


def fill(value: Value, shards: Shards) -> None:
    for mine, theirs in zip(value.shards, shards):
        mine.copy_(theirs)


def write(value: Value, new: Value) -> None:
    """Overwrite `value`, which keeps its layout."""
    fill(value, read(new, value.layout))
    wrote(value)
    if (
        value.layout is not value.layout.reduced
        and new.layout.fetched is new.layout
        and not new.layout.pending
        and not new.link
    ):
        remember(value, new)


def wrote(value: Value) -> None:
    """Tell the aliases of `value` that its shards have been written."""
    root = value.root or value
    root.writes += 1
    if link := root.link:
        if overlaps(link.base.operand):
            return _write_to_storage(value, link)
        with state.set(asked=state.asked or link.asked):
            write(link.base, root)
        link.seen = (link.base.root or link.base).writes


def _write_to_storage(view: Value, link: Link) -> None:
    """The mirror has several copies of some elements, and only those in `view` are new. So only those go back."""
    if link.asked or view.root is None or overlaps(view.operand):
        raise ShardingError(
            f"can't write through this view of {link.base.layout}: its elements share memory, and the view is not "
            "local. Write to the base tensor, or clone() the view first."
        )
    link.seen = -1
    new = Value(view.operand, view.shards)
    target = strided_view(storage_of(link.base), view.layout.shape, view.operand.stride, view.offset)
    refresh(target)
    write(target, new)


def overlaps(operand: Operand) -> bool:
    reach = 0
    for step, size in sorted(zip(operand.stride, operand.layout.shape)):
        if size > 1 and step <= reach:
            return operand.layout.numel > 0
        reach += (size - 1) * step
    return False


def mirror(value: Value, layout: Layout) -> Value:
    new = blank(value.operand.moved(layout), value.shards[0])
    new.link = Link(value)
    return new


def link_to(base: Value, asked: bool) -> Link:
    """The link for a fresh copy of `base`. A long chain of mirrors is skipped, so that those in it can be freed."""
    path: tuple[Callable[[Value], Value], ...] = ()
    source, length = base, 0
    while (link := (source.root or source).link) and (source.root is None or source.path is not None):
        source, path, length = link.base, (source.path or ()) + path, length + 1
    if length >= _LONGEST_CHAIN:
        with contextlib.suppress(RuntimeError):  # a mirror is dense, and may allow a view that its source doesn't
            base = functools.reduce(lambda value, view_op: view_op(value), path, source)
    return Link(base, (base.root or base).writes, asked)


def strided_view(storage: Value, shape: Sequence[int], stride: Sequence[int], offset: int) -> Value:
    """`as_strided` of what `storage_of` gives."""
    shard = storage.shards[0]
    shard = shard.as_strided(shape, stride, shard.storage_offset() - storage.offset + offset)
    view = Value(plain_operand(storage.layout.mesh, tuple(shape), tuple(stride), shard.dtype, shard.device), (shard,))
    view.root, view.offset = storage, offset
    return view


def storage_of(value: Value) -> Value:
    """The memory that plain torch would keep `value` in, whole on every rank, for `as_strided` to look at."""
    root = value.root or value
    while root.link and not root.link.asked:
        root = root.link.base.root or root.link.base
    operand: Any = root.operand
    if not root.shards:
        raise ShardingError(
            "as_strided looks outside a view that came from outside the traced function. Pass its base instead."
        )
    if not root.layout.axes:
        return root
    buffer = (
        root.shards[0]
        .new_empty(root.offset + operand.extent)
        .as_strided(root.layout.shape, operand.stride, root.offset)
    )
    new = Value(Operand(root.layout.whole, operand.stride, operand.device), (buffer,))
    new.link, new.offset = Link(root), root.offset
    return new
