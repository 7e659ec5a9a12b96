"""An index that has lost an entry whole, as when a key rots, has no checksum left to fail."""

import os
import shutil

import lmdb
import pytest

from emberfs.chunk import KEY
from tests.support.cluster import LocalCluster

CHUNKS = 24
CHUNK_BYTES = 1 << 20


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """One disk has lost all its chunks. It is the head of some chains, and the tail of others."""
    directory = tmp_path_factory.mktemp("lost") / "cluster"
    data = os.urandom(CHUNKS * CHUNK_BYTES)
    with LocalCluster(directory) as cluster:
        with cluster.connect() as fs:
            fs.write_files({"/file": data})
        cluster.down()
        with (
            lmdb.open(str(directory / "storage-1/index"), subdir=False) as index,
            index.begin(write=True) as txn,
        ):
            keys = [key for key, _ in txn.cursor() if len(key) == KEY.size]
            assert len(keys) == CHUNKS
            for key in keys:
                txn.delete(key)
        cluster.up().wait_healthy()
        yield cluster, data
    shutil.rmtree(directory)


def test_a_lost_chunk_does_not_read_as_a_hole(damaged):
    cluster, data = damaged
    offsets = range(0, len(data), CHUNK_BYTES)
    with cluster.connect() as fs, fs.open("/file", "rb") as file:
        assert file.read() == data
        expected = [data[offset : offset + 100] for offset in offsets]
        assert [file.pread(100, offset) for offset in offsets] == expected
        assert list(map(bytes, file.read_ranges(offsets, [100] * CHUNKS))) == expected


def test_a_head_that_lost_a_chunk_does_not_wipe_it_by_writing_a_part(damaged):
    cluster, data = damaged
    with cluster.connect() as fs:
        with fs.open("/file", "r+b") as file:
            for offset in range(5, len(data), CHUNK_BYTES):
                file.seek(offset)
                file.write(data[offset : offset + 10])
        cluster.wait_healthy()
        with fs.open("/file", "rb") as file:
            assert file.read() == data
