"""Runs a program on the virtual clock, and records its history. It judges nothing."""

import asyncio
import collections
import contextlib
import contextvars
import functools
import gc
import itertools
import logging
import traceback
import weakref

import keyedlock
from tests.combinations.flaky import FlakyBackend
from tests.combinations.history import NEVER, Attempt, Draining, Error, History, Moment
from tests.combinations.program import GLOBAL_KEY, METER, Cancel, Drain, Evict, Outage, Request, Scale, Sleep
from tests.support.clock import VirtualLoop, now

_PATIENCE = 600  # Far longer than all the work and all the rates of a program take, one after another.
_REST = 10
_MOST_CALLBACKS = 200_000
_OPTIONS = "weight", "cost", "priority", "timeout", "on_lost"

_current = contextvars.ContextVar("current", default=None)  # The attempt that an event is about.


class WorkFailed(Exception):
    pass


class Result:
    """What work returns, so that a weak reference can tell whether it is kept."""


def run(program, *, eager=False):
    history = History()
    with _own_garbage_only(), _errors_logged_to(history.crashes):
        loop = _BoundedLoop()
        if eager:
            loop.set_task_factory(asyncio.eager_task_factory)
        loop.set_exception_handler(functools.partial(_record_crash, history.crashes))
        try:
            loop.run_until_complete(_Run(program, history).main())
        except RuntimeError:
            if loop.callbacks < _MOST_CALLBACKS:
                raise
            history.crashes.append(Error(("Livelock",), "the loop never comes to rest"))
        finally:
            loop.close()
    return history


