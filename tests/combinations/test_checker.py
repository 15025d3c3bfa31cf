"""Each rule can fail: hand-made histories that break one promise, beside some that only come close."""

import ast
import inspect

import pytest

from tests.combinations import checker, history, program
from tests.combinations.history import NEVER, Attempt, Draining, Error, History, Moment
from tests.combinations.program import Drain, Primitive, Program, Rate, Request, Server

PROGRAM = Program(
    servers=(Server("server"),),
    primitives=(
        Primitive("lock", "KeyedLock", reentrant=True),
        Primitive("rw", "ReadWriteLock"),
        Primitive("outer", "Semaphore", slots=3, is_live=True),
        Primitive("inner", "KeyedLock", within="outer", max_hold=1),
        Primitive("window", "Limiter", rates=(Rate("Window", 2, 10),), is_metered=True),
        Primitive("bucket", "Limiter", rates=(Rate("Bucket", 1, 10),)),
        Primitive("spare", "Semaphore", slots=1),
        Primitive("covered", "Semaphore", slots=5, backend="server", fallback="spare"),
        Primitive("remote", "KeyedLock", backend="server"),
    ),
)
OUTAGE = [("server", 0, 2)]
UNAVAILABLE, AT_FALLBACK = Error(("BackendUnavailable",)), {("covered", "k")}


def at(time):
    return Moment(time, time)


def held(on, asked, started, finished, *, how="block", keys="k", options=None, **details):
    request = Request(how, on, keys, **options or {})
    return Attempt(
        0, request, at(asked), at(started), finished=at(finished), answered=at(finished), **details
    )


def refused(on, asked, answered, error, *, how="block", **options):
    error = Error((error,)) if isinstance(error, str) else error
    return Attempt(0, Request(how, on, "k", **options), at(asked), answered=at(answered), error=error)


def reentry(token):
    root = held("lock", 0, 0, 5, tokens={"k": 1})
    return [root, held("lock", 1, 1, 2, tokens={"k": token}, enclosing=root)]


def drain(how, called, returned):
    return [Draining(Drain(how, "lock"), at(called), NEVER if returned is None else at(returned))]


HEAVY = {"weight": 2}
BAD = {
    "two holders of a lock": ("exclusion", History([held("lock", 0, 0, 3), held("lock", 1, 1, 2)])),
    "a writer beside a reader": (
        "exclusion",
        History([held("rw", 0, 0, 3, how="read"), held("rw", 1, 1, 2, how="write")]),
    ),
    "too much weight at the outer": (
        "exclusion",
        History([held("inner", n, n, 5, keys=key, options=HEAVY) for n, key in enumerate("ab")]),
    ),
    "a level that was not lost is given away": (
        "exclusion",
        History([held("inner", 0, 0, 5, options=HEAVY, lost=at(1)), held("inner", 2, 2, 3, options=HEAVY)]),
    ),
    "entering again with another token": ("exclusion", History(reentry(token=2))),
    "a fallback that is too full": (
        "exclusion",
        History([held("covered", n, n, 5, fell_back=AT_FALLBACK) for n in (0, 1)], outages=OUTAGE),
    ),
    "a loss from nowhere": ("losses", History([held("lock", 0, 0, 2, lost=at(1))])),
    "a later request first": ("order", History([held("lock", 0, 4, 5), held("lock", 1, 2, 3)])),
    "a later request first, at a fallback": (
        "order",
        History(
            [held("covered", 0, 4, 5), held("covered", 1, 1.5, 2, fell_back=AT_FALLBACK)], outages=OUTAGE
        ),
    ),
    "an urgent request last": (
        "order",
        History([held("lock", 0, 2, 3), held("lock", 1, 4, 5, options={"priority": -1})]),
    ),
    "a heavy head is overtaken": (
        "order",
        History([refused("outer", 0, 5, "AcquireTimeout", timeout=5, weight=3), held("outer", 1, 1, 2)]),
    ),
    "three in a window of two": ("rates", History([held("window", n, n, n + 1) for n in (0, 4, 9)])),
    "a bucket that fills too soon": ("rates", History([held("bucket", n, n, n + 1) for n in (0, 9)])),
    "a charge for a refusal": (
        "charges",
        History([refused("window", 0, 1, "AcquireTimeout", timeout=1)], spent={("window", "k"): 1}),
    ),
    "work for free": ("charges", History([held("window", 0, 0, 1)], spent={("window", "k"): 0})),
    "no answer": ("hangs", History([Attempt(0, Request("block", "lock", "k"), at(0))])),
    "a late timeout": ("hangs", History([refused("lock", 0, 2, "AcquireTimeout", timeout=1)])),
    "an endless close": ("hangs", History(drains=drain("aclose", 0, None))),
    "a start after a cancellation": ("cancellation", History([held("lock", 0, 2, 3, cancelled=at(1))])),
    "a crash in a callback": ("errors", History(crashes=[Error(("AttributeError",))])),
    "an early timeout": ("errors", History([refused("lock", 0, 1, "AcquireTimeout", timeout=2)])),
    "no backend, despite a fallback": (
        "errors",
        History([refused("covered", 0, 1, UNAVAILABLE)], outages=OUTAGE),
    ),
    **{
        f"{name} from nowhere": ("errors", History([refused("lock", 0, 1, name)]))
        for name in ("KeyError", "Deadlock", *checker.CAUSES)
    },
    "a fallback long after the outage": (
        "fallbacks",
        History([held("covered", 1, 4, 5, fell_back=AT_FALLBACK)], outages=OUTAGE),
    ),
    "a wait that ends early": ("draining", History([held("lock", 0, 0, 3)], drain("wait_all", 1, 2))),
    "new work after closing": ("draining", History([held("lock", 2, 2, 3)], drain("aclose", 0, 1))),
    "an active key": ("memory", History(leftovers=[("a key is active", "lock")])),
    "a chain that is kept": ("memory", History([held("lock", 0, 0, 1, predecessors_kept=6)])),
}
GOOD = {
    "readers together": History([held("rw", n, n, 5, how="read") for n in (0, 1)]),
    "entering again": History(reentry(token=1)),
    "a successor beside a long rollback": History(
        [held("inner", 0, 0, 9, lost=at(1)), held("inner", 0.5, 6, 7)]
    ),
    "a raised limit": History(
        [held("outer", n, n, 5, options=HEAVY) for n in (1, 2)], scales=[("outer", at(0), 2)]
    ),
    "a window that has passed": History([held("window", n, n, n + 1) for n in (0, 4, 10)]),
    "a job that fails in an outage": History(
        [refused("remote", 0, 1, UNAVAILABLE, how="submit")], outages=OUTAGE
    ),
    "a job that waits an outage out": History([held("remote", 0, 2, 3, how="submit")], outages=OUTAGE),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_history_breaks_its_rule_and_no_other(case):
    rule, bad = BAD[case]
    assert {breach.rule for breach in checker.check(PROGRAM, bad)} == {rule}


@pytest.mark.parametrize("case", GOOD)
def test_what_the_manual_allows_is_no_breach(case):
    assert checker.check(PROGRAM, GOOD[case]) == []


def test_every_rule_has_a_bad_history():
    assert {rule for rule, _ in BAD.values()} == {rule.__name__ for rule in checker.RULES}


@pytest.mark.parametrize("module", [checker, history, program], ids=lambda module: module.__name__)
def test_the_checker_imports_none_of_the_library(module):
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [each for each in imports if "keyedlock" in each] == []
