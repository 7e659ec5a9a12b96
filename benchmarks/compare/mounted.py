"""The rows of a mount, any system's alike. All are timed by fio."""

import itertools
import os
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Protocol

from benchmarks.compare import fio
from benchmarks.compare.entrant import COLD_SHARE, JOBS, Entrant, Method, Plan, Work, jobs_name
from benchmarks.compare.rows import Phase, Row
from benchmarks.usage import Meter
from benchmarks.warm import evict_file
from emberfs.bench.directory import DirectoryTarget
from emberfs.bench.pattern import WrongDataError
from emberfs.bench.settings import Settings
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Sample, Workloads

_RANDOM = ("--rw=randread", "--direct=1", "--randrepeat=0")
_OVERWRITTEN_BYTES = 16 * MIB
_STAT = "--ioengine=filestat"


class Mount(Protocol):
    mountpoint: Path

    @property
    def data_directories(self) -> list[Path]: ...

    @property
    def mount_pid(self) -> int: ...

    @property
    def server_pids(self) -> list[int]: ...

    def remount(self) -> None: ...


class Mounted(Entrant):
    def __init__(self, name: str, mount: Mount, plan: Plan, large: Sample | None = None) -> None:
        """`large` is the file to read, by its path in the file system, if another writes it."""
        self.name = name
        self.data_directories = mount.data_directories
        self._mount = mount
        self._servers = mount.server_pids
        self._plan = plan
        self._root = mount.mountpoint
        self._writes_large = large is None
        large = large or Sample.new(PurePosixPath("/large"), plan.size_bytes)
        self._large = self._root / large.path.name
        self._sample = Sample(PurePosixPath(self._large), large.size_bytes, large.pattern)
        self._large_checked = False
        self._small: dict[int, list[str]] = {}  # By the number of jobs that fetch them.
        self._unseen: set[int] = set()  # Those that this mount has never been asked for.
        self._numbers = itertools.count()

    def meter(self) -> Meter:
        return Meter([self._mount.mount_pid], self._servers)

    def abort(self) -> None:
        with suppress(OSError):
            os.kill(self._mount.mount_pid, signal.SIGKILL)

    def recover(self) -> None:
        self._mount.remount()
        self._servers = self._mount.server_pids

    def prepare(self, phase: Phase) -> None:
        if phase in (Phase.WARM, Phase.COLD) and not self._large_checked:
            # Checked here, by both ways of reading, so that fio has nothing to do but read.
            workloads = Workloads(DirectoryTarget(), Settings())
            if self._writes_large:
                workloads.write(self._sample)
            for mode in workloads.target.read_modes(self._sample.path):
                workloads.read(self._sample, mode)
            self._large_checked = True
        elif phase == Phase.SMALL:
            self._small = {
                1: self._new_names(self._plan.files // 2),
                JOBS: self._new_names(self._plan.files),
            }
            self._create([*self._small[1], *self._small[JOBS]], JOBS)

    def methods(self, row: Row) -> list[Method]:
        match row:
            case Row.READ_WARM | Row.READ_COLD:
                return [self._read(1, direct=False), self._read(16, direct=True)]
            case Row.RANDOM_WARM:
                return [self._random("4k", JOBS)]
            case Row.RANDOM_128K:
                return [self._random("128k", JOBS)]
            case Row.LATENCY:
                return [self._random("4k", 1)]
            case Row.RANDOM_COLD:
                return [self._random_once()]
            case Row.WRITE:
                return [self._write(direct=False), self._write(direct=True)]
            case Row.APPEND:
                return [self._append()]
            case Row.OVERWRITE:
                return [self._overwrite()]
            case Row.SMALL_READ:
                return [self._fetch(JOBS, *fio.CHECKED)]
            case Row.SMALL_READ_ONE:
                return [self._fetch(1, *fio.CHECKED)]
            case Row.STAT:
                return [self._fetch(JOBS, _STAT)]
            case Row.STAT_ONE:
                return [self._fetch(1, _STAT)]
            case Row.CREATE:
                return [self._create_new(JOBS, self._plan.files // 2)]
            case Row.CREATE_ONE:
                return [self._create_new(1, self._plan.files // 4)]

    @property
    def _runtime(self) -> str:
        return f"--runtime={round(self._plan.seconds * 1000)}ms"

    def _on_large(self, name: str, *flags: str) -> Method:
        # Left to fio, dropping the kernel's copy would be on the clock.
        run = partial(fio.on_file, self._large, "--readonly", "--invalidate=0", *flags)
        forget = partial(evict_file, self._large)
        return Method(name, run, before=forget, after=forget)

    def _read(self, request_mib: int, direct: bool) -> Method:
        name = f"{'O_DIRECT' if direct else 'buffered'}, {request_mib} MiB at a time"
        return self._on_large(name, "--rw=read", f"--bs={request_mib}m", f"--direct={direct:d}")

    def _random(self, request: str, jobs: int) -> Method:
        return self._on_large(
            f"O_DIRECT, {jobs_name(jobs)}",
            *(*_RANDOM, f"--bs={request}", f"--numjobs={jobs}"),
            *("--norandommap", "--time_based", self._runtime),
        )

    def _random_once(self) -> Method:
        part_bytes = self._plan.size_bytes // JOBS
        return self._on_large(
            f"O_DIRECT, {jobs_name(JOBS)}",
            *(*_RANDOM, f"--numjobs={JOBS}", f"--offset_increment={part_bytes}"),
            *(f"--size={part_bytes}", f"--io_size={part_bytes // COLD_SHARE}", self._runtime),
        )

    def _write(self, direct: bool) -> Method:
        path = self._new_path()
        flags = ("--rw=write", "--bs=4m", f"--direct={direct:d}", "--end_fsync=1", *fio.WRITTEN)
        return Method(
            f"{'O_DIRECT' if direct else 'buffered'}, 4 MiB at a time",
            partial(fio.on_file, path, *flags, f"--size={self._plan.write_bytes}"),
            check=lambda work: _check(path, work.size_bytes, "4m"),
        )

    def _append(self) -> Method:
        path = self._new_path()
        flags = ("--rw=write", "--size=1g", "--fsync=1", *fio.WRITTEN, self._runtime)
        return Method(
            jobs_name(1),
            partial(fio.on_file, path, *flags),
            check=lambda work: _check(path, work.size_bytes, "4k"),
        )

    def _overwrite(self) -> Method:
        path = self._new_path()
        write = partial(fio.on_file, path, f"--size={_OVERWRITTEN_BYTES}", *fio.WRITTEN)

        def fill() -> None:
            write("--rw=write", "--bs=4m", "--end_fsync=1")

        return Method(
            f"{jobs_name(1)}, at random",
            partial(write, "--rw=randwrite", "--fsync=1", self._runtime),
            before=fill,
            check=lambda _: _check(path, _OVERWRITTEN_BYTES, "4m"),
        )

    def _fetch(self, jobs: int, *flags: str) -> Method:
        """A new mount knows no name, attribute or byte, and each file is asked for once."""

        def forget() -> None:
            if jobs not in self._unseen:
                self._mount.remount()
                self._unseen = set(self._small)
            self._unseen.remove(jobs)

        run = partial(fio.on_each, self._root, _dealt(self._small[jobs], jobs), fio.READ, *flags)
        return Method(jobs_name(jobs), run, before=forget)

    def _create_new(self, jobs: int, files: int) -> Method:
        names: list[str] = []
        return Method(
            jobs_name(jobs),
            partial(self._create, names, jobs),
            before=lambda: names.extend(self._new_names(files)),
            check=lambda _: fio.on_each(
                self._root, _dealt(names, JOBS), fio.READ, "--direct=1", *fio.CHECKED
            ),
        )

    def _create(self, names: list[str], jobs: int) -> Work:
        flags = ("--rw=write", *fio.CHECKED, "--do_verify=0")
        return fio.on_each(self._root, _dealt(names, jobs), fio.WRITE_AND_SYNC, *flags)

    def _new_names(self, files: int) -> list[str]:
        """In new folders. Each of many jobs gets a folder, and so a lock, to itself."""
        folders = [self._new_path() for _ in range(JOBS)]
        for folder in folders:
            folder.mkdir()
        return [f"{folder.name}/{file}" for folder in folders for file in range(files // JOBS)]

    def _new_path(self) -> Path:
        return self._root / f"fio{next(self._numbers)}"


def _dealt(names: list[str], jobs: int) -> list[list[str]]:
    each = len(names) // jobs
    return [names[job * each : (job + 1) * each] for job in range(jobs)]


def _check(path: Path, size_bytes: int, request: str) -> None:
    """Read back what fio wrote."""
    if path.stat().st_size != size_bytes:
        raise WrongDataError(f"a file has {path.stat().st_size} of the {size_bytes} bytes written")
    fio.on_file(path, "--readonly", "--rw=read", f"--bs={request}", *fio.CHECKED)
    evict_file(path)
