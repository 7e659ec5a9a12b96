"""fallocate, SEEK_HOLE and SEEK_DATA."""

import errno
import os

from emberfs.client.core import allocated_bytes
from emberfs.client.handle import Handle
from emberfs.fuse._libfuse import Request
from emberfs.fuse.context import Context
from emberfs.fuse.handles import Handles

KEEP_SIZE = 0x01
PUNCH_HOLE = 0x02
ZERO_RANGE = 0x10

CHECKED_BYTES = 1 << 20
"""A smaller allocation is not worth asking the manager about."""


class Holes:
    def __init__(self, context: Context, handles: Handles) -> None:
        self._core = context.core
        self._pages = context.pages
        self._handles = handles

    async def fallocate(
        self, request: Request, number: int, mode: int, offset: int, length: int
    ) -> None:
        if mode & ~(KEEP_SIZE | PUNCH_HOLE | ZERO_RANGE):
            request.reply(errno.EOPNOTSUPP)
            return
        handle = self._handles[number]
        handle.wrote = True
        if not mode & PUNCH_HOLE:
            await self._require_space(handle.client, offset, length)
        if mode & (PUNCH_HOLE | ZERO_RANGE):
            await handle.client.punch(offset, length)
        size = 0 if mode & KEEP_SIZE else offset + length
        # Also where nothing grows, for the times.
        self._pages.newest(await handle.client.extend(size))
        handle.file.size = max(handle.file.size, size)
        request.reply()

    async def lseek(self, request: Request, number: int, offset: int, whence: int) -> None:
        handle = self._handles[number]
        if handle.file.writers and offset >= 0:
            # The kernel does not write a mapping's pages back first, and they may lie in a hole.
            await self._pages.drop(handle.file, offset)
        request.reply_offset(await handle.client.seek(offset, hole=whence == os.SEEK_HOLE))

    async def _require_space(self, client: Handle, offset: int, length: int) -> None:
        """Nothing is set aside, but a file that cannot fit now is refused before it is written."""
        within = max(min(offset + length, client.size) - offset, 0)
        needed = length - min(within, allocated_bytes(client.inode))
        if needed >= CHECKED_BYTES and needed > (free := (await self._core.space()).free_bytes):
            raise OSError(errno.ENOSPC, f"fallocate asked for {needed} bytes, but {free} are free")
