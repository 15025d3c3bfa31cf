"""A session, and the numbered batches that it sends."""

import math
from collections import deque
from collections.abc import Callable
from json.encoder import encode_basestring_ascii as quote

from keyedlock._core.terms import Terms
from keyedlock.redis._layout import encode_terms, to_json
from keyedlock.redis._requests import Command, Entry

# Keeps a script call to a few milliseconds.
MAX_OPERATIONS = 200
MAX_KEY_BYTES = 100_000


class Session:
    """One lease on one shard, which covers all of this process's tickets there.

    Redis applies a session's batches once each and in order. Any gap means that it has lost data.
    """

    def __init__(self, session_id: str, clock: Callable[[], float]) -> None:
        self.id = session_id
        self._clock = clock
        self.confirmed = 0
        self.renew_at = self.ends_at = math.inf
        # Notices that were pushed since the last reply. The next reply must start with the same ones.
        self.pushed = ""

    def expired(self) -> bool:
        return self._clock() >= self.ends_at


class Batch:
    """What was at the front of an outbox. It is sent unchanged until it is answered."""

    def __init__(self, outbox: deque[Entry | Command]) -> None:
        self.was_late = False
        self.operations: list[str] = []  # Each is JSON.
        self.leaving: list[Entry] = []
        self.commands: list[Command] = []
        # Pushed notices that follow this batch's reply, and overtook it.
        self.early_pushes: list[tuple[int, str]] = []
        self._terms: dict[Terms, int] = {}
        size = 0
        while outbox and len(self.operations) < MAX_OPERATIONS and size < MAX_KEY_BYTES:
            item = outbox.popleft()
            size += len(item.key)
            if isinstance(item, Command):
                self._add_command(item)
            elif item.ticket is None:
                continue
            elif item.state == "unsent":
                item.state = "waiting"
                terms = self._position(item.ticket.terms)
                self.operations.append(f'["enter","{item.number}",{quote(item.key)},{terms}]')
            else:
                self.leaving.append(item)
                started = "true" if item.ticket.started else "false"
                self.operations.append(f'["leave","{item.number}",{quote(item.key)},{started}]')
        self.terms = list(map(encode_terms, self._terms))

    def _add_command(self, command: Command) -> None:
        if not command.is_dropped:
            terms = () if command.terms is None else (self._position(command.terms),)
            self.commands.append(command)
            fields = (command.name, command.number, command.key, *terms, *command.arguments)
            self.operations.append(to_json(fields))

    def _position(self, terms: Terms) -> int:
        return self._terms.setdefault(terms, len(self._terms) + 2)
