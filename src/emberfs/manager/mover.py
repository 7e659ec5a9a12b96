"""Keeps the chains where the planner wants them, a few moves at a time.

A move that has begun is stored in its chain. Those that wait are only in memory, since the next
leader's planner finds them again.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection
from typing import TypeVar

from emberfs.errors import RpcError
from emberfs.manager import planner, transitions
from emberfs.manager.fleet import Fleet
from emberfs.manager.leadership import Term
from emberfs.manager.settings import ManagerSettings
from emberfs.manager.state import MAX_EDIT_CHAINS, Edit
from emberfs.proto.chains import host_of
from emberfs.proto.common_pb2 import Code
from emberfs.proto.manager_pb2 import SERVING, Chain, Move, Replica
from emberfs.runtime import Clock

log = logging.getLogger(__name__)
T = TypeVar("T")

MOVES_PER_DISK = 4
"""That one disk takes in at once, and that it sends."""
LOOKS_PER_LEASE = 10
QUIET_LEASES = 0.5
"""How long the disks have to stay the same, so that a host's are planned for together."""
REPLAN_LEASES = 12
"""Chains grow and shrink, so the plan is also made again after this long."""
SHUNNED_LEASES = 12
"""How long a disk that failed as a target is given no more moves."""


async def work_through(work: planner.Work[T]) -> T:
    """With heartbeats answered in between."""
    try:
        while True:
            next(work)
            await asyncio.sleep(0.001)
    except StopIteration as done:
        result: T = done.value
        return result


def destination(chain: Chain) -> tuple[int, ...]:
    """Its disks once its move has ended."""
    return tuple(r.disk for r in chain.replicas if r.disk != chain.move.source)


