"""Real services on each engine."""

import asyncio
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from emberfs.net.client import FrameChannels
from emberfs.proto import methods
from emberfs.proto.meta_pb2 import Caller, OpenSessionRequest
from emberfs.runtime import Runtime
from tests.cli.shell import SMALL
from tests.meta.harness import Client, create, lstat, mkdir, rename, rmdir
from tests.support.cluster import LocalCluster, wait_until
from tests.support.databases import open_store

pytestmark = pytest.mark.engines

ONE_DISK = ("--storage", 1, "--replicas", 1, "--capacity", "256MiB")


class Remote:
    """One meta server, so that clients are sure to be on different ones."""

    def __init__(self, channels, address):
        self._channels, self._address = channels, address

    async def call(self, method, request):
        reply = await self._channels.call(self._address, method, request, timeout_seconds=120)
        return reply.message


async def race(clients, *operations):
    """How many succeed, when each goes to a server of its own at once."""
    errnos = await asyncio.gather(*map(Client.errno, clients, operations))
    return errnos.count(0)


async def test_clashing_calls_on_several_meta_servers_have_one_winner(engine_url, tmp_path):
    cluster = LocalCluster(tmp_path / "c", *ONE_DISK, "--meta", 3, "--engine", engine_url)
    cluster.env["EMBERFS_SESSION_SECONDS"] = "3600"
    with cluster:
        channels, clients = FrameChannels(Runtime(), cluster.token), []
        for service in cluster.services("meta"):
            server = Remote(channels, service["address"])
            lease = await server.call(methods.OPEN_SESSION, OpenSessionRequest(client="test"))
            clients.append(Client(server, lease, Caller()))
        first = clients[0]
        await first.do(mkdir("shared"))
        for n in range(30):
            a, b, c = f"a{n}", f"b{n}", f"c{n}"
            await first.do(mkdir(a), mkdir(b), mkdir(c))
            assert await race(clients, *[create(f"f{n}", exclusive=True)] * 3) == 1
            assert await race(clients, *(rename(f"f{n}", f"g{n}-{k}") for k in range(3))) == 1
            assert await race(clients, rename(a, f"{b}/a"), rename(b, f"{a}/b")) == 1
            assert await race(clients, rmdir(c), mkdir(f"{c}/d")) == 1
            assert await race(clients, *(mkdir(f"shared/{n}-{k}") for k in range(3))) == 3
        for client in clients:
            assert len(await client.names("shared")) == 90
            assert (await client.do(lstat("shared"))).links == 92
        await channels.close()
        cluster.run("fsck")


def test_files_outlast_a_kill_of_the_database_under_load(database, prefix, tmp_path):
    flags = (*ONE_DISK, "--meta", 2, "--managers", 2, "--engine", database.url(prefix))
    written, stopping = {}, threading.Event()

    def write(writer):
        with cluster.connect(timeout=200) as fs:
            for number in itertools.count():
                path, data = f"/{writer}-{number}", os.urandom(5000)
                with fs.open(f"{path}.new", "xb") as file:
                    file.write(data)
                fs.rename(f"{path}.new", path)
                written[path] = data
                if stopping.is_set():
                    return

    def progress():
        wanted = len(written) + 30
        wait_until(lambda: len(written) >= wanted or any(w.done() for w in writers), "writes go on")

    with LocalCluster(tmp_path / "c", *flags) as cluster, ThreadPoolExecutor() as threads:
        pids = {service["pid"] for service in cluster.status()["services"]}
        writers = [threads.submit(write, number) for number in range(3)]
        try:
            progress()
            database.kill()
            database.start()
            progress()
        finally:
            stopping.set()
        for writer in writers:
            writer.result()
        with cluster.connect() as fs:
            assert {f"/{name}" for name in fs.listdir("/")} == set(written)
            assert list(map(bytes, fs.read_files(list(written)))) == list(written.values())
        cluster.wait_healthy()
        cluster.run("fsck")
        assert {service["pid"] for service in cluster.status()["services"]} == pids


