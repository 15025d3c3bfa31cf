"""A unique job's claim, as either server keeps it."""

from collections.abc import Hashable
from typing import NamedTuple

from keyedlock._api.errors import BackendError
from keyedlock._api.portable import decode_key
from keyedlock._remote.client.timing import MICROSECONDS
from keyedlock._unique.store import Record

DAMAGED_CLAIM = "the stored claim is damaged"


class StoredClaim(NamedTuple):
    """Times are in microseconds. `expires_at` and `run` are 0 if there is none."""

    key: str
    job_id: str
    version: int
    claimed_at: int
    expires_at: int
    run: int

    def record(self, position: str, now: int, known: dict[str, Hashable]) -> Record:
        """Return the claim as a `Record`. `known` maps texts to their values, which saves a slow decoding."""
        try:
            key, job_id = (known[text] if text in known else decode_key(text) for text in self[:2])
        except ValueError:
            raise BackendError(DAMAGED_CLAIM) from None
        age, unchanged_for = (max(0, now - then) / MICROSECONDS for then in (self.claimed_at, self.version))
        ttl_left = (self.expires_at - now) / MICROSECONDS if self.expires_at else None
        is_new = self.version == self.claimed_at
        return Record(key, job_id, self.version, self.run, age, unchanged_for, ttl_left, position, is_new)
