"""One shard's claim operations as calls of `claims.lua`."""

import json
import secrets
from typing import Any, TypeAlias

from keyedlock._api.errors import BackendError
from keyedlock.redis._connection.keys import redis_key, to_json
from keyedlock.redis._connection.scripts import Script, ScriptCall

ClaimOperation: TypeAlias = tuple[str, ...]

_CLAIMS_SCRIPT = Script(__package__, "claims")
_ATTEMPTS_TO_VOID = 100


class ClaimCodec:
    """See `StoreCodec`. Each answer is the server's time and what the operation returned."""

    def __init__(self, prefix: str, shard: int) -> None:
        self._keys = tuple(
            redis_key(prefix, shard, f"claims{part}") for part in ("", ":index", ":expiries", ":void")
        )
        self._unanswered: list[str] = []
        self._has_rights = self._checks_rights = False

    def encode(self, operations: list[ClaimOperation], now: float) -> ScriptCall:
        names = {operation[0] for operation in operations}
        attempt, earlier = secrets.token_urlsafe(9), list(self._unanswered)
        if "take" in names:
            # Keep the first ones, which a cut connection is likeliest to have left on their way.
            self._unanswered[_ATTEMPTS_TO_VOID - 1 :] = [attempt]
        self._checks_rights = not self._has_rights and not names.isdisjoint(("take", "remove"))
        # While a slot migrates, a call can run only if all the keys that it names exist.
        keys = self._keys if self._unanswered else self._keys[:3]
        arguments = [to_json([attempt, earlier, self._checks_rights]), to_json(operations)]
        return ScriptCall(_CLAIMS_SCRIPT, keys, arguments)

    def decode(self, reply: bytes, now: float) -> list[Any]:
        self._unanswered.clear()
        self._has_rights |= self._checks_rights
        server_time, *answers = json.loads(reply.decode(errors="replace"))
        return [(server_time, answer) if ok else BackendError(answer) for ok, answer in answers]
