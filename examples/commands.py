"""Two replicas share a queue of commands. One is killed in the middle of one, and every result arrives.

python examples/commands.py redis://localhost:6379/0
"""

import asyncio
import sys
import uuid

from keyedlock.commands import Command, CommandQueue
from keyedlock.redis import RedisBackend

PAGES = 8
# How long a dead replica keeps its commands from the others. The default is 15 seconds.
LEASE = 2


async def replica(url: str, prefix: str, name: str) -> None:
    async with RedisBackend(url, prefix=prefix, lease=LEASE) as backend:
        queue = CommandQueue(name="pages", backend=backend)

        @queue.handler("render")
        async def render(command: Command) -> str:
            print(f"{name} is rendering page {command.params['page']}", flush=True)
            await asyncio.sleep(60 if name == "slow" else 0.1)
            return f"page {command.params['page']}: rendered by {name}, attempt {command.attempt}"

        await queue.serve(concurrency=2)


async def main(url: str) -> None:
    prefix = f"example-{uuid.uuid4().hex[:8]}"
    replicas = []

    async def start_replica(name: str) -> None:
        process = await asyncio.create_subprocess_exec(
            sys.executable, __file__, url, prefix, name, stdout=asyncio.subprocess.PIPE
        )
        replicas.append(process)
        assert process.stdout is not None
        print((await process.stdout.readline()).decode(), end="")

    async with RedisBackend(url, prefix=prefix, lease=LEASE) as backend:
        queue = CommandQueue(name="pages", backend=backend, retention=60)
        ids = [await queue.enqueue("render", {"page": page}) for page in range(1, PAGES + 1)]
        try:
            await start_replica("slow")
            await start_replica("quick")
            replicas[0].kill()
            print("slow was killed")
            results = [await queue.result(command_id, timeout=50) for command_id in ids]
        finally:
            for process in replicas:
                if process.returncode is None:
                    process.kill()
                await process.communicate()
    print(*results, f"{len(results)} of {PAGES} results arrived", sep="\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [url]:
            asyncio.run(main(url))
        case [url, prefix, name]:
            asyncio.run(replica(url, prefix, name))
        case _:
            sys.exit(__doc__)
