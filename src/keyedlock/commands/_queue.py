"""`CommandQueue`, the public class."""

import asyncio
import contextlib
import functools
import inspect
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from datetime import UTC, datetime
from typing import Any, TypeVar, get_args

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.construction import checked_subject
from keyedlock._api.errors import (
    Closed,
    Deadlock,
    Duplicate,
    ExecutionCancelled,
    KeyedLockError,
    QueueFull,
)
from keyedlock._api.events import OnEvent, hooks_of
from keyedlock._api.keys import MAX_NAME_LENGTH, InnerName
from keyedlock._api.protocols import Backend
from keyedlock._api.retry import Retries, check_retry
from keyedlock._kernel.memory_backend import MemoryBackend
from keyedlock._loop import overrides
from keyedlock._loop.burst_log import BurstLog
from keyedlock._loop.cancellation import unwinding
from keyedlock._loop.per_loop import USE_A_SERVER_OR_BLOCKING, PerLoop
from keyedlock._primitives.lock import KeyedLock
from keyedlock._primitives.primitive import factory_of
from keyedlock.commands import _codec
from keyedlock.commands._command import Command, CommandInfo, Registration, external_retry, info_of
from keyedlock.commands._context import CompletionWatcher, QueueContext, QueueSettings
from keyedlock.commands._memory_store import MemoryCommandStore
from keyedlock.commands._replica import QueueState, Replica
from keyedlock.commands._result_wait import ResultWait
from keyedlock.commands._run import Run
from keyedlock.commands._store import (
    UNFINISHED,
    CommandRecord,
    CommandStore,
    Delivery,
    KeepsCommands,
    Search,
    State,
)

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[[Command], object])

_SHORTEST_RETENTION = 0.1


