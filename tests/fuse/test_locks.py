"""flock and fcntl locks between two mounts."""

import collections
import contextlib
import errno
import fcntl
import mmap
import os
import signal
import sqlite3
from fcntl import F_GETLK, F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_SETLK, F_UNLCK, F_WRLCK

import pytest

from tests.fuse import lockers
from tests.fuse.lockers import is_waiting, range_lock, run_all, running
from tests.support.cluster import wait_until


def opened(path, mode="r+b"):
    return open(path, mode, buffering=0)


def is_free(path):
    with opened(path) as file:
        return range_lock(file, F_OFD_GETLK, F_WRLCK)[0] == F_UNLCK


@pytest.fixture(autouse=True)
def file(a):
    (a / "file").touch()


def test_flocks_are_shared_or_exclusive_across_mounts(a, b):
    with opened(a / "file", "rb") as first, opened(b / "file", "rb") as second:
        fcntl.flock(first, fcntl.LOCK_SH)
        fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB)
        with pytest.raises(BlockingIOError):
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A failed conversion holds nothing.
        assert is_free(b / "file"), "fcntl locks do not meet flocks"


def test_an_flock_lasts_until_the_last_copy_of_its_descriptor_is_closed(a, b):
    with opened(a / "file") as first, opened(b / "file") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        copy = os.dup(first.fileno())
        first.close()
        with pytest.raises(BlockingIOError):
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(copy)
        fcntl.flock(second, fcntl.LOCK_EX)


def test_a_closed_descriptors_flock_is_free_at_once_on_its_mount(a):
    for _ in range(20):
        with opened(a / "file") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.write(b"pending")


def test_getlk_shows_ranges_as_they_split_and_merge(a, b):
    with opened(a / "file") as holder, opened(a / "file") as near, opened(b / "file") as far:
        range_lock(holder, F_SETLK, F_WRLCK, 10, 10)
        range_lock(holder, F_SETLK, F_WRLCK, 20, 0)
        assert range_lock(far, F_GETLK, F_RDLCK, 500, 1) == (F_WRLCK, 10, 0, 0)
        range_lock(holder, F_SETLK, F_RDLCK, 30, 10)
        assert range_lock(near, F_OFD_GETLK, F_WRLCK, 35, 1)[:3] == (F_RDLCK, 30, 10)
        assert range_lock(far, F_GETLK, F_RDLCK, 30, 10)[0] == F_UNLCK
        range_lock(far, F_SETLK, F_RDLCK, 30, 10)
        with pytest.raises(BlockingIOError):
            range_lock(far, F_SETLK, F_RDLCK, 30, 11)


def test_getlk_names_the_holder_only_on_its_own_mount(a, b):
    with running((lockers.hold, a / "file", "fcntl")) as (holder,):
        assert holder.stdout.readline() == b"held\n"
        with opened(a / "file") as near, opened(b / "file") as far:
            assert range_lock(near, F_GETLK, F_RDLCK) == (F_WRLCK, 0, 0, holder.pid)
            assert range_lock(far, F_GETLK, F_RDLCK) == (F_WRLCK, 0, 0, 0)


def test_any_close_ends_a_processs_locks_but_not_an_open_files(a, b):
    with opened(a / "file") as holder:
        range_lock(holder, F_SETLK, F_WRLCK)
        assert not is_free(b / "file")
        opened(a / "file", "rb").close()
        assert is_free(b / "file")
        range_lock(holder, F_OFD_SETLK, F_WRLCK)
        opened(a / "file", "rb").close()
        assert not is_free(b / "file")
    wait_until(lambda: is_free(b / "file"), "the open file's lock goes with it")


@pytest.mark.parametrize("how", ["flock", "fcntl"])
def test_a_killed_holder_or_waiter_leaves_nothing_behind(a, b, how):
    with running((lockers.hold, a / "file", how)) as (holder,):
        assert holder.stdout.readline() == b"held\n"
        with running((lockers.hold, b / "file", how)) as (waiter,):
            wait_until(lambda: is_waiting(waiter), "it waits")
    with lockers.locked(b / "file", how):
        pass


def test_appends_under_flock_through_kept_descriptors_are_whole_and_in_order(a, b):
    with opened(a / "file", "ab") as first, opened(b / "file", "ab") as second:
        for number in range(60):
            file = (first, second)[number % 2]
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(b"record %d\n" % number)
            fcntl.flock(file, fcntl.LOCK_UN)
        expected = b"".join(b"record %d\n" % number for number in range(60))
        assert (a / "file").read_bytes() == (b / "file").read_bytes() == expected


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_a_grant_shows_the_last_holders_bytes_and_length(a, b, lock):
    (a / "file").write_bytes(b"0" * 5000)
    with opened(a / "file") as writer, opened(b / "file") as reader:
        mapping = mmap.mmap(reader.fileno(), 100, prot=mmap.PROT_READ)
        for number, size in enumerate([5000, 5000, 300_000, 9000, 9000], 1):
            data = bytes([number]) * size
            lock(writer, fcntl.LOCK_EX)
            writer.truncate(min(size, os.fstat(writer.fileno()).st_size))
            os.pwrite(writer.fileno(), data, 0)
            # A writer that only steps down to reading lets readers in, too.
            lock(writer, fcntl.LOCK_SH if number % 2 else fcntl.LOCK_UN)
            lock(reader, fcntl.LOCK_SH)
            assert os.fstat(reader.fileno()).st_size == size
            assert (mapping[:], os.pread(reader.fileno(), 1 << 20, 0)) == (data[:100], data)
            lock(reader, fcntl.LOCK_UN)
        mapping.close()


@pytest.mark.parametrize("how", ["flock", "fcntl", "filelock"])
def test_eight_processes_count_to_800_under_a_lock(a, b, how):
    (a / "count").write_text("0")
    run_all(*[(lockers.count, directory, how, 100) for directory in (a, b) * 4])
    assert (a / "count").read_text() == (b / "count").read_text() == "800"


def test_every_waiter_gets_its_turns_and_a_signal_ends_a_wait_with_eintr(a, b):
    def turns():
        return collections.Counter((a / "lock").read_text().split())

    commands = [(lockers.take_turns, each, name) for name, each in enumerate((a, b) * 4)]
    with opened(a / "lock", "wb") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        with running(*commands) as processes:
            for process in processes:
                assert process.stdout.readline() == b"ready\n"
            for process in processes[:4]:
                wait_until(lambda process=process: is_waiting(process), "it waits")
                process.send_signal(signal.SIGUSR1)
                assert process.stdout.readline() == b"errno %d\n" % errno.EINTR
            (b / "meanwhile").write_text("responsive")
            assert (a / "meanwhile").read_text() == "responsive"
            fcntl.flock(gate, fcntl.LOCK_UN)

            def all_had_turns():
                for process in processes[:4]:
                    process.send_signal(signal.SIGUSR1)
                return len(turns()) == 8 and min(turns().values()) >= 5

            wait_until(all_had_turns, "each has had five turns")
            (a / "stop").touch()
            assert [process.wait() for process in processes] == [0] * 8
            said = {line for process in processes for line in process.stdout.readlines()}
            assert said <= {b"errno %d\n" % errno.EINTR}


def test_sqlite_serialises_writers_on_two_mounts(a, b):
    with contextlib.closing(sqlite3.connect(a / "db")) as database:
        database.execute("create table log (number integer primary key, filling)")
        run_all(*[(lockers.transfer, directory / "db", 10) for directory in (a, b, a, b)])
        assert database.execute("select count(*), max(number) from log").fetchone() == (40, 39)
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)
