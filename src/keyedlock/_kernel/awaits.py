"""What a task awaits and has at hand, and which tasks a timer is going to cancel.

asyncio has no public way to ask, so every use of its private attributes, and of anyio's, is in this file.
Whatever is not recognised counts as something that may end by itself.
"""

import asyncio
import gc
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sized
from contextvars import Context
from functools import partial
from itertools import islice
from types import AsyncGeneratorType, CoroutineType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple, TypeAlias, cast

Awaited: TypeAlias = "asyncio.Future[Any] | Dependent"

# How many references to follow: from a timer to its method, its object, that object's dict, and a task.
_STEPS_FROM_A_TIMER = 4
# The same from a task to a hold. The longest way is through an exit stack's callbacks to a key of `many`.
_STEPS_FROM_A_TASK = 10
_OBJECTS_PER_STEP = 128
_CONTAINERS = (list, tuple, set, dict, deque)
_LEADS_EVERYWHERE = (type, ModuleType, Context, asyncio.AbstractEventLoop, asyncio.Future)
_CALLBACK_AND_ARGS = operator.attrgetter("_callback", "_args")
_CODE_FRAME_AND_AWAITED: dict[type, tuple[str, str, str]] = {
    CoroutineType: ("cr_code", "cr_frame", "cr_await"),
    GeneratorType: ("gi_code", "gi_frame", "gi_yieldfrom"),
    AsyncGeneratorType: ("ag_code", "ag_frame", "ag_await"),
}


class Dependent:
    """Work of ours that can say what it is waiting for."""

    __slots__ = ()

    def depends_on(self) -> Collection[Awaited]:
        """Return work of which some must go on before this can. Return nothing if that is not known."""
        return ()

    def name_of_task(self, task: asyncio.Task[Any]) -> str | None:
        """Return what messages call a task that it runs, and has a done callback on."""
        return None


class DependentFuture(asyncio.Future[None], Dependent):
    """A future that only the end of some other work completes."""

    __slots__ = ("_work",)

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Collection[Awaited]) -> None:
        super().__init__(loop=loop)
        self._work = work

    def depends_on(self) -> Collection[Awaited]:
        return self._work


class Suspension(NamedTuple):
    """Why something does not go on.

    Attributes:
        on: It goes on only after one of these has. One is enough even for a `gather`, as that one may fail.
        future: What a task is suspended on. While this stays the same, the task has not run.
        passes_on_cancel: Whether cancelling it cancels those that it waits for.
    """

    on: Collection[Awaited] = ()
    future: object = None
    passes_on_cancel: bool = True


def suspension_of(work: Awaited) -> Suspension:
    if isinstance(work, asyncio.Future) and work.done():
        return Suspension()
    if isinstance(work, Dependent):
        return Suspension(list(work.depends_on()))
    if not isinstance(work, asyncio.Task):
        is_gather = type(work).__name__ == "_GatheringFuture"
        return Suspension(_unfinished(getattr(work, "_children", ())) if is_gather else ())
    future = getattr(work, "_fut_waiter", None)
    if future is None or future.done():
        return Suspension()
    if type(future) is asyncio.Future and (frame := _frame_if_in(work, "TaskGroup.", "_wait", "wait_for")):
        return _suspension_in(frame, future)
    return Suspension([future], future)


def _suspension_in(frame: FrameType, future: asyncio.Future[Any]) -> Suspension:
    """Recognise the functions that wait for other tasks through a plain future."""
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_qualname
    if module in ("asyncio.taskgroups", "anyio._backends._asyncio") and function.startswith("TaskGroup."):
        group = frame.f_locals.get("self")
        if getattr(group, "_on_completed_fut", None) is future:
            return Suspension(_unfinished(getattr(group, "_tasks", ())), future)
    elif module == "asyncio.tasks" and function in ("_wait", "wait_for"):
        names = frame.f_locals
        if names.get("waiter") is future:
            if function == "wait_for":
                return Suspension([future, names["fut"]], future)
            timer = [] if names.get("timeout") is None else [future]
            return Suspension(timer + _unfinished(names.get("fs", ())), future, passes_on_cancel=False)
    return Suspension([future], future)


def _unfinished(futures: Collection[asyncio.Future[Any]]) -> list[asyncio.Future[Any]]:
    return [future for future in futures if not future.done()]


def frames_of(task: asyncio.Task[Any]) -> list[FrameType]:
    """Return the frames that a task is suspended in, outermost first."""
    return [frame for frame in map(_frame_of, _coroutines_of(task)) if frame is not None]


def _frame_if_in(task: asyncio.Task[Any], *prefixes: str) -> FrameType | None:
    """Return a task's innermost frame, if its function's name starts with one of `prefixes`.

    Asking for a frame makes an object that lasts, and thousands of them would set off a full collection.
    """
    for coroutine in list(_coroutines_of(task))[-1:]:
        if getattr(coroutine, _CODE_FRAME_AND_AWAITED[type(coroutine)][0]).co_qualname.startswith(prefixes):
            return _frame_of(coroutine)
    return None


def _frame_of(coroutine: object) -> FrameType | None:
    return cast("FrameType | None", getattr(coroutine, _CODE_FRAME_AND_AWAITED[type(coroutine)][1]))


def _coroutines_of(task: asyncio.Task[Any]) -> Iterator[object]:
    # Early versions of 3.12 crash if an eager task that has ended is asked for its coroutine.
    awaited: object = None if task.done() else task.get_coro()
    while awaited is not None:
        if (names := _CODE_FRAME_AND_AWAITED.get(type(awaited))) is None:
            # What `__await__` and `asend` return has no attribute for the coroutine that it wraps.
            awaited = next((o for o in gc.get_referents(awaited) if type(o) in _CODE_FRAME_AND_AWAITED), None)
        else:
            yield awaited
            awaited = getattr(awaited, names[2])


