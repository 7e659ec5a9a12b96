import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import emberfs
from emberfs.bench.report import TITLES

BENCH = [sys.executable, "-m", "emberfs", "bench", "--size=5MiB", "--seconds=0.05", "--files=9"]


def bench(*flags, env=None):
    return subprocess.run([*BENCH, *flags], env=env, capture_output=True, text=True)


@pytest.mark.parametrize(("jobs", "scheme"), [(1, ""), (2, "ember://")])
def test_the_api_is_measured_in_a_folder_that_goes_away(cluster, jobs, scheme):
    path = f"/bench-{jobs}"
    with emberfs.connect(cluster.url, token=cluster.token) as fs:
        fs.mkdir(path)
        fs.write_files({f"{path}/kept": b"kept"})
        flags = "--json", f"--path={scheme}{path}", f"--jobs={jobs}", "--batch=4"
        done = bench(*flags, env=cluster.env)
        assert done.returncode == 0, done.stderr
        assert fs.listdir(path) == ["kept"]
        fs.rmtree(path)
    results = json.loads(done.stdout)["results"]
    assert [result["name"] for result in results] == [
        "write",
        "read",
        "random",
        "small_create",
        "small_stat",
        "small_read",
    ]
    assert all(result["rate"] > 0 for result in results)


def test_a_directory_needs_no_cluster_and_gets_a_table_of_what_was_asked(tmp_path):
    done = bench(f"--dir={tmp_path}", "--only=random", "--only=read")
    assert done.returncode == 0, done.stderr
    assert [name for name, title in TITLES.items() if title in done.stdout] == ["read", "random"]
    assert "16 jobs" in done.stdout


@pytest.mark.parametrize("flag", ["--size=big", "--jobs=0", "--only=all", "--path=/", "--dir=none"])
def test_bad_input_gets_one_line(tmp_path, flag):
    done = bench(f"--dir={tmp_path}", flag)
    assert done.returncode != 0
    assert done.stderr.startswith("error: ")
    assert done.stderr.count("\n") == 1
    assert "unexpected" not in done.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_files_and_no_jobs(tmp_path, ending):
    flags = [f"--dir={tmp_path}", "--only=random", "--seconds=200", "--jobs=2"]
    with subprocess.Popen(
        [*BENCH, *flags],
        stderr=subprocess.PIPE,
        # A shell's background jobs, which may include this test, inherit SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            while len(jobs := children(process.pid)) < 2:
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.send_signal(ending)
        assert process.stderr.read().startswith(b"error: interrupted")
    assert not list(tmp_path.iterdir())
    assert not any(job.exists() for job in jobs)


def children(pid):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"\nPPid:\t{pid}\n" in (process / "status").read_text():
                found.append(process)
        except OSError:
            continue
    return found
