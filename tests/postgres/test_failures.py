"""Which failures of PostgreSQL are ridden out, and which are raised at once."""

import psycopg
import pytest
from psycopg import errors

from keyedlock import BackendError, BackendUnavailable
from keyedlock.postgres._failures import translate
from tests.support.redis_servers import reserved_port
from tests.support.remote import soon

# Appendix A of PostgreSQL's manual, from which psycopg makes its classes.
STATES = sorted(
    {state for each in vars(errors).values() if isinstance(state := getattr(each, "sqlstate", None), str)}
)
PASSING_STATES = {
    *("08000", "08001", "08003", "08004", "08006", "08007", "08P01"),
    *("25006", "25P03", "25P04", "3F000", "40000", "40001", "40002", "40003", "40P01"),
    *("53000", "53100", "53200", "53300", "53400", "55P03"),
    *("57000", "57014", "57P01", "57P02", "57P03", "57P04", "57P05"),
    *("58000", "58030", "58P01", "58P02", "58P03"),
}

WRONG_PASSWORD = 'FATAL:  password authentication failed for user "app"'
NO_ENTRY = 'FATAL:  no pg_hba.conf entry for host "10.0.0.1", user "app", database "app", no encryption'
FULL = "FATAL:  sorry, too many clients already"
CLOSED = "Connection refused\n\tIs the server running on that host and accepting TCP/IP connections?"
STANDBY = "session is read-only"
LASTING = [
    WRONG_PASSWORD,
    NO_ENTRY,
    *(
        f'FATAL:  {way} authentication failed for user "app"'
        for way in ("Peer", "LDAP", "certificate", "PAM")
    ),
    'FATAL:  pg_hba.conf rejects connection for host "10.0.0.1", user "app", database "app", SSL encryption',
    "FATAL:  connection requires a valid client certificate",
    'FATAL:  role "my app" does not exist',
    'FATAL:  database "my app" does not exist',
    'FATAL:  role "app" is not permitted to log in',
    'FATAL:  permission denied for database "app"\nDETAIL:  User does not have CONNECT privilege.',
    'FATAL:  "trust" authentication failed for user "app"',
    'FATAL:  authentication failed for user "app": host rejected',
    "FATAL:  client certificates can only be checked if a root certificate store is available",
    'FATAL:  cannot connect to invalid database "app"',
    "FATAL:  database locale is incompatible with operating system",
    "FATAL:  conversion between UTF8 and MULE_INTERNAL is not supported",
    "FATAL:  SASL authentication failed",
    "FATAL:  SCRAM authentication failed: user has MD5 secret",
    "FATAL:  TLS client certificate required",
    "FATAL:  unix socket login rejected",
    "FATAL:  no such database: app",
    "FATAL:  unsupported startup parameter: options",
    "fe_sendauth: no password supplied",
    "channel binding required, but SSL not in use",
    "none of the server's SASL authentication mechanisms are supported",
    "Kerberos 5 authentication not supported",
    "server did not request an SSL certificate",
    "server accepted connection without a valid SSL certificate",
    "server requires OAuth authentication, but oauth_issuer and oauth_client_id are not both set",
    'requirepeer specifies "postgres", but actual peer user name is "app"',
    "host name must be specified for a verified SSL connection",
    "could not get server's host name from server certificate",
    'could not load private SSL key "k" from engine "e": not found',
    'syntax error in service file "services", line 2',
    'Unix-domain socket path "/long" is too long (maximum 107 bytes)',
    'server certificate for "a" (and 1 other name) does not match host name "b"',
    "SSL error: certificate verify failed",
    "SSL error: tlsv1 alert unknown ca",
    "SSL error: sslv3 alert certificate expired",
    'root certificate file "ca.pem" does not exist',
    'could not read root certificate file "ca.pem": no certificate or crl found',
    'could not load private key file "key.pem": bad decrypt',
    'private key file "key.pem" has group or world access; file must have permissions u=rw (0600) or less',
]
PASSING = [
    FULL,
    CLOSED,
    STANDBY,
    "FATAL:  the database system is starting up",
    "FATAL:  the database system is shutting down",
    "FATAL:  the database system is in recovery mode",
    "FATAL:  the database system is not yet accepting connections",
    "FATAL:  remaining connection slots are reserved for roles with the SUPERUSER attribute",
    'FATAL:  too many connections for role "certificates"',
    'FATAL:  database "app" is not currently accepting connections',
    "FATAL:  no more connections allowed (max_client_conn)",
    'FATAL:  database "app" is disabled',
    "FATAL:  canceling authentication due to timeout",
    "could not fork new process for connection: Cannot allocate memory",
    "server sent an error response during SSL exchange",
    "server closed the connection unexpectedly",
    "SSL SYSCALL error: EOF detected",
    "SSL error: unexpected eof while reading",
    "timeout expired",
]


