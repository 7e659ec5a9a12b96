"""A cluster's two stores, and walks over them that take many transactions."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from emberfs.admin.backup.file import Rows
from emberfs.kv.interface import Store, Transaction
from emberfs.meta import keys
from emberfs.meta.inspection import XATTR_PAGE_ROWS

PAGE_ROWS = 2000

Guard = Callable[[Transaction], Awaitable[object]]
"""Runs first in each transaction, and raises if the work must stop."""


@dataclass(frozen=True, slots=True)
class Stores:
    manager: Store
    meta: Store

    async def close(self) -> None:
        await self.manager.close()
        await self.meta.close()


def lasting_ranges() -> list[tuple[keys.Bounds, int]]:
    """All of the meta servers' store that a dump holds, with the rows that make a page of it."""

    def page_rows(first: int) -> int:
        if first in keys.PASSING:
            return 0
        return XATTR_PAGE_ROWS if first == keys.XATTRS[0][0] else PAGE_ROWS

    runs = [(rows, list(firsts)) for rows, firsts in groupby(range(255), page_rows) if rows]
    return [((bytes(run[:1]), bytes([run[-1] + 1])), rows) for rows, run in runs]


async def pages(store: Store, bounds: keys.Bounds, page_rows: int) -> AsyncIterator[Rows]:
    """For a store that nothing changes meanwhile."""
    begin, end = bounds
    while rows := await store.transact(partial(_page, begin, end, page_rows)):
        yield rows
        begin = rows[-1][0] + b"\0"


async def _page(begin: bytes, end: bytes, limit: int, kv: Transaction) -> Rows:
    return await kv.range(begin, end, limit=limit, snapshot=True)


async def erase(store: Store, bounds: keys.Bounds, guard: Guard) -> None:
    """By pages: on some engines a clear takes time for each row."""
    begin, end = bounds
    limit = XATTR_PAGE_ROWS

    async def erase_page(kv: Transaction) -> Rows:
        await guard(kv)
        if rows := await _page(begin, end, limit, kv):
            kv.clear_range(begin, rows[-1][0] + b"\0")
        return rows

    while rows := await store.transact(erase_page):
        begin = rows[-1][0] + b"\0"
        limit = PAGE_ROWS if max(len(value) for _, value in rows) < 1024 else XATTR_PAGE_ROWS
