"""The cores that a large host would need, worked out from the CPU time that was measured."""

from benchmarks.compare.record import Record, cpu_cost
from benchmarks.compare.rows import API, SPECS, Row
from benchmarks.driver import markdown
from benchmarks.growth.plan import Plan
from emberfs.bench.pattern import BLOCK_BYTES
from emberfs.errors import SetupError

_GIB = 1 << 30
_LINK_BYTES_PER_SECOND = 200e9 / 8
_DISKS = 16
# Assumed of each NVMe disk.
_DISK_BYTES_PER_SECOND = 6e9
_DISK_READS_PER_SECOND = 1e6
# 3FS reports 6.6 TiB/s from 180 hosts.
_HOST_BYTES_PER_SECOND = 6.6 * 1024 * _GIB / 180

_LOADS = (
    ("A 200 Gb/s link", Row.READ_WARM, _LINK_BYTES_PER_SECOND),
    ("A 200 Gb/s link", Row.READ_COLD, _LINK_BYTES_PER_SECOND),
    ("A 200 Gb/s link", Row.RANDOM_WARM, _LINK_BYTES_PER_SECOND),
    ("A 200 Gb/s link", Row.RANDOM_COLD, _LINK_BYTES_PER_SECOND),
    ("A host's share of 3FS's 6.6 TiB/s", Row.READ_COLD, _HOST_BYTES_PER_SECOND),
    (f"{_DISKS} NVMe disks", Row.READ_COLD, _DISKS * _DISK_BYTES_PER_SECOND),
    (f"{_DISKS} NVMe disks", Row.RANDOM_COLD, _DISKS * _DISK_READS_PER_SECOND * BLOCK_BYTES),
)


def measure(plan: Plan) -> str:
    if not plan.figures.exists():
        raise SetupError(f"there is no {plan.figures}; run `make bench` first, or pass --figures")
    return estimate(Record.load(plan.figures))


def estimate(record: Record) -> str:
    rows = []
    for load, row, bytes_per_second in _LOADS:
        if runs := record.best(row, API):
            client, servers = cpu_cost(runs, _GIB)
            gib = bytes_per_second / _GIB
            cores = (f"{gib * servers:.0f}", f"{gib * servers / _DISKS:.1f}", f"{gib * client:.0f}")
            rows.append(
                [load, SPECS[row].title, f"{gib:.1f}", f"{servers:.2f} / {client:.2f}", *cores]
            )
    if not rows:
        raise SetupError("the comparison has no read rows of the API; run `make bench` in full")
    header = ["To fill", "With", "GiB/s", "CPU s a GiB, servers / client", "Servers' cores"]
    return (
        "**An estimate on paper, not a measurement.** It multiplies the API's CPU time for each "
        f"GiB ({record.machine}) by the rate.\n\n"
        + markdown([*header, f"For each of {_DISKS} disks", "Clients' cores"], rows)
        + f"\n\nA disk is taken to give {_DISK_BYTES_PER_SECOND / 1e9:g} GB/s or "
        f"{_DISK_READS_PER_SECOND:,.0f} reads a second. It has one process, which can use little "
        "more than one core, so a row above 1 for each disk is out of reach however many cores "
        "there are. Network cards, RDMA, memory bandwidth and NUMA are left out."
    )
