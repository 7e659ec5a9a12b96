"""The datasets under PyTorch's DataLoader, and the programs that use them so."""

import fcntl
import io
import json
import re
import subprocess
import sys
import tarfile
import threading
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import tfrecord
from torch.utils.data import DataLoader, StackDataset

from emberfs.bench import loader as benchmark
from emberfs.bench.applications import make_job
from emberfs.bench.pattern import WrongDataError
from emberfs.bench.settings import Settings, Workload
from emberfs.workloads import data

ROOT = Path(__file__).parents[3]
SAMPLES = 12


@pytest.fixture
def datasets(fs, home, put, tmp_path):
    texts = [b"%d" % number for number in range(SAMPLES)]
    writer = tfrecord.TFRecordWriter(str(tmp_path / "records"))
    with tarfile.open(fileobj=(shard := io.BytesIO()), mode="w") as archive:
        for number, text in enumerate(texts):
            put(f"files/class/{number:02}", text)
            writer.write({"text": (b"<%s>" % text, "byte")})
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    writer.close()
    lines = "".join(json.dumps({"number": number}) + "\n" for number in range(SAMPLES))
    return StackDataset(
        data.TokenDataset(fs, put("a.bin", np.arange(SAMPLES, dtype="u2")), 1, dtype="u2"),
        data.JsonLinesDataset(fs, put("a.jsonl", lines.encode())),
        data.TarDataset(fs, put("a.tar", shard.getvalue())),
        data.TFRecordDataset(fs, put("a.tfrecord", (tmp_path / "records").read_bytes())),
        data.FolderDataset(fs, f"{home}/files", labels=True),
    )


def check_epoch(datasets, **options):
    seen, sampler = [], data.ShuffleSampler(datasets)
    loader = DataLoader(datasets, 5, sampler=sampler, **options)
    for tokens, lines, members, records, (files, labels) in loader:
        numbers = tokens[:, 0].tolist()
        assert lines["number"].tolist() == numbers
        assert list(map(int, members["txt"])) == list(map(int, files)) == numbers
        assert [int(re.search(rb"<(\d+)>", record)[1]) for record in records] == numbers
        assert not labels.any()
        seen += numbers
    assert seen == list(data.ShuffleSampler(SAMPLES))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_start_while_the_client_is_busy_and_leave_it_alone(
    cluster, fs, home, datasets, method
):
    check_epoch(datasets)
    done, outcomes = threading.Event(), []

    def keep_busy():
        try:
            while not done.wait(0.002):
                assert datasets[7][1] == {"number": 7}
            outcomes.append("well")
        except Exception as error:
            outcomes.append(error)

    with fs.open(f"{home}/log", "wb") as log, cluster.connect() as other:
        log.flock(fcntl.LOCK_EX)
        log.write(b"before ")
        waiting = fs.open(f"{home}/log", "rb")
        # This request is under way for as long as the lock is held.
        waiter = threading.Thread(target=waiting.flock, args=(fcntl.LOCK_SH,))
        threads = [waiter, threading.Thread(target=keep_busy)]
        for thread in threads:
            thread.start()
        try:
            check_epoch(datasets, num_workers=1, multiprocessing_context=method)
        finally:
            done.set()
        with other.open(f"{home}/log", "rb") as rival, pytest.raises(BlockingIOError):
            rival.flock(fcntl.LOCK_SH | fcntl.LOCK_NB)
        assert waiter.is_alive()
        log.write(b"after")
    for thread in threads:
        thread.join()
    assert outcomes == ["well"]
    assert waiting.read() == b"before after"
    check_epoch(datasets)


def test_a_workers_error_reaches_the_caller(fs, put):
    dataset = data.JsonLinesDataset(fs, put("a.jsonl", b"1\noops\n3\n"))
    batches = iter(DataLoader(dataset, 3, num_workers=1))
    with pytest.raises(data.DatasetError, match=r"a\.jsonl.*offset 2"):
        next(batches)
    assert not list(batches)  # Ends the worker, which takes the garbage collector 5 s.


def test_the_package_does_not_import_torch():
    code = "import sys, emberfs.workloads.data; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_runs(cluster):
    command = [sys.executable, ROOT / "examples/dataloader.py"]
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True)
    assert done.stdout.endswith("every sample was read exactly once\n"), done.stderr


def test_the_manuals_code_runs(cluster, fs, monkeypatch):
    monkeypatch.setenv("EMBERFS_CLUSTER", cluster.url)
    monkeypatch.setenv("EMBERFS_TOKEN", cluster.token)
    names = {}
    manual = (ROOT / "docs/dataloader.md").read_text()
    for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(block, names)
    assert names["batch"].shape[1:] == (1025,)
    names["fs"].close()
    fs.rmtree("/corpus")


@pytest.mark.parametrize("through", ["api", "directory"])
def test_the_benchmark_measures_and_verifies(fs, home, tmp_path, monkeypatch, through):
    monkeypatch.setattr(benchmark, "_MOUNT_WORKERS", benchmark._MOUNT_WORKERS[:2])
    client, folder = (fs, home) if through == "api" else (None, tmp_path)
    settings = Settings(1 << 20, seconds=0.01, batch=16)
    job = make_job(Workload.LOADER, client, PurePosixPath(folder), settings)
    job.prepare()
    results = [result for step in job.steps() for result in step()]
    each = 3 if client else 2
    assert ", 0 workers" in results[0].method
    assert [result.name for result in results] == ["loader_4k"] * each + ["loader_115k"] * each
    assert all(result.rate > 0 and result.unit == "samples/s" for result in results)

    for shard in range(4):
        with (client.open if client else open)(f"{folder}/shard-{shard}.bin", "r+b") as file:
            file.write(b"wrong")
    with pytest.raises(WrongDataError):
        job.steps()[1]()
