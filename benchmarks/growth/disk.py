"""A disk with many chunks: the size of its index, and how long it takes to start."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import lmdb

from benchmarks.driver import markdown, say, work_directory
from benchmarks.growth.plan import Plan
from benchmarks.growth.services import Services
from benchmarks.growth.sides import TIMES, own_memory_bytes
from benchmarks.growth.steps import random_reads, write
from benchmarks.warm import WarmFiles, evict
from emberfs import Client
from emberfs.bench.pattern import BLOCK_BYTES
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Sample
from emberfs.chunk import DEFAULT_CHUNK_BYTES

_NAME, _ADDRESS = "disk", "127.0.0.1"
_MOST_FILE_CHUNKS = 50_000
_START_SECONDS = 300


def measure(plan: Plan) -> str:
    rows = [
        *_rows(plan, DEFAULT_CHUNK_BYTES, [max(plan.chunks // 2000, 16)]),
        *_rows(plan, BLOCK_BYTES, [plan.chunks // TIMES, plan.chunks]),
    ]
    header = ["Chunks", "Index, bytes a chunk", "Start, s", "Start, cold, s", "Memory, MiB"]
    return markdown(header, rows) + (
        "\n\nA start lasts from launching the process until a read that it serves has returned, "
        "with its index in the page cache or, when cold, not. Each is timed once."
    )


def _rows(plan: Plan, chunk_bytes: int, stages: Sequence[int]) -> Iterator[list[str]]:
    """One disk, when it has each of these numbers of chunks."""
    size = f"{chunk_bytes // MIB} MiB" if chunk_bytes >= MIB else f"{chunk_bytes // 1024} KiB"
    with (
        work_directory(plan.parent, 2 * stages[-1] * chunk_bytes) as directory,
        Services(directory / "cluster", _ADDRESS).running(disks=1, replicas=1) as services,
    ):
        services.start_storage(_NAME, _ADDRESS)
        services.wait_until_healthy()
        with services.connect() as client:
            client.set_layout("/", chunk_bytes=chunk_bytes)
            made = 0
            for chunks in stages:
                say(f"writing up to {chunks:,} chunks of {size}")
                made, sample = _fill(client, made, chunks, chunk_bytes, plan.fill_seconds)
                warm, pid = _restart(services, client, sample, cold=False)
                memory = f"{own_memory_bytes(pid) / MIB:.0f}"
                cold, _ = _restart(services, client, sample, cold=True)
                title = f"{made:,} of {size}"
                if made < chunks:
                    title += f" (**short of {chunks:,}**; give more `--fill-seconds`)"
                index = f"{_index_bytes(services) / made:,.0f}"
                say(f"{title}: {index} bytes each; starts in {warm:.1f} s, or {cold:.1f} s cold")
                yield [title, index, f"{warm:.1f}", f"{cold:.1f}", memory]


def _fill(
    client: Client, made: int, chunks: int, chunk_bytes: int, seconds: float
) -> tuple[int, Sample]:
    """How many there are after that time at the latest, and the last file."""
    deadline = time.monotonic() + seconds
    while True:
        count = min(_MOST_FILE_CHUNKS, chunks - made)
        sample = Sample.new(PurePosixPath(f"/{made}"), count * chunk_bytes)
        write(client, sample)
        made += count
        if made == chunks or time.monotonic() > deadline:
            return made, sample


def _restart(services: Services, client: Client, sample: Sample, cold: bool) -> tuple[float, int]:
    """The seconds, and the new process's id."""
    read = random_reads(client, sample, 64)
    services.stop(_NAME)
    os.sync()
    warm = WarmFiles()
    try:
        if cold:
            evict([services.data_directory(_NAME)])
        else:
            warm.hold_file(services.data_directory(_NAME) / "index")
        start = time.monotonic()
        pid = services.start_storage(_NAME, _ADDRESS)
        while True:
            try:
                read()
                return time.monotonic() - start, pid
            except TimeoutError:
                services.check_alive()
                if time.monotonic() > start + _START_SECONDS:
                    raise
    finally:
        warm.release()


def _index_bytes(services: Services) -> int:
    """What LMDB has used of its file, free pages included, but not the room kept ahead of that."""
    path = str(services.data_directory(_NAME) / "index")
    with lmdb.open(path, subdir=False, readonly=True, lock=False) as index:
        return int((index.info()["last_pgno"] + 1) * index.stat()["psize"])
