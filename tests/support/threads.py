from tests.support.waiting import eventually_sync


def until_waiting(primitive, key, count=1):
    eventually_sync(lambda: primitive.status(key).waiting == count, interval=0.001)
