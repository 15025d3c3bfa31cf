"""What a worker's tasks do, through the public interface alone, and what they write down."""

import asyncio
import functools
from random import Random

from tests.chaos import rules
from tests.chaos.workload import allowances, holds, threads
from tests.chaos.workload.claims import Claims
from tests.chaos.workload.commands import Commands
from tests.chaos.workload.context import Context
from tests.chaos.workload.pools import Pool


class Workload:
    def __init__(self, name, seed, folder, recorder, backend, own_backends, db, *, has_commands, is_calm):
        self.context = Context(name, recorder, backend, own_backends)
        self._seed, self._folder, self._db, self._is_calm = seed, folder, db, is_calm
        self._claims = Claims(self.context, folder)
        self._pool = Pool(self.context)
        self._commands = [Commands(self.context)] if has_commands else []

    async def run(self):
        """Ask for things until the context says to stop."""
        loops = holds.calm_loops(self.context, self._folder) if self._is_calm else self._all_loops()
        async with asyncio.TaskGroup() as group:
            for index, loop in enumerate(loops):
                group.create_task(loop(Random(f"{self._seed} {self.context.name} {index}")))

    def _all_loops(self):
        loops = [*holds.loops(self.context, self._folder, self._db), *allowances.loops(self.context)]
        of_stores = self._claims.loops() + [loop for each in self._commands for loop in each.loops()]
        loops += of_stores + self._pool.loops()
        if not self.context.is_released:  # It serves one loop at a time.
            choices = [*holds.loops_for_any_thread(self.context), *of_stores]
            loops.append(functools.partial(threads.run_loops, self.context, choices))
        return loops

    async def serve(self):
        await asyncio.gather(self._claims.reap(), *(each.serve() for each in self._commands))

    async def try_every_key(self):
        await asyncio.gather(holds.try_every_key(self.context), self._claims.try_every_key())

    async def aclose(self):
        await self._pool.aclose()
        for each in self._commands:
            await each.aclose()
        if not self.context.is_released:
            await threads.in_a_thread(asyncio.run, self._touch_everything())

    async def _touch_everything(self):
        """An object keeps a closed loop's state until a new loop uses it. Nothing may be left after that."""
        for name in *holds.ON_ANY_THREAD, *rules.WITHIN.values():
            await self.context.primitive(name).status("0")
        for each in self._claims, *self._commands:
            await each.touch()
