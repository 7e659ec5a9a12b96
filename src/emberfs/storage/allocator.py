"""The free blocks of a disk. Nothing is stored: what the index does not name is free."""

from collections.abc import Iterable
from itertools import starmap

from sortedcontainers import SortedDict, SortedList

from emberfs.errors import InvariantError
from emberfs.storage.disk import FILE_BLOCKS, DiskFullError
from emberfs.storage.record import Run

_PLACES = 1 << 56


class Allocator:
    def __init__(self, capacity_blocks: int, used: Iterable[Run]) -> None:
        """`used` is in order. Some of it may lie beyond a capacity that has been lowered."""
        self.used_blocks = 0
        self._capacity_blocks = capacity_blocks
        gaps: dict[int, int] = {}
        end = 0
        for first, count in used:
            if first < end:
                raise InvariantError(f"two chunks own block {first}")
            _add_gap(gaps, end, first)
            self.used_blocks += count
            end = first + count
        _add_gap(gaps, end, capacity_blocks + capacity_blocks // (FILE_BLOCKS - 1))
        self._by_start: SortedDict[int, int] = SortedDict(gaps)
        del gaps
        self._by_size: SortedList[int] = SortedList(starmap(_size_key, self._by_start.items()))

    @property
    def free_blocks(self) -> int:
        return max(self._capacity_blocks - self.used_blocks, 0)

    def free_runs(self, min_blocks: int = 1) -> list[Run]:
        keys = self._by_size.irange(_size_key(0, min_blocks))
        return sorted((key % _PLACES, key // _PLACES) for key in keys)

    def allocate(self, count: int) -> list[Run]:
        """The tightest run that fits, else as few as will do."""
        if count > self.free_blocks:
            raise DiskFullError
        self.used_blocks += count
        runs = []
        while count:
            best = min(self._by_size.bisect_left(_size_key(0, count)), len(self._by_size) - 1)
            size, first = divmod(self._by_size[best], _PLACES)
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

    def _insert(self, first: int, count: int) -> None:
        self._by_start[first] = count
        self._by_size.add(_size_key(first, count))

    def _remove(self, first: int) -> int:
        count: int = self._by_start.pop(first)
        self._by_size.remove(_size_key(first, count))
        return count


def _size_key(first: int, count: int) -> int:
    """Takes half the memory of a pair."""
    return count * _PLACES + first


def _add_gap(gaps: dict[int, int], first: int, end: int) -> None:
    while first < end:
        last_in_file = first | (FILE_BLOCKS - 1)
        if first < last_in_file:
            gaps[first] = min(end, last_in_file) - first
        first = last_in_file + 1
