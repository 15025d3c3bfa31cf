"""Opening a socket without the loop's executor, which the application may have filled."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any

from keyedlock._loop.threads import start_thread, unpatched


async def resolve_host(host: str, port: int) -> list[Any]:
    """Return what `getaddrinfo` does for TCP. A name is resolved on a thread of its own."""
    getaddrinfo = unpatched("socket", "getaddrinfo")
    with contextlib.suppress(socket.gaierror):
        return list(getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST))
    loop = asyncio.get_running_loop()
    found: asyncio.Future[list[Any]] = loop.create_future()

    def report(outcome: list[Any] | Exception) -> None:
        if not found.done():
            found.set_exception(outcome) if isinstance(outcome, Exception) else found.set_result(outcome)

    def resolve() -> None:
        try:
            outcome = getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except Exception as error:
            outcome = error
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            loop.call_soon_threadsafe(report, outcome)

    try:
        start_thread(resolve, "keyedlock-lookup")
    except RuntimeError:  # Some Pythons refuse new threads once the main one has ended.
        resolve()
    return await found


async def open_tcp(host: str, port: int, on_progress: Callable[[], None]) -> socket.socket:
    """Return a socket that is connected to the first of the host's addresses that accepts."""
    failure = OSError(f"{host} has no address")
    for family, _, _, _, address in await resolve_host(host, port):
        on_progress()
        try:
            connected = await open_socket(family, address)
        except OSError as error:
            failure = error
        else:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connected
    raise failure


async def open_socket(family: int, address: Any) -> socket.socket:
    opened = socket.socket(family, socket.SOCK_STREAM)
    try:
        opened.setblocking(False)
        await asyncio.get_running_loop().sock_connect(opened, address)
    except BaseException:
        opened.close()
        raise
    return opened
