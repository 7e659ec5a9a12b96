"""Directories, read a page at a time."""

import asyncio
import os
import posixpath
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, AnyStr, Generic

from emberfs.client.api.arguments import Naming, is_about_path, located
from emberfs.client.api.connection import Connection
from emberfs.client.api.values import DirEntry
from emberfs.client.failures import os_error
from emberfs.proto.meta_pb2 import Entry, Inode, Location

PAGE_ENTRIES = 1024


class Listing(Generic[AnyStr]):
    """A cursor in one directory, which it follows through a rename."""

    def __init__(self, connection: Connection, path: AnyStr) -> None:
        self.more = True
        self._connection = connection
        self._path: AnyStr = path
        self._id = 0
        self._after = b""

    async def names(self) -> list[AnyStr]:
        raw = [entry.name for entry in await self._page(with_inodes=False)]
        return raw if isinstance(self._path, bytes) else [os.fsdecode(name) for name in raw]

    async def entries(self) -> list[DirEntry[AnyStr]]:
        page = await self._page(with_inodes=True)
        links = [entry.name for entry in page if entry.type == stat.S_IFLNK]
        targets = dict(zip(links, await asyncio.gather(*map(self._follow, links)), strict=True))
        return [DirEntry(self._path, entry, targets.get(entry.name)) for entry in page]

    async def _page(self, *, with_inodes: bool) -> list[Entry]:
        with Naming(self._path):
            core = self._connection.core()
            result = await core.list(
                self._connection.caller,
                Location(base=self._id) if self._id else located(self._path),
                after=self._after,
                limit=PAGE_ENTRIES,
                with_inodes=with_inodes,
            )
        self._id, self.more = result.inode.id, result.more
        if result.entries:
            self._after = result.entries[-1].name
        return list(result.entries)

    async def _follow(self, name: bytes) -> Inode | OSError:
        core, at = self._connection.core(), Location(base=self._id, path=name)
        try:
            return await core.stat(self._connection.caller, at, follow=True)
        except OSError as error:
            if not is_about_path(error):
                raise
            return os_error(error)


@dataclass(slots=True)
class Level(Generic[AnyStr]):
    path: AnyStr
    directories: list[AnyStr] = field(default_factory=list)
    files: list[AnyStr] = field(default_factory=list)
    links: set[AnyStr] = field(default_factory=set)
    listed: bool = False
    error: OSError | None = None

    async def read(self, connection: Connection) -> None:
        listing = Listing(connection, self.path)
        try:
            while listing.more:
                for entry in await listing.entries():
                    (self.directories if entry.is_dir() else self.files).append(entry.name)
                    if entry.is_symlink():
                        self.links.add(entry.name)
        except OSError as error:
            # Unlike os.walk, do not pass an outage off as a smaller tree.
            if not is_about_path(error):
                raise
            self.error = error
        self.listed = True


def walk_steps(
    top: AnyStr, topdown: bool, onerror: Callable[[OSError], Any] | None, followlinks: bool
) -> Iterator[Level[AnyStr]]:
    """The order of os.walk. The caller reads a level that is not listed, and yields the others."""
    stack = [Level(top)]
    while stack:
        level = stack.pop()
        if level.listed:
            yield level
            continue
        yield level
        if level.error:
            if onerror:
                onerror(level.error)
            continue
        if topdown:
            yield level
        else:
            stack.append(level)
        below = (name for name in level.directories if followlinks or name not in level.links)
        stack += reversed([Level(posixpath.join(level.path, name)) for name in below])
