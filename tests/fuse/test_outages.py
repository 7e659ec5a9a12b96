"""A mount whose cluster is full, down or restarting."""

import contextlib
import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import time

import pytest

from tests.fuse.seeded import outcome
from tests.support.cluster import LocalCluster, wait_until
from tests.support.mount import Mount, require_fuse

MIB = 1 << 20
FLAGS = ("--storage", "1", "--replicas", "1", "--capacity", "128MiB")

WAITER = """
import ctypes, os, signal, sys
signal.signal(signal.SIGINT, lambda *_: None)
signal.signal(signal.SIGALRM, lambda *_: None)
print(flush=True)
libc = ctypes.CDLL(None, use_errno=True)  # Python itself would retry after EINTR.
sys.exit(libc.access(os.fsencode(sys.argv[1]), os.R_OK) and ctypes.get_errno())
"""

STALLER = """
import mmap, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
file = os.open(sys.argv[1], int(sys.argv[2]))
mapping = sys.argv[1].endswith("mapped") and mmap.mmap(file, 0, access=mmap.ACCESS_READ)
print(flush=True)
sys.stdin.read()
print(flush=True)
"""
STALLING = {
    "cached": (os.O_RDONLY, "os.read(file, 4)"),
    "direct": (os.O_RDONLY | os.O_DIRECT, "os.read(file, 4096)"),
    "syncing": (os.O_WRONLY, "os.write(file, b'x'); os.fsync(file)"),
    "exiting": (os.O_WRONLY, "os.write(file, b'x'); signal.pause()"),
    "mapped": (os.O_RDONLY, "while True: mapping[0]"),
}


@pytest.fixture(scope="module")
def small_cluster(tmp_path_factory):
    require_fuse()
    directory = tmp_path_factory.mktemp("outages") / "cluster"
    with LocalCluster(directory, *FLAGS) as cluster:
        yield cluster
    shutil.rmtree(directory)


@pytest.fixture
def mount(small_cluster, tmp_path):
    with Mount(small_cluster, tmp_path / "mount") as mount, mount.deadline():
        (mount.path / "kept").write_bytes(b"kept")
        yield mount


@pytest.fixture
def other(small_cluster, tmp_path):
    with Mount(small_cluster, tmp_path / "other") as mount, mount.deadline():
        yield mount


@contextlib.contextmanager
def stopped(cluster, *roles):
    pids = [each["pid"] for each in cluster.status()["services"] if each["role"] in roles]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def start_waiter(path):
    process = subprocess.Popen([sys.executable, "-c", WAITER, path], stdout=subprocess.PIPE)
    with process.stdout:
        process.stdout.readline()
    wait_until_asleep(process)
    return process


