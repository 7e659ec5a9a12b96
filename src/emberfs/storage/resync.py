"""Brings a chain's syncing replica up to date, from the last serving one, while updates go on.

The two compare versions key by key. A chunk that is equal once stays equal, since every later
update reaches both. Of the others, only the blocks that differ are sent.
"""

import asyncio
import hashlib
import logging
from collections import deque

from emberfs.chunk import BLOCK_BYTES, MAX_UPDATE_CHUNKS, chain_bounds, key_after
from emberfs.errors import RpcError
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code
from emberfs.proto.storage_pb2 import (
    Change,
    ChunkInfo,
    ChunkList,
    CompareRequest,
    DigestRequest,
    ForwardRequest,
    Update,
)
from emberfs.runtime.checksums import block_checksums
from emberfs.storage.disk import DiskFullError
from emberfs.storage.engine import Blocks, Step
from emberfs.storage.link import Link
from emberfs.storage.record import blocks_of, flatten, join_runs, pairs
from emberfs.storage.repair import repair, rescue, salvage
from emberfs.storage.replica import Replica

log = logging.getLogger(__name__)

CHAINS_AT_ONCE = 2
STEP_BYTES = 4 << 20
"""Examined in one turn of the chain. After each the resync rests for as long as it took."""
SALVAGE_PAUSE_SECONDS = 0.5
_FINGERPRINT_BYTES = 4 + 16


class Resync:
    """The sending side, for one version of the chain."""

    def __init__(self, replica: Replica, link: Link) -> None:
        self._replica = replica
        self._link = link
        self._node = replica.node
        self._version = replica.route.version
        self._begin, self._end = chain_bounds(replica.chain)
        self._wanted: deque[bytes] = deque()
        self._put_off: list[bytes] = []
        self._complained = False
        self._unhurried = replica.route.whole
        self._sent_bytes = 0

    async def run(self, slots: asyncio.Semaphore) -> None:
        replica, clock = self._replica, self._node.runtime.clock
        try:
            while self._wanted or self._begin < self._end:
                async with slots:
                    started = clock.monotonic()
                    await replica.in_turn(self._copy if self._wanted else self._compare)
                    await asyncio.sleep(min(clock.monotonic() - started, 1.0))
                await self._keep_pace()
                if self._put_off and not self._wanted and self._begin >= self._end:
                    await self._await_keepers()
        except RpcError as error:
            log.info("the resync of chain %d stopped: %s", replica.chain, error)
            return
        # A resync for a later version may have ended during this one's last rest.
        replica.synced_version = max(replica.synced_version, self._version)
        self._node.news.notify()

    async def _keep_pace(self) -> None:
        """A chain that lacks a replica is not held back."""
        replica, sent, self._sent_bytes = self._replica, self._sent_bytes, 0
        if sent and self._unhurried:
            await self._node.move_pace.pay(sent, lambda: replica.route.version == self._version)

    async def _await_keepers(self) -> None:
        if not self._complained:
            log.error(
                "chain %d has a damaged chunk, and waits for the disk that holds its last copy; "
                "start that disk's service, or replace the disk to give the chunk up",
                self._replica.chain,
            )
        self._complained = True
        await asyncio.sleep(SALVAGE_PAUSE_SECONDS)
        self._wanted.extend(self._put_off)
        self._put_off.clear()

    async def _compare(self) -> None:
        self._replica.check_version(self._version)
        rows = self._node.engine.scan(self._begin, self._end, MAX_UPDATE_CHUNKS)
        end = key_after(rows[-1][0]) if len(rows) == MAX_UPDATE_CHUNKS else self._end
        chunks = [ChunkInfo(key=key, version=r.version, digest=r.digest) for key, r in rows]
        request = CompareRequest(begin=self._begin, end=end, chunks=chunks)
        reply = await self._link.call(methods.COMPARE, request)
        if not reply.more:
            self._wanted.extend(chunk.key for chunk in reply.chunks)
            self._begin = end

    async def _copy(self) -> None:
        self._replica.check_version(self._version)
        keys: list[bytes] = []
        size = 0
        while self._wanted and size < STEP_BYTES:
            keys.append(self._wanted.popleft())
            (record,) = self._node.engine.records(keys[-1:])
            size += sum(extent.blocks for extent in record.extents) * BLOCK_BYTES
        theirs = (await self._link.call(methods.DIGEST, DigestRequest(keys=keys))).chunks
        self._wanted.extendleft(reversed(keys[len(theirs) :]))
        steps = [step for info in theirs if (step := await self._difference(info))]
        update = Update(
            changes=[step.change for step in steps],
            checksums=b"".join([step.checksums for step in steps]),
            fence_version=self._node.fence_version,
        )
        payload = [buffer for step in steps for buffer in step.data]
        await self._link.call(methods.FORWARD, ForwardRequest(update=update, resync=True), payload)
        self._sent_bytes += sum(map(len, payload))

    async def _difference(self, theirs: ChunkInfo) -> Step | None:
        engine, key = self._node.engine, theirs.key
        (record,) = engine.records([key])
        blocks = await engine.read(record.extents)
        if record.damaged or blocks.bad:
            route = self._replica.route
            # A returning replica keeps a block that matches its checksum. So bad blocks need no
            # keeper now, unless they may be of an update that this replica alone has committed,
            # or a move is about to delete a keeper.
            alone = route.may_commit and not route.writable
            urgent = not await repair(self._replica, key) and (record.damaged or alone)
            if (urgent and not await salvage(self._replica, key)) or (
                route.moving and not await rescue(self._replica, key)
            ):
                self._put_off.append(key)
                return None
            (record,) = engine.records([key])
            blocks = await engine.read(record.extents)
        if record.damaged:
            # No keeper has it. The successor's copy may be stale, and an error is better than that.
            return Step(Change(key=key, lost=True), record)

        prints = {
            number: theirs.fingerprints[at * _FINGERPRINT_BYTES : (at + 1) * _FINGERPRINT_BYTES]
            for at, number in enumerate(blocks_of(pairs(theirs.mapped)))
        }
        bad = set(blocks.bad)

        def differs(at: int) -> bool:
            fingerprint = prints.pop(blocks.numbers[at], b"")
            if fingerprint[:4] != blocks.checksum(at):
                return True
            # Where this copy is damaged, one that matches the checksum is the best there is.
            return at not in bad and fingerprint != _fingerprint(blocks, at)

        send = list(filter(differs, range(len(blocks.numbers))))
        change = Change(
            key=key,
            base=theirs.version,
            version=record.version,
            epoch=record.epoch,
            writers=record.writers,
            written=flatten(join_runs((blocks.numbers[at], 1) for at in send)),
            dropped=flatten(join_runs((number, 1) for number in prints)),
        )
        stretches = join_runs((at, 1) for at in send)
        data = [blocks.data[at * BLOCK_BYTES : (at + n) * BLOCK_BYTES] for at, n in stretches]
        return Step(change, record, list(data), b"".join(map(blocks.checksum, send)))


