"""Carries truncations out on the chains: its own server's, and those that another left."""

import asyncio
from functools import partial

from emberfs.chains.chunks import Chunks
from emberfs.errors import RpcError
from emberfs.kv.interface import Store
from emberfs.meta import keys, truncation
from emberfs.meta.batcher import Batcher
from emberfs.proto.meta_records_pb2 import InodeRecord
from emberfs.runtime.tasks import Tasks

MAX_ADOPTED = 256
"""At once."""


class Truncator:
    def __init__(self, store: Store, batcher: Batcher, chunks: Chunks) -> None:
        self._store = store
        self._batcher = batcher
        self._chunks = chunks
        self._tasks = Tasks()
        self._running: dict[int, asyncio.Task[RpcError | None]] = {}
        self._sighted: set[int] = set()
        self._resume = keys.TRUNCATING[0]

    async def finish(self, numbers: list[int]) -> None:
        """Waits for the work on these inodes. Cancelling the wait does not stop the work."""
        for task in [self._start(number) for number in numbers]:
            if error := await asyncio.shield(task):
                raise RpcError(error.code, error.message)

    async def adopt_abandoned(self) -> None:
        """One tick. An intent that is there on two in a row has probably lost its server."""
        begin, end = self._resume, keys.TRUNCATING[1]
        rows = await self._store.transact(lambda kv: kv.range(begin, end, limit=MAX_ADOPTED))
        numbers = [keys.first_number(key) for key, _ in rows]
        abandoned = [number for number in numbers if number in self._sighted]
        self._sighted = set(numbers)
        if abandoned or not rows:
            # Moving on keeps those on a dead chain from hiding the rest.
            self._resume = rows[-1][0] + b"\0" if len(rows) == MAX_ADOPTED else keys.TRUNCATING[0]
        await self.finish(abandoned)

    async def close(self) -> None:
        await self._tasks.close()

    def _start(self, number: int) -> asyncio.Task[RpcError | None]:
        if number not in self._running:
            self._running[number] = self._tasks.spawn(self._carry_out(number))
        return self._running[number]

    async def _carry_out(self, number: int) -> RpcError | None:
        try:
            stored = await self._store.transact(lambda kv: kv.get(keys.inode(number)))
            record = InodeRecord.FromString(stored or b"")
            if record.HasField("truncation"):
                content = record.inode.content
                content.epoch += 1
                await self._chunks.truncate(content, record.truncation.size)
                await self._batcher.submit(partial(truncation.finish, number, content.epoch))
        except RpcError as error:
            return error
        finally:
            del self._running[number]
        return None
