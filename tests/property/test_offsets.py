"""A commit never passes unfinished work, and never lags behind finished work."""

from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from keyedlock.kafka._offsets import OffsetTracker


@given(st.lists(st.integers(1, 5), max_size=30), st.data())
def test_the_safe_offset_is_the_oldest_unfinished_one(steps, data):
    tracker, to_come = OffsetTracker(), list(accumulate(steps))
    arrived, unfinished, end = [], {}, None
    while to_come or unfinished:
        move = data.draw(st.sampled_from(["arrive"] * 2 * bool(to_come) + ["marker", *unfinished]))
        if move == "marker" and to_come:
            tracker.skip_to(to_come[0])
            end = end if unfinished else to_come[0]
        if move in ("arrive", "marker") and to_come:
            assert tracker.safe_offset == min(unfinished, default=end)
            arrived.append(to_come.pop(0))
            unfinished[arrived[-1]] = tracker.add(arrived[-1])
            end = arrived[-1] + 1
        else:
            tracker.finish(unfinished.pop(max(unfinished) if move == "marker" else move))
        assert tracker.safe_offset == min(unfinished, default=end)
        assert len(tracker) == sum(offset >= tracker.safe_offset for offset in arrived)


def test_offsets_that_go_back_after_a_truncation_are_not_confused_with_the_old_ones():
    tracker = OffsetTracker()
    old_5, old_6, new_5 = [tracker.add(offset) for offset in (5, 6, 5)]
    tracker.finish(old_5)
    tracker.finish(old_6)
    assert (tracker.safe_offset, len(tracker)) == (5, 1)
    tracker.finish(new_5)
    assert (tracker.safe_offset, len(tracker)) == (6, 0)
