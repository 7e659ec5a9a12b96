"""Run fio."""

import fcntl
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from benchmarks.compare.entrant import Work
from emberfs.errors import SetupError

# Writes put a checksum in each 4 KiB of random bytes; reads check it.
CHECKED = ("--verify=crc32c", "--verify_interval=4k", "--verify_fatal=1")
WRITTEN = (*CHECKED, "--do_verify=0", "--fallocate=none", "--create_on_open=1")

# What `on_each` does to a file between its open and its close.
READ = ("read 0 4096",)
WRITE_AND_SYNC = ("write 0 4096", "sync 0 0")

_SECONDS = 600


def on_file(path: Path, *flags: str) -> Work:
    with _scratch() as folder:
        # By a plain name, since fio splits paths at colons.
        (folder / "mnt").symlink_to(path.parent)
        with _started(folder, *flags, f"--filename=mnt/{path.name}", "--name=job") as finish:
            return finish()


def on_each(root: Path, jobs: Sequence[Sequence[str]], steps: Sequence[str], *flags: str) -> Work:
    """Each job opens its files under `root` in turn, takes the steps, and closes them.

    fio's own loops over many files add opens and syncs, so it replays a log of the very calls.
    It also looks at every file before its clock starts, which would fill the client's caches.
    So the names lead through a link that is made only once all jobs wait at a gate.
    """
    with _scratch() as folder, (folder / "gate").open("w") as gate:
        flags = (*flags, "--invalidate=0", "--fadvise_hint=0", "--exec_prerun=flock -s 0 <gate")
        flags += ("--write_lat_log=times", "--log_unix_epoch=1")
        for number, names in enumerate(jobs):
            lines = [f"mnt/{name} add" for name in names]
            lines += (f"mnt/{name} {step}" for name in names for step in ("open", *steps, "close"))
            (folder / f"{number}.log").write_text("\n".join(["fio version 2 iolog", *lines, ""]))
            flags += (f"--name=job{number}", f"--read_iolog={number}.log")

        def open_gate() -> bool:
            if len(list(folder.glob("*.prerun.txt"))) < len(jobs):
                return False
            time.sleep(0.1)  # The file appears just before its job starts to wait.
            (folder / "mnt").symlink_to(root)
            fcntl.flock(gate, fcntl.LOCK_UN)
            return True

        fcntl.flock(gate, fcntl.LOCK_EX)
        with _started(folder, *flags) as finish:
            work = finish(open_gate)
        # Jobs start a little apart, so together they take longer than any one of them.
        logs = (log.read_text().splitlines() for log in folder.glob("times_clat.*.log"))
        moments = [int(line.partition(",")[0]) for log in logs for line in log]
    if work.operations != (files := sum(map(len, jobs))):
        raise SetupError(f"fio got to {work.operations} of {files} files")
    return replace(work, seconds=max(work.seconds, (max(moments) - min(moments)) / 1000))


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="emberfs-fio-") as folder:
        yield Path(folder)


@contextmanager
def _started(folder: Path, *flags: str) -> Iterator[Callable[..., Work]]:
    common = ("--output-format=json", "--output=result", "--verify_state_save=0", "--bs=4k")
    with (folder / "errors").open("w") as errors:
        process = subprocess.Popen(
            ("fio", *common, "--ioengine=psync", *flags),
            stdin=subprocess.DEVNULL,
            stdout=errors,
            stderr=errors,
            cwd=folder,
            start_new_session=True,
        )

    def finish(ready: Callable[[], bool] = lambda: True) -> Work:
        while process.poll() is None and not ready():
            time.sleep(0.01)
        if process.wait(_SECONDS):
            said = (folder / "errors").read_text(errors="replace").strip().partition("\n")[0]
            raise SetupError(f"fio failed: {said or f'status {process.returncode}'}")
        return _parse((folder / "result").read_text())

    try:
        yield finish
    finally:
        if process.poll() is None:
            _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    # Each job is a process in a session of its own.
    with suppress(OSError):
        for job in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
            os.kill(int(job), signal.SIGKILL)
    process.kill()
    # One that waits for a stalled mount ends only when that is stopped.
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)


def _parse(output: str) -> Work:
    jobs = json.loads(output[output.index("{") :])["jobs"]
    halves = [job[direction] for job in jobs for direction in ("read", "write")]
    return Work(
        operations=sum(half["total_ios"] for half in halves),
        size_bytes=sum(half["io_bytes"] for half in halves),
        seconds=max(half["runtime"] for half in halves) / 1000,
        cpu_seconds=sum((j["usr_cpu"] + j["sys_cpu"]) / 100 * j["job_runtime"] for j in jobs)
        / 1000,
    )
