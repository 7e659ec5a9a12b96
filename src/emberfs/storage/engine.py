"""The chunk engine: one disk's chunks, changed in whole blocks and never in place.

New blocks go to free space and are durable once the index names them, so a crash at any moment
leaves each chunk as it was before an update or after it. What the index does not name is free.
"""

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from emberfs.chunk import BLOCK_BYTES, key_after
from emberfs.errors import InvariantError, SetupError
from emberfs.net.rpc import Buffer
from emberfs.proto.storage_pb2 import Change, Update
from emberfs.runtime import Runtime
from emberfs.runtime.buffers import allocate
from emberfs.runtime.checksums import block_checksums
from emberfs.runtime.tasks import all_of
from emberfs.storage import record as records
from emberfs.storage._reads import used_runs
from emberfs.storage.commits import Committer
from emberfs.storage.disk import FILE_BLOCKS, SEGMENT, Disk, DiskFullError
from emberfs.storage.record import Extent, Record, Run
from emberfs.storage.seals import seal, unseal
from emberfs.storage.space import DISCARD_BLOCKS, Space

# Chunk keys start with a chain id, and so sort before these.
_END_OF_CHUNKS = b"\xff"
_IDENTITY_KEY = b"\xffidentity"
_PENDING = b"\xffpending"  # + chain, 4 bytes, big-endian
_IDENTITY = struct.Struct("<QQ")  # Disk id and number of openings; then the cluster's id.
_SCAN_ROWS = 1024


@dataclass(slots=True)
class Step:
    """A change with its blocks, and the record that it starts from."""

    change: Change
    before: Record
    data: list[Buffer] = field(default_factory=list)
    checksums: bytes = b""


@dataclass(slots=True)
class Blocks:
    """Some of a chunk's blocks, back to back, as the disk has them."""

    numbers: list[int]
    data: memoryview
    checksums: bytes
    """As stored."""
    bad: list[int]
    """Positions in `numbers` of those that do not match."""

    def block(self, position: int) -> memoryview:
        return self.data[position * BLOCK_BYTES : (position + 1) * BLOCK_BYTES]

    def checksum(self, position: int) -> bytes:
        return self.checksums[4 * position : 4 * position + 4]


class Engine:
    def __init__(self, runtime: Runtime, disk: Disk) -> None:
        self.disk = disk
        self.committer = Committer(disk)
        self.chain_blocks: dict[int, int] = {}
        """Every chain that may have chunks here, even empty ones."""
        used = self._used_runs()
        self.space = Space(runtime.clock, disk, _one_by_one(used))
        self.cut_short = not all(map(disk.reaches, _last_in_each_file(used)))
        """Whether a data file had lost its end when the disk was opened."""
        self._clock = runtime.clock
        self._writing: dict[int, float] = {}
        if (stored := disk.get_many([_IDENTITY_KEY])[0]) is None:
            identity = _IDENTITY.pack(runtime.random.randrange(1, 1 << 63), 0)
        elif (identity := unseal(stored)) == b"":
            raise SetupError(
                "the disk's identity is damaged; if the other replicas are healthy, empty its "
                "directory and it will be refilled"
            )
        self.disk_id: int
        self.disk_id, openings = _IDENTITY.unpack_from(identity)
        self.opening: int = openings + 1
        self.cluster_id = identity[_IDENTITY.size :].decode()

    async def run(self) -> None:
        await all_of(self.committer.run(), self.space.reclaim())

    async def open(self) -> None:
        """Needs `run` going. Until it returns, nothing else may be written."""
        await self.disk.discard(self.space.allocator.free_runs(DISCARD_BLOCKS))
        await self.join(self.cluster_id)

    async def join(self, cluster_id: str) -> None:
        identity = _IDENTITY.pack(self.disk_id, self.opening) + cluster_id.encode()
        await self.committer.commit({_IDENTITY_KEY: seal(identity)})
        self.cluster_id = cluster_id

    def stalled_seconds(self) -> float:
        """How long the oldest update has been waiting for the disk."""
        return self._clock.monotonic() - min(self._writing.values()) if self._writing else 0.0

    def records(self, keys: Sequence[bytes]) -> list[Record]:
        return list(map(Record.decode, keys, self.disk.get_many(keys)))

    def scan(self, begin: bytes, end: bytes, limit: int) -> list[tuple[bytes, Record]]:
        rows = self.disk.scan(begin, min(end, _END_OF_CHUNKS), limit)
        return [(key, Record.decode(key, entry)) for key, entry in rows]

    async def read(self, extents: Sequence[Extent], *, uncached: bool = False) -> Blocks:
        """Call it in the same turn of the loop as the look-up, or while the chunk cannot change."""
        numbers: list[int] = []
        segments = b""
        for extent in extents:
            segments += SEGMENT.pack(extent.place, len(numbers), extent.blocks)
            numbers += range(extent.first, extent.first + extent.blocks)
        data = allocate(len(numbers) * BLOCK_BYTES)
        await self.fill(segments, data, uncached=uncached)
        stored, actual = b"".join([e.checksums for e in extents]), block_checksums(data)
        bad = []
        if stored != actual:
            bad = np.flatnonzero(
                np.frombuffer(stored, "u4") != np.frombuffer(actual, "u4")
            ).tolist()
        return Blocks(numbers, data, stored, bad)

    async def fill(self, segments: bytes, buffer: memoryview, *, uncached: bool = False) -> None:
        if segments and not uncached:
            segments = self.disk.read_cached(segments, buffer)
        if segments:
            await self.fetch(segments, buffer, uncached=uncached)

    async def fetch(self, segments: bytes, buffer: memoryview, *, uncached: bool = False) -> None:
        """Waits for the disk, and keeps the blocks from being reused meanwhile."""
        ticket = self.space.begin_read()
        try:
            await self.disk.read(segments, buffer, uncached=uncached)
        finally:
            self.space.end_read(ticket)

    async def apply(self, chain: int, steps: Sequence[Step], pending: Update | None = None) -> None:
        """Durable and atomic, together with the note that `pending` has yet to be committed.

        One call per chain at a time, and it must not be cancelled. Raises DiskFullError.
        """
        if chain in self._writing:
            raise InvariantError(f"two updates of chain {chain} run at once")
        blocks = sum(len(step.checksums) for step in steps) // 4
        self.space.unreserve(chain)
        runs = self.space.allocator.allocate(blocks)
        places = deque(runs)
        entries: dict[bytes, bytes | None] = {}
        freed: list[Run] = []
        for step in steps:
            entries[step.change.key] = _entry_after(step, places, freed)
        if pending is not None:
            entries[_PENDING + chain.to_bytes(4)] = seal(pending.SerializeToString())
        self._writing[chain] = self._clock.monotonic()
        data = deque(buffer for step in steps for buffer in step.data)
        pieces = [(place, _take(data, count * BLOCK_BYTES)) for place, count in runs]
        self.space.unwritten_blocks += blocks
        try:
            await self.committer.commit(entries, pieces)
        except DiskFullError:
            self.space.retire(runs, for_good=True)
            raise
        finally:
            self.space.unwritten_blocks -= blocks
            del self._writing[chain]
        self.space.retire(freed, for_good=not runs)
        grown = blocks - sum(count for _, count in freed)
        self.chain_blocks[chain] = max(self.chain_blocks.get(chain, 0) + grown, 0)

    def pending_updates(self) -> dict[int, Update | None]:
        """By chain; None if the note is damaged."""
        rows = self.disk.scan(_PENDING, _PENDING + b"\xff", 1 << 30)
        return {
            int.from_bytes(key[len(_PENDING) :]): (
                Update.FromString(body) if (body := unseal(note)) else None
            )
            for key, note in rows
        }

    def mark_committed(self, chain: int) -> None:
        """Needs no sync: if the mark is lost, the update is only passed on once more."""
        self.committer.set_lazily(_PENDING + chain.to_bytes(4), None)

    def _used_runs(self) -> NDArray[np.uint64]:
        """In order, a row for each. Also counts them by chain."""
        numbers = bytearray()
        begin = b"\0"
        while rows := self.disk.scan(begin, _END_OF_CHUNKS, _SCAN_ROWS):
            numbers += used_runs(rows, self.chain_blocks)
            begin = key_after(rows[-1][0])
        runs = np.frombuffer(numbers, np.uint64).reshape(-1, 2)
        return runs[runs[:, 0].argsort()]


