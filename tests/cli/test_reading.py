import asyncio
import json
import os
import socket

import pytest

from keyedlock import Bucket, KeyedLock, Limiter, Quota, Reservoir, Semaphore, UniqueJobs, Window
from keyedlock._remote.client.batches import shard_of
from keyedlock.commands import CommandQueue
from keyedlock.redis import RedisBackend
from keyedlock.redis._connection.scripts import redis_key
from tests.cli.helpers import on_a_cluster_too, on_its_own_server, until_waiting
from tests.support import children
from tests.support.docs import documented_rights
from tests.support.waiting import eventually

HERE = {"host": socket.gethostname(), "pid": os.getpid()}


async def test_an_empty_prefix_says_so(cli, prefix):
    assert await cli("ls") == (0, f"Nothing to list under the prefix {prefix}.\n", "")
    lists = ["names", "keys", "claims", "commands", "truncated", "damaged"]
    assert (await cli("ls", "--json")).json == {name: [] for name in lists}
    assert "Free: nothing is stored" in (await cli("show", "n", "k")).out


@on_a_cluster_too
async def test_holders_and_waiters(cli, backend, start):
    pool = Semaphore(3, name="pool", backend=backend)
    hold = await pool.acquire("k", weight=2)
    start(pool.acquire("k", weight=3, priority=5))
    await until_waiting(pool, "k", 1)
    start(pool.acquire("k", weight=2, priority=-1))
    await until_waiting(pool, "k", 2)

    shown = (await cli("show", "pool", "k", "--json")).json
    assert 0 < shown["holders"][0].pop("age") < 60
    assert all(0 < waiter.pop("waited") < 60 for waiter in shown["waiters"])
    assert shown == {
        "name": "pool",
        "key": "'k'",
        "holder_count": 1,
        "waiter_count": 2,
        "slots_used": 2,
        "slots": 3,
        "paused_for": None,
        "slowed": 0.0,
        "recovers_in": None,
        "holders": [
            {"fencing_token": hold.fencing_token, **HERE, "weight": 2, "lapsed": None, "label": None}
        ],
        "waiters": [
            {**HERE, "weight": 2, "cost": 1, "priority": -1, "lapsed": None, "label": None},
            {**HERE, "weight": 3, "cost": 1, "priority": 5, "lapsed": None, "label": None},
        ],
        "rates": [],
        "job_count": 0,
        "job_ids": [],
        "claim": None,
        "similar": [],
        "truncated": [],
    }
    listed = (await cli("ls", "--json")).json
    assert listed["names"] == [{"name": "pool", "key_count": 1, "holder_count": 1, "waiter_count": 2}]
    assert all(waiter.pop("waited") for waiter in listed["keys"][0]["waiters"])
    assert listed["keys"][0]["waiters"] == shown["waiters"]
    text = (await cli("show", "pool", "k")).out
    assert "2 of 3 slots in use" in text
    assert f"{hold.fencing_token}  live" in text
    assert f"by {HERE['host']}:{HERE['pid']}" in (await cli("ls")).out


@on_a_cluster_too
async def test_rates_pauses_and_job_ids(cli, backend, start):
    rates = Window(10, per=600), Bucket(1, per=1000, burst=9), Reservoir(50), Reservoir(7, every=900)
    limiter = Limiter(*rates, name="api", backend=backend)
    running = asyncio.Event()

    async def job():
        running.set()
        await asyncio.Event().wait()

    start(limiter.run(("a", 1), job, cost=3, job_id="j,1"))
    await running.wait()
    await limiter.pause(("a", 1), 300)

    shown = (await cli("show", "api", "('a', 1)", "--json")).json
    bucket, standing, reservoir, window = shown["rates"]
    assert (bucket["kind"], bucket["limit"]) == ("bucket", 9)
    assert 2.9 < bucket["used"] < 3
    assert (standing["left"], standing["period"], standing["fresh_in"]) == (47, None, None)
    assert (reservoir["left"], reservoir["period"]) == (4, 900)
    assert 800 < reservoir["refill_in"] < 900
    assert (window["used"], window["limit"], window["period"]) == (3, 10, 600)
    assert 200 < shown["paused_for"] < 300
    assert (shown["holder_count"], shown["job_ids"]) == (1, ["'j,1'"])
    [listed] = (await cli("ls", "--json")).json["keys"]
    assert (listed["job_ids"], len(listed["rates"])) == (["'j,1'"], 4)
    text = (await cli("ls")).out
    for words in (
        "paused for",
        "window per 600s: 3 of 10 used",
        "reservoir: 47 left",
        "refill in",
        "1 job id",
    ):
        assert words in text