def attempt(*reasons):
    """Return psycopg's text for one address. The host's name has a word that refusals have too."""
    tries = [
        f'connection to server at "certificates" (10.0.0.2), port 5432 failed: {each}' for each in reasons
    ]
    return "connection failed: " + "\n".join(tries)


def attempts(*failures):
    lines = [f"- host: {host!r}, port: '5432', hostaddr: '::1': {attempt(why)}" for host, why in failures]
    return "\n".join(
        [attempt(failures[-1][1]), "Multiple connection attempts failed. All failures were:", *lines]
    )


def kind_of(text):
    return type(translate("PostgreSQL", psycopg.OperationalError(text)))


def test_every_sqlstate():
    assert len(STATES) > 200
    kinds = {state: type(translate("PostgreSQL", errors.lookup(state)("text"))) for state in STATES}
    assert kinds == {
        state: BackendUnavailable if state in PASSING_STATES else BackendError for state in STATES
    }


@pytest.mark.parametrize("reason", LASTING + PASSING)
def test_a_failure_to_connect(reason):
    assert kind_of(attempt(reason)) is (BackendError if reason in LASTING else BackendUnavailable)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        pytest.param(attempt(WRONG_PASSWORD, NO_ENTRY), BackendError, id="with and without TLS"),
        pytest.param(attempt(FULL, NO_ENTRY), BackendUnavailable, id="full, and only TLS is allowed"),
        pytest.param(attempts(("a", WRONG_PASSWORD), ("a", CLOSED)), BackendError, id="two addresses"),
        pytest.param(attempts(("a", CLOSED), ("b", NO_ENTRY)), BackendUnavailable, id="one host is away"),
        pytest.param(attempts(("a", NO_ENTRY), ("b", WRONG_PASSWORD)), BackendError, id="both refuse"),
        pytest.param(attempts(("a", NO_ENTRY), ("b", STANDBY)), BackendError, id="the primary refuses"),
        pytest.param("failed to resolve host 'certificates'", BackendUnavailable, id="no address"),
    ],
)
def test_several_failures_in_one(text, kind):
    assert kind_of(text) is kind


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("sslmode=require", "does not support SSL"),
        ("sslmode=sometimes", "invalid sslmode value"),
        ("channel_binding=require", "channel binding required"),
        ("options=-c%20nonsense%3D1", "unrecognized configuration parameter"),
        ("options=-c%20work_mem%3Dmuch", "invalid value for parameter"),
        ("options=-c%20work_mem%3D1", "outside the valid range"),
        ("options=-c%20jit%3Dperhaps", "requires a Boolean value"),
        ("options=-c%20port%3D1", "cannot be changed without restarting"),
        ("options=-c%20fsync%3Don", "cannot be changed now"),
        ("options=-c%20jit", "requires a value"),
        ("keepalives_idle=soon", "invalid integer value"),
        ("ssl_min_protocol_version=0", "invalid .*ssl_min_protocol_version"),
        ("port=0", "invalid port number"),
        ("port=1,2,3&host=127.0.0.1,127.0.0.1", "could not match 3 port numbers"),
        ("user=no%20body", 'role "no body" does not exist'),
        ("user=guarded", "no password supplied"),
    ],
)
async def test_a_real_refusal_is_raised_at_once(new_lock, postgres, query, cause):
    with pytest.raises(BackendError, match=cause):
        await soon(new_lock(f"{postgres.url}?{query}", unavailable_after=600).acquire("k"), 5)


async def test_a_refusal_by_one_host_is_ridden_out_while_another_is_away(new_lock, postgres):
    with reserved_port() as port:
        url = f"postgresql://nobody@127.0.0.1:{port},127.0.0.1:{postgres.port}/postgres"
        with pytest.raises(BackendUnavailable, match='role "nobody" does not exist'):
            await new_lock(url, unavailable_after=0.2).acquire("k")
