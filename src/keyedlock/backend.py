"""What the author of a backend needs. `keyedlock.testing.BackendContract` checks the result."""

from keyedlock._api.protocols import Backend, Keyspace, Ticket
from keyedlock._api.terms import Limits, Terms
from keyedlock._remote.server.backend import StoreBackend
from keyedlock._remote.server.store import (
    RECHECK,
    TABLES,
    Changes,
    Connection,
    ConnectionOptions,
    Read,
    Row,
    ShardsLocked,
    Store,
    Table,
    Transaction,
)

__all__ = [
    "RECHECK",
    "TABLES",
    "Backend",
    "Changes",
    "Connection",
    "ConnectionOptions",
    "Keyspace",
    "Limits",
    "Read",
    "Row",
    "ShardsLocked",
    "Store",
    "StoreBackend",
    "Table",
    "Terms",
    "Ticket",
    "Transaction",
]
