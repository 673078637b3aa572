"""Numbers and names, as people read them."""


def size(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 5)
    return f"{nbytes / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{nbytes} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Control characters in an axis's name would steer a terminal, and XML forbids them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
