"""One version of the routing table, indexed for look-ups."""

from dataclasses import dataclass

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

    @classmethod
    def of(cls, chain: Chain) -> "Route":
        serving = tuple(r.disk for r in chain.replicas if r.state == SERVING)
        syncing = next((r.disk for r in chain.replicas if r.state == SYNCING), None)
        may_commit = len(serving) >= chain.quorum or all(
            replica.ahead == (replica.state == SERVING) for replica in chain.replicas
        )
        keepers = tuple(r.disk for r in chain.replicas if r.keeper)
        return cls(chain.id, chain.version, serving, syncing, chain.quorum, may_commit, keepers)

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
    def __init__(self, routing: Routing) -> None:
        self.routing = routing
        self.version = routing.version
        self.routes = {chain.id: Route.of(chain) for chain in routing.chains}
        self.addresses = dict(routing.disk_addresses)
