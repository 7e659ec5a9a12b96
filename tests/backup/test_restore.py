"""Dumps that are older than the disks, on real processes."""

import asyncio
import errno
import fcntl
import json
import os
import shutil
import threading

import pytest

from emberfs.admin.cluster import Cluster
from emberfs.admin.fsck import fsck
from emberfs.admin.report import Report
from emberfs.chunk import EPOCH_INDEX, KEY, chain_bounds
from emberfs.errors import RpcError
from emberfs.meta import reconciler
from emberfs.meta.collector import Collector
from emberfs.meta.settings import MetaSettings
from emberfs.proto.common_pb2 import Code
from emberfs.runtime import Runtime
from tests.formats.contents import pattern
from tests.support.cluster import LocalCluster, wait_until
from tests.support.mount import Mount

KEPT = {"/d/kept": pattern("kept", 30_000), "/d/empty": b"", "/d/sparse": bytes(50_000)}
KEPT["/d/punched"] = bytes(9000)
GROWN = {"/d/appended": b"log", "/d/widened": pattern("widened", 4096), "/d/filled": b""}
REMOVED = ["/d/removed", "/d/removed-small", "/d/half-removed"]
CUT = ["/d/cut", "/d/replaced"]


def admin(cluster, work):
    async def run():
        addresses = cluster.url.removeprefix("ember://").split(",")
        async with Cluster(Runtime(), addresses, cluster.token, 90) as connected:
            await connected.look()
            return await work(connected)

    return asyncio.run(run())


def chunk_indexes(cluster, inode):
    async def work(connected):
        chains = connected.table.routes
        lists = [await connected.chunks.list_chunks(c, *chain_bounds(c), 1024) for c in chains]
        places = [KEY.unpack(chunk.key) for each in lists for chunk in each.chunks]
        return {index for _, content, index in places if content == inode}

    return admin(cluster, work)


def remove_partly(cluster, inode):
    """As a collector does that dies before its last step."""

    async def work(connected):
        remove, calls = connected.chunks.remove, []

        async def only_once(contents):
            calls.append(contents)
            if len(calls) == 1:
                await remove(contents)

        connected.chunks.remove = only_once
        content = (await connected.examine([inode]))[inode].content
        await Collector(None, None, connected.chunks, MetaSettings())._remove([content], inode + 1)

    admin(cluster, work)


def restore(cluster, dump):
    cluster.down()
    for role in ("manager", "meta"):
        shutil.rmtree(cluster.directory / role)
    cluster.run("load", dump, cluster.directory)
    cluster.up()


