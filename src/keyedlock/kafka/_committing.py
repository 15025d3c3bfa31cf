"""Committing what is finished, which also renews the lease."""

import asyncio
from collections.abc import Callable

from keyedlock._api.events import logger
from keyedlock.kafka._clients.protocol import Commit, KafkaClient, MetadataTooLarge, RetriableError
from keyedlock.kafka._fetching import Assignment, Fetcher, wait_with_timeout
from keyedlock.kafka._lease import GroupContact, Lease, lease_clock
from keyedlock.kafka._metadata import MAX_LENGTH
from keyedlock.kafka._partition import Partition

COMMIT_SECONDS = 5.0  # Both clients retry a commit for as long as the broker is away.
_FINAL_COMMIT_BACKOFF = (0.1, 0.2, 0.4)  # The group refuses commits for a moment of each rebalance.
_RENEWAL_PAUSE_SECONDS = 0.1  # A renewal stays due for as long as there is nothing to commit.


class Committer:
    """Sends one commit at a time.

    Attributes:
        metadata_limit: The length of metadata that the broker is taken to accept.
    """

    def __init__(
        self,
        label: str,
        client: KafkaClient,
        assignment: Assignment,
        fetcher: Fetcher,
        lease: Lease,
        contact: GroupContact,
        *,
        interval: float,
        on_warning: Callable[[str, Exception], object],
        on_failure: Callable[[Exception], object],
    ) -> None:
        self.metadata_limit = MAX_LENGTH
        self._label = label
        self._client = client
        self._assignment = assignment
        self._fetcher = fetcher
        self._lease = lease
        self._contact = contact
        self._interval = interval
        self._on_warning = on_warning
        self._on_failure = on_failure
        self._committing = asyncio.Lock()

    async def run(self) -> None:
        while True:
            until_renewal = max(_RENEWAL_PAUSE_SECONDS, self._lease.seconds_until_renewal())
            await wait_with_timeout(self._fetcher.commit_wanted, min(self._interval, until_renewal))
            self._fetcher.commit_wanted.clear()
            if await self._commit(list(self._assignment.values())) is not None:
                await asyncio.sleep(min(1, self._interval))

    async def commit_finally(self, partitions: list[Partition]) -> None:
        if await self.commit_with_retries(partitions) is None:
            # The topic may have been recreated between its check and the commit. If so, correct that now.
            await self._fetcher.topic_ids.check(list(filter(self._owns, partitions)))
            await self.commit_with_retries(
                [each for each in partitions if each.commit_state.committed is None]
            )

    async def commit_with_retries(self, partitions: list[Partition]) -> Exception | None:
        clock = asyncio.get_running_loop().time
        retry_until = clock() + COMMIT_SECONDS / 2  # Retry quick refusals, but not a silent broker.
        for pause in _FINAL_COMMIT_BACKOFF:
            error = await self._commit(partitions)
            if not isinstance(error, RetriableError) or clock() > retry_until:
                return error
            await asyncio.sleep(pause)
        return await self._commit(partitions)

    async def _commit(self, partitions: list[Partition]) -> Exception | None:
        """Commit what has changed, and return the error if that fails."""
        try:
            async with asyncio.timeout(COMMIT_SECONDS), self._committing:
                while not await self._commit_if_same_topics(partitions):
                    pass
        except (RetriableError, TimeoutError) as error:
            self._on_warning("%s: a commit failed with %r. Records may be repeated.", error)
            return error
        except Exception as error:
            self._on_failure(error)
            return error
        return None

    async def _commit_if_same_topics(self, partitions: list[Partition]) -> bool:
        """Commit unless a topic was recreated. Return `False` if the commits must be built again."""
        commits = self._commits_to_send(partitions)
        if not commits:
            return True
        # Check the ids after building the commits, so that the check covers every record in them.
        rewinds = [partition.rewinds for partition in commits]
        unchecked = await self._fetcher.topic_ids.check(commits)
        if rewinds != [partition.rewinds for partition in commits]:
            return False
        commits = {
            each: commit for each, commit in commits.items() if self._owns(each) and each not in unchecked
        }
        if commits and not await self._send_commit(commits):
            return False
        if unchecked:
            topic = unchecked[0].name.topic
            raise RetriableError from ConnectionError(f"the broker is silent, or has no topic {topic!r}")
        return True

    def _owns(self, partition: Partition) -> bool:
        return self._assignment.get(partition.name) is partition and not partition.is_lost

    def _commits_to_send(self, partitions: list[Partition]) -> dict[Partition, Commit]:
        """Return the commits that have changed, and unchanged ones if the lease needs them."""
        commits, topics = {}, set()
        is_renewal_due = self._lease.seconds_until_renewal() <= 0
        for partition in filter(self._owns, partitions):
            if not self._fetcher.has_unqueued_records:
                partition.note_position(self._client.position(partition.name))
            commit = partition.commit_state.next_commit()
            # One commit is enough to renew. Take one per topic, as a deleted topic's is never sent.
            renews = is_renewal_due and not partition.is_stopping and partition.name.topic not in topics
            if commit is not None and (commit != partition.commit_state.committed or renews):
                commits[partition] = commit
                topics.add(partition.name.topic)
        return commits

    async def _send_commit(self, commits: dict[Partition, Commit]) -> bool:
        """Return `False` if the metadata was too long for this broker, and has been made shorter."""
        expires_at = self._expiry_if_accepted()
        try:
            await self._client.commit({partition.name: commit for partition, commit in commits.items()})
        except MetadataTooLarge:
            longest = max(len(commit.metadata) for commit in commits.values())
            if not longest:
                raise
            message = "%s: the broker refuses %d characters of commit metadata. Using less from here on."
            logger.warning(message, self._label, longest)
            self.metadata_limit = longest * 3 // 4
            for partition in self._assignment.values():
                partition.commit_state.limit_to(self.metadata_limit)
            return False
        for partition, commit in commits.items():
            partition.commit_state.committed = commit
        self._lease.renew(expires_at)
        self._contact.note_commit()
        return True

    def _expiry_if_accepted(self) -> float:
        """Return the lease's end if a commit that is sent now is accepted, which proves membership."""
        # Commits do not keep the place of a member that has stopped polling, as it does during a revoke.
        return min(lease_clock() + self._lease.seconds, self._fetcher.polled_at + self._client.revoke_limit)
