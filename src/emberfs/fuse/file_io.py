"""Reading and writing open files."""

import asyncio
import os

from emberfs.fuse._libfuse import Request
from emberfs.fuse.context import Context
from emberfs.fuse.dispatch import Dispatcher
from emberfs.fuse.handles import Handles
from emberfs.net.rpc import Buffer
from emberfs.proto.meta_pb2 import Lock

LARGE_READ_BYTES = 128 << 10
MAX_LARGE_READS = 32
"""Each has a buffer while it waits, and the kernel may ask for hundreds at once."""


class FileIo:
    def __init__(self, context: Context, handles: Handles, dispatcher: Dispatcher) -> None:
        self._pages = context.pages
        self._locks = context.core.context.locks
        self._handles = handles
        self._dispatcher = dispatcher
        self._large_reads = asyncio.Semaphore(MAX_LARGE_READS)
        self._reads, self._writes = dispatcher.tallies["read"], dispatcher.tallies["write"]
        self._reads.moves_bytes = self._writes.moves_bytes = True

    async def read(self, request: Request, number: int, offset: int, size: int) -> None:
        handle = self._handles[number]
        if handle.dropping:
            # Only now is its open known to be over. An open that was told to keep the pages any
            # earlier could have read the old ones.
            self._pages.keep(handle.file.id, handle.dropping)
            handle.dropping = None
        if size <= LARGE_READ_BYTES:
            request.reply_data(data := await handle.client.read(offset, size))
        else:
            async with self._large_reads:
                request.reply_data(data := await handle.client.read(offset, size))
        self._reads.sent_bytes += len(data)

    async def write(
        self, request: Request, number: int, offset: int, data: Buffer, flags: int, mapped: bool
    ) -> None:
        handle = self._handles[number]
        client, file = handle.client, handle.file
        direct = handle.direct and not mapped
        handle.wrote = True
        if not mapped:
            file.writing_thread = request.pid
        self._dispatcher.count_waiting_write(len(data))
        try:
            if direct:
                await self._handles.drop_privileges(request, client)
            at = None if direct and flags & os.O_APPEND else offset
            offset = await client.write(at, data, owned=True)
        finally:
            self._dispatcher.count_waiting_write(-len(data))
        if direct:
            await self._pages.wrote_past_cache(file, offset, client.size)
            if flags & os.O_DSYNC:  # The kernel follows only cached writes with an FSYNC.
                await client.sync()
        elif offset + len(data) > file.size:
            file.size = offset + len(data)
        request.reply_written(len(data))
        self._writes.received_bytes += len(data)

    async def flush(self, request: Request, number: int, lock_owner: int) -> None:
        client = self._handles[number].client
        try:
            if client.writable:
                await client.flush()
        finally:
            # Closing any descriptor of a file ends the process's fcntl locks on it.
            if self._locks:
                await client.unlock(Lock(owner=lock_owner))
        request.reply()

    async def fsync(self, request: Request, number: int) -> None:
        await self._handles[number].client.sync()
        request.reply()