def test_a_cluster_says_what_it_waits_for_and_starts_with_its_engine(database, prefix, shell):
    def logs():
        return {path.name: path.read_text() for path in (shell.home / "c/logs").iterdir()}

    database.kill()
    up = shell.start("up", "c", *SMALL, "--detach", "--engine", database.url(prefix))
    warning = up.stderr.readline().decode()
    assert warning.startswith("warning: waiting for the engine")
    wait_until(lambda: "waiting for the engine" in logs()["meta-1.log"], "meta says so too")
    for text in (warning, logs()["manager-1.log"], logs()["meta-1.log"]):
        assert f"127.0.0.1:{database.port}" in text
    database.start()
    assert up.wait() == 0
    shell.ok("mkdir", "/d")

    pids = [service["pid"] for service in shell.services().values()]
    pids.append(int(Path(f"/proc/{pids[0]}/stat").read_text().rpartition(")")[2].split()[1]))
    shown = [Path(f"/proc/{pid}/cmdline").read_text() for pid in pids]
    shown += [warning, *logs().values(), (shell.home / "c/emberfs-cluster.json").read_text()]
    assert [text for text in shown if "hunter" in text] == []
    assert (shell.home / "c/engine").stat().st_mode & 0o077 == 0


def move_rows(source, target, role):
    """Leaves the source empty."""

    async def move():
        old, new = open_store(source, role), open_store(target, role)
        rows = await old.transact(lambda kv: kv.range(b"", b"\xff"))

        async def fill(kv):
            for row in rows:
                kv.set(*row)

        async def empty(kv):
            kv.clear_range(b"", b"\xff")

        await new.transact(fill)
        await old.transact(empty)
        await old.close()
        await new.close()
        return len(rows)

    return asyncio.run(move())


def test_a_cluster_keeps_to_its_own_database(database, prefix, shell):
    url, aside = database.url(prefix), database.url(f"{prefix}-aside")
    (shell.home / "file").write_bytes(data := os.urandom(100_000))
    shell.ok("up", "c", *SMALL, "--detach", "--engine", url)
    shell.ok("cp", "file", "ember:///")
    assert "?prefix=NAME" in shell.refuses("up", "d", *SMALL, "--detach", "--engine", url)
    shell.ok("down", "c")
    assert "conflicts with this cluster" in shell.refuses("up", "c", "--engine", aside)
    (shell.home / "c").rename(shell.home / "moved")
    assert "cannot share a database" in shell.refuses("up", "moved", "--detach")
    (shell.home / "moved").rename(shell.home / "c")

    for role, complaint in (("meta", "in another metadata store"), ("manager", "but is empty")):
        move_rows(url, aside, role)
        assert complaint in shell.refuses("up", "c", "--detach")
        move_rows(url, database.url(f"{prefix}-junk"), role)
        move_rows(aside, url, role)

    # A new token does not make it another cluster.
    (shell.home / "c/token").unlink()
    shell.ok("up", "c", "--detach")
    assert shell.run("cat", "/file").stdout == data


def test_a_database_emptied_under_a_running_cluster_is_awaited(database, prefix, tmp_path):
    url, aside = database.url(prefix), database.url(f"{prefix}-aside")
    with LocalCluster(tmp_path / "c", *ONE_DISK, "--engine", url) as cluster:
        with cluster.connect() as fs:
            fs.write_files({"/file": b"data"})
        for role in ("meta", "manager"):
            move_rows(url, aside, role)
        for name, complaint in (("manager-1", "now is empty"), ("meta-1", "no longer holds")):
            log = cluster.directory / f"logs/{name}.log"
            wait_until(lambda: complaint in log.read_text(), f"{name} says so")  # noqa: B023
        for role in ("meta", "manager"):
            assert move_rows(url, database.url(f"{prefix}-junk"), role) == 0
            move_rows(aside, url, role)
        with cluster.connect(timeout=120) as fs:
            assert bytes(fs.read_files(["/file"])[0]) == b"data"
