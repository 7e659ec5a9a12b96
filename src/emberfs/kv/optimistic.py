"""Optimistic transactions over any ordered table that has snapshots and one writer at a time.

A transaction reads a snapshot, remembers what it saw, and buffers its writes. The writer commits it
only if those reads would see the same again. It then has the effect of running whole at that
moment, which is what makes it serializable.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from typing import Protocol

from emberfs.kv.interface import MAX_RANGE_ROWS, Snapshot, decode_counter, encode_counter

Rows = list[tuple[bytes, bytes]]
_Step = tuple[Callable[[int, int], int], int]
_Write = bytes | None | list[_Step]
"""A value, a deletion, or atomic steps from whatever is stored at the commit."""


class Table(Snapshot, Protocol):
    """The latest state, held by the one writer."""

    def put_many(self, rows: Rows, /) -> None: ...

    def delete(self, key: bytes, /) -> None: ...

    def delete_range(self, begin: bytes, end: bytes, /) -> None: ...


class OptimisticTransaction:
    """An engine adds `commit`, which calls `is_current` and `apply` as the writer."""

    __slots__ = ("_cleared", "_seen", "_seen_ranges", "_snapshot", "_writes", "_written_keys")

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._seen: dict[bytes, bytes | None] = {}
        self._seen_ranges: list[tuple[bytes, bytes, Rows]] = []
        # Sorted and disjoint. They take effect first: a clear drops the earlier writes within it.
        self._cleared: list[tuple[bytes, bytes]] = []
        self._writes: dict[bytes, _Write] = {}
        self._written_keys: list[bytes] = []

    async def get(self, key: bytes, *, snapshot: bool = False) -> bytes | None:
        return self._get(key, snapshot)

    async def get_many(
        self, keys: Sequence[bytes], *, snapshot: bool = False
    ) -> list[bytes | None]:
        return [self._get(key, snapshot) for key in keys]

    async def range(
        self, begin: bytes, end: bytes, *, limit: int = MAX_RANGE_ROWS, snapshot: bool = False
    ) -> Rows:
        if snapshot and not (self._writes or self._cleared):
            return self._snapshot.range(begin, end, limit)
        written = self._written_keys[self._written_slice(begin, end)]
        # Each of our writes can hide one stored row.
        wanted = limit + len(written)
        parts = []
        rows: Rows = []
        for low, high in self._uncleared(begin, end):
            if len(rows) < wanted:
                stored = self._snapshot.range(low, high, wanted - len(rows))
                parts.append((low, high, stored))
                rows += stored
        if written:
            merged: dict[bytes, bytes | None] = dict(rows)
            for key in written:
                merged[key] = _after(self._writes[key], merged.get(key))
            rows = sorted((key, value) for key, value in merged.items() if value is not None)
            del rows[limit:]
        if not snapshot:
            # What lies beyond the last row of a full answer had no effect on it.
            stop = rows[-1][0] + b"\0" if len(rows) == limit else end
            for low, high, stored in parts:
                if low < stop:
                    seen = stored[: bisect_left(stored, (stop,))]
                    self._seen_ranges.append((low, min(high, stop), seen))
        return rows

    def set(self, key: bytes, value: _Write) -> None:
        if key not in self._writes:
            insort(self._written_keys, key)
        self._writes[key] = value

    def clear(self, key: bytes) -> None:
        self.set(key, None)

    def clear_range(self, begin: bytes, end: bytes) -> None:
        within = self._written_slice(begin, end)
        for key in self._written_keys[within]:
            del self._writes[key]
        del self._written_keys[within]
        for gap in self._uncleared(begin, end):
            insort(self._cleared, gap)

    def add(self, key: bytes, amount: int) -> None:
        self._step(key, (int.__add__, amount))

    def max(self, key: bytes, least: int) -> None:
        self._step(key, (max, least))

    def is_current(self, table: Snapshot) -> bool:
        return list(map(table.get, self._seen)) == list(self._seen.values()) and all(
            table.range(begin, end, len(rows) + 1) == rows for begin, end, rows in self._seen_ranges
        )

    def apply(self, table: Table) -> None:
        for begin, end in self._cleared:
            table.delete_range(begin, end)
        rows, writes = [], self._writes
        for key in self._written_keys:
            write = writes[key]
            value = _after(write, table.get(key)) if isinstance(write, list) else write
            if value is None:
                table.delete(key)
            else:
                rows.append((key, value))
        table.put_many(rows)

    def _get(self, key: bytes, snapshot: bool) -> bytes | None:
        write = self._writes.get(key, _NO_STEPS)
        if not isinstance(write, list):
            return write
        if self._cleared and not self._uncleared(key, key + b"\0"):
            return _after(write, None)
        stored = self._snapshot.get(key)
        if not snapshot:
            self._seen[key] = stored
        return _after(write, stored) if write else stored

    def _step(self, key: bytes, step: _Step) -> None:
        if key not in self._writes:
            self.set(key, [step])
        elif isinstance(write := self._writes[key], list):
            write.append(step)
        else:
            self._writes[key] = _after([step], write)

    def _written_slice(self, begin: bytes, end: bytes) -> slice:
        return slice(bisect_left(self._written_keys, begin), bisect_left(self._written_keys, end))

    def _uncleared(self, begin: bytes, end: bytes) -> list[tuple[bytes, bytes]]:
        gaps = []
        first = max(bisect_left(self._cleared, (begin,)) - 1, 0)
        for low, high in self._cleared[first : bisect_left(self._cleared, (end,))]:
            if begin < low:
                gaps.append((begin, low))
            begin = max(begin, high)
        if begin < end:
            gaps.append((begin, end))
        return gaps


_NO_STEPS: list[_Step] = []


def _after(write: _Write, stored: bytes | None) -> bytes | None:
    if not isinstance(write, list):
        return write
    for combine, operand in write:
        stored = encode_counter(combine(decode_counter(stored), operand))
    return stored
