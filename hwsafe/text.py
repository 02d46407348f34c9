"""Users' text on a terminal."""


def printable(text: str) -> str:
    """`text` on one line, with escape codes spelled out so that they take no effect."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
