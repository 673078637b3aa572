"""Pictures for a terminal."""

from hp.display.picture import Picture


def draw(picture: Picture) -> str:
    heads = [band.label if band else "" for band in picture.columns]
    sides = [band.label if band else "" for band in picture.rows]
    cells = [[block.caption if block else "…" for block in blocks] for blocks in picture.blocks]
    widths = [max(map(len, column)) + 2 for column in zip(heads, *cells)]
    margin = max(map(len, [picture.down, *sides]))
    across, down = "╌╎" if picture.pending else "─│"

    def line(side: str, ends: str, parts: list[str]) -> str:
        return f"{side:>{margin}}{' ' * bool(margin)}{ends[0]}{ends[1].join(parts)}{ends[2]}".rstrip()

    def centred(labels: list[str]) -> list[str]:
        return [f"{label:^{width}}" for label, width in zip(labels, widths)]

    rules, out = [across * width for width in widths], [picture.title]
    if picture.across:
        out += [line("", "   ", [" " + picture.across]), line(picture.down, "   ", centred(heads))]
    for i, (side, labels) in enumerate(zip(sides, cells)):
        out += [line("", "├┼┤" if i else "┌┬┐", rules), line(side, down * 3, centred(labels))]
    return "\n".join([*out, line("", "└┴┘", rules), *picture.notes])
