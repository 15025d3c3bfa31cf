"""What takes a real process: signals, pipes, a terminal and a missing extra."""

import asyncio
import contextlib
import json
import os
import pty
import re
import signal
from uuid import UUID

import pytest

from keyedlock import KeyedLock, Limiter, Window
from tests.cli.helpers import on_its_own_server


@on_its_own_server
async def test_a_watch_follows_changes_through_an_outage_until_ctrl_c(launch, server, backend):
    watch = launch("ls", "--watch", "--json")
    assert json.loads(await asyncio.to_thread(watch.stdout.readline))["keys"] == []
    server.kill()
    assert "is not available" in await asyncio.to_thread(watch.stderr.readline)
    server.restart()
    await KeyedLock(name="n", backend=backend).acquire("k")
    while not json.loads(await asyncio.to_thread(watch.stdout.readline))["keys"]:
        pass
    watch.send_signal(signal.SIGINT)
    assert await asyncio.to_thread(watch.wait) == 130
    assert all(line.startswith("keyedlock: ") for line in watch.stderr)


@pytest.mark.parametrize("arguments", [["ls"], ["ls", "--watch", "--json"]])
def test_a_closed_pipe_ends_it_quietly(launch, arguments):
    command = launch(*arguments)
    command.stdout.close()
    assert (command.stderr.read(), command.wait()) == ("", 1)


async def test_a_terminal_of_80_columns_keeps_keys_whole(launch, backend):
    limiter = Limiter(Window(500_000, per=86_400), name="api", backend=backend)
    holds = [await limiter.acquire(key) for key in ("short", UUID(int=7))]
    ours, theirs = pty.openpty()
    command = launch("ls", stdout=theirs)
    os.close(theirs)
    written = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # Linux's end of file.
        while part := await asyncio.to_thread(terminal.read, 4096):
            written += part
    assert command.wait() == 0
    lines = re.sub(r"\x1b\[\d+m", "", written.decode()).splitlines()
    assert max(map(len, lines)) <= 80
    assert f'"{UUID(int=7)!r}"' in lines
    assert re.fullmatch(r"short +1 +0 +held .*", lines[2])
    assert not any(hold.lost for hold in holds)


async def test_a_watch_on_a_terminal_says_what_does_not_fit_and_gives_the_screen_back(launch, backend):
    lock = KeyedLock(name="n", backend=backend)
    await asyncio.gather(*(lock.acquire(key) for key in range(90)))
    ours, theirs = pty.openpty()
    watch = launch("ls", "--watch", stdout=theirs)
    os.close(theirs)
    written = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while b"90 keys" not in written:
            written += await asyncio.to_thread(terminal.read, 4096)
        watch.send_signal(signal.SIGINT)
        while part := await asyncio.to_thread(terminal.read, 4096):
            written += part
    assert (watch.wait(), watch.stderr.read()) == (130, "")
    assert b"Cut to fit the window" in written
    assert b"\x1b[?1049l" in written


@pytest.mark.parametrize("missing", ["redis", "rich", "typer"])
def test_without_the_extra_it_is_named(launch, missing):
    program = f"import sys; sys.modules[{missing!r}] = None; from keyedlock.cli import main; main()"
    command = launch("ls", program=["-c", program])
    [line] = command.stderr.readlines()
    assert 'needs the extra "cli"' in line
    assert command.wait() == 1
