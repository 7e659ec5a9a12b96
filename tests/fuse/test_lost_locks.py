"""Locks whose mount dies, pauses or ends, on a cluster with a short lease and two meta servers."""

import errno
import fcntl
import os
import signal
import tempfile
from contextlib import suppress

import pytest

from tests.fuse import lockers
from tests.support.cluster import LocalCluster, wait_until
from tests.support.mount import Mount, require_fuse


@pytest.fixture(scope="module")
def hasty_cluster(tmp_path_factory):
    require_fuse()
    directory = tmp_path_factory.mktemp("hasty") / "cluster"
    cluster = LocalCluster(directory, "--meta", 2, "--storage", 1, "--replicas", 1)
    cluster.env["EMBERFS_SESSION_SECONDS"] = "3"
    with cluster:
        yield cluster


@pytest.fixture(scope="module")
def survivor(hasty_cluster, mount_parent):
    with Mount(hasty_cluster, tempfile.mkdtemp(dir=mount_parent)) as mount:
        yield mount


@pytest.fixture
def victim(hasty_cluster, mount_parent, survivor):
    mount = Mount(hasty_cluster, tempfile.mkdtemp(dir=mount_parent))
    with mount, mount.deadline(), survivor.deadline():
        yield mount


def errno_of(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return error.errno
    return 0


def test_a_killed_mounts_locks_are_granted_after_its_lease(victim, survivor):
    descriptor = os.open(victim.path / "killed", os.O_RDWR | os.O_CREAT)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    commands = [(lockers.hold, survivor.path / "killed", how) for how in ("flock", "fcntl")]
    with lockers.running(*commands) as waiters:
        wait_until(lambda: all(map(lockers.is_waiting, waiters)), "they wait")
        victim.abort()
        with suppress(OSError):
            os.close(descriptor)
        assert [waiter.stdout.readline() for waiter in waiters] == [b"held\n"] * 2


def test_a_holder_that_was_paused_past_its_lease_gets_errors(victim, survivor):
    (victim.path / "paused").write_bytes(b"old")
    (victim.path / "only-read").write_bytes(b"old")
    writer = os.open(victim.path / "paused", os.O_RDWR)
    reader = os.open(victim.path / "only-read", os.O_RDONLY)
    fcntl.flock(writer, fcntl.LOCK_EX)
    fcntl.flock(reader, fcntl.LOCK_SH)
    assert os.pread(reader, 3, 0) == b"old"
    os.pwrite(writer, b"AAA", 0)
    victim.process.send_signal(signal.SIGSTOP)
    try:
        with open(survivor.path / "paused", "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(b"BBB")
    finally:
        victim.process.send_signal(signal.SIGCONT)

    assert errno_of(os.pwrite, writer, b"aaa", 0) == errno.EIO
    assert errno_of(fcntl.flock, writer, fcntl.LOCK_UN) == errno.EIO
    wait_until(lambda: errno_of(os.pread, reader, 3, 0) == errno.EIO, "cached reads fail too")
    for descriptor in (writer, reader):
        with suppress(OSError):
            os.close(descriptor)
    assert (survivor.path / "paused").read_bytes() == b"BBB"
    with lockers.locked(victim.path / "paused", "flock"):
        assert (victim.path / "paused").read_bytes() == b"BBB"
        (victim.path / "paused").write_bytes(b"new")
    assert (survivor.path / "paused").read_bytes() == b"new"


def test_a_mount_ends_although_a_program_waits_for_a_lock(victim, survivor):
    with (
        lockers.locked(survivor.path / "ending", "flock"),
        lockers.running((lockers.hold, victim.path / "ending", "flock")) as (waiter,),
    ):
        wait_until(lambda: lockers.is_waiting(waiter), "it waits")
        victim.process.terminate()
        assert (victim.process.wait(), waiter.wait()) == (0, 1)
