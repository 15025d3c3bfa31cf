"""The kinds of event loop that tests run on, as parameters for anyio's pytest plugin."""

import asyncio
import sys

import pytest
import uvloop

from tests.support.clock import VirtualLoop


def _eager(make_loop):
    def make():
        loop = make_loop()
        loop.set_task_factory(asyncio.eager_task_factory)
        return loop

    return make


def _params(**factories):
    return [pytest.param(("asyncio", {"loop_factory": make}), id=name) for name, make in factories.items()]


REAL_LOOPS = _params(asyncio=asyncio.new_event_loop, uvloop=uvloop.new_event_loop)
VIRTUAL_LOOPS = _params(virtual=VirtualLoop)
if sys.version_info >= (3, 12):
    REAL_LOOPS += _params(eager=_eager(asyncio.new_event_loop))
    VIRTUAL_LOOPS += _params(virtual_eager=_eager(VirtualLoop))

on_every_loop = pytest.mark.parametrize("anyio_backend", REAL_LOOPS)
on_virtual_clock = pytest.mark.parametrize("anyio_backend", VIRTUAL_LOOPS)
