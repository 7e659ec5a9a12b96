"""Locks as they are stored: a row for each that is held or waited for, found also by session.

Shared locks have a range of their own, which a request for another need not read. So any number of
readers take theirs at a constant cost, and without conflicts.
"""

from collections.abc import Sequence

from emberfs.kv.interface import MAX_RANGE_ROWS, Transaction, decode_counter, prefix_range
from emberfs.meta import keys
from emberfs.meta.lock_rules import LockTable
from emberfs.proto.meta_pb2 import Lock

MAX_PER_FILE = MAX_RANGE_ROWS
"""Held or waited for."""
_RELEASED_PER_TRANSACTION = 1000

Rows = dict[bytes, Lock]


class LockRows:
    """One file's flocks, or its locks on ranges, in one transaction."""

    def __init__(self, transaction: Transaction, inode: int, flock: bool) -> None:
        self.touched = 0
        """Rows, so far."""
        self._kv = transaction
        self._inode = inode
        self._flock = flock

    async def queue(self) -> Rows:
        return await self._read(keys.lock_queue(self._inode, self._flock))

    async def table(self, queue: Rows, *, with_shared: bool) -> LockTable:
        exclusive = await self._read(keys.locks(self._inode, self._flock, Lock.EXCLUSIVE))
        shared: Rows = {}
        if with_shared:
            shared = await self._read(keys.locks(self._inode, self._flock, Lock.SHARED))
        return LockTable(list(exclusive.values()), list(shared.values()), list(queue.values()))

    async def owned(self, lock: Lock) -> Rows:
        """All that this lock's owner holds."""
        shared = await self._read(self._owner_prefix(lock, Lock.SHARED))
        return shared | await self._read(self._owner_prefix(lock, Lock.EXCLUSIVE))

    async def has_room(self, rows: int) -> bool:
        # Requests that race can pass the limit only by not reading each other's rows, and so only
        # with shared locks. `_read` goes on past it.
        count = decode_counter(await self._kv.get(keys.lock_count(self._inode), snapshot=True))
        return rows <= 0 or count + rows <= MAX_PER_FILE

    def replace(self, before: Rows, after: Sequence[Lock]) -> None:
        rows = {
            keys.numbered(self._owner_prefix(each, each.mode), each.start): each for each in after
        }
        for key, lock in before.items():
            if rows.get(key) != lock:
                self.drop(key, lock)
        for key, lock in rows.items():
            if before.get(key) != lock:
                self._add(key, lock)

    def enqueue(self, lock: Lock) -> None:
        queue = keys.lock_queue(self._inode, self._flock)
        self._add(keys.numbered(queue, lock.place, lock.session, lock.wait), lock)

    def drop(self, key: bytes, lock: Lock) -> None:
        self.touched += 2
        _drop(self._kv, lock.session, key)

    def _add(self, key: bytes, lock: Lock) -> None:
        self.touched += 2
        self._kv.set(key, lock.SerializeToString())
        self._kv.set(keys.session_lock(lock.session, key), b"")
        _count(self._kv, self._inode, 1)

    def _owner_prefix(self, lock: Lock, mode: int) -> bytes:
        return keys.owned_locks(self._inode, self._flock, mode, lock.session, lock.owner)

    async def _read(self, prefix: bytes) -> Rows:
        begin, end = prefix_range(prefix)
        rows: Rows = {}
        while True:
            page = await self._kv.range(begin, end)
            self.touched += 1 + len(page)
            rows.update((key, Lock.FromString(value)) for key, value in page)
            if len(page) < MAX_RANGE_ROWS:
                return rows
            begin = page[-1][0] + b"\0"


async def release_some(transaction: Transaction, ended: Sequence[int]) -> bool:
    """For sessions that the chains have fenced and drained. Returns whether there may be more."""
    room = _RELEASED_PER_TRANSACTION
    for session in ended:
        index = await transaction.range(*keys.siblings(keys.session_lock(session, b"")), limit=room)
        lock_keys = [keys.name_in(key) for key, _ in index]
        for key, stored in zip(lock_keys, await transaction.get_many(lock_keys), strict=True):
            if stored is None:  # It went with its file.
                transaction.clear(keys.session_lock(session, key))
            else:
                _drop(transaction, session, key)
        room -= len(index)
        if not room:
            return True
    return False


def _drop(transaction: Transaction, session: int, key: bytes) -> None:
    transaction.clear(key)
    transaction.clear(keys.session_lock(session, key))
    _count(transaction, keys.first_number(key), -1)


def _count(transaction: Transaction, inode: int, change: int) -> None:
    transaction.add(keys.lock_count(inode), change)
    transaction.add(keys.lock_version(inode), 1)
