"""Steps on one large file. Each checks what it reads."""

from collections.abc import Callable
from itertools import cycle

import numpy as np

from benchmarks.growth.crowd import Step
from emberfs import Client
from emberfs.bench.api import ApiTarget
from emberfs.bench.pattern import BLOCK_BYTES, block_numbers
from emberfs.bench.settings import Settings
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Sample, Workloads


def write(client: Client, sample: Sample) -> None:
    Workloads(ApiTarget(client), Settings()).write(sample)


def random_reads(client: Client, sample: Sample, batch: int) -> Step:
    """Counts reads of 4 KiB."""
    file, buffer = client.open(sample.path, "rb"), memoryview(bytearray(batch * BLOCK_BYTES))
    generator = np.random.default_rng()

    def step() -> int:
        numbers = generator.integers(sample.size_bytes // BLOCK_BYTES, size=batch)
        if batch == 1:
            filled = file.preadinto(buffer, int(numbers[0]) * BLOCK_BYTES)
        else:
            filled = file.readinto_ranges(buffer, numbers * BLOCK_BYTES, BLOCK_BYTES)
        sample.verify(buffer[:filled], numbers)
        return batch

    return step


def sequential_reads(client: Client, sample: Sample, buffer: memoryview) -> Step:
    """Counts MiB. It starts anywhere, and goes round. Nothing is read ahead or kept."""
    request_bytes = min(len(buffer), sample.size_bytes)
    file = client.open(sample.path, "rb")
    places = np.arange(sample.size_bytes // request_bytes) * request_bytes
    offsets = cycle(np.roll(places, np.random.default_rng().integers(len(places))).tolist())

    def step() -> int:
        offset = next(offsets)
        filled = file.preadinto(buffer[:request_bytes], offset)
        sample.verify(buffer[:filled], block_numbers(offset, request_bytes))
        return request_bytes // MIB

    return step


def durable_writes(client: Client, path: str, size_bytes: int, count: int) -> Step:
    """Over the same bytes each time, so that the cluster does not grow."""
    file, data = client.open(path, "xb"), np.random.default_rng().bytes(size_bytes)

    def step() -> int:
        file.pwrite(data, 0)
        file.fsync()
        return count

    return step


def counted(call: Callable[[], object]) -> Step:
    def step() -> int:
        call()
        return 1

    return step
