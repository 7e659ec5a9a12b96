"""Holes, fallocate and the figures that tools take for space."""

import ctypes
import errno
import mmap
import os
import random
import subprocess

import pytest

PAGE, MIB, TIB = 4096, 1 << 20, 1 << 40
KEEP_SIZE, PUNCH_HOLE, COLLAPSE_RANGE, ZERO_RANGE = 0x01, 0x02, 0x08, 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate64.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def fallocate(descriptor, mode, offset, length):
    """Returns the errno."""
    return ctypes.get_errno() if _libc.fallocate64(descriptor, mode, offset, length) else 0


def data_runs(path):
    runs, end = [], 0
    with open(path, "rb", buffering=0) as file:
        while True:
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError as error:
                assert error.errno == errno.ENXIO
                return runs
            end = file.seek(start, os.SEEK_HOLE)
            runs.append((start, end))


def allocated(path):
    return path.stat().st_blocks * 512


@pytest.fixture
def descriptor(a):
    descriptor = os.open(a / "file", os.O_RDWR | os.O_CREAT)
    yield descriptor
    os.close(descriptor)


def test_every_gap_reads_as_zeros_after_shrinking_growing_and_punching(b, descriptor):
    model = bytearray(b"\xab" * 3 * MIB)
    os.write(descriptor, model)
    os.ftruncate(descriptor, MIB + 1234)
    os.ftruncate(descriptor, 4 * MIB)
    model[MIB + 1234 :] = bytes(3 * MIB - 1234)
    assert fallocate(descriptor, PUNCH_HOLE | KEEP_SIZE, 5000, 600_000) == 0
    model[5000:605_000] = bytes(600_000)
    assert os.pread(descriptor, 5 * MIB, 0) == (b / "file").read_bytes() == model
    assert data_runs(b / "file") == [(0, 2 * PAGE), (147 * PAGE, MIB + PAGE)]
    assert allocated(b / "file") == (2 + 257 - 147) * PAGE


def test_a_terabyte_with_scattered_pages_costs_only_its_pages(a, b, descriptor, tmp_path):
    offsets = sorted(random.Random(14).sample(range(0, TIB, PAGE), 20))
    os.ftruncate(descriptor, TIB)
    for offset in offsets:
        os.pwrite(descriptor, offset.to_bytes(8) * (PAGE // 8), offset)
    runs = [(offset, offset + PAGE) for offset in offsets]
    assert data_runs(a / "file") == runs
    os.fsync(descriptor)
    assert allocated(b / "file") == 20 * PAGE
    assert os.pread(descriptor, 2 * PAGE, offsets[3] + PAGE) == bytes(2 * PAGE)

    subprocess.run(["cp", b / "file", b / "copy"], check=True)
    subprocess.run(["tar", "-Scf", tmp_path / "archive", "-C", b, "copy"], check=True)
    (a / "copy").unlink()
    subprocess.run(["tar", "-xf", tmp_path / "archive", "-C", a], check=True)
    assert data_runs(b / "copy") == runs
    with open(b / "copy", "rb") as copy:
        for offset in offsets:
            assert os.pread(copy.fileno(), PAGE, offset) == offset.to_bytes(8) * (PAGE // 8)

    assert fallocate(descriptor, PUNCH_HOLE | KEEP_SIZE, offsets[1], TIB) == 0
    assert (data_runs(b / "file"), allocated(b / "file")) == (runs[:1], PAGE)
    (b / "file").unlink()
    (b / "copy").unlink()


def test_data_that_spans_many_chunks_and_chains_is_one_run(b, descriptor):
    os.pwrite(descriptor, b"x" * (19 * MIB + 5), MIB - PAGE)
    os.fsync(descriptor)
    assert data_runs(b / "file") == [(MIB - PAGE, 20 * MIB - PAGE + 5)]


def test_bytes_that_only_a_mapping_has_are_not_taken_for_a_hole(a, descriptor):
    os.ftruncate(descriptor, 4 * MIB)
    with mmap.mmap(descriptor, 4 * MIB) as mapping:
        mapping[2 * MIB] = 1
        assert allocated(a / "file") > 0
        assert os.lseek(descriptor, 0, os.SEEK_DATA) <= 2 * MIB


def test_a_file_without_holes_never_looks_sparse(a, b, descriptor):
    for size in (1, 5000, 3 * MIB):
        os.pwrite(descriptor, b"x" * size, 0)
        assert allocated(a / "file") == -(-size // PAGE) * PAGE
    os.fsync(descriptor)
    assert allocated(b / "file") == 3 * MIB


def test_fallocate_grows_and_zeroes_but_never_shrinks(a, b, descriptor):
    os.write(descriptor, b"x" * 10)
    assert fallocate(descriptor, KEEP_SIZE, 0, 5000) == fallocate(descriptor, 0, 0, 5) == 0
    assert (b / "file").read_bytes() == b"x" * 10
    assert fallocate(descriptor, ZERO_RANGE | KEEP_SIZE, 8, 100) == 0
    assert fallocate(descriptor, ZERO_RANGE, 6, 6) == 0
    assert (a / "file").read_bytes() == (b / "file").read_bytes() == b"x" * 6 + bytes(6)
    os.truncate(b / "file", 9000)
    assert fallocate(descriptor, 0, 0, 100) == 0
    assert (b / "file").stat().st_size == 9000
    assert fallocate(descriptor, COLLAPSE_RANGE, 0, PAGE) == errno.ENOTSUP


def test_fallocate_refuses_what_cannot_fit(a, descriptor):
    assert fallocate(descriptor, 0, 0, 1 << 60) == errno.ENOSPC
    assert (a / "file").stat().st_size == 0


def test_statfs_counts_inodes(a, descriptor):
    figures = os.statvfs(a)
    assert figures.f_files - figures.f_ffree >= 3 and figures.f_ffree
