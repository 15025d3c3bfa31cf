"""Unique jobs on Celery."""

# mypy: disable-error-code="import-not-found, import-untyped"

import contextlib
import functools
import inspect
import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from keyedlock import blocking
from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.errors import BackendUnavailable, Duplicate, HoldLost, KeyedLockError
from keyedlock._api.events import logger
from keyedlock._api.extras import needs_extra
from keyedlock._api.portable import decode_key, encode_key
from keyedlock.blocking._unique import count_as_running, pass_claim

with needs_extra("celery", "celery", "kombu"):
    from celery import Task, signals, states
    from celery.backends.base import DisabledBackend
    from celery.exceptions import Ignore, Reject, TimeLimitExceeded, WorkerLostError
    from kombu.utils import json

__all__ = ["UniqueTask"]

# The key travels with the message, as arguments need not come back from serialisation as they went in.
_KEY_HEADER = "keyedlock_key"
_PUT_OFF_HEADER = "keyedlock_put_off"
_PUT_OFF_FOR = 1.0
# The options that tie a job to other jobs.
_WORKFLOW_OPTIONS = ("parent_id", "link", "link_error", "chain", "chord", "group_id")


@dataclass(frozen=True)
class _NextRun:
    task_id: str
    ttl: float | None


@dataclass
class _Attempt:
    key: Hashable
    task_id: str
    is_running: bool = False
    # Whether a message with this job's id and key is on its way, as after `retry`.
    comes_again: bool = False
    # The job of the same key that this attempt has enqueued, and that gets the claim after it.
    next_run: _NextRun | None = None
    holds: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class _WillBeRedelivered(Exception):
    """Leaves a `running` block with the claim kept."""


