"""Numbers and names, as people read them."""

import linecache
import os


def size(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 5)
    return f"{nbytes / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{nbytes} B"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 or not seconds else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}" if seconds * scale < 100 else f"{seconds * scale:,.0f} {unit}"


def source(where: str) -> tuple[str, str]:
    """A short name for `file:line`, and the code there."""
    path, _, number = where.rpartition(":")
    name = "cell" if "ipykernel_" in path else os.path.basename(path)  # a cell's file is named by a hash
    code = linecache.getline(path, int(number or 0)).strip()
    return f"{name}:{number}", code if len(code) <= 100 else code[:97] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Control characters in an axis's name would steer a terminal, and XML forbids them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
