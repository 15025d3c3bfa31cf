"""Reading a URL into libpq's connection parameters. No error shows a password, or what may be part of one."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")
# libpq's own, and those of SQLAlchemy and Django, which may name a driver.
_OUR_SCHEME = re.compile(r"(postgres|postgresql|postgis)(\+\w+)?", re.IGNORECASE)
# An unescaped "@" or "/" ends a password early, and errors would show the rest as a host or a database.
_STRAY_AT = re.compile(r"[^/@]*[/@][^?]*@")
_UNKNOWN_OPTION = re.compile(r'invalid (?:URI query parameter:|connection option) "([\w.-]+)"')
_FORM = (
    "It must be postgresql://user:password@host:port/database with odd characters percent-encoded, "
    "or libpq's key=value"
)


@dataclass(frozen=True)
class Address:
    """libpq's connection parameters, and our defaults for those that the user sets nowhere."""

    parameters: dict[str, Any] = field(repr=False)
    defaults: dict[str, str]

    @property
    def name(self) -> str:
        host, port = self.parameters.get("host"), self.parameters.get("port")
        return f"PostgreSQL at {host}{f':{port}' if port else ''}" if host else "PostgreSQL"

    def with_defaults(self) -> dict[str, Any]:
        """Return the parameters to connect with. This may read a service file, so it blocks."""
        # psycopg keeps the time itself and reads no service file, so it must be given the user's value.
        found = _settings_of(self.parameters)
        return {name: found.get(name, ours) for name, ours in self.defaults.items()} | self.parameters


def _settings_of(parameters: dict[str, Any]) -> dict[str, str]:
    """Return what the user has set, here, in a service file or in the environment."""
    # libpq shows this only for a connection. The bad `sslmode` fails this one before it opens a socket.
    attempt = pq.PGconn.connect_start(make_conninfo("", **parameters | {"sslmode": "-"}).encode())
    try:
        return {
            each.keyword.decode(): each.val.decode(errors="replace")
            for each in attempt.info
            if each.val and (each.val != each.compiled or os.fsdecode(each.envvar or b"") in os.environ)
        }
    finally:
        attempt.finish()


def read_address(what: str, url: str, *, is_read_only: bool = False) -> Address:
    if not isinstance(url, str):
        raise TypeError(f"PostgresBackend: {what} must be a str, not {type(url).__name__}.")
    given = _parse(url)
    if isinstance(given, str):
        raise ValueError(f"PostgresBackend: cannot use that {what}. {given}.")
    defaults = {"connect_timeout": "3"} | ({} if is_read_only else {"target_session_attrs": "read-write"})
    return Address({"fallback_application_name": "keyedlock", **given, "client_encoding": "utf8"}, defaults)


def _parse(url: str) -> dict[str, Any] | str:
    """Return the parameters, or what is wrong. An exception would keep libpq's, which repeats the URL."""
    if not url or "\0" in url:
        return _FORM
    # A URL that is read from a file often ends in a newline, which libpq would take for part of it.
    if scheme := _SCHEME.match(url.strip()):
        url = url.strip()
        if not _OUR_SCHEME.fullmatch(scheme[1]):
            return f"The scheme {scheme[1]!r} is not PostgreSQL's. {_FORM}"
        if _STRAY_AT.match(url, scheme.end()):
            return "An '@' or '/' in its user or password must be written as %40 or %2F"
        url = f"postgresql://{url[scheme.end() :]}"
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError) as error:
        if not (unknown := _UNKNOWN_OPTION.match(str(error))):
            return _FORM
        if re.search(rf"(?s)password\s*=.*{re.escape(unknown[1])}", url):
            return "libpq does not know an option after its password. Remove it, or escape the password"
        return f"libpq does not know the option {unknown[1]!r}. Remove it, or use libpq's name for it"
    if not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
        return f"Its port is not a number. {_FORM}"
    return given
