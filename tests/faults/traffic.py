"""Readers and a writer that keep going through the public API, and note their longest call."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

from emberfs.chunk import BLOCK_BYTES
from tests.support.cluster import wait_until

CHUNK_BYTES = 64 << 10
PAUSE_SECONDS = 0.02
_numbers = itertools.count()


class Traffic:
    """One file, whose first half rests while its second is rewritten. Each half spans the stripe.

    Leaving the context raises the first error that any of them met.
    """

    def __init__(self, services, stripe):
        self.longest_seconds = dict.fromkeys(("read", "read of changing data", "write"), 0.0)
        self._services = services
        self._stripe = stripe
        self._directory = f"/traffic-{next(_numbers)}"
        self._path = f"{self._directory}/file"
        self._resting = Random(0).randbytes(stripe * CHUNK_BYTES)
        self._acknowledged = 0
        self._calls = dict.fromkeys(self.longest_seconds, 0)
        self._stop = threading.Event()

    def __enter__(self):
        with ExitStack() as stack:
            clients = [stack.enter_context(self._services.connect()) for _ in self._calls]
            fs = clients[0]
            fs.mkdir(self._directory)
            fs.set_layout(self._directory, chunk_bytes=CHUNK_BYTES, stripe=self._stripe)
            fs.write_files({self._path: self._resting + bytes(len(self._resting))})
            self.chains = list(self._services.chains_of(fs.stat(self._path).st_ino).values())
            pool = stack.enter_context(ThreadPoolExecutor(len(clients)))
            stack.callback(self._stop.set)
            jobs = zip(self._calls, (self._read, self._follow, self._write), clients, strict=True)
            self._jobs = [pool.submit(self._repeat, *job) for job in jobs]
            self.wait_for_progress()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()
        for job in self._jobs:
            job.result()

    def wait_for_progress(self):
        """Until each has finished calls that it began after now."""
        goals = {kind: count + 3 for kind, count in self._calls.items()}

        def all_progressed():
            for job in self._jobs:
                if job.done():
                    job.result()
            return all(self._calls[kind] >= goal for kind, goal in goals.items())

        wait_until(all_progressed, "the readers and the writer go on")

    def _repeat(self, kind, call, fs):
        while not self._stop.wait(PAUSE_SECONDS):
            started = time.monotonic()
            call(fs)
            self.longest_seconds[kind] = max(self.longest_seconds[kind], time.monotonic() - started)
            self._calls[kind] += 1

    def _starts(self):
        return range(len(self._resting), 2 * len(self._resting), CHUNK_BYTES)

    def _read(self, fs):
        with fs.open(self._path, "rb") as file:
            assert file.read_ranges([0], [len(self._resting)])[0] == self._resting

    def _follow(self, fs):
        least = self._acknowledged
        with fs.open(self._path, "rb") as file:
            stamps = file.read_ranges(list(self._starts()), [8] * self._stripe)
        assert min(int.from_bytes(stamp) for stamp in stamps) >= least, "a read was stale"

    def _write(self, fs):
        with fs.open(self._path, "r+b") as file:
            for start in self._starts():
                file.pwrite((self._acknowledged + 1).to_bytes(8) * 512, start)
        self._acknowledged += 1


def overwrite_a_hundredth(fs, path, data):
    """Of the file and of `data`, its bytes, in blocks at random. Returns how many changed."""
    random, blocks = Random(1), len(data) // BLOCK_BYTES
    starts = [block * BLOCK_BYTES for block in random.sample(range(blocks), blocks // 100)]
    with fs.open(path, "r+b") as file:
        for start in starts:
            data[start : start + BLOCK_BYTES] = block = random.randbytes(BLOCK_BYTES)
            file.pwrite(block, start)
    return len(starts) * BLOCK_BYTES
