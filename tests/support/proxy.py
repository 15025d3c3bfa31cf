"""A TCP proxy that breaks traffic on purpose. On its own thread, it runs whatever the test's loop does.

    with Proxy(server.port) as proxy:                       # Point the client at proxy.url.
        proxy.swallow(REPLIES, matching=b"SUBSCRIBE")       # Subscriptions go deaf.
        proxy.heal()

Its methods are plain calls from any thread, and are in force when they return. A fault lasts until `heal`.
`delay`, `swallow` and `hold` take:

- `direction`: REQUESTS (client to server), REPLIES (server to client, pushes too) or BOTH.
- `matching`: only connections whose client has sent these bytes, from the read that brings them onward.
  Without it, a new connection is already hit in its handshake.
- `existing_only`: spare connections made later, so that a client which reconnects gets through.

A close travels like data: it is delayed, held or swallowed too. Bytes are never reordered.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import socket
import threading

from tests.support.redis_servers import HOST, reserved_port

REQUESTS, REPLIES, BOTH = "requests", "replies", "both"
_DIRECTIONS = {REQUESTS: [REQUESTS], REPLIES: [REPLIES], BOTH: [REQUESTS, REPLIES]}
_CLOSE = b""


def _on_proxy_thread(method):
    @functools.wraps(method)
    def call(self, *args, **kwargs):
        async def run():
            return method(self, *args, **kwargs)

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    return call


class Proxy:
    """Listens on `.port` (`.url`) in front of the loopback port `target`. `.accepted` counts connections.

    `latency` delays all traffic in each direction, and is no fault: `heal` leaves it.
    """

    def __init__(self, target, latency=0):
        self.latency = latency
        self.target = target  # May be changed; new connections follow it.
        self.accepted = 0
        self._links = set()
        self._faults = []
        self._traps = []
        self._listener = None

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self.port = self._stack.enter_context(reserved_port())
        self.url = f"redis://{HOST}:{self.port}/0"
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self.heal()
        return self

    def __exit__(self, *exc_info):
        self.refuse()
        asyncio.run_coroutine_threadsafe(self._close_links(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._stack.close()

    @_on_proxy_thread
    def connections(self, matching=b""):
        """Count the connections that their clients still have open."""
        return sum(not link.requests.ended for link in self._matching(matching))

    @_on_proxy_thread
    def held(self, direction=REQUESTS):
        """Return the bytes that are being held or delayed, of all connections."""
        streams = [stream for link in self._links for stream in link.streams(direction)]
        return b"".join(data for stream in streams for _, data in stream.queue)

    @_on_proxy_thread
    def cut(self, direction=BOTH, *, matching=b""):
        """Close open connections, and forget what they hold. New ones get through.

        With one direction, only its receiver sees the close: `cut(REPLIES)` keeps held requests for later.
        """
        for link in self._matching(matching):
            link.cut(direction)

    @_on_proxy_thread
    def refuse(self):
        """Refuse new connections, as a closed port does. Open ones go on; add `cut()` for a full outage."""
        if self._listener:
            self._accept()
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def delay(self, seconds, direction=BOTH, *, matching=b"", existing_only=False):
        """Pass traffic on `seconds` late."""
        self._add_fault("delay", direction, matching, existing_only, seconds)

    def swallow(self, direction=BOTH, *, matching=b"", existing_only=False):
        """Drop traffic, and keep the connections open."""
        self._add_fault("swallow", direction, matching, existing_only)

    def hold(self, direction=BOTH, *, matching=b"", existing_only=False):
        """Keep traffic until `deliver` or `heal`. Requests reach the server even if their client has gone."""
        self._add_fault("hold", direction, matching, existing_only)

    @_on_proxy_thread
    def drop_next_reply(self, matching=b"", *, cut=True):
        """Once: let the next request with these bytes through, and lose what the server next sends back.

        The connection is then cut, or with `cut=False` stays open and deaf. Returns the lost bytes in a
        `concurrent.futures.Future`: check that they are not, say, NOSCRIPT from a script that never ran.
        """
        self._traps.append(trap := _Trap(matching, cut, concurrent.futures.Future()))
        trap.lost.set_running_or_notify_cancel()  # So that a waiter who gives up cannot cancel it.
        return trap.lost

    @_on_proxy_thread
    def deliver(self):
        """End every `hold`, and send on what was held. Other faults stay."""
        self._faults = [fault for fault in self._faults if fault.kind != "hold"]
        for link in list(self._links):
            link.flush()

    @_on_proxy_thread
    def heal(self, *, cut_damaged=True):
        """End every fault, send on what was held or delayed, and accept connections.

        Connections that lost bytes are cut, since TCP never goes on after a gap and replies would be
        mismatched. `cut_damaged=False` keeps them, to lose a message from a subscription that lives on.
        """
        self._faults.clear()
        self._traps.clear()
        for link in list(self._links):
            link.heal(cut_damaged)
        if not self._listener:
            self._listener = socket.create_server((HOST, self.port), backlog=1024)
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._accept)

    @_on_proxy_thread
    def _add_fault(self, kind, direction, matching, existing_only, seconds=0):
        newest = self.accepted if existing_only else math.inf
        self._faults.append(_Fault(kind, _DIRECTIONS[direction], matching, newest, seconds))

    def _matching(self, pattern):
        return [link for link in self._links if link.has_sent(pattern)]

    def _accept(self):
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            while True:
                client, _ = self._listener.accept()
                self.accepted += 1
                self._links.add(_Link(self, client))

    async def _close_links(self):
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        for link in list(self._links):
            link.cut(BOTH)
        await asyncio.sleep(0)  # Transports close their sockets on the next turn.


_Fault = collections.namedtuple("_Fault", "kind directions matching newest_link seconds")
_Trap = collections.namedtuple("_Trap", "matching cut lost")


@dataclasses.dataclass(eq=False)
class _Stream(asyncio.Protocol):
    """One direction of a link: what is read from one socket, on its way to the other."""

    link: "_Link"
    direction: str
    queue: collections.deque = dataclasses.field(default_factory=collections.deque)  # Of (due time, bytes).
    source: asyncio.Transport | None = None
    timer: asyncio.TimerHandle | None = None
    ended: bool = False  # The sender has closed.
    shut: bool = False  # The receiver has been told so.
    damaged: bool = False  # Bytes were dropped.

    def connection_made(self, transport):
        self.source = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def data_received(self, data):
        self.link.receive(self, data)

    def eof_received(self):
        if not self.ended:
            self.ended = True
            self.link.receive(self, _CLOSE)
        return True

    def connection_lost(self, error):
        self.eof_received()

    def write(self, data):
        """Send to this stream's source, if it is still there."""
        if self.source and not self.source.is_closing():
            with contextlib.suppress(OSError):
                self.source.write(data) if data else self.source.write_eof()


