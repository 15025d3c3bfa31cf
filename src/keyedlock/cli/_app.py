"""The commands `ls`, `show`, `release`, `reset`, `resume` and `schema`."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Hashable, Iterator
from dataclasses import asdict
from typing import Annotated, Literal

# Import `redis` before `keyedlock.redis` does, whose error would name the wrong extra.
import redis  # noqa: F401
import typer
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from keyedlock._api.errors import BackendError, BackendUnavailable
from keyedlock._api.portable import encode_key
from keyedlock._remote.inspect.inspector import ClaimView, Inspector, KeyView, Listing
from keyedlock._urls import kind_of
from keyedlock.cli import _commands
from keyedlock.cli._errors import Failure, UsageError, print_error, printable
from keyedlock.cli._options import (
    Json,
    Limit,
    Prefix,
    Url,
    check_target,
    inspect,
    place_of,
    postgres_schema,
    print_json,
)
from keyedlock.cli._reports import hint, key_lines, line, listing_lines, new_console, print_lines, title_of
from keyedlock.cli._words import key_word, lookalikes, read_key, read_name

HELP = ["-h", "--help"]

app = typer.Typer(
    help="See who holds a key on Redis, PostgreSQL or SQLite, and take it from them.",
    add_completion=False,
    context_settings={"help_option_names": HELP},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(_commands.app, name="commands")

Name = Annotated[
    str, typer.Argument(metavar="NAME", help="The name= of a lock, semaphore, limiter or the like.")
]
Key = Annotated[
    str,
    typer.Argument(
        metavar="KEY",
        help="""As ls prints it: text, 42, "'42'", "b'x'", "UUID('...')", "('a',1)" or GLOBAL.""",
    ),
]
_NEGATIVE_KEYS = {"ignore_unknown_options": True}
_HOLDERS_TO_SEARCH = 1000

_INTERVAL = 1


@app.command()
def ls(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="List only this name.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    limit: Limit = 100,
    url: Url = "",
    prefix: Prefix = "keyedlock",
    as_json: Json = False,
) -> None:
    """List the keys in use, claims and command backlogs."""
    check_target(url, prefix)
    wanted, console = None if name is None else read_name(name), new_console()
    place = place_of(url, prefix)

    async def read() -> Listing:
        async with inspect(url, prefix) as inspector:
            return await inspector.listing(wanted, limit)

    async def follow() -> None:
        async with contextlib.aclosing(listings(url, prefix, wanted, limit)) as frames:
            if as_json:
                async for frame in frames:
                    if isinstance(frame, Listing):
                        print_json(asdict(frame))
                    else:
                        print_error(str(frame))
                return
            with screen(console) as draw:
                async for frame in frames:
                    if isinstance(frame, Listing):
                        damage = [line(_summarise(frame.damaged), "red")] if frame.damaged else []
                        draw([*damage, *listing_lines(console, frame, place, wanted, limit)])
                    else:
                        draw([line(str(frame), "red")])

    if watch:
        asyncio.run(follow())
        return
    listing = asyncio.run(read())
    if as_json:
        print_json(asdict(listing))
    elif lines := listing_lines(console, listing, place, wanted, limit):
        print_lines(console, lines)
    if listing.damaged:
        raise Failure(_summarise(listing.damaged))


@app.command(context_settings=_NEGATIVE_KEYS)
def show(
    name: Name,
    key: Key,
    limit: Limit = 100,
    url: Url = "",
    prefix: Prefix = "keyedlock",
    as_json: Json = False,
) -> None:
    """Show a key's holders, waiters, rates and claim, or the command with that id."""
    check_target(url, prefix)
    name, wanted = read_name(name), read_key(key)

    async def read() -> tuple[KeyView, ClaimView | None, list[str]]:
        async with inspect(url, prefix) as inspector:
            view = await inspector.key(await inspector.name_in_use(name, wanted), wanted, limit)
            return view, await inspector.claim(name, wanted), await _similar_keys(inspector, name, wanted)

    view, claim, similar = asyncio.run(read())
    may_be_id = isinstance(wanted, str | int) and kind_of(url) == "redis"
    command = asyncio.run(_commands.read_command(url, prefix, name, wanted)) if may_be_id else None
    if as_json:
        counts = {"holders": view.holder_count, "waiters": view.waiter_count, "job_ids": view.job_count}
        truncated = [part for part, count in counts.items() if count > limit]
        report = asdict(view) | {"claim": claim and asdict(claim), "similar": similar, "truncated": truncated}
        print_json(report if command is None else report | {"command": command})
    else:
        console = new_console()
        lines = key_lines(console, view, claim, similar)
        if command is not None:
            is_only_a_command = view.is_fresh and claim is None
            lines = _commands.command_lines(command) + ([] if is_only_a_command else [line(), *lines])
        print_lines(console, lines)


