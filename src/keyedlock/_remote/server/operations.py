"""What a batch can ask of a key. `KeyState` decides; this turns its decisions into tokens and notices."""

import dataclasses
from collections.abc import Callable
from typing import Any

from keyedlock._admission.key_state import NEVER
from keyedlock._admission.stored import dump_terms, load_terms, to_json
from keyedlock._admission.waiters import Waiters
from keyedlock._api.capabilities import ADDED_ID_LIFETIME
from keyedlock._api.rates import Bucket, Rate, Reservoir, Window
from keyedlock._api.terms import Limits, Terms
from keyedlock._api.usage import Observed
from keyedlock._remote.client.timing import MICROSECONDS, REFUNDABLE_FOR
from keyedlock._remote.server.codec import StepTerms
from keyedlock._remote.server.rows import (
    Records,
    StoredKey,
    StoredSession,
    StoredTicket,
    added_id,
    charge_of,
    moment,
)

# Bounds a transaction's length. If work is left over, the head is told to recheck at once.
_STEPS = 600


class _OutOfSteps(Exception):
    """Ends `KeyState.admit` between two decisions."""


def _span_of(rate: Rate) -> float:
    """Return the seconds after which time has given back a draw."""
    if isinstance(rate, Window):
        return rate.per
    if isinstance(rate, Bucket):
        return rate.per * rate.burst / rate.n
    return rate.every or NEVER if isinstance(rate, Reservoir) else NEVER


