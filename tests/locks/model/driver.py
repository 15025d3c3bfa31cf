"""Plays the callers of one primitive on a virtual loop, a turn at a time, and reports to the model.

Each action is a task, so actions that are begun before the same turn run back to back within it.
"""

import asyncio
import dataclasses
import gc
import weakref

from keyedlock import KeyedLock, KeyedLockError, Limiter, NeverFits, Reservoir, Semaphore
from tests.locks.model.judge import KEYS, Model
from tests.support.clock import VirtualLoop, until_blocked

# Longer than any chain of callbacks that the model does not hear of.
QUIET_TURNS = 6


@dataclasses.dataclass(frozen=True)
class Key:
    """A key that can be weakly referenced, to show whether the library still has it."""

    name: str


class WorkFailed(Exception):
    pass


class Driver:
    def __init__(self, setup, *, eager):
        self.setup = setup
        self.model = Model(setup)
        self.loop = VirtualLoop()
        if eager:
            self.loop.set_task_factory(asyncio.eager_task_factory)
        self.loop.set_exception_handler(lambda _, context: self._faults.append(AssertionError(context)))
        self.primitive = self._build()
        self._faults = []
        self._tasks = set()
        self._keys = []
        self._calls = {}
        self._gates = {}
        self._holds = {}
        self._unsettled = []

    # Moving the loop and the clock.

    def begin(self, action, *args):
        task = self.loop.create_task(self._watched(action, *args))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    def turn(self):
        self.model.next_turn()
        self.loop.stop()
        self.loop.run_forever()
        if self._faults:
            raise self._faults[0]
        for request, hold in self._holds.items():
            if not request.ended:
                self.model.check_lost(request, hold.lost)

    def run_until_idle(self):
        quiet = 0
        while quiet < QUIET_TURNS:
            step = self.model.step
            self.turn()
            quiet = quiet + 1 if step == self.model.step else 0
        self.model.check_idle()
        self.begin(self._check_active_keys)
        self.turn()

    def stall(self):
        self.loop.stall(1)
        self.model.next_second()

    def finish(self):
        """End all work, and check that nothing of it is left."""
        self.run_until_idle()
        for key in KEYS:
            self.begin(self.check_status, key)
        while self._calls or self._running():
            self.begin(self.release if self._running() else self.cancel, 0)
            self.run_until_idle()
        for key in KEYS:
            self.begin(self.check_status, key)
            if self.setup.rates:
                self.begin(self.check_usage, key)
        self.run_until_idle()
        assert not asyncio.all_tasks(self.loop)
        self._holds.clear()
        self.loop.stall(10_000)
        self.run_until_idle()
        if not any(isinstance(rate, Reservoir) and rate.refill != rate.n for rate in self.setup.rates):
            assert self._keys_are_freed(), "an idle key is still referenced"

    def close(self):
        self.loop.set_exception_handler(lambda *_: None)
        for _ in range(QUIET_TURNS):
            for task in asyncio.all_tasks(self.loop):
                task.cancel()
            self.loop.stop()
            self.loop.run_forever()
        self.loop.close()

    # The actions. `pick` chooses among the requests that the action could apply to when it runs.

    async def ask(self, request, manner):
        options = {"priority": request.priority, "timeout": request.timeout}
        if self.setup.kind != "lock":
            options["weight"] = request.weight
        if self.setup.kind == "limiter":
            options["cost"] = request.cost
        defaults = {"priority": 0, "timeout": None, "weight": 1, "cost": 1}
        options = {name: value for name, value in options.items() if value != defaults[name]}
        if self.model.plan_of[request.key].never_fits(request):
            await self._expect_never_fits(request, options)
            return
        self._calls[request] = asyncio.current_task()
        self.model.ask(request)
        try:
            outcome = await self._call(request, manner, options)
        except (KeyedLockError, asyncio.CancelledError) as error:
            outcome = type(error).__name__
        except WorkFailed:
            outcome = "failed"
        del self._calls[request]
        self.model.answer(request, outcome)

    async def release(self, pick):
        if request := _choose(self._running(), pick):
            if request.is_detached:
                self.model.end(request)
                await self._holds[request].release()
            else:
                self._gates[request].set()

    async def release_again(self, pick):
        ended = [r for r in self._holds if r.ended and r.answered and r.way != "submit"]
        if request := _choose(ended, pick):
            await self._holds[request].release()

    async def cancel(self, pick):
        request = _choose(list(self._calls), pick)
        if request and self._calls[request].cancel():
            self.model.cancel(request)

    async def settle(self, pick, cost):
        if request := _choose(self._unsettled, pick):
            self._unsettled.remove(request)
            self.model.settle(request, cost)
            await self._holds[request].settle(cost)

    async def add(self, key, amount):
        self.model.add(key, amount)
        await self.primitive.add(self._key(key), amount)

    async def pause(self, key, seconds):
        self.model.pause(key, seconds)
        await self.primitive.pause(self._key(key), seconds)

    async def change_plan(self, key, pick, refreshes):
        self.model.plan_of[key] = _choose(self.setup.plans, pick)
        if refreshes:
            self.model.refresh(key)
            await self.primitive.refresh(self._key(key))

    async def drain(self, closes, timeout):
        drain = self.model.begin_drain(closes, timeout)
        try:
            await (self.primitive.aclose if closes else self.primitive.wait_all)(timeout)
        except TimeoutError:
            self.model.end_drain(drain, timed_out=True)
        else:
            self.model.end_drain(drain, timed_out=False)

    async def check_status(self, key):
        """Only right on an idle loop."""
        status = await self.primitive.status(self._key(key))
        expected = sorted((request.token, request.weight) for request in self.model.holding(key))
        assert [(holder.fencing_token, holder.weight) for holder in status.holders] == expected
        assert status.waiting == len(self.model.waiting(key))

    async def check_usage(self, key):
        """Only right on an idle loop."""
        self.model.check_usage(key, await self.primitive.usage(self._key(key)))

    # The callers' own code.

    async def _expect_never_fits(self, request, options):
        """It is refused at the call, so the model hears nothing of it."""
        call = self._call(request, "returns at once", options)
        try:
            call.send(None)
        except NeverFits:
            return
        raise AssertionError(f"waits, and can never fit: {request}")

    async def _call(self, request, manner, options):
        primitive, key = self.primitive, self._key(request.key)

        async def function():
            return await self._watched(self._work, request, manner, primitive.current_hold())

        if request.way == "block":
            async with primitive(key, **options) as hold:
                return await self._work(request, manner, hold)
        if request.way == "run":
            return await primitive.run(key, function, **options)
        if request.way == "submit":
            self._calls[request] = primitive.submit(key, function, **options)
            return await self._calls[request]
        hold = await getattr(primitive, request.way)(key, **options)
        if hold is None:
            return "refused"
        await self._start(request, hold)
        return "done"

    async def _work(self, request, manner, hold):
        await self._start(request, hold)
        gate = self._gates[request] = asyncio.Event()
        try:
            if manner != "returns at once":
                await gate.wait()
            if manner == "fails":
                raise WorkFailed
            return "done"
        except asyncio.CancelledError:
            if manner == "cleans up slowly":
                await until_blocked(turns=2)
            raise
        finally:
            self.model.end(request)

    async def _start(self, request, hold):
        assert hold.key.name == request.key
        age = 0
        # Not otherwise, as `status` takes a key off the path that uncontended requests normally follow.
        if self.setup.max_hold is not None:
            holders = (await self.primitive.status(hold.key)).holders
            [age] = [holder.age for holder in holders if holder.fencing_token == hold.fencing_token]
        self.model.start(request, hold.fencing_token, age)
        self._holds[request] = hold
        self._unsettled.append(request)

    # The rest.

    def _build(self):
        setup = self.setup
        options = {"max_waiters": setup.max_waiters, "max_hold": setup.max_hold, "on_lost": setup.on_lost}
        options["on_event"] = self._on_event if setup.has_hook else None
        if setup.kind == "lock":
            return KeyedLock(**options)
        slots, rates, plan_of = setup.slots, setup.rates, self.model.plan_of
        if setup.other_plans:
            slots, rates = lambda key: plan_of[key.name].slots, [lambda key: plan_of[key.name].rates]
        if setup.kind == "semaphore":
            return Semaphore(slots, **options)
        return Limiter(*rates, concurrency=slots, **options)

    def _on_event(self, event):
        self.model.events.append(dataclasses.replace(event, key=event.key.name, error=None))

    async def _watched(self, action, *args):
        """Keep a failed check, which would otherwise end unseen in a task."""
        try:
            return await action(*args)
        except WorkFailed:
            raise
        except Exception as error:
            self._faults.append(error)

    async def _check_active_keys(self):
        active = {Key(key) for key in KEYS if self.model.waiting(key) or self.model.holding(key)}
        assert self.primitive.active_keys == active
        assert self.primitive.active_count == len(active)
        assert {Key(key) for key in KEYS if self.primitive.is_active(Key(key))} == active

    def _running(self):
        return [request for request in self._holds if not request.ended]

    def _key(self, name):
        key = Key(name)
        self._keys.append(weakref.ref(key))
        return key

    def _keys_are_freed(self):
        # Tracebacks make cycles. The young generations come first, as a full collection is slow.
        for generation in range(3):
            gc.collect(generation)
            if not any(key() for key in self._keys):
                return True
        return False


def _choose(requests, pick):
    return requests[pick % len(requests)] if requests else None
