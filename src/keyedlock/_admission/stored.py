"""Terms and meters as plain data, for a backend that keeps them in a database between decisions.

The names of their fields are stored, so a format test holds them still.
"""

import dataclasses
import functools
import json
from typing import Any, get_args

from keyedlock._admission.meters import Meter, new_meter
from keyedlock._admission.paged_window import LogPages, PagedWindowMeter, dump_window
from keyedlock._admission.window import WindowMeter
from keyedlock._api.rates import Rate, Window
from keyedlock._api.terms import Limits, Terms

_RATE_TYPES = {each.__name__.lower(): each for each in get_args(Rate)}
# The ticket sees to these two itself, and to whatever a subclass of `Terms` adds.
_JUDGED_BY_A_BACKEND = {field.name for field in dataclasses.fields(Terms)} - {"timeout", "on_lost"}

_to_json = json.JSONEncoder(separators=(",", ":")).encode


def dump_meter(meter: Meter, pages: LogPages) -> dict[str, Any]:
    """Return what `load_meter` needs. A long window's middle goes to `pages`."""
    if isinstance(meter, WindowMeter):
        return {"rate": _dump_rate(meter.rate), **dump_window(meter, pages)}
    fields = {slot.lstrip("_"): getattr(meter, slot) for slot in _slots_of(meter)}
    return {name: _dump_rate(value) if isinstance(value, Rate) else value for name, value in fields.items()}


def load_meter(fields: dict[str, Any], pages: LogPages) -> Meter:
    rate = _load_rate(fields["rate"])
    if isinstance(rate, Window):
        return PagedWindowMeter(rate, pages, fields)
    meter = new_meter(rate)
    for slot in _slots_of(meter):
        value = fields[slot.lstrip("_")]
        if isinstance(value, list):
            value = [tuple(each) for each in value]
        setattr(meter, slot, _load_rate(value) if isinstance(value, dict) else value)
    return meter


@functools.lru_cache(maxsize=256)
def dump_terms(terms: Terms) -> str:
    """Return JSON that leaves out every option that has its default, and when live limits were answered."""
    limits = _fields_of(terms.limits)
    if terms.limits.answered_at is not None:
        limits["answered_at"] = 0
    limits["rates"] = {state_id: _dump_rate(rate) for state_id, rate in terms.limits.rates.items()}
    fields = {name: value for name, value in _fields_of(terms).items() if name in _JUDGED_BY_A_BACKEND}
    return _to_json(fields | {"limits": limits})


@functools.lru_cache(maxsize=256)
def load_terms(text: str) -> Terms:
    """Options that a later version has added are passed over."""
    fields = json.loads(text)
    limits = fields["limits"]
    limits["rates"] = {state_id: _load_rate(rate) for state_id, rate in limits["rates"].items()}
    fields["limits"] = Limits(**_known_to(Limits, limits))
    return Terms(**_known_to(Terms, fields))


def _dump_rate(rate: Rate) -> dict[str, Any]:
    return {"kind": type(rate).__name__.lower(), **_fields_of(rate)}


def _load_rate(fields: dict[str, Any]) -> Rate:
    return _shared_rate(tuple(fields.items()))


@functools.lru_cache(maxsize=256)
def _shared_rate(items: tuple[tuple[str, Any], ...]) -> Rate:
    rate_type = _RATE_TYPES[dict(items)["kind"]]
    rate: Rate = rate_type(**_known_to(rate_type, dict(items)))
    return rate


def _fields_of(value: Any) -> dict[str, Any]:
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: each for field, each in fields if each != field.default}


def _known_to(data_type: Any, fields: dict[str, Any]) -> dict[str, Any]:
    return {field.name: fields[field.name] for field in dataclasses.fields(data_type) if field.name in fields}


def _slots_of(meter: Any) -> list[str]:
    """Leave out a quota's calendar, which comes with the clock."""
    return [slot for slot in meter.__slots__ if not callable(getattr(meter, slot))]
