"""Checking and completing the user's librdkafka settings."""

from collections.abc import Mapping
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, OFFSET_STORED

from keyedlock.kafka._clients.protocol import usable_seconds

_DEFAULTS = {
    # librdkafka's own default stops fetching for a second each time its queue is full.
    "fetch.queue.backoff.ms": 10,
    # While the partitions with a backlog are paused, a fetch for the quiet ones waits this long at the
    # broker, and none other can go out. At librdkafka's own 500, we would stand idle most of the time.
    "fetch.wait.max.ms": 50,
    # A tenth of its own default. Records queue up in the consumer anyway, where `max_pending` bounds them.
    "queued.min.messages": 10_000,
}
_REQUIRED = {
    "enable.auto.commit": False,
    # The only way to learn the position in a partition that has no record for us.
    "enable.partition.eof": True,
}
# Under the new protocol the broker sets it, and does not tell us. Its default is 45 s.
_UNKNOWN_SESSION_MS = 10_000
_MEMBERS_ONLY = {"error_cb", "stats_cb", "throttle_cb", "on_commit", "statistics.interval.ms"}
_RESET_OFFSETS = {
    **dict.fromkeys(["smallest", "earliest", "beginning"], OFFSET_BEGINNING),
    **dict.fromkeys(["largest", "latest", "end"], OFFSET_END),
}


class ConfluentSettings:
    """What we need to know of the settings, which a consumer does not show once it is made."""

    def __init__(self, kind: str, settings: Mapping[str, Any]) -> None:
        if not settings.get("group.id"):
            raise ValueError(f'{kind}: the settings need a "group.id", as offsets are committed to a group.')
        if str(settings.get("enable.auto.commit", False)).lower() not in ("false", "f", "0"):
            raise ValueError(
                f'{kind}: leave "enable.auto.commit" out of the settings, or set it to False. '
                "Auto-commit would commit records before they are handled, and a crash would lose them."
            )
        self.group = str(settings["group.id"])
        self.for_member = {**_DEFAULTS, **settings, **_REQUIRED}
        self.for_observer = {
            name: each for name, each in self.for_member.items() if name not in _MEMBERS_ONLY
        }
        # Errors only, or it would warn of each setting that is a consumer's.
        self.for_admin = {**self.for_observer, "log_level": 3}
        given = {**settings.get("default.topic.config", {}), **settings}

        def lowered(name: str, default: object = "") -> str:
            return str(given.get(name, default)).lower()

        strategy = lowered("partition.assignment.strategy")
        is_new_protocol = lowered("group.protocol") == "consumer"
        self.is_incremental = is_new_protocol or "cooperative" in strategy
        reset = lowered("auto.offset.reset", lowered("topic.auto.offset.reset", "latest"))
        self.start_without_commit: int = _RESET_OFFSETS.get(reset, OFFSET_STORED)
        poll_ms = float(lowered("max.poll.interval.ms", 300_000))
        heartbeat_ms = float(lowered("heartbeat.interval.ms", 5000))
        session_ms = float(lowered("session.timeout.ms", _UNKNOWN_SESSION_MS if is_new_protocol else 45_000))
        self.revoke_limit = usable_seconds(poll_ms, heartbeat_ms)
        self.lease_seconds = usable_seconds(min(poll_ms, session_ms), heartbeat_ms)
