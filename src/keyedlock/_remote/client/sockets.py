"""Letting a client library connect without the loop's executor, which the application may have filled."""

import asyncio
import contextlib
import functools
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, Protocol, TypeVar

from keyedlock._loop.threads import start_thread, unpatched

T = TypeVar("T")


class SocketObserver(Protocol):
    def on_progress(self) -> None:
        """A wait of the code that connects has ended."""

    def on_transport(self, transport: asyncio.Transport) -> None:
        """That code has opened a transport."""

    def on_data(self, feed: Callable[[bytes], None], data: bytes) -> None:
        """Data has arrived for that code's stream. Pass it on by calling `feed`."""


async def call_in_thread(function: Callable[[], T], name: str) -> T:
    """Return what `function` does, on a thread of its own."""
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def report(settle: Callable[[Any], None], outcome: object) -> None:
        if not result.done():
            settle(outcome)

    def call() -> None:
        try:
            settle = functools.partial(report, result.set_result, function())
        except Exception as error:
            settle = functools.partial(report, result.set_exception, error)
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            loop.call_soon_threadsafe(settle)

    try:
        start_thread(call, name)
    except RuntimeError:  # Some Pythons refuse new threads once the main one has ended.
        call()
    return await result


async def resolve_host(host: str, port: int, **hints: int) -> Any:
    """Return what the loop's `getaddrinfo` would."""
    look_up = functools.partial(unpatched("socket", "getaddrinfo"), host, port, **hints)
    return await call_in_thread(look_up, "keyedlock-lookup")


@types.coroutine
def observe_connecting(
    connecting: Coroutine[Any, Any, T], observer: SocketObserver
) -> Generator[Any, Any, T]:
    """Await `connecting`, resolve its host names on threads of their own, and report on its sockets.

    asyncio takes no resolver, and connecting by number would have TLS verify the wrong name. So we stand in
    for the loop's methods, but only during each step of `connecting`, when nothing else runs on the loop.
    """
    loop = asyncio.get_running_loop()
    methods = {
        "getaddrinfo": resolve_host,
        "create_connection": functools.partial(_create, loop.create_connection, observer),
        "create_unix_connection": functools.partial(_create, loop.create_unix_connection, observer),
    }
    resume: Callable[[Any], Any] = connecting.send
    value = None
    while True:
        observer.on_progress()
        try:
            with _replaced(loop, methods):
                awaited = resume(value)
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            resume, value = connecting.send, (yield awaited)
        except BaseException as error:
            resume, value = connecting.throw, error


@contextlib.contextmanager
def _replaced(owner: object, methods: dict[str, Any]) -> Iterator[None]:
    # Not through `vars`, after which Python 3.11 is slower to read any attribute of the owner.
    earlier = {name: getattr(owner, name) for name in methods}
    for name, method in methods.items():
        setattr(owner, name, method)
    try:
        yield
    finally:
        for name, method in earlier.items():
            delattr(owner, name)
            if getattr(owner, name, None) != method:  # Somebody else had replaced it.
                setattr(owner, name, method)


async def _create(
    create: Any, observer: SocketObserver, protocol_factory: Callable[[], Any], *args: Any, **kwargs: Any
) -> Any:
    def make_protocol() -> Any:
        protocol: Any = protocol_factory()
        if issubclass(type(protocol), asyncio.StreamReaderProtocol):
            protocol.data_received = functools.partial(observer.on_data, protocol.data_received)
            # That made a cycle, whose collection would log the socket's error as never retrieved.
            if (closed := getattr(protocol, "_closed", None)) is not None:
                closed.add_done_callback(lambda closed: closed.cancelled() or closed.exception())
        return protocol

    transport, protocol = await create(make_protocol, *args, **kwargs)
    observer.on_transport(transport)
    return transport, protocol
