"""An open file. It has no position: every call names its offset."""

import asyncio
import errno
import os
from collections.abc import Awaitable, Callable
from functools import partial

from emberfs.chains.small_reads import MAX_READ_BYTES, Done
from emberfs.chunk import LOCK_END, MAX_FILE_BYTES
from emberfs.client import sparse
from emberfs.client.context import Context
from emberfs.client.failures import failure, os_error, session_expired
from emberfs.client.open_inode import OpenInode, OpenInodes, SessionEndedError
from emberfs.client.read_ahead import SEGMENT_BYTES
from emberfs.net.rpc import Buffer
from emberfs.proto.meta_pb2 import Caller, Inode, Lock, SetAttributes
from emberfs.runtime.buffers import allocate, empty_bytes
from emberfs.runtime.tasks import settle

BORROW_BYTES = 8 << 20
"""From this size on, waiting for a mutable buffer to be written costs less than copying it."""
DIRECT_BYTES = 4 << 20
"""From this size on, a read keeps enough requests in flight without read-ahead."""


class Handle:
    """One `open` of a regular file, from Core.open. Calls may overlap; all raise OSError.

    Handles on one file share their writes, size and read-ahead, so each reads what the others
    wrote. When a write fails in the background, every writable handle gets the error from each
    call until its `sync` has reported it. Even then it may not write beyond the size that
    survived, which would pass the gap off as a hole, unless it truncates first.

    When the session has ended, a writable handle fails for good with EIO. So does one that held a
    lock, until it is unlocked. Any other finds its file again by id, or fails with ESTALE.
    """

    def __init__(
        self,
        context: Context,
        inodes: OpenInodes,
        reacquire: Callable[[Caller, int], Awaitable[OpenInode]],
        shared: OpenInode,
        caller: Caller,
        flags: int,
    ) -> None:
        self.writable = flags & os.O_ACCMODE != os.O_RDONLY
        self.readable = flags & os.O_ACCMODE != os.O_WRONLY
        self.created = False
        """Whether this open made the file."""
        self.closed = False
        self.shared = shared
        self._context = context
        self._inodes = inodes
        self._reacquire = reacquire
        self._caller = caller
        self._error: OSError | None = None
        self._gap: OSError | None = None
        self._known_loss = None if shared.loss_unreported else shared.loss
        self._lock_owner = 0
        if self.writable:
            shared.writers[self._write_failed] = None

    @property
    def id(self) -> int:
        return self.shared.id

    @property
    def size(self) -> int:
        """As last heard from meta, or as far as this client has written."""
        return self.shared.size

    @property
    def inode(self) -> Inode:
        """As last heard from meta, with `size`. Do not change it."""
        known = self.shared.record.inode
        return known if self.shared.pipeline.clean else self.shared.corrected(known)

    async def refresh(self) -> Inode:
        """fstat: asks meta, and drops read-ahead if the data has changed."""
        shared = await self.usable()
        return shared.corrected(await shared.record.refresh())

    async def read(
        self, offset: int, length: int, *, ahead: bool = True, pooled: bool = False
    ) -> Buffer:
        """Short only at the end of the file. The result is the caller's, and never changes.

        With `ahead`, sequential streams are noticed and served from read-ahead. `pooled` suits a
        caller that needs no `bytes` and soon drops the result: its memory is then used again.
        """
        head = tried_at = None
        if length <= MAX_READ_BYTES:
            answer: asyncio.Future[memoryview | None] = asyncio.get_running_loop().create_future()
            if self.attempt_read(offset, length, partial(settle, answer), ahead=ahead):
                tried_at, ahead = self._context.clock.monotonic(), False
                if (small := await answer) is not None and self.sound:
                    return small
        length = await self._readable_bytes(offset, length)
        if not length:
            return b""
        if ahead and length < DIRECT_BYTES and self._streams_to(offset, length):
            head = await self.shared.ahead.take(offset, length)
            if head is not None and len(head) == length:
                return head
        data: Buffer
        if pooled:
            data = view = allocate(length)
        else:
            data, view = empty_bytes(length)
        count = await self._fill(offset, view, head, ahead, tried_at)
        return data if count == length else data[:count]

    def attempt_read(self, offset: int, length: int, done: Done, *, ahead: bool = True) -> bool:
        """Begins a small read that nothing here holds up, with no task or future of its own.

        If it returns True, `done` is called once, later. Unless that is given data while the
        handle is `sound`, the caller must read again.
        """
        shared = self.shared
        record = shared.record
        size = record.inode.size
        if (
            not 0 <= offset < size
            or self._error
            or self.closed
            or shared.session.expired
            or shared.pipeline.busy
            or (ahead and shared.ahead.covers(offset))
        ):
            return False
        if offset + length > size:
            if shared.size != size or not shared.fresh:
                return False
            length = size - offset
        if not self._context.chunks.small_reads.read(record.place, offset, length, done):
            return False
        if ahead and length < size and not shared.pipeline.gate.locked():
            shared.ahead.notice(offset, length, size, served=True)
        return True

    @property
    def sound(self) -> bool:
        """No write has failed, and no lock can have moved on to another holder."""
        return not self._error and (not self._context.locks or self.shared.session.valid)

    async def readinto(self, offset: int, out: memoryview, *, ahead: bool = True) -> int:
        """As `read`. However the call ends, `out` is not touched afterwards."""
        length = await self._readable_bytes(offset, len(out))
        head = None
        if ahead and 0 < length < DIRECT_BYTES and self._streams_to(offset, length):
            head = await self.shared.ahead.take(offset, length)
        return await self._fill(offset, out[:length], head, ahead)

    async def write(self, offset: int | None, data: Buffer, *, owned: bool = False) -> int:
        """Writes all of `data` behind, waiting only for room in the budget. Returns its offset.

        An offset of None appends at `size`, which may lack other clients' last second of changes.
        Writes take effect in the order of the calls. The buffer is free again on return, unless
        `owned` promises that it will never change, which saves a copy (as `bytes` does).
        """
        view = memoryview(data)
        owned = owned or type(view.obj) is bytes
        borrow = not owned and len(view) >= BORROW_BYTES
        shared = self.shared
        async with shared.pipeline.gate:
            if self._context.locks and not shared.session.valid:
                await shared.session.confirm(self._context.timeout_seconds)
            self._check_writable()
            if offset is None:
                if not (shared.fresh or shared.pipeline.busy):
                    await shared.record.refresh()
                offset = shared.size
            _check_range(offset, len(view))
            if self._gap and offset > shared.size:
                raise os_error(self._gap)
            try:
                await shared.pipeline.add(offset, view, copy=not (owned or borrow))
            except asyncio.CancelledError:
                if borrow:
                    await shared.return_buffer_or_fail(offset, offset + len(view))
                raise
            finally:
                shared.ahead.forget()
        if borrow:
            await shared.return_buffer(offset, offset + len(view))
        self._check()
        return offset

    async def punch(self, offset: int, length: int) -> None:
        """Turns a range into a hole, behind like a write. The size stays."""
        _check_range(offset, length)
        shared = self.shared
        async with shared.pipeline.gate:
            self._check_writable()
            await sparse.punch(self._context, shared, offset, offset + length)
        self._check()

    async def extend(self, size: int) -> Inode:
        """fallocate: as `truncate`, but it never shrinks the file. No space is set aside."""
        _check_range(size, 0)
        self._check_writable()
        await self.flush()
        if self._gap and size > self.size:
            raise os_error(self._gap)
        change = SetAttributes(size=size, grow_only=True, opened=True, mtime_now=True)
        return await self.shared.set_attributes(self._caller, change)

    async def seek(self, offset: int, *, hole: bool) -> int:
        """SEEK_HOLE or SEEK_DATA, exact to a block, after this client's writes so far."""
        try:
            found = await sparse.seek(self._context, await self.usable(), offset, hole=hole)
        except SessionEndedError:
            found = await sparse.seek(self._context, await self.usable(), offset, hole=hole)
        self._check()
        return found

    async def lock(
        self,
        lock: Lock,
        *,
        wait: bool,
        interrupt: asyncio.Future[None] | None = None,
        accept: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Takes or converts a lock: Lock(mode=Lock.EXCLUSIVE, flock=True), or one with a range.

        Its owner is this handle, unless it names one. Either way closing the handle releases it.
        Afterwards `size` and reads show all that earlier holders wrote. Without `wait`, raises
        LockRefusedError (EAGAIN). A wait ends with EINTR once `interrupt` is done. `accept` runs
        when the lock is granted. A call that fails, there too, or is cancelled gains nothing.
        """
        lock = self._owned(lock)
        if lock.mode not in (Lock.SHARED, Lock.EXCLUSIVE):
            raise failure(errno.EINVAL)
        if not (lock.flock or (self.readable if lock.mode == Lock.SHARED else self.writable)):
            raise failure(errno.EBADF)

        async def check_and_accept() -> None:
            if not await shared.session.confirm(self._context.timeout_seconds):
                raise session_expired()
            if self.closed:
                raise failure(errno.EBADF, "the file was closed during the wait for its lock")
            if accept:
                await accept()

        shared = await self.usable()
        await self._context.locks.acquire(
            shared,
            self._caller,
            self,
            lock,
            wait=wait,
            interrupt=interrupt,
            accept=check_and_accept,
        )

    async def unlock(self, lock: Lock) -> None:
        """Flushes, then releases the owner's flock, or its locks within the range.

        It costs nothing if the owner has none. Otherwise it goes on even if it is cancelled or
        times out. EIO says that the lock was lost with the session, at some time before.
        """
        lock = self._owned(lock)
        lock.mode = Lock.UNLOCKED
        if unlocking := self._context.locks.release(self.shared, lock):
            await self._context.locks.finished(unlocking)
            self._check()

    async def test_lock(self, lock: Lock) -> Lock | None:
        """F_GETLK: another owner's lock that is in this one's way."""
        return await self._context.locks.test(await self.usable(), self._caller, self._owned(lock))

    @property
    def locked(self) -> bool:
        """Whether a lock was taken through this handle, and not yet released."""
        locks = self._context.locks
        return bool(locks and locks.held_through(self.shared, self))

    async def truncate(self, size: int) -> Inode:
        """ftruncate, after the writes so far. Durable on return."""
        _check_range(size, 0)
        self._check_writable()
        if size > self.size:
            # Growing past a write that then fails would pass its gap off as a hole.
            await self.flush()
        inode = await self.shared.set_attributes(
            self._caller, SetAttributes(size=size, opened=True, mtime_now=True)
        )
        self._gap = None
        return inode

    async def flush(self) -> None:
        """Makes all of this client's writes to the file durable and visible.

        A write-behind error is raised and stays, which suits closing one of several descriptors.
        """
        if self.closed:
            raise failure(errno.EBADF)
        if not self.shared.pipeline.clean:
            await self.shared.sync()
        self._check()

    async def sync(self) -> None:
        """fsync: as `flush`, but a write-behind error counts as reported.

        As on Linux, any handle learns of a loss since its open, or of one that nobody was told of.
        """
        try:
            await self.flush()
        except OSError:
            if not self._error:
                raise
        loss = self.shared.loss
        error = self._error or (None if loss is self._known_loss else loss)
        self._error, self._known_loss = None, loss
        if error:
            raise self._reported(error)

    async def close(self) -> None:
        """Syncs if writable, unlocks, and lets go of the file, whatever fails or is cancelled."""
        if self.closed:
            return
        self.closed = True
        locks = self._context.locks
        held = locks.held_through(self.shared, self) if locks else ()
        unlocking = [task for lock in held if (task := locks.release(self.shared, lock))]
        if unlocking or (self.writable and not self.shared.pipeline.clean):
            await asyncio.shield(self._context.tasks.spawn(self._sync_and_release(unlocking)))
        else:
            self._release()
        self._check()

    async def usable(self) -> OpenInode:
        """The shared state, under a session that is not known to have ended."""
        self._check()
        if self.closed:
            raise failure(errno.EBADF)
        if self._context.locks and not self.shared.session.valid and self.locked:
            await self.shared.session.confirm(self._context.timeout_seconds)
        if self.shared.session.expired:
            if self.writable or self.locked:
                raise session_expired()
            found = await self._reacquire(self._caller, self.id)
            if not self.closed:
                found, self.shared = self.shared, found
            self._inodes.release(found)
        return self.shared

    def _owned(self, lock: Lock) -> Lock:
        if not lock.start < (lock.end or LOCK_END) <= LOCK_END:
            raise failure(errno.EINVAL)
        self._lock_owner = self._lock_owner or self._context.locks.new_owner()
        owned = Lock(owner=self._lock_owner)
        owned.MergeFrom(lock)
        return owned

    async def _sync_and_release(self, unlocking: list[asyncio.Task[OSError | None]]) -> None:
        try:
            if self.writable:
                await self.shared.sync()
            for task in unlocking:
                await self._context.locks.finished(task)
        except OSError as error:
            self._write_failed(error)
        finally:
            self._release()

    def _release(self) -> None:
        self.shared.writers.pop(self._write_failed, None)
        self._inodes.release(self.shared)

    async def _readable_bytes(self, offset: int, length: int) -> int:
        if offset < 0 or length < 0:
            raise failure(errno.EINVAL)
        shared = await self.usable()
        size = shared.size
        if length and offset + length > size and (offset >= size or not shared.fresh):
            await shared.record.refresh()
            size = shared.size
        return max(min(length, size - offset), 0)

    def _streams_to(self, offset: int, length: int) -> bool:
        """Tells read-ahead of a read, and returns whether it has the start of it."""
        shared = self.shared
        if not shared.pipeline.gate.locked() and not shared.pipeline.busy:
            shared.ahead.notice(offset, length, shared.size)
        if not shared.ahead.covers(offset):
            return False
        shared.check_soon()
        return True

    async def _fill(
        self,
        offset: int,
        out: memoryview,
        head: Buffer | None,
        ahead: bool,
        tried_at: float | None = None,
    ) -> int:
        done = 0
        while head is not None:
            out[done : done + len(head)] = head
            done += len(head)
            head = None
            if ahead and done < len(out) and not (offset + done) % SEGMENT_BYTES:
                head = await self.shared.ahead.take(offset + done, len(out) - done)
        if done < len(out):
            try:
                done += await self.shared.read_direct(offset + done, out[done:], tried_at)
            except SessionEndedError:
                done += await (await self.usable()).read_direct(offset + done, out[done:])
            if self._context.locks and not self.shared.session.valid and self.locked:
                await self.usable()  # The bytes may be the next holder's.
            self._check()
        return done

    def _write_failed(self, error: OSError) -> None:
        self._error = self._gap = self._error or error

    def _check(self) -> None:
        if self._error:
            raise self._reported(self._error)

    def _reported(self, error: OSError) -> OSError:
        self.shared.loss_unreported = False
        return os_error(error)

    def _check_writable(self) -> None:
        if self.closed or not self.writable:
            raise failure(errno.EBADF)
        self._check()
        if self.shared.session.expired:
            raise session_expired()


def _check_range(offset: int, length: int) -> None:
    if offset < 0 or length < 0:
        raise failure(errno.EINVAL)
    if offset + length > MAX_FILE_BYTES:
        raise failure(errno.EFBIG)
