"""The keys that Redis refuses."""

import pytest

from keyedlock import KeyedLock


@pytest.mark.parametrize(
    ("key", "error"),
    [
        pytest.param("x" * 4095, ValueError, id="just too long"),
        pytest.param("😀" * 1000, ValueError, id="long when written out"),
        pytest.param(("x" * 4000,) * 4000, ValueError, id="tuple"),
        pytest.param(1 << 1_000_000, ValueError, id="int"),
        (1.5, TypeError),
        (("a", frozenset()), TypeError),
    ],
)
async def test_a_key_that_cannot_be_stored_is_refused_without_asking_redis(connect, proxy, key, error):
    lock = KeyedLock(name="n", backend=connect(proxy.url))
    for request in (lock.acquire, lock.status):
        with pytest.raises(error, match=r"KeyedLock 'n'.* a key that processes share") as caught:
            await request(key)
        assert len(str(caught.value)) < 1000
    assert not lock.active_keys
    assert proxy.accepted == 0
