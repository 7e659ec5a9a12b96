"""Run the dataloader and checkpoints on emberfs, and the same jobs on each peer's mount.

Needs root, PyTorch, and what benchmarks/peer needs. Prints Markdown; progress goes to standard
error.
"""

import argparse
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from benchmarks.driver import add_directory_flag, run_driver, say, work_directory
from benchmarks.results import Results
from benchmarks.systems import COPIES, PEERS, Cluster, Peer
from benchmarks.warm import WarmFiles, require_memory
from emberfs.bench.applications import make_job
from emberfs.bench.settings import Settings, Workload
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Measurement
from emberfs.cli.text import parse_size
from emberfs.errors import SetupError

OURS = "emberfs"


def _visit(
    system: str, directory: Path, jobs: Mapping[Workload, Settings]
) -> Iterator[Measurement]:
    """A new instance each time: together, and with what they have yet to delete, the systems
    would not fit in memory."""
    with ExitStack() as stack:
        server: Cluster | Peer
        if system == OURS:
            server = cluster = stack.enter_context(Cluster(directory).running())
            client, root = stack.enter_context(cluster.connect()), PurePosixPath("/")
        else:
            server = stack.enter_context(Peer(system, directory / "peer").running())
            client, root = None, PurePosixPath(server.mountpoint)
        warm = WarmFiles()
        stack.callback(warm.release)
        for workload, settings in jobs.items():
            (client or os).mkdir(root / workload)
            job = make_job(workload, client, root / workload, settings)
            job.prepare()
            for step in job.steps():
                # What the last step left unsynced must not be written on this one's clock.
                os.sync()
                warm.hold(server.data_directories)
                yield from step()
                warm.release()
        if client:
            cluster.services()


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.applications",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--dataset-size", default="256MiB", help="of each dataset")
    add("--checkpoint-size", default="2GiB", help="of the checkpoint")
    add("--rounds", type=int, default=3, help="how often each figure is taken")
    add("--seconds", type=float, default=2.0, help="of each run of a dataloader")
    add("--only", choices=("loader", "checkpoint"), help="run just this job")
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="which to run")
    add_directory_flag(parser)
    return parser.parse_args()


def main() -> int:
    flags = _parse()
    sizes = {Workload.LOADER: flags.dataset_size, Workload.CHECKPOINT: flags.checkpoint_size}
    jobs = {
        workload: Settings(parse_size(size), flags.seconds)
        for workload, size in sizes.items()
        if flags.only in (None, workload)
    }
    if not 1 <= flags.rounds <= 100:
        raise SetupError(f"--rounds {flags.rounds} is out of range; give 1 to 100")
    if os.geteuid() != 0:
        raise SetupError("the peers need root; run this with sudo")
    # Besides the servers' copies: a job's own two, and a mount's cache.
    needed_bytes = (COPIES + 3) * sum(settings.size_bytes for settings in jobs.values())
    require_memory(needed_bytes)

    systems, results = [OURS, *dict.fromkeys(flags.peers)], Results()
    for number in range(flags.rounds):
        first = number % len(systems)
        for system in systems[first:] + systems[:first]:
            name = PEERS.get(system, system)
            with work_directory(flags.dir, needed_bytes) as directory:
                for result in _visit(system, directory, jobs):
                    results.add(name, result)
                    say(f"{name}: {result.name} {result.rate:,.0f} {result.unit} ({result.method})")

    peers = [PEERS[system] for system in systems[1:]]
    amounts = ", ".join(f"{job} {each.size_bytes // MIB:,} MiB" for job, each in jobs.items())
    print(
        f"{os.cpu_count()} cores, Linux {platform.release()}; {COPIES} copies; {amounts}. "
        f"Each cell is the median (lowest to highest) of {flags.rounds} rounds, "
        "by that system's best method.",
        results.summary([OURS], peers),
        results.goals(OURS, peers),
        results.methods(),
        sep="\n\n",
        flush=True,
    )
    return 0


if __name__ == "__main__":
    run_driver(main)
