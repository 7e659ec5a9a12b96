"""Two clusters, one with ten times as much of something, measured in turns."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.driver import markdown, say, work_directory
from benchmarks.growth.crowd import Crowd, Steps, crowd
from benchmarks.growth.plan import Plan
from benchmarks.systems import Cluster
from benchmarks.usage import Meter
from benchmarks.warm import WarmFiles, proc_bytes
from emberfs.bench.target import MIB

TIMES = 10
MOST_SLOWDOWN = 1.3


@dataclass(frozen=True)
class Side:
    label: str
    cluster: Cluster
    steps: Steps
    clients: int = 1


@contextmanager
def two_clusters(plan: Plan, needed_bytes: int) -> Iterator[tuple[Cluster, Cluster]]:
    with (
        work_directory(plan.parent, needed_bytes) as directory,
        Cluster(directory / "small").running() as small,
        Cluster(directory / "large").running() as large,
    ):
        yield small, large


def compare(plan: Plan, small: Side, large: Side, margin_seconds: float = 0.05) -> str:
    """A table of the time for each operation, and of memory."""
    sides = (small, large)
    with ExitStack() as stack:
        crowds = [stack.enter_context(crowd(s.cluster.connect, s.steps, s.clients)) for s in sides]
        os.sync()
        warm = WarmFiles()
        stack.callback(warm.release)
        warm.hold(side.cluster.state_directory for side in sides)
        rows = []
        for title in crowds[0].titles:
            times: tuple[list[float], list[float]] = ([], [])
            served: tuple[list[float], list[float]] = ([], [])
            for number in range(plan.rounds):
                for which in (number % 2, 1 - number % 2):
                    look = partial(_busy, Meter([], sides[which].cluster.server_pids))
                    rate, first, last = crowds[which].run(title, plan.seconds, margin_seconds, look)
                    cores = (last[0] - first[0]) / (last[1] - first[1])
                    times[which].append(1e6 / rate)
                    served[which].append(1e6 / rate * cores)
            rows.append(time_row(title, *times))
            say(" | ".join(rows[-1]))
            # Only a crowd keeps the cores so busy that the servers do not poll.
            if large.clients > 1:
                rows.append([*time_row("... the servers' CPU time", *served)[:-1], ""])
        before, after = (_memory(s.cluster, c) for s, c in zip(sides, crowds, strict=True))
    for name, size in before.items():
        sizes = (f"{size / MIB:,.0f}", f"{after[name] / MIB:,.0f}", f"{after[name] / size:.2f}")
        rows.append([f"Memory of {name}, MiB", *sizes, ""])
    return markdown(["", small.label, large.label, "Ratio", f"Within {MOST_SLOWDOWN}"], rows)


def _busy(meter: Meter) -> tuple[float, float]:
    """The servers' CPU seconds, and the time. Among many clients, a look may come late."""
    return meter.read().server_cpu_seconds, time.monotonic()


def time_row(title: str, small: Sequence[float], large: Sequence[float]) -> list[str]:
    ratio = median(large) / median(small)
    result = "met" if ratio <= MOST_SLOWDOWN else "**missed**"
    return [f"{title}, µs", _spread(small), _spread(large), f"{ratio:.2f}", result]


def own_memory_bytes(pid: int) -> int:
    """Without mapped files, such as an index, whose pages the kernel may take back."""
    return proc_bytes(Path(f"/proc/{pid}/status"), "RssAnon")


def _memory(cluster: Cluster, clients: Crowd) -> dict[str, int]:
    services = cluster.services()
    names = {"storage": "a storage service", "meta": "the meta server", "manager": "the manager"}
    pids = {name: [s["pid"] for s in services if s["role"] == role] for role, name in names.items()}
    # A client is forked, and would otherwise count the pages of this process.
    rollups = (Path(f"/proc/{pid}/smaps_rollup") for pid in clients.pids)
    return {
        "a client (unshared)": max(proc_bytes(each, "Private_Dirty") for each in rollups),
        **{name: max(map(own_memory_bytes, each)) for name, each in pids.items()},
    }


def _spread(values: Sequence[float]) -> str:
    digits = 1 if median(values) < 100 else 0
    return "{:,.{d}f} ({:,.{d}f} to {:,.{d}f})".format(
        median(values), min(values), max(values), d=digits
    )