async def test_a_standing_reservoir_is_listed_with_nothing_else_stored(cli, backend):
    await Limiter(Reservoir(5), name="credit", backend=backend).add("k", 10)
    [key] = (await cli("ls", "--json")).json["keys"]
    assert (key["key"], key["rates"][0]["left"]) == ("'k'", 15)


@pytest.mark.parametrize("per_call", [None, True, False])
async def test_what_a_key_has_learnt_is_listed_with_nothing_else_stored(cli, backend, per_call):
    async with Limiter(concurrency=5, name="n", backend=backend)("k") as hold:
        await (hold.back_off() if per_call is None else hold.observe(0, 3600, per_call))
    [key] = (await cli("ls", "--json")).json["keys"]
    assert min(key["slowed"], key["recovers_in"]) > 0


@on_its_own_server
async def test_a_shard_that_has_lost_data_is_not_taken_for_damaged(cli, backend, server):
    limiter = Limiter(Window(5, per=3600), name="n", backend=backend)
    await limiter.acquire("k")
    server.call("FLUSHALL")
    await limiter.pause("k", 3600)
    [kept] = server.call("KEYS", "*:kept")
    assert server.call("HEXISTS", kept, "recovery")
    listing = (await cli("ls", "--json")).json
    assert ([key["key"] for key in listing["keys"]], listing["damaged"]) == (["'k'"], [])


async def test_a_window_counts_only_what_is_still_in_it(cli, backend, server, prefix):
    limiter = Limiter(Window(10, per=600), name="api", backend=backend)
    for cost in (4, 2, 1):
        await (await limiter.acquire("k", cost=cost)).release()
    # Move the first draw back to 1970, which is quicker than waiting for it to expire.
    order = redis_key(prefix, shard_of("('api','k')"), "order")
    first = server.call("ZRANGE", order, "[w", "(x", "BYLEX")[0]
    server.call("ZREM", order, first)
    server.call("ZADD", order, 0, first[:13] + "0" * 16 + first[29:])
    [window] = (await cli("show", "api", "k", "--json")).json["rates"]
    assert (window["used"], window["limit"], window["remaining"], window["stale"]) == (3, 10, 7, False)


@on_a_cluster_too
async def test_claims_and_backlogs(cli, backend):
    jobs = UniqueJobs(name="mail", backend=backend)
    await jobs.claim("queued", "j1", ttl=500)
    queue = CommandQueue(name="builds", backend=backend)
    for _ in range(3):
        await queue.enqueue("build")
    async with jobs.running("busy", 2):
        listed = (await cli("ls", "--json")).json
        busy, queued = listed["claims"]
        assert (busy["job_id"], busy["state"], busy["runner"]["pid"]) == ("2", "running", os.getpid())
        assert (queued["job_id"], queued["state"], queued["runner"]) == ("'j1'", "claimed", None)
        assert 400 < queued["ttl_left"] < 500
        assert listed["commands"] == [{"name": "builds", "backlog": 3}]

        mail = (await cli("ls", "mail", "--json", "--limit", 1)).json
        assert (len(mail["claims"]), mail["truncated"], mail["commands"]) == (1, ["claims"], [])
        assert [key["name"] for key in mail["keys"]] == ["$unique:mail"]
        assert (await cli("ls", "builds")).out == "Commands\nQUEUE   BACKLOG\nbuilds  3\n"
        assert "by job 2, running" in (await cli("show", "mail", "busy")).out
    await queue.aclose()


