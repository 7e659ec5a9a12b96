"""Batched chunk reads, spread over replicas and retried on the others."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from emberfs.chains import _batches
from emberfs.chains.replicas import Replicas
from emberfs.chains.router import Router
from emberfs.chunk import MAX_READ_RANGES, Outcome, chain_of
from emberfs.errors import RpcError, StaleEpochError
from emberfs.net.rpc import Channels
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code, Content
from emberfs.proto.storage_pb2 import ReadRequest
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Backoff, all_of

REQUEST_BYTES = 2 << 20
DIRECT_BYTES = 256 << 10
"""From this size on a range gets its own request, and so lands in the caller's buffer uncopied."""
SCATTER_BYTES = 64 << 10
"""Ranges of this mean size are received where they belong, for a system call each."""
REQUESTS_IN_FLIGHT = 12
"""For one batch."""
ATTEMPT_SECONDS = 1.5
"""For a first attempt; later ones get more, in case the replicas are just busy."""
SLOW_FACTOR = 3
"""A first attempt also gets this many times what recent ones took. On a slow or crowded link, a
reply that is given up is sent all the same, and so takes the link from the next."""
SLOW_MEMORY_SECONDS = 10.0
ABSENCE_VOTES = 2
"""A replica whose index has lost a chunk would pass it off as a hole, so another is asked too."""

_ONE_RANGE = struct.Struct("<QQIIII")


class UnreadableError(RpcError):
    """A batch failed, and this content is one that could not be read."""

    def __init__(self, code: Code, message: str, content: int) -> None:
        super().__init__(code, message)
        self.content = content


@dataclass(slots=True)
class _Batch:
    out: memoryview
    timeout_seconds: float
    """For each of its requests, retries included."""
    holes: bool = False


