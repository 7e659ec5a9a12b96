"""What fsck may see of the store, a page at a time. It trusts no stored byte, and writes none.

Whatever one snapshot can decide is decided here, and so is never an effect of a concurrent change.
Counting an inode's names takes many snapshots, and is left to the caller.
"""

import stat
import struct
from collections.abc import Awaitable, Callable

from google.protobuf.message import DecodeError

from emberfs import chunk
from emberfs.errors import RpcError
from emberfs.kv.interface import Transaction, decode_counter
from emberfs.meta import keys, restored
from emberfs.proto.common_pb2 import Code, Content
from emberfs.proto.meta_pb2 import (
    EntryFacts,
    ExamineReply,
    ExamineRequest,
    Inode,
    InodeFacts,
    ScanReply,
    ScanRequest,
)
from emberfs.proto.meta_records_pb2 import InodeRecord

PAGE_ROWS = 512
"""Few, because a page holds up the calls that arrive during it."""
XATTR_PAGE_ROWS = 64
"""Their values are large."""
MAX_EXAMINED = 1024

_Visit = Callable[[bytes, bytes], Awaitable[None]]


async def scan(request: ScanRequest, transaction: Transaction) -> ScanReply:
    page = _Page(transaction, request.check)
    parts: dict[int, list[tuple[keys.Bounds, _Visit]]] = {
        ScanRequest.INODES: [(keys.INODES, page.inode)],
        ScanRequest.ENTRIES: [(keys.ENTRIES, page.entry)],
        ScanRequest.INDEXES: [  # In the order of their keys.
            (keys.XATTRS, page.xattr),
            (keys.SUBDIRECTORIES, page.subdirectory),
            (keys.GARBAGE, page.garbage),
            (keys.ORPHANS, page.orphan),
            (keys.TRUNCATING, page.truncating),
            (keys.DETACHED, page.detached),
        ],
    }
    if request.part not in parts or len(request.resume) > 400:
        raise RpcError(Code.INVALID, "there is no such part of the namespace")
    if request.check and request.part == ScanRequest.INODES and not request.resume:
        await page.root()
    for (begin, end), visit in parts[request.part]:
        if request.resume >= end:
            continue
        limit = XATTR_PAGE_ROWS if (begin, end) == keys.XATTRS else PAGE_ROWS
        begin = max(begin, request.resume)
        rows = await transaction.range(begin, end, limit=limit, snapshot=True)
        for key, value in rows:
            await visit(key, value)
        if len(rows) == limit:
            page.reply.resume = rows[-1][0] + b"\0"
            break
    return page.reply


async def examine(request: ExamineRequest, transaction: Transaction) -> ExamineReply:
    if len(request.inodes) > MAX_EXAMINED:
        raise RpcError(Code.INVALID, f"at most {MAX_EXAMINED} inodes are examined at once")
    issued_below = decode_counter(await transaction.get(keys.NEXT_INODE, snapshot=True))
    values = await transaction.get_many([keys.inode(n) for n in request.inodes], snapshot=True)
    reply = ExamineReply()
    for number, value in zip(request.inodes, values, strict=True):
        facts = reply.inodes.add(id=number)
        if value is None:
            if await transaction.get(keys.garbage(number), snapshot=True) is not None:
                facts.state = InodeFacts.GARBAGE
            else:
                facts.state = InodeFacts.GONE if number < issued_below else InodeFacts.NEVER_ISSUED
        elif record := _parse(number, value):
            await _describe(transaction, record.inode, facts)
            facts.content.CopyFrom(record.inode.content)
        else:
            facts.state = InodeFacts.DAMAGED
    return reply


def _parse(number: int, value: bytes | None) -> InodeRecord | None:
    """None unless it is a record that meta could have written."""
    try:
        record = InodeRecord.FromString(value or b"")
    except DecodeError:
        return None
    inode, content = record.inode, record.inode.content
    if not value or inode.id != number or inode.mode >> 16 or not stat.S_IFMT(inode.mode):
        return None
    size = content.chunk_bytes
    if stat.S_ISREG(inode.mode) and not (
        content.id == number
        and content.chains
        and chunk.MIN_CHUNK_BYTES <= size <= chunk.MAX_CHUNK_BYTES
        and size.bit_count() == 1
    ):
        return None
    return record


