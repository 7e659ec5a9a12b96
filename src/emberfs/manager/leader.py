"""The leader's decisions: it registers services, grants leases and reconfigures chains."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from emberfs.chunk import MAX_REPLICAS
from emberfs.errors import RpcError
from emberfs.manager import transitions
from emberfs.manager.fleet import Fleet
from emberfs.manager.leadership import RENEWALS_PER_LEASE, Term
from emberfs.manager.mover import Mover
from emberfs.manager.restoring import Restoration
from emberfs.manager.settings import ManagerSettings
from emberfs.manager.state import MAX_EDIT_CHAINS, Edit
from emberfs.proto.chains import replica_count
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
BEATS_PER_SECOND = 2000
"""Beyond this many in all, disks are told to report less often."""
REST_SECONDS_PER_DISK = 30e-6
FEW_DISKS = 32


class Leader:
    def __init__(self, runtime: Runtime, term: Term, settings: ManagerSettings) -> None:
        self.term = term
        self.state = term.state
        self.fleet = Fleet(runtime.clock, term, settings)
        self.deciding = asyncio.Lock()
        """Held from reading the state until the edit is committed."""
        self.mover = Mover(runtime.clock, term, self.fleet, self.deciding, settings)
        self.restoration = Restoration(runtime.clock, term, self.fleet, settings)
        self._clock = runtime.clock
        self._settings = settings
        self._news = Signal()
        self._condemned: Collection[int] = ()
        self._resting: dict[tuple[int, int], float] = {}
        self._resign: dict[int, list[ChainEvent]] = {}
        self._tight = set(self.state.disks)  # Until each reports otherwise.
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
            await self._forget_retired_disks()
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
            if not all(map(self.fleet.liveness.is_down, self._condemned)):
                message = f"another disk may still hold a lease as {service.name!r}"
                raise RpcError(Code.UNAVAILABLE, message)
            edit = Edit(reroutes=True)
            edit.disks[disk] = DiskRecord(
                service=service,
                commits=report.commits,
                incarnation=report.incarnation,
                draining=bool(known and known.draining),
                held_until=known.held_until if known else 0,
            )
            for other in namesakes:
                edit.disks[other] = changed(self.state.disks[other], replaced_by=disk)
            if outdated:
                log.warning("%r is back with old data; it will be resynced", service.name)
                facts = transitions.Facts(outdated=[disk])
                chains = self.state.chains_on(disk)
                self.restoration.outdated.add(disk)
                edit.chains = [new for c in chains if (new := transitions.advance(c, facts)) != c]
            # Its earlier incarnation's events and progress say nothing about this one.
            self.fleet.reports.pop(disk, None)
            await self.term.commit(edit)
        finally:
            self._condemned = ()
        log.info("registered storage %r at %s", service.name, service.address)
        return True

    async def _forget_retired_disks(self) -> None:
        retired = [
            disk
            for disk in self.state.disks
            if self.fleet.liveness.is_down(disk) and not self.state.chains_of.get(disk)
        ]
        if not retired:
            raise RpcError(Code.INVALID, f"a cluster has at most {MAX_DISKS} disks")
        await self.term.commit(Edit(disks=dict.fromkeys(retired), reroutes=True))
        for disk in retired:
            self.fleet.reports.pop(disk, None)

    def grant(self, report: DiskReport) -> DiskLease:
        disk = report.service.disk
        seconds = self.term.seconds_left()
        if seconds < self._settings.lease_seconds / 2:
            raise RpcError(Code.NOT_LEADER, "the manager cannot reach its KV")
        # A lease granted now would name a table in which a disk that is being dropped still serves.
        if disk in self._condemned or not self.knows_disk(report):
            raise RpcError(Code.UNAVAILABLE, "the manager is reconfiguring this disk's chains")
        if report.events or not self.fleet.liveness.is_up(disk):
            self._news.notify()
        self.fleet.hear(report)
        if self.state.cluster.restored:
            return DiskLease(restoring=True)
        if report.service.free_bytes < TIGHT_BYTES:
            self._tight.add(disk)
        else:
            self._tight.discard(disk)
        routes, fence = self.term.routes, self.state.fence
        current = routes.is_current_for(disk, report.routing_version)
        # Seldom enough for the leader, yet twice in the half lease for which a disk counts as up.
        beat_seconds = len(self.state.disks) / BEATS_PER_SECOND
        return DiskLease(
            cluster_id=self.state.cluster.id,
            lease_seconds=seconds,
            routing=None if current else routes.for_disk(disk),
            fence=fence if fence.version != report.fence_version else None,
            tight_disks=self._tight_peers(disk),
            resign=self._resign.get(disk, ()),
            released=self._released(report),
            move_bytes_per_second=self._settings.move_bytes_per_second,
            beat_seconds=min(beat_seconds, self._settings.lease_seconds / 4),
        )

    def _tight_peers(self, disk: int) -> list[int]:
        if len(self._tight) <= FEW_DISKS:
            return sorted(self._tight)
        peers = {r.disk for chain in self.state.chains_on(disk) for r in chain.replicas}
        return sorted(peers & self._tight)

    def _released(self, report: DiskReport) -> list[Chain]:
        """While a chain is short of its quorum, even an old copy of it is worth keeping."""
        return [
            chain
            for chain in map(self.state.chains.get, report.left_chains)
            if chain
            and all(replica.disk != report.service.disk for replica in chain.replicas)
            and sum(replica.state == SERVING for replica in chain.replicas) >= chain.quorum
        ]

    def _reported_commits(self, disk: int) -> int:
        return self.fleet.reports[disk].commits if disk in self.fleet.reports else 0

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
        known, edit = self.state.services, Edit(reroutes=True)
        if key not in known and len(known) >= MAX_SERVICES:
            # One that is named after its address leaves a record behind at every restart.
            edit.services = {other: None for other in known if known[other].state == "down"}
            if not edit.services:
                raise RpcError(Code.INVALID, f"at most {MAX_SERVICES} meta servers and managers")
        if known.get(key) != service:
            edit.services[key] = service
            await self.term.commit(edit)
            log.info("registered %r at %s", service.name, service.address)

    # Fences

    async def set_fence(self, fence: Fence) -> None:
        if fence.version > self.state.fence.version:
            await self.term.commit(Edit(fence=fence))

    def is_drained(self, version: int) -> bool:
        """A disk counts only with its present chains: under older ones it still takes updates
        from a head that was dropped before it had the fence."""

        def has_drained(disk: int) -> bool:
            report = self.fleet.reports.get(disk)
            if report and report.drained_fence_version >= version:
                return self.term.routes.is_current_for(disk, report.routing_version)
            return False

        def takes_updates(disk: int) -> bool:
            replicas = (r for chain in self.state.chains_on(disk) for r in chain.replicas)
            return any(r.disk == disk and r.state in (SERVING, SYNCING) for r in replicas)

        return not self.state.cluster.restored and all(
            has_drained(disk) or not takes_updates(disk) for disk in self.state.disks
        )

    # Chains

    async def lay_out(self, replicas: int) -> list[tuple[int, ...]]:
        """Nothing, if there are chains of that many replicas."""
        if any(replica_count(chain) == replicas for chain in self.state.chains.values()):
            return []
        if not 1 <= replicas <= MAX_REPLICAS:
            raise RpcError(Code.INVALID, f"a file has 1 to {MAX_REPLICAS} replicas, not {replicas}")
        if self.state.cluster.restored:
            raise RpcError(Code.UNAVAILABLE, self.restoration.hindrance())
        # One that a new leader has yet to hear from counts, too.
        disks = [
            replace(disk, accepts=not disk.must_leave and not self.fleet.liveness.is_down(disk.id))
            for disk in self.mover.disks()
        ]
        if replicas > (count := sum(disk.accepts for disk in disks)):
            raise RpcError(
                Code.INVALID,
                f"{replicas} replicas need {replicas} storage disks, but the cluster has "
                f"{count}; add a disk or ask for {count}",
            )
        return await self.mover.lay_out(disks, replicas)

    async def run(self) -> None:
        interval = self._settings.lease_seconds / RENEWALS_PER_LEASE / 2
        while not self.term.over:
            before = self._clock.monotonic()
            await self._news.wait(interval)
            late = self._clock.monotonic() - before > self._settings.lease_seconds / 4
            if late or self.term.seconds_left() < self._settings.lease_seconds / 2:
                self.fleet.liveness.was_deaf()
                continue
            try:
                async with self.deciding:
                    await self.reconfigure()
            except RpcError as error:
                log.warning("cannot reconfigure: %s", error)
            self.fleet.sample_copying(bool(self.state.unsettled or self.mover.waiting))
            # In a large cluster there is always news.
            await asyncio.sleep(len(self.state.disks) * REST_SECONDS_PER_DISK)

    async def reconfigure(self, *, accept_loss: bool = False) -> list[Chain]:
        state = self.state
        up, down = self.fleet.survey()
        if state.cluster.restored:
            await self.restoration.finish(up, down, accept_loss=accept_loss)
            return []
        if not state.chains:
            able = sum(not (state.disks[disk].draining or state.disks[disk].lost) for disk in up)
            if able >= max(self._settings.disks, state.cluster.default_replicas):
                await self.mover.add_chains(await self.lay_out(state.cluster.default_replicas))
            return []
        events = self._take_events()
        replacements = {d: r.replaced_by for d, r in state.disks.items() if r.replaced_by}
        edit = self._housekeeping(replacements)
        facts = transitions.Facts(
            up=up,
            down=down,
            replacements=replacements,
            accept_loss=accept_loss,
            lost={disk for disk in down if state.disks[disk].lost or disk in replacements},
            draining={disk for disk, record in state.disks.items() if record.draining},
        )
        stricken = [chain for disk in down for chain in state.chains_of.get(disk, ())]
        for chain in map(state.chains.__getitem__, sorted({*events, *state.unsettled, *stricken})):
            resting = [r.disk for r in chain.replicas if (chain.id, r.disk) in self._resting]
            own = replace(facts, resting=resting, events=events.get(chain.id, ()))
            after = transitions.advance(chain, own)
            if after is not chain and len(edit.chains) < MAX_EDIT_CHAINS:
                edit.chains.append(after)
            if (chain.move.target, ChainEvent.BROKEN) in own.events:
                self.mover.shun(chain.move.target)
            if transitions.may_resign(after, up):
                order = ChainEvent(
                    chain=chain.id, chain_version=after.version, kind=ChainEvent.MOVED
                )
                self._resign.setdefault(after.move.source, []).append(order)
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
        for disk, report in self.fleet.reports.items():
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
        edit, state = Edit(), self.state
        now = self._clock.monotonic()
        if now - self._progress_stored > self._settings.lease_seconds:
            # So that a later leader, too, can tell a disk that was restored from an old copy.
            self._progress_stored = now
            for disk, report in self.fleet.reports.items():
                if (record := state.disks.get(disk)) and report.commits > record.commits:
                    edit.disks[disk] = changed(record, commits=report.commits)
        for disk, record in state.disks.items():
            if record.lost != self.fleet.is_lost(disk, record):
                edit.disks[disk] = changed(record, lost=not record.lost)
                if not record.lost:
                    log.warning("%r is lost; rebuilding its replicas", record.service.name)
        for disk in replacements:
            if not state.chains_of.get(disk):
                edit.disks[disk], edit.reroutes = None, True
                self.fleet.reports.pop(disk, None)
        for key, service in state.services.items():
            if service.state != "down" and self.fleet.liveness.is_down(key):
                edit.services[key], edit.reroutes = changed(service, state="down"), True
        return edit

    def _show(self, chain: Chain) -> str:
        return ", ".join(
            f"{self.state.disks[r.disk].service.name!r} {ReplicaState.Name(r.state).lower()}"
            for r in chain.replicas
        )
