"""What an operator may set on a manager."""

from dataclasses import dataclass

from emberfs.chunk import MAX_REPLICAS
from emberfs.errors import SetupError


@dataclass(frozen=True, slots=True)
class ManagerSettings:
    replicas: int = 3
    """Of the default layout. It is stored when the cluster is first started."""
    disks: int = 0
    """How many to wait for before laying out the first chains; at least `replicas`."""
    quorum: int = 0
    """The fewest replicas with which new chains acknowledge a write; 0 is a majority."""
    lease_seconds: float = 5.0
    cluster_id: str = ""
    """If given, the store must already hold this cluster."""
    token_digest: bytes = b""
    """Tells this cluster from another in a database that both can reach."""
    heal_after_seconds: float = 900.0
    """How long a disk is down before its replicas are rebuilt elsewhere."""
    move_bytes_per_second: int = 200 << 20
    """What one disk may send for chains that lack no replica. 0 is no limit."""

    def __post_init__(self) -> None:
        if not 1 <= self.replicas <= MAX_REPLICAS:
            raise SetupError(f"{self.replicas} replicas are not possible; use 1 to {MAX_REPLICAS}")
        if not 0 <= self.quorum <= self.replicas:
            raise SetupError(
                f"a quorum of {self.quorum} is not possible with {self.replicas} replicas; "
                f"use 1 to {self.replicas}"
            )
        if not 1 <= self.lease_seconds <= 600:
            raise SetupError(f"a lease of {self.lease_seconds} s is not possible; use 1 to 600")

    def quorum_of(self, replicas: int) -> int:
        return min(self.quorum, replicas) or replicas // 2 + 1
