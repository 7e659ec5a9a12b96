"""After a load, compares every file with the chains before any client is served.

The disks may be newer than the dump, and a chunk that has gone since would read as a hole.
"""

import asyncio
import logging
import stat
from dataclasses import dataclass
from functools import partial

import numpy as np

from emberfs.chains.chunks import Chunks
from emberfs.chunk import BLOCK_BYTES, EPOCH_INDEX, KEY, MAX_UPDATE_CHUNKS, key_after, whole_blocks
from emberfs.errors import RpcError, StaleEpochError
from emberfs.kv.interface import Store, Transaction
from emberfs.meta import keys
from emberfs.meta.collector import REMOVAL_EPOCH
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import Inode
from emberfs.proto.meta_records_pb2 import InodeRecord
from emberfs.proto.storage_pb2 import ChunkInfo
from emberfs.runtime.tasks import all_of

log = logging.getLogger(__name__)

PAGE_ROWS = 1024
LISTINGS_AT_ONCE = 16


@dataclass(slots=True)
class _File:
    """A record from the dump, and what the chains hold of it."""

    stored: bytes
    record: InodeRecord
    found: bool = False
    wide: bool = False
    epoch: int = 0
    end: int = 0
    """Of its last block."""

    @property
    def size(self) -> int:
        record = self.record
        return record.truncation.size if record.HasField("truncation") else record.inode.size

    def see(self, chain: int, index: int, chunk: ChunkInfo) -> None:
        content = self.record.inode.content
        self.found = True
        self.wide |= chain != content.chains[0] or index not in (0, EPOCH_INDEX)
        self.epoch = max(self.epoch, chunk.epoch)
        if chunk.mapped:
            end = index * content.chunk_bytes + sum(chunk.mapped[-2:]) * BLOCK_BYTES
            self.end = max(self.end, end)

    def judge(self) -> None:
        record, inode = self.record, self.record.inode
        inode.content.wide |= self.wide
        had_data = bool(self.size and (inode.stored_bytes or inode.content.epoch))
        # A removal leaves its epoch until nothing else is left; see the collector.
        if self.epoch == REMOVAL_EPOCH or (had_data and not self.found):
            inode.loss = Inode.REMOVED
        elif self.epoch > inode.content.epoch + record.HasField("truncation"):
            inode.size = self.size
            inode.content.epoch = self.epoch
            record.ClearField("truncation")
            if inode.size:
                inode.loss = Inode.CUT
        record.surplus = not inode.loss and self.end > whole_blocks(self.size)


class Reconciler:
    """Any number of servers may run it at once. Only the first to finish a page stores it."""

    def __init__(self, store: Store, chunks: Chunks) -> None:
        self._store = store
        self._chunks = chunks
        self._listings = asyncio.Semaphore(LISTINGS_AT_ONCE)

    async def run(self) -> None:
        while page := await self._store.transact(_next_page):
            begin, rows = page
            files = _files(rows)
            await self._survey(files)
            for file in files.values():
                file.judge()
            await self._find_surplus_in_last_blocks(list(files.values()))
            resume = rows[-1][0] + b"\0" if len(rows) == PAGE_ROWS else None
            if await self._store.transact(partial(_store_page, begin, resume, files)):
                if lost := sum(bool(file.record.inode.loss) for file in files.values()):
                    log.warning("%d restored files have lost data; see `emberfs fsck`", lost)
                if not resume:
                    log.info("the restored files have been compared with the disks")

    async def _survey(self, files: dict[int, _File]) -> None:
        spans: dict[int, tuple[int, int]] = {}
        for number, file in files.items():
            for chain in file.record.inode.content.chains:
                spans[chain] = spans.get(chain, (number,))[0], number

        async def survey(chain: int, first: int, last: int) -> None:
            begin, end = KEY.pack(chain, first, 0), KEY.pack(chain, last + 1, 0)
            while True:
                async with self._listings:
                    listing = await self._chunks.list_chunks(chain, begin, end, MAX_UPDATE_CHUNKS)
                for chunk in listing.chunks:
                    _, content, index = KEY.unpack(chunk.key)
                    if file := files.get(content):
                        file.see(chain, index, chunk)
                if not listing.more:
                    return
                begin = key_after(listing.chunks[-1].key)

        await all_of(*(survey(chain, *span) for chain, span in spans.items()))

    async def _find_surplus_in_last_blocks(self, files: list[_File]) -> None:
        """A listing shows only whole blocks."""
        files = [
            file
            for file in files
            if file.end > file.size and not (file.record.inode.loss or file.record.surplus)
        ]
        if not files:
            return
        contents = [InodeRecord.FromString(file.stored).inode.content for file in files]
        for content, file in zip(contents, files, strict=True):
            content.epoch = max(content.epoch, file.epoch)
        offsets = np.array([file.size for file in files], np.int64)
        lengths = -offsets % BLOCK_BYTES
        tails = np.empty(lengths.sum(), np.uint8)
        try:
            await self._chunks.read(contents, np.arange(len(files)), offsets, lengths, tails.data)
        except RpcError as error:
            if error.code != Code.DAMAGED and not isinstance(error, StaleEpochError):
                raise
            tails.fill(1)  # Cutting where there was no need loses nothing.
        for file, tail in zip(files, np.split(tails, lengths.cumsum()[:-1]), strict=True):
            file.record.surplus = bool(tail.any())


def _files(rows: list[tuple[bytes, bytes]]) -> dict[int, _File]:
    files = {}
    for key, value in rows:
        if key == keys.inode(number := keys.first_number(key)):
            record = InodeRecord.FromString(value)
            if stat.S_ISREG(record.inode.mode):
                files[number] = _File(value, record)
    return files


async def _next_page(kv: Transaction) -> tuple[bytes, list[tuple[bytes, bytes]]] | None:
    if (begin := await kv.get(keys.UNCHECKED)) is None:
        return None
    return begin, await kv.range(begin, keys.INODES[1], limit=PAGE_ROWS)


async def _store_page(
    begin: bytes, resume: bytes | None, files: dict[int, _File], kv: Transaction
) -> bool:
    if await kv.get(keys.UNCHECKED) != begin:
        return False
    for number, file in files.items():
        if (value := file.record.SerializeToString()) != file.stored:
            kv.set(keys.inode(number), value)
            if not file.record.HasField("truncation"):
                kv.clear(keys.truncating(number))
            if file.record.inode.loss:
                kv.set(keys.ANY_LOST, b"")
    if resume:
        kv.set(keys.UNCHECKED, resume)
    else:
        kv.clear(keys.UNCHECKED)
    return True
