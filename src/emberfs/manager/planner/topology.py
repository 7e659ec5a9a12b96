"""Disks, hosts and racks as arrays, and how well a chain is spread over them."""

from collections.abc import Sequence
from itertools import combinations
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from emberfs.manager.planner.model import Disk

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

NOBODY = -1
"""Pads the rows of short chains. As an index it finds a host and a rack that no disk has."""

_SAME_HOST = 64
"""Outweighs a shared rack for all 28 pairs of the longest chain."""


class Topology:
    """Disks go by their position in order of id.

    A chain's *crowding* counts its pairs of replicas that share a host, then those that share a
    rack. That is convex over a tree, so greedy choices and single moves both reach its minimum.
    """

    def __init__(self, disks: Sequence[Disk]) -> None:
        disks = sorted(disks, key=lambda disk: disk.id)
        self.ids = [disk.id for disk in disks]
        self.size = len(disks)
        self.capacity = np.array([max(disk.capacity_bytes, 1) for disk in disks], np.float64)
        self.stays = np.array([not disk.must_leave for disk in disks], np.bool_)
        self.accepts = np.array([disk.accepts for disk in disks], np.bool_) & self.stays
        usual_capacity = self.capacity[self.stays].mean() if self.stays.any() else 1.0
        self.weight: Floats = self.capacity / usual_capacity

        rack_names: dict[str, str] = {}
        for disk in disks:
            rack_names[disk.host] = rack_names.get(disk.host) or disk.rack
        hosts = {name: number for number, name in enumerate(rack_names)}
        racks: dict[tuple[str, str], int] = {}
        # A host without a rack is a rack of its own.
        rack_of_host = [
            racks.setdefault((rack, "" if rack else host), len(racks))
            for host, rack in rack_names.items()
        ]
        self.hosts = len(hosts)
        self.host: Ints = np.array([hosts[disk.host] for disk in disks], np.int64)
        self._host: Ints = np.append(self.host, NOBODY)
        self._rack_of_host: Ints = np.array(rack_of_host, np.int64)
        self._rack: Ints = np.append(self._rack_of_host[self.host], NOBODY)
        self._all_hosts = np.arange(self.hosts)

    def crowding(self, chains: Ints) -> Ints:
        """Of each row of disks."""
        host, rack = self._host[chains], self._rack[chains]
        total = np.zeros(len(chains), np.int64)
        for one, other in combinations(range(chains.shape[1]), 2):
            total += (chains[:, one] != NOBODY) * (
                _SAME_HOST * (host[:, one] == host[:, other]) + (rack[:, one] == rack[:, other])
            )
        return total

    def added_crowding(self, others: Ints) -> Ints:
        """Per host, what a replica there would add to `others`, or to each row of them."""
        same_host = self._host[others][..., None] == self._all_hosts
        same_rack = self._rack[others][..., None] == self._rack_of_host
        added: Ints = (_SAME_HOST * same_host + same_rack).sum(axis=-2)
        return added

    def least_crowded(self, others: Ints, allowed: Mask) -> Ints:
        """The allowed disks that would crowd `others` least."""
        allowed = allowed.copy()
        allowed[others] = False
        disks = np.flatnonzero(allowed)
        if not len(disks) or not len(others):
            return disks
        added = self.added_crowding(others)[self.host[disks]]
        least: Ints = disks[added == added.min()]
        return least

    def best_crowding(self, replicas: int, allowed: Mask) -> int | None:
        """The least that a chain on allowed disks can have; None if there are too few."""
        if allowed.sum() < replicas:
            return None
        chain = np.empty(0, np.int64)
        for _ in range(replicas):
            chain = np.append(chain, self.least_crowded(chain, allowed)[0])
        return int(self.crowding(chain[None])[0])
