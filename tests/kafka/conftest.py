import asyncio

import pytest

from tests.kafka.support import Topic
from tests.support.kafka_broker import Broker


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("kafka")) as broker:
        asyncio.run(_warm_up(broker.bootstrap))
        yield broker


@pytest.fixture(scope="session")
def bootstrap(broker):
    return broker.bootstrap


@pytest.fixture
async def topic(bootstrap):
    async with Topic(bootstrap) as topic:
        yield topic


async def _warm_up(bootstrap):
    """The broker makes its offsets topic when the first group joins, and refuses questions until then."""
    async with Topic(bootstrap) as topic:
        await topic.fill("a")
        consumer = topic.consumer()
        consumer.subscribe([topic.name])
        async with consumer:
            await consumer.getone()
