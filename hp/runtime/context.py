"""What is going on in this thread: who listens to collectives, who forbids them, and on whose behalf they run.

The state is kept where torch keeps grad mode. So autograd hands it to any thread that runs this one's backward, and no
other thread sees it.
"""

import re
import sys
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from hp.compat import private

if TYPE_CHECKING:
    from hp.runtime.tracing import Tracing

_KEY = "hp"
_is_kept, _kept = private.is_in_thread_state, private.from_thread_state
_DEFAULTS: dict[str, Any] = {}


def _current() -> dict[str, Any]:
    return (_is_kept(_KEY) and _kept(_KEY)) or _DEFAULTS


def _field(name: str, default: Any) -> Any:
    _DEFAULTS[name] = default
    return property(lambda _: ((_is_kept(_KEY) and _kept(_KEY)) or _DEFAULTS)[name])


class Changed:
    """A context manager, inside which some fields of the state have other values."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self.changes = changes

    def __enter__(self) -> None:
        self.before = _current()
        self.during = self.before | self.changes
        private.put_in_thread_state(_KEY, self.during)

    def __exit__(self, *error: Any) -> None:
        now, after = _current(), self.before
        if now is not self.during:  # blocks may end out of order, as when a generator holds one open
            after = now | {name: after[name] for name in self.changes}
            after = _DEFAULTS if after == _DEFAULTS else after
        if after is _DEFAULTS:
            private.drop_from_thread_state(_KEY)
        else:
            private.put_in_thread_state(_KEY, after)


class _State:
    logs: tuple[Any, ...] = _field("logs", ())  # those of each open `record`
    inside: bool = _field("inside", False)  # in a transform, where a 0-d tensor may stay pending
    mesh: Any = _field("mesh", None)  # that of the innermost `shard`
    allowed: Collection[str] | None = _field("allowed", None)  # under strict=True, the kinds let through
    asked: bool = _field("asked", False)  # the user asked for this traffic
    filled: float = _field("filled", 1.0)  # for the all_to_all of this move; see `Hop`
    op: Any = _field("op", None)  # the outermost op
    operands: Any = _field("operands", ())  # its operands' layouts
    tracer: "Tracing | None" = _field("tracer", None)
    manual: Any = _field("manual", None)  # the `Scope` of the `shard_map` whose body is running
    manual_mode: Any = _field("manual_mode", None)  # what handles that body's torch calls
    sync: bool = _field("sync", True)  # False under no_sync
    pipelined: bool = _field("pipelined", False)  # a pipeline is tracing a microbatch, or running its stages
    compiles: bool = _field("compiles", False)  # under `jit(compile=True)`, which has left a step to its pipeline

    def set(self, **changes: Any) -> Changed:
        return Changed(changes)


state = _State()


def on_behalf_of(op: Any, operands: Any = (), **changes: Any) -> Changed:
    """Charge traffic to `op`, unless an outer op is running."""
    return Changed(changes if state.op else {"op": op, "operands": operands, **changes})


def requested(name: str, x: Any, run: Callable[[], Any], pinned: bool = False, aliases: bool = False) -> Any:
    """Run the body of one of hp's own functions on `x`. In a trace it is one node; see `Tracer.request`."""

    def body() -> Any:
        with private.below_autograd(), on_behalf_of(name, asked=True):
            return run()

    return state.tracer.request(name, x, body, pinned, aliases) if state.tracer else body()


def is_eager() -> bool:
    """Whether ops run one by one, or are traced to show how they would."""
    return not state.tracer or state.tracer.policy.shows_eager_run


T = TypeVar("T")


class Outermost(threading.local, Generic[T]):
    """Something that lasts for this thread's outermost call of a module. Its hooks pass the frame that calls them.

    No hook runs after a KeyboardInterrupt, so the call counts as under way only while its frame is on the stack.
    """

    frame: Any = None
    item: T | None = None

    def current(self) -> T | None:
        frame: Any = sys._getframe() if self.frame else None
        while frame and frame is not self.frame:
            frame = frame.f_back
        if not frame:
            self.frame = self.item = None
        return self.item

    def enter(self, caller: Any, item: T) -> None:
        self.frame, self.item = caller.f_back, item

    def leave(self, caller: Any) -> T | None:
        """The item, if it is the outermost call that ends."""
        if self.frame is not caller and self.frame is not caller.f_back:  # after an exception, it calls hooks itself
            return None
        item, self.frame, self.item = self.item, None, None
        return item


MAIN = "MainThread"


class _Thread(threading.local):
    """`role` is a name that this thread shares with its counterparts on other ranks. Autograd's count as main."""

    def __init__(self) -> None:
        thread = threading.current_thread()
        is_main = thread is threading.main_thread() or isinstance(thread, threading._DummyThread)
        self.role = MAIN if is_main else re.sub(r"\d+", "", thread.name)


this_thread = _Thread()
