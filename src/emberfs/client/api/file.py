"""An open file, for asyncio."""

import asyncio
import errno
import fcntl
import io
import operator
import os
import warnings
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any, Self

from emberfs.chunk import LOCK_END, MAX_FILE_BYTES
from emberfs.client.api.arguments import Data, Mode, Name, Naming, bytes_of, writable_bytes_of
from emberfs.client.api.connection import Connection
from emberfs.client.api.ranges import Batch, HandleBatch, Numbers, Ranges
from emberfs.client.api.values import stat_result
from emberfs.client.core import Core
from emberfs.client.failures import failure
from emberfs.client.handle import Handle
from emberfs.proto.meta_pb2 import Lock

LINE_BYTES = 8 << 10
LINES_BYTES = 256 << 10
_LOCK_MODES = {
    fcntl.LOCK_SH: Lock.SHARED,
    fcntl.LOCK_EX: Lock.EXCLUSIVE,
    fcntl.LOCK_UN: Lock.UNLOCKED,
}


class File:
    """A binary file from `Client.open`. Calls that use the position run one after another."""

    def __init__(
        self,
        connection: Connection,
        name: Name,
        mode: str,
        inode_id: int,
        position: int = 0,
        grants: Sequence[bytes] = (),
    ) -> None:
        self.name = name
        self.mode = mode
        self.closed = False
        self._connection = connection
        self._access = Mode.parse(mode)
        self._inode_id = inode_id
        self._position = position
        self._inherited_grants = grants
        self._naming = Naming(name)
        self._pid = os.getpid()
        self._core: Core | None = None
        self._handle: Handle | None = None
        self._turn = asyncio.Lock()

    def readable(self) -> bool:
        return self._access.readable

    def writable(self) -> bool:
        return self._access.writable

    def tell(self) -> int:
        self._require()
        return self._position

    async def pread(self, length: int, offset: int) -> bytes:
        """As os.pread: short only at the end of the file."""
        return await self._read_at(offset, length, ahead=False)

    async def preadinto(self, out: Data, offset: int) -> int:
        return await self._readinto_at(offset, writable_bytes_of(out), ahead=False)

    async def pwrite(self, data: Data, offset: int) -> int:
        """As os.pwrite, which on Linux appends whatever the offset if the mode is "a"."""
        view = bytes_of(data)
        await self._write_at(offset, view)
        return len(view)

    async def read_ranges(self, offsets: Numbers, lengths: Numbers | int) -> list[bytes]:
        """Reads the ranges in one batch. RangeError if one is not within the file."""
        return await (await self._batch(Ranges.parse(offsets, lengths))).read()

    async def readinto_ranges(self, out: Data, offsets: Numbers, lengths: Numbers | int) -> int:
        """As `read_ranges`, packed back to back into `out`. Returns the number of bytes."""
        batch = await self._batch(Ranges.parse(offsets, lengths))
        return await batch.readinto(writable_bytes_of(out))

    async def read(self, size: int | None = -1) -> bytes:
        async with await self._my_turn():
            data = await self._read_at(self._position, limit_of(size))
            self._position += len(data)
        return data

    async def readinto(self, out: Data) -> int:
        async with await self._my_turn():
            count = await self._readinto_at(self._position, writable_bytes_of(out))
            self._position += count
        return count

    async def readline(self, size: int | None = -1) -> bytes:
        limit, line = limit_of(size), b""
        async with await self._my_turn():
            while not line.endswith(b"\n"):
                length = min(max(LINE_BYTES, len(line)), limit - len(line))
                if not (data := await self._read_at(self._position + len(line), length)):
                    break
                line += data[: data.find(b"\n") + 1 or None]
            self._position += len(line)
        return line

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self._read_at(position := self._position, LINES_BYTES):
            if b"\n" not in data:
                yield await self.readline()
            for line in io.BytesIO(data):
                if self._position != position or not line.endswith(b"\n"):
                    break
                self._position = position = position + len(line)
                yield line

    async def write(self, data: Data) -> int:
        """Writes all of `data` behind. The buffer is free again on return."""
        view = bytes_of(data)
        async with await self._my_turn():
            self._position = await self._write_at(self._position, view)
        return len(view)

    async def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        async with await self._my_turn():
            self._position = await self._locate(self._position, offset, whence)
        return self._position

    async def truncate(self, size: int | None = None) -> int:
        self._require(write=True)
        async with await self._my_turn():
            size = self._position if size is None else operator.index(size)
            with self._naming:
                await (await self._opened()).truncate(size)
        return size

    async def allocate(self, offset: int, length: int) -> None:
        """As os.posix_fallocate, except that it only grows the file: no space is set aside."""
        self._require(write=True)
        with self._naming:
            if operator.index(offset) < 0 or operator.index(length) <= 0:
                raise failure(errno.EINVAL)
            await (await self._opened()).extend(int(offset) + int(length))

    async def punch(self, offset: int, length: int) -> None:
        """Turns a range into a hole, which reads as zeros and takes no space. The size stays."""
        self._require(write=True)
        with self._naming:
            await (await self._opened()).punch(operator.index(offset), operator.index(length))

    async def flock(self, operation: int, *, timeout: float | None = None) -> None:
        """As fcntl.flock, across all clients and mounts. A wait may be given a `timeout`."""
        await self._set_lock(Lock(flock=True), operation, timeout)

    async def lockf(
        self,
        cmd: int,
        len: int = 0,
        start: int = 0,
        whence: int = os.SEEK_SET,
        *,
        timeout: float | None = None,
    ) -> None:
        """As fcntl.lockf, but the lock belongs to this open file and not to the process."""
        await self._lock_range(cmd, len, await self._locate(self._position, start, whence), timeout)

    async def stat(self) -> os.stat_result:
        """As os.fstat."""
        with self._naming:
            return stat_result(await (await self._opened()).refresh())

    async def flush(self) -> None:
        """Raises if a write has failed. Writes are on their way without it; see `fsync`."""
        with self._naming:
            await (await self._opened()).usable()

    async def fsync(self) -> None:
        """Makes the writes so far durable, and visible to whoever then opens the file."""
        with self._naming:
            await (await self._settled()).sync()

    async def close(self) -> None:
        """Durable, as `fsync`. The file is closed even if this raises."""
        if self.closed:
            return None
        self.closed = True
        if not self._access.writable:
            return await self._let_go()
        unsaved = self._connection.unsaved
        try:
            with unsaved.watching(self.name):
                await self._let_go()
        finally:
            unsaved.closed(self.name)

    async def _let_go(self) -> None:
        handle, self._handle = self._handle, None
        if handle and self._core and self._connection.uses(self._core):
            with self._naming:
                if handle.shared.pipeline.gate.locked():
                    await asyncio.shield(self._core.context.tasks.spawn(_close_in_turn(handle)))
                else:
                    await handle.close()
        elif handle and self._lost_writes(handle):
            raise OSError(errno.EIO, "the client ended before the file was written", self.name)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<emberfs.aio.File name={self.name!r} mode={self.mode!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        self._require()
        if self._access.writable:
            raise TypeError(f"cannot pickle {self.name!r}, which is open for writing")
        place = self.name, self.mode, self._inode_id, self._position
        return File, (self._connection, *place, self._grants())

    def __del__(self) -> None:
        handle, core, loop = self._handle, self._core, self._connection.loop
        if handle and core and self._connection.uses(core) and loop and not loop.is_closed():
            loop.call_soon_threadsafe(lambda: core.context.tasks.spawn(self.close()))
        elif handle and self._lost_writes(handle):
            message = f"{self.name!r} was never closed, and its last writes are lost"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _lost_writes(self, handle: Handle) -> bool:
        pipeline = handle.shared.pipeline
        unfinished = bool(pipeline.failures) or not pipeline.clean
        return handle.writable and self._pid == os.getpid() and unfinished

    def _locked(self) -> bool:
        return bool(self._handle and self._connection.uses(self._core) and self._handle.locked)

    def _attach(self, core: Core, handle: Handle) -> None:
        self._core, self._handle, self._turn = core, handle, asyncio.Lock()

    def _require(self, *, read: bool = False, write: bool = False) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if read and not self._access.readable:
            raise io.UnsupportedOperation("not readable")
        if write and not self._access.writable:
            raise io.UnsupportedOperation("not writable")

    async def _opened(self) -> Handle:
        """In another process, a read-only file is found again by its id."""
        self._require()
        core = self._connection.core()
        if self._core is core and self._handle:
            return self._handle
        if self._access.writable:
            raise inherited_writer()
        handle = await self._reopen(core)
        if self._core is core or self.closed:
            await handle.close()
            return await self._opened()
        self._attach(core, handle)
        return handle

    def _grants(self) -> Sequence[bytes]:
        """They are worthless without the token."""
        known = self._core.grants if self._core else None
        return known.of(self._inode_id) if known else self._inherited_grants

    async def _reopen(self, core: Core) -> Handle:
        if not core.grants:
            return await core.reopen(self._connection.caller, self._inode_id)
        # By name first, which needs no grant: the pickle may be old, or another token's.
        with suppress(FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError):
            handle = await self._connection.open(self.name, os.O_RDONLY)
            if handle.id == self._inode_id:
                return handle
            await handle.close()
        for signed in self._grants():
            core.grants.keep(signed)
        return await core.reopen(self._connection.caller, self._inode_id)

    async def _settled(self) -> Handle:
        """Once the writes that were begun earlier are all in the pipeline."""
        handle = await self._opened()
        async with handle.shared.pipeline.gate:
            return handle

    async def _my_turn(self) -> asyncio.Lock:
        with self._naming:
            await self._opened()
        return self._turn

    async def _read_at(self, offset: int, length: int, *, ahead: bool = True) -> bytes:
        self._require(read=True)
        offset, length = operator.index(offset), operator.index(length)
        with self._naming:
            return bytes(await (await self._opened()).read(offset, length, ahead=ahead))

    async def _readinto_at(self, offset: int, out: memoryview, *, ahead: bool = True) -> int:
        self._require(read=True)
        with self._naming:
            return await (await self._opened()).readinto(operator.index(offset), out, ahead=ahead)

    async def _write_at(self, offset: int, view: memoryview, *, owned: bool = False) -> int:
        """Returns the position after the write."""
        self._require(write=True)
        if not view:
            return offset
        with self._naming:
            at = None if self._access.appends else operator.index(offset)
            return await (await self._opened()).write(at, view, owned=owned) + len(view)

    async def _lock_range(self, cmd: int, length: int, start: int, timeout: float | None) -> None:
        first, end = sorted((start, start + operator.index(length)))
        if first < 0 or end > LOCK_END:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        await self._set_lock(Lock(start=first, end=end if length else 0), cmd, timeout)

    async def _set_lock(self, lock: Lock, operation: int, timeout_seconds: float | None) -> None:
        if (mode := _LOCK_MODES.get(operation & ~fcntl.LOCK_NB)) is None:
            raise ValueError("give LOCK_SH, LOCK_EX or LOCK_UN, with or without LOCK_NB")
        lock.mode, lock.pid = mode, os.getpid()
        with self._naming:
            handle = await self._settled()
            if mode == Lock.UNLOCKED:
                return await handle.unlock(lock)
            loop = asyncio.get_running_loop()
            expired: asyncio.Future[None] = loop.create_future()
            timer = None
            if timeout_seconds is not None:
                timer = loop.call_later(timeout_seconds, expired.set_result, None)
            try:
                await handle.lock(lock, wait=not operation & fcntl.LOCK_NB, interrupt=expired)
            except InterruptedError:
                raise failure(errno.ETIMEDOUT, "another owner still has the lock") from None
            finally:
                if timer:
                    timer.cancel()

    async def _locate(self, position: int, offset: int, whence: int) -> int:
        if whence in (os.SEEK_HOLE, os.SEEK_DATA):
            with self._naming:
                handle = await self._opened()
                return await handle.seek(operator.index(offset), hole=whence == os.SEEK_HOLE)
        if whence == os.SEEK_END:
            return self._moved((await self.stat()).st_size, offset, os.SEEK_CUR)
        return self._moved(position, offset, whence)

    def _moved(self, position: int, offset: int, whence: int) -> int:
        if whence not in (os.SEEK_SET, os.SEEK_CUR):
            raise ValueError(f"whence value {whence} unsupported")
        position = operator.index(offset) + (position if whence == os.SEEK_CUR else 0)
        if not 0 <= position <= MAX_FILE_BYTES:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        return position

    async def _batch(self, ranges: Ranges) -> Batch:
        self._require(read=True)
        with self._naming:
            handle = await self._opened()
        return HandleBatch(self._connection.core().context, [self.name], ranges, [handle])


def limit_of(size: int | None) -> int:
    """The most that `read(size)` may return."""
    return MAX_FILE_BYTES if size is None or operator.index(size) < 0 else operator.index(size)


def inherited_writer() -> OSError:
    return failure(
        errno.EBADF, "the file was opened for writing in another process or loop; open it here"
    )


async def _close_in_turn(handle: Handle) -> None:
    async with handle.shared.pipeline.gate:
        pass
    await handle.close()
