"""Noticing a function of the key whose reservoir is filled anew for each request."""

from collections.abc import Hashable, Mapping

from keyedlock._api.errors import describe
from keyedlock._api.events import logger
from keyedlock._api.rates import Rate, Reservoir

_KEYS_WATCHED = 100
_SUSPICIOUS_PERIODS = 4


class ChangingRates:
    """A reservoir whose `refill` is not its `n` gets its first fill once for each `every`."""

    def __init__(self, label: str) -> None:
        self._label = label
        # By the key's hash, so that no idle key is kept alive.
        self._seen: dict[int, set[tuple[str, ...]]] = {}
        self._has_warned = False

    def watch(self, key: Hashable, rates: Mapping[str, Rate]) -> None:
        state_ids = [i for i, rate in rates.items() if type(rate) is Reservoir and rate.refill != rate.n]
        if self._has_warned or not state_ids:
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
                "%s: its Reservoir's `every` keeps changing, and each new one gets the first fill again. "
                "Keep `every` fixed, or for a limit that ends with the day or the month, use Quota.",
                describe(self._label, key),
            )
