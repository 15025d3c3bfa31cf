"""What the commands print for a person, and its layout on a terminal.

All text goes through `line`, so none of it is taken for markup.
"""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from keyedlock._api.portable import decode_key
from keyedlock._remote.inspect.inspector import ClaimView, HolderView, KeyView, Listing, RateView, WaiterView
from keyedlock.cli._errors import printable
from keyedlock.cli._words import key_word, name_word

_GAP = 2
_LAST_COLUMN_NEEDS = 36
_UNLIMITED = 100_000

_LAPSES = {None: "live", "lease": "lease ran out", "max_hold": "past max_hold"}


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


def listing_lines(console: Console, listing: Listing, place: str, only: str | None, limit: int) -> list[Text]:
    sections = []
    for total in listing.names:
        keys = [key for key in listing.keys if key.name == total.name]
        counts = _count(total.key_count, "key"), _count(total.holder_count, "holder")
        shown = f" ({len(keys):,} listed)" * (len(keys) < total.key_count)
        title = f"{name_word(total.name)}: {counts[0]}{shown}, {counts[1]}, {total.waiter_count:,} waiting"
        rows = [row for key in keys for row in _key_rows(key)]
        body = table(console, ["KEY", "HOLDERS", "WAITING", "DETAILS"], rows) if rows else []
        sections.append([line(title, "bold"), *body])
    for name in dict.fromkeys(claim.name for claim in listing.claims):
        rows = [
            [key_word(claim.key), duration(claim.age), _claim(claim)]
            for claim in listing.claims
            if claim.name == name
        ]
        sections.append(
            [line(f"{name_word(name)}: claims", "bold"), *table(console, ["KEY", "AGE", "JOB"], rows)]
        )
    if listing.commands:
        rows = [[name_word(queue.name), f"{queue.backlog:,}"] for queue in listing.commands]
        sections.append([line("Commands", "bold"), *table(console, ["QUEUE", "BACKLOG"], rows)])
    if listing.truncated:
        sections.append([cut_line(" and ".join(listing.truncated), limit)])
    if not sections and not listing.damaged:
        for_name = "" if only is None else f" for {name_word(only)}"
        sections.append([line(f"Nothing to list{for_name} {place}.")])
    return _joined(sections)


def key_lines(console: Console, key: KeyView, claim: ClaimView | None, similar: list[str]) -> list[Text]:
    summary = [line(title_of(key.name, key.key), "bold")]
    if key.is_fresh and claim is None:
        summary.append(line("Free: nothing is stored for this key."))
    if key.slots is not None and key.slots > 1:
        summary.append(line(f"{key.slots_used:,} of {key.slots:,} slots in use"))
    summary += map(line, _limits(key))
    if claim is not None:
        summary.append(line(f"claimed {duration(claim.age)} ago by job {_claim(claim)}"))
    sections = [summary]
    if key.holders:
        rows = [
            [
                _process(each),
                duration(each.age),
                str(each.weight),
                str(each.fencing_token),
                _LAPSES[each.lapsed],
            ]
            for each in key.holders
        ]
        headers = ["HOST:PID", "AGE", "WEIGHT", "FENCING TOKEN", "STATE"]
        _add_labels(headers, rows, key.holders)
        sections.append([_heading("Holders", len(rows), key.holder_count), *table(console, headers, rows)])
    if key.waiters:
        rows = [
            [_process(each), str(each.priority), str(each.weight), str(each.cost), _LAPSES[each.lapsed]]
            for each in key.waiters
        ]
        headers = ["HOST:PID", "PRIORITY", "WEIGHT", "COST", "STATE"]
        _add_labels(headers, rows, key.waiters)
        waited = key.waiters[0].waited
        title = "Waiters, next first" + ("" if waited is None else f", which has waited {duration(waited)}")
        heading = _heading(title, len(rows), key.waiter_count)
        sections.append([heading, *table(console, headers, rows)])
    if key.job_ids:
        heading = _heading("Job ids", len(key.job_ids), key.job_count)
        sections.append([heading, *(line(key_word(job_id)) for job_id in key.job_ids)])
    if similar:
        sections.append([line(hint(similar), "yellow")])
    return _joined(sections)


