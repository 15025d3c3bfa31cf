"""Where a command queue is in Redis. All of this is stored, so it cannot change."""

from urllib.parse import quote, unquote

from keyedlock._remote.client.batches import shard_of
from keyedlock.redis._connection.scripts import redis_key


def escape(text: str) -> str:
    """Return a name, type or id in ASCII, with no colon or brace that could make it another key."""
    return quote(text, safe="", errors="surrogatepass")


def unescape(escaped: str) -> str | None:
    """Return the text that `escape` wrote as `escaped`, or `None` if there is none."""
    try:
        text = unquote(escaped, errors="surrogatepass")
    except UnicodeError:
        return None
    return text if escape(text) == escaped else None


def index_key(prefix: str, shard: int) -> str:
    return redis_key(prefix, shard, "commands")


class QueueLayout:
    """The Redis keys and the channel of one queue. The methods take escaped text."""

    def __init__(self, prefix: str, name: str) -> None:
        self.name = escape(name)
        self.shard = shard_of(self.name)
        self.index = index_key(prefix, self.shard)
        self._stem = f"{self.index}:{self.name}"
        self.pending = f"{self._stem}:pending"
        self.order = f"{self._stem}:order"
        self.places = f"{self._stem}:places"
        self.channel = f"{prefix}:v1:commands:{self.name}"

    def record(self, command_id: str) -> str:
        return f"{self._stem}:record:{command_id}"

    def stream(self, command_type: str) -> str:
        return f"{self._stem}:stream:{command_type}"

    def schedule(self, command_type: str) -> str:
        return f"{self._stem}:schedule:{command_type}"
