"""A naive judge of the primitives. It is told what callers did and saw, and searches plain lists.

Callers cannot see the instant of an admission, only the start of the work a turn or two later. So a start is
judged against what is certain to have come before its admission, and waiting is judged once the loop is idle.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from keyedlock import Reservoir
from tests.locks.model.rates import largest_cost, ledger_for

KEYS = ("a", "b")
# The most loop turns from a decision of the library's to its effect on a caller.
LAG = 2


@dataclass(frozen=True)
class Plan:
    """The limits on a key. The plans of one primitive have the same rates, with other amounts."""

    slots: int | None
    rates: tuple

    def never_fits(self, request):
        is_too_heavy = request.weight > (self.slots or math.inf)
        return is_too_heavy or any(request.cost > largest_cost(rate) for rate in self.rates)


@dataclass(frozen=True)
class Setup:
    """The arguments of a primitive. With `other_plans`, its limits come from functions."""

    kind: str
    slots: int | None = 1
    rates: tuple = ()
    max_waiters: int | None = None
    max_hold: int | None = None
    on_lost: str = "cancel"
    has_hook: bool = False
    other_plans: tuple = ()

    @property
    def plans(self):
        return Plan(self.slots, self.rates), *self.other_plans


@dataclass(frozen=True)
class Moment:
    step: int
    turn: int
    second: int


@dataclass(eq=False)
class Request:
    way: str
    key: str
    priority: int
    weight: int
    cost: int
    timeout: int | None
    asked: Moment | None = None
    started: Moment | None = None
    ended: Moment | None = None
    answered: Moment | None = None
    token: int | None = None
    expiry: float = math.inf
    is_cancelled: bool = False
    is_late: bool = False
    may_be_refused: bool = False
    may_overflow: bool = False
    # Set when something has happened that is right only if this request is already on its way out.
    written_off: str | None = None
    charges: list = field(default_factory=list)

    @property
    def is_detached(self):
        return self.way in ("acquire", "try_acquire")

    @property
    def is_waiting(self):
        return not self.started and not self.answered

    @property
    def rank(self):
        return math.inf if self.way == "try_acquire" else self.priority, self.asked.step


@dataclass(eq=False)
class Drain:
    """A call of `wait_all` or `aclose`."""

    closes: bool
    deadline: float
    work: list


class Model:
    def __init__(self, setup):
        self.setup = setup
        self.step = self.turn = self.second = 0
        self.requests = []
        self.ledgers = {key: [ledger_for(rate) for rate in setup.rates] for key in KEYS}
        # What the functions would answer now, and what they have answered a request or a `refresh`.
        self.plan_of = dict.fromkeys(KEYS, setup.plans[0])
        self.answers = {key: [] for key in KEYS}
        self.pauses = []
        self.debts = []
        self.drains = []
        self.events = []
        self.is_closed = False
        self.aborts_at = math.inf
        self._second_of_turn = [0]
        self._last_idle = -1

    # What callers do.

    def ask(self, request):
        if not self.is_closed:
            self.refresh(request.key)
        others = [other for other in self._on(request.key) if not self._is_long_gone(other)]
        unsure = [other for other in others if not other.started or other.ended]
        holding = [other for other in others if other.expiry > self._last_idle]
        request.may_be_refused = bool(unsure) or not self._surely_fits(request, holding)
        if self.setup.max_waiters is not None:
            request.may_overflow = sum(not other.started for other in others) >= self.setup.max_waiters
        request.asked, request.is_late = self._moment(), self.is_closed
        self.requests.append(request)
        if request.is_late:
            request.written_off = "it came after aclose()"
        else:
            self._notice(request.key)

    def refresh(self, key):
        self.answers[key].append((self._moment(), self.plan_of[key]))

    def cancel(self, request):
        self._moment()
        request.is_cancelled = True
        if not request.started:
            request.written_off = "it was cancelled"

    def end(self, request):
        request.ended = request.ended or self._moment()

    def pause(self, key, seconds):
        self.pauses.append((key, self._moment(), self.second + seconds))

    def add(self, key, amount):
        self._moment()
        for ledger in self.ledgers[key]:
            if isinstance(ledger.rate, Reservoir):
                ledger.charge(-amount)

    def settle(self, request, cost):
        self.debts.append((request.key, self._moment(), max(0, cost - request.cost)))
        for ledger, charge in zip(self.ledgers[request.key], request.charges, strict=True):
            extra = ledger.share_of(cost) - charge.amount
            if extra > 0:
                ledger.charge(extra)
            elif extra < 0:
                ledger.refund(charge, -extra)

    def begin_drain(self, closes, timeout):
        self._moment()
        deadline = math.inf if timeout is None else self.second + timeout
        if closes:
            self.is_closed, self.aborts_at = True, min(self.aborts_at, deadline)
        self.drains.append(Drain(closes, deadline, list(self.requests)))
        return self.drains[-1]

    def next_turn(self):
        self.turn += 1
        self._second_of_turn.append(self.second)

    def next_second(self):
        self.second += 1
        for key in KEYS:
            for ledger in self.ledgers[key]:
                ledger.tick()
            if self.waiting(key):
                self._notice(key)

    # What callers see.

    def start(self, request, token, age):
        assert request.written_off is None, f"started although {request.written_off}: {request}"
        earlier = [other.token for other in self._on(request.key) if other.started]
        assert max(earlier, default=0) < token < 2**63, f"tokens must rise from start to start: {request}"
        admitted = self.second - age
        assert max(request.asked.second, self._second_of_turn[-1 - LAG :][0]) <= admitted <= self.second
        if self.setup.max_hold is not None:
            request.expiry = self.second + self.setup.max_hold
        objections = [self._objection(request, plan) for plan in self._plans_that_may_judge(request)]
        assert None in objections, f"{objections}: {request}"
        self._check_pauses(request)
        request.charges = [each.charge(each.share_of(request.cost)) for each in self.ledgers[request.key]]
        request.started, request.token = self._moment(), token
        self._was_the_head(request)

    def answer(self, request, outcome):
        """The call is over. `outcome` is "done", "failed", "refused", or the name of the library's error."""
        request.answered = self._moment()
        is_aborted = self.second >= self.aborts_at
        timeout = math.inf if request.timeout is None else request.timeout
        if request.started:
            allowed = {
                "done": True,
                "failed": True,
                "HoldLost": self.second >= request.expiry and self.setup.on_lost == "cancel",
                "CancelledError": request.is_cancelled or (is_aborted and request.way == "submit"),
            }
        elif request.is_late:
            allowed = {"Closed": True}
        else:
            allowed = {
                "refused": request.may_be_refused,
                "AcquireTimeout": request.may_be_refused and self.second >= request.asked.second + timeout,
                "QueueFull": request.may_be_refused and request.may_overflow,
                "NeverFits": any(plan.never_fits(request) for plan in self._plans_that_may_judge(request)),
                "Closed": is_aborted,
                "CancelledError": request.is_cancelled,
            }
        assert allowed.get(outcome), f"{outcome} has no cause: {request}"
        if outcome == "NeverFits":
            self._was_the_head(request)

    def end_drain(self, drain, timed_out):
        self._moment()
        self.drains.remove(drain)
        assert not timed_out or self.second >= drain.deadline, "a drain timed out early"
        if timed_out and not drain.closes:
            return
        for request in drain.work:
            if not timed_out or request.way == "submit":
                assert not self._is_working(request), f"a drain ended before its work: {request}"
            if request.is_waiting:
                request.written_off = "a drain that covered it has ended"

    def check_lost(self, request, lost):
        assert lost == (self.second >= request.expiry), f"hold.lost is {lost}: {request}"

    # What must be so once nothing can move.

    def check_usage(self, key, usage):
        for ledger, each, rate in zip(self.ledgers[key], usage.rates, self.plan_of[key].rates, strict=True):
            ledger.check_usage(each, rate)

    def check_idle(self):
        self._last_idle = self.second
        for key in KEYS:
            self._check_queue(key)
            if self.setup.has_hook:
                self._check_events(key)
        for request in filter(self._is_working, self.requests):
            if not request.is_detached:
                assert not request.is_cancelled, f"a cancellation was swallowed: {request}"
                is_due = self.second >= request.expiry and self.setup.on_lost == "cancel"
                assert not is_due, f"lost work was not interrupted: {request}"
        for request in self.requests:
            assert request.answered or not request.ended, f"work ended and its caller waits: {request}"
        for drain in self.drains:
            assert self.second < drain.deadline, "a drain outlived its timeout"
            assert any(r.is_waiting or self._is_working(r) for r in drain.work), "a drain waits for nothing"

    def waiting(self, key):
        return [request for request in self._on(key) if request.is_waiting]

    def holding(self, key):
        return [r for r in self._on(key) if r.started and not r.ended and self.second < r.expiry]

    def _check_queue(self, key):
        waiting = self.waiting(key)
        if not waiting:
            return
        assert self.second < self.aborts_at, "aclose() ran out of time and left waiters"
        assert self.setup.max_waiters is None or len(waiting) <= self.setup.max_waiters
        for request in waiting:
            assert request.written_off is None, f"still waits although {request.written_off}: {request}"
            assert request.way != "try_acquire", f"try_acquire waits: {request}"
            if request.timeout is not None:
                assert self.second < request.asked.second + request.timeout, f"overdue: {request}"
        head = min(waiting, key=lambda request: request.rank)
        assert not self._surely_fits(head, self.holding(key)), f"could run, and is waiting: {head}"
        assert not self._newest_plan(key).never_fits(head), f"can never run, and is waiting: {head}"

    def _check_events(self, key):
        events = [event for event in self.events if event.key == key]
        kinds = Counter(event.kind for event in events)
        waiting = len(self.waiting(key))
        assert kinds["queued"] == sum(event.was_queued for event in events) + waiting
        assert kinds["acquired"] + kinds["abandoned"] + kinds["rejected"] + waiting == len(self._on(key))
        told = {}
        for event in events:
            if event.kind in ("acquired", "released", "lost"):
                told.setdefault(event.fencing_token, []).append(event.kind)
        expected = {request.token: self._story(request) for request in self._on(key) if request.started}
        assert told == expected

    def _story(self, request):
        last_second = request.ended.second if request.ended else self.second
        if last_second >= request.expiry:
            return ["acquired", "lost"]
        return ["acquired", "released"] if request.ended else ["acquired"]

    def _check_pauses(self, request):
        for key, moment, until in self.pauses:
            if key == request.key and self._is_before_admission(moment, request):
                assert self.second >= until, f"admitted during a pause: {request}"

    def _was_the_head(self, request):
        for other in self.waiting(request.key):
            if other.rank < request.rank and self._is_before_admission(other.asked, request):
                other.written_off = f"it was overtaken by the request of step {request.asked.step}"

    def _newest_plan(self, key):
        return self.answers[key][-1][1] if self.answers[key] else self.plan_of[key]

    def _plans_that_may_judge(self, request):
        """Return the last answer that surely came before the decision on `request`, and all since."""
        answers = self.answers[request.key]
        certain = sum(self._is_before_admission(moment, request) for moment, _ in answers)
        return {plan for _, plan in answers[certain - 1 :]}

    def _objection(self, request, plan):
        """Return why `plan` cannot have admitted `request`, or `None`."""
        if plan.never_fits(request):
            return f"it never fits {plan}"
        if not self._has_slots(request, self.holding(request.key), plan):
            return f"more holders than {plan.slots} slots"
        later_debt = sum(
            amount
            for key, moment, amount in self.debts
            if key == request.key and not self._is_before_admission(moment, request)
        )
        for ledger, rate in zip(self.ledgers[request.key], plan.rates, strict=True):
            room = ledger.room_under(rate)[1] + (0 if rate.per_call else later_debt)
            if ledger.share_of(request.cost) > room:
                return f"{rate} had room for {room}"
        return None

    def _surely_fits(self, request, holding):
        plan = self._newest_plan(request.key)
        ledgers = zip(self.ledgers[request.key], plan.rates, strict=True)
        return (
            self._has_slots(request, holding, plan)
            and all(self.second >= until for key, _, until in self.pauses if key == request.key)
            and all(ledger.share_of(request.cost) <= ledger.room_under(rate)[0] for ledger, rate in ledgers)
        )

    def _has_slots(self, request, holding, plan):
        return sum(each.weight for each in [request, *holding]) <= (plan.slots or math.inf)

    def _is_before_admission(self, moment, request):
        return moment.step < request.asked.step or moment.turn < self.turn - LAG

    def _is_working(self, request):
        has_lapsed = request.is_detached and self.second >= request.expiry
        return request.started and not request.ended and not has_lapsed

    def _is_long_gone(self, request):
        last = request.ended if request.started else request.answered
        return last is not None and last.turn < self.turn - LAG

    def _notice(self, key):
        for ledger in self.ledgers[key]:
            ledger.notice_request()

    def _on(self, key):
        return [request for request in self.requests if request.key == key]

    def _moment(self):
        self.step += 1
        return Moment(self.step, self.turn, self.second)