class _Link:
    """One client's connection, and ours to the server on its behalf."""

    def __init__(self, proxy, client):
        self._proxy, self._loop, self._number = proxy, proxy._loop, proxy.accepted
        self.requests, self.replies = _Stream(self, REQUESTS), _Stream(self, REPLIES)
        self._sent = bytearray()
        self._search_from = {}
        self._trap = None
        self._connected = False
        self._connecting = self._loop.create_task(self._connect(client))

    def streams(self, direction):
        return [getattr(self, name) for name in _DIRECTIONS[direction]]

    def has_sent(self, pattern):
        found = self._sent.find(pattern, self._search_from.get(pattern, 0))
        self._search_from[pattern] = found if found >= 0 else max(0, len(self._sent) - len(pattern))
        return found >= 0

    def receive(self, stream, data):
        if stream is self.requests:
            self._sent += data
        elif data and self._trap:
            trap, self._trap = self._trap, None
            stream.damaged = True
            if trap.cut:
                self.cut(BOTH)
            trap.lost.set_result(data)
        if self._faults(stream, "swallow"):
            stream.damaged = True
        if not stream.damaged and not stream.shut:
            if stream is self.requests and data:
                self._arm_trap(len(data))
            delay = self._proxy.latency + sum(fault.seconds for fault in self._faults(stream, "delay"))
            stream.queue.append((self._loop.time() + delay, data))
        self.flush()

    def flush(self):
        if not self._connected:
            return
        for stream, back in (self.requests, self.replies), (self.replies, self.requests):
            while stream.queue and not self._faults(stream, "hold"):
                due, data = stream.queue[0]
                if due > self._loop.time():
                    if stream.timer:
                        stream.timer.cancel()
                    stream.timer = self._loop.call_at(due, self.flush)
                    break
                stream.queue.popleft()
                stream.shut = data == _CLOSE
                back.write(data)
        if all(stream.ended and not stream.queue for stream in self.streams(BOTH)):
            self._close()

    def cut(self, direction):
        for stream in self.streams(direction):
            stream.queue.clear()
            stream.shut = True
        if direction == BOTH:
            self._close()
        else:
            (self.replies if direction == REQUESTS else self.requests).write(_CLOSE)

    def heal(self, cut_damaged):
        self._trap = None
        damaged = [stream for stream in self.streams(BOTH) if stream.damaged]
        for stream in self.streams(BOTH):
            stream.queue = collections.deque((0, data) for _, data in stream.queue)
            stream.damaged = False
        self.flush()
        if any(cut_damaged or stream.ended for stream in damaged):
            self.cut(BOTH)

    async def _connect(self, client):
        await self._loop.connect_accepted_socket(lambda: self.requests, client)
        try:
            await self._loop.create_connection(lambda: self.replies, HOST, self._proxy.target)
        except OSError:
            self.replies.eof_received()
        self._connected = True
        if self not in self._proxy._links:  # It was cut meanwhile.
            self.cut(BOTH)
        self.flush()

    def _faults(self, stream, kind):
        return [
            fault
            for fault in self._proxy._faults
            if fault.kind == kind
            and stream.direction in fault.directions
            and self._number <= fault.newest_link
            and self.has_sent(fault.matching)
        ]

    def _arm_trap(self, fresh_bytes):
        for trap in self._proxy._traps:
            start = max(0, len(self._sent) - fresh_bytes - len(trap.matching) + 1)
            if not self._trap and self._sent.find(trap.matching, start) >= 0:
                self._proxy._traps.remove(trap)
                self._trap = trap
                return

    def _close(self):
        self._proxy._links.discard(self)
        for stream in self.streams(BOTH):
            if stream.source and self._connected:
                stream.source.abort()
