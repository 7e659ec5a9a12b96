"""The leader's decisions: it grants leases and reconfigures chains."""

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
from emberfs.manager.registry import Registry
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
    DiskReport,
    ReplicaState,
)
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Signal

log = logging.getLogger(__name__)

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
        self.registry = Registry(term, self.fleet, self.restoration)
        self._clock = runtime.clock
        self._settings = settings
        self._news = Signal()
        self._resting: dict[tuple[int, int], float] = {}
        self._resign: dict[int, list[ChainEvent]] = {}
        self._tight = set(self.state.disks)  # Until each reports otherwise.
        self._progress_stored = self._clock.monotonic()

    # Leases

    def grant(self, report: DiskReport) -> DiskLease:
        disk = report.service.disk
        seconds = self.term.seconds_left()
        if seconds < self._settings.lease_seconds / 2:
            raise RpcError(Code.NOT_LEADER, "the manager cannot reach its KV")
        # A lease granted now would name a table in which a disk that is being dropped still serves.
        if disk in self.fleet.condemned or not self.registry.knows_disk(report):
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
            self.fleet.condemned = down
            try:
                await self.term.commit(edit)
            finally:
                self.fleet.condemned = ()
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
