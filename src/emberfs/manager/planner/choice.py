"""The best of several disks for one more replica."""

import numpy as np

from emberfs.manager.planner.pairs import Pairs
from emberfs.manager.planner.topology import Floats, Ints

_SLACK = 1.0


def choose(pairs: Pairs, disks: Ints, levels: Floats, others: Ints, ceiling: float = np.inf) -> int:
    """Of the least loaded `disks`, the one that has least in common with `others`.

    `levels` are their loads, in replicas on a disk of the usual size. A disk that is ahead of the
    lowest by a little competes too, unless it is above `ceiling`.
    """
    lowest = levels.min()
    near = levels <= max(lowest, min(lowest + _SLACK, ceiling))
    disks = disks[near]
    cost = pairs.shared(others[:, None], disks).sum(axis=0) + levels[near] / 2
    return int(disks[cost.argmin()])
