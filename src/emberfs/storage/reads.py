"""A replica's answers to readers. It gives committed data, under a lease, or a refusal."""

from collections.abc import Mapping

from emberfs.chunk import EPOCH_INDEX, KEY, MAX_UPDATE_CHUNKS, Outcome, chain_bounds
from emberfs.errors import RpcError
from emberfs.net.rpc import Call
from emberfs.proto.common_pb2 import Code
from emberfs.proto.storage_pb2 import ChunkList, ListRequest, ReadReply, ReadRequest
from emberfs.runtime.tasks import Signal
from emberfs.storage import rights
from emberfs.storage._reads import ReadPlan
from emberfs.storage.node import Node
from emberfs.storage.record import Record, flatten
from emberfs.storage.replica import Replica
from emberfs.storage.scrub import Scrubber

PENDING_WAIT_SECONDS = 0.05
"""How long a read waits for an update to commit, before it sends the reader on to the tail."""
MAX_READING_BYTES = 64 << 20

_EPOCH_SUFFIX = EPOCH_INDEX.to_bytes(8)


class Reads:
    def __init__(self, node: Node, replicas: Mapping[int, Replica], scrubber: Scrubber) -> None:
        self._node = node
        self._replicas = replicas
        self._scrubber = scrubber
        self._reading_bytes = 0
        self._room = Signal()

    async def read(self, call: Call[ReadRequest]) -> ReadReply:
        node = self._node
        if call.user:
            rights.check_read(call.user, call.request, node.runtime.clock)
        try:
            plan = ReadPlan(call.request.ranges)
        except ValueError as error:
            raise RpcError(Code.INVALID, str(error)) from None
        if node.pending_keys:
            await self._await_commit(plan.keys)
        while self._reading_bytes > MAX_READING_BYTES:
            await self._room.wait()

        # The read takes effect here: nothing below waits until the blocks have been chosen.
        self._refuse_uncommitted(plan)
        disk = node.engine.disk
        # Lent blocks may be another file's by the time they are received, so users get none.
        lend = disk.lend if call.request.unchecked and not call.user else None
        segments = plan.locate(disk.get_many(plan.keys), lend)
        if plan.has_holes:
            self._refuse_cut_chunks(plan)
        self._check_lease()

        if segments and (segments := disk.read_cached(segments, plan.buffer)):
            self._reading_bytes += len(plan.buffer)
            try:
                await node.engine.fetch(segments, plan.buffer)
            finally:
                self._reading_bytes -= len(plan.buffer)
                self._room.notify()
        call.reply_payload, checksums = plan.finish()
        if plan.has_damage:
            for key, outcome in zip(plan.keys, plan.outcomes, strict=True):
                if outcome == Outcome.DAMAGED:
                    self._scrubber.suspect(key)
        node.read_bytes += plan.size
        return ReadReply(
            outcomes=bytes(plan.outcomes),
            checksums=checksums,
            routing_version=node.table.version,
            unchecked=plan.has_loans,
        )

    async def list_chunks(self, call: Call[ListRequest]) -> ChunkList:
        request, node = call.request, self._node
        if call.user:
            rights.check_list(call.user, request, node.runtime.clock)
        first, past = chain_bounds(min(request.chain, (1 << 32) - 2))
        begin, end = max(request.begin, first), min(request.end or past, past)
        limit = min(request.limit or MAX_UPDATE_CHUNKS, MAX_UPDATE_CHUNKS)
        if not request.with_pending:
            await self._await_commit([key for key in node.pending_keys if begin <= key < end])
        if not self._serves(request.chain):
            raise RpcError(Code.STALE_ROUTING, f"this disk does not serve chain {request.chain}")
        rows = node.engine.scan(begin, end, limit)
        last = rows[-1][0] if len(rows) == limit and not request.with_pending else end
        pending = sorted(key for key in node.pending_keys if begin <= key <= last)
        if pending and not request.with_pending:
            raise RpcError(Code.UNAVAILABLE, "an update of these chunks is pending")
        self._check_lease()
        reply = ChunkList(more=len(rows) == limit, pending=pending)
        for key, record in rows:
            mapped = flatten(record.mapped)
            reply.chunks.add(key=key, version=record.version, digest=record.digest, mapped=mapped)
            reply.chunks[-1].epoch = record.epoch
        return reply

    def _check_lease(self) -> None:
        """After the look-up, in case the process was paused just before it."""
        if not self._node.has_lease():
            raise RpcError(Code.UNAVAILABLE, "the replica has no lease; is a manager running?")

    def _serves(self, chain: int) -> bool:
        replica = self._replicas.get(chain)
        return replica is not None and replica.serving

    async def _await_commit(self, keys: list[bytes]) -> None:
        node = self._node
        deadline = node.runtime.clock.monotonic() + PENDING_WAIT_SECONDS
        while not node.pending_keys.isdisjoint(keys):
            left = deadline - node.runtime.clock.monotonic()
            if left <= 0 or not await node.committed.wait(left):
                return

    def _refuse_uncommitted(self, plan: ReadPlan) -> None:
        pending = self._node.pending_keys
        if all(map(self._serves, plan.chains())) and (not pending or pending.isdisjoint(plan.keys)):
            return
        for position, key in enumerate(plan.keys):
            if not self._serves(KEY.unpack(key)[0]):
                plan.outcomes[position] = Outcome.NOT_SERVING
            elif key in pending:
                plan.outcomes[position] = Outcome.PENDING

    def _refuse_cut_chunks(self, plan: ReadPlan) -> None:
        """What looks like a hole may have been cut by a truncate that the reader has not seen."""
        epochs: dict[bytes, Record] = {}
        for position, key in enumerate(plan.keys):
            if plan.outcomes[position] not in (Outcome.HOLES, Outcome.ABSENT):
                continue
            epoch_key = key[: -len(_EPOCH_SUFFIX)] + _EPOCH_SUFFIX
            if epoch_key not in epochs:
                (epochs[epoch_key],) = self._node.engine.records([epoch_key])
            if epoch_key in self._node.pending_keys:
                plan.outcomes[position] = Outcome.PENDING
            elif epochs[epoch_key].damaged:
                plan.outcomes[position] = Outcome.DAMAGED
                self._scrubber.suspect(epoch_key)
            elif epochs[epoch_key].epoch > plan.epoch(position):
                plan.outcomes[position] = Outcome.STALE_EPOCH