class Mover:
    def __init__(
        self,
        clock: Clock,
        term: Term,
        fleet: Fleet,
        deciding: asyncio.Lock,
        settings: ManagerSettings,
    ) -> None:
        self.waiting: list[planner.Step] = []
        self.stuck: list[planner.Stuck] = []
        self._clock = clock
        self._term = term
        self._state = term.state
        self._fleet = fleet
        self._deciding = deciding
        self._settings = settings
        self._planned_for: list[planner.Disk] | None = None
        self._planned_at = clock.monotonic()
        self._expected: dict[int, set[int]] = {}  # The destinations that the plan builds on.
        self._idle = False
        self._shunned: dict[int, float] = {}

    def is_settled(self) -> bool:
        return self._idle and self._planned_for == self.disks()

    def shun(self, disk: int) -> None:
        seconds = SHUNNED_LEASES * self._settings.lease_seconds
        self._shunned[disk] = self._clock.monotonic() + seconds

    # What the planner is told

    def disks(self, draining: Collection[int] = ()) -> list[planner.Disk]:
        now, fleet = self._clock.monotonic(), self._fleet
        disks = []
        for disk, record in sorted(self._state.disks.items()):
            service = fleet.reports.get(disk, record).service
            leaves = record.draining or record.lost or bool(record.replaced_by) or disk in draining
            able = fleet.liveness.is_up(disk) and self._shunned.get(disk, now) <= now
            disks.append(
                planner.Disk(
                    id=disk,
                    host=host_of(service),
                    rack=service.rack,
                    capacity_bytes=service.capacity_bytes,
                    accepts=able and not leaves,
                    must_leave=leaves,
                )
            )
        return disks

    def _placed(self) -> planner.Work[list[planner.Placed]]:
        placed = []
        for number, chain in enumerate(list(self._state.chains.values()), 1):
            placed.append(planner.Placed(chain.id, destination(chain), self._fleet.size_of(chain)))
            if not number % 1024:
                yield
        return placed

    async def plan(self, disks: list[planner.Disk]) -> tuple[planner.Plan, list[planner.Placed]]:
        placed = await work_through(self._placed())
        return await work_through(planner.plan(disks, placed)), placed

    async def lay_out(self, disks: list[planner.Disk], replicas: int) -> list[tuple[int, ...]]:
        placed = await work_through(self._placed())
        return await work_through(planner.lay_out(disks, replicas, placed))

    async def add_chains(self, laid_out: list[tuple[int, ...]]) -> None:
        """While deciding. What does not fit one edit is found wanting by the next plan."""
        known = self._state.disks
        if self._state.cluster.restored or not all(d in known for ds in laid_out for d in ds):
            raise RpcError(Code.UNAVAILABLE, "the disks changed while chains were laid out")
        first_id = max(self._state.chains, default=0) + 1
        chains = [
            Chain(
                id=chain_id,
                # After a restore, a disk may remember an earlier chain of this id.
                version=self._term.routes.version,
                replicas=[Replica(disk=disk, state=SERVING, keeper=True) for disk in disks],
                quorum=self._settings.quorum_of(len(disks)),
            )
            for chain_id, disks in enumerate(laid_out[:MAX_EDIT_CHAINS], first_id)
        ]
        await self._term.commit(Edit(chains=chains))
        log.info("laid out %d chains", len(chains))

    # Moves

    async def run(self) -> None:
        lease_seconds = self._settings.lease_seconds
        seen: list[planner.Disk] = []
        seen_since = began = self._clock.monotonic()
        while not self._term.over:
            await asyncio.sleep(lease_seconds / LOOKS_PER_LEASE)
            now, disks = self._clock.monotonic(), self.disks()
            if disks != seen:
                seen, seen_since = disks, now
            # A chain's size is its head's word, which a new leader has yet to hear.
            unheard = now - began < lease_seconds and len(self._fleet.reports) < len(disks)
            if unheard or not self._state.chains or self._state.cluster.restored:
                continue
            quiet = now - seen_since >= QUIET_LEASES * lease_seconds
            overdue = now - self._planned_at > REPLAN_LEASES * lease_seconds
            try:
                if overdue or (quiet and disks != self._planned_for):
                    await self._replan(disks)
                if self.waiting:
                    async with self._deciding:
                        await self._begin_moves()
            except RpcError as error:
                log.warning("cannot move replicas: %s", error)
            if not self._idle and not self.waiting and not any(self._moves()):
                self._planned_for = None  # Only a plan with nothing to do shows that it is over.

    def _moves(self) -> list[Chain]:
        chains = (self._state.chains[chain] for chain in self._state.unsettled)
        return [chain for chain in chains if chain.HasField("move")]

    async def _replan(self, disks: list[planner.Disk]) -> None:
        moving = bool(self._moves())
        plan, placed = await self.plan(disks)
        self._planned_for, self._planned_at = disks, self._clock.monotonic()
        if len(plan.stuck) > len(self.stuck):
            log.warning("%d replicas have no disk to move to", len(plan.stuck))
        self.waiting, self.stuck = plan.moves, plan.stuck
        self._idle = not (moving or plan.moves or plan.new_chains)
        wanted = {step.chain for step in plan.moves}
        self._expected = {p.chain: set(p.disks) for p in placed if p.chain in wanted}
        if plan.new_chains:
            async with self._deciding:
                if self.disks() == disks:
                    await self.add_chains(plan.new_chains)

    async def _begin_moves(self) -> None:
        if self._state.cluster.restored:
            return
        accepting = {disk.id for disk in self.disks() if disk.accepts}
        moving = list(filter(self._is_copying, self._moves()))
        taking = Counter(chain.move.target for chain in moving)
        sending = Counter(_sender(chain) for chain in moving)
        begun: dict[int, Chain] = {}
        waiting = []
        for step in self.waiting:
            chain = begun.get(step.chain) or self._state.chains[step.chain]
            full = max(taking[step.target], sending[_sender(chain)]) >= MOVES_PER_DISK
            if full or chain.HasField("move") or len(begun) == MAX_EDIT_CHAINS:
                waiting.append(step)
            elif set(destination(chain)) != self._expected[chain.id] or not self._still_holds(step):
                self._planned_for = None
            elif step.target not in accepting or not _may_begin(chain, step):
                waiting.append(step)
            else:
                source = self._state.disks[step.source]
                reason = Move.HEAL if source.lost and not source.draining else step.reason
                move = Move(source=step.source, target=step.target, reason=Move.Reason.Name(reason))
                begun[chain.id] = transitions.begin_move(chain, move)
                self._expected[chain.id] ^= {step.source, step.target}
                taking[step.target] += 1
                sending[_sender(chain)] += 1
        if begun:
            await self._term.commit(Edit(chains=list(begun.values())))
        self.waiting = waiting
        for chain in begun.values():
            disks = chain.move.source, chain.move.target
            names = (self._state.disks[disk].service.name for disk in disks)
            log.info("moving a replica of chain %d from %r to %r", chain.id, *names)

    def _is_copying(self, chain: Chain) -> bool:
        """A move that waits for a disk that is down, perhaps for weeks, holds up no other."""
        serving = [replica.disk for replica in chain.replicas if replica.state == SERVING]
        target = chain.move.target
        return bool(serving) and target not in serving and self._fleet.liveness.is_up(target)

    def _still_holds(self, step: planner.Step) -> bool:
        """Not if its source has come back, or its drain was cancelled."""
        source = self._state.disks[step.source]
        return step.reason != Move.DRAIN or bool(
            source.draining or source.lost or source.replaced_by
        )


def _sender(chain: Chain) -> int:
    return next((r.disk for r in reversed(chain.replicas) if r.state == SERVING), 0)


def _may_begin(chain: Chain, step: planner.Step) -> bool:
    """A chain that lacks a replica is left alone, unless one of its disks has to be emptied."""
    serving = [replica.state == SERVING for replica in chain.replicas]
    return any(serving) if step.reason == Move.DRAIN else all(serving)
