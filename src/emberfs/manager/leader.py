"""The leader's decisions: it registers services, grants leases and reconfigures chains."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection

from emberfs.address import split_address
from emberfs.chunk import MAX_REPLICAS
from emberfs.errors import RpcError
from emberfs.manager import placement, transitions
from emberfs.manager.leadership import RENEWALS_PER_LEASE, Term
from emberfs.manager.liveness import Liveness
from emberfs.manager.settings import ManagerSettings
from emberfs.manager.state import Edit
from emberfs.proto.common_pb2 import Code, Fence
from emberfs.proto.copies import changed
from emberfs.proto.manager_pb2 import (
    SERVING,
    SYNCING,
    Chain,
    ChainEvent,
    DiskLease,
    DiskRecord,
    DiskReport,
    Replica,
    ReplicaState,
    Service,
)
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Signal

log = logging.getLogger(__name__)

MAX_DISKS = 16384
MAX_SERVICES = 1024
TIGHT_BYTES = 8 << 30
"""More than a disk can take in between two heartbeats."""
REST_LEASES = 2
"""How long a replica that failed in a chain stays out of it."""


class Leader:
    def __init__(self, runtime: Runtime, term: Term, settings: ManagerSettings) -> None:
        self.term = term
        self.state = term.state
        self.liveness = Liveness(runtime.clock, term)
        self.reports: dict[int, DiskReport] = {}
        self.deciding = asyncio.Lock()
        """Held from reading the state until the edit is committed."""
        self._clock = runtime.clock
        self._settings = settings
        self._news = Signal()
        self._condemned: Collection[int] = ()
        self._resting: dict[tuple[int, int], float] = {}
        self._resign: dict[int, list[ChainEvent]] = {}
        self._tight = dict.fromkeys(self.state.disks)  # Until each reports otherwise.
        self._progress_stored = self._clock.monotonic()

    # Registration and leases

    def knows_disk(self, report: DiskReport) -> bool:
        record = self.state.disks.get(report.service.disk)
        return bool(record and record.incarnation == report.incarnation and not record.replaced_by)

    async def register_disk(self, report: DiskReport) -> bool:
        """False if the disk is behind what it once reported, and has yet to confirm that."""
        service, disk = report.service, report.service.disk
        if self.knows_disk(report):
            return True
        known = self.state.disks.get(disk)
        if not known and len(self.state.disks) >= MAX_DISKS:
            raise RpcError(Code.INVALID, f"a cluster has at most {MAX_DISKS} disks")
        outdated = bool(
            known
            and known.incarnation != report.incarnation
            and report.opening_commits <= max(known.commits, self._reported_commits(disk))
        )
        if outdated and not report.outdated:
            return False
        namesakes = [
            other
            for other, record in self.state.disks.items()
            if other != disk and record.service.name == service.name
        ]
        self._condemned = [*namesakes, disk] if outdated else namesakes
        try:
            if not all(map(self.liveness.is_down, self._condemned)):
                message = f"another disk may still hold a lease as {service.name!r}"
                raise RpcError(Code.UNAVAILABLE, message)
            edit = Edit(reroutes=True)
            edit.disks[disk] = DiskRecord(
                service=service, commits=report.commits, incarnation=report.incarnation
            )
            for other in namesakes:
                edit.disks[other] = changed(self.state.disks[other], replaced_by=disk)
            if outdated:
                log.warning("%r is back with old data; it will be resynced", service.name)
                facts = transitions.Facts(outdated=[disk])
                chains = self.state.chains.values()
                edit.chains = [new for c in chains if (new := transitions.advance(c, facts)) != c]
            # Its earlier incarnation's events and progress say nothing about this one.
            self.reports.pop(disk, None)
            await self.term.commit(edit)
        finally:
            self._condemned = ()
        log.info("registered storage %r at %s", service.name, service.address)
        return True

    def grant(self, report: DiskReport) -> DiskLease:
        disk = report.service.disk
        seconds = self.term.seconds_left()
        if seconds < self._settings.lease_seconds / 2:
            raise RpcError(Code.NOT_LEADER, "the manager cannot reach its KV")
        # A lease granted now would name a table in which a disk that is being dropped still serves.
        if disk in self._condemned or not self.knows_disk(report):
            raise RpcError(Code.UNAVAILABLE, "the manager is reconfiguring this disk's chains")
        if report.events or not self.liveness.is_up(disk):
            self._news.notify()
        self.liveness.heard(disk)
        self.reports[disk] = report
        if report.service.free_bytes < TIGHT_BYTES:
            self._tight[disk] = None
        else:
            self._tight.pop(disk, None)
        routing, fence = self.term.routing, self.state.fence
        return DiskLease(
            cluster_id=self.state.cluster.id,
            lease_seconds=seconds,
            routing=routing if routing.version != report.routing_version else None,
            fence=fence if fence.version != report.fence_version else None,
            tight_disks=self._tight,
            resign=self._resign.get(disk, ()),
        )

    def _reported_commits(self, disk: int) -> int:
        return self.reports[disk].commits if disk in self.reports else 0

    def check_store(self, service: Service) -> None:
        """Two stores would give out the same inode numbers, and so overwrite each other's files."""
        if service.cluster_id not in ("", self.state.cluster.id):
            raise RpcError(
                Code.INVALID,
                "the metadata store belongs to another cluster; name that cluster, or start the "
                "managers on their old store",
            )
        if service.store and self.state.cluster.meta_store not in (0, service.store):
            raise RpcError(
                Code.INVALID,
                "the cluster's files are in another metadata store; give every meta server that "
                "one, or restore it if it is lost",
            )

    async def register_service(self, service: Service) -> None:
        self.check_store(service)  # Another may have registered while this one waited.
        key = service.role, service.name
        if key not in self.state.services and len(self.state.services) >= MAX_SERVICES:
            raise RpcError(Code.INVALID, f"at most {MAX_SERVICES} meta servers and managers")
        if self.state.services.get(key) != service:
            await self.term.commit(Edit(services={key: service}, reroutes=True))
            log.info("registered %r at %s", service.name, service.address)

    # Fences

    async def set_fence(self, fence: Fence) -> None:
        if fence.version > self.state.fence.version:
            await self.term.commit(Edit(fence=fence))

    def is_drained(self, version: int) -> bool:
        """A disk counts only with the present table: under an older one it still takes updates
        from a head that was dropped before it had the fence."""
        members = {
            replica.disk
            for chain in self.state.chains.values()
            for replica in chain.replicas
            if replica.state in (SERVING, SYNCING)
        }
        return all(
            (report := self.reports.get(disk))
            and report.drained_fence_version >= version
            and report.routing_version == self.term.routing.version
            for disk in members
        )

    # Chains

    async def ensure_chains(self, replicas: int) -> None:
        if any(len(chain.replicas) == replicas for chain in self.state.chains.values()):
            return
        if not 1 <= replicas <= MAX_REPLICAS:
            raise RpcError(Code.INVALID, f"a file has 1 to {MAX_REPLICAS} replicas, not {replicas}")
        hosts = {
            disk: split_address(record.service.address)[0]
            for disk, record in self.state.disks.items()
            if not record.replaced_by and not self.liveness.is_down(disk)
        }
        if replicas > len(hosts):
            raise RpcError(
                Code.INVALID,
                f"{replicas} replicas need {replicas} storage disks, but the cluster has "
                f"{len(hosts)}; add a disk or ask for {len(hosts)}",
            )
        first_id = max(self.state.chains, default=0) + 1
        chains = [
            Chain(
                id=chain_id,
                version=1,
                replicas=[Replica(disk=disk, state=SERVING, keeper=True) for disk in disks],
                quorum=self._settings.quorum_of(replicas),
            )
            for chain_id, disks in enumerate(placement.lay_out(hosts, replicas), first_id)
        ]
        await self.term.commit(Edit(chains=chains))
        log.info("laid out %d chains of %d replicas", len(chains), replicas)

    async def run(self) -> None:
        interval = self._settings.lease_seconds / RENEWALS_PER_LEASE / 2
        while not self.term.over:
            before = self._clock.monotonic()
            await self._news.wait(interval)
            late = self._clock.monotonic() - before > self._settings.lease_seconds / 4
            if late or self.term.seconds_left() < self._settings.lease_seconds / 2:
                self.liveness.was_deaf()
                continue
            try:
                async with self.deciding:
                    await self.reconfigure()
            except RpcError as error:
                log.warning("cannot reconfigure: %s", error)

    async def reconfigure(self, *, accept_loss: bool = False) -> list[Chain]:
        disks = self.state.disks
        up = {d for d in disks if self.liveness.is_up(d) and not disks[d].replaced_by}
        down = {d for d in disks if self.liveness.is_down(d) or disks[d].replaced_by}
        if not self.state.chains:
            if len(up) >= max(self._settings.disks, self.state.cluster.default_replicas):
                await self.ensure_chains(self.state.cluster.default_replicas)
            return []
        events = self._take_events()
        replacements = {d: record.replaced_by for d, record in disks.items() if record.replaced_by}
        edit = self._housekeeping(replacements)
        for chain in self.state.chains.values():
            if chain.id not in events and all(
                replica.state == SERVING and replica.disk not in down for replica in chain.replicas
            ):
                continue
            resting = [r.disk for r in chain.replicas if (chain.id, r.disk) in self._resting]
            facts = transitions.Facts(
                up, down, resting, events.get(chain.id, ()), replacements, (), accept_loss
            )
            if (after := transitions.advance(chain, facts)) is not chain:
                edit.chains.append(after)
        if edit:
            self._condemned = down
            try:
                await self.term.commit(edit)
            finally:
                self._condemned = ()
        for chain in edit.chains:
            log.info("chain %d is at version %d: %s", chain.id, chain.version, self._show(chain))
        return edit.chains

    def _take_events(self) -> dict[int, list[tuple[int, int]]]:
        now = self._clock.monotonic()
        self._resting = {key: until for key, until in self._resting.items() if until > now}
        self._resign = {}
        events: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for disk, report in self.reports.items():
            for event in report.events:
                chain = self.state.chains.get(event.chain)
                if not chain or chain.version != event.chain_version:
                    continue
                events[chain.id].append((disk, event.kind))
                if event.kind == ChainEvent.BROKEN:
                    self._resting[chain.id, disk] = now + REST_LEASES * self._settings.lease_seconds
                elif event.kind == ChainEvent.SUCCESSOR_STUCK and (
                    blamed := transitions.to_blame(chain, disk)
                ):
                    # It holds a lease, so it has to stop serving by itself before it is dropped.
                    self._resign.setdefault(blamed, []).append(event)
        return dict(events)

    def _housekeeping(self, replacements: Collection[int]) -> Edit:
        edit = Edit()
        now = self._clock.monotonic()
        if now - self._progress_stored > self._settings.lease_seconds:
            # So that a later leader, too, can tell a disk that was restored from an old copy.
            self._progress_stored = now
            for disk, report in self.reports.items():
                if (record := self.state.disks.get(disk)) and report.commits > record.commits:
                    edit.disks[disk] = changed(record, commits=report.commits)
        for disk in replacements:
            if all(r.disk != disk for c in self.state.chains.values() for r in c.replicas):
                edit.disks[disk], edit.reroutes = None, True
                self.reports.pop(disk, None)
        for key, service in self.state.services.items():
            if service.state != "down" and self.liveness.is_down(key):
                edit.services[key], edit.reroutes = changed(service, state="down"), True
        return edit

    def _show(self, chain: Chain) -> str:
        return ", ".join(
            f"{self.state.disks[r.disk].service.name!r} {ReplicaState.Name(r.state).lower()}"
            for r in chain.replicas
        )
