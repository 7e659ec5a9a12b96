"""The example, the docs, the benchmark and Ray."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path, PurePosixPath

import pytest

from emberfs.bench.pattern import WrongDataError
from emberfs.bench.settings import Settings
from emberfs.bench.sort import Job
from emberfs.workloads.graysort import sorting

ROOT = Path(__file__).parents[3]
ON_RAY = """
import sys

import ray

import emberfs
from emberfs.workloads import graysort
from tests.support.cluster import LocalCluster

folder, (cluster_directory, ray_directory) = "/sort", sys.argv[1:]
with LocalCluster(cluster_directory) as cluster, cluster.connect() as fs:
    fs.mkdir(folder)
    try:
        graysort.generate(fs, f"{folder}/in", 1, ray=True)
    except RuntimeError as error:
        print(error)
    ray.init(
        "local",
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _temp_dir=ray_directory,
    )
    print([node["NodeManagerAddress"] for node in ray.nodes()])
    graysort.workers.ProcessPoolExecutor = None
    expected = graysort.generate(fs, f"{folder}/in", 20_000, ray=True)
    report = graysort.sort(fs, f"{folder}/in", f"{folder}/out", memory_bytes=1 << 20, ray=True)
    graysort.validate(fs, f"{folder}/out", expected, ray=True)
    print(report.records, report.workers)
    graysort.sorting.HEADROOM = 0.1
    try:
        graysort.sort(fs, f"{folder}/in", f"{folder}/failed", memory_bytes=1 << 20, ray=True)
    except MemoryError as error:
        print(type(error).__name__)
    print(fs.listdir(folder))
"""


def run_python(env, *arguments, within=()):
    done = subprocess.run(
        [*within, sys.executable, *arguments], env=env, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_example(cluster):
    arguments = ROOT / "examples/graysort.py", "--records", "5000", "--workers", "2"
    assert "5,000 records in 2 partitions are valid" in run_python(cluster.env, *arguments)


def test_first_code_in_the_docs_runs(cluster, fs, folder):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/graysort.md").read_text(), re.DOTALL)[1]
    run_python(cluster.env, "-c", code.replace("/sort", folder).replace("10_000_000", "1000"))
    assert fs.listdir(folder) == ["input", "output"]


def test_bench(cluster):
    done = cluster.run("bench", "--only", "sort", "--size", "1MiB", "--jobs", 2, "--json")
    (result,) = json.loads(done.stdout)["results"]
    assert (result["name"], result["unit"]) == ("sort", "GiB/min")
    assert result["rate"] == pytest.approx(60 / 1024 / result["seconds"], rel=0.001)
    assert re.match(r"2 workers, peak memory [1-9]\d+ MiB each", result["method"])


def test_bench_repeats_and_reports_no_wrong_sort(fs, folder, monkeypatch):
    job = Job(fs, PurePosixPath(folder), Settings(size_bytes=40960, jobs=1))
    job.prepare()
    (step,) = job.steps()
    step()
    monkeypatch.setattr(sorting, "sorted_order", lambda rows: range(len(rows)))
    with pytest.raises(WrongDataError, match="out of order"):
        step()


def test_on_ray(tmp_path):
    # Ray asks the clouds' metadata services where it is, statistics or not, unless it finds this
    # file. In case a release finds another reason, it also gets a network with no way out.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    enclosed = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "EMBERFS_"))}
    env |= {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only, on Linux too.
    }
    with tempfile.TemporaryDirectory() as short:  # A socket's path has at most 107 bytes.
        printed = run_python(env, "-c", ON_RAY, tmp_path / "cluster", short, within=enclosed)
    assert [line for line in printed.splitlines() if "pid=" not in line] == [
        "this process is not connected to Ray; call ray.init() first",
        "['127.0.0.1']",
        "20000 2",
        "MemoryError",
        "['in', 'out']",
    ]
