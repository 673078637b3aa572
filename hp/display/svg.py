"""Pictures for a notebook. They use no style sheet, and bring their own background, so any theme can show them."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from html import escape

from hp.display.picture import Band, Block, Picture

COLOURS = "#9ecbf5 #ffc48a #a3dda0 #f7a8b0 #cdb8f0 #f3e37c #8fdcd8 #dcbfa6 #f5b8e6 #c8dc86 #b4bff7 #cfd4d9".split()
_INK, _GREY, _PAPER = "#1f2328", "#59636e", "#ffffff"
LETTER, _LINE, MARGIN, _GAP = 7.3, 17, 12, 7  # in pixels; the font is monospaced


def label(x: float, y: float, words: str, anchor: str = "middle", fill: str = _INK, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}" fill="{fill}"{extra}>{escape(words)}</text>'


def rect(x: float, y: float, width: float, height: float, fill: str, stroke: str, extra: str = "") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}"'
    return f'<rect {place} rx="3" fill="{fill}" stroke="{stroke}"{extra}/>'


def _extents(bands: Sequence[Band | None], least: Sequence[float], room: float) -> list[float]:
    """In proportion to the bands' sizes, where their labels allow. A larger band is never drawn smaller."""
    needs = [(band.size, need) for band, need in zip(bands, least) if band]
    total = sum(size for size, _ in needs) or 1

    def extent(band: Band) -> float:
        peers = (need for size, need in needs if size == band.size or 0 < size < band.size)
        return max(room * band.size / total, *peers)

    return [extent(band) if band else 26 for band in bands]


def _block(picture: Picture, block: Block | None, x: float, y: float, width: float, height: float) -> Iterator[str]:
    middle, colour = (x + width / 2, y + height / 2), COLOURS[block.shard % len(COLOURS)] if block else ""
    if block is None:
        yield label(*middle, "…", fill=_GREY)
    elif block.empty:
        yield rect(x, y, width, height, "none", _GREY, ' stroke-dasharray="1 3"')
        yield label(*middle, block.caption, fill=_GREY, extra=' font-style="italic"')
    else:
        if picture.replicated:  # a stack of cards
            yield rect(x + 3, y + 3, width, height, colour, _GREY)
        yield rect(x, y, width, height, _PAPER if picture.pending else colour, "none" if picture.pending else _GREY)
        if picture.pending:
            yield rect(
                x, y, width, height, colour, _INK, ' fill-opacity=".4" stroke-width="1.5" stroke-dasharray="6 4"'
            )
        yield label(*middle, block.label)


def draw(picture: Picture) -> str:
    rows, columns = picture.rows, picture.columns
    names = [picture.down, *(row.label for row in rows if row)]
    left = MARGIN + max(map(len, names)) * LETTER + 8 * bool(picture.down)
    top = MARGIN + _LINE + (2 * _LINE + 4 if picture.across else 6)
    labels = [
        [band.label if band else "", *(block.caption for block in blocks if block)]
        for band, blocks in zip(columns, zip(*picture.blocks))
    ]
    widths = _extents(
        columns, [max(map(len, column)) * LETTER + 18 for column in labels], 380 if picture.across else 90
    )
    heights = _extents(rows, [29] * len(rows), 120 if len(rows) > 1 else 46)
    xs, ys = list(itertools.accumulate(widths, initial=left)), list(itertools.accumulate(heights, initial=top))
    letters = max(64, int(xs[-1] / LETTER) - 2)
    notes = [line for note in picture.notes for line in textwrap.wrap(note, letters)]
    width = max(xs[-1], MARGIN + LETTER * max(map(len, [picture.title, *notes])), left + LETTER * len(picture.across))
    width, height = round(width + MARGIN), round(ys[-1] + _LINE * len(notes) + MARGIN)

    parts = [
        label(MARGIN, MARGIN + 6, picture.title, "start", extra=' font-weight="bold"'),
        label(left, top - _LINE - 10, picture.across, "start", _GREY),
        label(left - 8, top - 10, picture.down, "end", _GREY),
    ]
    parts += [label(x + (w - _GAP) / 2, top - 10, c.label, fill=_GREY) for c, x, w in zip(columns, xs, widths) if c]
    for row, blocks, y, h in zip(rows, picture.blocks, ys, heights):
        parts.append(label(left - 8, y + (h - _GAP) / 2, row.label if row else "", "end", _GREY))
        for block, x, w in zip(blocks, xs, widths):
            parts += _block(picture, block, x, y, w - _GAP, h - _GAP)
    parts += [label(MARGIN, ys[-1] + 10 + _LINE * i, note, "start") for i, note in enumerate(notes)]
    return sheet(width, height, parts)


def sheet(width: int, height: int, parts: Sequence[str]) -> str:
    paper = rect(0, 0, width, height, _PAPER, "#d1d9e0")
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" style="max-width:100%;height:auto" '
        'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="12">'
        f"{paper}{''.join(parts)}</svg>"
    )
