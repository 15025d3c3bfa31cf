"""The jobs of one call to `process`."""

import asyncio
from collections.abc import Coroutine, Hashable
from typing import Any

from keyedlock._api.errors import NO_KEY, Closed
from keyedlock._loop.cancellation import unwinding
from keyedlock._pool.attempts import Function, Runner
from keyedlock._pool.job import PoolJob
from keyedlock._pool.outcomes import BatchFailed, Done, Failed, skipped


class ItemBatch:
    """Runs `fn` on each item, and gathers the outcomes in input order."""

    def __init__(
        self, runner: Runner, fn: Function, items: list[Any], keys: list[Hashable], *, skips: bool
    ) -> None:
        self.runner = runner
        self._fn = fn
        self.items = items
        self._keys = keys
        self._skips = skips
        self._outcomes: list[Any] = [None] * len(items)
        self._failures: dict[Hashable, Exception] = {}
        self._unfinished = dict.fromkeys(_ItemJob(self, index, key) for index, key in enumerate(keys))
        self._finished: asyncio.Future[None] = runner.scheduler.loop.create_future()
        self._cut_short = False

    async def run(self) -> list[Done[Any, Any] | Failed[Any]]:
        scheduler = self.runner.scheduler
        if not self.items:
            await asyncio.sleep(0)
            return []
        await scheduler.add_when_room(list(self._unfinished))
        try:
            await scheduler.wait_for(self._finished)
        except BaseException as error:
            scheduler.cancel(self._unfinished)
            if self._unfinished and not isinstance(error, GeneratorExit):
                self._finished = scheduler.loop.create_future()
                with unwinding():
                    await self._finished
            raise
        if self._cut_short:
            raise scheduler.subject.error(Closed, NO_KEY, "it was closed before the batch was done")
        return self._outcomes

    def raise_if_failed(self) -> None:
        failed = [index for index, outcome in enumerate(self._outcomes) if not outcome.ok]
        if failed:
            key, error = self._keys[failed[0]], self._outcomes[failed[0]].error
            text = f"{error!r}. {len(failed)} of the batch's {len(self.items)} items failed or were skipped"
            raise self.runner.scheduler.subject.error(
                BatchFailed, key, text, outcomes=self._outcomes
            ) from error

    def start(self, job: "_ItemJob") -> Coroutine[Any, Any, Any]:
        if job.key in self._failures:
            return skipped(self.runner.scheduler.subject, job.key, self._failures[job.key])
        return self.runner.run(job, self._fn)

    def record(self, job: "_ItemJob", value: Any, error: BaseException | None) -> None:
        item = self.items[job.index]
        if job.cancelled:
            self._cut_short = True
            self.runner.log_unheard(job, error)
        elif error is None:
            self._outcomes[job.index] = Done(item, value)
        else:
            error = self.runner.as_exception(job, error)
            self._outcomes[job.index] = Failed(item, error)
            if self._skips and job.key is not None:
                self._failures.setdefault(job.key, error)
        del self._unfinished[job]
        if not self._unfinished and not self._finished.done():
            self._finished.set_result(None)


class _ItemJob(PoolJob):
    __slots__ = ("batch", "index")

    def __init__(self, batch: ItemBatch, index: int, key: Hashable) -> None:
        super().__init__(key)
        self.batch = batch
        self.index = index

    def run(self) -> Coroutine[Any, Any, Any]:
        return self.batch.start(self)

    def arguments(self) -> tuple[Any, ...]:
        return (self.batch.items[self.index],)

    def end(self, value: Any, error: BaseException | None) -> None:
        self.batch.record(self, value, error)
