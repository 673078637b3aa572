"""Notes of the plain tensors and generators that sharded ops have used, and their comparison between ranks.

Taking a note sends nothing. Notes are compared when ranks must meet anyway, at a collective, or when a parameter gets
its gradient. Only notes that two ranks took at the same place count, so one rank alone may run what it likes.
"""

import collections
import contextlib
import dataclasses
import enum
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from hp.errors import HP_FOLDER, ShardingError, user_line
from hp.runtime.backends import distributed, job
from hp.runtime.backends.board import GAVE_UP, Board, Entry

_ALWAYS_CHECKED = 16  # the first visits to a site. From then on, each gap between checks is a quarter of the count
_MOST_SITES, _MOST_NOTES = 1 << 16, 1 << 12
# Seconds that a rank waits for the others' notes. After a collective they can still be compared, so that wait is short.
BEFORE_A_COLLECTIVE, WITHOUT_ONE = 2.0, 20.0
_AFTER_VOTING_ALONE = 0.5


@dataclasses.dataclass
class Site:
    """A place in the user's code: an op, and the whole stack of calls that leads to it."""

    name: int  # the same on every rank
    line: str
    code: Any  # held, since a site is found by the ids of its code
    visits: int = 0
    next_check: int = 0
    solitary: bool = False  # no other rank came to compare its last note, so nobody waits for the next

    def is_due(self) -> bool:
        """Count a visit."""
        self.visits += 1
        if self.visits < self.next_check:
            return False
        self.next_check = self.visits + (self.visits // 4 if self.visits >= _ALWAYS_CHECKED else 1)
        return True


@dataclasses.dataclass
class Note:
    site: Site
    number: int  # tells it from other notes of that site
    subject: str
    fact: str
    remedy: str
    urgent: bool = True  # worth waiting for, to find a difference before the collective that it may spoil
    excuse: int | None = None  # where this is the same on two ranks, their facts may differ


class Vote(enum.IntEnum):
    """How a rank can run a jitted call. A replay and an eager run have different collectives, so all must do alike."""

    REPLAY = 0
    ONCE = 1  # its program stands for this call only
    RATHER_EAGERLY = 2  # the same, and that has happened before
    EAGERLY = 3


class Ledger:
    """Those of one role of thread. Its topics are numbered by the collectives so far, the same count on every rank."""

    def __init__(self, role: str) -> None:
        self.role, self.collectives = role, 0
        self.occasions: collections.Counter[str] = collections.Counter()  # for comparing, since the last collective
        self.notes: dict[Any, Note] = {}
        self._sites: dict[tuple[Any, ...], Site] = {}
        self._board: Board | None = None
        self._world: Any = None
        self._eager_calls: list[tuple[str, str]] = []  # those under way that have sent nothing yet: a topic and a cause
        self._voted_alone: set[str] = set()  # the functions that this rank alone traced last time
        self._voted: set[str] = set()  # topics since the last collective

    @property
    def board(self) -> Board:
        if self._board is None or self._world is not job.world():
            self._board, self._world = Board(job.store(self.role)), job.world()
        return self._board

    def site(self, subject: str) -> Site:
        frame: Any = sys._getframe(2)
        key: list[Any] = [subject]
        while frame.f_back and frame.f_code.co_filename.startswith(HP_FOLDER):  # an op's first run takes another way
            frame = frame.f_back
        while frame:
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        return self._sites.get(found := tuple(key)) or self._new_site(found, subject)

    def _new_site(self, key: tuple[Any, ...], subject: str) -> Site:
        frame: Any = sys._getframe(2)
        stack = []
        while frame:
            stack.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        lines = [(os.path.basename(c.co_filename), n) for c, n in stack if not c.co_filename.startswith(HP_FOLDER)]
        if len(self._sites) >= _MOST_SITES:
            self._sites.clear()
        site = self._sites[key] = Site(zlib.crc32(repr((subject, lines)).encode()), user_line(), stack)
        return site

    def add(self, key: Any, note: Note) -> None:
        if len(self.notes) < _MOST_NOTES:
            self.notes[key] = note

    # Comparing

    def at_collective(self, reaches_all: bool) -> Callable[[], None] | None:
        """Before a collective. If there is a result, call it after the collective.

        reaches_all: when it has ended here, every rank has begun it, and so has posted its notes.
        """
        if self._eager_calls:
            self._wait_for_eager_votes()
        self.collectives += 1
        self.occasions.clear()
        self._voted.clear()
        if not self.notes:
            return None
        waits = any(not note.site.solitary and (note.urgent or not reaches_all) for note in self.notes.values())
        seconds = BEFORE_A_COLLECTIVE if reaches_all else WITHOUT_ONE
        return self._compare(f"{self.collectives}", seconds if waits else 0)

    def at_gradient(self) -> None:
        if any(note.urgent for note in self.notes.values()):
            self.compare_now("gradient")
        else:
            self.occasions["gradient"] += 1

    def compare_now(self, occasion: str) -> None:
        waits = any(not note.site.solitary for note in self.notes.values())
        self.occasions[occasion] += 1
        topic = f"{self.collectives}/{occasion}/{self.occasions[occasion]}"
        if later := self._compare(topic, WITHOUT_ONE if waits else 0):
            later()

    def _compare(self, topic: str, seconds: float) -> Callable[[], None] | None:
        notes, board = list(self.notes.values()), self.board
        self.notes = {}
        posted = [[f"{note.site.name}/{note.number}", note.subject, note.fact, note.excuse] for note in notes]
        if not seconds:  # giving up first, so that no rank raises while this one is in the collective
            board.post(topic, GAVE_UP, posted)
        elif board.is_complete(entries := board.meet(topic, posted, job.patience(seconds))):
            _judge(notes, entries, board.rank)
            return None
        return lambda: _judge(notes, board.read(topic), board.rank)

    def meets_all(self, subject: str) -> bool:
        """Whether all ranks do this before the next collective. Only on some visits does it wait to find out."""
        topic = f"{self.collectives}/{subject}"
        if self.site(subject).is_due():
            return self.board.is_complete(self.board.meet(topic, True, job.timeout().total_seconds() / 2))
        self.board.post(topic, True)
        return True

    # Agreeing on how to run a jitted call

    def vote(self, name: str, mine: Vote, needs_all: bool = False) -> Vote | None:
        """For a rank that has a new program with collectives. None if some have not voted: those must be replaying."""
        seconds = _AFTER_VOTING_ALONE if name in self._voted_alone else WITHOUT_ONE
        seconds = job.timeout().total_seconds() / 2 if needs_all else job.patience(seconds)
        entries = self.board.meet(f"{self.collectives}/vote/{name}", mine, seconds)
        worst = Vote(max((item for _, item in entries), default=mine))
        if worst == Vote.EAGERLY or self.board.is_complete(entries):
            self._voted_alone.discard(name)
            return max(worst, mine)
        self._voted_alone.add(name)
        return None

    @contextlib.contextmanager
    def running_eagerly(self, name: str, cause: str) -> Iterator[None]:
        """For a rank that has no program. It waits for the others only if the call comes to a collective."""
        self._eager_calls.append(call := (f"{self.collectives}/vote/{name}", cause))
        if distributed.has_peers():
            self._post_eager_vote(call[0])
        try:
            yield
        finally:
            self._eager_calls = [other for other in self._eager_calls if other is not call]

    def _post_eager_vote(self, topic: str) -> None:
        if topic not in self._voted:
            self._voted.add(topic)
            self.board.post(topic, Vote.EAGERLY)

    def _wait_for_eager_votes(self) -> None:
        board, calls, self._eager_calls = self.board, self._eager_calls, []

        def all_run_eagerly(entries: list[Entry]) -> bool:
            was_heard = any(item == Vote.EAGERLY for _, item in board.in_time(entries))
            return board.is_complete([entry for entry in entries if was_heard or entry[1] == Vote.EAGERLY])

        for topic, cause in calls:
            self._post_eager_vote(topic)
            if board.read_until(topic, all_run_eagerly, job.timeout().total_seconds() / 2) is None:
                raise ShardingError(
                    f"rank {board.rank} must run a jitted function eagerly, since {cause}. But another rank replays "
                    "it, with other collectives, or has not come in time. Move what only some ranks do out of the "
                    "jitted function."
                )


def _judge(notes: list[Note], entries: list[Entry], me: int) -> None:
    lists = dict(sorted((rank, items) for rank, items in entries if items != GAVE_UP))
    # Ranks that ran the same ops in the same order are compared, even if they did so from different lines.
    alike = len({tuple(subject for _, subject, *_ in items) for items in lists.values()}) == 1
    facts: dict[Any, dict[int, Any]] = {}
    for rank, items in lists.items():
        for position, (key, _, *fact_and_excuse) in enumerate(items):
            facts.setdefault(position if alike else key, {})[rank] = fact_and_excuse
    for position, (note, (key, *_)) in enumerate(zip(notes, lists.get(me, ()))):
        (first, (theirs, their_excuse)), *others = facts[position if alike else key].items()
        note.site.solitary = not others
        for rank, (fact, excuse) in others:
            if fact != theirs and (excuse is None or excuse != their_excuse):
                raise ShardingError(
                    f"{note.subject} differs between ranks ({note.site.line}): rank {first} has {theirs}, "
                    f"and rank {rank} has {fact}. {note.remedy}"
                )
