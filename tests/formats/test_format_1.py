"""Today's code on what an earlier commit stored. See format-1/README.md."""

from tests.formats.contents import FILES, MIB, pattern
from tests.formats.stored import unpack, verify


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
