"""The async classes' options, order and errors, seen from threads."""

import contextlib
import contextvars
import functools
import inspect
import pkgutil
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from keyedlock import (
    AcquireTimeout,
    Closed,
    Deadlock,
    Duplicate,
    ExecutionCancelled,
    QueueFull,
    Reservoir,
    Retry,
    Window,
    blocking,
)
from keyedlock.blocking import KeyedLock, Limiter, Semaphore, UniqueJobs
from tests.support.threads import until_waiting
from tests.support.waiting import eventually_sync


def test_threads_exclude_each_other_per_key(where, threads):
    lock, counts = KeyedLock(**where), [0, 0]

    def count(key):
        for _ in range(25):
            with lock(key):
                seen = counts[key]
                time.sleep(0)
                counts[key] = seen + 1

    list(threads.map(count, [0, 1] * 4))
    assert counts == [100, 100]
    assert not lock.active_keys


def test_waiters_go_by_priority_and_then_arrival(where, threads):
    lock, order = KeyedLock(**where), []
    with lock("k"):
        for number, priority in enumerate([0, 0, -1, 0]):
            threads.submit(lock.run, "k", order.append, number, priority=priority)
            until_waiting(lock, "k", number + 1)
        assert (lock.active_keys, lock.active_count, lock.is_active("k")) == ({"k"}, 1, True)
    lock.wait_all()
    assert order == [2, 0, 1, 3]


def test_refusals(where, threads):
    lock = KeyedLock(max_waiters=1, **where)
    hold = lock.acquire("k")
    assert lock.try_acquire("k") is None
    with pytest.raises(AcquireTimeout, match="KeyedLock 'users', key 'k'"):
        lock.acquire("k", timeout=0.01)
    waiter = threads.submit(lock.acquire, "k")
    until_waiting(lock, "k")
    with pytest.raises(QueueFull):
        lock.acquire("k")
    threads.submit(hold.release).result()
    hold.release()
    assert waiter.result().fencing_token > hold.fencing_token
    assert [holder.fencing_token for holder in lock.status("k").holders] == [waiter.result().fencing_token]
    waiter.result().release()


def test_deadlock_is_per_thread(where, threads):
    lock = KeyedLock(**where)
    with lock("k"):
        for wait in (lambda: lock.acquire("k"), lock.wait_all, lock.close):
            with pytest.raises(Deadlock):
                wait()
        other = threads.submit(lock.run, "k", str, 1)
        until_waiting(lock, "k")
    assert other.result() == "1"


def test_deadlock_is_noticed_through_generators_stacks_and_copied_contexts(where):
    lock = KeyedLock(**where)

    @contextlib.contextmanager
    def held():
        with lock("k"):
            yield

    with contextlib.ExitStack() as stack:
        stack.enter_context(held())
        lock.run("other", int)
        for context in (contextvars.copy_context().run, lambda call: call()):
            with pytest.raises(Deadlock):
                context(lambda: lock.acquire("k", timeout=5))


def test_a_block_that_another_context_left_open_on_this_thread_is_no_deadlock(where):
    lock = KeyedLock(**where)
    lock.run("k", int)
    block = lock("k")
    contextvars.copy_context().run(block.__enter__)
    with pytest.raises(AcquireTimeout):
        contextvars.copy_context().run(lock.acquire, "k", timeout=0.01)
    block.__exit__(None, None, None)


def test_a_block_that_an_executors_earlier_job_left_open_is_no_deadlock(where):
    lock = KeyedLock(**where)
    block = lock("k")
    with ThreadPoolExecutor(1) as one_thread:
        one_thread.submit(block.__enter__).result()
        assert type(one_thread.submit(lock.acquire, "k", timeout=0.01).exception()) is AcquireTimeout
        block.__exit__(None, None, None)
        assert type(one_thread.submit(lock.run, "k", lock.acquire, "k").exception()) is Deadlock


def test_on_event_sees_the_callers_context_variables(where):
    request, seen = contextvars.ContextVar("request"), []
    lock = KeyedLock(on_event=lambda event: seen.append((event.kind, request.get(None))), **where)
    request.set("ours")
    lock.run("k", int)
    assert seen == [("acquired", "ours"), ("released", "ours")]


def test_each_docstring_has_its_own_summary_and_a_link_that_resolves():
    classes = [getattr(blocking, name) for name in blocking.__all__ if name[0].isupper()]
    members = [getattr(cls, name) for cls in classes for name in dir(cls) if name[0] != "_"]
    for doc in map(inspect.getdoc, classes + members):
        assert "][]" not in doc.splitlines()[0]
        for link in re.findall(r"\[(keyedlock[\w.]+)\]\[\]", doc):
            pkgutil.resolve_name(link)


def test_a_block_can_end_in_another_thread(where, threads):
    lock = KeyedLock(**where)
    block = lock("k")
    block.__enter__()
    threads.submit(block.__exit__, None, None, None).result()
    assert lock.run("k", str, 1) == "1"


