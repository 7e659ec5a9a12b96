"""Reads from more and more storage nodes, whose links, rather than the cores, are the limit."""

import random
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from statistics import mean

from benchmarks.driver import markdown, say, work_directory
from benchmarks.growth.crowd import Step, crowd
from benchmarks.growth.plan import Plan
from benchmarks.growth.services import Services
from benchmarks.growth.steps import sequential_reads, write
from benchmarks.network import SWITCH_ADDRESS, Host, host, switch
from benchmarks.systems import COPIES
from benchmarks.warm import WarmFiles
from emberfs import Client
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Sample
from emberfs.chunk import DEFAULT_CHUNK_BYTES

MANY, HOT, CHUNK = "Many files", "One hot file", "One hot file of a single chunk"
_HOT_PATHS = {"/hot": HOT, "/chunk": CHUNK}
_CLIENTS_A_NODE = 2
_FILE_BYTES = 16 * MIB
_HOT_BYTES = 64 * MIB
_REQUEST_BYTES = 16 * MIB
_LEAST_SHARE = 0.9
_MOST_CPU = 0.95
_PAYLOAD_SHARE = 1448 / 1514  # Of a TCP packet on Ethernet, as the limit counts it.
# The window is this many times --seconds for each round, since one request can take a second.
_LONGER = 2
_MARGIN_SECONDS = 1.0


@dataclass(frozen=True)
class Result:
    title: str
    nodes: int
    mib_per_second: float
    link_shares: Sequence[float]  # How much of its rate each link carried.
    cpu_share: float

    @property
    def holders(self) -> int:
        """How many nodes have some of what is read."""
        return min(self.nodes, COPIES) if self.title == CHUNK else self.nodes


def measure(plan: Plan) -> str:
    results = [result for nodes in plan.nodes for result in _on_cluster(plan, nodes)]
    return table(results, plan.link_bits_per_second / 8 / MIB) + (
        f"\n\nEach node may send {plan.link_bits_per_second / 1e6:g} Mb/s, and has "
        f"{_CLIENTS_A_NODE} clients. Files have {COPIES} copies, or one on each node if that is "
        "fewer. Linear is what the links of the nodes that hold the data can carry as payload, or "
        "the first row's rate for each of them if that is more."
    )


def table(results: Sequence[Result], link_mib_per_second: float) -> str:
    # A poor first row must not flatter the others.
    each = max(results[0].mib_per_second / results[0].nodes, _PAYLOAD_SHARE * link_mib_per_second)
    rows = []
    for result in results:
        share = result.mib_per_second / (each * result.holders)
        links = sorted(result.link_shares)[-result.holders :]
        rows.append(
            [
                *(result.title, str(result.nodes), f"{result.mib_per_second:,.1f}", f"{share:.0%}"),
                *(f"{links[0]:.0%} to {links[-1]:.0%}", f"{result.cpu_share:.0%}"),
                _verdict(result, share, links),
            ]
        )
    header = ["", "Nodes", "MiB/s", "Of linear", "Use of the holders' links", "Use of the cores"]
    return markdown([*header, "Target"], rows)


def _verdict(result: Result, share: float, links: Sequence[float]) -> str:
    if result.title != MANY:
        # Each carries at least half of an even share.
        return f"All replicas serve: {'met' if links[0] > mean(links) / 2 else '**missed**'}"
    missed = "**void**, the cores were full" if result.cpu_share > _MOST_CPU else "**missed**"
    return f"{_LEAST_SHARE:.0%} of linear: {'met' if share >= _LEAST_SHARE else missed}"


def _on_cluster(plan: Plan, nodes: int) -> list[Result]:
    say(f"starting {nodes} nodes")
    clients = _CLIENTS_A_NODE * nodes
    sizes = {f"/{number}": _FILE_BYTES for number in range(clients)}
    if nodes == max(plan.nodes):
        sizes |= {"/hot": _HOT_BYTES, "/chunk": DEFAULT_CHUNK_BYTES}
    samples = {
        path: replace(Sample.new(PurePosixPath(path), size), check_every=16)
        for path, size in sizes.items()
    }
    with ExitStack() as stack:
        directory = stack.enter_context(work_directory(plan.parent, COPIES * sum(sizes.values())))
        stack.enter_context(switch())
        hosts = [stack.enter_context(host(number + 1)) for number in range(nodes)]
        services = Services(directory / "cluster", SWITCH_ADDRESS)
        stack.enter_context(services.running(nodes, min(nodes, COPIES)))
        for each in hosts:
            services.start_storage(each.address, each.address, each.prefix)
        services.wait_until_healthy()
        with services.connect() as client:
            for sample in samples.values():
                write(client, sample)
        warm = WarmFiles()
        stack.callback(warm.release)
        warm.hold([directory])
        for each in hosts:
            each.limit(plan.link_bits_per_second)

        readers = stack.enter_context(crowd(services.connect, partial(_steps, samples), clients))
        seconds, results = _LONGER * plan.rounds * plan.seconds, []
        for title in readers.titles:
            rate, before, after = readers.run(
                title, seconds, _MARGIN_SECONDS, partial(_look, hosts)
            )
            elapsed, idle, ticks, *sent = (
                now - then for now, then in zip(after, before, strict=True)
            )
            shares = [8 * size / elapsed / plan.link_bits_per_second for size in sent]
            results.append(Result(title, nodes, rate, shares, 1 - idle / ticks))
            say(f"{title}: {rate:.1f} MiB/s; links {' '.join(f'{s:.0%}' for s in shares)}")
        services.check_alive()
    return results


def _steps(samples: Mapping[str, Sample], client: Client, _: int) -> Mapping[str, Step]:
    buffer = memoryview(bytearray(_REQUEST_BYTES))
    reads = {path: sequential_reads(client, each, buffer) for path, each in samples.items()}
    steps = {title: reads.pop(path) for path, title in _HOT_PATHS.items() if path in reads}
    many = list(reads.values())
    random.choice(many)()  # Makes its connections.
    return {MANY: lambda: random.choice(many)(), **steps}


def _look(hosts: Sequence[Host]) -> list[float]:
    """The time, the cores' idle ticks, all their ticks, and the bytes that each host has sent."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return [
        time.monotonic(),
        ticks[3] + ticks[4],
        sum(ticks),
        *(each.sent_bytes() for each in hosts),
    ]
