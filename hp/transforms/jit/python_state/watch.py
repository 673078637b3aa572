"""The Python state that a traced function has used, so that a change to it means a new trace.

Code can reach an object only by names: those of its globals and free variables, and then those of attributes. So just
before each piece of code first runs, the watch follows that code's names from everything that it knows so far, and
notes what it finds. Whatever the function reads or writes has thus been noted before it does so.
"""

import array
import collections
import contextlib
import contextvars
import dataclasses
import functools
import gc
import io
import itertools
import logging
import operator
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from hp.compat import private
from hp.layout.frozen import Frozen
from hp.runtime.tensor import layout_or_none
from hp.transforms.jit.python_state import objects, slots
from hp.transforms.jit.python_state.bytecode import Uses, is_users_code, is_users_module, module_of, uses_of
from hp.transforms.jit.python_state.reach import Reach, narrowed, reach_of
from hp.transforms.jit.python_state.slots import Slot

MOST_ITEMS, MOST_BYTES = 1_000_000, 1 << 28  # beyond these, looking for a change would cost more than a replay saves
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), types.CodeType, torch.dtype, torch.device, Frozen)
_NOT_STATE = (private.Op, private.Packet, logging.Logger, logging.Handler, types.FrameType, dataclasses.Field)
# The function's reads of these are noted one by one, in `step/deferred.py`.
_NOT_STATE += (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)  # type: ignore[assignment]
_SHARED_WITH_THREADS = ("threading", "queue", "concurrent")  # the observer judges their use
_HP_OWN = ("_value", "_loan", "_reduction")  # a sharded tensor's attributes
_CALLED_FROM_C = ("forward", "backward", "setup_context", "jvp", "vmap")  # the methods of an autograd.Function
_CACHED_FUNCTION = type(functools.cache(id))


def _imported(uses: Uses, package: str) -> set[str]:
    """The modules that some code's imports may mean, be they absolute or relative."""
    parents = list(itertools.accumulate(package.split("."), "{}.{}".format))
    relative = {f"{parent}.{name}".strip(".") for parent in parents for name in uses.imports}
    return relative | uses.imports | {name.partition(".")[0] for name in uses.imports}


