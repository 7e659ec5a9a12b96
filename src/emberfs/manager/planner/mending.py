"""The moves that safety asks for: off disks that must leave, and apart."""

from typing import Literal

import numpy as np

from emberfs.manager.planner.balance import SETTLE, heavy_bytes
from emberfs.manager.planner.choice import choose
from emberfs.manager.planner.model import Stuck
from emberfs.manager.planner.table import FULL, Table
from emberfs.manager.planner.topology import Floats, Ints
from emberfs.manager.planner.work import Work

_FULL_IN_NEED = 0.95


def evacuate(table: Table) -> Work[list[Stuck]]:
    """Move every replica off the disks that must leave. Chains where that fails get pinned."""
    topology = table.topology
    leaving = np.append(~topology.stays, False)[table.members].sum(axis=1)
    rows = np.flatnonzero(leaving)
    if not len(rows):
        return []
    yield from table.count_pairs()
    picker = _Picker(table)
    stuck = []
    # Scarce space goes to the chains with the fewest safe replicas. Large ones pack best first.
    for row in rows[np.lexsort((-table.sizes[rows], (table.replicas - leaving)[rows]))].tolist():
        disks = table.disks_of(row)
        spare = topology.accepts.sum() - topology.accepts[disks].sum()
        for number, source in enumerate(disks[~topology.stays[disks]].tolist()):
            others = disks[topology.stays[disks]]
            room = table.has_room(table.sizes[row], _FULL_IN_NEED)
            targets = topology.least_crowded(others, room)
            if len(targets):
                table.move(row, source, picker.pick(row, targets, others))
            else:
                table.pinned[row] = True
                cause: Literal["disks", "space"] = "space" if number < spare else "disks"
                stuck.append(Stuck(table.ids[row], topology.ids[source], cause))
            yield from table.pace.spend(300 + topology.size // 10)
    return stuck


def spread(table: Table) -> Work[None]:
    """Part replicas that share a host or a rack and need not."""
    crowded = yield from table.crowded()
    picker = _Picker(table)
    for row in np.flatnonzero(crowded & ~table.pinned).tolist():
        yield from table.count_pairs()
        while True:
            yield from table.pace.spend(300 + table.topology.size // 10)
            if not _spread_once(table, picker, row):
                break


def _spread_once(table: Table, picker: "_Picker", row: int) -> bool:
    topology, disks = table.topology, table.disks_of(row)
    room = table.has_room(table.sizes[row], FULL)
    room[disks] = False
    if not room.any():
        return False
    others = np.array([disks[disks != disk] for disk in disks])
    added = topology.added_crowding(others)
    gain = added[np.arange(len(disks)), topology.host[disks]]
    gain = (gain - added[:, topology.host[room]].min(axis=1)) * topology.accepts[disks]
    best = np.lexsort((picker.levels(row, disks), gain))[-1]
    if gain[best] <= 0:
        return False
    targets = topology.least_crowded(others[best], room)
    table.move(row, int(disks[best]), picker.pick(row, targets, others[best]))
    return True


class _Picker:
    """Sends a chain where bytes are fewest or, if it holds little, where replicas are."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._heavy_bytes = heavy_bytes(table, SETTLE)

    def levels(self, row: int, disks: Ints) -> Floats:
        table = self._table
        if table.sizes[row] > self._heavy_bytes:
            load = table.used[disks] / table.sizes[row]
        else:
            load = table.counts[table.replicas[row], disks]
        levels: Floats = (load + 0.5) / table.topology.weight[disks]
        return levels

    def pick(self, row: int, targets: Ints, others: Ints) -> int:
        return choose(self._table.pairs, targets, self.levels(row, targets), others)
