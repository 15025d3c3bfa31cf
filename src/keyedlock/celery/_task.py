"""`UniqueTask`: each step in the life of a Celery job, as an operation on its claim.

- A job's key is worked out once. It then travels in a header, as arguments need not come back from
  serialisation as they went in.
- Only a job that nothing else refers to can be left out, or refused, when it is sent. Any other is published
  whatever became of its claim, and its worker decides.
- A claim outlasts a run only while a message of its job is with the broker.
- A claim is freed before its job's failure is stored, or a `delay` that follows would return the dead job.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import contextlib
import functools
import hashlib
import importlib
import inspect
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from celery import Task, signals, states
from celery.backends.base import DisabledBackend
from celery.exceptions import Ignore, Reject, Retry, TimeLimitExceeded, WorkerLostError
from kombu.utils import json
from kombu.utils.imports import symbol_by_name

from keyedlock import blocking
from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.errors import BackendUnavailable, Duplicate, HoldLost, KeyedLockError, may_have_arrived
from keyedlock._api.events import logger
from keyedlock._api.portable import decode_key, encode_key
from keyedlock._unique.jobs import WHILE_RUNNING
from keyedlock.blocking._unique import abandon_claim, count_as_running, pass_claim

_KEY_HEADER = "keyedlock_key"
_PUT_OFF_HEADER = "keyedlock_put_off"
_PUT_OFF_FOR = 1.0
# From `signature_from_request` to `apply_async`: the job's id, and its key. The header would not do, as
# programs replace a retry's headers, and copy a job's headers to other jobs.
_KNOWN_KEY_OPTION = "keyedlock_known_key"

_ANY_TASK_ID = str(uuid.UUID(int=0))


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


class KeyMaker:
    """Applies one task's `unique_on`. Processes of every release must arrive at the same key."""

    def __init__(self, label: str, task: Any, unique_on: object) -> None:
        self._label = label
        self._task = task
        self._signature = inspect.signature(task.run)
        if callable(unique_on):
            checks.plain_function(f"{label}: unique_on", unique_on)
        self._unique_on = unique_on if callable(unique_on) else self._checked_names(unique_on)

    def key_of(self, args: Sequence[object] | None, kwargs: Mapping[str, object] | None) -> Hashable:
        try:
            parts = tuple(map(_key_part, self._values(args or (), kwargs or {})))
        except TypeError as error:
            raise TypeError(f"{self._label}: cannot make a key of these arguments: {error}") from error
        key = (self._task.name, *parts)
        try:
            encode_key((key, _ANY_TASK_ID))  # A job runs under a lock on this pair.
        except ValueError:
            return self._task.name, b"sha256:" + hashlib.sha256(ascii(parts).encode()).hexdigest().encode()
        return key

    def _values(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        if callable(self._unique_on):
            return [self._unique_on(*args, **kwargs)]
        # With `pydantic=True`, a model and the dict that Celery sends for it are the same argument.
        if dump_models := getattr(self._task, "_dump_pydantic_arguments", None):
            args, kwargs = dump_models(args, kwargs)
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        return [call.arguments[name] for name in self._unique_on]

    def _checked_names(self, unique_on: object) -> Sequence[str]:
        label, signature = self._label, self._signature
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
        return names


def _key_part(value: object) -> Hashable:
    """Return `value` as part of a key. What cannot be one, such as a dict, becomes JSON in bytes."""
    if isinstance(value, list | tuple):
        return tuple(map(_key_part, value))
    try:
        return decode_key(encode_key(value))
    except (TypeError, ValueError):
        dumps: Callable[..., str] = json.dumps
        return dumps(value, sort_keys=True, separators=(",", ":")).encode()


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
        self._keys = KeyMaker(label, self, type(self).unique_on)
        # Each task has a class of its own. The claim goes around whatever `__call__` that has inherited,
        # since one such as Flask's calls no other.
        own_class: Any = type(self)
        own_class.__call__ = _under_claim(own_class.__call__)
        self.before_start: Any = functools.partial(self._prepare, self.before_start)

    def apply_async(
        self, args: Any = None, kwargs: Any = None, task_id: str | None = None, *rest: Any, **options: Any
    ) -> Any:
        """Claim the key and publish the job; or return the result object of the job that has the key.

        A job that has a `task_id`, or is part of a workflow, is published even then, and also if the claim
        fails. So is the next run that a job enqueues for its own key.

        Raises:
            BackendUnavailable: The claim could not be made, and nothing was published.
        """
        stands_alone = _stands_alone(task_id, *rest, **options)
        task_id = task_id or str(uuid.uuid4())
        known_key = options.pop(_KNOWN_KEY_OPTION, {}).get(task_id)
        key = decode_key(known_key) if known_key else self._keys.key_of(args, kwargs)
        ttl = None if self._ttl is None else self._ttl + _seconds_until_due(options)
        options["headers"] = {**(options.get("headers") or {}), _KEY_HEADER: encode_key(key)}
        publish = functools.partial(super().apply_async, args, kwargs, task_id, *rest, **options)

        sender = self._running_attempt(key)
        if sender is not None and sender.task_id != task_id:
            if sender.next_run is not None and stands_alone:
                return self.AsyncResult(sender.next_run.task_id)
            return self._publish_next_run(sender, _NextRun(task_id, ttl), publish)
        if not stands_alone:
            # If the key is still taken or refused when the job starts, it fails with that error.
            with contextlib.suppress(KeyedLockError):
                self.unique.claim(key, task_id, ttl=ttl)
        elif (holder := self._claim(key, task_id, ttl)) != task_id:
            return self.AsyncResult(holder)
        try:
            result = publish()
        except BaseException:
            abandon_claim(self.unique, key, task_id)
            raise
        if sender is not None:
            sender.comes_again = True
        return result

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """Call `delay` when Django's transaction commits, as Celery's `DjangoTask` does."""
        _on_commit(functools.partial(self.delay, *args, **kwargs))

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """Call `apply_async` when Django's transaction commits, as Celery's `DjangoTask` does."""
        _on_commit(functools.partial(self.apply_async, *args, **kwargs))

    def signature_from_request(self, request: Any = None, *args: Any, **options: Any) -> Any:
        """Return the signature that sends a job again, as for a retry. It keeps the job's key."""
        request = self.request if request is None else request
        again = super().signature_from_request(request, *args, **options)
        if request.id is not None:
            again.options[_KNOWN_KEY_OPTION] = {request.id: encode_key(self._key_in(request))}
        return again

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run a job under its claim. A plain call of the task claims nothing."""
        call = super().__call__
        # Like Celery, bypass `Task.__call__` for a job. That would give the task a copy of its request.
        if not self.request.called_directly and call.__func__ is Task.__call__:
            call = self.run
        return call(*args, **kwargs)

    def start_strategy(self, *args: Any, **kwargs: Any) -> Any:
        """Called by a worker as it starts. It adds to the task's `Request` class, which may be your own."""
        find_class: Callable[[object], type] = symbol_by_name
        if not issubclass(base := find_class(self.Request), _AbandonsOnDeath):
            self.Request: Any = type(base.__name__, (_AbandonsOnDeath, base), {})
        return super().start_strategy(*args, **kwargs)

    def _claim(self, key: Hashable, task_id: str, ttl: float | None) -> Any:
        """Return the id of the job that has the key afterwards."""
        try:
            self.unique.claim(key, task_id, ttl=ttl)
        except Duplicate as error:
            return error.job_id
        except BackendUnavailable as error:
            if may_have_arrived(error):  # The caller has waited long enough, so free it in the background.
                abandon_claim(self.unique, key, task_id, wait=False)
            raise
        return task_id

    def _prepare(self, before_start: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """A job is never called if `before_start` raises."""
        try:
            before_start(*args, **kwargs)
        except Exception as error:
            if not isinstance(error, Retry) and not self._is_requeued_by(error):
                self._abandon(self.request)
            raise

    def _run_job(self, request: Any, work: Callable[[], Any]) -> Any:
        request.keyedlock_attempt = attempt = _Attempt(self._key_in(request), request.id)
        if request.is_eager and self._running_attempt(attempt.key) is not None:
            # An eager next run is called by its sender, so it cannot wait for that to end.
            return work()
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
            return work()

    @contextlib.contextmanager
    def _running(self, attempt: _Attempt) -> Iterator[None]:
        """Keep the claim exactly when the job will come again, whatever the task returned or raised."""
        error = None
        # Without `acks_late` the broker has forgotten the message by now, so the job dies with its worker.
        ttl = self._ttl if self.acks_late else WHILE_RUNNING
        running = self.unique.running(attempt.key, attempt.task_id, keep_on=_WillBeRedelivered, ttl=ttl)
        with contextlib.suppress(_WillBeRedelivered), running as run, attempt.holds:
            attempt.is_running = True
            try:
                yield
            except Exception as raised:
                error = raised
            finally:
                attempt.is_running = False
            if attempt.comes_again or self._is_requeued_by(error):
                raise _WillBeRedelivered
            if attempt.next_run is not None and not run.lost:
                self._pass_claim(attempt, attempt.next_run)
        if error is not None:
            raise error

    def _is_requeued_by(self, outcome: object) -> bool:
        return isinstance(outcome, Reject) and bool(outcome.requeue and self.acks_late)

    def _running_attempt(self, key: Hashable) -> _Attempt | None:
        """Return the attempt that the caller is inside of, if it has `key`."""
        for request in self.request_stack.stack:
            attempt = _attempt_of(request)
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
                abandon_claim(self.unique, attempt.key, next_run.task_id)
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
        Or the job that enqueued it still has the key, or the claims are out of reach.
        """
        headers = {**(request.headers or {}), _PUT_OFF_HEADER: True}
        again = super().signature_from_request(request, countdown=_PUT_OFF_FOR, headers=headers)
        try:
            super().apply_async(again.args, again.kwargs, **again.options)
        except Exception as error:
            if self.acks_late:
                return Reject(error, requeue=True)  # type: ignore[no-any-return]
            # The broker has no message to give back, so the job fails.
            self._abandon(request)
            return error
        return Ignore()  # type: ignore[no-any-return]

    def _has_succeeded(self, request: Any) -> bool:
        """A job that must run again can be on record as failed, and a retry even as successful."""
        return not request.retries and self._state_of(request.id) == states.SUCCESS

    def _state_of(self, task_id: str) -> object:
        return None if isinstance(self.backend, DisabledBackend) else self.AsyncResult(task_id).state

    def _key_in(self, request: Any) -> Hashable:
        """A message from `send_task` has no header."""
        text = (request.headers or {}).get(_KEY_HEADER)
        return decode_key(text) if text else self._keys.key_of(request.args, request.kwargs)

    def _abandon(self, request: Any, *, was_killed: bool = False) -> None:
        try:
            abandon_claim(self.unique, self._key_in(request), request.id, was_killed=was_killed)
        except Exception as error:  # Celery has yet to record how the job ended.
            logger.warning("UniqueTask %r: the claim of job %r may remain. %s", self.name, request.id, error)


def _under_claim(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def call_under_claim(task: UniqueTask, /, *args: Any, **kwargs: Any) -> Any:
        request, work = task.request, functools.partial(call, task, *args, **kwargs)
        return work() if request.called_directly or _attempt_of(request) else task._run_job(request, work)

    return call_under_claim


def _on_commit(send: Callable[[], object]) -> None:
    importlib.import_module("django.db.transaction").on_commit(send)  # Only a Django project has it.


def _attempt_of(request: object) -> _Attempt | None:
    return getattr(request, "keyedlock_attempt", None)


def _stands_alone(
    task_id: str | None,
    producer: object = None,
    link: object = None,
    link_error: object = None,
    *_: object,
    **options: Any,
) -> bool:
    """Say whether the result object that `apply_async` returns is all that refers to this job.

    Celery gives an id in advance to a retry, a replacement and every part of a canvas. A lone callback
    has none, but is sent with its `parent_id`.
    """
    return not (task_id or link or link_error or options.get("parent_id"))


def _seconds_until_due(options: dict[str, Any]) -> float:
    eta = options.get("eta")
    if options.get("countdown") or not eta:
        return max(0.0, float(options.get("countdown") or 0))
    eta = datetime.fromisoformat(eta) if isinstance(eta, str) else eta
    eta = eta if eta.tzinfo else eta.replace(tzinfo=UTC)  # As a worker reads it, whatever the app's timezone.
    return max(0.0, float((eta - datetime.now(UTC)).total_seconds()))


# The ways in which Celery ends a job without our block seeing it.


class _AbandonsOnDeath:
    """Part of a worker's `Request`. A killed child cannot free its claim, so its parent does.

    Celery's signals would come too late, as it sends them after it has stored the failure.
    """

    def on_failure(self: Any, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> Any:
        error = getattr(exc_info.exception, "exc", exc_info.exception)  # The pool may have wrapped it.
        if isinstance(error, TimeLimitExceeded) and not return_ok:
            self._abandon_at_time_limit()
        elif isinstance(error, WorkerLostError) and not self._outlives_child():
            self.task._abandon(self._context, was_killed=True)
        return super().on_failure(exc_info, send_failed_event, return_ok)  # type: ignore[misc]

    def on_timeout(self: Any, soft: bool, timeout: float) -> None:
        if not soft:
            self._abandon_at_time_limit()
        super().on_timeout(soft, timeout)  # type: ignore[misc]

    def _announce_revoked(self: Any, reason: str, terminated: bool, *args: Any, **kwargs: Any) -> None:
        self.task._abandon(self._context, was_killed=terminated)
        super()._announce_revoked(reason, terminated, *args, **kwargs)  # type: ignore[misc]

    def _abandon_at_time_limit(self: Any) -> None:
        if self.task.acks_on_timeout or not self.task.acks_late:
            self.task._abandon(self._context, was_killed=True)

    def _outlives_child(self: Any) -> bool:
        """Say whether Celery will retry the job, or give it back to the broker."""
        task = self.task
        if task.retry_on_worker_lost:
            return task.max_retries is None or bool(self._context.retries < task.max_retries)
        return bool(task.acks_late and task.reject_on_worker_lost)


def _on_failure(sender: object, exception: object, **_: object) -> None:
    """Celery fails a job that was to outlive its child after all, if it cannot publish the retry."""
    if isinstance(sender, UniqueTask) and isinstance(exception, WorkerLostError):
        sender._abandon(sender.request, was_killed=True)


signals.task_failure.connect(_on_failure)
