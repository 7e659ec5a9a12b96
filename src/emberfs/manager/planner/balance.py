"""When disks count as uneven, and by which measure.

Heavy chains move to even out bytes, and light ones to even out replica counts, so that neither
undoes the other. The planner remembers nothing; its hysteresis is that balancing starts on the
lax terms of `TRIGGER` and then runs to the strict ones of `SETTLE`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from emberfs.manager.planner.levelling import Measure, can_level, level
from emberfs.manager.planner.table import FULL, Table
from emberfs.manager.planner.work import Work

_LITTLE_BYTES = 12 << 20
_ROOMY = 0.80
"""Only disks emptier than this get replicas for the sake of counts, and so more writes."""
_MAX_ROUNDS = 16


@dataclass(frozen=True, slots=True)
class Terms:
    byte_gap: float
    """The difference in fill that two disks may have, as a part of the fuller one's."""
    byte_margin: float
    """By how much, in the same unit, a move must do better than swap their roles."""
    count_gap: float
    heavy: float
    """Chains above this part of the mean size move for bytes."""
    light: float
    """Chains up to this part of the mean size move for counts."""
    heavy_substance: float
    """Below this `_substance`, no chain is heavy."""
    light_substance: float
    """Below this `_substance`, every chain is light."""
    nearly_full: float


TRIGGER = Terms(
    byte_gap=0.11,
    byte_margin=0.03,
    count_gap=0.13,
    heavy=0.3,
    light=0.12,
    heavy_substance=1.0,
    light_substance=0.64,
    nearly_full=FULL,
)
SETTLE = Terms(
    byte_gap=0.07,
    byte_margin=0.001,
    count_gap=0.07,
    heavy=0.2,
    light=0.2,
    heavy_substance=0.8,
    light_substance=0.8,
    nearly_full=0.85,
)


def is_uneven(table: Table) -> Work[bool]:
    crowded = yield from table.crowded()
    for measure in _measures(table, TRIGGER):
        if (yield from can_level(table, measure, crowded)):
            return True
    return False


def settle(table: Table) -> Work[None]:
    yield from table.count_pairs()
    crowded = yield from table.crowded()
    for _ in range(_MAX_ROUNDS):
        moves = 0
        for measure in _measures(table, SETTLE):
            moves += yield from level(table, measure, crowded)
        if not moves:
            return


def heavy_bytes(table: Table, terms: Terms) -> float:
    if _substance(table) < terms.heavy_substance:
        return np.inf
    return terms.heavy * float(table.sizes.mean())


def _measures(table: Table, terms: Terms) -> Iterator[Measure]:
    def by_bytes(above_bytes: float, above_fill: float) -> Measure:
        return Measure(
            load=table.used,
            amounts=table.sizes,
            movable=~table.pinned & (table.sizes > above_bytes),
            gap=terms.byte_gap,
            margin=terms.byte_margin,
            target_fill=FULL,
            source_fill=above_fill,
        )

    yield by_bytes(heavy_bytes(table, terms), 0.0)
    # A small disk can fill up with chains that are light by the standard of the cluster.
    yield by_bytes(terms.heavy * table.topology.capacity.min() / 100, terms.nearly_full)

    light = ~table.pinned
    if _substance(table) >= terms.light_substance:
        light &= table.sizes <= terms.light * table.sizes.mean()
    for replicas in table.replica_counts():
        yield Measure(
            load=table.counts[replicas],
            amounts=np.ones(len(light)),
            movable=light & (table.replicas == replicas),
            gap=terms.count_gap,
            margin=0.001,
            target_fill=_ROOMY - (terms.nearly_full - SETTLE.nearly_full),
            source_fill=None,
        )


def _substance(table: Table) -> float:
    """How much the chains' sizes say, where 1 is just enough to move data for.

    They say little while disks hold a few megabytes, or while a cluster under 1% full has its
    data in a few chains: that is where some files happened to land.
    """
    total, stays = float(table.used.sum()), table.topology.stays
    if not total or not stays.any():
        return 0.0
    disks, fill = int(stays.sum()), total / float(table.topology.capacity[stays].sum())
    chains_with_data = float(table.sizes.sum() ** 2 / (table.sizes**2).sum())
    amount = max(total / disks / _LITTLE_BYTES, fill / 0.1)
    breadth = max(chains_with_data / disks / 2.5, fill / 0.01)
    return min(amount, breadth)
