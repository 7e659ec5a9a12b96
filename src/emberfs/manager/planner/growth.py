"""New chains, which fill in around the old."""

import numpy as np

from emberfs.manager.planner.choice import choose
from emberfs.manager.planner.mixing import mix
from emberfs.manager.planner.table import FULL, Table
from emberfs.manager.planner.topology import NOBODY, Mask
from emberfs.manager.planner.work import Work

CHAINS_PER_DISK = 8
"""In the table of each replica count. A disk holds this many replicas times that count."""


def grow(table: Table) -> Work[None]:
    """Bring each table up to size, if its new chains can be spread as well as any."""
    topology, room = table.topology, table.has_room(0, FULL)
    for replicas in table.replica_counts():
        missing = CHAINS_PER_DISK * int(topology.stays.sum()) - (table.replicas == replicas).sum()
        if missing <= 0:
            continue
        best = topology.best_crowding(replicas, room)
        yield from table.pace.spend(200 * replicas)
        if best is not None and best == topology.best_crowding(replicas, topology.stays):
            yield from add_chains(table, replicas, int(missing), room)


def add_chains(table: Table, replicas: int, number: int, allowed: Mask) -> Work[None]:
    yield from table.count_pairs()
    topology, weight = table.topology, table.topology.weight
    counts = table.counts[replicas].copy()
    final_level = (counts[allowed].sum() + number * replicas) / weight[allowed].sum()
    levels = (counts + 0.5) / weight
    chains = np.full((number, table.members.shape[1]), NOBODY)
    for chain in chains:
        for position in range(replicas):
            others = chain[:position]
            disks = topology.least_crowded(others, allowed)
            chain[position] = disk = choose(table.pairs, disks, levels[disks], others, final_level)
            counts[disk] += 1
            levels[disk] = (counts[disk] + 0.5) / weight[disk]
            yield from table.pace.spend(60 + position * topology.size // 40)
        table.pairs.add_chains(chain[None, :replicas])
    yield from table.append(chains, np.zeros(number))
    yield from mix(table, np.arange(len(table.members))[-number:], replicas)
