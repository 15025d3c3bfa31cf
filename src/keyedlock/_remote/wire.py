"""The seam between `_remote`, which decides what to send and when, and a backend, which carries it."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from keyedlock._api.errors import KeyedLockError


class Sender(Protocol):
    """A lane, as its wire sees it. Requests and replies are in the backend's own terms.

    Attributes:
        shard: Whose server the requests go to.
        renews_a_lease: Whether they must never wait behind those of a sender that does not.
    """

    shard: int
    renews_a_lease: bool

    def take_request(self, now: float) -> Any:
        """Return what to send at `now`. With `None`, the wire is done with this sender."""

    def on_reply(self, reply: Any, sent_at: float, now: float) -> None: ...

    def on_failure(self, error: KeyedLockError) -> None:
        """Say that there will be no reply, though the request may have been applied, or may be yet.

        `error` is a `BackendUnavailable` if waiting may help, and otherwise a `BackendError`.
        """


class Wire(Protocol):
    """A bounded number of connections, which nothing else in the application can use or hold up."""

    def carry(self, sender: Sender) -> None:
        """Take the sender's request when it can go out, and then bring it a reply or a failure.

        None of that happens before this returns, and all of it within a bounded time.
        """

    def hurry(self) -> None:
        """Take the requests that can go out now, as the next turn of the loop may be a long time coming."""

    def probe(self, shard: int) -> Any:
        """Return a request that changes nothing, and succeeds only where a write would."""

    def server_of(self, shard: int) -> Hashable:
        """Return something that is equal for the shards that share an outage."""

    def silence(self, sender: Sender, seconds: float) -> str | None:
        """Say so in words, if the sender's server has left a request unanswered for that long."""

    def subscribe(self, channel: str, on_message: Callable[[str], None], on_live: Callable[[], None]) -> None:
        """Listen to `channel`, calling `on_live` whenever messages may have been missed until now.

        It may be called again with the same arguments. Messages can be lost, so they must only save time.
        """

    def unsubscribe(self, channel: str, on_message: Callable[[str], None]) -> None: ...

    async def aclose(self) -> None:
        """Disconnect. Senders hear nothing more."""
