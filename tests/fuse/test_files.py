import errno
import fcntl
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

MIB = 1 << 20


@pytest.mark.parametrize("write_bytes", [5000, 128 << 10, MIB, 3 * MIB + 1])
def test_a_file_of_many_chunks_comes_back_identical(a, b, write_bytes):
    data = random.Random(write_bytes).randbytes(9 * MIB + 123)
    with open(a / "file", "wb", buffering=0) as file:
        for start in range(0, len(data), write_bytes):
            file.write(data[start : start + write_bytes])
    assert (b / "file").read_bytes() == data


def test_unsent_writes_show_in_size_and_reads_on_their_own_mount(a):
    with open(a / "file", "wb", buffering=0) as file:
        file.write(b"not flushed")
        assert (a / "file").stat().st_size == os.fstat(file.fileno()).st_size == 11
        assert (a / "file").read_bytes() == b"not flushed"


@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_the_times_that_a_writer_sees_outlast_its_close(a, b, mode):
    """git records them in its index, and takes a file with other times for modified."""
    with open(a / "file", mode, buffering=0) as file:
        file.write(b"checked out")
        seen = os.fstat(file.fileno())
    found = (b / "file").stat()
    assert (found.st_mtime_ns, found.st_ctime_ns) == (seen.st_mtime_ns, seen.st_ctime_ns)


def test_seeking_to_the_end_does_not_make_each_write_a_sync(a):
    """As rotating logs do before each record."""
    times = set()
    with open(a / "file", "wb", buffering=0) as file:
        for number in range(50):
            assert file.seek(0, os.SEEK_END) == number
            times.add(os.fstat(file.fileno()).st_mtime_ns)  # Cached by the seek.
            file.write(b"x")
    assert len(times) < 50


def test_fsync_shows_an_open_file_to_other_mounts(a, b):
    with open(a / "file", "wb", buffering=0) as file:
        file.write(b"synced")
        os.fsync(file.fileno())
        assert (b / "file").read_bytes() == b"synced"


def test_opening_with_truncation_discards_another_handles_unsent_writes(a, b):
    with open(a / "file", "wb", buffering=0) as first:
        first.write(b"a long first version")
        (a / "file").write_bytes(b"short")
    assert (b / "file").read_bytes() == (a / "file").read_bytes() == b"short"


def test_appends_show_through_a_handle_that_cached_the_last_page(a):
    (a / "log").write_bytes(b"first")
    with open(a / "log", "rb", buffering=0) as reader, open(a / "log", "ab", buffering=0) as writer:
        assert reader.read() == b"first"
        writer.write(b" second")
        assert reader.read() == b" second"


def test_append_mode_can_be_switched_off_and_on(a, b):
    with open(a / "file", "ab", buffering=0) as file:
        file.write(b"12345")
        fcntl.fcntl(file, fcntl.F_SETFL, 0)
        os.pwrite(file.fileno(), b"x", 1)
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        os.pwrite(file.fileno(), b"y", 1)
    assert (b / "file").read_bytes() == b"1x345y"


def test_a_mapping_is_written_back_after_its_descriptor_closed(a, b):
    (a / "file").write_bytes(bytes(3 * 4096))
    with open(a / "file", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping:
        mapping[5000:5006] = b"mapped"
        mapping.flush()
        assert (b / "file").read_bytes()[4999:5007] == b"\0mapped\0"


def test_a_huge_sparse_file_reads_as_zeros_around_its_data(a, b):
    with open(a / "sparse", "wb", buffering=0) as file:
        file.truncate(1 << 40)
        os.pwrite(file.fileno(), b"island", 1 << 39)
    with open(b / "sparse", "rb", buffering=0) as file:
        assert os.fstat(file.fileno()).st_size == 1 << 40
        assert os.pread(file.fileno(), 10, (1 << 39) - 2) == b"\0\0island\0\0"
        assert os.lseek(file.fileno(), 5, os.SEEK_DATA) == 1 << 39
    (a / "sparse").unlink()


def test_writers_to_separate_parts_of_one_file_keep_each_others_bytes(a, b):
    parts = [bytes([number + 1]) * 300_001 for number in range(8)]

    def write(number):
        descriptor = os.open((a, b)[number % 2] / "file", os.O_WRONLY | os.O_CREAT)
        os.pwrite(descriptor, parts[number], number * 300_001)
        os.close(descriptor)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    assert (a / "file").read_bytes() == (b / "file").read_bytes() == b"".join(parts)


def test_locks_exclude_within_one_mount(a):
    with open(a / "lock", "w") as first, open(a / "lock", "w") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        with pytest.raises(OSError) as caught:
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert caught.value.errno == errno.EWOULDBLOCK
