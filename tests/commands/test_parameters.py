"""Where a command's parameters, and a key that may be a secret, must not stay or show."""

import pytest

from keyedlock.commands import CommandFailed
from tests.commands.support import Gate, found, key_of
from tests.support.waiting import PATIENCE

TOKEN = "sk-live-" + "secret" * 6 + "-end"


async def test_a_replaced_command_keeps_no_parameters_and_cannot_be_retried(replica):
    queue = replica()
    for command_id in "abc":
        await queue.enqueue("job", command_id, id=command_id, key="k", replace=True)
    await queue.cancel("c")
    assert {each.id: each.params for each in await found(queue)} == {"a": None, "b": None, "c": "c"}
    with pytest.raises(ValueError, match="not kept"):
        await queue.retry("a")
    assert await queue.retry("c")


async def test_redis_does_not_store_a_replaced_commands_parameters(on_redis, redis_server, prefix):
    queue = on_redis()
    for command_id in "ab":
        await queue.enqueue("job", "x" * 50_000, id=command_id, key="k", replace=True)
    assert redis_server.call("MEMORY", "USAGE", key_of(prefix, "record:a")) < 5000


async def test_no_repr_shows_parameters_or_a_long_key(replica, serve):
    queue = replica()
    gate = Gate(queue)
    await queue.enqueue("job", {"password": "secret"}, id="a", key=TOKEN)
    serve(queue)
    await gate.has_started()
    for each in (gate.started[0], await queue.info("a")):
        assert (each.params, each.key) == ({"password": "secret"}, TOKEN)
        assert "secret" not in repr(each)
        assert "id='a'" in repr(each)
        assert "key='sk-live-...-end'" in repr(each)


async def test_a_deadlock_does_not_show_a_long_key(replica, serve):
    queue = replica()
    queue.handler("job")(lambda command: queue.result("b"))
    for command_id, command_type in [("a", "job"), ("b", "other")]:
        await queue.enqueue(command_type, id=command_id, key=TOKEN)
    serve(queue)
    with pytest.raises(CommandFailed, match=r"Deadlock.*on the key 'sk-live-\.\.\.-end'"):
        await queue.result("a", PATIENCE)
