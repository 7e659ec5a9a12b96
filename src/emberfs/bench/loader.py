"""Shuffled samples of one size, through PyTorch's DataLoader."""

import errno
import mmap
import os
import secrets
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from emberfs import Client
from emberfs.bench.api import ApiTarget
from emberfs.bench.applications import Step
from emberfs.bench.directory import DirectoryTarget
from emberfs.bench.pattern import BLOCK_BYTES, Pattern, block_numbers
from emberfs.bench.settings import Settings
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Measurement
from emberfs.errors import SetupError
from emberfs.workloads.data import ShuffleSampler, TokenDataset

_SHARDS = 4
_WRITE_BYTES = 4 * MIB
# A batched read needs no processes to keep requests in flight; single reads need a process
# or a thread each. Threads spare the copy into shared memory, as a batched read does.
_API_WORKERS = (0, 2, 4)
_MOUNT_WORKERS = (0, 4, 8, 16)
_MOUNT_THREADS = 16
_PREFETCHED_BATCHES = 2


@dataclass(frozen=True)
class _Shape:
    name: str
    sample_bytes: int
    batch_samples: int


# 28 blocks are 114,688 bytes: about an ImageNet image, in a size that O_DIRECT accepts.
_SHAPES = (_Shape("loader_4k", BLOCK_BYTES, 1024), _Shape("loader_115k", 28 * BLOCK_BYTES, 128))
_UNIT_BYTES = _SHAPES[-1].sample_bytes