@pytest.mark.parametrize("error", [ValueError, StopIteration, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("options", [{}, {"job_id": 1, "retry": Retry(2, delay=0)}])
def test_any_error_passes_through_and_frees_the_key(where, error, options):
    def fail():
        raise error

    api = Limiter(concurrency=1, **where)
    with pytest.raises(error):
        api.run("k", fail, **options)
    assert api.run("k", str, 1, job_id=1, timeout=0) == "1"


def test_close_drains_and_lets_drained_work_ask_for_more(where, threads):
    lock = KeyedLock(**where)

    def is_closed():
        try:
            lock.run("other", str)
        except Closed:
            return True

    with lock("k"):
        with pytest.raises(TimeoutError):
            threads.submit(lock.wait_all, 0.01).result()
        closing = threads.submit(lock.close)
        eventually_sync(lambda: threads.submit(is_closed).result())
        assert not is_closed()
        assert not closing.done()
    closing.result()
    assert is_closed()


def test_close_turns_waiters_away_when_it_runs_out_of_time(where, threads):
    lock = KeyedLock(**where)
    hold = lock.acquire("k")
    waiter = threads.submit(lock.acquire, "k")
    until_waiting(lock, "k")
    with pytest.raises(TimeoutError):
        lock.close(0.01)
    assert isinstance(waiter.exception(), Closed)
    hold.release()


def test_many_takes_all_or_none(where, threads):
    lock = KeyedLock(**where)

    def transfer(keys):
        for _ in range(10):
            with lock.many(*keys) as holds:
                assert [hold.key for hold in holds.values()] == list(keys)

    list(threads.map(transfer, ["ab", "ba"]))
    hold = lock.acquire("b")
    with pytest.raises(AcquireTimeout), lock.many("a", "b", "c", timeout=0.01):
        pytest.fail("It was admitted.")
    assert lock.active_keys == {"b"}
    hold.release()


def test_a_loss_only_sets_lost(where, threads):
    lock = KeyedLock(max_hold=0.5, **where)
    with lock("k") as hold:
        assert threads.submit(lock.run, "k", str, 1).result() == "1"
        assert hold.lost


def test_guard_keeps_the_signature_and_gives_the_hold(where):
    api = Limiter(Reservoir(10), **where)

    @api.guard(key=lambda user: user.upper(), cost="tokens", timeout=0)
    def ask(user, tokens=4):
        return api.current_hold().key

    assert str(inspect.signature(ask)) == "(user, tokens=4)"
    assert [ask("ann"), ask(user="ann", tokens=6)] == ["ANN", "ANN"]
    with pytest.raises(AcquireTimeout):
        ask("ann", 1)
    with pytest.raises(RuntimeError, match="under run and guard"):
        api.current_hold()


def test_weights_and_the_global_key(where):
    sem = Semaphore(3, **where)
    with sem(weight=2):
        assert sem.try_acquire(weight=2) is None
        assert sem.guard()(lambda: len(sem.status().holders))() == 2
    assert not sem.is_active()


def test_settle_add_and_pause(where):
    api = Limiter(Reservoir(10), **where)
    with api("k", cost=10) as hold:
        pass
    hold.settle(7)
    api.add("k", 1)
    for _ in range(2):
        api.add("k", 1, id="payment")
    assert api.try_acquire("k", cost=6) is None
    api.pause("k", 60)
    with pytest.raises(AcquireTimeout) as raised:
        api.acquire("k", cost=5, timeout=0)
    assert 30 < raised.value.retry_after <= 60


def test_callbacks_run_in_the_callers_thread_but_for_on_event(where):
    callers, hooks = set(), set()

    def here(result):
        return lambda *_: callers.add(threading.current_thread()) or result

    def on_event(event):
        try:
            api.status("k")
        except RuntimeError as error:
            hooks.add((threading.current_thread().name, "on_event" in str(error)))

    api = Limiter(here(Reservoir(9)), concurrency=here(1), on_event=on_event, **where)
    api.acquire("k").release()
    api.try_acquire("k").release()
    api.add("k", 1)
    api.run("k", here(None))
    with pytest.raises(ZeroDivisionError):
        api.run("k", divmod, 1, 0, retry=Retry(2, on=here(True), delay=here(0)))
    assert callers == {threading.current_thread()}
    assert hooks == {("keyedlock", True)}


def test_each_retry_pays_again_and_is_still_this_threads(where):
    events, tokens = [], []
    api = Limiter(Window(3, per=600), concurrency=1, on_event=events.append, **where)

    def flaky():
        tokens.append(api.current_hold().fencing_token)
        with pytest.raises(Deadlock):
            api.acquire("k")
        if len(tokens) < 3:
            raise OSError
        return "done"

    assert api.run("k", flaky, retry=Retry(5, delay=0)) == "done"
    assert len(set(tokens)) == 3
    assert [type(event.error) for event in events if event.kind == "retry"] == [OSError, OSError]
    assert api.try_acquire("k") is None


def test_each_of_a_list_of_retries_counts_its_own_attempts(where, caplog):
    errors = [KeyError, OSError, OSError, OSError, KeyError, OSError]

    @Limiter(concurrency=1, **where).guard(retry=[Retry(None, on=OSError, delay=0), Retry(2, delay=0)])
    def flaky():
        raise errors.pop(0)

    with pytest.raises(KeyError):
        flaky()
    assert errors == [OSError]
    assert caplog.text.count("with no limit on the attempts") == 3


def test_a_waiting_job_refuses_its_duplicate_and_can_be_cancelled(where, threads):
    api = Limiter(concurrency=1, **where)
    with api("k"):
        job = threads.submit(api.run, "k", pytest.fail, job_id=1)
        until_waiting(api, "k")
        with pytest.raises(Duplicate):
            api.run("k", pytest.fail, job_id=1)
        assert api.cancel("k", 1)
        assert isinstance(job.exception(), ExecutionCancelled)
    assert not api.cancel("k", 1)


@pytest.mark.parametrize("fails", [False, True])
def test_a_cancelled_job_that_has_started_keeps_its_hold_and_is_not_retried(where, fails):
    api, calls = Limiter(concurrency=1, **where), []

    def job():
        calls.append((api.cancel("k", 1), api.try_acquire("k")))
        return 1 / (not fails)

    try:
        assert api.run("k", job, job_id=1, retry=Retry(3, delay=0)) == 1
    except ZeroDivisionError:
        assert fails
    assert calls == [(True, None)]
    assert not api.active_keys


def test_unique_jobs(where):
    unique = UniqueJobs(**where)
    unique.claim("k", "a")
    for error in (OSError, KeyboardInterrupt):
        with pytest.raises(error), unique.running("k", "a", keep_on=OSError):
            raise error
        with pytest.raises(Duplicate):
            unique.claim("k", "b")
    with unique.running("k", "a") as run:
        with pytest.raises(Duplicate, match="already running"), unique.running("k", "a"):
            pytest.fail("It ran twice.")
        assert not run.lost
    unique.claim("k", "b")
    unique.release("k", "b")
    unique.claim("k", "c")


async def coroutine(key): ...


def generator(key):
    yield


def decorated(fn, then=lambda result: result):
    return functools.wraps(fn)(lambda key: then(fn(key)))


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda lock: lock.acquire(None), ValueError, "missing id"),
        (lambda lock: lock("k", weight=2), TypeError, "no option 'weight'"),
        (lambda lock: lock("k", on_lost="cancel"), ValueError, "cannot be interrupted"),
        (lambda lock: KeyedLock(on_lost="cancel"), ValueError, "cannot be interrupted"),
        (lambda lock: UniqueJobs(on_lost="cancel"), ValueError, "cannot be interrupted"),
        (lambda lock: lock.run("k", coroutine, 1), TypeError, "plain function"),
        (lambda lock: lock.run("k", lambda: coroutine(1)), TypeError, "cannot await"),
        (lambda lock: lock.guard(key="key")(generator), TypeError, "plain function"),
        (lambda lock: lock.guard(key="key")(decorated(generator))(1), TypeError, "plain function"),
        (lambda lock: lock.run("k", contextlib.contextmanager(generator), 1), TypeError, "plain function"),
        (lambda lock: lock.guard(key="user")(lambda key: 0), ValueError, "not a parameter"),
        (lambda lock: lock.guard(key="key", timeout=-1), ValueError, "timeout"),
    ],
)
def test_mistakes_get_a_plain_error(mistake, error, text):
    lock = KeyedLock()
    with pytest.raises(error, match=text):
        mistake(lock)
    assert not lock.active_keys


def test_a_function_that_does_its_work_before_it_returns_is_plain():
    lock = KeyedLock()
    assert lock.run("k", decorated(generator, then=list), 1) == [None]
    assert list(lock.run("k", lambda: (row for row in "ab"))) == ["a", "b"]


async def test_async_with_is_told_what_to_use():
    with pytest.raises(RuntimeError, match="Use the async class"):
        async with KeyedLock()("k"):
            pytest.fail("It was let in.")


def test_a_block_entered_by_hand_lasts_until_it_is_exited():
    lock = KeyedLock()
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock("stacked"))
        block = lock("inspected")
        assert isinstance(block, contextlib.AbstractContextManager)
        assert block.__exit__
        block.__enter__()
        assert block.__exit__
        lock("dropped").__enter__()
        lock.run("other", int)
        assert lock.active_keys == {"stacked", "inspected", "dropped"}
        block.__exit__(None, None, None)
    assert lock.active_keys == {"dropped"}
