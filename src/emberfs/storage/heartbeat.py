"""Reports to the manager, and acts on the lease, the table and the fence that come back."""

import asyncio
import logging

from emberfs.chains.managers import Managers
from emberfs.chains.table import Table
from emberfs.chunk import BLOCK_BYTES
from emberfs.errors import RpcError, SetupError
from emberfs.net.rdma.device import moved_bytes
from emberfs.proto import methods
from emberfs.proto.copies import changed
from emberfs.proto.manager_pb2 import (
    ChainEvent,
    DiskLease,
    DiskReport,
    Routing,
    Service,
    StoredChains,
)
from emberfs.storage import resync
from emberfs.storage.memberships import Memberships
from emberfs.storage.node import Node
from emberfs.storage.replica import Replica

log = logging.getLogger(__name__)

BEATS_PER_LEASE = 10
MIN_INTERVAL_SECONDS = 0.02
STALLED_SECONDS = 10.0
"""A disk that has not finished a write by then lets its lease run out, and so is dropped."""


class Heartbeat:
    def __init__(
        self, node: Node, replicas: dict[int, Replica], managers: Managers, service: Service
    ) -> None:
        self._node = node
        self._replicas = replicas
        self._managers = managers
        self._service = service
        self._incarnation = node.runtime.random.getrandbits(64)
        self._opening_commits = 0
        self._outdated = False
        self._complaint = ""
        self._asked_for_chains = False
        self._memberships = Memberships(node, replicas)
        self._resync_slots = asyncio.Semaphore(resync.CHAINS_AT_ONCE)

    async def run(self) -> None:
        node = self._node
        self._opening_commits = node.engine.committer.commits
        while True:
            node.engine.disk.check()
            node.news.unheard = False
            interval = await self._beat()
            await asyncio.sleep(MIN_INTERVAL_SECONDS)
            if not node.news.unheard:
                await node.news.wait(interval)

    async def _beat(self) -> float:
        """Returns how long the next may wait."""
        node = self._node
        if node.engine.stalled_seconds() > STALLED_SECONDS:
            self._complain("the disk does not finish its writes; letting the lease run out")
            return 0.5
        sent_at = node.runtime.clock.monotonic()
        report = self._report()
        try:
            lease = await self._managers.call(
                methods.DISK_HEARTBEAT, report, timeout_seconds=0.1, patient=True
            )
        except RpcError as error:
            if not error.transient:
                raise SetupError(error.message) from None
            self._complain(
                f"waiting for a manager at {','.join(self._managers.addresses)}: {error}"
            )
            return 0.1
        if lease.outdated:
            if node.table.version:
                raise SetupError(
                    "a copy of this disk has joined the cluster; keep only one of them"
                )
            self._outdated = True
            return 0.0
        self._asked_for_chains = lease.restoring
        if lease.restoring:
            self._complain("waiting for the managers to bring a restored chain table up to date")
            return 0.2
        self._complaint, self._outdated = "", False
        if not node.engine.cluster_id:
            await node.engine.join(lease.cluster_id)
        self._accept(lease, sent_at)
        learned = lease.HasField("routing") or lease.HasField("fence")
        # The manager waits to hear that these have arrived, and acts on events at once.
        if learned or self._events() != list(report.events):
            return 0.0
        interval = max(lease.lease_seconds / BEATS_PER_LEASE, lease.beat_seconds)
        return interval / (5 if report.events else 1)

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            log.warning("%s", complaint)
        self._complaint = complaint

    def _events(self) -> list[ChainEvent]:
        return [event for replica in self._replicas.values() if (event := replica.event())]

    def _report(self) -> DiskReport:
        node, engine = self._node, self._node.engine
        in_use = [r.fence_in_use for r in self._replicas.values() if r.fence_in_use is not None]
        service = changed(
            self._service,
            disk=engine.disk_id,
            capacity_bytes=engine.disk.capacity_blocks * BLOCK_BYTES,
            used_bytes=engine.space.allocator.used_blocks * BLOCK_BYTES,
            free_bytes=engine.space.writable_blocks() * BLOCK_BYTES,
            read_bytes=node.read_bytes,
            resynced_bytes=node.resynced_bytes,
            repaired_chunks=node.repaired_chunks,
            rdma_bytes=moved_bytes() if self._service.rdma_port else 0,
        )
        return DiskReport(
            service=service,
            cluster_id=engine.cluster_id,
            commits=engine.committer.commits,
            opening_commits=self._opening_commits,
            incarnation=self._incarnation,
            outdated=self._outdated,
            routing_version=node.table.version,
            fence_version=node.fence_version,
            drained_fence_version=min([node.fence_version, *in_use]),
            events=self._events(),
            chain_bytes={chain: n * BLOCK_BYTES for chain, n in engine.chain_blocks.items()},
            left_chains=self._memberships.left(),
            stored_routing_version=self._memberships.routing_version,
            stored=StoredChains(chains=self._memberships.chains.values())
            if self._asked_for_chains
            else None,
        )

    def _accept(self, lease: DiskLease, sent_at: float) -> None:
        node = self._node
        # A lease counts only with the table and the fence that it names. An older one comes from a
        # leader that has been replaced; it is as good as that leader's last, and adds nothing.
        if lease.routing.version > node.table.version:
            self._reroute(lease.routing)
        if lease.fence.version > node.fence_version:
            node.fence_version = lease.fence.version
            node.session_horizon = lease.fence.horizon
            node.live_sessions = frozenset(lease.fence.live)
        node.tight_disks = frozenset(lease.tight_disks)
        node.move_pace.bytes_per_second = lease.move_bytes_per_second
        # Timed from the send, not the reply: the manager's count began no earlier than this.
        node.lease_end = max(node.lease_end, sent_at + lease.lease_seconds)
        for event in lease.resign:
            replica = self._replicas.get(event.chain)
            if not replica or replica.route.version != event.chain_version:
                continue
            if event.kind == ChainEvent.MOVED:
                replica.resign()
            else:
                replica.give_up("updates do not get through between it and its neighbour")
        for chain in lease.released:
            self._memberships.release(chain)

    def _reroute(self, routing: Routing) -> None:
        node = self._node
        self._memberships.store(routing)
        node.table = Table(routing)
        for chain in routing.chains:
            if chain.id not in self._replicas:
                self._replicas[chain.id] = Replica(node, chain.id)
        for chain_id, replica in self._replicas.items():
            route = node.table.routes.get(chain_id)
            if not route:
                replica.leave()
            elif route.version != replica.route.version:
                replica.reroute(route)
                if replica.link and replica.link.downstream == (route.syncing,):
                    work = resync.Resync(replica, replica.link)
                    node.tasks.spawn(work.run(self._resync_slots))
        node.rerouted.notify()
