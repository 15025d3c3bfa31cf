"""What the checks found."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Verdict:
    breaches: list[tuple[str, str]] = field(default_factory=list)  # The check, and what it saw.
    excused: Counter = field(default_factory=Counter)  # By what happened, and why that is allowed.
    judged: Counter = field(default_factory=Counter)  # How much evidence each check had.

    def report(self, check, what, evidence, excuse=None):
        if excuse:
            self.excused[f"{what}, as {excuse}"] += 1
        else:
            self.breaches.append((check, f"{what}: {evidence}"))
