"""Changing a cluster's engine, and the commands' refusals."""

import socket

import pytest

from tests.cli.shell import one_line
from tests.formats.stored import unpack, verify


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def refusal(cluster, *arguments):
    done = cluster.run(*arguments, check=False)
    assert done.returncode == 1, done
    return one_line(done.stderr)


def test_a_cluster_moves_to_an_engine_and_back(engine_url, tmp_path):
    cluster = unpack(tmp_path / "c")
    home, there, back = cluster.directory, tmp_path / "there", tmp_path / "back"
    cluster.run("dump", there, home, "--move")
    assert "retired" in refusal(cluster, "up", home, "--port", 0, "--detach")
    cluster.run("load", there, home, "--engine", engine_url)
    with cluster:
        verify(cluster)
        with cluster.connect() as fs:
            fs.write_files({"/home/more": b"more"})
        assert "emberfs down" in refusal(cluster, "dump", back, home, "--move")
        if engine_url == "embedded":
            stores = ["--manager-dir", home / "manager", "--meta-dir", home / "meta"]
        else:
            stores = ["--engine", engine_url]
        assert "is running" in refusal(cluster, "dump", back, *stores, "--move")
    assert "already holds" in refusal(cluster, "load", there, *stores)
    if engine_url != "embedded":
        assert "--abandon" in refusal(cluster, "load", there, home, "--engine", "embedded")
        cluster.run("dump", back, *stores, "--move")
        cluster.run("load", back, home, "--engine", "embedded")
        with cluster:
            verify(cluster)
            with cluster.connect() as fs:
                assert fs.read_files(["/home/more"]) == [b"more"]
            cluster.run("fsck")


@pytest.mark.parametrize(("role", "other"), [("manager", "meta"), ("meta", "manager")])
def test_a_service_refuses_the_other_kinds_directory(role, other, tmp_path, closed_port):
    cluster = unpack(tmp_path / "c")
    cluster.env |= {
        "EMBERFS_TOKEN": "secret",
        "EMBERFS_CLUSTER": f"ember://127.0.0.1:{closed_port}",
    }
    flags = ["--listen", "127.0.0.1:0", "--data-dir", cluster.directory / other]
    assert "a directory of its own" in refusal(cluster, "serve", role, *flags)


def test_commands_that_are_refused_leave_nothing_behind(tmp_path):
    cluster = unpack(tmp_path / "c")
    file, missing = (
        tmp_path / "dump",
        ["--manager-dir", tmp_path / "a", "--meta-dir", tmp_path / "b"],
    )
    file.write_bytes(b"precious")
    assert "not a dump" in refusal(cluster, "dump", file, cluster.directory, "--overwrite")
    assert "not a dump" in refusal(cluster, "load", file, *missing)
    assert "standard output" in refusal(cluster, "dump", "-", cluster.directory)
    assert "holds no store" in refusal(cluster, "dump", tmp_path / "other", *missing)
    assert file.read_bytes() == b"precious"
    file.write_bytes(b"")
    assert "--overwrite" in refusal(cluster, "dump", file, cluster.directory)
    cluster.run("dump", file, cluster.directory, "--overwrite")
    assert "with 15 inodes" in cluster.run("load", "--check", file).stdout
    file.write_bytes(file.read_bytes()[:-1])
    assert "damaged or cut short" in refusal(cluster, "load", file, *missing)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["c", "dump"]
