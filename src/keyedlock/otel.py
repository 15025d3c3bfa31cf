"""Metrics and traces for OpenTelemetry. This needs the extra "otel"."""

import functools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from keyedlock._api.errors import BackendUnavailable, TimeoutInOutage
from keyedlock._api.events import Event
from keyedlock._api.extras import needs_extra

with needs_extra("otel", "opentelemetry"):
    import opentelemetry.metrics
    import opentelemetry.trace

__all__ = ["metrics", "traces"]

# The SDK's default boundaries are meant for milliseconds, and would put nearly every wait in one bucket.
_SECONDS = (0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


def metrics(
    *, meter_provider: opentelemetry.metrics.MeterProvider | None = None
) -> Callable[[Event[Any]], None]:
    """Return an `on_event` function that feeds OpenTelemetry. Any number of primitives can share it.

    Measurements carry the primitive's name as `keyedlock.name`. Keys never become attributes, as there is no
    bound on how many there are.

    Args:
        meter_provider: The default is the global one, which may be set later.
    """
    _check_provider("metrics: meter_provider", meter_provider, opentelemetry.metrics.MeterProvider)
    meter = opentelemetry.metrics.get_meter("keyedlock", meter_provider=meter_provider)

    def durations(name: str, description: str) -> opentelemetry.metrics.Histogram:
        return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS)

    waits = durations("keyedlock.wait.duration", "Time from a request until it was admitted or abandoned.")
    holds = durations("keyedlock.hold.duration", "Time from a grant until its release or loss.")
    counts = _counts_of(meter_provider)
    holders, waiters, lock = counts.holders, counts.waiters, counts.lock
    meter.create_observable_up_down_counter(
        "keyedlock.hold.active", [_observer(meter_provider, "holders")], "{hold}", "Holds in this process."
    )
    meter.create_observable_up_down_counter(
        "keyedlock.request.waiting",
        [_observer(meter_provider, "waiters")],
        "{request}",
        "Queued requests in this process.",
    )
    counters = {
        "lost": meter.create_counter("keyedlock.hold.lost", "{hold}", "Holds that were taken away."),
        "reaped": meter.create_counter(
            "keyedlock.hold.reaped", "{hold}", "Holds of dead processes that were freed."
        ),
        "rejected": meter.create_counter(
            "keyedlock.request.refused", "{request}", "Requests that ended in an error."
        ),
        "retry": meter.create_counter(
            "keyedlock.job.retries", "{retry}", "Attempts that failed and will be repeated."
        ),
        "error": meter.create_counter(
            "keyedlock.backend.errors", "{error}", "Failures that no caller was given."
        ),
    }
    counters["abandoned"] = counters["rejected"]

    def record(event: Event[Any]) -> None:
        kind, name = event.kind, event.name
        if kind == "queued" or event.was_queued:
            with lock:
                waiters[name] = waiters.get(name, 0) + (1 if kind == "queued" else -1)
        if kind == "acquired" or event.held is not None:
            with lock:
                holders[name] = holders.get(name, 0) + (1 if kind == "acquired" else -1)
        if event.waited is not None:
            waits.record(event.waited, _outcome(name, kind))
        if event.held is not None:
            holds.record(event.held, _outcome(name, kind))
        if event.error is not None and kind in counters:
            counters[kind].add(1, {**_named(name), "error.type": _error_type(event.error)})
        elif kind == "reaped":
            counters["reaped"].add(1, _named(name))

    return record


def traces(
    *, tracer_provider: opentelemetry.trace.TracerProvider | None = None
) -> Callable[[Event[Any]], None]:
    """Return an `on_event` function that records each wait as a span in the requester's trace.

    The span, `keyedlock.wait`, runs from the request until it was admitted or abandoned. Keys never become
    attributes, as they often identify people.

    Args:
        tracer_provider: The default is the global one, which may be set later.
    """
    _check_provider("traces: tracer_provider", tracer_provider, opentelemetry.trace.TracerProvider)
    tracer = opentelemetry.trace.get_tracer("keyedlock", tracer_provider=tracer_provider)

    def record(event: Event[Any]) -> None:
        if event.waited is None:
            return
        attributes = {**_outcome(event.name, event.kind), "keyedlock.queued": event.was_queued}
        ended = time.time_ns()
        span = tracer.start_span(
            "keyedlock.wait", attributes=attributes, start_time=ended - round(event.waited * 1e9)
        )
        if event.error is not None:
            span.set_attribute("error.type", _error_type(event.error))
            span.set_status(opentelemetry.trace.StatusCode.ERROR)  # No description: it would name the key.
        span.end(ended)

    return record


class _Counts:
    """The current numbers of holders and waiters, by the primitive's name.

    We count these ourselves and let OpenTelemetry observe them. An ordinary up-down counter drops what is
    added before the global provider is set, and would be wrong from then on.
    """

    def __init__(self) -> None:
        self.holders: dict[str | None, int] = {}
        self.waiters: dict[str | None, int] = {}
        self.lock = threading.Lock()  # A hook may serve several loops, each on a thread of its own.


# All calls of `metrics` with one provider share their counts, because a provider keeps only the first
# callback that is registered for an instrument's name.
_counts: weakref.WeakKeyDictionary[object, _Counts] = weakref.WeakKeyDictionary()
_global_counts = _Counts()


def _counts_of(provider: object) -> _Counts:
    return _global_counts if provider is None else _counts.setdefault(provider, _Counts())


def _observer(provider: object, field: str) -> Callable[[object], list[opentelemetry.metrics.Observation]]:
    def observe(options: object) -> list[opentelemetry.metrics.Observation]:
        global_provider = opentelemetry.metrics.get_meter_provider()
        is_global = provider is None or provider is global_provider
        totals: Counter[str | None] = Counter()
        for each in (None, global_provider) if is_global else (provider,):
            totals.update(getattr(_counts_of(each), field).copy())
        return [opentelemetry.metrics.Observation(total, _named(name)) for name, total in totals.items()]

    return observe


def _check_provider(what: str, provider: object, kind: type) -> None:
    if provider is not None and not isinstance(provider, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not {type(provider).__name__}.")


def _named(name: str | None) -> dict[str, Any]:
    return {} if name is None else {"keyedlock.name": name}


@functools.lru_cache(maxsize=1024)
def _outcome(name: str | None, kind: str) -> dict[str, Any]:
    return {**_named(name), "keyedlock.outcome": kind}


def _error_type(error: BaseException) -> str:
    # `TimeoutInOutage` is private, so report its public base class.
    kind = BackendUnavailable if isinstance(error, TimeoutInOutage) else type(error)
    package = kind.__module__.partition(".")[0]
    if package == "builtins":
        return kind.__qualname__
    return f"{package if package == 'keyedlock' else kind.__module__}.{kind.__qualname__}"
