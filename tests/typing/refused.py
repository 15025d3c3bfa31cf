"""Code that `mypy --strict` must refuse. It reports an `ignore` that hides nothing, so each is a check."""

from keyedlock import Semaphore
from tests.typing.accepted import counted, limited, limiter, lock, locked, price, semaphore, slots_of


async def wrong_keys() -> None:
    lock("1")  # type: ignore[arg-type]
    await lock.acquire("1")  # type: ignore[arg-type]
    await lock.run("1", price, "tea", 2)  # type: ignore[arg-type]
    lock.submit("1", price, "tea", 2)  # type: ignore[arg-type]
    await lock.single_flight("1", price, "tea", 2)  # type: ignore[arg-type]
    lock.guard(key=name_of)  # type: ignore[arg-type]
    semaphore("1")  # type: ignore[arg-type]
    await semaphore.acquire("1")  # type: ignore[arg-type]
    await semaphore.run("1", price, "tea", 2)  # type: ignore[arg-type]
    semaphore.submit("1", price, "tea", 2)  # type: ignore[arg-type]
    await semaphore.single_flight("1", price, "tea", 2)  # type: ignore[arg-type]
    semaphore.guard(key=name_of)  # type: ignore[arg-type]
    limiter("1")  # type: ignore[arg-type]
    await limiter.acquire("1")  # type: ignore[arg-type]
    await limiter.run("1", price, "tea", 2)  # type: ignore[arg-type]
    limiter.submit("1", price, "tea", 2)  # type: ignore[arg-type]
    await limiter.single_flight("1", price, "tea", 2)  # type: ignore[arg-type]
    limiter.guard(key=name_of)  # type: ignore[arg-type]
    lock.many(1, "2")  # type: ignore[arg-type]
    lock()  # type: ignore[call-arg]
    Semaphore[int](slots_of)  # type: ignore[arg-type]


async def wrong_arguments() -> None:
    await lock.run(1, price, "tea", "2")  # type: ignore[arg-type]
    lock.submit(1, price, "tea", "2")  # type: ignore[arg-type]
    await lock.single_flight(1, price, "tea", "2")  # type: ignore[arg-type]
    await semaphore.run(1, price, "tea", "2")  # type: ignore[arg-type]
    semaphore.submit(1, price, "tea", "2")  # type: ignore[arg-type]
    await semaphore.single_flight(1, price, "tea", "2")  # type: ignore[arg-type]
    await limiter.run(1, price, "tea", "2")  # type: ignore[arg-type]
    limiter.submit(1, price, "tea", "2")  # type: ignore[arg-type]
    await limiter.single_flight(1, price, "tea", "2")  # type: ignore[arg-type]
    await lock.run(1, price, "tea")  # type: ignore[arg-type]
    await semaphore.run(1, price, "tea")  # type: ignore[arg-type]
    await limiter.run(1, price, "tea")  # type: ignore[arg-type]
    await lock.run(1, slots_of, "not async")  # type: ignore[arg-type]


async def wrong_calls_of_guarded_functions() -> None:
    await locked("1")  # type: ignore[arg-type]
    await locked(1, "note")  # type: ignore[call-arg]
    await counted("1")  # type: ignore[arg-type]
    await counted(1, "note")  # type: ignore[call-arg]
    await limited("1")  # type: ignore[arg-type]
    await limited(1, "note")  # type: ignore[call-arg]
    lock.guard(key="tenant")(slots_of)  # type: ignore[arg-type]


async def wrong_options() -> None:
    lock(1, timeout="soon")  # type: ignore[arg-type]
    lock(1, on_lost="ignore")  # type: ignore[arg-type]
    await lock.run(1, price, "tea", 2, job_id="j")  # type: ignore[call-arg]


def name_of(user: int) -> str:
    return str(user)
