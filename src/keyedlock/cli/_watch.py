"""`ls --watch`."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from keyedlock._api.errors import BackendUnavailable
from keyedlock._remote.inspection.views import Listing
from keyedlock.cli._servers import inspect
from keyedlock.cli._tables import line, print_lines

_INTERVAL = 1


async def listings(
    url: str, prefix: str, name: str | None, limit: int
) -> AsyncGenerator[Listing | BackendUnavailable, None]:
    """Yield a listing about once a second. Once there has been one, an outage is yielded too, not raised."""
    has_worked = False
    while True:
        try:
            async with inspect(url, prefix) as inspector:
                while True:
                    started = time.monotonic()
                    listing = await inspector.listing(name, limit)
                    has_worked, took = True, time.monotonic() - started
                    yield listing
                    # However many keys there are, the server is left alone for most of the time.
                    await asyncio.sleep(max(_INTERVAL, 3 * took))
        except BackendUnavailable as outage:
            if not has_worked:
                raise
            yield outage
            await asyncio.sleep(_INTERVAL)


@contextlib.contextmanager
def screen(console: Console) -> Iterator[Callable[[list[Text]], None]]:
    """Yield a function that shows a frame: over the last one on a terminal, and after it elsewhere."""

    def append(lines: list[Text]) -> None:
        print_lines(console, [line(time.strftime("%H:%M:%S")), *lines, line()])

    def replace(lines: list[Text]) -> None:
        heading = line(time.strftime("%H:%M:%S  Ctrl-C to stop"), "dim")
        if len(console.render_lines(Group(*lines))) >= console.height:
            heading.append("  Cut to fit the window", "yellow")
        live.update(Group(heading, *lines), refresh=True)

    if not console.is_terminal or console.is_dumb_terminal:
        yield append
        return
    with Live(console=console, screen=True, auto_refresh=False) as live:
        yield replace