@pytest.mark.parametrize("count", [400, 401])
async def test_a_shards_queues_are_listed_in_pages(cli, server, prefix, count):
    members = [part for number in range(count) for part in ("inf", f"q{number}")]
    server.call("ZADD", redis_key(prefix, 0, "commands"), *members)
    assert len((await cli("ls", "--json", "--limit", 1000)).json["commands"]) == count


async def hold_for_ever(url, prefix):
    hold = await KeyedLock(name="n", backend=RedisBackend(url, prefix=prefix, lease=1)).acquire("k")
    children.send(hold.fencing_token)
    await children.receive()


async def test_a_dead_holder_is_marked_and_stays_until_it_is_released(cli, backend, spawn, server, prefix):
    await KeyedLock(name="n", backend=backend).status("k")  # Its long lease keeps the shard from expiring.
    child = spawn(hold_for_ever, server.url, prefix)
    token = await child.receive()
    child.kill()

    async def is_marked():
        return "lease ran out" in (await cli("ls")).out

    await eventually(is_marked, interval=0.2)
    [holder] = (await cli("show", "n", "k", "--json")).json["holders"]
    assert (holder["pid"], holder["lapsed"]) == (child.pid, "lease")
    assert "had already ended" in (await cli("release", "n", "k", "--fencing-token", token)).out
    assert (await cli("ls", "--json")).json["keys"] == []


@on_its_own_server
async def test_the_documented_rights_are_enough_and_reading_writes_nothing(cli, backend, server, prefix):
    reading = documented_rights("The inspector", prefix).split()
    releasing = documented_rights("Locks, semaphores and limiters", prefix).split()
    server.call("ACL", "SETUSER", "reader", "on", ">pw", *reading)
    server.call("ACL", "SETUSER", "operator", "on", ">pw", *reading, *releasing)
    limiter = Limiter(Window(5, per=60), Reservoir(5), name="n", backend=backend)
    hold = await limiter.acquire("k")
    await UniqueJobs(name="n", backend=backend).claim("k", "job")
    queue = CommandQueue(name="n", backend=backend)
    await queue.enqueue("build")
    await queue.aclose()
    release = "release", "n", "k", "--fencing-token", hold.fencing_token, "--now"

    writes = server.call("INFO", "persistence")["rdb_changes_since_last_save"]
    as_reader = "--json", "--url", server.url_for("reader", "pw")
    listed = (await cli("ls", *as_reader)).json
    assert [len(listed[part]) for part in ("keys", "claims", "commands")] == [1, 1, 1]
    assert (await cli("show", "n", "k", *as_reader)).json["claim"]["job_id"] == "'job'"
    assert "permission" in (await cli(*release, *as_reader)).complaint(1)
    assert (await cli("ls")).status == (await cli("show", "n", "k")).status == 0
    (await cli("release", "n", "k", "--fencing-token", 1)).complaint(1)
    assert server.call("INFO", "persistence")["rdb_changes_since_last_save"] == writes

    assert (await cli(*release, "--json", "--url", server.url_for("operator", "pw"))).json["released"]
    server.call("ACL", "SETUSER", "reader", "-hget")
    assert "refused" in (await cli("ls", *as_reader)).complaint(1)


async def test_a_long_listing_is_cut_and_starts_with_the_busiest_key(cli, backend, start):
    lock = KeyedLock(name="n", backend=backend)
    holds = await asyncio.gather(*(lock.acquire(key) for key in range(5000)))
    start(lock.acquire(4321))
    await until_waiting(lock, 4321, 1)
    listed = (await cli("ls", "--json", "--limit", 3)).json
    assert [key["key"] for key in listed["keys"]] == ["4321", "0", "1"]
    assert (listed["names"][0]["key_count"], listed["truncated"]) == (len(holds), ["keys"])
    assert "Cut: there are more than 100 keys" in (await cli("ls")).out
    listed = (await cli("ls", "--json", "--limit", 5000)).json
    assert (len({key["key"] for key in listed["keys"]}), listed["truncated"]) == (5000, [])


