"""Bugs that a member can plant in its own copy of the library, to show that the run can fail."""

from unittest import mock

from keyedlock._api.retry import Attempts
from keyedlock.kafka._lease import Lease


def endless_lease():
    """A member trusts for ever that it is in its group."""
    mock.patch.object(Lease, "is_valid", return_value=True).start()


def shared_attempts():
    """A list of retries has one count, so an outage uses up the attempts for other errors."""
    delay_after = Attempts.delay_after

    def counting_together(self, error):
        self.counts = [max(self.counts)] * len(self.counts)
        return delay_after(self, error)

    mock.patch.object(Attempts, "delay_after", counting_together).start()


PLANTS = {plant.__name__: plant for plant in (endless_lease, shared_attempts)}
