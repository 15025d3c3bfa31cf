"""Carrying every script call of one backend, over two connections to each master and one subscription."""

import asyncio
import contextvars
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

from keyedlock._api.errors import BackendUnavailable
from keyedlock._api.events import logger
from keyedlock._loop.per_loop import clock_of
from keyedlock._remote.client.timing import Timing
from keyedlock._remote.client.transport import Sender
from keyedlock.redis._connection.connection import Connection
from keyedlock.redis._connection.failures import ErrorReply
from keyedlock.redis._connection.scripts import Form, Script, ScriptCall, pack_command, redis_key
from keyedlock.redis._connection.server import Node, Server
from keyedlock.redis._connection.settings import ServerSettings

_PROBE = Script(__package__, "probe")
_ASKING = pack_command("ASKING")
_MAX_RESENDS = 8
# Write as soon as this many bytes are ready, so that Redis works on them while we encode the rest.
_ENOUGH_TO_WRITE = 4096
# Seconds. A store's calls can be large, and no lease depends on them, so a short lease must not shorten their
# timeout.
_LEAST_STORE_TIMEOUT = 1.0


class Subscriber:
    """One connection for all channels, for as long as there is any. See `Transport.subscribe`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, server: Server, timing: Timing) -> None:
        self.node: Node = None
        self.connection: Connection | None = None
        self._loop = loop
        self._server = server
        self._timing = timing
        self._channels: dict[str, dict[Callable[[str], None], Callable[[], None]]] = {}
        self._live: set[Callable[[str], None]] = set()
        self._task: asyncio.Task[None] | None = None
        self._failures = 0

    def subscribe(self, channel: str, on_message: Callable[[str], None], on_live: Callable[[], None]) -> None:
        listeners = self._channels.setdefault(channel, {})
        if on_message not in listeners:
            listeners[on_message] = on_live
            self._send_subscribe(channel)
        if self._task is None or self._task.done():
            # Not `create_task`: an eager task factory would start connecting inside the caller's `enter`.
            self._task = asyncio.Task(
                self._run(), loop=self._loop, name="keyedlock-redis-listener", context=contextvars.Context()
            )

    def unsubscribe(self, channel: str, on_message: Callable[[str], None]) -> None:
        self._live.discard(on_message)
        listeners = self._channels.get(channel, {})
        if listeners.pop(on_message, None) is None or listeners:
            return
        del self._channels[channel]
        if not self._channels and self._task is not None:
            self._task.cancel()
            self._task = None
            self._disconnect()
        elif self.connection is not None:
            self.connection.send(pack_command("UNSUBSCRIBE", channel), [self._on_unsubscribed])

    async def aclose(self) -> None:
        self._channels.clear()
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while True:
            self.node = self._server.routes.any_node
            try:
                self.connection = connection = await self._server.connect(
                    self.node, self._timing.attempt_timeout, self._on_message
                )
                await self._listen(connection)
            except Exception as error:
                logger.debug("The subscription failed: %s.", self._server.translate(error))
            self._disconnect()
            # Its shards stay, as their connection may be sound, and a new one could take much of a lease.
            self._server.routes.pass_over(self.node)
            self._failures += 1
            await asyncio.sleep(self._timing.backoff(self._failures))

    async def _listen(self, connection: Connection) -> None:
        while connection.failure is None:
            # Subscribe again as a heartbeat, because a half-open connection would otherwise stay silent for
            # ever.
            for channel in self._channels:
                self._send_subscribe(channel)
            await asyncio.wait([connection.ended], timeout=self._timing.renew_after)

    def _disconnect(self) -> None:
        connection, self.connection = self.connection, None
        self._live.clear()
        if connection is not None:
            connection.abort(ConnectionError("the subscription has ended"))

    def _send_subscribe(self, channel: str) -> None:
        if self.connection is not None:
            on_reply = functools.partial(self._on_subscribed, channel)
            self.connection.send(pack_command("SUBSCRIBE", channel), [on_reply])

    def _on_subscribed(self, channel: str, reply: Any) -> None:
        if isinstance(reply, Exception):
            logger.debug("Could not subscribe to %s: %s.", channel, self._server.translate(reply))
            return
        self._failures = 0
        for on_message, on_live in list(self._channels.get(channel, {}).items()):
            if on_message not in self._live:
                self._live.add(on_message)
                on_live()

    def _on_unsubscribed(self, reply: Any) -> None:
        if isinstance(reply, ErrorReply) and self.connection is not None:
            self.connection.retire()  # The user may not run UNSUBSCRIBE, so drop the channel by reconnecting.

    def _on_message(self, channel: bytes, message: bytes) -> None:
        for on_message in list(self._channels.get(channel.decode("latin-1"), ())):
            on_message(message.decode("ascii", "replace"))


class _Pipeline:
    """The connection to one node for one kind of sender, and the requests that wait for it."""

    def __init__(self, node: Node, renews_leases: bool, timeout: float) -> None:
        self.node = node
        self.renews_leases = renews_leases
        self.answered_at = -math.inf
        self.waiting: list[_Request] = []
        self.connection: Connection | None = None
        self.opening: asyncio.Task[Connection] | None = None
        self.timeouts = 0
        # A WAIT holds up the renewals behind it, so there is one at a time, and few while replicas lag.
        self.next_wait_at = -math.inf
        self.source_sent_at: dict[tuple[Script, Form], float] = {}
        self._timeout = timeout

    @property
    def timeout(self) -> float:
        """The timeout grows with each one in a row, because the link may only be slow."""
        return self._timeout * min(max(self.timeouts, 1), 3)

    def on_waited(self, expected: int, reply: Any) -> None:
        if not isinstance(reply, int) or reply >= expected:
            self.next_wait_at = -math.inf

    def retire(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.retire()


class _Request:
    """One request of a sender, through any redirections."""

    __slots__ = (
        "call",
        "connection",
        "form",
        "has_met_noscript",
        "is_asking",
        "pipeline",
        "resends",
        "sender",
        "sent_at",
        "with_source",
    )

    pipeline: _Pipeline
    connection: Connection
    sent_at: float

    def __init__(self, sender: Sender, form: Form) -> None:
        self.sender = sender
        self.form = form
        self.call: ScriptCall | None = None
        self.is_asking = self.with_source = self.has_met_noscript = False
        self.resends = 0


class RedisTransport:
    """See `Transport`. All the requests of one turn of the loop are pipelined together.

    Leases have connections of their own, so that a renewal never waits behind a large command.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        settings: ServerSettings,
        prefix: str,
        timing: Timing,
        *,
        is_read_only: bool = False,
    ) -> None:
        self.server = Server(loop, settings, timing, self._on_new_master, is_read_only=is_read_only)
        self._routes = self.server.routes
        self._loop = loop
        self._clock = clock_of(loop)
        self._prefix = prefix
        self._timing = timing
        self._form: Form = "read-only" if is_read_only else "usual"
        self._pipelines: dict[tuple[Node, bool], _Pipeline] = {}
        self._to_flush: list[_Pipeline] = []
        self._is_flush_due = False
        self._context = contextvars.Context()
        self._subscriber = Subscriber(loop, self.server, timing)
        self.on_cut: Callable[[], None] = lambda: None
        self._is_closed = False
        self._next_entry_reconnect = 0.0

    def submit(self, sender: Sender) -> None:
        self._dispatch(_Request(sender, self._form), self._routes.node_for(sender.shard))

    def send_now(self) -> None:
        pipelines, self._to_flush = self._to_flush, []
        for pipeline in pipelines:
            self._write(pipeline)

    def probe(self, shard: int) -> ScriptCall:
        return ScriptCall(_PROBE, (redis_key(self._prefix, shard, "kept"),), ())

    def server_of(self, shard: int) -> Hashable:
        return self._routes.last_owner(shard)

    def describe_silence(self, sender: Sender, seconds: float) -> str | None:
        pipeline = self._pipeline(self._routes.node_for(sender.shard), sender.renews_a_lease)
        if pipeline.opening is not None:
            is_silent = self.server.is_slow_to_connect(seconds)
        else:
            is_silent = pipeline.connection is not None and pipeline.connection.watchdog.is_silent_for(
                seconds
            )
        return f"{self.server.name} does not answer" if is_silent else None

    def subscribe(self, channel: str, on_message: Callable[[str], None], on_live: Callable[[], None]) -> None:
        if not self._is_closed:
            self._subscriber.subscribe(channel, on_message, on_live)

    def unsubscribe(self, channel: str, on_message: Callable[[str], None]) -> None:
        self._subscriber.unsubscribe(channel, on_message)

    async def aclose(self) -> None:
        self._is_closed = True
        await self._subscriber.aclose()
        if openings := [
            pipeline.opening for pipeline in self._pipelines.values() if pipeline.opening is not None
        ]:
            for opening in openings:
                opening.cancel()
            await asyncio.wait(openings)
        await self.server.aclose()

    def _on_reply(self, request: _Request, reply: Any) -> None:
        if self._is_closed:
            return
        if not isinstance(reply, Exception):
            request.pipeline.timeouts, request.pipeline.answered_at = 0, request.sent_at
            if self._routes.is_cluster and not request.is_asking:
                self._routes.assign(request.sender.shard, request.pipeline.node)
            request.sender.on_reply(reply, request.sent_at, self._clock())
            if request.connection.is_idle and not self._is_flush_due:
                # The tasks that this woke run first, so what they ask for goes out in that same turn.
                self._is_flush_due = True
                request.connection.call_before_reading(self._flush)
        elif not (isinstance(reply, ErrorReply) and self._send_again(request, reply)):
            self._fail(request, reply)

    def _pipeline(self, node: Node, renews_a_lease: bool) -> _Pipeline:
        pipeline = self._pipelines.get((node, renews_a_lease))
        if pipeline is None:
            timeout = max(self._timing.attempt_timeout, 0 if renews_a_lease else _LEAST_STORE_TIMEOUT)
            pipeline = self._pipelines[node, renews_a_lease] = _Pipeline(node, renews_a_lease, timeout)
        return pipeline

    def _dispatch(self, request: _Request, node: Node) -> None:
        pipeline = request.pipeline = self._pipeline(node, request.sender.renews_a_lease)
        if not pipeline.waiting:
            self._to_flush.append(pipeline)
        pipeline.waiting.append(request)
        if not self._is_flush_due and not self._loop.is_closed():
            self._is_flush_due = True
            self._loop.call_soon(self._flush, context=self._context)

    def _flush(self) -> None:
        self._is_flush_due = False
        self.send_now()

    def _write(self, pipeline: _Pipeline) -> None:
        connection = pipeline.connection
        if self._is_closed or pipeline.opening is not None or not pipeline.waiting:
            return
        if connection is None or connection.failure is not None:
            self._open(pipeline)
            return
        requests, pipeline.waiting = pipeline.waiting, []
        commands: list[bytes] = []
        callbacks: list[Callable[[Any], None]] = []
        size = 0
        for request in requests:
            if request.call is None:
                request.sent_at = self._clock()
                request.call = request.sender.take_request(request.sent_at)
                if request.call is None:
                    continue
            if (count := request.call.replicas_to_await) and request.sent_at >= pipeline.next_wait_at:
                pipeline.next_wait_at = request.sent_at + self._timing.lease
                commands.append(pack_command("WAIT", str(count), "10"))
                callbacks.append(functools.partial(pipeline.on_waited, count))
            if request.is_asking:
                commands.append(_ASKING)
                callbacks.append(_ignore)
            commands.append(request.call.pack(request.form, with_source=request.with_source))
            callbacks.append(functools.partial(self._on_reply, request))
            request.connection = connection
            size += len(commands[-1])
            if size >= _ENOUGH_TO_WRITE:
                connection.send(b"".join(commands), callbacks)
                commands, callbacks, size = [], [], 0
        if commands:
            connection.send(b"".join(commands), callbacks)

    def _open(self, pipeline: _Pipeline) -> None:
        if pipeline.connection is not None and isinstance(pipeline.connection.failure, TimeoutError):
            pipeline.timeouts += 1
        pipeline.connection = None
        # Not `create_task`: an eager task factory would call back before the task is noted.
        pipeline.opening = asyncio.Task(
            self.server.connect(pipeline.node, pipeline.timeout), loop=self._loop, name="keyedlock-redis"
        )
        pipeline.opening.add_done_callback(lambda opening: self._on_opened(pipeline, opening))

    def _on_opened(self, pipeline: _Pipeline, opening: asyncio.Task[Connection]) -> None:
        pipeline.opening = None
        # `asyncio.run` cancels every task as it ends. Releases must still be sent, so a cancelled connect is
        # retried.
        error = None if opening.cancelled() else opening.exception()
        if isinstance(error, Exception):
            pipeline.timeouts += isinstance(error, TimeoutError)
            requests, pipeline.waiting = pipeline.waiting, []
            for request in requests:
                self._fail(request, error)
        elif error is None:
            connection = pipeline.connection = None if opening.cancelled() else opening.result()
            if connection is not None and pipeline.renews_leases:
                connection.ended.add_done_callback(lambda _: self._reconnect(pipeline, connection))
            self._write(pipeline)

    def _reconnect(self, pipeline: _Pipeline, ended: Connection) -> None:
        """Reconnect ahead of the next renewal, because on a busy loop connecting takes much of a lease."""
        is_in_use, pipeline.answered_at = self._clock() - pipeline.answered_at < self._timing.lease, -math.inf
        if is_in_use and pipeline.connection is ended and pipeline.opening is None and not self._is_closed:
            self._open(pipeline)
        if is_in_use and not self._is_closed:
            self.on_cut()

    def _send_again(self, request: _Request, reply: ErrorReply) -> bool:
        """Resend a call that did not run, if the error says how: with source, in full form or elsewhere."""
        code, node = reply.code, request.pipeline.node
        request.resends += 1
        if request.resends > _MAX_RESENDS:
            return False
        if code == "NOSCRIPT":
            self._supply_script(request)
        elif code == "OOM" and request.form == "usual":
            request.form, request.with_source = "full", False
        elif code in ("MOVED", "ASK"):
            node = self._routes.redirection(reply, self.server.host_of(node))
            request.is_asking = code == "ASK"
            if code == "MOVED":
                self._routes.assign(request.sender.shard, node)
        else:
            return False
        self._dispatch(request, node)
        self._write(request.pipeline)  # Now, as the next turn of a busy loop may be too late for a lease.
        return True

    def _supply_script(self, request: _Request) -> None:
        """Add the script's source to a request, unless another has sent it since this one left.

        All shards are refused together, and a busy Redis is slow to read a copy from each, with the renewals
        behind them. A request that is refused again sends its own, as the other's may have been turned away.
        """
        assert request.call is not None
        script, sent_at = (request.call.script, request.form), request.pipeline.source_sent_at
        request.with_source = request.has_met_noscript or sent_at.get(script, -math.inf) < request.sent_at
        request.has_met_noscript = True
        if request.with_source:
            sent_at[script] = self._clock()

    def _fail(self, request: _Request, error: Exception) -> None:
        if self._is_closed:
            return
        node, code = request.pipeline.node, error.code if isinstance(error, ErrorReply) else None
        failure = self.server.translate(error)
        # These three codes concern one migrating slot. The other outages concern the whole node.
        is_node_failing = isinstance(failure, BackendUnavailable) and code not in ("ASK", "MOVED", "TRYAGAIN")
        if is_node_failing or code is None:
            self._routes.mark_suspect(node)
        if code is not None and is_node_failing:
            self._retire_connections(node)  # After a failover, the same address may lead to the new master.
        elif code is None and node is not None and self._clock() >= self._next_entry_reconnect:
            # The node that we were redirected to is unreachable. After a failover, the user's own address may
            # lead to a server that knows better, so reconnect to that.
            self._next_entry_reconnect = self._clock() + self._timing.attempt_timeout
            self._retire_connections(None)
        request.sender.on_failure(failure)

    def _retire_connections(self, node: Node) -> None:
        for pipeline in self._pipelines.values():
            if pipeline.node == node:
                pipeline.retire()
        if self._subscriber.connection is not None and self._subscriber.node == node:
            self._subscriber.connection.retire()

    def _on_new_master(self) -> None:
        for connection in [
            *(pipeline.connection for pipeline in self._pipelines.values()),
            self._subscriber.connection,
        ]:
            if connection is not None:
                connection.abort(ConnectionError("Sentinel has replaced the master"))


def _ignore(reply: object) -> None:
    pass
