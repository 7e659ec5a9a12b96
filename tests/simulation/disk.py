"""A disk in memory that keeps only the promises of storage.disk.Disk."""

import asyncio
import errno
from bisect import bisect_left, insort

from emberfs.chunk import BLOCK_BYTES, KEY
from emberfs.storage.disk import SEGMENT, DiskFullError
from emberfs.storage.record import Record

SECTOR_BYTES = 512
_ZEROS = bytes(BLOCK_BYTES)


class Disk:
    """It outlives the processes that open it, and so does its page cache while there is power."""

    def __init__(self, scheduler, capacity_blocks, latency_seconds):
        self.capacity_blocks = capacity_blocks
        self.id = None
        self.stalled_until = 0.0
        self.crowded = 0
        """While above 0, something else has filled the file system underneath."""
        self.index_full = 0
        self.fails_next_sync = False
        self.nameless_blocks = 0
        """Under index entries that rotted since it was opened."""
        self._scheduler = scheduler
        self._latency_seconds = latency_seconds
        self._durable = {}
        self._dirty = {}
        self._index = {}
        self._keys = []
        self._undo = {}

    # What the engine calls

    def spare_blocks(self):
        return 0 if self.crowded else self.capacity_blocks

    def check(self):
        pass

    def reaches(self, block):
        return True

    def get_many(self, keys):
        return list(map(self._index.get, keys))

    def scan(self, begin, end, limit):
        keys = self._keys[bisect_left(self._keys, begin) : bisect_left(self._keys, end)]
        return [(key, self._index[key]) for key in keys[:limit]]

    async def commit(self, entries, pieces=()):
        if pieces:
            await self.write(pieces)
            await self.sync()
        await self._wait()
        if self.index_full:
            self._scheduler.note("disk: commit refused for lack of space")
            raise DiskFullError
        # Readers see it a moment before it is durable.
        self._undo = {key: self._index.get(key) for key in entries}
        self._set(entries)
        await self._wait()
        self._undo = {}

    async def write(self, pieces):
        await self._wait()
        for place, buffers in pieces:
            data = b"".join(buffers)
            for block, at in enumerate(range(0, len(data), BLOCK_BYTES), place):
                if self.crowded and block not in self._durable:
                    self._scheduler.note("disk: write refused for lack of space")
                    raise DiskFullError
                self._dirty[block] = data[at : at + BLOCK_BYTES]

    async def sync(self):
        written = dict(self._dirty)
        await self._wait(4)
        if self.fails_next_sync:
            self.fails_next_sync = False
            self._scheduler.note("disk: sync failed")
            self._lose_dirty_blocks()
            raise OSError(errno.EIO, "the simulated disk failed a sync")
        for block, data in written.items():
            if self._dirty.get(block) is data:
                self._durable[block] = self._dirty.pop(block)

    async def discard(self, runs):
        await self._wait()
        for blocks in (self._durable, self._dirty):
            for block in [b for b in blocks if any(0 <= b - first < n for first, n in runs)]:
                del blocks[block]

    def lend(self, place, blocks):
        return None

    def read_cached(self, segments, buffer):
        if self._scheduler.chance(0.3):
            return segments
        self._copy(segments, buffer)
        return b""

    async def read(self, segments, buffer, *, uncached=False):
        await self._wait()
        self._copy(segments, buffer)

    # What happens to it

    def reopen(self):
        """LocalDisk syncs the index as it opens it."""
        self.nameless_blocks = 0
        self._undo = {}

    def lose_power(self):
        self._lose_dirty_blocks()
        if self._undo and self._scheduler.chance(0.5):
            self._scheduler.note("disk: unfinished commit lost")
            self._set(self._undo)
        self._undo = {}

    def rot(self):
        """Flips a bit in one of the blocks in use, or in a chunk's index entry."""
        random, records = self._scheduler.random, self.records()
        blocks = [
            block
            for record in records.values()
            for extent in record.extents
            for block in range(extent.place, extent.place + extent.blocks)
            if block in self._durable
        ]
        if blocks and self._scheduler.chance(0.75):
            what, where, key = "block", self._durable, random.choice(blocks)
        elif records:
            what, where, key = "index entry", self._index, random.choice(list(records))
            self.nameless_blocks += sum(extent.blocks for extent in records[key].extents)
        else:
            return
        self._scheduler.note(f"disk: {what} rotted", key)
        data = bytearray(where[key])
        data[random.randrange(len(data))] ^= 1 << random.randrange(8)
        where[key] = bytes(data)

    # What is on it

    def records(self):
        keys = [key for key in self._keys if len(key) == KEY.size]
        return {key: Record.decode(key, self._index[key]) for key in keys}

    def block(self, number):
        return self._dirty.get(number) or self._durable.get(number, _ZEROS)

    async def _wait(self, weight=1):
        scheduler = self._scheduler
        scheduler.moment(asyncio.get_running_loop())
        await asyncio.sleep(weight * self._latency_seconds * (0.1 + scheduler.random.random()))
        while scheduler.now < self.stalled_until:
            await asyncio.sleep(self.stalled_until - scheduler.now + 0.001)

    def _copy(self, segments, buffer):
        for place, slot, count in SEGMENT.iter_unpack(segments):
            data = b"".join(map(self.block, range(place, place + count)))
            buffer[slot * BLOCK_BYTES : (slot + count) * BLOCK_BYTES] = data

    def _set(self, entries):
        for key, value in entries.items():
            if value is not None:
                if key not in self._index:
                    insort(self._keys, key)
                self._index[key] = value
            elif self._index.pop(key, None) is not None:
                self._keys.remove(key)

    def _lose_dirty_blocks(self):
        random = self._scheduler.random
        for block, data in self._dirty.items():
            kept = random.choice((0, 0, BLOCK_BYTES, random.randrange(1, 8) * SECTOR_BYTES))
            if kept < BLOCK_BYTES:
                self._scheduler.note(f"disk: unsynced block {'torn' if kept else 'lost'}")
            self._durable[block] = data[:kept] + self._durable.get(block, _ZEROS)[kept:]
        self._dirty = {}
