"""The chunk engine on a real directory, driven by byte ranges."""

import asyncio
import contextlib

import numpy as np

from emberfs.chunk import KEY, RANGE
from emberfs.net.file_parts import in_memory
from emberfs.proto.storage_pb2 import Change
from emberfs.runtime import Runtime
from emberfs.runtime.checksums import block_checksums
from emberfs.storage import edits
from emberfs.storage._reads import ReadPlan
from emberfs.storage.engine import Engine, Step
from emberfs.storage.local_disk import LocalDisk
from emberfs.storage.record import VERSION


class Chunks:
    """Chunk n is the first of content n on chain n, so that all can change at once."""

    def __init__(self, engine):
        self.engine = engine
        self._versions = 0

    async def write(self, number, offset, data):
        """An int punches a hole of that length."""
        key = KEY.pack(number, number, 0)
        (before,) = self.engine.records([key])
        if isinstance(data, int):
            piece = edits.Piece(offset, data)
        else:
            piece = edits.Piece(offset, len(data), memoryview(data), block_checksums(data, offset))
        blocks = await self.engine.read(before.within(edits.partial_blocks([piece])))
        old = {block: blocks.block(at) for at, block in enumerate(blocks.numbers)}
        self._versions += 1
        change = Change(key=key, base=before.version, version=VERSION.pack(1, self._versions))
        await self.engine.apply(number, [edits.step_for(change, before, [piece], old)])

    async def delete(self, number):
        key = KEY.pack(number, number, 0)
        await self.engine.apply(number, [Step(Change(key=key), self.engine.records([key])[0])])

    def plan(self, ranges, lend=None):
        """From (chunk, offset, length)."""
        plan = ReadPlan(np.array([(n, 0, n, 0, *span) for n, *span in ranges], RANGE).tobytes())
        return plan, plan.locate(self.engine.disk.get_many(plan.keys), lend)

    async def read(self, ranges, *, uncached=False, lent=False):
        plan, segments = self.plan(ranges, self.engine.disk.lend if lent else None)
        await self.engine.fill(segments, plan.buffer, uncached=uncached)
        payload, checksums = plan.finish()
        return b"".join(map(in_memory, payload)), list(plan.outcomes), checksums


@contextlib.asynccontextmanager
async def running(disk):
    engine = Engine(Runtime(), disk)
    background, user = asyncio.create_task(engine.run()), asyncio.current_task()
    # A service ends with its engine. Here the user would wait for ever instead.
    background.add_done_callback(lambda task: task.cancelled() or user.cancel())
    try:
        await engine.open()
        yield Chunks(engine)
    finally:
        background.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await background


@contextlib.asynccontextmanager
async def open_chunks(directory, capacity_bytes=64 << 20, **options):
    with contextlib.closing(LocalDisk(directory, capacity_bytes, **options)) as disk:
        async with running(disk) as chunks:
            yield chunks
