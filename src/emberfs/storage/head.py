"""The head of a chain: it admits writes, truncates and removals, and orders them into updates."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from emberfs.chunk import (
    BLOCK_BYTES,
    EPOCH_INDEX,
    KEY,
    MAX_CHUNK_BYTES,
    MAX_UPDATE_CHUNKS,
    key_after,
)
from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Code
from emberfs.proto.storage_pb2 import (
    Change,
    ChunkWrite,
    Progress,
    TruncateRequest,
    Update,
    WriteResult,
)
from emberfs.runtime.tasks import settle
from emberfs.storage import edits
from emberfs.storage.disk import DiskFullError
from emberfs.storage.edits import Piece
from emberfs.storage.engine import Step
from emberfs.storage.record import VERSION, WRITER, Record
from emberfs.storage.repair import repair
from emberfs.storage.replica import Replica

T = TypeVar("T")

UPDATE_BYTES = 8 << 20
"""An update takes no further write once it has this much."""


@dataclass(slots=True)
class Submission:
    """One request's writes."""

    writes: list[tuple[ChunkWrite, list[Piece]]]
    results: list[WriteResult]
    done: asyncio.Future[None]


_Taken = list[tuple[Submission, bytes, ChunkWrite, list[Piece]]]


class Head:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._node = replica.node
        self._engine = replica.node.engine
        self._queue: deque[Submission] = deque()
        self._draining = False
        self._version = b""

    async def admit(self, chain_version: int) -> None:
        await self._replica.catch_up(chain_version)
        self._replica.check_version(chain_version)
        self._check()

    def _check(self) -> None:
        replica, route = self._replica, self._replica.route
        if not replica.serving or route.serving[0] != self._engine.disk_id:
            raise RpcError(Code.STALE_ROUTING, f"chain {route.chain} has another head")
        if not route.writable:
            raise RpcError(Code.UNAVAILABLE, route.shortage())
        if not self._node.has_lease():
            raise RpcError(Code.UNAVAILABLE, "the head has no lease; is a manager running?")

    async def _update(self, plan: Callable[[], Awaitable[tuple[list[Step], T]]]) -> T:
        """Plans an update from the committed state, and returns once the chain has it."""
        replica = self._replica

        async def work() -> T:
            self._check()
            route, fence = replica.route, self._node.fence_version
            self._version = VERSION.pack(route.version, self._node.next_number())
            replica.fence_in_use = fence
            try:
                steps, result = await plan()
                replica.check_version(route.version)
            finally:
                replica.fence_in_use = None
            if steps:
                update = Update(
                    changes=[step.change for step in steps],
                    checksums=b"".join([step.checksums for step in steps]),
                    fence_version=fence,
                )
                try:
                    await replica.carry(update, [b for step in steps for b in step.data], steps)
                except DiskFullError:
                    raise RpcError(Code.NO_SPACE, "a storage disk is full") from None
                self._check()
            return result

        return await replica.in_turn(work)

    # Writes

    async def write(self, writes: list[tuple[ChunkWrite, list[Piece]]]) -> list[WriteResult]:
        submission = Submission(writes, [], asyncio.get_running_loop().create_future())
        self._queue.append(submission)
        if not self._draining:
            self._draining = True
            self._node.tasks.spawn(self._drain())
        try:
            await submission.done
        finally:
            submission.writes = []  # If its caller gave up, the queue must not keep the payload.
        return submission.results

    async def _drain(self) -> None:
        while self._queue:
            try:
                taken, results = await self._update(self._plan_writes)
            except RpcError as error:
                # Some may have taken effect. Their retries will be recognised.
                while self._queue:
                    settle(self._queue.popleft().done, RpcError(error.code, error.message))
                break
            for (submission, *_), result in zip(taken, results, strict=True):
                submission.results.append(result)
            while self._queue and len(self._queue[0].results) >= len(self._queue[0].writes):
                settle(self._queue.popleft().done, None)
        self._draining = False

    def _take(self) -> _Taken:
        """The writes at the front of the queue that fit one update."""
        taken: _Taken = []
        keys: set[bytes] = set()
        size = 0
        for submission in self._queue:
            for write, pieces in submission.writes[len(submission.results) :]:
                key = KEY.pack(self._replica.chain, write.content, write.index)
                if key in keys or size >= UPDATE_BYTES or len(taken) == MAX_UPDATE_CHUNKS:
                    return taken
                keys.add(key)
                size += sum(len(piece.checksums) // 4 or 2 for piece in pieces) * BLOCK_BYTES
                taken.append((submission, key, write, pieces))
        return taken

    async def _plan_writes(self) -> tuple[list[Step], tuple[_Taken, list[WriteResult]]]:
        taken = self._take()
        contents = list(dict.fromkeys(write.content for _, _, write, _ in taken))
        epoch_keys = [self._epoch_key(content) for content in contents]
        epochs = dict(zip(contents, await self._records(epoch_keys), strict=True))
        records = await self._records([key for _, key, _, _ in taken])
        results, planned = [], []
        for (_, key, write, pieces), before in zip(taken, records, strict=True):
            result = self._verdict(write, before, epochs[write.content])
            if result is None:
                writer = WRITER.pack(write.session, write.sequence, write.epoch)
                writers = self._live_writers(before, write.session) + writer
                if step := await self._edit(key, before, write.epoch, writers, pieces):
                    result = WriteResult(epoch=write.epoch)
                    planned.append((step, result))
                else:
                    result = WriteResult(code=Code.DAMAGED)
            results.append(result)
        # Punching a hole may need a block or two, but those come from the reserve.
        growing = [(step, result) for step, result in planned if _grows(step)]
        if growing:
            try:
                await self._replica.reserve(sum(len(step.checksums) for step, _ in growing) // 4)
            except RpcError as error:
                if error.code != Code.NO_SPACE:
                    raise
                for _, result in growing:
                    result.code = Code.NO_SPACE
        return [step for step, result in planned if result.code == Code.OK], (taken, results)

    def _verdict(self, write: ChunkWrite, before: Record, epoch: Record) -> WriteResult | None:
        """The answer to a write that must not be applied."""
        if before.damaged or epoch.damaged:
            return WriteResult(code=Code.DAMAGED)
        for session, sequence, applied_epoch in WRITER.iter_unpack(before.writers):
            if session == write.session and sequence >= write.sequence:
                return WriteResult(epoch=applied_epoch)
        if self._node.is_fenced(write.session):
            return WriteResult(code=Code.SESSION_EXPIRED)
        if write.epoch < max(epoch.epoch, before.epoch) or write.content in self._node.removed:
            return WriteResult(code=Code.STALE_EPOCH)
        return None

    def _live_writers(self, record: Record, except_session: int | None = None) -> bytes:
        """A fenced session's retries are refused anyway, so its entry can go."""
        if not record.writers:
            return b""
        return b"".join(
            WRITER.pack(*writer)
            for writer in WRITER.iter_unpack(record.writers)
            if writer[0] != except_session and not self._node.is_fenced(writer[0])
        )

    # Truncates and removals

    async def truncate(self, request: TruncateRequest) -> Progress:
        return await self._update(lambda: self._plan_truncate(request))

    async def _plan_truncate(self, request: TruncateRequest) -> tuple[list[Step], Progress]:
        epoch_key = self._epoch_key(request.content)
        (current,) = await self._records([epoch_key])
        if current.epoch > request.epoch or request.content in self._node.removed:
            return [], Progress()
        steps = []
        if current.epoch < request.epoch:
            change = Change(key=epoch_key, version=self._version, epoch=request.epoch)
            steps.append(Step(change, current))
        first_key = KEY.pack(self._replica.chain, request.content, request.index)
        rows = self._engine.scan(max(first_key, request.resume), epoch_key, MAX_UPDATE_CHUNKS - 1)
        for key, before in rows:
            offset = request.offset if key == first_key else 0
            if before.damaged:
                (before,) = await self._records([key])
            # What was written since this truncate finished is not for a second run of it to cut.
            if before.epoch >= request.epoch:
                continue
            # Even an empty chunk stays while a retry of a write to it could still come.
            writers = self._live_writers(before)
            if not offset and not writers:
                steps.append(Step(Change(key=key), before))
                continue
            cut = [Piece(offset, MAX_CHUNK_BYTES - offset)]
            step = await self._edit(key, before, request.epoch, writers, cut)
            if not step:
                raise RpcError(Code.DAMAGED, "no replica has an intact copy of the block to cut")
            steps.append(step)
        if len(rows) < MAX_UPDATE_CHUNKS - 1:
            return steps, Progress()
        return steps, Progress(more=True, resume=key_after(rows[-1][0]))

    async def remove(self, contents: Sequence[int]) -> Progress:
        async def plan() -> tuple[list[Step], Progress]:
            steps: list[Step] = []
            for content in dict.fromkeys(contents):
                self._node.note_removed(content)
                begin = KEY.pack(self._replica.chain, content, 0)
                end = key_after(self._epoch_key(content))
                rows = self._engine.scan(begin, end, MAX_UPDATE_CHUNKS - len(steps))
                steps += [Step(Change(key=key), before) for key, before in rows]
                if len(steps) == MAX_UPDATE_CHUNKS:
                    return steps, Progress(more=True)
            return steps, Progress()

        return await self._update(plan)

    # The committed state

    def _epoch_key(self, content: int) -> bytes:
        return KEY.pack(self._replica.chain, content, EPOCH_INDEX)

    async def _records(self, keys: Sequence[bytes]) -> list[Record]:
        records = self._engine.records(keys)
        for position, record in enumerate(records):
            if record.damaged:
                # Even a repair that leaves a block bad may have restored the entry.
                await repair(self._replica, keys[position])
                (records[position],) = self._engine.records([keys[position]])
        return records

    async def _edit(
        self, key: bytes, before: Record, epoch: int, writers: bytes, pieces: Sequence[Piece]
    ) -> Step | None:
        """None if it needs old bytes of which no intact copy can be had."""
        old: dict[int, memoryview] = {}
        if before.damaged:
            return None
        if before.extents and (partial := edits.partial_blocks(pieces)):
            blocks = await self._engine.read(before.within(partial))
            if blocks.bad:
                await repair(self._replica, key)
                (before,) = self._engine.records([key])
                blocks = await self._engine.read(before.within(partial))
                if blocks.bad or before.damaged:
                    return None
            old = {number: blocks.block(at) for at, number in enumerate(blocks.numbers)}
        change = Change(
            key=key, base=before.version, version=self._version, epoch=epoch, writers=writers
        )
        return edits.step_for(change, before, pieces, old)


def _grows(step: Step) -> bool:
    return bool(step.checksums) and not (step.change.dropped and len(step.checksums) <= 2 * 4)
