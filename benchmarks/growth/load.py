"""Ten times the data, and ten times the clients."""

from collections.abc import Mapping
from functools import partial
from pathlib import PurePosixPath

from benchmarks.driver import say
from benchmarks.growth.crowd import Step
from benchmarks.growth.plan import Plan
from benchmarks.growth.sides import TIMES, Side, compare, two_clusters
from benchmarks.growth.steps import counted, durable_writes, random_reads, sequential_reads, write
from benchmarks.systems import COPIES, Cluster
from benchmarks.warm import require_memory
from emberfs import Client
from emberfs.bench.pattern import BLOCK_BYTES
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Sample

_SHARED_BYTES = 64 * MIB
_CLIENT_BYTES = 32 * MIB


def measure_data(plan: Plan) -> str:
    sizes = (plan.data_bytes // TIMES, plan.data_bytes)
    require_memory(COPIES * sum(sizes))
    with two_clusters(plan, COPIES * sum(sizes)) as clusters:
        small, large = (
            Side(f"{size // MIB:,} MiB", cluster, partial(_data_steps, _written(cluster, size)))
            for cluster, size in zip(clusters, sizes, strict=True)
        )
        return compare(plan, small, large) + "\n\nThe data is one file, and reads are warm."


def measure_clients(plan: Plan) -> str:
    require_memory(plan.clients * _CLIENT_BYTES)
    with two_clusters(plan, 4 * COPIES * _SHARED_BYTES) as clusters:
        small, large = (
            Side(f"{n:,} clients", each, partial(_client_steps, _written(each, _SHARED_BYTES)), n)
            for each, n in zip(clusters, (plan.clients // TIMES, plan.clients), strict=True)
        )
        return compare(plan, small, large, margin_seconds=0.2) + (
            "\n\nEach client is a process that never pauses. The time is the elapsed time over the "
            "operations of all clients, so a single client waits that many times as long."
        )


def _written(cluster: Cluster, size_bytes: int) -> Sample:
    say(f"writing {size_bytes // MIB:,} MiB")
    sample = Sample.new(PurePosixPath("/large"), size_bytes)
    with cluster.connect() as client:
        write(client, sample)
    return sample


def _data_steps(sample: Sample, client: Client, _: int) -> Mapping[str, Step]:
    return {
        "Random 4 KiB read": random_reads(client, sample, 1),
        "Random 4 KiB read, batched": random_reads(client, sample, 1024),
        "Sequential read of 1 MiB": sequential_reads(
            client, sample, memoryview(bytearray(16 * MIB))
        ),
        "Durable write of 1 MiB": durable_writes(client, "/written", 16 * MIB, 16),
    }


def _client_steps(sample: Sample, client: Client, number: int) -> Mapping[str, Step]:
    steps = {
        "Stat": counted(partial(client.stat, sample.path)),
        "Random 4 KiB read": random_reads(client, sample, 1),
        "Random 4 KiB read, batched": random_reads(client, sample, 128),
        "4 KiB write and fsync": durable_writes(client, f"/written{number}", BLOCK_BYTES, 1),
    }
    for step in steps.values():
        step()  # Makes its connections.
    return steps
