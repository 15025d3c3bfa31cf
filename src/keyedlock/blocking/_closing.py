"""Ending the threads' use of a backend."""

import asyncio

from keyedlock._api.capabilities import disconnect
from keyedlock._api.construction import check_backend
from keyedlock._api.protocols import Backend
from keyedlock._kernel.request import LoopState
from keyedlock._loop import overrides
from keyedlock.blocking._calls import ask
from keyedlock.blocking._portal import existing_portal


def close(backend: Backend) -> None:
    """Release what this process's threads hold on `backend`, and close the connections that they use.

    Their holds are lost and their waiters get `Closed`, so drain the primitives first. A later call connects
    again. Async code that uses the same backend is not affected.
    """
    if backend is None:
        raise TypeError("blocking.close needs a backend, not None.")
    check_backend("blocking.close", backend)
    if asyncio._get_running_loop() is not None:
        raise RuntimeError(
            "blocking.close would block this thread's running event loop. Call it through asyncio.to_thread."
        )
    if existing_portal() is not None:
        ask("blocking.close", lambda: _close_on_this_loop(backend))


async def _close_on_this_loop(backend: Backend) -> None:
    ended = [dependent.discard() for dependent in overrides.dependents_of(backend)]
    keyspaces = [state.keyspace for state in ended if isinstance(state, LoopState)]
    # This also lets the waiters that were just woken finish, or one of them could connect again.
    await asyncio.gather(asyncio.sleep(0), *(keyspace.flush() for keyspace in keyspaces))
    await disconnect(backend)
    for keyspace in keyspaces:  # This reaches the backend that a wrapper has inside.
        await disconnect(keyspace)
