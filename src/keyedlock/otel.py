"""Metrics for OpenTelemetry. This needs the extra "otel"."""

from collections.abc import Callable
from typing import Any

from keyedlock._core.events import Event
from keyedlock._core.extras import needs_extra

with needs_extra("otel", "opentelemetry"):
    import opentelemetry.metrics

__all__ = ["metrics"]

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
    if meter_provider is not None and not isinstance(meter_provider, opentelemetry.metrics.MeterProvider):
        raise TypeError(
            f"metrics: meter_provider must be a MeterProvider, not {type(meter_provider).__name__}."
        )
    meter = opentelemetry.metrics.get_meter("keyedlock", meter_provider=meter_provider)

    def durations(name: str, description: str) -> opentelemetry.metrics.Histogram:
        return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS)

    waits = durations("keyedlock.wait.duration", "Time from a request until it was admitted or abandoned.")
    holds = durations("keyedlock.hold.duration", "Time from a grant until its release or loss.")
    holders = meter.create_up_down_counter("keyedlock.hold.active", "{hold}", "Holds in this process.")
    waiters = meter.create_up_down_counter(
        "keyedlock.request.waiting", "{request}", "Queued requests in this process."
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
        named = {} if event.name is None else {"keyedlock.name": event.name}
        if event.kind == "queued" or event.was_queued:
            waiters.add(-1 if event.was_queued else 1, named)
        if event.kind == "acquired" or event.held is not None:
            holders.add(1 if event.held is None else -1, named)
        if event.waited is not None:
            waits.record(event.waited, {**named, "keyedlock.outcome": event.kind})
        if event.held is not None:
            holds.record(event.held, {**named, "keyedlock.outcome": event.kind})
        if event.error is not None and event.kind in counters:
            counters[event.kind].add(1, {**named, "error.type": _error_type(event.error)})
        elif event.kind == "reaped":
            counters["reaped"].add(1, named)

    return record


def _error_type(error: BaseException) -> str:
    kind = type(error)
    package = kind.__module__.partition(".")[0]
    if package == "builtins":
        return kind.__qualname__
    return f"{package if package == 'keyedlock' else kind.__module__}.{kind.__qualname__}"
