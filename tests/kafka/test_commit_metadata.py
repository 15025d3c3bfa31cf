"""The metadata of a commit comes back as it was written, and anything else comes back as nothing."""

import base64
import json
import random
import tracemalloc
import zlib
from itertools import accumulate, groupby, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyedlock.kafka._metadata import MAX_LENGTH, PREFIX, Anchor, Progress, decode, encode, fingerprint
from tests.support.docs import ROOT

V1 = json.loads((ROOT / "tests/kafka/metadata_v1.json").read_text())


@st.composite
def progresses(draw):
    offset = draw(st.integers(0, 2**61))
    lengths = draw(st.lists(st.integers(1, 3) | st.integers(1, 2**40), min_size=1, max_size=200))
    edges = list(accumulate([offset + draw(st.integers(0, 2)), *lengths]))
    finished = [range(*pair) for pair in zip(edges[::2], edges[1::2], strict=False)]
    anchor = Anchor(
        finished[-1].stop + draw(st.integers(-1, 10_000)), draw(st.binary(min_size=8, max_size=8))
    )
    return Progress(offset, finished, anchor)


def progress_of(is_finished):
    ranges, offset = [], 0
    for finished, run in groupby(is_finished):
        offset += (length := len(list(run)))
        ranges += [range(offset - length, offset)] * finished
    return Progress(0, ranges, Anchor(offset, bytes(8)))


def sealed(body):
    """Return a text for topic "t", partition 0 and offset 5, with the right checksum for any `body`."""
    return PREFIX + base64.b64encode(zlib.crc32(b"t 0 5 " + body).to_bytes(4) + body).decode()


@pytest.mark.parametrize("example", V1["commits"])
def test_version_1_is_read_as_it_was_written(example):
    anchor = Anchor(example["anchor"], bytes.fromhex(example["fingerprint"]))
    progress = Progress(example["offset"], [range(*pair) for pair in example["finished"]], anchor)
    where = example["topic"], example["partition"]
    assert decode(*where, example["offset"], example["metadata"]) == progress

    # Another zlib may compress to other bytes, so what is written is compared once it is inflated.
    def contents(text):
        data = base64.b64decode(text.removeprefix("keyedlock:1:")[:-1], validate=True)
        return text[-1], data[4:12], zlib.decompress(data[12:], -15)

    assert contents(encode(*where, progress)[0]) == contents(example["metadata"])


@pytest.mark.parametrize("example", V1["records"])
def test_version_1_fingerprints_stay_the_same(example):
    key, value = (None if example[part] is None else example[part].encode() for part in ("key", "value"))
    assert fingerprint(example["timestamp"], key, value).hex() == example["fingerprint"]


@given(progresses())
def test_metadata_is_read_back_for_its_own_commit_and_for_no_other(progress):
    text, is_complete = encode("t", 3, progress)
    assert is_complete
    assert decode("t", 3, progress.offset, text) == decode("t", 3, progress.offset, text[:-1]) == progress
    for other in ("u", 3, progress.offset), ("t", 4, progress.offset), ("t", 3, progress.offset + 1):
        assert decode(*other, text) is None


@given(progresses(), st.integers(0, 400))
def test_what_does_not_fit_is_left_out_from_the_newest_on(progress, limit):
    text, is_complete = encode("t", 0, progress, limit)
    assert len(text) <= limit
    kept = decode("t", 0, progress.offset, text).finished if text else []
    assert kept == progress.finished[: len(kept)]
    assert is_complete == (kept == progress.finished)


@pytest.mark.parametrize("share", [0.01, 0.1, 0.3, 0.5, 0.7, 0.9])
def test_16_000_records_fit_in_whatever_order_they_finish(share):
    choose = random.Random(1)
    assert encode("t", 0, progress_of(choose.random() < share for _ in range(16_380)))[1]


def test_no_more_is_written_than_the_decoder_takes():
    text, is_complete = encode("t", 0, progress_of([False, True] * 200_000))
    assert not is_complete
    assert len(decode("t", 0, 0, text).finished) == 20_000


def test_a_bomb_is_refused_without_being_inflated():
    text = sealed(bytes(8) + zlib.compress(b"\1" * 3_000_001, 9, -15))
    assert len(text) <= MAX_LENGTH
    tracemalloc.start()
    try:
        assert decode("t", 0, 5, text) is None
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()


def test_damage_is_never_read_as_something_else():
    choose = random.Random(1)
    progress = progress_of(choose.random() < 0.5 for _ in range(300))
    text = encode("t", 0, progress)[0]
    for _ in range(20_000):
        start = choose.randrange(len(text))
        filling = "".join(choose.choices(text + "=\0é \ud800", k=choose.randrange(4)))
        damaged = text[:start] + filling + text[start + choose.choice([0, 1, 1, 4, 1000]) :]
        assert decode("t", 0, 0, damaged) in (None, progress)


def test_nonsense_with_a_right_checksum_is_refused_or_well_formed():
    choose, accepted = random.Random(2), 0
    for _ in range(20_000):
        numbers = bytes(choose.choices([0, 1, 1, 2, 90, 0x7F, 0x80, 0xFF], k=choose.randrange(14)))
        body = bytes(8) + zlib.compress(numbers, wbits=-15)
        body = choose.choice([body, body, body[: choose.randrange(len(body))], body + b"x", numbers])
        if progress := decode("t", 0, 5, sealed(body)):
            accepted += 1
            ranges = progress.finished
            assert all(each.start < each.stop for each in ranges)
            assert all(before.stop < after.start for before, after in pairwise(ranges))
            assert 5 <= ranges[0].start < ranges[-1].stop <= progress.anchor.offset + 1 <= 2**63
    assert accepted > 100
