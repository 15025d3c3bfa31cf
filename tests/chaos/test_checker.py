"""Each check on a small history: the breach, the nearest history that is none, and what may excuse it."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos import rules
from tests.chaos.checker import judge
from tests.chaos.checker.excuses import RELEASE
from tests.chaos.history import Audit, Fault, History, Recorder, Request, Run, read_history

FAILOVER = Fault("failover", 100.2, 100.5, hinders=False, lost_data_at=100.3, change="promotion")
RESTART = dataclasses.replace(FAILOVER, change="restart")
LONG_STOP = Fault("stop", 100, 103, "a", is_stall=True)
BRIEF_STOP = Fault("stop", 100, 100.3, "a", is_stall=True)
LONG_OUTAGE = Fault("cut off", 100, 103, "a")


def hold(token, admitted, until=None, *, name="hot", worker="a", asked=None, **fields):
    until = until or admitted
    times = {"admitted": admitted, "live_until": until, "ended": until, "outcome": "done"}
    return Request(worker, name, "k", asked or admitted, token=token, **times | fields)


def contact(worker, at=90, name="wide"):
    """An early request, by which the worker can tell a later restart from a fresh server."""
    return Request(worker, name, worker, at, admitted=at, ended=at, outcome="done")


def failed_checks(*requests, **rest):
    return {check for check, _ in judge(History(list(requests), ended=200, **rest)).breaches}


def test_two_live_holders_breach_exclusion_even_if_one_was_stopped():
    assert not failed_checks(hold(1, 100, 101), hold(2, 101, 102))
    assert failed_checks(hold(1, 100, 101), hold(2, 100.9), faults=[LONG_STOP]) == {"exclusion"}


def test_weights_count_against_slots():
    first = hold(1, 100, 101, name="weighted", weight=3)
    assert not failed_checks(first, hold(2, 100.5, name="weighted", weight=2))
    assert failed_checks(first, hold(2, 100.5, name="weighted", weight=3)) == {"exclusion"}


@pytest.mark.parametrize("loss", [FAILOVER, RESTART], ids=["failover", "restart"])
def test_data_loss_alone_excuses_no_second_holder(loss):
    verdict = judge(History([contact("a"), hold(1, 100, 110), hold(2, 101)], faults=[loss]))
    assert [check for check, _ in verdict.breaches] == ["exclusion"]
    assert verdict.judged["recoveries"] == 1


def test_the_release_excuses_a_second_holder_only_beside_an_older_hold_and_for_a_lease():
    setting = {"faults": [FAILOVER], "released": {"r"}}
    verdict = judge(History([hold(1, 100, 110), hold(2, 101)], **setting))
    assert not verdict.breaches
    assert verdict.excused == {f"more holders than slots, as {RELEASE}": 1}
    assert not verdict.judged["recoveries"]
    assert failed_checks(hold(1, 100, 110), hold(2, 100.1), **setting) == {"exclusion"}
    assert failed_checks(hold(1, 100, 110), hold(2, 103), **setting) == {"exclusion"}
    assert failed_checks(hold(1, 101, 102), hold(2, 101.5), **setting) == {"exclusion"}


def test_the_release_excuses_nothing_under_a_prefix_that_it_does_not_use():
    holds = hold(1, 100, 110, name=rules.UNMIXED), hold(2, 101, name=rules.UNMIXED)
    assert failed_checks(*holds, faults=[FAILOVER], released={"r"}) == {"exclusion"}


@pytest.mark.parametrize(
    ("key", "asked", "expected"),
    [
        ("k", 100.6, set()),
        ("other", 100.6, {"exclusion"}),
        ("k", 95, {"exclusion"}),
        ("k", 102, {"exclusion"}),
    ],
)
def test_after_a_restart_the_release_excuses_only_a_key_that_it_then_asked_for(key, asked, expected):
    request = Request("r", "hot", key, asked, ended=asked + 0.1, outcome="cancelled")
    requests = contact("a"), hold(1, 100, 110), hold(2, 101), request
    assert failed_checks(*requests, faults=[RESTART], released={"r"}) == expected


@pytest.mark.parametrize(
    ("first", "loss", "expected"),
    [
        (contact("b", 99.5), RESTART, set()),
        (contact("b", 99), RESTART, {"exclusion"}),
        (contact("b", 99, "long"), RESTART, set()),
        (dataclasses.replace(contact("b", 99), loop="another"), RESTART, set()),
        (contact("b", 99.5), FAILOVER, {"exclusion"}),
    ],
)
def test_a_newcomer_excuses_a_second_holder_only_after_a_restart(first, loss, expected):
    requests = contact("a"), first, hold(1, 100, 110), hold(2, 101, worker="b")
    assert failed_checks(*requests, faults=[loss]) == expected


@pytest.mark.parametrize(
    ("lives", "stalled", "expected"),
    [(True, "a", set()), (True, "b", {"exclusion"}), (False, "a", {"exclusion"})],
)
def test_a_live_old_master_excuses_only_a_holder_that_was_late_to_hear(lives, stalled, expected):
    setting = {
        "faults": [dataclasses.replace(FAILOVER, old_master_lives=lives)],
        "stalls": [Fault("stall", 100.4, 101, stalled)],
    }
    assert failed_checks(hold(1, 100, 110), hold(2, 101, worker="b"), **setting) == expected


@pytest.mark.parametrize(("released", "expected"), [(set(), {"live"}), ({"r"}, set())])
def test_a_lowered_limit_is_exceeded_only_as_a_lock_may_be(released, expected):
    holds = hold(1, 97, 102, name="live"), hold(2, 101, name="live")
    assert failed_checks(*holds, faults=[FAILOVER], released=released) == expected


@pytest.mark.parametrize(("released", "expected"), [(set(), {"fencing"}), ({"r"}, set())])
def test_the_fence_refuses_a_live_holder_only_where_there_may_be_a_second(released, expected):
    refused = hold(1, 100, 101, name="fenced", value=False)
    assert failed_checks(refused, faults=[FAILOVER], released=released) == expected


@pytest.mark.parametrize(
    ("name", "admitted", "faults", "expected"),
    [
        ("hot", 103.4, [FAILOVER], set()),
        ("hot", 103.6, [FAILOVER], {"waits"}),
        ("hot", 104.4, [RESTART], set()),
        ("hot", 104.6, [RESTART], {"waits"}),
        ("bucket", 102, [FAILOVER], {"waits"}),
        ("hot", 103, [Fault("move", 100.2, 100.5, change="move")], {"waits"}),
        (
            "hot",
            103,
            [Fault("move", 100.2, 100.5, change="move"), Fault("", 1, 2, change="promotion")],
            set(),
        ),
    ],
)
def test_a_pause_holds_up_only_slots_and_only_for_as_long_as_stated(name, admitted, faults, expected):
    assert failed_checks(hold(1, admitted, name=name, asked=100.5), faults=faults) == expected


@pytest.mark.parametrize(
    ("name", "asked", "timeout", "expected"),
    [
        ("hot", 100.3, 0, set()),
        ("hot", 100.6, 0, {"answers"}),
        ("hot", 100.3, None, {"answers"}),
        ("bucket", 100.3, 0, {"answers"}),
    ],
)
def test_a_pause_turns_away_only_what_does_not_wait_and_cannot_ride_it_out(name, asked, timeout, expected):
    request = Request("a", name, "k", asked, timeout=timeout, ended=100.7, outcome="BackendUnavailable")
    assert failed_checks(request, faults=[RESTART]) == expected


@pytest.mark.parametrize(("admitted", "expected"), [(100.1, set()), (None, {"answers"})])
def test_a_pause_turns_away_a_job_that_starts_and_not_a_claim(admitted, expected):
    job = Request("a", "claims", "k", 100, admitted=admitted, ended=100.7, outcome="BackendUnavailable")
    assert failed_checks(job, faults=[RESTART]) == expected


@pytest.mark.parametrize(
    ("admitted", "setting", "expected"),
    [
        (99.9, {"has_replicas": True}, set()),
        (99.9, {}, {"losses"}),
        (99.9, {"has_replicas": True, "released": {"a"}}, {"losses"}),
        (98, {"has_replicas": True}, {"losses"}),
    ],
)
def test_a_brief_outage_costs_only_a_hold_that_a_replica_may_lack(admitted, setting, expected):
    outage = Fault("replies lost", 100, 100.5, "a")
    assert failed_checks(hold(1, admitted, lost=100.5), faults=[outage], **setting) == expected


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Fault("cut off", 100, 100.29, "a"), {"losses"}),
        (Fault("cut off", 100, 100.31, "a"), set()),
        (Fault("stop", 100, 100.9, "a", is_stall=True), {"losses"}),
    ],
)
def test_a_hold_that_a_replica_may_lack_survives_a_stall_and_the_briefest_outage(fault, expected):
    assert failed_checks(hold(1, 99.9, lost=100.9), faults=[fault], has_replicas=True) == expected


def test_tokens_must_rise_across_data_loss():
    assert failed_checks(hold(2, 100), hold(1, 101), faults=[FAILOVER]) == {"tokens"}
    assert failed_checks(hold(1, 100), hold(1, 101), faults=[FAILOVER]) == {"tokens"}
    assert not failed_checks(hold(2, 100, name="weighted"), hold(1, 101, name="weighted", asked=99))


@pytest.mark.parametrize(
    ("rival", "faults", "expected"),
    [
        ({"asked": 100.2}, [], {"order"}),
        ({"asked": 100.2, "priority": 1}, [BRIEF_STOP], {"order"}),
        ({"asked": 100.05}, [], set()),
        ({"asked": 100.2, "priority": -1}, [], set()),
        ({"asked": 100.2}, [LONG_STOP], set()),
        ({"asked": 100.2}, [FAILOVER], set()),
    ],
)
def test_a_queued_waiter_is_not_overtaken(rival, faults, expected):
    waiter = hold(2, 101.9, asked=100, queued=100.1)
    assert failed_checks(waiter, hold(1, 101, worker="b", **rival), faults=faults) == expected


@pytest.mark.parametrize(("returned_at", "expected"), [(100.3, set()), (99, {"order"})])
def test_a_waiter_that_gave_back_its_grant_was_not_overtaken(returned_at, expected):
    requests = hold(2, 100.5, asked=100, queued=100.1), hold(1, 100.4, worker="b")
    assert failed_checks(*requests, returned={("a", "hot", "k"): [returned_at]}) == expected


@pytest.mark.parametrize(("name", "cost", "gap"), [("window", 11, 0.25), ("bucket", 6, 0.075)])
def test_a_rate_is_exceeded_only_if_no_timing_explains_it(name, cost, gap):
    def pair(gap, asked=100.3):
        return hold(1, 100.3, name=name, cost=cost, asked=asked), hold(2, 100.3 + gap, name=name, cost=cost)

    assert not failed_checks(*pair(gap))
    assert failed_checks(*pair(gap - 0.02), faults=[LONG_STOP]) == {"rates"}
    assert not failed_checks(*pair(gap - 0.02, asked=100.28))
    assert not failed_checks(*pair(gap - 0.02), faults=[FAILOVER])


def test_a_key_that_learns_may_stand_free_but_keeps_its_ceiling():
    first = hold(1, 100, 101, name=rules.LEARNING, cost=rules.WINDOWS[rules.LEARNING])
    assert not failed_checks(first, hold(2, 105, name=rules.LEARNING, asked=101))
    assert failed_checks(first, hold(2, 100.1, name=rules.LEARNING)) == {"rates"}
    assert failed_checks(first, hold(2, 100.5, name=rules.LEARNING, weight=2)) == {"exclusion"}


def test_a_loss_needs_a_cause_in_its_own_worker():
    assert failed_checks(hold(1, 100, lost=102), faults=[BRIEF_STOP]) == {"losses"}
    assert failed_checks(hold(1, 100, lost=102, worker="b"), faults=[LONG_STOP]) == {"losses"}
    assert not failed_checks(hold(1, 100, lost=102), faults=[LONG_STOP])


def test_a_line_for_turns_excuses_every_worker_if_it_lasts():
    for ended, expected in (101.65, {"losses"}), (101.7, set()):
        line = Fault("line", 101, ended, is_unanswered=True)
        assert failed_checks(hold(1, 100, lost=102), stalls=[line]) == expected


@pytest.mark.parametrize(
    ("lasts", "trouble", "turn", "expected"),
    [
        (0.99, {"is_stall": True}, 0.04, {"losses"}),
        (1.01, {"is_stall": True}, 0, set()),
        (0.99, {}, 0, {"losses"}),
        (1.01, {}, 0, set()),
        (0.8, {}, 0.0049, {"losses"}),
        (0.8, {}, 0.0051, set()),
        (0.65, {}, 0.04, {"losses"}),
        (0.65, {"is_unanswered": True}, 0, {"losses"}),
        (0.7, {"is_unanswered": True}, 0, set()),
    ],
)
def test_a_hold_survives_half_a_lease_or_a_third_with_no_answer(lasts, trouble, turn, expected):
    setting = {"faults": [Fault("", 100, 100 + lasts, "a", **trouble)], "turns": {"a": [(101.2, turn)]}}
    assert failed_checks(hold(1, 100, lost=101.5), **setting) == expected


@pytest.mark.parametrize(("round_trip", "expected"), [(0.049, {"losses"}), (0.051, set())])
def test_an_outage_lasts_until_the_worker_can_have_connected_again(round_trip, expected):
    setting = {"faults": [Fault("cut off", 100, 100.5, "a")], "round_trips": {"a": round_trip}}
    assert failed_checks(hold(1, 100, lost=101.5), **setting) == expected


def unavailable(asked, ended, name="refresh", **fields):
    return Request("a", name, "k", asked, ended=ended, outcome="BackendUnavailable", **fields)


@pytest.mark.parametrize(
    ("refused", "fault", "expected"),
    [
        (unavailable(102.3, 102.3), LONG_OUTAGE, {"answers"}),
        (unavailable(102.4, 102.4), LONG_OUTAGE, set()),
        (unavailable(104.6, 104.6), LONG_OUTAGE, set()),
        (unavailable(104.7, 104.7), LONG_OUTAGE, {"answers"}),
        (unavailable(100, 103), dataclasses.replace(LONG_OUTAGE, ended=101.65), {"answers"}),
        (unavailable(100, 103), dataclasses.replace(LONG_OUTAGE, ended=101.7), set()),
        (unavailable(100, 103), LONG_STOP, {"answers"}),
        (unavailable(100, 103, "hot"), LONG_OUTAGE, set()),
        (unavailable(100.1, 103, "hot"), LONG_OUTAGE, {"answers"}),
        (unavailable(103, 103, "hot", timeout=0), LONG_OUTAGE, set()),
    ],
)
def test_a_request_rides_out_an_outage_for_unavailable_after(refused, fault, expected):
    assert failed_checks(refused, faults=[fault]) == expected


@pytest.mark.parametrize(("stalled_until", "expected"), [(100.1, set()), (102.9, {"answers"})])
def test_a_slow_ping_is_an_outage_unless_the_worker_itself_stalled(stalled_until, expected):
    stalls = [Fault("silence", 100, 103, "a"), dataclasses.replace(LONG_STOP, ended=stalled_until)]
    assert failed_checks(unavailable(100, 103), stalls=stalls) == expected


@pytest.mark.parametrize(
    ("admitted", "ended", "expected"),
    [(99.9, 101.1, set()), (99.9, 100.9, {"answers"}), (None, 101.1, {"answers"})],
)
def test_a_settle_also_fails_with_its_lease(admitted, ended, expected):
    request = unavailable(99.8, 101.5, "budget", timeout=0, admitted=admitted)
    assert failed_checks(request, faults=[dataclasses.replace(LONG_STOP, ended=ended)]) == expected


@pytest.mark.parametrize(("ended", "expected"), [(101.9, {"answers"}), (102.1, set())])
def test_a_pause_that_begins_late_turns_away_only_what_has_waited(ended, expected):
    assert failed_checks(unavailable(101, ended, "hot", timeout=0), faults=[FAILOVER]) == expected


@pytest.mark.parametrize(
    ("ended", "faults", "expected"),
    [
        (101.05, [], set()),
        (101.15, [], {"answers"}),
        (103.95, [LONG_STOP], set()),
        (104.05, [LONG_STOP], {"answers"}),
    ],
)
def test_a_timeout_is_late_only_by_as_long_as_its_worker_was_held_up(ended, faults, expected):
    request = Request("a", "hot", "k", 100, timeout=0.1, ended=ended, outcome="AcquireTimeout")
    assert failed_checks(request, hold(1, 99, 105, worker="b"), faults=faults) == expected


def test_only_a_kill_excuses_a_request_that_never_ended():
    request = Request("a", "refresh", "k", 190)
    assert failed_checks(request) == {"answers"}
    assert not failed_checks(request, killed={"a": 191})
    assert failed_checks(Request("a", "refresh", "k", 100), killed={"a": 191}) == {"answers"}


@pytest.mark.parametrize("outcome", ["BackendUnavailable", "AcquireTimeout", "Closed"])
def test_an_error_needs_a_cause(outcome):
    assert failed_checks(Request("a", "hot", "k", 100, timeout=5, ended=101, outcome=outcome)) == {"answers"}


def test_nothing_excuses_a_stale_write():
    holds = hold(1, 100, name="fenced"), hold(2, 101, name="fenced")
    assert not failed_checks(*holds, writes=[("k", 1, 1), ("k", 2, 2)])
    assert failed_checks(*holds, writes=[("k", 1, 1), ("k", 2, 1)], faults=[FAILOVER]) == {"fencing"}
    assert failed_checks(*holds, writes=[("k", 2, 1), ("k", 1, 2)], faults=[FAILOVER]) == {"fencing"}


def test_a_reservoir_is_charged_exactly_and_then_dropped():
    assert failed_checks(audits=[Audit("a", "k", 100, 101, "less")], faults=[BRIEF_STOP]) == {"charges"}
    assert failed_checks(audits=[Audit("a", "k", 100, 101, "more")], faults=[LONG_STOP]) == {"charges"}
    assert not failed_checks(audits=[Audit("a", "k", 100, 101, "more")], faults=[FAILOVER])


@pytest.mark.parametrize(
    ("name", "setting", "expected"),
    [
        ("budget", {"faults": [LONG_STOP]}, {"charges"}),
        ("budget", {"faults": [LONG_STOP], "released": {"r"}}, set()),
        ("budget", {"faults": [BRIEF_STOP], "released": {"r"}}, {"charges"}),
        (rules.UNMIXED_BUDGET, {"faults": [LONG_STOP], "released": {"r"}}, {"charges"}),
        (rules.UNMIXED_BUDGET, {"faults": [FAILOVER]}, set()),
    ],
)
def test_a_lost_grant_is_refunded_unless_the_release_may_have_removed_it(name, setting, expected):
    assert failed_checks(audits=[Audit("a", "k", 100, 104, "less", name)], **setting) == expected


def test_a_quota_counts_a_lost_grant_only_once():
    rejoined = hold(1, 103, name="quota", asked=100, cost=rules.QUOTA - 2)
    refused = Request("b", "quota", "k", 104, timeout=0, ended=104, outcome="AcquireTimeout")
    assert failed_checks(rejoined, refused, faults=[LONG_STOP]) == {"quotas"}
    assert not failed_checks(rejoined, refused, faults=[LONG_STOP], released={"r"})


def test_a_hold_has_all_of_its_max_hold():
    max_hold = rules.MAX_HOLD["capped"]
    assert not failed_checks(hold(1, 100, name="capped", lost=100 + max_hold))
    assert failed_checks(hold(1, 100, name="capped", lost=100 + 0.9 * max_hold)) == {"losses"}


def test_a_command_runs_to_its_end_and_again_only_for_a_reason():
    command = Request("c", "commands", "k", 100, queued=100.1, ended=105, outcome="done", value=2)
    first, second = Run("a", "k", 1, 100.2), Run("b", "k", 2, 103, 104, ending="complete")
    assert not failed_checks(command, runs=[second])
    assert failed_checks(command, runs=[first], killed={"a": 101}) == {"commands"}
    assert failed_checks(command, runs=[first, second]) == {"commands"}
    assert not failed_checks(command, runs=[first, second], killed={"a": 101})

    vanished = Request("c", "commands", "k", 100, queued=100.1, ended=101, outcome="unknown")
    assert failed_checks(vanished) == {"commands"}
    assert not failed_checks(vanished, faults=[FAILOVER])

    early = Request("c", "commands", "k", 98, queued=98.1, ended=99, outcome="unknown")
    assert failed_checks(early, faults=[FAILOVER]) == {"commands"}
    assert failed_checks(abandoned := dataclasses.replace(early, outcome="cancelled")) == {"commands"}
    assert not failed_checks(abandoned, faults=[FAILOVER])


def test_a_timeout_is_blamed_on_an_outage_only_if_there_was_one():
    request = Request("a", "hot", "k", 100, timeout=0.2, ended=100.2, outcome="TimeoutInOutage")
    assert failed_checks(request) == {"answers"}
    assert not failed_checks(request, faults=[BRIEF_STOP])
    assert failed_checks(request, faults=[Fault("scripts flushed", 100, 100.3, hinders=False)]) == {"answers"}


def test_an_open_slot_move_excuses_claims_and_commands_alone():
    move = Fault("move", 100, 104, hinders=False, hinders_stores=True)
    for name, expected in ("claims", set()), ("refresh", {"answers"}):
        request = Request("a", name, "k", 100, ended=103, outcome="BackendUnavailable")
        assert failed_checks(request, faults=[move]) == expected


def test_slow_turns_excuse_a_loss_only_beside_another_fault():
    slow = Fault("slow", 99, 103, "a", hinders=False, slows=True, is_stall=True)
    assert failed_checks(hold(1, 100, lost=102), faults=[slow]) == {"losses"}
    assert not failed_checks(hold(1, 100, lost=102), faults=[slow, BRIEF_STOP])


def test_lost_wake_up_messages_excuse_no_loss():
    deaf = Fault("deaf", 99, 103, "a", hinders=False, slows=True)
    assert failed_checks(hold(1, 100, lost=102), faults=[deaf, BRIEF_STOP]) == {"losses"}


@pytest.mark.parametrize(
    ("admitted", "faults", "expected"),
    [
        (103.5, [], set()),
        (104.5, [], {"waits"}),
        (104.5, [BRIEF_STOP], {"waits"}),
        (104.5, [Fault("stop", 103, 104, "b")], set()),
    ],
)
def test_a_dead_holder_is_freed_within_its_lease(admitted, faults, expected):
    dead = Request("a", "hot", "k", 100, admitted=100, token=1)
    heir = hold(2, admitted, worker="b", asked=100.5)
    assert failed_checks(dead, heir, killed={"a": 101}, faults=faults) == expected


def test_nobody_times_out_on_a_free_key():
    request = Request("b", "hot", "k", 100, timeout=2, ended=102, outcome="AcquireTimeout")
    assert failed_checks(request) == {"waits"}
    assert not failed_checks(request, hold(1, 99, 103))


@pytest.mark.parametrize(
    ("user", "expected"), [(hold(1, 96.1), set()), (hold(1, 95.9), {"waits"}), (contact("a", 100), {"waits"})]
)
def test_a_stalled_worker_keeps_only_the_keys_that_it_used(user, expected):
    assert failed_checks(user, hold(2, 103, worker="b", asked=100), faults=[LONG_STOP]) == expected


@pytest.mark.parametrize(
    ("turn", "is_stall", "expected"),
    [(0.024, False, {"waits"}), (0.026, False, set()), (0.05, True, {"waits"})],
)
def test_a_key_stands_free_while_its_worker_has_the_turns_to_connect_again(turn, is_stall, expected):
    setting = {"faults": [Fault("", 100, 100.01, "a", is_stall=is_stall)], "turns": {"a": [(100.2, turn)]}}
    assert failed_checks(hold(1, 102.01, asked=100), **setting) == expected


@pytest.mark.parametrize(
    ("first_asked", "stalls", "expected"),
    [(100, [], set()), (99.8, [], {"waits"}), (99.8, [Fault("stall", 99.7, 100, "a", is_stall=True)], set())],
)
def test_a_key_stands_free_while_a_new_worker_connects(first_asked, stalls, expected):
    setting = {"first_asked": {"a": first_asked}, "stalls": stalls, "round_trips": {"a": 0.05}}
    assert failed_checks(hold(1, 101.4, asked=100), **setting) == expected


def test_a_slow_first_connection_excuses_no_loss_and_no_other_workers_wait():
    setting = {"first_asked": {"a": 100}, "round_trips": {"a": 0.2}}
    assert failed_checks(hold(1, 100), hold(2, 101.5, worker="b", asked=100), **setting) == {"waits"}
    assert failed_checks(hold(1, 100, lost=101.5), **setting) == {"losses"}


@pytest.mark.parametrize(
    ("worker", "took", "expected"), [("a", 0.8, set()), ("a", 0.5, {"losses"}), ("b", 0.8, {"losses"})]
)
def test_only_its_own_transaction_of_a_third_of_a_lease_excuses_a_loss(worker, took, expected):
    transaction = Fault("long transaction", 100.5, 100.5 + took, worker, is_unanswered=True)
    assert failed_checks(hold(1, 100, lost=101.5), stalls=[transaction]) == expected


@pytest.mark.parametrize(
    ("faults", "admitted", "expected"),
    [([], 162, {"answers"}), ([LONG_OUTAGE], 162, set()), ([LONG_OUTAGE], 164, {"answers"})],
)
def test_a_long_wait_counts_only_while_its_place_was_safe(faults, admitted, expected):
    requests = hold(1, 99, admitted, worker="b"), hold(2, admitted, asked=100)
    assert failed_checks(*requests, faults=faults) == expected


def test_no_fault_excuses_a_key_that_is_wedged_at_the_end():
    last = Request("a", "hot", "k", 100, timeout=2, is_last=True, ended=102, outcome="AcquireTimeout")
    assert failed_checks(last, faults=[LONG_STOP, FAILOVER]) == {"wedges"}
    assert not failed_checks(last, stalls=[Fault("line", 100, 102)])


def test_the_outer_limits_hold_across_inner_keys():
    def tenants(count, cost):
        holds = [hold(1, 100 + n / 100, 101, name="tenants", cost=cost) for n in range(count)]
        return [dataclasses.replace(each, key=str(n)) for n, each in enumerate(holds)]

    assert not failed_checks(*tenants(3, cost=4))
    assert failed_checks(*tenants(4, cost=1)) == {"exclusion"}
    assert failed_checks(*tenants(3, cost=5)) == {"rates"}


@pytest.mark.parametrize(("at", "expected"), [(98, set()), (99.2, set()), (100, {"live"})])
def test_a_lowered_limit_binds_what_is_asked_after_it(at, expected):
    assert [rules.live_slots(now) for now in (98, 99.2, 100)] == [4, 1, 1]
    assert failed_checks(hold(1, 97, 101, name="live"), hold(2, at, name="live")) == expected


@pytest.mark.parametrize(
    ("old", "held_up", "expected"),
    [
        ({}, {}, set()),
        ({"name": "refresh"}, {}, set()),
        ({"worker": "b"}, {"worker": "b"}, {"live"}),
        ({}, {"worker": "b"}, {"live"}),
        ({"key": "other"}, {}, {"live"}),
        ({"asked": 99.05}, {}, {"live"}),
        ({"asked": 98.5, "ended": 98.6}, {"ended": 101}, {"live"}),
        ({}, {"ended": 99.95}, {"live"}),
        ({}, {"began": 99.4}, {"live"}),
    ],
)
def test_only_an_old_answer_of_the_release_that_was_held_up_raises_a_limit(old, held_up, expected):
    old = dataclasses.replace(Request("r", "live", "k", 98.95, ended=100.1, outcome="cancelled"), **old)
    held_up = dataclasses.replace(Fault("traffic held", 98.9, 100.05, "r"), **held_up)
    holds = hold(1, 97, 101, name="live"), hold(2, 100.1, name="live", asked=100)
    assert failed_checks(*holds, old, faults=[held_up], released={"r"}) == expected


def test_a_quota_is_neither_exceeded_nor_refused_early():
    def refusal(cost):
        return Request("a", "quota", "k", 101, cost=cost, timeout=0, ended=101, outcome="AcquireTimeout")

    first = hold(1, 100, name="quota", cost=rules.QUOTA - 2)
    assert not failed_checks(first, refusal(3))
    assert failed_checks(first, refusal(2)) == {"quotas"}
    assert failed_checks(first, hold(2, 101, name="quota", cost=3)) == {"quotas"}


def test_a_keys_commands_run_in_order_and_one_at_a_time():
    def checks(*runs, **setting):
        runs = [Run("a", command, *times, ending="complete") for command, *times in runs]
        asked = {"first": 100, "second": 100.2}
        done = {"line": "k", "ended": 105, "outcome": "done"}
        commands = [
            Request("c", "commands", run.command, at, queued=at + 0.1, value=run.token, **done)
            for run in runs
            for at in [asked[run.command]]
        ]
        return failed_checks(*commands, runs=runs, **setting)

    assert not checks(("first", 1, 101, 102), ("second", 2, 102, 103))
    assert checks(("second", 1, 101, 102), ("first", 2, 102, 103)) == {"lines"}
    assert checks(("first", 1, 101, 102), ("second", 2, 101.5, 103)) == {"lines"}

    at_once = ("first", 1, 100.25, 102), ("second", 2, 101.5, 103)
    long_failover = dataclasses.replace(FAILOVER, ended=101.4, hinders=True)
    assert checks(*at_once, faults=[long_failover]) == {"lines"}
    assert not checks(*at_once, faults=[long_failover], released={"r"})
    assert not checks(*at_once, stalls=[LONG_STOP])


def pool_job(job, asked, key="k", worker="a", **fields):
    return Request(
        worker, "pool", key, asked, job=job, **{"ended": 105, "outcome": "done", "value": 1} | fields
    )


@pytest.mark.parametrize(
    ("outcome", "endings", "expected"),
    [
        ("done", ["complete"], set()),
        ("done", ["failed", "complete"], set()),
        ("HoldLost", ["interrupted"], set()),
        ("not retried", ["failed"], set()),
        ("cancelled", [], set()),
        ("HoldLost", ["failed"], {"pools"}),
        ("done", [], {"pools"}),
        ("done", ["failed"], {"pools"}),
        ("done", ["complete", "complete"], {"pools"}),
        ("done", ["interrupted", "complete"], {"pools"}),
        ("HoldLost", [], {"pools"}),
        ("HoldLost", ["complete"], {"pools"}),
        ("BackendUnavailable", [], {"pools"}),
    ],
)
def test_no_fault_lets_a_pool_drop_a_job_or_run_it_twice(outcome, endings, expected):
    runs = [Run("a", "job", 1, 101 + n, 101.5 + n, ending) for n, ending in enumerate(endings)]
    job = pool_job("job", 100, outcome=outcome)
    assert failed_checks(job, runs=runs, faults=[LONG_OUTAGE, FAILOVER]) == expected


@pytest.mark.parametrize(
    ("second", "began", "expected"),
    [
        ({}, 103, set()),
        ({}, 102.5, {"pools"}),
        ({}, 101, {"pools"}),
        ({"key": "other"}, 102.5, set()),
        ({"worker": "b"}, 101, set()),
    ],
)
def test_a_pool_runs_a_keys_jobs_in_order_and_one_at_a_time(second, began, expected):
    jobs = pool_job("first", 100), pool_job("second", 100.1, **second)
    runs = [Run("a", "first", 1, 102, 103, "complete"), Run("a", "second", 1, began, began + 1, "complete")]
    assert failed_checks(*jobs, runs=runs, faults=[LONG_STOP, FAILOVER]) == expected


@pytest.mark.parametrize(("extra", "expected"), [(0, set()), (1, {"pools"})])
def test_a_pool_runs_no_more_jobs_than_it_has_workers(extra, expected):
    names = [str(number) for number in range(rules.POOL_CONCURRENCY + extra)]
    runs = [Run("a", name, 1, 101, 102, "complete") for name in names]
    assert failed_checks(*(pool_job(name, 100, key=name) for name in names), runs=runs) == expected


def from_fallback(token, admitted, until=None, **fields):
    return hold(token, admitted, until, name=rules.WITH_FALLBACK, is_fallback=True, **fields)


def test_a_fallback_admits_only_in_an_outage_of_its_own_process():
    assert not failed_checks(from_fallback(1, 100.2), faults=[BRIEF_STOP])
    assert failed_checks(from_fallback(1, 100.2, worker="b"), faults=[BRIEF_STOP]) == {"fallbacks"}
    assert failed_checks(from_fallback(1, 102), faults=[BRIEF_STOP]) == {"fallbacks"}
    assert not failed_checks(from_fallback(1, 102), faults=[RESTART])


def test_no_outage_fails_a_request_with_a_fallback_or_takes_its_hold():
    refused = Request("a", rules.WITH_FALLBACK, "k", 100, ended=103, outcome="BackendUnavailable")
    assert failed_checks(refused, faults=[LONG_OUTAGE]) == {"fallbacks"}
    assert failed_checks(from_fallback(1, 100, lost=102), faults=[LONG_STOP]) == {"fallbacks"}


def test_the_backend_and_each_fallback_keep_their_own_limits():
    def checks(*extra):
        whole = {"weight": rules.FALLBACK_SLOTS, "cost": rules.FALLBACK_WINDOW}
        holds = [from_fallback(1, 100.25, 101, worker=worker, **whole) for worker in "ab"]
        holds.append(hold(1, 100.25, 101, name=rules.WITH_FALLBACK, weight=rules.SLOTS[rules.WITH_FALLBACK]))
        return failed_checks(*holds, *extra, faults=[FAILOVER])

    assert not checks()
    assert checks(from_fallback(2, 100.9)) == {"exclusion"}
    assert checks(from_fallback(2, 100.4, weight=0)) == {"rates"}
    assert checks(hold(2, 100.9, name=rules.WITH_FALLBACK)) == {"exclusion"}


def test_a_claim_is_one_jobs_from_its_claim_to_its_end():
    def duplicate(asked, **fields):
        ending = {"ended": asked + 0.1, "outcome": "Duplicate", "value": "one"}
        return Request("b", "claims", "k", asked, job="two", **ending | fields)

    job = hold(None, 100, 101, name="claims", job="one")
    assert not failed_checks(job, duplicate(100.5))
    assert failed_checks(job, duplicate(101.5)) == {"claims"}
    assert failed_checks(job, duplicate(101.5), faults=[Fault("cut off", 100.4, 101.05, "a")]) == {"claims"}
    assert not failed_checks(job, duplicate(101.5), faults=[Fault("cut off", 100.4, 101.1, "a")])
    assert failed_checks(job, duplicate(99, admitted=99, ended=100.5)) == {"claims"}
    assert failed_checks(job, hold(None, 100.5, name="claims", job="two")) == {"exclusion"}


def test_a_history_that_a_kill_cut_short_can_be_read(tmp_path):
    recorder = Recorder(tmp_path / "a.history")
    recorder.note("ask", 0, at=100, name="hot", key="k")
    recorder.close()
    with (tmp_path / "a.history").open("a") as file:
        file.write('["admitted",101,0,{"tok')
    assert read_history(tmp_path).requests == [Request("a", "hot", "k", 100)]


def test_the_checker_shares_no_code_with_the_library():
    program = "import sys, tests.chaos.checker, tests.chaos.history; assert 'keyedlock' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