def _fingerprint(blocks: Blocks, at: int) -> bytes:
    """Of the bytes as they are. Equal CRCs alone are too weak to conclude that blocks are equal."""
    block = blocks.block(at)
    return block_checksums(block) + hashlib.sha256(block).digest()[:16]


async def answer_compare(replica: Replica, request: CompareRequest) -> ChunkList:
    """In turn. With `more`, it has only dropped chunks so far, and wants to be asked again."""
    engine = replica.node.engine
    first, past = chain_bounds(replica.chain)
    if not replica.syncing or not first <= request.begin <= request.end <= past:
        raise RpcError(Code.INVALID, "only a syncing replica compares, and only its own chain")
    listed = {chunk.key: chunk for chunk in request.chunks}
    limit = len(listed) + MAX_UPDATE_CHUNKS
    own = dict(engine.scan(request.begin, request.end, limit))
    if extra := [Step(Change(key=key), own[key]) for key in own if key not in listed]:
        try:
            await engine.apply(replica.chain, extra)
        except DiskFullError:
            replica.give_up("its disk is full")
    if len(own) == limit:
        return ChunkList(more=True)

    def is_equal(chunk: ChunkInfo) -> bool:
        record = own.get(chunk.key)
        return bool(
            record
            and record.version
            and (record.version, record.digest) == (chunk.version, chunk.digest)
        )

    return ChunkList(chunks=[ChunkInfo(key=c.key) for c in request.chunks if not is_equal(c)])


async def answer_digest(replica: Replica, request: DigestRequest) -> ChunkList:
    """In turn. Answers for as many of the keys as make one step."""
    engine = replica.node.engine
    reply, size = ChunkList(), 0
    for key in request.keys:
        (record,) = engine.records([key])
        blocks = await engine.read(record.extents)
        prints = [_fingerprint(blocks, at) for at in range(len(blocks.numbers))]
        reply.chunks.add(
            key=key,
            version=record.version,
            mapped=flatten(record.mapped),
            fingerprints=b"".join(prints),
        )
        size += len(blocks.data)
        if size >= STEP_BYTES:
            break
    return reply
