"""Noticing that one primitive is given both an id and its text, which are different keys."""

import re
from collections.abc import Callable, Hashable, Iterable

from keyedlock._api.errors import show_key
from keyedlock._api.events import logger
from keyedlock._api.keys import PLAIN_KEY_TYPES, Global

_TEXT_OF = {"int": r"-?[0-9]+", "UUID": r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}"}


class KeyForms:
    """Warns once of an id that comes in both forms. It skips the check while all keys have one type.

    Attributes:
        unchecked: The types of key that need neither `note` nor `check_key`, if the key is truthy.
    """

    def __init__(self, label: str, active_keys: Callable[[], Iterable[Hashable]]) -> None:
        self.unchecked: frozenset[type] = frozenset({Global})
        self._label = label
        self._active_keys = active_keys
        self._types: set[type] = set()
        self._examples: dict[tuple[str, bool], str] = {}  # By the kind of id, and whether it came as text.
        self._has_warned = False

    def note(self, key: Hashable) -> None:
        kind = type(key)
        if self._has_warned or (kind is not str and kind.__name__ not in _TEXT_OF):
            return
        is_new = kind not in self._types
        self._types.add(kind)
        if len(self._types) > 1 or is_new:
            self.unchecked = (
                PLAIN_KEY_TYPES & {Global, kind} if len(self._types) == 1 else frozenset({Global})
            )
            for each in (*self._active_keys(), key) if is_new else (key,):
                self._record(each)

    def _record(self, key: Hashable) -> None:
        for kind, pattern in _TEXT_OF.items():
            is_text = isinstance(key, str) and re.fullmatch(pattern, key) is not None
            if (is_text or type(key).__name__ == kind) and not self._has_warned:
                self._examples[kind, is_text] = show_key(key)
                if (kind, not is_text) in self._examples:
                    self._has_warned, self.unchecked = True, PLAIN_KEY_TYPES
                    logger.warning(
                        "%s is given ids both as %s, such as %s, and as str, such as %s. An id and its "
                        "text are different keys, which do not exclude each other. Convert them to one type.",
                        self._label,
                        kind,
                        self._examples[kind, False],
                        self._examples[kind, True],
                    )
