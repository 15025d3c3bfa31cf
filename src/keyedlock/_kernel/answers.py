"""The newest live limits of a key, for a request that reaches the backend long after it asked for its own.

A backend keeps a key's newest answer only while the key has holders or waiters. Work that waits elsewhere,
as for another level, another key or a retry, may find the key idle, and would be admitted by its old answer.
"""

import dataclasses
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from keyedlock._api.errors import NEVER_FITS, NeverFits, Subject
from keyedlock._api.keys import K
from keyedlock._api.terms import Limits, Terms, are_alike, misfit


class Newest:
    """A key's newest answer, which is kept up to date for as long as anything refers to this."""

    __slots__ = ("__weakref__", "limits")

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    def note(self, limits: Limits) -> None:
        if (limits.answered_at or 0) >= (self.limits.answered_at or 0):
            self.limits = limits


class Answers:
    """What one primitive's functions of the key have answered."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._followed: WeakValueDictionary[Hashable, Newest] = WeakValueDictionary()

    def ask(self, limits_of: Callable[[K], Limits], key: K) -> Limits:
        limits = limits_of(key)
        if self._followed and (newest := self._followed.get(key)) is not None:
            newest.note(limits)
        return limits

    def follow(self, key: Hashable, limits: Limits) -> Newest:
        newest = self._followed.setdefault(key, Newest(limits))
        newest.note(limits)
        return newest

    def updated(self, key: Hashable, terms: Terms) -> Terms:
        """Return `terms` with the newest answer, if the key is followed. Raise if they no longer fit."""
        own = terms.limits
        if own.answered_at is None or (newest := self._followed.get(key)) is None:
            return terms
        newest.note(own)
        if are_alike(own, newest.limits):
            return terms
        terms = dataclasses.replace(terms, limits=dataclasses.replace(newest.limits, max_hold=own.max_hold))
        if misfit(terms) is not None:
            raise self._subject.error(NeverFits, key, NEVER_FITS)
        return terms
