"""One queue's operations as calls of `commands.lua`."""

import json
import math
from dataclasses import dataclass
from typing import Any

from keyedlock.commands._store import Rejection
from keyedlock.redis._commands.layout import QueueLayout
from keyedlock.redis._connection.keys import to_json
from keyedlock.redis._connection.scripts import Script, ScriptCall

_COMMANDS_SCRIPT = Script(__package__, "commands")


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


@dataclass(slots=True)
class CommandOperation:
    """One entry of the script's list."""

    name: str
    keys: list[str]
    arguments: list[Any]
    # When it was first sent: on our clock, and no later than that on the server's (0 if that is unknown).
    sent_at: float | None = None
    server_sent_at: int = 0


class CommandCodec:
    """See `StoreCodec`. A command that was taken is offered again after `offer_again` seconds."""

    def __init__(self, layout: QueueLayout, offer_again: float) -> None:
        self._layout = layout
        self._offer_again = milliseconds(offer_again)
        self._clock_offset: float | None = None
        self._undated: list[CommandOperation] = []

    def encode(self, operations: list[CommandOperation], now: float) -> ScriptCall:
        layout, offset = self._layout, self._clock_offset
        positions = {layout.index: 1, layout.pending: 2, layout.order: 3, layout.places: 4}
        steps = []
        for each in operations:
            if each.sent_at is None:
                each.sent_at, each.server_sent_at = now, 0 if offset is None else int(now * 1000 + offset)
            keys = [positions.setdefault(key, len(positions) + 1) for key in each.keys]
            steps.append([each.name, each.server_sent_at, keys, each.arguments])
        self._undated = operations if offset is None else []
        header = [layout.name, layout.channel, self._offer_again, offset is None]
        return ScriptCall(_COMMANDS_SCRIPT, tuple(positions), [to_json(header), to_json(steps)])

    def decode(self, reply: bytes, now: float) -> list[Any]:
        server_time, *answers = json.loads(reply.decode("latin-1"))
        self._clock_offset = server_time - now * 1000
        if self._undated and [True, ["late"]] in answers:
            # They only lacked the server's time. Left unanswered, they go again ahead of later commands.
            del answers[answers.index([True, ["late"]]) :]
            for each in self._undated:
                each.sent_at = None
        return [answer if ok else Rejection(f"Redis refused ({answer})") for ok, answer in answers]
