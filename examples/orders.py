"""A small order service, in five scenes. Every figure that it prints is measured as it runs."""

import asyncio
import time

from keyedlock import KeyedLock, Limiter, Window

USERS = ["ada", "bo", "cy", "dee", "eli"]
ORDERS_EACH = 10
SUPPLIER_RATE = Window(10, per=0.25)


class Database:
    """Counts each user's orders. As in a real one, other tasks run between a read and a write."""

    def __init__(self) -> None:
        self.orders = dict.fromkeys(USERS, 0)
        self.in_progress = 0
        self.most_in_progress = 0

    async def add_order(self, user: str) -> None:
        self.in_progress += 1
        self.most_in_progress = max(self.most_in_progress, self.in_progress)
        count = self.orders[user]
        await asyncio.sleep(0.01)
        self.orders[user] = count + 1
        self.in_progress -= 1

    @property
    def total(self) -> int:
        return sum(self.orders.values())


def rush() -> list[str]:
    """Return the user of each order in a burst."""
    return USERS * ORDERS_EACH


async def lose_no_update() -> None:
    print("1. Every user sends a burst of orders")
    orders = rush()

    database = Database()
    await asyncio.gather(*(database.add_order(user) for user in orders))
    print(f"   without a lock: {len(orders) - database.total} of {len(orders)} orders lost")

    database = Database()
    lock = KeyedLock[str]()

    async def place_order(user: str) -> None:
        async with lock(user):
            await database.add_order(user)

    await asyncio.gather(*(place_order(user) for user in orders))
    print(f"   with KeyedLock: {len(orders) - database.total} of {len(orders)} orders lost")


async def serve_users_side_by_side() -> None:
    print("2. Users do not wait for each other")
    lock = KeyedLock[str]()
    one_key, own_keys = dict.fromkeys(USERS, "shop"), {user: user for user in USERS}
    for label, key_of in [("one key for all", one_key), ("a key per user", own_keys)]:
        database = Database()
        began = time.monotonic()
        await asyncio.gather(*(lock.run(key_of[user], database.add_order, user) for user in rush()))
        print(f"   {label}: {database.most_in_progress} at a time, {time.monotonic() - began:.2f} s")


async def share_a_token_refresh() -> None:
    print("3. Many requests find that the supplier's token has expired")
    lock = KeyedLock[str]()
    refreshes = 0

    async def refresh_token() -> str:
        nonlocal refreshes
        refreshes += 1
        await asyncio.sleep(0.05)
        return f"token-{refreshes}"

    tokens = await asyncio.gather(*(lock.single_flight("supplier", refresh_token) for _ in rush()))
    print(f"   {len(tokens)} requests shared {refreshes} refresh, and got {', '.join(sorted(set(tokens)))}")


async def keep_to_the_suppliers_rate() -> None:
    print(f"4. The supplier allows {SUPPLIER_RATE.n} calls in any {SUPPLIER_RATE.per} s")
    supplier = Limiter(SUPPLIER_RATE)
    began = time.monotonic()

    @supplier.guard()
    async def call_supplier() -> float:
        return time.monotonic() - began

    times = await asyncio.gather(*(call_supplier() for _ in rush()))
    for index in range(0, len(times), SUPPLIER_RATE.n):
        print(f"   call {index + 1} went out at {times[index]:.2f} s")


async def shut_down_cleanly() -> None:
    print("5. The service is told to stop while orders are queued")
    database = Database()
    lock = KeyedLock[str]()
    orders = rush()
    for user in orders:
        lock.submit(user, database.add_order, user)

    print(f"   before wait_all(): {database.total} of {len(orders)} saved, {lock.active_count} keys active")
    await lock.wait_all()
    print(f"   after wait_all(): {database.total} of {len(orders)} saved, {lock.active_count} keys active")


async def main() -> None:
    await lose_no_update()
    await serve_users_side_by_side()
    await share_a_token_refresh()
    await keep_to_the_suppliers_rate()
    await shut_down_cleanly()


if __name__ == "__main__":
    asyncio.run(main())