def cut_line(what: str, limit: int) -> Text:
    return line(f"Cut: there are more than {limit:,} {what}. Raise --limit to see more.", "yellow")


def title_of(name: str, key: str) -> str:
    return f"{name_word(name)} {_typed(key)}"


def hint(similar: list[str]) -> str:
    return f"Did you mean {' or '.join(map(_typed, similar))}? That is another key, and in use."


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d{hours:02}h" if days else f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def _add_labels(
    headers: list[str], rows: list[list[str]], tickets: Sequence[HolderView | WaiterView]
) -> None:
    if any(each.label is not None for each in tickets):
        headers.append("LABEL")
        for row, each in zip(rows, tickets, strict=True):
            row.append("" if each.label is None else ascii(each.label)[1:-1])


def _typed(key: str) -> str:
    return key if key == "GLOBAL" else f"{key_word(key)} ({type(decode_key(key)).__name__})"


def _key_rows(key: KeyView) -> Iterator[list[str]]:
    details = [
        f"held {duration(each.age)} by {_process(each)}" + f" ({_LAPSES[each.lapsed]})" * bool(each.lapsed)
        for each in key.holders[:3]
    ]
    if key.holder_count > len(details):
        details.append(f"and {key.holder_count - len(details):,} more")
    details += _limits(key)
    if key.job_count:
        details.append(_count(key.job_count, "job id"))
    first, *rest = details or [""]
    yield [key_word(key.key), f"{key.holder_count:,}", f"{key.waiter_count:,}", first]
    yield from (["", "", "", detail] for detail in rest)


def _limits(key: KeyView) -> list[str]:
    pause = [] if key.paused_for is None else [f"paused for {duration(key.paused_for)}"]
    state = f"slowed by {key.slowed:.0%}" if key.slowed else "within what its service reported"
    learnt = [] if key.recovers_in is None else [f"{state}, clear in {duration(key.recovers_in)}"]
    return [*pause, *learnt, *map(_rate, key.rates)]


def _rate(rate: RateView) -> str:
    label = rate.kind + (f" per {rate.period:g}s" if rate.period else "") + " (calls)" * rate.per_call
    if rate.kind == "quota":
        left = f"{rate.remaining:,} of {rate.limit:,} remaining"
        return f"quota{' (calls)' * rate.per_call}: {left}, resets in {duration(rate.resets_in or 0)}"
    if rate.used is not None:
        used = "up to " * rate.stale + f"{rate.used:,.1f}".removesuffix(".0")
        limit = "" if rate.limit is None else f" of {rate.limit:,}"
        return f"{label}: {used}{limit} used, clear in {duration(rate.fresh_in or 0)}"
    if rate.refill_in is None:
        return f"{label}: {rate.left:,} left"
    refill = "refilled since" if rate.stale else f"refill in {duration(rate.refill_in)}"
    return f"{label}: {rate.left:,} left, {refill}"


def _claim(claim: ClaimView) -> str:
    parts = [key_word(claim.job_id)]
    if claim.runner is not None:
        parts.append(f"running {duration(claim.runner.age)} on {_process(claim.runner)}")
    else:
        parts.append("lapsed" if claim.state == "lapsed" else "not running")
    if claim.ttl_left is not None and claim.ttl_left > 0:
        parts.append(f"ttl {duration(claim.ttl_left)}")
    return ", ".join(parts)


def _process(ticket: HolderView | WaiterView) -> str:
    return "unknown" if ticket.host is None else f"{ticket.host}:{ticket.pid}"


def _heading(title: str, shown: int, count: int) -> Text:
    cut = f" (cut to {shown:,}; raise --limit to see more)" * (shown < count)
    return line(f"{title}: {count:,}{cut}", "bold")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _joined(sections: list[list[Text]]) -> list[Text]:
    return [text for section in sections for text in (line(), *section)][1:]
