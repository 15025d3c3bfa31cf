"""One librdkafka client, the thread on which it is called, and the watch for its being stranded.

A broker that has been fenced, as after a long pause, can answer that the cluster has no brokers. librdkafka
then forgets every address, at times for good. It reports no error, and only a new client helps.
"""

import asyncio
import concurrent.futures
import functools
import queue
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar, TypeVarTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from keyedlock._api.events import logger
from keyedlock.kafka._clients.protocol import RetriableError

T = TypeVar("T")
Args = TypeVarTuple("Args")
Client = TypeVar("Client", Consumer, AdminClient)

_LOOP_CHECK_SECONDS = 0.5
_CHECK_SECONDS = 3.0
_CONNECT_SECONDS = 4.0
_BACKOFF_JITTER = 1.5


class ClientThread:
    """Runs calls one at a time, in order.

    An executor would not do. A rebalance callback waits for the loop, and must run the loop's calls, such
    as a commit, meanwhile. And a call that is stuck on a silent broker must not keep the process alive.

    Attributes:
        is_in_callback: Whether the current call is being run from inside another, by `run_on_loop`.
    """

    def __init__(self, name: str, on_end: Callable[[], object]) -> None:
        self.is_in_callback = False
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._ending = False
        self._ended: concurrent.futures.Future[object] = concurrent.futures.Future()
        threading.Thread(target=self._run, args=[on_end], name=name, daemon=True).start()

    def call(self, fn: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        """Queue a call. Cancelling the future withdraws one that has not started."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._calls.put(functools.partial(_call_into, future, fn, *args))
        return asyncio.wrap_future(future, loop=self._loop)

    def end(self) -> asyncio.Future[object]:
        """Run `on_end` after the call in progress, and end. That also happens if the loop is closed."""
        self._ending = True
        self._calls.put(_wake)
        self._ended.set_running_or_notify_cancel()  # So that a caller who gives up cannot cancel it.
        return asyncio.wrap_future(self._ended, loop=self._loop)

    def run_on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T | None:
        """From inside a call, return the coroutine's result, or `None` if the loop ends first."""
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:
            coroutine.close()
            return None
        future.add_done_callback(lambda _: self._calls.put(_wake))
        was_in_callback, self.is_in_callback = self.is_in_callback, True
        self._serve_until(future.done)
        self.is_in_callback = was_in_callback
        return future.result() if future.done() and not future.cancelled() else None

    def _run(self, on_end: Callable[[], object]) -> None:
        self._serve_until(lambda: self._ending)
        _settle(self._ended, on_end)

    def _serve_until(self, is_over: Callable[[], bool]) -> None:
        while not is_over() and not self._loop.is_closed():
            with suppress(queue.Empty):
                self._calls.get(timeout=_LOOP_CHECK_SECONDS)()


def _call_into(future: concurrent.futures.Future[T], fn: Callable[..., T], *args: object) -> None:
    if future.set_running_or_notify_cancel():
        _settle(future, fn, *args)


def _settle(future: concurrent.futures.Future[T], fn: Callable[..., T], *args: object) -> None:
    try:
        future.set_result(fn(*args))
    except Exception as error:
        future.set_exception(error)


def _wake() -> None:
    """Do nothing. Queueing this wakes the thread, so that it checks whether its wait is over."""


class ClientLost(RetriableError):
    """The client has failed for good, and a new one is to take its place."""


class Connection(Generic[Client]):
    """A client, and the thread on which it is made, called and closed.

    Args:
        topic: What to ask the broker about, to see whether it can be reached.
        trial_settings: Those of the admin client that is made to see whether a new client would do better.
        poll_interval: The seconds without a poll after which a member has lost its place in the group.
    """

    def __init__(
        self,
        label: str,
        make: Callable[[dict[str, Any]], Client],
        settings: dict[str, Any],
        topic: str,
        trial_settings: dict[str, Any],
        poll_interval: float,
    ) -> None:
        self.thread = ClientThread(label, self._close)
        self.is_closing = False
        self._label = label
        self._make: Callable[[dict[str, Any]], Client] = make
        self._settings = settings
        self._topic = topic
        self._trial_settings = trial_settings
        self._poll_interval = poll_interval
        self._client: Client | None = None
        self._lost: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._watching = asyncio.create_task(self._watch(), name=label)

    @property
    def client(self) -> Client:
        if self._client is None:
            self._client = self._make(self._settings)
        return self._client

    @property
    def is_lost(self) -> bool:
        return self._lost.done()

    async def call(self, fn: Callable[[*Args], T], *args: *Args) -> T:
        """Call `fn` on the thread. If the client is lost, raise `ClientLost` without waiting for that."""
        if not self.is_lost:
            answer = self.thread.call(fn, *args)
            try:
                await asyncio.wait([answer, self._lost], return_when=asyncio.FIRST_COMPLETED)
                if not self.is_lost:
                    return answer.result()
            finally:
                answer.cancel()
        raise ClientLost

    def give_up(self, reason: str) -> None:
        if not self.is_lost:
            logger.warning("%s: a client %s. Starting a new one.", self._label, reason)
            self._lost.set_result(None)

    def close(self) -> asyncio.Future[object]:
        """Close it once its thread is free. Cancelling the future only stops the wait for that."""
        self._watching.cancel()
        return self.thread.end()

    async def _watch(self) -> None:
        """Give the client up if it has no connection long after new clients have begun to get one."""
        clock = asyncio.get_running_loop().time
        # A sound client may sit out its whole backoff before it tries again.
        backoff = float(self._settings.get("reconnect.backoff.max.ms", 10_000)) / 1000
        patience = _BACKOFF_JITTER * backoff + _CONNECT_SECONDS
        left_out_since = None
        probe = self.thread.call(self._is_connected)
        try:
            while not self.is_lost:
                await asyncio.sleep(_CHECK_SECONDS)
                is_connected = probe.result() if probe.done() else None
                # A commit holds the probe up in a long rebalance, and for good if it was on its way when
                # the client was stranded. So wait for it only until the member has lost its place anyway.
                limit = patience + (self._poll_interval if is_connected is None else 0)
                if is_connected or not await self._new_client_connects():
                    left_out_since = None
                elif left_out_since is None:
                    left_out_since = clock()
                elif clock() - left_out_since > limit:
                    self.give_up("has no connection, though the broker answers others")
                if is_connected is not None:
                    probe = self.thread.call(self._is_connected)
        finally:
            probe.cancel()

    async def _new_client_connects(self) -> bool:
        def ask() -> bool:
            try:
                client = AdminClient(self._trial_settings)
                return bool(client.list_topics(self._topic, _CONNECT_SECONDS).brokers)
            except KafkaException:
                # Caught here. In a future, its traceback would keep the client's threads and sockets open.
                return False

        thread = ClientThread(self._label, on_end=lambda: None)
        try:
            return await thread.call(ask)
        finally:
            thread.end().cancel()

    # On the thread

    def _is_connected(self) -> bool:
        failures = [KafkaError._TRANSPORT]
        try:
            if self.thread.is_in_callback and isinstance(self._client, Consumer):
                # After a `list_topics` here, confluent-kafka would abort the process at the next callback.
                failures += KafkaError._TIMED_OUT, KafkaError._WAIT_COORD
                self._client.committed([TopicPartition(self._topic, 0)], _CONNECT_SECONDS)
            elif self._client is not None:
                # It is enough that this is sent. A wait for the answer would hold up the polls.
                self._client.list_topics(self._topic, 0)
        except KafkaException as error:
            return error.args[0].code() not in failures
        return True

    def _close(self) -> None:
        self.is_closing = True
        if isinstance(self._client, AdminClient):
            self._client = None  # It has no `close`.
        elif self._client is not None:
            self._client.close()
