"""Stream a large file in and out of emberfs; print every process's peak memory as Markdown.

Exits 1 if a process reaches the limit.
"""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from benchmarks.driver import add_directory_flag, markdown, run_driver, say, work_directory
from benchmarks.systems import COPIES, Cluster
from benchmarks.warm import proc_bytes
from emberfs.bench.api import ApiTarget
from emberfs.bench.directory import DirectoryTarget
from emberfs.bench.settings import Settings
from emberfs.bench.target import MIB, Target
from emberfs.bench.workloads import Sample, Workloads
from emberfs.cli.text import parse_size
from emberfs.errors import SetupError

_WAYS = ("api", "mount")


def _stream(way: str, parent: Path, settings: Settings) -> tuple[list[str], dict[str, int]]:
    """The rates, and each process's peak. A new cluster for each way keeps their peaks apart."""
    with ExitStack() as stack:
        directory = stack.enter_context(work_directory(parent, COPIES * settings.size_bytes))
        cluster = stack.enter_context(Cluster(directory).running())
        services = _services(cluster)
        target: Target
        if way == "api":
            client = os.getpid()
            target, root = ApiTarget(stack.enter_context(cluster.connect())), PurePosixPath("/")
        else:
            client = stack.enter_context(cluster.mounted())
            target, root = DirectoryTarget(), PurePosixPath(cluster.mountpoint)

        workloads = Workloads(target, settings)
        sample = Sample.new(root / "large", settings.size_bytes)
        say(f"{way}: writing {settings.size_bytes // MIB:,} MiB")
        written = workloads.write(sample)
        say(f"{way}: reading it back")
        read = workloads.read(sample, target.read_modes(sample.path)[0])

        if _services(cluster) != services:
            raise SetupError("a service died, and its peak with it; check the machine's memory")
        processes = {"client": client, **services, "supervisor": _parent(services["meta 1"])}
        peaks = {
            name: proc_bytes(Path(f"/proc/{pid}/status"), "VmHWM")
            for name, pid in processes.items()
        }
    return [f"{written.rate:,.0f}", f"{read.rate:,.0f}"], peaks


def _services(cluster: Cluster) -> dict[str, int]:
    services = cluster.services()
    return {
        f"{role} {number}": pid
        for role in ("manager", "meta", "storage")
        for number, pid in enumerate(sorted(s["pid"] for s in services if s["role"] == role), 1)
    }


def _parent(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.memory",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--size", default="10GiB", help="of the file")
    parser.add_argument("--limit", default="300MiB", help="for each process")
    parser.add_argument("--through", nargs="+", choices=_WAYS, default=_WAYS, help="which ways")
    add_directory_flag(parser)
    flags = parser.parse_args()
    settings, limit_bytes = Settings(parse_size(flags.size)), parse_size(flags.limit)

    ways = [way for way in _WAYS if way in flags.through]
    rates, peaks = zip(*(_stream(way, flags.dir, settings) for way in ways), strict=True)
    rows = [[f"{name}, MiB", *(f"{each[name] / MIB:.0f}" for each in peaks)] for name in peaks[0]]
    for column, title in enumerate(("written, MiB/s", "read, MiB/s")):
        rows.append([title, *(each[column] for each in rates)])
    highest = max(max(each.values()) for each in peaks)
    print(
        f"Peak resident memory (VmHWM) while {settings.size_bytes // MIB:,} MiB go in and come out "
        "verified. The client is the whole Python program for the API, and the mount's process "
        "for the mount.",
        markdown(["", *ways], rows),
        f"Highest: {highest / MIB:.0f} MiB, {'under' if highest < limit_bytes else 'over'} "
        f"the limit of {limit_bytes / MIB:g} MiB.",
        sep="\n\n",
    )
    return 0 if highest < limit_bytes else 1


if __name__ == "__main__":
    run_driver(main)
