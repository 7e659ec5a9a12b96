"""The planner's two questions, each as a sequence of passes over a table."""

from collections.abc import Sequence

from emberfs.chunk import MAX_REPLICAS
from emberfs.manager.planner.balance import is_uneven, settle
from emberfs.manager.planner.growth import CHAINS_PER_DISK, add_chains, grow
from emberfs.manager.planner.mending import evacuate, spread
from emberfs.manager.planner.model import Disk, Placed, Plan
from emberfs.manager.planner.ordering import new_chains
from emberfs.manager.planner.steps import steps
from emberfs.manager.planner.table import FULL, Table
from emberfs.manager.planner.topology import Topology
from emberfs.manager.planner.work import Work


def lay_out(
    disks: Sequence[Disk], replicas: int, existing: Sequence[Placed] = ()
) -> Work[list[tuple[int, ...]]]:
    """The first table for this replica count, as disk ids from head to tail.

    Raises ValueError if fewer than `replicas` disks accept.
    """
    accepting = sum(disk.accepts and not disk.must_leave for disk in disks)
    if not 1 <= replicas <= min(accepting, MAX_REPLICAS):
        raise ValueError(f"cannot lay out chains of {replicas} replicas on {accepting} disks")
    table = yield from _load(disks, existing, replicas)
    table.pinned[:] = True
    topology = table.topology
    # A full disk would block every write to its chains, but spread comes first.
    allowed = table.has_room(0, FULL)
    best = topology.best_crowding(replicas, topology.accepts)
    if topology.best_crowding(replicas, allowed) != best:
        allowed = topology.accepts
    yield from add_chains(table, replicas, CHAINS_PER_DISK * int(topology.stays.sum()), allowed)
    yield from settle(table)
    return (yield from new_chains(table))


def plan(disks: Sequence[Disk], chains: Sequence[Placed]) -> Work[Plan]:
    """What should change. Once it has, the next plan is empty, unless space was short."""
    if not chains:
        return Plan([], [], [])
    table = yield from _load(disks, chains, 1)
    stuck = yield from evacuate(table)
    yield from spread(table)
    if table.moved or (yield from is_uneven(table)):
        yield from settle(table)
    yield from grow(table)
    if len(table.members) > len(chains):
        yield from settle(table)
    return Plan((yield from steps(table)), (yield from new_chains(table)), stuck)


def _load(disks: Sequence[Disk], chains: Sequence[Placed], replicas: int) -> Work[Table]:
    topology = Topology(disks)
    yield
    table = Table(topology, max(replicas, max((len(chain.disks) for chain in chains), default=0)))
    yield from table.load(chains)
    return table
