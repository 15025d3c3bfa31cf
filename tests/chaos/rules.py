"""The limits that the workers ask for and the checker holds them to. Times are in seconds."""

PREFIX = "chaos"
LEASE = 2.0
UNAVAILABLE_AFTER = 3.0
RETENTION = 4.0

# By the primitive's name.
SLOTS = {"hot": 1, "wide": 1, "long": 1, "capped": 1, "fenced": 1, "weighted": 5, "window": 4}
MAX_HOLD = {"capped": 0.2}

WINDOW_N, WINDOW_PER = 20, 0.25
BUCKET_PER_SECOND, BUCKET_BURST = 80, 6
BUDGET = 1_000
