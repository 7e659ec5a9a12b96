"""Mends a damaged chunk from the other replicas."""

import logging

from emberfs.chains.reads import ABSENCE_VOTES
from emberfs.chains.table import Route
from emberfs.chunk import BLOCK_BYTES, KEY
from emberfs.errors import RpcError
from emberfs.net.rpc import Buffer, Call, Reply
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
    denials = 0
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
        peer = peers.pop(0)
        try:
            copy = await _fetch(replica, route, key, peer)
            # One peer that knows no such chunk may have lost its entry, and a hole must not spread.
            if not copy.message.changes[0].version and (denials := denials + 1) < ABSENCE_VOTES:
                continue
            # No update passes this replica meanwhile, so what a peer has committed is what it had.
            if step := _whole(record, copy) if record.damaged else _mend(record, own, copy):
                await node.engine.apply(route.chain, [step])
                mended = True
        except (RpcError, DiskFullError) as error:
            log.warning("cannot repair from %s: %r", node.table.addresses.get(peer), error)


async def restore(replica: Replica, key: bytes, source: int) -> None:
    """In turn. Replaces the chunk with another replica's, for when its entry here was lost whole.

    No update passes this replica meanwhile, so what a peer has committed is what it should have.
    """
    node, route = replica.node, replica.route
    if not replica.serving or source not in route.serving or key in node.pending_keys:
        raise RpcError(Code.UNAVAILABLE, "the chain cannot copy this chunk now")
    copy = await _fetch(replica, route, key, source)
    await _put_back(replica, _whole(node.engine.records([key])[0], copy))


async def salvage(replica: Replica, key: bytes) -> bool:
    """In turn. Mends what `repair` could not from any keeper, whether or not that one serves.

    False while one that may have the chunk has not answered. The damage must not be passed on yet:
    the chain would move on, and that keeper's own resync would then erase the last good copy.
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
                await _take_best(replica, key, await _fetch(replica, route, key, disk))
            except RpcError as error:
                silent |= error.code != Code.DAMAGED
            else:
                return True
        if silent:
            return False
    return True


async def rescue(replica: Replica, key: bytes) -> bool:
    """In turn. Takes the chunk's bad blocks from whichever keepers have them intact.

    False while some stay bad and a keeper has not answered. A move must not end then: it would
    delete a replica that may hold their last good copy.
    """
    node, route = replica.node, replica.route
    keepers = [disk for disk in route.keepers if disk != node.engine.disk_id]
    silent = False
    while True:
        (record,) = node.engine.records([key])
        own = await node.engine.read(record.extents)
        if not own.bad:
            return True
        if key in node.pending_keys or not keepers:
            return not (silent or keepers)
        try:
            if step := _mend(record, own, await _fetch(replica, route, key, keepers.pop())):
                await _put_back(replica, step)
        except RpcError as error:
            silent |= error.code != Code.DAMAGED


async def _take_best(replica: Replica, key: bytes, copy: Reply[Update]) -> None:
    (record,) = replica.node.engine.records([key])
    own = await replica.node.engine.read(record.extents)
    step = _mend(record, own, copy)
    incurable = len(step.checksums if step else b"") < 4 * len(own.bad)
    # Going back to what was acknowledged is better than losing that along with what was not.
    if record.damaged or (incurable and copy.message.changes[0].version != record.version):
        step = _whole(record, copy)
    if step:
        await _put_back(replica, step)


async def _fetch(replica: Replica, route: Route, key: bytes, source: int) -> Reply[Update]:
    replica.check_version(route.version)
    request = FetchRequest(chain=route.chain, chain_version=route.version, key=key)
    copy = await replica.node.channels.call(
        replica.node.table.addresses[source], methods.FETCH, request, timeout_seconds=FETCH_SECONDS
    )
    replica.check_version(route.version)
    return copy


async def _put_back(replica: Replica, step: Step) -> None:
    try:
        await replica.node.engine.apply(replica.chain, [step])
    except DiskFullError:
        raise RpcError(Code.NO_SPACE, "a storage disk is full") from None
    replica.node.repaired_chunks += 1
    log.warning("restored chunk %d:%d:%d", *KEY.unpack(step.change.key))


def _whole(record: Record, copy: Reply[Update]) -> Step:
    (change,) = copy.message.changes
    return Step(change, record, [copy.payload] if copy.payload else [], copy.message.checksums)


def _mend(record: Record, own: Blocks, copy: Reply[Update]) -> Step | None:
    """Takes those of the copy's blocks that match the checksums of the bad ones here."""
    (offered,) = copy.message.changes
    theirs = Blocks(list(blocks_of(pairs(offered.written))), copy.payload, b"", [])
    blocks = {number: theirs.block(at) for at, number in enumerate(theirs.numbers)}
    good = [
        at
        for at in own.bad
        if block_checksums(blocks.get(own.numbers[at], b"")) == own.checksum(at)
    ]
    if not good or len(copy.payload) != len(blocks) * BLOCK_BYTES:
        return None
    change = Change(
        key=offered.key,
        base=record.version,
        version=record.version,
        epoch=record.epoch,
        writers=record.writers,
        written=flatten(join_runs((own.numbers[at], 1) for at in good)),
    )
    data: list[Buffer] = [blocks[own.numbers[at]] for at in good]
    return Step(change, record, data, b"".join(map(own.checksum, good)))
