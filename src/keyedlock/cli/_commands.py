"""The `keyedlock commands` group: a command queue from the command line."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Hashable
from typing import Annotated, Any, cast, get_args

import typer
from rich.console import Console
from rich.text import Text

from keyedlock._api.keys import backend_name
from keyedlock._api.portable import encode_key
from keyedlock.cli._errors import Failure, UsageError, printable
from keyedlock.cli._options import Json, Limit, RedisPrefix, Url, check_redis_target, print_json
from keyedlock.cli._reports import cut_line, duration, line, new_console, print_lines, table
from keyedlock.cli._words import key_word, name_word, read_key, read_name, refuse_url
from keyedlock.commands._command import info_of
from keyedlock.commands._store import CommandStore, Details, Search, State
from keyedlock.redis._commands.finder import Finder, list_backlogs
from keyedlock.redis._commands.layout import QueueLayout
from keyedlock.redis._commands.store import RedisCommandStore
from keyedlock.redis._inspect import open_link

app = typer.Typer(help="List, show, retry and cancel a CommandQueue's commands.", rich_markup_mode=None)

Queue = Annotated[str, typer.Argument(metavar="NAME", help="The name= of a CommandQueue.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="The command's id.")]

_STATES = get_args(State)
_LONGEST_ERROR = 100
_COLUMNS = ["ID", "STATE", "TYPE", "KEY", "ATTEMPT", "AGE", "DUE IN", "WAITS FOR", "ERROR"]


@app.command()
def ls(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="List this queue's commands.")] = None,
    state: Annotated[
        str | None, typer.Option("--state", metavar="STATE", help=", ".join(_STATES) + ".")
    ] = None,
    command_type: Annotated[
        str | None, typer.Option("--type", metavar="TYPE", help="Only this type.")
    ] = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="Only this key, as ls prints it.")
    ] = None,
    limit: Limit = 100,
    url: Url = "",
    prefix: RedisPrefix = "keyedlock",
    as_json: Json = False,
) -> None:
    """List the queues with each backlog and its age, or one queue's commands, oldest first."""
    check_redis_target(url, prefix)
    if state is not None and state not in _STATES:
        raise UsageError(f"--state must be one of {', '.join(_STATES)}.")
    search = Search(
        cast(State | None, state), command_type, None if key is None else encode_key(read_key(key))
    )
    if name is None and search != Search():
        raise UsageError("--state, --type and --key need a queue's NAME.")
    report = asyncio.run(_list(url, prefix, None if name is None else _queue_name(name), search, limit))
    if as_json:
        print_json(report)
    else:
        console = new_console()
        print_lines(console, _listing_lines(console, report, prefix, limit))


@app.command()
def show(
    name: Queue, command_id: Id, url: Url = "", prefix: RedisPrefix = "keyedlock", as_json: Json = False
) -> None:
    """Show a command's state, error and parameters."""
    check_redis_target(url, prefix)
    refuse_url("ID", command_id)
    report = asyncio.run(read_command(url, prefix, read_name(name), command_id))
    if report is None:
        raise _unknown(name, command_id)
    if as_json:
        print_json(report)
    else:
        print_lines(new_console(), command_lines(report))


@app.command()
def retry(
    name: Queue, command_id: Id, url: Url = "", prefix: RedisPrefix = "keyedlock", as_json: Json = False
) -> None:
    """Queue a failed or cancelled command again."""
    check_redis_target(url, prefix)
    refuse_url("ID", command_id)

    async def add_again() -> None:
        async with _store(url, prefix, _queue_name(name)) as store:
            admission = await store.add_again(command_id, None)
        if admission is None:
            raise _unknown(name, command_id)
        if admission == "stripped":
            raise Failure(f"{_title(name, command_id)} cannot be retried, as its parameters were not kept.")
        if admission != "accepted":
            raise Failure(f"{_title(name, command_id)} is not failed or cancelled, so it is left as it is.")

    asyncio.run(add_again())
    _confirm(name, command_id, "queued", as_json)


@app.command()
def cancel(
    name: Queue, command_id: Id, url: Url = "", prefix: RedisPrefix = "keyedlock", as_json: Json = False
) -> None:
    """Cancel a command, and its handler if that is running."""
    check_redis_target(url, prefix)
    refuse_url("ID", command_id)

    async def end() -> State | None:
        async with _store(url, prefix, _queue_name(name)) as store:
            return await store.cancel(command_id)

    state = asyncio.run(end())
    if state is None:
        raise _unknown(name, command_id)
    if state != "cancelled":
        raise Failure(f"{_title(name, command_id)} has already {state}.")
    _confirm(name, command_id, state, as_json)


