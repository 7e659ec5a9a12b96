"""A disk's blocks, in a few large sparse files."""

import asyncio
import ctypes
import errno
import logging
import os
from array import array
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from emberfs.chunk import BLOCK_BYTES
from emberfs.errors import SetupError
from emberfs.net.rpc import Buffer, FilePart
from emberfs.runtime.buffers import allocate
from emberfs.runtime.tasks import all_of, settle
from emberfs.runtime.worker import Workers
from emberfs.storage import _preads
from emberfs.storage.disk import FILE_BLOCKS, SEGMENT, DiskFullError, Pieces

if TYPE_CHECKING:
    from emberfs.storage._uring import Ring

log = logging.getLogger(__name__)

READ_THREADS = 16
UNCACHED_WRITE_BYTES = 512 << 10
"""Writes of this size go past the page cache. They are synced at once anyway, and copying all
replicas there costs more than the disk does, and evicts what is being read."""
FULL = (errno.ENOSPC, errno.EDQUOT)
_IOV_MAX = 1024
_PUNCH_HOLE_KEEP_SIZE = 0x02 | 0x01
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def _open_ring() -> "Ring | None":
    try:
        from emberfs.storage._uring import Ring

        return Ring()
    except (ImportError, OSError) as error:
        log.info("reading with a thread pool, since io_uring is not available: %s", error)
        return None


class DataFiles:
    def __init__(self, directory: Path, capacity_blocks: int, direct: bool, uring: bool) -> None:
        count = capacity_blocks // (FILE_BLOCKS - 1) + 1
        while (directory / f"data-{count}").exists():
            count += 1
        paths = [directory / f"data-{number}" for number in range(count)]
        self._paths = paths
        self._direct = direct
        self._buffered = array("i", (os.open(p, os.O_RDWR | os.O_CREAT, 0o600) for p in paths))
        for file in self._buffered:
            # Neighbours on the disk are rarely read together; clients read ahead by file.
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
        try:
            self._uncached = array("i", (os.open(p, os.O_RDWR | os.O_DIRECT) for p in paths))
        except OSError as error:
            if direct:
                raise SetupError(
                    f"{str(directory)!r} does not allow O_DIRECT ({error.strerror}); turn it off"
                ) from None
            self._uncached = array("i", map(os.dup, self._buffered))
        self._files = self._uncached if direct else self._buffered
        self._residency = [] if direct else list(map(_preads.Residency, self._buffered))
        self._unsynced: set[int] = set()
        self._ring = _open_ring() if uring else None
        self._watching: asyncio.AbstractEventLoop | None = None
        self._readers = ThreadPoolExecutor(READ_THREADS, "read")
        self._puncher = Workers("punch")

    def reaches(self, block: int) -> bool:
        number, within = divmod(block, FILE_BLOCKS)
        files = self._buffered
        return number < len(files) and os.fstat(files[number]).st_size > within * BLOCK_BYTES

    def lend(self, place: int, blocks: int) -> FilePart | None:
        number, block = divmod(place, FILE_BLOCKS)
        offset, size = block * BLOCK_BYTES, blocks * BLOCK_BYTES
        if number < len(self._residency) and self._residency[number].covers(offset, size):
            return FilePart(self._buffered[number], offset, size)
        return None

    def read_cached(self, segments: bytes, buffer: memoryview) -> bytes:
        return segments if self._direct else _preads.read(self._files, segments, buffer, True)

    async def read(self, segments: bytes, buffer: memoryview, *, uncached: bool = False) -> None:
        loop = asyncio.get_running_loop()
        files = self._uncached if uncached else self._files
        if self._ring:
            if not self._watching:
                self._watching = loop
                loop.add_reader(self._ring.fileno(), self._pump, self._ring)
            complete: asyncio.Future[bool] = loop.create_future()
            self._ring.add(complete, files, segments, buffer)
            self._pump(self._ring)
            if await complete:
                return

        async def read_share(share: bytes) -> None:
            await loop.run_in_executor(self._readers, _preads.read, files, share, buffer, False)

        step = -(-len(segments) // SEGMENT.size // READ_THREADS) * SEGMENT.size
        await all_of(
            *(read_share(segments[at : at + step]) for at in range(0, len(segments), step))
        )

    @staticmethod
    def _pump(ring: "Ring") -> None:
        for future, complete in ring.pump():
            settle(future, complete)

    def _write(self, pieces: Pieces) -> None:
        """From one thread only: a buffered write that dirtied a large page under a direct one
        would make the kernel fail the next sync."""
        for place, buffers, uncached in self._joined(pieces):
            number, block = divmod(place, FILE_BLOCKS)
            offset = block * BLOCK_BYTES
            file = (self._uncached if uncached else self._buffered)[number]
            self._unsynced.add(self._files[number])
            rest = deque([memoryview(buffer) for buffer in buffers])
            while rest:
                try:
                    written = os.pwritev(file, list(islice(rest, _IOV_MAX)), offset)
                except OSError as error:
                    if error.errno in FULL:
                        raise DiskFullError from error
                    raise
                offset += written
                while rest and written >= len(rest[0]):
                    written -= len(rest.popleft())
                if written:
                    rest[0] = rest[0][written:]

    def _joined(self, pieces: Pieces) -> list[tuple[int, list[Buffer], bool]]:
        """Neighbours go in one call, which keeps the device's queue full."""
        joined: list[tuple[int, list[Buffer], bool]] = []
        end = -1
        for place, buffers in sorted(pieces, key=lambda piece: piece[0]):
            size = sum(map(len, buffers))
            uncached = self._direct or size >= UNCACHED_WRITE_BYTES
            if place != end or uncached != joined[-1][2]:
                joined.append((place, [], uncached))
            fit = not uncached or all(map(_is_aligned, buffers))
            joined[-1][1].extend(buffers if fit else [_aligned(buffers)])
            end = place + size // BLOCK_BYTES
        return joined

    def _sync(self) -> None:
        while self._unsynced:
            os.fdatasync(self._unsynced.pop())

    async def discard(self, runs: Sequence[tuple[int, int]]) -> None:
        def punch() -> None:
            for place, count in runs:
                number, block = divmod(place, FILE_BLOCKS)
                # Where it fails, the blocks are still reused; the file just stays as large.
                offset, size = block * BLOCK_BYTES, count * BLOCK_BYTES
                _fallocate(self._buffered[number], _PUNCH_HOLE_KEEP_SIZE, offset, size)

        await self._puncher.run(punch)

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._residency.clear()
        self._puncher.close()
        if self._ring:
            if self._watching and not self._watching.is_closed():
                self._watching.remove_reader(self._ring.fileno())
            self._ring.close()
        for file in (*self._buffered, *self._uncached):
            os.close(file)


def _is_aligned(buffer: Buffer) -> bool:
    return not (np.frombuffer(buffer, np.uint8).ctypes.data | len(buffer)) % BLOCK_BYTES


def _aligned(buffers: Sequence[Buffer]) -> memoryview:
    whole, at = allocate(sum(map(len, buffers))), 0
    for buffer in buffers:
        whole[at : at + len(buffer)] = buffer
        at += len(buffer)
    return whole
