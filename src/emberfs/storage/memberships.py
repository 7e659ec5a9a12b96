"""Which chains a disk is in and was in. It remembers them, and deletes those that it has left."""

import logging
from functools import partial

from emberfs.chunk import MAX_UPDATE_CHUNKS, chain_bounds
from emberfs.proto.manager_pb2 import Chain, Routing
from emberfs.proto.storage_pb2 import Change
from emberfs.storage.disk import DiskFullError
from emberfs.storage.engine import Step
from emberfs.storage.node import Node
from emberfs.storage.replica import Replica
from emberfs.storage.seals import seal, unseal

log = logging.getLogger(__name__)

_CHAIN = b"\xffchain"  # + id, 4 bytes, big-endian
_ROUTING_KEY = b"\xffrouting"


class Memberships:
    """What is stored here reaches the index no later than any update that follows it. So managers
    that were restored from a backup can learn the newest table that has had any effect."""

    def __init__(self, node: Node, replicas: dict[int, Replica]) -> None:
        disk = node.engine.disk
        rows = disk.scan(_CHAIN, _CHAIN + b"\xff", 1 << 30)
        # A damaged one is left to the chain's other disks, until the next table replaces it.
        chains = [Chain.FromString(body) for _, sealed in rows if (body := unseal(sealed))]
        self.chains = {chain.id: chain for chain in chains}
        self.routing_version = int.from_bytes(unseal(disk.get_many([_ROUTING_KEY])[0] or b""))
        self._node = node
        self._replicas = replicas
        self._deleting: set[int] = set()

    def store(self, routing: Routing) -> None:
        for chain in routing.chains:
            self._store(chain)
        if routing.version > self.routing_version:
            self.routing_version = routing.version
            self._node.engine.committer.set_lazily(_ROUTING_KEY, seal(routing.version.to_bytes(8)))

    def _store(self, chain: Chain) -> None:
        if chain.version > self.chains.get(chain.id, Chain()).version:
            self.chains[chain.id] = Chain.FromString(body := chain.SerializeToString())
            self._node.engine.committer.set_lazily(_CHAIN + chain.id.to_bytes(4), seal(body))

    def left(self) -> list[int]:
        table = self._node.table
        return [
            c for c in self._node.engine.chain_blocks if table.version and c not in table.routes
        ]

    def release(self, chain: Chain) -> None:
        """The manager's word that the chain does well without this disk."""
        outdated = chain.version < self.chains.get(chain.id, Chain()).version
        if outdated or chain.id in self._deleting or chain.id not in self.left():
            return
        self._store(chain)
        if chain.id not in self._replicas:
            self._replicas[chain.id] = Replica(self._node, chain.id)
        self._deleting.add(chain.id)
        self._node.tasks.spawn(self._delete(self._replicas[chain.id], chain.version))

    async def _delete(self, replica: Replica, version: int) -> None:
        try:
            while await replica.in_turn(partial(self._delete_some, replica.chain, version)):
                pass
        finally:
            self._deleting.remove(replica.chain)

    async def _delete_some(self, chain: int, version: int) -> bool:
        engine = self._node.engine
        # Once it has been taken back in, what is here belongs to the resync.
        if chain in self._node.table.routes or self.chains[chain].version != version:
            return False
        if rows := engine.scan(*chain_bounds(chain), MAX_UPDATE_CHUNKS):
            try:
                await engine.apply(chain, [Step(Change(key=key), record) for key, record in rows])
            except DiskFullError:  # Caught here, since any but an RpcError ends a turn's process.
                log.warning("no room to delete chain %d; it is tried again", chain)
                return False
        else:
            del engine.chain_blocks[chain]
            log.info("deleted its replica of chain %d, which has moved", chain)
        return bool(rows)
