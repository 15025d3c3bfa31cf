"""What a database must do to be a backend: keep rows, change them in transactions, and pass on messages.

Stored data depends on the tables. A connection's methods block, and are called on a thread of ours. Times are
whole microseconds since 1970, on a clock that all the store's processes share.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from keyedlock._api.errors import BackendError, BackendUnavailable

Row: TypeAlias = Sequence[Any]
"""A table's values, in the order of its columns."""


@dataclass(frozen=True, eq=False)
class Table:
    """A kind of row. A store keeps the values, and need not know what they mean.

    Attributes:
        name: One of "shards", "sessions", "keys", "tickets", "pages", "claims" and "cursors".
        columns: The type of each column, by its name. Text is ASCII, and integers fit in 64 bits. A `bool`
            may come back as 0 or 1. Only `forget_at` can be `None`.
        primary_key: The columns that identify a row. They come first, and any text in them is short.
        indexes: The other orders in which rows are looked up.
    """

    name: str
    columns: Mapping[str, type] = field(repr=False)
    primary_key: tuple[str, ...] = field(repr=False)
    indexes: tuple[tuple[str, ...], ...] = field(default=(), repr=False)


QUEUE_ORDER = ("key_id", "is_held", "rank", "place")
_EXPIRY_ORDER = ("shard", "forget_at")

SHARDS = Table("shards", {"shard": int, "last_token": int}, ("shard",))
SESSIONS = Table(
    "sessions",
    {
        "shard": int,
        "session": str,
        "owner": str,
        "channel": str,
        "expires_at": int,
        "is_abandoned": bool,
        "batch": int,
        "answer": str,
        "mail": str,
    },
    ("shard", "session"),
)
KEYS = Table(
    "keys",
    {
        "key_id": str,
        "shard": int,
        "key": str,
        "holders": int,
        "timed_holders": int,
        "waiters": int,
        "state": str,
        "forget_at": int,
    },
    ("key_id",),
    (_EXPIRY_ORDER,),
)
TICKETS = Table(
    "tickets",
    {
        "session": str,
        "number": str,
        "key_id": str,
        "is_held": bool,
        "rank": float,
        "place": int,
        "terms": str,
        "token": int,
        "since": int,
    },
    ("session", "number"),
    (QUEUE_ORDER,),
)
PAGES = Table(
    "pages",
    {"key_id": str, "rate_id": str, "filed_under": float, "entries": str},
    ("key_id", "rate_id", "filed_under"),
)
CLAIMS = Table(
    "claims",
    {
        "name_id": str,
        "key_id": str,
        "shard": int,
        "name": str,
        "key": str,
        "job_id": str,
        "version": int,
        "claimed_at": int,
        "expires_at": int,
        "run": int,
        "forget_at": int,
    },
    ("name_id", "key_id"),
    (_EXPIRY_ORDER,),
)
CURSORS = Table("cursors", {"name_id": str, "key_id": str}, ("name_id",))

TABLES = (SHARDS, SESSIONS, KEYS, TICKETS, PAGES, CLAIMS, CURSORS)


def id_of(text: str) -> str:
    """Return the hash that stands for a key or a name in the indexes, where a long text would not fit."""
    return hashlib.blake2b(text.encode("ascii"), digest_size=16).hexdigest()


# A listener yields this to have its process's waiters ask again, as when it has seen another process die.
RECHECK = "recheck"


class Read(NamedTuple):
    """Asks for rows by id, or for an ordered range of them.

    Attributes:
        table: The kind of row.
        by: The table's primary key, or one of its indexes.
        matches: Each has values for the first columns of `by`, and all are of one length. The answer has
            the rows that equal the first, in the order of `by`, then those that equal the second, and so
            on. Where the matches are whole primary keys, any order will do.
        after: Values for the other columns of `by`. If given, only later rows are wanted.
        limit: The most rows to return in all, or `None` for no limit.
        ahead: A hint, for a store whose round trips are slow. For each of the keys in `matches`, it is the
            `limit` with which its first waiters and holders will be read next, if it has any.
    """

    table: Table
    by: tuple[str, ...]
    matches: Sequence[tuple[Any, ...]]
    after: tuple[Any, ...] = ()
    limit: int | None = None
    ahead: Sequence[int] = ()


@dataclass(slots=True)
class Changes:
    """What a transaction commits, all or nothing, in the order of these attributes.

    Attributes:
        delete: The primary keys of rows to delete, if they exist. For "pages", one may lack its last column,
            and then stands for all that begin so. Deleting a key also deletes the pages with its `key_id`.
        put: Rows to add, or to replace those with the same primary key. A replaced key keeps its pages.
        forget: For "keys" or "claims", pairs of a shard and a count. Delete up to that many of the shard's
            rows whose `forget_at` has come. This only frees space, so a store may put it off.
        messages: Pairs of a channel and ASCII text of under 8,000 bytes, to publish once the rest is
            committed. One that is lost delays a waiter until it next renews its lease. So a store that has
            to drop one should have that listener yield `RECHECK`.
        is_durable: Whether the commit must survive a power cut, as it changes prepaid credit or claims.
    """

    delete: defaultdict[Table, list[tuple[Any, ...]]] = field(default_factory=lambda: defaultdict(list))
    put: defaultdict[Table, list[Row]] = field(default_factory=lambda: defaultdict(list))
    forget: defaultdict[Table, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))
    messages: list[tuple[str, str]] = field(default_factory=list)
    is_durable: bool = False