def timers_of(loop: asyncio.AbstractEventLoop) -> list[object] | None:
    """Return the callbacks and arguments of the loop's timers, or `None` if it does not show them."""
    if (handles := getattr(loop, "_scheduled", None)) is not None:
        return [part for parts in map(_CALLBACK_AND_ARGS, handles) for part in parts if part is not None]
    if not any(kind.__module__.startswith("uvloop") for kind in type(loop).__mro__):
        return None
    # uvloop shows its timers only to the garbage collector. One of our own marks the set that has them.
    marker = loop.call_later(60, int)
    try:
        sets = (found for found in gc.get_referents(loop) if type(found) is set and marker in found)
        return next((gc.get_referents(*handles) for handles in sets), None)
    finally:
        marker.cancel()


def futures_near(timer: object) -> Iterator[asyncio.Future[Any]]:
    """Yield the tasks and futures that a timer's callback or arguments have at hand, and so may cancel.

    That covers `asyncio.timeout`, `wait_for`, anyio's scopes, and timeouts that others have written.
    """
    for each in _near([timer], _STEPS_FROM_A_TIMER, lambda kind: True):
        if issubclass(type(each), asyncio.Future):
            future = cast("asyncio.Future[Any]", each)
            yield future
            # Before Python 3.12, `wait_for` has its timer wake it, and then does the cancelling itself.
            yield from (task for task in _woken_by(future) if not _only_waits(task))


def objects_near(task: asyncio.Task[Any], may_enter: Callable[[type], bool]) -> Iterator[object]:
    """Yield what a task's own code has at hand, in a variable, a generator, an exit stack or an attribute."""
    variables: list[object] = []
    for coroutine in _coroutines_of(task):
        if (frame := _frame_of(coroutine)) is not None and not is_ours(frame.f_globals.get("__name__")):
            variables += gc.get_referents(coroutine)
    # Any other coroutine is another task's.
    return _near(variables, _STEPS_FROM_A_TASK, lambda kind: kind is not CoroutineType and may_enter(kind))


def is_ours(module: object) -> bool:
    return str(module).startswith("keyedlock.")


def _near(objects: list[object], steps: int, may_enter: Callable[[type], bool]) -> Iterator[object]:
    seen: dict[int, object] = {}
    for _ in range(steps):
        fresh = {id(each): each for each in objects if gc.is_tracked(each) and id(each) not in seen}
        seen |= fresh
        objects = []
        for each in islice(fresh.values(), _OBJECTS_PER_STEP):
            yield each
            kind = type(each)  # Not `isinstance`, which a proxy answers with code of its own.
            if type(each) is FunctionType:
                objects += (*(each.__closure__ or ()), *(each.__defaults__ or ()))
            elif kind in _CONTAINERS and len(cast(Sized, each)) > _OBJECTS_PER_STEP:
                continue
            elif not issubclass(kind, _LEADS_EVERYWHERE) and may_enter(kind):
                objects += gc.get_referents(each)


def caller_of_wait_for(task: asyncio.Task[Any]) -> tuple[asyncio.Task[Any], Context] | None:
    """Return the task, with its context, whose `wait_for` waits for `task`. Only Python 3.11 has that."""
    for callback, _ in _callbacks(task):
        if type(callback) is partial and callback.func is getattr(asyncio.tasks, "_release_waiter", None):
            for wakeup, context in _callbacks(callback.args[0]):
                if isinstance(caller := getattr(wakeup, "__self__", None), asyncio.Task):
                    return caller, context
    return None


def context_of(task: asyncio.Task[Any]) -> Context | None:
    """Return the context of a suspended task. It has no `get_context` before Python 3.12."""
    for wakeup, context in _callbacks(getattr(task, "_fut_waiter", None)):
        if getattr(wakeup, "__self__", None) is task:
            return context
    return None


def runners_of(task: asyncio.Task[Any]) -> list[Dependent]:
    """Return the work of ours that has, or is, a done callback on `task`."""
    owners = (getattr(callback, "__self__", callback) for callback, _ in _callbacks(task))
    return [owner for owner in owners if isinstance(owner, Dependent)]


def _woken_by(future: asyncio.Future[Any]) -> Iterator[asyncio.Task[Any]]:
    for callback, _ in _callbacks(future):
        if isinstance(task := getattr(callback, "__self__", None), asyncio.Task):
            yield task


def _only_waits(task: asyncio.Task[Any]) -> bool:
    """Say whether the task is in `asyncio.sleep` or `asyncio.wait`, whose timers cancel nothing."""
    frame = _frame_if_in(task, "sleep", "_wait")
    return frame is not None and frame.f_globals.get("__name__") == "asyncio.tasks"


def _callbacks(future: asyncio.Future[Any] | None) -> list[tuple[object, Context]]:
    return getattr(future, "_callbacks", None) or []


def group_hosts(task: asyncio.Task[Any]) -> Iterator[asyncio.Task[Any]]:
    """Yield the tasks whose task groups `task` is in. Cancelling one of those cancels it."""
    for callback, _ in _callbacks(task):
        group = getattr(callback, "__self__", None)
        if isinstance(group, asyncio.TaskGroup) and (host := getattr(group, "_parent_task", None)):
            yield host
    states = getattr(sys.modules.get("anyio._backends._asyncio"), "_task_states", {})
    scope = getattr(states.get(task), "cancel_scope", None)
    while scope is not None:
        if (host := getattr(scope, "_host_task", None)) is not None:
            yield host
        scope = getattr(scope, "_parent_scope", None)
