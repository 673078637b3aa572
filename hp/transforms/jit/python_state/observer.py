"""Sees each piece of Python and each built-in that runs during a trace, as a profiler does.

Python code is shown to the watch before it runs. A built-in either computes from its arguments, or asks the world
outside, for the time or a file or a random number. No replay could repeat the second kind.
"""

import contextlib
import enum
import functools
import gc
import os
import re
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any

import torch

from hp.compat import private
from hp.errors import HP_FOLDER, TORCH_FOLDER
from hp.transforms.jit.python_state.bytecode import REFLECTION, is_users_code, uses_of
from hp.transforms.jit.python_state.watch import Watch
from hp.transforms.jit.seeds import Seeds

_Frame = types.FrameType
# Python's modules, by what their code means to a trace.
_BOOKKEEPING = ("logging", "warnings", "importlib", "_frozen_importlib", "_frozen_importlib_external", "linecache")
_BOOKKEEPING += ("traceback", "pkgutil")  # type: ignore[assignment]
_CONCURRENT = ("threading", "queue", "multiprocessing", "concurrent", "asyncio", "socket", "subprocess")
_OUTSIDE = frozenset(
    "time posix nt io _io _socket _ssl select _uuid _random _queue _sqlite3 sqlite3 mmap resource _ctypes".split()
)
_OUTSIDE_BY_NAME = ("now", "utcnow", "today", "input", "open", "fromfile", "from_file")
_COMPUTING = ("torch", "numpy", "optree")  # the installed packages whose built-ins are known
_SIGNALS = ("set", "clear", "wait", "notify", "notify_all", "acquire", "release", "put", "put_nowait")
_HOUSEKEEPING = ("__init__", "__enter__", "__exit__", "current_thread", "main_thread", "name", "ident")
_OUTPUT = ("print", "write", "writelines", "flush", "sleep")  # skipped, if the caller drops the result
_ONLY_READ = ("get", "keys", "values", "items", "index", "count", "copy")
_PURE = (isinstance, len, issubclass)  # these are called so often that they are spared the tests
_TORCHS_DOORS = tuple(TORCH_FOLDER + part for part in ("serialization", "hub", os.path.join("utils", "data", "")))
_READS_SETTING = re.compile("_get_.*(enabled|deterministic|precision|allow|benchmark)")
_SETS_KERNELS = re.compile("_set_.*(tf32|precision|deterministic|reduction)|set_flush_denormal")
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")


class _Kind(enum.Enum):
    """Whose code a frame runs."""

    HP = enum.auto()
    TORCH = enum.auto()
    STANDARD = enum.auto()  # Python's library, which acts for its caller
    OTHER = enum.auto()  # the user's, or another package's
    CONCURRENT = enum.auto()
    BOOKKEEPING = enum.auto()  # logs, imports and finalizers, on which no result depends


def _kind_of(frame: _Frame) -> _Kind:
    code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
    collector = any(getattr(callback, "__code__", None) is code for callback in gc.callbacks)
    if collector or code.co_name == "__del__" or code.co_qualname == "finalize.__call__":
        return _Kind.BOOKKEEPING
    if package.startswith("namedtuple_"):  # a generated constructor, which reads only its arguments
        return _Kind.BOOKKEEPING
    if code.co_filename.startswith((HP_FOLDER, "<hp")) or package == "hp":
        return _Kind.HP
    if code.co_filename.startswith(TORCH_FOLDER):
        return _Kind.OTHER if code.co_filename.startswith(_TORCHS_DOORS) else _Kind.TORCH
    is_generated = code.co_filename.startswith("<") and package in _CONCURRENT
    if not is_generated and (not code.co_filename.startswith(_STANDARD) or "-packages" in code.co_filename):
        return _Kind.OTHER
    return (
        _Kind.BOOKKEEPING if package in _BOOKKEEPING else _Kind.CONCURRENT if package in _CONCURRENT else _Kind.STANDARD
    )


@functools.lru_cache(maxsize=4096)
def _package_of_method(kind: type, name: str) -> str:
    """That of the class in C which defines it, however many classes in Python derive from that."""
    in_c = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.BuiltinFunctionType)
    for base in (*kind.__mro__, *type(kind).__mro__):
        if isinstance(getattr(found := vars(base).get(name), "__func__", found), in_c):
            return str(base.__module__)
    return "builtins"


def _package_of(builtin: Any) -> str:
    owner = builtin.__self__
    module = builtin.__module__ or _package_of_method(
        owner if isinstance(owner, type) else type(owner), builtin.__name__
    )
    return module.partition(".")[0]


def drops_result(frame: _Frame | None) -> bool:
    return frame is not None and frame.f_lasti in uses_of(frame.f_code).dropped_calls


class _Pause:
    """Not a generator, since the observer would hear of all that contextlib does."""

    def __init__(self, hook: Any) -> None:
        self.hook = hook if sys.getprofile() is hook else None

    def __enter__(self) -> None:
        if self.hook:
            sys.setprofile(None)

    def __exit__(self, *error: Any) -> None:
        if self.hook:
            sys.setprofile(self.hook)


