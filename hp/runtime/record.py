"""Announcing collectives and fallbacks: `record` lists them, and `strict` forbids them."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from hp.errors import FallbackWarning, ShardingError, user_line
from hp.layout import Home, Layout
from hp.layout.moves import Hop
from hp.runtime.context import state

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute", "broadcast")


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    axes: tuple[str, ...]
    nbytes: int  # what the busiest rank receives, on a ring
    op: str  # the outermost ATen op, or the hp function that asked
    where: str  # the user's line
    why: str = dataclasses.field(default="", compare=False, repr=False)
    home: Home | None = dataclasses.field(default=None, compare=False, repr=False)  # of the ranks that receive


@dataclasses.dataclass
class Log:
    collectives: list[Collective] = dataclasses.field(default_factory=list)
    fallbacks: list[str] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def record() -> Iterator[Log]:
    """List the collectives and the fallbacks of a block: forward and backward, eager and under `jit`.

    >>> x = hp.distribute(torch.ones(8, 4), hp.Mesh((4,), ("x",)), hp.P("x"))
    >>> with hp.record() as log:
    ...     total = x.sum()
    >>> [(c.kind, c.axes, c.nbytes, c.op) for c in log.collectives], log.fallbacks
    ([('all_reduce', ('x',), 6, 'aten.sum.default')], [])
    """
    log = Log()
    with state.set(logs=(*state.logs, log)):
        yield log


def _short_line() -> str:
    return os.path.basename(user_line())


def _why(hop: Hop, source: Layout, target: Layout) -> str:
    if hop.kind in ("all_reduce", "reduce_scatter"):
        return f"needs its pending {hop.reduction} reduced"
    if hop.is_send:
        return f"needs it on {hop.target.home or 'every rank'}"
    if hop.kind == "broadcast":
        return "reads what only one rank holds"
    changed = [d for d, (a, b) in enumerate(zip(source.dims, target.dims)) if set(a.axes) & set(hop.axes) and a != b]
    return "needs " + " and ".join(
        f"dim {d} " + (f"as {target.dims[d]}" if target.dims[d].axes else "whole") for d in changed
    )


def permit(hop: Hop, source: Layout, target: Layout) -> Collective | None:
    """Check a collective, a hop of the move from `source` to `target`. Gives its entry, if anyone is listening."""
    if state.allowed is not None and not state.asked and hop.kind not in state.allowed:
        operands = state.operands
        subject = "its input is" if source in operands else f"on {', '.join(map(str, operands))}, a step of it has"
        raise ShardingError(
            f"{_op_name()} {_why(hop, source, target)}, but {subject} {source}  ({_short_line()})\n"
            f"strict=True forbids the {hop.kind} over {', '.join(map(repr, hop.axes))} ({hop.nbytes:,} B a rank) that "
            "would fix this.\n"
            f"Ask for it with hp.reshard(x, {target.spec}), or let it through with allow=({hop.kind!r},)."
        )
    if not state.logs:
        return None
    why = (
        f"asked for {source} -> {target}"
        if state.asked
        else f"{_op_name()} {_why(hop, source, target)}: {source} -> {target}"
    )
    return Collective(hop.kind, hop.axes, hop.nbytes, str(state.op), user_line(), why, hop.target.home)


def note(entry: Collective) -> None:
    """A collective is about to run."""
    for log in state.logs:
        log.collectives.append(entry)


def _op_name() -> str:
    return getattr(getattr(state.op, "overloadpacket", None), "__name__", str(state.op))


_warned: set[str] = set()


@contextlib.contextmanager
def unwarned() -> Iterator[None]:
    """For layouts that are only being tried. A fallback that the user meets later is still warned of."""
    before = set(_warned)
    try:
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            yield
    finally:
        _warned.intersection_update(before)


def note_fallback(op: Any, layouts: Collection[Layout], is_view: bool = False) -> None:
    """A view gathers when it is read, if ever, and strict=True judges that collective then."""
    name, operands = str(op), ", ".join(map(str, layouts))
    if state.allowed is not None and "fallback" not in state.allowed and not is_view:
        raise ShardingError(
            f"{name} has no rule for {operands}  ({_short_line()})\n"
            "strict=True forbids the fallback, which would all_gather its operands.\n"
            "Ask for that with hp.reshard(x, P()), give the op a rule with @hp.rule, or pass allow=('fallback',)."
        )
    for log in state.logs:
        log.fallbacks.append(name)
    if name not in _warned:
        _warned.add(name)
        path, _, line = user_line().rpartition(":")
        message = f"hp has no rule for {name} on {operands}, so every rank gathers and computes all of it. "
        message += "@hp.rule gives it one."
        warnings.warn_explicit(message, FallbackWarning, path, int(line))
