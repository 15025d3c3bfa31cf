"""What to log in with, when a provider decides that and may fail, hang or change its answer."""

import asyncio
from typing import Any

from redis.credentials import StreamingCredentialProvider

from keyedlock._api.events import logger
from keyedlock.redis._connection import resp
from keyedlock.redis._connection.settings import Login


class Credentials:
    """`rotates` says whether a provider replaces its token by itself, so that asking it again is cheap."""

    def __init__(self, login: Login) -> None:
        self._provider = login.options.get("credential_provider")
        self.rotates = isinstance(self._provider, StreamingCredentialProvider)
        self._accepted: bytes | None = None

    async def auth_command(self, blueprint: Any, timeout: float) -> bytes | None:
        """Return the AUTH to send, if any. If a provider fails or outlasts `timeout`, reuse the last one."""
        if self._provider is None:
            parts: Any = (
                [blueprint.username, blueprint.password] if blueprint.username else [blueprint.password]
            )
        else:
            try:
                async with asyncio.timeout(None if self._accepted is None else timeout):
                    parts = await self._provider.get_credentials_async()
            except Exception as error:
                parts = f"the credential provider raised {type(error).__name__}"
            # Outside the `except`, as that error's message could quote a secret.
            if isinstance(parts, str):
                return self._last_accepted(parts)
        if not any(parts):
            return None
        return resp.command("AUTH", *(bytes(blueprint.encoder.encode(part or "")) for part in parts))

    def check(self, command: bytes, reply: Any) -> None:
        """Take note of the reply to an AUTH, and raise if it is a refusal."""
        if not isinstance(reply, Exception):
            self._accepted = command
        elif self._provider is not None and self._accepted is not None:
            # The server and the provider need not turn to a new token at the same moment.
            raise ConnectionError("the provider's credentials were not accepted")
        else:
            raise reply

    def _last_accepted(self, failure: str) -> bytes:
        if self._accepted is None:
            raise ConnectionError(failure)
        logger.warning("Trying the last credentials that Redis accepted, as %s.", failure)
        return self._accepted
