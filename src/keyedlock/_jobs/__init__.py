"""What runs under holds: submitted work, flights, retries, draining and shutdown."""
