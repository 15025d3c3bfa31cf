"""What the author of a backend needs. `keyedlock.testing.BackendContract` checks the result."""

from keyedlock._core.protocols import Backend, Keyspace, Ticket
from keyedlock._core.terms import Limits, Terms

__all__ = ["Backend", "Keyspace", "Limits", "Terms", "Ticket"]
