"""Listing directories, a page of entries at a time.

Offsets 0 and 1 are "." and "..". Later ones name a page and a place in it, and each page begins
after the last name of the one before, so entries that come and go move no others.
"""

import functools
import itertools
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from emberfs.fuse._libfuse import Request, Stat
from emberfs.fuse.context import Context
from emberfs.fuse.convert import caller_of, stat_of
from emberfs.fuse.dispatch import Handler
from emberfs.proto.meta_pb2 import Entry, Location

PAGE_ENTRIES = 1024
KEPT_PAGES = 4
_DOTS = 2
_OFFSETS_PER_PAGE = PAGE_ENTRIES + 1

_Listed = tuple[bytes, int, int, Stat | None, int]


@dataclass(frozen=True, slots=True)
class _Page:
    entries: Sequence[Entry]
    more: bool
    parent: int
    asked_at: float
    changes: int
    """How many changes this mount had made when the page was asked for."""


@dataclass(slots=True)
class _Stream:
    directory: int
    starts: dict[int, bytes] = field(default_factory=lambda: {0: b""})
    """For each page reached so far, the name that it follows."""
    pages: dict[int, _Page] = field(default_factory=dict)


class Directories:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._numbers = itertools.count(1)
        self._streams: dict[int, _Stream] = {}
        self._changes = 0

    def outdating(self, handler: Handler) -> Handler:
        """Wraps a handler after which the attributes in fetched pages may be out of date."""

        @functools.wraps(handler)
        async def counted(*arguments: object) -> None:
            try:
                await handler(*arguments)
            finally:
                self._changes += 1

        return counted

    async def opendir(self, request: Request, inode_id: int) -> None:
        number = next(self._numbers)
        if request.reply_open(number):
            self._streams[number] = _Stream(inode_id)

    async def releasedir(self, request: Request, number: int) -> None:
        del self._streams[number]
        request.reply()

    async def readdir(self, request: Request, number: int, offset: int, size: int) -> None:
        await self._list(request, number, offset, size, plus=False)

    async def readdirplus(self, request: Request, number: int, offset: int, size: int) -> None:
        await self._list(request, number, offset, size, plus=True)

    async def _list(
        self, request: Request, number: int, offset: int, size: int, *, plus: bool
    ) -> None:
        stream = self._streams[number]
        if not offset:
            stream = self._streams[number] = _Stream(stream.directory)
        index, place = divmod(max(offset - _DOTS, 0), _OFFSETS_PER_PAGE)
        page = await self._page(request, stream, index, plus)
        while page and page.more and place >= len(page.entries) and offset >= _DOTS:
            index, place = index + 1, 0
            page = await self._page(request, stream, index, plus)
        if page is None:
            request.reply_data(b"")
            return
        age = time.monotonic() - page.asked_at
        name_seconds = self._context.name_seconds - age
        with_stats = plus and name_seconds > 0 and page.changes == self._changes
        dots: list[_Listed] = [
            (b".", stream.directory, stat.S_IFDIR, None, 1),
            (b"..", page.parent or stream.directory, stat.S_IFDIR, None, 2),
        ]
        entries = itertools.chain(dots[offset:], self._entries(page, index, place, with_stats))
        request.reply_listing(size, entries, plus, name_seconds, self._context.stat_seconds - age)

    def _entries(self, page: _Page, index: int, start: int, with_stats: bool) -> Iterator[_Listed]:
        first_offset = _DOTS + index * _OFFSETS_PER_PAGE
        for place in range(start, len(page.entries)):
            entry, found = page.entries[place], None
            # A new size for an open file must wait for its pages, which LOOKUP sees to.
            if with_stats and entry.inode.id and not self._context.pages.is_open(entry.id):
                found = stat_of(entry.inode)
            yield entry.name, entry.id, entry.type, found, first_offset + place + 1

    async def _page(
        self, request: Request, stream: _Stream, index: int, plus: bool
    ) -> _Page | None:
        """None if the directory ends before that page."""
        while index not in stream.pages:
            nearest = min(index, len(stream.starts) - 1)
            page = await self._fetch(request, stream, nearest, plus)
            if nearest < index and not page.more:
                return None
        return stream.pages[index]

    async def _fetch(self, request: Request, stream: _Stream, index: int, plus: bool) -> _Page:
        asked_at, changes = time.monotonic(), self._changes
        result = await self._context.core.list(
            caller_of(request),
            Location(base=stream.directory),
            after=stream.starts[index],
            limit=PAGE_ENTRIES,
            with_inodes=plus,
        )
        page = _Page(result.entries, result.more, result.inode.parent, asked_at, changes)
        if page.more:
            last = page.entries[-1].name if page.entries else stream.starts[index]
            if stream.starts.get(index + 1) != last:
                stream.starts[index + 1] = last
                stream.pages.pop(index + 1, None)
        if len(stream.pages) >= KEPT_PAGES:
            del stream.pages[next(iter(stream.pages))]
        stream.pages[index] = page
        return page
