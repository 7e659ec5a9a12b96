"""What a load changes, so that the cluster is safe on disks that are newer than the dump.

A counter that names something outside the store must pass every value that was used since the
dump, also by a cluster that an earlier load started. Only the clock knows of those, so each counter
is set by the time, at a rate that no cluster uses it up at.
"""

from dataclasses import dataclass

from emberfs.kv.interface import Transaction, decode_counter, encode_counter
from emberfs.manager.leadership import read_leader
from emberfs.manager.state import CLUSTER_KEY, FENCE_KEY, LEADER_KEY, SERVICE_KEYS
from emberfs.meta import keys
from emberfs.proto.common_pb2 import Fence
from emberfs.proto.manager_pb2 import ClusterRecord

_ID_TICK_NS = 1000
"""Keeps inode numbers below 2**53, where JSON's readers hold them exactly."""
_ID_MARGIN = 1 << 20
_ROUTING_MARGIN = 1 << 32


@dataclass(frozen=True, slots=True)
class Renewal:
    created_ns: int
    now_ns: int
    store: int
    """A new identity, so that the new managers refuse a meta server on the old store."""
    networked: bool

    async def renew_meta(self, kv: Transaction) -> Fence:
        """Returns the fence that ends every earlier session."""
        counters = keys.NEXT_INODE, keys.NEXT_SESSION, keys.FENCE_VERSION
        inode, session, fence = (
            self._skip(decode_counter(stored), _ID_MARGIN, _ID_TICK_NS)
            for stored in await kv.get_many(counters)
        )
        for key, value in {
            keys.NEXT_INODE: inode,
            keys.DUMPED_BELOW: inode,
            keys.NEXT_SESSION: session,
            keys.FENCE_VERSION: fence,
            keys.SESSION_COUNT: 0,
            keys.STORE: self.store,
        }.items():
            kv.set(key, encode_counter(value))
        kv.set(keys.UNCHECKED, keys.INODES[0])
        return Fence(version=fence, horizon=session)

    async def renew_managers(self, kv: Transaction, fence: Fence) -> None:
        cluster = ClusterRecord.FromString(await kv.get(CLUSTER_KEY) or b"")
        cluster.routing_version = self._skip(cluster.routing_version, _ROUTING_MARGIN, 1)
        cluster.meta_store = self.store
        cluster.restored = True
        if not self.networked:
            cluster.token_digest = b""
        kv.set(CLUSTER_KEY, cluster.SerializeToString())
        kv.set(FENCE_KEY, fence.SerializeToString())
        # The record stays, since it says how long the old leader's leases may last.
        leader = await read_leader(kv)
        leader.address = ""
        kv.set(LEADER_KEY, leader.SerializeToString())
        kv.clear_range(*SERVICE_KEYS)

    def _skip(self, stored: int, margin: int, tick_ns: int) -> int:
        age_ns = self.now_ns - self.created_ns
        return max(self.now_ns // tick_ns, stored + margin + age_ns // tick_ns)
