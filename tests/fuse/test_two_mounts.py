"""What one mount sees of another's work. With a single mount the kernel would hide faults."""

import ctypes
import os
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from emberfs.client.open_inode import FRESH_SECONDS
from tests.support.cluster import wait_until

MIB = 1 << 20
EXCHANGE = 2


def alongside(work, *watchers):
    """Calls each watcher over and over while `work` runs."""
    done = threading.Event()

    def repeat(watcher):
        watcher()
        while not done.is_set():
            watcher()

    with ThreadPoolExecutor(len(watchers)) as pool:
        running = [pool.submit(repeat, watcher) for watcher in watchers]
        try:
            work()
        finally:
            done.set()
        for each in running:
            each.result()


def test_reopening_shows_every_appended_byte(a, b):
    expected = b""
    (a / "log").touch()
    for number in range(200):
        assert (b / "log").stat().st_size == len(expected)
        record = b"record %d\n" % number * 7
        with open(a / "log", "ab") as file:
            file.write(record)
        expected += record
        assert (b / "log").read_bytes() == expected


def test_reopening_shows_an_overwrite_that_kept_size_and_time(a, b):
    (a / "file").write_bytes(b"old")
    os.utime(a / "file", ns=(1, 1))
    assert (b / "file").read_bytes() == b"old"
    with open(a / "file", "r+b") as file:
        file.write(b"new")
    os.utime(a / "file", ns=(1, 1))
    assert (b / "file").read_bytes() == b"new"


def test_a_mounts_own_write_does_not_hide_anothers_from_the_next_open(a, b):
    (a / "file").write_bytes(bytes(8192))
    with open(b / "file", "r+b", buffering=0) as ours:
        assert ours.read() == bytes(8192)
        with open(a / "file", "r+b") as theirs:
            theirs.write(b"theirs")
        os.pwrite(ours.fileno(), b"ours", 4096)
    assert (b / "file").read_bytes()[:6] == b"theirs"


def test_appends_by_turns_land_once_each_in_order(a, b):
    records = [b"record %d\n" % number for number in range(60)]
    for number, record in enumerate(records):
        with open((a, b)[number % 2] / "log", "ab") as file:
            file.write(record)
    assert (a / "log").read_bytes() == (b / "log").read_bytes() == b"".join(records)


def test_a_log_that_stays_open_follows_anothers_append_or_truncation(a, b):
    with open(a / "grown", "ab", buffering=0) as grown, open(a / "cut", "ab", buffering=0) as cut:
        for log in (grown, cut):
            log.write(b"first ")
            os.fsync(log.fileno())
        with open(b / "grown", "ab") as other:
            other.write(b"theirs ")
        os.truncate(b / "cut", 0)
        time.sleep(FRESH_SECONDS)
        for log in (grown, cut):
            log.write(b"last")
    assert (b / "grown").read_bytes() == b"first theirs last"
    assert (b / "cut").read_bytes() == b"last"


def test_reopening_by_descriptor_does_not_trust_an_earlier_stat(a, b):
    (a / "file").write_bytes(b"0")
    with open(a / "file", "r+b", buffering=0) as writer, open(b / "file", "rb") as held:
        for digit in (b"1", b"2", b"3"):
            (b / "file").read_bytes()
            (b / "file").stat()
            os.pwrite(writer.fileno(), digit, 0)
            os.fsync(writer.fileno())
            with open(f"/proc/self/fd/{held.fileno()}", "rb") as again:
                assert again.read() == digit


@pytest.mark.parametrize(("syncing", "piece_bytes"), [(True, 33_001), (False, 400_001)])
def test_a_tailing_reader_sees_a_prefix_and_never_zeros(cluster, a, b, syncing, piece_bytes):
    with cluster.connect() as fs:
        fs.set_layout(f"/{a.name}", chunk_bytes=64 << 10)
    data = (bytes(range(1, 256)) * piece_bytes)[: 60 * piece_bytes]
    (a / "log").touch()
    seen = bytearray()

    def append():
        with open(a / "log", "ab", buffering=0) as file:
            for start in range(0, len(data), piece_bytes):
                file.write(data[start : start + piece_bytes])
                if syncing:
                    os.fsync(file.fileno())
                elif start == len(data) // 2:
                    wait_until(lambda: seen, "unsynced bytes show")

    with (
        subprocess.Popen(["sh", "-c", 'while test -e "$0"; do :; done', b / "log"]) as watcher,
        open(b / "log", "rb", buffering=0) as reader,
    ):

        def tail():
            seen.extend(reader.read(1 << 20))
            return len(seen) >= len(data)

        try:
            alongside(append, tail)
            alongside(lambda: wait_until(lambda: len(seen) >= len(data), "all is read"), tail)
        finally:
            watcher.kill()
    assert seen.count(0) == 0
    assert seen == data


def test_an_open_sees_all_that_was_synced_while_the_file_keeps_growing(a, b):
    (a / "log").write_bytes(b"x")
    synced = [1]

    def append():
        with open(a / "log", "ab", buffering=0) as file:
            for _ in range(100):
                file.write(b"x" * 101)
                os.fsync(file.fileno())
                synced[0] += 101

    def reopen():
        at_least = synced[0]
        with open(b / "log", "rb", buffering=0) as file:
            assert file.read(at_least) == b"x" * at_least

    with open(b / "log", "rb"):
        alongside(append, reopen, reopen, (b / "log").stat)


def test_a_renamed_directory_is_gone_and_complete_at_once(a, b):
    (a / "staging").mkdir()
    (a / "staging/weights").write_bytes(b"weights")
    assert (b / "staging/weights").exists()
    assert not (b / "final").exists()
    (a / "staging").rename(a / "final")
    assert not (b / "staging").exists()
    assert (b / "final/weights").read_bytes() == b"weights"


