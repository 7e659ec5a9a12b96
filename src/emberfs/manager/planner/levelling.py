"""Moves from the fullest disks to the emptiest, by any one measure.

Each move lowers the sum of load² / capacity and keeps the chain's spread. So levelling ends, and
ends at the shares that the failure domains allow, without anyone working those out.
"""

from dataclasses import dataclass

import numpy as np

from emberfs.manager.planner.table import Table
from emberfs.manager.planner.topology import NOBODY, Floats, Ints, Mask
from emberfs.manager.planner.work import Work

_TARGETS_AT_ONCE = 64
_ROWS_AT_ONCE = 128


@dataclass(frozen=True, slots=True)
class Measure:
    load: Floats
    """By disk. The table keeps it up to date."""
    amounts: Floats
    """What each row adds to the load."""
    movable: Mask
    gap: float
    margin: float
    target_fill: float
    source_fill: float | None
    """If the load is bytes: only disks fuller than this give any away."""


def can_level(table: Table, measure: Measure, crowded: Mask) -> Work[bool]:
    for source in np.flatnonzero(_sources(table, measure)).tolist():
        if (yield from _options(table, measure, crowded, source)):
            return True
    return False


def level(table: Table, measure: Measure, crowded: Mask) -> Work[int]:
    """Take from each disk until it has no move left; return the number of moves."""
    tried = np.zeros(table.topology.size, np.bool_)
    moves = 0
    while (sources := _sources(table, measure) & ~tried).any():
        source = int(np.where(sources, measure.load / table.topology.capacity, -1).argmax())
        if options := (yield from _options(table, measure, crowded, source)):
            rows, targets = options
            best = _costs(table, rows, source, targets).argmin()
            table.move(int(rows[best]), source, int(targets[best]))
            moves += 1
        else:
            tried[source] = True
        yield from table.pace.spend(400 if options else 80)
    return moves


def _scale(measure: Measure, fill: Floats) -> Floats:
    """What the gap and the margin are parts of. Less is tolerated as a disk runs out of space."""
    if measure.source_fill is None:
        return fill
    return np.minimum(fill, np.maximum(4 * (1 - fill), 0.2))


def _sources(table: Table, measure: Measure) -> Mask:
    accepts, fill = table.topology.accepts, measure.load / table.topology.capacity
    room = table.has_room(0, measure.target_fill)
    if not room.any() or not measure.movable.any():
        return np.zeros_like(accepts)
    far_above = fill - fill[room].min() > measure.gap * _scale(measure, fill)
    sources: Mask = accepts & far_above & (fill > (measure.source_fill or 0))
    return sources


def _options(
    table: Table, measure: Measure, crowded: Mask, source: int
) -> Work[tuple[Ints, Ints] | None]:
    """Good moves off `source`, as rows and their targets: the emptiest disks that can take any."""
    topology, capacity = table.topology, table.topology.capacity
    held = np.array(table.rows_on[source], np.int64)
    held = held[measure.movable[held]]
    yield from table.pace.spend(10)
    if not len(held):
        return None
    fill = measure.load / capacity
    scale = _scale(measure, fill[source])
    below = table.has_room(0, measure.target_fill) & (fill < fill[source] - measure.gap * scale)
    home = topology.host[source]
    for start in range(0, len(held), _ROWS_AT_ONCE):
        rows = held[start : start + _ROWS_AT_ONCE]
        members = table.members[rows]
        added = topology.added_crowding(np.where(members == source, NOBODY, members))
        hosts: Mask = added <= added[:, home, None]
        # These wait for a host that is down or full; they are not to crowd another meanwhile.
        hosts[crowded[rows]] = np.arange(topology.hosts) == home
        # Fills are compared halfway through the move, which decides whether it lowers the sum.
        half = measure.amounts[rows, None] / 2
        limit = fill[source] - half / capacity[source] - measure.margin * scale
        targets = np.flatnonzero(below & np.asarray(hosts.any(axis=0))[topology.host])
        targets = targets[fill[targets] + half.min() / capacity[targets] < limit.max()]
        halfway = fill[targets] + half.mean() / capacity[targets]
        order = halfway.argsort(kind="stable")
        yield from table.pace.spend(100 + members.size * topology.hosts // 200 + len(order) // 20)
        for first in range(0, len(order), _TARGETS_AT_ONCE):
            batch = order[first : first + _TARGETS_AT_ONCE]
            some = targets[batch]
            good = (
                hosts[:, topology.host[some]]
                & (fill[some] + half / capacity[some] < limit)
                & _fit(table, rows, some, measure.target_fill)
            )
            if good.any():
                takers = np.nonzero(good)[1]
                good &= halfway[batch] <= halfway[batch][takers].min() + scale / 100
                row_numbers, target_numbers = np.nonzero(good)
                return rows[row_numbers], some[target_numbers]
            yield from table.pace.spend(50 + members.size)
    return None


def _fit(table: Table, rows: Ints, targets: Ints, fill: float) -> Mask:
    room = fill * table.topology.capacity[targets] - table.peak[targets]
    absent = (table.members[rows, :, None] != targets).all(axis=1)
    fit: Mask = absent & (table.sizes[rows, None] <= room)
    return fit


def _costs(table: Table, rows: Ints, source: int, targets: Ints) -> Floats:
    """Prefer moves that copy nothing more, then those that even out counts and pairs."""
    members, weight = table.members[rows], table.topology.weight
    shared = table.pairs.shared(members, targets[:, None])
    shared -= table.pairs.shared(members, np.array([source])) / 4
    cost: Floats = (shared * ((members != source) & (members != NOBODY))).sum(axis=1, dtype=float)

    replicas = table.replicas[rows]
    surplus = table.counts[replicas, source] / weight[source]
    cost -= (surplus - table.counts[replicas, targets] / weight[targets]) / replicas

    old = rows < len(table.given)
    given = table.given[rows[old]]
    copies = (given == source).any(axis=1) * 1 - (given == targets[old, None]).any(axis=1)
    cost[old] += 1e6 * copies
    return cost
