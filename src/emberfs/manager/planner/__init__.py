"""Which disks hold which chains: pure, deterministic functions of the disks and the chains.

Their results are stored, so the method may change between releases.
"""

from emberfs.manager.planner.growth import CHAINS_PER_DISK
from emberfs.manager.planner.model import Disk, Placed, Plan, Step, Stuck
from emberfs.manager.planner.planning import lay_out, plan
from emberfs.manager.planner.work import Work, finish

__all__ = [
    "CHAINS_PER_DISK",
    "Disk",
    "Placed",
    "Plan",
    "Step",
    "Stuck",
    "Work",
    "finish",
    "lay_out",
    "plan",
]
