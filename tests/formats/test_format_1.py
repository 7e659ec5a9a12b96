"""Today's code on what an earlier commit stored. See format-1/README.md."""

import shutil

from tests.formats.contents import FILES, MIB, pattern
from tests.formats.stored import FORMAT_1, unpack, verify


def test_a_cluster_of_format_1_is_read_written_and_clean(tmp_path):
    with unpack(tmp_path / "c") as cluster:
        verify(cluster)
        with cluster.connect() as fs:
            fs.write_files({"/striped/new": pattern("new", 50_000)})
            with fs.open("/large", "r+b") as file:
                file.pwrite(b"across", MIB - 3)
            fs.truncate("/striped/truncated", 100)
            fs.remove("/striped/chunks")
        cluster.down()
        with cluster.up().connect() as fs:
            assert fs.read_files(["/striped/new", "/large", "/striped/truncated"]) == [
                pattern("new", 50_000),
                FILES["/large"][: MIB - 3] + b"across" + FILES["/large"][MIB + 3 :],
                FILES["/striped/truncated"][:100],
            ]
        cluster.run("fsck")
        cluster.run("scrub")


def test_a_dump_of_format_1_restores_that_cluster(tmp_path):
    cluster = unpack(tmp_path / "c")
    for role in ("manager", "meta"):
        shutil.rmtree(cluster.directory / role)
    cluster.run("load", FORMAT_1 / "metadata.dump", cluster.directory)
    with cluster:
        verify(cluster)
        cluster.run("fsck")
