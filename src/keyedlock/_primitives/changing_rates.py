"""Noticing a function of the key whose rates never get to count anything."""

from collections.abc import Hashable, Iterable

from keyedlock._api.errors import describe
from keyedlock._api.events import logger

_KEYS_WATCHED = 100
_SUSPICIOUS_PERIODS = 4


class ChangingRates:
    """A new period starts a new count, so one that is worked out for each request limits nothing."""

    def __init__(self, label: str) -> None:
        self._label = label
        # By the key's hash, so that no idle key is kept alive.
        self._seen: dict[int, set[tuple[str, ...]]] = {}
        self._has_warned = False

    def watch(self, key: Hashable, state_ids: Iterable[str]) -> None:
        if self._has_warned:
            return
        seen = self._seen.get(hash(key))
        if seen is None:
            if len(self._seen) >= _KEYS_WATCHED:
                self._seen.clear()
            seen = self._seen[hash(key)] = set()
        seen.add(tuple(state_ids))
        if len(seen) > _SUSPICIOUS_PERIODS:
            self._has_warned = True
            self._seen.clear()
            logger.warning(
                "%s: the periods of its rates keep changing, and each new period starts a new count. "
                "For a limit that ends with the day or the month, use Quota.",
                describe(self._label, key),
            )
