"""Frees what was removed, in bounded steps that any number of servers may take at once.

A detached tree becomes orphans, an orphan that nobody holds becomes garbage, and garbage is freed.
"""

import asyncio
from collections import deque
from functools import partial

from emberfs.chains.chunks import Chunks, chains_in_use
from emberfs.chunk import MAX_FILE_BYTES
from emberfs.errors import RpcError
from emberfs.kv.interface import Store, Transaction, decode_counter
from emberfs.meta import keys, sessions
from emberfs.meta.settings import MetaSettings
from emberfs.meta.tree import Tree
from emberfs.proto.common_pb2 import Content
from emberfs.runtime import Clock
from emberfs.runtime.tasks import all_of

STEP_ROWS = 256
"""Few, because a step holds up the calls that arrive during it."""
FREED_AT_ONCE = 1024
REMOVAL_EPOCH = (1 << 32) - 1


class Collector:
    """Each public method is one tick of a loop of its own."""

    def __init__(self, clock: Clock, store: Store, chunks: Chunks, settings: MetaSettings) -> None:
        self._clock = clock
        self._store = store
        self._chunks = chunks
        self._settings = settings
        self._sightings: deque[tuple[int, float]] = deque()
        self._graced_round = 0
        """Has been running for the whole grace period."""

    async def dismantle(self) -> None:
        while await self._store.transact(self._dismantle_some):
            await asyncio.sleep(0)

    async def _dismantle_some(self, transaction: Transaction) -> bool:
        tree = Tree(transaction, self._clock.wall_ns())
        rows = await transaction.range(*keys.DETACHED, limit=STEP_ROWS, snapshot=True)
        for key, _ in rows:
            # Loading it makes this conflict with another server that finishes it first.
            await tree.dismantle(await tree.load(keys.first_number(key)), STEP_ROWS)
            if tree.work >= 3 * STEP_ROWS:
                break
        tree.flush()
        return bool(rows)

    async def advance_round(self) -> None:
        round_ = await self._store.transact(_advance_round)
        now = self._clock.monotonic()
        if round_ > (self._sightings[-1][0] if self._sightings else self._graced_round):
            self._sightings.append((round_, now))
        while self._sightings and now - self._sightings[0][1] >= self._settings.grace_seconds:
            self._graced_round = self._sightings.popleft()[0]

    async def reap(self) -> None:
        # What this finds stays true: an orphan of an earlier round has no name to be found by, and
        # opening it by number moves it to the current round.
        round_, held = await self._store.transact(self._survey)
        begin: bytes | None = keys.ORPHANS[0] if round_ else None
        while begin:
            begin = await self._store.transact(partial(_reap_some, begin, round_, held))
            await asyncio.sleep(0)

    async def _survey(self, transaction: Transaction) -> tuple[int, set[int]]:
        """The round that every session has reported on, and what they hold; 0 if nothing is due."""
        round_ = self._graced_round
        if not await transaction.range(keys.ORPHANS[0], keys.orphan(round_, 0), limit=1):
            return 0, set()
        for record in (await sessions.renewals(transaction)).values():
            round_ = min(round_, record.round)
        return round_, await sessions.held_inodes(transaction)

    async def free(self) -> None:
        begin, end = keys.GARBAGE
        failure = None
        while page := await self._store.transact(partial(_page, begin, end)):
            rows, dumped_below = page
            begin = rows[-1][0] + b"\0"
            try:
                await self._remove([Content.FromString(value) for _, value in rows], dumped_below)
            except RpcError as error:
                # Later garbage may lie on other chains.
                failure = error
            else:
                await self._store.transact(partial(_clear, [key for key, _ in rows]))
        if failure:
            raise failure

    async def _remove(self, contents: list[Content], dumped_below: int) -> None:
        """A load must be able to tell a file that is partly removed from a sparse one.

        So if a dump may hold it, and it takes more than one step, its first chain gets a mark
        beforehand. That chain goes last, and the mark is the last of its keys.
        """
        marks, rest = [], []
        for content in contents:
            if content.id < dumped_below and (content.wide or content.epoch):
                first, *others = chains_in_use(content)
                mark = Content(id=content.id, chains=[first], epoch=REMOVAL_EPOCH)
                mark.chunk_bytes = content.chunk_bytes
                marks.append(mark)
                rest.append(Content(id=content.id, chains=others, wide=True))
            else:
                rest.append(content)
        if marks:
            await all_of(*(self._chunks.truncate(mark, MAX_FILE_BYTES) for mark in marks))
        await self._chunks.remove(rest)
        if marks:
            await self._chunks.remove(marks)


async def _advance_round(transaction: Transaction) -> int:
    """Begins a round only if the current one has orphans, so an idle cluster writes nothing."""
    round_ = decode_counter(await transaction.get(keys.ROUND))
    if not await transaction.range(keys.orphan(round_, 0), keys.ORPHANS[1], limit=1, snapshot=True):
        return round_
    transaction.max(keys.ROUND, round_ + 1)
    return round_ + 1


async def _reap_some(
    begin: bytes, round_: int, held: set[int], transaction: Transaction
) -> bytes | None:
    """Returns where to go on."""
    tree = Tree(transaction, 0)
    rows = await transaction.range(begin, keys.orphan(round_, 0), limit=STEP_ROWS, snapshot=True)
    numbers = [keys.second_number(key) for key, _ in rows]
    for node in await tree.load_many([number for number in numbers if number not in held]):
        # A cut that came after the removal would leave its epoch on the chains for good.
        if not node.record.HasField("truncation"):
            tree.destroy(node)
    return rows[-1][0] + b"\0" if len(rows) == STEP_ROWS else None


async def _page(
    begin: bytes, end: bytes, transaction: Transaction
) -> tuple[list[tuple[bytes, bytes]], int] | None:
    if not (rows := await transaction.range(begin, end, limit=FREED_AT_ONCE)):
        return None
    return rows, decode_counter(await transaction.get(keys.DUMPED_BELOW))


async def _clear(done: list[bytes], transaction: Transaction) -> None:
    for key in done:
        transaction.clear(key)