class Job:
    def __init__(self, client: Client | None, folder: PurePosixPath, settings: Settings) -> None:
        units = settings.size_bytes // _UNIT_BYTES
        if not units:
            raise SetupError("the workload loader has samples of 112KiB; give at least that --size")
        shards = min(_SHARDS, units)
        self._client, self._settings = client, settings
        self._paths = [folder / f"shard-{number}.bin" for number in range(shards)]
        # Whole samples of either size, so that block numbers run on from shard to shard.
        self._shard_bytes = units // shards * _UNIT_BYTES
        self._pattern = Pattern(secrets.randbits(64))

    def prepare(self) -> None:
        target = ApiTarget(self._client) if self._client else DirectoryTarget()
        for number, path in enumerate(self._paths):
            target.write_stream(path, self._pieces(number * self._shard_bytes))

    def steps(self) -> Sequence[Step]:
        counts = _API_WORKERS if self._client else _MOUNT_WORKERS
        jobs = self._settings.jobs
        return [partial(self._each, shape, (jobs,) if jobs else counts) for shape in _SHAPES]

    def _pieces(self, start: int) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(_WRITE_BYTES))
        for offset in range(0, self._shard_bytes, _WRITE_BYTES):
            piece = buffer[: self._shard_bytes - offset]
            self._pattern.fill(piece, block_numbers(start + offset, len(piece)))
            yield piece

    def _each(self, shape: _Shape, counts: Sequence[int]) -> list[Measurement]:
        return [self._measure(shape, workers) for workers in counts]

    def _measure(self, shape: _Shape, workers: int) -> Measurement:
        dataset: TokenDataset | _MountDataset
        if self._client:
            dataset = TokenDataset(self._client, self._paths, shape.sample_bytes, dtype=np.uint8)
            how = "TokenDataset"
        else:
            threads = 1 if workers else _MOUNT_THREADS
            dataset = _MountDataset(self._paths, self._shard_bytes, shape.sample_bytes, threads)
            how = "pread, " + ("O_DIRECT" if dataset.direct else "pages dropped")
            how += "" if workers else f", {threads} threads"
        batch_samples = min(shape.batch_samples, self._settings.batch, len(dataset))
        feed = _Feed(len(dataset), batch_samples)
        blocks = np.arange(shape.sample_bytes // BLOCK_BYTES)
        name = f"the data set in {str(self._paths[0].parent)!r}"
        try:
            with warnings.catch_warnings():
                # More workers than cores is right for those that mostly wait.
                warnings.filterwarnings("ignore", "This DataLoader will create")
                loader = torch.utils.data.DataLoader(
                    dataset,
                    batch_sampler=feed,
                    num_workers=workers,
                    collate_fn=torch.from_numpy,
                    prefetch_factor=_PREFETCHED_BATCHES if workers else None,
                    multiprocessing_context="fork" if workers else None,
                    persistent_workers=bool(workers),
                )
                # The first pass starts the workers. Each runs dry, so that the timed one neither
                # finds batches ready nor leaves any behind.
                for limit_seconds in (0.0, self._settings.seconds):
                    start, count = time.monotonic(), 0
                    feed.begin(start + limit_seconds, least_batches=max(workers, 1))
                    for number, batch in enumerate(loader):
                        numbers = np.array(feed.sent.pop(number))[:, None] * len(blocks) + blocks
                        self._pattern.verify(batch.numpy().data, numbers.ravel(), name)
                        count += len(batch)
                        seconds = time.monotonic() - start
        finally:
            loader = None  # Ends the workers.
            dataset.close()
        method = f"{how}, {workers} workers, batches of {batch_samples}"
        return Measurement(shape.name, count / seconds, "samples/s", seconds, method)


class _Feed:
    """Batches of shuffled indexes, epoch after epoch, until a deadline."""

    def __init__(self, samples: int, batch_samples: int) -> None:
        sampler = ShuffleSampler(samples, seed=secrets.randbits(64), rank=0, world_size=1)
        self._indexes = chain.from_iterable(repeat(sampler))
        self._batch_samples = batch_samples

    def begin(self, deadline: float, least_batches: int) -> None:
        self.sent: dict[int, list[int]] = {}
        self._deadline, self._least_batches = deadline, least_batches

    def __iter__(self) -> Iterator[list[int]]:
        number = 0
        while number < self._least_batches or time.monotonic() < self._deadline:
            self.sent[number] = batch = list(islice(self._indexes, self._batch_samples))
            yield batch
            number += 1


class _MountDataset:
    """One system call for each sample, past the page cache and straight into its batch."""

    def __init__(
        self, paths: Sequence[PurePosixPath], shard_bytes: int, sample_bytes: int, threads: int
    ) -> None:
        self._paths, self._sample_bytes = paths, sample_bytes
        self._shard_samples = shard_bytes // sample_bytes
        self._descriptors: dict[int, int] = {}
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads) if threads > 1 else None
        try:
            os.close(os.open(paths[0], os.O_RDONLY | os.O_DIRECT))
            self.direct = True
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.direct = False

    def __len__(self) -> int:
        return len(self._paths) * self._shard_samples

    def __getitems__(self, indexes: Sequence[int]) -> NDArray[Any]:
        size_bytes = len(indexes) * self._sample_bytes
        memory = np.empty(size_bytes + mmap.PAGESIZE, np.uint8)
        # O_DIRECT needs aligned memory.
        batch = memory[-memory.ctypes.data % mmap.PAGESIZE :][:size_bytes].reshape(len(indexes), -1)
        places = (divmod(index, self._shard_samples) for index in indexes)
        reads = [
            (self._descriptor(shard), row, sample * self._sample_bytes)
            for row, (shard, sample) in zip(batch, places, strict=True)
        ]
        if self._pool:
            list(self._pool.map(self._read, [iter(reads)] * self._threads))
        else:
            self._read(iter(reads))
        return batch

    def _read(self, reads: Iterator[tuple[int, Any, int]]) -> None:
        for descriptor, row, offset in reads:
            count = os.preadv(descriptor, [row], offset)
            if count < self._sample_bytes:
                row[count:] = 0  # It may still hold the right bytes, from an earlier batch.
            if not self.direct:
                os.posix_fadvise(descriptor, offset, count, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _descriptor(self, shard: int) -> int:
        if shard not in self._descriptors:
            flags = os.O_RDONLY | (os.O_DIRECT if self.direct else 0)
            self._descriptors[shard] = descriptor = os.open(self._paths[shard], flags)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return self._descriptors[shard]
