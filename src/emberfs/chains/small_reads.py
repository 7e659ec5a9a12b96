"""Small reads that arise together share a request, whichever files they are of."""

import struct
from collections.abc import Awaitable, Callable

from emberfs.chains.replicas import Replicas
from emberfs.chunk import Outcome
from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Content
from emberfs.runtime.convoy import Convoy

MAX_READ_BYTES = 128 << 10
MAX_REQUEST_BYTES = 512 << 10
MAX_REQUEST_READS = 64
BUSY_REQUESTS = 2

_RANGE = struct.Struct("<QQIIII")
_DATA = int(Outcome.DATA)

Ask = Callable[[str, bytes], Awaitable[tuple[bytearray, memoryview]]]
"""Sends ranges to an address once, and returns their verified outcomes and their bytes."""
Done = Callable[[memoryview | None], object]
Place = tuple[int, int, int, tuple[int, ...]]
"""A content's id, epoch, chunk size and chains, which are slow to take from its message."""


def place_of(content: Content) -> Place:
    return content.id, content.epoch, content.chunk_bytes, tuple(content.chains)


class _Request:
    __slots__ = ("ranges", "size_bytes", "waiters")

    def __init__(self) -> None:
        self.ranges: list[bytes] = []
        self.waiters: list[tuple[Done, int]] = []
        self.size_bytes = 0


class SmallReads:
    """Prefers a replica with a request still to leave, and next the one that answered last.

    That process's code is still in its processor's caches, which makes it cheaper to ask.
    Once it has BUSY_REQUESTS to answer, reads spread over the replicas as large ones do.
    """

    def __init__(self, replicas: Replicas, ask: Ask) -> None:
        self._replicas = replicas
        self._ask = ask
        self._warm: tuple[str, ...] = ()
        self._unanswered: dict[str, int] = {}
        self._convoy: Convoy[str, _Request] = Convoy(self._send)

    def read(self, place: Place, offset: int, length: int, done: Done) -> bool:
        """Begins one attempt, unless the range is large or spans chunks. Calls `done` once, later.

        That is given None for all but intact data without holes. The rest is for `Reader`.
        """
        content_id, epoch, chunk_bytes, chains = place
        index, start = divmod(offset, chunk_bytes)
        if not 0 < length <= MAX_READ_BYTES or start + length > chunk_bytes:
            return False
        chain, filling = chains[index % len(chains)], self._convoy.filling  # As `chain_of`.
        address = self._replicas.for_chunk(chain, content_id, index, filling or self._warm)
        if address is None:
            return False
        request = filling.get(address)
        if request is None:
            request = filling[address] = _Request()
            self._unanswered[address] = count = self._unanswered.get(address, 0) + 1
            if count >= BUSY_REQUESTS and address in self._warm:
                self._warm = ()
        request.ranges.append(_RANGE.pack(content_id, index, chain, epoch, start, length))
        request.waiters.append((done, length))
        request.size_bytes += length
        full = request.size_bytes >= MAX_REQUEST_BYTES or len(request.ranges) >= MAX_REQUEST_READS
        self._convoy.joined(address, full)
        return True

    def close(self) -> None:
        self._convoy.close()

    async def _send(self, address: str, request: _Request) -> None:
        waiting, unanswered = iter(request.waiters), self._unanswered
        try:
            outcomes, payload = await self._ask(address, b"".join(request.ranges))
            if unanswered[address] <= BUSY_REQUESTS:
                self._warm = (address,)
            end = 0
            for outcome, (done, length) in zip(outcomes, waiting, strict=False):
                start, end = end, end + length
                done(payload[start:end] if outcome == _DATA else None)
        except RpcError:
            pass  # Each read meets it again alone, so that one file's trouble fails no other's.
        finally:
            unanswered[address] -= 1
            for done, _ in waiting:
                done(None)
