"""Freeing a unique job's claim from the command line."""

from collections.abc import Hashable

from keyedlock._api.portable import encode_key
from keyedlock.cli._errors import Failure
from keyedlock.cli._reports import title_of
from keyedlock.cli._servers import inspect
from keyedlock.cli._words import key_word


async def free_claim(url: str, prefix: str, name: str, key: Hashable, job_id: Hashable) -> None:
    """Remove the claim that this job has on `key`, or raise `Failure`. `name` is as a backend sees it."""
    title = title_of(name, encode_key(key))
    async with inspect(url, prefix) as inspector, inspector.claims_to_change(name) as claims:
        found = await claims.read(key)
        if found is None:
            raise Failure(f"{title} has no claim. Use ls to see the claims.")
        if found.job_id != job_id:
            raise Failure(f"{title} is claimed by another job, {key_word(encode_key(found.job_id))}.")
        if not await claims.remove(key, job_id, version=found.version) and await claims.read(key) is not None:
            raise Failure(f"{title} was claimed again, or its job started, just now. Use show to see it.")
