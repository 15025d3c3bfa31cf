"""`shortcut.lua` leaves no trace: with it and without it, the same batches get the same replies and data."""

import json
from random import Random

import pytest

from keyedlock import Window
from keyedlock._api.rates import by_state_id
from keyedlock._api.terms import Limits, Terms
from keyedlock.redis._queues.codec import BATCH_SCRIPT, encode_terms, queue_keys
from tests.support.redis_servers import RedisServer

SECOND = 1_000_000
LEASE = 6 * SECOND
# Far enough ahead that Redis, which expires keys by its own clock, drops nothing.
EPOCH = 4_000_000_000 * SECOND

TERMS = [
    encode_terms(terms)
    for terms in (
        Terms(Limits(1, {}, None)),
        Terms(Limits(3, {}, None), weight=2),
        Terms(Limits(3, {}, None), wait=False),
        Terms(Limits(1, {}, 1)),
        Terms(Limits(1, {}, None), label='"weight":2,"max_hold":1,"kind"'),
        Terms(Limits(None, by_state_id([Window(2, per=1)]), None)),
    )
]

# MessagePack keeps a table's fields in no fixed order, so this sorts them.
DUMP = """
local function show(value)
  if type(value) ~= "table" then
    return type(value) == "number" and string.format("%.17g", value) or tostring(value)
  end
  local parts = {}
  for name, each in pairs(value) do
    parts[#parts + 1] = name .. "=" .. show(each)
  end
  table.sort(parts)
  return "{" .. table.concat(parts, " ") .. "}"
end
local dump, state = {}, redis.call("HGETALL", KEYS[1])
for i = 1, #state, 2 do
  dump[state[i]] = cmsgpack.unpack(state[i + 1])
end
for i = 2, 4 do
  dump[i] = redis.call("ZRANGE", KEYS[i], 0, -1, "WITHSCORES")
end
dump.kept = redis.call("HGETALL", KEYS[5])
for i = 1, 5 do
  dump["expiry" .. i] = redis.call("PEXPIRETIME", KEYS[i])
end
return show(dump)
"""


@pytest.fixture(scope="module")
def client():
    with RedisServer() as server, server.client() as client:
        yield client


def variant(client, *change):
    """Return the script with one text changed for another, on a clock that is its last argument."""
    source = BATCH_SCRIPT.source("usual")
    for old, new in change, ('redis.call("TIME")', "{ 0, ARGV[#ARGV] }"):
        assert source.count(old) == 1
        source = source.replace(old, new)
    return client.register_script(source)


class Process:
    """Makes up one session's batches: mostly sound, and now and then repeated, skipped or late."""

    def __init__(self, random, name):
        self._random, self._name = random, name
        self._sessions = self._tickets = 0
        self._start_over()

    def next_request(self, now):
        random = self._random
        operations = [self._operation() for _ in range(random.choice([0, 1, 1, 1, 2, 5]))]
        number = max(1, self._confirmed + random.choices([1, 0, 2], [300, 6, 1])[0])
        deadline = now - 1 if random.random() < 0.02 else now + LEASE
        waiting = sum(operation[0] == "enter" for operation in operations) + (random.random() < 0.05)
        self._sent = number
        values = [value for operation in operations for value in operation]
        return json.dumps([self._id, number, deadline, LEASE, waiting, False, values, "owner", "channel"])

    def on_reply(self, reply):
        if reply.startswith("gone"):
            self._start_over()
        elif reply.startswith("ok"):
            self._confirmed = self._sent

    def _start_over(self):
        self._sessions += 1
        self._id, self._confirmed, self._open = f"{self._name}.0.{self._sessions}", 0, []

    def _operation(self):
        random = self._random
        key = f"('n',{random.randrange(8)})"
        if random.random() < 0.01:
            return ["abandon", "0", "", [f"{random.choice('ab')}.0.{self._sessions}"]]
        if self._open and random.random() < 0.03:
            return ["pause", "0", self._open[0][1], [SECOND]]
        if random.random() < len(self._open) / 2:
            return ["leave", *self._open.pop(random.randrange(len(self._open))), random.random() < 0.9]
        self._tickets += 1
        self._open.append((str(self._tickets), key))
        return ["enter", *self._open[-1], 2 + random.choices(range(len(TERMS)), [10, 4, 2, 3, 2, 1])[0]]


@pytest.mark.parametrize("seed", range(4))
def test_the_shortcut_changes_nothing(client, seed):
    client.flushall()
    with_shortcut = variant(client, 'return "ok " .. now_text', 'return "quick ok " .. now_text')
    without = variant(client, "ok and answer", "false")
    dump = client.register_script(DUMP)
    ours, theirs = queue_keys("with", 0), queue_keys("without", 0)
    random, now, quick = Random(seed), EPOCH, 0
    processes = [Process(random, name) for name in "ab"]
    for _ in range(800):
        now += random.choices([0, -5, 1_000, SECOND // 2, LEASE], [30, 5, 100, 10, 1])[0]
        process = random.choice(processes)
        arguments = [process.next_request(now), *TERMS, now]
        reply = with_shortcut(ours, arguments).decode()
        quick += reply.startswith("quick ")
        reply = reply.removeprefix("quick ")
        assert reply == without(theirs, arguments).decode(), arguments[0]
        assert dump(ours) == dump(theirs), arguments[0]
        process.on_reply(reply)
    assert quick > 100
