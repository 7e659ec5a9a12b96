"""Swaps between new chains that even out pairs, and change no disk's count and no spread.

The last chains of a table get the disks that are left over, which often have met too often.
"""

import numpy as np

from emberfs.manager.planner.table import Table
from emberfs.manager.planner.topology import Floats, Ints
from emberfs.manager.planner.work import Work

_PASSES = 4
_WORST = 400
"""The most replicas tried in one pass."""
_BATCH = 256


def mix(table: Table, rows: Ints, replicas: int) -> Work[None]:
    """All of `rows` are new and have this replica count."""
    if not 1 < replicas < table.topology.size:
        return
    tries, per_pass = 0, min(_WORST, 1 + len(rows) // 8)
    for _ in range(_PASSES):
        worst = []
        for start in range(0, len(rows), _BATCH):
            members = table.members[rows[start : start + _BATCH], :replicas]
            worst.append(_shared_besides(table, members[..., None], _others(members)).max(axis=2))
            yield from table.pace.spend(20 * replicas**2 + 100)
        cost = np.concatenate(worst).ravel()
        cut = np.sort(cost)[-per_pass]
        above = np.flatnonzero(cost > cut)
        above = above[np.argsort(-cost[above], kind="stable")]
        yield
        swaps = 0
        for slot in np.append(above, np.flatnonzero(cost == cut)[: per_pass - len(above)]).tolist():
            tries += 1
            # A different sample each time, from all over the table.
            stride = 1 + len(rows) * replicas // (2 * _BATCH)
            partners = rows[tries % stride :: stride]
            swaps += _swap(table, int(rows[slot // replicas]), slot % replicas, partners)
            yield from table.pace.spend(300 + 100 * replicas**2)
        if not swaps:
            return


def _swap(table: Table, row: int, column: int, partners: Ints) -> bool:
    """Trade the disk at this place for the partners' disk that lowers the sharing most, if any."""
    topology, pairs, chain = table.topology, table.pairs, table.disks_of(row)
    ours, our_others = chain[column : column + 1], np.delete(chain, column)
    members = table.members[partners, : len(chain)]
    theirs, their_others = members.reshape(-1, 1), _others(members).reshape(-1, len(our_others))
    change = (
        pairs.shared(theirs, our_others)
        + pairs.shared(ours, their_others)
        - _shared_besides(table, ours, our_others)
        - _shared_besides(table, theirs, their_others)
    ).sum(axis=1)
    here = np.column_stack([theirs, np.broadcast_to(our_others, their_others.shape)])
    there = np.column_stack([np.broadcast_to(ours, theirs.shape), their_others])
    good = (
        (change < -1e-3)
        & (theirs != chain).all(axis=1)
        & (their_others != ours).all(axis=1)
        & (topology.crowding(here) <= topology.crowding(chain[None]))
        & (topology.crowding(there) <= topology.crowding(members).repeat(len(chain)))
    )
    if good.any():
        best = int(np.where(good, change, 0).argmin())
        one, other = int(ours[0]), int(theirs[best, 0])
        table.move(row, one, other)
        table.move(int(partners[best // len(chain)]), other, one)
    return bool(good.any())


def _others(members: Ints) -> Ints:
    """For each chain and each place in it, the disks in the other places."""
    places = np.arange(members.shape[1])
    return members[:, (places[:, None] + places[1:]) % len(places)]


def _shared_besides(table: Table, ones: Ints, others: Ints) -> Floats:
    return table.pairs.shared(ones, others) - table.pairs.per_chain(ones, others)
