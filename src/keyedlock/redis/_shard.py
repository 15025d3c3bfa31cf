"""This process's conversation with one shard: its lease, its batches, and what an outage does to them."""

import asyncio
import json
import math
from collections.abc import Callable
from typing import Any, Protocol

from keyedlock._core.alarm import Alarm
from keyedlock._core.errors import BackendError, BackendUnavailable
from keyedlock._core.loops import clock_of
from keyedlock._core.status import this_process
from keyedlock.redis._batches import Batch, Session
from keyedlock.redis._layout import MICROSECONDS, to_json
from keyedlock.redis._ledger import Ledger
from keyedlock.redis._requests import Command
from keyedlock.redis._timing import ServerClock, Timing

_LEASE_RAN_OUT = "its lease ran out before it could be renewed"
_FORGOTTEN = "Redis no longer has it, as after a restart or a failover"
# Redis rewrites a session's mail on each push, so collect it before it grows long.
_MAX_PUSHED = 16_000

_parse_json = json.JSONDecoder().raw_decode


class Host(Protocol):
    """What a shard needs from the link that it belongs to."""

    loop: asyncio.AbstractEventLoop
    timing: Timing
    channel: str

    def new_session_id(self, shard: int) -> str: ...

    def listen(self) -> None: ...

    def on_reaped(self, key: str, holder: list[Any]) -> None: ...


