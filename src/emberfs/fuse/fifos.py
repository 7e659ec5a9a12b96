"""Attributes for FIFOs that are removed while they are open.

The kernel opens a FIFO without telling us, so no session holds it, and the collector takes it.
"""

import stat
from collections import OrderedDict

from emberfs.proto.meta_pb2 import Inode

MAX_FIFOS = 4096


class Fifos:
    def __init__(self) -> None:
        self._unlinked: OrderedDict[int, Inode] = OrderedDict()

    def note(self, inode: Inode) -> None:
        """For each inode that the kernel is told of."""
        if not stat.S_ISFIFO(inode.mode):
            return
        copy = self._unlinked[inode.id] = Inode()
        copy.CopyFrom(inode)
        copy.links = 0
        self._unlinked.move_to_end(inode.id)
        if len(self._unlinked) > MAX_FIFOS:
            self._unlinked.popitem(last=False)

    def removed(self, inode_id: int) -> Inode | None:
        """How an inode that is gone last looked, if it was a FIFO."""
        return self._unlinked.get(inode_id)
