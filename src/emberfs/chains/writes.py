"""Chunk writes, gathered into one request per chain."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from emberfs.chains.heads import Heads
from emberfs.chunk import BLOCK_BYTES, MAX_UPDATE_CHUNKS, chain_of
from emberfs.errors import RpcError, StaleEpochError
from emberfs.net.rpc import Buffer
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code, Content
from emberfs.proto.storage_pb2 import WriteRequest
from emberfs.runtime.checksums import block_checksums
from emberfs.runtime.tasks import Tasks, settle

REQUEST_BYTES = 4 << 20

_REFUSALS = {
    Code.NO_SPACE: "a storage disk is full; remove files or add disks",
    Code.SESSION_EXPIRED: "the client's session expired before the write arrived",
    Code.DAMAGED: "no replica has an intact copy of a block that the write covers in part",
}


@dataclass(slots=True)
class _Outgoing:
    request: WriteRequest
    payload: list[Buffer] = field(default_factory=list)
    checksums: list[bytes] = field(default_factory=list)
    waiters: list[asyncio.Future[int]] = field(default_factory=list)
    size: int = 0


class Writer:
    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self.sequence = 0
        self._gathering: dict[int, _Outgoing] = {}
        self._tasks = Tasks()

    def write(
        self, session: int, content: Content, index: int, spans: Sequence[tuple[int, Buffer | int]]
    ) -> asyncio.Future[int]:
        self.sequence += 1
        return self._gather(session, self.sequence, content, index, spans)

    async def revoke(self, session: int, sequence: int, content: Content, index: int) -> None:
        """An empty write under the same number makes a late arrival pass for a retry."""
        with suppress(StaleEpochError):  # The write itself would be refused too.
            await self._gather(session, sequence, content, index, ())

    def _gather(
        self,
        session: int,
        sequence: int,
        content: Content,
        index: int,
        spans: Sequence[tuple[int, Buffer | int]],
    ) -> asyncio.Future[int]:
        chain = chain_of(content, index)
        size = sum(BLOCK_BYTES + (0 if isinstance(d, int) else len(d)) for _, d in spans)
        outgoing = self._gathering.get(chain)
        if (
            outgoing is None
            # A request can be refused as a whole for its session's sake.
            or outgoing.request.writes[0].session != session
            or outgoing.size + size > REQUEST_BYTES
            or len(outgoing.waiters) == MAX_UPDATE_CHUNKS
        ):
            # Its task starts in the next turn of the loop, and until then others can join.
            outgoing = self._gathering[chain] = _Outgoing(WriteRequest(chain=chain))
            task = self._tasks.spawn(self._send(outgoing))
            task.add_done_callback(lambda _: _abandon(outgoing))
        write = outgoing.request.writes.add(
            content=content.id,
            index=index,
            epoch=content.epoch,
            session=session,
            sequence=sequence,
        )
        for offset, data in spans:
            if isinstance(data, int):
                write.spans.add(offset=offset, length=data, zero=True)
            elif len(data):
                write.spans.add(offset=offset, length=len(data))
                outgoing.payload.append(data)
                outgoing.checksums.append(block_checksums(data, offset))
        outgoing.size += size
        outgoing.waiters.append(asyncio.get_running_loop().create_future())
        return outgoing.waiters[-1]

    async def _send(self, outgoing: _Outgoing) -> None:
        request = outgoing.request
        if self._gathering.get(request.chain) is outgoing:
            del self._gathering[request.chain]
        request.checksums = b"".join(outgoing.checksums)
        try:
            reply = await self._heads.call(methods.WRITE, request, outgoing.payload)
        except RpcError as error:
            for waiter in outgoing.waiters:
                settle(waiter, RpcError(error.code, error.message))
            return
        finally:
            outgoing.payload = []
        for write, result, waiter in zip(
            request.writes, reply.results, outgoing.waiters, strict=True
        ):
            code = result.code
            if code == Code.OK:
                settle(waiter, result.epoch)
            elif code == Code.STALE_EPOCH:
                settle(waiter, StaleEpochError(frozenset({write.content})))
            else:
                settle(waiter, RpcError(code, _REFUSALS.get(code, "the write was refused")))

    async def close(self) -> None:
        await self._tasks.close()


def _abandon(outgoing: _Outgoing) -> None:
    for waiter in outgoing.waiters:
        if not waiter.done():
            waiter.set_exception(RpcError(Code.TIMED_OUT, "the client closed during the write"))
