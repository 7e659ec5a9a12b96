"""How many chains each pair shares: who takes over the reads and the repair after a failure."""

from itertools import permutations

import numpy as np

from emberfs.manager.planner.topology import NOBODY, Floats, Ints, Topology
from emberfs.manager.planner.work import Work

_LEAST_WEIGHT = 0.05


class Pairs:
    """Counts for two disks, a disk and a host, and two hosts, each relative to their capacities."""

    def __init__(self, topology: Topology) -> None:
        self._host = topology.host
        weight = np.maximum(topology.weight, _LEAST_WEIGHT)
        host_weight = np.bincount(self._host, weight)
        self._disk_unit = (1 / weight).astype(np.float32)
        self._host_unit = (host_weight.mean() / host_weight[self._host]).astype(np.float32)
        self._disks = np.zeros((topology.size, topology.size), np.float32)
        self._disk_host = np.zeros((topology.size, topology.hosts), np.float32)
        self._hosts = np.zeros((topology.hosts, topology.hosts), np.float32)

    def page_in(self) -> Work[None]:
        """Left to the first chains, the page faults would all fall between two pauses."""
        for start in range(0, len(self._disks), 128):
            self._disks[start : start + 128] = 0
            yield

    def add_chains(self, chains: Ints) -> None:
        columns = np.array(list(permutations(range(chains.shape[1]), 2)), np.int64).reshape(-1, 2)
        ones, others = chains[:, columns[:, 0]], chains[:, columns[:, 1]]
        real = (ones != NOBODY) & (others != NOBODY)
        self._count(ones[real], others[real], 1)

    def add_replica(self, disk: int, others: Ints, times: int = 1) -> None:
        same = np.full(len(others), disk)
        self._count(np.concatenate([same, others]), np.concatenate([others, same]), times)

    def shared(self, ones: Ints, others: Ints) -> Floats:
        """How much the disks have in common already, element by element, with broadcasting."""
        one_hosts, other_hosts = self._host[ones], self._host[others]
        shared = (
            4 * self._disks[ones, others]
            + 2 * (self._disk_host[ones, other_hosts] + self._disk_host[others, one_hosts])
            + self._hosts[one_hosts, other_hosts]
        )
        return shared.astype(np.float64)

    def per_chain(self, ones: Ints, others: Ints) -> Floats:
        """What one chain on both disks adds to `shared`."""
        disk, host = self._disk_unit, self._host_unit
        added: Floats = (2 * disk[ones] + host[ones]) * (2 * disk[others] + host[others])
        return added

    def _count(self, ones: Ints, others: Ints, times: int) -> None:
        one_hosts, other_hosts = self._host[ones], self._host[others]
        disk, host = self._disk_unit[ones] * times, self._host_unit[others]
        np.add.at(self._disks, (ones, others), disk * self._disk_unit[others])
        np.add.at(self._disk_host, (ones, other_hosts), disk * host)
        np.add.at(self._hosts, (one_hosts, other_hosts), self._host_unit[ones] * times * host)
