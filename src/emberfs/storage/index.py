"""A disk's index: an LMDB database, under the entries that so far only the journal has."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import lmdb
from sortedcontainers import SortedList

from emberfs.kv.lmdb_files import Headroom
from emberfs.storage.data_files import FULL
from emberfs.storage.disk import DiskFullError, Entries


class _Recent:
    def __init__(self) -> None:
        self.entries: dict[bytes, bytes | None] = {}
        self._order: SortedList[bytes] = SortedList()

    def between(self, begin: bytes, end: bytes) -> dict[bytes, bytes | None]:
        """Sorted only on demand, since most rounds see no scan. Keys are never taken out."""
        if len(self._order) < len(self.entries):
            self._order.update(list(self.entries)[len(self._order) :])
        return {key: self.entries[key] for key in self._order.irange(begin, end, (True, False))}


class Index:
    """One thread reads while another changes it. Reads raise lmdb.Error if it is broken."""

    def __init__(self, path: Path, map_bytes: int) -> None:
        self._store = lmdb.open(
            str(path), subdir=False, map_size=map_bytes, mode=0o600, readahead=False
        )
        # A process that died may have left a commit in the page cache only.
        self._store.sync(True)
        self._headroom = Headroom(path)
        self._recent = _Recent()

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        recent = self._recent.entries  # First: they are dropped once the database has them.
        with self._store.begin() as txn:
            stored = map(txn.get, keys)
            return list(map(recent.get, keys, stored) if recent else stored)

    def scan(self, begin: bytes, end: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        recent = self._recent.between(begin, end)
        with self._store.begin() as txn:
            cursor = txn.cursor()
            found = cursor if cursor.set_range(begin) else ()
            within = itertools.takewhile(lambda row: row[0] < end, found)
            # Each recent key hides at most one row, so the first `limit` below have no gap.
            rows = list(itertools.islice(within, limit + len(recent)))
        if not recent:
            return rows
        merged = sorted((dict(rows) | recent).items())
        return [(key, value) for key, value in merged if value is not None][:limit]

    def note(self, entries: Entries) -> None:
        self._recent.entries.update(entries)

    def save(self, entries: Entries) -> None:
        """Makes all that was noted durable, and then these, in one transaction."""
        entries = {**self._recent.entries, **entries}
        try:
            with self._store.begin(write=True) as txn:
                self._headroom.keep(self._store.info()["last_pgno"])
                # One call, since each gives up the GIL and has to win it back from the loop.
                txn.cursor().putmulti([(k, v) for k, v in entries.items() if v is not None])
                for key, value in entries.items():
                    if value is None:
                        txn.delete(key)
        except lmdb.Error as error:
            full = isinstance(error, lmdb.DiskError | lmdb.MapFullError)
            if full or any(os.strerror(number) in str(error) for number in FULL):
                raise DiskFullError from error
            raise OSError(f"the index cannot be written: {error}") from error
        self._recent = _Recent()

    def close(self) -> None:
        self._store.close()