@app.command(context_settings=_NEGATIVE_KEYS)
def release(
    name: Name,
    key: Key,
    fencing_token: Annotated[
        int | None, typer.Option("--fencing-token", min=1, metavar="N", help="The hold's token, from show.")
    ] = None,
    job_id: Annotated[
        str | None, typer.Option("--job-id", metavar="ID", help="The job whose claim to free, from show.")
    ] = None,
    at_once: Annotated[
        bool,
        typer.Option("--now", help="Pass the key on before its holder knows. Only for one that is dead."),
    ] = False,
    url: Url = "",
    prefix: Prefix = "keyedlock",
    as_json: Json = False,
) -> None:
    """End one hold: its holder is told, and then the next waiter gets in. Or free one job's claim."""
    if (fencing_token is None) == (job_id is None):
        raise UsageError("Give either --fencing-token, to end a hold, or --job-id, to free a claim.")
    check_target(url, prefix)
    if fencing_token is not None:
        _end_hold(url, prefix, read_name(name), read_key(key), fencing_token, at_once, as_json)
    elif job_id is not None:
        _free_claim(url, prefix, read_name(name), read_key(key), read_key(job_id), as_json)


@app.command(context_settings=_NEGATIVE_KEYS)
def reset(name: Name, key: Key, url: Url = "", prefix: Prefix = "keyedlock", as_json: Json = False) -> None:
    """Clear a key's rates, pause and back-off. Holders, waiters and prepaid credit stay."""
    _clear(url, prefix, read_name(name), read_key(key), "reset", as_json)


@app.command(context_settings=_NEGATIVE_KEYS)
def resume(name: Name, key: Key, url: Url = "", prefix: Prefix = "keyedlock", as_json: Json = False) -> None:
    """End a key's pause."""
    _clear(url, prefix, read_name(name), read_key(key), "resumed", as_json)


@app.command()
def schema(
    name: Annotated[
        str, typer.Option("--schema", metavar="NAME", help="The backend's schema=.")
    ] = "keyedlock",
) -> None:
    """Print the SQL that makes or updates PostgresBackend's schema. This connects to nothing."""
    print(postgres_schema(name), end="", flush=True)


def _clear(
    url: str, prefix: str, name: str, wanted: Hashable, outcome: Literal["reset", "resumed"], as_json: bool
) -> None:
    check_target(url, prefix)
    title = title_of(name, encode_key(wanted))

    async def clear() -> tuple[bool, KeyView, list[str]]:
        async with inspect(url, prefix) as inspector:
            view = await inspector.key(await inspector.name_in_use(name, wanted), wanted, 1)
            # A mistyped key must not look as though it was cleared.
            if view.is_fresh or (outcome == "resumed" and view.paused_for is None):
                return False, view, await _similar_keys(inspector, name, wanted)
            if outcome == "reset":
                await inspector.reset(view.name, wanted)
            else:
                async with inspector.keys_to_change(view.name) as keyspace:
                    await keyspace.resume(wanted)
            return True, view, []

    is_done, view, similar = asyncio.run(clear())
    if as_json:
        print_json({"name": name, "key": encode_key(wanted), outcome: is_done, "similar": similar})
    elif is_done:
        print(printable(f"{title} is {outcome}."), flush=True)
    else:
        state = "has nothing to reset" if outcome == "reset" else "is not paused"
        advice = "Use reset to clear what its service reported." * (view.recovers_in is not None)
        print(
            printable(f"{title} {state}. {advice or (hint(similar) if similar else '')}".strip()), flush=True
        )


