"""Keeps the kernel's cached pages and sizes in step with the cluster.

Inode ids are never reused, so nothing is kept for each inode that the kernel knows: only for open
files, and in two bounded tables whose loss costs speed alone.
"""

import asyncio
import mmap
import stat
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from emberfs.client.record import version_of
from emberfs.fuse._libfuse import Session
from emberfs.proto.meta_pb2 import Inode

T = TypeVar("T")
Version = tuple[int, int]

MAX_KEPT_FILES = 100_000
MAX_RECENT_INODES = 4096
INVALIDATING_THREADS = 8
_ATTRIBUTES_ONLY = -1


@dataclass(slots=True, eq=False)
class OpenFile:
    """What all of this mount's handles on a file share."""

    id: int
    size: int
    """No cached page is padded with zeros below this."""
    version: Version
    """The last that was reported to the kernel."""
    handles: int = 0
    cached_handles: int = 0
    writers: int = 0
    writing_thread: int | None = None
    """The last that called `write`."""


class Pages:
    def __init__(self, session: Session) -> None:
        self.changes = 0
        """Rises when attributes that were fetched earlier may lack a change by this mount."""
        self._session = session
        self._open: dict[int, OpenFile] = {}
        self._kept: OrderedDict[int, Version] = OrderedDict()
        self._recent: OrderedDict[int, tuple[Version, bytes]] = OrderedDict()
        """Serialised, since a message keeps alive the whole batch that it came in."""
        # An invalidation blocks behind a READ in flight, which only the loop can answer.
        self._threads = ThreadPoolExecutor(INVALIDATING_THREADS, "emberfs-invalidate")

    def is_open(self, inode_id: int) -> bool:
        return inode_id in self._open

    def last_written_by(self, inode_id: int, thread: int) -> bool:
        file = self._open.get(inode_id)
        return file is not None and file.writing_thread == thread

    def opened(self, inode: Inode, *, cached: bool, writable: bool) -> OpenFile:
        file = self._open.get(inode.id)
        if file is None:
            file = self._open[inode.id] = OpenFile(inode.id, inode.size, version_of(inode))
        file.handles += 1
        file.cached_handles += cached
        file.writers += writable
        return file

    def closed(self, file: OpenFile, *, cached: bool, writable: bool) -> None:
        file.handles -= 1
        file.cached_handles -= cached
        file.writers -= writable
        self.changes += writable
        if not file.handles:
            del self._open[file.id]

    def may_keep(self, inode_id: int, version: Version) -> bool:
        return self._kept.get(inode_id) == version

    def keep(self, inode_id: int, version: Version) -> None:
        """Notes that the kernel has dropped all pages older than `version`."""
        _remember(self._kept, inode_id, version, MAX_KEPT_FILES)

    def distrust(self, inode_id: int) -> None:
        """Has the next open drop the file's pages."""
        self._kept.pop(inode_id, None)

    def newest(self, inode: Inode) -> Inode:
        """Replies overtake one another, and an old size would hide the end of the file."""
        if stat.S_ISREG(inode.mode):
            inode_id, version = inode.id, version_of(inode)
            known = self._recent.get(inode_id)
            if known is None or known[0] < version:
                packed = version, inode.SerializeToString()
                _remember(self._recent, inode_id, packed, MAX_RECENT_INODES)
            elif known[0] > version:
                return Inode.FromString(known[1])
        return inode

    async def prepare(self, inode: Inode) -> Inode:
        """Returns what to tell the kernel about `inode`, once it is safe to tell."""
        inode = self.newest(inode)
        file = self._open.get(inode.id)
        if file is None:
            return inode
        version = version_of(inode)
        if not file.cached_handles:
            file.size = inode.size
        elif version != file.version and not file.writers:
            await self._invalidate(file, 0, inode.size)
        elif inode.size != file.size:
            # The kernel raises the size before it drops the last page, which is padded with zeros.
            await self._invalidate(file, min(file.size, inode.size), inode.size)
        file.version = version
        return inode

    async def catch_up(self, file: OpenFile, inode: Inode) -> None:
        """For a lock's grant: afterwards the kernel has nothing that is older than `inode`."""
        self.newest(inode)
        version = version_of(inode)
        if self.may_keep(file.id, version):
            await self.expire_attributes(file.id)
        else:
            await self._invalidate(file, 0, inode.size)
            self.keep(file.id, version)
            file.version = version

    async def drop(self, file: OpenFile, offset: int = 0) -> None:
        """Drops the pages from `offset` on. Those that a mapping changed are written first."""
        await asyncio.get_running_loop().run_in_executor(
            self._threads, self._session.invalidate, file.id, offset, 0
        )

    async def write_back(self) -> None:
        """Has the kernel send what mappings have changed. Requests must be served meanwhile."""
        for file in [file for file in self._open.values() if file.writers]:
            await self.drop(file)

    def truncated(self, inode: Inode) -> None:
        """The kernel cuts the pages itself, and holds back write-back until it has the reply."""
        self.changes += 1
        self.newest(inode)
        if file := self._open.get(inode.id):
            file.size = inode.size

    async def wrote_past_cache(self, file: OpenFile, offset: int, size: int) -> None:
        self.distrust(file.id)
        if file.cached_handles:
            await self._invalidate(file, min(file.size, offset), size)
        else:
            file.size = size

    async def expire_attributes(self, inode_id: int) -> None:
        await asyncio.get_running_loop().run_in_executor(
            self._threads, self._session.invalidate, inode_id, _ATTRIBUTES_ONLY, 0
        )

    async def close(self) -> None:
        """Every READ must be getting its answer meanwhile."""
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    async def _invalidate(self, file: OpenFile, offset: int, size: int) -> None:
        def notify() -> None:
            self._session.invalidate(file.id, offset - offset % mmap.PAGESIZE, 0)
            # That makes the kernel discard the attributes in every reply that it is waiting for,
            # so a file that kept growing would keep its old size.
            self._session.raise_size(file.id, size)

        await asyncio.get_running_loop().run_in_executor(self._threads, notify)
        file.size = size


def _remember(table: OrderedDict[int, T], key: int, value: T, limit: int) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > limit:
        table.popitem(last=False)
