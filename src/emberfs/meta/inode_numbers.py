"""Inode numbers, which each server takes in blocks so that creates do not conflict."""

from emberfs.kv.interface import Store, Transaction, decode_counter, encode_counter
from emberfs.meta import keys

BLOCK = 4096


class InodeNumbers:
    """A number taken by an attempt that does not commit is skipped, never reused."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._next = 0
        self._end = 0

    async def take(self) -> int:
        if self._next == self._end:
            self._next = await self._store.transact(_reserve)
            self._end = self._next + BLOCK
        self._next += 1
        return self._next - 1


async def _reserve(transaction: Transaction) -> int:
    first = decode_counter(await transaction.get(keys.NEXT_INODE))
    transaction.set(keys.NEXT_INODE, encode_counter(first + BLOCK))
    return first
