import shlex
import sys

import pytest

from keyedlock import KeyedLock
from tests.cli.helpers import on_its_own_server
from tests.support.redis_servers import HOST, reserved_port

SECRET = "hunter2"
URL = f"redis://:{SECRET}@{HOST}"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ls", "--url", ""], "KEYEDLOCK_URL"),
        (["ls", "--url", f"http://:{SECRET}@{HOST}"], "Cannot use that URL"),
        (["ls", "--url", f"redis://:{SECRET}/x@{HOST}"], "Cannot use that URL"),
        (["ls", "--prefix", "a b"], "--prefix must be"),
        (["ls", "--limit", 0], "--limit"),
        (["ls", "--limit", URL], "--limit"),
        (["ls", "n", URL], "extra argument"),
        (["ls", "n", f"me:{SECRET}@{HOST}"], "extra argument"),
        (["ls", "n", f"redis://{HOST}?password={SECRET}"], "extra argument"),
        ([URL], "No such command"),
        (["ls", URL], "with --url"),
        (["show", URL, "k"], "with --url"),
        (["show", "n", URL], "with --url"),
        (["release", "n", URL, "--fencing-token", 1], "with --url"),
        (["ls", "--prefix", URL], "with --url"),
        (["ls", "--url", f"{URL}?nonsense=1"], "options in its query"),
        (["--url", URL, "ls"], "Options go after the command"),
        ([f"--url={URL}", "ls"], "Options go after the command"),
        (["show", "n"], "KEY"),
        (["show", "n", f"--ulr={URL}"], "No such option: --ulr."),
        (["show", "n", ""], "KEY is empty"),
        (["show", "", "k"], "NAME is empty"),
        (["show", "n", "(1.5,)"], "Cannot read the key"),
        (["show", "n", "UUID('x')"], "Cannot read the key"),
        (["show", "n", "(" * 5000], "Cannot read the key"),
        (["show", "n", "x" * 5000], "4096 characters"),
        (["release", "n", "k"], "--fencing-token"),
        (["release", "n", "k", "--fencing-token", "x"], "--fencing-token"),
    ],
)
async def test_a_wrong_argument_gets_one_line(cli, arguments, words):
    complaint = (await cli(*arguments)).complaint(2)
    assert words in complaint
    assert SECRET not in complaint


async def test_nothing_listening(cli):
    with reserved_port() as port:
        for arguments in (["ls"], ["ls", "--watch", "--json"], ["show", "n", "k"]):
            complaint = (await cli(*arguments, "--url", f"{URL}:{port}")).complaint(1)
            assert f"{HOST}:{port} is not available" in complaint
            assert SECRET not in complaint


@on_its_own_server
async def test_a_wrong_or_missing_password(cli, server):
    server.call("CONFIG", "SET", "requirepass", "right")
    for url in (server.url, server.url_for("", SECRET)):
        complaint = (await cli("ls", "--url", url)).complaint(1)
        assert "refused" in complaint
        assert SECRET not in complaint
    assert (await cli("ls", "--url", server.url_for("", "right"))).status == 0


@on_its_own_server
async def test_a_server_that_does_not_answer(cli, server, monkeypatch):
    monkeypatch.setattr("keyedlock.redis._inspect.TIMEOUT", 0.1)
    server.suspend()
    assert "is not available" in (await cli("ls")).complaint(1)


async def test_an_unknown_name_is_not_taken_for_an_empty_prefix(cli, prefix):
    assert (await cli("ls", "odrers")).out == f"Nothing to list for odrers under the prefix {prefix}.\n"


async def test_a_name_or_key_that_is_a_redis_url_is_listed_as_it_must_be_typed(cli, backend):
    async with KeyedLock(name="redis://a", backend=backend)("redis://b"):
        title, _, row = (await cli("ls")).out.splitlines()
        words = shlex.split(f"{title.rpartition(': ')[0]} {row.split()[0]}")
        assert (await cli("show", *words, "--json")).json["holder_count"] == 1


@pytest.mark.parametrize(("stream", "arguments", "status"), [("stdout", [], 0), ("stderr", [""], 2)])
async def test_a_closed_stream(cli, monkeypatch, stream, arguments, status):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        assert await cli("ls", *arguments) == (status, "", "")


@pytest.mark.parametrize("arguments", [[], ["-h"], ["--help"]])
async def test_the_help(cli, arguments):
    status, out, _ = await cli(*arguments)
    assert status == 0
    assert "release" in out
