"""What a run leaves on disk: a file of JSON lines per worker, and one from whoever caused the faults.

A line is `[kind, time, id, details]`. Each is one unbuffered write, so it survives SIGKILL. Times are
`time.monotonic()`, which all the processes of one machine share.
"""

import json
import math
import os
import time
from dataclasses import dataclass, field


class Recorder:
    def __init__(self, path):
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(self, kind, number=None, /, *, at=None, **details):
        line = json.dumps([kind, at or time.monotonic(), number, details], separators=(",", ":"))
        os.write(self._file, f"{line}\n".encode())

    def close(self):
        os.close(self._file)


@dataclass(slots=True)
class Request:
    """One request. Each time was read on the side of its event that makes it a safe bound."""

    worker: str
    name: str
    key: str
    asked: float  # Before the library heard of it.
    loop: str | None = None  # Its event loop, unless that is its worker's main one.
    weight: int = 1
    cost: int = 1
    priority: int = 0
    timeout: float | None = None
    job: str | None = None  # The id of a claim's job, or of a pool's.
    line: str | None = None  # A command's key.
    is_last: bool = False  # Whether it tries its key after all other work has ended.
    queued: float | None = None  # After the server had confirmed its place. For a command, its enqueue.
    admitted: float | None = None  # After its admission.
    token: int | None = None
    is_fallback: bool = False  # Whether its process's fallback admitted it.
    live_until: float | None = None  # Before `hold.lost` was last seen to be false.
    lost: float | None = None  # After it was lost.
    ended: float | None = None  # After the library had let go of it.
    outcome: str | None = None
    value: object = None  # A result, the job that had a claim, or whether a fence took a write.


@dataclass(slots=True)
class Run:
    """One call of a command's handler, or of a pool's job."""

    worker: str
    command: str
    token: int
    began: float
    ended: float | None = None
    ending: str | None = None  # "complete", "failed" or "interrupted"


@dataclass(slots=True)
class Audit:
    """What a reservoir had left after one task alone had spent from it, beside what it should have had."""

    worker: str
    key: str
    began: float
    ended: float
    found: str  # "less", "exact" or "more"
    name: str = "budget"


@dataclass(slots=True)
class Fault:
    kind: str
    began: float
    ended: float
    worker: str | None = None  # Otherwise it hit them all.
    hinders: bool = True  # Whether it can keep a worker from the server for as long as it lasts.
    hinders_stores: bool = False  # Whether it can do that to claims and commands, which queues do not feel.
    slows: bool = False  # Whether a worker must ride it out, but may be late to hear of a grant.
    is_stall: bool = False  # Whether it holds up the worker itself, and leaves its connections whole.
    is_unanswered: bool = False  # Whether connections are accepted, and get no answer.
    is_counted: bool = True  # Otherwise it is a part of another.
    lost_data_at: float | None = None  # Before Redis first went on without writes made since `began`.
    change: str | None = None  # "restart", "promotion" or "move", after which Redis may pause its grants.
    old_master_lives: bool = False  # Whether it takes writes for a while after the promotion.


@dataclass
class History:
    requests: list[Request] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    audits: list[Audit] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    stalls: list[Fault] = field(default_factory=list)  # Of a loop, a link or the line for turns.
    turns: dict[str, list] = field(default_factory=dict)  # By worker: when a turn ended, and what it took.
    round_trips: dict[str, float] = field(default_factory=dict)  # The latency that each worker was given.
    first_asked: dict[str, float] = field(default_factory=dict)  # By worker, which connects on first use.
    returned: dict[tuple, list[float]] = field(default_factory=dict)  # Grants, by worker, name and key.
    released: set[str] = field(default_factory=set)  # The workers that run the previous release.
    has_replicas: bool = False  # Whether Redis replicates.
    lessons: int = 0  # Calls of `back_off` and `observe`.
    killed: dict[str, float] = field(default_factory=dict)
    writes: list[tuple] = field(default_factory=list)  # Accepted by SQLite, in order: key, token, value.
    complaints: list[tuple[str, str]] = field(default_factory=list)  # What was left over, or crashed.
    ended: float = math.inf


def read_history(folder):
    history = History()
    for path in sorted(folder.glob("*.history")):
        with path.open() as lines:
            _read(history, path.stem, (json.loads(line) for line in lines if line.endswith("\n")))
    return history


def _read(history, worker, records):
    unfinished = {}
    for kind, at, number, details in records:
        match kind:
            case "ask":
                unfinished[number] = Request(worker, asked=at, **details)
                history.requests.append(unfinished[number])
                history.first_asked.setdefault(worker, at)
            case "queued" | "admitted" | "live_until" | "lost" | "ended":
                request = unfinished.pop(number) if kind == "ended" else unfinished[number]
                for name, value in {kind: at, **details}.items():
                    setattr(request, name, value)
            case "run":
                unfinished[number] = Run(worker, began=at, **details)
                history.runs.append(unfinished[number])
            case "ran":
                run = unfinished.pop(number)
                run.ended, run.ending = at, details["ending"]
            case "audit":
                history.audits.append(Audit(worker, ended=at, **details))
            case "stall" | "silence":
                history.stalls.append(Fault(kind, details["began"], at, worker, is_stall=kind == "stall"))
            case "long line":
                history.stalls.append(Fault(kind, details["began"], at, is_unanswered=True))
            case "long transaction":
                history.stalls.append(Fault(kind, details["began"], at, worker, is_unanswered=True))
            case "turn":
                history.turns.setdefault(worker, []).append((at, at - details["began"]))
            case "fault":
                history.faults.append(Fault(ended=at, **details))
            case "started":
                history.round_trips[worker] = details["round_trip"]
                if details["is_released"]:
                    history.released.add(worker)
            case "returned":
                history.returned.setdefault((worker, details["name"], details["key"]), []).append(at)
            case "lesson":
                history.lessons += 1
            case "killed":
                history.killed[details["worker"]] = at
            case "complaint":
                history.complaints.append((details["check"], f"{worker}: {details['text']}"))
            case "end":
                history.ended, history.has_replicas = at, details["has_replicas"]
                history.writes = [tuple(write) for write in details["writes"]]
            case _:
                raise ValueError(f"Unknown record {kind!r} from {worker}.")
