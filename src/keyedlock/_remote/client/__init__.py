"""The client's half of a networked backend: leases, batches and one outage policy."""
