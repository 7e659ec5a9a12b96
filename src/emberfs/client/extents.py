"""Where a file has data, as the chains list it."""

import heapq
from collections import deque
from dataclasses import dataclass, field

from emberfs.chains.chunks import Chunks
from emberfs.chunk import BLOCK_BYTES, KEY, MAX_UPDATE_CHUNKS, chain_of
from emberfs.client.failures import os_error
from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Content
from emberfs.proto.storage_pb2 import ChunkInfo
from emberfs.runtime.tasks import all_of

_FIRST_PAGE_CHUNKS = 4
"""Most searches end within a few chunks. Longer ones get longer pages."""

Run = tuple[int, int]
"""The start and end of some data, in bytes of the file."""


@dataclass(slots=True)
class _Cursor:
    chain: int
    index: int
    """The chain has no unlisted chunk below this."""
    page_chunks: int = _FIRST_PAGE_CHUNKS
    listed: deque[ChunkInfo] = field(default_factory=deque)


class Extents:
    """Walks the data in a range, at a cost that follows the data and not the range."""

    def __init__(self, chunks: Chunks, content: Content, start: int, end: int) -> None:
        self._chunks = chunks
        self._content = content
        self._start = start
        self._end = end if content.wide else min(end, content.chunk_bytes)
        self._past_index = -(-self._end // content.chunk_bytes)
        self._runs: deque[Run] = deque()
        first = start // content.chunk_bytes
        self._cursors: dict[int, _Cursor] = {}
        for index in range(first, min(first + len(content.chains), self._past_index)):
            chain = chain_of(content, index)
            self._cursors.setdefault(chain, _Cursor(chain, index))
        # For each chain, the lowest chunk that it may still yield.
        self._heap = [(cursor.index, chain) for chain, cursor in self._cursors.items()]
        self._first_index = first

    async def next(self) -> Run | None:
        """In order, each within one chunk. Raises OSError."""
        while self._heap and not self._runs:
            index, chain = self._heap[0]
            cursor = self._cursors[chain]
            if cursor.listed:
                self._take(index, cursor.listed.popleft())
            elif index == self._first_index:
                await self._list(cursor)
            else:
                dry = [each for each in self._cursors.values() if not each.listed]
                await all_of(*(self._list(each) for each in dry if each.index < self._past_index))
                self._heap = sorted(self._place(each) for each in self._cursors.values())
                self._trim()
                continue
            heapq.heapreplace(self._heap, self._place(cursor))
            self._trim()
        return self._runs.popleft() if self._runs else None

    def _place(self, cursor: _Cursor) -> tuple[int, int]:
        return KEY.unpack(cursor.listed[0].key)[2] if cursor.listed else cursor.index, cursor.chain

    def _trim(self) -> None:
        if self._heap[0][0] >= self._past_index:
            self._heap.clear()

    async def _list(self, cursor: _Cursor) -> None:
        begin, end = (
            KEY.pack(cursor.chain, self._content.id, index)
            for index in (cursor.index, self._past_index)
        )
        try:
            page = await self._chunks.list_chunks(cursor.chain, begin, end, cursor.page_chunks)
        except RpcError as error:
            raise os_error(error) from None
        cursor.listed.extend(page.chunks)
        cursor.index = KEY.unpack(page.chunks[-1].key)[2] + 1 if page.more else self._past_index
        cursor.page_chunks = min(cursor.page_chunks * 4, MAX_UPDATE_CHUNKS)

    def _take(self, index: int, chunk: ChunkInfo) -> None:
        chunk_bytes = self._content.chunk_bytes
        # A damaged chunk counts as data, so that whoever copies the file gets its error.
        mapped = chunk.mapped if chunk.version else [0, chunk_bytes // BLOCK_BYTES]
        for first, count in zip(mapped[::2], mapped[1::2], strict=True):
            start = index * chunk_bytes + first * BLOCK_BYTES
            start, end = max(start, self._start), min(start + count * BLOCK_BYTES, self._end)
            if start < end:
                self._runs.append((start, end))
