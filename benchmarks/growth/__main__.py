"""Measure how emberfs grows: with files, data, clients, chunks and storage nodes.

Prints Markdown, and writes it to a file after each part. Progress goes to standard error.
Needs root and iproute2; `make bench-growth` sees to those.
"""

import argparse
import time
from pathlib import Path

from benchmarks.driver import add_directory_flag, run_driver, say
from benchmarks.growth import disk, estimate, files, load, nodes
from benchmarks.growth.plan import Plan
from benchmarks.growth.sides import TIMES
from benchmarks.network import enter_own_network
from emberfs.bench.target import MIB
from emberfs.cli.text import parse_size
from emberfs.errors import SetupError

_PARTS = {
    "nodes": ("More storage nodes", nodes.measure),
    "data": ("Ten times the data", load.measure_data),
    "clients": ("Ten times the clients", load.measure_clients),
    "files": ("Ten times the files", files.measure),
    "disk": ("A disk with many chunks", disk.measure),
    "estimate": ("Cores for a large host", estimate.measure),
}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.growth",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=_PARTS, default=list(_PARTS), help="which parts to run")
    add("--files", type=int, default=1_000_000, help="in the larger cluster")
    add("--size", default="2560MiB", help="of the data in the larger cluster")
    add("--clients", type=int, default=100, help="of the larger cluster")
    add("--chunks", type=int, default=1_000_000, help="on the largest disk")
    add("--nodes", type=int, nargs="+", default=[1, 2, 4, 8], help="the sizes of cluster")
    add("--link", type=int, default=320, help="what each node may send, in Mb/s")
    add("--seconds", type=float, default=0.5, help="of each run")
    add("--rounds", type=int, default=3, help="how often each figure is taken")
    add("--fill-seconds", type=float, default=200, help="the most for making files, or chunks")
    add("--figures", type=Path, default="docs/bench.json", help="the comparison, for the estimate")
    add("--output", type=Path, default="build/growth.md", help="where the Markdown goes too")
    add_directory_flag(parser)
    return parser.parse_args()


def _plan(flags: argparse.Namespace) -> Plan:
    size_bytes = parse_size(flags.size)
    for flag, value, unit, shown in (
        ("--files", flags.files, TIMES * files.FOLDER_FILES, f"{TIMES * files.FOLDER_FILES}"),
        ("--size", size_bytes, TIMES * 16 * MIB, f"{TIMES * 16}MiB"),
        ("--clients", flags.clients, TIMES, f"{TIMES}"),
        ("--chunks", flags.chunks, TIMES, f"{TIMES}"),
    ):
        if value <= 0 or value % unit:
            raise SetupError(f"{flag} cannot be {value}; give a positive multiple of {shown}")
    for flag, value, least, most in (
        *(("--nodes", count, 1, 64) for count in flags.nodes),
        ("--link", flags.link, 10, 100_000),
        ("--seconds", flags.seconds, 0.05, 60),
        ("--rounds", flags.rounds, 1, 100),
        ("--fill-seconds", flags.fill_seconds, 1, 86_400),
    ):
        if not least <= value <= most:
            raise SetupError(f"{flag} {value} is out of range; give {least} to {most:,}")
    return Plan(
        parent=flags.dir,
        files=flags.files,
        data_bytes=size_bytes,
        clients=flags.clients,
        chunks=flags.chunks,
        nodes=tuple(sorted(set(flags.nodes))),
        link_bits_per_second=flags.link * 10**6,
        seconds=flags.seconds,
        rounds=flags.rounds,
        fill_seconds=flags.fill_seconds,
        figures=flags.figures,
    )


def main() -> int:
    flags = _parse()
    plan = _plan(flags)
    if flags.only != ["estimate"]:
        enter_own_network()
    flags.output.parent.mkdir(parents=True, exist_ok=True)
    sections, status = [], 0
    for name in dict.fromkeys(flags.only):
        title, measure = _PARTS[name]
        start = time.monotonic()
        try:
            body = measure(plan)
        except Exception as error:  # It costs only this part.
            body, status = f"**Failed:** {str(error) or repr(error)}", 1
        sections.append(f"### {title}\n\n{body}\n")
        print(sections[-1], flush=True)
        flags.output.write_text("\n".join(sections), encoding="utf-8")
        say(f"{name} took {time.monotonic() - start:.0f} s")
    say(f"the results are in {flags.output}")
    return status


run_driver(main)
