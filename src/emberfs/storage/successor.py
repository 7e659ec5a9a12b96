"""A replica's answers to its predecessor."""

from emberfs.chunk import BLOCK_BYTES
from emberfs.errors import RpcError
from emberfs.net.rpc import Buffer
from emberfs.proto.common_pb2 import Code
from emberfs.proto.storage_pb2 import Change, ForwardRequest
from emberfs.storage.disk import DiskFullError
from emberfs.storage.engine import Step
from emberfs.storage.record import Record
from emberfs.storage.replica import Replica


async def take_update(replica: Replica, request: ForwardRequest, payload: memoryview) -> None:
    """In turn."""
    update = request.update
    if request.resync and not replica.syncing:
        raise RpcError(Code.INVALID, "only a syncing replica takes copies")
    records = replica.node.engine.records([change.key for change in update.changes])
    checksums = update.checksums
    steps = []
    end = 0
    for change, before in zip(update.changes, records, strict=True):
        start, end = end, end + sum(change.written[1::2])
        if _has_taken(before, change) and not (request.resync and change.base == change.version):
            continue
        if replica.serving and change.version and not change.base and before.extents:
            # Taking it would wipe the blocks that the predecessor no longer knows of.
            raise RpcError(Code.DAMAGED, "the update creates a chunk that exists")
        if change.base and change.base != before.version:
            if replica.syncing and not request.resync:
                continue  # The resync has yet to reach this chunk.
            replica.give_up("one of its chunks differs from its predecessor's")
            return
        data: list[Buffer] = (
            [payload[start * BLOCK_BYTES : end * BLOCK_BYTES]] if end > start else []
        )
        steps.append(Step(change, before, data, checksums[4 * start : 4 * end]))
    try:
        await replica.carry(update, [payload] if payload else [], steps)
    except DiskFullError:
        replica.give_up("its disk is full")
        return
    if request.resync:
        replica.node.resynced_bytes += len(payload)


def _has_taken(record: Record, change: Change) -> bool:
    return (record.version, record.damaged) == (change.version, change.lost)