class Observer:
    def __init__(self, watch: Watch, seeds: Seeds | None, give_up: Callable[[str], Any]) -> None:
        self.watch, self.seeds, self.give_up = watch, seeds, give_up
        self.foreign_calls = 0  # of code that is not hp's, torch's or Python's
        self.called: set[int] = set()  # by id: the objects on which a built-in method ran that may write
        self.formats_a_tensor = False  # as text, which can only say that there is no data
        self._kinds: dict[tuple[int, int], tuple[_Kind, Any]] = {}  # by the ids of code and globals, which it holds
        self._inside: tuple[_Frame, str, Callable[[], None]] | None = None  # a call that is not looked into
        self._hook = self._event

    def run(self, fn: Callable[[], Any]) -> Any:
        before, self._inside = sys.getprofile(), None

        def observed() -> Any:
            sys.setprofile(self._hook)
            try:
                result = fn()
                if sys.getprofile() is not self._hook or self._inside:
                    self.give_up("starts a profiler")
                return result
            finally:
                sys.setprofile(None)

        try:
            return sys.call_tracing(observed, ())  # at a debugger's prompt, profilers are otherwise off
        finally:
            before.enable() if hasattr(before, "enable") else sys.setprofile(before)  # type: ignore[union-attr]

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For hp's own work on an op, which is most of a trace's time."""
        return _Pause(self._hook)

    def _event(self, frame: _Frame, event: str, builtin: Any) -> None:
        try:
            if self._inside:
                caller, end, then = self._inside
                if frame is caller and (event == end or (event, end) == ("c_exception", "c_return")):
                    self._inside = None
                    then()
            elif event == "call":
                self._python_call(frame)
            elif event == "c_call" and self._kind(frame) is not _Kind.HP:
                self._builtin_call(frame, builtin)
        except Exception as error:  # an object may do anything when it is looked at
            self.give_up(f"uses an object that hp can't watch for changes ({error!r})")

    def _kind(self, frame: _Frame) -> _Kind:
        key = id(frame.f_code), id(frame.f_globals)
        if key not in self._kinds:
            kind = _kind_of(frame)
            self._kinds[key] = kind, (frame.f_code, frame.f_globals)
            if kind in (_Kind.TORCH, _Kind.STANDARD, _Kind.OTHER):
                with private.no_torch_function_at_all():
                    self.watch.code_runs(frame)
        return self._kinds[key][0]

    def _is_for_torch_or_hp(self, frame: _Frame | None) -> bool:
        """Those two read the clock or draw an id for their own ends, never for a result."""
        while frame and (kind := _kind_of(frame)) is _Kind.STANDARD:
            frame = frame.f_back
        return frame is None or kind in (_Kind.HP, _Kind.TORCH)

    def _skip(self, frame: _Frame, end: str, then: Callable[[], None] = lambda: None) -> None:
        self._inside = frame, end, then

    def _python_call(self, frame: _Frame) -> None:
        kind, code = self._kind(frame), frame.f_code
        if code.co_name in ("__repr__", "__format__") and isinstance(frame.f_locals.get("self"), torch.Tensor):
            self.formats_a_tensor = True
        if kind is _Kind.BOOKKEEPING:
            if code.co_name in ("isEnabledFor", "getEffectiveLevel"):
                self.watch.add_setting(frame.f_locals["self"].getEffectiveLevel)
            self._skip(frame, "return", functools.partial(self._after_bookkeeping, frame))
        elif kind is _Kind.CONCURRENT:
            harmless = code.co_name in _HOUSEKEEPING or (code.co_name in _SIGNALS and drops_result(frame.f_back))
            if not self._is_for_torch_or_hp(frame.f_back) and (not harmless or self._is_given_a_tensor(frame)):
                self.give_up(f"works with another thread or process, through {code.co_qualname}")
            self._skip(frame, "return")
        elif kind is _Kind.OTHER or kind is _Kind.STANDARD:
            if code.co_name in _OUTPUT and drops_result(frame.f_back) and not is_users_code(code, frame.f_globals):
                if not self._is_given_a_tensor(frame):
                    return self._skip(frame, "return")
            self.foreign_calls += kind is _Kind.OTHER
            if uses_of(code).reads_any_attribute:
                self._reflect(frame)

    def _after_bookkeeping(self, frame: _Frame) -> None:
        if frame.f_code.co_name == "import_module" and (caller := frame.f_back):
            if is_users_code(caller.f_code, caller.f_globals):
                self.watch.add(sys.modules.get(frame.f_locals["name"]), frame.f_locals["name"])
        if frame.f_code.co_name in ("_find_and_load", "import_module"):
            self.watch.look_at_libraries()

    def _is_given_a_tensor(self, frame: _Frame) -> bool:
        return any(True for _ in self.watch.new_tensors(list(frame.f_locals.values())))

    def _reflect(self, frame: _Frame) -> None:
        with private.no_torch_function_at_all():
            self.watch.reads_any_attribute(frame)

    def _builtin_call(self, frame: _Frame, builtin: Any) -> None:
        if (name := builtin.__name__) in _ONLY_READ and type(builtin.__self__) is dict or builtin in _PURE:
            return
        package = _package_of(builtin)
        if name not in _ONLY_READ:
            self.called.add(id(builtin.__self__))
        if package == "builtins" and name in REFLECTION:
            if frame.f_lasti not in uses_of(frame.f_code).literal_calls:
                self._reflect(frame)
        elif name in _OUTPUT and drops_result(frame):
            self._skip(frame, "c_return")
        elif isinstance(builtin.__self__, torch.Generator) and self.seeds:
            self._skip(frame, "c_return", self.seeds.around(builtin.__self__, name))
        elif package == "torch" and _READS_SETTING.match(name):
            self.watch.add_setting(builtin)
        elif package == "torch" and _SETS_KERNELS.match(name):
            self.give_up("changes how torch's kernels compute")
        elif name == "globals" and is_users_code(frame.f_code, frame.f_globals):
            self.give_up("calls globals()")
        elif self._asks_the_world(name, package) and not self._is_for_torch_or_hp(frame):
            self.give_up(f"calls {builtin.__qualname__}, whose result may differ from call to call")

    def _asks_the_world(self, name: str, package: str) -> bool:
        is_known = package in sys.stdlib_module_names or package in _COMPUTING
        return not is_known or name in _OUTSIDE_BY_NAME or (package in _OUTSIDE and "path" not in name)
