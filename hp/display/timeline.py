"""A pipeline's schedule, drawn with a row for each index of its axis and time running to the right."""

import collections
from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from hp.display import svg
from hp.display.words import counted, printable
from hp.transforms.explaining import Timeline
from hp.transforms.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS

_MOST_ROWS = 8
_COLUMNS, _PIXELS, _ROW_HEIGHT = 104, 760, 22
_COLOURS = {FORWARD: svg.COLOURS[0], BACKWARD: svg.COLOURS[2], WEIGHTS: svg.COLOURS[1]}


class _Bar(NamedTuple):
    start: int
    width: int
    kind: str
    microbatch: int

    @property
    def letter(self) -> str:
        return self.kind[0].upper()


def _length(timeline: Timeline) -> float:
    return max(span.end for span in timeline.spans) or 1


def _rows(timeline: Timeline, most_per_unit: int, room: int) -> Iterator[tuple[str, list[_Bar]]]:
    """A bar that comes to no width is left out, so a drawing's size doesn't grow with the schedule."""
    scale, bars = min(most_per_unit, room / _length(timeline)), collections.defaultdict(list)
    for entry, start, end in timeline.spans:
        if width := round(end * scale) - (left := round(start * scale)):
            bars[entry.stage % timeline.ranks].append(_Bar(left, width, entry.kind, entry.microbatch))
    shown = min(timeline.ranks, _MOST_ROWS)
    for index in (row * (timeline.ranks - 1) // max(shown - 1, 1) for row in range(shown)):
        yield f"{printable(timeline.axis)}={index}", bars[index]


def _caption(timeline: Timeline) -> list[str]:
    count = 1 + max(span.entry.microbatch for span in timeline.spans)
    busy = sum(span.end - span.start for span in timeline.spans) / timeline.ranks / _length(timeline)
    kinds = dict.fromkeys(span.entry.kind for span in timeline.spans)
    microbatches = f"{count:,} microbatch{'es' * (count > 1)}"
    return [
        f"Pipeline, {timeline.schedule}: {counted(timeline.stages, 'stage')} and {microbatches}. "
        f"With stages of equal cost, a rank idles for {1 - busy:.0%} of the time.",
        ", ".join(f"{kind[0].upper()}: {kind}" for kind in kinds)
        + ", with the microbatch's number."
        + f" Only {_MOST_ROWS} of {timeline.ranks:,} rows are drawn." * (timeline.ranks > _MOST_ROWS),
    ]


def text(timeline: Timeline) -> list[str]:
    lines, rows = [], list(_rows(timeline, 3, _COLUMNS))
    for name, bars in rows:
        line = ""
        for bar in bars:
            label = f"{bar.letter}{bar.microbatch}"
            line = line.ljust(bar.start, "·") + (label if len(label) <= bar.width else bar.letter).ljust(bar.width, "_")
        lines.append(f"{name:>{len(rows[-1][0])}} {line}")
    return [*_caption(timeline), *lines]


def html(timeline: Timeline) -> str:
    rows, parts = list(_rows(timeline, 24, _PIXELS)), []
    left = svg.MARGIN + svg.LETTER * (len(rows[-1][0]) + 1)
    for row, (name, bars) in enumerate(rows):
        top = svg.MARGIN + row * _ROW_HEIGHT
        parts.append(svg.label(svg.MARGIN, top + 9, name, "start"))
        for bar in bars:
            parts.append(svg.rect(left + bar.start, top, max(bar.width - 1, 1), 18, _COLOURS[bar.kind], "none"))
            if len(label := f"{bar.letter}{bar.microbatch}") * svg.LETTER < bar.width:
                parts.append(svg.label(left + bar.start + bar.width / 2, top + 9, label))
    width = left + max((bar.start + bar.width for _, bars in rows for bar in bars), default=0) + svg.MARGIN
    drawing = svg.sheet(round(width), 2 * svg.MARGIN + len(rows) * _ROW_HEIGHT, parts)
    return f"<p>{'<br>'.join(map(escape, _caption(timeline)))}</p>{drawing}"
