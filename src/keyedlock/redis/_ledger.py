"""This process's requests on one shard, and what each notice from Redis means for them."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from keyedlock._core.errors import MAX_HOLD_PASSED, NEVER_FITS
from keyedlock._core.loops import clock_of
from keyedlock._core.protocols import Ticket
from keyedlock.redis._batches import Batch, Session
from keyedlock.redis._requests import Command, Entry
from keyedlock.redis._timing import ServerClock

_LOSSES = {"expired": MAX_HOLD_PASSED, "evicted": "an operator released it"}


class Ledger:
    """Every ticket is in `waiting`, `held` or `leaving`, each oldest first. `send` is called on new work."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, server_clock: ServerClock, send: Callable[[], None]
    ) -> None:
        self.loop = loop
        self.outbox: deque[Entry | Command] = deque()
        self.waiting: dict[str, Entry] = {}
        self.held: dict[str, Entry] = {}
        self.leaving: dict[str, Entry] = {}
        self.commands: dict[str, Command] = {}
        self._clock = clock_of(loop)
        self._server_clock = server_clock
        self._send = send
        self._numbers = map(str, itertools.count(1))
        # Per key, the waiter that last heard when the rates let someone in.
        self._best_informed: dict[str, Entry] = {}

    def enter(self, ticket: Ticket, key: str) -> None:
        number = next(self._numbers)
        entry = ticket.receipt = self.waiting[number] = Entry(self, ticket, key, number, self._clock())
        self.outbox.append(entry)
        self._send()

    def leave(self, entry: Entry) -> Entry | None:
        if entry.state == "leaving" or entry.state == "over":
            return None
        if entry.state == "unsent":
            self._forget(entry)
            return None
        self._take_out(entry)
        entry.state, entry.since = "leaving", self._clock()
        self.leaving[entry.number] = entry
        self.outbox.append(entry)
        self._send()
        return entry

    def ask(self, command: Command) -> asyncio.Future[list[Any]]:
        command.number, command.since = next(self._numbers), self._clock()
        command.future = self.loop.create_future()
        self.commands[command.number] = command
        self.tell(command)
        return command.future

    def tell(self, command: Command) -> None:
        self.outbox.append(command)
        self._send()

    def retry_after(self, entry: Entry) -> float | None:
        now, informed = self._clock(), self._best_informed.get(entry.key, entry)
        delay = max(entry.ready_at, informed.ready_at) - now
        # Only a key's head is kept up to date. For the others, the delay that they first met is a fair guess.
        return delay if delay > 0 else entry.first_delay or informed.first_delay or None

    def apply(self, notice: list[Any], session: Session) -> None:
        kind, number = notice[0], notice[1]
        if (entry := self.waiting.get(number)) is not None and entry.ticket is not None:
            if kind == "granted":
                self._grant(entry, entry.ticket, notice[2], notice[3], session)
            elif kind == "blocked":
                self._block(entry, entry.ticket, notice[2])
            elif kind == "due":
                self._look_later(entry, notice[2], notice[3])
            elif kind == "again":
                entry.state = "unsent"
                self.outbox.append(entry)
                self._send()
            elif kind == "unfit":
                self._forget(entry).fail(ValueError(NEVER_FITS))
        elif kind == "answer" and number in self.commands:
            self.commands[number].answer = notice[2:]
        elif kind in _LOSSES and number in self.held:
            self._forget(self.held[number]).lose(_LOSSES[kind])
        elif kind == "evicted" and (entry := self.leaving.get(number)) and entry.ticket is not None:
            entry.ticket.lose(_LOSSES[kind])

    def confirm(self, batch: Batch) -> None:
        for entry in batch.leaving:
            if entry.state == "leaving":
                self._forget(entry)
        for command in batch.commands:
            self.commands.pop(command.number, None)
            if command.future is not None and not command.future.done():
                command.future.set_result(command.answer)

    def give_up(self, error: Exception, *, requests_before: float, releases_before: float) -> None:
        """Fail what has waited too long for Redis. A release is still sent, though nobody waits for it."""
        for entry in list(itertools.takewhile(lambda e: e.since <= requests_before, self.waiting.values())):
            if (ticket := entry.ticket) is not None and entry.number in self.waiting:
                entry.is_reported = True
                self.leave(entry)
                ticket.fail(error)
        for entry in list(itertools.takewhile(lambda e: e.since <= releases_before, self.leaving.values())):
            self._report_unconfirmed(entry, error)
        for command in list(self.commands.values()):
            if command.since <= (releases_before if command.name == "flush" else requests_before):
                self._drop(command, error)

    def start_over(self, unanswered: list[Command], reason: str, doubt: Exception | None) -> None:
        """Follow the end of a session: its holds are lost, and its waiters rejoin at the back.

        `doubt` is the error for what may or may not have been applied, and `None` if nothing was.
        """
        commands = [*unanswered, *(item for item in self.outbox if isinstance(item, Command))]
        waiting, held = list(self.waiting.values()), list(self.held.values())
        self.outbox.clear()
        for entry in waiting:
            entry.state = "unsent"
            entry.stop_timer()
        for entry in list(self.leaving.values()):
            if doubt is not None:
                self._report_unconfirmed(entry, doubt)
            elif entry.ticket is not None:
                entry.ticket.lose(reason)
            self._forget(entry)
        for ticket in [self._forget(entry) for entry in held]:
            ticket.lose(reason)
        # After the losses, so that a job asks for its id again before its ticket rejoins.
        self.outbox.extend(waiting)
        for command in commands:
            if doubt is not None and command in unanswered and not command.is_safe_to_repeat:
                self._drop(command, doubt)
            elif command.future is not None:
                self.outbox.append(command)

    def end_all(self, reason: str, error: Exception) -> None:
        """Turn away every waiter and take back every hold, telling Redis if it can still be reached."""
        for entry in [*self.waiting.values(), *self.held.values()]:
            if (ticket := entry.ticket) is not None and entry.state != "leaving":
                was_held = entry.state == "held"
                self.leave(entry)
                ticket.lose(reason) if was_held else ticket.fail(error)

    def _grant(self, entry: Entry, ticket: Ticket, token: int, at: int, session: Session) -> None:
        self._take_out(entry)
        entry.state, entry.drawn_at = "held", at
        self.held[entry.number] = entry
        max_hold = ticket.terms.limits.max_hold
        if max_hold is None:
            ticket.grant(token, session.expired)
            return
        clock, expiry = self._clock, self._server_clock.earliest(at) + max_hold
        entry.timer = self.loop.call_at(expiry, self._expire, entry, ticket)
        ticket.grant(token, lambda: clock() >= expiry or session.expired())

    def _expire(self, entry: Entry, ticket: Ticket) -> None:
        ticket.lose(MAX_HOLD_PASSED)
        self.leave(entry)

    def _block(self, entry: Entry, ticket: Ticket, ready: int) -> None:
        self._note_ready(entry, ready)
        if not ticket.terms.wait:
            entry.state = "unsent"  # Redis kept nothing of it, so there is nothing to withdraw.
        ticket.blocked()
        if not ticket.terms.wait:
            self.leave(entry)

    def _note_ready(self, entry: Entry, ready: int) -> None:
        entry.ready_at = self._server_clock.latest(ready) if ready else 0.0
        entry.first_delay = self._server_clock.until(ready)
        if entry.first_delay:
            self._best_informed[entry.key] = entry

    def _look_later(self, entry: Entry, look: int, ready: int) -> None:
        self._note_ready(entry, ready)
        entry.stop_timer()
        if look:
            entry.timer = self.loop.call_at(
                self._server_clock.latest(look), self.tell, Command("look", entry.key)
            )

    def _report_unconfirmed(self, entry: Entry, error: Exception) -> None:
        if not entry.is_reported and entry.ticket is not None:
            entry.is_reported = True
            entry.stop_waiting()
            entry.ticket.fail(error)

    def _drop(self, command: Command, error: Exception) -> None:
        command.is_dropped = True
        self.commands.pop(command.number, None)
        if command.future is not None and not command.future.done():
            command.future.set_exception(error)

    def _take_out(self, entry: Entry) -> None:
        if entry.timer is not None:
            entry.stop_timer()
        if entry.state == "held":
            del self.held[entry.number]
        elif entry.state == "leaving":
            del self.leaving[entry.number]
        else:
            del self.waiting[entry.number]
            if self._best_informed and self._best_informed.get(entry.key) is entry:
                del self._best_informed[entry.key]

    def _forget(self, entry: Entry) -> Ticket:
        ticket = entry.ticket
        assert ticket is not None
        self._take_out(entry)
        entry.state, entry.ticket = "over", None
        entry.stop_waiting()
        return ticket