class Reader:
    def __init__(
        self, runtime: Runtime, channels: Channels, router: Router, timeout_seconds: float
    ) -> None:
        self.replicas = Replicas(runtime, router)
        self._runtime = runtime
        self._channels = channels
        self._router = router
        self._timeout_seconds = timeout_seconds
        # Even a short timeout leaves time to try another replica.
        self._usual_seconds = min(ATTEMPT_SECONDS, timeout_seconds / 2)
        self._slow_seconds = self._slow_until = 0.0

    @property
    def _first_seconds(self) -> float:
        if self._slow_seconds and self._runtime.clock.monotonic() > self._slow_until:
            self._slow_seconds = 0.0
        return self._slow_seconds or self._usual_seconds

    async def read_range(
        self, content: Content, offset: int, out: memoryview, tried_at: float | None = None
    ) -> bool:
        started = self._runtime.clock.monotonic() if tried_at is None else tried_at
        index, start = divmod(offset, content.chunk_bytes)
        if tried_at is None and 0 < len(out) <= content.chunk_bytes - start:
            chain = chain_of(content, index)
            if address := self.replicas.for_chunk(chain, content.id, index):
                if len(out) >= DIRECT_BYTES:
                    address = self.replicas.least_busy(chain, address)
                raw = _ONE_RANGE.pack(content.id, index, chain, content.epoch, start, len(out))
                try:
                    outcome = (await self._ask(address, raw, out, None, self._first_seconds))[0]
                except RpcError as error:
                    if not error.transient:
                        raise
                else:
                    if outcome <= Outcome.HOLES:
                        return outcome == Outcome.HOLES
        spent_seconds = self._runtime.clock.monotonic() - started
        offsets, lengths = np.array([offset]), np.array([len(out)])
        return await self.read([content], None, offsets, lengths, out, spent_seconds)

    async def ask_once(
        self, address: str, raw: bytes, unchecked: bool = True
    ) -> tuple[bytearray, memoryview]:
        """The verified outcomes of these ranges, and their bytes back to back."""
        try:
            reply = await self._channels.call(
                address,
                methods.READ,
                ReadRequest(ranges=raw, unchecked=unchecked),
                timeout_seconds=self._first_seconds,
            )
        except RpcError as error:
            if error.transient:
                self.replicas.suspect(address)
                self._router.refresh_soon()
            raise
        answer, payload = reply.message, reply.payload
        if answer.routing_version > self._router.table.version:
            self._router.refresh_soon()
        outcomes = _batches.accept(raw, answer.outcomes, answer.checksums, payload)
        if unchecked and answer.unchecked and Outcome.DAMAGED in outcomes:
            return await self.ask_once(address, raw, unchecked=False)  # As in `_ask`.
        return outcomes, payload

    async def read(
        self,
        contents: Sequence[Content],
        which: NDArray[np.int64] | None,
        offsets: NDArray[np.int64],
        lengths: NDArray[np.int64],
        out: memoryview,
        spent_seconds: float = 0.0,
    ) -> bool:
        if not len(offsets):
            return False
        rows = []
        chains: list[int] = []
        for content in contents:
            rows.append(
                (content.id, content.epoch, content.chunk_bytes, len(chains), len(content.chains))
            )
            chains += content.chains
        ranges, positions = _batches.split(
            np.array(rows, np.uint64),
            np.array(chains, np.uint32),
            None if which is None else np.ascontiguousarray(which, np.int64),
            np.ascontiguousarray(offsets, np.int64),
            np.ascontiguousarray(lengths, np.int64),
        )
        if not len(ranges):
            return False
        if not self._router.table.version:
            await self._router.current(self._timeout_seconds)
        targets, addresses = self.replicas.for_ranges(ranges)
        order = targets.argsort(kind="stable")
        ranges, positions = ranges.take(order), positions.take(order)
        requests = _batches.cuts(
            ranges.view(np.uint8), targets.take(order), MAX_READ_RANGES, REQUEST_BYTES, DIRECT_BYTES
        )
        # In the order of the buffer, which interleaves the replicas and reads disks in sequence.
        requests.sort(key=lambda request: positions[request[1]])
        queue = iter(requests)
        batch = _Batch(out, self._timeout_seconds - spent_seconds)

        async def work() -> None:
            for target, start, end in queue:
                address = addresses[target] if target >= 0 else None
                if address and end - start == 1:
                    *_, chain, _, _, length = _ONE_RANGE.unpack(ranges[start].tobytes())
                    if length >= DIRECT_BYTES:
                        address = self.replicas.least_busy(chain, address)
                await self._fill(batch, address, ranges[start:end], positions[start:end])

        await all_of(*(work() for _ in range(min(len(requests), REQUESTS_IN_FLIGHT))))
        return batch.holes

    async def _fill(
        self,
        batch: _Batch,
        address: str | None,
        ranges: NDArray[np.void],
        positions: NDArray[np.int64],
    ) -> None:
        deadline = self._runtime.clock.monotonic() + batch.timeout_seconds
        outcomes = None
        if address and not self.replicas.suspected(address):
            try:
                outcomes = await self._attempt(
                    batch, address, ranges, positions, self._first_seconds
                )
            except RpcError as error:
                if not error.transient:
                    raise
            else:
                if outcomes is None:
                    return
        votes = np.zeros(len(ranges), np.int32)
        if outcomes is not None:
            failed = outcomes > Outcome.HOLES
            votes = (votes + (outcomes == Outcome.ABSENT))[failed]
            ranges, positions = ranges[failed], positions[failed]
        chains = ranges["chain"]
        voter = address if votes.any() else None
        await all_of(
            *(
                self._retry(batch, ranges[some], positions[some], votes[some], voter, deadline)
                for some in (chains == chain for chain in np.unique(chains))
            )
        )

    async def _retry(
        self,
        batch: _Batch,
        ranges: NDArray[np.void],
        positions: NDArray[np.int64],
        votes: NDArray[np.int32],
        voter: str | None,
        deadline: float,
    ) -> None:
        """Ranges of one chain. `voter` gave their `votes`, and is heard again if no other is."""
        chain = int(ranges["chain"][0])
        clock = self._runtime.clock
        started = clock.monotonic()
        backoff = Backoff(self._runtime.random)
        while True:
            addresses = self.replicas.in_retry_order(chain, voter)
            bad_copies, no_copies = np.zeros((2, len(ranges)), np.int32)
            cause = f"no replica of chain {chain} is serving; see `emberfs status`"
            patience = self._first_seconds + (clock.monotonic() - started) / 2
            for address in addresses:
                # A round is finished, if briefly: it may be this process that stood still.
                left = max(deadline - clock.monotonic(), self._first_seconds / 5)
                try:
                    outcomes = await self._attempt(
                        batch, address, ranges, positions, min(patience, left)
                    )
                except RpcError as error:
                    if not error.transient:
                        raise
                    cause = error.message
                    continue
                if outcomes is None:
                    return
                if Outcome.PENDING in outcomes:
                    cause = f"chain {chain} cannot finish an update; see `emberfs status`"
                absent, damaged = outcomes == Outcome.ABSENT, outcomes == Outcome.DAMAGED
                # A damaged copy shows that the chunk exists, so no lone replica may outvote it.
                votes = (votes + absent) * ~damaged
                failed = (outcomes > Outcome.HOLES) & ~(absent & (votes >= ABSENCE_VOTES))
                if not failed.any():
                    return
                bad_copies, no_copies = (bad_copies + damaged)[failed], (no_copies + absent)[failed]
                ranges, positions, votes = ranges[failed], positions[failed], votes[failed]
            waited = clock.monotonic() - started
            # Replicas that are bad in different blocks mend each other, given a moment.
            hopeless = (bad_copies > 0) & (bad_copies + (no_copies > 0) == len(addresses))
            if hopeless.any() and waited > ATTEMPT_SECONDS:
                content = int(ranges["content"][hopeless.argmax()])
                cause = "no serving replica has an intact copy of the data"
                raise UnreadableError(Code.DAMAGED, cause, content)
            if clock.monotonic() >= deadline:
                raise UnreadableError(Code.TIMED_OUT, cause, int(ranges["content"][0]))
            self._router.refresh_soon()
            await backoff.pause()

    async def _attempt(
        self,
        batch: _Batch,
        address: str,
        ranges: NDArray[np.void],
        positions: NDArray[np.int64],
        timeout_seconds: float,
    ) -> NDArray[np.uint8] | None:
        """The outcomes, or None if all ranges were read."""
        raw = ranges.tobytes()
        if len(ranges) == 1:
            start = int(positions[0])
            sink = batch.out[start : start + _ONE_RANGE.unpack(raw)[-1]]
            outcomes = await self._ask(address, raw, sink, None, timeout_seconds)
        else:
            outcomes = await self._ask(address, raw, batch.out, positions, timeout_seconds)
        holes = outcomes.count(Outcome.HOLES)
        batch.holes |= holes > 0 or Outcome.ABSENT in outcomes
        if holes + outcomes.count(Outcome.DATA) == len(outcomes):
            return None
        result = np.frombuffer(outcomes, np.uint8)
        if Outcome.STALE_EPOCH in outcomes:
            stale = ranges["content"][result == Outcome.STALE_EPOCH]
            raise StaleEpochError(frozenset(stale.tolist()))
        return result

    async def _ask(
        self,
        address: str,
        raw: bytes,
        out: memoryview,
        positions: NDArray[np.int64] | None,
        timeout_seconds: float,
        unchecked: bool = True,
    ) -> bytearray:
        """Without `positions`, the reply fills `out` straight from the connection."""
        sink = out if positions is None else _batches.places(raw, out, positions, SCATTER_BYTES)
        clock, unanswered = self._runtime.clock, self.replicas.unanswered
        began = clock.monotonic()
        unanswered[address] += 1
        try:
            reply = await self._channels.call(
                address,
                methods.READ,
                ReadRequest(ranges=raw, unchecked=unchecked),
                timeout_seconds=timeout_seconds,
                sink=sink,
            )
        except RpcError as error:
            if error.transient:
                self.replicas.suspect(address)
                self._router.refresh_soon()
            raise
        finally:
            unanswered[address] -= 1
        now = clock.monotonic()
        fitting = min(SLOW_FACTOR * (now - began), self._timeout_seconds / 2)
        # One long stall is forgotten, even if the reads after it are not quick.
        if fitting > max(self._usual_seconds, self._slow_seconds / 2):
            self._slow_seconds = max(self._first_seconds, fitting)
            self._slow_until = now + SLOW_MEMORY_SECONDS
        answer = reply.message
        if answer.routing_version > self._router.table.version:
            self._router.refresh_soon()
        if positions is None and reply.payload is not out:
            raise RpcError(Code.UNAVAILABLE, f"{address} sent a reply of the wrong size")
        scatter_to = None if positions is None else out
        outcomes = _batches.accept(
            raw, answer.outcomes, answer.checksums, reply.payload, scatter_to, positions
        )
        if unchecked and answer.unchecked and Outcome.DAMAGED in outcomes:
            # The blocks are bad, or were reused on their way here. Only the replica can tell.
            return await self._ask(address, raw, out, positions, timeout_seconds, unchecked=False)
        return outcomes
