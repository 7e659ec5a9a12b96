"""Counts of calls, cheap enough for the hot path: plain numbers that one event loop owns."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter

BOUNDS_SECONDS = (
    *(0.000025, 0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0),
)
"""The upper ends of the buckets. One more takes the rest."""


@dataclass(slots=True)
class Tally:
    """It decides nothing, so it may read the real clock even in a simulation."""

    moves_bytes: bool = False
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_SECONDS) + 1))
    seconds: float = 0.0
    received_bytes: int = 0
    sent_bytes: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    """By the name of a code, never by a caller's text."""

    @property
    def calls(self) -> int:
        return sum(self.buckets)

    def count(self, began: float) -> None:
        """A call has ended, however. `began` is from perf_counter()."""
        seconds = perf_counter() - began
        self.seconds += seconds
        self.buckets[bisect_left(BOUNDS_SECONDS, seconds)] += 1

    def add(self, other: "Tally", factor: int = 1) -> None:
        self.buckets = [a + factor * b for a, b in zip(self.buckets, other.buckets, strict=True)]
        self.seconds += factor * other.seconds
        self.received_bytes += factor * other.received_bytes
        self.sent_bytes += factor * other.sent_bytes
        for code, count in other.errors.items():
            self.errors[code] += factor * count

    def quantile_seconds(self, share: float) -> float | None:
        """Interpolated within a bucket, as Prometheus does it. None without calls."""
        rank, lower = share * self.calls, 0.0
        if not rank:
            return None
        for upper, count in zip(BOUNDS_SECONDS, self.buckets, strict=False):
            if rank <= count:
                return lower + (upper - lower) * rank / count
            rank, lower = rank - count, upper
        return lower
