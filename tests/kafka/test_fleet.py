"""Joins, leaves and kills. `slow/` has the other protocols."""

import pytest

from tests.kafka.fleet import come_and_go


@pytest.mark.parametrize("kills", [False, True], ids=["graceful", "with kills"])
@pytest.mark.slow
async def test_only_a_kill_repeats_a_record_and_never_one_that_is_recorded(topic, tmp_path, kills):
    await come_and_go(topic, tmp_path, [topic.client], kills=kills)