def _free_claim(url: str, prefix: str, name: str, wanted: Hashable, job_id: Hashable, as_json: bool) -> None:
    key, job = encode_key(wanted), encode_key(job_id)
    title = title_of(name, key)

    async def remove() -> None:
        async with inspect(url, prefix) as inspector, inspector.claims_to_change(name) as claims:
            found = await claims.read(wanted)
            if found is None:
                raise Failure(f"{title} has no claim. Use ls to see the claims.")
            if found.job_id != job_id:
                raise Failure(f"{title} is claimed by another job, {key_word(encode_key(found.job_id))}.")
            is_removed = await claims.remove(wanted, job_id, version=found.version)
            if not is_removed and await claims.read(wanted) is not None:
                raise Failure(f"{title} was claimed again, or its job started, just now. Use show to see it.")

    asyncio.run(remove())
    if as_json:
        print_json({"name": name, "key": key, "job_id": job, "released": True})
    else:
        print(printable(f"{title}: the claim of job {key_word(job)} is freed."), flush=True)


def _end_hold(
    url: str, prefix: str, name: str, wanted: Hashable, fencing_token: int, at_once: bool, as_json: bool
) -> None:
    title = title_of(name, encode_key(wanted))

    async def evict() -> bool:
        async with inspect(url, prefix) as inspector:
            # Read first, so that a wrong token writes nothing and is not mistaken for a hold that has just
            # ended.
            view = await inspector.key(await inspector.name_in_use(name, wanted), wanted, _HOLDERS_TO_SEARCH)
            is_seen = any(holder.fencing_token == fencing_token for holder in view.holders)
            may_exist = is_seen or view.holder_count > len(view.holders)
            if is_seen and not (at_once or as_json):
                print(printable(f"{title}: telling the holder, which takes up to its lease."), flush=True)
            is_evicted = False
            if may_exist:
                async with inspector.keys_to_change(view.name) as keyspace:
                    is_evicted = await keyspace.evict(wanted, fencing_token, at_once=at_once)
            if is_seen or is_evicted:
                return is_evicted
            similar = await _similar_keys(inspector, name, wanted)
            advice = hint(similar) if similar else "Use show to see its holders."
            raise Failure(f"{title} has no hold with the token {fencing_token}. {advice}")

    is_evicted = asyncio.run(evict())
    if as_json:
        print_json(
            {"name": name, "key": encode_key(wanted), "fencing_token": fencing_token, "released": is_evicted}
        )
    else:
        outcome = "is released" if is_evicted else "had already ended, and is gone"
        print(printable(f"{title}: the hold with the token {fencing_token} {outcome}."), flush=True)


async def _similar_keys(inspector: Inspector, name: str, key: Hashable) -> list[str]:
    similar = []
    for other in lookalikes(key):
        with contextlib.suppress(BackendError):  # Damage to another key is no reason to fail.
            if not (await inspector.key(name, other, 1)).is_fresh or await inspector.claim(name, other):
                similar.append(encode_key(other))
    return similar


def _summarise(damaged: list[str]) -> str:
    return damaged[0] + f" So are {len(damaged) - 1:,} more, which --json lists." * (len(damaged) > 1)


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
                    # Sleep in proportion to the work, so that a large listing does not keep the server busy.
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
