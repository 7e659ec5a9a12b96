"""Every call on chunks. Each fails over and retries by itself until its time is up."""

import asyncio
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from emberfs.chains.heads import Heads
from emberfs.chains.reads import ATTEMPT_SECONDS, Reader
from emberfs.chains.router import Router
from emberfs.chains.small_reads import SmallReads
from emberfs.chains.writes import Writer
from emberfs.chunk import MAX_UPDATE_CHUNKS
from emberfs.errors import RpcError
from emberfs.net.rpc import Buffer, Channels
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code, Content
from emberfs.proto.storage_pb2 import ChunkList, ListRequest, RemoveRequest, TruncateRequest
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Backoff, all_of


def chains_in_use(content: Content) -> list[int]:
    return list(dict.fromkeys(content.chains if content.wide else content.chains[:1]))


class Chunks:
    def __init__(
        self, runtime: Runtime, channels: Channels, router: Router, timeout_seconds: float = 60.0
    ) -> None:
        self._runtime = runtime
        self._channels = channels
        self._router = router
        self._timeout_seconds = timeout_seconds
        self._reader = Reader(runtime, channels, router, timeout_seconds)
        self.small_reads = SmallReads(self._reader.replicas, self._reader.ask_once)
        self._heads = Heads(runtime, channels, router, timeout_seconds)
        self._writer = Writer(self._heads)

    async def read(
        self,
        contents: Sequence[Content],
        which: NDArray[np.int64] | None,
        offsets: NDArray[np.int64],
        lengths: NDArray[np.int64],
        out: memoryview,
    ) -> bool:
        """Packs ranges back to back into `out`; range i is of contents[which[i]], or of the first.

        Returns whether any met a hole. A collected file is all holes, so the caller must then check
        that its session still held the file. Raises StaleEpochError after a truncate.
        """
        return await self._reader.read(contents, which, offsets, lengths, out)

    async def read_range(
        self, content: Content, offset: int, out: memoryview, tried_at: float | None = None
    ) -> bool:
        """As `read`, for one range. If `small_reads` has tried it, its time counts from then."""
        return await self._reader.read_range(content, offset, out, tried_at)

    def write(
        self, session: int, content: Content, index: int, spans: Sequence[tuple[int, Buffer | int]]
    ) -> asyncio.Future[int]:
        """Changes one chunk atomically and durably; the result is the epoch that it happened in.

        A span is an offset with data, or with the length of a hole. Spans come in order and do not
        overlap. A session may have one write per chunk in flight, since a replica tells a retry by
        the session's last sequence number. StaleEpochError means that the write was not applied.
        """
        return self._writer.write(session, content, index, spans)

    @property
    def last_sequence(self) -> int:
        """The number of the latest write."""
        return self._writer.sequence

    async def revoke(self, session: int, sequence: int, content: Content, index: int) -> None:
        """For a write that failed: afterwards it has either taken effect, or never will."""
        await self._writer.revoke(session, sequence, content, index)

    async def truncate(self, content: Content, size: int) -> None:
        """Cuts what was written before `content.epoch` to `size`. Safe to repeat."""
        index, offset = divmod(size, content.chunk_bytes)

        async def cut(chain: int) -> None:
            request = TruncateRequest(
                chain=chain, content=content.id, epoch=content.epoch, index=index, offset=offset
            )
            while (progress := await self._heads.call(methods.TRUNCATE, request)).more:
                request.resume = progress.resume

        await all_of(*map(cut, chains_in_use(content)))

    async def remove(self, contents: Iterable[Content]) -> None:
        """Frees all of their chunks. Safe to repeat."""
        by_chain: dict[int, list[int]] = {}
        for content in contents:
            for chain in chains_in_use(content):
                by_chain.setdefault(chain, []).append(content.id)
        await all_of(*(self.remove_from(chain, ids) for chain, ids in by_chain.items()))

    async def remove_from(self, chain: int, contents: Sequence[int]) -> None:
        for start in range(0, len(contents), MAX_UPDATE_CHUNKS):
            some = contents[start : start + MAX_UPDATE_CHUNKS]
            request = RemoveRequest(chain=chain, contents=some)
            while (await self._heads.call(methods.REMOVE_CONTENTS, request)).more:
                pass

    async def list_chunks(self, chain: int, begin: bytes, end: bytes, limit: int) -> ChunkList:
        """The chain's committed chunks with begin <= key < end, from any serving replica."""
        request = ListRequest(chain=chain, begin=begin, end=end, limit=limit)
        deadline = self._runtime.clock.monotonic() + self._timeout_seconds
        backoff = Backoff(self._runtime.random)
        while self._runtime.clock.monotonic() < deadline:
            for address in self._reader.replicas.in_retry_order(chain):
                try:
                    reply = await self._channels.call(
                        address, methods.LIST_CHUNKS, request, timeout_seconds=2 * ATTEMPT_SECONDS
                    )
                except RpcError as error:
                    if not error.transient:
                        raise
                else:
                    return reply.message
            self._router.refresh_soon()
            await backoff.pause()
        raise RpcError(Code.TIMED_OUT, f"no replica of chain {chain} answers; see `emberfs status`")

    async def close(self) -> None:
        await self._writer.close()
        self.small_reads.close()