class CommandQueue:
    """Long commands that any replica can enqueue, run, cancel or await. The constructor starts nothing.

    A command has one runner at a time, and is run again if that runner dies. Only commands that share a key
    have an order.

    Args:
        name: Shown in events and errors. With a `backend` it is required: the same name means the same queue.
        backend: A `RedisBackend` or a `MemoryBackend`. The default is private and in memory.
        max_pending: How many unfinished commands the queue may have when this object enqueues another.
        max_attempts: How many crashes make this replica fail a command rather than run it again.
        retention: How long a command that this object enqueued stays on record once it has ended.
        on_event: Given each `Event`, whose key is a command's id. If it raises, that is logged.
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_pending: int | None = None,
        max_attempts: int = 3,
        retention: Duration = 86_400,
        on_event: OnEvent[Any] = None,
    ) -> None:
        subject = checked_subject(self, name, backend)
        label = subject.label
        self._settings = settings = QueueSettings(
            subject,
            None if max_pending is None else checks.count(f"{label}: max_pending", max_pending),
            checks.count(f"{label}: max_attempts", max_attempts),
            checks.seconds(f"{label}: retention", retention),
            hooks_of(label, on_event),
        )
        if settings.retention < _SHORTEST_RETENTION:
            raise ValueError(f"{label}: retention must be at least {_SHORTEST_RETENTION} seconds.")
        self._backend = MemoryBackend() if backend is None else backend
        _store_opener(label, self._backend)  # Refuse an unsupported backend now, not at the first command.
        self._name = str.__str__(name or "")
        self._lock = KeyedLock[Hashable](
            name=InnerName(f"commands:{self._name}", settings),
            backend=self._backend,
            on_event=settings.emit if settings.hooks else None,
        )
        self._registrations: dict[str, Registration] = {}
        self._states = PerLoop(
            label,
            self._start,
            QueueState.end,
            is_shared=lambda queue_state: factory_of(self._lock).states.is_shared(),
            remedy=USE_A_SERVER_OR_BLOCKING,
        )

    def __repr__(self) -> str:
        return f"<{self._settings.label}>"

    @property
    def name(self) -> str | None:
        """The name given to the constructor."""
        return self._settings.name

    def handler(
        self, command_type: str, /, *, retry: Retries | None = None, timeout: Duration | None = None
    ) -> Callable[[Handler], Handler]:
        """Return a decorator that has a function run each command of this type to its end.

        What it returns is the result, and what it raises fails the command. After a crash it is run again.
        A plain function is called on the event loop, so one that waits must be async.

        Args:
            command_type: What `enqueue` calls it.
            retry: Which errors have it run again. The command waits in the queue, stays first on its key,
                and takes no worker.
            timeout: Cancels a run that lasts this long, which then counts as raising `TimeoutError`.
        """
        label = self._settings.label
        command_type = self._text("a command's type", command_type)
        retry = check_retry(f"{label}: retry", retry)
        seconds = checks.timeout_seconds(f"{label}: timeout", timeout)
        if seconds == 0:
            raise ValueError(f"{label}: a handler's timeout must be more than 0 seconds.")

        def register(fn: Handler) -> Handler:
            checks.function(f"{label}: a handler", fn)
            self._register(command_type, Registration(fn, retry=retry, timeout=seconds))
            return fn

        return register

    def external(
        self,
        command_type: str,
        /,
        *,
        start: Callable[[Command], object],
        check: Callable[[Command, Any], object],
        every: Duration = 5,
    ) -> None:
        """Register a type of command that runs elsewhere, and takes no worker between checks.

        Args:
            command_type: What `enqueue` calls it.
            start: Starts the job and returns a JSON handle. After a crash or an error it is called again,
                so make `command.id` the job's idempotency key.
            check: Given the command and the handle, on any replica. Returns `RUNNING`, or else the result.
            every: The pause before each check. It doubles after each error of `start` or `check`, up to a
                minute. The fifth error in a row fails the command.
        """
        label = self._settings.label
        command_type = self._text("a command's type", command_type)
        checks.function(f"{label}: start", start)
        checks.function(f"{label}: check", check)
        pause = checks.seconds(f"{label}: every", every)
        self._register(command_type, Registration(start, check, pause, external_retry(pause)))

    async def enqueue(
        self,
        command_type: str,
        params: object = None,
        *,
        id: str | None = None,
        key: Hashable = None,
        delay: Duration | datetime | None = None,
        replace: bool = False,
        max_delay: Duration | None = None,
    ) -> str:
        """Add a command and return its id. It waits in the queue for a replica that knows its type.

        Args:
            command_type: Says which handler runs it.
            params: Any JSON.
            id: The default is a random one.
            key: Commands with one key run one at a time, in the order of enqueueing, whatever their types.
                It is a `str`, `bytes`, `int`, `UUID` or a tuple of these.
            delay: It does not start before this long from now, or this aware `datetime`. Its key's later
                commands wait behind it.
            replace: Cancels this key's commands of this type that have not started, in the same step, and
                takes the place of the first of them.
            max_delay: With `replace`, it is due at most this long after the first that it replaces was
                enqueued, however many replacements came between.

        Cancellation:
            The command may have been added. Give it an `id` to be able to find out, or to try again.

        Raises:
            TypeError: `params` is not JSON.
            ValueError: `params` takes more than 1 MiB as JSON, or is nested more than 64 deep.
            Duplicate: A command with that `id` is on record.
            QueueFull: `max_pending` is reached.
            Closed: `aclose` was called, and the caller is not a handler that it is waiting for.
            BackendUnavailable: The command was added once or not at all. The error's `key` is its id.
        """
        settings = self._settings
        command_type = self._text("a command's type", command_type)
        command_id = uuid.uuid4().hex if id is None else self._text("an id", id)
        text = _codec.encode(f"{settings.label}: params", params)
        command = Delivery(
            command_type, command_id, None if key is None else _codec.key_text(settings.label, key)
        )
        seconds = 0 if delay is None else _seconds_until(f"{settings.label}: delay", delay)
        if replace is not False and checks.flag(f"{settings.label}: replace", replace) and key is None:
            raise ValueError(f"{settings.label}: replace=True needs a key=, which says what to replace.")
        if max_delay is not None:
            max_delay = checks.seconds(f"{settings.label}: max_delay", max_delay, allow_zero=True)
            if not replace:
                raise ValueError(f"{settings.label}: max_delay= needs replace=True. Use delay= without it.")
        store = self._open_state(command_id).context.store
        admission = await self._call_store(
            command_id,
            store.add(
                command,
                text,
                settings.retention,
                settings.max_pending,
                delay=seconds,
                replace=replace,
                max_delay=max_delay,
            ),
        )
        if admission == "duplicate":
            raise settings.error(Duplicate, command_id, "that id is already on record", job_id=command_id)
        if admission == "full":
            raise self._full(command_id)
        return command_id

    async def retry(self, command_id: str) -> bool:
        """Queue a failed or cancelled command again. Return `False` if it is unfinished, or has succeeded.

        It goes behind its key's other commands, with no delay. Its crashes and its `Retry` count from zero.

        Cancellation:
            The command may have been queued. `state` says.

        Raises:
            KeyError: No such command is on record.
            ValueError: Its parameters were not kept, as when it was replaced or is damaged.
            QueueFull: `max_pending` is reached.
            Closed: As for `enqueue`.
        """
        settings = self._settings
        command_id = self._text("an id", command_id)
        store = self._open_state(command_id).context.store
        admission = await self._call_store(command_id, store.add_again(command_id, settings.max_pending))
        if admission == "full":
            raise self._full(command_id)
        if admission == "stripped":
            raise ValueError(f"{settings.about(command_id)}: its parameters were not kept. Enqueue it anew.")
        return admission == "accepted"

    async def info(self, command_id: str) -> CommandInfo:
        """Return what is on record about the command.

        Cancellation:
            Nothing changes.

        Raises:
            KeyError: No such command is on record.
        """
        command_id = self._text("an id", command_id)
        store = self._states.get().context.store
        return info_of(await self._call_store(command_id, store.details(command_id)))

    def find(
        self, *, state: State | None = None, type: str | None = None, key: Hashable = None
    ) -> AsyncIterator[CommandInfo]:
        """Iterate over the commands on record that match all that is given, oldest first.

        It reads a page at a time, and leaves out what is enqueued or retried after it has begun. A
        replacement counts as being as old as what it replaced.

        Cancellation:
            Nothing changes.
        """
        label = self._settings.label
        if state is not None and state not in get_args(State):
            raise ValueError(f"{label}: state must be one of {', '.join(get_args(State))}, not {state!r}.")
        command_type = None if type is None else self._text("a command's type", type)
        return self._find(Search(state, command_type, None if key is None else _codec.key_text(label, key)))

    async def state(self, command_id: str) -> State:
        """Return `"queued"`, `"running"`, `"succeeded"`, `"failed"` or `"cancelled"`.

        Cancellation:
            Nothing changes.

        Raises:
            KeyError: No such command is on record.
        """
        return (await self._read(self._states.get(), self._text("an id", command_id))).state

    async def result(self, command_id: str, timeout: Duration | None = None) -> Any:
        """Wait for the command to end, and return its result. A `timeout` of 0 looks once.

        A handler that waits here releases its worker, and goes on when one is free again.

        Cancellation:
            The command is untouched. The same goes for a timeout.

        Raises:
            CommandFailed: The command failed.
            ExecutionCancelled: The command was cancelled.
            KeyError: No such command is on record.
            TimeoutError: `timeout` passed.
            Closed: The command has not ended, and `aclose` has, or a shutdown has cancelled the caller.
            Deadlock: The caller is the command's own handler, or is ahead of it on its key.
        """
        settings = self._settings
        command_id = self._text("an id", command_id)
        seconds = checks.timeout_seconds(f"{settings.label}: timeout", timeout)
        queue_state = self._states.get()
        if (run := self._run_of_current_task(queue_state)) is not None and run.delivery.id == command_id:
            raise settings.error(Deadlock, command_id, "a handler cannot wait for its own result")
        read = functools.partial(self._read, queue_state, command_id)
        record = await (
            read() if seconds == 0 else ResultWait(queue_state, command_id, seconds).last_record(read)
        )
        if record is None or record.state in UNFINISHED:
            raise TimeoutError(f"{settings.about(command_id)}: it did not end within the timeout.")
        if record.state == "cancelled":
            raise settings.error(ExecutionCancelled, command_id, "it was cancelled")
        if record.state == "succeeded":
            try:
                return _codec.decode(record.outcome)
            except ValueError as error:
                record = _codec.damaged("result", error)
        raise settings.failure(command_id, record)

    async def cancel(self, command_id: str) -> bool:
        """Cancel the command, and return `False` if it had already succeeded or failed.

        Its state is final at once. A handler that is running, on any replica, is then cancelled, and an
        external job is no longer checked.

        Cancellation:
            The command may have been cancelled. Calling again is harmless.

        Raises:
            KeyError: No such command is on record.
        """
        command_id = self._text("an id", command_id)
        state = await self._call_store(command_id, self._states.get().context.store.cancel(command_id))
        return state == "cancelled"

    async def serve(self, *, concurrency: int = 10) -> None:
        """Run commands of the registered types, up to `concurrency` at once, until `aclose`.

        It keeps going through any outage. If `aclose` was already called, it returns at once.

        Cancellation:
            Handlers are cancelled and awaited, and their commands go back to the queue, which stays open.
            Cancelling again does not cut that short.

        Raises:
            BackendError: The backend refused the first request, as it does a wrong password.
            Closed: The backend was closed or replaced.
            RuntimeError: This object is already serving.
        """
        concurrency = checks.count(f"{self._settings.label}: concurrency", concurrency)
        queue_state = self._states.get()
        if queue_state.is_closing:
            return
        queue_state.replicas = [each for each in queue_state.replicas if not each.finished.is_set()]
        if not all(each.is_stopping for each in queue_state.replicas):
            raise RuntimeError(f"{self._settings.label} is already serving. Raise its concurrency instead.")
        replica = Replica(queue_state.context, self._registrations, concurrency)
        queue_state.replicas.append(replica)
        try:
            await replica.finished.wait()
        except asyncio.CancelledError:
            replica.interrupt()
            # Wait for the runs, as our caller may close the backend next. Without `unwinding`, an anyio
            # cancel scope would cancel each wait again, and this loop would spin.
            with unwinding():
                while not replica.finished.is_set():
                    with contextlib.suppress(asyncio.CancelledError):
                        await queue_state.wait_for(replica)
            raise
        if replica.error is not None:
            raise replica.error

    async def aclose(self, timeout: Duration | None = None) -> None:
        """Stop taking and accepting commands, and wait for the running handlers. It may be called again.

        The commands that those handlers wait for are still run. The rest stay for other replicas. `state`,
        `cancel` and finished results remain available. Other event loops are not affected.

        Cancellation:
            The queue stays closed, and the handlers are untouched.

        Raises:
            TimeoutError: `timeout` passed. Handlers were cancelled and have ended, and their commands went
                back to the queue without counting as crashes.
            Deadlock: The caller is a handler. Nothing was closed.
        """
        settings = self._settings
        seconds = checks.timeout_seconds(f"{settings.label}: timeout", timeout)
        queue_state = self._states.get()
        if self._run_of_current_task(queue_state) is not None:
            raise settings.error(Deadlock, None, "a handler cannot wait for aclose. Call it in another task")
        queue_state.is_closing = True
        for replica in queue_state.replicas:
            replica.stop()
        interrupted = 0
        try:
            async with asyncio.timeout(seconds):
                for replica in queue_state.replicas:
                    await queue_state.wait_for(replica)
        except TimeoutError:
            interrupted = sum(replica.interrupt() for replica in queue_state.replicas)
            for replica in queue_state.replicas:
                await queue_state.wait_for(replica)
        queue_state.close()
        await queue_state.context.store.aclose()
        if interrupted:
            raise TimeoutError(
                f"{settings.label}: {interrupted} handler(s) outlasted the timeout and were cancelled."
            )

    def _start(self, loop: asyncio.AbstractEventLoop) -> QueueState:
        backend = overrides.resolve(self._backend, self._states)
        store = _store_opener(self._settings.label, backend)(self._name)
        identity, log = (backend, self._name), BurstLog(self._settings.label, loop)
        return QueueState(
            QueueContext(self._settings, store, self._lock, CompletionWatcher(store), identity, log), loop
        )

    def _open_state(self, command_id: str) -> QueueState:
        queue_state = self._states.get()
        if queue_state.is_closing and queue_state.callers_run() is None:
            raise self._settings.error(Closed, command_id, "the queue is closed to new commands")
        return queue_state

    def _text(self, what: str, value: object) -> str:
        if not isinstance(value, str):
            hint = ' Write @queue.handler("name").' * inspect.isfunction(value)
            raise TypeError(
                f"{self._settings.label}: {what} must be a str, not {type(value).__name__}.{hint}"
            )
        if not 0 < len(value) <= MAX_NAME_LENGTH:
            raise ValueError(f"{self._settings.label}: {what} must have 1 to {MAX_NAME_LENGTH} characters.")
        return str.__str__(value)

    def _register(self, command_type: str, registration: Registration) -> None:
        if command_type in self._registrations:
            raise ValueError(f"{self._settings.label}: the type {command_type!r} is already registered.")
        self._registrations[command_type] = registration
        for queue_state in self._states.all():
            for replica in queue_state.replicas:
                queue_state.loop.call_soon_threadsafe(replica.on_ready, command_type, 0)

    def _run_of_current_task(self, queue_state: QueueState) -> Run | None:
        run = queue_state.callers_run()
        return run if run is not None and run.handler is asyncio.current_task() else None

    async def _call_store(self, command_id: str, operation: Awaitable[T | None]) -> T:
        """Return the store's answer. `None` means that it has no such command."""
        try:
            answer = await operation
        except KeyedLockError as error:
            raise self._settings.relabel(error, command_id) from error.__cause__
        if answer is None:
            about = self._settings.about(command_id)
            raise KeyError(f"{about}: it was never enqueued, or retention has passed.")
        return answer

    async def _read(self, queue_state: QueueState, command_id: str) -> CommandRecord:
        return await self._call_store(command_id, queue_state.context.store.read(command_id))

    async def _find(self, search: Search) -> AsyncIterator[CommandInfo]:
        with self._settings.labelling(None):
            async for details in self._states.get().context.store.find(search):
                yield info_of(details)

    def _full(self, command_id: str) -> QueueFull:
        return self._settings.error(
            QueueFull, command_id, f"max_pending={self._settings.max_pending} is reached"
        )


def _seconds_until(what: str, delay: Duration | datetime) -> float:
    if not isinstance(delay, datetime):
        return checks.seconds(what, delay, allow_zero=True)
    if delay.utcoffset() is None:
        raise ValueError(f"{what} must be an aware datetime, as replicas need not share a time zone.")
    return checks.seconds(what, max(0, (delay - datetime.now(UTC)).total_seconds()), allow_zero=True)


def _store_opener(label: str, backend: object) -> Callable[[str], CommandStore]:
    """Return a function from a queue's name to its store on `backend`, or raise `TypeError`."""
    backend = overrides.unwrapped(backend)
    if isinstance(backend, MemoryBackend):
        return functools.partial(_open_in_memory, backend)
    if isinstance(backend, KeepsCommands):
        return backend.__keyedlock_commands__
    raise TypeError(
        f"{label}: {type(backend).__name__} cannot store commands, as only memory and Redis have a store "
        "for them. Use a MemoryBackend or a RedisBackend."
    )


def _open_in_memory(backend: MemoryBackend, name: str) -> CommandStore:
    store = backend.__keyedlock_store__(MemoryCommandStore, name)
    store.loops.get()
    return store