@pytest.mark.parametrize("target", ["queued", "done"])
def test_a_directory_that_another_mount_moved_can_be_moved_again(a, b, target):
    for name in ("queued/job", "running", "done"):
        (a / name).mkdir(parents=True)
    with open(a / "queued/job/log", "w"):  # Makes the kernel hold on to the old name.
        (b / "queued/job").rename(b / "running/job")
        (a / "running/job").rename(a / target / "job")
    assert os.listdir(b / target / "job") == ["log"]


def test_two_directories_that_another_mount_moved_can_be_exchanged(a, b):
    """With no path to walk first, the kernel finds both while it holds its rename lock."""
    for name in ("old/x", "old/y", "left", "right"):
        (a / name).mkdir(parents=True)
    with ExitStack() as stack:
        x, y, left, right = (
            os.open(a / name, os.O_RDONLY) for name in ("old/x", "old/y", "left", "right")
        )
        for descriptor in (x, y, left, right):
            stack.callback(os.close, descriptor)
        (b / "old/x").rename(b / "left/d")
        (b / "old/y").rename(b / "right/d")
        assert ctypes.CDLL(None).renameat2(left, b"d", right, b"d", EXCHANGE) == 0
        os.mkdir("made", dir_fd=x)
        assert (a / "right/d").stat().st_ino == os.fstat(x).st_ino
    assert os.listdir(a / "right/d") == os.listdir(b / "right/d") == ["made"]


def test_a_directory_that_its_own_mount_moves_keeps_its_path(a, b):
    for name in ("one/job/inner", "two", "three"):
        (a / name).mkdir(parents=True)
    (b / "one/job").rename(b / "two/job")
    inner = os.open(a / "two/job/inner", os.O_RDONLY)
    try:
        (a / "two/job").rename(a / "three/job")
        assert (a / "three/job/inner").is_dir()
        assert os.readlink(f"/proc/self/fd/{inner}") == str(a / "three/job/inner")
    finally:
        os.close(inner)


def test_creating_a_name_that_another_mount_unlinked_makes_a_new_file(a, b):
    (a / "file").write_bytes(b"old")
    (b / "file").chmod(0o600)
    old = (a / "file").stat().st_ino
    (a / "file").unlink()
    os.close(os.open(b / "file", os.O_RDWR | os.O_CREAT))
    assert (a / "file").stat().st_ino == (b / "file").stat().st_ino != old
    assert (a / "file").read_bytes() == (b / "file").read_bytes() == b""


def test_both_mounts_may_ensure_the_same_directories(a, b):
    def fill(root, name):
        for number in range(500):
            directory = root / str(number // 20) / str(number)
            directory.mkdir(parents=True, exist_ok=True)
            (directory / name).touch()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fill, (a, b), "ab"))
    assert sum(len(files) for _, _, files in os.walk(a)) == 1000


@pytest.mark.parametrize("exclusive", [0, os.O_EXCL])
def test_racing_creators_share_one_file_or_have_one_winner(a, b, exclusive):
    together = threading.Barrier(2, timeout=60)

    def create(root):
        inodes = []
        for number in range(100):
            together.wait()
            try:
                descriptor = os.open(root / str(number), os.O_WRONLY | os.O_CREAT | exclusive)
            except FileExistsError:
                inodes.append(None)
            else:
                inodes.append(os.fstat(descriptor).st_ino)
                os.close(descriptor)
        return inodes

    with ThreadPoolExecutor(2) as pool:
        for first, second in zip(*pool.map(create, (a, b)), strict=True):
            assert (first is None) != (second is None) if exclusive else first == second is not None


def test_a_file_that_keeps_being_replaced_is_always_there_and_whole(a, b):
    def publish(number):
        (a / "next").write_bytes(bytes([number]) * (5000 + number))
        (a / "next").rename(a / "latest")

    def read(root):
        data = (root / "latest").read_bytes()
        assert data == data[:1] * (5000 + data[0])

    publish(0)
    alongside(lambda: [publish(n) for n in range(1, 100)], lambda: read(a), lambda: read(b))


@pytest.mark.parametrize("remover", ["same mount", "other mount"])
def test_an_unlinked_file_works_until_it_is_closed(a, b, remover):
    (a / "file").write_bytes(b"0123456789")
    with open(a / "file", "r+b", buffering=0) as file:
        ((a if remover == "same mount" else b) / "file").unlink()
        assert os.listdir(a) == []
        file.truncate(4)
        os.pwrite(file.fileno(), b"xy", 6)
        os.fsync(file.fileno())
        found = os.fstat(file.fileno())
        assert (found.st_size, found.st_nlink) == (8, 0)
        with open(f"/proc/self/fd/{file.fileno()}", "rb") as again:
            os.posix_fadvise(again.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert again.read() == b"0123\0\0xy"


def test_128_writers_of_large_blocks_cause_no_error_failover_or_bloat(
    cluster, a, b, mount_a, mount_b
):
    noise = memoryview(random.Random(1).randbytes(4 * MIB + 128))
    together = threading.Barrier(128, timeout=120)

    def write(number):
        with open((a, b)[number % 2] / str(number), "wb", buffering=0) as file:
            together.wait()
            assert file.write(noise[number:][: 4 * MIB]) == 4 * MIB

    chains = cluster.status()["chains"]
    with ThreadPoolExecutor(128) as pool:
        list(pool.map(write, range(128)))
    assert cluster.status()["chains"] == chains
    for number in range(128):
        assert ((b, a)[number % 2] / str(number)).read_bytes() == bytes(noise[number:][: 4 * MIB])
    assert max(mount.peak_memory_bytes() for mount in (mount_a, mount_b)) < 300 * MIB
    shutil.rmtree(a)