class UniqueTask(Task):  # type: ignore[misc]
    """A task with one job for each key, from `delay` until it has ended, its retries included.

    Write `@app.task(base=UniqueTask, unique=jobs, unique_on="account")`.

    Attributes:
        unique: The `keyedlock.blocking.UniqueJobs` that keeps the claims. Several tasks may share one.
        unique_on: The name of an argument, several names, or a function of the task's arguments. The key
            is a tuple of the task's name and those values. The default is all the arguments.
        unique_ttl: A job that has not started this long after it was due loses its claim. This is what frees
            the key of a job that Celery lost. `None` leaves that to a `Reaper`.
    """

    unique: blocking.UniqueJobs[Any]
    unique_on: str | Sequence[str] | Callable[..., object] | None = None
    unique_ttl: Duration | None = 3600

    def __init__(self) -> None:
        super().__init__()
        label = f"UniqueTask {self.name!r}"
        if not isinstance(getattr(self, "unique", None), blocking.UniqueJobs):
            raise TypeError(f"{label}: unique= must be a keyedlock.blocking.UniqueJobs.")
        ttl = self.unique_ttl
        self._ttl = None if ttl is None else checks.seconds(f"{label}: unique_ttl", ttl)
        # From the class, or a function would be bound to the task.
        self._values_of = _value_reader(label, inspect.signature(self.run), type(self).unique_on)

    def apply_async(
        self, args: Any = None, kwargs: Any = None, task_id: str | None = None, *rest: Any, **options: Any
    ) -> Any:
        """Claim the key and publish the job; or return the result object of the job that has the key.

        A job that has a `task_id`, or is part of a workflow, is published even then. So is the next run
        that a job enqueues for its own key.

        Raises:
            BackendUnavailable: The claim could not be made, and nothing was published.
        """
        is_awaited = _is_awaited(task_id, rest, options)
        key, task_id = self._key(args or (), kwargs or {}), task_id or str(uuid.uuid4())
        ttl = None if self._ttl is None else self._ttl + self._seconds_until_due(options)
        options["headers"] = {**(options.get("headers") or {}), _KEY_HEADER: encode_key(key)}
        publish = functools.partial(super().apply_async, args, kwargs, task_id, *rest, **options)
        sender = self._running_attempt(key)
        if sender is not None and sender.task_id != task_id:
            if sender.next_run is not None and not is_awaited:
                return self.AsyncResult(sender.next_run.task_id)
            return self._publish_next_run(sender, _NextRun(task_id, ttl), publish)
        attempt = getattr(self.request, "keyedlock_attempt", None) if task_id == self.request.id else None
        try:
            self.unique.claim(key, task_id, ttl=ttl)
        except Duplicate as error:
            if not is_awaited:
                return self.AsyncResult(error.job_id)
        except BackendUnavailable:
            if attempt is None:  # A retry has its claim already, and must not be lost.
                raise
        is_own_retry = attempt is not None and attempt.key == key
        try:
            result = publish()
        except BaseException:
            if not is_own_retry:
                self._release(key, task_id)
            raise
        if attempt is not None and is_own_retry:
            attempt.comes_again = True
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run a job under its claim. A plain call of the task claims nothing."""
        request = self.request
        if request.called_directly or hasattr(request, "keyedlock_attempt"):
            return super().__call__(*args, **kwargs)
        request.keyedlock_attempt = attempt = _Attempt(self._key_in(request), request.id)
        if request.is_eager and self._running_attempt(attempt.key) is not None:
            # An eager next run is called by its sender, so it cannot wait for that to end.
            return self.run(*args, **kwargs)
        with contextlib.ExitStack() as block:
            try:
                block.enter_context(self._running(attempt))
            except (Duplicate, BackendUnavailable, HoldLost) as error:
                waits_for = (request.id, request.parent_id)
                if request.is_eager or (isinstance(error, Duplicate) and error.job_id not in waits_for):
                    raise
                raise self._put_off(request) from error
            if _PUT_OFF_HEADER in (request.headers or {}) and self._has_succeeded(request):
                raise Ignore
            return self.run(*args, **kwargs)

    @contextlib.contextmanager
    def _running(self, attempt: _Attempt) -> Any:
        """Keep the claim exactly when the job will come again, whatever the task returned or raised."""
        error = None
        running = self.unique.running(attempt.key, attempt.task_id, keep_on=_WillBeRedelivered, ttl=self._ttl)
        with contextlib.suppress(_WillBeRedelivered), running as run, attempt.holds:
            attempt.is_running = True
            try:
                yield
            except Exception as raised:
                error = raised
            finally:
                attempt.is_running = False
            if attempt.comes_again or (isinstance(error, Reject) and error.requeue):
                raise _WillBeRedelivered
            if attempt.next_run is not None and not run.lost:
                self._pass_claim(attempt, attempt.next_run)
        if error is not None:
            raise error

    def _running_attempt(self, key: Hashable) -> _Attempt | None:
        """Return the attempt that the caller is inside of, if it has `key`."""
        for request in self.request_stack.stack:
            attempt: _Attempt | None = getattr(request, "keyedlock_attempt", None)
            if attempt is not None and attempt.is_running and attempt.key == key:
                return attempt
        return None

    def _publish_next_run(self, sender: _Attempt, next_run: _NextRun, publish: Callable[[], Any]) -> Any:
        """The sender keeps the claim until it has ended, as it may yet be retried or delivered again."""
        if self.app.conf.task_always_eager:
            return publish()
        # An older worker does not wait for a job's parent, but it does put off a job that is running.
        # That is all the hold is for, so an outage must not end the series over it.
        with contextlib.suppress(KeyedLockError):
            sender.holds.enter_context(count_as_running(self.unique, sender.key, next_run.task_id))
        result = publish()
        sender.next_run = sender.next_run or next_run
        return result

    def _pass_claim(self, attempt: _Attempt, next_run: _NextRun) -> None:
        try:
            pass_claim(self.unique, attempt.key, attempt.task_id, next_run.task_id, next_run.ttl)
            # If it was discarded before it had the claim, nobody else will free that.
            if self._state_of(next_run.task_id) in states.READY_STATES:
                self._release(attempt.key, next_run.task_id)
        except Exception as error:  # The job keeps its result, and the next run claims when it starts.
            logger.warning(
                "UniqueTask %r: the claim may not have passed to job %r. %s",
                self.name,
                next_run.task_id,
                error,
            )

    def _put_off(self, request: Any) -> Exception:
        """Publish the message again, spending no retry, and return what to raise.

        Its last run may be just ending, or be that of a killed worker whose lease has yet to run out.
        Or the job that enqueued it still has the key.
        """
        headers = {**(request.headers or {}), _PUT_OFF_HEADER: True}
        again = self.signature_from_request(request, countdown=_PUT_OFF_FOR, headers=headers)
        try:
            super().apply_async(again.args, again.kwargs, **again.options)
        except Exception as error:
            return Reject(error, requeue=True)  # type: ignore[no-any-return]
        return Ignore()  # type: ignore[no-any-return]

    def _has_succeeded(self, request: Any) -> bool:
        """A job that must run again can be on record as failed, and a retry even as successful."""
        return not request.retries and self._state_of(request.id) == states.SUCCESS

    def _state_of(self, task_id: str) -> object:
        return None if isinstance(self.backend, DisabledBackend) else self.AsyncResult(task_id).state

    def _key(self, args: Sequence[object], kwargs: dict[str, object]) -> Hashable:
        try:
            return (self.name, *map(_key_part, self._values_of(*args, **kwargs)))
        except TypeError as error:
            raise TypeError(
                f"UniqueTask {self.name!r}: cannot make a key of these arguments: {error}"
            ) from error

    def _key_in(self, request: Any) -> Hashable:
        """A message from `send_task` has no header."""
        text = (request.headers or {}).get(_KEY_HEADER)
        return decode_key(text) if text else self._key(request.args or (), request.kwargs or {})

    def _seconds_until_due(self, options: dict[str, Any]) -> float:
        eta = options.get("eta")
        if options.get("countdown") or not eta:
            return max(0.0, float(options.get("countdown") or 0))
        eta = datetime.fromisoformat(eta) if isinstance(eta, str) else eta
        eta = eta if eta.tzinfo else eta.replace(tzinfo=self.app.timezone)
        return max(0.0, float((eta - datetime.now(UTC)).total_seconds()))

    def _release(self, key: Hashable, task_id: str) -> None:
        try:
            self.unique.release(key, task_id)
        except KeyedLockError as error:
            logger.warning("UniqueTask %r: the claim of job %r may remain. %s", self.name, task_id, error)


def _is_awaited(task_id: str | None, rest: Sequence[object], options: dict[str, Any]) -> bool:
    """Say whether anything but the returned result object can depend on this very job.

    Celery gives an id in advance to a retry, a replacement and every part of a canvas. A lone callback
    has none, but is sent with its `parent_id`.
    """
    given = dict(zip(("producer", "link", "link_error"), rest, strict=False)) | options
    return bool(task_id) or any(given.get(name) for name in _WORKFLOW_OPTIONS)


def _value_reader(label: str, signature: inspect.Signature, unique_on: object) -> Callable[..., list[object]]:
    if callable(unique_on):
        checks.plain_function(f"{label}: unique_on", unique_on)
        return lambda *args, **kwargs: [unique_on(*args, **kwargs)]
    names = list(signature.parameters) if unique_on is None else unique_on
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, list | tuple):
        raise TypeError(f"{label}: unique_on must be an argument's name, a list of them or a function.")
    for name in names:
        if name not in signature.parameters:
            raise ValueError(
                f"{label}: unique_on names {name!r}, which is not among its arguments {signature}."
            )

    def read(*args: object, **kwargs: object) -> list[object]:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return [call.arguments[name] for name in names]

    return read


def _key_part(value: object) -> Hashable:
    """Return `value` as part of a key. What cannot be one, such as a dict, becomes JSON in bytes."""
    if isinstance(value, list | tuple):
        return tuple(map(_key_part, value))
    try:
        return decode_key(encode_key(value))
    except TypeError:
        dumps: Callable[..., str] = json.dumps
        return dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _on_revoked(sender: object, request: Any, **_: object) -> None:
    if isinstance(sender, UniqueTask):
        sender._release(sender._key_in(request), request.id)


def _on_failure(sender: Any, task_id: str, exception: object, args: Any, kwargs: Any, **_: object) -> None:
    """A killed child cannot free its claim, so its parent does, unless the job is delivered again."""
    if not (isinstance(sender, UniqueTask) and isinstance(exception, WorkerLostError | TimeLimitExceeded)):
        return
    acks_on_timeout = getattr(sender, "acks_on_timeout", sender.acks_on_failure_or_timeout)
    if isinstance(exception, WorkerLostError) or not sender.acks_late or acks_on_timeout:
        sender._release(sender._key(args or (), kwargs or {}), task_id)


signals.task_revoked.connect(_on_revoked)
signals.task_failure.connect(_on_failure)
