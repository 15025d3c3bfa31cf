"""A stranded member under the new protocol, where a commit waits 45 s for a connection."""

import pytest

from tests.kafka.test_stranded import check_that_a_stranded_member_is_replaced, quick_checks, route  # noqa: F401


@pytest.mark.parametrize("client", ["new-protocol"])
async def test_a_stranded_member_is_replaced(topic, route, monkeypatch):  # noqa: F811
    await check_that_a_stranded_member_is_replaced(topic, route, monkeypatch)
