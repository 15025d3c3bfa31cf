"""Running one delivered command: take the lock, run the user's function, record how it went."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial

from keyedlock._api.errors import AcquireTimeout, BackendError, BackendUnavailable, HoldLost, KeyedLockError
from keyedlock._api.events import Event, logger
from keyedlock._api.retry import Attempts
from keyedlock._jobs.calls import warn_of_endless_retry
from keyedlock._loop.cancellation import is_cancelling
from keyedlock.commands import _codec
from keyedlock.commands._command import RUNNING, Command, Registration
from keyedlock.commands._context import QueueContext, lock_key
from keyedlock.commands._store import (
    CommandRecord,
    Delivery,
    Pause,
    Rejection,
    Suspect,
    Turn,
)
from keyedlock.commands._workers import WorkerSlot

# The seconds after which a command that could not run here is delivered again:
# Its lock was taken. If nobody is running the command, its last runner is about to release the lock.
_LOCKED_DELAY = 0.1
# It is an external job, and this replica has a plain handler for its type.
_WRONG_KIND_DELAY = 1.0
# Its lock or its record could not be reached.
_FAILED_DELAY = 1.0

# The seconds between tries to write a run's outcome.
_OUTAGE_DELAY = 0.1

current_run: ContextVar["Run | None"] = ContextVar("keyedlock_command", default=None)


class Run:
    """One delivery, from taking its lock to writing its outcome.

    `work` runs in one task and the user's function in another, `handler`. So cancelling the function never
    interrupts the write of its outcome.
    """

    def __init__(
        self,
        context: QueueContext,
        delivery: Delivery,
        registration: Registration,
        slot: WorkerSlot,
        *,
        may_be_suspect: bool,
        is_awaited: bool,
    ) -> None:
        self.context = context
        self.delivery = delivery
        self.lock_key = lock_key(delivery)
        self.slot = slot
        # Set if the command was not begun, because it has to go through the quarantine.
        self.suspect: Suspect | None = None
        self.handler: asyncio.Task[None] | None = None
        # Set once the replica is closing. A write that fails is then not retried.
        self.is_shutting_down = False
        # Whether a closing replica's handler waits for it, so that it begins all the same.
        self.is_awaited = is_awaited
        self._registration = registration
        self._attempts = Attempts(registration.retry)
        self._may_be_suspect = may_be_suspect
        self._token = 0
        self._is_stopped = self._needs_state_check = self._was_interrupted = False
        self._task: asyncio.Task[None] | None = None
        self._state_check: asyncio.Task[None] | None = None
        # What to tell the store if the run ended at this point.
        self._pending_write: Callable[[], Awaitable[None]] | None = self._pause("unstarted")

    @property
    def is_under_way(self) -> bool:
        """Whether the user's function has begun, and how it went is not yet on record."""
        return self.handler is not None and self._pending_write is not None

    @property
    def is_forced_to_stop(self) -> bool:
        """Whether the replica is closing, and has cancelled the user's function."""
        return self.is_shutting_down and self._is_stopped

    def decline(self) -> None:
        """Make `work` requeue the command without running it."""
        self._is_stopped = True
        self._pending_write = self._pause("unstarted", _LOCKED_DELAY)

    def stop(self) -> bool:
        """Cancel the user's function once, or keep it from starting. Say whether it was running."""
        was_stopped, self._is_stopped = self._is_stopped, True
        if self.handler is None or self.handler.done():
            return False
        return was_stopped or self.handler.cancel()

    async def work(self) -> None:
        context, self._task = self.context, asyncio.current_task()
        try:
            if not self._is_stopped and (self.is_awaited or not self.is_shutting_down):
                async with context.lock(self.lock_key, timeout=0) as hold:
                    self._token = hold.fencing_token
                    with context.completions.watching(self.delivery.id, self._on_hint):
                        await self._run_turn(lambda: hold.lost)
                    await self._write_outcome()
        except HoldLost:
            pass  # The lock has reported it.
        except AcquireTimeout:
            self.decline()
        except KeyedLockError as error:
            context.settings.report(context.settings.relabel(error, self.delivery.id))
            self._pending_write = self._pause("unstarted", _FAILED_DELAY)
        except asyncio.CancelledError:
            # Only the end of the loop cancels this task. That is a forced shutdown, so it must not count as
            # a crash.
            self.is_shutting_down = True
            if self._was_interrupted:
                self._pending_write = self._pause("stopped")
            await self._write_outcome()
            raise
        finally:
            if self._state_check is not None:
                self._state_check.cancel()
        # This needs no lock: the fencing token keeps it from overwriting a later run's work.
        await self._write_outcome()

    async def _run_turn(self, is_lost: Callable[[], bool]) -> None:
        settings = self.context.settings
        turn = await self.context.store.begin(
            self.delivery,
            self._token,
            settings.max_attempts,
            settings.retention,
            may_be_suspect=self._may_be_suspect,
        )
        if not isinstance(turn, Turn):
            self._pending_write = None
            if isinstance(turn, Suspect):
                self.suspect = turn
            elif turn is not None:
                settings.report(settings.failure(self.delivery.id, turn))
        elif turn.handle is not None and self._registration.check is None:
            self._pending_write = self._pause("waiting", _WRONG_KIND_DELAY, turn.handle)
        else:
            if turn.failures:
                await self._recall_failures(turn)
            if turn.follows_crash:
                settings.emit(Event("retry", settings.name, self.delivery.id, fencing_token=self._token))
            # Not `create_task`: an eager task factory would run the function before `stop` could reach it.
            self.handler = asyncio.Task(
                self._call(turn, is_lost), name=f"keyedlock-command-{self.delivery.id}"
            )
            if self._needs_state_check:
                self._on_hint()
            with contextlib.suppress(asyncio.CancelledError):
                await self.handler
            # asyncio passes this task's cancellation on to the handler, where `_call` swallows it.
            if is_cancelling(self._task):
                raise asyncio.CancelledError

    async def _recall_failures(self, turn: Turn) -> None:
        """The store counts all failures as one. A list of retries keeps its counts in the latest failure."""
        attempts = self._attempts
        if len(attempts.counts) == 1:
            attempts.counts = [turn.failures]
        elif attempts.counts and (details := await self.context.store.details(self.delivery.id)):
            attempts.counts = _codec.read_counts(details.failure, len(attempts.counts))

    async def _call(self, turn: Turn, is_lost: Callable[[], bool]) -> None:
        if self._is_stopped or is_lost():
            return
        current_run.set(self)
        registration = self._registration
        try:
            params, key = _codec.decode(turn.params), _codec.key_of(self.delivery.key)
            command = Command(self.delivery.id, params, turn.attempt, fencing_token=self._token, key=key)
            handle = None if turn.handle is None else _codec.decode(turn.handle)
        except ValueError as error:
            self._fail(_codec.damaged("parameters or handle", error))
            return
        self._pending_write = self._pause("lost")
        try:
            if registration.check is None:
                self._succeed(await self._handle(command))
            elif turn.handle is None:
                self._keep_handle(await _value_of(registration.start(command)))
            elif (answer := await _value_of(registration.check(command, handle))) is RUNNING:
                self._pending_write = self._pause("waiting", registration.every, turn.handle)
            else:
                self._succeed(answer)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            if self.handler is None or asyncio.current_task(self.handler.get_loop()) is not self.handler:
                raise  # Its loop was abandoned, and the garbage collector is closing it.
            self._on_error(error, is_lost())

    async def _handle(self, command: Command) -> object:
        start, timeout = self._registration.start, self._registration.timeout
        if timeout is None:
            return await _value_of(start(command))
        try:
            async with asyncio.timeout(timeout) as limit:
                return await _value_of(start(command))
        except TimeoutError as error:
            if not limit.expired():
                raise
            raise TimeoutError(f"the handler ran for longer than timeout={timeout:g}") from error.__cause__

    def _on_error(self, error: BaseException, is_lost: bool) -> None:
        is_cancellation = isinstance(error, asyncio.CancelledError)
        # The run's own task is cancelled when its hold is lost, and when its loop ends.
        was_interrupted = self._is_stopped or is_cancelling(self._task)
        if not (was_interrupted or (is_cancellation and is_cancelling(self.handler))):
            self._retry_or_fail(error)
            return
        if not is_cancellation:
            about = self.context.settings.about(self.delivery.id)
            logger.error("%s: it raised while it was being cancelled.", about, exc_info=error)
        self._was_interrupted = not is_lost
        # Only a cancellation by `stop` is free. Any other counts as a crash, or a handler that cancels itself
        # would be run again for ever.
        if self._is_stopped and not is_lost:
            self._pending_write = self._pause("stopped")

    def _succeed(self, result: object) -> None:
        try:
            self._pending_write = self._finish(
                CommandRecord("succeeded", _codec.encode("The result", result))
            )
        except (TypeError, ValueError) as error:
            self._fail(_codec.failure_of(error), error)  # The work is done, so it is not retried.

    def _keep_handle(self, handle: object) -> None:
        try:
            started = _codec.encode("The handle", handle)
        except (TypeError, ValueError) as error:
            self._fail(_codec.failure_of(error), error)  # Another `start` would do no better.
        else:
            self._pending_write = self._pause("waiting", self._registration.every, started)

    def _retry_or_fail(self, error: BaseException) -> None:
        settings, command_id, record = self.context.settings, self.delivery.id, _codec.failure_of(error)
        attempts = self._attempts
        try:
            delay = attempts.delay_after(error)
        except Exception:
            logger.exception("%s: its Retry raised, so it is not retried.", settings.about(command_id))
            delay = None
        if delay is None:
            self._fail(record, error)
        else:
            self._pending_write = self._pause(
                "retrying", delay, _codec.with_counts(record.outcome, attempts.counts)
            )
            if attempts.is_endless:
                warn_of_endless_retry(self.context.log, settings.about(command_id), attempts, error, delay)
            settings.emit(Event("retry", settings.name, command_id, fencing_token=self._token, error=error))

    def _fail(self, record: CommandRecord, raised: BaseException | None = None) -> None:
        self._pending_write = self._finish(record)
        self.context.settings.report(self.context.settings.failure(self.delivery.id, record), raised=raised)

    def _finish(self, record: CommandRecord) -> Callable[[], Awaitable[None]]:
        return partial(self.context.store.finish, self.delivery, self._token, record)

    def _pause(self, why: Pause, delay: float = 0, note: str | None = None) -> Callable[[], Awaitable[None]]:
        return lambda: self.context.store.pause(self.delivery, self._token, why, delay, note)

    async def _write_outcome(self) -> None:
        """Make the pending write, if there is one.

        So that a result is not lost, this retries through an outage, and through a refusal such as a revoked
        permission. It gives up on a `Rejection`, on a closed backend, and at shutdown.
        """
        settings, has_failed = self.context.settings, False
        while self._pending_write is not None:
            try:
                await self._pending_write()
            except KeyedLockError as error:
                if not has_failed:
                    has_failed = True
                    settings.report(settings.relabel(error, self.delivery.id))
                may_be_transient = isinstance(error, BackendUnavailable | BackendError)
                if may_be_transient and not isinstance(error, Rejection) and not self.is_shutting_down:
                    await asyncio.sleep(_OUTAGE_DELAY)
                    continue
            self._pending_write = None

    def _on_hint(self) -> None:
        self._needs_state_check = True
        if self.handler is not None and (self._state_check is None or self._state_check.done()):
            self._state_check = asyncio.Task(self._stop_if_cancelled(), name="keyedlock-command-inquiry")

    async def _stop_if_cancelled(self) -> None:
        """Stop the function if its command is gone or was cancelled, even if it is queued again by now."""
        while self._needs_state_check:
            self._needs_state_check = False
            with contextlib.suppress(KeyedLockError):  # Another hint follows the outage.
                record = await self.context.store.read(self.delivery.id)
                if record is None or record.state != "running":
                    self.stop()


async def _value_of(answer: object) -> object:
    """Return the result of a user's function, whether that function is async or plain."""
    return await answer if inspect.isawaitable(answer) else answer


def live_run() -> Run | None:
    """Return the unfinished run that the calling task belongs to, or was started by."""
    run = current_run.get()
    if run is None or run.handler is None or run.handler.done():
        return None
    return run if run.handler.get_loop() is asyncio.get_running_loop() else None
