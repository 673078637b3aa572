"""The rule table."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hp.compat import private
from hp.compat.private import Op, Packet
from hp.errors import ShardingError
from hp.ops.factors import Run, Steps
from hp.ops.schema import Kwargs, is_dispatched, overloads, schema_of

F = TypeVar("F", bound=Callable[..., Any])
_EXTRAS = ("op", "out", "like", "operands", "bound")


@dataclasses.dataclass(frozen=True)
class Rule:
    fn: Callable[..., Any]
    parameters: tuple[inspect.Parameter, ...]
    any_number: bool = False

    def wants(self, extra: str) -> bool:
        return any(p.name == extra and p.kind is p.KEYWORD_ONLY for p in self.parameters)

    def __call__(self, bound: Kwargs, extras: Kwargs) -> Any:
        """Give each parameter the argument of its name, or else the one at its position."""
        values, args, kwargs = list(bound.values()), [], {}
        for i, p in enumerate(self.parameters):
            if p.kind is p.VAR_POSITIONAL:
                args += values[i:]
            elif p.kind is p.KEYWORD_ONLY:
                kwargs[p.name] = extras[p.name] if p.name in _EXTRAS else bound.get(p.name, p.default)
            elif p.kind is not p.VAR_KEYWORD:
                by_position = p.default is p.empty and i < len(values)
                args.append(bound[p.name] if p.name in bound else values[i] if by_position else p.default)
        return self.fn(*args, **kwargs)


RULES: dict[Op, Rule] = {}
FAMILIES: list[tuple[Callable[[Op], bool], Rule]] = []
# Called when the table changes, to drop plans made from the old one.
ON_CHANGE: list[Callable[[], None]] = []


def _as_rule(fn: Callable[..., Any], any_number: bool) -> Rule:
    return Rule(fn, tuple(inspect.signature(fn).parameters.values()), any_number)


def _ops(op: Any) -> list[Op]:
    if isinstance(op, str):
        namespace, _, name = op.rpartition("::")
        name, _, overload = name.partition(".")
        packet = getattr(getattr(torch.ops, namespace or "aten"), name, None)
        if packet is None and not namespace:
            return []  # not in this version of torch
        op = getattr(packet, overload, None) if overload else packet
    op = getattr(op, "_opoverload", op)  # what torch.library.custom_op returns
    if isinstance(op, Op):
        return [op]
    if not isinstance(op, Packet):
        raise ShardingError(
            f"a rule is for a torch op, such as torch.ops.mylib.myop, not {op!r}. Define one with torch.library."
        )
    return [o for o in overloads(op) if is_dispatched(o) and not schema_of(o).outs and not private.is_composite(o)]


def rule(*ops: Any, any_number: bool = False) -> Callable[[F], F]:
    """Give ops a sharding rule: a pure function from layouts and static arguments to Factors.

    >>> @torch.library.custom_op("docs::row_norms", mutates_args=())
    ... def row_norms(x: torch.Tensor) -> torch.Tensor:
    ...     return x.norm(dim=1)
    >>> _ = row_norms.register_fake(lambda x: x.new_empty(x.shape[0]))
    >>> @hp.rule(row_norms)
    ... def _(x):
    ...     return hp.Factors("rows cols -> rows", whole="cols")
    >>> hp.infer(row_norms, hp.Layout(hp.Mesh((2,), ("x",)), (8, 3), hp.P("x")))
    f32[8@x]

    Each parameter gets the op's argument of that name, or else at that position, with a Layout for each tensor.
    Keyword-only parameters may ask for `op`; `out`, the results without data; `operands`; `bound`, the arguments
    by name; and `like`, in a backward op, the layout of the forward operand whose gradient it builds.
    A rule may return None for a case that it doesn't cover. In-place and `out=` forms derive from it.

    any_number: the plan depends on a number only through its type and whether it is zero or finite, so one plan
        serves for every learning rate.
    """
    found = [o for op in ops for name in (op.split() if isinstance(op, str) else [op]) for o in _ops(name)]

    def register(fn: F) -> F:
        RULES.update(dict.fromkeys(map(private.canonical, found), _as_rule(fn, any_number)))
        for forget in ON_CHANGE:
            forget()
        return fn

    return register


def family(test: Callable[[Op], bool], *, any_number: bool = False) -> Callable[[F], F]:
    """A rule for every op that passes `test` and has none of its own."""

    def register(fn: F) -> F:
        FAMILIES.append((test, _as_rule(fn, any_number)))
        return fn

    return register


def by_function(fn: Callable[..., Any]) -> Steps:
    """Steps that call `fn` with the op's own arguments."""

    def steps(run: Run, *_: Any) -> Any:
        args, kwargs = schema_of(run.op).unbind(run.bound)
        return fn(*args, **kwargs)

    return Steps(steps)


def decompose(*ops: Any) -> None:
    """Run these ops by torch's own decompositions."""

    @rule(*ops)
    def decomposed(*, op: Op) -> Steps | None:
        fn = private.decompositions(core=False).get(op)
        return fn and by_function(fn)


def lookup(op: Op) -> Rule | None:
    return RULES.get(op) or next((found for test, found in FAMILIES if test(op)), None)
