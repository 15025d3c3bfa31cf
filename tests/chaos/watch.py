"""Records what may excuse a worker, above all the stalls of a busy machine, which nobody ordered."""

import contextlib
import functools
import socket
import threading
import time

from tests.chaos.connections import HOST, postgres_url
from tests.chaos.rules import LEASE

TICK = 0.05
SLOW = 0.1

# The manual requires that a write on SQLite, with its wait for a turn, takes no longer.
LONGEST_TRANSACTION = LEASE / 6
# On PostgreSQL processes take turns, and the manual requires that all have had one within this time.
LONGEST_LINE = LEASE / 10
# How long the first in line has waited. A wait for one stalled process is left out: it must do no harm.
WAIT_FOR_A_TURN = f"""
    SELECT extract(epoch FROM now() - min(xact_start) FILTER (WHERE wait_event = 'advisory'))::float
    FROM pg_stat_get_activity(NULL)
    HAVING NOT bool_or(state = 'idle in transaction' AND state_change < now() - interval '{LEASE / 6} s')
"""


def note_returned_grants(recorder, is_released):
    """A waiter that gives a late grant back gets a later token, and nothing public says that it did."""
    if is_released:
        from keyedlock._remote.ledger import Ledger as TicketTable
    else:
        from keyedlock._remote.client.tickets import TicketTable

    give_back = TicketTable._give_back

    def noting(self, entry, token):
        recorder.note("returned", name=entry.key.split("'")[1], key=str(entry.ticket.key))
        give_back(self, entry, token)

    TicketTable._give_back = noting


def note_slow_script_loads(recorder):
    """The previous release sends a script once for each shard, and its requests wait behind them all."""
    from keyedlock.redis._connection.wire import RedisWire

    on_reply = RedisWire.on_reply

    def noting(self, trip, reply):
        if trip.with_source and trip.pipe.renews_leases and time.monotonic() - trip.sent_at > SLOW:
            recorder.note("silence", began=trip.sent_at)
        on_reply(self, trip, reply)

    RedisWire.on_reply = noting


def note_long_transactions(recorder):
    """SQLite has no server to ping, and a worker's loop idles while its thread is starved or in line."""
    from keyedlock.sqlite._connection import SQLiteConnection

    transact = SQLiteConnection.transact

    def noting(self, transaction):
        began = time.monotonic()
        try:
            transact(self, transaction)
        finally:
            if time.monotonic() - began > LONGEST_TRANSACTION:
                recorder.note("long transaction", began=began)

    SQLiteConnection.transact = noting


class Watch(contextlib.ExitStack):
    """Its threads use no part of the library, and do not count the host's own slow turns as stalls."""

    def __init__(self, recorder, loop, host, address, ports, round_trip):
        super().__init__()
        self._recorder, self._loop, self._host = recorder, loop, host
        self._ports, self._round_trip = ports, round_trip
        self._connect = self._to_postgres if address == ["postgres"] else self._to_redis
        self._is_over = threading.Event()

    def __enter__(self):
        for target in [self._watch_loop, self._watch_link] if self._ports else [self._watch_loop]:
            thread = threading.Thread(target=target)
            thread.start()
            self.callback(thread.join)
        self.callback(self._is_over.set)
        return self

    def _note_if_slow(self, kind, began, expected):
        if time.monotonic() - began > expected + SLOW:
            self._recorder.note(kind, began=began)

    def _time_a_turn(self):
        self._loop.call_soon(functools.partial(self._recorder.note, "turn", began=time.monotonic()))

    def _watch_loop(self):
        has_turned = threading.Event()
        while not self._is_over.is_set():
            began, turn = time.monotonic(), self._host.turn
            time.sleep(TICK)
            has_turned.clear()
            self._loop.call_soon_threadsafe(has_turned.set)
            self._loop.call_soon_threadsafe(self._time_a_turn)
            while not has_turned.wait(TICK) and not self._is_over.is_set():
                pass
            # The call may have to wait for the end of one turn, and for most of the next.
            self._note_if_slow("stall", began, TICK + 2 * max(turn, self._host.turn))

    def _watch_link(self):
        """A ping that fails lasts until one on a new connection succeeds, which any client would need."""
        began = time.monotonic()
        while not self._is_over.wait(TICK):
            with self._connect() as ping:
                while ping and not self._is_over.is_set():
                    ping()
                    self._note_if_slow("silence", began, self._round_trip)
                    time.sleep(TICK)
                    began = time.monotonic()

    @contextlib.contextmanager
    def _to_redis(self):
        def ping():
            link.sendall(b"PING\r\n")
            if not link.recv(100):
                raise ConnectionResetError

        with contextlib.suppress(OSError), socket.socket() as link:
            link.settimeout(10)
            yield None if link.connect_ex((HOST, self._ports[0])) else ping
        self._ports.append(self._ports.pop(0))  # The first node begins as a master, but may be gone for good.

    @contextlib.contextmanager
    def _to_postgres(self):
        import psycopg

        def ping():
            at = time.monotonic()
            [waited] = link.execute(WAIT_FOR_A_TURN).fetchone() or [None]
            if waited is not None and waited > LONGEST_LINE:
                self._recorder.note("long line", at=at, began=at - waited)

        try:
            primary = f"{postgres_url(HOST, self._ports)}?target_session_attrs=read-write"
            link = psycopg.connect(primary, autocommit=True, connect_timeout=3)
        except psycopg.Error:
            yield None
        else:
            with contextlib.suppress(psycopg.Error), link:
                yield ping
