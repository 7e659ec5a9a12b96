"""Which disks and services belong to the cluster."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from emberfs.errors import RpcError
from emberfs.manager import transitions
from emberfs.manager.fleet import Fleet
from emberfs.manager.leadership import Term
from emberfs.manager.restoring import Restoration
from emberfs.manager.state import Edit
from emberfs.proto.common_pb2 import Code
from emberfs.proto.copies import changed
from emberfs.proto.manager_pb2 import DiskRecord, DiskReport, Service

log = logging.getLogger(__name__)

MAX_DISKS = 16384
MAX_SERVICES = 1024
MAX_EDIT_DISKS = 1024


class Registry:
    def __init__(self, term: Term, fleet: Fleet, restoration: Restoration) -> None:
        self._term = term
        self._state = term.state
        self._fleet = fleet
        self._restoration = restoration
        self._arrivals: dict[int, DiskReport] = {}

    def knows_disk(self, report: DiskReport) -> bool:
        record = self._state.disks.get(report.service.disk)
        return bool(record and record.incarnation == report.incarnation and not record.replaced_by)

    @contextmanager
    def arriving(self, report: DiskReport) -> Iterator[None]:
        """While it waits for its turn, a disk may be registered with another.

        When the power comes back, thousands arrive at once.
        """
        disk = report.service.disk
        self._arrivals[disk] = report
        try:
            yield
        finally:
            if self._arrivals.get(disk) is report:
                del self._arrivals[disk]

    async def register_disk(self, report: DiskReport) -> bool:
        """False if the disk is behind what it once reported, and has yet to confirm that."""
        service, disk = report.service, report.service.disk
        if self.knows_disk(report):
            return True
        if disk not in self._state.disks and len(self._state.disks) >= MAX_DISKS:
            await self._forget_retired_disks()
        outdated = self._is_outdated(report)
        if outdated and not report.outdated:
            return False
        named: defaultdict[str, set[int]] = defaultdict(set)
        for other, record in self._state.disks.items():
            named[record.service.name].add(other)
        namesakes = sorted(named[service.name] - {disk})
        self._fleet.condemned = [*namesakes, disk] if outdated else namesakes
        try:
            if not all(map(self._fleet.liveness.is_down, self._fleet.condemned)):
                message = f"another disk may still hold a lease as {service.name!r}"
                raise RpcError(Code.UNAVAILABLE, message)
            edit = Edit(reroutes=True)
            for other in namesakes:
                edit.disks[other] = changed(self._state.disks[other], replaced_by=disk)
            if outdated:
                log.warning("%r is back with old data; it will be resynced", service.name)
                facts = transitions.Facts(outdated=[disk])
                chains = self._state.chains_on(disk)
                self._restoration.outdated.add(disk)
                edit.chains = [new for c in chains if (new := transitions.advance(c, facts)) != c]
            reports = [report] if self._fleet.condemned else self._with_arrivals(report, named)
            for each in reports:
                edit.disks[each.service.disk] = self._record_of(each)
                # Its earlier incarnation's events and progress say nothing about this one.
                self._fleet.reports.pop(each.service.disk, None)
            await self._term.commit(edit)
        finally:
            self._fleet.condemned = ()
        for each in reports:
            log.info("registered storage %r at %s", each.service.name, each.service.address)
        return True

    def _with_arrivals(
        self, first: DiskReport, named: defaultdict[str, set[int]]
    ) -> list[DiskReport]:
        """Only those that take nobody's place, and bring no old data."""
        taken = {first.service.disk: first}
        named[first.service.name].add(first.service.disk)
        room = min(MAX_EDIT_DISKS, MAX_DISKS - len(self._state.disks))
        for disk, report in self._arrivals.items():
            if len(taken) >= room:
                break
            holders = named[report.service.name]
            plain = holders <= {disk} and not self._is_outdated(report)
            if plain and disk not in taken and not self.knows_disk(report):
                taken[disk] = report
                holders.add(disk)
        return list(taken.values())

    def _is_outdated(self, report: DiskReport) -> bool:
        disk = report.service.disk
        known = self._state.disks.get(disk)
        if not known or known.incarnation == report.incarnation:
            return False
        reported = self._fleet.reports.get(disk, known).commits
        return report.opening_commits <= max(known.commits, reported)

    def _record_of(self, report: DiskReport) -> DiskRecord:
        known = self._state.disks.get(report.service.disk, DiskRecord())
        return DiskRecord(
            service=report.service,
            commits=report.commits,
            incarnation=report.incarnation,
            draining=known.draining,
            held_until=known.held_until,
        )

    async def _forget_retired_disks(self) -> None:
        retired = [
            disk
            for disk in self._state.disks
            if self._fleet.liveness.is_down(disk) and not self._state.chains_of.get(disk)
        ]
        if not retired:
            raise RpcError(Code.INVALID, f"a cluster has at most {MAX_DISKS} disks")
        await self._term.commit(Edit(disks=dict.fromkeys(retired), reroutes=True))
        for disk in retired:
            self._fleet.reports.pop(disk, None)

    def check_store(self, service: Service) -> None:
        """Two stores would give out the same inode numbers, and so overwrite each other's files."""
        if service.cluster_id not in ("", self._state.cluster.id):
            raise RpcError(
                Code.INVALID,
                "the metadata store belongs to another cluster; name that cluster, or start the "
                "managers on their old store",
            )
        if service.store and self._state.cluster.meta_store not in (0, service.store):
            raise RpcError(
                Code.INVALID,
                "the cluster's files are in another metadata store; give every meta server that "
                "one, or restore it if it is lost",
            )

    async def register_service(self, service: Service) -> None:
        self.check_store(service)  # Another may have registered while this one waited.
        key = service.role, service.name
        known, edit = self._state.services, Edit(reroutes=True)
        if key not in known and len(known) >= MAX_SERVICES:
            # One that is named after its address leaves a record behind at every restart.
            edit.services = {other: None for other in known if known[other].state == "down"}
            if not edit.services:
                raise RpcError(Code.INVALID, f"at most {MAX_SERVICES} meta servers and managers")
        if known.get(key) != service:
            edit.services[key] = service
            await self._term.commit(edit)
            log.info("registered %r at %s", service.name, service.address)