class KeyOperations:
    """One batch's work on its shard's keys.

    Each operation is the method of its name. It takes its key, its number, and then its own arguments.

    Attributes:
        last_token: The shard's last fencing token.
        steps_left: The remaining budget. At 0, no waiter is admitted, and a key may still count lapsed
            tickets.
        admitted_at_once: How many of the sender's tickets did not have to wait.
    """

    # Seconds, as in memory. A head rechecks a little after it is due, which would otherwise slow a fast
    # bucket.
    max_backdate = 0.010

    def __init__(
        self,
        sender: StoredSession,
        sessions: dict[str, StoredSession],
        records: Records,
        last_token: int,
        now: int,
        local_now: float,
        commit_delay: int,
    ) -> None:
        self.last_token = last_token
        self.steps_left = _STEPS
        self.admitted_at_once = 0
        self._sender = sender
        self._sessions = sessions
        self._records = records
        self._now = now
        self._local_now = local_now
        self._commit_delay = commit_delay
        self._seconds = now / MICROSECONDS
        self._starts_at = now  # When the waiters that are being admitted may start.
        self._key: StoredKey

    def enter(self, key: StoredKey, number: str, step_terms: StepTerms) -> None:
        self._put_off_until_commit(key)
        if self._lapsed_holder(key):
            self.review(key)
        ticket = key.new_ticket(self._sender.id, number, step_terms.text, self._now)
        ticket.receipt = None  # Until the rules queue or admit it.
        if step_terms.answered_at is not None:
            ticket.terms = dataclasses.replace(ticket.terms, limits=self._live_limits(key, step_terms))
        if self.steps_left > 0 or not key.waiters:
            self._decide(key, key.rules.enter, ticket)
        else:
            self._learn(key, ticket.terms.limits)
        if ticket.token:
            self.admitted_at_once += 1
        elif key.find(ticket.session, number) is ticket:
            self._block(key, ticket)

    def leave(self, key: StoredKey, number: str, has_started: bool) -> None:
        if (ticket := key.find(self._sender.id, number)) is not None:
            affects_head = ticket.token or key.waiters.head is ticket
            ticket.started = has_started
            key.remove(ticket, self._seconds)
            if affects_head:
                self.review(key)

    def look(self, key: StoredKey, number: str, lead: int) -> None:
        key.leads = {session: each for session, each in key.leads.items() if session in self._sessions}
        key.leads.pop(self._sender.id, None)
        if lead:
            key.leads[self._sender.id] = lead
        key.told = None  # The sender's timer has fired, so tell it the next time even if that is unchanged.
        self.review(key)

    def calendar(self, key: StoredKey, number: str, step_terms: StepTerms) -> None:
        """Do nothing: the rules know the time zones themselves."""

    def settle(
        self,
        key: StoredKey,
        number: str,
        step_terms: StepTerms,
        cost: int,
        token: int,
        drawn_at: int,
        admitted_terms: str | None,
    ) -> None:
        ticket = StoredTicket(self._sender.id, number, admitted_terms or step_terms.text, 0, token, drawn_at)
        # Not before a booked draw, because a window's log must stay in order.
        key.rules.settle(ticket, cost, max(self._seconds, key.booked_until))
        self.review(key)

    def refresh(self, key: StoredKey, number: str, step_terms: StepTerms) -> None:
        self._learn(key, self._live_limits(key, step_terms))
        self.review(key)

    def usage(self, key: StoredKey, number: str, step_terms: StepTerms) -> None:
        allowances = key.rules.allowances(load_terms(step_terms.text).limits, self._seconds)
        slowed = key.rules.slowed(self._seconds)
        self._answer(number, slowed, *([left, wait and wait * MICROSECONDS] for left, wait in allowances))

    def back_off(
        self,
        key: StoredKey,
        number: str,
        step_terms: StepTerms,
        token: int,
        pause: int,
        admitted_terms: str | None,
    ) -> None:
        """Answer with how far the key is now slowed, if this slowed it."""
        ticket = StoredTicket(self._sender.id, number, admitted_terms or step_terms.text, 0, token, 0)
        slowed = key.rules.back_off(ticket, pause / MICROSECONDS, self.last_token, self._seconds)
        self.review(key)
        if slowed is not None:
            self._answer(number, slowed)

    def observe(
        self,
        key: StoredKey,
        number: str,
        ticket_number: str,
        token: int,
        remaining: float,
        resets_in: int,
        per_call: bool,
        refill: float,
    ) -> None:
        observed = Observed(remaining, resets_in / MICROSECONDS, per_call, refill)
        key.rules.observe(key.find(self._sender.id, ticket_number), token, observed, self._seconds)
        self.review(key)

    def reset(self, key: StoredKey, number: str, rate_ids: object) -> None:
        key.reset(self._seconds)
        self.resume(key, number)

    def resume(self, key: StoredKey, number: str) -> None:
        key.rules.resume(self._seconds)
        key.rules.paused_until = key.booked_until  # Those that are booked still go first.
        self.review(key)

    def give_back(self, key: StoredKey, number: str, ticket_number: str) -> None:
        """Take back a grant that its process picked up too late for its rates."""
        if (ticket := key.find(self._sender.id, ticket_number)) is not None and ticket.token:
            key.requeue(ticket, self._seconds)
            key.told = None
            self.review(key)

    def withdraw(self, key: StoredKey, number: str, ticket_number: str) -> None:
        """Remove a waiter whose timeout is too near for a grant to reach it, unless it is already granted."""
        if (ticket := key.find(self._sender.id, ticket_number)) is not None and not ticket.token:
            self.leave(key, ticket_number, has_started=False)

    def refund(self, key: StoredKey, number: str, session: str, ticket_number: str) -> None:
        """Refund a ticket of the sender's, of any of its sessions, that was lost and never started."""
        if (ticket := key.find(session, ticket_number)) is not None:
            self._take_away(key, ticket)
        if charge := self._records.get(name := charge_of(session, ticket_number)):
            self._records.drop(name)
            terms, drawn_at = charge
            key.rules.refund(StoredTicket(session, ticket_number, terms, 0, 0, drawn_at), self._seconds)
        self.review(key)

    def pause(self, key: StoredKey, number: str, duration: int) -> None:
        """Answer with when the last grant across a slow link is due in its process, or 0 if there is none.

        The holders tell, and not `booked_until`, which version 0.2 drops when it writes the key.
        """
        key.rules.pause(duration / MICROSECONDS, self._seconds)
        self.review(key)
        # A lead is two round trips, and a start is late by less than one.
        starts = ((each.since, key.leads.get(each.session, 0)) for each in key.holders)
        self._answer(
            number, max((at + lead // 2 for at, lead in starts if lead or at > self._now), default=0)
        )

    def add(self, key: StoredKey, number: str, step_terms: StepTerms, amount: int) -> None:
        key.rules.add(load_terms(step_terms.text).limits, amount, self._seconds)
        self.review(key)

    def add_once(self, key: StoredKey, number: str, step_terms: StepTerms, amount: int, digest: str) -> None:
        if not self._records.get(added_id(digest)):
            self._records.put(added_id(digest), True, self._now + ADDED_ID_LIFETIME * MICROSECONDS)
            self.add(key, number, step_terms, amount)

    def status(self, key: StoredKey, number: str, cursor: object) -> None:
        """Answer with the number waiting, the holders and the head's wait. An empty answer means retry."""
        self.review(key)
        if self._is_unsettled(key):
            self._answer(number)
        else:
            head, holders = key.waiters.head, [self._describe(each) for each in key.holders]
            self._answer(number, len(key.waiters), holders, False, head and max(0, self._now - head.since))

    def evict(self, key: StoredKey, number: str, token: int, cursor: object, is_forced: bool) -> None:
        """Tell a holder that it is evicted. Answer with the µs within which it must know, if it was found."""
        if (ticket := next((each for each in key.holders if each.token == token), None)) is None:
            self._answer(number, False, False)
            return
        self._tell(ticket, "evicted")
        if is_forced:
            self._take_away(key, ticket)
            self.review(key)
        session = self._sessions.get(ticket.session)
        self._answer(number, 0 if session is None else max(0, session.expires_at - self._now), False)

    def reap(self, key: StoredKey, tickets: list[StoredTicket]) -> None:
        """Remove dead sessions' tickets. Report each holder to the head's session, or else to the sender."""
        for ticket in tickets:
            self._take_away(key, ticket)
        head = key.waiters.head
        recipient = None if head is None else self._sessions.get(head.session)
        if recipient is None or not recipient.is_alive(self._now):
            recipient = self._sender
        for ticket in tickets:
            if ticket.token and not self._sessions[ticket.session].is_abandoned:
                recipient.notices.append("," + to_json(["reaped", "", key.text, self._describe(ticket)]))
        self.review(key)

    def review(self, key: StoredKey) -> None:
        """After a change to a key, remove holders past their `max_hold` and admit the waiters that fit."""
        self._put_off_until_commit(key)
        while self.steps_left > 0 and (holder := self._lapsed_holder(key)):
            self.steps_left -= 1
            self._take_away(key, holder)
            self._tell(holder, "expired")
        if self.steps_left > 0:
            self._decide(key, key.rules.admit)
        else:
            self._defer(key)

    def book(self, key: StoredKey) -> None:
        """Admit the waiters that only their rates hold back, and for less than their session's lead.

        Each is decided as of its start. The meters then stand at that time, so the key is paused until it.
        """
        while self.steps_left > 0 and (head := key.waiters.head) and not key.is_paused(self._seconds):
            starts_at = moment(key.rules.head_due)
            lead = max(key.leads.get(head.session, 0), self._commit_delay)
            if not self._now < starts_at <= self._now + lead:
                return
            self._starts_at = starts_at
            self._decide(key, key.rules.admit)
            self._starts_at = self._now
            key.booked_until = key.rules.paused_until = starts_at / MICROSECONDS

    def tell_head(self, key: StoredKey) -> None:
        """Tell the head's process when to recheck the key, because nobody polls."""
        told: list[Any] | None = None
        if (head := key.waiters.head) is not None:
            due, holder = moment(key.rules.head_due), key.first_to_expire
            early = due - key.leads.get(head.session, 0)
            ask_at = early if early > self._now else due
            if recheck_at := min(filter(None, (ask_at, int(holder.order[0]) if holder else 0)), default=0):
                told = [head.session, head.number, recheck_at, due, *self._obstacle(key, head.terms)]
                if told != key.told:
                    self._tell(head, "due", *told[2:])
        key.told = told

    def next_token(self) -> int:
        # Following the clock keeps tokens rising even across a restore from a backup.
        self.last_token = max(self.last_token + 1, self._now)
        return self.last_token

    # Called by `KeyState` with its decisions.

    def admitted(self, ticket: StoredTicket) -> None:
        token = self.next_token()
        self._key.note_granted(ticket, token, self._starts_at)
        # Live limits may have replaced the ticket's own, and its `settle` must use those that admitted it.
        admitted_terms = () if ticket.terms.limits.answered_at is None else (dump_terms(ticket.terms),)
        kind = "granted" if self._starts_at == self._now else "booked"
        self._tell(ticket, kind, token, self._starts_at, *admitted_terms)
        self._take_step()

    def never_fits(self, ticket: StoredTicket) -> None:
        self._key.forget(ticket)
        self._tell(ticket, "unfit")
        self._take_step()

    def _put_off_until_commit(self, key: StoredKey) -> None:
        """Leave a head whose rates are due before the commit to `book`, as it cannot start any sooner.

        If it drew now, it would start too close to those that follow.
        """
        if self._commit_delay and not key.is_paused(self._seconds):
            commits_at = (self._now + self._commit_delay - 1) / MICROSECONDS  # `book` may round it up.
            if max(key.rules.head_due, key.booked_until) < commits_at:
                key.booked_until = key.rules.paused_until = commits_at

    def _take_away(self, key: StoredKey, ticket: StoredTicket) -> None:
        """Remove a ticket, and record any charge. Only its process knows whether the work started."""
        key.remove(ticket, self._seconds)
        if ticket.token and (rates := ticket.terms.limits.rates):
            span = min(max(map(_span_of, rates.values())), REFUNDABLE_FOR)
            self._records.put(
                charge_of(ticket.session, ticket.number),
                [dump_terms(ticket.terms), ticket.since],
                expires_at=ticket.since + round(span * MICROSECONDS),
            )

    def _decide(self, key: StoredKey, rule: Callable[..., object], *arguments: object) -> None:
        self._key = key
        try:
            rule(*arguments, self._starts_at / MICROSECONDS, self)
        except _OutOfSteps:
            self._defer(key)

    def _take_step(self) -> None:
        self.steps_left -= 1
        if self.steps_left <= 0:
            raise _OutOfSteps

    def _defer(self, key: StoredKey) -> None:
        key.rules.head_due = self._seconds if key.waiters else NEVER

    def _is_unsettled(self, key: StoredKey) -> bool:
        return self.steps_left <= 0 and bool(key.waiters or key.holders)

    def _lapsed_holder(self, key: StoredKey) -> StoredTicket | None:
        holder = key.first_to_expire
        return holder if holder is not None and holder.order[0] <= self._now else None

    def _live_limits(self, key: StoredKey, step_terms: StepTerms) -> Limits:
        limits = load_terms(step_terms.text).limits
        if step_terms.answered_at is None:
            return limits
        # Not its age when it was sent: after a wait for the turn, an old answer would pass for the newest.
        age = self._local_now - step_terms.answered_at
        return key.date_limits(limits, self._sender.id, step_terms.answered_at, age, self._seconds)

    def _learn(self, key: StoredKey, limits: Limits) -> None:
        """Record live limits as the key's newest. Hide the waiters meanwhile, so that none is admitted."""
        if limits.answered_at is not None:
            key.rules.waiters = Waiters()
            key.rules.refresh(limits, self._seconds, self)
            key.rules.waiters = key.waiters

    def _block(self, key: StoredKey, ticket: StoredTicket) -> None:
        rules, terms = key.rules, ticket.terms
        if not terms.wait:
            key.forget(ticket)
        elif ticket.receipt is None:  # The budget ran out before the rules queued it.
            ticket.receipt = self._seconds
            key.waiters.add(ticket)
            self._defer(key)
        if not terms.wait and self._is_unsettled(key):
            self._tell(ticket, "again")
        elif terms.wait and rules.head_due < NEVER and (head := key.waiters.head):
            # The head is waiting for a rate, so its due time serves as this waiter's estimate.
            self._tell(ticket, "blocked", moment(rules.head_due), *self._obstacle(key, head.terms))
        else:
            delay = rules.retry_after(terms, self._seconds)
            self._tell(
                ticket, "blocked", moment(self._seconds + (delay or NEVER)), *self._obstacle(key, terms)
            )

    def _obstacle(self, key: StoredKey, terms: Terms) -> list[str]:
        """Return the id of the rate in the way, if one is."""
        if not terms.limits.rates:
            return []
        rate, head = key.rules.obstacle(terms, self._seconds), key.waiters.head
        rates = [*terms.limits.rates.items(), *(head.terms.limits.rates.items() if head else ())]
        return [rate_id for rate_id, each in rates if each is rate][:1]

    def _describe(self, holder: StoredTicket) -> list[Any]:
        session = self._sessions.get(holder.session)
        owner = session.owner if session else ""
        return [holder.token, holder.terms.weight, owner, self._now - holder.since, holder.terms.label]

    def _tell(self, ticket: StoredTicket, kind: str, *details: int | str) -> None:
        if (session := self._sessions.get(ticket.session)) is not None:
            rest = "".join([f",{to_json(each) if isinstance(each, str) else each}" for each in details])
            session.notices.append(f',["{kind}","{ticket.number}"{rest}]')

    def _answer(self, number: str, *answer: object) -> None:
        self._sender.notices.append("," + to_json(["answer", number, *answer]))
