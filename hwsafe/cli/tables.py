"""Tables on the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hwsafe.text import printable


def _literal(text: str) -> Text:
    """Neither markup nor a terminal's escape codes take effect."""
    return Text("\n".join(map(printable, text.split("\n"))))


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = [Column(heading, overflow="fold") for heading in headings]
    table = Table(*columns, title=_literal(title), title_justify="left", box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(_literal, row))
    console = Console()
    # A pipe has no width, and its reader does not want lines folded at 80.
    console.width = console.width if console.is_terminal else 160
    console.print(table)
