"""Pauses that grow with each failure in a row."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Backoff:
    first: float
    cap: float
    factor: float = 2
    jitter: float = 0
    """Each pause is longer by up to this fraction, so that clients that failed together part."""

    def delay(self, failures: int, at_least: float = 0) -> float:
        seconds = min(self.first * self.factor ** min(failures - 1, 32), self.cap)
        return max(seconds, at_least) * (1 + self.jitter * random.random())

    def __iter__(self) -> Iterator[float]:
        """Begins anew each time, and never ends."""
        return map(self.delay, itertools.count(1))


RECONNECTING = Backoff(first=1, cap=16, jitter=0.5)
"""Between attempts to reach an API server that is down or overloaded."""
