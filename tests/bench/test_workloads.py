import os
import signal
from contextlib import nullcontext
from pathlib import Path, PurePosixPath

import pytest

from emberfs.bench import directory
from emberfs.bench.directory import DirectoryTarget
from emberfs.bench.jobs import run_jobs
from emberfs.bench.pattern import BLOCK_BYTES, WrongDataError
from emberfs.bench.settings import Settings, Workload
from emberfs.bench.workloads import Sample, Workloads, run
from emberfs.errors import SetupError

# Not a whole number of requests, nor of files for each job.
SMALL = Settings(size_bytes=(5 << 20) + BLOCK_BYTES, seconds=0.05, files=7, jobs=2)


class Impatient(DirectoryTarget):
    cache_seconds = 0.0


class Zeroing(Impatient):
    def write_stream(self, path, pieces):
        super().write_stream(path, (memoryview(bytes(len(piece))) for piece in pieces))


class Cutting(Impatient):
    def write_stream(self, path, pieces):
        super().write_stream(path, pieces)
        os.truncate(path, os.stat(path).st_size // 2)


def test_a_run_measures_everything_and_removes_only_its_own_folder(tmp_path):
    kept = tmp_path / "emberfs-bench-earlier"
    kept.write_text("kept")
    results = run(Impatient(), PurePosixPath(tmp_path), SMALL, set(Workload))
    assert [result.name for result in results] == [
        "write",
        "read",
        "random",
        "small_create",
        "small_stat",
        "small_read",
    ]
    assert results[0].rate * results[0].seconds == pytest.approx(SMALL.size_bytes / 2**20)
    assert results[-1].rate * results[-1].seconds == pytest.approx(SMALL.files)
    assert list(tmp_path.iterdir()) == [kept]


@pytest.mark.parametrize("faulty", [Zeroing, Cutting])
@pytest.mark.parametrize("workload", [Workload.READ, Workload.RANDOM, Workload.SMALL])
def test_wrong_data_fails_the_run_and_leaves_nothing(tmp_path, faulty, workload):
    with pytest.raises(WrongDataError):
        run(faulty(), PurePosixPath(tmp_path), SMALL, {workload})
    assert not list(tmp_path.iterdir())


def disk_bytes_read():
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["read_bytes"])


@pytest.mark.parametrize("direct", [True, False])
def test_no_read_of_a_directory_comes_from_the_page_cache(tmp_path, monkeypatch, direct):
    target = Impatient()
    workloads = Workloads(target, Settings(seconds=0.01, jobs=1))
    large = Sample.new(PurePosixPath(tmp_path / "large"), 16 * BLOCK_BYTES)
    small = Sample.new(PurePosixPath(tmp_path / "small"), 16 * BLOCK_BYTES)
    workloads.write(large)
    workloads.create_small(small)

    before = disk_bytes_read()
    with open(large.path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.read()
    if disk_bytes_read() == before:
        pytest.skip("the temporary directory is not on a disk whose reads the kernel counts")
    if not direct:
        monkeypatch.setattr(directory, "_takes_direct", lambda path: False)

    for mode in target.read_modes(large.path):
        Path(large.path).read_bytes()
        before = disk_bytes_read()
        workloads.read(large, mode)
        assert disk_bytes_read() - before >= large.size_bytes

    before = disk_bytes_read()
    result = workloads.random(large)
    assert disk_bytes_read() - before >= round(result.rate * result.seconds) * BLOCK_BYTES

    before = disk_bytes_read()
    workloads.read_small(small)
    assert disk_bytes_read() - before >= small.size_bytes


def test_jobs_are_separate_processes_whose_counts_add_up(tmp_path):
    def job(number):
        (tmp_path / str(os.getpid())).touch()
        return nullcontext(lambda: 10**number)

    assert run_jobs(job, 3)[0] == 111
    assert len({int(path.name) for path in tmp_path.iterdir()} - {os.getpid()}) == 3


def test_a_killed_job_ends_the_run_and_the_other_jobs():
    def job(number):
        return nullcontext(
            lambda: signal.raise_signal(signal.SIGKILL) if number else signal.pause()
        )

    with pytest.raises(ChildProcessError):
        run_jobs(job, 2)


@pytest.mark.parametrize(
    "given",
    [
        {"size_bytes": 0},
        {"size_bytes": 5000},
        {"seconds": float("nan")},
        {"files": 0},
        {"jobs": 0},
        {"jobs": 100_000},
        {"batch": -1},
    ],
)
def test_unusable_settings_are_refused_by_their_flag(given):
    with pytest.raises(SetupError, match="--" + next(iter(given)).removesuffix("_bytes")):
        Settings(**given)
