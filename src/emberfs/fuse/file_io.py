"""Reading and writing open files."""

import asyncio
import os
from functools import partial

from emberfs.client.handle import Handle
from emberfs.fuse._libfuse import Request
from emberfs.fuse.context import Context
from emberfs.fuse.dispatch import Work
from emberfs.fuse.handles import Handles
from emberfs.net.rpc import Buffer
from emberfs.proto.meta_pb2 import Lock
from emberfs.runtime.buffers import allocate

LARGE_READ_BYTES = 128 << 10
MAX_LARGE_READS = 32
"""Each has a buffer while it waits, and the kernel may ask for hundreds at once."""


class FileIo:
    def __init__(self, context: Context, handles: Handles) -> None:
        self._pages = context.pages
        self._locks = context.core.context.locks
        self._handles = handles
        self._dispatcher = context.dispatcher
        self._large_reads = asyncio.Semaphore(MAX_LARGE_READS)

    def read(self, request: Request, number: int, offset: int, size: int) -> Work | None:
        handle = self._handles[number]
        if handle.dropping:
            # Only now is its open known to be over. An open that was told to keep the pages any
            # earlier could have read the old ones.
            self._pages.keep(handle.file.id, handle.dropping)
            handle.dropping = None
        client = handle.client
        if client.attempt_read(offset, size, partial(self._arrived, request, client, offset, size)):
            return None
        return self._read(request, client, offset, size)

    def _arrived(
        self, request: Request, client: Handle, offset: int, size: int, data: memoryview | None
    ) -> None:
        if data is not None and client.sound:
            request.reply_data(data)
        else:
            self._dispatcher.run(request, self._read_again(request, client, offset, size))

    async def _read_again(self, request: Request, client: Handle, offset: int, size: int) -> None:
        out = allocate(size)
        request.reply_data(out[: await client.readinto(offset, out, ahead=False)])

    async def _read(self, request: Request, client: Handle, offset: int, size: int) -> None:
        if size <= LARGE_READ_BYTES:
            request.reply_data(await client.read(offset, size))
        else:
            async with self._large_reads:
                request.reply_data(await client.read(offset, size, pooled=True))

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

    def flush(self, request: Request, number: int, lock_owner: int) -> Work | None:
        client = self._handles[number].client
        if client.writable or self._locks:
            return self._flush(request, client, lock_owner)
        request.reply()
        return None

    async def _flush(self, request: Request, client: Handle, lock_owner: int) -> None:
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
