"""The mapping that `many` gives does not print a long key."""

from keyedlock import KeyedLock, blocking

SECRET = "sk-live-ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"


def check(holds):
    assert list(holds) == [SECRET, "b"]
    for text in repr(holds), str(holds), repr(holds.keys()), repr(holds.items()), repr(holds.values()):
        assert SECRET not in text
        assert "sk-live-...6789" in text


async def test_in_a_task():
    async with KeyedLock().many(SECRET, "b") as holds:
        check(holds)


def test_in_a_thread():
    with blocking.KeyedLock().many(SECRET, "b") as holds:
        check(holds)
