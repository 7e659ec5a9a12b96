"""One version of the routing table, indexed for look-ups."""

from dataclasses import dataclass

from emberfs.errors import InvariantError
from emberfs.proto.chains import replica_count
from emberfs.proto.manager_pb2 import SERVING, SYNCING, Chain, Routing


@dataclass(frozen=True, slots=True)
class Route:
    """A chain as its users see it."""

    chain: int
    version: int
    serving: tuple[int, ...]
    """Disks, from head to tail."""
    syncing: int | None
    quorum: int
    may_commit: bool
    """Whether readers may see a new update: no replica that lacks it could restart the chain."""
    keepers: tuple[int, ...] = ()
    """The disks that have everything that was acknowledged, whether or not they serve."""
    replicas: int = 1
    """How many it is meant to have."""
    moving: bool = False
    """Whether one of its replicas will be deleted once another has synced."""

    @classmethod
    def of(cls, chain: Chain) -> "Route":
        serving = tuple(r.disk for r in chain.replicas if r.state == SERVING)
        syncing = next((r.disk for r in chain.replicas if r.state == SYNCING), None)
        may_commit = len(serving) >= chain.quorum or all(
            replica.ahead == (replica.state == SERVING) for replica in chain.replicas
        )
        keepers = tuple(r.disk for r in chain.replicas if r.keeper)
        shape = keepers, replica_count(chain), chain.HasField("move")
        return cls(chain.id, chain.version, serving, syncing, chain.quorum, may_commit, *shape)

    @property
    def whole(self) -> bool:
        return len(self.serving) >= self.replicas

    @property
    def writable(self) -> bool:
        return len(self.serving) >= self.quorum

    @property
    def members(self) -> tuple[int, ...]:
        """The disks that an update passes through, in order."""
        return self.serving if self.syncing is None else (*self.serving, self.syncing)

    def shortage(self) -> str:
        return (
            f"chain {self.chain} has {len(self.serving)} serving replicas and needs "
            f"{self.quorum} to write; see `emberfs status`"
        )


class Table:
    def __init__(self, routing: Routing, base: "Table | None" = None) -> None:
        """A routing that holds only changes needs the table that they build on, or a later one."""
        self.version = routing.version
        self.meta_addresses = tuple(routing.meta_addresses)
        self.default_replicas = routing.default_replicas
        self.routes = {chain.id: Route.of(chain) for chain in routing.chains}
        self.addresses = dict(routing.disk_addresses)
        self._chains = {chain.id: chain for chain in routing.chains}
        self._routing = None if routing.base_version else routing
        if routing.base_version:
            if not base or base.version < routing.base_version:
                raise InvariantError("changes to a routing table that is not at hand")
            self.routes = base.routes | self.routes
            self.addresses = base.addresses | self.addresses
            self._chains = base._chains | self._chains

    @property
    def routing(self) -> Routing:
        if self._routing is None:
            self._routing = Routing(
                version=self.version,
                chains=self._chains.values(),
                disk_addresses=self.addresses,
                meta_addresses=self.meta_addresses,
                default_replicas=self.default_replicas,
            )
        return self._routing