async def _describe(transaction: Transaction, inode: Inode, facts: InodeFacts) -> None:
    facts.names = inode.links
    facts.stamp = inode.ctime.SerializeToString()
    if stat.S_ISDIR(inode.mode):
        time, count = await transaction.get_many(
            (keys.directory_time(inode.id), keys.subdirectory_count(inode.id)), snapshot=True
        )
        facts.names = int(inode.links > 0 and inode.id != keys.ROOT)
        facts.subdirectories = decode_counter(count)
        facts.stamp += time or b""
        facts.parent = inode.parent


class _Page:
    def __init__(self, transaction: Transaction, check: bool) -> None:
        self.reply = ScanReply()
        self._kv = transaction
        self._check = check
        self._records: dict[int, InodeRecord | None] = {}
        self._climbed: set[int] = set()
        self._looping: set[int] = set()
        self._issued_below = 0

    def _flaw(self, kind: str, number: int, message: str, entry: EntryFacts | None = None) -> None:
        if self._check:
            self.reply.flaws.add(kind=kind, inode=number, message=message, entry=entry)

    async def _has(self, key: bytes) -> bool:
        return await self._kv.get(key, snapshot=True) is not None

    async def _record(self, number: int) -> InodeRecord | None:
        if number not in self._records:
            value = await self._kv.get(keys.inode(number), snapshot=True)
            self._records[number] = _parse(number, value)
        return self._records[number]

    async def _is_damaged(self, number: int) -> bool:
        """Then the scan of inodes reports it, and what refers to it is not to blame."""
        return not await self._record(number) and await self._has(keys.inode(number))

    async def root(self) -> None:
        record = await self._record(keys.ROOT)
        if not (record and stat.S_ISDIR(record.inode.mode) and record.inode.links):
            self._flaw("damaged-inode", keys.ROOT, "the root directory is missing or damaged")

    async def inode(self, key: bytes, value: bytes) -> None:
        number = keys.first_number(key)
        if key != keys.inode(number):
            return  # A directory's time or count.
        facts = self.reply.inodes.add(id=number)
        record = self._records[number] = _parse(number, value)
        if not record:
            facts.state = InodeFacts.DAMAGED
            self._flaw("damaged-inode", number, "its record cannot be read")
            return
        await _describe(self._kv, record.inode, facts)
        if self._check:
            await self._check_inode(record)

    async def _check_inode(self, record: InodeRecord) -> None:
        inode, number = record.inode, record.inode.id
        if not self._issued_below:
            self._issued_below = decode_counter(await self._kv.get(keys.NEXT_INODE, snapshot=True))
        if number >= self._issued_below:
            self._flaw("bad-index", number, "its number will be given to another file")
        if record.HasField("truncation") and not await self._has(keys.truncating(number)):
            self._flaw("bad-index", number, "its unfinished truncate is not queued")
        if inode.links and inode.loss in restored.CAUSES:
            self._flaw(restored.KINDS[inode.loss], number, restored.CAUSES[inode.loss])
        if not inode.links:
            round_ = record.orphan_round
            if not await self._has(
                keys.orphan(round_, number) if round_ else keys.detached(number)
            ):
                self._flaw("unreachable-inode", number, "it has no links, and is not queued to go")
        elif stat.S_ISDIR(inode.mode) and number != keys.ROOT:
            await self._check_ancestors(inode)

    async def _check_ancestors(self, inode: Inode) -> None:
        parent = await self._record(inode.parent)
        if not (parent and stat.S_ISDIR(parent.inode.mode)):
            if not await self._is_damaged(inode.parent):
                message = f"its parent, inode {inode.parent}, is not a directory that exists"
                self._flaw("wrong-parent", inode.id, message)
            return
        way: list[int] = []
        number = inode.id
        while number not in self._climbed:
            record = await self._record(number)
            if not record or not record.inode.links or number == keys.ROOT:
                break
            self._climbed.add(number)
            way.append(number)
            number = record.inode.parent
        if number in way:
            self._looping.update(way[way.index(number) :])
        if inode.id in self._looping:
            self._flaw("unreachable-inode", inode.id, "this directory is its own ancestor")

    async def entry(self, key: bytes, value: bytes) -> None:
        entry = EntryFacts(directory=keys.first_number(key), name=keys.name_in(key))
        try:
            entry.id, file_type = keys.unpack_entry(value)
        except struct.error:
            self._flaw("damaged-entry", 0, "the entry cannot be read", entry)
            return
        entry.is_directory = file_type == stat.S_IFDIR
        self.reply.entries.append(entry)
        if self._check and (flaw := await self._judge_entry(entry, file_type, value)):
            self._flaw(flaw[0], entry.id, flaw[1], entry)

    async def _judge_entry(
        self, entry: EntryFacts, file_type: int, value: bytes
    ) -> tuple[str, str] | None:
        holder, record = await self._record(entry.directory), await self._record(entry.id)
        if not record:
            if await self._is_damaged(entry.id):
                return None
            return "dangling-entry", f"it names inode {entry.id}, which does not exist"
        if not (holder and stat.S_ISDIR(holder.inode.mode) and not holder.orphan_round):
            if await self._is_damaged(entry.directory):
                return None
            return "unreachable-inode", "the directory that holds its name is gone"
        if stat.S_IFMT(record.inode.mode) != file_type:
            return "damaged-entry", f"the entry and inode {entry.id} differ in type"
        if entry.is_directory:
            if record.inode.parent != entry.directory:
                return "wrong-parent", f"it takes inode {record.inode.parent} for its parent"
            indexed = keys.subdirectory(entry.directory, entry.name)
            if await self._kv.get(indexed, snapshot=True) != value:
                return "bad-index", "the index of subdirectories lacks it"
        return None

    async def xattr(self, key: bytes, _: bytes) -> None:
        number = keys.first_number(key)
        record = await self._record(number)
        if not (record and record.inode.xattr_bytes) and not await self._is_damaged(number):
            self._flaw("bad-index", number, "it has an extended attribute that it does not count")

    async def subdirectory(self, key: bytes, value: bytes) -> None:
        entry = EntryFacts(directory=keys.first_number(key), name=keys.name_in(key))
        if await self._kv.get(keys.entry(entry.directory, entry.name), snapshot=True) != value:
            self._flaw("bad-index", 0, "only the index of subdirectories has it", entry)

    async def garbage(self, key: bytes, value: bytes) -> None:
        number = keys.first_number(key)
        try:
            content = Content.FromString(value)
        except DecodeError:
            content = Content()
        if content.id != number:
            self._flaw("bad-index", number, "its record in the collector's queue is damaged")
        elif await self._has(keys.inode(number)):
            self._flaw("bad-index", number, "it exists, but its chunks are queued to be freed")

    async def orphan(self, key: bytes, _: bytes) -> None:
        number = keys.second_number(key)
        record = await self._record(number)
        if not record or record.inode.links or record.orphan_round != keys.first_number(key):
            self._flaw("bad-index", number, "it is queued to be collected, and should not be")

    async def truncating(self, key: bytes, _: bytes) -> None:
        number = keys.first_number(key)
        record = await self._record(number)
        if not record or not record.HasField("truncation"):
            self._flaw("bad-index", number, "it is queued for a truncate that it does not have")

    async def detached(self, key: bytes, _: bytes) -> None:
        number = keys.first_number(key)
        record = await self._record(number)
        if not record or record.inode.links or not stat.S_ISDIR(record.inode.mode):
            self._flaw("bad-index", number, "it is queued as a removed tree, and is not one")
