"""Real child processes that never outlive the test run.

    async def holder(url):                  # At module level. It runs in the child.
        children.send("holding")
        return await children.receive()

    async def test_something(spawn, redis_url):
        child = spawn(holder, redis_url)    # The fixture reaps it. Outside pytest: `with Child(...)`.
        assert await child.receive() == "holding"
        child.send("bye")                   # Or child.kill(), .suspend(), .resume(), .terminate().
        assert await child.result() == "bye"

Arguments, messages and results are JSON. What the child prints goes to `child.stderr`, which failures show.
"""

import asyncio
import collections
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.support.waiting import PATIENCE, eventually


class Process:
    """A command that dies with this process, even if this process gets SIGKILL. Options go to `Popen`."""

    def __init__(self, command, **options):
        # The guard leads a process group, and kills it when the pipe from us closes. It ignores the
        # SIGHUP that the kernel sends to an orphaned group with a stopped member.
        script = "trap '' HUP; read _; kill -KILL 0"
        self._guard = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, process_group=0)
        try:
            self.popen = subprocess.Popen(command, process_group=self._guard.pid, **options)
        except BaseException:
            self._guard.communicate()
            raise
        self.pid = self.popen.pid

    @property
    def alive(self):
        return self.popen.poll() is None

    def kill(self):
        """SIGKILL it and whatever it started, and wait until it is gone. Safe to repeat."""
        self.popen.kill()
        self._guard.stdin.close()
        self._guard.wait()
        self.popen.wait()

    def terminate(self):
        """Send SIGTERM, without waiting."""
        self.popen.terminate()

    def suspend(self):
        """SIGSTOP it, and wait until it stands still."""
        assert self.alive, "Cannot suspend a process that has ended."
        self.popen.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self):
        """Send SIGCONT."""
        self.popen.send_signal(signal.SIGCONT)


class Child(Process):
    """`asyncio.run(function(*args, **kwargs))` in a new Python process, started at once."""

    def __init__(self, function, /, *args, **kwargs):
        self._name = function.__name__
        module = sys.modules[function.__module__].__spec__.name  # The real name, also under `python -m`.
        call = json.dumps([module, self._name, args, kwargs])
        descriptor, self._log = tempfile.mkstemp(prefix="keyedlock-child-")
        with open(descriptor, "wb") as log:
            super().__init__(
                [sys.executable, "-uWerror", "-c", f"import {__name__} as children; children._main()"],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self._inbox = _Inbox(self.popen.stdout)
        self.send(call)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self._inbox.reader.join()
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.close()
        os.unlink(self._log)

    @property
    def stderr(self):
        """All that the child has printed so far, on either stream."""
        return Path(self._log).read_text(errors="replace")

    def send(self, message):
        """Send a message for the child's `receive()`."""
        try:
            _write(self.popen.stdin, {"message": message})
        except BrokenPipeError:
            raise self._failure("has ended") from None

    async def receive(self, timeout=PATIENCE):
        """Return the child's next message; fail if it ends or stays silent."""
        await self._wait(self._inbox.ready, timeout, "sent nothing")
        if not self._inbox.messages:
            raise self._failure("ended without another message")
        return self._inbox.messages.popleft()

    def drain(self):
        """Return the unread messages. After `await exit_code()`, that is all that the child ever sent."""
        return [self._inbox.messages.popleft() for _ in range(len(self._inbox.messages))]

    async def exit_code(self, timeout=PATIENCE):
        """Wait for the child to end, and return its exit code (minus the signal's number if one ended it)."""
        await self._wait(lambda: not self.alive and not self._inbox.reader.is_alive(), timeout, "did not end")
        return self.popen.returncode

    async def result(self, timeout=PATIENCE):
        """Wait for the child to end, and return what its function returned; fail unless it ended well."""
        if code := await self.exit_code(timeout):
            raise self._failure(f"ended with code {code}")
        return self._inbox.result

    async def _wait(self, predicate, timeout, complaint):
        try:
            await eventually(predicate, timeout, interval=0.002)
        except AssertionError:
            raise self._failure(f"{complaint} within {timeout} s") from None

    def _failure(self, complaint):
        return AssertionError(f"Child {self._name} (pid {self.pid}) {complaint}. Its stderr:\n{self.stderr}")


async def start_together(*children):
    """Wait until each child has sent "ready", and then send them all "go"."""
    for child in children:
        assert await child.receive() == "ready"
    for child in children:
        child.send("go")


async def run_together(*children):
    """Do as `start_together`, and return the children's results."""
    await start_together(*children)
    return [await child.result() for child in children]


def send(message):
    """In the child: send a message for the parent's `child.receive()`."""
    _write(_to_parent, {"message": message})


async def receive():
    """In the child: wait for the parent's next message, for as long as it takes."""
    await eventually(lambda: _from_parent.messages, timeout=None, interval=0.002)
    return _from_parent.messages.popleft()


class _Inbox:
    """Reads JSON lines on a thread, so that the writer is never held up by a full pipe."""

    def __init__(self, pipe):
        self.messages = collections.deque()
        self.result = None
        self.reader = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self.reader.start()

    def ready(self):
        return self.messages or not self.reader.is_alive()

    def _read(self, pipe):
        with pipe:
            for line in pipe:
                if not line.endswith(b"\n"):  # The writer was killed in the middle of it.
                    return
                match json.loads(line):
                    case {"message": message}:
                        self.messages.append(message)
                    case {"result": result}:
                        self.result = result


def _write(pipe, record):
    pipe.write(json.dumps(record).encode() + b"\n")
    pipe.flush()


def _main():
    global _from_parent, _to_parent
    _from_parent = _Inbox(os.fdopen(os.dup(0), "rb"))
    with os.fdopen(os.dup(1), "wb") as _to_parent:
        os.dup2(2, 1)  # A stray print must not land among the messages.
        module, name, args, kwargs = json.loads(asyncio.run(receive()))
        function = getattr(importlib.import_module(module), name)
        _write(_to_parent, {"result": asyncio.run(function(*args, **kwargs))})