async def test_a_crowded_key_is_read_in_pages(cli, backend, start):
    pool = Semaphore(1100, name="n", backend=backend)
    holds = await asyncio.gather(*(pool.acquire("k") for _ in range(1100)))
    for priority in range(250):
        start(pool.acquire("k", priority=priority))
    await until_waiting(pool, "k", 250)
    shown = (await cli("show", "n", "k", "--json", "--limit", 2000)).json
    assert [each["fencing_token"] for each in shown["holders"]] == [hold.fencing_token for hold in holds]
    assert [each["priority"] for each in shown["waiters"]] == list(range(250))
    shown = (await cli("show", "n", "k", "--json", "--limit", 300)).json
    assert (len(shown["holders"]), shown["truncated"]) == (300, ["holders"])
    assert "Holders: 1,100 (cut to 100;" in (await cli("show", "n", "k")).out
    # Holders are indexed by the text of their numbers, so this one is past the first thousand.
    assert (await cli("release", "n", "k", "--fencing-token", holds[997].fencing_token)).status == 0
    await eventually(lambda: holds[997].lost)


@pytest.mark.parametrize("record", [b"\xc1", b"\x01", b"\x81\xa7holders\xa1x"])
async def test_a_damaged_record_is_named_and_the_rest_is_listed(cli, backend, server, prefix, record):
    hold = await KeyedLock(name="n", backend=backend).acquire("good")
    server.call("HSET", redis_key(prefix, shard_of("('n','bad')"), "state"), "k('n','bad')", record)
    complaint = "keyedlock: The stored record of ('n','bad') is damaged."
    status, out, err = await cli("ls", "--json")
    assert (status, err) == (1, complaint + "\n")
    assert [key["holders"][0]["fencing_token"] for key in json.loads(out)["keys"]] == [hold.fencing_token]
    assert (await cli("show", "n", "bad")).complaint(1) == complaint


async def test_a_damaged_ticket_or_claim_is_named(cli, backend, server, prefix, caplog):
    caplog.set_level("ERROR", "keyedlock")  # What `ls` finds must not depend on what is logged.
    hold = await KeyedLock(name="n", backend=backend).acquire("k")
    await UniqueJobs(name="n", backend=backend).claim("c", "job")
    state = redis_key(prefix, shard_of("('n','k')"), "state")
    [ticket] = [field for field in server.call("HKEYS", state) if field.startswith("t")]
    [claims] = server.call("KEYS", f"{prefix}:*:claims")
    with server.client() as client:
        sound = client.hget(state, ticket)
        client.hset(state, ticket, b"\x80")
        client.hset(claims, client.hkeys(claims)[0], "nonsense")
        status, out, err = await cli("ls", "--json")
        assert (status, len(json.loads(out)["damaged"]), err.count("\n")) == (1, 2, 1)
        assert "damaged" in (await cli("show", "n", "c")).complaint(1)
        assert "damaged" in (await cli("release", "n", "k", "--fencing-token", hold.fencing_token)).complaint(
            1
        )
        client.hset(state, ticket, sound)


async def test_a_quota_is_shown_in_the_terms_of_usage(cli, backend):
    limiter = Limiter(Quota(1000, "month", "Europe/Paris"), name="plan", backend=backend)
    await (await limiter.acquire("k", cost=300)).release()
    [usage], [shown] = (
        (await limiter.usage("k")).rates,
        (await cli("show", "plan", "k", "--json")).json["rates"],
    )
    assert (shown["kind"], shown["limit"], shown["remaining"]) == ("quota", usage.limit, usage.remaining)
    assert shown["resets_in"] == pytest.approx(usage.resets_in, abs=30)
    assert "quota: 700 of 1,000 remaining, resets in" in (await cli("show", "plan", "k")).out
