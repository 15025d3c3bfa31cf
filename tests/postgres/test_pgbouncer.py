"""Behind a real PgBouncer in transaction mode."""

import pytest

from keyedlock.testing import BackendContract
from tests.postgres.helpers import until_listening
from tests.support.calls import echo
from tests.support.postgres_servers import PgBouncer
from tests.support.remote import NO_RENEWAL, hand_over, soon


@pytest.fixture(scope="module")
def bouncer(postgres):
    with PgBouncer(postgres, pool_size=2) as bouncer:
        yield bouncer


class TestBehindPgBouncer(BackendContract):
    @pytest.fixture
    def backend(self, connect, bouncer, postgres):
        return connect(bouncer.url, listen_url=postgres.url)


async def test_with_a_listen_url_waiters_are_told(new_lock, bouncer, postgres, caplog):
    holder, rival = (new_lock(bouncer.url, listen_url=postgres.url, lease=NO_RENEWAL) for _ in range(2))
    async with holder("k"):
        heir = rival.submit("k", echo)
        await until_listening(rival)
    await soon(heir)
    assert not caplog.records


async def test_without_one_it_says_so_once_and_admits_everyone(new_lock, bouncer, caplog):
    holder, rival = (new_lock(bouncer.url, lease=NO_RENEWAL) for _ in range(2))
    for _ in range(3):
        await hand_over(holder, rival)
    [warning] = caplog.messages
    assert "listen_url" in warning
    assert bouncer.sql("SELECT pg_listening_channels()") == []


async def test_no_setting_is_left_for_the_pools_other_clients(new_lock, bouncer):
    changed = "SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val"
    before = bouncer.sql(changed)
    await new_lock(bouncer.url).run("k", echo)
    assert bouncer.sql(changed) == before
