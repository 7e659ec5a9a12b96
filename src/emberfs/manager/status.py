"""The cluster as `emberfs status` shows it."""

from collections import Counter

from emberfs.manager import maintenance
from emberfs.manager.leader import Leader
from emberfs.proto.chains import host_of, replica_count
from emberfs.proto.copies import changed
from emberfs.proto.manager_pb2 import (
    MANAGER,
    META,
    SERVING,
    SYNCING,
    WAITING,
    ClusterSpace,
    Copying,
    Service,
    Status,
)


def status_of(leader: Leader, own: Service) -> Status:
    state, is_up = leader.state, leader.fleet.liveness.is_up
    services = [changed(own, state="leader")]
    for key, service in sorted(state.services.items()):
        if key != (own.role, own.name):
            running = "standby" if service.role == MANAGER else "up"
            services.append(changed(service, state=running if is_up(key) else "down"))
            services[-1].silent_seconds = leader.fleet.liveness.silent_seconds(key)
    copying, incoming = _copying(leader)
    disks = [_disk(leader, disk, incoming[disk]) for disk in state.disks]
    # One that was emptied and then stopped has been taken out for good.
    disks = [d for d in disks if d.state == "up" or not d.draining or state.chains_of.get(d.disk)]
    services += sorted(disks, key=lambda service: service.name)

    doubtful = [state.chains[chain] for chain in state.unsettled]
    doubtful += [c for d in disks if d.state != "up" for c in state.chains_on(d.disk)]
    counts = [(sum(r.state == SERVING and is_up(r.disk) for r in c.replicas), c) for c in doubtful]
    leasing = bool(state.chains) and not state.cluster.restored
    return Status(
        healthy=leasing and all(count >= replica_count(chain) for count, chain in counts),
        writable=leasing
        and all(count >= chain.quorum for count, chain in counts)
        and any(service.role == META and service.state == "up" for service in services),
        services=services,
        routing=leader.term.routes.whole(),
        cluster_id=state.cluster.id,
        copying=copying,
        hindrance=leader.restoration.hindrance(),
    )


def space_of(leader: Leader) -> ClusterSpace:
    state, fleet = leader.state, leader.fleet
    staying = [
        fleet.reports.get(disk, record).service
        for disk, record in state.disks.items()
        if not record.draining and (not record.lost or fleet.liveness.is_up(disk))
    ]
    copies = max(state.cluster.default_replicas, 1)
    return ClusterSpace(
        total_bytes=sum(service.capacity_bytes for service in staying) // copies,
        used_bytes=sum(service.used_bytes for service in staying) // copies,
        free_bytes=sum(service.free_bytes for service in staying) // copies,
    )


def _disk(leader: Leader, disk: int, incoming_bytes: int) -> Service:
    fleet, record = leader.fleet, leader.state.disks[disk]
    latest = fleet.reports.get(disk, record).service
    up, held = fleet.liveness.is_up(disk), fleet.is_held(record)
    awaited = not (up or held or record.lost or record.draining)
    return changed(
        latest,
        state="up" if up else "down",
        silent_seconds=fleet.liveness.silent_seconds(disk),
        host=host_of(latest),
        draining=record.draining,
        lost=record.lost and not up,
        held_until=record.held_until if held else 0,
        incoming_bytes=incoming_bytes,
        lost_in_seconds=fleet.seconds_until_lost(disk) if awaited else 0,
    )


def _copying(leader: Leader) -> tuple[Copying, Counter[int]]:
    """Also the bytes that each disk has yet to get. Overwrites that one has missed add nothing."""
    state, fleet, mover = leader.state, leader.fleet, leader.mover
    copying = Copying(waiting=len(mover.waiting), obstacle=maintenance.obstacle(mover.stuck))
    incoming: Counter[int] = Counter()
    moving = False
    for chain in map(state.chains.__getitem__, state.unsettled):
        moving |= chain.HasField("move")
        for replica in chain.replicas:
            if replica.state in (SYNCING, WAITING):
                copying.running += replica.state == SYNCING
                copying.waiting += replica.state == WAITING
                has = fleet.bytes_on(replica.disk, chain.id)
                incoming[replica.disk] += max(fleet.size_of(chain) - has, 0)
    for step in mover.waiting:
        incoming[step.target] += fleet.size_of(state.chains[step.chain])
    busy = moving or copying.running or copying.waiting
    copying.left_bytes = incoming.total()
    copying.bytes_per_second = fleet.copying_rate() if busy else 0
    deleting = any(r.left_chains and fleet.liveness.is_up(d) for d, r in fleet.reports.items())
    copying.settled = not busy and not deleting and mover.is_settled()
    return copying, incoming