def _one_by_one(runs: NDArray[np.uint64]) -> Iterator[Run]:
    """Joins those that touch."""
    for start in range(0, len(runs), _SCAN_ROWS):
        firsts, counts = runs[start : start + _SCAN_ROWS].T
        apart = np.flatnonzero(np.append(True, firsts[1:] != (firsts + counts)[:-1]))
        yield from zip(firsts[apart].tolist(), np.add.reduceat(counts, apart).tolist(), strict=True)


def _last_in_each_file(runs: NDArray[np.uint64]) -> list[int]:
    lasts = runs[:, 0] + runs[:, 1] - 1
    changes = np.flatnonzero(np.diff(lasts // FILE_BLOCKS))
    return [*lasts[changes].tolist(), *lasts[-1:].tolist()]


def _entry_after(step: Step, places: deque[Run], freed: list[Run]) -> bytes | None:
    """Takes the step's new blocks from `places`, and adds those that it replaces to `freed`."""
    change = step.change
    written = records.pairs(change.written)
    extents: list[Extent] = []
    if replaced := step.before.extents:
        if change.base and change.version:
            touched = sorted(written + records.pairs(change.dropped))
            replaced, extents = records.divide(replaced, touched)
        freed += [(extent.place, extent.blocks) for extent in replaced]
    if change.lost:
        return records.DAMAGED.encode(change.key)
    if not change.version:
        return None
    done = 0
    for first, count in written:
        while count:
            place, room = places.popleft()
            blocks = min(room, count)
            if blocks < room:
                places.appendleft((place + blocks, room - blocks))
            sums = step.checksums[4 * done : 4 * (done + blocks)]
            extents.append(Extent(first, blocks, place, sums))
            first, count, done = first + blocks, count - blocks, done + blocks
    if len(extents) > 1:
        extents = records.join_extents(extents)
    return records.encode_entry(change.key, change.version, change.epoch, extents, change.writers)


def _take(buffers: deque[Buffer], size: int) -> list[Buffer]:
    taken = []
    while size:
        buffer = buffers.popleft()
        if len(buffer) > size:
            buffers.appendleft(memoryview(buffer)[size:])
            buffer = memoryview(buffer)[:size]
        taken.append(buffer)
        size -= len(buffer)
    return taken
