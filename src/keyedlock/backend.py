"""What the author of a backend needs. `keyedlock.testing.BackendContract` checks the result."""

from keyedlock._api.protocols import Backend, Keyspace, Ticket
from keyedlock._api.terms import Limits, Terms

__all__ = ["Backend", "Keyspace", "Limits", "Terms", "Ticket"]
