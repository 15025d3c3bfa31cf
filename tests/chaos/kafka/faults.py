"""What goes wrong. Each fault hits every group at once, and has been undone when it returns."""

import asyncio
import contextlib
import signal
from dataclasses import dataclass
from pathlib import Path
from random import Random

from tests.chaos.kafka.fleet import Group, RestartableBroker
from tests.chaos.kafka.member import OUTAGE, SESSION_SECONDS


@dataclass
class Scene:
    broker: RestartableBroker
    groups: list[Group]
    folder: Path
    random: Random

    async def to_one_of_each_group(self, hit):
        async with asyncio.TaskGroup() as tasks:
            for group in self.groups:
                tasks.create_task(hit(group, self.random.choice(group.seats)))

    def about_a_session(self):
        """Return a time after which a silent member may or may not have been dropped."""
        return self.random.uniform(0.5, 1.3) * SESSION_SECONDS


async def _until_replaced(group, seat):
    await group.until_working([each for each in group.seats if each is not seat])
    await asyncio.sleep(1)  # Time for a stale member to give itself away.


def _hindering(begin, end, *, until_replaced):
    async def fault(scene):
        seconds = scene.about_a_session()

        async def hit(group, seat):
            begin(seat)
            await (_until_replaced(group, seat) if until_replaced else asyncio.sleep(seconds))
            end(seat)

        await scene.to_one_of_each_group(hit)

    return fault


def _stop(seat):
    seat.child.popen.send_signal(signal.SIGUSR1)


def _resume(seat):
    seat.child.resume()


def _swallow(seat):
    seat.proxy.swallow()


def _hold(seat):
    """Its heartbeats and commits all arrive in the end, late."""
    seat.proxy.hold()


def _refuse(seat):
    seat.proxy.refuse()
    seat.proxy.cut()


def _heal(seat):
    seat.proxy.heal()


async def _kill(scene):
    async def hit(group, seat):
        group.kill(seat)
        group.start(seat)

    await scene.to_one_of_each_group(hit)


async def _replace(scene):
    async def hit(group, seat):
        await group.dismiss(seat)
        group.start(seat)

    await scene.to_one_of_each_group(hit)


async def _freeze_broker(scene):
    scene.broker.process.suspend()
    await asyncio.sleep(scene.about_a_session() + SESSION_SECONDS / 2)
    scene.broker.process.resume()


async def _restart_broker(scene):
    seats = [seat for group in scene.groups for seat in group.seats]
    scene.broker.process.kill()
    for seat in seats:
        _refuse(seat)  # As the broker's own port does.
    await scene.broker.start_again()
    for seat in seats:
        _heal(seat)


@contextlib.contextmanager
def _downstream_away(scene):
    (scene.folder / OUTAGE).touch()
    yield
    (scene.folder / OUTAGE).unlink()


async def _outage(scene):
    with _downstream_away(scene):
        await asyncio.sleep(scene.about_a_session())


async def _replace_in_an_outage(scene):
    """Every key is being retried with no limit, which must hold up neither `aclose` nor the rebalance."""
    with _downstream_away(scene):
        await asyncio.sleep(2)
        await _replace(scene)
        for group in scene.groups:
            await group.until_working(group.seats)


async def _cut_off_in_an_outage(scene):
    """What the stale member has to hold back is retries."""
    with _downstream_away(scene):
        await FAULTS["cut_off"](scene)


FAULTS = {
    "kill": _kill,
    "stop": _hindering(_stop, _resume, until_replaced=True),
    "cut_off": _hindering(_swallow, _heal, until_replaced=True),
    "freeze_broker": _freeze_broker,
    "restart_broker": _restart_broker,
    "replace_in_an_outage": _replace_in_an_outage,
    "hold_traffic": _hindering(_hold, _heal, until_replaced=True),
    "outage": _outage,
    "refuse": _hindering(_refuse, _heal, until_replaced=True),
    "stop_briefly": _hindering(_stop, _resume, until_replaced=False),
    "cut_off_briefly": _hindering(_swallow, _heal, until_replaced=False),
    "hold_traffic_briefly": _hindering(_hold, _heal, until_replaced=False),
    "cut_off_in_an_outage": _cut_off_in_an_outage,
    "replace": _replace,
}


def deal(count, kinds, random):
    """Name `count` faults: the kinds in turn, so that a short run has the first of them, shuffled."""
    return random.sample([kinds[number % len(kinds)] for number in range(count)], count)
