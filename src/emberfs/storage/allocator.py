"""The free blocks of a disk. Nothing is stored: what the index does not name is free."""

from collections.abc import Iterable

from sortedcontainers import SortedDict, SortedList

from emberfs.errors import InvariantError
from emberfs.storage.disk import FILE_BLOCKS, DiskFullError
from emberfs.storage.record import Run


class Allocator:
    def __init__(self, capacity_blocks: int, used: Iterable[Run]) -> None:
        """`used` is in order. Some of it may lie beyond a capacity that has been lowered."""
        self.used_blocks = 0
        self._capacity_blocks = capacity_blocks
        self._by_start: SortedDict[int, int] = SortedDict()
        self._by_size: SortedList[tuple[int, int]] = SortedList()
        end = 0
        for first, count in used:
            if first < end:
                raise InvariantError(f"two chunks own block {first}")
            self._add_gap(end, first)
            self.used_blocks += count
            end = first + count
        self._add_gap(end, capacity_blocks + capacity_blocks // (FILE_BLOCKS - 1))

    @property
    def free_blocks(self) -> int:
        return max(self._capacity_blocks - self.used_blocks, 0)

    def free_runs(self) -> list[Run]:
        return list(self._by_start.items())

    def allocate(self, count: int) -> list[Run]:
        """The tightest run that fits, else as few as will do."""
        if count > self.free_blocks:
            raise DiskFullError
        self.used_blocks += count
        runs = []
        while count:
            best = min(self._by_size.bisect_left((count, 0)), len(self._by_size) - 1)
            size, first = self._by_size[best]
            self._remove(first)
            taken = min(size, count)
            if taken < size:
                self._insert(first + taken, size - taken)
            runs.append((first, taken))
            count -= taken
        return runs

    def release(self, runs: Iterable[Run]) -> None:
        for first, count in runs:
            end = first + count
            before = next(self._by_start.irange(maximum=end - 1, reverse=True), None)
            if before is not None:
                if before + self._by_start[before] > first:
                    raise InvariantError(f"blocks {first} to {end} are released twice")
                if before + self._by_start[before] == first:
                    first -= self._remove(before)
            if end in self._by_start:
                end += self._remove(end)
            self._insert(first, end - first)
            self.used_blocks -= count

    def _add_gap(self, first: int, end: int) -> None:
        while first < end:
            last_in_file = first | (FILE_BLOCKS - 1)
            if first < last_in_file:
                self._insert(first, min(end, last_in_file) - first)
            first = last_in_file + 1

    def _insert(self, first: int, count: int) -> None:
        self._by_start[first] = count
        self._by_size.add((count, first))

    def _remove(self, first: int) -> int:
        count: int = self._by_start.pop(first)
        self._by_size.remove((count, first))
        return count
