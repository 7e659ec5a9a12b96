"""One limit on the rate of all that a disk sends for moves."""

import asyncio
from collections.abc import Callable

from emberfs.runtime import Clock

LOOK_SECONDS = 0.25
"""A wait notices within this long that the limit has changed, or that it is no longer wanted."""


class Pace:
    def __init__(self, clock: Clock) -> None:
        self.bytes_per_second = 0
        """0 is no limit."""
        self._clock = clock
        self._sent_bytes = 0
        self._paid_bytes = 0.0
        self._paid_at = clock.monotonic()

    async def pay(self, sent_bytes: int, wanted: Callable[[], bool]) -> None:
        """Waits until these bytes, and all before them, have had their time."""
        self._settle()
        self._sent_bytes += sent_bytes
        goal = self._sent_bytes
        while (owed := goal - self._settle()) >= 1 and wanted():
            await asyncio.sleep(min(owed / self.bytes_per_second + 0.001, LOOK_SECONDS))

    def _settle(self) -> float:
        now, rate = self._clock.monotonic(), self.bytes_per_second
        earned = (now - self._paid_at) * rate if rate else self._sent_bytes
        # Idle time earns a little, which covers the time that a step itself takes.
        self._paid_bytes = min(self._paid_bytes + earned, self._sent_bytes + rate * LOOK_SECONDS)
        self._paid_at = now
        return self._paid_bytes
