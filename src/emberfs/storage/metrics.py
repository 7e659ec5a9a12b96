"""A storage service's metrics."""

from collections.abc import Iterable

from prometheus_client import Metric

from emberfs.chunk import BLOCK_BYTES
from emberfs.net.metrics import Monitor
from emberfs.net.rpc import Handlers
from emberfs.runtime.metrics import counter, gauge
from emberfs.storage.node import Node


class StorageMonitor(Monitor):
    def __init__(self, node: Node, handlers: Handlers) -> None:
        super().__init__(handlers)
        self._node = node

    async def collect(self) -> Iterable[Metric]:
        node, engine = self._node, self._node.engine
        capacity_bytes = engine.disk.capacity_blocks * BLOCK_BYTES
        used_bytes = engine.space.allocator.used_blocks * BLOCK_BYTES
        free_bytes = engine.space.writable_blocks() * BLOCK_BYTES
        return [
            gauge("disk_capacity_bytes", "The most that the disk stores.", capacity_bytes),
            gauge("disk_used_bytes", "What its chunks take.", used_bytes),
            gauge("disk_free_bytes", "What writes may still take.", free_bytes),
            gauge("disk_leased", "1 while it has a lease, and so may serve.", node.has_lease()),
            gauge("disk_stalled_seconds", "Age of its oldest write.", engine.stalled_seconds()),
            counter("disk_commits", "Commits of its index.", engine.committer.commits),
            counter("disk_resynced_bytes", "Copied to it to catch up.", node.resynced_bytes),
            counter("disk_repaired_chunks", "Damaged chunks replaced.", node.repaired_chunks),
        ]
