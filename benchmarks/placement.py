"""Measures the placement planner on large imagined clusters: its speed, evenness and thrift."""

import argparse
import time
from collections.abc import Iterator
from random import Random
from typing import TypeVar

from benchmarks.driver import markdown, run_driver, say
from emberfs.errors import SetupError
from emberfs.manager.planner import CHAINS_PER_DISK, Work, lay_out, plan
from tests.support.placement import TIB, Model, cluster

T = TypeVar("T")

REPLICAS = 3
RACKS = 10
CAPACITY_BYTES = 14 * TIB


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.placement", description=__doc__)
    parser.add_argument("--hosts", type=int, default=180, help="default: 180")
    parser.add_argument("--disks", type=int, default=16, help="per host; default: 16")
    options = parser.parse_args()
    hosts, disks = options.hosts, options.disks
    if hosts <= REPLICAS or disks < 1:
        raise SetupError(f"a host must be spare; give at least {REPLICAS + 1} hosts and 1 disk")
    models = {
        "Equal disks": cluster(hosts, disks, 0, (CAPACITY_BYTES,)),
        f"{RACKS} racks": cluster(hosts, disks, RACKS, (CAPACITY_BYTES,)),
        "Half the hosts twice as large": cluster(
            hosts, disks, 0, (CAPACITY_BYTES, 2 * CAPACITY_BYTES)
        ),
    }
    columns = []
    for name, model in models.items():
        say(name)
        columns.append(dict(_measure(model, disks)))
    rows = [[figure, *(column[figure] for column in columns)] for figure in columns[0]]
    print(markdown(["", *models], rows))
    return 0


def _measure(model: Model, disks: int) -> Iterator[tuple[str, str]]:
    slices: list[float] = []

    def timed(work: Work[T]) -> tuple[T, str]:
        first = len(slices)
        while True:
            start = time.thread_time()
            try:
                next(work)
            except StopIteration as end:
                return end.value, f"{sum(slices[first:]) + time.thread_time() - start:.2f} s"
            finally:
                slices.append(time.thread_time() - start)

    def replan(model: Model) -> tuple[int, str]:
        planned, seconds = timed(plan(list(model.disks.values()), model.chains))
        return model.moved_bytes(model.apply(planned)), seconds

    def evenness(model: Model, when: str) -> Iterator[tuple[str, str]]:
        by_host, by_disk = model.extra_read_ratios()
        yield f"{when}: extra reads, host / disk", f"{by_host:.2f} / {by_disk:.2f}"

    chains, seconds = timed(lay_out(list(model.disks.values()), REPLICAS))
    model.add_chains(chains)
    yield "First table: time", seconds
    yield from evenness(model, "First table")

    model.write(Random(1), CAPACITY_BYTES / 2 / CHAINS_PER_DISK / REPLICAS)
    yield "Filled: fullest / emptiest disk, before", f"{model.fill_ratio():.2f}"
    moved, seconds = replan(model)
    yield "Filled: fullest / emptiest disk, after", f"{model.fill_ratio():.2f}"
    yield "Filled: time", seconds
    yield "Filled: part of the data moved", f"{moved / sum(model.used().values()):.1%}"
    yield from evenness(model, "Filled")
    moved, seconds = replan(model)
    yield "Again: time, bytes moved", f"{seconds}, {moved}"

    grown = model.copy()
    added = grown.add_host("new", disks, CAPACITY_BYTES, model.disks[1].rack)
    moved, seconds = replan(grown)
    yield "Add a host: time", seconds
    yield "Add a host: moved / its fair share", f"{moved / grown.fair_share_bytes(added):.2f}"
    yield "Add a host: fullest / emptiest disk", f"{grown.fill_ratio():.2f}"
    yield from evenness(grown, "Add a host")

    leaving, used = model.disks_of("h0"), model.used()
    model.drain(leaving)
    moved, seconds = replan(model)
    yield "Drain a host: time", seconds
    yield "Drain a host: moved / what it held", f"{moved / sum(used[d] for d in leaving):.2f}"
    yield "Drain a host: fullest / emptiest disk", f"{model.fill_ratio():.2f}"
    yield from evenness(model, "Drain a host")

    slices.sort()
    usual, longest = slices[len(slices) * 99 // 100], slices[-1]
    yield "Between pauses: 99th percentile, longest", f"{usual * 1e3:.0f}, {longest * 1e3:.0f} ms"


if __name__ == "__main__":
    run_driver(main)
