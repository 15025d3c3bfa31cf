"""Picking a backend by its URL. Each backend is imported only if it is picked."""

import re
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from keyedlock._api.checks import refuse_stray_characters
from keyedlock._kernel.memory_backend import MemoryBackend

if TYPE_CHECKING:
    from keyedlock.postgres import PostgresBackend
    from keyedlock.redis import RedisBackend
    from keyedlock.sqlite import SQLiteBackend

Kind: TypeAlias = Literal["memory", "sqlite", "redis", "postgres"]

# A driver's name may follow, as SQLAlchemy writes it: postgresql+psycopg://
_SCHEME = re.compile(r"([a-z0-9]+)(\+\w+)?://", re.IGNORECASE)
_KINDS: dict[str, Kind] = {
    "memory": "memory",
    **dict.fromkeys(["sqlite", "sqlite3"], "sqlite"),
    **dict.fromkeys(["redis", "rediss", "unix"], "redis"),
    **dict.fromkeys(["postgresql", "postgres", "postgis"], "postgres"),
}
# Every other backend takes these, so that code which passes them need not know its URL.
_MEANINGLESS_IN_MEMORY = "lease", "unavailable_after", "confirm_release"


def kind_of(url: str) -> Kind | None:
    scheme = _SCHEME.match(url)
    return _KINDS.get(scheme[1].lower()) if scheme else None


def backend_from_url(
    url: str, /, **options: Any
) -> "MemoryBackend | SQLiteBackend | RedisBackend | PostgresBackend":
    """Return a new backend of the kind that `url` names. It connects on first use.

    | URL | backend |
    | --- | --- |
    | `memory://` | `MemoryBackend` |
    | `sqlite:///locks.db`, `sqlite:////var/lib/app/locks.db` | `SQLiteBackend` |
    | `redis://`, `rediss://`, `unix://` | `RedisBackend` |
    | `postgresql://`, `postgres://`, `postgresql+psycopg://` and the like | `PostgresBackend` |

    Args:
        url: Where the keys are kept.
        **options: Passed on to the backend. In memory, `lease`, `unavailable_after` and `confirm_release` are
            accepted and mean nothing.

    Raises:
        ValueError: No backend can use the URL. The message never repeats a password.
        ModuleNotFoundError: The backend needs an extra, which the message names.
    """
    if not isinstance(url, str):
        raise TypeError(f"backend_from_url needs a str, not {type(url).__name__}.")
    refuse_stray_characters(url, "backend_from_url cannot use that URL")
    match kind_of(url):
        case "memory" if url.lower().rstrip("/") == "memory:":
            return MemoryBackend(**{k: v for k, v in options.items() if k not in _MEANINGLESS_IN_MEMORY})
        case "sqlite":
            from keyedlock.sqlite import SQLiteBackend

            return SQLiteBackend(url, **options)
        case "redis":
            from keyedlock.redis import RedisBackend

            return RedisBackend(url, **options)
        case "postgres":
            from keyedlock.postgres import PostgresBackend

            return PostgresBackend(url, **options)
    raise ValueError(
        "backend_from_url cannot use that URL. It is memory://, or starts with sqlite:///, redis://, "
        "rediss://, unix:// or postgresql://."
    )
