"""Fencing tokens for holds in this process."""

import itertools
import time

# Starting from the time in microseconds, as Redis does, keeps tokens rising across a restart of the process.
tokens = itertools.count(time.time_ns() // 1000)
