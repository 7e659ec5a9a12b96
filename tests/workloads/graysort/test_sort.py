"""Sorting, against Python's own `sorted`."""

import os
import signal
import tracemalloc

import numpy as np
import pytest

import emberfs
from emberfs.workloads import graysort
from emberfs.workloads.graysort import records, sorting

MIB = 1 << 20
SHAPES = ["random", "equal", "few", "last_bytes", "one_outlier", "ascending", "descending", "nuls"]


def make(shape, count):
    random = np.random.default_rng(7)
    rows = random.integers(256, size=(count, 100), dtype=np.uint8)
    keys = rows[:, :10]
    if shape == "equal":
        keys[:] = 200
    elif shape == "few":
        keys[:] = keys[random.choice(3, count, p=[0.9, 0.09, 0.01])]
    elif shape == "last_bytes":
        keys[:, :8] = 255
    elif shape == "one_outlier":
        keys[:, :6] = 0
        keys[count // 2] = 255
    elif shape == "nuls":
        keys[:] = random.choice(np.array([0, 0, 32, 128], np.uint8), keys.shape)
    elif shape != "random":
        rows = rows[np.lexsort(keys.T[::-1])[:: 1 if shape == "ascending" else -1]]
    return rows


def stably_sorted(rows):
    return b"".join(sorted(map(bytes, rows), key=lambda record: record[:10]))


def parts(fs, path):
    return fs.read_files([entry.path for entry in fs.scandir(path)])


@pytest.mark.parametrize("shape", SHAPES)
def test_any_keys_sort_stably_in_partitions_that_fit(fs, folder, shape):
    rows = make(shape, 30_000)
    fs.mkdir(source := f"{folder}/in")
    pieces = np.split(rows, [0, 1, 9000, 9000, 9100, 30_000])
    fs.write_files({f"{source}/{n}": piece for n, piece in enumerate(pieces)})
    fs.write_files({f"{source}/_SUCCESS": b"yes", f"{source}/.DS_Store": b"junk"})
    report = graysort.sort(fs, source, f"{folder}/out", memory_bytes=MIB, workers=2)
    output = parts(fs, f"{folder}/out")
    assert b"".join(output) == stably_sorted(rows)
    assert (report.records, report.partitions) == (30_000, len(output))
    assert max(map(len, output)) < MIB * 100 / sorting.WORKING_BYTES_PER_RECORD
    assert fs.listdir(folder) == ["in", "out"]
    graysort.validate(fs, f"{folder}/out", graysort.summarize(fs, source, workers=1), workers=2)


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_fewer_records_than_workers(fs, folder, count):
    fs.write_files({f"{folder}/in": (rows := make("random", count))})
    graysort.sort(fs, f"{folder}/in", f"{folder}/out", workers=3)
    assert b"".join(parts(fs, f"{folder}/out")) == stably_sorted(rows)
    graysort.validate(fs, f"{folder}/out", graysort.summarize(fs, f"{folder}/in"))


def test_runs_may_outnumber_a_batch_and_the_user_may_be_anyone(fs, folder, cluster, monkeypatch):
    monkeypatch.setattr(sorting, "RUNS_AT_ONCE", 2)
    monkeypatch.setattr(sorting, "PIECE_RECORDS", 1000)
    monkeypatch.setattr(records, "PIECE_RECORDS", 1000)
    fs.chmod(folder, 0o777)
    token = cluster.run("token", "create", "sorter", "--uid", 4322).stdout.strip()
    with emberfs.connect(cluster.url, token=token) as user:
        user.write_files({f"{folder}/in": (rows := make("few", 30_000))})
        graysort.sort(user, f"{folder}/in", f"{folder}/out", memory_bytes=MIB, workers=2)
    assert b"".join(parts(fs, f"{folder}/out")) == stably_sorted(rows)


@pytest.mark.parametrize("shape", ["random", "equal", "one_outlier"])
def test_ordering_stays_within_its_share_of_memory(shape):
    rows = make(shape, 100_000)
    tracemalloc.start()
    try:
        records.sorted_order(rows)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows.nbytes + peak_bytes <= len(rows) * sorting.WORKING_BYTES_PER_RECORD


def test_worker_memory_does_not_follow_the_input(fs, folder):
    peaks = []
    for size_bytes in (8_000_000, 96_000_000):
        source = f"{folder}/{size_bytes}"
        fs.write_files({source: b""})
        fs.truncate(source, size_bytes)  # All keys are equal.
        report = graysort.sort(fs, source, f"{source}.out", memory_bytes=8 * MIB, workers=2)
        peaks.append(report.peak_memory_bytes)
    assert peaks[0] > 8 * MIB and peaks[1] - peaks[0] < 24 * MIB


def test_partition_that_outgrows_the_bound_fails_the_sort(fs, folder, monkeypatch):
    monkeypatch.setattr(sorting, "HEADROOM", 0.1)
    graysort.generate(fs, f"{folder}/in", 20_000)
    with pytest.raises(MemoryError, match="outgrew memory_bytes"):
        graysort.sort(fs, f"{folder}/in", f"{folder}/out", memory_bytes=MIB, workers=1)
    assert fs.listdir(folder) == ["in"]


def test_killed_worker_leaves_no_output(fs, folder, monkeypatch):
    graysort.generate(fs, f"{folder}/in", 1000)
    monkeypatch.setattr(sorting, "sorted_order", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(ChildProcessError, match="a worker was killed"):
        graysort.sort(fs, f"{folder}/in", f"{folder}/out", workers=2)
    assert fs.listdir(folder) == ["in"]


def test_bad_input_is_refused_and_nothing_changes(fs, folder):
    files = {f"{folder}/good": bytes(200), f"{folder}/cut": bytes(250)}
    fs.write_files(files)
    for source, destination, options, error, words in (
        ("cut", "out", {}, ValueError, "cut' ends 50 bytes into a record"),
        ("absent", "out", {}, FileNotFoundError, "absent"),
        ("good", "good", {}, FileExistsError, "name a new directory"),
        ("good", "out", {"workers": 0}, ValueError, "0 workers"),
        ("good", "out", {"memory_bytes": 512}, ValueError, "1 MiB or more"),
    ):
        with pytest.raises(error, match=words):
            graysort.sort(fs, f"{folder}/{source}", f"{folder}/{destination}", **options)
    assert parts(fs, folder) == [bytes(250), bytes(200)]


def test_generated_records_depend_on_the_seed_alone(fs, folder, monkeypatch):
    first = graysort.generate(fs, f"{folder}/a", 5000, seed=1, workers=1)
    assert graysort.generate(fs, f"{folder}/b", 5000, seed=2).checksum != first.checksum
    monkeypatch.setattr(graysort.generating, "FILE_RECORDS", 1234)
    assert graysort.generate(fs, f"{folder}/c", 5000, seed=1, workers=2) == first
    assert [b"".join(parts(fs, f"{folder}/c"))] == parts(fs, f"{folder}/a")
    assert graysort.summarize(fs, f"{folder}/c") == first and first.records == 5000
