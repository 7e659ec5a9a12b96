"""What is measured, and what emberfs aims for."""

from dataclasses import dataclass
from enum import Enum, StrEnum

from benchmarks.systems import PEERS

API = "emberfs API"
MOUNT = "emberfs mount"
MACHINE = "Machine's limit"
RIVALS = tuple(PEERS.values())
# Only this peer has the data on every disk when fsync returns, as emberfs does.
DURABLE = ("GlusterFS",)


class Phase(Enum):
    """In running order, so that no more is locked in memory than the warm rows need."""

    SMALL = "small files"
    WARM = "warm reads"
    COLD = "cold reads"
    CREATE = "creates"
    WRITE = "writes"


class Row(StrEnum):
    READ_WARM = "read-warm"
    RANDOM_WARM = "random-warm"
    RANDOM_128K = "random-128k"
    LATENCY = "latency"
    READ_COLD = "read-cold"
    RANDOM_COLD = "random-cold"
    WRITE = "write"
    APPEND = "append"
    OVERWRITE = "overwrite"
    SMALL_READ = "small-read"
    SMALL_READ_ONE = "small-read-1"
    STAT = "stat"
    STAT_ONE = "stat-1"
    CREATE = "create"
    CREATE_ONE = "create-1"


@dataclass(frozen=True)
class Spec:
    title: str
    unit: str
    phase: Phase


@dataclass(frozen=True)
class Target:
    row: Row
    system: str
    times: float
    against: tuple[str, ...] = RIVALS


MIB_A_SECOND = "MiB/s"
MICROSECONDS = "µs"

SPECS = {
    Row.READ_WARM: Spec("Sequential read, warm", MIB_A_SECOND, Phase.WARM),
    Row.RANDOM_WARM: Spec("Random 4 KiB reads, warm", "reads/s", Phase.WARM),
    Row.RANDOM_128K: Spec("Random 128 KiB reads, warm", MIB_A_SECOND, Phase.WARM),
    Row.LATENCY: Spec("4 KiB read latency, 1 job", MICROSECONDS, Phase.WARM),
    Row.READ_COLD: Spec("Sequential read, cold", MIB_A_SECOND, Phase.COLD),
    Row.RANDOM_COLD: Spec("Random 4 KiB reads, cold", "reads/s", Phase.COLD),
    Row.WRITE: Spec("Sequential write, durable", MIB_A_SECOND, Phase.WRITE),
    Row.APPEND: Spec("4 KiB append and fsync", MICROSECONDS, Phase.WRITE),
    Row.OVERWRITE: Spec("4 KiB overwrite and fsync", MICROSECONDS, Phase.WRITE),
    Row.SMALL_READ: Spec("4 KiB files: open and read", "files/s", Phase.SMALL),
    Row.SMALL_READ_ONE: Spec("4 KiB files: open and read, 1 job", "files/s", Phase.SMALL),
    Row.STAT: Spec("4 KiB files: stat", "files/s", Phase.SMALL),
    Row.STAT_ONE: Spec("4 KiB files: stat, 1 job", "files/s", Phase.SMALL),
    Row.CREATE: Spec("4 KiB files: create, durable", "files/s", Phase.CREATE),
    Row.CREATE_ONE: Spec("4 KiB files: create, durable, 1 job", "files/s", Phase.CREATE),
}

LIMITS = {
    Row.RANDOM_COLD: "local io_uring",
    Row.READ_WARM: "loopback sendfile",
    Row.WRITE: "a third of the disk",
}

TARGETS = (
    Target(Row.RANDOM_WARM, API, 15),
    Target(Row.RANDOM_COLD, API, 6),
    Target(Row.READ_WARM, API, 2.5),
    Target(Row.WRITE, API, 1.1, DURABLE),
    Target(Row.SMALL_READ, API, 10),
    Target(Row.CREATE, API, 10),
    Target(Row.READ_WARM, MOUNT, 1.5),
    Target(Row.READ_COLD, MOUNT, 1.5),
    Target(Row.RANDOM_WARM, MOUNT, 1.5),
    Target(Row.RANDOM_128K, MOUNT, 1.5),
    Target(Row.LATENCY, MOUNT, 1),
    Target(Row.WRITE, MOUNT, 1.1, DURABLE),
    Target(Row.SMALL_READ, MOUNT, 1),
    Target(Row.SMALL_READ_ONE, MOUNT, 1),
    Target(Row.STAT, MOUNT, 1),
    Target(Row.STAT_ONE, MOUNT, 1),
    Target(Row.CREATE, MOUNT, 1, DURABLE),
    Target(Row.CREATE_ONE, MOUNT, 1, DURABLE),
    Target(Row.APPEND, MOUNT, 1, DURABLE),
    Target(Row.OVERWRITE, MOUNT, 1, DURABLE),
    Target(Row.RANDOM_COLD, API, 0.6, (MACHINE,)),
    Target(Row.READ_WARM, API, 0.75, (MACHINE,)),
    Target(Row.WRITE, API, 0.85, (MACHINE,)),
    Target(Row.WRITE, MOUNT, 0.85, (MACHINE,)),
)
