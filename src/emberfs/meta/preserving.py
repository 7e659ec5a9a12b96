"""Keeps the old value of each row that changes during a dump, so that the dump is one snapshot.

Every transaction reads the dump's mark, so it commits either before the dump begins or knowing of
it. A row and its old value change together. In any snapshot, then, a row without an old value is
as it was at the beginning, and so two writers that both find none store the same one.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from emberfs.kv.interface import MAX_RANGE_ROWS, Transaction
from emberfs.meta import keys

_ABSENT = b"\0"
_PRESENT = b"\1"


def unpack_old(stored: bytes) -> bytes | None:
    return None if stored == _ABSENT else stored[1:]


class PreservingTransaction:
    """Holds writes back until the next read or `flush`, since only those can read the old rows."""

    def __init__(self, kv: Transaction, dump: int) -> None:
        self.wrote = False
        self._kv = kv
        self._dump = dump
        self._held: list[tuple[bytes | keys.Bounds, Callable[[], None]]] = []
        self._turn = asyncio.Lock()

    async def get(self, key: bytes, *, snapshot: bool = False) -> bytes | None:
        await self.flush()
        return await self._kv.get(key, snapshot=snapshot)

    async def get_many(
        self, keys: Sequence[bytes], *, snapshot: bool = False
    ) -> list[bytes | None]:
        await self.flush()
        return await self._kv.get_many(keys, snapshot=snapshot)

    async def range(
        self, begin: bytes, end: bytes, *, limit: int = MAX_RANGE_ROWS, snapshot: bool = False
    ) -> list[tuple[bytes, bytes]]:
        await self.flush()
        return await self._kv.range(begin, end, limit=limit, snapshot=snapshot)

    def set(self, key: bytes, value: bytes) -> None:
        self._held.append((key, partial(self._kv.set, key, value)))

    def clear(self, key: bytes) -> None:
        self._held.append((key, partial(self._kv.clear, key)))

    def clear_range(self, begin: bytes, end: bytes) -> None:
        self._held.append(((begin, end), partial(self._kv.clear_range, begin, end)))

    def add(self, key: bytes, amount: int) -> None:
        self._held.append((key, partial(self._kv.add, key, amount)))

    def max(self, key: bytes, least: int) -> None:
        self._held.append((key, partial(self._kv.max, key, least)))

    async def flush(self) -> None:
        async with self._turn:
            held, self._held = self._held, []
            changed: list[bytes] = []
            for place, _ in held:
                if isinstance(place, bytes):
                    if keys.is_lasting(place):
                        changed.append(place)
                elif keys.is_lasting(place[0]):
                    # Not a snapshot read: the clear would also take a row that was added since.
                    changed += [key for key, _ in await keys.scan(self._kv, place, snapshot=False)]
            if changed:
                await self._preserve(list(dict.fromkeys(changed)))
            for _, write in held:
                self.wrote = True
                write()

    async def _preserve(self, changed: list[bytes]) -> None:
        homes = [keys.old_value(self._dump, key) for key in changed]
        found = await self._kv.get_many([*homes, *changed], snapshot=True)
        for home, kept, value in zip(homes, found, found[len(homes) :], strict=False):
            if kept is None:
                self._kv.set(home, _ABSENT if value is None else _PRESENT + value)
