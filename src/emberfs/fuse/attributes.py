"""Attributes of inodes, and of the file system."""

import errno
import stat
from contextlib import suppress
from typing import TYPE_CHECKING

from emberfs.chunk import BLOCK_BYTES
from emberfs.fuse._libfuse import Request
from emberfs.fuse.context import Context
from emberfs.fuse.convert import caller_of, stale, stat_of
from emberfs.fuse.handles import Handles
from emberfs.proto.meta_pb2 import Inode, Location, SetAttributes

if TYPE_CHECKING:
    from emberfs.fuse._libfuse import Changes

MAX_NAME_BYTES = 255


class Attributes:
    def __init__(self, context: Context, handles: Handles) -> None:
        self._context = context
        self._core = context.core
        self._handles = handles

    async def getattr(self, request: Request, inode_id: int, number: int | None) -> None:
        inode = None
        # With a handle, the kernel only wants the size, for a seek or a read.
        if number is None and self._context.pages.last_written_by(inode_id, request.pid):
            inode = await self._publish(inode_id)
        inode = await self._context.pages.prepare(inode or await self._stat(request, inode_id))
        request.reply_stat(stat_of(inode), self._context.stat_seconds)

    async def readlink(self, request: Request, inode_id: int) -> None:
        request.reply_data((await self._stat(request, inode_id)).target)

    async def setattr(
        self, request: Request, inode_id: int, changes: "Changes", number: int | None
    ) -> None:
        change = SetAttributes(**changes)
        if "mode" in changes:
            change.mode = stat.S_IMODE(change.mode)
        if "size" not in changes:
            inode = await self._context.pages.prepare(await self._set(request, inode_id, change))
            self._context.fifos.note(inode)
        else:
            if number is None:
                inode = await self._set(request, inode_id, change)
            else:
                # All that ftruncate brings besides is the loss of setuid and setgid bits.
                if "mode" in changes:
                    await self._set(request, inode_id, SetAttributes(mode=change.mode))
                inode = await self._handles[number].client.truncate(change.size)
            self._context.pages.truncated(inode)
        request.reply_stat(stat_of(inode), self._context.stat_seconds)

    async def statfs(self, request: Request) -> None:
        inodes = await self._core.count_inodes(caller_of(request))
        space = await self._core.space()
        free_blocks = space.free_bytes // BLOCK_BYTES
        # `df` takes all that is not free for used, so reserves are left out of the total.
        blocks = free_blocks + space.used_bytes // BLOCK_BYTES
        # There is no table of inodes to run out of, but a file with any data takes a block.
        files = inodes + free_blocks
        request.reply_statfs(BLOCK_BYTES, blocks, free_blocks, files, free_blocks, MAX_NAME_BYTES)

    async def _publish(self, inode_id: int) -> Inode | None:
        """Publishing sets the times, and git relies on those that it sees before it closes."""
        shared = self._core.inodes.find(self._core.sessions.latest, inode_id)
        if shared and not shared.pipeline.clean:
            with suppress(OSError):  # The sync or close that follows reports it.
                await shared.sync()
                return shared.corrected(shared.record.inode)
        return None

    async def _stat(self, request: Request, inode_id: int) -> Inode:
        try:
            return await self._core.stat(caller_of(request), Location(base=inode_id))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            if fifo := self._context.fifos.removed(inode_id):
                return fifo
            raise stale() from None

    async def _set(self, request: Request, inode_id: int, change: SetAttributes) -> Inode:
        at = Location(base=inode_id)
        try:
            return await self._core.set_attributes(caller_of(request), at, change)
        except FileNotFoundError:
            raise stale() from None
