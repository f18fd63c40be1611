"""Tables for the terminal that stay readable when they are wider than it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

from rich.cells import cell_len
from rich.text import Text

from pulsegrad._util.text import plain
from pulsegrad.report.style import clipped

_GAP = 2
_CONTEXT = 10
"""So much of a common start is kept, to show what follows it."""


@dataclass
class Column:
    """A title and its cells, each a text and a style."""

    title: str
    cells: Sequence[tuple[str, str]]
    right: bool = False
    widest: int = 40

    def __post_init__(self) -> None:
        self.cells = [(plain(self.title), "bold"), *((plain(t), style) for t, style in self.cells)]

    @property
    def width(self) -> int:
        """A title is never cut, since it is what one sorts by."""
        needed = max(cell_len(text) for text, _ in self.cells)
        return max(min(needed, self.widest), cell_len(self.cells[0][0]))


def telling_column(title: str, texts: Sequence[str], style: str, widest: int) -> Column:
    """Texts that differ stay different. Long ones lose their common start, before their ends."""
    texts = [plain(text) for text in texts]
    distinct = len(set(texts))

    def are_apart(width: int) -> bool:
        return len({clipped(text, width) for text in texts}) == distinct

    cut = len(commonprefix(texts)) - _CONTEXT  # noqa: RUF071 (they need not be paths)
    if cut > len("...") and not are_apart(widest):
        texts = [f"...{text[cut:]}" for text in texts]
    width = widest if are_apart(widest) else max(map(cell_len, texts))
    return Column(title, [(text, style) for text in texts], widest=width)


def lines(columns: Sequence[Column]) -> list[Text]:
    """The titles, then one line for each row."""
    rows = [Text() for _ in columns[0].cells]
    for column in columns:
        width = column.width
        for row, (text, style) in zip(rows, column.cells, strict=True):
            text = clipped(text, width)
            padding = " " * (width - cell_len(text))
            row.append(padding if column.right else "")
            row.append(text, style)
            row.append(("" if column.right else padding) + " " * _GAP)
    for row in rows:
        row.rstrip()
    return rows


def total_width(columns: Sequence[Column]) -> int:
    """How wide their lines are at most."""
    return sum(column.width + _GAP for column in columns) - _GAP


def folded(key: Column, columns: Sequence[Column], width: int) -> list[Text]:
    """Columns that do not fit go on below, in a further table that repeats the ``key`` column."""
    tables = [[key]]
    for column in columns:
        if len(tables[-1]) > 1 and total_width([*tables[-1], column]) > width:
            tables.append([key])
        tables[-1].append(column)
    return [line for table in tables for line in (Text(), *lines(table))][1:]
