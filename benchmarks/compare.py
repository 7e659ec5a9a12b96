"""Measure emberfs beside MooseFS, GlusterFS and SeaweedFS, in one run; print Markdown.

Needs root, fio, and what benchmarks/peer needs. Progress goes to standard error.
"""

import argparse
import os
import platform
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from benchmarks import fio
from benchmarks.driver import add_directory_flag, run_driver, say, work_directory
from benchmarks.results import Results
from benchmarks.systems import COPIES, PEERS, Cluster, Peer
from benchmarks.warm import WarmFiles, require_memory
from emberfs.bench.api import ApiTarget
from emberfs.bench.directory import DirectoryTarget
from emberfs.bench.pattern import BLOCK_BYTES
from emberfs.bench.settings import Settings
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Measurement, Sample, Workloads
from emberfs.cli.text import parse_size
from emberfs.errors import SetupError

API = "emberfs API"
MOUNT = "emberfs mount"


@dataclass(frozen=True)
class Entrant:
    name: str
    workloads: Workloads
    root: PurePosixPath
    large: Sample
    is_peer: bool = False

    def sample(self, label: str, size_bytes: int) -> Sample:
        # The API and the mount share a root.
        return Sample.new(self.root / f"{self.name.split()[-1]}-{label}", size_bytes)


class Comparison:
    """Every workload goes round all entrants before the next, so that noise falls on all alike."""

    def __init__(self, entrants: Sequence[Entrant], settings: Settings) -> None:
        self._entrants = list(entrants)
        self._settings = settings
        self.results = Results()

    def read_round(self, number: int) -> None:
        for entrant in self._in_turn(number):
            modes = entrant.workloads.target.read_modes(entrant.large.path)
            for mode in modes:
                self._record(entrant, entrant.workloads.read(entrant.large, mode))
            if entrant.is_peer:
                for mode in modes:
                    self._record(entrant, fio.sequential(entrant.large, mode))
        for entrant in self._in_turn(number):
            self._record(entrant, entrant.workloads.random(entrant.large))
            if entrant.is_peer:
                jobs, seconds = entrant.workloads.jobs, self._settings.seconds
                self._record(entrant, fio.random(entrant.large, jobs, seconds))

    def small_round(self, number: int, warm: WarmFiles, data: Sequence[Path]) -> None:
        size_bytes = self._settings.files * BLOCK_BYTES
        turns = [
            (each, each.sample(f"small{number}", size_bytes)) for each in self._in_turn(number)
        ]
        for entrant, sample in turns:
            self._record(entrant, entrant.workloads.create_small(sample))
        warm.hold(data)
        for entrant, sample in turns:
            self._record(entrant, entrant.workloads.stat_small(sample))
        for entrant, sample in turns:
            self._record(entrant, entrant.workloads.read_small(sample))
        warm.release()

    def write_round(self, number: int, size_bytes: int) -> None:
        for entrant in self._in_turn(number):
            # What the last one left unsynced must not be written on this one's time.
            os.sync()
            sample = entrant.sample(f"write{number}", size_bytes)
            self._record(entrant, entrant.workloads.write(sample))
            entrant.workloads.read(sample, entrant.workloads.target.read_modes(sample.path)[-1])

    def _in_turn(self, number: int) -> Iterator[Entrant]:
        first = number % len(self._entrants)
        yield from self._entrants[first:] + self._entrants[:first]

    def _record(self, entrant: Entrant, result: Measurement) -> None:
        self.results.add(entrant.name, result)
        say(f"{entrant.name}: {result.name} {result.rate:,.0f} {result.unit} ({result.method})")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--size", default="1GiB", help="of the file that is read")
    add("--write-size", default="128MiB", help="of the file that each round writes")
    add("--rounds", type=int, default=3, help="how often each figure is taken")
    add("--seconds", type=float, default=1.5, help="of each run of random reads")
    add("--files", type=int, default=400, help="small files in each round")
    add("--batch", type=int, default=Settings.batch, help="reads or files in each API call")
    add("--api-jobs", type=int, default=1, help="processes for the API; directories get 16")
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="which to run")
    add("--no-mount", action="store_true", help="measure emberfs through the API only")
    add_directory_flag(parser)
    return parser.parse_args()


