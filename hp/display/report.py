"""An explanation, as text and as HTML: totals, then the source lines that cost the most."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Iterator
from html import escape
from typing import NamedTuple

from hp.display import timeline
from hp.display.words import counted, size, source
from hp.runtime.record import Collective
from hp.transforms.explain import Explanation, Op

_MOST_LINES = 8
_MOST_OPS = 4  # for each line; of a long program, only those that communicate
_MOST_ITEMS = 4  # layouts or collectives, for each op: a `_foreach_` op has hundreds


class Row(NamedTuple):
    depth: int  # 0 for a source line, 1 for an op, 2 for a collective
    cost: str
    what: str
    remark: str = ""


@dataclasses.dataclass
class Repeats:
    """The runs of one op on one line, with the same layouts."""

    count: int = 0
    collectives: list[Collective] = dataclasses.field(default_factory=list)


def _total(found: Iterable[Collective]) -> int:
    """What the busiest rank receives."""
    everywhere, by_index = 0, collections.Counter[int]()
    for c in found:
        everywhere += 0 if c.home else c.nbytes
        for index in c.home.indices if c.home else ():
            by_index[index] += c.nbytes
    return everywhere + max(by_index.values(), default=0)


def _times(count: int) -> str:
    return f"{count:,} x " * (count > 1)


def _listed(items: Collection[object]) -> str:
    names = [str(item) for item, _ in zip(items, range(_MOST_ITEMS))]
    return ", ".join(names + [f"and {len(items) - len(names):,} more"] * (len(items) > len(names)))


def _summary(report: Explanation) -> Iterator[str]:
    yield (
        f"{counted(len(report.ops), 'op')}, {counted(len(report.collectives), 'collective')}. The busiest rank "
        f"receives {size(_total(report.collectives))} and holds {size(report.peak_bytes)} at its peak."
    )
    by_axes = collections.defaultdict(list)
    for c in report.collectives:
        by_axes[c.axes].append(c)
    for axes, found in sorted(by_axes.items(), key=lambda item: -_total(item[1])):
        kinds = collections.Counter(c.kind for c in found)
        yield f"Over {', '.join(axes)}: {size(_total(found))} in " + ", ".join(f"{n:,} {k}" for k, n in kinds.items())
    if fallbacks := collections.Counter(report.fallbacks):
        yield "Fallbacks, which gather their operands: " + ", ".join(_times(n) + op for op, n in fallbacks.items())
    if report.guessed:
        yield "The function read numbers from tensors and got made-up ones, so a real run may take another path."


def _signature(op: Op) -> str:
    name = op.name.removeprefix("aten.").removesuffix(".default")
    results = f" -> {_listed(op.out_layouts)}" * bool(op.out_layouts)
    return f"{'backward: ' * op.backward}{name}({_listed(op.in_layouts)}){results}"


def _by_line(report: Explanation) -> dict[str, dict[str, Repeats]]:
    lines: dict[str, dict[str, Repeats]] = collections.defaultdict(lambda: collections.defaultdict(Repeats))
    for op in report.ops:
        repeats = lines[op.where][_signature(op)]
        repeats.count += 1
        repeats.collectives += op.collectives
    placed = {id(c) for op in report.ops for c in op.collectives}
    for c in report.collectives:
        if id(c) not in placed:  # a read by Python, or one that jit made out of several
            lines[c.where][c.op].collectives.append(c)
    return lines


def _cost(ops: Iterable[Repeats]) -> int:
    return _total(c for repeats in ops for c in repeats.collectives)


def _op_rows(signature: str, repeats: Repeats) -> Iterator[Row]:
    yield Row(1, "", _times(repeats.count) + signature)
    alike = collections.defaultdict(list)
    for c in repeats.collectives:
        alike[c.kind, c.axes, c.nbytes, c.why].append(c)
    ranked = sorted(alike.values(), key=lambda found: -_total(found))
    for found in ranked[:_MOST_ITEMS]:
        c, each = found[0], f", {size(found[0].nbytes)} each" * (len(found) > 1)
        yield Row(2, size(_total(found)), f"{_times(len(found))}{c.kind} over {', '.join(c.axes)}{each}", c.why)
    if rest := [c for found in ranked[_MOST_ITEMS:] for c in found]:
        yield Row(2, size(_total(rest)), "", f"in {len(rest):,} more")


def _rows(report: Explanation) -> Iterator[Row]:
    lines = sorted(_by_line(report).items(), key=lambda line: -_cost(line[1].values()))
    for where, ops in lines[:_MOST_LINES]:
        yield Row(0, size(_cost(ops.values())), *source(where))
        ranked = sorted(ops.items(), key=lambda op: -_cost([op[1]]))
        loud = sum(bool(repeats.collectives) for repeats in ops.values())
        shown = min(_MOST_OPS, max(loud, 1)) if len(lines) > _MOST_LINES else _MOST_OPS
        for signature, repeats in ranked[:shown]:
            yield from _op_rows(signature, repeats)
        if rest := [repeats for _, repeats in ranked[shown:]]:
            count, cost = sum(repeats.count or 1 for repeats in rest), _cost(rest)
            yield Row(1, size(cost) if cost else "", "", f"and {counted(count, 'more op')}")
    if hidden := lines[_MOST_LINES:]:
        cost = sum(_cost(ops.values()) for _, ops in hidden)
        yield Row(0, size(cost), "", f"on {counted(len(hidden), 'more line')}; .ops and .collectives list everything")


def text(report: Explanation) -> str:
    out = [*_summary(report), *(line for found in report.timelines for line in ("", *timeline.text(found)))]
    for depth, cost, what, remark in _rows(report):
        start = f"{cost:>9}  {'  ' * depth}"
        out += [""] * (depth == 0)
        if depth == 2 and what:
            out += [start + what, f"{'':{len(start) + 2}}{remark}"]
        else:
            out.append(start + f"{what}  {remark}".strip())
    return "\n".join(out)


def _table_row(row: Row) -> str:
    what, remark, indent = escape(row.what), escape(row.remark), "&emsp;&emsp;"
    if not what:
        cell = f"<i>{remark}</i>"
    else:
        cell = f"<samp>{what}</samp>" if row.depth == 1 else f"{indent}<b>{what}</b><br>{indent}{remark}"
    cost = row.cost.replace(" ", "&nbsp;")
    return f'<tr><td align="right">{cost}</td><td align="left" style="text-align:left">{cell}</td></tr>'


def html(report: Explanation) -> str:
    """Plain tags, so that it takes the page's theme and survives sites that strip styles. Lines fold."""
    lines: list[list[Row]] = []
    for row in _rows(report):
        lines += [[]] * (row.depth == 0)
        lines[-1].append(row)
    out = [f"<p>{'<br>'.join(map(escape, _summary(report)))}</p>", *map(timeline.html, report.timelines)]
    for place, (line, *rows) in enumerate(lines):
        if not rows:
            out.append(f"<p><b>{line.cost}</b>&emsp;<i>{escape(line.remark)}</i></p>")
            continue
        unfolded = place == 0 or (len(lines) <= _MOST_LINES and any(row.depth == 2 for row in rows))
        head = f"<b>{line.cost}</b>&emsp;{escape(line.what)}&emsp;<code>{escape(line.remark)}</code>"
        table = f'<table style="margin-left:1em">{"".join(map(_table_row, rows))}</table>'
        out.append(f"<details{' open' * unfolded}><summary>{head}</summary>{table}</details>")
    return "".join(out)