def findings(cluster, *flags):
    done = cluster.run("fsck", "--json", *flags, check=False)
    return json.loads(done.stdout)["findings"]


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A cluster that was dumped under load, went on, lost its metadata, and was restored."""
    home = tmp_path_factory.mktemp("restore")
    cluster = LocalCluster(home / "c", "--storage", 2, "--replicas", 2, "--capacity", "256MiB")
    cluster.env["EMBERFS_SESSION_SECONDS"] = "5"
    cluster.dump = home / "dump"
    with cluster:
        with cluster.connect() as fs:
            # So that the files below are not on the first page of any scan.
            fs.mkdir("/many")
            fs.write_files({f"/many/{n}": b"" for n in range(reconciler.PAGE_ROWS)})
            fs.mkdir("/d")
            fs.set_layout("/d", chunk_bytes=4096, stripe=4)
            doomed = {path: pattern(path, 40_000) for path in REMOVED + CUT}
            empty = {"/d/sparse": b"", "/d/punched": b""}
            fs.write_files(KEPT | GROWN | doomed | empty | {"/d/removed-small": b"x"})
            fs.truncate("/d/sparse", 50_000)
            fs.write_files({"/busy": b""})
            with fs.open("/d/punched", "r+b") as file:
                file.truncate(9000)
                # Counted twice and taken off once, so the inode still claims to have data.
                for _ in range(2):
                    file.pwrite(b"x", 0)
                    file.fsync()
                file.punch(0, 9000)
            stop = threading.Event()

            def rename_about():
                while not stop.is_set():
                    fs.rename("/busy", "/d/busy")
                    fs.rename("/d/busy", "/busy")

            with fs.open("/d/kept", "rb") as locked:
                locked.flock(fcntl.LOCK_EX)
                (busy := threading.Thread(target=rename_about)).start()
                try:
                    cluster.run("dump", cluster.dump, cluster.directory)
                finally:
                    stop.set()
                    busy.join()

            gone = [fs.stat(path).st_ino for path in REMOVED]
            fs.remove("/d/removed")
            fs.remove("/d/removed-small")
            fs.truncate("/d/cut", 10_000)
            fs.write_files({"/d/replaced": b"newer", "/d/later": pattern("later", 20_000)})
            for path in GROWN:
                with fs.open(path, "ab") as file:
                    file.write(b"!" * (10 if path == "/d/appended" else 10_000))
            cluster.inodes = [fs.stat("/d/later").st_ino]
            wait_until(lambda: not any(chunk_indexes(cluster, n) for n in gone[:2]), "it is freed")
        remove_partly(cluster, gone[2])
        assert chunk_indexes(cluster, gone[2]) == {0, 4, 8, EPOCH_INDEX}
        restore(cluster, cluster.dump)
        yield cluster


def check_restored(cluster):
    with cluster.connect() as fs:
        assert fs.read_files(KEPT | GROWN) == list((KEPT | GROWN).values())
        assert fs.exists("/busy") != fs.exists("/d/busy")
        assert not fs.exists("/d/later")
        for path in REMOVED + CUT:
            with pytest.raises(OSError, match="after the backup was made") as refused:
                fs.read_files([path])
            assert refused.value.errno == errno.EIO
        with fs.open("/d/kept", "rb") as file:
            file.flock(fcntl.LOCK_EX | fcntl.LOCK_NB)
        fs.write_files({"/d/new": b""})
        fs.truncate("/d/new", 20_000)
        assert fs.read_files(["/d/new"]) == [bytes(20_000)]
        with fs.open("/d/new", "r+b") as file:
            file.write(pattern("new", 20_000))
        assert fs.stat("/d/new").st_ino > max(cluster.inodes)
        cluster.inodes.append(fs.stat("/d/new").st_ino)


def test_a_file_reads_as_it_was_or_fails_however_often_the_dump_is_loaded(story):
    def routing_version():
        async def work(connected):
            return connected.status.routing.version

        return admin(story, work)

    check_restored(story)
    first = routing_version()
    assert first > 1 << 32
    restore(story, story.dump)
    check_restored(story)
    assert routing_version() > first
    named = {path: each["kind"] for each in findings(story) for path in each["paths"]}
    assert named == dict.fromkeys(REMOVED, "lost-file") | dict.fromkeys(CUT, "cut-file")


def test_a_mount_gives_an_error_for_a_lost_file(story, tmp_path):
    with Mount(story, tmp_path / "m") as mount, mount.deadline():
        assert (mount.path / "d/kept").read_bytes() == KEPT["/d/kept"]
        with pytest.raises(OSError) as refused:
            os.open(mount.path / "d/removed", os.O_RDONLY)
        assert refused.value.errno == errno.EIO


def test_a_file_does_not_grow_over_bytes_that_were_appended_after_the_dump(story):
    with story.connect() as fs:
        fs.truncate("/d/appended", 20_000)
        for path in ("/d/widened", "/d/filled"):
            with fs.open(path, "r+b") as file:
                file.pwrite(b"\0", 19_999)
        assert fs.read_files(GROWN) == [data.ljust(20_000, b"\0") for data in GROWN.values()]


def test_a_repair_clears_up_but_leaves_cut_files_to_be_salvaged_or_overwritten(story):
    with story.connect() as fs:
        with pytest.raises(OSError, match="overwrite or remove it"):
            fs.truncate("/d/cut", 50_000)
        with pytest.raises(OSError, match="; remove it"):
            fs.open("/d/removed", "wb")
        after = findings(story, "--repair")
        assert {(each["kind"], each["repaired"]) for each in after} == {
            ("lost-file", True),
            ("orphaned-chunks", True),
            ("cut-file", False),
        }
        assert not any(map(fs.exists, REMOVED))
        assert "salvage" in story.run("fsck", check=False).stderr

        fs.truncate("/d/cut", 10_000)
        with fs.open("/d/unsynced", "wb") as other:
            other.write(b"so that the next open truncates in a call of its own")
            other.flush()
            fs.write_files({"/d/replaced": b"again"})
        story.run("fsck")
        assert fs.read_files(CUT) == [pattern("/d/cut", 10_000), b"again"]
        assert fs.read_files(KEPT) == list(KEPT.values())
    assert os.stat(story.dump).st_mode & 0o777 == 0o600


def test_a_file_that_a_repair_has_partly_freed_does_not_read_as_zeros_under_a_later_dump(story):
    async def repair_on_one_chain(connected):
        remove_from, freed = connected.chunks.remove_from, []

        async def only_once(chain, contents):
            if inode in contents:
                if freed:
                    raise RpcError(Code.UNAVAILABLE, "it is down")
                freed.append(chain)
            await remove_from(chain, contents)

        connected.chunks.remove_from = only_once
        await fsck(connected, report := Report(), repair=True)
        return freed, report

    later = story.dump.with_name("later")
    with story.connect() as fs:
        fs.write_files({"/d/latest": pattern("latest", 40_000)})
        inode = fs.stat("/d/latest").st_ino
    story.run("dump", later, story.directory)
    restore(story, story.dump)
    freed, report = admin(story, repair_on_one_chain)
    assert freed and report.kinds["orphaned-chunks"]
    restore(story, later)
    with story.connect() as fs, pytest.raises(OSError, match="its data is gone"):
        fs.read_files(["/d/latest"])
