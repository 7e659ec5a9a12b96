"""The workloads. Each checks what it reads, on the clock."""

import mmap
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from emberfs.bench.jobs import run_jobs
from emberfs.bench.pattern import BLOCK_BYTES, Numbers, Pattern, WrongDataError, block_numbers
from emberfs.bench.settings import Settings, Workload
from emberfs.bench.target import MIB, ReadMode, Target, scratch_folder

_WRITE_BYTES = 4 * MIB
_UNBATCHED_JOBS = 16
# Enough single reads between checks to hide NumPy's cost per call, few enough to end on time.
_UNBATCHED_READS = 32


@dataclass(frozen=True)
class Measurement:
    name: str
    rate: float
    unit: str
    seconds: float
    method: str


@dataclass(frozen=True)
class Sample:
    """A file, or a folder of small files, and what it must hold."""

    path: PurePosixPath
    size_bytes: int
    pattern: Pattern
    check_every: int = 1  # Blocks of a large file.

    @classmethod
    def new(cls, path: PurePosixPath, size_bytes: int) -> "Sample":
        # A seed of its own, so that data left by an earlier run cannot pass.
        return cls(path, size_bytes, Pattern(secrets.randbits(64)))

    def verify(self, data: memoryview, numbers: Numbers) -> None:
        self.pattern.verify(data, numbers, repr(str(self.path)), self.check_every)