class Transaction(NamedTuple):
    """Read, decide, and commit unless somebody else has.

    Attributes:
        shards: Numbers from 0 to 31. No other transaction on any of them may commit between this one's first
            read and its commit. One lock for the whole store will do.
        reads: What to read first.
        decide: Takes the time and the answers to `reads`, and returns what to commit, or `None` to roll back.
            It may call `Connection.read` for more. It may be called again, with a later time and fresh rows.
        is_read_only: Whether `decide` is sure to return `None`. It then needs no lock, only one snapshot.
        senders: A hint: the number of the batch that each of these sessions is sending. Of other sessions,
            `answer` is never used, and `mail` is only measured and added to.
    """

    shards: Sequence[int]
    reads: Sequence[Read]
    decide: Callable[[int, list[list[Row]]], Changes | None]
    is_read_only: bool = False
    senders: Mapping[str, int] = {}


class ShardsLocked(Exception):
    """Raise it if a stalled transaction keeps only some shards locked. The others are tried without them."""

    def __init__(self, shards: Sequence[int]) -> None:
        super().__init__(shards)
        self.shards = shards


class StoreChanged(BackendError):
    """The store is no longer the one that has the senders' sessions, so their holds are lost at once."""


@dataclass(frozen=True)
class ConnectionOptions:
    """What a connection is told of its backend. Times are in seconds.

    Attributes:
        channel: Where its event loop's messages are published. That loop's sessions have it too.
        lease: The backend's lease.
        lock_timeout: How long to wait for another transaction. It leaves time to renew a lease.
        silence_timeout: How long a call may take with no sign of progress. Then it counts as failed, and
            `Connection.abort` is called.
        on_progress: Call it, from the connection's thread, to start that time anew.
        is_read_only: Whether it is the inspector's, and so must neither make nor change anything.
    """

    channel: str
    lease: float
    lock_timeout: float
    silence_timeout: float
    on_progress: Callable[[], None]
    is_read_only: bool


class Connection(Protocol):
    """One thread's way to the store. Subclass it to inherit the methods that are optional.

    After any failure but `ShardsLocked` it is reset, and it is opened again when it is next needed.
    """

    def open(self) -> None:
        """Connect, and make the tables if there are none."""

    def close(self) -> None:
        """Disconnect, and drop any open transaction. It may be called when nothing is open."""

    def reset(self) -> None:
        """Optional. Recover from a failure, keeping whatever must outlast one. By default it closes."""
        self.close()

    def transact(self, transaction: Transaction) -> None:
        """Begin, read the clock and `transaction.reads`, call `transaction.decide`, and commit its changes.

        Either lock the shards first, or start again if another transaction has committed on one of them.
        """

    def read(self, reads: Sequence[Read]) -> list[list[Row]]:
        """Return the rows for each read. It is called only within a transaction, before any of its changes.

        A store that knows that a session's process has ended may give its `expires_at` as 0. Its keys are
        then freed without waiting for its lease.
        """

    def listen(self, channel: str) -> Iterator[str | None]:
        """Optional. Yield the channel's messages in order, until the connection fails or is aborted.

        Yield `None` once it is listening, and about once a second from then on. A connection that listens is
        not opened first, and does nothing else. After a failure it is closed, and this is called again. If
        this returns, waiters ask ten times a second instead.
        """
        return iter(())

    def abort(self) -> None:
        """Optional. Make the call that is blocked fail now. Any thread may call this, at any time."""
        return

    def scan_keys(self, shard: int, prefixes: Sequence[str], after: str, limit: int) -> list[Row]:
        """Optional, for the inspector. Return `key_id`, `key`, `holders` and `waiters` of some keys.

        Those are the shard's first `limit`, by `key_id`, whose `key_id` is above `after`, whose `key` starts
        with one of `prefixes`, and whose `forget_at` has not come. It is called outside any transaction.
        """
        raise BackendError("this store cannot be inspected")

    def claim_names(self) -> list[str]:
        """Optional, for the inspector. Return the names that have claims, outside any transaction."""
        raise BackendError("this store cannot be inspected")


class Store(Protocol):
    """A database that keeps the rows of `TABLES`. Subclass it to inherit the methods that are optional.

    It has only settings, so threads and forked processes can share it. Error messages name it by its `str`.
    """

    def connection(self, options: ConnectionOptions) -> Connection:
        """Return a connection that is not open yet. It is called on an event loop, so it does no I/O.

        Each event loop has up to three: one for leases, one for claims, and one that listens.
        """

    def translate(self, error: Exception) -> BackendUnavailable | BackendError:
        """Optional. Say what a connection's exception means.

        A `BackendUnavailable` passes, so it is retried and ridden out as an outage. A `BackendError` lasts,
        and is raised to the callers at once. By default, of other exceptions only an `OSError` passes.
        """
        if isinstance(error, BackendUnavailable | BackendError):
            return error
        if isinstance(error, OSError):
            return BackendUnavailable(f"{self} is not available ({error})")
        return BackendError(f"{self} refused ({type(error).__name__}: {error})")