def wait_until_asleep(process):
    def is_asleep():
        with open(f"/proc/{process.pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] in "SD"

    wait_until(is_asleep, "the program waits for the mount")


def test_only_signals_that_stop_a_program_end_its_wait(small_cluster, mount):
    with stopped(small_cluster, "meta"):
        timed, interrupted, killed = (start_waiter(mount.path / "kept") for _ in range(3))
        timed.send_signal(signal.SIGALRM)
        interrupted.send_signal(signal.SIGINT)
        killed.kill()
        assert interrupted.wait(60) == errno.EINTR
        assert killed.wait(60) == -signal.SIGKILL
    assert timed.wait(60) == 0


def test_a_second_signal_unmounts_without_the_cluster_and_says_so(small_cluster, mount):
    descriptor = os.open(mount.path / "unsaved", os.O_WRONLY | os.O_CREAT)
    with stopped(small_cluster, "meta"):
        os.write(descriptor, b"data")
        wait_until(lambda: mount.process.terminate() or not mount.mounted(), "it is unmounted")
        assert mount.process.wait(60) != 0
    with contextlib.suppress(OSError):
        os.close(descriptor)
    assert "write the files that were open again" in mount.log()


def test_ctrl_c_frees_readers_and_writers_from_a_dead_cluster(small_cluster, mount):
    with contextlib.ExitStack() as stack:
        programs = {}
        for name, (flags, action) in STALLING.items():
            (mount.path / name).write_bytes(b"data")
            command = [sys.executable, "-Sc", STALLER + action, mount.path / name, str(flags)]
            programs[name] = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            stack.callback(programs[name].kill)
            programs[name].stdout.readline()
        mapper = programs.pop("mapped")
        with stopped(small_cluster, "storage"):
            for program in (mapper, *programs.values()):
                program.stdin.close()
                program.stdout.readline()
                wait_until_asleep(program)
                program.send_signal(signal.SIGINT)
            assert {name: each.wait(60) for name, each in programs.items()} == dict.fromkeys(
                programs, -signal.SIGINT
            )
        assert mapper.wait(60) == -signal.SIGINT  # Not SIGBUS: its handler got to run.


def test_unlinked_files_outlast_collection_and_their_space_returns_on_close(mount, other):
    def used_mib():
        figures = os.statvfs(mount.path)
        return (figures.f_blocks - figures.f_bfree) * figures.f_frsize / MIB

    data = os.urandom(8 * MIB)
    for name in ("ours", "theirs", "closed"):
        (mount.path / name).write_bytes(data)
    wait_until(lambda: used_mib() >= 24, "the space counts as used")
    os.mkfifo(mount.path / "fifo", 0o600)
    with (
        open(mount.path / "ours", "r+b", 0) as ours,
        open(mount.path / "theirs", "rb") as theirs,
        open(mount.path / "fifo", "r+b", 0) as fifo,
    ):
        (other.path / "fifo").unlink()
        for path in (mount.path / "ours", other.path / "theirs", other.path / "closed"):
            path.unlink()
        wait_until(lambda: used_mib() < 20, "the file that nobody holds is collected")
        assert theirs.read() == data
        ours.truncate(6 * MIB)
        os.pwrite(ours.fileno(), b"more", 6 * MIB)
        assert ours.read() == data[: 6 * MIB] + b"more"
        assert os.fstat(ours.fileno()).st_size == 6 * MIB + 4
        found = os.fstat(fifo.fileno())
        assert (found.st_mode, found.st_nlink) == (stat.S_IFIFO | 0o600, 0)
    wait_until(lambda: used_mib() < 4, "the space has returned")


def test_a_full_cluster_fails_the_write_or_the_close_and_recovers(mount, other):
    with pytest.raises(OSError) as caught, open(mount.path / "too big", "wb", buffering=0) as file:
        for _ in range(140):
            file.write(bytes(MIB))
    assert caught.value.errno == errno.ENOSPC
    for name, finish in (("synced", os.fsync), ("closed", lambda file: os.close(os.dup(file)))):
        descriptor = os.open(other.path / name, os.O_WRONLY | os.O_CREAT)
        with pytest.raises(OSError) as caught:
            for _ in range(140):  # Each write only fills the mount's buffer, so it succeeds.
                assert outcome(os.write, descriptor, bytes(MIB // 2)) == MIB // 2
                finish(descriptor)
        assert caught.value.errno == errno.ENOSPC
        with contextlib.suppress(OSError):
            os.close(descriptor)
    (other.path / "too big").unlink()

    def fits():
        result = outcome((mount.path / "fits").write_bytes, b"x" * 32 * MIB)
        assert result in (32 * MIB, "ENOSPC")
        time.sleep(0.2)
        return result != "ENOSPC"

    wait_until(fits, "the space has returned")
    assert (other.path / "fits").read_bytes() == b"x" * 32 * MIB
    assert (other.path / "kept").read_bytes() == b"kept"


def test_open_files_outlive_a_restart_of_the_cluster(small_cluster, mount):
    # Held by another process: our children would flush an inherited descriptor as they start.
    command = ["sh", "-c", 'exec cat > "$0"', mount.path / "file"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as writer:
        writer.stdin.write(b"before ")
        wait_until(lambda: small_cluster.run("cat", "/file", check=False).stdout, "it has written")
        small_cluster.down()
        writer.stdin.write(b"during ")
        small_cluster.up()
        writer.stdin.write(b"after")
    assert writer.returncode == 0
    assert (mount.path / "file").read_bytes() == b"before during after"
