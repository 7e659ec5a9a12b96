"""The KV cache: puts, gets while another process writes and evicts, and removals."""

import multiprocessing
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import PurePosixPath

import numpy as np

from emberfs import Client
from emberfs.bench.api import ApiTarget
from emberfs.bench.applications import Step
from emberfs.bench.pattern import BLOCK_BYTES, Numbers, Pattern, block_numbers
from emberfs.bench.settings import Settings
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Measurement, Sample, Workloads
from emberfs.errors import SetupError
from emberfs.workloads.kvcache import KVCache, Namespace

# Llama 3 8B in bfloat16 keeps 128 KiB for each token.
_BLOCK_TOKENS = 16
_KV_BLOCK_BYTES = 2 * MIB
_PROMPT_BLOCKS = 32
_RIVAL_PUTS_PER_SECOND = 2
_RIVAL_BLOCKS = 4
_WARMING_PASSES = 8
"""Large writes go past the page cache, and each replica fills its own as it is read. After this
many passes, at most 4% of the reads of three replicas still go to a disk."""
# A busy machine should show as a low rate, not as misses.
_TIMEOUT_SECONDS = 60.0


class Job:
    def __init__(self, client: Client | None, folder: PurePosixPath, settings: Settings) -> None:
        if client is None:
            raise SetupError("the workload kvcache needs the Python API; leave out --dir")
        self._client, self._folder, self._settings = client, folder, settings
        pages = max(1, settings.size_bytes // _PROMPT_BLOCKS // BLOCK_BYTES)
        self._namespace = _namespace(min(_KV_BLOCK_BYTES, pages * BLOCK_BYTES))
        self._buffer = np.ones(_PROMPT_BLOCKS * self._namespace.block_bytes, np.uint8).data
        self._prompts = max(1, settings.size_bytes // len(self._buffer))
        self._file = Sample.new(folder / "sequential", self._prompts * len(self._buffer))
        self._target = ApiTarget(client)
        self._workloads = Workloads(self._target, settings)
        self._pattern = Pattern(0)

    def prepare(self) -> None:
        self._workloads.write(self._file)

    def steps(self) -> Sequence[Step]:
        return self._put, self._sequential, self._get, self._removals

    def _put(self) -> list[Measurement]:
        """Leaves the cache full, with prompts that nobody reads as its oldest."""
        self._client.rmtree(self._folder / "cache", ignore_errors=True)
        self._pattern = Pattern(secrets.randbits(64))
        cold = range(self._prompts, self._prompts + max(1, self._prompts // 8))
        with self._open("cache", cold.stop * len(self._buffer) * 10 // 9 + 1) as cache:
            for prompt in cold:
                self._put_prompt(cache, prompt)
            start = time.monotonic()
            for prompt in range(self._prompts):
                self._put_prompt(cache, prompt)
            seconds = time.monotonic() - start
        method = f"{self._shape()}, durable, into a cache with room"
        rate = self._file.size_bytes / MIB / seconds
        return [Measurement("kv_put", rate, "MiB/s", seconds, method)]

    def _put_prompt(self, cache: KVCache, prompt: int) -> None:
        self._pattern.fill(self._buffer, self._numbers(prompt, len(self._buffer)))
        _put_all(cache, self._namespace, _tokens(prompt, _PROMPT_BLOCKS), self._buffer)

    def _sequential(self) -> list[Measurement]:
        modes, results = self._target.read_modes(self._file.path), []
        first, *_ = (self._workloads.read(self._file, modes[0]) for _ in range(_WARMING_PASSES))
        for mode in modes:
            reads = [self._workloads.read(self._file, mode)]
            while (seconds := sum(r.seconds for r in reads)) < self._settings.seconds / len(modes):
                reads.append(self._workloads.read(self._file, mode))
            rate = len(reads) * self._file.size_bytes / MIB / seconds
            method = f"one file, {reads[0].method}, with nothing else running"
            results.append(Measurement("kv_sequential", rate, "MiB/s", seconds, method))
        method = f"the first read after the write, {first.method}"
        return [
            Measurement("kv_sequential_first", first.rate, "MiB/s", first.seconds, method),
            max(results, key=lambda result: result.rate),
        ]

    def _get(self) -> list[Measurement]:
        with self._open("cache", evict=False) as cache:
            first = self._get_during_eviction(cache, "kv_get_first", 0.0)
            for _ in range(_WARMING_PASSES - 1):
                self._get_all(cache)
            return [first, self._get_during_eviction(cache, "kv_get", self._settings.seconds)]

    def _get_during_eviction(self, cache: KVCache, name: str, least_seconds: float) -> Measurement:
        """One pass; with `least_seconds`, as many as fill them and see an eviction."""
        read_bytes = passes = 0
        with self._rival() as rival_lives:
            before = cache.usage().removed_blocks
            start = time.monotonic()
            while True:
                read_bytes, passes = read_bytes + self._get_all(cache), passes + 1
                seconds = time.monotonic() - start
                if seconds >= least_seconds:
                    removed = cache.usage().removed_blocks - before
                    if removed or not least_seconds:
                        break
                    if seconds > least_seconds + _TIMEOUT_SECONDS or not rival_lives():
                        raise SetupError("the KV cache's evictor removed nothing; run it again")
        hits = read_bytes / (passes * self._file.size_bytes)
        method = (
            f"{self._shape()}, {hits:.0%} hits; meanwhile a second process put "
            f"up to {_RIVAL_PUTS_PER_SECOND} prompts of {_RIVAL_BLOCKS} blocks a second, "
            f"and evicted {removed} blocks"
        )
        return Measurement(name, read_bytes / MIB / seconds, "MiB/s", seconds, method)

    def _get_all(self, cache: KVCache) -> int:
        read_bytes = 0
        for prompt in np.random.default_rng().permutation(self._prompts).tolist():
            found = cache.get(self._namespace, _tokens(prompt, _PROMPT_BLOCKS), self._buffer)
            data = self._buffer[: found // _BLOCK_TOKENS * self._namespace.block_bytes]
            self._pattern.verify(data, self._numbers(prompt, len(data)), "the KV cache")
            read_bytes += len(data)
        return read_bytes

    @contextmanager
    def _rival(self) -> Iterator[Callable[[], bool]]:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=self._write_and_evict, args=(theirs, ours))
        with ours:
            with theirs:
                process.start()
            try:
                with suppress(EOFError):
                    ours.recv()
                yield process.is_alive
            finally:
                ours.close()
                process.join(_TIMEOUT_SECONDS)
                process.kill()

    def _write_and_evict(self, pipe: Connection, parents: Connection) -> None:
        # The parent alone answers an interrupt. Its end of the pipe closes however it ends.
        for interrupt in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(interrupt, signal.SIG_IGN)
        parents.close()
        data = secrets.token_bytes(_RIVAL_BLOCKS * self._namespace.block_bytes)
        with self._open("cache") as cache, suppress(ConnectionError):
            pipe.send(None)
            due = time.monotonic()
            while not pipe.poll(max(0.0, due - time.monotonic())):
                cache.put(self._namespace, _tokens(secrets.randbits(62), _RIVAL_BLOCKS), data)
                due += 1 / _RIVAL_PUTS_PER_SECOND

    def _removals(self) -> list[Measurement]:
        namespace, count = _namespace(BLOCK_BYTES), self._settings.files
        with self._open("small", 1 << 40) as cache:
            for prompt, first in enumerate(range(0, count, 256)):
                blocks = min(256, count - first)
                _put_all(cache, namespace, _tokens(prompt, blocks), b"\1" * blocks * BLOCK_BYTES)
        with self._open("small", 1, evict=False) as cache:
            start = time.monotonic()
            removed = cache.evict()
            seconds = time.monotonic() - start
        self._client.rmtree(self._folder / "small")
        if removed != count:
            raise SetupError(f"the evictor removed {removed} of {count} blocks; run it again")
        method = f"one evictor alone lists and removes {count} blocks of 4 KiB; space returns later"
        return [Measurement("kv_removals", removed / seconds, "blocks/s", seconds, method)]

    def _open(self, name: str, capacity_bytes: int | None = None, *, evict: bool = True) -> KVCache:
        return KVCache(
            self._client,
            self._folder / name,
            capacity_bytes=capacity_bytes,
            timeout=_TIMEOUT_SECONDS,
            evict=evict,
        )

    def _numbers(self, prompt: int, size_bytes: int) -> Numbers:
        return block_numbers(prompt * len(self._buffer), size_bytes)

    def _shape(self) -> str:
        size_kib = self._namespace.block_bytes // 1024
        return f"a prompt at a time, of {_PROMPT_BLOCKS} blocks of {size_kib:,} KiB"


def _namespace(block_bytes: int) -> Namespace:
    return Namespace(
        "bench", dtype="bfloat16", layout="any", block_tokens=_BLOCK_TOKENS, block_bytes=block_bytes
    )


def _tokens(prompt: int, blocks: int) -> Numbers:
    return np.full(blocks * _BLOCK_TOKENS, prompt, np.int64)


def _put_all(
    cache: KVCache, namespace: Namespace, tokens: Numbers, data: bytes | memoryview
) -> None:
    if cache.put(namespace, tokens, data, wait_seconds=_TIMEOUT_SECONDS) != len(tokens):
        raise SetupError("the KV cache skipped a put; see `emberfs status`, or lower --size")
