"""A mount whose cluster is full, down or restarting."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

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


@contextlib.contextmanager
def meta_stopped(cluster):
    pids = [service["pid"] for service in cluster.services("meta")]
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

    def is_asleep():
        with open(f"/proc/{process.pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] in "SD"

    wait_until(is_asleep, "the program waits for the mount")
    return process


def test_only_signals_that_stop_a_program_end_its_wait(small_cluster, mount):
    with meta_stopped(small_cluster):
        timed, interrupted, killed = (start_waiter(mount.path / "kept") for _ in range(3))
        timed.send_signal(signal.SIGALRM)
        interrupted.send_signal(signal.SIGINT)
        killed.kill()
        assert interrupted.wait(60) == errno.EINTR
        assert killed.wait(60) == -signal.SIGKILL
    assert timed.wait(60) == 0


def test_a_second_signal_unmounts_without_the_cluster_and_says_so(small_cluster, mount):
    descriptor = os.open(mount.path / "unsaved", os.O_WRONLY | os.O_CREAT)
    with meta_stopped(small_cluster):
        os.write(descriptor, b"data")
        wait_until(lambda: mount.process.terminate() or not mount.mounted(), "it is unmounted")
        assert mount.process.wait(60) != 0
    with contextlib.suppress(OSError):
        os.close(descriptor)
    assert "write the files that were open again" in mount.log()


def test_a_full_cluster_fails_the_write_or_the_close_and_recovers(mount):
    with pytest.raises(OSError) as caught, open(mount.path / "too big", "wb", buffering=0) as file:
        for _ in range(140):
            file.write(bytes(MIB))
    assert caught.value.errno == errno.ENOSPC
    (mount.path / "too big").unlink()
    assert (mount.path / "kept").read_bytes() == b"kept"

    def fits():
        try:
            return (mount.path / "fits").write_bytes(bytes(32 * MIB))
        except OSError as error:
            assert error.errno == errno.ENOSPC
            time.sleep(0.5)

    wait_until(fits, "the space has returned")


def test_open_files_outlive_a_restart_of_the_cluster(small_cluster, mount):
    # Held by another process: our children would flush an inherited descriptor as they start.
    command = ["sh", "-c", 'exec cat > "$0"', mount.path / "file"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as writer:
        writer.stdin.write(b"before ")
        wait_until(lambda: small_cluster.run("cat", "/file", check=False).stdout, "it has written")
        small_cluster.down()
        writer.stdin.write(b"during ")
        port = small_cluster.url.rpartition(":")[2]
        small_cluster.run("up", small_cluster.directory, "--port", port, "--detach", *FLAGS)
        writer.stdin.write(b"after")
    assert writer.returncode == 0
    assert (mount.path / "file").read_bytes() == b"before during after"
