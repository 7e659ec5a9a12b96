"""Write-behind for one open file: gather by chunk, send, then publish the length."""

import asyncio
import errno
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from emberfs.chunk import BLOCK_BYTES, MAX_FILE_BYTES, whole_blocks
from emberfs.client.context import Context
from emberfs.client.failures import failure, os_error
from emberfs.client.record import Record
from emberfs.client.spans import MERGE_BELOW_BYTES, Span, length_of, overlay
from emberfs.errors import RpcError, StaleEpochError
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import Operation, Publish
from emberfs.runtime.buffers import allocate
from emberfs.runtime.tasks import Signal

TICK_SECONDS = 0.3
"""One tick sends a partial chunk, and the next publishes it."""
MAX_SPANS = 1000
PIECE_OVERHEAD_BYTES = 256
CHUNK_OVERHEAD_BYTES = 16 << 10
"""Charged beside the data, so that the budget also bounds the number of tiny writes."""


@dataclass(slots=True, eq=False)
class _ChunkWrite:
    index: int
    start: int = MAX_FILE_BYTES
    end: int = 0
    """`start` and `end` bound the data in the file. Holes do not count: they add no length."""
    spans: list[Span] = field(default_factory=list)
    charged_bytes: int = 0
    due: bool = False
    done: bool = False
    deadline: float = 0.0
    sequence: int = 0


def _data_bytes(write: _ChunkWrite) -> int:
    total = counted_below = 0
    for offset, data in write.spans:
        if not isinstance(data, int):
            end = whole_blocks(offset + len(data))
            total += end - max(offset - offset % BLOCK_BYTES, counted_below)
            counted_below = end
    return total


def _copied(piece: memoryview) -> memoryview:
    if len(piece) < MERGE_BELOW_BYTES:
        return piece  # `overlay` copies it.
    copy = allocate(len(piece))
    copy[:] = piece
    return copy