async def read_command(url: str, prefix: str, name: str, command_id: Hashable) -> dict[str, Any] | None:
    """Return a command's JSON, if there is one. `name` is as a backend sees it."""
    async with _store(url, prefix, name.removeprefix("$"), is_read_only=True) as store:
        details = await store.details(str(command_id))
    return None if details is None else _report(name, details)


def command_lines(report: dict[str, Any]) -> list[Text]:
    facts = {
        "state": report["state"],
        "type": report["type"],
        "key": report["key"] and key_word(report["key"]),
        "attempt": report["attempt"],
        "age": _age(report["age"]),
        "due in": None if report["due_in"] is None else duration(report["due_in"]),
        "waits for": _obstacle(report),
        "error": report["error"],
        "params": None if report["params"] is None else json.dumps(report["params"]),
    }
    title = line(f"{name_word(report['name'])}: command {report['id']}", "bold")
    return [title, *(line(f"{fact:<9} {value}") for fact, value in facts.items() if value is not None)]


@contextlib.asynccontextmanager
async def _store(
    url: str, prefix: str, name: str, *, is_read_only: bool = False
) -> AsyncIterator[CommandStore]:
    async with open_link(url, prefix, is_read_only=is_read_only) as link:
        yield RedisCommandStore(lambda: link, prefix, name)


async def _list(url: str, prefix: str, only: str | None, search: Search, limit: int) -> dict[str, Any]:
    async with open_link(url, prefix, is_read_only=True) as link:

        def finder(name: str) -> Finder:
            return Finder(lambda: link, QueueLayout(prefix, name))

        backlogs = [each for each in (await list_backlogs(link, prefix)).items() if only in (None, each[0])]
        queues = [
            {"name": backend_name(name), "backlog": backlog, "oldest_age": await finder(name).oldest_age()}
            for name, backlog in sorted(backlogs, key=lambda each: -each[1])[:limit]
        ]
        commands: list[dict[str, Any]] = []
        truncated = ["queues"] * (len(backlogs) > limit)
        if only is not None:
            async for details in finder(only).find(search):
                if len(commands) == limit:
                    truncated.append("commands")
                    break
                commands.append(_report(backend_name(only), details))
    return {"queues": queues, "commands": commands, "truncated": truncated}


def _listing_lines(console: Console, report: dict[str, Any], prefix: str, limit: int) -> list[Text]:
    if not report["queues"] and not report["commands"]:
        return [line(f"No commands to list under the prefix {prefix}.")]
    rows = [
        [name_word(each["name"]), f"{each['backlog']:,}", _age(each["oldest_age"])]
        for each in report["queues"]
    ]
    lines = [*table(console, ["QUEUE", "BACKLOG", "OLDEST"], rows)]
    if rows := [*map(_row, report["commands"])]:
        lines += [line(), *table(console, _COLUMNS, rows)]
    for cut in report["truncated"]:
        lines += [line(), cut_line(cut, limit)]
    return lines


def _row(command: dict[str, Any]) -> list[str]:
    error = command["error"] or ""
    return [
        command["id"],
        command["state"],
        command["type"],
        key_word(command["key"]) if command["key"] else "-",
        str(command["attempt"]),
        _age(command["age"]),
        _age(command["due_in"]),
        _obstacle(command) or "-",
        error[:_LONGEST_ERROR] + "..." * (len(error) > _LONGEST_ERROR),
    ]


def _report(name: str, details: Details) -> dict[str, Any]:
    info = info_of(details)
    fields = "id", "type", "state", "attempt", "age", "due_in", "error", "params"
    plain = {field: getattr(info, field) for field in fields}
    return {
        "name": name,
        "key": details.key,
        **plain,
        "waits_for": _waits_for(details),
        "behind": details.behind,
    }


def _waits_for(details: Details) -> str | None:
    if details.state != "queued":
        return None
    if details.behind is not None:
        return "key"
    if details.due_in is None:
        return "worker"
    return "delay" if details.failure is None else "retry"


def _obstacle(report: dict[str, Any]) -> str | None:
    return report["waits_for"] if report["behind"] is None else f"command {report['behind']}"


def _age(seconds: float | None) -> str:
    return "-" if seconds is None else duration(seconds)


def _queue_name(word: str) -> str:
    return read_name(word).removeprefix("$")


def _title(name: str, command_id: str) -> str:
    return f"{name_word(read_name(name))}: command {command_id}"


def _unknown(name: str, command_id: str) -> Failure:
    return Failure(f"{_title(name, command_id)} was never enqueued, or its retention has passed.")


def _confirm(name: str, command_id: str, state: State, as_json: bool) -> None:
    if as_json:
        print_json({"name": read_name(name), "id": command_id, "state": state})
    else:
        print(printable(f"{_title(name, command_id)} is {state}."), flush=True)
