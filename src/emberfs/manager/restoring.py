"""Brings a chain table from a backup up to date, from what the disks remember.

Replicas may have failed or moved since the backup. Under its table a disk would serve old bytes, or
a chain that it has deleted. But a disk stores each version of its chains before it acts on it, so
the newest version that any of them knows is one under which nothing acknowledged is missing.
"""

import logging
from collections.abc import Collection

from emberfs.manager import transitions
from emberfs.manager.fleet import Fleet
from emberfs.manager.leadership import Term
from emberfs.manager.settings import ManagerSettings
from emberfs.manager.state import Edit
from emberfs.proto.copies import changed
from emberfs.proto.manager_pb2 import STORAGE, Chain, DiskRecord, DiskReport, Service
from emberfs.runtime import Clock

log = logging.getLogger(__name__)

PATIENCE_LEASES = 6
"""How long every disk is waited for, before those that can be done without are left out."""
SKIPPED_VERSIONS = 1 << 32
"""More than any manager has given out that no disk present has heard of."""
_NAMED = 5


class Restoration:
    def __init__(self, clock: Clock, term: Term, fleet: Fleet, settings: ManagerSettings) -> None:
        self.outdated: set[int] = set()
        """Disks that are themselves from a backup."""
        self._clock = clock
        self._term = term
        self._state = term.state
        self._fleet = fleet
        self._lease_seconds = settings.lease_seconds
        self._began = clock.monotonic()
        self._awaited: list[int] = []

    def is_revealed_by(self, report: DiskReport) -> bool:
        """For a store that was copied back by hand, and so bears no mark."""
        cluster = self._state.cluster
        return report.stored_routing_version > cluster.routing_version and not cluster.restored

    async def begin(self) -> None:
        if not self._state.cluster.restored:
            await self._term.commit(Edit(restored=True))
            self._began = self._clock.monotonic()
            log.warning("the managers' store is older than the disks; asking them for the chains")

    def hindrance(self) -> str:
        if not self._state.cluster.restored:
            return ""
        text = "the managers' store is from a backup, and the disks are asked for newer chains"
        if not self._awaited:
            return text
        names = [
            self._state.disks.get(disk, _stranger(disk)).service.name
            for disk in self._awaited[:_NAMED]
        ]
        more = f" and {len(self._awaited) - _NAMED} more" if len(self._awaited) > _NAMED else ""
        return (
            f"{text}; start {', '.join(names)}{more}, or, if they are gone for good, run "
            "`emberfs recover --accept-loss`"
        )

    async def finish(self, up: Collection[int], down: Collection[int], accept_loss: bool) -> None:
        """Does nothing until enough disks have answered."""
        state, reports = self._state, self._fleet.reports
        answers = {disk: r for disk, r in reports.items() if r.HasField("stored") and disk in up}
        chains = dict(state.chains)
        for chain in (chain for report in answers.values() for chain in report.stored.chains):
            if chain.version >= chains.get(chain.id, chain).version:
                chains[chain.id] = chain
        absent = {r.disk for c in chains.values() for r in c.replicas if r.disk not in answers}
        self._awaited = sorted(absent)
        if absent:
            waited_seconds = self._clock.monotonic() - self._began
            patient = waited_seconds < PATIENCE_LEASES * self._lease_seconds
            if not all(disk in down or self._fleet.liveness.is_down(disk) for disk in absent):
                return
            if not accept_loss and (patient or any(_needs(c, absent) for c in chains.values())):
                return
        known = [
            state.cluster.routing_version,
            *(r.stored_routing_version for r in reports.values()),
        ]
        version = max(known) + SKIPPED_VERSIONS
        facts = transitions.Facts(down=absent, outdated=self.outdated)
        edit = Edit(
            chains=[
                changed(transitions.advance(c, facts), version=version) for c in chains.values()
            ],
            disks={disk: _stranger(disk) for disk in self._awaited if disk not in state.disks},
            reroutes=True,
            restored=False,
            least_routing_version=version,
        )
        await self._term.commit(edit)
        self._awaited = []
        log.info("took the chains from %d disks, and left out %d", len(answers), len(absent))


def _needs(chain: Chain, absent: Collection[int]) -> bool:
    """Whether its absent keepers were enough to go on writing without the others."""
    return sum(r.keeper and r.disk in absent for r in chain.replicas) >= chain.quorum


def _stranger(disk: int) -> DiskRecord:
    """For one that joined after the backup, until it says who it is. Nothing is sent to it."""
    name = f"disk-{disk:016x}"
    return DiskRecord(service=Service(role=STORAGE, name=name, disk=disk, address=f"{name}:0"))
