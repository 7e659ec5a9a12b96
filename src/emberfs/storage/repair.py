"""Mends a damaged chunk from the other replicas."""

import logging

from emberfs.chunk import BLOCK_BYTES, KEY
from emberfs.errors import RpcError
from emberfs.net.rpc import Call
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code
from emberfs.proto.storage_pb2 import Change, FetchRequest, Update
from emberfs.runtime.checksums import block_checksums
from emberfs.storage.disk import DiskFullError
from emberfs.storage.engine import Blocks, Step
from emberfs.storage.record import Record, blocks_of, flatten, join_runs, pairs
from emberfs.storage.replica import Replica

log = logging.getLogger(__name__)

FETCH_SECONDS = 3.0


async def answer_fetch(replica: Replica, call: Call[FetchRequest]) -> Update:
    """The committed chunk as it stands here. The asker picks the blocks that are intact."""
    node, key = replica.node, call.request.key
    if call.request.chain_version != replica.route.version:
        raise RpcError(Code.STALE_ROUTING, f"chain {replica.chain} has been reconfigured")
    keeps = node.engine.disk_id in replica.route.keepers and not replica.broken
    if not (replica.serving or keeps) or key in node.pending_keys:
        raise RpcError(Code.UNAVAILABLE, "this replica has no committed copy of the chunk now")
    (record,) = node.engine.records([key])
    if record.damaged:
        raise RpcError(Code.DAMAGED, "this replica's index entry for the chunk is damaged")
    blocks = await node.engine.read(record.extents)
    call.reply_payload = [blocks.data]
    change = Change(
        key=key,
        version=record.version,
        epoch=record.epoch,
        writers=record.writers,
        written=flatten(record.mapped),
    )
    return Update(changes=[change], checksums=blocks.checksums)


async def repair(replica: Replica, key: bytes, *, uncached: bool = False) -> bool:
    """In turn. Returns whether the chunk is intact afterwards."""
    node, route = replica.node, replica.route
    peers = [disk for disk in reversed(route.serving) if disk != node.engine.disk_id]
    mended = False
    while True:
        (record,) = node.engine.records([key])
        own = await node.engine.read(record.extents, uncached=uncached)
        if not record.damaged and not own.bad:
            if mended:
                node.repaired_chunks += 1
                log.warning("repaired chunk %d:%d:%d", *KEY.unpack(key))
            return True
        if not peers or not replica.serving or key in node.pending_keys:
            log.error("chunk %d:%d:%d is damaged, and no intact copy is at hand", *KEY.unpack(key))
            return False
        request = FetchRequest(chain=route.chain, chain_version=route.version, key=key)
        address = node.table.addresses[peers.pop(0)]
        try:
            reply = await node.channels.call(
                address, methods.FETCH, request, timeout_seconds=FETCH_SECONDS
            )
            replica.check_version(route.version)
            step = _mend(record, own, reply.message, reply.payload)
            if step:
                await node.engine.apply(route.chain, [step])
                mended = True
        except (RpcError, DiskFullError) as error:
            log.warning("cannot repair from %s: %r", address, error)


async def restore(replica: Replica, key: bytes, source: int) -> None:
    """In turn. Replaces the chunk with another replica's, for when its entry here was lost whole.

    No update passes this replica meanwhile, so what a peer has committed is what it should have.
    """
    node, route = replica.node, replica.route
    if not replica.serving or source not in route.serving or key in node.pending_keys:
        raise RpcError(Code.UNAVAILABLE, "the chain cannot copy this chunk now")
    await _copy_from(replica, key, source)


async def salvage(replica: Replica, key: bytes) -> bool:
    """In turn. Replaces a damaged index entry from any keeper, serving or not.

    False while one that may have the chunk has not answered. Nobody may be told yet that it is
    lost: the chain would move on, and that keeper's own resync would then erase the last copy.
    """
    node, route = replica.node, replica.route
    if key in node.pending_keys:
        return False
    serving = [disk for disk in route.serving if disk != node.engine.disk_id]
    # These may differ in an update that was never acknowledged, so they come last.
    resting = [disk for disk in route.keepers if disk not in route.serving]
    for disks in serving, resting:
        silent = False
        for disk in disks:
            try:
                await _copy_from(replica, key, disk)
            except RpcError as error:
                silent |= error.code != Code.DAMAGED
            else:
                return True
        if silent:
            return False
    return True


async def _copy_from(replica: Replica, key: bytes, source: int) -> None:
    node, route = replica.node, replica.route
    request = FetchRequest(chain=route.chain, chain_version=route.version, key=key)
    reply = await node.channels.call(
        node.table.addresses[source], methods.FETCH, request, timeout_seconds=FETCH_SECONDS
    )
    replica.check_version(route.version)
    (record,), (change,) = node.engine.records([key]), reply.message.changes
    step = Step(change, record, [reply.payload] if reply.payload else [], reply.message.checksums)
    try:
        await node.engine.apply(route.chain, [step])
    except DiskFullError:
        raise RpcError(Code.NO_SPACE, "a storage disk is full") from None
    node.repaired_chunks += 1
    log.warning("restored chunk %d:%d:%d", *KEY.unpack(key))


def _mend(record: Record, own: Blocks, copy: Update, payload: memoryview) -> Step | None:
    (change,) = copy.changes
    if record.damaged:
        # No update passes this replica meanwhile, so what a peer has committed is what it had.
        return Step(change, record, [payload] if payload else [], copy.checksums)
    if change.version != record.version or list(blocks_of(pairs(change.written))) != own.numbers:
        return None
    theirs = Blocks(own.numbers, payload, own.checksums, [])
    good = [at for at in own.bad if block_checksums(theirs.block(at)) == own.checksum(at)]
    if not good or len(payload) != len(own.numbers) * BLOCK_BYTES:
        return None
    change.base = record.version
    change.written[:] = flatten(join_runs((own.numbers[at], 1) for at in good))
    return Step(
        change, record, [theirs.block(at) for at in good], b"".join(map(own.checksum, good))
    )
