"""Measure emberfs beside MooseFS, GlusterFS, SeaweedFS and the machine's limits, in one run.

Prints Markdown, and writes it, the figures as JSON and a chart. Progress goes to standard error.
Needs root, fio, and what benchmarks/peer needs; `make bench` sees to those.
"""

import argparse
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.compare.api import Api
from benchmarks.compare.chart import chart
from benchmarks.compare.entrant import JOBS, Entrant, Plan
from benchmarks.compare.limits import Machine
from benchmarks.compare.mounted import Mounted
from benchmarks.compare.page import around_figures, put_figures
from benchmarks.compare.record import Record
from benchmarks.compare.rows import MOUNT, Row
from benchmarks.compare.schedule import Schedule
from benchmarks.compare.tables import report, split_report
from benchmarks.driver import add_directory_flag, run_driver, say, work_directory
from benchmarks.network import enter_own_network
from benchmarks.systems import COPIES, PEERS, Cluster, ClusterMount, Peer
from benchmarks.warm import require_memory
from emberfs.bench.settings import Settings
from emberfs.bench.target import MIB
from emberfs.cli.text import parse_size
from emberfs.errors import SetupError

_LARGEST_REQUEST_BYTES = 16 * MIB


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    rows = [str(row) for row in Row]
    add("--only", nargs="+", choices=rows, default=rows, metavar="ROW", help="which rows to take")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="which to run")
    add("--size", default="512MiB", help="of the file that is read")
    add("--write-size", default="128MiB", help="of each file that is written")
    add("--files", type=int, default=1024, help="small files that 16 jobs read")
    add("--seconds", type=float, default=1.0, help="of each run of random reads or small writes")
    add("--rounds", type=int, default=3, help="how often each figure is taken")
    add("--minutes", type=float, default=7.7, help="of measuring, beyond which rounds are left out")
    add("--batch", type=int, default=Settings.batch, help="reads or files in each API call")
    add("--output", default="build/bench", help="the path of the results, less .json, .md and .svg")
    add("--page", type=Path, help="a page that takes the results, leaving the details to the .md")
    add("--redraw", action="store_true", help="measure nothing; make .md and .svg from the .json")
    add_directory_flag(parser)
    return parser.parse_args()


def _plan(flags: argparse.Namespace) -> Plan:
    sizes = {"--size": parse_size(flags.size), "--write-size": parse_size(flags.write_size)}
    for flag, size_bytes in sizes.items():
        if not size_bytes or size_bytes % _LARGEST_REQUEST_BYTES:
            raise SetupError(f"{flag} cannot be {size_bytes} bytes; give a multiple of 16MiB")
    if flags.files % (4 * JOBS):
        raise SetupError(
            f"--files {flags.files} cannot be shared out; give a multiple of {4 * JOBS}"
        )
    if not 1 <= flags.rounds <= 100:
        raise SetupError(f"--rounds {flags.rounds} is out of range; give 1 to 100")
    Settings(seconds=flags.seconds, files=flags.files, batch=flags.batch)  # Checks their ranges.
    return Plan(
        sizes["--size"],
        sizes["--write-size"],
        flags.files,
        flags.seconds,
        flags.rounds,
        flags.batch,
    )


def _new_record(plan: Plan) -> Record:
    return Record(
        f"{len(os.sched_getaffinity(0))} cores, Linux {platform.release().partition('-')[0]}, "
        f"Python {platform.python_version()}, one disk, loopback",
        f"{COPIES} copies; {plan.size_bytes // MIB:,} MiB read, {plan.write_bytes // MIB:,} MiB "
        f"written, {plan.files:,} small files; rounds: {plan.rounds}",
    )


@contextmanager
def _entrants(
    directory: Path, peers: list[str], plan: Plan, schedule: Schedule
) -> Iterator[list[Entrant]]:
    """Those that start. Each is stopped, whatever becomes of the others."""
    with ExitStack() as stack:

        def start(name: str, system: AbstractContextManager[object]) -> None:
            say(f"starting {name}")
            stack.enter_context(schedule.noting_failure(f"{name}, stopping"))
            stack.enter_context(system)

        rivals: list[Entrant] = []
        for name in peers:
            with schedule.noting_failure(f"{PEERS[name]}, starting"):
                peer = Peer(name, directory / name)
                start(PEERS[name], peer.running())
                rivals.append(Mounted(PEERS[name], peer, plan))
        # As each peer is, but only now: installing them needs the machine's network.
        enter_own_network()
        cluster = Cluster(directory / "emberfs")
        start("emberfs", cluster.running())
        api = Api(cluster, stack.enter_context(cluster.connect()), plan)
        entrants: list[Entrant] = [api]
        with schedule.noting_failure(f"{MOUNT}, starting"):
            mount = ClusterMount(cluster)
            start(MOUNT, mount.running())
            entrants.append(Mounted(MOUNT, mount, plan, api.large))
        yield [*entrants, *rivals, Machine(directory / "local", plan)]
        with schedule.noting_failure("emberfs, at the end"):
            cluster.services()


def _measure(flags: argparse.Namespace, path: Path) -> Record:
    plan, peers = _plan(flags), list(dict.fromkeys(flags.peers))
    if os.geteuid() != 0:
        raise SetupError("the peers need root; run `make bench`, or this with sudo")
    if shutil.which("fio") is None:
        raise SetupError("fio is not installed; run `make bench`, or `apt-get install fio`")
    systems = len(peers) + 1
    warm_bytes = (systems * COPIES + 1) * plan.size_bytes
    written_bytes = (2 * systems + 2) * COPIES * plan.rounds * plan.write_bytes
    require_memory(warm_bytes + plan.size_bytes)

    record = _new_record(plan)
    path.parent.mkdir(parents=True, exist_ok=True)
    schedule = Schedule(record, plan.rounds, partial(record.save, path))
    with (
        work_directory(flags.dir, warm_bytes + written_bytes) as directory,
        _entrants(directory, peers, plan, schedule) as entrants,
    ):
        schedule.run(entrants, [Row(name) for name in flags.only], 60 * flags.minutes)
    return record


def main() -> int:
    flags = _parse()
    path = Path(f"{flags.output}.json")
    if flags.page:
        around_figures(flags.page)  # Refuses a wrong page before the run, not after.
    record = Record.load(path) if flags.redraw else _measure(flags, path)
    text = report(record)
    print(text, flush=True)
    if flags.page:
        text, results = split_report(record)
        put_figures(flags.page, results)
    path.with_suffix(".md").write_text(text, encoding="utf-8")
    path.with_suffix(".svg").write_text(chart(record), encoding="utf-8")
    say(f"the results are in {flags.output}.json, .md and .svg")
    return 1 if record.failures else 0


run_driver(main)
