"""Which disks a new set of chains gets. The result is stored, so the method may change."""

from collections.abc import Mapping

import numpy as np

CHAINS_PER_DISK = 8
"""That each disk heads."""


def lay_out(hosts: Mapping[int, str], replicas: int) -> list[list[int]]:
    """Chains over the disks in `hosts`, as lists of disks from head to tail.

    Each successor is the disk that best keeps, in this order: replicas on different hosts, equal
    numbers of replicas per disk, and equal numbers of chains per pair of disks.
    """
    disks = sorted(hosts)
    host_of = np.unique([hosts[disk] for disk in disks], return_inverse=True)[1]
    load = np.zeros(len(disks), np.int64)
    shared = np.zeros((len(disks), len(disks)), np.int16)
    chains = []
    for number in range(CHAINS_PER_DISK * len(disks)):
        members = [number % len(disks)]
        while len(members) < replicas:
            same_host = (host_of == host_of[members][:, None]).sum(axis=0)
            cost = (same_host << 40) + (load << 20) + shared[members].sum(axis=0)
            cost[members] = np.iinfo(np.int64).max
            members.append(int(cost.argmin()))
        load[members[1:]] += 1
        shared[np.ix_(members, members)] += 1
        chains.append([disks[member] for member in members])
    return chains
