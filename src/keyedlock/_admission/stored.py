"""Terms and meters as plain data, for a backend that keeps them in a database between decisions.

Every name and default here is part of the stored format, which other releases read. So none is taken from a
class. Fields that a later release has added are passed over.
"""

import functools
import json
from typing import Any, assert_never, cast

from keyedlock._admission.learning import Learnt, Observation, Slowdown
from keyedlock._admission.meters import BucketMeter, Meter, QuotaMeter, ReservoirMeter, epoch_calendar
from keyedlock._admission.window import LogPages, PagedWindowMeter, WindowMeter, dump_window
from keyedlock._api.rates import Bucket, Quota, Rate, Reservoir, Window
from keyedlock._api.terms import Limits, Terms

# What an option is when it is left out.
_DEFAULT_OPTIONS = {"weight": 1, "cost": 1, "priority": 0, "wait": True, "label": None}
_OBSERVATIONS = {True: "calls", False: "cost"}
_OF_OBSERVATION = "left", "at", "ends_at", "token", "refill"
_OF_SLOWDOWN = "low", "since", "span", "token", "next_start", "starts", "discount"

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dump_meter(meter: Meter, pages: LogPages) -> dict[str, Any]:
    """Return what `load_meter` needs. A long window's middle goes to `pages`."""
    rate = _dump_rate(meter.rate)
    match meter:
        case WindowMeter():
            return {"rate": rate, **dump_window(meter, pages)}
        case BucketMeter():
            return {
                "at": meter._at,
                "drawn_under": _dump_rate(meter._drawn_under),
                "lows": meter._lows,
                "owed": meter._owed,
                "rate": rate,
            }
        case ReservoirMeter():
            moved = {"has_moved": True} if meter.has_moved else {}
            return {"began": meter._began, **moved, "level": meter.level, "rate": rate}
        case QuotaMeter():
            return {"end": meter.end, "rate": rate, "spent": meter.spent, "start": meter.start}
    raise TypeError(f"{type(meter).__name__} has no stored format.")


def load_meter(fields: dict[str, Any], pages: LogPages) -> Meter:
    match rate := _load_rate(fields["rate"]):
        case Window():
            return PagedWindowMeter(rate, pages, fields)
        case Bucket():
            bucket = BucketMeter(rate)
            bucket._at = fields["at"]
            bucket._drawn_under = cast(Bucket, _load_rate(fields["drawn_under"]))
            bucket._lows = [(at, owed) for at, owed in fields["lows"]]
            bucket._owed = fields["owed"]
            return bucket
        case Reservoir():
            reservoir = ReservoirMeter(rate)
            reservoir._began, reservoir.level = fields["began"], fields["level"]
            reservoir.has_moved = fields.get("has_moved", False)
            return reservoir
        case Quota():
            quota = QuotaMeter(rate, epoch_calendar)
            quota.start, quota.end, quota.spent = fields["start"], fields["end"], fields["spent"]
            return quota
    assert_never(rate)


def dump_learnt(learnt: Learnt) -> dict[str, Any]:
    fields = {
        _OBSERVATIONS[per_call]: {name: getattr(each, name) for name in _OF_OBSERVATION}
        for per_call, each in learnt.observations.items()
    }
    if learnt.slowdown is not None:
        fields["slowdown"] = {name: getattr(learnt.slowdown, name) for name in _OF_SLOWDOWN}
    return fields


def load_learnt(fields: dict[str, Any]) -> Learnt:
    learnt = Learnt()
    for per_call, kind in _OBSERVATIONS.items():
        if kind in fields:
            learnt.observations[per_call] = Observation(*_numbers(fields[kind], _OF_OBSERVATION))
    if "slowdown" in fields:
        learnt.slowdown = Slowdown(*_numbers(fields["slowdown"], _OF_SLOWDOWN))
    return learnt


def _numbers(fields: dict[str, Any], names: tuple[str, ...]) -> list[Any]:
    return [(int if name in ("token", "starts") else float)(fields[name]) for name in names]


@functools.lru_cache(maxsize=256)
def dump_terms(terms: Terms) -> str:
    """Return JSON that leaves out defaults, and `timeout` and `on_lost`, which the ticket sees to itself."""
    limits = {
        "slots": terms.limits.slots,
        "rates": {state_id: _dump_rate(rate) for state_id, rate in terms.limits.rates.items()},
        "max_hold": terms.limits.max_hold,
    }
    if terms.limits.answered_at is not None:
        limits["answered_at"] = 0  # Only that they are live: the time means nothing to another process.
    options = {
        "weight": terms.weight,
        "cost": terms.cost,
        "priority": terms.priority,
        "wait": terms.wait,
        "label": terms.label,
    }
    given = {name: value for name, value in options.items() if value != _DEFAULT_OPTIONS[name]}
    return to_json({"limits": limits, **given})


@functools.lru_cache(maxsize=256)
def load_terms(text: str) -> Terms:
    fields = _DEFAULT_OPTIONS | json.loads(text)
    limits = fields["limits"]
    return Terms(
        Limits(
            slots=limits["slots"],
            rates={state_id: _load_rate(rate) for state_id, rate in limits["rates"].items()},
            max_hold=limits["max_hold"],
            answered_at=limits.get("answered_at"),
        ),
        weight=fields["weight"],
        cost=fields["cost"],
        priority=fields["priority"],
        wait=fields["wait"],
        label=fields["label"],
    )


def _dump_rate(rate: Rate) -> dict[str, Any]:
    fields: dict[str, Any]
    match rate:
        case Window():
            fields = {"kind": "window", "n": rate.n, "per": rate.per}
        case Bucket():
            fields = {"kind": "bucket", "n": rate.n, "per": rate.per, "burst": rate.burst}
        case Reservoir():
            fields = {"kind": "reservoir", "n": rate.n, "refill": rate.refill, "every": rate.every}
        case Quota():
            fields = {"kind": "quota", "n": rate.n, "per": rate.per, "tz": rate.tz}
        case _:
            assert_never(rate)
    return fields | {"per_call": rate.per_call}


def _load_rate(fields: dict[str, Any]) -> Rate:
    return _shared_rate(tuple(fields.items()))


@functools.lru_cache(maxsize=256)
def _shared_rate(items: tuple[tuple[str, Any], ...]) -> Rate:
    fields = dict(items)
    n, per_call = fields["n"], fields["per_call"]
    match fields["kind"]:
        case "window":
            return Window(n, per=fields["per"], per_call=per_call)
        case "bucket":
            return Bucket(n, per=fields["per"], burst=fields["burst"], per_call=per_call)
        case "reservoir":
            return Reservoir(n, refill=fields["refill"], every=fields["every"], per_call=per_call)
        case "quota":
            return Quota(n, per=fields["per"], tz=fields["tz"], per_call=per_call)
    raise ValueError(f"Unknown kind of rate: {fields['kind']!r}.")