class _Run:
    def __init__(self, program, history):
        self.program, self.history = program, history
        self.order = itertools.count()
        self.backends = {None: None, "shared": keyedlock.MemoryBackend()}
        for each in program.servers:
            self.backends[each.name] = FlakyBackend(
                each.delay, is_minimal=each.is_minimal, has_own_error=each.has_own_error
            )
        self.factors = collections.defaultdict(lambda: 1)
        self.events = collections.Counter()
        self.primitives = {}
        for each in program.primitives:
            self.primitives[each.id] = self.build(each)
        self.unanswered = {}  # From an attempt to the task or future that cancels it.
        self.cancelled = weakref.WeakKeyDictionary()
        self.holds = {}
        self.submitters = {}
        self.results = weakref.WeakValueDictionary()
        self.is_over = False

    async def main(self):
        tasks = [asyncio.create_task(self.steps(steps, None)) for steps in self.program.tasks]
        while now() < _PATIENCE and (self.unanswered or self.holds or not all(t.done() for t in tasks)):
            await asyncio.sleep(_REST)
        await asyncio.sleep(_REST)
        self.is_over = True
        self.history.lossy_servers = {
            s.name for s in self.program.servers if self.backends[s.name].holds_taken
        }
        has_hung = bool(self.unanswered or self.holds or not all(task.done() for task in tasks))
        del tasks  # A cancelled task keeps its frames, and so its holds.
        if not has_hung:
            await self.inspect()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=_REST)

    def moment(self):
        # What happens as a hung program is torn down is no part of its history.
        return NEVER if self.is_over else Moment(next(self.order), now())

    # Making the primitives.

    def build(self, spec):
        options = {"name": spec.name, "backend": self.backends[spec.backend]}
        options |= {"max_hold": spec.max_hold, "max_waiters": spec.max_waiters}
        if spec.within:
            options |= {"within": self.primitives[spec.within], "share": spec.share}
            options["outer_key"] = (lambda key: key) if spec.passes_key_on else None
        if spec.fallback:
            options["fallback"] = self.primitives[spec.fallback]
        if spec.hooks:
            options["on_event"] = functools.partial(self.on_event, spec)
        if spec.is_lock:
            return getattr(keyedlock, spec.kind)(reentrant=spec.reentrant, **options)

        def limit(make):
            return (lambda key: make(self.factors[spec.name])) if spec.is_live else make(1)

        slots = limit(lambda factor: spec.slots and spec.slots * factor)
        if spec.kind == "Semaphore":
            return keyedlock.Semaphore(slots, **options)
        rates = [limit(functools.partial(_rate, each)) for each in spec.rates]
        return keyedlock.Limiter(*rates, *[_rate(METER)] * spec.is_metered, concurrency=slots, **options)

    def on_event(self, spec, event):
        index = self.events[spec.id, event.kind]
        self.events[spec.id, event.kind] += 1
        for hook in spec.hooks:
            if (hook.kind, hook.index) == (event.kind, index) and not self.is_over:
                if isinstance(hook.step, Cancel):
                    self.cancel(hook.step)
                else:
                    self.submit(hook.step, is_spawned=True)

    # The steps.

    async def steps(self, steps, enclosing):
        for step in steps:
            match step:
                case Sleep(seconds, turns):
                    if seconds:
                        await asyncio.sleep(seconds)
                    for _ in range(turns):
                        await asyncio.sleep(0)
                case Request("submit", enqueues=True) if enclosing is None:
                    await self.enqueue(step)
                case Request("submit"):
                    self.submit(step, is_spawned=enclosing is not None)
                case Request():
                    await self.request(step, enclosing)
                case Cancel():
                    self.cancel(step)
                case Drain():
                    await self.drain(step)
                case Scale():
                    await self.scale(step)
                case Outage():
                    await self.outage(step)
                case Evict(server, index):
                    self.history.evictions.append((server, self.moment()))
                    self.backends[server].evict(index)
                case _:
                    raise TypeError(f"{step!r} is not a step.")

    def cancel(self, step):
        attempts = list(self.unanswered)
        attempt = (
            _current.get() if step.index is None or not attempts else attempts[step.index % len(attempts)]
        )
        if (target := self.unanswered.get(attempt)) is not None:
            moment = self.cancelled.setdefault(target, self.moment())
            for each, its_target in self.unanswered.items():
                if its_target is target:
                    each.cancelled = moment
            target.cancel()

    async def drain(self, step):
        draining = Draining(step, self.moment())
        self.history.drains.append(draining)
        try:
            await getattr(self.primitives[step.on], step.how)(step.timeout)
        except Exception as error:
            draining.error = _describe(error)
        draining.returned = self.moment()

    async def scale(self, step):
        spec = self.program.primitive(step.on)
        self.factors[spec.name] = step.factor
        self.history.scales.append((spec.name, self.moment(), step.factor))
        server = self.program.server(spec)
        if step.refresh and not (server and server.is_minimal):
            for key in self.keys_of(spec):
                with contextlib.suppress(keyedlock.Closed, keyedlock.BackendUnavailable):
                    await self.primitives[step.on].refresh(_key(key))

    async def outage(self, step):
        backend = self.backends[step.server]
        if backend.is_reachable:
            self.history.outages.append((step.server, now(), now() + step.seconds))
            backend.disconnect()
            await asyncio.sleep(step.seconds)
            backend.reconnect()

    # Requests.

    def ask(self, request, target, **details):
        attempt = Attempt(len(self.history.attempts), request, self.moment(), **details)
        self.history.attempts.append(attempt)
        self.unanswered[attempt] = target
        if target is not None:
            attempt.cancelled = self.cancelled.get(target, NEVER)
        return attempt

    def answer(self, attempt, error):
        del self.unanswered[attempt]
        attempt.answered = self.moment()
        if error is not None and not self.is_over:
            attempt.error = _describe(error)

    def options(self, attempt):
        request = attempt.request
        options = {name: value for name in _OPTIONS if (value := getattr(request, name)) is not None}
        if request.outer_key:
            options["outer_key"] = _key(request.outer_key)
        # Only where it is needed, as a request with no options may take another path.
        if any(each.fallback for each in self.program.chain(request.on)):
            options["label"] = str(attempt.number)
        return options

    async def request(self, request, enclosing):
        target = self.unanswered.get(enclosing) or asyncio.current_task()
        attempt = self.ask(request, target, enclosing=enclosing)
        if enclosing is not None:
            attempt.cancelled = min(attempt.cancelled, enclosing.cancelled)
        before = _current.set(attempt)
        try:
            await self.hold_and_work(attempt)
        except Exception as error:
            self.answer(attempt, error)
        except asyncio.CancelledError as error:
            self.answer(attempt, error)
            raise
        else:
            self.answer(attempt, None)
        finally:
            with contextlib.suppress(ValueError):  # A hung task is closed by the collector, in any context.
                _current.reset(before)

    async def hold_and_work(self, attempt):
        request, options = attempt.request, self.options(attempt)
        primitive, keys = self.primitives[request.on], [_key(key) for key in request.keys]
        method = primitive if request.how == "block" else getattr(primitive, request.how)
        match request.how:
            case "block" | "read" | "write":
                async with method(*keys, **options) as hold:
                    await self.work(attempt, [hold])
            case "many":
                async with method(*keys, **options) as holds:
                    await self.work(attempt, [holds[key] for key in keys])
            case "run":
                await method(*keys, self.job, attempt, **options)
            case "acquire" | "try_acquire":
                if (hold := await method(*keys, **options)) is not None:
                    try:
                        await self.work(attempt, [hold])
                    finally:
                        await hold.release()

    def submit(self, request, is_spawned, predecessors=()):
        attempt = self.ask(request, None, is_spawned=is_spawned)
        self.submitters[attempt] = _current.get()
        primitive, before = self.primitives[request.on], _current.set(attempt)
        try:
            future = primitive.submit(
                _key(request.keys), self.job, attempt, predecessors, **self.options(attempt)
            )
        except Exception as error:
            self.answer(attempt, error)
        else:
            self.follow(attempt, future)
        finally:
            _current.reset(before)

    async def enqueue(self, request):
        attempt = self.ask(request, asyncio.current_task(), is_spawned=False)
        primitive, before = self.primitives[request.on], _current.set(attempt)
        try:
            future = await primitive.enqueue(_key(request.keys), self.job, attempt, **self.options(attempt))
        except Exception as error:
            self.answer(attempt, error)
        except asyncio.CancelledError as error:
            self.answer(attempt, error)
            raise
        else:
            attempt.cancelled = NEVER  # A cancellation that has yet to land is the task's, not the job's.
            self.follow(attempt, future)
        finally:
            _current.reset(before)

    def follow(self, attempt, future):
        self.unanswered[attempt] = future
        future.add_done_callback(functools.partial(self.on_done, attempt), context=contextvars.Context())

    def on_done(self, attempt, future):
        self.answer(attempt, asyncio.CancelledError() if future.cancelled() else future.exception())

    async def job(self, attempt, predecessors=()):
        request = attempt.request
        if predecessors and len(predecessors) == request.successors:
            attempt.predecessors_kept = len(set(self.still_in_memory(predecessors)) - self.still_needed())
        try:
            holds = [self.primitives[request.on].current_hold()]
        except Exception as error:  # The work is running all the same, and the checker must know.
            self.history.crashes.append(_describe(error))
            holds = []
        await self.work(attempt, holds)
        if len(predecessors) < request.successors:
            self.submit(request, is_spawned=True, predecessors=(*predecessors, attempt))
        result = self.results[attempt] = Result()
        return result

    async def work(self, attempt, holds):
        request = attempt.request
        self.holds[attempt] = holds
        self.note_losses()
        attempt.started = self.moment()
        attempt.tokens = {key: hold.fencing_token for key, hold in zip(request.keys, holds, strict=False)}
        if any(hold.is_fallback for hold in holds):
            attempt.fell_back = self.levels_without_a_grant(attempt)
        try:
            await self.steps(request.body, attempt)
        except asyncio.CancelledError:
            if request.cleanup:
                await asyncio.sleep(request.cleanup)
            raise
        finally:
            self.note_losses()
            attempt.finished = self.moment()
            del self.holds[attempt]
        if request.fails:
            raise WorkFailed

    def note_losses(self):
        for attempt, holds in self.holds.items():
            if attempt.lost == NEVER and any(hold.lost for hold in holds):
                attempt.lost = self.moment()

    def levels_without_a_grant(self, attempt):
        """`is_fallback` does not say at which level, so ask the servers."""
        return {
            (spec.id, key)
            for spec, key in self.program.levels(attempt.request)
            if spec.fallback and self.program.server(spec)
            if not self.backends[spec.backend].has_granted(spec.name, _key(key), str(attempt.number))
        }

    # What is left at the end.

    async def inspect(self):
        leftovers = self.history.leftovers
        if kept := self.still_in_memory(self.history.attempts):
            leftovers.append(("a result or a hold is kept", "; ".join(map(str, kept))))
        for spec in self.program.primitives:
            if keys := self.primitives[spec.id].active_keys:
                leftovers.append(("a key is active", f"{spec.id} {sorted(map(str, keys))}"))
        places = [(spec, key) for spec in self.program.primitives for key in self.keys_of(spec)]
        for spec, key in places:
            status = await self.primitives[spec.id].status(_key(key))
            if status.holders or status.waiting:
                leftovers.append(("a key has holders or waiters", f"{spec.id}[{key}]"))
            if spec.is_metered:
                self.history.spent[spec.name, key] = await self.read_meter(spec, key)
        self.factors.clear()
        for spec, key in places:
            try:
                await self.take_every_slot(spec, key)
            except keyedlock.Closed:
                if not any(each.step.how == "aclose" for each in self.history.drains):
                    raise
            except keyedlock.KeyedLockError as error:
                leftovers.append(("a slot cannot be taken", f"{spec.id}[{key}]: {error}"))

    def keys_of(self, spec):
        levels = (level for each in self.history.attempts for level in self.program.levels(each.request))
        return sorted({key for level, key in levels if spec.id in (level.id, level.fallback)})

    def still_in_memory(self, attempts):
        gc.collect()
        # A hold cannot be weakly referenced, so look for it among all the objects.
        holds = [each for each in gc.get_objects() if keyedlock.Hold in type(each).__mro__]
        alive = {(getattr(hold, "key", None), getattr(hold, "fencing_token", None)) for hold in holds}
        return [
            each
            for each in attempts
            if each in self.results or any((_key(key), token) in alive for key, token in each.tokens.items())
        ]

    def still_needed(self):
        """An unfinished job has its submitter's context variables, which may refer to that one's holds."""
        needed = set()
        for job in [*self.unanswered, *self.holds]:
            submitter = self.submitters.get(job)
            while submitter is not None:
                needed.add(submitter)
                submitter = submitter.enclosing
        return needed

    async def read_meter(self, spec, key):
        limiter = self.primitives[spec.id]
        if self.program.server(spec):  # A minimal backend has no `usage`, so read what is behind it.
            limiter = keyedlock.Limiter(
                _rate(METER), name=spec.name, backend=self.backends[spec.backend].memory
            )
        return METER.n - (await limiter.usage(_key(key))).rates[-1].remaining

    async def take_every_slot(self, spec, key):
        primitive = self.primitives[spec.id]
        slots = [each.slots for each in self.program.chain(spec.id) if each.slots]
        options = {"weight": min(slots)} if slots else {}
        await asyncio.sleep(_REST)  # For the rates that the last probe drew from.
        async with getattr(primitive, "write", primitive)(_key(key), timeout=_REST, **options):
            pass


