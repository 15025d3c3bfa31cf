"""How a store keeps what a key has learnt. Other releases read these texts, so they must never change.

Each check takes `sql`, which runs a statement, and what the names of the tables start with.
"""

import json

from keyedlock import Limiter

# All of it is in force until the year 2200.
STATE = (
    '{"used":2,"last_place":2,"tally":[1,5],"learnt":{'
    '"calls":{"left":8.0,"at":7258118400.0,"ends_at":7258118430.0,"token":11,"refill":0.0},'
    '"cost":{"left":45.0,"at":7258118401.0,"ends_at":7258118460.0,"token":12,"refill":2.5},'
    '"slowdown":{"low":0.125,"since":7258118402.0,"span":10.0,"token":13,"next_start":7258118402.5,'
    '"starts":3,"discount":0.75}}}'
)
FIRST_HOLDER = '{"limits":{"slots":8,"rates":{},"max_hold":null}}'
SECOND_HOLDER = '{"limits":{"slots":8,"rates":{},"max_hold":null},"cost":5,"tally":[1,5]}'
KEY_ID = "2ed8704bcaf829d8599fc8b8cbfd8050"
ROWS = {
    "sessions": "(5, 's.5.6', 'host:1', 'channel', 7258118415000000, false, 6, '', '')",
    "keys": f"('{KEY_ID}', 5, '(''learning'',''k'')', 2, 0, 0, '{STATE}', NULL)",
    "tickets": f"('s.5.6', '1', '{KEY_ID}', true, {2**62}, 1, '{FIRST_HOLDER}', 11, 11), "
    f"('s.5.6', '2', '{KEY_ID}', true, {2**62}, 2, '{SECOND_HOLDER}', 12, 12)",
}


async def check_that_it_is_read(backend, sql, prefix):
    limiter = Limiter(concurrency=8, name="learning", backend=backend)
    await limiter.status("k")
    for table, rows in ROWS.items():
        sql(f"INSERT INTO {prefix}{table} VALUES {rows}")
    assert (await limiter.usage("k")).slowed == 0.875
    assert len((await limiter.status("k")).holders) == 2
    assert await limiter.try_acquire("k") is None
    assert sql(f"SELECT state FROM {prefix}keys") == [(STATE.replace('"last_place":2', '"last_place":3'),)]


async def check_that_it_is_written(backend, sql, prefix):
    limiter = Limiter(concurrency=8, name="learning", backend=backend)
    async with limiter("k") as first, limiter("k", cost=5):
        await first.observe(remaining=9, resets_in=600)
        await first.observe(remaining=50, resets_in=600, per_call=False)
        assert sql(f"SELECT terms FROM {prefix}tickets ORDER BY place") == [(FIRST_HOLDER,), (SECOND_HOLDER,)]
        state = json.loads(sql(f"SELECT state FROM {prefix}keys")[0][0])
    assert state["tally"] == [1, 5]
    assert {kind: each["left"] for kind, each in state["learnt"].items()} == {"calls": 8, "cost": 45}
