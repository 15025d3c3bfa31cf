"""Consuming Kafka in order for each key, many keys at once. Needs the extra "kafka"."""

from keyedlock._core.extras import needs_extra

with needs_extra("kafka", "aiokafka"):
    from keyedlock.kafka._consumer import KeyedConsumer

__all__ = ["KeyedConsumer"]
