"""An operator's drains and holds, and why one is refused."""

from collections.abc import Collection, Sequence

from emberfs.errors import RpcError
from emberfs.manager import planner
from emberfs.manager.mover import Mover
from emberfs.manager.state import Edit, State
from emberfs.proto.chains import replica_count
from emberfs.proto.common_pb2 import Code
from emberfs.proto.copies import changed
from emberfs.proto.manager_pb2 import SERVING, DiskRecord, DrainRequest, HoldRequest

MAX_HOLD_SECONDS = 30 * 24 * 3600


def _records(state: State, disks: Sequence[int]) -> dict[int, DiskRecord]:
    if not disks:
        raise RpcError(Code.INVALID, "name at least one disk")
    for disk in disks:
        if disk not in state.disks:
            raise RpcError(Code.INVALID, f"the cluster has no disk {disk:016x}")
    return {disk: state.disks[disk] for disk in disks}


def hold(state: State, request: HoldRequest, now_seconds: int) -> Edit:
    if not 0 <= request.seconds <= MAX_HOLD_SECONDS:
        raise RpcError(Code.INVALID, "a hold lasts at most 30 days; renew it if need be")
    until = now_seconds + round(request.seconds) + 1 if request.seconds else 0
    records = _records(state, request.disks)
    return Edit(disks={disk: changed(r, held_until=until) for disk, r in records.items()})


def drain(state: State, request: DrainRequest) -> Edit:
    records = _records(state, request.disks)
    draining = not request.cancel
    return Edit(disks={disk: changed(r, draining=draining) for disk, r in records.items()})


async def check_drain(state: State, mover: Mover, request: DrainRequest) -> None:
    """Raises RpcError unless every replica on the disks has somewhere to go."""
    records = _records(state, request.disks)
    if state.cluster.restored and not request.cancel:
        raise RpcError(
            Code.INVALID,
            "the chain table is from a backup, so what a disk holds is not known yet; "
            "see `emberfs status`",
        )
    leaving = {disk for disk, record in records.items() if not record.draining}
    chains = [chain for disk in leaving for chain in state.chains_on(disk)]
    if request.cancel or not chains:
        return
    if down := {chain.id for chain in chains if chain.replicas[0].state != SERVING}:
        raise RpcError(
            Code.INVALID,
            f"{len(down)} of its chains have no serving replica to copy from; bring their disks "
            "back first, or see `emberfs recover`",
        )
    before, after = mover.disks(), mover.disks(leaving)
    replicas = max(map(replica_count, chains))
    if (left := sum(not disk.must_leave for disk in after)) < replicas:
        raise RpcError(
            Code.INVALID,
            f"{replicas} replicas need {replicas} storage disks, but {left} would be left; "
            "add a disk first",
        )
    for kind in ("host", "rack"):
        had, left = _domains(before, kind, leaving), _domains(after, kind, ())
        if left < min(had, replicas) and not request.allow_fewer_hosts:
            raise RpcError(
                Code.INVALID,
                f"{replicas} replicas would have to share {left} of today's {had} {kind}s; "
                f"add a {kind} first, or pass --allow-fewer-hosts",
            )
    plan, _ = await mover.plan(after)
    # Also those of an earlier drain, if this one takes their last refuge away.
    known = {(each.chain, each.disk) for each in mover.stuck if each.disk not in leaving}
    if stuck := [each for each in plan.stuck if (each.chain, each.disk) not in known]:
        raise RpcError(Code.INVALID, obstacle(stuck))


def _domains(disks: Sequence[planner.Disk], kind: str, also: Collection[int]) -> int:
    return len({getattr(disk, kind) for disk in disks if not disk.must_leave or disk.id in also})


def obstacle(stuck: Sequence[planner.Stuck]) -> str:
    if not stuck:
        return ""
    what = f"{len(stuck)} replicas have" if len(stuck) > 1 else "1 replica has"
    if any(each.cause == "disks" for each in stuck):
        return f"{what} no other running disk to go to; add a disk, or start those that are down"
    return f"{what} no disk with room to go to; add a disk, or delete files"
