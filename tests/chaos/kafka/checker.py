"""Judges one group's history. It imports nothing from keyedlock, and excuses nothing.

A history is a list of lines in order of time, each `[kind, time, member, details]`:

    assigned  partitions          The Kafka client, and not the library, said that the member has these.
    start     partition, offsets  The first thing that the handler did. A batch has several offsets.
    done      partition, offsets  The handler's work is stored.
    parked    partition, offsets  The dead letter has the record.

A *tenure* is one member's ownership of one partition, from one assignment until its next.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.chaos.checker.verdict import Verdict

CHECKS = {
    "lost": "records: each done or parked",
    "parking": "parked records: none good",
    "order": "starts: in their key's order, each after the one before had finished",
    "final": "keys: none ended on an old record",
    "ownership": "starts: none after the partition's next owner had started",
    "handovers": "partitions that passed to another member",
    "repeats": "records done again, which is allowed",
    "progress": "members: running, and back at work after each fault",
}


class Record(NamedTuple):
    """A record that the broker acknowledged."""

    partition: int
    offset: int
    key: str
    is_bad: bool = False


@dataclass(eq=False)
class _Tenure:
    member: str
    began: float
    # For each key that it has started, the place among that key's records of the one that it must start next.
    next_place: dict[str, int] = field(default_factory=dict)


def check(records, history):
    checker = _Checker(records)
    for kind, at, member, details in history:
        checker.read(kind, at, member, details)
    checker.check_end()
    return checker.verdict


class _Checker:
    def __init__(self, records):
        self.verdict = Verdict()
        self._records = {(each.partition, each.offset): each for each in records}
        self._lines, self._places = defaultdict(list), {}
        for record in sorted(records):
            self._places[record] = len(self._lines[record.key])
            self._lines[record.key].append(record)
        self._tenures = {}  # The latest, by member and partition.
        self._owners = {}  # For each partition, the newest tenure that has started a record.
        self._last_started, self._finished = {}, set()

    def read(self, kind, at, member, details):
        if kind == "assigned":
            self._tenures |= {(member, each): _Tenure(member, at) for each in details["partitions"]}
            return
        partition, offsets = details["partition"], details["offsets"]
        where = f"{member} at {at:.3f}, partition {partition}, offsets {offsets}"
        records = [self._records[partition, offset] for offset in offsets]
        if (tenure := self._tenures.get((member, partition))) is None:
            self.verdict.report("ownership", "a member worked on a partition that it was never given", where)
        elif kind == "start":
            self._check_ownership(tenure, partition, where)
            self._check_order(tenure, records, where)
            self._last_started[records[-1].key] = records[-1]
        elif kind == "done":
            self.verdict.judged["repeats"] += len(self._finished.intersection(records))
            self._finish(tenure, records)
        elif kind == "parked":
            self.verdict.judged["parking"] += 1
            if not all(record.is_bad for record in records):
                self.verdict.report("parking", "a good record was parked", where)
            self._check_order(tenure, records, where)  # One that cannot be decoded has had no start.
            self._finish(tenure, records)
        else:
            raise ValueError(f"Unknown line {kind!r}.")

    def check_end(self):
        for record in self._records.values():
            self.verdict.judged["lost"] += 1
            if record not in self._finished:
                self.verdict.report("lost", "a record was neither done nor parked", record)
        for key, last in self._last_started.items():
            self.verdict.judged["final"] += 1
            if not all(each.is_bad for each in self._lines[key][self._places[last] + 1 :]):
                self.verdict.report("final", "a key's last start was of an old record", last)

    def _check_ownership(self, tenure, partition, where):
        """A handler that was already running may go on beside the next owner, so only starts count."""
        self.verdict.judged["ownership"] += 1
        owner = self._owners.setdefault(partition, tenure)
        if tenure.began < owner.began:
            self.verdict.report(
                "ownership", "a record started after the next owner's", f"{where}, after {owner.member}"
            )
        else:
            self.verdict.judged["handovers"] += tenure.member != owner.member
            self._owners[partition] = tenure

    def _check_order(self, tenure, records, where):
        """A tenure may begin by repeating a key's records, but from there on it may neither skip nor go back.

        This cannot tell a retry from a second call for a record that is still running.
        """
        self.verdict.judged["order"] += 1
        key, place = records[0].key, self._places[records[0]]
        line = self._lines[key]
        if records != line[place : place + len(records)]:
            self.verdict.report("order", "a batch was not a run of one key's records", where)
        elif place and line[place - 1] not in self._finished:
            self.verdict.report("order", "a record started before the one before it had finished", where)
        elif place != tenure.next_place.setdefault(key, place):
            self.verdict.report("order", "an owner skipped a record or went back", where)

    def _finish(self, tenure, records):
        self._finished.update(records)
        tenure.next_place[records[-1].key] = self._places[records[-1]] + 1
