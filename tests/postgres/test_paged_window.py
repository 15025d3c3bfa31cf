"""A window that is stored between calls answers as one in memory does, and keeps little at hand."""

import json
from random import Random

import pytest

from keyedlock import Window
from keyedlock._admission import window
from keyedlock._admission.stored import dump_meter, load_meter
from keyedlock._admission.window import PAGE_LENGTH, WindowMeter


class Pages:
    def __init__(self):
        self.pages, self.reads = {}, 0

    def read(self, after, count):
        self.reads += 1
        return [(time, list(page)) for time, page in sorted(self.pages.items()) if time > after][:count]

    def write(self, filed_under, page):
        if page is None:
            del self.pages[filed_under]
        else:
            self.pages[filed_under] = page


@pytest.mark.parametrize("lengths", [[PAGE_LENGTH], [PAGE_LENGTH, 32]], ids=["alone", "beside version 0.2"])
@pytest.mark.parametrize("seed", range(4))
def test_it_answers_as_a_whole_one_does(seed, lengths, monkeypatch):
    random, rate, pages = Random(seed), Window(1500, per=600), Pages()
    whole, paged, now, draws = WindowMeter(rate), WindowMeter(rate), 1.0, []
    for _ in range(1500):
        if random.random() < 0.05:
            monkeypatch.setattr(window, "PAGE_LENGTH", random.choice(lengths))
        now += random.choices([0, 1, 200, 700], [100, 900, 3, 1])[0]
        cost = random.choices([1, 3, 1400], [20, 20, 1])[0]
        ready = whole.ready_at(cost, now)
        assert paged.ready_at(cost, now) == ready
        if ready <= now:
            draws.append((cost, now))
            for meter in whole, paged:
                meter.draw(cost, now, now)
        if random.random() < 0.1 and draws:
            refund = draws.pop(random.randrange(len(draws)))
            for meter in whole, paged:
                meter.refund(*refund, now)
        assert paged.allowance(now)[0] == whole.allowance(now)[0]
        assert paged.forgettable_at() >= whole.forgettable_at()
        fields = json.loads(json.dumps(dump_meter(paged, pages)))
        assert len(fields["log"]) <= 3 * max(lengths)
        paged = load_meter(fields, pages)
    assert 0 < pages.reads < 300


def test_its_allowance_counts_none_of_thousands_that_have_expired():
    meter, pages = WindowMeter(Window(20_000, per=20_000)), Pages()
    for now in range(1, 15_001):
        meter.draw(1, now, now)
    paged = load_meter(dump_meter(meter, pages), pages)
    assert paged.allowance(32_000)[0] == 17_000
