"""Carrying a store's operations to the server, as many to a round trip as have gathered."""

import asyncio
import math
from collections import deque
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from keyedlock._api.errors import Closed, KeyedLockError, copy_of
from keyedlock._remote.lane import Lane, Road

T = TypeVar("T")

BACKEND_CLOSED = "its backend was closed"
_MAX_OPERATIONS = 100
_MAX_PAYLOAD = 1 << 20


class StoreCodec(Protocol[T]):
    """A store's operations in a backend's own terms. Each must be safe to send again."""

    def encode(self, operations: list[T], now: float) -> Any:
        """Return one request. If the one before it was not decoded, that may still reach the server."""

    def decode(self, reply: Any, now: float) -> list[Any]:
        """Return an answer, or an exception, for each of the first few operations. The rest go again."""


class _Errand(NamedTuple):
    operation: Any
    size: int
    asked_at: float
    answer: asyncio.Future[Any]


class Courier(Lane, Generic[T]):
    """The lane of one store on one shard."""

    def __init__(self, road: Road, shard: int, codec: StoreCodec[T]) -> None:
        super().__init__(road, shard)
        self._codec = codec
        self._errands: deque[_Errand] = deque()
        self._sent: list[_Errand] = []
        self._closed_at = math.inf

    def ask(self, operation: T, size: int = 0) -> asyncio.Future[Any]:
        """Return a future of the answer. Cancelling it withdraws an operation that has not been sent.

        `size` is the length of the operation's payload, if that can be large.
        """
        answer = self._road.loop.create_future()
        if self._closed_at < math.inf:
            answer.set_exception(Closed(BACKEND_CLOSED))
        else:
            self._errands.append(_Errand(operation, size, self._clock(), answer))
            self.wake()
        return answer

    def close(self) -> list[asyncio.Future[Any]]:
        """Refuse new operations, and return the answers that are still to come. An outage cuts them short."""
        self._closed_at = min(self._closed_at, self._clock())
        return [errand.answer for errand in (*self._sent, *self._errands)]

    def on_failure(self, error: KeyedLockError) -> None:
        self._put_back(0)
        super().on_failure(error)

    def _has_work(self) -> bool:
        return bool(self._errands)

    def _next_request(self, now: float) -> Any:
        errands, sent, size = self._errands, self._sent, 0
        while errands and len(sent) < _MAX_OPERATIONS and size < _MAX_PAYLOAD:
            errand = errands.popleft()
            if not errand.answer.done():
                sent.append(errand)
                size += errand.size
        return self._codec.encode([errand.operation for errand in sent], now) if sent else None

    def _read_reply(self, reply: Any, sent_at: float, now: float) -> None:
        answers = self._codec.decode(reply, now)
        for errand, answer in zip(self._sent, answers, strict=False):
            if errand.answer.done():
                continue
            if isinstance(answer, Exception):
                errand.answer.set_exception(answer)
            else:
                errand.answer.set_result(answer)
        self._put_back(len(answers))

    def _put_back(self, answered: int) -> None:
        self._errands.extendleft(reversed(self._sent[answered:]))
        self._sent = []

    def _give_up(self, error: KeyedLockError, *, requests_before: float, releases_before: float) -> None:
        if self._closed_at <= releases_before:
            error, requests_before = Closed(BACKEND_CLOSED), math.inf
        overdue = [errand for errand in self._sent if errand.asked_at <= requests_before]
        while self._errands and self._errands[0].asked_at <= requests_before:
            overdue.append(self._errands.popleft())
        for errand in overdue:
            if not errand.answer.done():
                errand.answer.set_exception(copy_of(error))
