"""Finding and making holes in an open file. Use them through Handle."""

import errno

from emberfs.chunk import BLOCK_BYTES, whole_blocks
from emberfs.client.context import Context
from emberfs.client.extents import Extents
from emberfs.client.failures import failure
from emberfs.client.open_inode import OpenInode


async def seek(context: Context, shared: OpenInode, offset: int, *, hole: bool) -> int:
    deadline = context.clock.monotonic() + context.timeout_seconds
    async with shared.pipeline.gate:
        await shared.pipeline.drain()
    await shared.record.refresh()
    while context.clock.monotonic() < deadline:
        content, size = shared.record.inode.content, shared.size
        if not 0 <= offset < size:
            raise failure(errno.ENXIO)
        extents = Extents(context.chunks, content, offset, size)
        run = await extents.next()
        if hole:
            found = offset
            while run and run[0] == found:
                found, run = run[1], await extents.next()
        else:
            found = run[0] if run else size
        # Calling something data is always safe. But chunks are also missing after a truncate, or
        # once the file is collected, and a listing cannot tell.
        if found != (size if hole else offset):
            await shared.confirm_holes()
            if (await shared.record.refresh()).content.epoch != content.epoch:
                continue
        if found == size and not hole:
            raise failure(errno.ENXIO)
        return found
    raise failure(errno.ETIMEDOUT, "another client keeps truncating the file")


async def punch(context: Context, shared: OpenInode, start: int, end: int) -> None:
    """The caller holds the pipeline's gate. Only the chunks that have data there are written."""
    pipeline = shared.pipeline
    await pipeline.drain()
    await pipeline.publish()
    content = (await shared.record.refresh()).content
    extents = Extents(context.chunks, content, start, min(end, shared.size))
    # Up to the block's end, which frees a last block that the file fills only in part.
    size, limit = shared.size, min(end, whole_blocks(shared.size))
    failures, done = pipeline.failures, start
    try:
        while pipeline.failures == failures and (run := await extents.next()):
            if run[0] >= done:
                # All of the range within the chunk, at once. Its holes may have been filled since
                # the listing, and half of such a write must not survive.
                chunk_start = run[0] - run[0] % content.chunk_bytes
                first, done = max(start, chunk_start), min(limit, chunk_start + content.chunk_bytes)
                await pipeline.add(first, done - first, copy=False)
            stop = limit if run[1] == size else run[1]
            pipeline.punched_bytes += max(stop - stop % BLOCK_BYTES - whole_blocks(run[0]), 0)
    finally:
        shared.ahead.forget()
