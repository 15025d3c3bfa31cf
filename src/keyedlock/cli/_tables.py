"""Laying out text for the terminal. Whatever is printed goes through `line`, so none of it is markup."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from keyedlock.cli._errors import printable

_GAP = 2
_LAST_COLUMN_NEEDS = 36
_UNLIMITED = 100_000


def new_console() -> Console:
    """A file or a pipe has no width, so nothing is wrapped there."""
    return Console(width=None if sys.stdout.isatty() else _UNLIMITED, highlight=False)


def line(text: str = "", style: str = "") -> Text:
    return Text(printable(text), style)


def print_lines(console: Console, lines: Iterable[Text]) -> None:
    console.print(Text("\n").join(lines), soft_wrap=True)


def table(console: Console, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[Text]:
    """Yield a table's lines. Only the last column wraps.

    The first column is there to be copied, so a cell that is too wide for it gets a line of its own.
    """
    cells = [[line(header, "dim") for header in headers], *([*map(line, row)] for row in rows)]
    first, *middle, last = (max(map(len, column)) for column in zip(*cells, strict=True))
    room = console.width - sum(middle) - _GAP * (len(headers) - 1)
    room_for_first = max(len(headers[0]), room - min(last, _LAST_COLUMN_NEEDS))
    first = max(len(row[0]) for row in cells if len(row[0]) <= room_for_first)
    widths = [first, *middle, max(min(last, room - first), len(headers[-1]))]
    for fits, group in itertools.groupby(cells, key=lambda row: len(row[0]) <= first):
        if fits:
            yield from _grid(console, widths, group)
        else:
            for row in group:
                yield row[0]
                yield from _grid(console, widths, [[line(), *row[1:]]])


def _grid(console: Console, widths: list[int], rows: Iterable[list[Text]]) -> Iterator[Text]:
    spaced = [*(width + _GAP for width in widths[:-1]), widths[-1]]
    grid = Table.grid(*(Column(width=width, overflow="fold") for width in spaced))
    for row in rows:
        grid.add_row(*row)
    for segments in console.render_lines(grid, console.options.update_width(sum(spaced)), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        text.rstrip()
        yield text
