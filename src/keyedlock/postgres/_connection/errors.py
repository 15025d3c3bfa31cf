"""What a failure means: whether waiting may help, and how to say it."""

import re

import psycopg

from keyedlock._api.errors import BackendError, BackendUnavailable

# Connections, rollbacks, resources, shutdowns and I/O; a standby; a stall of ours; and a dropped schema,
# which the next connection makes again.
_OUTAGE_STATES = ("08", "40", "53", "55P03", "57", "58", "25006", "25P03", "3F000")
# libpq gives no code for a failure to connect.
_REFUSAL = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|(role|database|file) \S+ does not exist"
    r"|permission denied for|not permitted to log in|no such (user|database)|certificate|invalid \S+ value"
    r"|does not support SSL"
)


class Refusal(Exception):
    """The database is of no use as it is."""


def translate(server: str, error: Exception) -> BackendUnavailable | BackendError:
    """Return our error for a failure of the server that messages call `server`."""
    # Only the first line of a server's error, as the others repeat the statement.
    text = (error.diag.message_primary if isinstance(error, psycopg.Error) else None) or str(error)
    text = " ".join(text.split()).removesuffix(".")
    if isinstance(error, psycopg.Error) and error.sqlstate:
        is_outage = error.sqlstate.startswith(_OUTAGE_STATES)
    elif isinstance(error, psycopg.OperationalError | OSError):
        is_outage = not _REFUSAL.search(text)
    else:
        is_outage = False
        if not isinstance(error, Refusal | psycopg.Error):
            text = f"{type(error).__name__}: {text}"
    if is_outage:
        return BackendUnavailable(f"{server} is not available ({text})")
    return BackendError(f"{server} refused ({text})")