class Shard:
    """Does no I/O. Its lane, told by `mark_ready`, takes `next_batch` and brings the reply or the failure."""

    def __init__(
        self,
        host: Host,
        number: int,
        keys: tuple[str, ...],
        server_clock: ServerClock,
        mark_ready: Callable[["Shard"], None],
    ) -> None:
        self.keys = keys
        self.ledger = Ledger(host.loop, server_clock, self.send)
        self._host = host
        self._number = number
        self._timing = host.timing
        self._lease = round(host.timing.lease * MICROSECONDS)
        self._clock = clock_of(host.loop)
        self._server_clock = server_clock
        self._mark_ready = mark_ready
        self._session = self._new_session()
        self._batch: Batch | None = None
        self._is_ready = False
        self._look_at = math.inf
        self._alarm = Alarm(host.loop, self._on_alarm)
        self._failures = 0
        self._failure: Exception | None = None
        self._failing_since = self._retry_at = -math.inf

    @property
    def has_unconfirmed_work(self) -> bool:
        if self._failure is not None:
            return any(not entry.is_reported for entry in self.ledger.leaving.values())
        return self._batch is not None or bool(self.ledger.outbox)

    def send(self) -> None:
        """Have a batch sent soon, even an empty one."""
        if not self._is_ready:
            self._is_ready = True
            if self._batch is None:
                self._mark_ready(self)

    def catch_up(self) -> None:
        """Ask for any notices that were missed."""
        if self.ledger.waiting or self.ledger.held:
            self.send()

    def stop(self) -> None:
        self._alarm.cancel()
        self.ledger.give_up(
            BackendUnavailable("the backend was closed"), requests_before=math.inf, releases_before=math.inf
        )

    def next_batch(self, now: float) -> tuple[Batch, list[str]] | None:
        """Return the batch to send at `now`, and the script's arguments for it."""
        if now >= self._session.ends_at:
            self._start_over(_LEASE_RAN_OUT, is_certain=False)
        if now < self._retry_at or (self._batch is None and not self._is_ready):
            return None
        session, ledger = self._session, self.ledger
        if self._batch is None:
            self._batch = Batch(ledger.outbox)
            self._is_ready = bool(ledger.outbox)
            self._look_at = math.inf
        if session.ends_at == math.inf:
            session.ends_at = now + self._timing.trusted_for
            self._alarm.ring_by(session.ends_at)
        deadline = self._server_clock.deadline(session.ends_at)
        header = f'"{session.id}",{session.confirmed + 1},{deadline},{self._lease},{len(ledger.waiting)}'
        opening = ""
        if not session.confirmed:
            # In ASCII, as Redis counts a session's mail in bytes and we count it in characters.
            owner = this_process().encode("ascii", "backslashreplace").decode()
            opening = f",{to_json(owner)},{to_json(self._host.channel)}"
        return self._batch, [f"[{header},[{','.join(self._batch.operations)}]{opening}]", *self._batch.terms]

    def on_reply(self, batch: Batch, reply: str, sent_at: float, now: float) -> None:
        outcome, server_time, look_at, notices = reply.split(" ", 3)
        self._server_clock.observe(int(server_time), sent_at, now)
        session = self._session
        if batch is not self._batch:
            return
        if now >= session.ends_at:
            self._start_over(_LEASE_RAN_OUT, is_certain=False)
        elif outcome == "late" and batch.was_late:
            self.on_failure(BackendUnavailable("Redis answers too slowly for the lease"), sent_at)
        elif outcome == "late":
            batch.was_late = True
            self._mark_ready(self)
        elif outcome == "gone" or not notices.startswith(session.pushed):
            self._start_over(_FORGOTTEN, is_certain=outcome == "gone")
        else:
            self._confirm(batch, notices[len(session.pushed) :], int(look_at), sent_at)

    def on_failure(self, error: Exception, sent_at: float) -> None:
        now = self._clock()
        if self._failure is None:
            # Time for which this process stood still is no evidence against Redis.
            self._failing_since = max(sent_at, now - self._timing.patience)
        self._failure = error
        self._failures += 1
        self._retry_at = now + self._timing.backoff(self._failures)
        if isinstance(error, BackendError):
            self.ledger.give_up(error, requests_before=now, releases_before=now)
        self._on_alarm()

    def on_push(self, session_id: str, after_batch: int, offset: int, notices: str) -> None:
        """Act on notices that another process's batch published, unless they are out of order."""
        session = self._session
        if session_id != session.id or after_batch < session.confirmed:
            return
        if session.expired():
            self._start_over(_LEASE_RAN_OUT, is_certain=False)
        elif after_batch > session.confirmed and self._batch is not None:
            self._batch.early_pushes.append((offset, notices))
        elif after_batch > session.confirmed or offset != len(session.pushed):
            self.send()
        else:
            session.pushed += notices
            self._apply(notices)
            if len(session.pushed) > _MAX_PUSHED:
                self.send()

    def _confirm(self, batch: Batch, notices: str, look_at: int, sent_at: float) -> None:
        session, ledger = self._session, self.ledger
        session.confirmed += 1
        session.pushed = ""
        # Redis started the lease after we sent this, so we give up before it admits anyone else.
        session.ends_at = sent_at + self._timing.trusted_for
        session.renew_at = sent_at + self._timing.renew_after
        self._batch = None
        if self._failure is not None:
            self._failure, self._failures, self._retry_at = None, 0, -math.inf
            self._is_ready = True  # A repeated reply says nothing of what has happened since.
        if self._is_ready:
            self._mark_ready(self)
        if look_at:
            self._look_at = min(self._look_at, self._server_clock.latest(look_at))
        self._alarm.ring_by(min(session.renew_at, self._look_at))
        if notices:
            self._apply(notices)
        ledger.confirm(batch)
        for offset, pushed in batch.early_pushes:
            self.on_push(session.id, session.confirmed, offset, pushed)

    def _apply(self, notices: str) -> None:
        session, ledger = self._session, self.ledger
        for notice in _parse_json(f"[{notices[1:]}]")[0]:
            if notice[0] == "reaped":
                self._host.on_reaped(notice[2], notice[3])
            elif notice[0] == "look":
                self._look_at = min(self._look_at, self._server_clock.latest(notice[2]))
                self._alarm.ring_by(self._look_at)
            else:
                ledger.apply(notice, session)
                if notice[0] == "blocked" and ledger.waiting:
                    self._host.listen()

    def _on_alarm(self) -> None:
        now, ledger = self._clock(), self.ledger
        if now >= self._session.ends_at:
            self._start_over(_LEASE_RAN_OUT, is_certain=False)
        if self._failure is not None:
            self._ride_out(self._failure, now)
        elif self._batch is None and not self._is_ready:
            due = min(self._session.renew_at, self._look_at)
            if now < due:
                self._alarm.ring_by(due)
            elif ledger.waiting or ledger.held:
                self.send()
            else:
                self._session, self._look_at = self._new_session(), math.inf  # Nothing is left to renew.
        self._alarm.ring_by(self._session.ends_at)

    def _ride_out(self, failure: Exception, now: float) -> None:
        if self._batch is None and not self._is_ready:
            # Nothing needs Redis any more. Whatever comes next gets a fresh start.
            self._failure, self._failures, self._retry_at = None, 0, -math.inf
            return
        requests_before = now - self._timing.unavailable_after
        releases_before = now - self._timing.patience
        # Two attempts at least, as the first may have met a connection that was closed while idle.
        if self._failures < 2 or self._failing_since > requests_before:
            requests_before = -math.inf
        self.ledger.give_up(failure, requests_before=requests_before, releases_before=releases_before)
        if now >= self._retry_at:
            self._mark_ready(self)
        self._alarm.ring_by(min(now + 0.05, self._retry_at if self._retry_at > now else math.inf))

    def _start_over(self, reason: str, *, is_certain: bool) -> None:
        old, batch, ledger = self._session, self._batch, self.ledger
        had_tickets = bool(ledger.waiting or ledger.held or ledger.leaving)
        old.ends_at = -math.inf
        self._session, self._batch, self._look_at = self._new_session(), None, math.inf
        doubt = (
            None if is_certain else self._failure or BackendUnavailable("Redis did not confirm it in time")
        )
        self._is_ready = False
        ledger.start_over([] if batch is None else batch.commands, reason, doubt)
        if had_tickets:
            ledger.outbox.appendleft(Command("abandon", "", old.id))
        if ledger.outbox:
            self.send()

    def _new_session(self) -> Session:
        return Session(self._host.new_session_id(self._number), self._clock)
