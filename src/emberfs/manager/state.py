"""What the managers keep in the KV, and its keys."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from google.protobuf.message import Message

from emberfs.errors import SetupError
from emberfs.kv.interface import MAX_RANGE_ROWS, Transaction, prefix_range
from emberfs.proto.common_pb2 import Fence
from emberfs.proto.manager_pb2 import (
    SERVING,
    Chain,
    ClusterRecord,
    DiskRecord,
    Service,
    TokenRecord,
)

FORMAT = 1
MAX_EDIT_CHAINS = 32_768
"""Well within the 10 MB of one transaction."""

LEADER_KEY = b"M/leader"
CLUSTER_KEY = b"M/cluster"
FENCE_KEY = b"M/fence"
_CHAIN = b"M/chain/"  # + id, 4 bytes, big-endian
_DISK = b"M/disk/"  # + id, 8 bytes, big-endian
_SERVICE = b"M/service/"  # + role, 1 byte, + name
_TOKEN = b"M/token/"  # + id, 8 bytes, big-endian

ALL_KEYS = prefix_range(b"M")
SERVICE_KEYS = prefix_range(_SERVICE)

KeyT = TypeVar("KeyT")
MessageT = TypeVar("MessageT", bound=Message)
ServiceKey = tuple[int, str]
"""Role and name."""


@dataclass(slots=True)
class Edit:
    chains: list[Chain] = field(default_factory=list)
    disks: dict[int, DiskRecord | None] = field(default_factory=dict)
    services: dict[ServiceKey, Service | None] = field(default_factory=dict)
    tokens: dict[int, TokenRecord | None] = field(default_factory=dict)
    fence: Fence | None = None
    reroutes: bool = False
    """Changes an address, so the routing table gets a new version as it does for a chain."""
    restored: bool | None = None
    least_routing_version: int = 0

    def __bool__(self) -> bool:
        return self != Edit()


@dataclass(slots=True)
class State:
    cluster: ClusterRecord
    fence: Fence
    chains: dict[int, Chain]
    disks: dict[int, DiskRecord]
    services: dict[ServiceKey, Service]
    """Meta servers and managers."""
    tokens: dict[int, TokenRecord]
    chains_of: defaultdict[int, dict[int, None]] = field(init=False)
    """By disk. This and the next spare a large cluster's leader from walking every chain."""
    unsettled: dict[int, None] = field(init=False)
    """Chains with a move, or with a replica that does not serve."""

    def __post_init__(self) -> None:
        self.chains_of, self.unsettled = defaultdict(dict), {}
        for chain in self.chains.values():
            self._index(chain)

    def _index(self, chain: Chain) -> None:
        for replica in chain.replicas:
            self.chains_of[replica.disk][chain.id] = None
        if chain.HasField("move") or any(r.state != SERVING for r in chain.replicas):
            self.unsettled[chain.id] = None
        else:
            self.unsettled.pop(chain.id, None)

    def chains_on(self, disk: int) -> list[Chain]:
        return [self.chains[chain] for chain in self.chains_of.get(disk, ())]

    @classmethod
    async def load(cls, txn: Transaction, if_new: ClusterRecord) -> "State":
        stored, fence = await txn.get_many([CLUSTER_KEY, FENCE_KEY])
        cluster = if_new if stored is None else ClusterRecord.FromString(stored)
        if cluster.format > FORMAT:
            raise SetupError(
                f"the managers' data has format {cluster.format}, and this release reads up to "
                f"{FORMAT}; upgrade emberfs"
            )
        if stored is None or cluster.token_digest != if_new.token_digest:
            cluster.token_digest = if_new.token_digest
            txn.set(CLUSTER_KEY, cluster.SerializeToString())
        return cls(
            cluster,
            Fence.FromString(fence or b""),
            {chain.id: chain for chain in await _read_all(txn, _CHAIN, Chain)},
            {disk.service.disk: disk for disk in await _read_all(txn, _DISK, DiskRecord)},
            {(s.role, s.name): s for s in await _read_all(txn, _SERVICE, Service)},
            {t.identity.token: t for t in await _read_all(txn, _TOKEN, TokenRecord)},
        )

    def store(self, txn: Transaction, edit: Edit) -> None:
        rows: dict[bytes, Message | None] = {CLUSTER_KEY: self._cluster_after(edit)}
        rows |= {_CHAIN + chain.id.to_bytes(4): chain for chain in edit.chains}
        rows |= {_DISK + disk.to_bytes(8): record for disk, record in edit.disks.items()}
        rows |= {_TOKEN + token.to_bytes(8): record for token, record in edit.tokens.items()}
        for (role, name), service in edit.services.items():
            rows[_SERVICE + bytes([role]) + name.encode()] = service
        if edit.fence is not None:
            rows[FENCE_KEY] = edit.fence
        for key, message in rows.items():
            if message is None:
                txn.clear(key)
            else:
                txn.set(key, message.SerializeToString())

    def apply(self, edit: Edit) -> None:
        self.cluster = self._cluster_after(edit)
        for chain in edit.chains:
            for replica in self.chains.get(chain.id, Chain()).replicas:
                del self.chains_of[replica.disk][chain.id]
            self.chains[chain.id] = chain
            self._index(chain)
        if edit.fence is not None:
            self.fence = edit.fence
        _update(self.disks, edit.disks)
        _update(self.services, edit.services)
        _update(self.tokens, edit.tokens)

    def _cluster_after(self, edit: Edit) -> ClusterRecord:
        cluster = ClusterRecord()
        cluster.CopyFrom(self.cluster)
        if edit.chains or edit.reroutes:
            cluster.routing_version = max(cluster.routing_version + 1, edit.least_routing_version)
        if edit.restored is not None:
            cluster.restored = edit.restored
        for service in edit.services.values():
            if service and not cluster.meta_store:
                cluster.meta_store = service.store
        return cluster


def _update(rows: dict[KeyT, MessageT], changes: Mapping[KeyT, MessageT | None]) -> None:
    for key, message in changes.items():
        if message is None:
            rows.pop(key, None)
        else:
            rows[key] = message


async def read_cluster(txn: Transaction) -> ClusterRecord:
    """Its id is empty if the store is. Every edit rewrites it, so this read does not conflict."""
    return ClusterRecord.FromString(await txn.get(CLUSTER_KEY, snapshot=True) or b"")


async def _read_all(txn: Transaction, prefix: bytes, kind: type[MessageT]) -> list[MessageT]:
    begin, end = prefix_range(prefix)
    messages = []
    while True:
        rows = await txn.range(begin, end)
        messages += [kind.FromString(value) for _, value in rows]
        if len(rows) < MAX_RANGE_ROWS:
            return messages
        begin = rows[-1][0] + b"\0"
