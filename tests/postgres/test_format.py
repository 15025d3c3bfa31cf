"""The JSON of terms and meters, byte for byte. Other releases read it, so these texts must never change."""

import json

import pytest

from keyedlock import Bucket, Quota, Reservoir, Window
from keyedlock._admission.meters import new_meter
from keyedlock._admission.stored import dump_meter, dump_terms, load_meter, load_terms, to_json
from keyedlock._api.terms import Limits, Terms

WINDOW = '{"kind":"window","n":9,"per":60.0,"per_call":true}'
BUCKET = '{"kind":"bucket","n":1,"per":60.0,"burst":8,"per_call":false}'
CREDIT = '{"kind":"reservoir","n":9,"refill":null,"every":null,"per_call":false}'
RESERVOIR = '{"kind":"reservoir","n":9,"refill":7,"every":60.0,"per_call":false}'
QUOTA = '{"kind":"quota","n":9,"per":"hour","tz":"Europe/Paris","per_call":false}'
RATES = {
    WINDOW: Window(9, per=60, per_call=True),
    BUCKET: Bucket(1, per=60, burst=8),
    CREDIT: Reservoir(9),
    RESERVOIR: Reservoir(9, refill=7, every=60),
    QUOTA: Quota(9, "hour", "Europe/Paris"),
}
LOCK = '{"limits":{"slots":1,"rates":{},"max_hold":null}}'


@pytest.mark.parametrize(
    ("terms", "text"),
    [
        (Terms(Limits(1, {}, None)), LOCK),
        (Terms(Limits(1, {}, None), timeout=5, on_lost="continue"), LOCK),
        (
            Terms(
                Limits(4, {}, 2.5, answered_at=7.0), weight=2, cost=0, priority=-1.5, wait=False, label="é"
            ),
            '{"limits":{"slots":4,"rates":{},"max_hold":2.5,"answered_at":0},'
            '"weight":2,"cost":0,"priority":-1.5,"wait":false,"label":"\\u00e9"}',
        ),
        *(
            (
                Terms(Limits(None, {"id": rate}, None)),
                '{"limits":{"slots":null,"rates":{"id":' + text + '},"max_hold":null}}',
            )
            for text, rate in RATES.items()
        ),
    ],
)
def test_terms_keep_their_format(terms, text):
    assert dump_terms(terms) == text
    assert dump_terms(load_terms(text)) == text


def test_options_of_a_later_release_are_passed_over():
    text = '{"limits":{"slots":1,"rates":{"id":' + WINDOW + '},"max_hold":null}}'
    later = text.replace("true}", 'true,"new":1}').replace("null}}", 'null,"new":1},"new":1}')
    assert dump_terms(load_terms(later)) == text


@pytest.mark.parametrize(
    ("rate", "text"),
    [
        (WINDOW, '{"rate":RATE,"used":5,"log":[[100.0,2],[130.0,3]]}'),
        (BUCKET, '{"at":130.0,"drawn_under":RATE,"lows":[[100.0,0.0],[130.0,1.5]],"owed":4.5,"rate":RATE}'),
        (CREDIT, '{"began":100.0,"level":4,"rate":RATE}'),
        (RESERVOIR, '{"began":100.0,"level":4,"rate":RATE}'),
        (QUOTA, '{"end":3600,"rate":RATE,"spent":5,"start":0}'),
    ],
)
def test_meters_keep_their_format(rate, text):
    meter, text = new_meter(RATES[rate]), text.replace("RATE", rate)
    meter.draw(2, 100.0, 100.0)
    meter.draw(3, 130.0, 130.0)
    loaded = load_meter(json.loads(text), None)
    assert to_json(dump_meter(meter, None)) == to_json(dump_meter(loaded, None)) == text
    for each in meter, loaded:
        each.refund(2, 100.0, 140.0)
    assert loaded.allowance(140.0) == meter.allowance(140.0)


def test_a_reservoir_that_has_moved_keeps_its_format():
    meter = new_meter(Reservoir(9, refill=7, every=30))
    meter.draw(5, 100.0, 100.0)
    meter.change_period(RATES[RESERVOIR], 110.0)
    text = '{"began":100.0,"has_moved":true,"level":4,"rate":' + RESERVOIR + "}"
    loaded = load_meter(json.loads(text), None)
    assert to_json(dump_meter(meter, None)) == to_json(dump_meter(loaded, None)) == text


def test_a_bucket_keeps_the_rate_that_it_was_drawn_under():
    meter = new_meter(RATES[BUCKET])
    meter.draw(2, 100.0, 100.0)
    meter.rate = Bucket(5, per=1)
    loaded = load_meter(json.loads(to_json(dump_meter(meter, None))), None)
    assert (loaded.rate, loaded.forgettable_at()) == (meter.rate, 220.0)


@pytest.mark.parametrize("rate", [BUCKET, RESERVOIR, QUOTA])
def test_no_attribute_of_a_meter_is_left_out(rate):
    meter = new_meter(RATES[rate])
    meter.draw(2, 100.0, 100.0)
    loaded = load_meter(json.loads(to_json(dump_meter(meter, None))), None)
    for name in meter.__slots__:
        assert getattr(loaded, name) == getattr(meter, name)
