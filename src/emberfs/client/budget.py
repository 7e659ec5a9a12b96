"""The memory that all of a client's unacknowledged writes may take."""

import asyncio
from collections import deque
from collections.abc import Callable


class WriteBudget:
    """First come, first served, so that no writer starves."""

    def __init__(self, limit_bytes: int) -> None:
        self.used_bytes = 0
        self.idle_holders: dict[Callable[[], None], None] = {}
        """For each file that holds back partial chunks, the call that sends them."""
        self._limit_bytes = limit_bytes
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, size_bytes: int) -> None:
        if not self._waiters and self._fits(size_bytes):
            self.used_bytes += size_bytes
            return
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.append((size_bytes, waiter))
        # Partial chunks wait for more data, which may be the very data that waits here.
        for send in list(self.idle_holders):
            send()
        try:
            await waiter
        except asyncio.CancelledError:
            self.give(0 if waiter.cancelled() else size_bytes)
            raise

    def give(self, size_bytes: int) -> None:
        self.used_bytes -= size_bytes
        while self._waiters:
            wanted_bytes, waiter = self._waiters[0]
            if not waiter.cancelled():
                if not self._fits(wanted_bytes):
                    return
                self.used_bytes += wanted_bytes
                waiter.set_result(None)
            self._waiters.popleft()

    def _fits(self, size_bytes: int) -> bool:
        return not self.used_bytes or self.used_bytes + size_bytes <= self._limit_bytes
