"""Finds damage before a reader does, and has what readers found repaired."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial

from emberfs.chunk import BLOCK_BYTES, KEY, chain_bounds, key_after
from emberfs.proto.storage_pb2 import ScrubReply
from emberfs.runtime.tasks import Backoff, Signal, all_of
from emberfs.storage.node import Node
from emberfs.storage.repair import repair
from emberfs.storage.replica import Replica

log = logging.getLogger(__name__)

SLICE_BYTES = 4 << 20
SLICE_CHUNKS = 256
MAX_SUSPECTS = 4096
PASS_SECONDS = 7 * 24 * 3600
"""A pass over a disk takes at most about this long, and goes no slower than the next."""
MIN_BYTES_PER_SECOND = 4 << 20
FIRST_PASS_SECONDS = 600.0
BETWEEN_PASSES_SECONDS = 6 * 3600.0


async def scrub_slice(replica: Replica, begin: bytes) -> ScrubReply:
    """Reads from the device, since the page cache would hide what has rotted there."""
    engine = replica.node.engine
    first, end = chain_bounds(replica.chain)
    reply = ScrubReply()
    for key, _ in engine.scan(max(begin, first), end, SLICE_CHUNKS):
        (record,) = engine.records([key])
        blocks = await engine.read(record.extents, uncached=True)
        if record.damaged or blocks.bad:
            intact = await replica.in_turn(partial(repair, replica, key, uncached=True))
            (reply.repaired if intact else reply.damaged).append(key)
        reply.chunks += 1
        reply.checked_bytes += len(blocks.data)
        if reply.checked_bytes >= SLICE_BYTES or reply.chunks == SLICE_CHUNKS:
            reply.progress.more, reply.progress.resume = True, key_after(key)
            break
    return reply


async def _scrub_whole(replica: Replica) -> bool:
    """Whether all of it is intact afterwards."""
    intact, begin = True, b""
    while replica.serving:
        reply = await scrub_slice(replica, begin)
        intact &= not reply.damaged
        if not reply.progress.more:
            return intact
        begin = reply.progress.resume
    return False


class Scrubber:
    def __init__(self, node: Node, replicas: Mapping[int, Replica]) -> None:
        self._node = node
        self._replicas = replicas
        self._suspects: dict[bytes, None] = {}
        self._suspected = Signal()

    def suspect(self, key: bytes) -> None:
        """Beyond the limit it is left to the next read, or the next pass."""
        if len(self._suspects) < MAX_SUSPECTS:
            self._suspects[key] = None
            self._suspected.notify()

    async def run(self) -> None:
        await all_of(self._repair_suspects(), self._refill(), self._patrol())

    async def _repair_suspects(self) -> None:
        while True:
            while not self._suspects:
                await self._suspected.wait()
            key = next(iter(self._suspects))
            replica = self._replicas[KEY.unpack(key)[0]]
            if not await replica.in_turn(partial(repair, replica, key)):
                await asyncio.sleep(0.2)  # Its readers keep asking.
            del self._suspects[key]

    async def _refill(self) -> None:
        """At full speed, since the disk counts as a replica of chunks that it does not have."""
        if not self._node.engine.cut_short:
            return
        log.error("a data file is shorter than the index says; repairing its chunks")
        while not self._node.table.version:
            await self._node.rerouted.wait()
        done: set[int] = set()
        # Its peers may have yet to start, or may lack a chunk too.
        backoff = Backoff(self._node.runtime.random, 1.0, BETWEEN_PASSES_SECONDS)
        while not done.issuperset(self._node.table.routes):
            for chain in list(self._node.table.routes):
                if chain not in done and await _scrub_whole(self._replicas[chain]):
                    done.add(chain)
            await backoff.pause()

    async def _patrol(self) -> None:
        await asyncio.sleep(FIRST_PASS_SECONDS)
        while True:
            # In a new order each time, so that frequent restarts starve no chain.
            replicas = list(self._replicas.values())
            self._node.runtime.random.shuffle(replicas)
            for replica in replicas:
                begin = b""
                while replica.serving:
                    reply = await scrub_slice(replica, begin)
                    used_bytes = self._node.engine.space.allocator.used_blocks * BLOCK_BYTES
                    rate = max(used_bytes / PASS_SECONDS, MIN_BYTES_PER_SECOND)
                    await asyncio.sleep((reply.checked_bytes + reply.chunks * BLOCK_BYTES) / rate)
                    if not reply.progress.more:
                        break
                    begin = reply.progress.resume
            await asyncio.sleep(BETWEEN_PASSES_SECONDS)
