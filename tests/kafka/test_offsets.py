"""A commit never passes unfinished work, and records exactly what is finished."""

import random
from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyedlock.kafka import _offsets
from keyedlock.kafka._clients.protocol import Commit, PartitionName
from keyedlock.kafka._metadata import Anchor, Progress
from keyedlock.kafka._offsets import CommitState, OffsetTracker


@given(st.lists(st.sampled_from([1, 1, 1, 2, 5]), min_size=1, max_size=30), st.data())
def test_every_record_is_finished_once_however_often_the_owner_changes(steps, data):
    log = list(accumulate(steps))
    tracker, to_come, running, finished = OffsetTracker(), list(log), [], set()
    handovers = 4
    while to_come or running:
        moves = ["arrive", "arrive", "marker"] * bool(to_come) + running + ["hand over"] * bool(handovers)
        move = data.draw(st.sampled_from(moves))
        if move == "marker" and not running:
            tracker.skip_to(to_come[0])
        if move in ("arrive", "marker"):
            offset = to_come.pop(0)
            assert tracker.add(offset) == (offset not in finished)
            running += [offset] * (offset not in finished)
        elif move == "hand over":
            handovers -= 1
            start = tracker.safe_offset
            tracker = OffsetTracker(start, tracker.finished_ranges(log[-1] + 1))
            to_come, running = [offset for offset in log if offset >= (start or 0)], []
        else:
            running.remove(move)
            tracker.finish(move)
            finished.add(move)

        start, ranges = tracker.safe_offset or 0, tracker.finished_ranges(log[-1] + 1)
        assert {each for each in log if each < start or any(each in span for span in ranges)} == finished
        assert all(before.stop < after.start for before, after in pairwise(ranges))
        assert (len(tracker), start) == (len(running), min(running, default=start))
    assert finished == set(log)


def test_the_commit_passes_what_an_earlier_owner_finished_before_it_is_read_again():
    tracker = OffsetTracker(3, [range(4, 9), range(10, 12)])
    tracker.add(3)
    tracker.finish(3)
    assert (tracker.safe_offset, tracker.finished_ranges(12)) == (9, [range(10, 12)])


def test_gaps_between_unfinished_records_take_no_room_in_a_commit():
    tracker = OffsetTracker()
    for offset in range(0, 100, 2):
        tracker.add(offset)
    tracker.finish(98)
    assert tracker.finished_ranges(99) == [range(97, 99)]


def test_what_was_finished_past_a_cut_in_the_log_is_forgotten():
    tracker = OffsetTracker(3, [range(4, 9)])
    assert [tracker.add(offset) for offset in (3, 4, 5, 6)] == [True, False, False, False]
    tracker.rewind_to(5)
    assert [tracker.add(offset) for offset in (5, 6)] == [True, True]
    assert (tracker.safe_offset, tracker.finished_ranges(9)) == (3, [range(4, 5)])


@pytest.mark.parametrize("hot_share", [0, 0.3, 0.8, 0.95, 0.999])
def test_a_partition_takes_no_more_records_than_its_metadata_can_ever_describe(hot_share, monkeypatch):
    monkeypatch.setattr(_offsets, "_MEASURE_BACKOFF_FACTOR", 0)
    choose, commit_state, keys = random.Random(1), CommitState(PartitionName("t", 0), None, None), []
    while len(keys) < 100_000 and (capacity := commit_state.capacity(lambda: 1 - keys.count(0) / len(keys))):
        for _ in range(capacity):
            commit_state.offsets.add(len(keys))
            keys.append(0 if choose.random() < hot_share else choose.randrange(1, 101))
        commit_state.note_fetch(capacity, Anchor(len(keys) - 1, bytes(8)))
    assert len(keys) > (50_000 if hot_share > 0.99 else 19_000)

    # The keys finish one after another, which passes through the most scattered state that there can be.
    for last_key in range(100, 0, -10):
        for offset in [offset for offset, key in enumerate(keys) if last_key - 10 < key <= last_key]:
            commit_state.offsets.finish(offset)
        commit_state.next_commit()
        assert commit_state.is_complete


def test_metadata_that_is_inherited_nearly_full_leaves_room_only_for_the_records_that_it_covers():
    choose = random.Random(1)
    edges = list(accumulate(choose.randrange(2, 20_000) for _ in range(1500)))
    progress = Progress(
        0, [range(start + 1, stop) for start, stop in pairwise([0, *edges])], Anchor(edges[-1] - 1, bytes(8))
    )
    commit_state = CommitState(PartitionName("t", 0), Commit(0, ""), progress)
    assert commit_state.capacity(lambda: 1) > 0
    assert commit_state.verify(progress.anchor)
    for offset in 0, *edges[:-1]:
        assert commit_state.capacity(lambda: 1) > 0
        commit_state.offsets.add(offset)
        commit_state.offsets.skip_to(commit_state.offsets.next_to_fetch)
    assert commit_state.capacity(lambda: 1) < 3000
