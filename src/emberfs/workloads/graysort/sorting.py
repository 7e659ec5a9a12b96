"""The two phases: cut each stretch of input by key into a run, then sort each partition.

A run is a file: where each partition starts and the last one ends, then the records.
"""

import time
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from emberfs import Client
from emberfs.workloads.graysort.records import (
    KEY_BYTES,
    PIECE_RECORDS,
    RECORD_BYTES,
    Keys,
    empty,
    in_order,
    partitions_of,
    ranks,
    sorted_order,
)
from emberfs.workloads.graysort.storage import Path, Scratch, Stretch, publishing
from emberfs.workloads.graysort.workers import start_workers

MEMORY_BYTES = 128 << 20
MIN_MEMORY_BYTES = 1 << 20
WORKING_BYTES_PER_RECORD = 160
"""The record, and what `sorted_order` needs for it when all keys tie."""
MAX_PARTITIONS = 1 << 16
SAMPLES_PER_PARTITION = 256
HEADROOM = 1.5
"""With that many samples, about one partition in 10**11 exceeds the mean by this factor."""
RUNS_AT_ONCE = 1024
_INDEX = np.dtype("<i8")


@dataclass(frozen=True)
class Report:
    records: int
    partitions: int
    workers: int
    partition_seconds: float
    sort_seconds: float
    peak_memory_bytes: int
    """The largest resident size of any one worker."""

    @property
    def seconds(self) -> float:
        return self.partition_seconds + self.sort_seconds

    @property
    def gib_per_minute(self) -> float:
        return self.records * RECORD_BYTES / (1 << 30) / (self.seconds / 60)


def sort(
    fs: Client,
    source: Path,
    destination: Path,
    *,
    memory_bytes: int = MEMORY_BYTES,
    workers: int | None = None,
    ray: bool = False,
) -> Report:
    """Sorts a file or directory of records, stably, into the new directory `destination`.

    Each worker holds at most `memory_bytes` of records and their order.
    """
    if not memory_bytes >= MIN_MEMORY_BYTES:
        raise ValueError(f"memory_bytes={memory_bytes} is too little; give 1 MiB or more")
    capacity = int(memory_bytes) // WORKING_BYTES_PER_RECORD
    start = time.monotonic()
    stretch = Stretch.find(fs, source)
    total = len(stretch)
    needed = -(-total // int(capacity / HEADROOM))
    if needed > MAX_PARTITIONS:
        enough_mib = int(memory_bytes * needed / MAX_PARTITIONS / (1 << 20)) + 2
        raise ValueError(
            f"{total:,} records need more than {MAX_PARTITIONS:,} partitions; "
            f"raise memory_bytes to {enough_mib} MiB"
        )
    with publishing(fs, destination) as scratch, start_workers(fs, workers, ray) as pool:
        partitions = min(max(needed, pool.count), total, MAX_PARTITIONS)
        splitters = _choose_splitters(fs, stretch, partitions)
        inputs = stretch.split(min(capacity, total // pool.count + 1))
        runs = len(pool.map(partial(_write_run, scratch, splitters), enumerate(inputs)))
        middle = time.monotonic()
        counts = pool.map(partial(_sort_partition, scratch, runs, capacity), range(partitions))
    seconds = middle - start, time.monotonic() - middle
    return Report(sum(counts), partitions, pool.count, *seconds, pool.peak_memory_bytes)


def _choose_splitters(fs: Client, stretch: Stretch, partitions: int) -> Keys:
    """Quantiles of a sample. Ranks are distinct and the draw is fresh, so no input defeats it."""
    count = partitions * SAMPLES_PER_PARTITION
    numbers = np.sort(np.random.default_rng().integers(max(len(stretch), 1), size=count))
    keys = np.empty((count, KEY_BYTES), np.uint8)
    for start in range(0, count, PIECE_RECORDS):
        some = slice(start, start + PIECE_RECORDS)
        keys[some] = stretch.read_starts(fs, numbers[some], KEY_BYTES)
    sample = ranks(keys, numbers)
    sample.sort()
    return sample[SAMPLES_PER_PARTITION::SAMPLES_PER_PARTITION].copy()


def _write_run(scratch: Scratch, splitters: Keys, fs: Client, task: tuple[int, Stretch]) -> None:
    number, stretch = task
    records = stretch.read(fs)
    partitions = partitions_of(records, stretch.first, splitters)
    index = np.zeros(len(splitters) + 2, _INDEX)
    index[1:] = np.bincount(partitions, minlength=len(splitters) + 1).cumsum() * RECORD_BYTES
    index += index.nbytes
    pieces = in_order(records, partitions.argsort(kind="stable"))
    scratch.write(fs, scratch.run(number), chain([index], pieces))


def _sort_partition(scratch: Scratch, runs: int, capacity: int, fs: Client, number: int) -> int:
    records, count = empty(capacity), 0  # Pages that stay untouched cost nothing.
    for first in range(0, runs, RUNS_AT_ONCE):
        paths = [scratch.run(run) for run in range(first, min(first + RUNS_AT_ONCE, runs))]
        edges = np.empty((len(paths), 2), _INDEX)
        fs.readinto_ranges(edges, paths, [number * _INDEX.itemsize] * len(paths), edges[0].nbytes)
        lengths = edges[:, 1] - edges[:, 0]
        if count + lengths.sum() // RECORD_BYTES > capacity:
            raise MemoryError(
                f"partition {number} outgrew memory_bytes, as when the input changes during the "
                "sort; leave the input alone and sort again"
            )
        count += fs.readinto_ranges(records[count:], paths, edges[:, 0], lengths) // RECORD_BYTES
    records = records[:count]
    scratch.write(fs, scratch.part(number), in_order(records, sorted_order(records)))
    return count
