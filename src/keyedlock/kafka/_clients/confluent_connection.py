"""One librdkafka client, the thread on which it is called, and the watch for its being stranded.

A broker that has been fenced, as after a long pause, can answer that the cluster has no brokers. librdkafka
then forgets every address, at times for good. It reports no error, and only a new client helps.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, TypeVar, TypeVarTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from keyedlock._api.events import logger
from keyedlock.kafka._clients.protocol import RetriableError
from keyedlock.kafka._clients.thread import ClientThread

T = TypeVar("T")
Args = TypeVarTuple("Args")
Client = TypeVar("Client", Consumer, AdminClient)

_CHECK_SECONDS = 3.0
_CONNECT_SECONDS = 4.0
_BACKOFF_JITTER = 1.5


class ClientLost(RetriableError):
    """The client has failed for good, and a new one is to take its place."""


class Connection(Generic[Client]):
    """A client, and the thread on which it is made, called and closed.

    Args:
        topic: What to ask the broker about, to see whether it can be reached.
        trial_settings: Those of the admin client that is made to see whether a new client would do better.
    """

    def __init__(
        self,
        label: str,
        make: Callable[[dict[str, Any]], Client],
        settings: dict[str, Any],
        topic: str,
        trial_settings: dict[str, Any],
    ) -> None:
        self.thread = ClientThread(label, self._close)
        self.is_closing = False
        self._label = label
        self._make: Callable[[dict[str, Any]], Client] = make
        self._settings = settings
        self._topic = topic
        self._trial_settings = trial_settings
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
                # A commit holds the probe up for a session timeout if there is no connection, but also
                # in a long rebalance. So that time counts, but only the probe decides.
                is_connected = probe.result() if probe.done() else None
                if is_connected or not await self._new_client_connects():
                    left_out_since = None
                elif left_out_since is None:
                    left_out_since = clock()
                elif is_connected is False and clock() - left_out_since > patience:
                    self.give_up("has no connection, though the broker answers others")
                if is_connected is not None:
                    probe = self.thread.call(self._is_connected)
        finally:
            probe.cancel()

    async def _new_client_connects(self) -> bool:
        def ask() -> bool:
            return bool(AdminClient(self._trial_settings).list_topics(self._topic, _CONNECT_SECONDS).brokers)

        thread = ClientThread(self._label, on_end=lambda: None)
        try:
            return await thread.call(ask)
        except KafkaException:
            return False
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
