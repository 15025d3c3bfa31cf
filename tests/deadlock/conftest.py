import threading

import pytest

from keyedlock._kernel import deadlock
from keyedlock._loop import burst_log


@pytest.fixture(autouse=True)
def _no_errors_are_logged(no_errors_logged):
    pass


@pytest.fixture
def warned(monkeypatch, caplog):
    """An event that a warning sets. On the real clock, nested waits get theirs without the 30 seconds."""
    monkeypatch.setattr(deadlock, "SUSPECT_WAIT", 1.0)
    monkeypatch.setattr(burst_log, "_BURST_SECONDS", 0)  # The threads of all tests share one loop's log.
    event = threading.Event()

    def emit(record, emit=caplog.handler.emit):
        emit(record)
        event.set()

    monkeypatch.setattr(caplog.handler, "emit", emit)
    return event