def _start(
    stack: ExitStack, directory: Path, flags: argparse.Namespace, settings: Settings
) -> tuple[Cluster, list[Entrant], list[Path]]:
    """Start every system and write its large file. Also returns the servers' data directories."""

    def entrant(name: str, workloads: Workloads, root: PurePosixPath) -> Entrant:
        say(f"{name}: writing {settings.size_bytes // MIB:,} MiB")
        large = Sample.new(root / "large", settings.size_bytes)
        workloads.write(large)
        return Entrant(name, workloads, root, large, is_peer=name != API)

    say("starting emberfs")
    cluster = stack.enter_context(Cluster(directory / "emberfs").running())
    if not flags.no_mount:
        stack.enter_context(cluster.mounted())
    target = ApiTarget(stack.enter_context(cluster.connect()))
    api_settings = replace(settings, jobs=flags.api_jobs)
    entrants = [entrant(API, Workloads(target, api_settings), PurePosixPath("/"))]
    if not flags.no_mount:
        root = PurePosixPath(cluster.mountpoint)
        large = replace(entrants[0].large, path=root / "large")
        entrants.append(Entrant(MOUNT, Workloads(DirectoryTarget(), settings), root, large))
    data = cluster.data_directories
    for name in dict.fromkeys(flags.peers):
        say(f"starting {PEERS[name]}")
        peer = stack.enter_context(Peer(name, directory / name).running())
        workloads = Workloads(DirectoryTarget(), settings)
        entrants.append(entrant(PEERS[name], workloads, PurePosixPath(peer.mountpoint)))
        data += peer.data_directories
    return cluster, entrants, data


def main() -> int:
    flags = _parse()
    settings = Settings(parse_size(flags.size), flags.seconds, flags.files, batch=flags.batch)
    write_bytes = replace(settings, size_bytes=parse_size(flags.write_size)).size_bytes
    if not 1 <= flags.rounds <= 100:
        raise SetupError(f"--rounds {flags.rounds} is out of range; give 1 to 100")
    if os.geteuid() != 0:
        raise SetupError("the peers need root; run this with sudo")
    if shutil.which("fio") is None:
        raise SetupError("fio is not installed; run `apt-get install fio`")
    systems = len(flags.peers) + 1
    warm_bytes = systems * COPIES * settings.size_bytes
    written_bytes = (systems + 1) * COPIES * flags.rounds * write_bytes
    require_memory(warm_bytes + settings.size_bytes)

    with ExitStack() as stack:
        directory = stack.enter_context(work_directory(flags.dir, warm_bytes + written_bytes))
        cluster, entrants, data = _start(stack, directory, flags, settings)
        comparison = Comparison(entrants, settings)
        os.sync()
        warm = WarmFiles()
        stack.callback(warm.release)
        say(f"holding {warm.hold(data) // MIB:,} MiB of the servers' files in memory")
        for number in range(flags.rounds):
            comparison.read_round(number)
        warm.release()
        for number in range(flags.rounds):
            comparison.small_round(number, warm, data)
        for number in range(flags.rounds):
            comparison.write_round(number, write_bytes)
        cluster.services()

        ours = [each.name for each in entrants if not each.is_peer]
        peers = [each.name for each in entrants if each.is_peer]
        print(
            f"{os.cpu_count()} cores, Linux {platform.release()}, "
            f"Python {platform.python_version()}; {COPIES} copies. "
            f"Reads of a {settings.size_bytes // MIB:,} MiB file, writes of "
            f"{write_bytes // MIB:,} MiB, {settings.files:,} small files. Each cell is the median "
            f"(lowest to highest) of {flags.rounds} rounds, by that system's best method.",
            comparison.results.summary(ours, peers),
            "Of the peers, only GlusterFS has the data on every disk when fsync returns.",
            comparison.results.goals(API, peers),
            comparison.results.methods(),
            sep="\n\n",
            flush=True,
        )
    return 0


if __name__ == "__main__":
    run_driver(main)
