"""Blocks into the caller's memory.

A block's file never changes once it has its name, and the client keeps a removed file readable
until the read has ended. So what arrives is one writer's whole block, unless a disk has lost it.
"""

import asyncio
import errno
import os
from collections.abc import Sequence

from emberfs import aio
from emberfs.workloads.kvcache.buffers import Blocks, spans
from emberfs.workloads.kvcache.index import Index
from emberfs.workloads.kvcache.store import CHUNK_BYTES, outcomes

PIECE_BYTES = 32 << 20
PIECE_BLOCKS = 256
IN_FLIGHT_BYTES = 64 << 20
MAX_PIECES_IN_FLIGHT = 64
_SAMPLE_BYTES = 64


async def get(client: aio.Client, index: Index, paths: list[str], skip: int, out: Blocks) -> int:
    """Reads from block `skip` on, up to the first miss. Returns how many were read."""
    wanted = paths[skip : skip + out.count]
    ages = await index.ages(client, wanted, out.block_bytes)
    count = await _read(client, index, wanted[: len(ages)], out)
    if index.needs_touch(ages[:count]):
        await index.touch(client, paths[: skip + count])
    return count


async def _read(client: aio.Client, index: Index, paths: list[str], out: Blocks) -> int:
    step = max(1, min(PIECE_BLOCKS, PIECE_BYTES // out.block_bytes)) if out.contiguous else 1
    piece_bytes = step * out.block_bytes
    timeout_seconds = index.timeout_seconds * max(1, piece_bytes / PIECE_BYTES)
    pieces, count = spans(len(paths), step), len(paths)

    async def work() -> None:
        nonlocal count
        for first, end in pieces:
            while first < (end := min(end, count)):
                some = paths[first:end]
                try:
                    async with asyncio.timeout(timeout_seconds):
                        await _read_piece(client, some, out.run(first, end))
                    break
                except OSError as error:
                    # An error may name a block that is not to blame, which only costs hits.
                    named = error.filename in some
                    count = min(count, first + (some.index(error.filename) if named else 0))
                    if not isinstance(error, FileNotFoundError):
                        index.tolerate(error, "read blocks")
                        index.shun([error.filename] if named else some)

    at_once = max(2, min(MAX_PIECES_IN_FLIGHT, IN_FLIGHT_BYTES // piece_bytes))
    # All end before any error is raised, so that none touches the caller's memory later.
    for outcome in await outcomes(work() for _ in range(min(at_once, -(-count // step)))):
        if outcome:
            raise outcome
    return count


async def _read_piece(client: aio.Client, paths: Sequence[str], out: memoryview) -> None:
    block_bytes = len(out) // len(paths)
    await client.readinto_ranges(out, paths, [0] * len(paths), block_bytes)
    for number, path in enumerate(paths):
        block = out[number * block_bytes : (number + 1) * block_bytes]
        if _has_blank_chunk(block):
            await _reread_unless_lost(client, path, block)


def _has_blank_chunk(block: memoryview) -> bool:
    for first, end in spans(len(block), CHUNK_BYTES):
        chunk = block[first:end]
        if not any(chunk[:_SAMPLE_BYTES]) and bytes(chunk) == bytes(len(chunk)):
            return True
    return False


async def _reread_unless_lost(client: aio.Client, path: str, block: memoryview) -> None:
    """A chunk that was lost with its only disk reads as a hole; zeros that were written do not."""
    async with await client.open(path, "rb") as file:
        await file.readinto_ranges(block, [0], len(block))
        if await file.seek(0, os.SEEK_HOLE) >= len(block):
            return
    await outcomes([client.remove(path)])
    raise OSError(errno.EIO, "the block's data was lost", path)
