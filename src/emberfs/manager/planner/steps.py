"""The difference between the chains as given and as planned."""

import numpy as np

from emberfs.manager.planner.model import Step
from emberfs.manager.planner.table import Table
from emberfs.manager.planner.work import Work
from emberfs.proto.manager_pb2 import Move


def steps(table: Table) -> Work[list[Step]]:
    """However often the search moved a replica, it is copied once at most."""
    by_reason: dict[int, list[Step]] = {Move.DRAIN: [], Move.SPREAD: [], Move.BALANCE: []}
    for row in table.moved:
        for step in _steps_of(table, row):
            by_reason[step.reason].append(step)
            yield from table.pace.spend(200)
    return [step for found in by_reason.values() for step in found]


def _steps_of(table: Table, row: int) -> list[Step]:
    topology = table.topology
    given, planned = table.given[row, : table.replicas[row]], table.disks_of(row)
    sources = [disk for disk in given.tolist() if disk not in planned]
    targets = [disk for disk in planned.tolist() if disk not in given]
    pairs = np.array([(source, target) for source in sources for target in targets], np.int64)
    pairs = pairs.reshape(-1, 2)
    found = []
    # Matching within a host first, then within a rack, keeps the spread in any order of steps.
    for source, target in pairs[np.argsort(-topology.crowding(pairs), kind="stable")].tolist():
        if source not in sources or target not in targets:
            continue
        sources.remove(source)
        targets.remove(target)
        before, after = topology.crowding(
            np.stack([given, np.where(given == source, target, given)])
        )
        reason = Move.SPREAD if after < before else Move.BALANCE
        found.append(
            Step(
                table.ids[row],
                topology.ids[source],
                topology.ids[target],
                reason if topology.stays[source] else Move.DRAIN,
            )
        )
    return found
