"""List and remove a large directory, and one a tenth its size; print the costs as Markdown.

Exits 1 unless time is linear, memory is flat, and `emberfs rm -r` returns within a second.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.driver import add_directory_flag, command, markdown, run_driver, say, work_directory
from benchmarks.nobody import NOBODY
from benchmarks.systems import Cluster
from benchmarks.warm import proc_bytes
from emberfs.bench.target import MIB
from emberfs.errors import SetupError

_BYTES_PER_ENTRY = 2000
_LONG_LISTED = 5000
_SAMPLED_EVERY = 1000
_MOST_GROWTH_BYTES = 16 * MIB
_MOST_SLOWDOWN = 2.0
_COLUMNS = ("Entries", "Listing, s", "CPU, s", "Mount, MiB", "Meta, MiB", "rm -r, s", "Its CPU, s")


@dataclass(slots=True)
class _Cost:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    """Of the mount and the meta server together."""
    mount_bytes: int = 0
    meta_bytes: int = 0


def _cpu_seconds(*pids: int) -> float:
    rows = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(row[11]) + int(row[12]) for row in rows) / os.sysconf("SC_CLK_TCK")


def _heap_bytes(pid: int) -> int:
    """Without mapped files: the embedded store's pages are the kernel's cache, not meta's."""
    return proc_bytes(Path(f"/proc/{pid}/status"), "RssAnon")


@contextmanager
def _measured(*pids: int) -> Iterator[_Cost]:
    cost, started, cpu_seconds = _Cost(), time.monotonic(), _cpu_seconds(*pids)
    yield cost
    cost.seconds, cost.cpu_seconds = time.monotonic() - started, _cpu_seconds(*pids) - cpu_seconds


def _fill(cluster: Cluster, name: str, entries: int) -> None:
    say(f"creating {entries:,} files")
    with cluster.connect() as fs:
        fs.makedirs(f"/{name}")
        fs.write_files((f"/{name}/sample-{number:09}.jpg", b"") for number in range(entries))


def _list(cluster: Cluster, name: str, entries: int, meta: int) -> _Cost:
    say(f"listing {entries:,} files")
    count = 0
    with cluster.mounted() as mount, _measured(mount, meta) as cost:
        for _ in os.scandir(cluster.mountpoint / name):
            count += 1
            if not count % _SAMPLED_EVERY:
                cost.mount_bytes = max(cost.mount_bytes, _heap_bytes(mount))
                cost.meta_bytes = max(cost.meta_bytes, _heap_bytes(meta))
    if count != entries:
        raise SetupError(f"the listing had {count:,} of {entries:,} entries; report this")
    return cost


def _list_long(cluster: Cluster, meta: int, *flags: str) -> list[str]:
    with cluster.mounted(*flags) as mount, _measured(mount, meta) as cost:
        command("ls", "-l", cwd=cluster.mountpoint / "long")
    return [" ".join(flags) or "default", f"{cost.seconds:.2f}", f"{cost.cpu_seconds:.2f}"]


def _remove(cluster: Cluster, name: str) -> tuple[float, float]:
    """Its seconds, and the command's CPU. Not as root, whose removals need no checks."""
    program = "benchmarks.nobody" if os.geteuid() == 0 else "emberfs"
    started, before = time.monotonic(), os.times()
    command(sys.executable, "-m", program, "rm", "-r", f"/{name}", env=cluster.env)
    return time.monotonic() - started, sum(os.times()[2:4]) - sum(before[2:4])


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.directory",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--entries", type=int, default=1_000_000, help="in the large directory")
    add_directory_flag(parser)
    flags = parser.parse_args()
    if flags.entries < 10 * _SAMPLED_EVERY:
        parser.error(f"--entries must be at least {10 * _SAMPLED_EVERY}")

    sizes = {"small": flags.entries // 10, "large": flags.entries}
    with (
        work_directory(flags.dir, flags.entries * _BYTES_PER_ENTRY) as directory,
        Cluster(directory).running() as cluster,
    ):
        [meta] = (each["pid"] for each in cluster.services() if each["role"] == "meta")
        _fill(cluster, "long", _LONG_LISTED)
        long = [_list_long(cluster, meta), _list_long(cluster, meta, "--cache-seconds=30")]
        costs = {}
        for name, entries in sizes.items():
            _fill(cluster, name, entries)
            costs[name] = _list(cluster, name, entries, meta)
        if os.geteuid() == 0:
            with cluster.mounted():
                for name in sizes:
                    os.chown(cluster.mountpoint / name, NOBODY, NOBODY)
        removals = [_remove(cluster, name) for name in sizes]

    rows = [
        [
            f"{entries:,}",
            *(f"{seconds:.2f}" for seconds in (cost.seconds, cost.cpu_seconds)),
            *(f"{size / MIB:.0f}" for size in (cost.mount_bytes, cost.meta_bytes)),
            *(f"{seconds:.2f}" for seconds in removal),
        ]
        for entries, cost, removal in zip(sizes.values(), costs.values(), removals, strict=True)
    ]
    small, large = costs.values()
    growth_bytes = max(large.mount_bytes - small.mount_bytes, large.meta_bytes - small.meta_bytes)
    goals = {
        "Time is linear": large.seconds <= 10 * _MOST_SLOWDOWN * small.seconds,
        "Memory is flat": growth_bytes <= _MOST_GROWTH_BYTES,
        "Removal returns within a second": all(seconds < 1 for seconds, _ in removals),
    }
    print(
        "Listing through a new mount, then `emberfs rm -r` by a user other than root, with the "
        "command's start. CPU is the mount's and meta's together; memory is the most RssAnon seen.",
        markdown(_COLUMNS, rows),
        markdown([f"`ls -l` of {_LONG_LISTED:,} files", "s", "CPU, s"], long),
        " ".join(f"{goal}: {'yes' if met else 'no'}." for goal, met in goals.items()),
        sep="\n\n",
    )
    return 0 if all(goals.values()) else 1


if __name__ == "__main__":
    run_driver(main)
