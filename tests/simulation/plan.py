"""What a seed decides before anything runs: the cluster's shape, the workload and the faults."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from emberfs.manager import leader, leadership, mover, restoring
from emberfs.manager import service as manager_service
from emberfs.manager.planner import growth, planning
from emberfs.meta import lock_watcher
from emberfs.storage import head, heartbeat, link, resync, scrub, space

OPERATIONS = {
    "overwrite": 6,
    "read": 8,
    "append": 3,
    "tail": 2,
    "truncate": 2,
    "punch": 1,
    "stat": 1,
    "create": 2,
    "visit": 2,
    "rename": 2,
    "remove": 1,
    "list": 1,
    "count": 3,
}
FAULTS = {
    "kill": 5,
    "pause": 4,
    "power_cut": 2,
    "blackout": 2,
    "isolate": 3,
    "cut_link": 3,
    "split": 1,
    "bad_network": 4,
    "kv_outage": 1,
    "bad_kv": 2,
    "stall_disk": 1,
    "fill_disk": 2,
    "fail_sync": 1,
    "rot": 3,
    "wipe": 2,
}
RESHAPES = {"join": 5, "drain": 5, "lose": 2, "hold": 1, "restore": 1}
VICTIMS = {"storage": 6, "manager": 2, "meta": 2, "client": 2}


@dataclass(frozen=True, slots=True)
class Plan:
    disks: int
    replicas: int
    quorum: int
    managers: int
    metas: int
    clients: int
    lease_seconds: float
    session_seconds: float
    timeout_seconds: float
    """Of the clients."""
    capacity_blocks: int
    chunk_bytes: int
    stripe: int
    files: int
    """That all clients overwrite and truncate."""
    network_seconds: float
    disk_seconds: float
    kv_seconds: float
    strikes: int
    """How many faults begin."""
    long_faults: float
    """The share of them that outlast a lease."""
    duplicates: float
    """The share of requests that arrive once more, later, even while the network is well."""
    probing: float
    """The share of changes that the Probe watches."""
    reshapings: int
    """How many times the Operator acts."""
    heal_after_seconds: float
    move_bytes_per_second: int
    reshapes: Mapping[str, int]
    operations: Mapping[str, int]
    faults: Mapping[str, int]
    victims: Mapping[str, int]
    limits: list = field(repr=False)
    """Module, name and value of the production constants that are set lower for this run."""

    @classmethod
    def draw(cls, random):
        disks, replicas, quorum = random.choices(
            [(3, 3, 2), (4, 3, 2), (5, 3, 2), (3, 2, 2), (3, 3, 1), (3, 3, 3), (2, 1, 1)],
            [20, 6, 1, 2, 1, 1, 1],
        )[0]
        lease_seconds = random.choice((2.0, 2.0, 2.0, 3.0))
        return cls(
            disks=disks,
            replicas=replicas,
            quorum=quorum,
            managers=random.choice((2, 2, 2, 2, 2, 3, 1)),
            metas=random.choice((2, 2, 2, 3, 1)),
            clients=random.choice((2, 2, 3)),
            lease_seconds=lease_seconds,
            session_seconds=lease_seconds * random.choice((1, 1.5, 2)),
            timeout_seconds=random.choice((1.5, 5, 30)),
            capacity_blocks=random.choice((4096, 4096, 4096, 32)),
            chunk_bytes=random.choice((4096, 8192, 16384)),
            stripe=random.randint(1, min(disks, 3)),
            files=random.randint(1, 2),
            network_seconds=random.choice((0.0002, 0.001, 0.004)),
            disk_seconds=random.choice((0.0002, 0.002, 0.01)),
            kv_seconds=random.choice((0.0005, 0.003)),
            strikes=random.randint(2, 5),
            long_faults=random.choice((0.25, 0.5)),
            duplicates=random.choice((0, 0, 0.15)),
            probing=random.choice((0.1, 0.1, 0.4)),
            reshapings=random.choice((0, 0, 2, 3, 4)),
            heal_after_seconds=lease_seconds * random.choice((0.01, 0.3, 2)),
            move_bytes_per_second=random.choice((8 << 10, 64 << 10, 0)),
            reshapes=RESHAPES,
            operations=_some(random, OPERATIONS, 0.75) | {"overwrite": 6, "read": 8},
            faults=_some(random, FAULTS, 0.4),
            victims=_some(random, VICTIMS, 0.7) | {"storage": 6},
            limits=_limits(random, lease_seconds),
        )


def _some(random, weights, share):
    """Leaving kinds out lets the others meet each other more often."""
    return {kind: weight for kind, weight in weights.items() if random.random() < share} or weights


def _limits(random, lease_seconds):
    """Small limits bring paging and time-outs within reach of a run that is small and short."""
    stuck_seconds = lease_seconds * random.choice((0.3, 3))
    limits = [
        (growth, "CHAINS_PER_DISK", 1),
        (planning, "CHAINS_PER_DISK", 1),
        (space, "MIN_RESERVE_BLOCKS", 8),
        (space, "DISCARD_BLOCKS", random.choice((1, 16))),
        (link, "STUCK_SECONDS", stuck_seconds),
        (link, "ATTEMPT_SECONDS", stuck_seconds / 3),
        (heartbeat, "STALLED_SECONDS", lease_seconds * random.choice((0.2, 2))),
        (leader, "REST_LEASES", 0.5),
        (mover, "QUIET_LEASES", 0),
        (mover, "SHUNNED_LEASES", 1),
        (mover, "MOVES_PER_DISK", random.choice((1, 4))),
        (restoring, "PATIENCE_LEASES", 2),
        (leader, "TIGHT_BYTES", random.choice((1 << 20, 1 << 20, 8 << 30))),
        (resync, "STEP_BYTES", random.choice((1, 4 << 20))),
        (resync, "MAX_UPDATE_CHUNKS", random.choice((2, 1024))),
        (head, "MAX_UPDATE_CHUNKS", random.choice((2, 1024))),
        (scrub, "FIRST_PASS_SECONDS", random.choice((lease_seconds, 600))),
    ]
    if random.random() < 0.97:
        # Idle heartbeats would otherwise be most of the cost.
        limits.append((heartbeat, "BEATS_PER_LEASE", 4))
        limits.append((lock_watcher, "LONGEST_PAUSE_SECONDS", 0.3))
        limits.append((lock_watcher, "FIRST_PAUSE_SECONDS", 0.02))
        limits += [(m, "RENEWALS_PER_LEASE", 4) for m in (leader, leadership, manager_service)]
        limits.append((manager_service, "MISSED_RENEWALS", 1.5))
    return limits