class Watch:
    def __init__(self, give_up: Callable[[str], Any], longest: int = MOST_ITEMS) -> None:
        self.longest = longest  # of one container
        self.give_up = give_up  # called with a cause, when no replay could be trusted
        self.compares_identity = False  # the function may ask whether an argument is some tensor that it knows
        self.has_arrays = False
        self.tensors: dict[int, torch.Tensor] = {}
        self._known: dict[int, tuple[Any, Reach]] = {}  # by id: all that existed before the function reached it
        self._slots: dict[Any, Slot] = {}
        self._names: dict[str, Reach] = dict.fromkeys(_CALLED_FROM_C, Reach.USER)  # those of the code that has run
        self._waiting: dict[Any, list[Callable[[], None]]] = collections.defaultdict(list)  # for a name, or for code
        self._ran: dict[types.CodeType, bool] = {}  # whether it is the user's
        self._explained: set[types.CodeType] = set()  # code whose functions are known, or were made while tracing
        self._whole: set[int] = set()  # objects of which any attribute may be read
        self._everything = False
        self._libraries: dict[int, types.ModuleType] = {}  # installed modules that the user's code holds
        self._importers: list[tuple[set[str], Reach, Uses]] = []  # code, and the modules that it may yet import
        self._users_names: set[str] = set()
        self._queue: collections.deque[tuple[Any, str, Reach]] = collections.deque()
        self._items = 0

    # What the tracer reports

    def add(self, item: Any, name: str) -> None:
        self._queue.append((item, name, Reach.USER))
        self._drain()

    def code_runs(self, frame: types.FrameType) -> None:
        """A piece of code is about to run for the first time."""
        code, namespace = frame.f_code, frame.f_globals
        uses, users = uses_of(code), is_users_code(code, namespace)
        module, self._ran[code] = str(namespace.get("__name__")), users
        reach = Reach.USER if users else min(reach_of(module), Reach.PACKAGE)
        self._learn(uses.read | uses.strings, Reach.USER)
        self._learn(uses.added_to, Reach.ADDED_TO)
        is_private = module.startswith("torch._")  # its globals are torch's own registries
        for name in () if is_private else sorted(uses.globals if users else uses.globals & namespace.keys()):
            named = Reach.ADDED_TO if name in uses.added_to else reach
            self._global(namespace, name, narrowed(reach, named, namespace.get(name)), uses)
        if uses.imports and not is_private:
            self._importers.append((_imported(uses, str(namespace.get("__package__") or "")), reach, uses))
            self._follow_imports()
        if users:
            self.compares_identity |= uses.compares_identity
            self._users_names |= uses.read
            if "_version" in uses.read or {"sys", "modules"} <= uses.read:
                self.give_up("reads a tensor's _version" if "_version" in uses.read else "looks into sys.modules")
            self.look_at_libraries()
            if code not in self._explained:  # something in C holds it, such as a tensor's hooks
                functions = [fn for fn in gc.get_referrers(code) if isinstance(fn, types.FunctionType)]
                owners = list(frame.f_locals.values())[:1] if functions else []  # a method's object
                self._queue += [
                    (item, code.co_name, reach) for item in functions + owners if not objects.is_tensor(item)
                ]
        self._explained.update(inner for inner in code.co_consts if isinstance(inner, types.CodeType))
        self._wake(code)
        self._drain()

    def look_at_libraries(self) -> None:
        """Follow the user's names into installed modules. An import may have given those more attributes."""
        self._follow_imports()
        for module in list(self._libraries.values()):
            self._library(module)
        self._drain()

    def reads_any_attribute(self, frame: types.FrameType) -> None:
        """Some code is about to read an attribute whose name it has computed."""
        if self._everything:
            return
        if is_users_code(frame.f_code, frame.f_globals):
            uses = uses_of(frame.f_code)
            owners = [frame.f_globals.get(name) for name in uses.reflected]
            of_libraries = all(isinstance(m, types.ModuleType) and not is_users_module(m.__name__) for m in owners)
            return None if owners and of_libraries and not uses.reads_any_attribute else self._read_everything()
        named = uses_of(frame.f_code).read
        near = [item for item in frame.f_locals.values() if id(item) in self._known]
        near += [value for item in near for key, value in objects.attributes_of(item).items() if key in named]
        for item in near:
            if id(item) in self._known and id(item) not in self._whole:
                self._whole.add(id(item))
                self._wake(("whole", id(item)))
        self._drain()

    def add_setting(self, getter: Callable[[], Any]) -> None:
        """One of torch's switches."""
        read = functools.partial(map, operator.call, [getter])
        with contextlib.suppress(TypeError):  # it takes arguments
            self._slot(getter, lambda: Slot(read), getter.__name__, Reach.LIBRARY)

    # What the tracer asks

    def knows(self, item: Any) -> bool:
        return id(item) in self._known

    def changed(self) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.change()]

    def is_write(self, slot: Slot) -> bool:
        """For a slot that has changed."""
        return slot.reach == Reach.USER or (slot.reach == Reach.PACKAGE and slot.has_replaced_a_value())

    def is_ours(self, slot: Slot, called: Collection[int]) -> bool:
        """Whether the function itself has written or added to a slot that has changed. `called` is as below."""
        return (slot.reach == Reach.ADDED_TO or self.is_write(slot)) and not self.is_anothers(slot, called)

    def is_anothers(self, slot: Slot, called: Collection[int]) -> bool:
        """Whether it is another thread that has changed it. `called` has the ids of objects whose methods ran here."""
        name, stacks = slot.change(), sys._current_frames()
        del stacks[threading.get_ident()]
        frames = [frame for top in stacks.values() for frame, _ in traceback.walk_stack(top)]
        if isinstance(slot, slots.Draws):  # the observer ends a trace before it draws from Python's, but not NumPy's
            return slot.is_pythons and any(is_users_code(frame.f_code, frame.f_globals) for frame in frames)
        theirs = [uses_of(frame.f_code) for frame in frames]
        if not any(name in uses.read | uses.added_to for uses in theirs):
            return False
        ours = [uses for uses in map(uses_of, self._ran) if name in uses.read | uses.added_to]
        if isinstance(slot, slots.Items):
            return id(slot.container) not in called and not any(uses.assigns_items for uses in ours)
        return not any(name in uses.assigned for uses in ours)

    def line_of(self, slot: Slot) -> str | None:
        """Where the code changed `slot`, as far as names tell. The user's own lines come first."""
        for name in (slot.change() or "", slot.name):
            for code in sorted(self._ran, key=lambda code: not self._ran[code]):
                if name in (lines := uses_of(code).lines):
                    return f"{code.co_filename}:{lines[name]}"
        return None

    def guard(self, used: Iterable[int], more: Iterable[Slot] = ()) -> slots.Guard:
        """For after the trace. `used` has the ids of the program's inputs, whose shapes a replay checks by itself."""
        matter = [slot for slot in self._slots.values() if slot.reach > Reach.ADDED_TO]
        kept = [
            slot for slot in matter if slot.reach == Reach.USER or not (isinstance(slot, slots.Cache) or slot.change())
        ]
        if unused := [self.tensors[key] for key in self.tensors.keys() - set(used)]:
            kept.append(Slot(functools.partial(_descriptions, unused)))
            kept[-1].name = "a tensor's shape or dtype"
        reseeds = "seed" in self._users_names  # which may leave a generator as it was
        kept = [slot for slot in kept if not isinstance(slot, slots.Draws) or reseeds or slot.change()]
        return slots.Guard([*kept, *more])

    def new_tensors(self, item: Any) -> Iterator[torch.Tensor]:
        """The tensors that `item` holds, through objects that were made while tracing."""
        seen, rest = set(), [item]
        while rest:
            item = rest.pop()
            if id(item) in seen or isinstance(item, (*_CONSTANTS, *_NOT_STATE, type, types.ModuleType)):
                continue
            seen.add(id(item))
            if objects.is_tensor(item):
                yield item
            elif isinstance(item, types.FunctionType) and not self.knows(item):
                rest += [item.__closure__, item.__defaults__, item.__kwdefaults__]
            elif not self.knows(item) and not module_of(type(item)).startswith("hp."):
                rest += gc.get_referents(item)

    # Following names

    def _follow_imports(self) -> None:
        for names, reach, uses in self._importers:
            for name in sorted(loaded := names & sys.modules.keys()):
                self._module(sys.modules[name], reach, uses)
            names -= loaded

    def _drain(self) -> None:
        while self._queue:
            self._visit(*self._queue.popleft())

    def _wake(self, reason: Any) -> None:
        for follow in list(self._waiting.get(reason, ())):
            follow()

    def _learn(self, names: Iterable[str], reach: Reach) -> None:
        for name in sorted(names):
            if self._names.get(name, 0) < reach:
                self._names[name] = reach
                self._wake(name)

    def _read_everything(self) -> None:
        self._everything = True
        for reason in [reason for reason in self._waiting if isinstance(reason, tuple)]:
            self._wake(reason)
        self._drain()

    def _slot(self, key: Any, make: Callable[[], Slot], name: str, reach: Reach) -> Any:
        if key not in self._slots:
            self._slots[key] = make()
        slot = self._slots[key]
        if reach > slot.reach:
            slot.name, slot.reach = name, reach
        return slot

    def _follow(self, slot: Slot) -> None:
        self._queue += [
            (item, slot.name, Reach(slot.reach)) for item in slot.before if not isinstance(item, _CONSTANTS)
        ]

    def _global(self, namespace: dict[str, Any], name: str, reach: Reach, uses: Uses) -> None:
        slot = self._slot((id(namespace), name), lambda: slots.Entry(namespace, name), name, reach)
        if isinstance(value := slot.before[0], types.ModuleType):
            self._module(value, reach, uses)
        elif value is not slots.ABSENT:
            self._queue.append((value, name, reach))

    def _module(self, module: types.ModuleType, reach: Reach, uses: Uses) -> None:
        """An installed package's code looks into a module by its own names only: all names would lead everywhere."""
        if reach == Reach.USER:
            self._queue.append((module, module.__name__, reach))
        elif ("module", id(module), id(uses)) not in self._waiting:
            reach = min(reach, reach_of(module.__name__))
            self._waiting["module", id(module), id(uses)] = []
            for name in sorted(uses.read & vars(module).keys()):
                self._global(vars(module), name, reach, uses)

    def _library(self, module: types.ModuleType) -> None:
        for name in sorted(self._users_names & vars(module).keys()):
            if not hasattr(type(vars(module)[name]), "__next__"):  # such as sys.stderr
                slot = self._slot(
                    (id(vars(module)), name), functools.partial(slots.Entry, vars(module), name), name, Reach.USER
                )
                self._follow(slot)

    def _visit(self, item: Any, name: str, reach: Reach) -> None:
        if isinstance(item, _CONSTANTS) or item is sys.modules:
            return
        if self._known.get(id(item), (None, 0))[1] >= reach:
            return
        self._known[id(item)] = item, reach
        if isinstance(item, _NOT_STATE) or module_of(type(item)).partition(".")[0] in _SHARED_WITH_THREADS:
            return
        if isinstance(item, types.ModuleType):
            if reach == Reach.USER and is_users_module(item.__name__):
                self._attributes(item, name, reach)
            elif reach == Reach.USER:
                self._libraries[id(item)] = item
                self._library(item)
        elif isinstance(item, type):
            for kind in item.__mro__:
                if not kind.__flags__ & objects.WRITTEN_IN_C and not module_of(kind).startswith("hp."):
                    self._known.setdefault(id(kind), (kind, Reach.LIBRARY))
                    self._attributes(kind, name, reach_of(module_of(kind)))
        elif isinstance(item, types.FunctionType):
            self._function(item, name)
        elif module_of(type(item)).startswith("hp.") and not objects.is_tensor(item) and not isinstance(item, dict):
            self._queue.append((objects.attributes_of(item).get("__wrapped__"), name, reach))
        elif hasattr(type(item), "__next__") and reach >= Reach.PACKAGE and not objects.is_for_output(item):
            self.give_up(f"uses the iterator {name!r}, which gives another item each time")
        elif reach == Reach.USER and objects.hides_its_state(item):
            self.give_up(f"uses {name!r}, whose state is kept outside Python")
        else:
            self._object(item, name, reach)

    def _object(self, item: Any, name: str, reach: Reach) -> None:
        kind: Any = type(item)
        if reach > Reach.ADDED_TO and is_users_module(module_of(kind)):
            reach = Reach.USER
        self._queue.append((kind, name, reach))
        if objects.is_tensor(item):
            self.tensors[id(item)] = item
        elif isinstance(item, dict | list | set | collections.deque):
            self._count(1 + kind.__len__(item) if kind.__flags__ & objects.WRITTEN_IN_C else 1, name)
            slot = self._slot(id(item), lambda: slots.Items(item), name, reach)
            self.compares_identity |= isinstance(item, dict | set) and any(
                map(objects.is_tensor, slot.kind.__iter__(item))
            )
            if reach > Reach.ADDED_TO:
                self._follow(slot)
        elif objects.is_generator(item):
            self._slot(id(item), lambda: slots.Draws(item), name, Reach.USER)
        elif isinstance(item, bytearray | array.array) or objects.is_array(item):
            self.has_arrays = True
            self._count(getattr(item, "nbytes", 0) * MOST_ITEMS // MOST_BYTES, name)
            self._slot(id(item), lambda: slots.memory(item), name, reach)
            if getattr(item, "dtype", None) == "O":
                self._queue.append((item.tolist(), name, reach))
        elif isinstance(item, contextvars.ContextVar):
            self._follow(self._slot(id(item), lambda: Slot(lambda: [item.get(None)]), name, reach))
        elif isinstance(item, _CACHED_FUNCTION):
            reach = Reach.USER if is_users_module(str(item.__module__)) else Reach.LIBRARY
            slot = self._slot(id(item), lambda: slots.Cache(item), name, reach)
            if reach == Reach.USER:
                self._follow(slot)
        elif isinstance(item, threading.local) and reach == Reach.USER:
            self._slot(id(item), lambda: Slot(lambda: [item.__dict__]), name, reach)  # each thread has its own
        elif isinstance(item, weakref.ref):
            self._queue.append((item(), name, reach))
        elif isinstance(item, operator.attrgetter | operator.methodcaller) and reach == Reach.USER:
            self._read_everything()
        elif (
            isinstance(item, tuple | frozenset)
            or kind.__flags__ & objects.WRITTEN_IN_C
            or module_of(kind).startswith("numpy")
        ):
            if not isinstance(item, io.IOBase):
                inner = [part for part in gc.get_referents(item) if part is not objects.attributes_of(item)]
                self._queue += [(part, name, reach) for part in inner]
        if kind.__dictoffset__ or isinstance(item, threading.local):
            self._attributes(item, name, reach)
        for key in objects.slot_names(kind):
            self._when_named(key, functools.partial(self._field, item, key, key, reach), id(item))

    def _count(self, items: int, name: str) -> None:
        self._items += items * (items <= self.longest)
        if items > self.longest or self._items > MOST_ITEMS:
            self.give_up(f"uses {name!r}, which is too large to check for changes at every call")

    def _field(self, owner: Any, field: str, name: str, reach: Reach, named: Reach) -> None:
        found = slots.field(owner, field)
        reach = narrowed(reach, named, next(iter(found.before), None))
        self._follow(self._slot((id(owner), field), lambda: found, name, reach))

    def _when_named(self, name: str, follow: Callable[[Reach], None], owner: int | None = None) -> None:
        """Follow a variable or an attribute as soon as some code that names it runs."""

        def attempt() -> None:
            is_whole = owner is not None and (self._everything or owner in self._whole)
            if reach := Reach.USER if is_whole else self._names.get(name):
                follow(reach)

        attempt()
        if self._names.get(name) != Reach.USER:
            self._waiting[name].append(attempt)
            if owner is not None:
                self._waiting["whole", owner].append(attempt)

    def _attributes(self, owner: Any, name: str, reach: Reach) -> None:
        key, is_namespace = id(owner), isinstance(owner, type | types.ModuleType)
        if (earlier := self._slots.get(("attributes", key))) and earlier.reach >= reach:
            return
        table, hidden = objects.attributes_of(owner), _HP_OWN if objects.is_tensor(owner) else ()
        implicit = {
            k for k, v in table.items() if k.startswith("__") and k.endswith("__") and callable(v) or k == "__func__"
        }
        may_be_whole = reach == Reach.USER or not is_namespace

        def matters(attribute: str) -> bool:
            is_whole = may_be_whole and (self._everything or key in self._whole) and not attribute.startswith("__")
            return attribute not in hidden and (is_whole or attribute in self._names or attribute in implicit)

        def follow(attribute: str, value: Any, named: Reach) -> None:
            if matters(attribute):
                self._queue.append((value, attribute, narrowed(reach, named, value)))

        slot = self._slot(("attributes", key), lambda: slots.Named(owner, table, matters), name, reach)
        for attribute, value in slot.was.items():
            if attribute in implicit:
                follow(attribute, value, reach)
            elif not isinstance(value, _CONSTANTS):
                self._when_named(attribute, functools.partial(follow, attribute, value), key if may_be_whole else None)

    def _function(self, fn: Any, name: str) -> None:
        code = fn.__code__
        users = is_users_code(code, fn.__globals__)
        self._explained.add(code)
        self._queue.append((vars(fn).get("__wrapped__"), name, Reach.USER if users else self._known[id(fn)][1]))

        def when_it_runs() -> None:
            reach = Reach.USER if users else self._known[id(fn)][1]
            for variable, cell in zip(code.co_freevars, fn.__closure__ or ()):
                self._when_named(variable, functools.partial(self._field, cell, "cell_contents", variable, reach))
            for field in ("__code__", "__defaults__", "__kwdefaults__") if users else ():
                self._field(fn, field, fn.__name__, reach, reach)

        if users:
            self._attributes(fn, name, Reach.USER)
        if code in self._ran:
            when_it_runs()
        else:
            self._waiting[code].append(when_it_runs)


def _descriptions(tensors: list[torch.Tensor]) -> list[Any]:
    with private.no_torch_function():
        return [(x.shape, x.dtype, x.device, x.requires_grad, layout_or_none(x)) for x in tensors]
