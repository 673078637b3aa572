"""When a jitted call runs eagerly in place of a replay, and how the user hears of it."""

import dataclasses
import traceback
import warnings

from hp.errors import NOT_THE_USERS, EagerWarning, user_line

CALLS_A_PIPELINE = "calls a pipeline, which replays programs of its own"
_MOST_KINDS = 8  # of call that are told apart. A function with more setbacks than that is rarely traced at all


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """Something that a function does, and that no replay could repeat."""

    line: str
    cause: str  # it reads on from the line: "writes to 'steps'"

    def __str__(self) -> str:
        return f"# This call runs eagerly, since {self.line} {self.cause}."

    __repr__ = __str__

    @classmethod
    def of(cls, error: Exception) -> "Obstacle":
        """An error that only tracing causes, at the last line of the user's that it passed."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"{frame.filename}:{frame.lineno}" for frame in frames if not frame.filename.startswith(NOT_THE_USERS)]
        summary = traceback.format_exception_only(error)[0].splitlines()[0]
        return cls(lines[-1] if lines else user_line(), f"fails on tensors without data ({summary})")


class Unreplayable(BaseException):
    """Ends a trace. Not an Exception, so that the function's own handlers let it pass."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle)
        self.obstacle = obstacle


@dataclasses.dataclass
class Setback:
    """For one kind of call: how many found no trace to replay, since the last trace that was kept."""

    obstacle: Obstacle | None = None
    calls: int = 0

    @property
    def worth_tracing(self) -> bool:
        """A first call often differs from the rest, as when it fills a cache. After the second, hope fades."""
        return self.calls in (0, 1, 16, 256, 4096)


class Setbacks:
    """Those of one jitted function."""

    warning = (
        "hp.jit runs {name} eagerly, since {line} {cause}. The result is right, but comes no faster than without jit."
    )

    def __init__(self, name: str) -> None:
        self.name = name
        self._by_kind: dict[int | None, Setback] = {}
        self._told: set[Obstacle] = set()

    def of(self, kind: int) -> Setback:
        known = kind in self._by_kind or len(self._by_kind) < _MOST_KINDS
        return self._by_kind.setdefault(kind if known else None, Setback())

    def clear(self, kind: int) -> None:
        self._by_kind.pop(kind if kind in self._by_kind else None, None)

    def tell(self, obstacle: Obstacle) -> None:
        if obstacle not in self._told:
            self._told.add(obstacle)
            path, _, number = obstacle.line.rpartition(":")
            message = self.warning.format(name=self.name, line=obstacle.line, cause=obstacle.cause)
            warnings.warn_explicit(message, EagerWarning, path, int(number))
