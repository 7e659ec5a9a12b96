"""The state that all of a client's handles on one file share."""

import asyncio
import errno
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from emberfs.client.context import Context
from emberfs.client.failures import failure, os_error
from emberfs.client.pipeline import Pipeline
from emberfs.client.read_ahead import ReadAhead
from emberfs.client.record import Record
from emberfs.client.session import Session
from emberfs.errors import RpcError, StaleEpochError
from emberfs.proto.meta_pb2 import Caller, Inode, Operation, SetAttributes

FRESH_SECONDS = 1.0
"""How long a known size or data version is used without asking meta again."""


class SessionEndedError(OSError):
    """The file may have been collected, so a missing chunk is not known to be a hole."""


class OpenInode:
    def __init__(self, context: Context, session: Session, caller: Caller, inode: Inode) -> None:
        self.id = inode.id
        self.session = session
        self.users = 0
        self.writers: dict[Callable[[OSError], None], None] = {}
        """For each writable handle, the call that tells it of a failed write."""
        self.loss: OSError | None = None
        """Why the last write to fail did so."""
        self.loss_unreported = False
        self.record = Record(context, session, caller, inode, self._changed)
        self.pipeline = Pipeline(context, self.record, self._failed)
        self.ahead = ReadAhead(context.segments, context.tasks, self.read_direct)
        self._context = context
        self._checking = False
        # Found by id after its last name went, the collector may already have passed us over.
        self._unprotected = inode.links == 0

    @property
    def size(self) -> int:
        return max(self.record.inode.size, self.pipeline.end)

    @property
    def fresh(self) -> bool:
        return self._context.clock.monotonic() - self.record.seen_at < FRESH_SECONDS

    def corrected(self, inode: Inode) -> Inode:
        """`inode` with what this client knows better: a later version, and unpublished length."""
        self.record.observe(inode)
        if inode.size == self.size and self.record.inode is inode and self.pipeline.clean:
            return inode
        result = Inode()
        result.CopyFrom(self.record.inode)
        result.size = self.size
        result.stored_bytes += self.pipeline.unpublished_bytes
        return result

    async def sync(self) -> None:
        pipeline = self.pipeline
        async with pipeline.gate:
            await pipeline.drain()
            end = pipeline.end
        await pipeline.publish(drained_end=end)

    async def set_attributes(self, caller: Caller, change: SetAttributes) -> Inode:
        """Earlier writes go first, lest they outlive a truncate or overwrite a time."""
        async with self.pipeline.gate:
            await self.pipeline.drain()
            await self.pipeline.publish()
            inode = await self.record.execute(Operation(set_attributes=change), caller)
            return self.corrected(inode)

    async def read_direct(self, offset: int, out: memoryview, tried_at: float | None = None) -> int:
        """Reads from the chains, as far as the known size. An attempt may have been `tried_at`."""
        deadline = self._context.clock.monotonic() + self._context.timeout_seconds
        while True:
            length = min(len(out), self.size - offset)
            if length <= 0:
                return 0
            if self.pipeline.busy:
                await self.pipeline.settle(offset, offset + length)
                length = min(length, self.size - offset)
                if length <= 0:
                    return 0
            content = self.record.inode.content
            try:
                if await self._context.chunks.read_range(content, offset, out[:length], tried_at):
                    await self.confirm_holes()
            except StaleEpochError as error:
                if self._context.clock.monotonic() > deadline:
                    raise os_error(error) from None
                await self.record.refresh()
                tried_at = None
            except RpcError as error:
                raise os_error(error) from None
            else:
                return length

    async def confirm_holes(self) -> None:
        """A missing chunk is a hole only if the collector cannot have taken it."""
        if not await self.session.confirm(self._context.timeout_seconds):
            raise SessionEndedError(errno.EIO, "the session ended during the read")
        if self._unprotected:
            await self.record.refresh()
        if not self.users:
            raise failure(errno.EBADF, "the file was closed during the read")

    def check_soon(self) -> None:
        """Looks for another client's changes, without making the reader wait."""
        if not self._checking and not self.fresh:
            self._checking = True
            self._context.tasks.spawn(self._check())

    async def _check(self) -> None:
        with suppress(OSError):
            await self.record.refresh()
        self._checking = False

    async def return_buffer(self, start: int, end: int) -> None:
        """Waits until the pipeline has done with a caller's buffer, even through a cancellation."""
        try:
            await self.pipeline.settle(start, end)
        except asyncio.CancelledError:
            await self.return_buffer_or_fail(start, end)
            raise

    async def return_buffer_or_fail(self, start: int, end: int) -> None:
        try:
            await self.pipeline.settle(start, end)
        except asyncio.CancelledError:
            # The caller insists, and may now change bytes that are still being sent.
            self.pipeline.abandon(start, failure(errno.ECANCELED, "a write was interrupted"))
            raise

    def _changed(self) -> None:
        self.ahead.forget()
        self.pipeline.recount()

    def _failed(self, error: OSError) -> None:
        self.ahead.forget()
        self.loss, self.loss_unreported = error, True
        for tell in self.writers:
            tell(error)


class OpenInodes:
    """The files that are open, by session and inode id."""

    def __init__(self, context: Context) -> None:
        self.ids: Counter[int] = Counter()
        """Under how many sessions each file is open, ended ones included."""
        self._context = context
        self._open: dict[tuple[int, int], OpenInode] = {}
        self._written: dict[OpenInode, None] = {}

    def find(self, session: Session | None, inode_id: int) -> OpenInode | None:
        return self._open.get((session.id, inode_id)) if session else None

    def unsynced(self) -> bool:
        return any(not shared.pipeline.clean for shared in self._written)

    def written(self) -> list[OpenInode]:
        return list(self._written)

    def acquire(self, session: Session, caller: Caller, inode: Inode, *, write: bool) -> OpenInode:
        shared = self.find(session, inode.id)
        if shared is None:
            shared = OpenInode(self._context, session, caller, inode)
            self._open[session.id, inode.id] = shared
            session.held[inode.id] = None
            self.ids[inode.id] += 1
        else:
            shared.record.observe(inode)
        if write:
            self._written[shared] = None
        shared.users += 1
        return shared

    def release(self, shared: OpenInode) -> None:
        shared.users -= 1
        if not shared.users:
            shared.pipeline.stop()
            shared.ahead.forget()
            self._written.pop(shared, None)
            del self._open[shared.session.id, shared.id]
            del shared.session.held[shared.id]
            self.ids[shared.id] -= 1
            if not self.ids[shared.id]:
                del self.ids[shared.id]