class Pipeline:
    """Callers hold `gate` around `add` and `drain`, which orders writes, syncs and truncates."""

    def __init__(
        self, context: Context, record: Record, on_failure: Callable[[OSError], None]
    ) -> None:
        self.gate = asyncio.Lock()
        self.end = 0
        """The end of the data that meta does not know of yet."""
        self.failures = 0
        self.punched_bytes = 0
        """Of data, since the last publication."""
        self._written_bytes = 0
        self._context = context
        self._record = record
        self._on_failure = on_failure
        self._chunk_bytes = record.inode.content.chunk_bytes
        self._gathering: dict[int, _ChunkWrite] = {}
        self._flying: dict[int, _ChunkWrite] = {}
        self._in_doubt: dict[int, int] = {}
        """For each chunk, the last write that failed after it was sent, and may yet arrive."""
        self._progress = Signal()
        self._acknowledged_epoch = 0
        self._acknowledged_end = 0
        self._changes = 0
        self._published_changes = 0
        self._publishing = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False

    @property
    def busy(self) -> bool:
        return bool(self._gathering or self._flying)

    @property
    def clean(self) -> bool:
        # A write that still waits for room in the budget shows only by holding the gate.
        return not (self.busy or self._unpublished or self.gate.locked())

    @property
    def unpublished_bytes(self) -> int:
        """Of data, in whole blocks."""
        return self._written_bytes + sum(map(_data_bytes, self._outstanding()))

    @property
    def _unpublished(self) -> bool:
        return self._changes != self._published_changes or self._acknowledged_end > 0

    async def add(self, offset: int, data: memoryview | int, *, copy: bool) -> None:
        """Queues data, or a hole of that length. Stops early if any write of the file fails."""
        budget, failures = self._context.write_budget, self.failures
        length, done = length_of(data), 0
        while done < length:
            index, within = divmod(offset + done, self._chunk_bytes)
            count = min(length - done, self._chunk_bytes - within)
            while (write := self._gathering.get(index)) and len(write.spans) >= MAX_SPANS:
                self._make_due(write)
                await self._progress.wait()
            charge = PIECE_OVERHEAD_BYTES if write else CHUNK_OVERHEAD_BYTES
            charge += 0 if isinstance(data, int) else count
            await budget.take(charge)
            if self.failures != failures:
                budget.give(charge)
                return
            write = self._gathering.get(index)
            if write is None:
                write = self._gathering[index] = _ChunkWrite(index)
            write.charged_bytes += charge
            if isinstance(data, int):
                overlay(write.spans, within, count)
            else:
                piece = data[done : done + count]
                overlay(write.spans, within, _copied(piece) if copy else piece)
                write.start = min(write.start, offset + done)
                write.end = max(write.end, offset + done + count)
                self.end = max(self.end, write.end)
            done += count
            if within + count == self._chunk_bytes:
                self._make_due(write)
            else:
                budget.idle_holders[self._send_all] = None
            self._arm()

    async def settle(self, start: int, end: int) -> None:
        """Returns once the writes so far to the chunks of this range have ended, well or badly."""
        first, last = start // self._chunk_bytes, (end - 1) // self._chunk_bytes
        writes = [write for write in self._outstanding() if first <= write.index <= last]
        for write in writes:
            self._make_due(write)
        for write in writes:
            while not write.done:
                await self._progress.wait()

    async def drain(self) -> None:
        await self.settle(0, MAX_FILE_BYTES)

    async def publish(self, *, drained_end: int = 0) -> None:
        """Tells meta what is acknowledged. `drained_end` is `end` as it was after a drain."""
        async with self._publishing:
            if not self._unpublished:
                return
            changes, epoch, size = self._changes, self._acknowledged_epoch, self._acknowledged_end
            # Readers would take a write that is still on its way for a hole. One that was issued
            # after a drain cannot hold back what the drain covered: the hole was real then.
            for write in self._outstanding():
                if write.end > self._record.inode.size:
                    size = min(size, max(write.start, drained_end))
            written, punched = self._written_bytes, self.punched_bytes
            request = Publish(epoch=epoch, size=size, written_bytes=written, punched_bytes=punched)
            await self._record.execute(Operation(publish=request))
            self._written_bytes -= written
            self.punched_bytes -= punched
            self._published_changes = changes
            if epoch == self._acknowledged_epoch and size >= self._acknowledged_end:
                self._acknowledged_end = 0
            self.recount()

    async def revoke_failed(self) -> None:
        """Before a lock moves on, lest a write that was given up lands on the next holder's."""
        session = self._record.session
        for index, sequence in list(self._in_doubt.items()):
            content = self._record.inode.content
            try:
                await self._context.chunks.revoke(session.id, sequence, content, index)
            except RpcError as error:
                if error.code == Code.SESSION_EXPIRED:
                    session.expire()
                if error.code != Code.DAMAGED:  # Such a chunk takes no write at all.
                    raise os_error(error) from None
            if self._in_doubt.get(index) == sequence:
                del self._in_doubt[index]

    def recount(self) -> None:
        self.end = max((write.end for write in self._outstanding()), default=0)
        # What was acknowledged under an older epoch has been cut by a truncate since.
        if self._acknowledged_epoch >= self._record.inode.content.epoch:
            self.end = max(self.end, self._acknowledged_end)

    def abandon(self, start: int, error: OSError) -> None:
        """Gives up what is not sent yet, and never publishes what lies after the first gap."""
        dropped = list(self._gathering.values())
        self._gathering.clear()
        start = min([start, *(write.start for write in dropped)])
        for write in dropped:
            self._release(write)
        for write in self._flying.values():
            write.end = min(write.end, start)
        self._acknowledged_end = min(self._acknowledged_end, start)
        self.failures += 1
        self.recount()
        self._on_failure(error)

    def stop(self) -> None:
        self._stopped = True
        self._context.write_budget.idle_holders.pop(self._send_all, None)
        if self._timer:
            self._timer.cancel()

    def _outstanding(self) -> list[_ChunkWrite]:
        return [*self._flying.values(), *self._gathering.values()]

    def _send_all(self) -> None:
        self._context.write_budget.idle_holders.pop(self._send_all, None)
        for write in list(self._gathering.values()):
            self._make_due(write)

    def _make_due(self, write: _ChunkWrite) -> None:
        write.due = True
        if write.index not in self._flying and not write.done:
            self._flying[write.index] = self._gathering.pop(write.index)
            write.deadline = self._context.clock.monotonic() + self._context.timeout_seconds
            self._send(write)

    def _send(self, write: _ChunkWrite) -> None:
        content = self._record.inode.content
        if write.index and not content.wide:
            self._context.tasks.spawn(self._ask_meta_and_send(write, stale=False))
            return
        sent = self._context.chunks.write(
            self._record.session.id, content, write.index, write.spans
        )
        write.sequence = self._context.chunks.last_sequence
        sent.add_done_callback(partial(self._answered, write))

    async def _ask_meta_and_send(self, write: _ChunkWrite, *, stale: bool) -> None:
        try:
            await (self._record.refresh() if stale else self._record.widen())
        except OSError as error:
            self._finish(write, error)
        else:
            self._send(write)

    def _answered(self, write: _ChunkWrite, sent: asyncio.Future[int]) -> None:
        error = failure(errno.ECANCELED) if sent.cancelled() else sent.exception()
        if error is None:
            epoch = sent.result()
            self._written_bytes += _data_bytes(write)
            if epoch > self._acknowledged_epoch:
                self._acknowledged_epoch, self._acknowledged_end = epoch, 0
            if epoch == self._acknowledged_epoch:
                self._acknowledged_end = max(self._acknowledged_end, write.end)
            if epoch < self._record.inode.content.epoch:
                write.end = 0
                self.recount()
        elif isinstance(error, StaleEpochError):
            if self._context.clock.monotonic() < write.deadline and not self._stopped:
                self._context.tasks.spawn(self._ask_meta_and_send(write, stale=True))
                return
        elif isinstance(error, RpcError) and error.code == Code.SESSION_EXPIRED:
            self._record.session.expire()
        self._finish(write, error)

    def _finish(self, write: _ChunkWrite, error: BaseException | None) -> None:
        del self._flying[write.index]
        # A write that failed may have taken effect too, so caches must hear of it all the same.
        self._changes += 1
        if error:
            if write.sequence:
                self._in_doubt[write.index] = write.sequence
            self.abandon(write.start, os_error(error))
        self._release(write)
        following = self._gathering.get(write.index)
        if following and following.due:
            self._make_due(following)
        self._arm()

    def _release(self, write: _ChunkWrite) -> None:
        write.done, write.spans = True, []
        self._context.write_budget.give(write.charged_bytes)
        self._progress.notify()

    def _arm(self) -> None:
        if self._timer is None and not self._stopped:
            self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._send_all()
        if self._unpublished and not self._record.session.expired:
            if not self._publishing.locked():
                self._context.tasks.spawn(self._publish_quietly())
            self._arm()

    async def _publish_quietly(self) -> None:
        with suppress(OSError):  # It stays unpublished, so a sync tries again and reports it.
            await self.publish()
