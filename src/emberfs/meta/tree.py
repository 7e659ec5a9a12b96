"""Inodes and entries, as one transaction sees and changes them."""

import stat
from itertools import groupby
from struct import Struct

from emberfs.errors import InvariantError
from emberfs.kv.interface import Transaction, decode_counter
from emberfs.meta import keys
from emberfs.proto.meta_pb2 import Inode, Time
from emberfs.proto.meta_records_pb2 import InodeRecord
from emberfs.runtime import Clock

WORK_PER_TRANSACTION = 3000
"""In rows touched. It keeps a transaction far within the KV's limits, and the loop responsive."""
SECONDS_PER_TRANSACTION = 1.0
"""Where each read crosses a network, that much work could outlast the KV's limit on every try."""
DIRECTORY_BYTES = 4096

_NANOSECONDS = Struct("<q")


class Node:
    __slots__ = ("id", "inode", "is_directory", "record", "type")

    def __init__(self, record: InodeRecord) -> None:
        self.record = record
        self.inode = inode = record.inode
        self.id = inode.id
        self.type = stat.S_IFMT(inode.mode)
        self.is_directory = self.type == stat.S_IFDIR


class Tree:
    """Changes to inodes, and to their count, reach the transaction at `flush`."""

    __slots__ = (
        "_all_times",
        "_any_detached",
        "_clock",
        "_dirty",
        "_full_at",
        "_made",
        "_nodes",
        "_now",
        "_round",
        "_stamped",
        "_wall_ns",
        "kv",
        "reached",
        "work",
        "writable",
    )

    def __init__(
        self,
        transaction: Transaction,
        wall_ns: int,
        *,
        writable: bool = True,
        clock: Clock | None = None,
    ) -> None:
        """With a clock, time fills it too."""
        self._clock = clock
        self._full_at = clock.monotonic() + SECONDS_PER_TRANSACTION if clock else 0.0
        self.kv = transaction
        self.writable = writable
        self.work = 0
        self._wall_ns = wall_ns
        self._nodes: dict[int, Node] = {}
        self._dirty: dict[int, Node] = {}
        self._now = divmod(wall_ns, 1_000_000_000)
        self._all_times = b""
        self._made: list[int] = []
        self._stamped = 0  # The directory whose time was written last, if it still stands.
        self._round = 0
        self._any_detached: bool | None = None
        self.reached: dict[tuple[bytes, int, bytes], Node] = {}
        """Directories that paths have led to, until any directory changes. For Walk."""

    @property
    def full(self) -> bool:
        if self.work >= WORK_PER_TRANSACTION:
            return True
        return bool(self.work and self._clock and self._clock.monotonic() >= self._full_at)

    @property
    def remembered(self) -> int:
        return len(self._nodes) + len(self.reached)

    def stamp(self, *times: Time) -> None:
        for time in times:
            time.seconds, time.nanoseconds = self._now

    async def find(self, number: int) -> Node | None:
        if node := self._nodes.get(number):
            return node
        return self._parse(await self.kv.get(keys.inode(number)))

    async def load(self, number: int) -> Node:
        """For an inode that something in this snapshot refers to."""
        if node := self._nodes.get(number) or self._parse(await self.kv.get(keys.inode(number))):
            return node
        raise InvariantError(f"inode {number} is referred to, but missing")

    async def load_many(self, numbers: list[int]) -> list[Node]:
        missing = list(dict.fromkeys(n for n in numbers if n not in self._nodes))
        for value in await self.kv.get_many([keys.inode(number) for number in missing]):
            self._parse(value)
        return [await self.load(number) for number in numbers]

    def _parse(self, value: bytes | None) -> Node | None:
        self.work += 1
        if value is None:
            return None
        node = Node(InodeRecord.FromString(value))
        self._nodes[node.id] = node
        return node

    async def child(self, directory: Node, name: bytes) -> Node | None:
        self.work += 1
        if not (value := await self.kv.get(keys.entry(directory.id, name))):
            return None
        number = keys.entry_number(value)
        node = self._nodes.get(number) or self._parse(await self.kv.get(keys.inode(number)))
        return node or await self.load(number)

    async def entries_after(self, key: bytes, limit: int) -> list[tuple[bytes, int, int]]:
        """The name, inode number and type of what follows an entry or subdirectory key."""
        rows = await self.kv.range(*keys.siblings_after(key), limit=limit)
        self.work += 1 + len(rows)
        return [(keys.name_in(found), *keys.unpack_entry(value)) for found, value in rows]

    async def is_empty(self, directory: Node) -> bool:
        return not await self.entries_after(keys.entry(directory.id, b""), 1)

    def is_surely_present(self, directory: Node) -> bool:
        """Spares most callers `is_removed`."""
        return self._any_detached is False and directory.inode.links != 0

    async def is_removed(self, directory: Node) -> bool:
        """Itself, or with a tree around it that the collector has yet to take apart."""
        if not directory.inode.links:
            return True
        if directory.id == keys.ROOT or not await self._has_detached():
            return False
        while directory.inode.links and directory.id != keys.ROOT:
            directory = await self.load(directory.inode.parent)
        return not directory.inode.links

    async def _has_detached(self) -> bool:
        if self._any_detached is None:
            found = await self.kv.range(*keys.DETACHED, limit=1, snapshot=True)
            # Only an empty answer is relied on. Any other would conflict with the collector.
            if self.writable and not found:
                await self.kv.range(*keys.DETACHED, limit=1)
            self._any_detached = bool(found)
        return self._any_detached

    async def is_within(self, directory: Node, ancestor: Node) -> bool:
        while directory is not ancestor and directory.id != keys.ROOT:
            directory = await self.load(directory.inode.parent)
        return directory is ancestor

    async def complete_directory(self, inode: Inode) -> None:
        """Adds to a copy of a directory's inode what lives in keys of its own."""
        time, count = await self.kv.get_many(
            (keys.directory_time(inode.id), keys.subdirectory_count(inode.id)), snapshot=True
        )
        _take_directory_time(inode, time)
        if inode.links:
            inode.links += decode_counter(count)

    async def read_ahead_directories(self, nodes: list[Node]) -> None:
        """Spares `complete_directory` a round trip each: engines keep what a transaction read."""
        numbers = [node.id for node in nodes if node.is_directory]
        wanted = [*map(keys.directory_time, numbers), *map(keys.subdirectory_count, numbers)]
        await self.kv.get_many(wanted, snapshot=True)

    def create(self, record: InodeRecord) -> Node:
        node = Node(record)
        self._nodes[node.id] = node
        if node.is_directory:
            node.inode.size = DIRECTORY_BYTES
        if not self._all_times:
            times = Inode()
            self.stamp(times.atime, times.mtime, times.ctime)
            self._all_times = times.SerializeToString()
        node.inode.MergeFromString(self._all_times)
        self._made.append(node.id)
        self.save(node)
        return node

    def save(self, node: Node) -> None:
        self._dirty[node.id] = node
        if node.is_directory:
            self.reached.clear()

    async def touch(self, node: Node) -> None:
        """Sets ctime and saves. Call it before setting any other time."""
        if node.is_directory and (time := await self.kv.get(keys.directory_time(node.id))):
            _take_directory_time(node.inode, time)
            self.kv.clear(keys.directory_time(node.id))
            self._stamped = 0
        ctime = node.inode.ctime
        ctime.seconds, ctime.nanoseconds = self._now
        self.save(node)

    def add_entry(self, directory: Node, name: bytes, node: Node) -> None:
        value = keys.pack_entry(node.id, node.type)
        self.kv.set(keys.entry(directory.id, name), value)
        if node.is_directory:
            self.kv.set(keys.subdirectory(directory.id, name), value)
            self.kv.add(keys.subdirectory_count(directory.id), 1)
            node.inode.parent = directory.id
            self.save(node)
        self._entries_changed(directory)

    def drop_entry(self, directory: Node, name: bytes, node: Node) -> None:
        self.kv.clear(keys.entry(directory.id, name))
        if node.is_directory:
            self.kv.clear(keys.subdirectory(directory.id, name))
            self.kv.add(keys.subdirectory_count(directory.id), -1)
        self._entries_changed(directory)

    def _entries_changed(self, directory: Node) -> None:
        self.work += 1
        if self._stamped != directory.id:
            self._stamped = directory.id
            self.kv.set(keys.directory_time(directory.id), _NANOSECONDS.pack(self._wall_ns))

    async def unlink(self, directory: Node, name: bytes, node: Node) -> None:
        """Takes a name away. A directory goes with all that is in it."""
        self.drop_entry(directory, name, node)
        await self.touch(node)
        node.inode.links = 0 if node.is_directory else node.inode.links - 1
        if node.is_directory and not await self.is_empty(node):
            self.kv.set(keys.detached(node.id), b"")
            self._any_detached = True
        elif not node.inode.links:
            await self.orphan(node)

    async def dismantle(self, directory: Node, limit: int) -> list[Node]:
        """Unlinks entries of a detached directory. Returns the subdirectories detached in turn."""
        entries = await self.entries_after(keys.entry(directory.id, b""), limit)
        nodes = await self.load_many([number for _, number, _ in entries])
        for (name, _, _), node in zip(entries, nodes, strict=True):
            await self.unlink(directory, name, node)
        if len(entries) < limit:
            self.kv.clear(keys.detached(directory.id))
            await self.orphan(directory)
        return [node for node in nodes if node.is_directory and not node.record.orphan_round]

    async def round(self) -> int:
        """The collector's. No later one can begin before this transaction commits."""
        if not self._round:
            self._round = decode_counter(await self.kv.get(keys.ROUND))
        return self._round

    async def orphan(self, node: Node) -> None:
        """Queues a nameless inode for the collector, or moves it to the current round."""
        if node.record.orphan_round:
            self.kv.clear(keys.orphan(node.record.orphan_round, node.id))
        node.record.orphan_round = await self.round()
        self.kv.set(keys.orphan(node.record.orphan_round, node.id), b"")
        self.save(node)

    def destroy(self, node: Node) -> None:
        """Forgets an orphan, and queues its chunks."""
        self.kv.clear(keys.orphan(node.record.orphan_round, node.id))
        self.kv.clear(keys.inode(node.id))
        self.kv.add(keys.inode_count(node.id), -1)
        if node.inode.xattr_bytes:
            self.kv.clear_range(*keys.siblings(keys.xattr(node.id, b"")))
        if node.record.ever_locked:
            self.kv.clear_range(*keys.siblings(keys.lock_count(node.id)))
        if node.is_directory:
            self.kv.clear(keys.directory_time(node.id))
            self.kv.clear(keys.subdirectory_count(node.id))
        elif node.type == stat.S_IFREG:
            content = node.inode.content
            self.kv.set(keys.garbage(content.id), content.SerializeToString())
        del self._nodes[node.id]
        self._dirty.pop(node.id, None)

    def flush(self) -> None:
        for node in self._dirty.values():
            self.kv.set(keys.inode(node.id), node.record.SerializeToString())
        self._dirty.clear()
        for key, numbers in groupby(self._made, keys.inode_count):
            self.kv.add(key, len(list(numbers)))
        self._made.clear()


def _set_time(time: Time, wall_ns: int) -> None:
    time.seconds, time.nanoseconds = divmod(wall_ns, 1_000_000_000)


def _take_directory_time(inode: Inode, stored: bytes | None) -> None:
    if stored:
        (wall_ns,) = _NANOSECONDS.unpack(stored)
        _set_time(inode.mtime, wall_ns)
        _set_time(inode.ctime, wall_ns)
