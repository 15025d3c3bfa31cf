"""What LimitMiddleware answers when its primitive is within another."""

import pytest

from keyedlock import GLOBAL, Limiter, Semaphore, Window
from keyedlock.asgi import LimitMiddleware
from tests.support.asgi import App, Connection, tenant
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


class Gateway(LimitMiddleware):
    outer_status = 429


async def answer(app):
    """Return the status, `Retry-After`, and whether there are usage headers."""
    start = (await Connection().upload().to(app))[0]
    headers = dict(start["headers"])
    return start["status"], headers.get(b"retry-after"), b"ratelimit" in headers


@pytest.mark.parametrize(("kind", "status"), [(LimitMiddleware, 503), (Gateway, 429)])
@pytest.mark.parametrize("names", [("provider", "tenants"), (None, None)])
@pytest.mark.parametrize("timeout", [0, 1])
async def test_a_refusal_is_put_down_to_the_level_that_made_it(kind, status, names, timeout):
    provider = Limiter(Window(100, per=60), name=names[0])
    app = kind(App(), Limiter(Window(1, per=60), within=provider, name=names[1]), key=tenant, timeout=timeout)
    await provider.pause(GLOBAL, 30)
    assert await answer(app) == (status, b"%d" % (30 - timeout), False)
    await provider.run(GLOBAL, Connection().upload().to, App())  # Waits out the pause.
    assert await answer(app) == (200, None, True)
    assert await answer(app) == (429, b"%d" % (60 - timeout), True)


async def test_a_full_queue_at_the_outermost_of_three_levels_is_not_the_tenants_fault():
    machines = Semaphore(1, max_waiters=0, name="machines")
    provider = Limiter(within=machines, outer_key=str, name="provider")
    tenants = Limiter(Window(9, per=60), within=provider, outer_key=str, name="tenants")
    hold = await machines.acquire("acme")
    assert await answer(LimitMiddleware(App(), tenants, key=tenant, timeout=1)) == (503, b"1", False)
    await hold.release()


async def test_a_cost_that_the_outer_level_can_never_admit_is_the_requests_fault():
    tenants = Limiter(Window(100, per=60), within=Limiter(Window(5, per=60)))
    app = LimitMiddleware(App(), tenants, key=tenant, cost=lambda _: 6)
    assert await answer(app) == (429, None, False)


async def test_another_status_is_refused():
    class Odd(LimitMiddleware):
        outer_status = 200

    with pytest.raises(ValueError, match="outer_status"):
        Odd(App(), Semaphore(1), key=tenant)
