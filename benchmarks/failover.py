"""Measures how long reads and writes stall when a process is lost, and what a resync copies."""

import argparse
import signal
import time
from random import Random

from benchmarks.driver import add_directory_flag, markdown, run_driver, say, work_directory
from emberfs.bench.target import MIB
from emberfs.cli.text import parse_size
from emberfs.errors import SetupError
from tests.faults.services import Services
from tests.faults.traffic import Traffic, overwrite_a_hundredth

POSITIONS = ("head", "middle", "tail")
READ_GOAL_SECONDS = 1.0
WRITE_GOAL_SECONDS = 10.0
WATCH_SECONDS = 8.0
"""Longer than a lease, whose end is when the loss of a manager would show."""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.failover", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="losses of each kind; default: 3")
    parser.add_argument("--size", default="1GiB", help="of the file to resync; default: 1GiB")
    parser.add_argument("--pause", action="store_true", help="SIGSTOP, as a host that goes silent")
    add_directory_flag(parser)
    options = parser.parse_args()
    size_bytes = parse_size(options.size) // MIB * MIB
    if options.rounds < 1 or not size_bytes:
        raise SetupError("there is nothing to measure; give at least 1 round and 1MiB")
    number = signal.SIGSTOP if options.pause else signal.SIGKILL
    with (
        work_directory(options.dir, 4 * size_bytes) as directory,
        Services(directory, managers=2, meta=2) as services,
    ):
        print(_stalls(services, options.rounds, number), end="\n\n", flush=True)
        print(_resync(services, size_bytes))
    return 0


def _stalls(services: Services, rounds: int, number: int) -> str:
    rows = []
    for kind in ("leading manager", "meta server", *POSITIONS):
        say(f"losing the {kind}")
        results = [_lose(services, kind, number) for _ in range(rounds)]
        read, changing, write = (max(each) for each in zip(*results, strict=True))
        verdict = "met" if read < READ_GOAL_SECONDS and write < WRITE_GOAL_SECONDS else "missed"
        rows.append([kind, f"{read:.2f}", f"{write:.2f}", verdict, f"{changing:.2f}"])
    goals = f"Goals ({READ_GOAL_SECONDS:g} s, {WRITE_GOAL_SECONDS:g} s)"
    header = ["Longest read, s", "Longest write, s", goals, "Longest read of the chunk written, s"]
    return markdown([f"Lost by {signal.Signals(number).name}", *header], rows)


def _lose(services: Services, kind: str, number: int) -> list[float]:
    """The longest calls, from the loss until the process is back in full."""
    with Traffic(services, stripe=1) as traffic:
        if kind in POSITIONS:
            victims = [traffic.chains[0][POSITIONS.index(kind)]]
        else:
            # Each client keeps to one meta server, so they take turns.
            victims = services.of("meta") if kind == "meta server" else [services.leader()]
        for name in victims:
            services.signal(name, number)
            time.sleep(WATCH_SECONDS)
            services.kill(name)
            traffic.wait_for_progress()
            services.start(name)
            services.wait_healthy()
            traffic.wait_for_progress()
    return list(traffic.longest_seconds.values())


def _resync(services: Services, size_bytes: int) -> str:
    say("resyncing")
    data = bytearray(Random(0).randbytes(MIB)) * (size_bytes // MIB)
    with services.connect() as fs:
        fs.write_files({"/resynced": data})
        services.kill("storage-1")
        services.wait_dropped("storage-1")
        missed_bytes = overwrite_a_hundredth(fs, "/resynced", data)
    started = time.monotonic()
    services.start("storage-1")
    services.wait_healthy()
    seconds = time.monotonic() - started
    time.sleep(1)  # The count comes with the next heartbeat.
    copied_bytes = services.service("storage-1").resynced_bytes
    shares = [f"{n / MIB:,.1f} MiB ({n / size_bytes:.2%})" for n in (missed_bytes, copied_bytes)]
    row = [f"{size_bytes // MIB:,} MiB", *shares, f"{seconds:.1f}"]
    return markdown(["On the replica", "Missed", "Copied", "From start to serving, s"], [row])


if __name__ == "__main__":
    run_driver(main)
