"""A rolling deploy: processes of the release and of this checkout, on one server."""

import asyncio
import json

from tests.release import programs
from tests.support.children import run_together

SHORT_LEASE = 1


async def test_holders_exclude_each_other_and_tokens_rise(sides, tmp_path):
    file = tmp_path / "count"
    file.write_text(json.dumps({"count": 0, "token": 0}))
    await run_together(*(side.start(programs.count_in_a_file, str(file), 20) for side in sides))
    assert json.loads(file.read_text())["count"] == 2 * 3 * 20


async def test_every_kind_of_key_means_the_same(sides):
    holder = sides[0].start(programs.hold_every_kind_of_key)
    tokens = await holder.receive()
    heir = sides[1].start(programs.take_every_kind_of_key)
    assert await heir.receive() == tokens
    holder.send("leave")
    assert all(later > earlier for earlier, later in zip(tokens, await heir.result(), strict=True))


async def test_waiters_go_by_priority_and_then_arrival(sides):
    holder = sides[0].start(programs.hold)
    queuers = [side.start(programs.queue_when_told) for side in sides]
    await holder.receive()
    for arrival, priority in enumerate([0, 0, 0, -1, -1, 0]):
        queuers[arrival % 2].send(priority)
        assert await queuers[arrival % 2].receive() == arrival + 1
    for child in (*queuers, holder):
        child.send(None)
    tokens = [await queuer.result() for queuer in queuers]
    assert sorted(range(6), key=lambda arrival: tokens[arrival % 2][arrival // 2]) == [3, 4, 0, 1, 2, 5]


async def test_weights_add_up(sides):
    await sides[0].start(programs.hold, 5, 3).receive()
    assert await sides[1].run(programs.try_weights, 5, [3, 2, 1]) == [False, True, False]


async def test_a_live_holder_is_kept_and_a_dead_one_is_reaped(sides):
    holder = sides[0].start(programs.hold, lease=SHORT_LEASE)
    token = await holder.receive()
    heir = sides[1].start(programs.queue_when_told)
    heir.send(0)
    await heir.receive()
    heir.send(None)
    await asyncio.sleep(1.5 * SHORT_LEASE)
    assert heir.alive
    holder.kill()
    assert await heir.result() > [token]


async def test_max_hold_ends_a_hold(sides):
    holder = sides[0].start(programs.hold, 1, 1, 1)
    token = await holder.receive()
    holder.suspend()
    assert await sides[1].start(programs.hold).receive() > token
    holder.resume()
    assert await holder.result() == "lost"


async def test_each_rate_and_a_pause_carry_over(sides):
    await sides[0].run(programs.spend_settle_and_pause)
    assert await sides[1].run(programs.spend_what_is_left) == dict.fromkeys(programs.RATES, 4)


async def test_a_window_is_exact_when_both_spend_at_once(sides):
    assert sum(await run_together(*(side.start(programs.race_for_a_window, 150) for side in sides))) == 150


async def test_filling_a_reservoir_wakes_a_waiter(sides):
    waiter = sides[0].start(programs.wait_for_a_reservoir)
    await sides[1].run(programs.fill_a_reservoir)
    assert await waiter.result() == "admitted"


async def test_a_job_id_is_refused_while_it_runs(sides):
    await sides[0].start(programs.run_with_a_job_id).receive()
    assert await sides[1].run(programs.run_with_a_job_id) == "duplicate"


async def test_claims_are_honoured_run_and_reaped(sides):
    first, second = sides
    await first.run(programs.claim, ["run", "a"], ["orphan", 2])
    job = second.start(programs.run_a_job, "run", "a")
    assert await second.run(programs.claim, ["run", "b"], ["orphan", "b"], ["new", "b"]) == ["a", 2, "b"]
    await job.receive()
    assert sorted(await first.run(programs.reap_all)) == [["new", "b"], ["orphan", 2]]
    job.send("finish")
    await job.result()
    assert await first.run(programs.claim, ["run", "c"], ["orphan", "c"]) == ["c", "c"]


async def test_the_inspector_reads_and_releases_what_the_other_stored(sides):
    writer, reader = sides
    holder = writer.start(programs.hold, lease=3)
    await asyncio.gather(
        writer.run(programs.spend_settle_and_pause),
        writer.run(programs.claim, ["k", "a"]),
    )
    token = await holder.receive()

    listing = await reader.inspect("ls")
    keys = {(key["name"], key["key"]): key for key in listing["keys"]}
    assert listing["damaged"] == []
    assert [(each["fencing_token"], each["pid"]) for each in keys["n", "'k'"]["holders"]] == [
        (token, holder.pid)
    ]
    assert keys["window", "'k'"]["rates"][0]["used"] == 6
    assert keys["reservoir", "'k'"]["rates"][0]["left"] == 4
    assert keys["bucket", "'paused'"]["paused_for"] > 500
    assert [(claim["key"], claim["job_id"]) for claim in listing["claims"]] == [("'k'", "'a'")]

    assert (await reader.inspect("release", "n", "k", "--fencing-token", str(token)))["released"]
    assert await holder.result() == "lost"
