"""The chains as they will be once the plan so far has run."""

from collections.abc import Sequence

import numpy as np

from emberfs.chunk import MAX_REPLICAS
from emberfs.manager.planner.model import Placed
from emberfs.manager.planner.pairs import Pairs
from emberfs.manager.planner.topology import NOBODY, Floats, Ints, Mask, Topology
from emberfs.manager.planner.work import Pace, Work

FULL = 0.90
"""The part of a disk beyond which only replicas that must leave are sent to it."""

_BATCH = 256


class Table:
    """Chains go by row: first those given, in order of id, then the new ones."""

    def __init__(self, topology: Topology, width: int) -> None:
        self.topology = topology
        self.pace = Pace()
        self.ids: list[int] = []
        self.members: Ints = np.empty((0, width), np.int64)
        self.given: Ints = self.members
        self.replicas: Ints = np.empty(0, np.int64)
        self.sizes: Floats = np.empty(0)
        self.pinned: Mask = np.empty(0, np.bool_)
        """Rows that stay as they are."""
        self.rows_on: list[list[int]] = [[] for _ in range(topology.size)]
        self.used: Floats = np.zeros(topology.size)
        self.peak: Floats = np.zeros(topology.size)
        """Moves run in any order, so a disk may get all its arrivals before anything leaves."""
        self.counts: Floats = np.zeros((MAX_REPLICAS + 1, topology.size))
        """Replicas, by their chain's replica count and by disk."""
        self.moved: dict[int, None] = {}
        """The given rows that were changed, in that order."""
        self.pairs = Pairs(topology)
        """Empty until `count_pairs`, which a plan with nothing to do never pays for."""
        self._pairs_counted = False

    def load(self, chains: Sequence[Placed]) -> Work[None]:
        chains = sorted(chains, key=lambda chain: chain.chain)
        position = {disk: number for number, disk in enumerate(self.topology.ids)}
        members = np.full((len(chains), self.members.shape[1]), NOBODY)
        for row, chain in enumerate(chains):
            disks = [position[disk] for disk in chain.disks if disk in position]
            if not 0 < len(set(disks)) == len(chain.disks):
                raise ValueError(f"chain {chain.chain} is not on distinct, known disks: {chain}")
            members[row, : len(disks)] = disks
            self.ids.append(chain.chain)
            if row % _BATCH == 0:
                yield from self.pace.spend(3 * _BATCH)
        self.given = members
        yield from self.append(members, np.array([chain.size_bytes for chain in chains], float))

    def append(self, members: Ints, sizes: Floats) -> Work[None]:
        """Add rows, whose pairs are the caller's to count once `count_pairs` has run."""
        first = len(self.members)
        replicas = (members != NOBODY).sum(axis=1)
        self.members = np.concatenate([self.members, members])
        self.replicas = np.concatenate([self.replicas, replicas])
        self.sizes = np.concatenate([self.sizes, sizes])
        self.pinned = np.concatenate([self.pinned, np.zeros(len(members), np.bool_)])
        for start in range(0, len(members), _BATCH):
            rows, columns = np.nonzero(members[start : start + _BATCH] != NOBODY)
            rows += start
            disks = members[rows, columns]
            np.add.at(self.used, disks, sizes[rows])
            np.add.at(self.peak, disks, sizes[rows])
            np.add.at(self.counts, (replicas[rows], disks), 1.0)
            for row, disk in zip((rows + first).tolist(), disks.tolist(), strict=True):
                self.rows_on[disk].append(row)
            yield from self.pace.spend(len(rows))

    def count_pairs(self) -> Work[None]:
        if self._pairs_counted:
            return
        self._pairs_counted = True
        yield from self.pairs.page_in()
        for start in range(0, len(self.members), _BATCH):
            self.pairs.add_chains(self.members[start : start + _BATCH])
            yield from self.pace.spend(2000)

    def disks_of(self, row: int) -> Ints:
        return self.members[row, : self.replicas[row]]

    def has_room(self, size: float, limit: float) -> Mask:
        return self.topology.accepts & (self.peak + size <= limit * self.topology.capacity)

    def crowded(self) -> Work[Mask]:
        """The rows that could be spread better, were every disk up and empty."""
        best = np.zeros(MAX_REPLICAS + 1, np.int64)
        for replicas in self.replica_counts():
            best[replicas] = self.topology.best_crowding(replicas, self.topology.stays) or 0
            yield from self.pace.spend(100 * replicas)
        crowded = np.zeros(len(self.members), np.bool_)
        for start in range(0, len(crowded), 8 * _BATCH):
            rows = slice(start, start + 8 * _BATCH)
            crowded[rows] = self.topology.crowding(self.members[rows]) > best[self.replicas[rows]]
            yield from self.pace.spend(30 * self.members.shape[1] ** 2)
        return crowded

    def replica_counts(self) -> list[int]:
        return [int(replicas) for replicas in np.flatnonzero(self.counts.any(axis=1))]

    def move(self, row: int, source: int, target: int) -> None:
        disks, size = self.disks_of(row), self.sizes[row]
        others = disks[disks != source]
        disks[disks == source] = target
        self.rows_on[source].remove(row)
        self.rows_on[target].append(row)
        for disk, sign in (source, -1), (target, 1):
            self.pairs.add_replica(disk, others, sign)
            self.used[disk] += sign * size
            self.counts[len(disks), disk] += sign
            if row < len(self.given) and disk not in self.given[row]:
                self.peak[disk] += sign * size
        if row < len(self.given):
            self.moved[row] = None
