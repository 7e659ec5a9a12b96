"""Read-ahead, judged by the requests and bytes that it costs."""

import asyncio
import mmap
import os
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from emberfs.client.read_ahead import ReadAhead, SegmentPool
from emberfs.runtime.tasks import Tasks

KIB, MIB = 1 << 10, 1 << 20
BUDGET_BYTES = 64 * MIB


class Counter:
    """Reads as a handle does, from files of any size, on a clock that stands still."""

    def __init__(self):
        self.pool = SegmentPool(BUDGET_BYTES, lambda: 0.0)
        self.read_bytes = self.missed_bytes = self.fetched_bytes = self.most_ahead_bytes = 0

    def open(self):
        return ReadAhead(self.pool, Tasks(), self._fetch)

    async def walk(self, file, start, size_bytes, step_bytes=128 * KIB):
        for offset in range(start, start + size_bytes, step_bytes):
            file.notice(offset, step_bytes, 1 << 50)
            self.read_bytes += step_bytes
            if await file.take(offset, step_bytes) is None:
                self.missed_bytes += step_bytes
            await asyncio.sleep(0)

    async def _fetch(self, offset, out):
        self.fetched_bytes += len(out)
        ahead_bytes = self.fetched_bytes - (self.read_bytes - self.missed_bytes)
        self.most_ahead_bytes = max(self.most_ahead_bytes, ahead_bytes)
        await asyncio.sleep(0)
        return len(out)


@pytest.mark.parametrize(("files", "streams"), [(1, 1), (1, 4), (1, 32), (32, 1)])
async def test_interleaved_streams_all_get_a_share_of_one_budget(files, streams):
    counter = Counter()
    opened = [counter.open() for _ in range(files)]
    await asyncio.gather(
        *(
            counter.walk(file, number << 30, 64 * MIB)
            for file in opened
            for number in range(streams)
        )
    )
    assert counter.missed_bytes <= files * streams * 4 * MIB
    # A stream's first segment may begin with bytes that it has already read.
    assert counter.most_ahead_bytes <= BUDGET_BYTES + files * streams * MIB


async def test_streams_that_have_ended_give_their_share_to_later_ones():
    counter = Counter()
    file = counter.open()
    for number in range(40):
        await counter.walk(file, number << 30, 32 * MIB)
    assert counter.missed_bytes <= 40 * 4 * MIB


async def test_scattered_samples_fetch_nothing_ahead_and_do_not_break_a_stream():
    counter = Counter()
    file = counter.open()
    chance = random.Random(1)

    async def sample():
        for _ in range(32):
            await counter.walk(file, chance.randrange(1 << 20, 1 << 30) * 4096, 2 * MIB)

    await sample()
    assert counter.fetched_bytes == 0
    await asyncio.gather(counter.walk(file, 0, 64 * MIB), sample(), sample())
    assert counter.missed_bytes <= 3 * 64 * MIB + MIB


def bytes_received(mount):
    with open(f"/proc/{mount.process.pid}/io") as counts:
        return int(dict(line.split(":") for line in counts)["rchar"])


def test_weights_load_lazily_and_four_threads_fetch_a_cold_mapping_once(a, b, mount_a, mount_b):
    """A GiB in all. `python -m benchmarks.mapping` times the same walk."""
    noise = np.random.default_rng(1).integers(1 << 32, size=(4 << 20) + 64, dtype=np.uint32)
    tensors = {f"layer.{n}": noise[n : n + (4 << 20)].reshape(2048, 2048) for n in range(64)}
    save_file(tensors, a / "model.safetensors")

    before = bytes_received(mount_b)
    with safe_open(b / "model.safetensors", "numpy") as lazy:
        assert np.array_equal(lazy.get_tensor("layer.40"), tensors["layer.40"])
    assert 16 * MIB <= bytes_received(mount_b) - before < 64 * MIB

    with open(b / "model.safetensors", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = bytes_received(mount_b)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:

            def walk(part):
                with memoryview(mapping)[part * 256 * MIB :][: 256 * MIB] as view:
                    zlib.crc32(view)  # Lets the other threads run meanwhile.

            with ThreadPoolExecutor(4) as pool:
                list(pool.map(walk, range(4)))
        assert 1000 * MIB < bytes_received(mount_b) - before < 1200 * MIB

    with safe_open(b / "model.safetensors", "numpy") as lazy:
        assert all(np.array_equal(lazy.get_tensor(name), tensors[name]) for name in tensors)
    (a / "model.safetensors").unlink()
    assert max(mount.peak_memory_bytes() for mount in (mount_a, mount_b)) < 300 * MIB
