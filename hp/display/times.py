"""A predicted time, as text and as HTML: its parts, and then the source lines that take the longest."""

from html import escape

from hp.display.words import counted, duration, source
from hp.timing.clock import Timing

_MOST_LINES = 10
_HEADS = ("compute", "traffic", "")


def summary(timing: Timing) -> str:
    return (
        f"{duration(timing.seconds)}: {duration(timing.compute)} of compute, {duration(timing.traffic)} of exposed "
        f"traffic and {duration(timing.bubble)} of pipeline bubble. Utilisation: {timing.utilisation:.0%}."
    )


def _rows(timing: Timing) -> list[tuple[str, str, str]]:
    ranked = sorted(timing.lines.items(), key=lambda item: -sum(item[1]))
    rows = [(*times, "  ".join(source(line))) for line, times in ranked[:_MOST_LINES]]
    if rest := [times for _, times in ranked[_MOST_LINES:]]:
        rows.append(
            (sum(t.compute for t in rest), sum(t.traffic for t in rest), f"on {counted(len(rest), 'more line')}")
        )
    return [(duration(compute), duration(traffic), what) for compute, traffic, what in rows]


def text(timing: Timing) -> str:
    rows = (f"{compute:>9}  {traffic:>9}  {what}".rstrip() for compute, traffic, what in [_HEADS, *_rows(timing)])
    return "\n".join([summary(timing), "", *rows])


def html(timing: Timing) -> str:
    rows = (
        f'<tr><td>{compute}</td><td>{traffic}</td><td style="text-align:left"><code>{escape(what)}</code></td></tr>'
        for compute, traffic, what in [_HEADS, *_rows(timing)]
    )
    return f"<p>{summary(timing)}</p><table>{''.join(rows)}</table>"
