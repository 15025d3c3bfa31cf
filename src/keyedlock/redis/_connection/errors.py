"""What a failure means: whether waiting may help, and how to say it with no hint of a password."""

import re
import ssl

from redis import exceptions

from keyedlock._api.errors import BackendError, BackendUnavailable
from keyedlock.redis._connection.resp import ErrorReply

_OUTAGE_CODES = {
    "BUSY",
    "CLUSTERDOWN",
    "LOADING",
    "MASTERDOWN",
    "NOREPLICAS",
    "READONLY",
    "TRYAGAIN",
    "UNBLOCKED",
}
# These follow redirections that did not end.
_OUTAGE_CODES |= {"ASK", "MOVED"}
_REFUSALS = (ssl.SSLCertVerificationError, exceptions.AuthenticationError, exceptions.AuthorizationError)
_OUTAGES = (OSError, exceptions.ConnectionError, exceptions.TimeoutError)
# A server that does not know a command repeats its arguments. Nothing else could show a password, and hiding
# the password itself wherever it occurs would give a short one away.
_ECHOED_ARGUMENTS = re.compile("(?<=with args beginning with: ).+", re.DOTALL)


def translate(server: str, error: Exception) -> BackendUnavailable | BackendError:
    """Return our error for a failure of the server that messages call `server`."""
    if isinstance(error, ErrorReply):
        text = str(error)
        is_outage = error.code in _OUTAGE_CODES or "max number of clients" in text
    else:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
        is_outage = isinstance(error, _OUTAGES) and not isinstance(error, _REFUSALS)
    shown = _ECHOED_ARGUMENTS.sub("***", text).removesuffix(".")
    translated = (
        BackendUnavailable(f"{server} is not available ({shown})")
        if is_outage
        else BackendError(f"{server} refused ({shown})")
    )
    translated.__cause__ = error if isinstance(error, OSError) else None
    return translated
