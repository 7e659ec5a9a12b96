"""A disk's space: what is promised to writes, and when released blocks may be used again."""

from collections import deque
from collections.abc import Iterable

from emberfs.runtime import Clock
from emberfs.runtime.tasks import Signal
from emberfs.storage.allocator import Allocator
from emberfs.storage.disk import Disk
from emberfs.storage.record import Run, join_runs

RESERVATION_SECONDS = 20.0
MIN_RESERVE_BLOCKS = 256
DISCARD_BLOCKS = 16
"""An overwrite that frees less keeps its room in the data file, for the next write to use."""


class Space:
    def __init__(self, clock: Clock, disk: Disk, used: Iterable[Run]) -> None:
        self.allocator = Allocator(disk.capacity_blocks, used)
        self.unwritten_blocks = 0
        """Allocated, and not yet taken from the file system underneath."""
        self._clock = clock
        self._disk = disk
        self._reservations: dict[int, tuple[int, float]] = {}
        self._reads: dict[int, None] = {}  # Tickets, oldest first.
        self._last_ticket = 0
        self._retired: deque[tuple[int, list[Run], bool]] = deque()
        self._progress = Signal()

    def writable_blocks(self) -> int:
        """Keeps back 1% for truncates, repair and resync, which copy before they free."""
        reserve = max(self._disk.capacity_blocks // 100, MIN_RESERVE_BLOCKS)
        spare = self._disk.spare_blocks() - self.unwritten_blocks
        return max(min(self.allocator.free_blocks - reserve, spare), 0)

    def reserve(self, chain: int, blocks: int) -> bool:
        """For the chain's next update, in place of its last reservation."""
        now = self._clock.monotonic()
        self.unreserve(chain)
        promised = sum(count for count, until in self._reservations.values() if until > now)
        if promised + blocks > self.writable_blocks():
            return False
        self._reservations[chain] = blocks, now + RESERVATION_SECONDS
        return True

    def unreserve(self, chain: int) -> None:
        self._reservations.pop(chain, None)

    def begin_read(self) -> int:
        """Take it in the same turn of the loop as the index entries whose blocks are read."""
        self._last_ticket += 1
        self._reads[self._last_ticket] = None
        return self._last_ticket

    def end_read(self, ticket: int) -> None:
        del self._reads[ticket]
        if self._retired:
            self._progress.notify()

    def retire(self, runs: list[Run], *, for_good: bool) -> None:
        """The index durably names these blocks no more, but earlier reads may still use them."""
        if runs:
            self._retired.append((self._last_ticket, runs, for_good))
            self._progress.notify()

    async def reclaim(self) -> None:
        while True:
            oldest_read = next(iter(self._reads), self._last_ticket + 1)
            unwanted: list[Run] = []
            while self._retired and self._retired[0][0] < oldest_read:
                _, runs, for_good = self._retired.popleft()
                if for_good or sum(count for _, count in runs) >= DISCARD_BLOCKS:
                    unwanted += runs
                else:
                    self.allocator.release(runs)
            if unwanted:
                unwanted = join_runs(unwanted)
                await self._disk.discard(unwanted)
                self.allocator.release(unwanted)
            else:
                await self._progress.wait()