def _key(letter):
    return keyedlock.GLOBAL if letter == GLOBAL_KEY else letter


def _rate(rate, factor=1):
    burst = {"burst": rate.burst} if rate.kind == "Bucket" else {}
    return getattr(keyedlock, rate.kind)(rate.n * factor, per=rate.per, per_call=rate.per_call, **burst)


def _describe(error):
    text = str(error)
    if not isinstance(error, keyedlock.KeyedLockError | WorkFailed | asyncio.CancelledError | TimeoutError):
        text += "\n" + "".join(traceback.format_tb(error.__traceback__, limit=-4))
    return Error(tuple(each.__name__ for each in type(error).__mro__), text)


def _record_crash(crashes, loop, context):
    error = context.get("exception")
    crashes.append(Error(("LoopError",), context["message"]) if error is None else _describe(error))


class _BoundedLoop(VirtualLoop):
    """Stops a program that spins, which would keep the virtual clock from ever moving."""

    callbacks = 0

    def call_soon(self, *args, **keywords):
        self.callbacks += 1
        if self.callbacks == _MOST_CALLBACKS:
            self.stop()
        return super().call_soon(*args, **keywords)


@contextlib.contextmanager
def _own_garbage_only():
    """A collection that looked at the whole process would take longer than the program."""
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()


@contextlib.contextmanager
def _errors_logged_to(crashes):
    def record(entry):
        error = entry.exc_info[1] if entry.exc_info else None
        # A job's failure may be logged, as nobody awaits it.
        if entry.levelno >= logging.ERROR and not isinstance(error, WorkFailed | keyedlock.KeyedLockError):
            crashes.append(Error(("LoggedError",), entry.getMessage()) if error is None else _describe(error))
        return False

    logger = logging.getLogger("keyedlock")
    logger.addFilter(record)
    try:
        yield
    finally:
        logger.removeFilter(record)
