"""Listing directories, a page of entries at a time.

Offsets 0 and 1 are "." and "..". Later ones name a page and a place in it. Each page begins after
the last name of the one before, so entries that come and go move no others, and it is fetched once,
so an offset means the same until the stream is rewound.
"""

import functools
import itertools
import marshal
import os
import stat
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from emberfs.fuse._libfuse import Request, Stat
from emberfs.fuse.context import Context
from emberfs.fuse.convert import caller_of, stat_of
from emberfs.fuse.dispatch import Work
from emberfs.proto.meta_pb2 import Entry, Location

PAGE_ENTRIES = 1024
SHELF_MEMORY_BYTES = 256 << 10
_DOTS = 2
_OFFSETS_PER_PAGE = PAGE_ENTRIES + 1

_Row = tuple[bytes, int, int]
"""Name, inode and type."""
_Listed = tuple[bytes, int, int, Stat | None, int]


@dataclass(frozen=True, slots=True)
class _Page:
    index: int
    rows: list[_Row]
    entries: Sequence[Entry] = ()
    """The same with attributes, if they were asked for."""
    asked_at: float = 0.0
    changes: int = 0
    """How many changes this mount had made when the page was asked for."""


class _Shelf:
    """The pages that a stream has passed, for seekdir. Most of a long listing goes to a file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(SHELF_MEMORY_BYTES, buffering=0)  # noqa: SIM115
        self._places: list[tuple[int, int]] = []
        self._failure: OSError | None = None

    def put(self, page: _Page) -> None:
        if self._failure:
            return
        packed = zlib.compress(marshal.dumps(page.rows), 1)
        try:
            start, rest = self._file.seek(0, os.SEEK_END), packed
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._failure = error  # Only a seek back needs the page, and few programs make one.
        else:
            self._places.append((start, len(packed)))

    def get(self, index: int) -> _Page:
        if self._failure and index >= len(self._places):
            raise OSError(self._failure.errno, f"cannot keep a listing in TMPDIR: {self._failure}")
        start, size_bytes = self._places[index]
        self._file.seek(start)
        return _Page(index, marshal.loads(zlib.decompress(self._file.read(size_bytes))))

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


@dataclass(slots=True)
class _Stream:
    directory: int
    view: int
    parent: int = 0
    last: _Page | None = None
    more: bool = True
    revisited: _Page | None = None
    shelf: _Shelf | None = None

    def advance(self, page: _Page, more: bool) -> None:
        if self.last:
            self.shelf = self.shelf or _Shelf()
            self.shelf.put(self.last)
        self.last, self.more = page, more

    def known(self, index: int) -> _Page | None:
        if self.last and index == self.last.index:
            return self.last
        if not (self.last and self.shelf and index < self.last.index):
            return None
        if not (self.revisited and self.revisited.index == index):
            self.revisited = self.shelf.get(index)
        return self.revisited

    def close(self) -> None:
        if self.shelf:
            self.shelf.close()


class Directories:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._pages = context.pages
        self._numbers = itertools.count(1)
        self._streams: dict[int, _Stream] = {}

    def outdating(self, handler: Callable[..., Work]) -> Callable[..., Work]:
        """Wraps a handler after which the attributes in fetched pages may be out of date."""

        @functools.wraps(handler)
        async def counted(*arguments: object) -> None:
            try:
                await handler(*arguments)
            finally:
                self._pages.changes += 1

        return counted

    async def opendir(self, request: Request, inode_id: int) -> None:
        number = next(self._numbers)
        if request.reply_open(number):
            self._streams[number] = _Stream(inode_id, request.view)

    async def releasedir(self, request: Request, number: int) -> None:
        self._streams.pop(number).close()
        request.reply()

    async def readdir(self, request: Request, number: int, offset: int, size: int) -> None:
        await self._list(request, number, offset, size, plus=False)

    async def readdirplus(self, request: Request, number: int, offset: int, size: int) -> None:
        await self._list(request, number, offset, size, plus=True)

    async def _list(
        self, request: Request, number: int, offset: int, size: int, *, plus: bool
    ) -> None:
        stream = self._streams[number]
        if not offset and stream.last:
            stream.close()
            stream = self._streams[number] = _Stream(stream.directory, stream.view)
        index, place = divmod(max(offset - _DOTS, 0), _OFFSETS_PER_PAGE)
        page = await self._page(request, stream, index, plus)
        if page and place >= len(page.rows) and offset >= _DOTS:
            page, place = await self._page(request, stream, index + 1, plus), 0
        if page is None:
            request.reply_data(b"")
            return
        age = time.monotonic() - page.asked_at
        name_seconds = self._context.name_seconds - age
        with_stats = bool(page.entries) and name_seconds > 0 and page.changes == self._pages.changes
        dots: list[_Listed] = [
            (b".", stream.directory, stat.S_IFDIR, None, 1),
            (b"..", stream.parent or stream.directory, stat.S_IFDIR, None, 2),
        ]
        entries = itertools.chain(dots[offset:], self._entries(stream, page, place, with_stats))
        request.reply_listing(size, entries, plus, name_seconds, self._context.stat_seconds - age)

    def _entries(
        self, stream: _Stream, page: _Page, start: int, with_stats: bool
    ) -> Iterator[_Listed]:
        first_offset = _DOTS + page.index * _OFFSETS_PER_PAGE
        for place in range(start, len(page.rows)):
            name, inode_id, kind = page.rows[place]
            found = None
            # A new size for an open file must wait for its pages, which LOOKUP sees to.
            if with_stats and not self._pages.is_open(inode_id):
                inode = page.entries[place].inode
                found = stat_of(inode) if inode.id else None
                if found and kind == stat.S_IFDIR:
                    parent = stream.directory, stream.view
                    found.view = self._context.views.found(inode_id, (parent, name))
                elif kind == stat.S_IFIFO:
                    self._context.fifos.note(inode)
            yield name, inode_id, kind, found, first_offset + place + 1

    async def _page(
        self, request: Request, stream: _Stream, index: int, plus: bool
    ) -> _Page | None:
        """None if the directory ends before that page, or nobody waits for it any more."""
        while not (page := stream.known(index)) and stream.more and not request.answered:
            last, asked_at, changes = stream.last, time.monotonic(), self._pages.changes
            result = await self._context.core.list(
                caller_of(request),
                Location(base=stream.directory),
                after=last.rows[-1][0] if last else b"",
                limit=PAGE_ENTRIES,
                with_inodes=plus,
            )
            # After an interrupt the stream may have moved on, or been closed.
            if not request.answered:
                rows = [(entry.name, entry.id, entry.type) for entry in result.entries]
                entries = result.entries if plus else ()
                page = _Page(last.index + 1 if last else 0, rows, entries, asked_at, changes)
                stream.advance(page, result.more)
                stream.parent = result.inode.parent
        return page
