"""Consuming Kafka in order for each key, many keys at once. Needs the extra "kafka" or "confluent"."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

from keyedlock._api.errors import needs_extra
from keyedlock.kafka._consumer import KeyedConsumer
from keyedlock.kafka._lease import ConsumerHealth
from keyedlock.kafka._reporting import PartitionStats

if _find_spec("confluent_kafka") is None:
    with needs_extra("kafka", "aiokafka"):
        _import_module("aiokafka")

__all__ = ["ConsumerHealth", "KeyedConsumer", "PartitionStats"]
