"""The rows of emberfs's Python API."""

import itertools
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from benchmarks.compare.entrant import COLD_SHARE, Entrant, Method, Plan, Work, jobs_name
from benchmarks.compare.rows import API, Phase, Row
from benchmarks.systems import Cluster
from benchmarks.usage import Meter
from emberfs import Client
from emberfs.bench.api import ApiTarget
from emberfs.bench.pattern import BLOCK_BYTES
from emberfs.bench.settings import Settings
from emberfs.bench.target import MIB, ReadBlocks, ReadMode
from emberfs.bench.workloads import Measurement, Sample, Workloads

_JOBS = (1, 2)
# fio checks nothing while it reads a mount's large file. Here too all of it is checked beforehand,
# and on the clock only one block in so many.
_CHECK_EVERY = 64
# Than a mount gets, or the batches would be over too soon to be timed.
_MORE_FILES = 4


class _MeteredTarget(ApiTarget):
    """Adds up the CPU time of jobs while they read, without that of forking and connecting."""

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self.cpu_seconds = multiprocessing.Value("d")

    @contextmanager
    def open_blocks(self, path: PurePosixPath) -> Iterator[ReadBlocks]:
        with super().open_blocks(path) as read:
            start = time.process_time()
            yield read
            with self.cpu_seconds.get_lock():
                self.cpu_seconds.value += time.process_time() - start


class Api(Entrant):
    name = API

    def __init__(self, cluster: Cluster, client: Client, plan: Plan) -> None:
        self.data_directories = cluster.data_directories
        self.large = Sample.new(PurePosixPath("/large"), plan.size_bytes)
        self._cluster = cluster
        self._servers = cluster.server_pids
        self._plan = plan
        self._small_bytes = _MORE_FILES * plan.files * BLOCK_BYTES
        self._target = _MeteredTarget(client)
        settings = Settings(seconds=plan.seconds, batch=plan.batch)
        self._by_jobs = {
            jobs: Workloads(self._target, replace(settings, jobs=jobs)) for jobs in _JOBS
        }
        self._modes = self._target.read_modes(self.large.path)
        self._spot_checked = replace(self.large, check_every=_CHECK_EVERY)
        self._large_checked = False
        self._small: dict[int, Sample] = {}
        self._numbers = itertools.count()

    def meter(self) -> Meter:
        return Meter([], self._servers)

    def recover(self) -> None:
        self._servers = self._cluster.server_pids

    def prepare(self, phase: Phase) -> None:
        if phase in (Phase.WARM, Phase.COLD) and not self._large_checked:
            self._by_jobs[1].write(self.large)
            for mode in self._modes:
                self._by_jobs[1].read(self.large, mode)
            self._large_checked = True
        elif phase == Phase.SMALL:
            for jobs, workloads in self._by_jobs.items():
                self._small[jobs] = self._new_sample(self._small_bytes)
                workloads.create_small(self._small[jobs])

    def methods(self, row: Row) -> list[Method]:
        match row:
            case Row.READ_WARM | Row.READ_COLD:
                return [self._read(mode) for mode in self._modes]
            case Row.RANDOM_WARM:
                return [self._random(jobs, None) for jobs in _JOBS]
            case Row.RANDOM_COLD:
                blocks = self._plan.size_bytes // BLOCK_BYTES // COLD_SHARE
                return [self._random(jobs, blocks) for jobs in _JOBS]
            case Row.WRITE:
                return [self._write()]
            case Row.SMALL_READ:
                return [self._read_small(jobs) for jobs in _JOBS]
            case Row.CREATE:
                return [self._create(jobs) for jobs in _JOBS]
        return []

    def _read(self, mode: ReadMode) -> Method:
        run = partial(self._by_jobs[1].read, self._spot_checked, mode)
        name = f"{mode.name}, {mode.request_bytes // MIB} MiB at a time"
        return Method(name, partial(_work, run, MIB))

    def _random(self, jobs: int, distinct: int | None) -> Method:
        method = self._batched(
            jobs, partial(self._by_jobs[jobs].random, self._spot_checked, distinct)
        )

        def run() -> Work:
            self._target.cpu_seconds.value = 0
            return replace(method.run(), cpu_seconds=self._target.cpu_seconds.value)

        return replace(method, run=run)

    def _write(self) -> Method:
        workloads, sample = self._by_jobs[1], self._new_sample(self._plan.write_bytes)
        run = partial(_work, partial(workloads.write, sample), MIB)
        return Method(
            "4 MiB at a time", run, check=lambda _: workloads.read(sample, self._modes[0])
        )

    def _read_small(self, jobs: int) -> Method:
        return self._batched(jobs, partial(self._by_jobs[jobs].read_small, self._small[jobs]))

    def _create(self, jobs: int) -> Method:
        workloads, sample = self._by_jobs[jobs], self._new_sample(self._small_bytes)
        method = self._batched(jobs, partial(workloads.create_small, sample))
        return replace(method, check=lambda _: workloads.read_small(sample))

    def _batched(self, jobs: int, run: Callable[[], Measurement]) -> Method:
        name = f"{jobs_name(jobs)}, batches of up to {self._plan.batch:,}"
        return Method(name, partial(_work, run, BLOCK_BYTES))

    def _new_sample(self, size_bytes: int) -> Sample:
        return Sample.new(PurePosixPath(f"/api{next(self._numbers)}"), size_bytes)


def _work(run: Callable[[], Measurement], unit_bytes: int) -> Work:
    before = _cpu_seconds()
    result = run()
    units = round(result.rate * result.seconds)
    return Work(units, units * unit_bytes, result.seconds, _cpu_seconds() - before)


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
