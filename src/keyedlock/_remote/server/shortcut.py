"""The fast path, for a step that takes a free key with no rate, or frees a key that nobody else wants.

It changes the rows just as the rules would, without loading a `StoredKey`, which is most of a step's cost.
`tests/test_store_shortcut.py` requires the same replies and rows with it and without it.
"""

import re
from collections.abc import Mapping

from keyedlock._admission.stored import load_terms
from keyedlock._api.terms import misfit
from keyedlock._remote.server.codec import BatchStep
from keyedlock._remote.server.operations import KeyOperations
from keyedlock._remote.server.rows import UNTIMED, StoredSession, rank_of_holder
from keyedlock._remote.server.store import KEYS, TICKETS, Changes, Row

# The state of a key that has nothing to remember once it is free.
_is_plain = re.compile(r'\{"used":\d+,"last_place":\d+\}').fullmatch


class Shortcut:
    """Serves one batch's steps where it can. Nothing else in the transaction may touch such a step's key.

    `keys` and `tickets` have the rows that were read, by key id.
    """

    def __init__(
        self,
        sender: StoredSession,
        operations: KeyOperations,
        keys: Mapping[str, Row],
        tickets: Mapping[str, list[Row]],
        now: int,
        changes: Changes,
    ) -> None:
        self._sender = sender
        self._operations = operations
        self._keys = keys
        self._tickets = tickets
        self._now = now
        self._changes = changes

    def serve(self, step: BatchStep) -> bool:
        """Apply the step if it qualifies, and say whether it did."""
        return self._enter(step) if step.name == "enter" else step.name == "leave" and self._leave(step)

    def _enter(self, step: BatchStep) -> bool:
        _, number, key, key_id, [(text, answered_at)] = step
        if key_id in self._keys or answered_at is not None:
            return False
        terms = load_terms(text)
        if terms.limits.rates or misfit(terms):
            return False
        sender, operations, now, put = self._sender, self._operations, self._now, self._changes.put
        token, rank = operations.next_token(), rank_of_holder(terms, now)
        state = f'{{"used":{terms.weight},"last_place":1}}'
        put[KEYS].append((key_id, sender.shard, key, 1, int(rank < UNTIMED), 0, state, None))
        put[TICKETS].append((sender.id, number, key_id, True, rank, 1, text, token, now))
        sender.notices.append(f',["granted","{number}",{token},{now}]')
        operations.admitted_at_once += 1
        operations.steps_left -= 1
        return True

    def _leave(self, step: BatchStep) -> bool:
        _, number, _, key_id, [has_started] = step
        # Only a ticket that the step names has been read. One that never started may need a refund.
        if not has_started or key_id not in self._tickets or key_id not in self._keys:
            return False
        _, _, _, holders, _, waiters, state, _ = self._keys[key_id]
        if holders != 1 or waiters or not _is_plain(state):
            return False
        self._changes.delete[TICKETS].append((self._sender.id, number))
        self._changes.delete[KEYS].append((key_id,))
        return True
