"""Reads the meta servers' store as it was at one moment, however long that takes.

No engine's own snapshot is used: FoundationDB's lasts five seconds, and on the others a long one
keeps all space from being reused. `meta/preserving.py` is the writers' half.
"""

import secrets
import time
from collections.abc import AsyncIterator
from functools import partial

from emberfs.admin.backup.file import Rows
from emberfs.admin.backup.stores import erase, lasting_ranges
from emberfs.errors import SetupError
from emberfs.kv.closure import read_closure
from emberfs.kv.interface import Store, Transaction, decode_counter
from emberfs.meta import keys
from emberfs.meta.preserving import unpack_old
from emberfs.proto.meta_records_pb2 import DumpMark

LEASE_SECONDS = 60.0
"""For how long writers go on keeping old values for a dump that has died."""


class Snapshot:
    def __init__(self, store: Store, lease_seconds: float = LEASE_SECONDS) -> None:
        self._store = store
        self._lease_seconds = lease_seconds
        self._id = secrets.randbelow((1 << 63) - 1) + 1
        self._renewed = 0.0

    async def begin(self) -> None:
        async def mark(kv: Transaction) -> None:
            other = await _read_mark(kv)
            left_ns = 0 if other.id == self._id else other.expires_ns - time.time_ns()
            # A retired store has no writer, so a later dump may as well take over.
            if left_ns > 0 and not await read_closure(kv):
                raise SetupError(
                    "another dump of this cluster is running, or has just died; "
                    f"try again when it ends, or in {left_ns // 10**9 + 1} s"
                )
            kv.max(keys.DUMPED_BELOW, decode_counter(await kv.get(keys.NEXT_INODE)))
            self._set_mark(kv)

        self._renewed = time.monotonic()
        await self._store.transact(mark)
        first, past = keys.OLD_VALUES
        for left_behind in (first, self._old(b"")), (self._old(b"\xff"), past):
            await erase(self._store, left_behind, self._require_mark)
            await self._renew()

    async def pages(self) -> AsyncIterator[Rows]:
        for (begin, end), limit in lasting_ranges():
            while begin < end:
                await self._renew()
                rows, begin = await self._store.transact(partial(self._page, begin, end, limit))
                yield rows

    async def end(self) -> None:
        async def unmark(kv: Transaction) -> None:
            if (await _read_mark(kv)).id == self._id:
                kv.clear(keys.DUMP)

        await self._store.transact(unmark)
        await erase(self._store, keys.siblings(self._old(b"")), _read_mark)

    async def _page(
        self, begin: bytes, end: bytes, limit: int, kv: Transaction
    ) -> tuple[Rows, bytes]:
        """The rows, and where the next page begins."""
        await self._require_mark(kv)
        current = await kv.range(begin, end, limit=limit, snapshot=True)
        if len(current) == limit:
            end = current[-1][0] + b"\0"
        old = await kv.range(self._old(begin), self._old(end), limit=limit, snapshot=True)
        if len(old) == limit:
            end = keys.name_in(old[-1][0]) + b"\0"
        rows: dict[bytes, bytes | None] = {key: value for key, value in current if key < end}
        rows |= {keys.name_in(key): unpack_old(value) for key, value in old}
        return sorted((key, value) for key, value in rows.items() if value is not None), end

    async def _renew(self) -> None:
        async def renew(kv: Transaction) -> None:
            await self._require_mark(kv)
            self._set_mark(kv)

        # Seldom, since it makes every mutation that is under way run again.
        if time.monotonic() - self._renewed > self._lease_seconds / 4:
            self._renewed = time.monotonic()
            await self._store.transact(renew)

    async def _require_mark(self, kv: Transaction) -> None:
        if (await _read_mark(kv)).id != self._id:
            raise SetupError(
                "the cluster gave up this dump, which stalled or met a change too large to keep; "
                "run it again, on a machine whose clock agrees with the meta servers'"
            )

    def _set_mark(self, kv: Transaction) -> None:
        expires_ns = time.time_ns() + int(self._lease_seconds * 10**9)
        kv.set(keys.DUMP, DumpMark(id=self._id, expires_ns=expires_ns).SerializeToString())

    def _old(self, key: bytes) -> bytes:
        return keys.old_value(self._id, key)


async def _read_mark(kv: Transaction) -> DumpMark:
    return DumpMark.FromString(await kv.get(keys.DUMP) or b"")