class Workloads:
    def __init__(self, target: Target, settings: Settings) -> None:
        self.target = target
        self.jobs = settings.jobs or (1 if target.batches else _UNBATCHED_JOBS)
        self._batch = settings.batch if target.batches else _UNBATCHED_READS
        self._seconds = settings.seconds
        self._cached_until = 0.0

    def write(self, sample: Sample) -> Measurement:
        buffer = _aligned(_WRITE_BYTES)

        def pieces() -> Iterator[memoryview]:
            for offset in range(0, sample.size_bytes, _WRITE_BYTES):
                piece = buffer[: sample.size_bytes - offset]
                sample.pattern.fill(piece, block_numbers(offset, len(piece)))
                yield piece

        start = time.monotonic()
        self.target.write_stream(sample.path, pieces())
        seconds = time.monotonic() - start
        method = f"{_WRITE_BYTES // MIB} MiB at a time, then fsync"
        return Measurement("write", sample.size_bytes / MIB / seconds, "MiB/s", seconds, method)

    def read(self, sample: Sample, mode: ReadMode) -> Measurement:
        buffer = _aligned(mode.request_bytes)
        name = repr(str(sample.path))
        offset = 0
        # Opening is off the clock: dropping a large file's cached pages takes a while.
        with self.target.open_stream(sample.path, mode) as read_next:
            start = time.monotonic()
            while offset < sample.size_bytes:
                piece = buffer[: sample.size_bytes - offset]
                filled = 0
                while filled < len(piece) and (count := read_next(piece[filled:])):
                    filled += count
                sample.verify(piece[:filled], block_numbers(offset, len(piece)))
                offset += filled
            seconds = time.monotonic() - start
            if read_next(buffer):
                raise WrongDataError(f"{name} is longer than the {offset} bytes written")
        method = f"{mode.name}, {mode.request_bytes // MIB} MiB at a time"
        return Measurement("read", offset / MIB / seconds, "MiB/s", seconds, method)

    def random(self, sample: Sample, distinct: int | None = None) -> Measurement:
        """With `distinct`, no block is read twice, and it ends after that many at the latest."""
        blocks = sample.size_bytes // BLOCK_BYTES
        chosen = np.random.default_rng().choice(blocks, distinct or 0, replace=False)

        def batches(number: int) -> Iterator[Numbers]:
            generator = np.random.default_rng()
            while distinct is None:
                yield generator.integers(blocks, size=self._batch)
            ours = chosen[number :: self.jobs]
            yield from (ours[at : at + self._batch] for at in range(0, len(ours), self._batch))

        @contextmanager
        def job(number: int) -> Iterator[Callable[[], int]]:
            buffer = _aligned(self._batch * BLOCK_BYTES)

            def work() -> int:
                count, end = 0, time.monotonic() + self._seconds
                for numbers in batches(number):
                    filled = read_blocks(
                        buffer[: len(numbers) * BLOCK_BYTES], numbers * BLOCK_BYTES
                    )
                    sample.verify(buffer[:filled], numbers)
                    count += len(numbers)
                    if time.monotonic() >= end:
                        break
                return count

            with self.target.open_blocks(sample.path) as read_blocks:
                yield work

        count, seconds = run_jobs(job, self.jobs)
        method = _parallelism(self.jobs, self._batch if self.target.batches else 1)
        return Measurement("random", count / seconds, "reads/s", seconds, method)

    def create_small(self, sample: Sample) -> Measurement:
        """Small file number i holds block i. Each job has a folder, and so a lock, to itself."""
        self.target.make_folder(sample.path)
        for number in range(self._small_jobs(sample)):
            self.target.make_folder(sample.path / str(number))

        def create(paths: list[str], numbers: Numbers) -> None:
            data = memoryview(bytearray(len(paths) * BLOCK_BYTES))
            sample.pattern.fill(data, numbers)
            blocks = (data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))
            self.target.write_files(dict(zip(paths, blocks, strict=True)))

        return self._small("small_create", sample, create, self.target.batches)

    def stat_small(self, sample: Sample) -> Measurement:
        def stat(paths: list[str], numbers: Numbers) -> None:
            for path, size in zip(paths, self.target.file_sizes(paths), strict=True):
                if size != BLOCK_BYTES:
                    raise WrongDataError(f"{path!r} has {size} bytes instead of {BLOCK_BYTES}")

        self._outwait_cache()
        return self._small("small_stat", sample, stat, batched=False)

    def read_small(self, sample: Sample) -> Measurement:
        def read(paths: list[str], numbers: Numbers) -> None:
            data = memoryview(b"".join(self.target.read_files(paths)))
            sample.pattern.verify(data, numbers, f"the small files in {str(sample.path)!r}")

        self._outwait_cache()
        return self._small("small_read", sample, read, self.target.batches)

    def _small_jobs(self, sample: Sample) -> int:
        return min(self.jobs, sample.size_bytes // BLOCK_BYTES)

    def _small(
        self, name: str, sample: Sample, step: Callable[[list[str], Numbers], None], batched: bool
    ) -> Measurement:
        jobs = self._small_jobs(sample)

        def job(number: int) -> AbstractContextManager[Callable[[], int]]:
            numbers = block_numbers(0, sample.size_bytes)[number::jobs]
            paths = [f"{sample.path}/{number}/{file}" for file in numbers.tolist()]

            def work() -> int:
                for at in range(0, len(paths), self._batch):
                    step(paths[at : at + self._batch], numbers[at : at + self._batch])
                return len(paths)

            return nullcontext(work)

        count, seconds = run_jobs(job, jobs)
        self._cached_until = time.monotonic() + self.target.cache_seconds
        method = _parallelism(jobs, min(self._batch, -(-count // jobs)) if batched else 1)
        return Measurement(name, count / seconds, "files/s", seconds, method)

    def _outwait_cache(self) -> None:
        time.sleep(max(0.0, self._cached_until - time.monotonic()))


def run(
    target: Target, parent: PurePosixPath, settings: Settings, chosen: Collection[Workload]
) -> list[Measurement]:
    """Run the chosen workloads in a scratch folder under `parent`."""
    workloads = Workloads(target, settings)
    results = []
    with scratch_folder(target, parent) as folder:
        if set(chosen) - {Workload.SMALL}:
            large = Sample.new(folder / "large", settings.size_bytes)
            written = workloads.write(large)
            if Workload.WRITE in chosen:
                results.append(written)
            if Workload.READ in chosen:
                reads = [workloads.read(large, mode) for mode in target.read_modes(large.path)]
                results.append(max(reads, key=lambda read: read.rate))
            if Workload.RANDOM in chosen:
                results.append(workloads.random(large))
        if Workload.SMALL in chosen:
            small = Sample.new(folder / "small", settings.files * BLOCK_BYTES)
            results.append(workloads.create_small(small))
            results.append(workloads.stat_small(small))
            results.append(workloads.read_small(small))
    return results


def _parallelism(jobs: int, batch: int) -> str:
    processes = "1 job" if jobs == 1 else f"{jobs} jobs"
    return processes if batch == 1 else f"{processes}, batches of {batch}"


def _aligned(size_bytes: int) -> memoryview:
    """Page-aligned for O_DIRECT, and already faulted in."""
    return memoryview(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
