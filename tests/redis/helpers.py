from tests.support.waiting import eventually


async def until_subscribed(server, prefix):
    await eventually(lambda: server.call("PUBSUB", "CHANNELS", f"{prefix}:*"))
