"""What a piece of Python code can name, read off its bytecode."""

import dataclasses
import dis
import functools
import itertools
import sys
import sysconfig
import types
from collections.abc import Mapping, Sequence

from hp.errors import NOT_THE_USERS

_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), *NOT_THE_USERS)
_FILLERS = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "KW_NAMES")
_GLOBAL_LOADS, _ATTRIBUTE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME"), ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_NAMED_LOADS = (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS, "LOAD_DEREF", "IMPORT_FROM")
_NAMED_STORES = tuple(f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF"))
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
REFLECTION = ("getattr", "hasattr", "setattr", "delattr", "vars", "dir")
# Methods that add to a container, and tell nothing of what it holds.
_ADDERS = ("append", "appendleft", "extend", "add", "write", "flush")
_READ_ANY_ATTRIBUTE = frozenset(
    ["__dict__", "__reduce_ex__", "__getstate__", "getmembers", "attrgetter", "methodcaller"]
)


@dataclasses.dataclass(frozen=True)
class Uses:
    """The names in one code object. A name is that of a global, a free variable or an attribute."""

    read: frozenset[str]  # the names whose values it may look at, or that it assigns
    added_to: frozenset[str]  # those that it only appends to, or passes to a `next` whose result it drops
    globals: frozenset[str]  # the names of either kind that are globals
    strings: frozenset[str]  # its constants that could be names, for `getattr`
    imports: frozenset[str]  # as written, without the dots of a relative one
    assigned: frozenset[str]
    assigns_items: bool  # by `x[key] = ...` or `x += ...`
    reflected: frozenset[str]  # for each `getattr(x, ...)` and its kin, the global that `x` starts from, or ""
    lines: Mapping[str, int]  # for each name, where it is assigned, or else first used
    dropped_calls: frozenset[int]  # the offsets of the calls whose results it drops
    literal_calls: frozenset[int]  # and of those whose second argument is a literal, as in `getattr(x, "name")`
    compares_identity: bool  # it may ask whether two objects are one
    reads_any_attribute: bool  # with no call of `getattr` that the observer would see


@functools.lru_cache(maxsize=8192)
def uses_of(code: types.CodeType) -> Uses:
    steps: list[dis.Instruction] = []
    starts = [0]  # where each step begins. A frame may say that it is at a filler before it, or at a cache after it
    for step, following in itertools.pairwise([*dis.get_instructions(code), None]):
        if step and step.opname not in _FILLERS:
            steps.append(step)
            starts.append(following.offset if following else len(code.co_code))
    offsets = [list(range(start, end, 2)) for start, end in itertools.pairwise(starts)]
    targets = {step.argval for step in steps if step.opcode in dis.hasjrel}

    read, added_to, lines = set[str](), set[str](), dict[str, int]()
    dropped, literal = set(), set()
    for i, step in enumerate(steps):
        line = (step.positions and step.positions.lineno) or code.co_firstlineno
        if step.opname in _NAMED_STORES:
            read.add(step.argval)
            lines[step.argval] = line
        elif step.opname in _NAMED_LOADS:
            (added_to if _is_only_added_to(steps, i) else read).add(step.argval)
            lines.setdefault(step.argval, line)
        elif step.opname.startswith("CALL"):
            if steps[i + 1].opname == "POP_TOP":
                dropped.update(offsets[i])
            if _has_literal_name(steps, i) and targets.isdisjoint(offsets[i] + offsets[i - 1]):
                literal.update(offsets[i])
    named = (*_GLOBAL_LOADS, "STORE_GLOBAL", "DELETE_GLOBAL")
    loads = [(step, after) for step, after in itertools.pairwise(steps) if step.opname == "LOAD_GLOBAL"]
    reflections = [(step, after) for step, after in loads if step.argval in REFLECTION]
    hands_on_getattr = any(not (step.arg or 0) & 1 for step, _ in reflections)  # that bit says that it is called
    return Uses(
        read=frozenset(read),
        added_to=frozenset(added_to - read),
        globals=frozenset(step.argval for step in steps if step.opname in named),
        strings=frozenset(_names_in(code.co_consts)),
        imports=frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        assigned=frozenset(step.argval for step in steps if step.opname in _NAMED_STORES),
        assigns_items=any(
            step.opname in _ITEM_STORES or step.opname == "BINARY_OP" and "=" in step.argrepr for step in steps
        ),
        reflected=frozenset(after.argval if after.opname == "LOAD_GLOBAL" else "" for _, after in reflections),
        lines=lines,
        dropped_calls=frozenset(dropped),
        literal_calls=frozenset(literal),
        compares_identity="id" in read or any(map(_compares_identity, steps, steps[1:])),
        reads_any_attribute=hands_on_getattr
        or not read.isdisjoint(_READ_ANY_ATTRIBUTE)
        or any(step.opname == "MATCH_CLASS" and step.arg for step in steps),
    )


def _names_in(constant: object) -> list[str]:
    if isinstance(constant, tuple | frozenset):
        return [name for item in constant for name in _names_in(item)]
    return [constant] if isinstance(constant, str) and constant.isidentifier() else []


def _is_only_added_to(steps: Sequence[dis.Instruction], i: int) -> bool:
    """Whether what step `i` loads is the `x` of `x.append(...)`, or of the statement `next(x)`."""
    after = [step for step in steps[i + 1 : i + 4] if step.opname != "LOAD_CONST"]
    if steps[i + 1].opname in _ATTRIBUTE_LOADS:
        return steps[i + 1].argval in _ADDERS
    while steps[i].opname in _ATTRIBUTE_LOADS:
        i -= 1
    is_next = steps[i - 1].opname in _GLOBAL_LOADS and steps[i - 1].argval == "next"
    return is_next and [step.opname for step in after[:2]] == ["CALL", "POP_TOP"]


def _has_literal_name(steps: Sequence[dis.Instruction], i: int) -> bool:
    count, is_literal = steps[i].arg, lambda step: step.opname == "LOAD_CONST"
    if count == 2:
        return is_literal(steps[i - 1])
    last_is_one_step = steps[i - 1].opname.startswith(("LOAD_CONST", "LOAD_SMALL_INT")) or steps[i - 1].opname in (
        "LOAD_FAST",
        "LOAD_GLOBAL",
    )
    return count == 3 and last_is_one_step and is_literal(steps[i - 2])


def _compares_identity(before: dis.Instruction, step: dis.Instruction) -> bool:
    return step.opname == "IS_OP" and before.opname != "LOAD_CONST"


def is_users_code(code: types.CodeType, namespace: Mapping[str, object]) -> bool:
    """Whether it is neither installed, nor Python's, nor hp's. `namespace` has its globals."""
    generated = code.co_filename.startswith("<") and not is_users_module(str(namespace.get("__name__")))
    return not generated and not code.co_filename.startswith(_INSTALLED)


def is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
    return name.partition(".")[0] not in ("hp", "torch", *sys.stdlib_module_names) and not file.startswith(_INSTALLED)


def module_of(kind: object) -> str:
    """Where a class is from. That of some classes in C is no string."""
    name = getattr(kind, "__module__", None)
    return name if isinstance(name, str) else "builtins"
