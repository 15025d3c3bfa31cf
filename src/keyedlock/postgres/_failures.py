"""What a failure of PostgreSQL means: whether it passes and is ridden out, or lasts and is raised at once."""

import re

import psycopg

from keyedlock._api.errors import BackendError, BackendUnavailable

# The SQLSTATEs for which a retry may help: connection, rollback, resource, lock, shutdown and I/O errors; a
# standby; a stall of ours; and a dropped schema, which the next connection makes again.
_PASSING_STATES = ("08", "40", "53", "55P03", "57", "58", "25006", "25P03", "25P04", "3F000")

# libpq gives no SQLSTATE for a failure to connect, so the lasting ones are known by how their messages begin.
_SERVER_REFUSALS = (
    r'[\w "]*authentication failed',
    r"no pg_hba\.conf entry for ",
    r"pg_hba\.conf rejects ",
    r"connection requires a valid client certificate",
    r"client certificates can only be checked ",
    r'(role|database) ".*" does not exist',
    r"(cannot connect to invalid database|database locale is incompatible|conversion between) ",
    r'role ".*" is not permitted to log in',
    r"permission denied (for database|to set) ",
    r"(unrecognized configuration|invalid value for) parameter ",
    r'parameter ".*" (requires a|cannot be) ',
    r".* is outside the valid range for parameter ",
    r"(invalid command-line argument |-.* requires a value)",
    # PgBouncer's.
    r"(no such user|no such database|unsupported startup parameter|unix socket login rejected)",
    r"(SSL|TLS connection|TLS client certificate) required",
)
_LIBPQ_REFUSALS = (
    r"fe_sendauth: no password supplied",
    r"authentication method (requirement .* failed|\d+ not supported)",
    r"(Kerberos \d|Crypt|GSSAPI|SSPI) authentication not supported",
    r"(none of the server's SASL authentication mechanisms|server requires OAuth|no OAuth flows) ",
    r"server (did not request an|accepted connection without a valid) SSL certificate",
    r"requirepeer (specifies|parameter) ",
    r"channel binding (is )?required",
    r"(server does not support SSL|server doesn't support GSSAPI encryption|GSSAPI encryption required)",
    r"server certificate for .* does not match host name",
    r"(host name must be specified|could not get server's host name) ",
    r"SSL error: certificate verify failed",
    r"SSL error: .* alert (.*certificate|unknown ca|handshake failure|protocol version)",
    r"(root certificate|private key|(.* in )?service) file ",
    r"certificate (present, but not|does not match) private key file ",
    r"could not (read|open|load|stat) (root certificate|certificate|private key) file ",
    r"could not (read|load|initialize) (private SSL key|SSL engine|system root certificate) ",
    r"could not get home directory to locate root certificate",
    r"(invalid (\S+ )?value|invalid SSL protocol version|weak sslmode|definition of service)\b",
    r"(invalid port number|(negative )?require_auth method|Unix-domain socket path .* is too long)",
)
_REFUSAL = re.compile("|".join([*(f"(FATAL|ERROR): +{each}" for each in _SERVER_REFUSALS), *_LIBPQ_REFUSALS]))
# psycopg finds this before it makes any attempt.
_UNEVEN_LISTS = re.compile(r"could not match \d+ (host names|port numbers) ")
_STANDBY = ("session is read-only", "server is in hot standby mode")
# psycopg lists its attempts, one for each address of each host. libpq may try each with and without TLS.
_ATTEMPT = re.compile(r"^- (host: .*?, port: .*?), hostaddr: (?:None|'.*?'): ", re.MULTILINE)
_TRY = re.compile(r"^(?:connection (?:failed|is bad): |connection to server .*? failed: )+", re.MULTILINE)


class Refusal(Exception):
    """The database cannot be used until someone changes it, so a retry will not help."""


def translate(server: str, error: Exception) -> BackendUnavailable | BackendError:
    """Return our error for a failure of the server that messages call `server`."""
    # Only the first line of a server's error, as the others repeat the statement.
    text = (error.diag.message_primary if isinstance(error, psycopg.Error) else None) or str(error)
    text = " ".join(text.split()).removesuffix(".")
    if _is_passing(error):
        return BackendUnavailable(f"{server} is not available ({text})")
    if not isinstance(error, Refusal | psycopg.Error):
        text = f"{type(error).__name__}: {text}"
    return BackendError(f"{server} refused ({text})")


def _is_passing(error: Exception) -> bool:
    if isinstance(error, psycopg.Error) and error.sqlstate:
        return error.sqlstate.startswith(_PASSING_STATES)
    if isinstance(error, psycopg.OperationalError):
        return not (_UNEVEN_LISTS.match(str(error)) or _do_all_hosts_refuse(str(error)))
    return isinstance(error, OSError)


def _do_all_hosts_refuse(text: str) -> bool:
    """A host refuses if every try at one of its addresses was refused. A standby counts for nothing."""
    _, *listed = _ATTEMPT.split(text)
    refuses: dict[str, bool] = {}
    for host, attempt in list(zip(listed[::2], listed[1::2], strict=True)) or [("", text)]:
        _, *reasons = _TRY.split(attempt)
        if not any(reason.startswith(_STANDBY) for reason in reasons):
            refuses[host] = refuses.get(host, False) or (bool(reasons) and all(map(_REFUSAL.match, reasons)))
    return bool(refuses) and all(refuses.values())
